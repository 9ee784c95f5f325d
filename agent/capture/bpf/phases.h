// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Follows a thread from running to blocked to queued, and adds up the time of each.
//
// All this runs under the run-queue lock, where allocating can deadlock a kernel before 6.4. It must never create task
// storage or a map entry; tests/safety.rs checks the compiled code for that.
#pragma once

#include "buckets.h"
#include "reason.h"
#include "slowest.h"

enum {
  CREDIT_BITS = 28,
  // Two CPUs' clocks are read at slightly different moments, and may seem to differ by this much.
  CLOCK_SKEW_NS = 200000,
  // A shorter wait in the run queue isn't worth asking whether it was throttled.
  SHORTEST_THROTTLING_NS = 20000,
  // Parked threads make the period long, and a queue has no sites. So past this period its stacks are this much denser.
  QUEUED_PERIOD_NS = 100000000,
  QUEUED_DENSITY = 8,
};

// The time that a wait's stack would stand for, or 0 if it gets none. The expected value is the wait's length.
INLINE __u64 weigh(__u32 *credit, __u64 period_ns, __u64 length_ns) {
  if (length_ns >= period_ns)
    return length_ns;
  // Credit starts at random and carries over, so the weights are never a whole period from the truth.
  *credit = *credit % (1 << CREDIT_BITS) + ((length_ns << CREDIT_BITS) + period_ns / 2) / period_ns;
  return *credit >> CREDIT_BITS ? period_ns : 0;
}

// The iterator reads these fields from another CPU, in the opposite order. So it may miss a wait for one window, but
// never sees one twice.
INLINE void enter_phase(struct thread *thread, __u32 phase, __u64 now) {
  thread->phase_since_ns = now;
  COMPILER_BARRIER();
  thread->phase = phase;
  COMPILER_BARRIER();
}

INLINE void start_running(struct task_struct *task, struct thread *thread) {
  thread->steal_base_ns = steal_clock(task);
  thread->interrupt_base_ns = interrupt_clock(task);
}

// Adds what the hypervisor and interrupts took of the present turn, which has lasted `length`.
INLINE void add_stolen(struct Totals *totals, struct task_struct *task, struct thread *thread, __u64 length) {
  totals->steal_ns += lesser(elapsed(thread->steal_base_ns, steal_clock(task)), length);
  totals->interrupt_ns += lesser(elapsed(thread->interrupt_base_ns, interrupt_clock(task)), length);
}

INLINE void start_queueing(struct task_struct *task, struct thread *thread, __u64 now) {
  thread->throttled_base_ns = throttled_clock(task, now);
  thread->queue = HAS_QUEUES ? (__u64)task->se.cfs_rq : 0;
}

INLINE void start_blocking(struct task_struct *task, struct thread *thread, __u64 now) {
  start_queueing(task, thread, now);
  thread->run_delay_base_ns = run_delay(task);
  thread->group_throttled_base_ns = group_throttled_clock(task);
}

INLINE __u64 throttled_so_far(struct thread *thread, __u64 length, __u64 now) {
  bool could_be = length >= SHORTEST_THROTTLING_NS && thread->queue;
  return could_be ? throttled_part(thread->queue, thread->throttled_base_ns, length, now) : 0;
}

INLINE bool is_slow(struct thread *thread, struct Control *control, __u32 contest, __u64 length) {
  return length >= control->slow_floor_ns && enters_slowest(thread->totals.who.pid, contest, length, control->window);
}

INLINE void add_queued(struct thread *thread, struct Control *control, __u64 length, __u64 now) {
  __u64 throttled = throttled_so_far(thread, length, now), queued = length - throttled;
  thread->totals.wait_ns[WAIT_RUNQUEUE] += queued;
  __u64 octave = (__u32)eighths_of_octaves(queued) / OCTAVE_STEPS;
  __u64 slot = octave > RUNQUEUE_FIRST_OCTAVE ? octave - RUNQUEUE_FIRST_OCTAVE : 0;
  thread->totals.runqueue[slot < RUNQUEUE_OCTAVES ? slot : RUNQUEUE_OCTAVES - 1]++;

  struct Owed *owed = &thread->owed;
  owed->queued_ns = length;
  owed->throttled_ns = throttled;
  __u64 period = lesser(control->wait_period_ns, greater(control->wait_period_ns / QUEUED_DENSITY, QUEUED_PERIOD_NS));
  owed->queued_weight_ns += weigh(&thread->credit[WAIT_RUNQUEUE], period, queued);
  owed->queued_is_slow = is_slow(thread, control, throttled > queued ? WAIT_THROTTLED : WAIT_RUNQUEUE, length);
  if (throttled) {
    thread->totals.wait_ns[WAIT_THROTTLED] += throttled;
    owed->throttled_weight_ns += weigh(&thread->credit[WAIT_THROTTLED], period, throttled);
  }
}

// The time at which the present phase ends, which is never before its start.
INLINE __u64 end_of_phase(struct thread *thread, __u64 now) {
  if (now + CLOCK_SKEW_NS < thread->phase_since_ns) {
    COUNT(reversed_times);
    thread->totals.gaps++;
    return now;
  }
  return greater(now, thread->phase_since_ns);
}

GLOBAL int end_wait(struct thread *thread, __u32 next_phase, __u64 now) {
  struct Control *control = shared();
  if (!thread || !control)
    return 0;
  now = end_of_phase(thread, now);
  __u64 kind = (__u64)thread->phase - PHASE_WAITING;
  __u64 since = thread->phase_since_ns, length = elapsed(since, now);
  enter_phase(thread, next_phase, now);
  asm volatile("" : "+r"(kind));
  if (kind >= WAIT_KINDS)
    return 0;
  if (kind == WAIT_RUNQUEUE) {
    add_queued(thread, control, length, now);
    return 0;
  }
  thread->totals.wait_ns[kind] += length;
  __u64 unclaimed = __sync_lock_test_and_set(&thread->unclaimed_since_ns, 0);
  struct Owed *owed = &thread->owed;
  owed->blocked_kind = kind;
  owed->blocked_since_ns = since;
  owed->blocked_ns = length;
  // The agent relies on a stack at the end of each wait that it has claimed a part of.
  owed->blocked_weight_ns =
      unclaimed > since ? elapsed(unclaimed, now) + 1 : weigh(&thread->credit[kind], control->wait_period_ns, length);
  owed->awaits_site = length >= SLOW_WAIT_NS && unclaimed <= since;
  owed->blocked_is_slow = !is_idle(kind) && is_slow(thread, control, kind, length);
  return 0;
}

INLINE bool owes_stack(struct Owed *owed) {
  return owed->blocked_weight_ns | owed->queued_weight_ns | owed->throttled_weight_ns | owed->waker_weight_ns |
         owed->blocked_is_slow | owed->queued_is_slow;
}

INLINE void forget_owed_stack(struct Owed *owed) { *owed = (struct Owed){.blocked_kind = owed->blocked_kind}; }

INLINE void lose_owed_stack(struct thread *thread) {
  struct Owed *owed = &thread->owed;
  __u64 kind = owed->blocked_kind;
  if (kind < WAIT_KINDS)
    thread->totals.lost_wait_ns[kind] += owed->blocked_weight_ns;
  thread->totals.lost_wait_ns[WAIT_RUNQUEUE] += owed->queued_weight_ns;
  thread->totals.lost_wait_ns[WAIT_THROTTLED] += owed->throttled_weight_ns;
  forget_owed_stack(owed);
  COUNT(lost_wait_stacks);
}

// Gives up a phase that ended unseen, between two time slices or because the kernel ran no program. A wait keeps the
// time up to `until`, or what was reported of it. The agent finds the rest by comparing the totals with wall time.
GLOBAL int abandon_phase(struct thread *thread, __u64 until) {
  struct Control *control = shared();
  if (!thread || !control)
    return 0;
  __u64 kind = (__u64)thread->phase - PHASE_WAITING;
  asm volatile("" : "+r"(kind));
  if (kind < WAIT_KINDS)
    thread->totals.wait_ns[kind] += elapsed(thread->phase_since_ns, greater(until, thread->verified_ns));
  thread->unclaimed_since_ns = 0;
  if (control->waits_sliced) {
    // The stacks that were taken are scaled to stand for this one too.
    forget_owed_stack(&thread->owed);
    thread->totals.gaps++;
  } else if (thread->phase != PHASE_UNKNOWN) {
    thread->totals.gaps++;
    COUNT(missed_events);
  }
  return 0;
}

INLINE bool is_known_running(struct task_struct *task, struct thread *thread) {
  return thread->phase == PHASE_RUNNING && thread->switches == switches_of(task);
}

INLINE bool is_known_waiting(struct task_struct *task, struct thread *thread) {
  return thread->phase >= PHASE_WAITING && thread->switches == switches_of(task);
}

// For a thread that is off its CPU, and whose leaving we didn't see. The kernel's own notes tell when the wait began.
// `state` is 0 if it is queued.
INLINE void pick_up_wait(struct task_struct *task, struct thread *thread, __u32 state, __u64 now) {
  abandon_phase(thread, 0);
  __u64 our_now = bpf_ktime_get_ns();
  __u64 since = (state ? last_departure(task, now) : last_queued(task)) ?: now;
  // What came before its last report is accounted for.
  __u64 length = lesser(elapsed(since, now), our_now - thread->reported_ns);
  thread->blocked_at_ns = our_now - length;
  thread->unclaimed_since_ns = now - length;
  thread->switches = switches_of(task);
  start_blocking(task, thread, now);
  enter_phase(thread, PHASE_WAITING + (state ? blocked_kind(task, thread, state) : WAIT_RUNQUEUE), now - length);
}

// The same for one that runs.
INLINE void pick_up_running(struct task_struct *task, struct thread *thread, __u64 now) {
  abandon_phase(thread, thread->switches == switches_of(task) ? lesser(last_arrival(task), now) : 0);
  start_running(task, thread);
  thread->switches = switches_of(task);
  enter_phase(thread, PHASE_RUNNING, now);
}

// On a busy host most wakeups go unseen, and the kernel's own notes tell when this one was.
INLINE void catch_up_on_wakeup(struct task_struct *task, struct thread *thread, __u64 now) {
  if (thread->phase <= PHASE_QUEUED)
    return;
  __u64 queued = elapsed(thread->run_delay_base_ns, run_delay(task)) + elapsed(last_queued(task) ?: now, now);
  // The queue that it left doesn't tell whether the one that it was woken on was throttled.
  if (HAS_QUEUES && thread->queue != (__u64)task->se.cfs_rq) {
    start_queueing(task, thread, now);
    __u64 throttled = elapsed(thread->group_throttled_base_ns, group_throttled_clock(task));
    thread->throttled_base_ns = elapsed(throttled, thread->throttled_base_ns);
  }
  end_wait(thread, PHASE_QUEUED, greater(elapsed(queued, now), thread->phase_since_ns));
}

INLINE bool is_on_cpu(struct task_struct *task) { return BPF_CORE_READ_BITFIELD(task, on_cpu); }
