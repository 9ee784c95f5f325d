// SPDX-License-Identifier: MIT OR GPL-2.0-only
// The scheduler's own clocks.
//
// Waits are timed on the clock that the threads' CPU time and `schedstat` come from, so that all three add up. It is
// also cheaper than ours. It is current only within the scheduler, and elsewhere up to a tick old.
#pragma once

#include "kernel.h"

// Never negative. It has no branch, which at a switch would mostly be mispredicted.
INLINE __u64 elapsed(__u64 since, __u64 now) {
  __u64 length = now - since, is_negative = (__s64)length >> 63;
  asm volatile("" : "+r"(is_negative));
  return length & ~is_negative;
}

// The same for `lesser`.
INLINE __u64 at_most(__u64 length, __u64 limit) { return length - elapsed(limit, length); }

INLINE __u64 lesser(__u64 a, __u64 b) { return a < b ? a : b; }

INLINE __u64 greater(__u64 a, __u64 b) { return a > b ? a : b; }

#define HAS(type, field) bpf_core_field_exists(((struct type *)0)->field)
#define HAS_QUEUES HAS(sched_entity, cfs_rq)

INLINE __u64 queue_clock(struct task_struct *task) {
  return HAS_QUEUES ? task->se.cfs_rq->rq->clock : bpf_ktime_get_ns();
}

// What the kernel has kept out of the CPU clocks of a run queue's tasks, which depends on how it was built.
struct stolen {
  __u64 steal_ns, interrupt_ns;
};

// The hypervisor's own count can hold more than the kernel took off, as for a CPU that was idle.
INLINE struct stolen stolen_clocks(struct task_struct *task) {
  if (!HAS_QUEUES)
    return (struct stolen){};
  struct rq *queue = task->se.cfs_rq->rq;
  __u64 interrupts = HAS(rq, prev_irq_time) ? queue->prev_irq_time : 0;
  return (struct stolen){elapsed(queue->clock_task + interrupts, queue->clock), interrupts};
}

INLINE __u64 switches_of(struct task_struct *task) { return task->nvcsw + task->nivcsw; }

// When it last got a CPU, left one, and began to wait for one. 0 if the kernel doesn't say.
INLINE __u64 last_arrival(struct task_struct *task) {
  return HAS(task_struct, sched_info) ? task->sched_info.last_arrival : 0;
}

INLINE __u64 last_departure(struct task_struct *task, __u64 now) {
  __u64 departure = last_arrival(task) + task->se.sum_exec_runtime - task->se.prev_sum_exec_runtime;
  // Only the fair scheduler notes the length of a turn.
  return departure <= now ? departure : last_arrival(task);
}

INLINE __u64 last_queued(struct task_struct *task) {
  return HAS(task_struct, sched_info) ? task->sched_info.last_queued : 0;
}

// Its time in run queues, but for the present stay in the present one.
INLINE __u64 run_delay(struct task_struct *task) {
  return HAS(task_struct, sched_info) ? task->sched_info.run_delay : 0;
}

// How long a cgroup's CPU limit has held back one of its run queues. Before 6.6 it moves only when that ends.
#define THROTTLED_CLOCK(read, queue, now)                                                                              \
  (HAS(cfs_rq, throttled_clock_self)                                                                                   \
       ? read(queue, throttled_clock_self_time) + elapsed(read(queue, throttled_clock_self) ?: (now), now)             \
   : HAS(cfs_rq, throttled_clock_pelt_time) ? read(queue, throttled_clock_pelt_time)                                   \
   : HAS(cfs_rq, throttled_clock_task_time) ? read(queue, throttled_clock_task_time)                                   \
                                            : 0)
#define READ_DIRECTLY(pointer, field) (pointer)->field

INLINE __u64 throttled_clock(struct task_struct *task, __u64 now) {
  return HAS_QUEUES ? THROTTLED_CLOCK(READ_DIRECTLY, task->se.cfs_rq, now) : 0;
}

// The same for all of the cgroup's own run queues together. It moves as each is let go.
INLINE __u64 group_throttled_clock(struct task_struct *task) {
  return HAS_QUEUES && HAS(task_group, cfs_bandwidth) && HAS(cfs_bandwidth, throttled_time)
             ? task->se.cfs_rq->tg->cfs_bandwidth.throttled_time
             : 0;
}

// The part of a wait that was throttled. The thread may have been moved since it began, hence the queue of then.
GLOBAL __u64 throttled_part(__u64 address, __u64 base, __u64 length, __u64 now) {
  struct cfs_rq *queue = (struct cfs_rq *)address;
  if (!HAS(cfs_rq, throttled_clock_self) && HAS(cfs_rq, throttle_count) && BPF_CORE_READ(queue, throttle_count))
    return length;
  return lesser(elapsed(base, THROTTLED_CLOCK(BPF_CORE_READ, queue, now)), length);
}
