// SPDX-License-Identifier: MIT OR GPL-2.0-only
// What a thread that reads a socket awaits: its next request, or the reply to its own.
#pragma once

#include "state.h"

// The times are in jiffies, so on a fast link they are often equal. Then a client that has sent more than it got is
// taken to have spoken last, and so is a server, which waits that early only between two requests.
INLINE bool spoke_last(struct sock *socket, bool is_server) {
  struct tcp_sock *tcp = (struct tcp_sock *)socket;
  __u32 heard = BPF_CORE_READ((struct inet_connection_sock *)socket, icsk_ack.lrcvtime);
  __s32 lead = (__s32)(BPF_CORE_READ(tcp, lsndtime) - heard);
  return lead ? lead > 0 : is_server || BPF_CORE_READ(tcp, data_segs_out) > BPF_CORE_READ(tcp, data_segs_in);
}

GLOBAL int awaited_of_socket(__u64 file) {
  struct socket *outer = BPF_CORE_READ((struct file *)file, private_data);
  struct sock *socket = BPF_CORE_READ(outer, sk);
  struct sock_common *common = (struct sock_common *)socket;
  __u32 family = BPF_CORE_READ(common, skc_family), type = BPF_CORE_READ(socket, sk_type);
  // An accepted socket has its listener's name. Nothing tells which end of an unnamed one has asked.
  if (family == AF_UNIX)
    return BPF_CORE_READ((struct unix_sock *)socket, addr) ? AWAITS_REQUEST : AWAITS_UNKNOWN;
  // Netlink and packet sockets bring events.
  if (family != AF_INET && family != AF_INET6)
    return AWAITS_STREAM;
  if (BPF_CORE_READ(common, skc_state) == TCP_LISTEN)
    return AWAITS_REQUEST;
  if (type == SOCK_DGRAM)
    return BPF_CORE_READ(common, skc_dport) ? AWAITS_REPLY : AWAITS_REQUEST;
  if (type != SOCK_STREAM || BPF_CORE_READ(socket, sk_protocol) != IPPROTO_TCP)
    return AWAITS_STREAM;
  // An accepted socket is a copy of its listener, with that one's backlog.
  bool is_server = BPF_CORE_READ(socket, sk_max_ack_backlog);
  if (!spoke_last(socket, is_server))
    return AWAITS_STREAM;
  return is_server ? AWAITS_REQUEST : AWAITS_REPLY;
}
