//! The readers of profiles, the store, queries, settings, WebAssembly, and the files of `/proc`. The first byte chooses one.
#![no_main]

use sojourn_analysis::{Selector, folded, parse_span, perf_script};
use sojourn_exporters::pprof;
use sojourn_model::text;
use std::time::UNIX_EPOCH;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((choice, bytes)) = input.split_first() else { return };
    let words = String::from_utf8_lossy(bytes);
    match choice % 11 {
        0 => {
            drop(pprof::sample_types(bytes));
            if let Ok(profile) = pprof::decode(bytes) {
                assert_eq!(folded::write(&profile).is_empty(), profile.total().weight == 0);
            }
        }
        1 => {
            if let Ok(profile) = folded::read(bytes) {
                assert!(!folded::write(&profile).contains('\x1b'));
            }
        }
        2 => drop(words.parse::<Selector>()),
        3 => drop(parse_span(Some(&words), None, UNIX_EPOCH)),
        4 => sojourn_config::fuzz(bytes),
        5 => sojourn_process::fuzz(bytes),
        6 => sojourn_symbols::fuzz(bytes),
        7 => {
            for profile in perf_script::kinds(&words).iter().filter_map(|kind| perf_script::read(&words, kind).ok()) {
                assert!(profile.total().samples > 0 && !folded::write(&profile).contains('\x1b'));
            }
        }
        8 => sojourn_exporters::store::fuzz(bytes),
        9 => sojourn_runtimes::fuzz_wasm(bytes),
        _ => assert!(!text::clean(bytes, 64).contains(char::is_control)),
    }
});
