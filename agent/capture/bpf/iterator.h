// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Visits every thread: at the start to find the targets, and at each window's end to report their totals.
//
// When its output overflows, the kernel runs the program again for the same task. All that it does must be repeatable.
#pragma once

#include "lifecycle.h"
#include "snapshot.h"

enum {
  MAX_ANCESTORS = 128,
  // A fast wait ends without looking for a claim.
  SHORTEST_CLAIM_NS = 2 * SLOW_WAIT_NS,
  SHORTEST_LOCK_CLAIM_NS = 50 * SLOW_WAIT_NS,
};

struct {
  __uint(type, BPF_MAP_TYPE_HASH);
  __uint(max_entries, 1); // The agent sizes it.
  __type(key, __u32);
  __type(value, __u8);
} roots SEC(".maps");

struct output {
  struct Report report;
  struct Context context;
};

// Too large for the stack. The agent runs one iteration at a time.
struct {
  __uint(type, BPF_MAP_TYPE_ARRAY);
  __uint(max_entries, 1);
  __type(key, __u32);
  __type(value, struct output);
} scratch SEC(".maps");

INLINE bool is_root(__u32 id) { return bpf_map_lookup_elem(&roots, &id); }

GLOBAL int descends_from_root(__u64 leader, __u32 level) {
  struct task_struct *task = (struct task_struct *)leader;
  for (int i = 0; i < MAX_ANCESTORS; i++) {
    __u32 pid = id_at(task, level);
    if (!pid)
      break;
    if (is_root(pid))
      return 1;
    task = BPF_CORE_READ(task, real_parent, group_leader);
  }
  return 0;
}

INLINE bool is_chosen(struct task_struct *task, int level) {
  if (settings.target == TARGET_PROCESSES)
    return descends_from_root((__u64)BPF_CORE_READ(task, group_leader), level);
  return tracks_every_task() || is_root(id_at(task, level));
}

INLINE struct thread *seed(struct task_struct *task, struct Control *control) {
  if (task->exit_state || !(control->seeding || tracks_every_task()))
    return 0;
  int level = agent_level(task);
  bool is_probe = level >= 0 && id_at(task, level) == control->probe_tid;
  if (level < 0 || !(is_probe || is_chosen(task, level)))
    return 0;
  struct thread *thread = adopt(task, level, control->seeding ? control->started_ns : bpf_ktime_get_ns());
  if (!thread)
    return 0;
  thread->syscall_ended_ns = 1;
  if (is_probe) {
    thread->totals.who.pid = 0;
    thread->role = PROBE;
  } else if (settings.target == TARGET_CGROUP) {
    follow_cgroup(task, thread);
  } else if (settings.target == TARGET_LAUNCHED) {
    thread->role = LAUNCHER;
  } else {
    become_target(task, thread);
  }
  return thread;
}

// Finds the phase of a thread that is new to us, or that has moved on between two time slices.
//
// While the scheduler's programs see every event, a phase that seems wrong is one that they are just changing.
INLINE void catch_up(struct task_struct *task, struct thread *thread, struct Control *control, __u64 now) {
  if ((thread->phase != PHASE_UNKNOWN && !control->waits_sliced) || task->exit_state)
    return;
  __u32 state = task->__state;
  if (is_on_cpu(task)) {
    if (!is_known_running(task, thread))
      pick_up_running(task, thread, now);
  } else if (!is_known_waiting(task, thread)) {
    if (state)
      pick_up_blocked(task, thread, state, now);
    else
      pick_up_queued(task, thread, now);
  }
}

// For a thread that is blocked in a system call whose entry only the capture before this one saw. The call is timed
// from when the thread last left its CPU.
COLD void adopt_call(struct task_struct *task, struct thread *thread, struct Control *control) {
  struct registers *registers = user_registers(task);
  if (thread->syscall_since_ns || !task->__state || is_on_cpu(task) || !last_arrival(task) ||
      !is_within_call(registers, 1) || !registers->ip)
    return;
  __u64 now = bpf_ktime_get_ns(), left = last_departure(task, now + control->clock_offset_ns);
  note_call(task, thread, current_syscall(registers));
  thread->syscall_since_ns = greater(elapsed(elapsed(left, now + control->clock_offset_ns), now), 1);
  if (settings.times_slow_calls && !thread->left_ns)
    thread->left_ns = left;
}

// Takes the time so far of a blocked wait for this window, unless the wait ends first.
INLINE bool claim(struct thread *thread, __u64 since, __u64 now) {
  __u64 unclaimed = thread->unclaimed_since_ns;
  COMPILER_BARRIER();
  if (unclaimed < since || unclaimed > now || thread->phase_since_ns != since)
    return 0;
  return __sync_val_compare_and_swap(&thread->unclaimed_since_ns, unclaimed, now) == unclaimed;
}

// A condition variable's futex can look like a lock's. Without its stack, an idle worker would count as contention.
INLINE bool needs_stack_early(struct Control *control, __u64 kind, __u64 age) {
  if (kind != WAIT_LOCK || age < SHORTEST_LOCK_CLAIM_NS || !control->lock_claims)
    return 0;
  control->lock_claims--;
  return 1;
}

INLINE void report_open_phase(struct output *output, struct task_struct *task, struct thread *thread,
                              struct Control *control, __u64 now) {
  COMPILER_BARRIER();
  __u32 phase = thread->phase;
  COMPILER_BARRIER();
  __u64 since = thread->phase_since_ns;
  if (since >= now)
    return;
  if (phase == PHASE_RUNNING && is_on_cpu(task))
    add_stolen(&output->report.totals, thread, stolen_clocks(task), now - since);
  if (phase < PHASE_WAITING || is_on_cpu(task))
    return;
  __u64 queued = phase == PHASE_QUEUED ? now - since : task->__state ? 0 : queued_so_far(task, thread, since, now);
  output->report.open_queued_ns = queued;
  output->report.open_throttled_ns = throttled_so_far(task, thread, phase != PHASE_QUEUED, queued, now);
  if (phase == PHASE_QUEUED) {
    thread->verified_ns = now;
    return;
  }
  now -= queued;
  output->report.open_kind = phase - PHASE_WAITING;
  output->report.open_since_ns = since;
  output->report.open_until_ns = thread->verified_ns = now;

  bool begun = thread->unclaimed_since_ns > since;
  bool is_due = begun || now - since >= greater(control->claim_ns, SHORTEST_CLAIM_NS) ||
                needs_stack_early(control, phase - PHASE_WAITING, now - since);
  if (control->claim_ns == ~0ULL || !is_due || is_agent(thread) || !claim(thread, since, now))
    return;
  output->report.claimed = 1;
  bool has_user = has_user_state(task, thread);
  struct Stacks *stacks = &output->context.stacks;
  *stacks = (struct Stacks){};
  // Another task's memory can't be read here. The agent finds any further stack as it unwinds.
  if (has_user && settings.read_user_memory) {
    struct landmarks known = landmarks_of(task, thread);
    __u64 depth = known.go_m ? NO_TOP : depth_of(known.sp, &known, &stacks->goroutine);
    set_extent(&stacks->extents[0], known.sp, depth, MAX_STACK_PAGES);
  }
  long kernel_bytes = bpf_get_task_stack(task, output->context.kernel, sizeof(output->context.kernel), 0);
  fill_context(&output->context, task, thread, has_user, kernel_bytes);
}

SEC("iter/task")
int sojourn_visit(struct bpf_iter__task *context) {
  struct task_struct *task = context->task;
  struct Control *control = shared();
  __u32 only = 0;
  struct output *output = bpf_map_lookup_elem(&scratch, &only);
  if (!task || !control || !output)
    return 0;
  // The agent has just had its own queue's clock brought up to date.
  if (control->wants_clock_offset)
    control->clock_offset_ns = queue_clock(bpf_get_current_task_btf()) - bpf_ktime_get_ns();
  control->wants_clock_offset = 0;
  if (control->seeding)
    control->switched_flag = find_switched_flag(task, control->switched_flag);
  struct thread *thread = bpf_task_storage_get(&threads, task, 0, 0);
  if (thread)
    thread->cgroups_at = 0;
  thread = known(task);
  if (!thread)
    thread = seed(task, control);
  if (!thread || !has_totals(thread))
    return 0;

  bool with_waits = settings.times_waits && thread->role == TARGET;
  if (with_waits)
    catch_up(task, thread, control, bpf_ktime_get_ns() + control->clock_offset_ns);
  if (control->adopts_calls && thread->role == TARGET)
    adopt_call(task, thread, control);
  fill_report(&output->report, RECORD_TOTALS, task, thread);
  thread->reported_ns = output->report.time_ns;
  if (with_waits)
    report_open_phase(output, task, thread, control, output->report.time_ns + control->clock_offset_ns);
  if (output->report.claimed)
    bpf_seq_write(context->meta->seq, output, sizeof(*output));
  else
    bpf_seq_write(context->meta->seq, output, sizeof(output->report));
  return 0;
}
