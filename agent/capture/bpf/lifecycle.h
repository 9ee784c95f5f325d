// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Follows threads as they are born, run exec and end. None of this runs under the run-queue lock.
#pragma once

#include "notes.h"
#include "phases.h"
#include "target.h"

INLINE __u64 address_space(struct task_struct *task) {
  __u64 mm = 0;
  bpf_probe_read_kernel(&mm, sizeof(mm), &task->mm);
  return mm;
}

INLINE void read_ids(struct task_struct *task, struct thread *thread, int level) {
  thread->totals.who.pid = id_at(task->group_leader, level);
  thread->totals.who.tid = id_at(task, level);
}

// The only place that creates a thread's storage. The new thread is a bystander until the caller gives it a role.
INLINE struct thread *adopt(struct task_struct *task, int level, __u64 image_ns) {
  struct thread *thread = bpf_task_storage_get(&threads, task, 0, BPF_LOCAL_STORAGE_GET_F_CREATE);
  if (!thread) {
    COUNT(untracked_threads);
    return 0;
  }
  read_ids(task, thread, level);
  read_cgroups(task, thread);
  thread->totals.who.image_ns = image_ns;
  thread->totals.born_tid = thread->totals.who.tid;
  thread->mm = task->flags & PF_KTHREAD ? 0 : address_space(task);
  __u32 seed = bpf_get_prandom_u32();
  for (__u32 kind = 0; kind < WAIT_KINDS; kind++)
    thread->credit[kind].waker = thread->credit[kind].stack = seed + kind * 0x9e3779b9;
  thread->sampling_offset_ns = mix(seed, 0);
  thread->is_limited = has_been_throttled(task);
  thread->last_kind = WAIT_OTHER;
  COMPILER_BARRIER();
  // The iterator can find a new thread, and report it, just before `task_newtask` adopts it too.
  __sync_val_compare_and_swap(&thread->totals.born_ns, 0, bpf_ktime_get_ns());
  return thread;
}

SEC("tp_btf/task_newtask")
int sojourn_new(__u64 *arguments) {
  struct task_struct *task = (struct task_struct *)arguments[0];
  bool is_thread = arguments[1] & CLONE_THREAD;
  struct task_struct *creator = bpf_get_current_task_btf();
  struct thread *parent = bpf_task_storage_get(&threads, creator, 0, 0);
  if (!parent && !tracks_every_task())
    return 0;
  __u32 parent_role = parent ? parent->role : BYSTANDER;
  __u64 image_ns = parent && is_thread ? parent->totals.who.image_ns : bpf_ktime_get_ns();
  // Unless it was given a stack, it goes on with its parent's.
  __u64 sp = user_registers(task)->sp;
  __u64 stack_top = sp != user_registers(creator)->sp ? sp : parent ? parent->stack_top : 0;

  int level = agent_level(task);
  if (level < 0 || (parent_role == LAUNCHER && is_thread))
    return 0;
  struct thread *thread = adopt(task, level, image_ns);
  if (!thread)
    return 0;
  thread->stack_top = stack_top;
  if (!is_thread)
    bequeath_recipe(task);
  if (parent && parent_role == EXCLUDED) {
    thread->excluded_in = parent->excluded_in;
    thread->excluded_until = parent->excluded_until;
    thread->exclusions_seen = parent->exclusions_seen;
    thread->role = EXCLUDED;
  } else if (settings.target == TARGET_CGROUP) {
    follow_cgroup(task, thread);
  } else if (parent_role == LAUNCHER || parent_role == ARMED) {
    thread->role = ARMED;
  } else {
    become_target(task, thread);
  }
  return 0;
}

// Thousands of threads can end before the agent gets a CPU. Their reports wait here once the ring is half full.
struct {
  __uint(type, BPF_MAP_TYPE_HASH);
  __uint(map_flags, BPF_F_NO_PREALLOC);
  __uint(max_entries, MAX_OVERFLOWED_REPORTS);
  __type(key, struct ReportKey);
  __type(value, struct Report);
} overflowed SEC(".maps");

// One for each of the three programs that report, as they can interrupt each other.
enum { AT_EXEC, AT_EXIT, AT_FREE, REPORTERS };
struct {
  __uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
  __uint(max_entries, REPORTERS);
  __type(key, __u32);
  __type(value, struct Report);
} drafts SEC(".maps");

INLINE bool deliver_report(struct Report *report) {
  __u64 waiting = bpf_ringbuf_query(&records, BPF_RB_AVAIL_DATA);
  __u64 wakeup = waiting >= settings.wake_bytes ? BPF_RB_FORCE_WAKEUP : BPF_RB_NO_WAKEUP;
  if (waiting < bpf_ringbuf_query(&records, BPF_RB_RING_SIZE) / 2 &&
      !bpf_ringbuf_output(&records, report, sizeof(*report), wakeup))
    return 1;
  struct ReportKey key = {report->totals.born_ns, report->totals.born_tid, report->totals.who.image_ns};
  if (bpf_map_update_elem(&overflowed, &key, report, BPF_ANY))
    return !bpf_ringbuf_output(&records, report, sizeof(*report), wakeup);
  COUNT(overflowed_reports);
  return 1;
}

INLINE void send_totals(__u32 reporter, struct task_struct *task, struct thread *thread) {
  __u32 place = reporter;
  struct Report *report = bpf_map_lookup_elem(&drafts, &place);
  if (!thread || !report || !has_totals(thread))
    return;
  // It is the current thread, and may have run on since a time slice ended.
  if (reporter != AT_FREE && settings.times_waits && thread->role == TARGET && !is_known_running(task, thread))
    pick_up_running(task, thread, queue_clock(task));
  fill_report(report, reporter == AT_FREE ? RECORD_LAST_TOTALS : RECORD_PARTING_TOTALS, task, thread);
  if (deliver_report(report))
    thread->reported_ns = report->time_ns;
  else
    COUNT(lost_totals);
}

SEC("tp_btf/sched_process_exec")
int sojourn_exec(__u64 *arguments) {
  struct task_struct *task = (struct task_struct *)arguments[0];
  struct thread *thread = known(task);
  if (!thread)
    return 0;
  outdate_recipe(task);
  // What it did so far belongs to the old program.
  send_totals(AT_EXEC, task, thread);
  thread->totals.who.image_ns = bpf_ktime_get_ns();
  // Whichever thread runs exec takes over the leader's id.
  thread->totals.who.tid = thread->totals.who.pid;
  thread->mm = address_space(task);
  thread->stack_top = 0;
  thread->go_m = 0;
  thread->snapshots = 0;
  thread->recent_sites = 0;
  // The call goes on with new registers.
  thread->call_hash = hash_of_call(user_registers(task));
  thread->call_transfers = transfers_of(task);
  if (thread->role == ARMED)
    become_target(task, thread);
  else if (thread->role == EXCLUDED && thread->excluded_until == UNTIL_EXEC)
    rejoin(task, thread);
  // While only threads come and go, the agent doesn't listen to perf's records. It skips this one, which has no kind.
  __u64 nothing = 0;
  if (settings.wake_on_exec)
    bpf_ringbuf_output(&records, &nothing, sizeof(nothing), BPF_RB_FORCE_WAKEUP);
  return 0;
}

// The kernel frees a thread some time after it ends, which may be after the last window. So both moments report.
SEC("tp_btf/sched_process_exit")
int sojourn_end(__u64 *arguments) {
  struct task_struct *task = (struct task_struct *)arguments[0];
  send_totals(AT_EXIT, task, known(task));
  return 0;
}

SEC("tp_btf/sched_process_free")
int sojourn_free(__u64 *arguments) {
  struct task_struct *task = (struct task_struct *)arguments[0];
  send_totals(AT_FREE, task, bpf_task_storage_get(&threads, task, 0, 0));
  return 0;
}
