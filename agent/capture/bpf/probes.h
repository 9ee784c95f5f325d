// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Counts and times tracepoints, functions and markers. A link's cookie is the place of its site in `probe_sites`.
#pragma once

#include "probe_fields.h"
#include "probe_tables.h"
#include "snapshot.h"

struct firing {
  struct moment moment;
  // Stands for the thread.
  __u64 owner;
  __u64 image_ns;
  __u32 pid;
  // What is left to do: to take a stack that stands for so many hits, and then to start the clock of this call.
  __u64 stack_weight;
  __u64 call;
};

// Each second's first hits all have a stack. After those, the chance of one halves whenever the count doubles.
GLOBAL __u64 stack_weight(struct Probe *probe) {
  if (!probe || !probe->whole_stacks)
    return 0;
  __u64 second = bpf_ktime_get_ns() >> 30;
  if (probe->second != second) {
    probe->second = second;
    probe->hits_in_second = 0;
    probe->stride = 1;
  }
  // Two CPUs may race here, which changes the stride and not what a stack stands for.
  __u64 stride = greater(probe->stride, 1);
  if (++probe->hits_in_second > probe->whole_stacks * stride)
    probe->stride = stride *= 2;
  return bpf_get_prandom_u32() % stride ? 0 : stride;
}

// For two points, whose only tie is that they nest.
INLINE __u64 nesting_depth(__u64 owner, struct Site *site) {
  __u64 tag = as_tag(mix(owner, ~0ULL));
  struct open_call *level = call_at(site->role == ROLE_BEGIN ? claim_call(tag, site->probe) : find_call(tag));
  if (!level)
    return 0;
  level->since_ns = bpf_ktime_get_ns();
  if (site->role == ROLE_BEGIN)
    return ++level->depth;
  __u64 depth = level->depth--;
  if (depth <= 1)
    release_call(level, tag);
  return depth;
}

// What a call's beginning and its end have in common, and no other open call has.
GLOBAL __u64 tag_of_call(struct firing *firing, struct Site *site) {
  if (!firing || !site)
    return 0;
  __u64 owner = mix(site->seed, firing->owner), context = firing->moment.context;
  if (site->frame == FRAME_DEPTH)
    return as_tag(mix(owner, nesting_depth(owner, site)));
  if (site->frame == FRAME_CONTEXT)
    return as_tag(mix(owner, context));
  __u64 sp = kernel_word(context + __builtin_offsetof(struct registers, sp));
  if (!HAS_LINK_REGISTER && site->frame == FRAME_POPPED)
    sp -= sizeof(sp);
  if (settings.read_user_memory && site->frame == FRAME_CALLER)
    owner = mix(owner, return_address_of_leaf(context, sp));
  if (settings.read_user_memory && site->frame == FRAME_GOROUTINE) {
    // A goroutine changes threads, and its stack is moved. A frame's distance from the top stays.
    __u64 goroutine = kernel_word(context + GOROUTINE_REGISTER_OFFSET);
    owner = mix(mix(mix(site->seed, firing->image_ns), firing->pid), goroutine);
    sp = user_word(goroutine + __builtin_offsetof(struct go_g, high)) - sp;
  }
  return as_tag(mix(owner, sp));
}

GLOBAL int meets_conditions(struct firing *firing, struct Site *site, struct Probe *probe) {
  if (!firing || !site || !probe)
    return 0;
  __u32 cpu = bpf_get_smp_processor_id();
  if (site->role != ROLE_END && probe->ignored_cpus[cpu / 64 % CPU_WORDS] >> cpu % 64 & 1)
    return 0;
#pragma clang loop unroll(full)
  for (__u32 nth = 0; nth < MAX_CONDITIONS; nth++) {
    if (site->conditions[nth].fetch.from == FROM_NOWHERE)
      continue;
    int verdict = judge_condition(&site->conditions[nth], &firing->moment);
    if (verdict == UNKNOWABLE)
      __sync_fetch_and_add(&probe->unreadable, 1);
    if (verdict != HOLDS)
      return 0;
  }
  return 1;
}

GLOBAL int fetch_groups(struct Groups *groups, struct firing *firing, struct Site *site) {
  if (!groups || !firing || !site)
    return 0;
#pragma clang loop unroll(full)
  for (__u32 nth = 0; nth < MAX_GROUPINGS; nth++) {
    if (site->groupings[nth].from == FROM_NOWHERE)
      continue;
    groups->shown_as[nth] = site->groupings[nth].shown_as;
    if (!fetch_value(&groups->values[nth], &site->groupings[nth], &firing->moment)) {
      groups->values[nth] = (struct Value){};
      groups->unreadable |= 1 << nth;
    }
  }
  return 0;
}

GLOBAL int handle_firing(struct firing *firing, struct Site *site, struct Probe *probe) {
  if (!firing || !site || !probe)
    return 0;
  struct TallyKey key = {.image_ns = firing->image_ns, .pid = firing->pid, .probe = site->probe, .octave = UNTIMED};
  __u64 tag = site->role == ROLE_ALONE ? 0 : tag_of_call(firing, site);
  __u32 eighths = 0;
  if (site->role == ROLE_END) {
    struct open_call *call = call_at(find_call(tag));
    if (!call)
      return 0;
    firing->moment.duration_ns = elapsed(call->since_ns, bpf_ktime_get_ns());
    key.groups = call->groups;
    if (!release_call(call, tag))
      return 0;
    eighths = eighths_of_octaves(firing->moment.duration_ns);
    key.octave = eighths / OCTAVE_STEPS;
  }
  if (!meets_conditions(firing, site, probe)) {
    // This call's end mustn't pass for that of an earlier one, which was left without a return.
    struct open_call *stale = site->role == ROLE_BEGIN ? call_at(find_call(tag)) : 0;
    if (stale)
      release_call(stale, tag);
    return 0;
  }
  fetch_groups(&key.groups, firing, site);
  if (site->role == ROLE_BEGIN) {
    firing->call = claim_call(tag, site->probe);
    struct open_call *call = call_at(firing->call);
    if (call) {
      call->since_ns = bpf_ktime_get_ns();
      call->groups = key.groups;
    }
  }
  if (site->counts || site->role == ROLE_END)
    count_hit(&key, probe, site->counts, firing->moment.duration_ns, eighths);
  if (site->takes_stack)
    firing->stack_weight = stack_weight(probe);
  return 0;
}

// At a function's first instruction, its caller is only in the link register. As on x86-64, the first address is made
// to lie past the probe's.
INLINE void add_caller_of_kprobe(void *context, struct Context *into) {
  __u64 ip = 0;
  bpf_probe_read_kernel(&ip, sizeof(ip), &((struct registers *)context)->ip);
  if (!into->kernel_frames || into->kernel[0] != ip)
    return;
  long bytes = bpf_get_stack(context, into->kernel + 1, sizeof(into->kernel) - sizeof(ip), 0);
  into->kernel[0] = ip + 1;
  into->kernel[1] = return_address_of_leaf((__u64)context, 0) | ip >> USER_ADDRESS_BITS << USER_ADDRESS_BITS;
  into->kernel_frames = 1 + (bytes > 0 ? (__u64)bytes / sizeof(ip) : 0);
}

// A function of its own, as its part of the stack and `handle_firing`'s wouldn't fit together.
static __attribute__((noinline)) int send_probe_stack(void *context, __u32 probe, __u64 weight) {
  struct task_struct *task = bpf_get_current_task_btf();
  struct thread *thread = bpf_task_storage_get(&threads, task, 0, 0);
  struct Snapshot *snapshot = thread ? take_snapshot(context, task, thread) : take_kernel_snapshot(context);
  if (!snapshot)
    return 0;
  if (HAS_LINK_REGISTER)
    add_caller_of_kprobe(context, &snapshot->context);
  snapshot->which = probe;
  snapshot->amount = weight;
  snapshot->record = RECORD_PROBE;
  submit(snapshot, 0);
  return 1;
}

// Gives whether the current task is one to count.
GLOBAL int identify(struct firing *firing, struct Probe *probe) {
  if (!firing || !probe)
    return 0;
  struct task_struct *task = bpf_get_current_task_btf();
  struct thread *thread = targeted(task);
  // An idle CPU is no thread of ours, but it switches and takes interrupts.
  if (!thread) {
    firing->owner = bpf_get_smp_processor_id();
    return probe->counts_idle_cpus && !task->pid;
  }
  firing->owner = mix(thread->totals.born_ns, thread->totals.born_tid);
  firing->image_ns = thread->totals.who.image_ns;
  firing->pid = thread->totals.who.pid;
  return 1;
}

// Not 0, which would hide a tracepoint's event from every user of perf.
INLINE int fire(void *context) {
  __u32 place = bpf_get_attach_cookie(context);
  struct Site *site = bpf_map_lookup_elem(&probe_sites, &place);
  place = site ? site->probe : MAX_PROBES;
  struct Probe *probe = bpf_map_lookup_elem(&probe_states, &place);
  if (!site || !probe || !probe->is_open)
    return 1;
  if (bpf_get_prandom_u32() % FIRINGS_PER_COUNT == 0)
    __sync_fetch_and_add(&probe->firings, FIRINGS_PER_COUNT);
  struct firing firing = {.call = OPEN_CALLS};
  // A probe read is how a pointer becomes a number.
  void *pointer = context;
  bpf_probe_read_kernel(&firing.moment.context, sizeof(pointer), &pointer);
  if (!identify(&firing, probe))
    return 1;
  handle_firing(&firing, site, probe);
  if (!settings.probes_take_stacks || !firing.stack_weight)
    return 1;
  if (!send_probe_stack(context, site->probe, firing.stack_weight))
    __sync_fetch_and_add(&probe->lost_stacks, firing.stack_weight);
  struct open_call *call = call_at(firing.call);
  if (call)
    call->since_ns = bpf_ktime_get_ns();
  return 1;
}

SEC("tracepoint/probe")
int sojourn_point(void *context) { return fire(context); }

// For user functions and markers too.
SEC("kprobe/probe")
int sojourn_trap(void *context) { return fire(context); }

// These two are loaded once for each function, and must return 0.
SEC("fentry/probe")
int sojourn_fentry(void *context) {
  fire(context);
  return 0;
}

SEC("fexit/probe")
int sojourn_fexit(void *context) {
  fire(context);
  return 0;
}
