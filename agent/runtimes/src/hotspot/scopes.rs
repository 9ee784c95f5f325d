//! Which methods, inlined into one another, an instruction of compiled code belongs to.

use super::blobs::Compiled;
use super::streams::{MAX_NUMBER_BYTES, Stream};
use super::tables::{Field, Tables};
use sojourn_process::Memory;

/// Method handles are inlined much deeper than other calls.
const MAX_DEPTH: usize = 256;
/// A longer table is halved by single reads first.
const POINTS_AT_ONCE: u64 = 256;

/// An instruction for which the compiler has noted the state of the program. It stands for those before it too.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Point {
    /// Of its end, from the start of the code.
    pub offset: u64,
    /// 0 if it has none.
    pub scope: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Scope {
    pub method: u64,
    pub bytecode_index: Option<u64>,
}

pub struct Layout {
    release: u32,
    size: u64,
    offset: Field,
    scope: Field,
}

impl Layout {
    pub fn new(tables: &Tables, release: u32) -> Option<Self> {
        let [offset, scope] = ["PcDesc::_pc_offset", "PcDesc::_scope_decode_offset"].map(|name| tables.field(name));
        Some(Self { release, size: tables.size("PcDesc").filter(|&size| size > 0)?, offset: offset?, scope: scope? })
    }

    /// The first that ends past the byte at `offset`, or one without a scope. `None` if the table is unreadable.
    pub fn point_after(&self, memory: &Memory, code: &Compiled, offset: u64) -> Option<Point> {
        // The table begins with an offset of -1.
        let is_after = |its: u64| its as i64 > offset as i64;
        let row = |index: u64| code.points.start + index * self.size;
        let (mut low, mut high) = (0, code.points.end.checked_sub(code.points.start)? / self.size);
        while high - low > POINTS_AT_ONCE {
            let middle = low + (high - low) / 2;
            if is_after(self.offset.read(memory, row(middle))?) { high = middle + 1 } else { low = middle + 1 }
        }
        let rows = memory.bytes(row(low), ((high - low) * self.size) as usize)?;
        let point = |row: &[u8]| Some(Point { offset: self.offset.of(row)?, scope: self.scope.of(row)? });
        let found = rows.chunks(self.size as usize).filter_map(point).find(|point| is_after(point.offset));
        Some(found.unwrap_or(Point { offset: u64::MAX, scope: 0 }))
    }

    /// Innermost first. The last is of the compiled method itself.
    pub fn scopes(&self, memory: &Memory, code: &Compiled, mut at: u64) -> Option<Vec<Scope>> {
        let mut scopes = Vec::new();
        while at != 0 && scopes.len() < MAX_DEPTH {
            let start = code.scopes.start.checked_add(at)?;
            let length = code.scopes.end.checked_sub(start)?.min(3 * MAX_NUMBER_BYTES as u64);
            let bytes = memory.bytes(start, length as usize)?;
            let mut stream = Stream::new(&bytes, self.release);
            let [caller, method, index] = [(); 3].map(|()| stream.number().map(u64::from));
            // Both count from 1. An index of 0 is a method's entry, before its first bytecode.
            let slot = code.metadata.start.checked_add(8 * method?.checked_sub(1)?)?;
            let method = memory.read(Some(slot).filter(|slot| code.metadata.contains(slot))?)?;
            scopes.push(Scope { method, bytecode_index: Some(index?.saturating_sub(1)) });
            at = caller?;
        }
        (at == 0).then_some(scopes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn layout() -> Layout {
        Layout { release: 17, size: 8, offset: Field::new(0, "int"), scope: Field::new(4, "int") }
    }

    fn code(points: &[[i32; 2]], scopes: &[u8], metadata: &[u64]) -> Compiled {
        fn range<T>(items: &[T]) -> std::ops::Range<u64> {
            items.as_ptr_range().start as u64..items.as_ptr_range().end as u64
        }
        let (points, scopes, metadata) = (range(points), range(scopes), range(metadata));
        let (method, original_pc_offset, deoptimizers) = Default::default();
        Compiled { method, is_wrapper: false, body: 0..0, deoptimizers, original_pc_offset, points, scopes, metadata }
    }

    #[test]
    fn scopes_lead_outward_but_not_in_circles_nor_out_of_their_tables() {
        let (bytes, metadata) = ([0xff, 0, 2, 0, 1, 1, 8, 7, 1, 1, 0, 3, 1], [0x100, 0x200]);
        let scopes = |at| layout().scopes(&Memory::of(std::process::id()), &code(&[], &bytes, &metadata), at);
        let expected = [(0x100, 7), (0x200, 0)].map(|(method, index)| Scope { method, bytecode_index: Some(index) });
        assert_eq!(scopes(4).unwrap(), expected);
        assert_eq!([scopes(7), scopes(10), scopes(12), scopes(99)], [None, None, None, None]);
    }

    proptest! {
        #[test]
        fn the_next_point_is_found_in_a_table_of_any_length(
            offsets in prop::collection::btree_set(0..5000, 0..1500),
            offset in 0..5100,
        ) {
            let rows: Vec<_> = [[-1, 0]].into_iter().chain(offsets.iter().map(|&at| [at, at + 1])).collect();
            let found = layout().point_after(&Memory::of(std::process::id()), &code(&rows, &[], &[]), offset as u64);
            let expected = offsets.range(offset + 1..).next().map_or(0, |&at| at as u64 + 1);
            prop_assert_eq!(found.map(|point| point.scope), Some(expected));
        }

        #[test]
        fn any_bytes_give_only_methods_of_the_table(bytes in prop::collection::vec(0..6u8, 1..12), at in 0..12u64) {
            let metadata = [7, 7, 7, 9];
            let scopes = layout().scopes(&Memory::of(std::process::id()), &code(&[], &bytes, &metadata[..3]), at);
            prop_assert!(scopes.iter().flatten().all(|scope| scope.method == 7));
        }
    }
}
