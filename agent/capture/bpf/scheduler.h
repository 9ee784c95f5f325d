// SPDX-License-Identifier: MIT OR GPL-2.0-only
// The scheduler's hooks. That on switches times every wait. The other two leave at once unless a stack is due, as each
// runs as often. None may allocate.
#pragma once

#include "cpus.h"
#include "phases.h"
#include "sites.h"
#include "snapshot.h"
#include "subject.h"

// A call in the tail falls short of its length by at most one part in so many.
enum { CALL_PRECISION = 64 };

// Null between two time slices, while the programs are being attached or detached.
INLINE struct Control *while_open(void) {
  struct Control *control = shared();
  return control && control->waits_open ? control : 0;
}

// `state` is 0 if it was preempted.
INLINE void switch_out(struct task_struct *task, struct thread *thread, struct Control *control, __u32 state,
                       struct stolen stolen, __u64 now) {
  // The kernel has already counted this switch.
  __u32 switches = switches_of(task);
  if (thread->phase != PHASE_RUNNING || thread->switches + 1 != switches) {
    abandon_phase(thread, thread->switches + 1 == switches ? lesser(last_arrival(task), now) : 0);
  } else {
    now = end_of_phase(thread, now);
    add_stolen(&thread->totals, thread, stolen, now - thread->phase_since_ns);
  }
  thread->switches = switches;
  // Nothing took the stack when the thread began to run.
  if (thread->has_pending)
    lose_pending_stack(thread);
  follow_call(task, thread, control, state, now);
  if (state & TASK_DEAD)
    return enter_phase(thread, PHASE_DEAD, now);
  if (control->calls_since_ns && state && control->slice_group < SLICE_GROUPS)
    thread->totals.blocks_in_slices[control->slice_group % SLICE_GROUPS]++;
  start_waiting(task, thread, state, now);
}

INLINE void on_switch(struct task_struct *previous, struct task_struct *next, bool preempted) {
  struct Control *control = while_open();
  struct cpu *cpu = this_cpu();
  if (!control || !cpu)
    return;
  __u64 now = queue_clock(previous);
  struct stolen stolen = stolen_clocks(previous);
  struct thread *leaving = targeted(previous);
  if (leaving)
    switch_out(previous, leaving, control, preempted ? 0 : previous->__state, stolen, now);
  struct thread *arriving = targeted(next);
  if (arriving) {
    if (!is_known_waiting(next, arriving))
      pick_up_queued(next, arriving, now);
    end_wait(next, arriving, control, stolen, now);
  }
  bool has_pending = arriving && arriving->has_pending;
  cpu->settled = has_pending ? 0 : (__u64)next;
  if (settings.times_waits && (has_pending || had_long_turn(previous, now)))
    find_predecessor(cpu, previous, leaving, arriving, now);
}

SEC("tp_btf/sched_switch")
int sojourn_switch(__u64 *arguments) {
  METERED(METER_SWITCHES,
          on_switch((struct task_struct *)arguments[1], (struct task_struct *)arguments[2], (__u8)arguments[0]));
  return 0;
}

SEC("tp_btf/sched_wakeup_new")
int sojourn_first(__u64 *arguments) {
  struct task_struct *task = (struct task_struct *)arguments[0];
  struct thread *thread = while_open() ? targeted(task) : 0;
  if (thread)
    start_waiting(task, thread, 0, queue_clock(task));
  return 0;
}

// The weight of this wakeup's stacks, or 0. The queue's clock is stale here, and ours is slow to read. But a wait's
// ticks are as many on average as its length holds.
INLINE __u64 weigh_waker(struct thread *thread, struct Control *control, __u64 ticks) {
  __u64 kind = (__u64)thread->phase - PHASE_WAITING, length = ticks * settings.tick_ns;
  asm volatile("" : "+r"(kind));
  if (kind >= WAIT_KINDS || !control->waker_period_ns)
    return 0;
  if (thread->unclaimed_since_ns > thread->phase_since_ns)
    return length;
  // Only its waker tells a wait for work from one for a pooled thing, so each such stack comes with that.
  __u64 period = kind == WAIT_NOTIFICATION || kind == WAIT_LOCK ? control->wait_period_ns : control->waker_period_ns;
  __u64 weight = weigh(&thread->credit[kind].waker, period, length);
  bool is_first = is_first_waker(thread, control, length);
  return weight ?: is_first;
}

// Unlike `sched_wakeup`, this runs as the waker.
INLINE void on_waking(void *context, struct task_struct *task) {
  struct thread *woken = bpf_task_storage_get(&threads, task, 0, 0);
  if (!woken ||
      !(woken->blocked_at_jiffies != (__u32)bpf_jiffies64() || woken->is_limited || !HAS(task_struct, sched_info)))
    return;
  struct Control *control = while_open();
  if (!control || woken->role != TARGET)
    return;
  struct task_struct *current = bpf_get_current_task_btf();
  if (!is_known_waiting(task, woken)) {
    // A thread can be woken before it has left its CPU.
    if (is_on_cpu(task))
      return;
    pick_up_blocked(task, woken, task->__state ?: TASK_INTERRUPTIBLE, queue_clock(current));
  }
  // Or after it was preempted on its way to sleep.
  if (woken->phase <= PHASE_QUEUED)
    return;
  if (!HAS(task_struct, sched_info))
    woken->woken_ns = bpf_ktime_get_ns() + control->clock_offset_ns;
  // While it slept, no limit held it back.
  if (woken->is_limited)
    read_throttled_clocks(task, woken, bpf_ktime_get_ns() + control->clock_offset_ns);
  __u32 ticks = (__u32)bpf_jiffies64() - woken->blocked_at_jiffies;
  __u64 weight = ticks && !is_agent(woken) ? weigh_waker(woken, control, ticks) : 0;
  if (!weight)
    return;
  woken->pending.waker_weight_ns = weight;
  woken->has_pending = 1;
  __u32 tid = woken->totals.who.tid;
  struct thread *waker = targeted(current);
  struct Snapshot *snapshot = waker ? take_snapshot(context, current, waker) : take_kernel_snapshot(context);
  if (!snapshot) {
    COUNT(lost_wait_stacks);
    return;
  }
  snapshot->which = tid;
  snapshot->recent_sites = waker ? waker->recent_sites : 0;
  send_snapshot(snapshot, RECORD_WAKER, METER_STACKS);
}

SEC("tp_btf/sched_waking")
int sojourn_waking(__u64 *arguments) {
  METERED(METER_WAKEUPS, on_waking(arguments, (struct task_struct *)arguments[0]));
  return 0;
}

// The functions from here to `on_resume` have frames of their own, as their work and a snapshot's together don't fit on
// the stack.

// The switch to the current thread can go unseen: its storage was busy, or the kernel ran no program for that switch.
GLOBAL int has_arrived(struct thread *thread) {
  struct task_struct *task = bpf_get_current_task_btf();
  struct Control *control = shared();
  if (!thread || !control)
    return 0;
  if (is_known_waiting(task, thread))
    end_wait(task, thread, control, stolen_clocks(task), last_arrival(task) ?: queue_clock(task));
  return is_known_running(task, thread);
}

// Gives what `add_to_site` does.
GLOBAL __u32 site_of_wait(struct thread *thread) {
  struct task_struct *task = bpf_get_current_task_btf();
  struct Control *control = shared();
  if (!thread || !control)
    return 0;
  __u64 key = site_key(task, thread, has_user_state(task, thread));
  __u32 number = find_site(key, thread);
  struct WaitSite *site = site_numbered(number);
  number = site ? add_to_site(&thread->pending, site, number, control) : 0;
  if (!number)
    do_without_site(thread);
  else if (site && site->waker_asks < WAKER_ASKS && !thread->pending.waker_weight_ns && control->waker_period_ns)
    ask_for_waker(thread, site, control);
  thread->pending.awaits_site = 0;
  remember_site(thread, key);
  return number;
}

// Leaves `call_ns` only if the call is to have its stack taken. If it has one, the agent just hears of its new length.
GLOBAL int enter_call_in_tail(struct thread *thread) {
  struct Control *control = shared();
  if (!thread || !control)
    return 0;
  __u64 length = thread->pending.call_ns, window = control->window;
  thread->pending.call_ns = 0;
  if (thread->in_tail.since_ns != thread->left_ns || thread->in_tail.window != window) {
    __u32 contest = contest_of_call(bpf_get_current_task_btf(), thread);
    if (enters_slowest(thread, contest, length, 0, control->slow_floor_ns)) {
      thread->in_tail = (typeof(thread->in_tail)){thread->left_ns, length, window, contest};
      thread->pending.call_ns = length;
    }
  } else if (length - length / CALL_PRECISION > thread->in_tail.length_ns) {
    enters_slowest(thread, thread->in_tail.contest, length, thread->in_tail.length_ns, control->slow_floor_ns);
    thread->in_tail.length_ns = length;
    struct LongerCall call = {RECORD_LONGER_CALL, thread->totals.who.tid, bpf_ktime_get_ns(), thread->left_ns, length};
    if (bpf_ringbuf_output(&records, &call, sizeof(call), BPF_RB_NO_WAKEUP))
      COUNT(lost_slow_stacks);
  }
  return 0;
}

// The thread runs again, on the very stack that it waited on, and its memory can be read.
INLINE void on_resume(void *context) {
  struct task_struct *task = bpf_get_current_task_btf();
  struct thread *thread = bpf_task_storage_get(&threads, task, 0, 0);
  if (!thread || thread->role != TARGET || !has_arrived(thread) || !thread->has_pending)
    return;
  if (is_agent(thread))
    return forget_pending(thread);
  struct PendingStack *pending = &thread->pending;
  __u32 site = pending->awaits_site ? site_of_wait(thread) : 0;
  if (pending->call_ns)
    enter_call_in_tail(thread);
  if (!needs_stack(pending))
    return forget_pending(thread);
  struct Snapshot *snapshot = take_snapshot(context, task, thread);
  if (!snapshot) {
    snapshot_for_site(pending, site, 0);
    lose_pending_stack(thread);
    return;
  }
  snapshot_for_site(pending, site, 1);
  snapshot->site = site & ~FIRST_AT_SITE;
  snapshot->recent_sites = thread->recent_sites;
  snapshot->pending = thread->pending;
  snapshot->awaits = thread->awaits;
  snapshot->call = thread->call;
  snapshot->amount = thread->left_ns;
  if (pending->blocked_is_slow | pending->call_ns)
    find_subject(&snapshot->subject);
  forget_pending(thread);
  send_snapshot(snapshot, RECORD_WAIT, METER_STACKS);
}

// The agent counts the cost of a run that ends here along with that of its switch.
INLINE bool is_settled(void) {
  struct cpu *cpu = this_cpu();
  return !cpu || cpu->settled == bpf_get_current_task();
}

// Its arguments differ between kernels, so none is used.
SEC("tp_btf/sched_exit_tp")
int sojourn_resume(void *context) {
  if (!is_settled() && while_open())
    METERED(METER_RESUMES, on_resume(context));
  return 0;
}

// A kprobe is too slow to detach for each time slice.
SEC("kprobe/finish_task_switch")
int sojourn_finish(void *context) {
  if (!while_open())
    METERED(METER_BETWEEN_SLICES, );
  else if (!is_settled())
    METERED(METER_RESUMES, on_resume(context));
  return 0;
}
