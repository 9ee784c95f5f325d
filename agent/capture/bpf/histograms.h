// SPDX-License-Identifier: MIT OR GPL-2.0-only
// The sparse histograms of system calls.
#pragma once

#include "buckets.h"
#include "state.h"

// Preallocated, so that an insertion is safe under the run-queue lock, and fails only when the map is full.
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

// Counts the thread's `call`. `length` is 0 if it is unknown.
GLOBAL int count_call(struct thread *thread, __u64 length, __u32 group) {
  struct Control *control = shared();
  if (!thread || !control)
    return 0;
  __u32 eighths = eighths_of_octaves(length);
  struct SyscallKey key = {
      .image_ns = thread->totals.who.image_ns,
      .call = thread->call,
      .pid = thread->totals.who.pid,
      .octave = length ? eighths / OCTAVE_STEPS : UNTIMED,
      .group = group,
      .epoch = control->epoch,
  };
  struct SyscallOctave *octave = octave_for(&key, control);
  if (!octave) {
    __sync_fetch_and_add(&control->lost_syscalls, 1);
    thread->totals.lost_calls++;
    thread->totals.lost_call_ns += length;
    return 0;
  }
  __sync_fetch_and_add(&octave->counts[eighths % OCTAVE_STEPS], 1);
  __sync_fetch_and_add(&octave->sum_ns, length);
  return 0;
}
