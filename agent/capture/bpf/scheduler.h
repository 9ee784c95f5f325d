// SPDX-License-Identifier: MIT OR GPL-2.0-only
// The scheduler's hooks, which time every wait and take stacks in proportion to that time. None may allocate.
#pragma once

#include "phases.h"
#include "sites.h"
#include "snapshot.h"
#include "subject.h"

enum { LONG_TURN_NS = 500000 };

// Null between two time slices, while the programs are being attached or detached.
INLINE struct Control *while_open(void) {
  struct Control *control = shared();
  return control && control->waits_open ? control : 0;
}

INLINE void switch_out(struct task_struct *task, struct thread *thread, bool preempted, bool with_wakers) {
  __u64 now = queue_clock(task);
  // The kernel has already counted this switch.
  __u64 switches = switches_of(task);
  if (thread->phase == PHASE_RUNNING && thread->switches + 1 == switches) {
    now = end_of_phase(thread, now);
    add_stolen(&thread->totals, task, thread, elapsed(thread->phase_since_ns, now));
  } else {
    abandon_phase(thread, thread->switches + 1 == switches ? lesser(last_arrival(task), now) : 0);
  }
  thread->switches = switches;
  // Nothing took the stack when the thread began to run.
  if (owes_stack(&thread->owed))
    lose_owed_stack(thread);
  // So that a stack tells whether its time in the queue followed a blocked wait.
  thread->owed.blocked_ns = 0;
  thread->owed.awaits_site = 0;

  __u32 state = task->__state;
  if (preempted || !state) {
    start_queueing(task, thread, now);
    enter_phase(thread, PHASE_QUEUED, now);
  } else if (state & TASK_DEAD) {
    enter_phase(thread, PHASE_DEAD, now);
  } else {
    start_blocking(task, thread, now);
    thread->unclaimed_since_ns = now;
    if (with_wakers)
      thread->blocked_at_ns = bpf_ktime_get_ns();
    enter_phase(thread, PHASE_WAITING + blocked_kind(task, thread, state), now);
  }
}

INLINE void switch_in(struct task_struct *task, struct thread *thread) {
  __u64 now = queue_clock(task);
  if (!is_known_waiting(task, thread))
    pick_up_wait(task, thread, 0, now);
  catch_up_on_wakeup(task, thread, now);
  start_running(task, thread);
  end_wait(thread, PHASE_RUNNING, now);
}

// The last task that had a CPU for a while. One that only passed by since has kept nobody waiting.
struct long_turn {
  __u64 pid, image_ns, ended_ns;
};

struct {
  __uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
  __uint(max_entries, 1);
  __type(key, __u32);
  __type(value, struct long_turn);
} long_turns SEC(".maps");

INLINE void find_predecessor(struct task_struct *previous, struct thread *leaving, struct thread *arriving) {
  __u64 now = queue_clock(previous);
  bool was_long = previous->pid && elapsed(last_arrival(previous) ?: now, now) >= LONG_TURN_NS;
  if (!was_long && !(arriving && arriving->owed.queued_weight_ns))
    return;
  __u32 only = 0;
  struct long_turn *last = bpf_map_lookup_elem(&long_turns, &only);
  if (!last)
    return;
  __u64 pid = leaving ? leaving->totals.who.pid : previous->pid ? NO_TARGET : 0;
  __u64 image_ns = leaving ? leaving->totals.who.image_ns : 0;
  if (was_long)
    *last = (struct long_turn){pid, image_ns, now};
  if (!arriving)
    return;
  bool was_waiting_then = elapsed(last->ended_ns, now) < arriving->owed.queued_ns;
  arriving->owed.predecessor_pid = was_waiting_then ? last->pid : pid;
  arriving->owed.predecessor_image_ns = was_waiting_then ? last->image_ns : image_ns;
}

INLINE void on_switch(struct task_struct *previous, struct task_struct *next, bool preempted) {
  struct Control *control = while_open();
  if (!control)
    return;
  struct thread *leaving = targeted(previous);
  if (leaving)
    switch_out(previous, leaving, preempted, control->waker_period_ns);
  struct thread *arriving = targeted(next);
  if (arriving)
    switch_in(next, arriving);
  find_predecessor(previous, leaving, arriving);
}

SEC("tp_btf/sched_switch")
int sojourn_switch(__u64 *arguments) {
  METERED(METER_SCHEDULER,
          on_switch((struct task_struct *)arguments[1], (struct task_struct *)arguments[2], (__u8)arguments[0]));
  return 0;
}

INLINE void on_wakeup(struct task_struct *task) {
  struct thread *thread = while_open() ? targeted(task) : 0;
  // A thread can be woken before it has left its CPU, or after it was preempted on its way to sleep.
  if (!thread || is_on_cpu(task))
    return;
  __u64 now = queue_clock(task);
  if (!is_known_waiting(task, thread))
    pick_up_wait(task, thread, TASK_INTERRUPTIBLE, now);
  if (thread->phase > PHASE_QUEUED) {
    start_queueing(task, thread, now);
    end_wait(thread, PHASE_QUEUED, now);
  }
}

SEC("tp_btf/sched_wakeup")
int sojourn_wakeup(__u64 *arguments) {
  METERED(METER_WAKEUPS, on_wakeup((struct task_struct *)arguments[0]));
  return 0;
}

SEC("tp_btf/sched_wakeup_new")
int sojourn_first(__u64 *arguments) {
  struct task_struct *task = (struct task_struct *)arguments[0];
  struct thread *thread = while_open() ? targeted(task) : 0;
  if (thread) {
    start_queueing(task, thread, queue_clock(task));
    enter_phase(thread, PHASE_QUEUED, queue_clock(task));
  }
  return 0;
}

// The weight of this wakeup's stacks, or 0. The queue's clock is stale here, so ours gives the wait's length.
INLINE __u64 weigh_waker(struct task_struct *task, struct thread *thread, struct Control *control) {
  if (!is_known_waiting(task, thread)) {
    if (is_on_cpu(task))
      return 0;
    pick_up_wait(task, thread, task->__state, queue_clock(bpf_get_current_task_btf()));
  }
  __u64 kind = (__u64)thread->phase - PHASE_WAITING;
  asm volatile("" : "+r"(kind));
  if (kind == WAIT_RUNQUEUE || kind >= WAIT_KINDS)
    return 0;
  __u64 length = elapsed(thread->blocked_at_ns, bpf_ktime_get_ns());
  // Only its waker tells a wait for work from one for a pooled thing, so each such stack comes with that.
  __u64 period = kind == WAIT_NOTIFICATION || kind == WAIT_LOCK ? control->wait_period_ns : control->waker_period_ns;
  __u64 weight = weigh(&thread->waker_credit[kind], period, length);
  bool is_first =
      length >= SLOW_WAIT_NS && has_room_for_sites(control) && is_first_waker(task, thread, kind, control->window);
  return thread->owed.waker_weight_ns = weight ?: is_first;
}

// Unlike `sched_wakeup`, this runs as the waker.
INLINE void on_waking(void *context, struct task_struct *task) {
  struct Control *control = while_open();
  struct thread *woken = control ? targeted(task) : 0;
  __u64 weight = woken ? weigh_waker(task, woken, control) : 0;
  if (!weight)
    return;
  __u32 tid = woken->totals.who.tid;
  struct task_struct *current = bpf_get_current_task_btf();
  struct thread *waker = targeted(current);
  struct Snapshot *snapshot = waker ? take_snapshot(context, current, waker) : take_strangers_snapshot(context);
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

// Gives what `find_site` does. It has a frame of its own, as its work and a snapshot's together don't fit on the stack.
GLOBAL __u32 site_of_wait(struct thread *thread) {
  struct task_struct *task = bpf_get_current_task_btf();
  if (!thread)
    return 0;
  thread->owed.awaits_site = 0;
  __u64 key = site_key(task, thread, has_user_state(task, thread));
  remember_site(thread, key);
  return add_to_site(&thread->owed, find_site(key));
}

// The thread runs again, on the very stack that it waited on, and its memory can be read.
INLINE void on_resume(void *context) {
  struct task_struct *task = bpf_get_current_task_btf();
  struct thread *thread = while_open() ? bpf_task_storage_get(&threads, task, 0, 0) : 0;
  if (!thread || thread->role != TARGET)
    return;
  // The switch to it can go unseen: its storage was busy, or the kernel ran no program for that switch.
  if (is_known_waiting(task, thread)) {
    __u64 arrival = last_arrival(task) ?: queue_clock(task);
    catch_up_on_wakeup(task, thread, arrival);
    start_running(task, thread);
    end_wait(thread, PHASE_RUNNING, arrival);
  }
  if (!is_known_running(task, thread))
    return;
  struct Owed *owed = &thread->owed;
  __u32 site = owed->awaits_site ? site_of_wait(thread) : 0;
  if (!owes_stack(owed))
    return;
  struct Snapshot *snapshot = take_snapshot(context, task, thread);
  if (!snapshot) {
    snapshot_for_site(owed, site, 0);
    lose_owed_stack(thread);
    return;
  }
  snapshot_for_site(owed, site, 1);
  snapshot->site = site & ~FIRST_AT_SITE;
  snapshot->recent_sites = thread->recent_sites;
  snapshot->owed = thread->owed;
  snapshot->awaits = thread->awaits;
  if (thread->owed.blocked_is_slow)
    find_subject(&snapshot->subject);
  forget_owed_stack(&thread->owed);
  send_snapshot(snapshot, RECORD_WAIT, METER_STACKS);
}

// Its arguments differ between kernels, so none is used.
SEC("tp_btf/sched_exit_tp")
int sojourn_resume(void *context) {
  METERED(METER_SCHEDULER, on_resume(context));
  return 0;
}

// A kprobe is too slow to detach for each time slice.
SEC("kprobe/finish_task_switch")
int sojourn_finish(void *context) {
  METERED(while_open() ? METER_SCHEDULER : METER_BETWEEN_SLICES, on_resume(context));
  return 0;
}
