// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Takes the identity of V8's functions and compiled code. The agent's `v8/identity.rs` must get the same results.
#pragma once

#include "notes.h"

enum {
  V8_BLOCK_WORDS = 128,
  V8_BLOCK = V8_BLOCK_WORDS * 8,
  V8_MEMOS = 4096,
  // A memo lasts about a second, as a string's fingerprint can change once.
  V8_MEMO_SHIFT = 30,
};

// It lies at the end of the notes, since the stack has no room for it.
struct v8_work {
  __u64 words[9];
  __u64 block[V8_BLOCK_WORDS];
  __u64 task;
  struct V8 v8;
  struct V8Note note;
  // How many more blocks this snapshot may search.
  __u64 blocks_left;
  // The last script and its fingerprint, and the last function and code that were found.
  __u64 script, script_print, name, shared, scope, number;
  __u64 code, code_start, code_print, memo_key, literals, inlined;
  // The walk's next frame and its address, and the part of the stack that may yet be searched for one.
  __u64 frame, address, searched, search_end;
};

enum { V8_NOTE_ROOM = NOTE_WORDS - sizeof(struct v8_work) / 8 };

// The fingerprints of optimized code, which take many reads. `check` is the key mixed with the value, so that a torn
// entry is none.
struct v8_memo {
  __u64 check, print;
};

struct {
  __uint(type, BPF_MAP_TYPE_ARRAY);
  __uint(max_entries, V8_MEMOS);
  __type(key, __u32);
  __type(value, struct v8_memo);
} v8_memos SEC(".maps");

INLINE struct v8_work *v8_work(struct Notes *notes) { return (struct v8_work *)&notes->words[V8_NOTE_ROOM]; }

INLINE bool v8_is_object(__u64 word) { return (word & 7) == 1 && !(word >> USER_ADDRESS_BITS); }

INLINE __u64 v8_field(struct v8_work *work, __u64 object, __u64 offset) {
  return read_user(work->words, 8, object - 1 + offset) ? work->words[0] : 0;
}

// While the collector moves an object, its old copy is whole but for its first word, which leads to the new one.
INLINE __u32 v8_type(struct v8_work *work, __u64 map) {
  if (!(map & 1))
    map = v8_field(work, map + 1, 0);
  return v8_is_object(map) && read_user(work->words, 8, map - 1 + 8) ? (__u16)(work->words[0] >> 32) : ~0U;
}

// Its length and its hash. Without a hash, its last bytes stand in. 0 for an empty string.
GLOBAL __u64 v8_text_print(struct v8_work *work, __u64 string) {
  if (!settings.read_user_memory || !work)
    return 0;
  if (!read_user(work->words, 16, string - 1))
    return 0;
  __u64 header = work->words[1], length = header >> 32;
  if (!length || !(header & 1))
    return length ? header : 0;
  __u32 type = v8_type(work, work->words[0]);
  __u64 bytes = type & 8 ? length : 2 * length;
  if (type >= 128 || (type & 7) || bpf_probe_read_user(work->words, 16, (void *)(string - 1 + bytes)))
    return length;
  return mix_print(mix_print(length, work->words[0]), work->words[1]);
}

// A string that is made of others stays whole when those have died, so their fingerprints stand for it.
INLINE void v8_mix_in_name(struct v8_work *work) {
  for (__u32 step = 0; step < V8_NAME_STEPS && read_user(work->words, 32, work->name - 1); step++) {
    __u32 type = v8_type(work, work->words[0]);
    if (type >= 128 || !(type & 1))
      break;
    work->name = work->words[2];
    __u64 second = (type & 7) == 1 ? v8_text_print(work, work->words[3]) : 0;
    if (second)
      work->script_print = mix_print(work->script_print, second);
  }
  __u64 first = v8_text_print(work, work->name);
  work->script_print = mix_print(work->script_print, first) | 1;
}

INLINE __u64 v8_script_print(struct v8_work *work, __u64 script) {
  if (script == work->script)
    return work->script_print;
  if (!read_user(work->words, V8_SCRIPT_ID + 8, script - 1))
    return 0;
  if (work->words[V8_SCRIPT_TYPE / 8] == V8_SCRIPT_OF_WASM || v8_type(work, work->words[0]) != work->v8.script_type)
    return 0;
  work->script = script;
  work->name = work->words[V8_SCRIPT_NAME / 8];
  __u64 source = v8_text_print(work, work->words[V8_SCRIPT_SOURCE / 8]);
  work->script_print = mix_print(mix_print(0, work->words[V8_SCRIPT_ID / 8]), source);
  v8_mix_in_name(work);
  return work->script_print;
}

INLINE __u64 v8_name_print(struct v8_work *work, __u64 scope) {
  if (!read_user(work->words, 32, scope - 1))
    return 0;
  __u64 flags = work->words[1] >> (work->v8.scope_flags_shift & 63), locals = work->words[3] >> 32;
  __u64 slots = locals + (locals < V8_MAX_LOCAL_NAMES ? locals : 1);
  slots += ((flags & 15) == work->v8.longer_scope) + !!(flags & V8_SCOPE_HAS_CLASS);
  __u64 offset = work->v8.scope_variables + 8 * slots, print = 0;
  if (flags & V8_SCOPE_HAS_NAME) {
    print = v8_text_print(work, v8_field(work, scope, offset));
    offset += 16;
  }
  if (!print && (flags & V8_SCOPE_HAS_INFERRED_NAME))
    print = v8_text_print(work, v8_field(work, scope, offset));
  return print;
}

// For the function that this field leads to: of its script, its place there and its name. 0 if it is no function, and
// 1 if it has no JavaScript source.
GLOBAL __u64 v8_function_print(struct v8_work *work, __u64 holder, __u64 offset) {
  if (!settings.read_user_memory || !work)
    return 0;
  // The second bit marks a weak pointer.
  work->shared = v8_field(work, holder, offset) & ~2ULL;
  if (!read_user(work->words, 64, work->shared - 1))
    return 0;
  __u64 script = work->words[work->v8.shared_script / 8 % 8];
  work->scope = work->words[work->v8.shared_scope / 8 % 8];
  work->number = work->words[work->v8.shared_flags / 8 % 8] >> 32;
  if (v8_type(work, work->words[0]) != work->v8.shared_type)
    return 0;
  __u64 print = v8_script_print(work, script);
  return print ? mix_print(mix_print(print, work->number), v8_name_print(work, work->scope)) | 2 : 1;
}

// A chunk begins with its flags or its size, and a pointer follows. No machine code looks like that.
INLINE bool v8_is_in_heap(struct v8_work *work, __u64 address) {
  if (lies_in(address, work->v8.text_start, work->v8.text_end) || !read_user(work->words, 24, address & -V8_CHUNK))
    return 0;
  __u64 pointer = work->words[1] >> 32 ? work->words[1] : work->words[2];
  return !(work->words[0] >> 32) && pointer >= LOWEST_ADDRESS && !(pointer >> USER_ADDRESS_BITS) && pointer % 8 == 0;
}

// Whether code starts in the block's `index`th unit of alignment, or rather right after it. Its header leads to a
// `Code` object, which leads back.
GLOBAL int v8_code_starts(struct v8_work *work, __u64 block, __u64 index) {
  if (!settings.read_user_memory || !work)
    return 0;
  __u64 end = (index + 1) * V8_CODE_ALIGNMENT, header = (end - work->v8.stream_header) / 8;
  __u64 map = work->block[header % V8_BLOCK_WORDS], code = work->block[(header + 1) % V8_BLOCK_WORDS];
  if (!v8_is_object(map) || !v8_is_object(code) || v8_field(work, code, work->v8.code_start) != block + end)
    return 0;
  work->code = code;
  work->code_start = block + end;
  return 1;
}

// Gives whether the search for the start of the code at `address` is over.
GLOBAL int v8_search_block(struct v8_work *work, __u64 block, __u64 address) {
  if (!settings.read_user_memory || !work)
    return 1;
  if (!work->blocks_left || !read_user(work->block, V8_BLOCK, block))
    return 1;
  work->blocks_left--;
#pragma clang loop unroll(disable)
  for (__u64 unit = V8_BLOCK / V8_CODE_ALIGNMENT; unit > 0; unit--)
    if (block + unit * V8_CODE_ALIGNMENT <= address && v8_code_starts(work, block, unit - 1))
      return 1;
  return block % V8_CHUNK == 0;
}

// The function's own pointer to code would not do: a frame may run older code, or code that was made for a loop.
// Gives the kind of note for it.
GLOBAL __u32 v8_find_code(struct v8_work *work, __u64 address) {
  if (!settings.read_user_memory || !work)
    return V8_FUNCTION;
  if (!v8_is_in_heap(work, address))
    return V8_FUNCTION;
  work->code = 0;
#pragma clang loop unroll(disable)
  for (__u64 back = 0; back < V8_MAX_CODE; back += V8_BLOCK)
    if (v8_search_block(work, (address & -(__u64)V8_BLOCK) - back, address))
      break;
  if (!read_user(work->words, 16, work->code - 1 + (work->v8.code_flags & ~7U)))
    return V8_FUNCTION;
  __u32 *halves = (__u32 *)work->words, first = work->v8.code_flags & ~7U;
  __u32 kind = halves[(work->v8.code_flags - first) / 4 % 4] & 15, size = halves[(work->v8.code_size - first) / 4 % 4];
  if (address - work->code_start > size)
    return V8_FUNCTION;
  if (kind == work->v8.regexp_kind)
    return V8_REGEXP;
  __u32 tier = kind - work->v8.baseline_kind;
  return tier == 0 ? V8_BASELINE : tier <= 2 ? V8_OPTIMIZED : V8_FUNCTION;
}

INLINE struct v8_memo *v8_memo(struct v8_work *work) {
  __u32 place = work->memo_key % V8_MEMOS;
  return bpf_map_lookup_elem(&v8_memos, &place);
}

// Begins the fingerprint of the optimized code that was found last. Gives whether a memo had all of it.
GLOBAL int v8_recall_code(struct v8_work *work) {
  if (!settings.read_user_memory || !work)
    return 1;
  __u64 deopt = v8_field(work, work->code, work->v8.code_deopt), id = v8_field(work, deopt, work->v8.deopt_id);
  work->code_print = mix_print(mix_print(work->note.print, work->code_start), id);
  work->memo_key = mix_print(mix_print(work->code_print, work->task), bpf_ktime_get_ns() >> V8_MEMO_SHIFT);
  struct v8_memo *memo = v8_memo(work);
  __u64 known = memo ? memo->print : 0;
  if (memo && memo->check == (work->memo_key ^ known)) {
    work->code_print = known;
    return 1;
  }
  work->inlined = v8_field(work, deopt, V8_DEOPT_INLINED_COUNT) >> 32;
  work->literals = v8_field(work, deopt, work->v8.deopt_literals);
  return 0;
}

// For the optimized code that was found last, which is of the note's function.
GLOBAL __u32 v8_code_print(struct v8_work *work) {
  if (!settings.read_user_memory || !work)
    return 0;
  if (v8_recall_code(work))
    return work->code_print;
#pragma clang loop unroll(disable)
  for (__u64 index = 0; index < V8_MAX_INLINED; index++) {
    __u64 at = index;
    // Keeps the compiler from merging the two bounds into one that the verifier can't follow.
    asm volatile("" : "+r"(at));
    if (at >= work->inlined)
      break;
    __u64 print = v8_function_print(work, work->literals, V8_ARRAY_DATA + 8 * at);
    work->code_print = mix_print(work->code_print, print);
  }
  struct v8_memo *memo = v8_memo(work);
  if (memo)
    *memo = (struct v8_memo){.check = work->memo_key ^ work->code_print, .print = work->code_print};
  return work->code_print;
}
