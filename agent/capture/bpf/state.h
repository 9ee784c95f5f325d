// SPDX-License-Identifier: MIT OR GPL-2.0-only
// The maps that all programs share, and what is kept for each thread.
#pragma once

#include "cgroups.h"
#include "clocks.h"
#include "resident.h"
#ifdef ARM64
#include "arm64.h"
#else
#include "x86_64.h"
#endif

enum role {
  // Outside the target cgroup for now. New storage is zeroed, so it starts here too.
  BYSTANDER,
  // A target that the agent's rules leave out for now.
  EXCLUDED,
  // The agent's thread that starts the command.
  LAUNCHER,
  // The command, before its exec.
  ARMED,
  TARGET,
  // The agent's thread whose calls are timed like a target's, to learn what that costs.
  PROBE,
};

// A thread's phase is one of these, or PHASE_WAITING plus a kind of wait.
enum { PHASE_UNKNOWN, PHASE_RUNNING, PHASE_DEAD, PHASE_WAITING, PHASE_QUEUED = PHASE_WAITING + WAIT_RUNQUEUE };

// What each switch touches comes first, as on a busy host each cache line of it is a miss.
struct thread {
  __u8 role;
  __u8 phase;
  // Whether `pending` has anything.
  __u8 has_pending;
  // The kind of its last blocked wait, and what that awaited.
  __u8 last_kind, awaits;
  // Whether a limit on CPU time has ever held back its cgroup.
  __u8 is_limited;
  // Whether `call` is a slow one that is yet to be counted.
  __u8 has_slow_call;
  __u8 slept_interruptibly;
  // The kernel's count of its switches when the phase began. If that has moved, the phase ended unseen.
  __u32 switches;
  __u32 blocked_at_jiffies;
  // These three are on the scheduler's clock.
  __u64 phase_since_ns;
  // Where the part of a blocked wait begins that the iterator hasn't claimed, or 0.
  __u64 unclaimed_since_ns;
  // When it first left its CPU since it last ran in user mode, or 0.
  __u64 left_ns;
  // The kernel's count of its time in run queues when it blocked, which later tells when it was woken.
  __u64 run_delay_base_ns;
  // Its run queue's clocks when it began to run.
  struct stolen stolen_base;
  // Random, so that its fast waits are sampled from a random point on.
  __u64 sampling_offset_ns;
  // The `m` of Go's runtime that it was last seen with, or 0.
  __u64 go_m;
  // A hash of where it last blocked. Threads of a pool have equal depths below their thread-local words. Each goroutine
  // has a stack of its own, so there the depth says nothing.
  __u32 place;
  // Whether one of its sites has asked for a waker's stack.
  __u8 wants_waker;
  // Whether its process has ever had more than MAX_NUMBERED_THREADS.
  __u8 is_in_crowd;
  // A tag of 16 bits for each of the last four sites at which it waited, the latest lowest.
  __u64 recent_sites;

  // A hash of its process's name, as of its last slow wait or call.
  __u32 command;
  // With the kernel's count of its reads and writes, this tells a slow call from the next.
  __u64 call_hash;
  __u32 call_transfers;
  // Its calls that have failed for a cause that programs don't expect.
  __u32 failures;
  struct Call call;
  // Whether the hook on its own function has counted that call already.
  __u8 is_counted;
  // 0 outside a system call whose entry was seen.
  __u64 syscall_since_ns;
  // 0 until it has returned from one, if it was born within one.
  __u64 syscall_ended_ns;

  // If it is limited: its run queue when it began to wait, and how long that and its cgroup had been throttled.
  __u64 queue, throttled_base_ns, group_throttled_base_ns;
  // For each kind of slow wait, the progress to its next stack, and to that of its next waker.
  struct {
    __u32 stack, waker;
  } credit[WAIT_KINDS];

  // The fingerprint of its cgroups, and the address of the set that this was taken from.
  __u64 cgroups, cgroups_at;
  // Its cgroups when we last compared them with the target's, and when it was excluded.
  __u64 followed_in, excluded_in;
  // The agent's count of exclusions when we last looked for one of this thread.
  __u64 exclusions_seen;
  __u32 excluded_until;
  // For a call that the kernel restarts under another number once the thread goes on.
  __u8 kind_before_stop;

  // The length with which the call that began at `since_ns` entered the tail of `window`.
  struct {
    __u64 since_ns, length_ns, window, contest;
  } in_tail;

  struct PendingStack pending;
  // On the scheduler's clock: when the iterator last found the phase still true.
  __u64 verified_ns;
  // And when it was last woken, on a kernel that doesn't note that itself.
  __u64 woken_ns;
  __u64 reported_ns;

  // The address space that its user registers belong to.
  __u64 mm;
  // The stack pointer that it was cloned with, or 0.
  __u64 stack_top;
  // Where another runtime was last seen to keep its state, or 0. Only a hint.
  __u64 runtime_state;
  __u32 snapshots;
  // Its CPU clock when it became a target.
  __u64 cpu_base_ns;
  struct KernelCounts first_counts;
  struct Totals totals;
};

const volatile struct Settings settings = {};

struct {
  __uint(type, BPF_MAP_TYPE_TASK_STORAGE);
  __uint(map_flags, BPF_F_NO_PREALLOC);
  __type(key, int);
  __type(value, struct thread);
} threads SEC(".maps");

struct {
  __uint(type, BPF_MAP_TYPE_ARRAY);
  __uint(map_flags, BPF_F_MMAPABLE);
  __uint(max_entries, 1);
  __type(key, __u32);
  __type(value, struct Control);
} control SEC(".maps");

struct {
  __uint(type, BPF_MAP_TYPE_RINGBUF);
  __uint(max_entries, 4096); // The agent sizes it.
} records SEC(".maps");

// Never null, but the verifier wants that checked.
INLINE struct Control *shared(void) {
  __u32 only = 0;
  return bpf_map_lookup_elem(&control, &only);
}

#define COUNT(counter)                                                                                                 \
  do {                                                                                                                 \
    struct Control *counters = shared();                                                                               \
    if (counters)                                                                                                      \
      __sync_fetch_and_add(&counters->counter, 1);                                                                     \
  } while (0)

// Whether the reader has set no timer, and so must be woken. Only the first to ask is told so.
INLINE bool claims_idle_reader(struct Control *control) {
  if (!control || !control->reader_is_idle)
    return 0;
  control->reader_is_idle = 0;
  return 1;
}

// A busy reader polls on a timer. Waking it costs the workload an interrupt, so do that only to save the ring.
INLINE void submit(void *record, bool is_urgent) {
  bool wakes = bpf_ringbuf_query(&records, BPF_RB_AVAIL_DATA) >= settings.wake_bytes ||
               (is_urgent && claims_idle_reader(shared()));
  bpf_ringbuf_submit(record, wakes ? BPF_RB_FORCE_WAKEUP : BPF_RB_NO_WAKEUP);
}

INLINE struct task_struct *current_leader(void) { return bpf_get_current_task_btf()->group_leader; }

// Stacks of the agent's own waits would wake it to read them, which makes more waits.
INLINE bool is_agent(struct thread *thread) { return thread->totals.who.pid == settings.agent_pid; }

INLINE bool is_in_crowd(struct task_struct *task, struct thread *thread) {
  thread->is_in_crowd |= task->signal->nr_threads > (int)MAX_NUMBERED_THREADS;
  return thread->is_in_crowd;
}

// Turns `worker-17` into `worker-*`.
GLOBAL int drop_number_from_name(struct Who *who) {
  if (!who)
    return 0;
  bool has_dropped = 0;
  // Unrolled, so that the verifier sees each index as a constant.
#pragma clang loop unroll(full)
  for (int at = sizeof(who->name) - 2; at >= 0; at--) {
    __u8 letter = who->name[at];
    if (letter && (letter < '0' || letter > '9')) {
      if (has_dropped)
        who->name[at + 1] = '*';
      return 0;
    }
    has_dropped |= letter != 0;
    who->name[at] = 0;
  }
  who->name[0] = '*';
  return 0;
}

INLINE void read_cgroups(struct task_struct *task, struct thread *thread) {
  __u64 address = cgroups_as_number(task);
  thread->cgroups = fingerprint_of_cgroups(address);
  COMPILER_BARRIER();
  thread->cgroups_at = address;
}

// It misses moves that end in a new set at the old address. The iterator finds those as the window closes.
INLINE void notice_move(struct task_struct *task, struct thread *thread) {
  if ((__u64)task->cgroups != thread->cgroups_at)
    read_cgroups(task, thread);
}

INLINE void describe(struct Who *who, struct task_struct *task, struct thread *thread) {
  notice_move(task, thread);
  *who = thread->totals.who;
  who->cgroups = thread->cgroups;
  bpf_probe_read_kernel(who->name, sizeof(who->name), task->comm);
  if (is_in_crowd(task, thread))
    drop_number_from_name(who);
}

INLINE __u64 transfers_of(struct task_struct *task) {
  return bpf_core_field_exists(task->ioac.syscr) ? task->ioac.syscr + task->ioac.syscw : 0;
}

INLINE void read_counts(struct KernelCounts *counts, struct task_struct *task) {
  counts->queued_ns = run_delay(task);
  counts->voluntary_switches = task->nvcsw;
  counts->switches = switches_of(task);
  counts->faults = task->min_flt + task->maj_flt;
  counts->transfers = transfers_of(task);
}

INLINE void fill_report(struct Report *report, __u32 record, struct task_struct *task, struct thread *thread) {
  report->record = record;
  report->time_ns = bpf_ktime_get_ns();
  report->open_kind = thread->last_kind;
  report->open_awaits = thread->awaits;
  report->claimed = 0;
  report->open_since_ns = 0;
  report->open_until_ns = 0;
  report->open_queued_ns = 0;
  report->open_throttled_ns = 0;
  report->first_counts = thread->first_counts;
  report->counts = thread->first_counts;
  bpf_probe_read_kernel(&report->totals, sizeof(report->totals), &thread->totals);
  describe(&report->totals.who, task, thread);
  report->memory = (struct MemoryPages){};
  if (thread->role != TARGET)
    return;
  if (settings.reports_memory)
    read_memory(&report->memory, task, record == RECORD_TOTALS);
  report->totals.cpu_ns = task->se.sum_exec_runtime - thread->cpu_base_ns;
  read_counts(&report->counts, task);
}

// A thread that is no longer a target still has totals to report.
INLINE bool has_totals(struct thread *thread) { return thread->role == TARGET || thread->totals.cpu_ns; }
