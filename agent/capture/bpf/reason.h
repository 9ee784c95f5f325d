// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Why a thread blocks.
#pragma once

#include "socket.h"

enum {
  LOCK_FLAG_BITS = 1 << 30,
  // The frame of `do_sys_poll` lies within so many words of the top of the kernel's stack.
  POLL_FRAME_WORDS = 384,
};

INLINE struct file *file_of(struct task_struct *task, __u32 descriptor) {
  struct fdtable *table = task->files->fdt;
  struct file *file = 0;
  if (descriptor < table->max_fds)
    bpf_probe_read_kernel(&file, sizeof(void *), table->fd + descriptor);
  return file;
}

GLOBAL int wait_on_file(__u64 file) {
  struct inode *inode = BPF_CORE_READ((struct file *)file, f_inode);
  __u32 type = BPF_CORE_READ(inode, i_mode) & S_IFMT;
  if (type == S_IFSOCK)
    return WAIT_NETWORK;
  if (type == S_IFIFO)
    return WAIT_PIPE;
  // An eventfd, a timerfd, a signalfd or inotify.
  if (BPF_CORE_READ(inode, i_sb, s_magic) == ANON_INODE_FS_MAGIC)
    return WAIT_EVENT_LOOP;
  return type == S_IFREG || type == S_IFBLK || type == S_IFDIR ? WAIT_DISK : WAIT_OTHER;
}

// By the value that it expects. This is a first guess, which the agent corrects from the names in the stack.
INLINE __u8 wait_on_futex(struct registers *registers) {
  __u32 operation = second_argument(registers), value = third_argument(registers);
  __u32 command = operation & FUTEX_COMMAND_MASK;
  if (command != FUTEX_WAIT && command != FUTEX_WAIT_BITSET)
    return command == FUTEX_WAIT_REQUEUE_PI ? WAIT_NOTIFICATION : WAIT_LOCK;
  // No lock is held while its word is 0. Condition variables, semaphores and parked threads wait on that, or on -1.
  if (value + 1 <= 1)
    return WAIT_NOTIFICATION;
  // Locks use up to 3, or the highest bits.
  if (value <= 3 || value >= LOCK_FLAG_BITS)
    return WAIT_LOCK;
  // To join a thread, glibc waits on its id, which the kernel clears as a shared futex. The rest count notifications.
  return !(operation & FUTEX_PRIVATE_FLAG) && value < PID_MAX_LIMIT ? WAIT_CHILD : WAIT_NOTIFICATION;
}

// With the events that it polls for in the upper half, or -1. It must be the current task's.
GLOBAL __u64 read_pollfd(__u64 address) {
  __u64 entry = -1;
  return !settings.read_user_memory || bpf_probe_read_user(&entry, sizeof(entry), (void *)address) ? -1 : entry;
}

// The file that another task polls. Its memory is out of reach, but the wait's entry lies on its kernel stack, and
// points back to the table that holds it.
GLOBAL __u64 polled_file(__u64 task, __u64 top) {
  __u64 offset = __builtin_preserve_field_info(((struct poll_wqueues *)0)->polling_task, BPF_FIELD_BYTE_OFFSET);
#pragma clang loop unroll(disable)
  for (__u64 word = 1; word < POLL_FRAME_WORDS; word++) {
    __u64 found = 0, at = top - word * sizeof(found);
    bpf_probe_read_kernel(&found, sizeof(found), (void *)at);
    struct poll_wqueues *table = (void *)(at - offset);
    if (found == task && BPF_CORE_READ(table, inline_entries[0].wait.private) == table)
      return (__u64)BPF_CORE_READ(table, inline_entries[0].filp);
  }
  return 0;
}

// The verifier lets a global function take only numbers.
INLINE __u64 as_number(void *pointer) {
  __u64 number = 0;
  bpf_probe_read_kernel(&number, sizeof(number), (void *)&pointer);
  return number;
}

INLINE __u8 wait_on_descriptor(struct thread *thread, __u64 file, bool is_output) {
  __u8 kind = wait_on_file(file);
  if (is_output)
    thread->awaits = AWAITS_ROOM;
  else if (kind == WAIT_NETWORK)
    thread->awaits = awaited_of_socket(file);
  return kind;
}

// A read with a timeout is a poll of its one socket in Python, Java and libpq.
INLINE __u8 wait_in_poll(struct task_struct *task, struct thread *thread, struct registers *registers) {
  if ((__u32)second_argument(registers) != 1)
    return WAIT_POLL;
  __u64 file, entry = 0;
  if (task->pid == bpf_get_current_task_btf()->pid) {
    entry = read_pollfd(first_argument(registers));
    file = (__u64)file_of(task, entry);
  } else {
    file = polled_file(as_number(task), as_number(registers));
  }
  bool is_output = (entry >> 32 & (POLLIN | POLLOUT)) == POLLOUT;
  return wait_on_descriptor(thread, file, is_output) == WAIT_NETWORK ? WAIT_NETWORK : WAIT_POLL;
}

// What a thread waits for if it blocks in its present system call.
INLINE __u8 wait_in_call(struct task_struct *task, struct thread *thread, bool interruptible, bool in_iowait) {
  struct registers *registers = user_registers(task);
  __u64 row = row_of_call(task, registers), index = row;
  asm volatile("" : "+r"(index));
  __u8 kind = row < SYSCALL_ROWS ? settings.wait_of_syscall[index & (SYSCALL_ROWS - 1)] : WAIT_OTHER;
  // io_uring calls any wait for a completion I/O wait, even one for a timer or a socket.
  if (in_iowait && !(kind == WAIT_IN_IO_URING && interruptible))
    return WAIT_DISK;
  switch (kind) {
  case WAIT_BY_FILE:
  case WAIT_BY_OUTPUT:
    return wait_on_descriptor(thread, (__u64)file_of(task, first_argument(registers)), kind == WAIT_BY_OUTPUT);
  case WAIT_BY_POLL:
    return wait_in_poll(task, thread, registers);
  case WAIT_IN_IO_URING:
    return WAIT_POLL;
  case WAIT_BY_FUTEX:
    return wait_on_futex(registers);
  case WAIT_BY_PATH:
    // Opening a FIFO or a terminal can be interrupted, and waiting for a filesystem can't.
    return interruptible ? WAIT_OTHER : WAIT_DISK;
  case WAIT_AS_BEFORE:
    return thread->last_kind == WAIT_OTHER ? thread->kind_before_stop ?: WAIT_OTHER : thread->last_kind;
  default:
    return kind;
  }
}

COLD __u8 kind_by_state(struct task_struct *task, struct thread *thread, __u32 state) {
  struct registers *registers = user_registers(task);
  if (state & TASK_STOPPED_OR_TRACED) {
    thread->kind_before_stop = thread->last_kind == WAIT_OTHER ? thread->kind_before_stop : thread->last_kind;
    return WAIT_OTHER;
  }
  bool for_disk = BPF_CORE_READ_BITFIELD(task, in_iowait);
  // The workers of io_uring have no user code either.
  if ((task->flags & PF_KTHREAD) || !registers->ip)
    return for_disk ? WAIT_DISK : state & (TASK_INTERRUPTIBLE | TASK_NOLOAD | TASK_PARKED) ? WAIT_PARKED : WAIT_OTHER;
  return current_syscall(registers) < 0 ? WAIT_FAULT : wait_in_call(task, thread, state & TASK_INTERRUPTIBLE, for_disk);
}

// The kind of wait of a task that isn't runnable. Most are told by their call alone.
INLINE __u8 blocked_kind(struct task_struct *task, struct thread *thread, __u32 state) {
  struct registers *registers = user_registers(task);
  __u64 row = row_of_call(task, registers);
  thread->awaits = AWAITS_UNKNOWN;
  thread->place = registers->ip + (thread->go_m ? 0 : tls_base(task) - registers->sp);
  if ((state & TASK_INTERRUPTIBLE) && row < SYSCALL_ROWS && registers->ip) {
    asm volatile("" : "+r"(row));
    __u8 kind = settings.wait_of_syscall[row & (SYSCALL_ROWS - 1)];
    if (kind < WAIT_KINDS && kind != WAIT_OTHER)
      return kind;
  }
  return kind_by_state(task, thread, state);
}

INLINE bool is_idle(__u64 kind) { return kind >= WAIT_ACCEPT; }
