// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Notes those facts of a runtime's frames that are gone or stale by the time that the agent looks.
//
// Each runtime's reader is a global function, which the kernel verifies by itself and which has its own stack frame and
// its own recipe. A tail call can't take its place: none may hold a ring's reservation, and the copies of a probe's
// program for different kernel functions can't share an array of programs.
#pragma once

#include "cpython.h"
#include "hotspot.h"
#include "php.h"
#include "ruby.h"
#include "v8.h"

INLINE struct subject_of_notes subject_of_notes(struct task_struct *task, struct thread *thread) {
  struct registers *registers = user_registers(task);
  return (struct subject_of_notes){
      .tls = tls_base(task),
      .ip = registers->ip,
      .sp = registers->sp,
      .frame_pointer = frame_pointer(registers),
      .link = link_register(registers),
      .state = thread->runtime_state,
  };
}

// It sets `runtime`, so that a recipe which arrives just now can't have notes overwrite the stack.
GLOBAL __u64 pages_for_notes(struct subject_of_notes *subject) {
  struct Recipe *recipe = current_recipe();
  if (!subject || !recipe)
    return 0;
  subject->runtime = recipe->runtime;
  return NOTE_PAGES;
}

// Gives whether there are any.
INLINE int take_notes(struct Notes *notes, struct subject_of_notes *subject) {
  switch (subject->runtime) {
  case RUNTIME_CPYTHON:
    return note_cpython(notes, subject);
  case RUNTIME_V8:
    return note_v8(notes, subject);
  case RUNTIME_HOTSPOT:
    return note_hotspot(notes, subject);
  case RUNTIME_PHP:
    return note_php(notes);
  case RUNTIME_RUBY:
    return note_ruby(notes, subject);
  default:
    return 0;
  }
}

// An interpreter's calls take no native stack, so there the script's own frames name the site of a wait. 0 for any
// other thread.
INLINE __u64 script_site(struct subject_of_notes *subject, __u32 may_search) {
  pages_for_notes(subject);
  switch (subject->runtime) {
  case RUNTIME_CPYTHON:
    return python_site(subject, may_search);
  case RUNTIME_PHP:
    return php_site();
  case RUNTIME_RUBY:
    return ruby_site(subject);
  default:
    return 0;
  }
}
