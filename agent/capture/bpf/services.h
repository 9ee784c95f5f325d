// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Only the agent knows services. To keep a crowd from using up its neighbours' stacks, a command in its cgroups will
// do.
#pragma once

#include "state.h"

enum { LONG_WAIT_NS = 250000000 };

// A long sleep, or an event loop at rest. A large node has thousands of these in each window, and they seldom hold work
// up. So they get less of what is reserved for each service.
INLINE bool is_dormant(__u64 kind, __u64 length_ns) {
  return length_ns >= LONG_WAIT_NS && (kind == WAIT_SLEEP || kind == WAIT_EVENT_LOOP);
}

INLINE void note_command(struct task_struct *task, struct thread *thread) {
  __u64 *name = (__u64 *)task->group_leader->comm;
  thread->command = (name[0] * 31 + name[1]) * 0x9e3779b97f4a7c15ULL >> 32;
}

// The hash differs in each window, so no two services share one for long.
INLINE __u64 service_of(struct thread *thread, __u64 window) { return mix(thread->cgroups + window, thread->command); }
