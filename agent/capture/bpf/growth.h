// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Takes the stacks that make resident memory grow. Unlike page faults, the kernel's counts of resident pages know the
// size of a huge page, and the pages that MAP_POPULATE or a device's driver brings in.
#pragma once

#include "snapshot.h"

enum {
  MAX_GROWING_PROCESSES = 2048,
  // The least that a stack stands for, which is also the kernel's smallest batch.
  LEAST_GROWTH_BITS = 5,
  MOST_GROWTH_STEPS = 13,
  // The host may have so many times a process's stacks before all grow sparser.
  HOST_STACKS_FACTOR = 16,
  PHASE_BITS = 24,
  // With each window, a process's stacks become denser by so many steps.
  RECOVERED_STEPS = 2,
};

struct growth {
  __s64 pages;
  // The progress to its next stack, as a fraction. It starts at random, so a short life has its fair chance.
  __u32 phase;
  // Its recent stacks, as of that window.
  __u32 stacks;
  __u64 window;
};

// By the address of the mm_struct. A later process at the same address goes on from the count that the exit left.
struct {
  __uint(type, BPF_MAP_TYPE_LRU_HASH);
  __uint(max_entries, MAX_GROWING_PROCESSES);
  __type(key, __u64);
  __type(value, struct growth);
} growths SEC(".maps");

// The count at each CPU's last event. Most events leave it as it is, as the kernel adds to it in batches.
struct {
  __uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
  __uint(max_entries, 1);
  __type(key, __u32);
  __type(value, __s64);
} last_resident SEC(".maps");

// How many pages a stack stands for, if these earn one. Each few stacks double that, so a fast process gets few more
// than a slow one.
GLOBAL __u64 earned_pages(struct growth *growth, __u64 pages) {
  struct Control *control = shared();
  if (!growth || !control)
    return 0;
  if (growth->window != control->window) {
    __u64 step = settings.growth_stacks_per_step;
    __u64 recovered = (control->window - growth->window) * RECOVERED_STEPS * step;
    growth->window = control->window;
    growth->stacks = elapsed(recovered, lesser(growth->stacks, MOST_GROWTH_STEPS * step));
  }
  __u64 steps = greater(growth->stacks, control->growth_stacks / HOST_STACKS_FACTOR) / settings.growth_stacks_per_step;
  __u64 bits = LEAST_GROWTH_BITS + lesser(steps, MOST_GROWTH_STEPS);
  __u64 phase = growth->phase + (pages << (PHASE_BITS - bits));
  growth->phase = phase & ((1 << PHASE_BITS) - 1);
  if (!(phase >> PHASE_BITS))
    return 0;
  growth->stacks++;
  __sync_fetch_and_add(&control->growth_stacks, 1);
  return phase >> PHASE_BITS << bits;
}

// How many pages the current thread has just added. Other threads' changes only move the count.
INLINE __u64 pages_to_report(__u64 *arguments) {
  struct mm_struct *mm = (struct mm_struct *)arguments[0];
  __u32 only = 0;
  __s64 pages = RESIDENT_PAGES(mm, MM_ANONPAGES) + RESIDENT_PAGES(mm, MM_SHMEMPAGES);
  __s64 *last = bpf_map_lookup_elem(&last_resident, &only);
  // If another process happens to have the same count, its change is found at its next event.
  if (!last || (pages && *last == pages))
    return 0;
  *last = pages;
  __u64 address = 0;
  bpf_probe_read_kernel(&address, sizeof(address), arguments);
  struct growth *growth = bpf_map_lookup_elem(&growths, &address);
  if (growth && growth->pages == pages)
    return 0;
  struct thread *thread = targeted(bpf_get_current_task_btf());
  bool is_own = thread && thread->mm == address;
  if (!growth) {
    struct growth first = {.pages = pages, .phase = bpf_get_prandom_u32() >> (32 - PHASE_BITS)};
    if (is_own)
      bpf_map_update_elem(&growths, &address, &first, BPF_NOEXIST);
    return 0;
  }
  __s64 added = pages - __sync_lock_test_and_set(&growth->pages, pages);
  return is_own && added > 0 ? earned_pages(growth, added) : 0;
}

SEC("tp_btf/rss_stat")
int sojourn_growth(__u64 *arguments) {
  __u32 kind = arguments[1];
  if (kind != MM_ANONPAGES && kind != MM_SHMEMPAGES)
    return 0;
  __u64 pages = 0;
  METERED(METER_GROWTH, pages = pages_to_report(arguments));
  if (!pages)
    return 0;
  struct task_struct *task = bpf_get_current_task_btf();
  struct thread *thread = bpf_task_storage_get(&threads, task, 0, 0);
  if (!thread)
    return 0;
  struct Snapshot *snapshot = take_snapshot(arguments, task, thread);
  if (!snapshot) {
    thread->totals.lost_growth_pages += pages;
    COUNT(lost_growth_samples);
    return 0;
  }
  snapshot->amount = pages;
  send_snapshot(snapshot, RECORD_GROWTH, METER_GROWTH);
  return 0;
}
