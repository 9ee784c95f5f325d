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
  // The reader skips this record, which has no kind.
  if (control->histograms_made > settings.wake_histograms && claims_idle_reader(control))
    bpf_ringbuf_output(&records, &empty, sizeof(__u64), BPF_RB_FORCE_WAKEUP);
  return bpf_map_lookup_elem(&histograms, key);
}

INLINE struct SyscallKey key_of_call(struct thread *thread, struct Control *control, __u32 octave, __u32 group) {
  return (struct SyscallKey){
      .image_ns = thread->totals.who.image_ns,
      .call = thread->call,
      .pid = thread->totals.who.pid,
      .octave = octave,
      .group = group,
      .epoch = control->epoch,
  };
}

// Counts the thread's timed `call`, unless another key has its place. Only the program on exits may, as the kernel
// never runs that twice at once on a CPU.
INLINE bool count_as_first(struct thread *thread, struct Control *control, __u64 length, __u32 group) {
  __u32 eighths = eighths_of_octaves(length);
  struct SyscallKey key = key_of_call(thread, control, eighths / OCTAVE_STEPS, group);
  __u32 epoch = key.epoch;
  struct FirstOctave *first = bpf_map_lookup_elem(&first_octaves, &epoch);
  if (!first || !key.pid)
    return 0;
  __u64 *wanted = (__u64 *)&key;
  first += ((wanted[1] * 31 + wanted[2]) * 0x9e3779b97f4a7c15ULL >> 48) % FIRST_OCTAVES;
  __u64 *held = (__u64 *)&first->key;
  if (!first->key.pid)
    first->key = key;
  if ((held[0] ^ wanted[0]) | (held[1] ^ wanted[1]) | (held[2] ^ wanted[2]))
    return 0;
  first->octave.counts[eighths % OCTAVE_STEPS]++;
  first->octave.sum_ns += length;
  return 1;
}

// Counts the thread's `call`. `length` is 0 if it is unknown.
GLOBAL int count_call(struct thread *thread, __u64 length, __u32 group) {
  struct Control *control = shared();
  if (!thread || !control)
    return 0;
  __u32 eighths = eighths_of_octaves(length);
  struct SyscallKey key = key_of_call(thread, control, length ? eighths / OCTAVE_STEPS : UNTIMED, group);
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
