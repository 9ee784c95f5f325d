//! inlined MILLISECONDS: spins in two inlined calls.

use std::time::{Duration, Instant};

#[inline(always)]
fn innermost() {
    let mut turn = 0u64;
    while std::hint::black_box(turn) < 1_000_000 {
        turn += 1;
    }
}

#[inline(always)]
fn middle() {
    innermost();
}

#[inline(never)]
fn outer() {
    middle();
}

fn main() {
    let length = Duration::from_millis(std::env::args().nth(1).and_then(|ms| ms.parse().ok()).unwrap_or(1000));
    let start = Instant::now();
    while start.elapsed() < length {
        outer();
    }
}
