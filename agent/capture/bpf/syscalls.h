// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Pairs each system call's entry and exit, and adds it to a sparse histogram.
#pragma once

#include "buckets.h"
#include "slowest.h"
#include "snapshot.h"
#include "subject.h"

enum { FAILURES_PER_STACK = 61 };

// Preallocated, so that an insertion fails only when the map is full.
struct {
  __uint(type, BPF_MAP_TYPE_HASH);
  __uint(max_entries, 1); // The agent sizes it.
  __type(key, struct SyscallKey);
  __type(value, struct SyscallOctave);
} histograms SEC(".maps");

INLINE void note_call(struct task_struct *task, struct thread *thread, long number) {
  thread->call.abi = syscall_abi(task, number);
  thread->call.number = (__u64)number < MAX_SYSCALL ? number : MAX_SYSCALL;
}

INLINE void on_entry(long number) {
  struct task_struct *task = bpf_get_current_task_btf();
  struct thread *thread = known(task);
  struct Control *control = shared();
  // An armed command becomes a target within its exec, which then counts.
  if (!thread || thread->role < ARMED || !control || !control->calls_since_ns)
    return;
  if (thread->syscall_since_ns >= control->calls_since_ns)
    COUNT(missed_events);
  note_call(task, thread, number);
  thread->awaits = AWAITS_UNKNOWN;
  thread->syscall_since_ns = bpf_ktime_get_ns();
}

SEC("tp_btf/sys_enter")
int sojourn_enter(__u64 *arguments) {
  METERED(METER_SYSCALLS, on_entry((long)arguments[1]));
  return 0;
}

INLINE struct SyscallOctave *octave_for(struct SyscallKey *key, struct Control *control) {
  struct SyscallOctave *octave = bpf_map_lookup_elem(&histograms, key);
  if (octave)
    return octave;
  struct SyscallOctave empty = {};
  // If another CPU got there first, its entry serves.
  if (!bpf_map_update_elem(&histograms, key, &empty, BPF_NOEXIST))
    __sync_fetch_and_add(&control->histograms_made, 1);
  return bpf_map_lookup_elem(&histograms, key);
}

INLINE void add_call(struct thread *thread, struct Control *control, bool is_timed, __u64 length) {
  __u32 eighths = eighths_of_octaves(length);
  struct SyscallKey key = {
      .image_ns = thread->totals.who.image_ns,
      .call = thread->call,
      .pid = thread->totals.who.pid,
      .octave = is_timed ? eighths / OCTAVE_STEPS : UNTIMED,
      .epoch = control->epoch,
  };
  struct SyscallOctave *octave = octave_for(&key, control);
  if (!octave) {
    __sync_fetch_and_add(&control->lost_syscalls, 1);
    thread->totals.lost_calls++;
    thread->totals.lost_call_ns += length;
    return;
  }
  __sync_fetch_and_add(&octave->counts[eighths % OCTAVE_STEPS], 1);
  __sync_fetch_and_add(&octave->sum_ns, length);
}

// Counts the call, and gives its length if that is known.
INLINE __u64 end_call(struct task_struct *task, struct thread *thread, struct Control *control, long result) {
  __u64 since = thread->syscall_since_ns, open_since = control->calls_since_ns, last_end = thread->syscall_ended_ns;
  thread->syscall_since_ns = 0;
  if (thread->role < TARGET || !open_since)
    return 0;
  __u64 now = thread->syscall_ended_ns = bpf_ktime_get_ns();
  bool failed = result < 0 && result >= -MAX_ERRNO, is_timed = since >= open_since;
  if (!is_timed) {
    // No entry precedes a call that seccomp refused, or one that began before this time slice. Neither has a length.
    // The return of a new thread is no call at all.
    long number = current_syscall(user_registers(task));
    if (number < 0 || !(failed || (control->calls_sliced && last_end && last_end < open_since)))
      return 0;
    note_call(task, thread, number);
  }
  bool has_result = thread->call.abi != ABI_NATIVE || thread->call.number != SYSCALL_RT_SIGRETURN;
  thread->call.errno = has_result && failed ? -result : 0;
  __u64 length = is_timed ? now - since : 0;
  add_call(thread, control, is_timed, length);
  return length;
}

// Programs that work well get these all the time: to try again, an interruption, a timeout, or to restart the call.
INLINE bool is_routine(__u32 errno) {
  return !errno || errno == EAGAIN || errno == EINTR || errno == ETIMEDOUT || errno == EINPROGRESS ||
         errno >= ERESTARTSYS;
}

// Failures are mostly too fast to be among the slowest, so of a burst a few have a contest of their own.
GLOBAL int shows_a_burst(struct thread *thread) {
  return thread && !is_routine(thread->call.errno) && ++thread->failures % FAILURES_PER_STACK == 0;
}

INLINE void on_exit(void *context, long result) {
  struct task_struct *task = bpf_get_current_task_btf();
  struct thread *thread = bpf_task_storage_get(&threads, task, 0, 0);
  struct Control *control = shared();
  if (!thread || !control)
    return;
  __u64 length = end_call(task, thread, control, result);
  if (!length || thread->role != TARGET)
    return;
  __u32 is_burst = result < 0 ? shows_a_burst(thread) : 0;
  // A burst has no floor. Arithmetic in place of a branch spares the verifier a second path.
  if (length < (control->slow_floor_ns & ((__u64)is_burst - 1)))
    return;
  // By now the socket has had its answer, so only what was noted as the call blocked still tells.
  __u8 awaits = thread->awaits;
  __u32 kind = wait_in_call(task, thread, 0, 0);
  if (is_idle(kind) && !is_burst)
    return;
  __u32 contest = WAIT_KINDS + thread->call.number + is_burst * (MAX_SYSCALL + 1);
  if (settings.read_user_memory)
    contest += CONTESTS_PER_CLASS * class_of_span(&thread->totals.who, tls_base(task), thread->go_m);
  if (!enters_slowest(thread->totals.who.pid, contest, length, control->window))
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
  METERED(METER_SYSCALLS, on_exit(arguments, (long)arguments[1]));
  return 0;
}
