// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Which threads are profiled. Nothing here allocates, so any program may call it.
#pragma once

#include "state.h"

enum { MAX_CGROUP_DEPTH = 32 };

INLINE struct upid *upid_at(struct pid *pid, __u32 level) {
  return (struct upid *)((char *)&pid->numbers + (__u64)level * bpf_core_type_size(struct upid));
}

// A task's id at one level of the PID namespaces, or 0 unless that level is the agent's namespace.
INLINE __u32 id_at(struct task_struct *task, __u32 level) {
  struct pid *pid = BPF_CORE_READ(task, thread_pid);
  if (!pid || level > BPF_CORE_READ(pid, level))
    return 0;
  struct upid *upid = upid_at(pid, level);
  return BPF_CORE_READ(upid, ns, ns.inum) == settings.pid_namespace ? BPF_CORE_READ(upid, nr) : 0;
}

// The level of the agent's PID namespace, or -1 if the agent can't see the task.
INLINE int agent_level(struct task_struct *task) {
  __u32 deepest = BPF_CORE_READ(task, thread_pid, level);
  for (__u32 level = 0; level <= MAX_PID_NS_LEVEL && level <= deepest; level++)
    if (id_at(task, level))
      return (int)level;
  return -1;
}

GLOBAL int in_target_cgroup(__u64 css_set) {
  struct cgroup *cgroup = cgroup_in_hierarchy(css_set, settings.cgroup_hierarchy);
  for (int depth = 0; cgroup && depth < MAX_CGROUP_DEPTH; depth++) {
    if (BPF_CORE_READ(cgroup, kn, id) == settings.cgroup_id)
      return 1;
    cgroup = BPF_CORE_READ(cgroup, self.parent, cgroup);
  }
  return 0;
}

INLINE void become_target(struct task_struct *task, struct thread *thread) {
  thread->cpu_base_ns = task->se.sum_exec_runtime - thread->totals.cpu_ns;
  thread->totals.since_ns = thread->reported_ns = bpf_ktime_get_ns();
  read_counts(&thread->first_counts, task);
  thread->phase = PHASE_UNKNOWN;
  COMPILER_BARRIER();
  thread->role = TARGET;
}

INLINE void rejoin(struct task_struct *task, struct thread *thread) {
  thread->syscall_since_ns = 0;
  thread->left_ns = 0;
  thread->has_slow_call = 0;
  thread->unclaimed_since_ns = 0;
  thread->exclusions_seen = 0;
  become_target(task, thread);
}

INLINE void leave(struct task_struct *task, struct thread *thread, enum role role) {
  thread->totals.cpu_ns = task->se.sum_exec_runtime - thread->cpu_base_ns;
  COMPILER_BARRIER();
  thread->role = role;
}

INLINE void follow_cgroup(struct task_struct *task, struct thread *thread) {
  if (settings.target != TARGET_CGROUP || !thread->totals.born_ns || thread->role == PROBE ||
      thread->role == EXCLUDED || thread->cgroups == thread->followed_in)
    return;
  thread->followed_in = thread->cgroups;
  bool inside = in_target_cgroup(cgroups_as_number(task));
  if (inside && thread->role != TARGET)
    rejoin(task, thread);
  else if (!inside && thread->role == TARGET)
    leave(task, thread, BYSTANDER);
}

// The agent judges each process by what it reads of it, and tells us here. Once that may be untrue, we profile again.
struct {
  __uint(type, BPF_MAP_TYPE_HASH);
  __uint(max_entries, 1); // The agent sizes it.
  __type(key, struct Excluded);
  __type(value, __u8);
} exclusions SEC(".maps");

GLOBAL int exclusion_of(__u64 image_ns, __u64 cgroups, __u64 pid) {
  struct Excluded key = {.image_ns = image_ns, .cgroups = cgroups, .pid = pid};
  __u8 *until = bpf_map_lookup_elem(&exclusions, &key);
  return until ? *until : 0;
}

INLINE void follow_rules(struct task_struct *task, struct thread *thread) {
  if (!settings.may_exclude)
    return;
  struct Control *control = shared();
  if (!control)
    return;
  if (thread->role == EXCLUDED) {
    if (thread->cgroups != thread->excluded_in || thread->exclusions_seen < control->exclusions_revoked)
      rejoin(task, thread);
    return;
  }
  if (thread->role != TARGET || thread->exclusions_seen == control->exclusions)
    return;
  thread->exclusions_seen = control->exclusions;
  __u64 cgroups = thread->excluded_in = thread->cgroups;
  thread->excluded_until = exclusion_of(thread->totals.who.image_ns, cgroups, thread->totals.who.pid);
  if (thread->excluded_until)
    leave(task, thread, EXCLUDED);
}

COLD void follow_role(struct task_struct *task, struct thread *thread) {
  notice_move(task, thread);
  follow_rules(task, thread);
  follow_cgroup(task, thread);
}

// What we keep for a task, whatever its role.
INLINE struct thread *known(struct task_struct *task) {
  struct thread *thread = bpf_task_storage_get(&threads, task, 0, 0);
  if (thread && settings.follows_roles)
    follow_role(task, thread);
  return thread;
}

INLINE struct thread *targeted(struct task_struct *task) {
  struct thread *thread = known(task);
  return thread && thread->role == TARGET ? thread : 0;
}

INLINE bool tracks_every_task(void) { return settings.target == TARGET_EVERYTHING || settings.target == TARGET_CGROUP; }
