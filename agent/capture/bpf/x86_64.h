// SPDX-License-Identifier: MIT OR GPL-2.0-only
// All that is specific to x86-64.
#pragma once

#include "kernel.h"

struct registers {
  __u64 r15, r14, r13, r12, bp, bx, r11, r10, r9, r8, ax, cx, dx, si, di, orig_ax, ip, cs, flags, sp, ss;
};
_Static_assert(sizeof(struct registers) <= REGISTER_WORDS * 8, "pt_regs");

struct bpf_perf_event_data {
  struct registers regs;
  __u64 sample_period;
};

enum {
  HAS_LINK_REGISTER = 0,
  // Thread-local words lie below the thread pointer.
  TLS_DIRECTION = -1,
  // A leaf function may keep data this far below the stack pointer.
  RED_ZONE = 128,
  USER_ADDRESS_BITS = 47,
  // In a signal's frame: the bounds of the FPU's part, and how far below that the saved context has two of its words.
  FPU_ALIGNMENT = 64,
  MIN_FPU_BYTES = 512,
  MAX_FPU_BYTES = 12 << 10,
  FPU_POINTER_BELOW_FPU = 224,
  SP_BELOW_FPU = 288,
  GOROUTINE_REGISTER_OFFSET = __builtin_offsetof(struct registers, r14),
  // From the thread pointer to the pointer to the table of thread-local blocks.
  TLS_TABLE_IN_GLIBC = 8,
  TLS_TABLE_IN_MUSL = 8,
  V8_CODE_ALIGNMENT = 64,
  // So far below its frame pointer, V8's entry frame holds that of the exit frame before it.
  V8_LAST_EXIT = 64,
  TS_COMPAT = 0x2,
  USER32_CS = 0x23,
  TIF_NEED_FPU_LOAD = 1 << 19,
  TIF_NEED_FPU_LOAD_BEFORE_6_18 = 1 << 14,
  X32_SYSCALL_BIT = 0x40000000,
  // It returns whatever the interrupted code had in its register, which is no result.
  SYSCALL_RT_SIGRETURN = 15,
};

// The kernel's frame for a signal lies below the registers of the FPU, whose size varies, and points to them.
INLINE __u64 sp_in_signal_frame(__u64 top) {
  top &= -(__u64)FPU_ALIGNMENT;
#pragma clang loop unroll(disable)
  for (__u64 size = MIN_FPU_BYTES; size < MAX_FPU_BYTES; size += FPU_ALIGNMENT) {
    __u64 fpu = top - size, word;
    bpf_probe_read_user(&word, sizeof(word), (void *)(fpu - FPU_POINTER_BELOW_FPU));
    if (word == fpu)
      return bpf_probe_read_user(&word, sizeof(word), (void *)(fpu - SP_BELOW_FPU)) ? 0 : word;
  }
  return 0;
}

INLINE struct registers *user_registers(struct task_struct *task) { return (struct registers *)bpf_task_pt_regs(task); }

// PHP's interpreter keeps its instruction in a register while it keeps its frame in the one before. Else 0.
INLINE __u64 php_opline_register(struct registers *registers, __u64 frame) {
  return registers->r14 == frame ? registers->r15 : 0;
}

// Negative if the thread entered the kernel by a fault or an interrupt.
INLINE long current_syscall(struct registers *registers) { return (long)registers->orig_ax; }

// False once the call has its result, when the thread can still wait on its way to user mode.
INLINE bool is_within_call(struct registers *registers, bool is_blocked) {
  (void)is_blocked;
  return current_syscall(registers) >= 0 && (long)registers->ax == -ENOSYS;
}

// The same for two waits within one call.
INLINE __u64 hash_of_call(struct registers *r) {
  return r->orig_ax + 3 * r->ip + 5 * r->sp + 9 * r->di + 17 * r->si + 33 * r->dx + 65 * r->bx + 129 * r->bp;
}

// `switched_flag` is TIF_NEED_FPU_LOAD. The kernel's own use of vector registers sets it too, so it can only refute.
INLINE bool may_be_in_same_call(struct task_struct *task, __u64 switched_flag, bool slept_interruptibly) {
  (void)slept_interruptibly;
  return task->thread_info.flags & switched_flag;
}

// That flag has moved in Linux 6.18, to a bit that no task had before.
INLINE __u64 find_switched_flag(struct task_struct *task, __u64 so_far) {
  return task->thread_info.flags & TIF_NEED_FPU_LOAD ?: so_far ?: TIF_NEED_FPU_LOAD_BEFORE_6_18;
}

// All ones while the thread runs i386 code, or else 0. A branch would double the verifier's paths.
INLINE __u64 mask_of_i386(struct registers *registers) {
  __u64 difference = (__u16)registers->cs ^ USER32_CS;
  asm volatile("" : "+r"(difference));
  __u64 mask = (__s64)(difference - 1) >> 63;
  asm volatile("" : "+r"(mask));
  return mask;
}

INLINE __u64 first_argument(struct registers *registers) {
  __u64 mask = mask_of_i386(registers);
  return (registers->di & ~mask) | ((__u32)registers->bx & mask);
}

INLINE __u64 second_argument(struct registers *registers) {
  __u64 mask = mask_of_i386(registers);
  return (registers->si & ~mask) | ((__u32)registers->cx & mask);
}

INLINE __u64 third_argument(struct registers *registers) { return registers->dx; }

INLINE __u64 frame_pointer(struct registers *registers) { return registers->bp; }

INLINE __u64 goroutine_register(struct registers *registers) { return registers->r14; }

INLINE __u64 java_thread_register(struct registers *registers) { return registers->r15; }

// The address in a reference of generational ZGC. It begins right above whichever of four color bits is set.
INLINE __u64 without_color(__u64 reference) {
  return reference >> (reference & 1 << 12 ? 13 : reference & 1 << 13 ? 14 : reference & 1 << 14 ? 15 : 16);
}

INLINE __u64 link_register(struct registers *registers) {
  (void)registers;
  return 0;
}

INLINE __u64 without_signature(__u64 return_address) { return return_address; }

// For a thread that is about to return, or has just been called. `registers` is an address in the kernel.
INLINE __u64 return_address_of_leaf(__u64 registers, __u64 sp) {
  __u64 address = 0;
  (void)registers;
  bpf_probe_read_user(&address, sizeof(address), (void *)sp);
  return address;
}

// Whether `pthread_self` gives `id` on the thread with this TLS base.
INLINE bool is_thread(__u64 id, __u64 tls) { return id == tls; }

INLINE __u64 tls_base(struct task_struct *task) { return task->thread.fsbase; }

INLINE __u32 syscall_abi(struct task_struct *task, long number) {
  bool x32 = number > 0 && (number & X32_SYSCALL_BIT);
  return (task->thread_info.status & TS_COMPAT) || x32 ? ABI_COMPAT : ABI_NATIVE;
}

// The row of the thread's call in the tables of system calls. It is SYSCALL_ROWS or more if they have none, as for a
// 32-bit call from 64-bit code.
INLINE __u64 row_of_call(struct task_struct *task, struct registers *registers) {
  __u64 number = current_syscall(registers), mask = mask_of_i386(registers);
  __u64 is_mixed = (task->thread_info.status ^ mask) & TS_COMPAT;
  return (number & (MAX_SYSCALL - 1)) | (mask & MAX_SYSCALL) | ((number / MAX_SYSCALL | is_mixed) * SYSCALL_ROWS);
}
