//! The few hundred of the kernel's types that the programs' CO-RE relocations need.
//!
//! aya searches all types once for each struct that the programs use, which takes a fifth of the agent's start.

use super::*;
use foldhash::HashSet;
use indexmap::IndexSet;

const VERSION: u32 = 1;
const HEADER_BYTES: u32 = 24;

impl Types {
    /// The types that a relocation can name, each with its name without a flavour such as `___old`.
    fn relocatable(&self) -> impl Iterator<Item = (u32, &str)> {
        let named = (1..).zip(&self.entries).filter(|(_, it)| matches!(it.kind, STRUCT..=ENUM | TYPEDEF | ENUM64));
        let name = |entry: &Entry| self.text(entry.name).split("___").next().filter(|name| !name.is_empty());
        named.filter_map(move |(id, entry)| Some((id, name(entry)?)))
    }

    /// BTF of the types that `programs` has by name too, and of all that they contain. No relocation follows a pointer,
    /// so each points to `void`. `None` if a type is damaged.
    pub(crate) fn subset_for(&self, programs: &Self) -> Option<Vec<u8>> {
        let names: HashSet<_> = programs.relocatable().map(|(_, name)| name).collect();
        let roots = self.relocatable().filter(|(_, name)| names.contains(name)).map(|(id, _)| id);
        // A type's index here is its new id.
        let mut ids: IndexSet<u32, foldhash::fast::RandomState> = [0].into_iter().chain(roots).collect();
        let (mut types, mut next) = (Vec::<u32>::new(), 1);
        while let Some(&id) = ids.get_index(next) {
            let Entry { kind, members, rest, .. } = self.entry(id)?;
            let words = (0..3 + trailing_words(kind, members)?).map(|nth| self.word(rest - 12 + 4 * nth));
            for (nth, word) in words.enumerate() {
                types.push(match (kind, nth) {
                    (POINTER, 2) => 0,
                    (TYPEDEF..=RESTRICT | TYPE_TAG | PROTOTYPE, 2) | (ARRAY, 3 | 4) => ids.insert_full(word?).0 as u32,
                    (STRUCT | UNION, 4..) if nth % 3 == 1 => ids.insert_full(word?).0 as u32,
                    (PROTOTYPE, 4..) if nth % 2 == 0 => ids.insert_full(word?).0 as u32,
                    _ => word?,
                });
            }
            next += 1;
        }
        let (length, strings) = (size_of_val(&*types) as u32, self.strings());
        let header = [VERSION << 16 | MAGIC, HEADER_BYTES, 0, length, length, strings.len() as u32];
        Some([bytemuck::cast_slice(&header), bytemuck::cast_slice(&types), strings].concat())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{BPF_OBJECT, bpf::programs::types_to_relocate, host::BTF_PATH};
    use aya::{Btf, Endianness};
    use proptest::prelude::*;

    fn instructions(kernel: Option<&Btf>) -> Vec<(u8, i16, i32)> {
        let mut object = aya_obj::Object::parse(BPF_OBJECT).unwrap();
        kernel.inspect(|kernel| object.relocate_btf(kernel).unwrap());
        object.functions.values().flat_map(|it| &it.instructions).map(|it| (it.code, it.off, it.imm)).collect()
    }

    #[test]
    fn the_subset_relocates_each_instruction_as_all_of_the_kernels_types_do() {
        let (all, subset) = (Btf::parse_file(BTF_PATH, Endianness::default()).unwrap(), types_to_relocate().unwrap());
        let expected = instructions(Some(&all));
        assert!(expected == instructions(Some(&subset)) && expected != instructions(None));
    }

    proptest! {
        #[test]
        fn a_subset_of_damaged_types_refers_only_to_its_own(at in 0..120usize, byte: u8) {
            // Of `struct s { int s[2]; struct s *next; }`.
            let (int, array) = ([1, INT << 24, 4, 32], [0, ARRAY << 24, 0, 1, 1, 2]);
            let record = [0, POINTER << 24, 4, 1, STRUCT << 24 | 2, 16, 1, 2, 0, 0, 3, 64];
            let words = [&[MAGIC, 24, 0, 88, 88, 8], &int[..], &array, &record].concat();
            let mut bytes = [bytemuck::cast_slice(&words), &b"\0s\0____\0"[..]].concat();
            bytes[at] = byte;
            if let Some(subset) = Types::parse(bytes).and_then(|types| types.subset_for(&types)) {
                let types = Types::parse(subset.clone()).unwrap();
                prop_assert_eq!(types.subset_for(&types), Some(subset));
            }
        }
    }
}
