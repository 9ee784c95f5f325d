// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Notes the frames of CPython. The agent's cpython/notes.rs does the same for a thread that sleeps.
#pragma once

#include "notes.h"

enum { PYTHON_HEAD_WORDS = sizeof(struct PythonHead) / sizeof(__u64) };

// A state, and the interpreter whose states come after those of its own.
struct python_search {
  __u64 interpreter, thread;
};

INLINE __u64 python_field(__u64 object, __u32 offset) { return object ? user_word(object + offset) : 0; }

// The innermost frame of `thread`, if that is the current thread's state.
INLINE __u64 python_frame(struct Python *python, __u64 thread, __u64 tls) {
  if (!is_thread(python_field(thread, python->thread_id), tls))
    return 0;
  if (python->thread_frame) {
    // From 3.15, a state that runs nothing has one frame all the same.
    __u64 frame = python_field(thread, python->thread_frame);
    bool is_base = frame && python->frame_mark && !python_field(frame, python->frame_previous) &&
                   user_number(frame + python->frame_mark, 1) >= PYTHON_OWNED_BY_LOOP;
    return is_base ? 0 : frame;
  }
  return python_field(python_field(thread, python->thread_cframe), python->cframe_frame);
}

// Moves on by one state. Gives whether the search is over.
GLOBAL int python_search_on(struct Python *python, struct python_search *at, __u64 tls) {
  if (!settings.read_user_memory || !python || !at)
    return 1;
  if (at->thread) {
    at->thread = python_field(at->thread, python->thread_next);
  } else if (at->interpreter) {
    at->thread = python_field(at->interpreter, python->interpreter_threads);
    at->interpreter = python_field(at->interpreter, python->interpreter_next);
  } else {
    return 1;
  }
  return python_frame(python, at->thread, tls) != 0;
}

// By content: a freed code object's successor at its address often has its strings' addresses too.
GLOBAL __u64 python_mix_text(struct PythonHead *head, __u64 print, struct Python *python, __u64 text) {
  if (!settings.read_user_memory || !head || !python)
    return 0;
  __u64 length = python_field(text, python->text_length), size = length;
  asm volatile("" : "+r"(size));
  if (size > sizeof(head->scratch))
    size = sizeof(head->scratch);
  __builtin_memset(head->scratch, 0, sizeof(head->scratch));
  if (text)
    bpf_probe_read_user(head->scratch, size, (void *)(text + python->text_data + length - size));
  print = mix_print(print, length);
  for (__u32 nth = 0; nth < PYTHON_TEXT_BYTES / 8; nth++)
    print = mix_print(print, head->scratch[nth]);
  return print;
}

INLINE __u32 python_copy_text(__u8 *into, const __u64 room, struct Python *python, __u64 text) {
  __u64 length = python_field(text, python->text_length);
  return length > room || bpf_probe_read_user(into, length, (void *)(text + python->text_data)) ? 0 : length;
}

GLOBAL int python_spell(struct PythonSpelling *into, struct Python *python, __u64 name, __u64 file) {
  if (!settings.read_user_memory || !into || !python)
    return 0;
  into->name_length = python_copy_text(into->name, sizeof(into->name), python, name);
  into->file_length = python_copy_text(into->file, sizeof(into->file), python, file);
  return 0;
}

// Gives the caller's frame, or 0.
//
// For a few instructions a new frame's link is stale, and may lead to rubbish or in a circle. Following that to the
// limit would hold the thread for milliseconds, as a read that faults is slow.
GLOBAL __u64 python_note(struct Notes *notes, struct Python *python, __u64 frame) {
  if (!settings.read_user_memory || !notes || !python)
    return 0;
  struct PythonHead *head = (struct PythonHead *)notes->words;
  notes->is_cut = 1;
  if (frame == head->milestone) {
    notes->count = 0;
    return 0;
  }
  __u64 count = notes->count, nth = (count - PYTHON_HEAD_WORDS) / 2;
  if (count > NOTE_WORDS - 2)
    return 0;
  if (!(nth & (nth + 1)))
    head->milestone = frame;
  __u64 *entry = &notes->words[count];
  __u64 mark = python->frame_mark ? user_number(frame + python->frame_mark, 1) : 0;
  entry[0] = mark << PYTHON_MARK_SHIFT;
  entry[1] = frame;
  if (mark < PYTHON_OWNED_BY_LOOP) {
    // From 3.14 its lowest bit is a tag.
    __u64 code = python_field(frame, python->frame_code) & ((1ULL << USER_ADDRESS_BITS) - 8);
    __u64 name = python_field(code, python->code_name), file = python_field(code, python->code_file);
    if (!python_field(file, python->text_length) && !python_field(name, python->text_length))
      return 0;
    entry[0] |= code;
    entry[1] = (__u32)(user_number(frame + python->frame_instruction, 4) - (python->frame_mark ? code : 0));
    __u64 print = mix_print(user_number(code + python->code_first_line, 4), python_field(code, python->code_lines));
    entry[1] |= python_mix_text(head, python_mix_text(head, print, python, name), python, file) << 32;
    nth = (notes->count - PYTHON_HEAD_WORDS) / 2;
    // Keeps the compiler from testing one value and indexing with another.
    asm volatile("" : "+r"(nth));
    if (nth < PYTHON_SPELLED)
      python_spell(&head->spellings[nth], python, name, file);
  }
  notes->count += 2;
  notes->is_cut = 0;
  return python_field(frame, python->frame_previous);
}

enum { PYTHON_SEARCH_BATCHES = PYTHON_MAX_STATES / STEPS_PER_BATCH };

GLOBAL int python_search_batch(struct Python *python, struct python_search *at, __u64 tls) {
#pragma clang loop unroll(disable)
  for (__u32 turn = 0; turn < STEPS_PER_BATCH; turn++)
    if (python_search_on(python, at, tls))
      return 1;
  return 0;
}

// Gives the thread's innermost frame, and leaves its state in `subject`.
GLOBAL __u64 python_find(struct subject_of_notes *subject, struct Python *python) {
  if (!settings.read_user_memory || !subject || !python)
    return 0;
  // With one interpreter, a thread has one state. With several, the newest that runs is the one that counts.
  struct python_search at = {.interpreter = user_word(python->interpreters)};
  if (python_field(at.interpreter, python->interpreter_next) || !python_frame(python, subject->state, subject->tls)) {
#pragma clang loop unroll(disable)
    for (__u32 turn = 0; turn < PYTHON_SEARCH_BATCHES && !python_search_batch(python, &at, subject->tls); turn++)
      ;
    subject->state = at.thread;
  }
  return python_frame(python, subject->state, subject->tls);
}

// Gives the frame after a batch of them, or 0.
GLOBAL __u64 python_notes(struct Notes *notes, struct Python *python, __u64 frame) {
#pragma clang loop unroll(disable)
  for (__u32 turn = 0; turn < STEPS_PER_BATCH && frame; turn++)
    frame = python_note(notes, python, frame);
  return frame;
}

GLOBAL int note_cpython(struct Notes *notes, struct subject_of_notes *subject) {
  struct Python *python = settings.read_user_memory && notes && subject ? begin_notes(notes, RUNTIME_CPYTHON) : 0;
  if (!python)
    return 0;
  __u64 frame = python_find(subject, python);
  if (!frame)
    return 1;
  struct PythonHead *head = (struct PythonHead *)notes->words;
  head->milestone = 0;
  head->cframe = python->thread_cframe ? python_field(subject->state, python->thread_cframe) : 0;
  notes->count = PYTHON_HEAD_WORDS;
#pragma clang loop unroll(disable)
  for (__u32 turn = 0; turn < STEPS_PER_BATCH && frame; turn++)
    frame = python_notes(notes, python, frame);
  return 1;
}

GLOBAL __u64 python_site(struct subject_of_notes *subject, __u32 may_search) {
  struct Recipe *recipe = settings.read_user_memory && subject ? recipe_of(RUNTIME_CPYTHON) : 0;
  if (!recipe)
    return 0;
  struct Python *python = (struct Python *)recipe->body;
  __u64 key = 0, frame = may_search ? python_find(subject, python) : python_frame(python, subject->state, subject->tls);
#pragma clang loop unroll(disable)
  for (int nth = 0; nth < SITE_FRAMES && frame; nth++) {
    key = mix(key, python_field(frame, python->frame_code) + user_number(frame + python->frame_instruction, 4));
    frame = python_field(frame, python->frame_previous);
  }
  return key;
}
