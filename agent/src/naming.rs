//! The naming thread: gives a closed window its function names and labels.

use crate::holding::{Backlog, Holding};
use crate::raw::{Closed, Early, RawFrame};
use crate::{CodeKeeper, assembly::Assembler};
use foldhash::{HashMap, HashSet};
use sojourn_binary::{Binary, BinaryId, Place};
use sojourn_config::IdleRules;
use sojourn_debuginfod::Debuginfod;
use sojourn_model::{BinaryInfo, Frame, FrameKind, Loss, Window};
use sojourn_symbols::{ElfNames, KernelNames, Line, Query};
use sojourn_unwind::Call;
use std::sync::{Arc, mpsc::Receiver};
use std::time::Duration;

/// Reading DWARF may take this long in a burst, and after that one part in [`DWARF_SHARE`] of the time.
const DWARF_BURST: Duration = Duration::from_secs(20);
const DWARF_SHARE: u32 = 500;
/// Nor may it hold up a window for longer than this, or than half the interval.
const DWARF_AT_ONCE: Duration = Duration::from_secs(5);
const MAX_REFUSED: usize = 4096;

pub enum Work {
    Window(Box<Closed>),
    /// Frames of the open window whose files nothing else needs.
    Early(Vec<(RawFrame, Early)>),
}

/// Gives what is still held when capture ends.
pub fn run(
    inbox: &Receiver<Work>,
    (debuginfod, code): (Option<Debuginfod>, Option<CodeKeeper>),
    mut holding: Holding,
    idle: IdleRules,
    (interval, samples_cpu): (Duration, bool),
    mut sink: impl FnMut(Window) + Send,
) -> Backlog {
    let mut namer = Namer {
        elf: ElfNames::default(),
        kernel: KernelNames::default(),
        kernel_binary: BinaryInfo::kernel().into(),
        assembler: Assembler::new(idle),
        debuginfod,
        code,
        refused: HashSet::default(),
        dwarf_credit: DWARF_BURST,
        dwarf_at_once: DWARF_AT_ONCE.min(interval / 2),
    };
    if samples_cpu {
        namer.kernel.read_ahead();
    }
    for work in inbox {
        match work {
            Work::Window(mut closed) => crate::memory::leaving_nothing_behind(|| {
                let (doubts, is_last) = (std::mem::take(&mut closed.doubts), closed.is_last);
                let mut window = namer.name(*closed);
                holding.pass(&mut window, doubts, is_last);
                sink(window);
            }),
            Work::Early(frames) => {
                let named = namer.name_frames(frames.iter().map(|(frame, _)| frame));
                frames.into_iter().zip(named).for_each(|((_, slot), named)| drop(slot.set(named)));
            }
        }
    }
    holding.backlog
}

struct Namer {
    elf: ElfNames,
    kernel: KernelNames,
    kernel_binary: Arc<BinaryInfo>,
    assembler: Assembler,
    debuginfod: Option<Debuginfod>,
    code: Option<CodeKeeper>,
    /// Binaries whose build id leads debuginfod to another build.
    refused: HashSet<BinaryId>,
    dwarf_credit: Duration,
    dwarf_at_once: Duration,
}

/// The frames of one instruction, innermost first.
fn frames_of(binary: &Binary, query: &Query, lines: &[Line]) -> Vec<Frame> {
    // By its function's start where that is known, so that a nameless function is still one frame.
    let nameless = || format!("{}+{:#x}", binary.info.file_name(), query.function.unwrap_or(query.offset).0).into();
    let frame = |(nth, Line { name, file, line, is_go }): (usize, Line)| Frame {
        name: name.unwrap_or_else(nameless),
        kind: if is_go { FrameKind::Go } else { FrameKind::User },
        binary: Some(binary.info.clone()),
        offset: query.offset.0,
        file,
        line,
        is_inlined: nth + 1 < lines.len(),
    };
    lines.iter().cloned().enumerate().map(frame).collect()
}

impl Namer {
    fn name(&mut self, mut closed: Closed) -> Window {
        self.kernel.start_window();
        self.dwarf_credit = DWARF_BURST.min(self.dwarf_credit + closed.window.span.duration() / DWARF_SHARE);
        let frames = self.name_frames(closed.stacks.frames.values());
        closed.window.health.lose(Loss::DebugInfo, self.elf.take_shortfall());
        if closed.sheds_caches {
            (self.elf, self.kernel) = Default::default();
        }
        self.assembler.assemble(closed, &frames)
    }

    fn kernel_frame(&self, (name, offset): (Arc<str>, u64)) -> Vec<Frame> {
        vec![Frame { binary: Some(self.kernel_binary.clone()), offset, ..Frame::named(name, FrameKind::Kernel) }]
    }

    /// One or more frames for each, innermost first.
    fn name_frames<'a>(&mut self, raw: impl Iterator<Item = &'a RawFrame>) -> Vec<Vec<Frame>> {
        let mut frames = Vec::new();
        let mut by_binary: HashMap<_, (&Arc<Binary>, Vec<usize>, Vec<Query>)> = HashMap::default();
        let marker = |name| vec![Frame::named(name, FrameKind::User)];
        for frame in raw {
            frames.push(match frame {
                RawFrame::Marker(name) => marker(*name),
                RawFrame::Kernel(address) => {
                    let found = self.kernel.name(*address);
                    self.kernel_frame(found.unwrap_or((Frame::UNKNOWN.into(), 0)))
                }
                RawFrame::KernelCode(name) => self.kernel_frame((name.clone(), 0)),
                RawFrame::Named(frame) => vec![Frame::clone(frame)],
                RawFrame::Early(slot) => slot.get().cloned().unwrap_or_else(|| marker(Frame::UNKNOWN)),
                RawFrame::User(Call { place: Place::Anonymous, .. }) => marker(Frame::UNKNOWN),
                RawFrame::User(Call { place: Place::InFile(binary, offset), function }) => {
                    let (_, places, queries) = by_binary.entry(binary.id).or_insert((binary, Vec::new(), Vec::new()));
                    places.push(frames.len());
                    queries.push(Query { offset: *offset, function: *function });
                    Vec::new()
                }
            });
        }
        // The smallest go first, so that no large one takes all the time from them.
        let mut binaries: Vec<_> = by_binary.into_values().collect();
        binaries.sort_unstable_by_key(|(binary, ..)| binary.info.size);
        let mut dwarf_time = self.dwarf_credit.min(self.dwarf_at_once);
        self.dwarf_credit -= dwarf_time;
        for (binary, places, queries) in binaries {
            self.supply_debug_file(binary);
            if let Some(code) = &self.code {
                code.keep(binary, queries.iter().map(|query| query.offset));
            }
            let answers = self.elf.names(binary, &queries, &mut dwarf_time);
            for ((place, query), lines) in places.into_iter().zip(&queries).zip(answers) {
                frames[place] = frames_of(binary, query, &lines);
            }
        }
        self.dwarf_credit += dwarf_time;
        self.elf.trim();
        frames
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
