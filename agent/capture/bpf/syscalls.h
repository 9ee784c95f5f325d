// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Pairs each system call's entry and exit, and adds it to a sparse histogram.
#pragma once

#include "slow_calls.h"
#include "slowest.h"
#include "snapshot.h"
#include "subject.h"

enum {
  FAILURES_PER_STACK = 61,
  // i386 and 32-bit Arm agree on these numbers.
  COMPAT_SIGRETURN = 119,
  COMPAT_RT_SIGRETURN = 173,
};

// `is_watched` is for the hooks on one call's own function, which stay attached between time slices.
INLINE void on_entry(long number, bool is_watched) {
  struct task_struct *task = bpf_get_current_task_btf();
  struct thread *thread = known(task);
  struct Control *control = shared();
  // An armed command becomes a target within its exec, which then counts.
  if (!thread || thread->role < ARMED || !control || !(is_watched || control->calls_since_ns))
    return;
  if (!is_watched && thread->syscall_since_ns >= control->calls_since_ns)
    COUNT(missed_events);
  if (settings.times_slow_calls && thread->left_ns) {
    count_slow_call(thread);
    thread->left_ns = 0;
  }
  note_call(task, thread, is_watched ? current_syscall(user_registers(task)) : number);
  thread->awaits = AWAITS_UNKNOWN;
  thread->syscall_since_ns = bpf_ktime_get_ns();
}

SEC("tp_btf/sys_enter")
int sojourn_enter(__u64 *arguments) {
  METERED(METER_SYSCALLS, on_entry((long)arguments[1], 0));
  return 0;
}

// For the current thread's call, whose entry wasn't seen: seccomp refused it, or it began before this time slice.
// Gives whether it is to be counted.
GLOBAL int identify_call(struct thread *thread, int failed) {
  struct task_struct *task = bpf_get_current_task_btf();
  struct registers *registers = user_registers(task);
  struct Control *control = shared();
  if (!thread || !control || (thread->is_counted && thread->call.number == current_syscall(registers)))
    return 0;
  bool has_stayed = thread->left_ns && may_be_in_same_call(task, control->switched_flag, !thread->has_slow_call);
  if (has_stayed && thread->has_slow_call && thread->call_hash == hash_of_call(registers) && !control->waits_sliced)
    return 1;
  if (!has_stayed || thread->has_slow_call || control->waits_sliced) {
    count_slow_call(thread);
    thread->left_ns = 0;
  }
  // The return of a new thread is no call at all.
  __u64 last_end = thread->syscall_ended_ns;
  bool began_before = control->slice_group != ALL_COUNTED && last_end && last_end < control->calls_since_ns;
  long number = current_syscall(registers);
  note_call(task, thread, number);
  return number >= 0 && (failed || began_before);
}

// The return from a signal's handler gives whatever the interrupted code had in its register.
INLINE bool has_result(struct thread *thread) {
  __u32 number = thread->call.number;
  return thread->call.abi == ABI_NATIVE ? number != SYSCALL_RT_SIGRETURN
                                        : number != COMPAT_SIGRETURN && number != COMPAT_RT_SIGRETURN;
}

// Counts the call, and gives its length if that is known and the scheduler's hook hasn't entered it in the tail.
INLINE __u64 end_call(struct thread *thread, struct Control *control, long result, bool is_watched) {
  __u64 since = thread->syscall_since_ns, open_since = is_watched ? 1 : control->calls_since_ns;
  __u32 group = is_watched ? ALL_COUNTED : control->slice_group;
  thread->syscall_since_ns = 0;
  if (thread->role < TARGET || !open_since || (is_watched && !since))
    return 0;
  __u64 now = bpf_ktime_get_ns();
  bool failed = result < 0 && result >= -MAX_ERRNO, is_timed = since >= open_since;
  bool counts = is_timed || identify_call(thread, failed);
  thread->syscall_ended_ns = now;
  if (!counts)
    return 0;
  thread->is_counted = is_watched;
  thread->call.errno = failed && has_result(thread) ? -result : 0;
  __u64 length = is_timed ? greater(now - since, 1) : 0;
  if (!settings.times_slow_calls || !thread->left_ns) {
    if (is_watched || !length || !count_as_first(thread, control, length, group))
      count_call(thread, length, group);
    return length;
  }
  __u64 left = thread->left_ns;
  count_call(thread, length ?: time_away(thread),
             thread->has_slow_call && !control->waits_sliced ? ALL_COUNTED : group);
  thread->left_ns = 0;
  thread->has_slow_call = 0;
  return thread->in_tail.since_ns == left ? 0 : length;
}

// Programs that work well get these all the time: to try again, an interruption, a timeout, or to restart the call.
INLINE bool is_routine(__u32 errno) {
  return !errno || errno == EAGAIN || errno == EINTR || errno == ETIMEDOUT || errno == EINPROGRESS ||
         errno >= ERESTARTSYS;
}

// Failures are mostly too fast to be among the slowest, so of a burst a few have a contest of their own. One that a
// time slice sees stands for many.
GLOBAL int shows_a_burst(struct thread *thread) {
  struct Control *control = shared();
  if (!thread || !control || is_routine(thread->call.errno))
    return 0;
  return ++thread->failures % FAILURES_PER_STACK == 0 || (control->slice_group != ALL_COUNTED && !thread->is_counted);
}

INLINE void on_exit(void *context, long result, bool is_watched) {
  struct task_struct *task = bpf_get_current_task_btf();
  struct thread *thread = bpf_task_storage_get(&threads, task, 0, 0);
  struct Control *control = shared();
  if (!thread || !control)
    return;
  __u64 length = end_call(thread, control, result, is_watched);
  if (!length || thread->role != TARGET || is_agent(thread))
    return;
  __u32 is_burst = result < 0 ? shows_a_burst(thread) : 0;
  // A burst has no floor. Arithmetic in place of a branch spares the verifier a second path.
  __u64 floor = control->slow_floor_ns & ((__u64)is_burst - 1);
  if (length < lesser(floor, SLOW_WAIT_NS))
    return;
  // By now the socket has had its answer, so only what was noted as the call blocked still tells.
  __u8 awaits = thread->awaits;
  __u32 kind = wait_in_call(task, thread, 0, 0);
  if (is_idle(kind) && !is_burst)
    return;
  __u32 contest = contest_of_call(task, thread) + is_burst * (MAX_SYSCALL + 1);
  note_command(task, thread);
  if (!enters_slowest(thread, contest, length, 0, floor))
    return;
  struct Snapshot *snapshot = take_snapshot(context, task, thread);
  if (!snapshot) {
    COUNT(lost_slow_stacks);
    return;
  }
  snapshot->which = kind;
  snapshot->awaits = awaits;
  snapshot->amount = length;
  snapshot->call = thread->call;
  find_subject(&snapshot->subject);
  send_snapshot(snapshot, RECORD_SLOW_CALL, METER_STACKS);
}

SEC("tp_btf/sys_exit")
int sojourn_exit(__u64 *arguments) {
  METERED(METER_SYSCALLS, on_exit(arguments, (long)arguments[1], 0));
  return 0;
}

INLINE bool are_calls_sliced(void) {
  struct Control *control = shared();
  return control && control->slice_group != ALL_COUNTED;
}

// A refused connection is fast and often rare, yet a fault. And `connect` does so much that these two add little.
SEC("fentry/connect")
int sojourn_dial(void *context __attribute__((unused))) {
  if (are_calls_sliced())
    METERED(METER_BETWEEN_SLICES, on_entry(0, 1));
  return 0;
}

SEC("fexit/connect")
int sojourn_dialed(__u64 *arguments) {
  if (are_calls_sliced())
    METERED(METER_BETWEEN_SLICES, on_exit(arguments, (long)arguments[1], 1));
  return 0;
}
