// SPDX-License-Identifier: MIT OR GPL-2.0-only
// The file or the peer of the current thread's system call. It is read at once, as the descriptor may soon be closed.
#pragma once

#include "reason.h"

enum { MAX_NAMES = 24, NAME_BYTES = 128 };

// The names from a file up to the process's root, each ending in a NUL.
GLOBAL int name_file(struct Subject *subject, __u64 address, __u64 root) {
  if (!subject)
    return 0;
  struct file *file = (struct file *)address;
  struct dentry *entry = BPF_CORE_READ(file, f_path.dentry);
  __u64 offset = __builtin_preserve_field_info(((struct mount *)0)->mnt, BPF_FIELD_BYTE_OFFSET);
  struct mount *mount = (struct mount *)((char *)BPF_CORE_READ(file, f_path.mnt) - offset);
  // Kept in the record, where the verifier doesn't follow it.
  volatile __u32 *length = &subject->length;
  subject->found = FOUND_SOME_NAMES;
#pragma clang loop unroll(disable)
  for (int step = 0; step < MAX_NAMES; step++) {
    struct mount *above = BPF_CORE_READ(mount, mnt_parent);
    struct dentry *parent = BPF_CORE_READ(entry, d_parent);
    bool is_top = entry == BPF_CORE_READ(mount, mnt.mnt_root);
    if ((__u64)entry == root || (is_top && above == mount)) {
      subject->found = FOUND_NAMES;
      break;
    }
    if (is_top) {
      entry = BPF_CORE_READ(mount, mnt_mountpoint);
      mount = above;
      continue;
    }
    __u64 at = *length;
    if (at >= SUBJECT_BYTES)
      break;
    long read =
        bpf_probe_read_kernel_str((char *)subject->bytes + at, SUBJECT_BYTES, BPF_CORE_READ(entry, d_name.name));
    if (read <= 0)
      break;
    *length = at + read;
    // Such as a memfd, which is in no folder.
    if (parent == entry) {
      subject->found = step ? FOUND_SOME_NAMES : FOUND_TEXT;
      break;
    }
    entry = parent;
  }
  return 0;
}

INLINE bool name_unix_peer(struct Subject *subject, struct unix_sock *socket) {
  // A server's end has the name itself.
  struct unix_sock *peer = (void *)BPF_CORE_READ(socket, peer);
  struct unix_address *address = BPF_CORE_READ(peer, addr);
  if (!address)
    address = BPF_CORE_READ(socket, addr);
  if (!address)
    return 0;
  subject->found = FOUND_UNIX;
  subject->length = BPF_CORE_READ(address, len);
  __u64 offset = __builtin_preserve_field_info(address->name, BPF_FIELD_BYTE_OFFSET);
  return !bpf_probe_read_kernel(subject->bytes, NAME_BYTES, (char *)address + offset);
}

INLINE bool name_peer(struct Subject *subject, struct file *file) {
  struct socket *outer = BPF_CORE_READ(file, private_data);
  struct sock_common *socket = (void *)BPF_CORE_READ(outer, sk);
  __u32 family = BPF_CORE_READ(socket, skc_family);
  if (family == AF_UNIX)
    return name_unix_peer(subject, (struct unix_sock *)socket);
  __u16 port = BPF_CORE_READ(socket, skc_dport);
  if (!port || (family != AF_INET && family != AF_INET6))
    return 0;
  __builtin_memcpy(subject->bytes[0], &port, sizeof(port));
  subject->found = family == AF_INET ? FOUND_IPV4 : FOUND_IPV6;
  if (family == AF_INET)
    return !bpf_core_read(subject->bytes[0] + sizeof(port), sizeof(__be32), &socket->skc_daddr);
  return HAS(sock_common, skc_v6_daddr) &&
         !bpf_core_read(subject->bytes[0] + sizeof(port), sizeof(struct in6_addr), &socket->skc_v6_daddr);
}

GLOBAL int name_subject(struct Subject *subject, __u64 address) {
  struct task_struct *task = bpf_get_current_task_btf();
  struct file *file = (struct file *)address;
  if (!subject || !file)
    return 0;
  struct inode *inode = BPF_CORE_READ(file, f_inode);
  bool is_socket = (BPF_CORE_READ(inode, i_mode) & S_IFMT) == S_IFSOCK;
  if (!is_socket && BPF_CORE_READ(inode, i_sb, s_magic) != PIPEFS_MAGIC)
    return name_file(subject, address, (__u64)BPF_CORE_READ(task, fs, root.dentry));
  if (!is_socket || !name_peer(subject, file)) {
    subject->found = is_socket ? FOUND_SOCKET : FOUND_PIPE;
    bpf_core_read(subject->bytes, sizeof(__u64), &inode->i_ino);
  }
  return 0;
}

GLOBAL int find_subject(struct Subject *subject) {
  if (!settings.find_subjects || !subject)
    return 0;
  struct task_struct *task = bpf_get_current_task_btf();
  struct registers *registers = user_registers(task);
  __u64 row = row_of_call(task, registers);
  if ((task->flags & PF_KTHREAD) || !registers->ip || row >= SYSCALL_ROWS)
    return 0;
  asm volatile("" : "+r"(row));
  __u8 where = settings.subject_of_syscall[row & (SYSCALL_ROWS - 1)];
  subject->length = 0;
  if (where == SUBJECT_DESCRIPTOR)
    return name_subject(subject, (__u64)file_of(task, first_argument(registers)));
  if (where == SUBJECT_NONE || !settings.read_user_memory)
    return 0;
  __u64 path = where == SUBJECT_FIRST_PATH ? first_argument(registers) : second_argument(registers);
  long length = bpf_probe_read_user_str(subject->bytes, sizeof(subject->bytes), (void *)path);
  if (length > 1) {
    subject->found = FOUND_TEXT;
    subject->length = length;
  }
  return 0;
}
