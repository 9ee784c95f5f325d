// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Notes the frames of PHP, with their names. The agent's php/notes.rs does the same for a thread that sleeps.
#pragma once

#include "notes.h"

enum { PHP_KNOWN_TEXTS = 64, PHP_INDEX_BITS = 16 };

// It lies at the end of the notes, since the stack has no room for it.
struct php_work {
  __u64 frame[ZEND_FRAME_PREVIOUS + 1], function[3], text[3];
  struct {
    __u64 file;
    __u32 first_line, last_line;
  } source;
  __u64 next_frame, function_file, opline_in_register;
  struct PhpFrame noted;
  __u32 line;
  // The addresses of some texts that are noted already, each above its index.
  __u64 known[PHP_KNOWN_TEXTS];
};

enum { PHP_NOTE_ROOM = NOTE_WORDS - sizeof(struct php_work) / 8 };

INLINE struct php_work *php_work(struct Notes *notes) { return (struct php_work *)&notes->words[PHP_NOTE_ROOM]; }

// Gives the index of a `zend_string` among the notes. One that doesn't fit or can't be read cuts them.
GLOBAL __u32 php_note_text(struct Notes *notes, __u64 address) {
  if (!settings.read_user_memory || !notes || !address)
    return PHP_NO_TEXT;
  struct php_work *work = php_work(notes);
  __u64 *known = &work->known[(address >> 3 ^ address >> 9) % PHP_KNOWN_TEXTS];
  if (*known >> PHP_INDEX_BITS == address)
    return (__u16)*known;
  bool is_text = read_user(work->text, sizeof(work->text), address) && (work->text[0] >> 32 & 0xf) == ZEND_IS_STRING;
  __u64 index = notes->count, length = work->text[2];
  asm volatile("" : "+r"(index), "+r"(length));
  if (length > PHP_TEXT_BYTES)
    length = PHP_TEXT_BYTES;
  if (!is_text || index >= PHP_NOTE_ROOM - PHP_TEXT_BYTES / 8 ||
      bpf_probe_read_user(&notes->words[index + 1], length, (void *)(address + ZEND_STRING_DATA))) {
    notes->is_cut = 1;
    return PHP_NO_TEXT;
  }
  notes->words[index] = PHP_TEXT | length;
  notes->count = index + 1 + (length + 7) / 8;
  *known = address << PHP_INDEX_BITS | index;
  return index;
}

// A frame's saved instruction is rubbish until its first call, so only a line of its own function counts. Else 0.
GLOBAL __u32 php_line(struct php_work *work, __u64 opline) {
  if (!settings.read_user_memory || !work || !read_user(&work->line, sizeof(work->line), opline + ZEND_OP_LINE))
    return 0;
  return work->line >= work->source.first_line && work->line <= work->source.last_line ? work->line : 0;
}

// Notes one frame, and moves to its caller. Gives whether to go on.
GLOBAL int php_step(struct Notes *notes) {
  if (!settings.read_user_memory || !notes)
    return 0;
  struct php_work *work = php_work(notes);
  if (!work->next_frame)
    return 0;
  notes->is_cut = 1;
  if (!read_user(work->frame, sizeof(work->frame), work->next_frame))
    return 0;
  work->next_frame = work->frame[ZEND_FRAME_PREVIOUS];
  __u64 function = work->frame[ZEND_FRAME_FUNCTION];
  if (function && !read_user(work->function, sizeof(work->function), function))
    return 0;
  notes->is_cut = 0;
  // The engine links in frames without a function, as for a generator that delegates.
  if (!function)
    return 1;
  work->noted = (struct PhpFrame){.file = PHP_NO_TEXT, .flags = PHP_IS_INTERNAL};
  if ((__u8)work->function[0] != ZEND_INTERNAL_FUNCTION) {
    notes->is_cut = !read_user(&work->source, sizeof(work->source), function + work->function_file);
    work->noted.flags = work->frame[ZEND_FRAME_CALL_INFO] & ZEND_CALL_TOP ? PHP_IS_TOP : 0;
    work->noted.file = php_note_text(notes, work->source.file);
    work->noted.start_line = work->source.first_line;
    work->noted.line = php_line(work, work->opline_in_register) ?: php_line(work, work->frame[ZEND_FRAME_OPLINE]);
  }
  work->opline_in_register = 0;
  work->noted.name = php_note_text(notes, work->function[1]);
  work->noted.class = php_note_text(notes, user_word(work->function[2] + ZEND_CLASS_NAME));
  __u64 index = notes->count;
  asm volatile("" : "+r"(index));
  if (notes->is_cut || index > PHP_NOTE_ROOM - sizeof(work->noted) / 8) {
    notes->is_cut = 1;
    return 0;
  }
  *(struct PhpFrame *)&notes->words[index] = work->noted;
  notes->count = index + sizeof(work->noted) / 8;
  return 1;
}

GLOBAL int php_steps(struct Notes *notes) { return FOR_A_BATCH(php_step(notes)); }

GLOBAL int note_php(struct Notes *notes) {
  struct Php *php = settings.read_user_memory && notes ? begin_notes(notes, RUNTIME_PHP) : 0;
  if (!php)
    return 0;
  struct php_work *work = php_work(notes);
  __builtin_memset(work->known, 0, sizeof(work->known));
  work->function_file = php->function_file;
  work->next_frame = user_word(php->current_frame);
  work->opline_in_register = php_opline_register(user_registers(bpf_get_current_task_btf()), work->next_frame);
  if (FOR_A_BATCH(php_steps(notes)))
    notes->is_cut = 1;
  return 1;
}

// By lines, since a script's code has other addresses in each request unless OPcache holds it.
GLOBAL __u64 php_site(void) {
  struct Recipe *recipe = settings.read_user_memory ? recipe_of(RUNTIME_PHP) : 0;
  if (!recipe)
    return 0;
  __u64 key = 0, frame = user_word(((struct Php *)recipe->body)->current_frame);
#pragma clang loop unroll(disable)
  for (int nth = 0; nth < SITE_FRAMES && frame; nth++) {
    __u64 function = user_word(frame + 8 * ZEND_FRAME_FUNCTION);
    bool is_internal = (__u8)user_word(function) == ZEND_INTERNAL_FUNCTION;
    key = mix(key, is_internal ? function : (__u32)user_word(user_word(frame) + ZEND_OP_LINE));
    frame = user_word(frame + 8 * ZEND_FRAME_PREVIOUS);
  }
  return key;
}
