// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Counts each thread's calls and its time on a CPU within a short tally, which is what sliced calls are scaled by.
// Timing a call slows it too much for that, so this does the least that a program can.
#pragma once

#include "meter.h"
#include "target.h"

struct turn {
  // All so far on this CPU. Only one program writes it, as the other can interrupt that.
  __u64 calls;
  // At the last switch.
  __u64 calls_before;
  __u64 since_ns;
  // What had been kept out of CPU clocks by then or by the tally's first call, and the start of that tally.
  __u64 stolen_before_ns;
  __u64 tally;
};

struct {
  __uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
  __uint(max_entries, 1);
  __type(key, __u32);
  __type(value, struct turn);
} turns SEC(".maps");

INLINE __u64 stolen_clock(void) {
  struct stolen stolen = stolen_clocks(bpf_get_current_task_btf());
  return stolen.steal_ns + stolen.interrupt_ns;
}

SEC("tp_btf/sys_enter")
int sojourn_tally(__u64 *arguments __attribute__((unused))) {
  __u32 only = 0;
  struct turn *turn = bpf_map_lookup_elem(&turns, &only);
  struct Control *control = shared();
  if (!turn || !control || control->tally_until_ns != ~0ULL)
    return 0;
  turn->calls++;
  if (turn->tally != control->tally_since_ns) {
    turn->stolen_before_ns = stolen_clock();
    turn->tally = control->tally_since_ns;
  }
  return 0;
}

INLINE void end_turn(void) {
  __u32 only = 0;
  struct turn *turn = bpf_map_lookup_elem(&turns, &only);
  struct Control *control = shared();
  if (!turn || !control)
    return;
  __u64 now = bpf_ktime_get_ns(), stolen = stolen_clock(), calls = turn->calls - turn->calls_before;
  __u64 tally = control->tally_since_ns;
  struct thread *thread = bpf_task_storage_get(&threads, bpf_get_current_task_btf(), 0, 0);
  if (thread && thread->role == TARGET) {
    __u64 length = elapsed(greater(turn->since_ns, tally), lesser(now, control->tally_until_ns));
    // A hypervisor steals more than usual just then, as the agent wakes its other CPUs.
    thread->totals.tallied_ns += elapsed(turn->tally == tally ? elapsed(turn->stolen_before_ns, stolen) : 0, length);
    thread->totals.tallied_calls += calls;
  }
  turn->calls_before += calls;
  turn->since_ns = now;
  turn->stolen_before_ns = stolen;
  turn->tally = tally;
  charge(METER_SYSCALLS, calls, 0);
}

SEC("tp_btf/sched_switch")
int sojourn_turn(__u64 *arguments __attribute__((unused))) {
  METERED(METER_SYSCALLS, end_turn());
  return 0;
}

// The agent runs this on each CPU when a tally has ended.
SEC("raw_tp/tally_end")
int sojourn_mark(void *context __attribute__((unused))) {
  end_turn();
  return 0;
}
