//! Named stacks, and the time that each accounts for.

use crate::{Labels, Measure, ProfileKind, TimeRange, fingerprint};
use foldhash::fast::RandomState;
use indexmap::{IndexMap, IndexSet};
use serde::{Deserialize, Serialize};
use std::hash::{Hash, Hasher};
use std::ops::{AddAssign, Deref};
use std::{sync::Arc, time::Duration};

/// The identity of a file of code.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct BinaryInfo {
    /// Where the first process that mapped it saw it.
    pub path: Arc<str>,
    pub size: u64,
    /// The GNU build id, in hex.
    pub build_id: Option<Arc<str>>,
    pub go_build_id: Option<Arc<str>>,
    /// OpenTelemetry's `htlhash` of the file's head, tail and length, in hex.
    pub content_hash: Option<Arc<str>>,
}

impl BinaryInfo {
    /// What perf and pprof call the kernel's code.
    pub const KERNEL: &str = "[kernel.kallsyms]";

    pub fn kernel() -> Self {
        Self { path: Self::KERNEL.into(), ..Self::default() }
    }

    pub fn file_name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }
}

/// The store writes each by its position, so new ones go last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum FrameKind {
    User,
    /// User code that Go's function table describes.
    Go,
    CPython,
    Jvm,
    V8,
    Kernel,
    Php,
    Ruby,
    DotNet,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Frame {
    /// A demangled function name, `binary+0xOFFSET`, or one of the markers.
    pub name: Arc<str>,
    pub kind: FrameKind,
    pub binary: Option<Arc<BinaryInfo>>,
    /// The instruction's offset in `binary`. Never a run-time address, which would give away a randomized layout.
    pub offset: u64,
    /// Of the source.
    pub file: Option<Arc<str>>,
    /// 0 if unknown.
    pub line: u32,
    /// Where the function is declared. 0 if unknown.
    pub start_line: u32,
    /// It was inlined into the next frame outward, which has the same `offset`.
    pub is_inlined: bool,
}

impl Frame {
    /// The outermost frame of a stack that was cut.
    pub const TRUNCATED: &str = "[truncated]";
    /// The only frame of time whose stack was lost.
    pub const LOST: &str = "[lost]";
    /// The leaf that stands for rare stacks which were folded into their caller.
    pub const FOLDED: &str = "[folded]";
    /// Code outside any file.
    pub const UNKNOWN: &str = "[unknown]";
    /// The only frame of time that passed between the budget's time slices, where no stack in them can stand for it.
    pub const UNOBSERVED: &str = "[unobserved]";
    /// The only frame of time that was too short to earn a stack.
    pub const UNSAMPLED: &str = "[unsampled]";
    /// Time that interrupts took, and the name of their service and thread.
    pub const INTERRUPT: &str = "[interrupt]";
    /// The start of the frame that stands between a woken stack and its waker's.
    pub const WOKEN_BY: &str = "[woken by ";
    /// It stands between a goroutine's frames and the call that created it.
    pub const GOROUTINE: &str = "[goroutine]";
    /// Time that the hypervisor took.
    pub const STEAL: &str = "[steal]";
    /// A ledger's frames for the rest.
    pub const ON_CPU: &str = "[on-cpu]";
    pub const OFF_CPU: &str = "[off-cpu]";
    /// The source of a function that an interpreter or its extension has in C.
    pub const INTERNAL: &str = "<internal>";

    /// A frame that is only a name.
    pub fn named(name: impl Into<Arc<str>>, kind: FrameKind) -> Self {
        Self { name: name.into(), kind, binary: None, offset: 0, file: None, line: 0, start_line: 0, is_inlined: false }
    }
}

/// A frame that many profiles share, from window to window. Its text is hashed once.
#[derive(Clone, Debug)]
pub struct SharedFrame(Arc<(u64, Frame)>);

impl SharedFrame {
    /// See [`fingerprint`].
    pub fn fingerprint(&self) -> u64 {
        self.0.0
    }
}

impl From<Frame> for SharedFrame {
    fn from(frame: Frame) -> Self {
        Self(Arc::new((fingerprint(&frame), frame)))
    }
}

impl Deref for SharedFrame {
    type Target = Frame;

    fn deref(&self) -> &Frame {
        &self.0.1
    }
}

impl Hash for SharedFrame {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.fingerprint());
    }
}

impl PartialEq for SharedFrame {
    fn eq(&self, other: &Self) -> bool {
        self.fingerprint() == other.fingerprint()
    }
}

impl Eq for SharedFrame {}

/// A frame's place in its profile.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct FrameId(u32);

impl FrameId {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Stack {
    pub labels: Labels,
    /// Leaf first.
    pub frames: Box<[FrameId]>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Value {
    /// How many on-CPU samples. Waits have none, as each of their stacks has a weight of its own.
    pub samples: u64,
    /// In the profile's [`Measure`].
    pub weight: u64,
}

impl AddAssign for Value {
    fn add_assign(&mut self, other: Self) {
        self.samples = self.samples.saturating_add(other.samples);
        self.weight = self.weight.saturating_add(other.weight);
    }
}

#[derive(Clone, Debug)]
pub struct Profile {
    pub kind: ProfileKind,
    pub measure: Measure,
    pub span: TimeRange,
    /// The part of that which no window covers.
    pub gap_nanos: u64,
    /// The time that one on-CPU sample stands for, or 0.
    pub period_nanos: u64,
    /// What a reader must know to trust it, such as what was left out.
    pub notes: Vec<Arc<str>>,
    frames: IndexSet<SharedFrame, RandomState>,
    stacks: IndexMap<Stack, Value, RandomState>,
}

impl Profile {
    pub fn new(kind: ProfileKind) -> Self {
        let (frames, stacks) = Default::default();
        let measure = kind.measure();
        Self {
            kind,
            measure,
            span: TimeRange::default(),
            gap_nanos: 0,
            period_nanos: 0,
            notes: Vec::new(),
            frames,
            stacks,
        }
    }

    /// A profile of the same kind, time and notes, with no stacks.
    pub fn emptied(&self) -> Self {
        Self {
            measure: self.measure.clone(),
            span: self.span,
            gap_nanos: self.gap_nanos,
            period_nanos: self.period_nanos,
            notes: self.notes.clone(),
            ..Self::new(self.kind.clone())
        }
    }

    /// How long it was recorded for.
    pub fn covered(&self) -> Duration {
        self.span.duration().saturating_sub(Duration::from_nanos(self.gap_nanos))
    }

    pub fn intern(&mut self, frame: impl Into<SharedFrame>) -> FrameId {
        FrameId(self.frames.insert_full(frame.into()).0 as u32)
    }

    /// Adds to a stack whose frames, leaf first, came from this profile's [`intern`](Self::intern).
    pub fn add(&mut self, labels: Labels, frames: impl Into<Box<[FrameId]>>, value: Value) {
        *self.stacks.entry(Stack { labels, frames: frames.into() }).or_default() += value;
    }

    /// Adds weight whose only frame is `name`.
    pub fn add_marked(&mut self, labels: Labels, name: &str, weight: u64) {
        if weight > 0 {
            let frame = self.intern(Frame::named(name, FrameKind::User));
            self.add(labels, [frame], Value { samples: 0, weight });
        }
    }

    pub fn frame(&self, id: FrameId) -> &Frame {
        &self.frames[id.index()]
    }

    pub fn shared_frame(&self, id: FrameId) -> &SharedFrame {
        &self.frames[id.index()]
    }

    /// A stack's frames by instruction: each run is the calls that were inlined there, and then their function.
    pub fn locations<'a>(&self, frames: &'a [FrameId]) -> impl Iterator<Item = &'a [FrameId]> {
        frames.split_inclusive(|&id| !self.frame(id).is_inlined)
    }

    /// Every frame, in the order of [`FrameId::index`].
    pub fn frames(&self) -> impl ExactSizeIterator<Item = &Frame> {
        self.frames.iter().map(|frame| &**frame)
    }

    pub fn shared_frames(&self) -> impl ExactSizeIterator<Item = &SharedFrame> {
        self.frames.iter()
    }

    pub fn stacks(&self) -> impl ExactSizeIterator<Item = (&Stack, Value)> {
        self.stacks.iter().map(|(stack, &value)| (stack, value))
    }

    pub fn is_empty(&self) -> bool {
        self.stacks.is_empty()
    }

    pub fn total(&self) -> Value {
        let mut total = Value::default();
        self.stacks.values().for_each(|&value| total += value);
        total
    }

    /// Copies in some of `source`'s stacks, each under the labels that come with it, and only the frames they use.
    pub fn copy_from<'a>(&mut self, source: &Self, stacks: impl IntoIterator<Item = (Labels, &'a [FrameId], Value)>) {
        let mut stacks = stacks.into_iter().peekable();
        let mut ours = vec![None; stacks.peek().map_or(0, |_| source.frames.len())];
        for (labels, frames, value) in stacks {
            let copy =
                |&id: &FrameId| *ours[id.index()].get_or_insert_with(|| self.intern(source.shared_frame(id).clone()));
            let frames: Box<[FrameId]> = frames.iter().map(copy).collect();
            self.add(labels, frames, value);
        }
    }

    /// Adds the stacks of `other` that `relabel` keeps, and takes on its time and notes. Of two levels, the later stays.
    pub fn merge_with(&mut self, other: &Self, mut relabel: impl FnMut(&Labels) -> Option<Labels>) {
        if self.kind.is_level() && other.span.ends_before(self.span) {
            self.span = self.span.union(other.span);
            return;
        } else if self.kind.is_level() && self.span.ends_before(other.span) {
            (self.frames, self.stacks) = Default::default();
        }
        self.span = self.span.union(other.span);
        self.period_nanos = other.period_nanos;
        other.notes.iter().for_each(|note| crate::notes::add(&mut self.notes, note));
        let kept = other.stacks().filter_map(|(stack, value)| Some((relabel(&stack.labels)?, &*stack.frames, value)));
        self.copy_from(other, kept);
    }

    /// The same profile, with only the stacks whose labels `keep` accepts.
    pub fn select(&self, keep: impl Fn(&Labels) -> bool) -> Self {
        let mut selected = self.emptied();
        selected.merge_with(self, |labels| keep(labels).then(|| labels.clone()));
        selected
    }

    /// The same, with no copy if all stay.
    pub fn into_selected(self, keep: impl Fn(&Labels) -> bool) -> Self {
        if self.stacks.keys().all(|stack| keep(&stack.labels)) { self } else { self.select(keep) }
    }

    pub fn merge(&mut self, other: &Self) {
        self.merge_with(other, |labels| Some(labels.clone()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn profile(start: u64, stacks: &[(&[&str], u64)]) -> Profile {
        let mut profile = Profile::new(ProfileKind::Cpu);
        profile.span = TimeRange { start, end: start + 10 };
        for &(names, nanos) in stacks {
            let frames: Vec<_> =
                names.iter().map(|&name| profile.intern(Frame::named(name, FrameKind::User))).collect();
            profile.add(Labels::default(), frames, Value { samples: 1, weight: nanos });
        }
        profile
    }

    #[test]
    fn merging_joins_equal_stacks_whatever_their_frame_ids() {
        let mut merged = profile(10, &[(&["a", "main"], 1)]);
        merged.merge(&profile(20, &[(&["b", "main"], 2), (&["a", "main"], 4)]));
        let leaves: Vec<_> =
            merged.stacks().map(|(stack, value)| (&*merged.frame(stack.frames[0]).name, value.weight)).collect();
        assert_eq!(leaves, [("a", 5), ("b", 2)]);
        assert_eq!(merged.span, TimeRange { start: 10, end: 30 });
    }

    #[test]
    fn of_levels_only_the_latest_window_counts_with_its_late_parts() {
        let heap = |end: u64, name| Profile {
            kind: ProfileKind::Heap,
            span: TimeRange { start: 1, end },
            ..profile(0, &[(&[name], 5)])
        };
        let mut merged = heap(10_000_000, "old");
        for more in [heap(20_000_000, "new"), heap(9_999_999, "late and old"), heap(19_999_999, "late")] {
            merged.merge(&more);
        }
        assert_eq!(Vec::from_iter(merged.frames().map(|frame| &*frame.name)), ["new", "late"]);
        assert_eq!((merged.total().weight, merged.span.end), (10, 20_000_000));
    }
}
