// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Finds a thread's copy of one file's thread-local variables. The agent's `tls.rs` does the same for a thread that
// sleeps.
#pragma once

#include "goroutine.h"

// 0 if the thread has none yet.
INLINE __u64 tls_block(__u32 form, __u64 module, __u64 tls) {
  if (form == SPAN_TLS_FIXED)
    return tls;
  // glibc's entries are two words, and their count lies before the first. musl's count is its first entry.
  bool is_glibc = form == SPAN_TLS_GLIBC;
  __u64 table = user_word(tls + (is_glibc ? TLS_TABLE_IN_GLIBC : TLS_TABLE_IN_MUSL)), width = is_glibc ? 16 : 8;
  if (module > user_word(is_glibc ? table - width : table))
    return 0;
  __u64 block = user_word(table + module * width);
  return block == ~0ULL ? 0 : block;
}
