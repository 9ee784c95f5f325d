//! Puts a file through all that reads binaries. The property tests and the fuzz targets share it.

use sojourn_binary::{Binary, Elf, Files, Place, SLOW};
use sojourn_capture::probes::marker_arguments;
use sojourn_model::{FileOffset, Health, Loss, ProcessAddress, Registers, StackCopy, UserStack};
use sojourn_symbols::{ElfSymbolizer, Query, points};
use sojourn_unwind::Unwinder;
use std::sync::Arc;
use std::time::{Duration, Instant};

#[derive(Debug, Default)]
pub struct Findings {
    pub with_rule: usize,
    pub named: usize,
    pub inlined: usize,
    pub returns: usize,
    /// Jobs that panicked or were late.
    pub failures: u64,
}

/// Reads what `sojourn probe` would of the first `functions`, and gives the number of their returns.
fn read_points(elf: &Elf, functions: usize) -> usize {
    let due = Instant::now() + Duration::from_secs(1);
    for marker in points::markers(elf).into_iter().flatten() {
        marker_arguments(&marker.operands, &|_| Some(0));
    }
    let mut found = points::symbols(elf, "a", &|_| true, due).unwrap_or_default();
    found.retain(|symbol| symbol.address != 0);
    found.sort_by_key(|symbol| symbol.address);
    found.truncate(functions);
    points::signatures(elf, &Vec::from_iter(found.iter().map(|symbol| symbol.address)), due);
    let proper = found.iter().filter(|symbol| !points::is_go_wrapper(elf, symbol.address));
    proper.map(|it| points::exits(elf, it.address, it.size).returns.len()).sum()
}

/// Unwinds from, and names, `places` bytes that are spread over the first `span` of the file's code.
pub fn probe(bytes: Vec<u8>, places: u64, span: u64) -> Findings {
    thread_local!(static FILES: Files = Files::default());
    let files = FILES.with(Files::clone);
    let (size, mut unwinder, mut queries) = (bytes.len() as u64, Unwinder::default(), Vec::new());
    let binary = Arc::new(Binary::from_bytes(&files, "probed", bytes));
    let text = binary.layout().and_then(|layout| layout.section(".text"));
    let code = text.map_or(0..size, |text| text.range().start.min(size)..text.range().end.min(size));
    let code = code.start..code.end.min(code.start.saturating_add(span));
    let offsets: Vec<u64> = code.clone().step_by(((code.end - code.start) / places + 1) as usize).collect();
    // Every word is a return address into the same code.
    let width = binary.layout().map_or(8, |layout| layout.word_bytes().into());
    let words: Vec<u8> = offsets.iter().take(12).flat_map(|it| it.to_le_bytes().into_iter().take(width)).collect();
    for offset in offsets {
        let copies = vec![StackCopy { bytes: (&words[..]).into(), ..StackCopy::default() }];
        let mut stack = UserStack { copies, is_32_bit: width == 4, ..UserStack::default() };
        stack.registers.0[Registers::PROGRAM_COUNTER] = offset;
        let locate = |ProcessAddress(at)| (at < size).then(|| Place::InFile(binary.clone(), FileOffset(at)));
        let function = unwinder.walk(&stack, locate).calls.first().and_then(|call| call.function);
        queries.push(Query { offset: FileOffset(offset), function });
    }
    let (names, mut health) =
        (ElfSymbolizer::default().names(&binary, &queries, &mut Duration::from_secs(1)), Health::default());
    let read = || binary.read(SLOW, move |elf| read_points(elf, places as usize)).ok();
    // Listing all functions of a large file would leave a fuzzer few tries.
    let returns = binary.layout().filter(|_| span == u64::MAX).and_then(|_| read()).unwrap_or(0);
    files.count_losses(&mut health);
    Findings {
        returns,
        with_rule: queries.iter().filter(|query| query.function.is_some()).count(),
        named: names.iter().filter(|lines| lines.iter().all(|line| line.name.is_some())).count(),
        inlined: names.iter().filter(|lines| lines.len() > 1).count(),
        failures: health.lost(Loss::FileRead),
    }
}
