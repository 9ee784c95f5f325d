// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Samples of the CPU's clock, and of any other perf event.
#pragma once

#include "counters.h"
#include "snapshot.h"

// How many samples this one stands for, or 0 if the budget leaves it out.
INLINE __u64 thinned(void) {
  struct Control *control = shared();
  __u64 thinning = control ? control->thinning : 1;
  return thinning <= 1 ? 1 : bpf_get_prandom_u32() % thinning ? 0 : thinning;
}

// Both return zero, which keeps perf from writing a sample of its own.
SEC("perf_event")
int sojourn_sample(void *context) {
  struct task_struct *task = bpf_get_current_task_btf();
  struct thread *thread = targeted(task);
  if (!thread)
    return 0;
  count_so_far(task, thread);
  __u64 samples = thinned();
  if (!samples)
    return 0;
  struct Snapshot *snapshot = take_snapshot(context, task, thread);
  if (!snapshot) {
    thread->totals.lost_samples += samples;
    COUNT(lost_cpu_samples);
    return 0;
  }
  snapshot->amount = samples;
  send_snapshot(snapshot, RECORD_CPU, METER_SAMPLES);
  return 0;
}

enum { STEPS_PER_DOUBLING = 4, MAX_STEPS = 30 * STEPS_PER_DOUBLING };

// How sparsely one CPU samples one event.
struct pace {
  __u64 steps;
  __u64 eased_ns;
};

struct {
  __uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
  __uint(max_entries, MAX_EVENTS);
  __type(key, __u32);
  __type(value, struct pace);
} paces SEC(".maps");

// How many events this one stands for, or 0. Each sample makes the next a step less likely, and each period undoes a
// step, so there is one sample a period. The chance depends only on the past, so a burst gets its true share.
INLINE __u64 paced(__u32 which, __u64 period_ns) {
  struct pace *pace = bpf_map_lookup_elem(&paces, &which);
  if (!pace)
    return 0;
  __u64 periods = (bpf_ktime_get_ns() - pace->eased_ns) / period_ns;
  pace->eased_ns += periods * period_ns;
  __u64 steps = pace->steps = elapsed(periods, pace->steps);
  __u64 stride = ((STEPS_PER_DOUBLING + steps % STEPS_PER_DOUBLING) << steps / STEPS_PER_DOUBLING) / STEPS_PER_DOUBLING;
  if (bpf_get_prandom_u32() % stride)
    return 0;
  pace->steps = lesser(steps + 1, MAX_STEPS);
  return stride;
}

SEC("perf_event")
int sojourn_event(struct bpf_perf_event_data *context) {
  struct task_struct *task = bpf_get_current_task_btf();
  struct thread *thread = targeted(task);
  if (!thread)
    return 0;
  __u64 cookie = bpf_get_attach_cookie(context), which = cookie % COOKIE_PERIOD, period_ns = cookie / COOKIE_PERIOD;
  if (period_ns)
    thread->totals.events[which]++;
  __u64 events = thinned() * (period_ns ? paced(which, period_ns) : context->sample_period);
  if (!events)
    return 0;
  struct Snapshot *snapshot = take_snapshot(context, task, thread);
  if (!snapshot) {
    thread->totals.lost_events[which] += events;
    COUNT(lost_event_samples);
    return 0;
  }
  snapshot->which = which;
  snapshot->amount = events;
  send_snapshot(snapshot, RECORD_EVENT, METER_SAMPLES);
  return 0;
}
