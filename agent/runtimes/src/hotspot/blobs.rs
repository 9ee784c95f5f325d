//! Finds the blob of generated code that holds an address, and reads its header.

use super::tables::{Field, Tables};
use foldhash::HashMap;
use sojourn_model::text;
use sojourn_process::Memory;
use std::{ops::Range, sync::Arc};

const MAX_HEAPS: u64 = 8;
const MAX_NAME: usize = 128;
const MAX_FRAME_WORDS: u64 = 1 << 16;
/// A heap's map has a byte for each segment: this if it is free, or else how far to step back toward its block's start.
const FREE: u8 = 0xff;
const MAP_PIECE: u64 = 1024;
const MAX_MAP_PIECES: usize = 64;

/// What tells a blob from any other that has lain at its address: its size, its name's address, and its compile id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp([u64; 3]);

/// A method's machine code, and where its debug information lies.
#[derive(Debug)]
pub struct Compiled {
    pub method: u64,
    /// It calls a native method, and has no debug information.
    pub is_wrapper: bool,
    /// Its prologue ends here, and its stubs begin there.
    pub body: Range<u64>,
    /// A frame that is to be deoptimized returns to one of these, and keeps its own address at an offset.
    pub deoptimizers: [u64; 2],
    pub original_pc_offset: u64,
    pub points: Range<u64>,
    pub scopes: Range<u64>,
    pub metadata: Range<u64>,
}

#[derive(Debug)]
pub enum Kind {
    Compiled(Compiled),
    Stub(Arc<str>),
}

#[derive(Debug)]
pub struct Blob {
    pub address: u64,
    pub stamp: Stamp,
    pub code: Range<u64>,
    /// With the return address. 0 if it has no frame of a fixed size.
    pub frame_bytes: u64,
    pub kind: Kind,
}

struct Heap {
    range: Range<u64>,
    map: u64,
    segment_bits: u64,
}

impl Heap {
    fn block_of(&self, memory: &Memory, address: u64) -> Option<u64> {
        let mut segment = (address - self.range.start) >> self.segment_bits;
        for _ in 0..MAX_MAP_PIECES {
            let first = segment.saturating_sub(MAP_PIECE);
            let map = memory.bytes(self.map.checked_add(first)?, (segment - first + 1) as usize)?;
            while let Some(within) = segment.checked_sub(first) {
                match map[within as usize] {
                    0 => return Some(self.range.start + (segment << self.segment_bits)),
                    FREE => return None,
                    back => segment = segment.checked_sub(back.into())?,
                }
            }
        }
        None
    }
}

pub struct Layout {
    /// Of `CodeBlob` and its heirs, by the member's name alone, since members move between those.
    fields: HashMap<Box<str>, Field>,
    block_size: u64,
    is_used: Field,
    header_size: u64,
    stamp: [Field; 3],
}

impl Layout {
    pub fn new(tables: &Tables) -> Option<Self> {
        let own = |(name, field): (&String, &Field)| {
            let (owner, member) = name.split_once("::")?;
            ["CodeBlob", "CompiledMethod", "nmethod"].contains(&owner).then(|| (member.into(), *field))
        };
        let field = |name| tables.field(name);
        let layout = Self {
            fields: tables.fields.iter().filter_map(own).take(256).collect(),
            block_size: tables.size("HeapBlock")?,
            is_used: field("HeapBlock::Header::_used")?,
            header_size: tables.size("nmethod")?,
            stamp: [field("CodeBlob::_size")?, field("CodeBlob::_name")?, field("nmethod::_compile_id")?],
        };
        // Any header shows whether a member is missing.
        let blank = vec![0; layout.header_size as usize];
        layout.compiled(0, &blank, &layout.code(0, &blank)?, false)?;
        Some(layout)
    }

    fn member(&self, header: &[u8], name: &str) -> Option<u64> {
        self.fields.get(name)?.of(header)
    }

    /// Older releases have a pointer where newer ones have an offset.
    fn place(&self, address: u64, header: &[u8], pointer: &str, offset: &str) -> Option<u64> {
        self.member(header, pointer).or_else(|| Some(address.wrapping_add(self.member(header, offset)?)))
    }

    fn code(&self, address: u64, header: &[u8]) -> Option<Range<u64>> {
        let place = |pointer, offset| self.place(address, header, pointer, offset);
        Some(place("_code_begin", "_code_offset")?..place("_code_end", "_data_offset")?)
    }

    fn compiled(&self, address: u64, header: &[u8], code: &Range<u64>, is_wrapper: bool) -> Option<Compiled> {
        let member = |name| self.member(header, name);
        let from = |base: u64, offset| Some(base.wrapping_add(member(offset)?));
        let (points, scopes) = match member("_immutable_data") {
            Some(data) => {
                let scopes = from(data, "_scopes_data_offset")?;
                (from(data, "_scopes_pcs_offset")?..scopes, scopes..from(data, "_immutable_data_size")?)
            }
            None => {
                let points = from(address, "_scopes_pcs_offset")?;
                (points..from(address, "_dependencies_offset")?, member("_scopes_data_begin")?..points)
            }
        };
        let metadata = match (member("_mutable_data"), member("_immutable_data")) {
            (Some(data), _) => from(data, "_relocation_size")?..from(data, "_mutable_data_size")?,
            (None, Some(_)) => from(code.end, "_metadata_offset")?..from(address, "_size")?,
            (None, None) => from(address, "_metadata_offset")?..scopes.start,
        };
        let place = |pointer, offset| self.place(address, header, pointer, offset);
        let deoptimizer =
            place("_deopt_handler_begin", "_deopt_handler_offset").or(from(address, "_deopt_handler_entry_offset"))?;
        Some(Compiled {
            method: member("_method")?,
            is_wrapper,
            body: from(code.start, "_frame_complete_offset")?..from(address, "_stub_offset")?,
            // From Java 26, calls of method handles have no handler of their own.
            deoptimizers: [deoptimizer, place("_deopt_mh_handler_begin", "_deopt_mh_handler_offset").unwrap_or(0)],
            original_pc_offset: member("_orig_pc_offset")?,
            points,
            scopes,
            metadata,
        })
    }
}

pub struct CodeCache {
    layout: Layout,
    heaps: Vec<Heap>,
}

impl CodeCache {
    pub fn read(layout: Layout, tables: &Tables, memory: &Memory) -> Option<Self> {
        let field = |name| tables.field(name);
        let list = memory.pointer(tables.address("CodeCache::_heaps")?, 0)?;
        let count = field("GrowableArrayBase::_len").or(field("GenericGrowableArray::_len"))?.read(memory, list)?;
        let items = field("GrowableArray<int>::_data")?.read(memory, list)?;
        let heap = |index: u64| {
            let heap = memory.pointer(items, 8 * index)?;
            let bound = |space, end| field(end)?.read(memory, heap.checked_add(field(space)?.offset)?);
            let [low, high] = ["VirtualSpace::_low_boundary", "VirtualSpace::_high_boundary"];
            Some(Heap {
                range: bound("CodeHeap::_memory", low)?..bound("CodeHeap::_memory", high)?,
                map: bound("CodeHeap::_segmap", low)?,
                segment_bits: field("CodeHeap::_log2_segment_size")?.read(memory, heap).filter(|&bits| bits < 32)?,
            })
        };
        Some(Self { layout, heaps: (0..count.min(MAX_HEAPS)).map(heap).collect::<Option<_>>()? })
    }

    pub fn contains(&self, address: u64) -> bool {
        self.heaps.iter().any(|heap| heap.range.contains(&address))
    }

    /// Of a blob whose block is in use. A stub's is shorter than what is read.
    fn header(&self, memory: &Memory, address: u64) -> Option<Vec<u8>> {
        let mut bytes = vec![0; (self.layout.block_size + self.layout.header_size) as usize];
        let length = memory.read_some(address.checked_sub(self.layout.block_size)?, &mut bytes);
        bytes.truncate(length);
        (self.layout.is_used.of(&bytes)? != 0).then(|| bytes.get(self.layout.block_size as usize..))?.map(Vec::from)
    }

    fn stamp(&self, header: &[u8], is_compiled: bool) -> Option<Stamp> {
        let [size, name, id] = self.layout.stamp.map(|field| field.of(header));
        Some(Stamp([size?, name?, if is_compiled { id? } else { 0 }]))
    }

    pub fn is_still_there(&self, memory: &Memory, blob: &Blob) -> bool {
        let is_compiled = matches!(blob.kind, Kind::Compiled(_));
        self.header(memory, blob.address).and_then(|header| self.stamp(&header, is_compiled)) == Some(blob.stamp)
    }

    /// The address of the blob that holds an instruction.
    pub fn find(&self, memory: &Memory, instruction: u64) -> Option<u64> {
        let heap = self.heaps.iter().find(|heap| heap.range.contains(&instruction))?;
        heap.block_of(memory, instruction)?.checked_add(self.layout.block_size)
    }

    pub fn blob(&self, memory: &Memory, address: u64) -> Option<Blob> {
        let (layout, header) = (&self.layout, self.header(memory, address)?);
        let code = layout.code(address, &header)?;
        let kind = match &*memory.string(layout.member(&header, "_name")?, MAX_NAME)? {
            b"nmethod" => Kind::Compiled(layout.compiled(address, &header, &code, false)?),
            b"native nmethod" => Kind::Compiled(layout.compiled(address, &header, &code, true)?),
            name => Kind::Stub(text::clean(name, MAX_NAME)),
        };
        let words = layout.member(&header, "_frame_size").filter(|&words| words < MAX_FRAME_WORDS).unwrap_or(0);
        let stamp = self.stamp(&header, matches!(kind, Kind::Compiled(_)))?;
        Some(Blob { address, stamp, code, frame_bytes: 8 * words, kind })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn block_of(map: &[u8], segment: usize) -> Option<u64> {
        let heap = Heap { range: 0..64 * map.len() as u64, map: map.as_ptr() as u64, segment_bits: 6 };
        heap.block_of(&Memory::of(std::process::id()), 64 * segment as u64 + 5).map(|block| block / 64)
    }

    proptest! {
        #[test]
        fn each_segment_leads_to_its_blocks_start(
            blocks in prop::collection::vec((1..3000usize, any::<bool>()), 1..8),
            chosen: prop::sample::Index,
        ) {
            let (mut map, mut expected) = (Vec::new(), Vec::new());
            for (length, is_used) in blocks {
                expected.resize(map.len() + length, is_used.then_some(map.len() as u64));
                let steps = [0].into_iter().chain((1..FREE).cycle());
                map.extend(steps.take(length).map(|back| if is_used { back } else { FREE }));
            }
            let segment = chosen.index(map.len());
            prop_assert_eq!(block_of(&map, segment), expected[segment]);
        }

        #[test]
        fn any_map_leads_backward_or_nowhere(map in prop::collection::vec(any::<u8>(), 1..4000)) {
            prop_assert!(block_of(&map, map.len() - 1).is_none_or(|block| map[block as usize] == 0));
        }
    }
}
