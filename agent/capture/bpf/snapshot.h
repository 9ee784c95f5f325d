// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Copies the current thread's registers and the used part of its stacks into the ring.
#pragma once

#include "meter.h"
#include "runtimes.h"
#include "spans.h"
#include "stacks.h"
#include "target.h"

INLINE bool has_user_state(struct task_struct *task, struct thread *thread) {
  // Amid an exec the registers still belong to the old program. The kernel's io_uring workers have none.
  return thread->mm && (__u64)task->mm == thread->mm && user_registers(task)->ip;
}

INLINE void fill_context(struct Context *context, struct task_struct *task, struct thread *thread, bool has_user,
                         long kernel_bytes) {
  context->has_user = has_user;
  context->kernel_frames = kernel_bytes > 0 ? (__u64)kernel_bytes / sizeof(__u64) : 0;
  context->stack_top = thread->stack_top;
  context->tls = tls_base(task);
  context->go_link = 0;
  bpf_probe_read_kernel(context->registers, sizeof(struct registers), user_registers(task));
}

// A reservation's size must be a constant, hence the classes. Reading straight into it needs no scratch space,
// which a sample could interrupt.
INLINE struct Snapshot *reserve_and_copy(struct Stacks *stacks, struct subject_of_notes *noted,
                                         const __u64 class_pages) {
  struct Snapshot *snapshot = bpf_ringbuf_reserve(&records, sizeof(*snapshot) + class_pages * STACK_PAGE, 0);
  if (!snapshot)
    return 0;
  snapshot->context.stacks = *stacks;
  // Read back from the record, where the verifier doesn't follow them, and so walks the loop only once.
  volatile struct Extent *extents = snapshot->context.stacks.extents;
  char *copy = (char *)(snapshot + 1);
#pragma clang loop unroll(disable)
  for (__u64 page = 0; page < class_pages && page < MAX_SNAPSHOT_PAGES; page++) {
    __u64 first = extents[0].pages, at = page;
    // Keeps the compiler from merging the two bounds into one that the verifier can't follow.
    asm volatile("" : "+r"(at));
    if (at >= first + extents[1].pages)
      break;
    // Without a branch, which would double the verifier's paths. All ones while the page is of the first stack.
    __u64 in_first = (__s64)(at - first) >> 63;
    asm volatile("" : "+r"(in_first));
    __u64 base = (extents[0].base & in_first) | ((extents[1].base - first * STACK_PAGE) & ~in_first);
    __u64 address = base + at * STACK_PAGE;
    snapshot->holes[page] = bpf_probe_read_user(copy + page * STACK_PAGE, STACK_PAGE, (void *)address);
  }
  // After the loop, which the verifier would otherwise walk once for each runtime.
  snapshot->has_notes = 0;
  if (class_pages > NOTE_PAGES)
    snapshot->has_notes = take_notes((struct Notes *)(copy + (class_pages - NOTE_PAGES) * STACK_PAGE), noted);
  return snapshot;
}

// The chain reaches past the limit of a copy.
GLOBAL __u64 follow_frame_pointers(struct Snapshot *snapshot, __u64 frame) {
  if (!settings.read_user_memory || !snapshot)
    return 0;
  __u64 count = 0;
#pragma clang loop unroll(disable)
  for (; count < MAX_LINKS && read_user(snapshot->links[count], sizeof(snapshot->links[0]), frame); count++)
    frame = snapshot->links[count][0];
  return count;
}

// Linux 6.1 allows a chain of calls 512 bytes of stack. So this and the next are apart, and their variables share room.
INLINE void find_own_stacks(struct Stacks *stacks, struct task_struct *task, struct thread *thread) {
  struct landmarks known = landmarks_of(task, thread);
  find_stacks(stacks, &known);
  thread->go_m = known.go_m;
  thread->snapshots++;
}

INLINE struct Snapshot *copy_and_note(struct Stacks *stacks, struct task_struct *task, struct thread *thread) {
  struct subject_of_notes noted = subject_of_notes(task, thread);
  __u64 pages = stacks->extents[0].pages + stacks->extents[1].pages + pages_for_notes(&noted);
  struct Snapshot *snapshot;
  if (pages <= 2)
    snapshot = reserve_and_copy(stacks, &noted, 2);
  else if (pages <= 4)
    snapshot = reserve_and_copy(stacks, &noted, 4);
  else if (pages <= 8)
    snapshot = reserve_and_copy(stacks, &noted, 8);
  else if (pages <= 24)
    snapshot = reserve_and_copy(stacks, &noted, 24);
  else
    snapshot = reserve_and_copy(stacks, &noted, MAX_SNAPSHOT_PAGES + NOTE_PAGES);
  thread->runtime_state = noted.state;
  return snapshot;
}

// Null if the ring is full. The caller adds what the record needs, and then calls `send_snapshot`.
INLINE struct Snapshot *take_snapshot(void *program_context, struct task_struct *task, struct thread *thread) {
  __u64 now = bpf_ktime_get_ns();
  bool has_user = has_user_state(task, thread);
  struct Stacks stacks = {};
  struct Snapshot *snapshot;
  if (!settings.read_user_memory || !has_user) {
    snapshot = reserve_and_copy(&stacks, 0, 0);
  } else {
    find_own_stacks(&stacks, task, thread);
    snapshot = copy_and_note(&stacks, task, thread);
  }
  if (!snapshot)
    return 0;

  snapshot->time_ns = now;
  snapshot->subject.found = 0;
  describe(&snapshot->who, task, thread);
  long kernel_bytes = bpf_get_stack(program_context, snapshot->context.kernel, sizeof(snapshot->context.kernel), 0);
  fill_context(&snapshot->context, task, thread, has_user, kernel_bytes);
  snapshot->link_count = 0;
  snapshot->span.form = 0;
  if (settings.read_user_memory && has_user) {
    snapshot->link_count = follow_frame_pointers(snapshot, frame_pointer(user_registers(task)));
    if (HAS_LINK_REGISTER)
      snapshot->context.go_link = parked_link(thread->go_m);
    read_span(&snapshot->span, &snapshot->who, tls_base(task), thread->go_m);
  }
  return snapshot;
}

// For a task that is no target. Its kernel stack tells whether an interrupt runs, and nothing else of it is taken.
INLINE struct Snapshot *take_kernel_snapshot(void *program_context) {
  struct Stacks none = {};
  struct Snapshot *snapshot = reserve_and_copy(&none, 0, 0);
  if (!snapshot)
    return 0;
  snapshot->time_ns = bpf_ktime_get_ns();
  snapshot->who = (struct Who){};
  snapshot->subject.found = 0;
  snapshot->link_count = 0;
  snapshot->span.form = 0;
  snapshot->context.has_user = 0;
  long bytes = bpf_get_stack(program_context, snapshot->context.kernel, sizeof(snapshot->context.kernel), 0);
  snapshot->context.kernel_frames = bytes > 0 ? (__u64)bytes / sizeof(__u64) : 0;
  return snapshot;
}

INLINE void send_snapshot(struct Snapshot *snapshot, __u32 record, __u32 meter) {
  __u64 began = snapshot->time_ns;
  snapshot->record = record;
  // A runtime's frames must be read while they are fresh.
  submit(snapshot, record == RECORD_CPU || record == RECORD_EVENT || snapshot->has_notes);
  charge(meter, 1, lesser(bpf_ktime_get_ns() - began, LONGEST_SNAPSHOT_NS));
}
