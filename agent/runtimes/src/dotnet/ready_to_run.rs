//! Code that was compiled ahead of time, and lies in its assembly's file or in a composite image.

use super::bytes::{Source, little_endian, pointer};
use super::compiled::{Code, Compiled, DebugInfo, Functions};
use super::layout::Layout;
use crate::word;
use sojourn_process::Memory;

const SIGNATURE: u32 = u32::from_le_bytes(*b"RTR\0");
const DEBUG_INFO_SECTION: u32 = 105;
const MAX_SECTIONS: u32 = 64;
const MAX_HANDLERS: usize = 256;
const MAX_PROBES: u32 = 32;
/// In a bucket's first value: some key that belongs here lies in another bucket.
const COLLISION: u64 = 1 << 63;

/// Looks an entry point up in a `PtrHashMap`. The runtime adds each method before it first runs.
fn method_at(layout: &Layout, memory: &Memory, buckets: u64, key: u64) -> Option<u64> {
    let count = memory.read::<u32>(buckets).filter(|&count| count > 1)?;
    let (first, step) = ((key >> 2) as u32, 1 + ((key >> 5) as u32).wrapping_add(1) % (count - 1));
    for probe in 0..MAX_PROBES {
        let index = first.wrapping_add(probe.wrapping_mul(step)) % count;
        let bucket =
            memory.bytes(buckets + (1 + u64::from(index)) * layout.bucket_size, layout.bucket_size as usize)?;
        let slot = |array: u64, nth: usize| word(&bucket, array as usize + 8 * nth);
        match (0..4).find(|&nth| slot(layout.bucket_keys, nth) == key) {
            Some(nth) => return Some(slot(layout.bucket_values, nth) << 1).filter(|&method| method < 1 << 57),
            None if slot(layout.bucket_values, 0) & COLLISION == 0 => break,
            None => {}
        }
    }
    None
}

/// `base` is where the image of `module` lies.
pub fn find(layout: &Layout, memory: &Memory, module: u64, base: u64, address: u64) -> Option<Code> {
    let with_header = |offset| {
        let info = pointer(memory, pointer(memory, module, offset)?, layout.info_composite)?;
        let header = pointer(memory, info, layout.info_header)?;
        (memory.read::<u32>(header)? == SIGNATURE).then_some((info, header))
    };
    let (info, header) = layout.past_mutexes(layout.module_ready_to_run, 8).find_map(with_header)?;
    let (table, count) =
        (pointer(memory, info, layout.info_functions)?, memory.read(info + layout.info_function_count)?);
    let functions = Functions { table, count, base };
    // Only thunks lie between the functions.
    let Some((found, function)) = functions.find(memory, address) else {
        return memory.read::<u8>(address).map(|_| Code::Stub);
    };

    // A handler follows its method's body. Cold parts, if the image has any, lie after all bodies and get no name.
    let first_cold = pointer(memory, info, layout.info_hot_cold_map).and_then(|map| memory.read::<u32>(map));
    let maps = layout.past_mutexes(layout.info_methods + layout.hash_buckets, 1);
    let buckets = Vec::from_iter(maps.filter_map(|offset| pointer(memory, info, offset)));
    let body = |index| {
        let start = functions.start(memory, index)?;
        Some((index, start, Some(buckets.iter().find_map(|&buckets| method_at(layout, memory, buckets, start))?)))
    };
    let tries = if first_cold.is_some_and(|cold| found >= cold) { 0 } else { MAX_HANDLERS };
    let (index, start, method) =
        (0..=found).rev().take(tries).find_map(body).unwrap_or((found, function.range.start, None));
    let debug_info = DebugInfo::ReadyToRun { base, header, index };
    Some(Code::Method(Compiled { start, method, function, debug_info, collectible_in: None }))
}

/// A number whose first byte's low ones count its further bytes, and the address after it.
fn unsigned(source: &impl Source, at: u64) -> Option<(u32, u64)> {
    let bytes = source.some(at, 5);
    let length = bytes.first()?.trailing_ones() as usize + 1;
    let bytes = bytes.get(..length)?;
    Some((if length == 5 { little_endian(&bytes[1..]) } else { little_endian(bytes) >> length }, at + length as u64))
}

/// Where an element of a sparse `NativeArray` lies. Each 16 elements form a binary tree.
fn element(source: &impl Source, array: u64, index: u32) -> Option<u64> {
    let (header, blocks) = unsigned(source, array).filter(|(header, _)| index < header >> 2)?;
    let width = 1 << (header & 3).min(2);
    let mut node = blocks + u64::from(source.number(blocks + u64::from(index / 16) * width, width as usize)?);
    for bit in [8, 4, 2, 1] {
        let (value, after) = unsigned(source, node)?;
        node = match (index & bit != 0, value & 3) {
            (true, 2 | 3) => node + u64::from(value >> 2),
            (false, 1 | 3) => after,
            // A leaf that stands for its whole subtree.
            (_, 0) if value >> 2 == index % 16 => return Some(after),
            _ => return None,
        };
    }
    Some(node)
}

/// Where the debug data of the function with this index lies.
pub fn debug_info(source: &impl Source, base: u64, header: u64, index: u32) -> Option<u64> {
    let count = source.number(header + 12, 4)?.min(MAX_SECTIONS);
    let sections = source.exactly(header + 16, 12 * count as usize)?;
    let section = sections.chunks(12).find(|section| little_endian(&section[..4]) == DEBUG_INFO_SECTION)?;
    let at = element(source, base + u64::from(little_endian(&section[4..8])), index)?;
    // Methods with the same data share it.
    match unsigned(source, at)? {
        (0, after) => Some(after),
        (back, _) => at.checked_sub(back.into()),
    }
}
