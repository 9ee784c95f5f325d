// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Notes those facts of a runtime's frames that are gone or stale by the time that the agent looks.
#pragma once

#include "cpython.h"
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

// It sets `has_recipe`, so that one which arrives just now can't have notes overwrite the stack.
GLOBAL __u64 pages_for_notes(struct subject_of_notes *subject) {
  if (!subject || !current_recipe())
    return 0;
  subject->has_recipe = 1;
  return NOTE_PAGES;
}

// Gives whether there are any.
GLOBAL int take_notes(struct Notes *notes, struct subject_of_notes *subject) {
  if (!settings.read_user_memory || !notes || !subject || !subject->has_recipe)
    return 0;
  struct Recipe *recipe = current_recipe();
  if (!recipe)
    return 0;
  notes->recipe = recipe->serial;
  notes->count = 0;
  notes->is_cut = 0;
  if (recipe->runtime == RUNTIME_CPYTHON)
    return note_cpython(notes, subject, &recipe->python);
  return recipe->runtime == RUNTIME_V8 && note_v8(notes, subject);
}
