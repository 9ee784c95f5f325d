//! The linker's stubs, markers, and where thread-local variables lie.

use super::operation::Operation;
use crate::{Code, Read};

const MAX_STUB_BYTES: u64 = 32;
/// What every thread has at its thread pointer, before the variables.
const CONTROL_BLOCK: u64 = 16;
/// A larger distance can't be told from an address in a program that isn't position-independent.
const MAX_DISTANCE: u64 = 4 << 20;
/// The C library's own record of a thread ends at the thread pointer, and is smaller than this.
const MAX_THREAD_RECORD: u64 = 4096;

/// Which way from the thread pointer the variables lie.
pub const TLS_DIRECTION: i64 = 1;
/// From the thread pointer to the pointer to the table of modules, in glibc and in musl.
pub const TLS_TABLE: [i64; 2] = [0, -8];

/// The place in the global offset table through which the stub at `address` jumps. A stub finds the slot's page, loads
/// from it, and ends with a jump. Its length varies with the protections it has.
pub fn slot_of_stub(stubs: &Code<impl Read>, _section: &str, _table: Option<u64>, address: u64) -> Option<u64> {
    let jump = stubs.in_a_row(address & !3).take(MAX_STUB_BYTES as usize / 4).find(|it| it.flow().ends_a_path())?;
    (1..MAX_STUB_BYTES / 4).filter_map(|back| jump.address().checked_sub(4 * back)).find_map(|at| {
        match (stubs.decode(at)?.operation, stubs.decode(at + 4)?.operation) {
            (Operation::Set { value, .. }, Operation::Load(load)) => Some(value.wrapping_add_signed(load.offset)),
            _ => None,
        }
    })
}

/// Whether it begins with the `nop` of a USDT marker.
pub fn is_marker(code: &[u8]) -> bool {
    code.starts_with(&0xd503_201fu32.to_le_bytes())
}

/// From the thread pointer to a program's block, which begins as near above the control block as its alignment allows.
pub fn tls_of_program(address: u64, _size: u64, alignment: u64) -> Option<u64> {
    CONTROL_BLOCK.checked_add(address.wrapping_sub(CONTROL_BLOCK) % alignment.max(1))
}

/// Whether a variable can lie at this distance from the thread pointer.
pub fn is_tls_distance(distance: u64) -> bool {
    (CONTROL_BLOCK..MAX_DISTANCE).contains(&distance)
}

/// Whether `pthread_self` gives `id` on the thread with this thread pointer.
pub fn is_thread(id: u64, thread_pointer: u64) -> bool {
    id != 0 && thread_pointer.wrapping_sub(id) < MAX_THREAD_RECORD
}
