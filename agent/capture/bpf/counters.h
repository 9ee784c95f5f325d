// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Shares each CPU's perf counters out among the threads that ran there. That takes one event for each CPU and counter,
// however many containers there are.
#pragma once

#include "meter.h"
#include "target.h"

#define EACH_COUNTER(do)                                                                                               \
  do                                                                                                                   \
  (0) do(1) do(2) do(3) do(4) do(5)
_Static_assert(MAX_COUNTERS == 6, "EACH_COUNTER");

// The loader gives each a place for every CPU.
#define DECLARE_COUNTER(nth)                                                                                           \
  struct {                                                                                                             \
    __uint(type, BPF_MAP_TYPE_PERF_EVENT_ARRAY);                                                                       \
    __type(key, __u32);                                                                                                \
    __type(value, __u32);                                                                                              \
  } counter##nth SEC(".maps");
EACH_COUNTER(DECLARE_COUNTER)

struct last_readings {
  // The turn on this CPU in which they were read: the thread's birth plus its count of switches.
  __u64 turn;
  struct Reading of[MAX_COUNTERS];
  // Since the readings before.
  struct Reading growth[MAX_COUNTERS];
};

struct {
  __uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
  __uint(max_entries, 1);
  __type(key, __u32);
  __type(value, struct last_readings);
} last_readings SEC(".maps");

INLINE void advance(void *counter, struct Reading *last, struct Reading *growth) {
  struct Reading now;
  if (bpf_perf_event_read_value(counter, BPF_F_CURRENT_CPU, (void *)&now, sizeof(now)))
    now = *last;
  *growth = (struct Reading){.count = now.count - last->count,
                             .enabled_ns = now.enabled_ns - last->enabled_ns,
                             .running_ns = now.running_ns - last->running_ns};
  *last = now;
}

// Gives `thread` what was counted since the last reading, if that was within the same `turn`.
GLOBAL int read_counters(struct thread *thread, __u64 turn, __u64 next_turn) {
  __u32 only = 0;
  struct last_readings *last = bpf_map_lookup_elem(&last_readings, &only);
  struct Control *control = shared();
  if (!last || !control)
    return 0;
#define ADVANCE(nth)                                                                                                   \
  if ((nth) < control->counters)                                                                                       \
    advance(&counter##nth, &last->of[nth], &last->growth[nth]);
  EACH_COUNTER(ADVANCE)
  __u64 last_turn = last->turn;
  last->turn = next_turn;
  if (!thread)
    return 0;
  // Joined to the test above, this would hide from an older verifier that `thread` isn't null.
  COMPILER_BARRIER();
  if (last_turn != turn) {
    // A thread's first turn may have begun before the agent did.
    if (!control->waits_sliced && thread->totals.counters[0].enabled_ns)
      COUNT(missed_events);
    return 0;
  }
  for (__u32 nth = 0; nth < MAX_COUNTERS; nth++) {
    thread->totals.counters[nth].count += last->growth[nth].count;
    thread->totals.counters[nth].enabled_ns += last->growth[nth].enabled_ns;
    thread->totals.counters[nth].running_ns += last->growth[nth].running_ns;
  }
  return 0;
}

INLINE __u64 turn_of(struct task_struct *task, struct thread *thread) {
  return thread->totals.born_ns + switches_of(task);
}

// So that a thread that never leaves its CPU still gives each window its part.
INLINE void count_so_far(struct task_struct *task, struct thread *thread) {
  struct Control *control = shared();
  if (settings.samples_read_counters && control && control->counters)
    read_counters(thread, turn_of(task, thread), turn_of(task, thread));
}

INLINE void count_at_switch(struct task_struct *previous, struct task_struct *next) {
  struct thread *arriving = targeted(next);
  __u64 next_turn = arriving ? turn_of(next, arriving) : 0;
  struct thread *leaving = targeted(previous);
  // The kernel has already counted this switch.
  if (leaving)
    read_counters(leaving, turn_of(previous, leaving) - 1, next_turn);
  else if (next_turn)
    read_counters(0, 0, next_turn);
}

SEC("tp_btf/sched_switch")
int sojourn_count(__u64 *arguments) {
  METERED(METER_RESUMES, count_at_switch((struct task_struct *)arguments[1], (struct task_struct *)arguments[2]));
  return 0;
}
