// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Adds a wait that has ended to its thread's totals, and decides what its stack would be taken for.
#pragma once

#include "buckets.h"
#include "reason.h"
#include "slowest.h"

// The period drops so many low bits, so that a length of hours can be divided by it without overflow.
enum { CREDIT_BITS = 28, DROPPED_BITS = 8 };

// The time that a wait's stack would stand for, or 0 if it gets none. The expected value is the wait's length.
INLINE __u64 weigh(__u32 *credit, __u64 period_ns, __u64 length_ns) {
  if (length_ns >= period_ns)
    return length_ns;
  // Credit starts at random and carries over, so the weights are never a whole period from the truth.
  __u64 period = period_ns >> DROPPED_BITS;
  *credit = *credit % (1 << CREDIT_BITS) + ((length_ns << (CREDIT_BITS - DROPPED_BITS)) + period / 2) / period;
  return period_ns * (*credit >> CREDIT_BITS);
}

INLINE bool is_slow(struct thread *thread, struct Control *control, __u32 contest, __u64 length) {
  return length >= control->fast_below_ns && enters_slowest(thread, contest, length, 0, control->slow_floor_ns);
}

// Leaves a wait to the samples. Its stack gets the `weight` of a period if it passes the end of one.
INLINE void add_sampled(struct thread *thread, struct Control *control, __u64 kind, __u64 length, __u64 *weight) {
  struct EndedWaits *ended = &thread->totals.waits[kind];
  __u64 before = ended->sampled_ns + thread->sampling_offset_ns, bits = control->fast_period_bits;
  ended->all_ns += length;
  ended->sampled_ns += length;
  if ((before ^ (before + length)) >> bits) {
    *weight = 1ULL << bits;
    thread->has_pending = 1;
  }
}

// The same, unless it is as long as a period, and so sure to have a stack.
INLINE void add_without_site(struct thread *thread, struct Control *control, __u64 kind, __u64 length, __u64 *weight,
                             __u32 exact) {
  if (!(length >> control->fast_period_bits))
    return add_sampled(thread, control, kind, length, weight);
  thread->totals.waits[kind].all_ns += length;
  thread->pending.exact |= exact;
  *weight = length;
  thread->has_pending = 1;
}

INLINE void count_in_run_queue(struct thread *thread, __u64 length) {
  __u64 mantissa, slot = at_most(elapsed(RUNQUEUE_FIRST_OCTAVE, octaves_of(length, &mantissa)), RUNQUEUE_OCTAVES - 1);
  asm volatile("" : "+r"(slot));
  thread->totals.runqueue[slot % RUNQUEUE_OCTAVES]++;
}

// `length` includes the throttled part.
INLINE void add_slow_queued(struct thread *thread, struct Control *control, __u64 length, __u64 throttled) {
  struct PendingStack *pending = &thread->pending;
  __u64 queued = length - throttled;
  add_without_site(thread, control, WAIT_RUNQUEUE, queued, &pending->queued_weight_ns, EXACT_QUEUED);
  if (throttled)
    add_without_site(thread, control, WAIT_THROTTLED, throttled, &pending->throttled_weight_ns, EXACT_THROTTLED);
  if (is_slow(thread, control, throttled > queued ? WAIT_THROTTLED : WAIT_RUNQUEUE, length))
    pending->queued_is_slow = thread->has_pending = 1;
}

GLOBAL int add_slow_blocked(struct thread *thread, __u64 kind, __u64 since, __u64 length) {
  struct Control *control = shared();
  if (!thread || !control || kind >= WAIT_KINDS)
    return 0;
  struct PendingStack *pending = &thread->pending;
  __u64 unclaimed = __sync_lock_test_and_set(&thread->unclaimed_since_ns, 0);
  if (unclaimed > since) {
    // The agent relies on a stack at the end of each wait that it has claimed a part of.
    thread->totals.waits[kind].all_ns += length;
    pending->blocked_weight_ns = elapsed(unclaimed, since + length) + 1;
    pending->exact |= EXACT_BLOCKED;
    thread->has_pending = 1;
  } else if (length >= SLOW_WAIT_NS) {
    thread->totals.waits[kind].all_ns += length;
    pending->blocked_weight_ns = weigh(&thread->credit[kind].stack, control->wait_period_ns, length);
    pending->awaits_site = thread->has_pending = 1;
  } else {
    add_without_site(thread, control, kind, length, &pending->blocked_weight_ns, EXACT_BLOCKED);
  }
  if (!is_idle(kind) && is_slow(thread, control, kind, length))
    pending->blocked_is_slow = thread->has_pending = 1;
  return 0;
}

INLINE bool needs_stack(struct PendingStack *pending) {
  return pending->blocked_weight_ns | pending->queued_weight_ns | pending->throttled_weight_ns |
         pending->waker_weight_ns | pending->blocked_is_slow | pending->queued_is_slow | pending->call_ns;
}

INLINE void forget_pending(struct thread *thread) {
  thread->pending = (struct PendingStack){};
  thread->has_pending = 0;
}

// A slow wait that has found no site is left to the samples, unless it is sure to have a stack.
INLINE void do_without_site(struct thread *thread) {
  __u64 kind = thread->pending.blocked_kind;
  asm volatile("" : "+r"(kind));
  thread->pending.awaits_site = 0;
  if (thread->pending.blocked_weight_ns == thread->pending.blocked_ns)
    thread->pending.exact |= EXACT_BLOCKED;
  else if (kind < WAIT_KINDS)
    thread->totals.waits[kind].sampled_ns += thread->pending.blocked_ns;
}

// The agent makes one more sample of it, whose stack is `[lost]`.
INLINE void lose_weight(struct thread *thread, __u64 kind, __u64 weight, bool is_exact) {
  thread->totals.lost_wait_ns[kind] += weight;
  thread->totals.waits[kind].sampled_ns += is_exact ? weight : 0;
}

GLOBAL int lose_pending_stack(struct thread *thread) {
  if (!thread)
    return 0;
  struct PendingStack *pending = &thread->pending;
  if (pending->awaits_site)
    do_without_site(thread);
  __u64 kind = pending->blocked_kind;
  asm volatile("" : "+r"(kind));
  if (kind < WAIT_KINDS)
    lose_weight(thread, kind, pending->blocked_weight_ns, pending->exact & EXACT_BLOCKED);
  lose_weight(thread, WAIT_RUNQUEUE, pending->queued_weight_ns, pending->exact & EXACT_QUEUED);
  lose_weight(thread, WAIT_THROTTLED, pending->throttled_weight_ns, pending->exact & EXACT_THROTTLED);
  if (needs_stack(pending))
    COUNT(lost_wait_stacks);
  forget_pending(thread);
  return 0;
}
