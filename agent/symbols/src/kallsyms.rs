//! The kernel's functions as `/proc/kallsyms` lists them, packed, as they are kept for good.

use sojourn_binary::{Content, Files};
use sojourn_model::text;
use std::{io::BufRead, ops::Range};

/// No function is this long. An address further from a symbol lies in something that has none.
const MAX_FUNCTION_BYTES: u64 = 1 << u16::BITS;
/// What is put before a function's name for the bytes before it. The second is of a kernel with control-flow integrity.
const PADDINGS: [&str; 2] = ["__pfx_", "__cfi_"];
/// A lookup reads through one block.
const PER_BLOCK: usize = 32;

pub(crate) struct Table {
    /// Each block's first address, and where it starts in `packed`.
    blocks: Vec<(u64, usize)>,
    /// For each symbol: two bytes of distance from the one before, how many bytes of that one's name it begins with,
    /// the rest of its name, and a NUL. An empty name ends the code before it.
    packed: Content,
    /// The kernel's own code, without modules.
    pub core: Range<u64>,
}

impl Table {
    pub fn parse(mut input: impl BufRead, files: &Files) -> Self {
        // Each symbol's address, and where its name starts in `names`.
        let (mut symbols, mut names, mut core) = (Vec::new(), vec![0], 0..0);
        let (mut line, mut padded) = (String::new(), String::new());
        while {
            line.clear();
            input.read_line(&mut line).is_ok_and(|length| length > 0)
        } {
            let mut fields = line.split_ascii_whitespace();
            let (Some(address), Some(kind), Some(name)) = (fields.next(), fields.next(), fields.next()) else {
                continue;
            };
            let Some(address) = u64::from_str_radix(address, 16).ok().filter(|&address| address != 0) else { continue };
            match name {
                "_stext" => core.start = address,
                "_etext" => core.end = address,
                _ => {}
            }
            if !matches!(kind, "t" | "T" | "w" | "W") || matches!(name, "_etext" | "_einittext") {
                symbols.push((address, 0));
            } else if name != padded && !is_section_mark(name) {
                // The padding before a function counts as part of it, so the function needs no entry of its own.
                let function = PADDINGS.iter().find_map(|start| name.strip_prefix(start));
                let function = function.inspect(|&function| function.clone_into(&mut padded));
                symbols.push((address, names.len() as u32));
                names.extend(function.unwrap_or(name).bytes().chain([0]));
            }
        }
        symbols.sort_by_key(|&(address, name)| (address, name == 0));
        symbols.dedup_by(|next, last| next.0 == last.0 || (next.1 == 0 && last.1 == 0));
        let named = symbols.into_iter().map(|(address, name)| (address, text::until_nul(&names[name as usize..])));
        let (blocks, packed) = Self::pack(named);
        Self { blocks, packed: files.offload(packed), core }
    }

    /// `symbols` are in the order of their addresses.
    fn pack<'a>(symbols: impl Iterator<Item = (u64, &'a [u8])>) -> (Vec<(u64, usize)>, Vec<u8>) {
        let (mut blocks, mut packed, mut room, mut last) = (Vec::new(), Vec::new(), 0, (0, &[][..]));
        for (address, name) in symbols {
            if room == 0 || address - last.0 >= MAX_FUNCTION_BYTES {
                blocks.push((address, packed.len()));
                (room, last) = (PER_BLOCK, (address, &name[..0]));
            }
            let shared = name.iter().zip(last.1).take(u8::MAX.into()).take_while(|(new, old)| new == old).count();
            packed.extend(((address - last.0) as u16).to_le_bytes());
            packed.extend([&[shared as u8], &name[shared..], &[0]].into_iter().flatten());
            (room, last) = (room - 1, (address, name));
        }
        blocks.shrink_to_fit();
        packed.shrink_to_fit();
        (blocks, packed)
    }

    pub fn name(&self, address: u64) -> Option<Vec<u8>> {
        let block = self.blocks.partition_point(|block| block.0 <= address).checked_sub(1)?;
        let (mut start, from) = self.blocks[block];
        let to = self.blocks.get(block + 1).map_or(self.packed.size() as usize, |next| next.1);
        let mut rest = &self.packed.read(from as u64, to - from)?[..];
        let mut name = Vec::with_capacity(64);
        while let Some((&[low, high, shared], tail)) = rest.split_first_chunk() {
            let next = start + u64::from(u16::from_le_bytes([low, high]));
            if next > address {
                break;
            }
            let own = text::until_nul(tail);
            name.truncate(shared.into());
            name.extend(own);
            (start, rest) = (next, &tail[own.len() + 1..]);
        }
        (!name.is_empty() && address - start < MAX_FUNCTION_BYTES).then_some(name)
    }
}

fn is_section_mark(name: &str) -> bool {
    matches!(name, "_text" | "_stext")
        || (name.starts_with("__") && (name.ends_with("_text_start") || name.ends_with("_text_end")))
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    const SYMBOLS: &str = "ffffffff81000000 T _stext\nffffffff81000000 T first\nffffffff81000100 t __pfx_second\n\
        ffffffff81000110 t second\nffffffff81000200 T __cfi_third\nffffffff81000210 T third\n\
        ffffffff81000300 T _etext\nffffffff82000000 D data\n\
        ffffffffc0000000 t in_module\t[ext4]\nffffffffc0001000 t bpf_prog_x\t[bpf]\n";

    #[test]
    fn only_addresses_inside_a_function_get_its_name() {
        let table = Table::parse(SYMBOLS.as_bytes(), &Files::default());
        for (low_bits, name) in [
            (0x80ffffff, None),
            (0x81000000, Some("first")),
            (0x8100010f, Some("second")),
            (0x810001ff, Some("second")),
            (0x81000200, Some("third")),
            (0x81000300, None),
            (0x82000001, None),
            (0xc0000010, Some("in_module")),
            (0xc0001010, Some("bpf_prog_x")),
            (0xc0100000, None),
        ] {
            assert_eq!(table.name(0xffff_ffff_0000_0000 + low_bits), name.map(Vec::from), "{low_bits:x}");
        }
    }

    #[test]
    fn hidden_addresses_name_nothing() {
        assert_eq!(
            Table::parse(&b"0000000000000000 T first\n0000000000000000 T second\n"[..], &Files::default()).name(16),
            None
        );
    }

    proptest! {
        #[test]
        fn each_function_is_found_in_any_order(starts in proptest::collection::hash_set(1..50_000u64, 1..200)) {
            let lines: String = starts.iter().map(|start| format!("{:016x} t f{start}\n", start * 16)).collect();
            let table = Table::parse(lines.as_bytes(), &Files::default());
            for start in starts {
                prop_assert_eq!(table.name(start * 16 + 15), Some(format!("f{start}").into_bytes()));
            }
        }
    }
}
