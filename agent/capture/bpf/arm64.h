// SPDX-License-Identifier: MIT OR GPL-2.0-only
// All that is specific to arm64.
#pragma once

#include "kernel.h"

struct registers {
  __u64 x[31], sp, ip, state, first_x0;
  __s32 syscall;
};
_Static_assert(sizeof(struct registers) <= REGISTER_WORDS * 8, "pt_regs");

struct bpf_perf_event_data {
  __u64 regs[34];
  __u64 sample_period;
};

enum {
  HAS_LINK_REGISTER = 1,
  // Thread-local words lie above the thread pointer.
  TLS_DIRECTION = 1,
  // Go keeps its caller's frame pointer just below the stack pointer.
  RED_ZONE = 16,
  USER_ADDRESS_BITS = 48,
  // A signal's frame grows with the vector registers. It holds the bounds of its stack, and the stack pointer.
  MIN_SIGNAL_FRAME = 4688,
  MAX_SIGNAL_FRAME = 14 << 10,
  STACK_ALIGNMENT = 16,
  STACK_IN_SIGNAL_FRAME = 144,
  SP_IN_SIGNAL_FRAME = 560,
  GOROUTINE_REGISTER_OFFSET = 28 * 8,
  // From the thread pointer to the pointer to the table of thread-local blocks.
  TLS_TABLE_IN_GLIBC = 0,
  TLS_TABLE_IN_MUSL = -8,
  // The C library's own record of a thread ends at the thread pointer, and is smaller than this.
  MAX_THREAD_RECORD = 4096,
  V8_CODE_ALIGNMENT = 32,
  // So far below its frame pointer, V8's entry frame holds that of the exit frame before it.
  V8_LAST_EXIT = 24,
  STATE_32_BIT = 0x10,
  // It returns whatever the interrupted code had in its register, which is no result.
  SYSCALL_RT_SIGRETURN = 139,
};

INLINE __u64 sp_in_signal_frame(__u64 top) {
#pragma clang loop unroll(disable)
  for (__u64 size = MIN_SIGNAL_FRAME; size < MAX_SIGNAL_FRAME; size += STACK_ALIGNMENT) {
    __u64 frame = (top & -(__u64)STACK_ALIGNMENT) - size, words[3];
    bpf_probe_read_user(words, sizeof(words), (void *)(frame + STACK_IN_SIGNAL_FRAME));
    if (words[0] + words[2] == top)
      return bpf_probe_read_user(words, sizeof(words[0]), (void *)(frame + SP_IN_SIGNAL_FRAME)) ? 0 : words[0];
  }
  return 0;
}

INLINE struct registers *user_registers(struct task_struct *task) { return (struct registers *)bpf_task_pt_regs(task); }

// Negative if the thread entered the kernel by a fault or an interrupt.
INLINE long current_syscall(struct registers *registers) { return registers->syscall; }

// Nothing tells a thread that is preempted within its call from one on its way to user mode.
INLINE bool is_within_call(struct registers *registers, bool is_blocked) {
  return is_blocked && current_syscall(registers) >= 0;
}

// The same for two waits within one call.
INLINE __u64 hash_of_call(struct registers *r) {
  return r->syscall + 3 * r->ip + 5 * r->sp + 9 * r->first_x0 + 17 * r->x[1] + 33 * r->x[2] + 65 * r->x[19] +
         129 * r->x[20];
}

// No flag shows a return to user mode. A call that sleeps interruptibly mostly does so once.
INLINE bool may_be_in_same_call(struct task_struct *task, __u64 switched_flag, bool slept_interruptibly) {
  (void)task, (void)switched_flag;
  return !slept_interruptibly;
}

INLINE __u64 find_switched_flag(struct task_struct *task, __u64 so_far) {
  (void)task;
  return so_far;
}

INLINE __u64 first_argument(struct registers *registers) { return registers->first_x0; }

INLINE __u64 second_argument(struct registers *registers) { return registers->x[1]; }

INLINE __u64 third_argument(struct registers *registers) { return registers->x[2]; }

INLINE __u64 frame_pointer(struct registers *registers) { return registers->x[29]; }

INLINE __u64 goroutine_register(struct registers *registers) { return registers->x[28]; }

INLINE __u64 java_thread_register(struct registers *registers) { return registers->x[28]; }

// The address in a reference of generational ZGC.
INLINE __u64 without_color(__u64 reference) { return reference >> 16; }

INLINE __u64 link_register(struct registers *registers) { return registers->x[30]; }

INLINE __u64 without_signature(__u64 return_address) { return return_address & ((1ULL << USER_ADDRESS_BITS) - 1); }

// For a thread that is about to return, or has just been called. `registers` is an address in the kernel.
INLINE __u64 return_address_of_leaf(__u64 registers, __u64 sp) {
  __u64 address = 0;
  (void)sp;
  bpf_probe_read_kernel(&address, sizeof(address), &((struct registers *)registers)->x[30]);
  return without_signature(address);
}

// Whether `pthread_self` gives `id` on the thread with this TLS base.
INLINE bool is_thread(__u64 id, __u64 tls) { return id && tls - id < MAX_THREAD_RECORD; }

// As of the thread's birth or its last switch, since user code sets it by itself.
INLINE __u64 tls_base(struct task_struct *task) { return task->thread.uw.tp_value; }

INLINE __u32 syscall_abi(struct task_struct *task, long number) {
  (void)number;
  return user_registers(task)->state & STATE_32_BIT ? ABI_COMPAT : ABI_NATIVE;
}

// PHP's interpreter keeps its instruction in a register while it keeps its frame in the one before. Else 0.
INLINE __u64 php_opline_register(struct registers *registers, __u64 frame) {
  return registers->x[27] == frame ? registers->x[28] : 0;
}

// The row of the thread's call in the tables of system calls. It is SYSCALL_ROWS or more if they have none.
INLINE __u64 row_of_call(struct task_struct *task, struct registers *registers) {
  __u64 number = current_syscall(registers);
  return number < MAX_SYSCALL && syscall_abi(task, 0) == ABI_NATIVE ? number : SYSCALL_ROWS;
}
