//! From an address to the compiled method that holds it.

use super::bytes::{Source, pointer};
use super::compiled::{Code, Compiled, DebugInfo, Functions};
use super::layout::Layout;
use super::ready_to_run;
use sojourn_process::Memory;
use std::ops::Range;

/// In the flags of a `RangeSection`.
const COLLECTIBLE: u32 = 1;
const CODE_HEAP: u32 = 2;
const MAX_FRAGMENTS: usize = 64;
const MAX_SECTIONS: usize = 1024;
/// Before .NET 10 the nibble map is searched backward. So many words of it cover a method of 1 MiB.
const MAX_MAP_WORDS: u64 = 4096;
const MAP_WORDS_AT_ONCE: u64 = 64;

#[derive(Clone, Copy)]
enum Content {
    /// Where the nibble map's first word lies, and the first address that it covers.
    Heap {
        map: u64,
        base: u64,
    },
    /// Of this module.
    ReadyToRun(u64),
    Stubs,
}

/// A range of addresses that the runtime has registered.
#[derive(Clone)]
struct Section {
    range: Range<u64>,
    start: u64,
    content: Content,
    is_collectible: bool,
}

pub struct CodeMap {
    pub address: u64,
    /// Those that stay for the life of the process.
    lasting: Vec<Section>,
}

/// The start of the block that the map's word number `index` leads to, as an offset from the map's base.
///
/// Each of a word's nibbles stands for 32 bytes, and says where in them a block begins. From .NET 10 on, a word that lies
/// wholly within a block holds the block's start instead.
fn start_by_word(word: u32, index: u64, at_most: u64) -> Option<u64> {
    if let low @ 9..=12 = word & 15 {
        return Some(u64::from(word & !15) + 4 * u64::from(low - 9));
    }
    let start = |nth: u64| Some(256 * index + 32 * nth + 4 * u64::from(word >> (28 - 4 * nth) & 15).checked_sub(1)?);
    (0..8).rev().filter_map(start).find(|&start| start <= at_most)
}

fn block_start(source: &impl Source, map: u64, offset: u64) -> Option<u64> {
    let ends = (1..=offset / 256 + 1).rev().take(MAX_MAP_WORDS as usize).step_by(MAP_WORDS_AT_ONCE as usize);
    for indices in ends.map(|end| end.saturating_sub(MAP_WORDS_AT_ONCE)..end) {
        let bytes = source.exactly(map + 4 * indices.start, 4 * (indices.end - indices.start) as usize)?;
        let mut words = bytes.as_chunks().0.iter().rev().zip(indices.rev());
        if let Some(start) = words.find_map(|(&word, index)| start_by_word(u32::from_le_bytes(word), index, offset)) {
            return Some(start);
        }
    }
    None
}

fn in_heap(layout: &Layout, memory: &Memory, start: u64, address: u64) -> Option<Code> {
    let header = memory.read::<u64>(start.checked_sub(8)?).filter(|&header| header < 1 << 57)?;
    if header <= layout.last_stub_kind {
        return Some(Code::Stub);
    }
    let (table, count) = (header + layout.header_functions, memory.read(header + layout.header_function_count)?);
    let base = start.checked_sub(memory.read::<u32>(table)?.into())?;
    let (_, function) = Functions { table, count, base }.find(memory, address)?;
    let (method, debug_info) =
        (pointer(memory, header, layout.header_method), DebugInfo::OfJit(header + layout.header_debug_info));
    Some(Code::Method(Compiled { start, method, function, debug_info, collectible_in: None }))
}

impl CodeMap {
    pub fn new(address: u64) -> Self {
        Self { address, lasting: Vec::new() }
    }

    /// Five levels of 256 pointers lead to the fragments of sections in each 128 KiB. A pointer's low bit is a flag.
    fn read_section(&self, layout: &Layout, memory: &Memory, address: u64) -> Option<Section> {
        let link = |base, offset| Some(pointer(memory, base, offset)? & !1);
        let step = |level, shift: u32| link(level, 8 * (address >> shift & 255));
        let first = [49, 41, 33, 25, 17].into_iter().try_fold(self.address.checked_add(layout.map_top)?, step);
        let holding = |fragment| {
            let range =
                pointer(memory, fragment, layout.fragment_begin)?..pointer(memory, fragment, layout.fragment_end)?;
            range.contains(&address).then_some((fragment, range))
        };
        let fragments = std::iter::successors(first, |&fragment| link(fragment, layout.fragment_next));
        let (fragment, range) = fragments.take(MAX_FRAGMENTS).find_map(holding)?;
        let section = pointer(memory, fragment, layout.fragment_section)?;
        let flags: u32 = memory.read(section + layout.section_flags)?;
        let content = if flags & CODE_HEAP != 0 {
            let heap = pointer(memory, section, layout.section_heap)?;
            Content::Heap {
                map: pointer(memory, heap, layout.heap_map)?,
                base: pointer(memory, heap, layout.heap_map_base)?,
            }
        } else {
            pointer(memory, section, layout.section_module).map_or(Content::Stubs, Content::ReadyToRun)
        };
        let start = pointer(memory, section, layout.section_begin)?;
        Some(Section { range, start, content, is_collectible: flags & COLLECTIBLE != 0 })
    }

    fn section(&mut self, layout: &Layout, memory: &Memory, address: u64) -> Option<Section> {
        let after = self.lasting.partition_point(|known| known.range.end <= address);
        if let Some(known) = self.lasting.get(after).filter(|known| known.range.contains(&address)) {
            return Some(known.clone());
        }
        let section = self.read_section(layout, memory, address)?;
        if !section.is_collectible && self.lasting.len() < MAX_SECTIONS {
            self.lasting.insert(after, section.clone());
        }
        Some(section)
    }

    /// `None` if the runtime doesn't know the address, or the process has ended.
    pub fn find(&mut self, layout: &Layout, memory: &Memory, address: u64) -> Option<Code> {
        let section = self.section(layout, memory, address)?;
        let mut code = match section.content {
            Content::Stubs => Code::Stub,
            Content::ReadyToRun(module) => ready_to_run::find(layout, memory, module, section.start, address)?,
            Content::Heap { map, base } => {
                let start = address.checked_sub(base).and_then(|offset| block_start(memory, map, offset));
                let code = start.and_then(|start| in_heap(layout, memory, base + start, address));
                code.or(section.is_collectible.then_some(Code::Freed))?
            }
        };
        if let Code::Method(compiled) = &mut code {
            compiled.collectible_in = section.is_collectible.then_some(section.start);
        }
        Some(code)
    }

    pub fn weight(&self) -> usize {
        size_of_val(&*self.lasting)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #[test]
        fn either_kind_of_nibble_map_leads_to_the_start_of_a_block(
            lengths in prop::collection::vec(8..9000u64, 1..8), has_pointers: bool, pick: prop::sample::Index,
        ) {
            let (mut words, mut blocks, mut start) = (vec![0u32; 1200], Vec::new(), 16);
            for end in lengths.into_iter().scan(start, |end, length| Some(*end + 4 * length).inspect(|&it| *end = it)) {
                words[start as usize / 256] |= (1 + start as u32 % 32 / 4) << (28 - 4 * (start % 256 / 32));
                for covered in (start / 256 + 1..end / 256).filter(|_| has_pointers) {
                    words[covered as usize] = (start as u32 & !15) + 9 + start as u32 % 16 / 4;
                }
                blocks.push(start..end);
                start = end;
            }
            let (map, offset) = (bytemuck::cast_slice::<u32, u8>(&words).to_vec(), pick.index(start as usize) as u64);
            let expected = blocks.iter().find(|block| block.contains(&offset)).map(|block| block.start);
            prop_assert_eq!(block_start(&map, 0, offset), expected);
        }
    }
}
