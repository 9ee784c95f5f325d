// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Measures what the programs cost on each CPU, and wakes the agent when that is too much.
#pragma once

#include "state.h"

enum {
  // Of the busy programs' runs, one in this many is timed. A prime, as they take turns.
  TIMED_RUNS = 61,
  // A longer run was interrupted, or took a snapshot, which is timed by itself.
  LONGEST_RUN_NS = 5000,
  LONGEST_SNAPSHOT_NS = 500000,
};

struct {
  __uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
  __uint(max_entries, METERS);
  __type(key, __u32);
  __type(value, struct Meter);
} meters SEC(".maps");

struct {
  __uint(type, BPF_MAP_TYPE_RINGBUF);
  __uint(max_entries, 4096);
} alarms SEC(".maps");

// `runs` took `ns` each.
GLOBAL int charge(__u32 which, __u64 runs, __u64 ns) {
  struct Meter *meter = bpf_map_lookup_elem(&meters, &which);
  struct Control *control = shared();
  if (!meter || !control)
    return 0;
  // The hook on switches pays for calling that on resumes, which mostly leaves before it could be timed.
  __u64 calls = which == METER_SWITCHES ? 2 : which != METER_RESUMES;
  __u64 cost = runs * (ns + calls * control->dispatch_ns);
  __u64 before = meter->round == control->round ? meter->spent_in_round_ns : 0;
  meter->spent_ns += cost;
  meter->runs += runs;
  meter->spent_in_round_ns = before + cost;
  meter->round = control->round;
  if (before < control->alarm_ns && before + cost >= control->alarm_ns)
    bpf_ringbuf_output(&alarms, &which, sizeof(which), BPF_RB_FORCE_WAKEUP);
  return 0;
}

GLOBAL int start_timing(struct Meter *meter) {
  if (!meter)
    return 0;
  __u64 before = bpf_ktime_get_ns();
  meter->began_ns = bpf_ktime_get_ns();
  meter->clock_ns = meter->began_ns - before;
  meter->runs_since_timed = 0;
  return 0;
}

GLOBAL int stop_timing(struct Meter *meter, __u32 which) {
  __u64 now = bpf_ktime_get_ns();
  if (!meter)
    return 0;
  __u64 length = elapsed(meter->began_ns + meter->clock_ns, now);
  meter->began_ns = 0;
  return charge(which, TIMED_RUNS, lesser(length, LONGEST_RUN_NS));
}

// The start is kept in the map, since on the stack it would have the verifier walk the work twice.
#define METERED(which, work)                                                                                           \
  do {                                                                                                                 \
    __u32 key = which;                                                                                                 \
    struct Meter *meter = bpf_map_lookup_elem(&meters, &key);                                                          \
    if (!meter)                                                                                                        \
      break;                                                                                                           \
    if (++meter->runs_since_timed >= TIMED_RUNS)                                                                       \
      start_timing(meter);                                                                                             \
    COMPILER_BARRIER();                                                                                                \
    work;                                                                                                              \
    COMPILER_BARRIER();                                                                                                \
    if (meter->began_ns)                                                                                               \
      stop_timing(meter, which);                                                                                       \
  } while (0)
