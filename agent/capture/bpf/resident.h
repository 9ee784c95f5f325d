// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Reads a process's resident memory, its limit, and whether it was killed for lack of memory.
#pragma once

#include "cgroups.h"

enum { MAX_NESTED_LIMITS = 16 };
// The kernel writes "none" as the most pages whose bytes fit a long.
#define NO_LIMIT_PAGES (1ULL << 46)

// The kernel adds each CPU's or thread's changes to these counts in batches, so one can be below zero for a while.
// The older verifier can't follow a pointer into an array of a typedef, hence the helper.
#define RESIDENT_PAGES(mm, kind)                                                                                       \
  (bpf_core_type_exists(struct mm_rss_stat)                                                                            \
       ? BPF_CORE_READ((struct mm_struct___counted_atomically *)(mm), rss_stat.count[kind].counter)                    \
       : (mm)->rss_stat[kind].count)

INLINE bool can_read_resident(struct mm_struct *mm) {
  return bpf_core_type_exists(struct mm_rss_stat) || bpf_core_field_exists(mm->rss_stat[0].count);
}

INLINE __u64 at_least_zero(__s64 count) { return count & ~(count >> 63); }

GLOBAL __u64 memory_limit_of(__u64 css_set) {
  if (!bpf_core_type_exists(struct mem_cgroup) || !bpf_core_enum_value_exists(enum cgroup_subsys_id, memory_cgrp_id))
    return 0;
  struct cgroup_subsys_state **all = __builtin_preserve_access_index(&((struct css_set *)css_set)->subsys[0]);
  // A mem_cgroup begins with its cgroup_subsys_state.
  struct mem_cgroup *group = 0;
  bpf_probe_read_kernel(&group, sizeof(void *), all + bpf_core_enum_value(enum cgroup_subsys_id, memory_cgrp_id));
  struct page_counter *counter = group ? __builtin_preserve_access_index(&group->memory) : 0;
  __u64 least = NO_LIMIT_PAGES;
  for (int i = 0; counter && i < MAX_NESTED_LIMITS; i++) {
    __u64 limit = BPF_CORE_READ(counter, max);
    // Without a branch, which would multiply the verifier's paths.
    least += (limit - least) & (__s64)(limit - least) >> 63;
    counter = BPF_CORE_READ(counter, parent);
  }
  return least < NO_LIMIT_PAGES ? least : 0;
}

// A living process is reported by its leader, unless that has ended. A killed one is reported by each thread.
INLINE void read_memory(struct MemoryPages *pages, struct task_struct *task, bool lives_on) {
  struct mm_struct *mm = task->mm;
  struct signal_struct *signal = task->signal;
  if (lives_on && mm && (task->pid == task->group_leader->pid || !task->group_leader->mm) && can_read_resident(mm)) {
    pages->anonymous = at_least_zero(RESIDENT_PAGES(mm, MM_ANONPAGES));
    pages->files = at_least_zero(RESIDENT_PAGES(mm, MM_FILEPAGES));
    pages->shared = at_least_zero(RESIDENT_PAGES(mm, MM_SHMEMPAGES));
    pages->limit = memory_limit_of(cgroups_as_number(task));
    // The OOM killer also marks a process that was exiting anyway. The peak is set as the last thread ends.
  } else if (!lives_on && signal->oom_mm && signal->group_exit_code == SIGKILL) {
    pages->killed_at = signal->maxrss;
    pages->limit = memory_limit_of(cgroups_as_number(task));
  }
}
