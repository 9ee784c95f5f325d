//! A damaged ELF file costs names and frames, and nothing more: no panic, and no missed deadline.
#![allow(clippy::unwrap_used, reason = "a helper's panic fails its test, as it should")]

mod probe;

use probe::probe;
use proptest::{collection::vec, prelude::*, sample::Index};
use sojourn_binary::{Binary, Files};
use std::{ops::Range, process::Command, sync::LazyLock};

const PLACES: u64 = 60;

fn built(line: &str) -> Vec<u8> {
    let (folder, workloads) =
        (tempfile::tempdir().unwrap(), concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/workloads"));
    let output = folder.path().join("program");
    assert!(
        Command::new("sh").args(["-c", line]).env("OUT", &output).current_dir(workloads).status().unwrap().success()
    );
    std::fs::read(output).unwrap()
}

static C: LazyLock<Vec<u8>> = LazyLock::new(|| built("cc -O2 -g -Wl,-z,noseparate-code -o $OUT inlined.c"));
static I386: LazyLock<Vec<u8>> = LazyLock::new(|| {
    built("cc -m32 -idirafter /usr/include/x86_64-linux-gnu -O2 -g -Wl,-z,noseparate-code -o $OUT inlined.c")
});
/// Its split units lie in the program itself, as a package.
static SPLIT: LazyLock<Vec<u8>> = LazyLock::new(|| built("../../fuzz/embed-split-dwarf $OUT 4 package"));
static GO: LazyLock<Vec<u8>> =
    LazyLock::new(|| built("cd golang && CGO_ENABLED=0 go build -buildvcs=false -ldflags=-s -o $OUT"));

fn go_table() -> Range<usize> {
    let table = Binary::from_bytes(&Files::default(), "", GO.clone()).layout().unwrap().section(".gopclntab").unwrap();
    table.range().start as usize..table.range().end as usize
}

fn damaged(mut bytes: Vec<u8>, part: Range<usize>, damage: Vec<(Index, u8)>) -> Vec<u8> {
    damage.into_iter().for_each(|(at, byte)| *at.get_mut(&mut bytes[part.clone()]) = byte);
    bytes
}

#[test]
fn the_undamaged_files_have_rules_names_and_inlined_calls() {
    for found in [&C, &I386, &SPLIT, &GO].map(|file| probe(file.to_vec(), PLACES, u64::MAX)) {
        assert!(found.with_rule > 20 && found.named > 20 && found.inlined > 0 && found.failures == 0, "{found:?}");
        assert!(found.returns > 0, "{found:?}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(64))]

    #[test]
    fn no_damage_to_elf_or_dwarf_makes_a_reader_fail(damage in vec(any::<(Index, u8)>(), 1..200)) {
        // The magic number stays, or nothing would be parsed at all.
        prop_assert_eq!(probe(damaged(C.clone(), 20..C.len(), damage), PLACES, u64::MAX).failures, 0);
    }

    #[test]
    fn no_damage_to_a_32_bit_file_or_to_split_dwarf_makes_a_reader_fail(damage in vec(any::<(Index, u8)>(), 1..100)) {
        for file in [&I386, &SPLIT] {
            prop_assert_eq!(probe(damaged(file.to_vec(), 20..file.len(), damage.clone()), PLACES, u64::MAX).failures, 0);
        }
    }

    #[test]
    fn no_damage_to_gos_table_makes_a_reader_fail(damage in vec(any::<(Index, u8)>(), 1..20_000)) {
        prop_assert_eq!(probe(damaged(GO.clone(), go_table(), damage), PLACES, u64::MAX).failures, 0);
    }
}
