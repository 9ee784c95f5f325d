// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Notes the frames of CRuby. The agent's ruby/notes.rs does the same for a thread that sleeps, and must get the same
// fingerprints.
#pragma once

#include "notes.h"
#include "tls.h"

// How an execution context begins. Control frames grow down from the end of its stack, which has `size` words.
struct ruby_stack {
  __u64 start, size, frame;
};

// It lies at the end of the notes, since the stack has no room for it.
struct ruby_work {
  struct Ruby ruby;
  struct ruby_stack stack;
  __u64 frame[RUBY_FRAME_EP + 1], body[RUBY_BODY_FIRST_LINE + 1], object[5], text[RUBY_TEXT_BYTES / 8];
  // The method or class, the enclosing environment, and the flags.
  __u64 environment[3];
  __u64 print, text_start, text_length;
  struct RubyFrame noted;
};

enum { RUBY_HEAD_WORDS = sizeof(struct RubyHead) / 8, RUBY_NOTE_ROOM = NOTE_WORDS - sizeof(struct ruby_work) / 8 };

INLINE struct ruby_work *ruby_work(struct Notes *notes) { return (struct ruby_work *)&notes->words[RUBY_NOTE_ROOM]; }

INLINE void ruby_mix(struct ruby_work *work, __u64 word) { work->print = mix_print(work->print, word); }

INLINE __u64 ruby_stack_end(struct ruby_stack *stack) { return stack->start + 8 * stack->size; }

// Whether the thread-local word at `slot` leads to an execution context.
GLOBAL int ruby_read_stack(struct ruby_stack *stack, struct Ruby *ruby, __u64 slot) {
  if (!settings.read_user_memory || !stack || !ruby || !read_user(stack, sizeof(*stack), user_word(slot)))
    return 0;
  __u64 end = ruby_stack_end(stack);
  return lies_in(stack->size, RUBY_MIN_STACK, RUBY_MAX_STACK) && lies_in(stack->frame, stack->start, end) &&
         (end - stack->frame) % ruby->frame_size == 0;
}

// A stripped Ruby doesn't tell which of its few thread-local words `ruby_current_ec` is. Leaves its index in `subject`.
GLOBAL int ruby_find_stack(struct ruby_stack *stack, struct Ruby *ruby, struct subject_of_notes *subject) {
  if (!settings.read_user_memory || !stack || !ruby || !subject)
    return 0;
  __u64 block = tls_block(ruby->tls_form, ruby->tls_module, subject->tls);
  if (!block)
    return 0;
  block += ruby->tls_offset;
  if (subject->state < ruby->tls_words && ruby_read_stack(stack, ruby, block + 8 * subject->state))
    return 1;
#pragma clang loop unroll(disable)
  for (__u64 nth = 0; nth < RUBY_MAX_TLS_WORDS && nth < ruby->tls_words; nth++) {
    subject->state = nth;
    if (ruby_read_stack(stack, ruby, block + 8 * nth))
      return 1;
  }
  return 0;
}

// Looks for the method in the environment that was read last, and else reads the enclosing one. Gives whether to go on.
GLOBAL int ruby_seek_method(struct ruby_work *work) {
  if (!settings.read_user_memory || !work)
    return 0;
  __u64 entry = work->environment[0], type = user_word(entry) & RUBY_IMEMO_MASK;
  if (type == RUBY_IMEMO_SVAR) {
    entry = user_word(entry + 8);
    type = user_word(entry) & RUBY_IMEMO_MASK;
  }
  if (type == RUBY_IMEMO_METHOD) {
    work->noted.method = entry;
    ruby_mix(work, user_word(user_word(entry + 8 * RUBY_METHOD_DEFINITION) + 8 * RUBY_DEFINITION_SERIAL));
    return 0;
  }
  return !(work->environment[2] & VM_ENV_FLAG_LOCAL) &&
         read_user(work->environment, sizeof(work->environment), (work->environment[1] & ~3ULL) - 16);
}

// Finds a string's bytes, or those of an array's first element. Gives whether it could.
GLOBAL int ruby_find_text(struct ruby_work *work, __u64 text) {
  if (!settings.read_user_memory || !work || !read_user(work->object, sizeof(work->object), text))
    return 0;
  if ((work->object[0] & RUBY_T_MASK) == RUBY_T_ARRAY) {
    text = work->object[0] & RUBY_FL_USER1 ? work->object[2] : user_word(work->object[4]);
    if (!read_user(work->object, sizeof(work->object), text))
      return 0;
  }
  work->text_length = work->object[2];
  work->text_start = text + 24;
  if (work->object[0] & RUBY_FL_USER1) {
    work->text_start = work->object[3];
  } else if (work->ruby.has_length_in_flags) {
    work->text_length = work->object[0] >> 14 & 0x1f;
    work->text_start = text + 16;
  }
  return (work->object[0] & RUBY_T_MASK) == RUBY_T_STRING;
}

// Copies a text for one of the innermost frames. It also goes into the fingerprint of code that is no method, as freed
// code's successor at its address often has its strings' addresses too. A method's serial number tells enough.
GLOBAL int ruby_note_text(struct Notes *notes, __u64 text, __u32 is_path) {
  if (!settings.read_user_memory || !notes)
    return 0;
  struct ruby_work *work = ruby_work(notes);
  __u64 nth = (notes->count - RUBY_HEAD_WORDS) / (sizeof(struct RubyFrame) / 8);
  bool is_method = work->noted.code >> RUBY_FLAGS_SHIFT & RUBY_IS_METHOD;
  if ((is_method && nth >= RUBY_SPELLED) || !ruby_find_text(work, text))
    return 0;
  __u64 size = work->text_length;
  asm volatile("" : "+r"(nth), "+r"(size));
  if (nth < RUBY_SPELLED && size <= sizeof(((struct RubyText *)0)->bytes)) {
    struct RubyText *copy = &((struct RubyHead *)notes->words)->texts[nth][is_path & 1];
    copy->length = bpf_probe_read_user(copy->bytes, size, (void *)work->text_start) ? 0 : size;
  }
  COMPILER_BARRIER();
  if (work->noted.code >> RUBY_FLAGS_SHIFT & RUBY_IS_METHOD)
    return 0;
  size = work->text_length;
  ruby_mix(work, size);
  asm volatile("" : "+r"(size));
  if (size > sizeof(work->text))
    size = sizeof(work->text);
  __builtin_memset(work->text, 0, sizeof(work->text));
  bpf_probe_read_user(work->text, size, (void *)(work->text_start + work->text_length - size));
  for (__u32 word = 0; word < RUBY_TEXT_BYTES / 8; word++)
    ruby_mix(work, work->text[word]);
  return 0;
}

INLINE void ruby_note_code(struct Notes *notes) {
  struct ruby_work *work = ruby_work(notes);
  if (!read_user(work->object, 24, work->frame[RUBY_FRAME_ISEQ]) ||
      (work->object[0] & RUBY_IMEMO_MASK) != RUBY_IMEMO_ISEQ ||
      !read_user(work->body, sizeof(work->body), work->object[2])) {
    work->noted.method = 0;
    return;
  }
  work->noted.code |= work->object[2];
  // YJIT leaves `pc` unset until a frame's first call.
  __u64 position = (work->frame[RUBY_FRAME_PC] - work->body[RUBY_BODY_INSTRUCTIONS]) / 8;
  if (position <= work->body[0] >> 32)
    work->noted.position = position;
  ruby_mix(work, work->body[0] >> 32 << 32 | (__u32)work->body[RUBY_BODY_FIRST_LINE]);
  ruby_note_text(notes, work->body[RUBY_BODY_LABEL], 0);
  ruby_note_text(notes, work->body[RUBY_BODY_PATH], 1);
}

// Notes one frame, and moves to its caller. Gives whether to go on.
GLOBAL int ruby_step(struct Notes *notes) {
  if (!settings.read_user_memory || !notes)
    return 0;
  struct ruby_work *work = ruby_work(notes);
  if (work->stack.frame >= ruby_stack_end(&work->stack))
    return 0;
  notes->is_cut = 1;
  if (!read_user(work->frame, sizeof(work->frame), work->stack.frame) ||
      !read_user(work->environment, sizeof(work->environment), work->frame[RUBY_FRAME_EP] - 16))
    return 0;
  work->stack.frame += work->ruby.frame_size;
  __u64 flags = work->environment[2], magic = flags & VM_FRAME_MAGIC_MASK;
  if (magic != VM_FRAME_MAGIC_DUMMY && magic != VM_FRAME_MAGIC_IFUNC) {
    bool is_method = magic == VM_FRAME_MAGIC_METHOD || magic == VM_FRAME_MAGIC_CFUNC || flags & VM_FRAME_FLAG_BMETHOD;
    __u64 marks = (flags & VM_FRAME_FLAG_FINISH ? RUBY_IS_ENTRY : 0) | (is_method ? RUBY_IS_METHOD : 0);
    work->noted = (struct RubyFrame){.code = marks << RUBY_FLAGS_SHIFT, .position = RUBY_NO_POSITION};
    work->print = 0;
#pragma clang loop unroll(disable)
    for (__u32 turn = 0; turn < RUBY_MAX_NESTING && ruby_seek_method(work); turn++)
      ;
    COMPILER_BARRIER();
    if (magic != VM_FRAME_MAGIC_CFUNC)
      ruby_note_code(notes);
    work->noted.print = work->print;
    __u64 index = notes->count;
    asm volatile("" : "+r"(index));
    if (index > RUBY_NOTE_ROOM - sizeof(work->noted) / 8)
      return 0;
    *(struct RubyFrame *)&notes->words[index] = work->noted;
    notes->count = index + sizeof(work->noted) / 8;
  }
  notes->is_cut = 0;
  return 1;
}

GLOBAL int ruby_steps(struct Notes *notes) { return FOR_A_BATCH(ruby_step(notes)); }

GLOBAL int note_ruby(struct Notes *notes, struct subject_of_notes *subject) {
  struct Ruby *ruby = settings.read_user_memory && notes && subject ? begin_notes(notes, RUNTIME_RUBY) : 0;
  if (!ruby)
    return 0;
  struct ruby_work *work = ruby_work(notes);
  work->ruby = *ruby;
  if (!ruby_find_stack(&work->stack, ruby, subject))
    return 1;
  struct RubyHead *head = (struct RubyHead *)notes->words;
  for (__u32 nth = 0; nth < RUBY_SPELLED; nth++)
    head->texts[nth][0].length = head->texts[nth][1].length = 0;
  notes->count = RUBY_HEAD_WORDS;
  if (FOR_A_BATCH(ruby_steps(notes)))
    notes->is_cut = 1;
  return 1;
}

GLOBAL __u64 ruby_site(struct subject_of_notes *subject) {
  struct Recipe *recipe = settings.read_user_memory && subject ? recipe_of(RUNTIME_RUBY) : 0;
  struct ruby_stack stack = {};
  if (!recipe || !ruby_find_stack(&stack, (struct Ruby *)recipe->body, subject))
    return 0;
  __u64 key = 0;
#pragma clang loop unroll(disable)
  for (int nth = 0; nth < SITE_FRAMES && stack.frame < ruby_stack_end(&stack); nth++) {
    key = mix(key, user_word(stack.frame + 8 * RUBY_FRAME_PC));
    stack.frame += ((struct Ruby *)recipe->body)->frame_size;
  }
  return key;
}
