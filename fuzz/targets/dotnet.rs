//! .NET's images, metadata, portable PDBs, maps of IL offsets and unwind codes.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| sojourn_runtimes::fuzz_dotnet(bytes));
