// SPDX-License-Identifier: MIT OR GPL-2.0-only
// What the readers of all runtimes' frames share.
#pragma once

#include "goroutine.h"

// So many of the innermost frames name the site of a wait.
enum { SITE_FRAMES = 8 };

// The current thread, in a form that a global function can take.
struct subject_of_notes {
  // As its recipe has it, or 0.
  __u64 runtime;
  __u64 tls, ip, sp, frame_pointer, link;
  // What the reader left here at this thread's last snapshot, or 0. It may be from before an exec.
  __u64 state;
};

// Kept with a process's leader. After an exec a recipe outlives its program for a moment, and the agent then drops the
// notes by its fingerprint.
struct {
  __uint(type, BPF_MAP_TYPE_TASK_STORAGE);
  __uint(map_flags, BPF_F_NO_PREALLOC);
  __type(key, int);
  __type(value, struct Recipe);
} recipes SEC(".maps");

INLINE struct Recipe *current_recipe(void) { return bpf_task_storage_get(&recipes, current_leader(), 0, 0); }

// For a process that the current one has just forked. A server's worker is busy before the agent has heard of it.
INLINE void bequeath_recipe(struct task_struct *child) {
  struct Recipe *recipe = current_recipe();
  if (!recipe || recipe->is_outdated)
    return;
  struct Recipe *copy = bpf_task_storage_get(&recipes, child, recipe, BPF_LOCAL_STORAGE_GET_F_CREATE);
  if (copy)
    copy->is_inherited = 1;
}

// One of the agent's may already be for the new program, so only the agent removes that.
INLINE void outdate_recipe(struct task_struct *task) {
  struct Recipe *recipe = bpf_task_storage_get(&recipes, task, 0, 0);
  if (!recipe)
    return;
  recipe->is_outdated = 1;
  if (recipe->is_inherited)
    bpf_task_storage_delete(&recipes, task);
}

// Of up to 4 bytes. 0 if it can't be read.
INLINE __u32 user_number(__u64 address, const __u32 size) {
  __u32 number = 0;
  bpf_probe_read_user(&number, size, (void *)address);
  return number;
}

// The agent's `mix` must get the same result.
INLINE __u64 mix_print(__u64 print, __u64 word) {
  print = (print ^ word) * PRINT_MIXER;
  return print ^ print >> 32;
}

// Null unless the current process has this runtime.
INLINE struct Recipe *recipe_of(__u64 runtime) {
  struct Recipe *recipe = current_recipe();
  return recipe && recipe->runtime == runtime ? recipe : 0;
}

// Gives the body of the recipe that the notes then follow, or null.
INLINE void *begin_notes(struct Notes *notes, __u64 runtime) {
  struct Recipe *recipe = recipe_of(runtime);
  if (!recipe)
    return 0;
  notes->recipe = recipe->fingerprint;
  notes->count = 0;
  notes->is_cut = 0;
  return recipe->body;
}

// Evaluates `step` until it is 0, and so many times at most. Gives its last value. A long walk is a batch of batches,
// since the verifier follows each turn of a loop but each function only once.
enum { STEPS_PER_BATCH = 32 };
#define FOR_A_BATCH(step)                                                                                              \
  ({                                                                                                                   \
    int goes_on = 1;                                                                                                   \
    _Pragma("clang loop unroll(disable)") for (__u32 turn = 0; turn < STEPS_PER_BATCH && goes_on; turn++) goes_on =    \
        step;                                                                                                          \
    goes_on;                                                                                                           \
  })
