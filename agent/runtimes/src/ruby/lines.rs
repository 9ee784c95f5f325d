//! Finds an instruction's line. A sequence has an entry wherever its line or its events change, and a bit set with
//! ranks that tells at which instructions those entries begin.

use sojourn_process::Memory;

/// The first positions have their ranks written out, nine of seven bits in each word.
const RANKED_POSITIONS: u32 = 54;
const RANKED_WORDS: u64 = 6;
/// The rest come in blocks: the rank so far, a word of partial ranks, and a bit for each position.
const BLOCK_POSITIONS: u32 = 512;
type Block = [u64; 10];
const ENTRY_BYTES: u64 = 12;

/// How many entries begin at `position` or before it.
fn rank(memory: &Memory, ranks: u64, position: u32) -> Option<u32> {
    let Some(rest) = position.checked_sub(RANKED_POSITIONS) else {
        let word: u64 = memory.read(ranks.wrapping_add(8 * u64::from(position / 9)))?;
        return Some((word >> (position % 9 * 7)) as u32 & 0x7f);
    };
    let offset = 8 * RANKED_WORDS + size_of::<Block>() as u64 * u64::from(rest / BLOCK_POSITIONS);
    let [before, _, bits @ ..]: Block = memory.read(ranks.wrapping_add(offset))?;
    let (word, bit) = ((rest % BLOCK_POSITIONS / 64) as usize, rest % 64);
    let in_block = bits[..word].iter().map(|it| it.count_ones()).sum::<u32>() + (bits[word] << (63 - bit)).count_ones();
    (before as u32).checked_add(in_block)
}

/// `table` is `insns_info`, and `next` the position of the instruction after the one that runs.
pub fn line_at(memory: &Memory, table: [u64; 4], next: u32) -> Option<u32> {
    let [entries, _, count, ranks] = table;
    let rank = if count as u32 == 1 { 1 } else { rank(memory, ranks, next.saturating_sub(1))? };
    let index = rank.checked_sub(1).filter(|&index| index < count as u32)?;
    memory.read::<i32>(entries.wrapping_add(ENTRY_BYTES * u64::from(index)))?.try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #[test]
        fn a_position_has_the_line_of_the_last_entry_that_begins_at_or_before_it(
            mut starts in prop::collection::btree_set(0..1500u32, 0..200), position in 0..1500u32
        ) {
            starts.insert(0);
            let mut ranks = [0u64; 36];
            for at in 0..RANKED_POSITIONS {
                ranks[at as usize / 9] |= (starts.range(..=at).count() as u64) << (at % 9 * 7);
            }
            for block in 0..3 {
                ranks[6 + 10 * block] = starts.range(..54 + 512 * block as u32).count() as u64;
            }
            for at in starts.range(54..).map(|&at| at as usize - 54) {
                ranks[8 + 10 * (at / 512) + at % 512 / 64] |= 1 << (at % 64);
            }
            let entries = Vec::from_iter(starts.iter().map(|&start| [start, 0, 0]));
            let table = [entries.as_ptr() as u64, 0, starts.len() as u64, std::hint::black_box(&ranks).as_ptr() as u64];
            let line = line_at(&Memory::of(std::process::id()), table, position + 1);
            prop_assert_eq!(line, starts.range(..=position).last().copied());
        }
    }
}
