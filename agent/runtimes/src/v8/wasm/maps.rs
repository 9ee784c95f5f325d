//! Recognizes and searches libstdc++'s `std::map`, where its keys are addresses.

use sojourn_process::Memory;

const MAX_ENTRIES: u64 = 1 << 24;
const MAX_DEPTH: usize = 48;
/// In words: the color, the root, the first and the last node, and the count of nodes.
const HEADER: usize = 5;

/// The address of its header.
#[derive(Clone, Copy)]
pub struct Map(u64);

pub fn is_pointer(word: u64) -> bool {
    word.is_multiple_of(8) && (1 << 16..1 << sojourn_model::Registers::ADDRESS_BITS).contains(&word)
}

/// Up to the first that is unreadable.
pub fn words_at(memory: &Memory, address: u64, count: usize) -> Vec<u64> {
    let mut words = vec![0; count];
    let length = memory.read_some(address, bytemuck::cast_slice_mut(&mut words));
    words.truncate(length / 8);
    words
}

impl Map {
    /// Those that aren't empty, in an object at `address` that has these words. A map's root leads back to its header.
    pub fn all_in<'a>(memory: &'a Memory, address: u64, words: &'a [u64]) -> impl Iterator<Item = Self> + 'a {
        let check = move |(nth, &[color, root, first, last, count]): (u64, &[u64; HEADER])| {
            let has_shape = color as u32 == 0
                && [root, first, last].into_iter().all(is_pointer)
                && (1..MAX_ENTRIES).contains(&count);
            let header = address.wrapping_add(8 * nth);
            (has_shape && memory.pointer(root, 8) == Some(header)).then_some(Self(header))
        };
        (0..).zip(words.array_windows()).filter_map(check)
    }

    /// The greatest key up to `address`, and the address of its value.
    pub fn at_or_before(self, memory: &Memory, address: u64) -> Option<(u64, u64)> {
        let (mut node, mut best) = (memory.pointer(self.0, 8)?, None);
        for _ in 0..MAX_DEPTH {
            let [_color, _parent, left, right, key] = memory.read::<[u64; 5]>(node)?;
            best = if key <= address { Some((key, node.wrapping_add(40))) } else { best };
            node = if key <= address { right } else { left };
            if node == 0 {
                return best;
            }
        }
        None
    }
}
