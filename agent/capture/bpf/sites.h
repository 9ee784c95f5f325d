// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Adds up the slow waits of each site: a place in one process that waits. Each site gets at least one stack in each
// window, and the agent scales its stacks to its time. So a site's time is exact, however busy its neighbours are.
#pragma once

#include "runtimes.h"

enum {
  SITE_PROBES = 4,
  // So much of the top of a stack is searched for return addresses, in steps that fit our own stack.
  SITE_STEP_WORDS = 8,
  SITE_STEPS = 8,
  // A word is taken for a library's return address if it is this near the system call, and too odd to point to data.
  LIBRARY_REACH = 1 << 28,
  DATA_ALIGNMENT = HAS_LINK_REGISTER ? 8 : 4,
  SITE_FRAMES = 8,
  WAKER_MARKS = 4096,
  // In units of what wakes the reader, this is half of the ring.
  SITES_UNTIL_WAKES = 4,
  // Beside a site's number: it has no stack yet.
  FIRST_AT_SITE = 1 << 30,
};

struct {
  __uint(type, BPF_MAP_TYPE_ARRAY);
  __uint(map_flags, BPF_F_MMAPABLE);
  __uint(max_entries, 2 * WAIT_SITES);
  __type(key, __u32);
  __type(value, struct WaitSite);
} wait_sites SEC(".maps");

// For a hash of a site: 1 more than the last window in which it had a waker's stack.
struct {
  __uint(type, BPF_MAP_TYPE_ARRAY);
  __uint(max_entries, WAKER_MARKS);
  __type(key, __u32);
  __type(value, __u64);
} waker_marks SEC(".maps");

// What can be told without reading user memory. Threads of a pool have equal depths below their thread-local words.
// Each goroutine has a stack of its own, so there the depth says nothing.
INLINE __u64 rough_site(struct task_struct *task, struct thread *thread, __u64 kind) {
  struct registers *registers = user_registers(task);
  __u64 key = mix(thread->totals.who.image_ns, (__u64)thread->totals.who.pid << 16 | kind << 8 | thread->awaits);
  return mix(mix(key, registers->ip), thread->go_m ? 0 : tls_base(task) - registers->sp);
}

// Two callers of one function often have frames of one size, so the depth alone would take them for one site.
GLOBAL __u64 mix_return_addresses(__u64 key, __u64 sp, __u64 ip, __u64 code, __u64 code_end) {
  __u64 words[SITE_STEP_WORDS];
  if (!settings.read_user_memory || bpf_probe_read_user(words, sizeof(words), (void *)sp))
    return key;
#pragma clang loop unroll(full)
  for (int nth = 0; nth < SITE_STEP_WORDS; nth++) {
    // Without a branch, so that the verifier has one path to follow.
    __u64 is_outside = ((words[nth] - code) | (code_end - words[nth]) | words[nth]) >> 63;
    __u64 is_far = ((words[nth] - ip + LIBRARY_REACH) | (ip + LIBRARY_REACH - words[nth]) | words[nth]) >> 63;
    __u64 is_aligned = (words[nth] % DATA_ALIGNMENT - 1) >> 63;
    asm volatile("" : "+r"(is_outside), "+r"(is_far), "+r"(is_aligned));
    __u64 is_other = is_outside & (is_far | is_aligned);
    asm volatile("" : "+r"(is_other));
    key = key * 31 + (words[nth] & (is_other - 1));
    // Or else the compiler loads all words first, and keeps a second copy of them on our stack.
    asm volatile("" : "+r"(key) : : "memory");
  }
  return key;
}

// Python's calls take no native stack, so there the script's own frames name the site. 0 for any other thread.
GLOBAL __u64 python_site(struct subject_of_notes *subject, __u32 may_search) {
  struct Recipe *recipe = settings.read_user_memory && subject ? recipe_for(subject) : 0;
  if (!recipe || recipe->runtime != RUNTIME_CPYTHON)
    return 0;
  struct Python *python = &recipe->python;
  __u64 key = 0, frame = may_search ? python_find(subject, python) : python_frame(python, subject->state, subject->tls);
#pragma clang loop unroll(disable)
  for (int nth = 0; nth < SITE_FRAMES && frame; nth++) {
    key = mix(key, python_field(frame, python->frame_code) + python_number(frame + python->frame_instruction, 4));
    frame = python_field(frame, python->frame_previous);
  }
  return key;
}

// Go keeps frame pointers.
GLOBAL __u64 go_site(__u64 frame) {
  __u64 key = 0;
#pragma clang loop unroll(disable)
  for (int nth = 0; nth < SITE_FRAMES && settings.read_user_memory && frame; nth++) {
    key = mix(key, user_word(frame + sizeof(frame)));
    frame = user_word(frame);
  }
  return key | 1;
}

// For the current thread. Two sites with one key only share their time out by samples, so no hash can do harm.
INLINE __u64 site_key(struct task_struct *task, struct thread *thread, bool has_user) {
  __u64 name[2], key = rough_site(task, thread, thread->owed.blocked_kind);
  bpf_probe_read_kernel(name, sizeof(name), task->comm);
  key = mix(mix(key, name[0]), name[1]);
  if (!has_user)
    return key | 1;
  struct subject_of_notes subject = subject_of_notes(task, thread);
  __u64 of_runtime = thread->go_m ? go_site(subject.frame_pointer) : python_site(&subject, !thread->recent_sites);
  thread->runtime_state = subject.state;
#pragma clang loop unroll(disable)
  for (__u64 step = 0; step < SITE_STEPS && !of_runtime; step++) {
    __u64 sp = subject.sp + step * SITE_STEP_WORDS * sizeof(__u64);
    key = mix_return_addresses(key, sp, subject.ip, task->mm->start_code, task->mm->end_code);
  }
  return mix(key, of_runtime) | 1;
}

// A site's stack can wait for its next turn, and so never takes the room that others need.
INLINE bool has_room_for_sites(struct Control *control) {
  bool is_filling = bpf_ringbuf_query(&records, BPF_RB_AVAIL_DATA) >= SITES_UNTIL_WAKES * settings.wake_bytes;
  return (__s64)control->sites_left > 0 && !is_filling;
}

// Gives 1 more than the site's place in the table, or 0 if there is no room. Then the wait is sampled as a fast one is.
GLOBAL __u32 find_site(__u64 key) {
  struct Control *control = shared();
  if (!control)
    return 0;
  __u32 half = control->window % 2 * WAIT_SITES;
#pragma clang loop unroll(disable)
  for (__u32 probe = 0; probe < SITE_PROBES; probe++) {
    __u32 place = half + ((key >> 32) + probe) % WAIT_SITES;
    struct WaitSite *site = bpf_map_lookup_elem(&wait_sites, &place);
    if (!site || (!site->key && !has_room_for_sites(control)))
      return 0;
    __u64 held = site->key ?: __sync_val_compare_and_swap(&site->key, 0, key);
    if (!held)
      __sync_fetch_and_add(&control->sites_left, -1);
    if (!held || held == key)
      return place + 1;
  }
  return 0;
}

// Gives the site's number, with `FIRST_AT_SITE` if this wait is to bring its first stack. Then its time is added later.
GLOBAL __u32 add_to_site(struct Owed *owed, __u32 number) {
  __u32 place = number - 1;
  struct WaitSite *site = bpf_map_lookup_elem(&wait_sites, &place);
  if (!owed || !site)
    return 0;
  if (site->has_stack) {
    __sync_fetch_and_add(&site->total_ns, owed->blocked_ns);
    return number;
  }
  // A site's first stack counts only if it stays the only one, so that it biases nothing.
  owed->blocked_weight_ns = owed->blocked_weight_ns ?: 1;
  return number | FIRST_AT_SITE;
}

// `number` is from `add_to_site`. If the snapshot failed, only a wait that the site doesn't hold is lost.
GLOBAL int snapshot_for_site(struct Owed *owed, __u32 number, int is_taken) {
  __u32 place = (number & ~FIRST_AT_SITE) - 1;
  struct WaitSite *site = bpf_map_lookup_elem(&wait_sites, &place);
  if (!owed || !site)
    return 0;
  if (!is_taken) {
    owed->blocked_weight_ns = number & FIRST_AT_SITE ? owed->blocked_ns : 0;
  } else if (number & FIRST_AT_SITE) {
    __sync_fetch_and_add(&site->total_ns, owed->blocked_ns);
    site->has_stack = 1;
  }
  return 0;
}

INLINE void remember_site(struct thread *thread, __u64 key) {
  __u16 tag = key >> 48 | 1;
  if ((__u16)thread->recent_sites != tag)
    thread->recent_sites = thread->recent_sites << 16 | tag;
}

// Whether this is the first waker of its site in this window. The thread's last site stands in for its script's frames.
INLINE bool is_first_waker(struct task_struct *task, struct thread *thread, __u64 kind, __u64 window) {
  __u32 place = mix(rough_site(task, thread, kind), (__u16)thread->recent_sites) % WAKER_MARKS;
  __u64 *mark = bpf_map_lookup_elem(&waker_marks, &place);
  if (!mark || *mark == window + 1)
    return 0;
  *mark = window + 1;
  return 1;
}
