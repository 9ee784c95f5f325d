// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Copies the frames that a running virtual thread has on the heap. The agent's hotspot/continuations.rs walks them, and
// reads the same for a thread that sleeps.
#pragma once

#include "notes.h"

// The verifier knows only the largest index and the largest size, and their sum must fit.
enum { HOTSPOT_PIECE_WORDS = 64, HOTSPOT_MAX_PIECES = NOTE_WORDS / HOTSPOT_PIECE_WORDS + 1 };

GLOBAL __u64 hotspot_referent(struct HotSpot *jvm, __u64 field) {
  if (!settings.read_user_memory || !jvm)
    return 0;
  if (jvm->references == HOTSPOT_COMPRESSED) {
    __u64 narrow = user_number(field, 4);
    return narrow ? jvm->heap_base + (narrow << (jvm->heap_shift & 31)) : 0;
  }
  __u64 word = user_word(field);
  return jvm->references == HOTSPOT_COLORED ? without_color(word) : word;
}

// Whether `thread` is the current thread's `JavaThread`.
INLINE bool hotspot_is_own(struct HotSpot *jvm, __u64 thread, __u64 sp) {
  if (!thread)
    return 0;
  __u64 base = user_word(thread + jvm->thread_stack_base), size = user_word(thread + jvm->thread_stack_size);
  return size < base && size >> 32 == 0 && lies_in(sp, base - size, base);
}

// Gives how many of the words it has added.
GLOBAL __u64 hotspot_add_piece(struct Notes *notes, __u64 address, __u64 words) {
  if (!settings.read_user_memory || !notes)
    return 0;
  __u64 count = notes->count;
  asm volatile("" : "+r"(count), "+r"(words));
  if (words > HOTSPOT_PIECE_WORDS)
    words = HOTSPOT_PIECE_WORDS;
  if (count > NOTE_WORDS - HOTSPOT_PIECE_WORDS || bpf_probe_read_user(&notes->words[count], 8 * words, (void *)address))
    return 0;
  notes->count = count + words;
  return words;
}

// Gives whether all of its frames had room.
GLOBAL int hotspot_add_chunk(struct Notes *notes, struct HotSpot *jvm, __u64 chunk) {
  if (!settings.read_user_memory || !notes || !jvm)
    return 0;
  __u64 sp = user_number(chunk + jvm->chunk_sp, 4), end = user_number(chunk + jvm->chunk_end, 4);
  if (jvm->chunk_arguments)
    end -= user_number(chunk + jvm->chunk_arguments, 4);
  if (sp >= end)
    return 1;
  __u64 count = notes->count, left = end - sp + 2, top = chunk + jvm->chunk_stack + 8 * end;
  asm volatile("" : "+r"(count));
  if (count >= NOTE_WORDS)
    return 0;
  notes->words[count] = left;
  notes->count = count + 1;
#pragma clang loop unroll(disable)
  for (__u32 piece = 0; piece < HOTSPOT_MAX_PIECES && left; piece++) {
    __u64 added = hotspot_add_piece(notes, top - 8 * left, left);
    if (!added)
      break;
    left -= added;
  }
  return !left;
}

// The innermost `ContinuationEntry`, or 0. Native code may use the thread's register for anything, so `subject` keeps
// what that held in Java code.
GLOBAL __u64 hotspot_entry(struct subject_of_notes *subject, struct HotSpot *jvm) {
  if (!settings.read_user_memory || !subject || !jvm)
    return 0;
  __u64 thread = java_thread_register(user_registers(bpf_get_current_task_btf()));
  if (hotspot_is_own(jvm, thread, subject->sp))
    subject->state = thread;
  else if (!hotspot_is_own(jvm, subject->state, subject->sp))
    return 0;
  return user_word(subject->state + jvm->thread_entry);
}

GLOBAL int note_hotspot(struct Notes *notes, struct subject_of_notes *subject) {
  struct HotSpot *jvm = settings.read_user_memory && notes && subject ? begin_notes(notes, RUNTIME_HOTSPOT) : 0;
  __u64 entry = jvm ? hotspot_entry(subject, jvm) : 0;
  if (!entry)
    return 0;
  notes->words[0] = entry;
  notes->count = 1;
  __u64 chunk = hotspot_referent(jvm, user_word(entry + HOTSPOT_ENTRY_CONTINUATION) + jvm->continuation_tail);
#pragma clang loop unroll(disable)
  for (__u32 nth = 0; nth < HOTSPOT_MAX_CHUNKS && chunk && hotspot_add_chunk(notes, jvm, chunk); nth++)
    chunk = hotspot_referent(jvm, chunk + jvm->chunk_parent);
  notes->is_cut = chunk != 0;
  return 1;
}
