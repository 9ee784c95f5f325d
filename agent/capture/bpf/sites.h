// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Adds up the slow waits of each site: a place in one process that waits. Each site gets at least one stack in each
// window, and the agent scales its stacks to its time. So a site's time is exact, however busy its neighbours are.
#pragma once

#include "reason.h"
#include "runtimes.h"
#include "services.h"

enum {
  SITE_PROBES = 8,
  // So much of the top of a stack is searched for return addresses.
  SITE_WORDS = 64,
  // A word is taken for a library's return address if it is this near the system call, and too odd to point to data.
  LIBRARY_REACH = 1 << 28,
  DATA_ALIGNMENT = HAS_LINK_REGISTER ? 8 : 4,
  WAKER_MARKS = 4096,
  // The waker that a site asks for can go to another at the same place, as all of Go's are.
  WAKER_ASKS = 3,
  // In units of what wakes the reader, this is half of the ring.
  SITES_UNTIL_WAKES = 4,
  // Once a window has had all its sites, there are so many more for long waits, which can't come often.
  SITES_FOR_LONG_WAITS = 3000,
  // And each service may still take up this many.
  RESERVED_SITES = 16,
  SERVICE_SLOTS = 256,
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

// For a hash of a place that waits: twice the last window in which its waker was wanted, and 1 more if that was taken.
struct {
  __uint(type, BPF_MAP_TYPE_ARRAY);
  __uint(max_entries, WAKER_MARKS);
  __type(key, __u32);
  __type(value, __u64);
} waker_marks SEC(".maps");

// For a hash of a service: what it has used of its reserve in the window in the upper half.
struct {
  __uint(type, BPF_MAP_TYPE_ARRAY);
  __uint(max_entries, SERVICE_SLOTS);
  __type(key, __u32);
  __type(value, __u64);
} site_reserves SEC(".maps");

// Too large for our own stack. The one program that uses it doesn't interrupt itself.
struct {
  __uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
  __uint(max_entries, 1);
  __type(key, __u32);
  __type(value, __u64[SITE_WORDS]);
} stack_tops SEC(".maps");

// Two callers of one function often have frames of one size, so the depth alone would take them for one site.
GLOBAL __u64 mix_return_addresses(__u64 key, __u64 sp, __u64 ip, __u64 code, __u64 code_end) {
  __u32 only = 0;
  __u64 *words = bpf_map_lookup_elem(&stack_tops, &only);
  if (!settings.read_user_memory || !words)
    return key;
  // A shallow stack ends before that, at the end of a page.
  __u64 rest_of_page = -sp % (SITE_WORDS * sizeof(*words));
  asm volatile("" : "+r"(rest_of_page));
  if (bpf_probe_read_user(words, SITE_WORDS * sizeof(*words), (void *)sp))
    bpf_probe_read_user(words, rest_of_page % (SITE_WORDS * sizeof(*words)), (void *)sp);
#pragma clang loop unroll(disable)
  for (int nth = 0; nth < SITE_WORDS; nth++) {
    // Without a branch, so that the verifier has one path to follow.
    __u64 is_outside = ((words[nth] - code) | (code_end - words[nth]) | words[nth]) >> 63;
    __u64 is_far = ((words[nth] - ip + LIBRARY_REACH) | (ip + LIBRARY_REACH - words[nth]) | words[nth]) >> 63;
    __u64 is_aligned = (words[nth] % DATA_ALIGNMENT - 1) >> 63;
    asm volatile("" : "+r"(is_outside), "+r"(is_far), "+r"(is_aligned));
    __u64 is_other = is_outside & (is_far | is_aligned);
    asm volatile("" : "+r"(is_other));
    key = key * 31 + (words[nth] & (is_other - 1));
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
  struct Who *who = &thread->totals.who;
  __u64 *name = (__u64 *)who->name, *whole_name = (__u64 *)task->comm;
  name[0] = whole_name[0];
  name[1] = whole_name[1];
  if (is_in_crowd(task, thread))
    drop_number_from_name(who);
  __u64 key = who->image_ns + name[0];
  key = mix(key, (__u64)thread->totals.who.pid << 16 | thread->pending.blocked_kind << 8 | thread->awaits);
  key = mix(key + name[1], thread->place);
  // The busiest waits are those of event loops, and a thread has one of those at a depth.
  if (!has_user || (thread->pending.blocked_kind == WAIT_EVENT_LOOP && !thread->go_m))
    return key | 1;
  struct subject_of_notes subject = subject_of_notes(task, thread);
  __u64 of_runtime = thread->go_m ? go_site(subject.frame_pointer) : script_site(&subject, !thread->recent_sites);
  thread->runtime_state = subject.state;
  if (!of_runtime)
    key = mix_return_addresses(key, subject.sp, subject.ip, task->mm->start_code, task->mm->end_code);
  return mix(key, of_runtime) | 1;
}

// Takes the room for one more site, in the current thread's service. A crowd of processes uses up the window's sites
// and then its own reserve, but not its neighbours'.
INLINE bool take_room_for_site(struct thread *thread, struct Control *control) {
  if ((__s64)control->sites_left > (thread->pending.blocked_ns >= LONG_WAIT_NS ? -SITES_FOR_LONG_WAITS : 0)) {
    __sync_fetch_and_add(&control->sites_left, -1);
    return 1;
  }
  __u64 window = control->window;
  __u32 slot = service_of(thread, window) % SERVICE_SLOTS;
  __u64 *used = bpf_map_lookup_elem(&site_reserves, &slot);
  if (!used || is_dormant(thread->pending.blocked_kind, thread->pending.blocked_ns) ||
      *used >= (window << 32) + RESERVED_SITES)
    return 0;
  *used = greater(*used, window << 32) + 1;
  return 1;
}

// A site's stack can wait for its next turn, and so never takes the part of the ring that others need.
INLINE bool ring_has_room(void) {
  return bpf_ringbuf_query(&records, BPF_RB_AVAIL_DATA) < SITES_UNTIL_WAKES * settings.wake_bytes;
}

// Gives 1 more than the site's place in the table, or 0 if there is no room. Then the wait is sampled as a fast one is.
GLOBAL __u32 find_site(__u64 key, struct thread *thread) {
  struct Control *control = shared();
  if (!control || !thread)
    return 0;
  __u32 half = control->window % 2 * WAIT_SITES;
#pragma clang loop unroll(disable)
  for (__u32 probe = 0; probe < SITE_PROBES; probe++) {
    __u32 place = half + ((key >> 32) + probe * (key >> 16 | 1)) % WAIT_SITES;
    struct WaitSite *site = bpf_map_lookup_elem(&wait_sites, &place);
    if (!site || (!site->key && !take_room_for_site(thread, control)))
      return 0;
    __u64 held = site->key ?: __sync_val_compare_and_swap(&site->key, 0, key);
    if (!held || held == key)
      return place + 1;
  }
  return 0;
}

// Gives the site's number, or 0 if the wait is left to the samples. With `FIRST_AT_SITE`, this wait is to bring the
// site's first stack, and its time is added later.
INLINE __u32 add_to_site(struct PendingStack *pending, struct WaitSite *site, __u32 number, struct Control *control) {
  if (site->has_stack) {
    __sync_fetch_and_add(&site->total_ns, pending->blocked_ns);
    return number;
  }
  site->early_ns += pending->blocked_ns;
  if (site->early_ns < control->site_floor_ns || !ring_has_room())
    return 0;
  // A site's first stack counts only if it stays the only one, so that it biases nothing.
  pending->blocked_weight_ns = pending->blocked_weight_ns ?: 1;
  return number | FIRST_AT_SITE;
}

INLINE struct WaitSite *site_numbered(__u32 number) {
  __u32 place = (number & ~FIRST_AT_SITE) - 1;
  return bpf_map_lookup_elem(&wait_sites, &place);
}

// `number` is from `add_to_site`. If the snapshot failed, only a wait that the site doesn't hold is lost.
GLOBAL int snapshot_for_site(struct PendingStack *pending, __u32 number, int is_taken) {
  struct WaitSite *site = site_numbered(number);
  if (!pending || !site)
    return 0;
  if (!is_taken) {
    pending->blocked_weight_ns = number & FIRST_AT_SITE ? pending->blocked_ns : 0;
    pending->exact |= EXACT_BLOCKED;
    return 0;
  }
  if (number & FIRST_AT_SITE)
    __sync_fetch_and_add(&site->total_ns, pending->blocked_ns);
  site->has_stack = 1;
  if (pending->waker_weight_ns)
    site->waker_asks = WAKER_ASKS;
  return 0;
}

INLINE void remember_site(struct thread *thread, __u64 key) {
  __u16 tag = key >> 48 | 1;
  if ((__u16)thread->recent_sites != tag)
    thread->recent_sites = thread->recent_sites << 16 | tag;
}

// A waker can't read the memory of the thread that it wakes. So the site at which that waited before stands in for the
// frames of its present wait.
INLINE __u64 *waker_mark(struct thread *thread) {
  __u32 place = mix(thread->place + ((__u64)thread->totals.who.pid << 32), (__u16)thread->recent_sites) % WAKER_MARKS;
  return bpf_map_lookup_elem(&waker_marks, &place);
}

// Has the next wait like the current thread's last one take its waker's stack.
INLINE void ask_for_waker(struct thread *thread, struct WaitSite *site, struct Control *control) {
  if ((__s64)control->sites_left <= 0 && is_dormant(thread->pending.blocked_kind, thread->pending.blocked_ns))
    return;
  site->waker_asks++;
  __u64 *mark = waker_mark(thread);
  if (mark)
    *mark = 2 * (control->window + 1);
  thread->wants_waker = 1;
}

// Whether a site has asked for this waker, or the wait is the first of its like that is worth one by itself.
INLINE bool is_first_waker(struct thread *thread, struct Control *control, __u64 length) {
  bool is_long = length >= greater(control->site_floor_ns, 2 * settings.tick_ns);
  __u64 *mark = is_long || thread->wants_waker ? waker_mark(thread) : 0, wanted = 2 * (control->window + 1);
  if (!mark || *mark == wanted + 1)
    return 0;
  if ((*mark != wanted && !(is_long && (__s64)control->sites_left > 0)) || !ring_has_room())
    return 0;
  *mark = wanted + 1;
  thread->wants_waker = 0;
  return 1;
}
