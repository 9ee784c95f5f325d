// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Decides whether a wait or a system call is among its process's slowest of this window.
#pragma once

#include "services.h"
#include "spans.h"

enum {
  BOARD_BITS = 12,
  BOARD_PROBES = 4,
  // Under the floor, dormant waits keep to so many boards, and take none from another contest.
  DORMANT_BOARDS = 512,
  // Calls within spans have contests of their own, so that slower ones outside leave a histogram its exemplars.
  CONTESTS_PER_CLASS = 1 << 14,
};

// When a contest loses its board, or two CPUs write to one, the price is a stack too many.
struct board {
  __u32 owner, window;
  __u64 longest_ns[SLOWEST];
};

struct {
  __uint(type, BPF_MAP_TYPE_ARRAY);
  __uint(max_entries, 1 << BOARD_BITS);
  __type(key, __u32);
  __type(value, struct board);
} boards SEC(".maps");

// Two busy contests on one board would reset it for each other all the time.
INLINE struct board *board_of(__u64 hash, __u32 window, bool gives_way) {
  struct board *board = 0;
#pragma clang loop unroll(disable)
  for (__u32 probe = 0; probe < BOARD_PROBES; probe++) {
    __u32 place = ((hash >> 32) + probe) & ((gives_way ? DORMANT_BOARDS : 1 << BOARD_BITS) - 1);
    board = bpf_map_lookup_elem(&boards, &place);
    if (!board || board->window != window)
      break;
    if (board->owner == (__u32)hash)
      return board;
  }
  if (!board || (gives_way && board->window == window))
    return 0;
  *board = (struct board){hash, window, {}};
  return board;
}

// For the current thread.
INLINE __u32 contest_of_call(struct task_struct *task, struct thread *thread) {
  __u32 class = settings.read_user_memory ? class_of_span(&thread->totals.who, tls_base(task), thread->go_m) : 0;
  return (__u32)WAIT_KINDS + thread->call.number + CONTESTS_PER_CLASS * class;
}

// `contest` is a kind of wait, or WAIT_KINDS plus a call's number, within the class of its span. `so_far_ns` is the
// length with which this very call has entered before, or 0.
//
// The floor is the whole host's. Under it, what is slow still enters if it clearly outdoes all of its service.
GLOBAL int enters_slowest(struct thread *thread, __u32 contest, __u64 length_ns, __u64 so_far_ns, __u64 floor_ns) {
  struct Control *control = shared();
  if (!thread || !control || length_ns < lesser(floor_ns, SLOW_WAIT_NS))
    return 0;
  bool is_under = length_ns < floor_ns;
  __u64 window = control->window;
  __u64 entrant = is_under ? service_of(thread, window) : (__u64)thread->totals.who.pid << 32;
  bool gives_way = is_under && contest > WAIT_THROTTLED && is_dormant(thread->last_kind, length_ns);
  // No window is 0, as an unused board's is.
  struct board *board = board_of(mix(entrant, contest), window + 1, gives_way);
  if (!board)
    return 0;
  // By a margin, or waits of one length would keep outdoing each other.
  if (is_under ? length_ns - length_ns / 4 <= board->longest_ns[0]
               : length_ns - length_ns / 16 <= board->longest_ns[SLOWEST - 1])
    return 0;
  for (__u32 rank = 0; rank < SLOWEST && length_ns != so_far_ns; rank++) {
    __u64 held = board->longest_ns[rank];
    board->longest_ns[rank] = greater(held, length_ns);
    length_ns = lesser(held, length_ns);
  }
  return 1;
}
