//! Reads the span of a thread that sleeps. `spans.h` does the same for one that runs.

use sojourn_abi::spans::*;
use sojourn_machine::go::GOROUTINE_REGISTER;
use sojourn_machine::linking::TLS_DIRECTION;
use sojourn_model::{Link, Registers};
use sojourn_process::Memory;

/// Go keeps its goroutine in a register, and among so many of the first thread-local words.
const TLS_WORDS: i64 = 32;
const M_IN_G: u64 = 48;
/// From Go 1.25, and before.
const RUNNING_IN_M: [u64; 2] = [184, 192];

pub fn span(memory: &Memory, recipe: &SpanRecipe, tls: u64, registers: &Registers) -> Option<Link> {
    from_record(memory, recipe, tls).or_else(|| {
        let goroutine = (recipe.go_form != 0).then(|| goroutine(memory, tls, registers))??;
        from_labels(memory, recipe.go_form, memory.pointer(goroutine, recipe.go_labels)?)
    })
}

fn from_record(memory: &Memory, recipe: &SpanRecipe, tls: u64) -> Option<Link> {
    let block = crate::tls::base_in_thread(memory, recipe.tls_form, recipe.tls_module, tls)?;
    let record: [u8; 25] = memory.read(memory.pointer(block.wrapping_add(recipe.tls_offset), 0)?)?;
    Link::new(*record.first_chunk()?, *record[16..].first_chunk()?).filter(|_| record[24] == 1)
}

/// An `m` begins with the `g` of its thread's own stack, and each `g` on it points back.
fn goroutine(memory: &Memory, tls: u64, registers: &Registers) -> Option<u64> {
    let within =
        |m: u64, offset: u64| memory.pointer(m, offset).filter(|&g| g != m && memory.pointer(g, M_IN_G) == Some(m));
    let words = (1..=TLS_WORDS).filter_map(|nth| memory.pointer(tls.wrapping_add_signed(8 * TLS_DIRECTION * nth), 0));
    let mut candidates = words.chain([registers.0[GOROUTINE_REGISTER]]).filter_map(|g| memory.pointer(g, M_IN_G));
    let m = candidates.find(|&m| within(m, 0).is_some())?;
    RUNNING_IN_M.into_iter().find_map(|offset| within(m, offset))
}

/// The addresses of each key and its value.
fn pairs(memory: &Memory, form: u32, labels: u64) -> Option<Vec<(u64, u64)>> {
    let start = memory.pointer(labels, 0)?;
    if form == SPAN_GO_LIST {
        let count = memory.read::<u64>(labels.wrapping_add(8))?.min(SPAN_MAX_LABELS);
        return Some(
            (0..count).map(|nth| start.wrapping_add(32 * nth)).map(|key| (key, key.wrapping_add(16))).collect(),
        );
    }
    let [_, fields, first, _]: [u64; 4] = memory.read(start)?;
    let power = Some(fields >> 8 & 0xff).filter(|&power| power <= SPAN_MAX_BUCKET_POWER)?;
    let heads = (0..1 << power).map(|nth| first.wrapping_add(nth * SPAN_BUCKET_BYTES));
    let buckets =
        heads.flat_map(|head| std::iter::successors(Some(head), |&it| memory.pointer(it, SPAN_BUCKET_BYTES - 8)));
    let slots = |bucket: u64| {
        let taken = (0..).zip(memory.read::<[u8; 8]>(bucket).unwrap_or_default()).filter(|it| it.1 >= SPAN_LEAST_HASH);
        taken.map(move |(nth, _)| bucket.wrapping_add(8 + 16 * nth)).map(|key| (key, key.wrapping_add(8 * 16)))
    };
    Some(buckets.take(SPAN_MAX_BUCKETS as usize).flat_map(slots).collect())
}

pub fn from_labels(memory: &Memory, form: u32, labels: u64) -> Option<Link> {
    let string = |header: u64| {
        let [start, length]: [u64; 2] = memory.read(header)?;
        (length <= 32).then(|| memory.bytes(start, length as usize))?
    };
    let pairs =
        Vec::from_iter(pairs(memory, form, labels)?.into_iter().filter_map(|(key, value)| Some((string(key)?, value))));
    let value = |key: &[u8]| string(pairs.iter().find(|pair| pair.0 == key)?.1);
    let span = value(b"span_id").filter(|id| id.len() == 16).or_else(|| value(b"profile_id"))?;
    Link::from_hex(&value(b"trace_id").unwrap_or_default(), &span)
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #[test]
        fn a_list_gives_its_span_wherever_that_is(others in proptest::collection::vec("[a-r_]{0,40}", 0..30), at: prop::sample::Index, id in 1..u64::MAX, is_old: bool) {
            let mut pairs = Vec::from_iter(others.into_iter().map(|key| [key.clone(), key]));
            pairs.insert(at.index(pairs.len() + 1), [if is_old { "profile_id" } else { "span_id" }.into(), format!("{id:016x}")]);
            let words = Vec::from_iter(pairs.as_flattened().iter().flat_map(|it| [it.as_ptr() as u64, it.len() as u64]));
            let list = [words.as_ptr() as u64, pairs.len() as u64];
            let found = from_labels(&Memory::of(std::process::id()), SPAN_GO_LIST, std::hint::black_box(&list).as_ptr() as u64);
            prop_assert_eq!(found, Link::new([0; 16], id.to_be_bytes()));
        }

        #[test]
        fn no_tangle_of_pointers_gives_a_span_or_holds_the_reader(words in proptest::collection::vec((0..4u8, any::<u64>()), 80), form in 1..3u32) {
            let mut heap = vec![0u64; words.len()];
            let base = heap.as_ptr() as u64;
            for (slot, (kind, word)) in heap.iter_mut().zip(words) {
                *slot = [word, word % 40, u64::MAX - word % 40, base + word % 40 * 8][usize::from(kind)];
            }
            let recipe = SpanRecipe { go_form: form, go_labels: 8, ..SpanRecipe::default() };
            let memory = Memory::of(std::process::id());
            prop_assert_eq!(from_labels(&memory, form, std::hint::black_box(&heap).as_ptr() as u64), None);
            prop_assert_eq!(span(&memory, &recipe, base + 320, &Registers([u64::MAX; Registers::COUNT])), None);
        }
    }
}
