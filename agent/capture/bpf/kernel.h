// SPDX-License-Identifier: MIT OR GPL-2.0-only
// The kernel's types and constants that we use. The loader finds each field's real place in the kernel's BTF.
#pragma once

typedef unsigned char __u8;
typedef unsigned short __u16, __be16;
typedef unsigned int __u32, __be32, __wsum;
typedef unsigned long long __u64;
typedef int __s32;
typedef long long __s64;
typedef _Bool bool;

#include "abi.h"
#include <bpf/bpf_helpers.h>

#include <bpf/bpf_core_read.h>

#define INLINE static inline __attribute__((always_inline))
// The verifier walks a global function once, and not for each state that reaches it.
#define GLOBAL __attribute__((noinline))
// Keeps what is seldom run out of the cache lines of what is run at each switch. Unlike a global function it can take
// a task. The compiler ignores `__builtin_expect` for BPF.
#define COLD static __attribute__((noinline))
#define COMPILER_BARRIER() asm volatile("" ::: "memory")

// One step of a hash.
INLINE __u64 mix(__u64 sum, __u64 word) {
  sum = (sum ^ word) * 0x9e3779b97f4a7c15ULL;
  sum = (sum ^ sum >> 32) * 0xd6e8feb86659fd93ULL;
  return sum ^ sum >> 29;
}

enum {
  BPF_MAP_TYPE_HASH = 1,
  BPF_MAP_TYPE_ARRAY = 2,
  BPF_MAP_TYPE_PERF_EVENT_ARRAY = 4,
  BPF_MAP_TYPE_PERCPU_ARRAY = 6,
  BPF_MAP_TYPE_LRU_HASH = 9,
  BPF_MAP_TYPE_RINGBUF = 27,
  BPF_MAP_TYPE_TASK_STORAGE = 29,
  BPF_NOEXIST = 1,
  BPF_F_NO_PREALLOC = 1,
  BPF_F_MMAPABLE = 1 << 10,
  BPF_LOCAL_STORAGE_GET_F_CREATE = 1,
  BPF_RB_AVAIL_DATA = 0,
  BPF_RB_RING_SIZE = 1,
  BPF_ANY = 0,
  BPF_RB_NO_WAKEUP = 1,
  BPF_RB_FORCE_WAKEUP = 2,

  TASK_INTERRUPTIBLE = 0x1,
  TASK_STOPPED_OR_TRACED = 0x4 | 0x8,
  TASK_PARKED = 0x40,
  TASK_DEAD = 0x80,
  TASK_NOLOAD = 0x400,
  PF_KTHREAD = 0x200000,
  CLONE_THREAD = 0x10000,
  PID_MAX_LIMIT = 4 << 20,
  MAX_PID_NS_LEVEL = 32,
  MAX_ERRNO = 4095,
  SIGKILL = 9,
  MM_FILEPAGES = 0,
  MM_ANONPAGES = 1,
  MM_SHMEMPAGES = 3,
  EINTR = 4,
  EAGAIN = 11,
  ENOSYS = 38,
  ETIMEDOUT = 110,
  EINPROGRESS = 115,
  // The first of the kernel's own, which no program sees.
  ERESTARTSYS = 512,

  S_IFMT = 0170000,
  S_IFSOCK = 0140000,
  S_IFREG = 0100000,
  S_IFBLK = 0060000,
  S_IFDIR = 0040000,
  S_IFCHR = 0020000,
  S_IFIFO = 0010000,

  FUTEX_WAIT = 0,
  FUTEX_WAIT_BITSET = 9,
  FUTEX_WAIT_REQUEUE_PI = 11,
  FUTEX_COMMAND_MASK = 127,
  FUTEX_PRIVATE_FLAG = 128,

  ANON_INODE_FS_MAGIC = 0x09041934,
  PIPEFS_MAGIC = 0x50495045,
  AF_UNIX = 1,
  AF_INET = 2,
  AF_INET6 = 10,
  SOCK_STREAM = 1,
  SOCK_DGRAM = 2,
  IPPROTO_TCP = 6,
  TCP_LISTEN = 10,
  POLLIN = 1,
  POLLOUT = 4,
};

enum cgroup_subsys_id { memory_cgrp_id };

#define BPF_F_CURRENT_CPU 0xffffffffULL

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)

struct list_head {
  struct list_head *next;
};

struct ns_common {
  unsigned int inum;
};

struct pid_namespace {
  struct ns_common ns;
};

struct upid {
  int nr;
  struct pid_namespace *ns;
};

struct pid {
  unsigned int level;
  struct upid numbers[1];
};

struct kernfs_node {
  __u64 id;
};

struct cgroup_root {
  int hierarchy_id;
};

struct cgroup_subsys_state {
  struct cgroup *cgroup;
  struct cgroup_subsys_state *parent;
};

struct cgroup {
  struct cgroup_subsys_state self;
  struct kernfs_node *kn;
  struct cgroup_root *root;
};

struct cgrp_cset_link {
  struct cgroup *cgrp;
  struct list_head cgrp_link;
};

struct css_set {
  struct cgroup_subsys_state *subsys[1];
  struct list_head cgrp_links;
};

struct super_block {
  unsigned long s_magic;
};

struct inode {
  unsigned short i_mode;
  struct super_block *i_sb;
  unsigned long i_ino;
};

struct qstr {
  const unsigned char *name;
};

struct dentry {
  struct dentry *d_parent;
  struct qstr d_name;
};

struct vfsmount {
  struct dentry *mnt_root;
};

struct mount {
  struct mount *mnt_parent;
  struct dentry *mnt_mountpoint;
  struct vfsmount mnt;
};

struct path {
  struct vfsmount *mnt;
  struct dentry *dentry;
};

struct fs_struct {
  struct path root;
};

struct file {
  struct inode *f_inode;
  struct path f_path;
  void *private_data;
};

struct in6_addr {
  __u32 words[4];
};

struct sock_common {
  __be32 skc_daddr;
  __be16 skc_dport;
  unsigned short skc_family;
  volatile unsigned char skc_state;
  struct in6_addr skc_v6_daddr;
};

struct sock {
  __u32 sk_max_ack_backlog;
  __u16 sk_type;
  __u16 sk_protocol;
};

struct inet_connection_sock {
  struct {
    __u32 lrcvtime;
  } icsk_ack;
};

struct tcp_sock {
  __u32 lsndtime;
  __u32 data_segs_in, data_segs_out;
};

struct socket {
  struct sock *sk;
};

struct sockaddr_un {
  unsigned short sun_family;
};

struct unix_address {
  int len;
  struct sockaddr_un name[1];
};

struct unix_sock {
  struct unix_address *addr;
  struct sock *peer;
};

struct wait_queue_entry {
  void *private;
};

struct poll_table_entry {
  struct file *filp;
  struct wait_queue_entry wait;
};

struct poll_wqueues {
  struct task_struct *polling_task;
  struct poll_table_entry inline_entries[1];
};

struct fdtable {
  unsigned int max_fds;
  struct file **fd;
};

struct files_struct {
  struct fdtable *fdt;
};

struct percpu_counter {
  __s64 count;
};

struct mm_struct {
  unsigned long start_code, end_code, start_stack;
  struct percpu_counter rss_stat[4];
};

// Before Linux 6.2. Each count is an atomic_long_t.
struct mm_rss_stat {
  struct {
    __s64 counter;
  } count[4];
};

struct mm_struct___counted_atomically {
  struct mm_rss_stat rss_stat;
};

struct page_counter {
  unsigned long max;
  struct page_counter *parent;
};

struct mem_cgroup {
  struct page_counter memory;
};

struct rq {
  __u64 clock;
  __u64 clock_task;
  __u64 prev_irq_time;
};

struct cfs_bandwidth {
  __u64 throttled_time;
};

struct task_group {
  struct cfs_bandwidth cfs_bandwidth;
};

struct cfs_rq {
  struct rq *rq;
  struct task_group *tg;
  int throttle_count;
  // From 6.6. Before, the time is in the second of these two, and before 5.19 in the first.
  __u64 throttled_clock_self;
  __u64 throttled_clock_self_time;
  __u64 throttled_clock_task_time;
  __u64 throttled_clock_pelt_time;
};

struct sched_entity {
  __u64 sum_exec_runtime;
  __u64 prev_sum_exec_runtime;
  struct cfs_rq *cfs_rq;
};

struct task_io_accounting {
  __u64 syscr, syscw;
};

struct sched_info {
  __u64 run_delay;
  __u64 last_arrival;
  __u64 last_queued;
};

struct thread_info {
  unsigned long flags;
  __u32 status;
};

// x86-64 has the first, and arm64 the second.
struct thread_struct {
  unsigned long fsbase;
  struct {
    unsigned long tp_value;
  } uw;
};

struct signal_struct {
  int nr_threads;
  int group_exit_code;
  unsigned long maxrss;
  struct mm_struct *oom_mm;
};

struct task_struct {
  struct thread_info thread_info;
  unsigned int __state;
  unsigned int flags;
  int on_cpu;
  int exit_state;
  int pid;
  unsigned int in_iowait : 1;
  struct sched_entity se;
  struct sched_info sched_info;
  struct task_io_accounting ioac;
  unsigned long nvcsw, nivcsw, min_flt, maj_flt;
  struct mm_struct *mm;
  struct task_struct *real_parent;
  struct task_struct *group_leader;
  struct pid *thread_pid;
  char comm[16];
  struct signal_struct *signal;
  struct fs_struct *fs;
  struct files_struct *files;
  struct css_set *cgroups;
  unsigned long sas_ss_sp;
  unsigned long sas_ss_size;
  struct thread_struct thread;
};

#pragma clang attribute pop

// The iterator's context is part of the kernel's stable interface.
struct bpf_iter_meta {
  struct seq_file *seq;
};

struct bpf_iter__task {
  struct bpf_iter_meta *meta;
  struct task_struct *task;
};
