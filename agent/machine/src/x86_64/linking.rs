//! The linker's stubs, markers, and where thread-local variables lie.

use crate::{Code, Flow, Read};
use iced_x86::Register;

/// `jmp *offset(%rip)`
const JUMP: [u8; 2] = [0xff, 0x25];
/// The start of `endbr64` and of `endbr32`.
const ENDBR: [u8; 3] = [0xf3, 0x0f, 0x1e];
/// No real block of thread-local variables is larger.
const MAX_BLOCK: u64 = 1 << 30;

/// Which way from the thread pointer the variables lie.
pub const TLS_DIRECTION: i64 = -1;
/// From the thread pointer to the pointer to the table of modules, in glibc and in musl.
pub const TLS_TABLE: [i64; 2] = [8, 8];

/// The place in the global offset table through which the stub at `address` jumps. `stubs` are a section of this name,
/// and `table` is the address of that table.
pub fn slot_of_stub(stubs: &Code<impl Read>, section: &str, table: Option<u64>, address: u64) -> Option<u64> {
    let is_short = section == ".plt.got" && !stubs.with_bytes(stubs.range.start, |it| Some(it.starts_with(&ENDBR)))?;
    let start = address - (address - stubs.range.start) % if is_short { 8 } else { 16 };
    if stubs.is_32_bit {
        let jump = stubs.in_a_row(start).take(3).find(|it| it.flow() == Flow::JumpVia)?.0;
        // Position-independent code keeps the table's address in `ebx`.
        let base = if jump.memory_base() == Register::EBX { table? } else { 0 };
        return Some((base as u32).wrapping_add(jump.memory_displacement32()).into());
    }
    stubs.with_bytes(start, |bytes| {
        // It may come after `endbr64`, and after the prefix `bnd`.
        let at = [0, 4, 5].into_iter().find(|&at| bytes.get(at..).is_some_and(|it| it.starts_with(&JUMP)))?;
        let distance = i32::from_le_bytes(*bytes[at + 2..].first_chunk()?);
        Some(start.wrapping_add(at as u64 + 6).wrapping_add_signed(distance.into()))
    })
}

/// Whether it begins with the `nop` of a USDT marker.
pub fn is_marker(code: &[u8]) -> bool {
    matches!(code, [0x90, ..] | [0x0f, 0x1f, ..])
}

/// From the thread pointer to a program's block, which ends as near below that as its alignment allows.
pub fn tls_of_program(address: u64, size: u64, alignment: u64) -> Option<u64> {
    Some(address.wrapping_sub(address.checked_add(size)?.checked_next_multiple_of(alignment.max(1))?))
}

/// Whether a variable can lie at this distance from the thread pointer.
pub fn is_tls_distance(distance: u64) -> bool {
    (8..MAX_BLOCK).contains(&distance.wrapping_neg())
}

/// Whether `pthread_self` gives `id` on the thread with this thread pointer.
pub fn is_thread(id: u64, thread_pointer: u64) -> bool {
    id == thread_pointer
}
