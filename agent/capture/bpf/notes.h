// SPDX-License-Identifier: MIT OR GPL-2.0-only
// What the readers of all runtimes' frames share.
#pragma once

#include "goroutine.h"

// The current thread, in a form that a global function can take.
struct subject_of_notes {
  __u64 has_recipe;
  __u64 tls, ip, sp, frame_pointer, link;
  // What the reader left here at this thread's last snapshot, or 0. It may be from before an exec.
  __u64 state;
};

// Kept with a process's leader, and only the agent creates one. After an exec a recipe outlives its program for a
// moment, and the agent then drops the notes by their serial number.
struct {
  __uint(type, BPF_MAP_TYPE_TASK_STORAGE);
  __uint(map_flags, BPF_F_NO_PREALLOC);
  __type(key, int);
  __type(value, struct Recipe);
} recipes SEC(".maps");

INLINE struct Recipe *current_recipe(void) { return bpf_task_storage_get(&recipes, current_leader(), 0, 0); }
