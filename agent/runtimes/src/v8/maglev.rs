//! Positions for the code of Node.js 24's Maglev, which keeps no table of them.
//!
//! It does keep the position of each exit to the deoptimizer. Each call has such an exit, and each check jumps to one.
//! An inlined function's code is all in one piece, so what lies between two such points is of a function that both are in.

use super::heap::Heap;
use super::identity::Compiled;
use super::positions::Position;
use foldhash::HashMap;
use sojourn_machine::{Flow, instructions};
use std::ops::Range;

const MAX_CODE: u32 = 256 << 10;
const MAX_LOOPS: usize = 256;
const MAX_DEPTH: usize = 64;
const STREAM_RELOCATIONS: u64 = 16;
/// The kinds of relocation that carry data.
const WITH_NUMBER: [u8; 4] = [15, 16, 20, 21];
const SCRIPT_OFFSET: u8 = 17;
const INLINING: u8 = 18;
const REASON: u8 = 19;
const LONG_STEP: u8 = 22;
const NOWHERE: Position = Position { offset: None, inlining: None };

/// Each exit's offset and position. The table is written from its end, and has the kind in the upper six bits of a byte.
fn exits(relocations: &[u8]) -> Option<HashMap<u32, Position>> {
    let (mut bytes, mut exits) = (relocations.iter().rev().copied(), HashMap::default());
    let (mut at, mut offset) = (0u32, None);
    while let Some(first) = bytes.next() {
        let kind = first >> 2;
        if first & 3 != 3 {
            at = at.checked_add(kind.into())?;
        } else if kind == LONG_STEP {
            for shift in (6..).step_by(7) {
                let byte = bytes.next()?;
                at = at.checked_add(u32::from(byte & 0x7f).checked_shl(shift)?)?;
                if byte < 0x80 {
                    break;
                }
            }
        } else {
            at = at.checked_add(bytes.next()?.into())?;
            let mut number = || Some(i32::from_le_bytes([bytes.next()?, bytes.next()?, bytes.next()?, bytes.next()?]));
            match kind {
                SCRIPT_OFFSET => offset = number()?.try_into().ok(),
                INLINING => drop(exits.insert(at, Position { offset, inlining: number()?.try_into().ok() })),
                REASON => drop(bytes.next()?),
                _ if WITH_NUMBER.contains(&kind) => drop(number()?),
                _ => {}
            }
        }
    }
    Some(exits)
}

/// From the table of safepoints: the offset that each call returns to, and that of its exit.
fn calls(table: &[u8]) -> Option<impl Iterator<Item = (u32, u32)>> {
    let (header, entries) = table.split_first_chunk::<16>()?;
    let [_, count, sizes, _]: [u32; 4] = bytemuck::cast(*header);
    let [registers, offset, index] = [1, 4, 7].map(|shift| (sizes >> shift) as usize & 7);
    let number = |bytes: &[u8]| bytes.iter().rfold(0u32, |number, &byte| number << 8 | u32::from(byte));
    let entries = entries.chunks_exact(2 * offset + index + 1 + registers).take((count * (sizes & 1)) as usize);
    Some(entries.filter_map(move |entry| {
        Some((number(&entry[..offset]), number(&entry[offset + index..][..offset]).checked_sub(1)?))
    }))
}

/// The instructions whose position is known. One that returns ends all inlined functions.
fn points(code: &[u8], safepoints: &[u8], exits: &HashMap<u32, Position>) -> Vec<(Range<u32>, Position)> {
    let mut loops = Vec::new();
    let checks = instructions(code, 0).filter_map(|it| {
        if let Flow::Branch(target) | Flow::Jump(target) = it.flow()
            && target < it.address()
            && loops.len() < MAX_LOOPS
        {
            loops.push(target as u32..it.next() as u32);
        }
        let position = match it.flow() {
            Flow::Return => NOWHERE,
            Flow::Branch(target) => *exits.get(&target.try_into().ok()?)?,
            _ => return None,
        };
        Some((it.address() as u32..it.next() as u32, position))
    });
    let calls = calls(safepoints).into_iter().flatten();
    let calls = calls.filter_map(|(end, exit)| Some((end.checked_sub(1)?..end, *exits.get(&exit)?)));
    let exits = exits.iter().map(|(&start, &position)| (start..start.saturating_add(4), position));
    let mut points: Vec<_> = checks.chain(calls).chain(exits).collect();
    points.sort_by_key(|point| point.0.start);
    // A loop all of whose points are in one function is that function's, to both of its ends.
    let ends = loops.into_iter().filter_map(|Range { start, end }| {
        let [from, to] = [start, end].map(|offset| points.partition_point(|point| point.0.start < offset));
        let inside = points.get(from..to)?;
        let (first, last) = (inside.first()?.1, inside.last()?.1);
        let is_one = inside.iter().all(|point| point.1.inlining == first.inlining && point.1 != NOWHERE);
        is_one.then_some([(start..start + 1, first), (end - 1..end, last)])
    });
    points.extend(ends.flatten().collect::<Vec<_>>());
    points.sort_by_key(|point| point.0.start);
    points
}

/// `callers` has the position of each inlined call.
fn fill_gaps(points: &[(Range<u32>, Position)], callers: &[Position]) -> Vec<(u32, Position)> {
    let outward = |from: Position| {
        let caller = |position: &Position| callers.get(usize::from(position.inlining?)).copied();
        std::iter::successors(Some(from), caller).take(MAX_DEPTH)
    };
    let mut rows = Vec::new();
    for (index, (range, position)) in points.iter().enumerate() {
        let (next_start, next) = points.get(index + 1).map_or((u32::MAX, NOWHERE), |next| (next.0.start, next.1));
        rows.push((range.start, *position));
        if range.end < next_start {
            let shared = outward(*position).find(|ours| outward(next).any(|its| its.inlining == ours.inlining));
            rows.push((range.end, shared.unwrap_or(NOWHERE)));
        }
    }
    rows
}

pub fn rows(heap: &Heap<'_>, code: &Compiled, callers: &[Position]) -> Option<Vec<(u32, Position)>> {
    let stream = code.start.checked_sub(heap.layout.v8.stream_header.into())? + 1;
    let exits = exits(&heap.byte_array(heap.field(stream, STREAM_RELOCATIONS)?)?)?;
    // The safepoints come first in what follows the instructions.
    let [size, rest]: [u32; 2] = heap.read(code.object, heap.layout.v8.code_size)?;
    let body = heap.memory.bytes(code.start, size.checked_add(rest).filter(|&all| all <= MAX_CODE)? as usize)?;
    let (instructions, safepoints) = body.split_at(size as usize);
    Some(fill_gaps(&points(instructions, safepoints, &exits), callers))
}

#[cfg(test)]
mod tests {
    use super::super::positions::row_at;
    use super::*;
    use proptest::prelude::*;

    fn at(offset: u32, inlining: Option<u16>) -> Position {
        Position { offset: Some(offset), inlining }
    }

    #[test]
    fn between_two_points_is_what_both_are_in() {
        // The first two calls are inlined in the code's own function, and the third in the first.
        let callers = [at(10, None), at(20, None), at(100, Some(0))];
        let points = [(4..6, at(300, Some(2))), (8..9, at(110, Some(0))), (12..14, at(200, Some(1)))];
        let rows = fill_gaps(&points, &callers);
        let expected = [at(300, Some(2)), at(100, Some(0)), at(10, None), at(200, Some(1)), at(20, None)];
        assert_eq!([5, 6, 9, 13, 14].map(|offset| row_at(&rows, offset).unwrap()), expected);
    }

    #[test]
    fn an_exit_has_its_position() {
        let mut table = vec![5 << 2, 22 << 2 | 3, 2, 17 << 2 | 3, 1, 44, 1, 0, 0, 18 << 2 | 3, 0, 3, 0, 0, 0];
        table.reverse();
        assert_eq!(Vec::from_iter(exits(&table).unwrap()), [(5 + 128 + 1, at(300, Some(3)))]);
    }

    proptest! {
        #[test]
        fn any_tables_give_rows_in_order(code: Vec<u8>, safepoints: Vec<u8>, relocations: Vec<u8>, words: Vec<u64>) {
            let callers: Vec<_> = words.into_iter().map(Position::of).collect();
            let rows = fill_gaps(&points(&code, &safepoints, &exits(&relocations).unwrap_or_default()), &callers);
            prop_assert!(rows.is_sorted_by_key(|row| row.0));
        }
    }
}
