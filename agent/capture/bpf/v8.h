// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Notes the frames of V8. All its code keeps frame pointers. A note too many does no harm, since the agent finds the
// true frames by itself, and only then looks for their notes.
#pragma once

#include "v8_objects.h"

enum {
  V8_MAX_STEPS = 768,
  V8_MAX_BLOCKS = 1024,
  V8_MAX_FRAME = 1 << 20,
  // How much of the stack the native code under V8's last frame may take.
  V8_MAX_SEARCH = 96 << 10,
  // A frame that is no function's holds twice its type where the others hold their context.
  V8_ENTRY_MARK = 2,
  V8_CONSTRUCT_ENTRY_MARK = 4,
  V8_EXIT_MARK = 6,
  V8_MARKS_END = 96,
  V8_MAX_EXIT_FRAME = 256,
};

INLINE bool v8_is_exit_mark(__u64 word) { return lies_in(word, V8_EXIT_MARK, V8_MARKS_END) && word % 2 == 0; }

// Completes the note of a function that runs at `address`, and adds it.
INLINE void v8_add_note(struct Notes *notes, __u64 address, __u32 kind) {
  struct v8_work *work = v8_work(notes);
  work->note.address_and_kind = (address & ((1ULL << V8_KIND_SHIFT) - 1)) | (__u64)kind << V8_KIND_SHIFT;
  work->note.detail = 0;
  if (kind == V8_BASELINE)
    work->note.detail = address - work->code_start;
  if (kind == V8_OPTIMIZED)
    work->note.detail = v8_code_print(work);
  __u64 count = notes->count;
  asm volatile("" : "+r"(count));
  if (count > V8_NOTE_ROOM - sizeof(struct V8Note) / 8) {
    notes->is_cut = 1;
    return;
  }
  *(struct V8Note *)&notes->words[count] = work->note;
  notes->count = count + sizeof(struct V8Note) / 8;
}

// Its frame may not be built yet, or be gone. Optimized code knows its function anyway.
GLOBAL int v8_note_interrupted(struct Notes *notes, __u64 address) {
  if (!settings.read_user_memory || !notes)
    return 0;
  struct v8_work *work = v8_work(notes);
  __u32 kind = v8_find_code(work, address);
  if (kind == V8_FUNCTION)
    return 0;
  work->note = (struct V8Note){};
  if (kind == V8_OPTIMIZED) {
    __u64 holder = v8_field(work, work->code, work->v8.code_deopt), offset = work->v8.deopt_shared;
    if (work->v8.deopt_wraps_shared) {
      holder = v8_field(work, holder, offset);
      offset = 8;
    }
    work->note.print = v8_function_print(work, holder, offset);
    work->note.shared = work->shared;
  }
  v8_add_note(notes, address, kind);
  return 0;
}

// The word at the stack pointer, if a call ends there. A leaf without a frame returns to it.
GLOBAL __u64 v8_return_address(struct v8_work *work, __u64 sp) {
  if (!settings.read_user_memory || !work)
    return 0;
  __u64 address = v8_field(work, sp + 1, 0);
  if (address < LOWEST_ADDRESS || address >> USER_ADDRESS_BITS ||
      bpf_probe_read_user(work->words, 8, (void *)(address - 8)))
    return 0;
  __u8 *before = (__u8 *)work->words;
  return before[3] == 0xe8 || (before[6] == 0xff && (before[7] & 0xf8) == 0xd0) ? address : 0;
}

// Native code may use the frame pointer for anything. V8 leaves for it through an exit frame, which holds its mark and
// its own stack pointer. Gives whether to go on.
GLOBAL int v8_search_stack(struct v8_work *work) {
  if (!settings.read_user_memory || !work)
    return 0;
  __u64 from = work->searched, block = from & -(__u64)V8_BLOCK;
  if (from >= work->search_end || !read_user(work->block, V8_BLOCK, block))
    return 0;
  work->searched = block + V8_BLOCK;
#pragma clang loop unroll(disable)
  for (__u64 index = 0; index < V8_BLOCK_WORDS; index++) {
    __u64 slot = block + 8 * index;
    if (slot - work->block[index] <= V8_MAX_EXIT_FRAME && slot >= from) {
      work->searched = slot + 8;
      if (v8_is_exit_mark(v8_field(work, slot + 1, 8)))
        work->frame = slot + 16;
      break;
    }
  }
  return 1;
}

// Notes one frame, and moves to its caller's. Gives whether to go on.
GLOBAL int v8_step(struct Notes *notes) {
  if (!settings.read_user_memory || !notes)
    return 0;
  struct v8_work *work = v8_work(notes);
  __u64 frame = work->frame, address = work->address;
  work->frame = work->address = 0;
  if (!frame)
    return v8_search_stack(work);
  if (!read_user(work->words, 32, frame - 16))
    return 1;
  __u64 function = work->words[0], mark = work->words[1], caller = work->words[2];
  work->address = without_signature(work->words[3]);
  if (lies_in(caller, frame + 16, frame + V8_MAX_FRAME))
    work->frame = caller;
  if (mark == V8_ENTRY_MARK || mark == V8_CONSTRUCT_ENTRY_MARK) {
    // C++ may have the same number there, but hardly the rest: no last exit, or one that has its mark.
    __u64 exit = v8_field(work, frame + 1, -V8_LAST_EXIT);
    if (lies_in(exit, frame + 16, frame + V8_MAX_FRAME) && v8_is_exit_mark(v8_field(work, exit + 1, -8)))
      work->frame = exit;
    else if (!exit && notes->count)
      work->search_end = 0;
    return 1;
  }
  if (!v8_is_object(mark) || !v8_is_object(function))
    return 1;
  work->note.frame = frame;
  __u64 print = work->note.print = v8_function_print(work, function, work->v8.function_shared);
  work->note.shared = work->shared;
  if (print)
    v8_add_note(notes, address, print == 1 ? V8_BUILTIN : v8_find_code(work, address));
  return !notes->is_cut;
}

// Linux 6.1 takes at least 32 bytes of the stack for each call, and there is no room for one more below this.
GLOBAL int note_v8(struct Notes *notes, struct subject_of_notes *subject) {
  struct V8 *v8 = settings.read_user_memory && notes && subject ? begin_notes(notes, RUNTIME_V8) : 0;
  if (!v8)
    return 0;
  struct v8_work *work = v8_work(notes);
  work->task = bpf_get_current_task();
  work->v8 = *v8;
  work->blocks_left = V8_MAX_BLOCKS;
  work->script = work->script_print = 0;
  work->searched = subject->sp;
  // A thread's own storage lies above its stack.
  work->search_end = subject->sp + lesser(subject->tls - subject->sp, V8_MAX_SEARCH);
  v8_note_interrupted(notes, subject->ip);
  work->frame = lies_in(subject->frame_pointer, subject->sp, subject->sp + V8_MAX_FRAME) ? subject->frame_pointer : 0;
  work->address = HAS_LINK_REGISTER ? without_signature(subject->link) : v8_return_address(work, subject->sp);
#pragma clang loop unroll(disable)
  for (__u32 step = 0; step < V8_MAX_STEPS; step++)
    if (!v8_step(notes))
      return 1;
  notes->is_cut = 1;
  return 1;
}
