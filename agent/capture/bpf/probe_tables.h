// SPDX-License-Identifier: MIT OR GPL-2.0-only
// What probes have counted, and the calls that they wait for the end of.
//
// A probe may fire under any lock of the kernel's, even a hash map's own. So these tables are arrays in which a place
// is claimed by one atomic exchange, and nothing is allocated or locked. An entry is known by a 64-bit tag of its key.
#pragma once

#include "buckets.h"
#include "state.h"

// How many places an entry may lie in.
enum { TALLY_WAYS = 16, CALL_WAYS = 8 };

struct open_call {
  __u64 tag;
  __u64 since_ns;
  // Only in the entry that says how many of one thread's beginnings have had no end yet.
  __u32 depth;
  // The probe that loses it if its place is taken.
  __u32 probe;
  struct Groups groups;
};

// The agent sizes these four.
struct {
  __uint(type, BPF_MAP_TYPE_ARRAY);
  __uint(max_entries, 1);
  __type(key, __u32);
  __type(value, struct Site);
} probe_sites SEC(".maps");

struct {
  __uint(type, BPF_MAP_TYPE_ARRAY);
  __uint(map_flags, BPF_F_MMAPABLE);
  __uint(max_entries, 1);
  __type(key, __u32);
  __type(value, struct Probe);
} probe_states SEC(".maps");

struct {
  __uint(type, BPF_MAP_TYPE_ARRAY);
  __uint(map_flags, BPF_F_MMAPABLE);
  __uint(max_entries, 1);
  __type(key, __u32);
  __type(value, struct Tally);
} probe_tallies SEC(".maps");

struct {
  __uint(type, BPF_MAP_TYPE_ARRAY);
  __uint(max_entries, 1);
  __type(key, __u32);
  __type(value, struct open_call);
} probe_calls SEC(".maps");

// A free place has the tag 0.
INLINE __u64 as_tag(__u64 sum) { return sum | 1ULL << 63; }

// These two give a place, or OPEN_CALLS, which has no entry.
GLOBAL __u32 find_call(__u64 tag) {
#pragma clang loop unroll(disable)
  for (__u32 way = 0; way < CALL_WAYS; way++) {
    __u32 place = (tag + way) % OPEN_CALLS;
    struct open_call *call = bpf_map_lookup_elem(&probe_calls, &place);
    if (call && call->tag == tag)
      return (tag + way) % OPEN_CALLS;
  }
  return OPEN_CALLS;
}

INLINE void count_forgotten(__u32 place) {
  struct Probe *probe = bpf_map_lookup_elem(&probe_states, &place);
  if (probe)
    __sync_fetch_and_add(&probe->forgotten, 1);
}

// A call that an exception has left never ends. So where no place is free, the oldest is taken.
GLOBAL __u32 claim_call(__u64 tag, __u32 probe) {
  __u32 oldest = find_call(tag);
  if (oldest < OPEN_CALLS)
    return oldest;
  __u64 oldest_ns = ~0ULL;
#pragma clang loop unroll(disable)
  for (__u32 way = 0; way < CALL_WAYS; way++) {
    __u32 place = (tag + way) % OPEN_CALLS;
    struct open_call *call = bpf_map_lookup_elem(&probe_calls, &place);
    if (!call)
      break;
    if (!call->tag && !__sync_val_compare_and_swap(&call->tag, 0, tag)) {
      call->depth = 0;
      call->probe = probe;
      return (tag + way) % OPEN_CALLS;
    }
    if (call->since_ns < oldest_ns) {
      oldest_ns = call->since_ns;
      oldest = (tag + way) % OPEN_CALLS;
    }
  }
  struct open_call *call = bpf_map_lookup_elem(&probe_calls, &oldest);
  __u64 held = call ? call->tag : 0;
  if (!call || __sync_val_compare_and_swap(&call->tag, held, tag) != held) {
    count_forgotten(probe);
    return OPEN_CALLS;
  }
  if (held)
    count_forgotten(call->probe);
  call->depth = 0;
  call->probe = probe;
  return oldest;
}

INLINE struct open_call *call_at(__u32 place) { return bpf_map_lookup_elem(&probe_calls, &place); }

// Fails if the place was taken for another call meanwhile.
INLINE bool release_call(struct open_call *call, __u64 tag) {
  return __sync_val_compare_and_swap(&call->tag, tag, 0) == tag;
}

// Gives whether there was room.
GLOBAL int add_to_tally(struct TallyKey *key, struct Probe *probe, __u64 hits, __u64 length_ns, __u32 step) {
  if (!key || !probe)
    return 0;
  __u64 tag = probe->seed;
#pragma clang loop unroll(full)
  for (__u32 word = 0; word < sizeof(*key) / sizeof(tag); word++)
    tag = mix(tag, ((__u64 *)key)[word]);
  tag = as_tag(tag);
  // The agent empties one half of the table while the other fills.
  __u32 half = probe->epoch % 2 * TALLIES;
  bool may_add = key->groups.is_other || probe->tallies < probe->most_tallies;
#pragma clang loop unroll(disable)
  for (__u32 way = 0; way < TALLY_WAYS; way++) {
    __u32 place = half + (tag + way) % TALLIES;
    struct Tally *tally = bpf_map_lookup_elem(&probe_tallies, &place);
    if (!tally || (!tally->tag && !may_add))
      break;
    if (!tally->tag && !__sync_val_compare_and_swap(&tally->tag, 0, tag)) {
      tally->key = *key;
      __sync_fetch_and_add(&probe->tallies, 1);
    }
    if (*(volatile __u64 *)&tally->tag != tag)
      continue;
    __sync_fetch_and_add(&tally->hits, hits);
    if (key->octave != UNTIMED) {
      __sync_fetch_and_add(&tally->counts[step % OCTAVE_STEPS], 1);
      __sync_fetch_and_add(&tally->sum_ns, length_ns);
    }
    return 1;
  }
  return 0;
}

INLINE void count_hit(struct TallyKey *key, struct Probe *probe, __u64 hits, __u64 length_ns, __u32 step) {
  if (add_to_tally(key, probe, hits, length_ns, step))
    return;
  key->groups = (struct Groups){.is_other = 1};
  if (!add_to_tally(key, probe, hits, length_ns, step))
    __sync_fetch_and_add(&probe->no_room, 1);
}
