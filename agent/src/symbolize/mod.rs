//! Gives frames their function names, files and lines. A frame that recurs from window to window is made once.

mod code;
pub mod kernel_stack;

pub use code::{CodeCollector, code_of_file};
pub use kernel_stack::Location;

use crate::aggregate::RawWindow;
use crate::unwind::{FrameKey, RawFrame};
use foldhash::{HashMap, HashSet};
use sojourn_binary::{Binary, BinaryId, Files, Place};
use sojourn_debuginfod::Debuginfod;
use sojourn_model::{BinaryInfo, Frame, FrameKind};
use sojourn_symbols::{ElfSymbolizer, KernelSymbolizer, Line, Query};
use sojourn_unwind::Call;
use std::{sync::Arc, time::Duration};

/// Reading DWARF may take this long in a burst, and after that one part in [`DWARF_SHARE`] of the time.
const DWARF_BURST: Duration = Duration::from_secs(20);
const DWARF_SHARE: u32 = 500;
/// Nor may it hold up a window for longer than this, or than half the interval.
const DWARF_AT_ONCE: Duration = Duration::from_secs(5);
const MAX_REFUSED: usize = 4096;

struct Cached {
    location: Location,
    /// What it was made from, for code in a file. A debug file or more time for DWARF may bring better ones.
    lines: Option<Arc<[Line]>>,
    /// In the open window. If not, it goes when that closes.
    is_used: bool,
}

pub struct Symbolizer {
    elf: ElfSymbolizer,
    kernel: KernelSymbolizer,
    kernel_binary: Arc<BinaryInfo>,
    cache: HashMap<FrameKey, Cached>,
    debuginfod: Option<Debuginfod>,
    code: Option<CodeCollector>,
    /// Binaries whose build id leads debuginfod to another build.
    refused: HashSet<BinaryId>,
    dwarf_credit: Duration,
    dwarf_at_once: Duration,
}

fn location_of(binary: &Binary, query: &Query, lines: &[Line]) -> Location {
    // By its function's start where that is known, so that a nameless function is still one frame.
    let nameless = || format!("{}+{:#x}", binary.info.file_name(), query.function.unwrap_or(query.offset).0).into();
    let frame = |(nth, Line { name, file, line, start_line, is_go }): (usize, Line)| Frame {
        name: name.unwrap_or_else(nameless),
        kind: if is_go { FrameKind::Go } else { FrameKind::User },
        binary: Some(binary.info.clone()),
        offset: query.offset.0,
        file,
        line,
        start_line,
        is_inlined: nth + 1 < lines.len(),
    };
    Location::new(lines.iter().cloned().enumerate().map(frame).map(Into::into).collect())
}

impl Symbolizer {
    /// `interval` is the length of a window.
    pub fn new(files: Files, debuginfod: Option<Debuginfod>, code: Option<CodeCollector>, interval: Duration) -> Self {
        Self {
            elf: ElfSymbolizer::default(),
            kernel: KernelSymbolizer::new(files),
            kernel_binary: BinaryInfo::kernel().into(),
            cache: HashMap::default(),
            debuginfod,
            code,
            refused: HashSet::default(),
            dwarf_credit: DWARF_BURST,
            dwarf_at_once: DWARF_AT_ONCE.min(interval / 2),
        }
    }

    /// So that the first window needn't wait for them.
    pub fn read_kernel_symbols(&mut self) {
        self.kernel.read_ahead();
    }

    /// One for each of the window's frames, in their order. It lets go of their files.
    pub fn symbolize(&mut self, raw: &mut RawWindow) -> Vec<Location> {
        self.kernel.start_window();
        self.dwarf_credit = DWARF_BURST.min(self.dwarf_credit + raw.window.span.duration() / DWARF_SHARE);
        let frames = std::mem::take(&mut raw.stacks.frames);
        self.prepare(frames.values().flatten());
        let unknown = Location::from(Frame::named(Frame::UNKNOWN, FrameKind::User));
        let locations =
            frames.keys().map(|key| self.cache.get(key).map_or(&unknown, |it| &it.location).clone()).collect();
        self.elf.count_losses(&mut raw.window.health);
        self.cache.retain(|_, cached| std::mem::take(&mut cached.is_used));
        self.cache.shrink_to(2 * self.cache.len());
        if raw.sheds_caches {
            (self.elf, self.cache) = Default::default();
        }
        locations
    }

    /// Names frames of the open window.
    pub fn prepare<'a>(&mut self, frames: impl Iterator<Item = &'a RawFrame>) {
        let mut by_binary: HashMap<_, (&Arc<Binary>, Vec<Query>)> = HashMap::default();
        for frame in frames {
            if let RawFrame::User(Call { place: Place::InFile(binary, offset), function }) = frame {
                by_binary
                    .entry(binary.id)
                    .or_insert((binary, Vec::new()))
                    .1
                    .push(Query { offset: *offset, function: *function });
                continue;
            }
            // Outside the kernel's own code, a module may have come or gone.
            let is_lasting =
                |it: &&mut Cached| !matches!(frame, RawFrame::Kernel(_)) || it.location.frames[0].offset != 0;
            match self.cache.get_mut(&frame.key()).filter(is_lasting) {
                Some(cached) => cached.is_used = true,
                None => {
                    let location = self.location_without_file(frame);
                    self.cache.insert(frame.key(), Cached { location, lines: None, is_used: true });
                }
            }
        }
        // The smallest go first, so that no large one takes all the time from them.
        let mut binaries: Vec<_> = by_binary.into_values().collect();
        binaries.sort_unstable_by_key(|(binary, _)| binary.info.size);
        let mut dwarf_time = self.dwarf_credit.min(self.dwarf_at_once);
        self.dwarf_credit -= dwarf_time;
        for (binary, queries) in binaries {
            self.supply_debug_file(binary);
            if let Some(code) = &self.code {
                code.keep(binary, queries.iter().map(|query| query.offset));
            }
            for (query, lines) in queries.iter().zip(self.elf.names(binary, &queries, &mut dwarf_time)) {
                let key = FrameKey::InFile(binary.id, query.offset);
                match self.cache.get_mut(&key).filter(|it| it.lines.as_ref().is_some_and(|it| Arc::ptr_eq(it, &lines)))
                {
                    Some(cached) => cached.is_used = true,
                    None => {
                        let location = location_of(binary, query, &lines);
                        self.cache.insert(key, Cached { location, lines: Some(lines), is_used: true });
                    }
                }
            }
        }
        self.dwarf_credit += dwarf_time;
        self.elf.trim();
    }

    fn location_without_file(&mut self, frame: &RawFrame) -> Location {
        let (name, offset) = match frame {
            RawFrame::Named(frame) => return Location::new([frame.clone()].into()),
            RawFrame::Marker(name) => return Frame::named(*name, FrameKind::User).into(),
            RawFrame::User(_) => return Frame::named(Frame::UNKNOWN, FrameKind::User).into(),
            RawFrame::Kernel(address) => self.kernel.name(*address).unwrap_or((Frame::UNKNOWN.into(), 0)),
            RawFrame::KernelCode(name) => (name.clone(), 0),
        };
        Frame { binary: Some(self.kernel_binary.clone()), offset, ..Frame::named(name, FrameKind::Kernel) }.into()
    }

    fn supply_debug_file(&mut self, binary: &Binary) {
        let Some(debuginfod) = self.debuginfod.as_ref().filter(|_| !self.refused.contains(&binary.id)) else { return };
        if !debuginfod.supply(binary) {
            if self.refused.len() >= MAX_REFUSED {
                self.refused.clear();
            }
            self.refused.insert(binary.id);
        }
    }
}
