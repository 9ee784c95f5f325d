// SPDX-License-Identifier: MIT OR GPL-2.0-only
// What the scheduler's hooks keep for each CPU.
#pragma once

#include "state.h"

enum { LONG_TURN_NS = 500000 };

struct cpu {
  // The address of the task that got this CPU last, unless that has_pending a stack.
  __u64 settled;
  // The last task that had it for a while. One that only passed by since has kept nobody waiting.
  __u64 pid, image_ns, ended_ns;
};

struct {
  __uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
  __uint(max_entries, 1);
  __type(key, __u32);
  __type(value, struct cpu);
} cpus SEC(".maps");

INLINE struct cpu *this_cpu(void) {
  __u32 only = 0;
  return bpf_map_lookup_elem(&cpus, &only);
}

INLINE bool had_long_turn(struct task_struct *previous, __u64 now) {
  return previous->pid && elapsed(last_arrival(previous) ?: now, now) >= LONG_TURN_NS;
}

COLD void find_predecessor(struct cpu *cpu, struct task_struct *previous, struct thread *leaving,
                           struct thread *arriving, __u64 now) {
  __u64 pid = leaving ? leaving->totals.who.pid : previous->pid ? NO_TARGET : 0;
  __u64 image_ns = leaving ? leaving->totals.who.image_ns : 0;
  if (had_long_turn(previous, now)) {
    cpu->pid = pid;
    cpu->image_ns = image_ns;
    cpu->ended_ns = now;
  }
  if (!arriving)
    return;
  COMPILER_BARRIER();
  if (!arriving->has_pending)
    return;
  bool was_waiting_then = elapsed(cpu->ended_ns, now) < arriving->pending.queued_ns;
  arriving->pending.predecessor_pid = was_waiting_then ? cpu->pid : pid;
  arriving->pending.predecessor_image_ns = was_waiting_then ? cpu->image_ns : image_ns;
}
