// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Histogram buckets whose bounds are powers of two in seconds, as Prometheus and OTLP define theirs.
#pragma once

#include "kernel.h"

// 1 if `a` is less, for numbers below 2^63. BPF compares only by branching, and these branches can't be predicted.
INLINE __u64 is_less(__u64 a, __u64 b) {
  __u64 difference = a - b;
  asm volatile("" : "+r"(difference));
  return difference >> 63;
}

// The number of octaves from 2^-OCTAVE_BIAS seconds up to `ns`. `mantissa` gets the rest, with 30 fractional bits.
INLINE __u64 octaves_of(__u64 ns, __u64 *mantissa) {
  __u64 octave = 0;
#pragma clang loop unroll(full)
  for (int bits = 5; bits >= 0; bits--)
    octave += is_less(0, ns >> (octave + (1 << bits))) << bits;
  // Scale by 2^30 / 10^9, with 31 fractional bits in each factor. That leaves a mantissa from 2^62 up.
  __u64 scaled = (ns << (63 - octave) >> 32) * 2305843009ULL, carry = scaled >> 63;
  *mantissa = scaled >> (32 + carry);
  return octave + carry;
}

INLINE __u32 eighths_of_octaves(__u64 ns) {
  __u64 m, octave = octaves_of(ns, &m);
  // 2^(n/8) with 30 fractional bits, for n from 1 to 7.
  return octave * OCTAVE_STEPS + is_less(1170923761, m) + is_less(1276901416, m) + is_less(1392470868, m) +
         is_less(1518500249, m) + is_less(1655936264, m) + is_less(1805811301, m) + is_less(1969251187, m);
}
