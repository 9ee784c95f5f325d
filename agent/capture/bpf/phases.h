// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Follows a thread from running to waiting and back. No hook marks a wakeup, as the kernel's own notes tell its time.
//
// All this runs under the run-queue lock, where allocating can deadlock a kernel before 6.4. It must never create task
// storage, or an entry of a map that isn't preallocated; tests/safety.rs checks the compiled code for that.
#pragma once

#include "slow_calls.h"
#include "waits.h"

enum {
  // Two CPUs' clocks are read at slightly different moments, and may seem to differ by this much.
  CLOCK_SKEW_NS = 200000,
  // A shorter wait in the run queue isn't worth asking whether it was throttled.
  SHORTEST_THROTTLING_NS = 20000,
};

// The iterator reads these fields from another CPU, in the opposite order. So it may miss a wait for one window, but
// never sees one twice.
INLINE void enter_phase(struct thread *thread, __u32 phase, __u64 now) {
  thread->phase_since_ns = now;
  COMPILER_BARRIER();
  thread->phase = phase;
  COMPILER_BARRIER();
}

INLINE void start_running(struct thread *thread, struct stolen stolen, __u64 now) {
  thread->stolen_base = stolen;
  enter_phase(thread, PHASE_RUNNING, now);
}

// Adds what the hypervisor and interrupts took of the present turn, which has lasted `length`.
INLINE void add_stolen(struct Totals *totals, struct thread *thread, struct stolen now, __u64 length) {
  struct stolen base = thread->stolen_base;
  if (settings.times_waits && ((now.steal_ns ^ base.steal_ns) | (now.interrupt_ns ^ base.interrupt_ns))) {
    totals->steal_ns += at_most(elapsed(base.steal_ns, now.steal_ns), length);
    totals->interrupt_ns += at_most(elapsed(base.interrupt_ns, now.interrupt_ns), length);
  }
}

// Before Linux 6.6 the clock moves only when throttling ends.
INLINE bool has_been_throttled(struct task_struct *task) {
  return HAS_QUEUES && (throttled_clock(task, queue_clock(task) + 1) || group_throttled_clock(task) ||
                        (HAS(cfs_rq, throttle_count) && task->se.cfs_rq->throttle_count));
}

COLD void read_throttled_clocks(struct task_struct *task, struct thread *thread, __u64 now) {
  thread->throttled_base_ns = throttled_clock(task, now);
  thread->group_throttled_base_ns = group_throttled_clock(task);
  thread->queue = HAS_QUEUES ? (__u64)task->se.cfs_rq : 0;
}

// `state` is 0 if it stays in the run queue.
INLINE void start_waiting(struct task_struct *task, struct thread *thread, __u32 state, __u64 since) {
  if (thread->is_limited)
    read_throttled_clocks(task, thread, since);
  __u32 kind = WAIT_RUNQUEUE;
  if (state) {
    thread->run_delay_base_ns = run_delay(task);
    thread->unclaimed_since_ns = since;
    thread->blocked_at_jiffies = bpf_jiffies64();
    kind = thread->last_kind = blocked_kind(task, thread, state);
  }
  enter_phase(thread, PHASE_WAITING + kind, since);
}

// How much of its present wait, which began at `since`, it has been in a run queue.
INLINE __u64 queued_so_far(struct task_struct *task, struct thread *thread, __u64 since, __u64 now) {
  if (!HAS(task_struct, sched_info))
    return thread->woken_ns > since ? elapsed(thread->woken_ns, now) : 0;
  __u64 queued = elapsed(thread->run_delay_base_ns, run_delay(task)) + elapsed(last_queued(task) ?: now, now);
  return at_most(queued, elapsed(since, now));
}

// The part of its `queued` time that its cgroup's limit held it back.
COLD __u64 throttled_so_far(struct task_struct *task, struct thread *thread, bool was_blocked, __u64 queued,
                            __u64 now) {
  if (!HAS_QUEUES || queued < (thread->is_limited ? SHORTEST_THROTTLING_NS : SLOW_WAIT_NS))
    return 0;
  if (!thread->is_limited) {
    if (!has_been_throttled(task))
      return 0;
    // Its clocks stood at 0 when it last looked.
    thread->queue = as_number(task->se.cfs_rq);
    thread->is_limited = 1;
  }
  // The queue that it blocked on doesn't tell whether the one that it was woken on was throttled.
  if (was_blocked && thread->queue != (__u64)task->se.cfs_rq)
    return lesser(elapsed(thread->group_throttled_base_ns, group_throttled_clock(task)), queued);
  return throttled_part(thread->queue, thread->throttled_base_ns, queued, now);
}

GLOBAL int count_reversed_time(struct thread *thread) {
  COUNT(reversed_times);
  return thread && ++thread->totals.gaps;
}

// The time at which the present phase ends, which is never before its start.
INLINE __u64 end_of_phase(struct thread *thread, __u64 now) {
  if (now + CLOCK_SKEW_NS >= thread->phase_since_ns)
    return now + elapsed(now, thread->phase_since_ns);
  count_reversed_time(thread);
  return now;
}

// For a wait that is slow, throttled, or within a call that is slow. Its phase has just ended.
COLD void add_slow_wait(struct task_struct *task, struct thread *thread, __u64 kind, __u64 since, __u64 queued) {
  struct Control *control = shared();
  if (!control)
    return;
  note_command(task, thread);
  __u64 now = thread->phase_since_ns, blocked = now - since - queued;
  if (settings.times_waits) {
    __u64 throttled = throttled_so_far(task, thread, kind != WAIT_RUNQUEUE, queued, now);
    count_in_run_queue(thread, queued - throttled);
    add_slow_queued(thread, control, queued, throttled);
    if (kind != WAIT_RUNQUEUE)
      add_slow_blocked(thread, kind, since, blocked);
    if (throttled && thread->has_pending)
      thread->pending.throttled_ns = throttled;
  }
  note_slow_call(task, thread, kind != WAIT_RUNQUEUE);
  // With no slices, the call's exit enters it in the tail.
  if (thread->has_slow_call && kind != WAIT_RUNQUEUE && !is_idle(kind) && control->slice_group != ALL_COUNTED) {
    thread->pending.call_ns = time_away(thread);
    thread->has_pending = 1;
  }
}

// The thread has got a CPU.
INLINE void end_wait(struct task_struct *task, struct thread *thread, struct Control *control, struct stolen stolen,
                     __u64 now) {
  now = end_of_phase(thread, now);
  __u64 kind = (__u64)thread->phase - PHASE_WAITING, since = thread->phase_since_ns, length = elapsed(since, now);
  __u64 queued = kind == WAIT_RUNQUEUE ? length : queued_so_far(task, thread, since, now);
  start_running(thread, stolen, now);
  asm volatile("" : "+r"(kind));
  if (kind >= WAIT_KINDS)
    return;
  if (greater(length, time_away(thread)) >= control->fast_below_ns || thread->is_limited) {
    add_slow_wait(task, thread, kind, since, queued);
  } else if (settings.times_waits) {
    count_in_run_queue(thread, queued);
    add_sampled(thread, control, WAIT_RUNQUEUE, queued, &thread->pending.queued_weight_ns);
    add_sampled(thread, control, kind, length - queued, &thread->pending.blocked_weight_ns);
  }
  if (!thread->has_pending)
    return;
  thread->pending.blocked_kind = kind;
  thread->pending.blocked_since_ns = since;
  thread->pending.blocked_ns = length - queued;
  thread->pending.queued_ns = queued;
}

// Gives up a phase that ended unseen, between two time slices or because the kernel ran no program. A wait keeps the
// time up to `until`, or what was reported of it. The agent finds the rest by comparing the totals with wall time.
GLOBAL int abandon_phase(struct thread *thread, __u64 until) {
  struct Control *control = shared();
  if (!thread || !control)
    return 0;
  __u64 kind = (__u64)thread->phase - PHASE_WAITING, claimed = thread->unclaimed_since_ns;
  thread->unclaimed_since_ns = 0;
  if (thread->phase == PHASE_RUNNING)
    count_slow_call(thread);
  thread->left_ns = 0;
  thread->has_slow_call = 0;
  if (!settings.times_waits)
    return 0;
  asm volatile("" : "+r"(kind));
  if (kind < WAIT_KINDS) {
    until = greater(until, thread->verified_ns);
    thread->totals.waits[kind].all_ns += elapsed(thread->phase_since_ns, until);
    thread->totals.waits[kind].sampled_ns += elapsed(greater(thread->phase_since_ns, claimed), until);
  }
  if (control->waits_sliced) {
    // The stacks that were taken are scaled to stand for this one too.
    forget_pending(thread);
    thread->totals.gaps++;
  } else if (thread->phase != PHASE_UNKNOWN) {
    thread->totals.gaps++;
    COUNT(missed_events);
  }
  return 0;
}

INLINE bool is_known_running(struct task_struct *task, struct thread *thread) {
  return thread->phase == PHASE_RUNNING && thread->switches == (__u32)switches_of(task);
}

INLINE bool is_known_waiting(struct task_struct *task, struct thread *thread) {
  return thread->phase >= PHASE_WAITING && thread->switches == (__u32)switches_of(task);
}

// Gives when the wait of a thread began whose leaving we didn't see. `since` is from the kernel's own notes, or 0.
GLOBAL __u64 date_wait(struct thread *thread, __u64 since, __u64 now) {
  if (!thread)
    return 0;
  abandon_phase(thread, 0);
  // What came before its last report is accounted for.
  return now - lesser(elapsed(since ?: now, now), bpf_ktime_get_ns() - thread->reported_ns);
}

// For such a thread, if it is blocked.
COLD void pick_up_blocked(struct task_struct *task, struct thread *thread, __u32 state, __u64 now) {
  __u64 since = date_wait(thread, last_departure(task, now), now);
  thread->switches = switches_of(task);
  start_waiting(task, thread, state, since);
  thread->blocked_at_jiffies -= (now - since) / settings.tick_ns;
}

// If it is in a run queue.
COLD void pick_up_queued(struct task_struct *task, struct thread *thread, __u64 now) {
  __u64 since = date_wait(thread, last_queued(task), now);
  thread->switches = switches_of(task);
  start_waiting(task, thread, 0, since);
}

// If it runs.
INLINE void pick_up_running(struct task_struct *task, struct thread *thread, __u64 now) {
  abandon_phase(thread, thread->switches == (__u32)switches_of(task) ? lesser(last_arrival(task), now) : 0);
  thread->switches = switches_of(task);
  start_running(thread, stolen_clocks(task), now);
}

INLINE bool is_on_cpu(struct task_struct *task) { return BPF_CORE_READ_BITFIELD(task, on_cpu); }
