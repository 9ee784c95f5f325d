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

// For each epoch, the first keys of this CPU, which are mostly its commonest. They need no hash table and no atomics.
struct {
  __uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
  __uint(max_entries, 2);
  __type(key, __u32);
  __type(value, struct FirstOctave[FIRST_OCTAVES]);
} first_octaves SEC(".maps");

INLINE void note_call(struct task_struct *task, struct thread *thread, long number) {
  thread->is_counted = 0;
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

// Null if another key has its place.
INLINE struct SyscallOctave *first_octave_for(struct SyscallKey *key) {
  __u32 epoch = key->epoch;
  struct FirstOctave *first = bpf_map_lookup_elem(&first_octaves, &epoch);
  if (!first)
    return 0;
  __u64 *wanted = (__u64 *)key, place = ((wanted[1] * 31 + wanted[2]) * 0x9e3779b97f4a7c15ULL >> 48) % FIRST_OCTAVES;
  __u64 *held = (__u64 *)&first[place].key;
  if (!first[place].key.pid)
    first[place].key = *key;
  return (held[0] ^ wanted[0]) | (held[1] ^ wanted[1]) | (held[2] ^ wanted[2]) ? 0 : &first[place].octave;
}

// Counts the thread's `call`. `length` is 0 if it is unknown. Only the program on exits may say `is_exit`: the kernel
// never runs it twice at once on a CPU.
GLOBAL int count_call(struct thread *thread, __u64 length, __u32 group, __u32 is_exit) {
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
  struct SyscallOctave *octave = is_exit && key.pid ? first_octave_for(&key) : 0;
  if (octave) {
    octave->counts[eighths % OCTAVE_STEPS]++;
    octave->sum_ns += length;
    return 0;
  }
  octave = octave_for(&key, control);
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
