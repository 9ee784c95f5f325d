// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Times system calls from the scheduler's hook, so that a slow one counts even while the calls' own hooks are detached.
//
// Such a call lasts from when it first leaves its CPU until it last gets one back. Only the next switch shows that it
// has ended, and its result is gone by then.
#pragma once

#include "histograms.h"

// So far. The thread must have a CPU.
INLINE __u64 time_away(struct thread *thread) {
  return settings.times_slow_calls && thread->left_ns ? elapsed(thread->left_ns, thread->phase_since_ns) : 0;
}

// For a call that has ended unseen.
GLOBAL int count_slow_call(struct thread *thread) {
  struct Control *control = shared();
  if (!thread || !control || !thread->has_slow_call)
    return 0;
  thread->has_slow_call = 0;
  thread->call.errno = UNKNOWN_RESULT;
  __u64 length = time_away(thread);
  return length && !control->waits_sliced && count_call(thread, length, ALL_COUNTED);
}

// The thread has just got a CPU. `was_blocked` is false if it was preempted.
INLINE void note_slow_call(struct task_struct *task, struct thread *thread, bool was_blocked) {
  if (time_away(thread) < SLOW_WAIT_NS || thread->has_slow_call)
    return;
  struct registers *registers = user_registers(task);
  // Kernel threads and the workers of io_uring have no user code.
  if (!is_within_call(registers, was_blocked) || !registers->ip)
    return;
  thread->has_slow_call = 1;
  thread->call_hash = hash_of_call(registers);
  thread->call_transfers = transfers_of(task);
  note_call(task, thread, current_syscall(registers));
}

// For a thread that seems not to have run in user mode since it last left its CPU.
COLD bool is_same_call(struct task_struct *task, struct thread *thread, bool is_blocked, __u64 now) {
  struct registers *registers = user_registers(task);
  if (!thread->left_ns || !is_within_call(registers, is_blocked))
    return 0;
  if (thread->has_slow_call)
    return thread->call_hash == hash_of_call(registers) && thread->call_transfers == (__u32)transfers_of(task);
  // Nothing was noted of a call that isn't slow yet, so this bounds what a mistake can add.
  return now - thread->phase_since_ns < SLOW_WAIT_NS;
}

// The thread leaves its CPU at `now`, and is still in its running phase. `state` is 0 if it is preempted.
INLINE void follow_call(struct task_struct *task, struct thread *thread, struct Control *control, __u32 state,
                        __u64 now) {
  if (!settings.times_slow_calls)
    return;
  bool may_go_on = may_be_in_same_call(task, control->switched_flag, thread->slept_interruptibly);
  thread->slept_interruptibly = state & TASK_INTERRUPTIBLE;
  if (may_go_on && is_same_call(task, thread, state, now))
    return;
  if (thread->has_slow_call)
    count_slow_call(thread);
  thread->left_ns = now;
}
