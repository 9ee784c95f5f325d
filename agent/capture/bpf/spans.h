// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Reads the current thread's span: from OpenTelemetry's thread context, or from its goroutine's pprof labels.
#pragma once

#include "tls.h"

// Kept with a process's leader, and only the agent creates one.
struct {
  __uint(type, BPF_MAP_TYPE_TASK_STORAGE);
  __uint(map_flags, BPF_F_NO_PREALLOC);
  __type(key, int);
  __type(value, struct SpanRecipe);
} span_recipes SEC(".maps");

struct span_record {
  __u64 trace[2], span;
  __u8 valid, flags;
  __u16 attribute_bytes;
} __attribute__((packed));

struct go_string {
  __u64 start, length;
};

// As little-endian words: "span_id", "trace_id", and "profile_" before "id".
#define KEY_SPAN 0x64695f6e617073ULL
#define KEY_TRACE 0x64695f6563617274ULL
#define KEY_PROFILE 0x5f656c69666f7270ULL
#define KEY_ID 0x6469ULL

GLOBAL int read_span_record(struct SpanIds *ids, struct SpanRecipe *recipe, __u64 tls) {
  if (!settings.read_user_memory || !ids || !recipe)
    return 0;
  __u64 block = tls_block(recipe->tls_form, recipe->tls_module, tls);
  __u64 address = block ? user_word(block + recipe->tls_offset) : 0;
  struct span_record record;
  if (!address)
    return 0;
  if (bpf_probe_read_user(&record, sizeof(record), (void *)address)) {
    ids->form = SPAN_UNREADABLE;
  } else if (record.valid == 1 && record.span) {
    ids->trace[0] = record.trace[0];
    ids->trace[1] = record.trace[1];
    ids->span[0] = record.span;
    ids->is_sampled = record.flags & 1;
    ids->form = SPAN_IN_BYTES;
  }
  return 0;
}

// Copies the value if the key is one of ours.
GLOBAL int read_span_label(struct SpanIds *ids, __u64 key_at, __u64 value_at) {
  struct go_string text;
  if (!settings.read_user_memory || !ids || !read_user(&text, sizeof(text), key_at))
    return 0;
  __u64 key[2] = {}, length = text.length;
  if (length < 7 || length > 10 || bpf_probe_read_user(key, length, (void *)text.start))
    return 0;
  bool is_trace = length == 8 && key[0] == KEY_TRACE, is_span = length == 7 && key[0] == KEY_SPAN;
  // Pyroscope's older name gives way to the newer.
  bool is_profile = length == 10 && key[0] == KEY_PROFILE && key[1] == KEY_ID && ids->form != SPAN_IN_HEX;
  if (!(is_trace || is_span || is_profile) || !read_user(&text, sizeof(text), value_at) || !text.length)
    return 0;
  if (is_trace) {
    if (text.length == sizeof(ids->trace))
      bpf_probe_read_user(ids->trace, sizeof(ids->trace), (void *)text.start);
  } else if (text.length == sizeof(ids->span)) {
    ids->form = bpf_probe_read_user(ids->span, sizeof(ids->span), (void *)text.start) ? SPAN_UNREADABLE : SPAN_IN_HEX;
  } else if (!ids->form) {
    ids->form = SPAN_UNREADABLE;
  }
  return 0;
}

// From Go 1.24, a slice of keys and values. Gives whether it saw them all.
INLINE bool read_label_list(struct SpanIds *ids, __u64 labels) {
  struct go_string list;
  if (!read_user(&list, sizeof(list), labels))
    return 0;
#pragma clang loop unroll(disable)
  for (__u64 nth = 0; nth < SPAN_MAX_LABELS && nth < list.length; nth++) {
    __u64 key = list.start + nth * 2 * sizeof(list);
    read_span_label(ids, key, key + sizeof(list));
  }
  return list.length <= SPAN_MAX_LABELS;
}

// A byte of each key's hash, the keys, the values, and a further bucket. Gives that.
GLOBAL __u64 read_label_bucket(struct SpanIds *ids, __u64 bucket) {
  if (!settings.read_user_memory)
    return 0;
  __u64 hashes = user_word(bucket), key = bucket + sizeof(hashes);
#pragma clang loop unroll(disable)
  for (int slot = 0; slot < 8; slot++, hashes >>= 8, key += sizeof(struct go_string)) {
    if ((hashes & 0xff) >= SPAN_LEAST_HASH)
      read_span_label(ids, key, key + 8 * sizeof(struct go_string));
  }
  return user_word(bucket + SPAN_BUCKET_BYTES - sizeof(bucket));
}

// Before, a map. One this small is never found in the midst of growing.
INLINE bool read_label_map(struct SpanIds *ids, __u64 labels) {
  __u64 map = user_word(labels);
  __u64 power = user_word(map + 8) >> 8 & 0xff, head = user_word(map + 16), bucket = head;
  if (power > SPAN_MAX_BUCKET_POWER)
    return 0;
  __u64 end = head + (SPAN_BUCKET_BYTES << power);
#pragma clang loop unroll(disable)
  for (__u64 seen = 0; seen < SPAN_MAX_BUCKETS && bucket; seen++) {
    bucket = read_label_bucket(ids, bucket);
    if (!bucket && (head += SPAN_BUCKET_BYTES) < end)
      bucket = head;
  }
  return !bucket;
}

INLINE __u64 running_goroutine(__u64 m) {
  const __u64 m_in_g = __builtin_offsetof(struct go_g, m);
  __u64 g = user_word(m + M_CURG);
  if (user_word(g + m_in_g) != m)
    g = user_word(m + M_CURG + sizeof(m));
  return user_word(g + m_in_g) == m ? g : 0;
}

// For the current thread. On Linux 6.1 each call beneath takes at least 32 bytes of stack, so they nest only twice.
GLOBAL int read_span(struct SpanIds *ids, struct Who *who, __u64 tls, __u64 go_m) {
  if (!settings.read_user_memory || !ids || !who)
    return 0;
  *ids = (struct SpanIds){};
  struct SpanRecipe *recipe = bpf_task_storage_get(&span_recipes, current_leader(), 0, 0);
  if (!recipe || who->image_ns > recipe->made_ns)
    return 0;
  if (recipe->tls_form)
    read_span_record(ids, recipe, tls);
  __u64 g = !ids->form && recipe->go_form && go_m ? running_goroutine(go_m) : 0;
  __u64 labels = g ? user_word(g + recipe->go_labels) : 0;
  if (labels) {
    bool saw_all = recipe->go_form == SPAN_GO_MAP ? read_label_map(ids, labels) : read_label_list(ids, labels);
    if (!saw_all && !ids->form)
      ids->form = SPAN_UNREADABLE;
  }
  return 0;
}

// 0 outside any span, 2 in one that is known to be sampled, and 1 in another. It keeps the ids off its caller's stack.
GLOBAL __u32 class_of_span(struct Who *who, __u64 tls, __u64 go_m) {
  struct SpanIds ids = {};
  read_span(&ids, who, tls, go_m);
  return ids.form == SPAN_IN_BYTES || ids.form == SPAN_IN_HEX ? 1 + ids.is_sampled : 0;
}
