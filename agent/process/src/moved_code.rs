//! Recognizes code that a process has copied out of an ELF file and mapped over the original, as loaders for huge pages do.
//!
//! The copy lies in anonymous memory, a memfd or a hugetlbfs file, so its mapping doesn't name the ELF file. An [`Anchor`]
//! suggests a file, and where that was loaded. A page counts as the file's only if its bytes equal the file's.

use crate::{Memory, mapped_file::MappedFile};
use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use sojourn_binary::{Binary, Files, Place, QUICK, Resource, SLOW, Section};
use sojourn_model::FileOffset;
use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

const PAGE: u64 = 4096;
const MAX_ANCHORS: usize = 4;
/// A new copy is compared in steps of this many bytes, for at most this long. Stacks then compare the remaining pages.
const STEP: u64 = 256 << 10;
const MAX_TIME_AHEAD: Duration = Duration::from_secs(1);
/// A loader may map executable memory first and fill it afterwards. So a page that differs is compared again, after a
/// pause that doubles each time.
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const MAX_PAUSE: Duration = Duration::from_secs(60);
const MAX_PAUSES_AHEAD: u32 = 3;
const MAX_DIFFERENT_PAGES: usize = 16 << 10;

/// How often one process's mappings are read for the sake of `mremap`, and how long a loader may take to call that.
const MAX_REMAP_CHECKS: u8 = 4;
const REMAP_TIME: Duration = Duration::from_secs(1);

/// The kernel has no record of `mremap`. But what that moves over a file's code was executable elsewhere before, which is
/// recorded. So this has the mappings read at the next stack after such a record, and again a little later.
#[derive(Default)]
pub(crate) struct RemapChecks {
    /// When the next is due, and the last.
    due: Option<(Instant, Instant)>,
    done: u8,
}

impl RemapChecks {
    pub fn expect_remap(&mut self) {
        self.due = (self.done < MAX_REMAP_CHECKS).then(Instant::now).map(|now| (now, now + REMAP_TIME));
    }

    pub fn take_due(&mut self) -> bool {
        let Some((_, last)) = self.due.take_if(|(next, _)| *next <= Instant::now()) else { return false };
        self.done += 1;
        self.due = (self.done < MAX_REMAP_CHECKS && Instant::now() < last).then_some((last, last));
        true
    }
}

/// A sign of where a file is loaded.
#[derive(Clone)]
pub(crate) enum Anchor {
    /// A mapping of the file that the copy has replaced, or that lies next to it.
    Mapping(Arc<MappedFile>),
    /// The process's program. Its region begins where the kernel says that its code does.
    Program(Arc<MappedFile>),
}

impl Anchor {
    pub fn file(&self) -> &Arc<MappedFile> {
        let (Self::Mapping(file) | Self::Program(file)) = self;
        file
    }

    /// The distances from the file's own addresses to the process's that would explain this anchor. There can be
    /// several, as segments may share a page of the file.
    fn biases(&self, binary: &Binary) -> Vec<u64> {
        let (start, offset) = (self.file().region.range.start.0, self.file().region.offset.0);
        let Some(layout) = binary.layout() else { return Vec::new() };
        let mut biases = match self {
            Self::Program(_) => Vec::from_iter(layout.code().map(|code| start.wrapping_sub(code.address)).take(1)),
            Self::Mapping(_) => {
                let is_mapped = |it: &Section| (it.offset / PAGE * PAGE..it.range().end).contains(&offset);
                let bias = |it: Section| start.wrapping_sub(offset).wrapping_sub(it.address.wrapping_sub(it.offset));
                layout.segments().filter(is_mapped).map(bias).take(MAX_ANCHORS).collect()
            }
        };
        biases.dedup();
        biases
    }
}

/// By the address of each page.
#[derive(Default)]
struct Verdicts {
    equal: HashSet<u64>,
    /// With the time of the last comparison, and the pause before the next.
    different: HashMap<u64, (Instant, Duration)>,
}

/// An executable segment that would lie within the mapping.
pub(crate) struct Original {
    pub binary: Arc<Binary>,
    pub bias: u64,
    /// The addresses that the segment and the mapping share, and the offset in the file of the first.
    range: Range<u64>,
    offset: u64,
    verdicts: Mutex<Verdicts>,
}

impl Original {
    fn new(binary: &Arc<Binary>, bias: u64, segment: Section, mapping: &Range<u64>) -> Option<Self> {
        let start = segment.address.wrapping_add(bias);
        let range = start.max(mapping.start)..start.checked_add(segment.size)?.min(mapping.end);
        let offset = segment.offset.checked_add(range.start - start).filter(|_| !range.is_empty())?;
        Some(Self { binary: binary.clone(), bias, range, offset, verdicts: Mutex::default() })
    }

    fn offset_of(&self, address: u64) -> u64 {
        self.offset.wrapping_add(address - self.range.start)
    }

    /// Compares the pages in `length` bytes from the page at `first`. Returns whether any is equal, or `None` if the
    /// file or the process can't be read.
    fn compare(&self, first: u64, length: u64, files: &Files, pid: u32) -> Option<bool> {
        let (start, end) = (first.max(self.range.start), first.saturating_add(length).min(self.range.end));
        let (offset, length) = (self.offset_of(start), (end - start) as usize);
        let in_memory = files.pool.run(Resource::Process(pid), move || Memory::of(pid).bytes(start, length))??;
        let in_file = self.binary.read(QUICK, move |elf| elf.content.read(offset, length)).ok()??;
        let is_equal = |page: &u64| {
            let [from, to] = [*page, page.saturating_add(PAGE)].map(|at| (at.clamp(start, end) - start) as usize);
            in_memory[from..to] == in_file[from..to]
        };
        let equal = Vec::from_iter((first..end).step_by(PAGE as usize).filter(is_equal));
        self.verdicts.lock().equal.extend(&equal);
        Some(!equal.is_empty())
    }

    fn holds(&self, address: u64, files: &Files, pid: u32) -> bool {
        if !self.range.contains(&address) {
            return false;
        }
        let (page, verdicts) = (address / PAGE * PAGE, self.verdicts.lock());
        if verdicts.equal.contains(&page) {
            return true;
        }
        let pause = match verdicts.different.get(&page) {
            Some((last, pause)) if last.elapsed() < *pause => return false,
            Some((_, pause)) => MAX_PAUSE.min(*pause * 2),
            None => FIRST_PAUSE,
        };
        drop(verdicts);
        if self.compare(page, PAGE, files, pid) == Some(true) {
            return true;
        }
        let mut verdicts = self.verdicts.lock();
        if verdicts.different.len() >= MAX_DIFFERENT_PAGES {
            verdicts.different.clear();
        }
        verdicts.different.insert(page, (Instant::now(), pause));
        false
    }

    /// It stops at a step in which no page is equal, as the mapping then holds something else.
    fn compare_all(&self, files: &Files, pid: u32, due: Instant) {
        let mut pauses = (0..MAX_PAUSES_AHEAD).map(|nth| FIRST_PAUSE * (1 << nth));
        for first in (self.range.start / PAGE * PAGE..self.range.end).step_by(STEP as usize) {
            loop {
                match self.compare(first, STEP, files, pid).filter(|_| Instant::now() < due) {
                    Some(true) => break,
                    Some(false) if let Some(pause) = pauses.next() => std::thread::sleep(pause),
                    _ => return,
                }
            }
        }
    }
}

/// An executable mapping that may hold a copy of a file's code. Forked children share it.
pub(crate) struct MovedCode {
    range: Range<u64>,
    /// The file that the mapping names, such as a memfd.
    own_file: Option<Arc<MappedFile>>,
    /// Those that lead to no original are dropped, so that their files can close.
    anchors: Mutex<Vec<Anchor>>,
    originals: OnceLock<Vec<Original>>,
}

impl MovedCode {
    /// `None` without an anchor in another file than the mapping's own.
    pub fn new(
        range: Range<u64>,
        own_file: Option<&Arc<MappedFile>>,
        candidates: impl IntoIterator<Item = Anchor>,
    ) -> Option<Arc<Self>> {
        let mut anchors = Vec::<Anchor>::new();
        for anchor in candidates {
            let inode = anchor.file().region.inode;
            let is_new = anchors.iter().all(|known| !Arc::ptr_eq(known.file(), anchor.file()));
            let is_other_file = inode.number != 0 && own_file.is_none_or(|own| own.region.inode != inode);
            anchors.extend((is_new && is_other_file && anchors.len() < MAX_ANCHORS).then_some(anchor));
        }
        (!anchors.is_empty()).then(|| {
            Self { range, own_file: own_file.cloned(), anchors: anchors.into(), originals: OnceLock::new() }.into()
        })
    }

    pub fn anchors(&self) -> Vec<Anchor> {
        self.anchors.lock().clone()
    }

    fn originals(&self, files: &Files, pid: u32) -> &[Original] {
        self.originals.get().or_else(|| self.find_originals(files, pid)).map_or(&[], Vec::as_slice)
    }

    /// `None` while an anchor's file can't be opened and no other serves.
    #[cold]
    fn find_originals(&self, files: &Files, pid: u32) -> Option<&Vec<Original>> {
        // A library that is loaded where another was has its own names, however alike the two are. A copy of a file's
        // first segment begins with an ELF header too, but it has no sections.
        let own = self.own_file.as_ref().map(|file| file.binary(files, pid));
        let is_library = own.is_some_and(|own| own.layout().is_some_and(|it| it.section(".text").is_some()));
        let (mut found, mut useful, mut is_incomplete) = (Vec::<Original>::new(), Vec::new(), false);
        for anchor in self.anchors().into_iter().filter(|_| !is_library) {
            let (binary, known) = (anchor.file().binary(files, pid), found.len());
            is_incomplete |= binary.info.size == 0;
            for bias in anchor.biases(&binary) {
                if found.iter().all(|it| (it.binary.id, it.bias) != (binary.id, bias)) {
                    let code = binary.layout().into_iter().flat_map(|layout| layout.code());
                    found.extend(code.filter_map(|it| Original::new(&binary, bias, it, &self.range)).take(MAX_ANCHORS));
                }
            }
            useful.extend((found.len() > known).then_some(anchor));
        }
        (!is_incomplete || !found.is_empty()).then(|| {
            self.originals.get_or_init(|| {
                *self.anchors.lock() = useful;
                found
            })
        })
    }

    /// Compares a new mapping at once, as the process may not live until its stacks are walked.
    pub fn start_comparing(self: &Arc<Self>, files: &Arc<Files>, pid: u32) {
        let (moved, shared) = (Arc::downgrade(self), files.clone());
        files.pool.start(Resource::MovedCode, SLOW, move || {
            // The next mapping may have replaced it already.
            let (Some(moved), due) = (moved.upgrade(), Instant::now() + MAX_TIME_AHEAD) else { return };
            moved.originals(&shared, pid).iter().for_each(|original| original.compare_all(&shared, pid, due));
        });
    }

    pub fn locate(&self, address: u64, files: &Files, pid: u32) -> Option<Place> {
        let original = self.originals(files, pid).iter().find(|original| original.holds(address, files, pid))?;
        Some(Place::InFile(original.binary.clone(), FileOffset(original.offset_of(address))))
    }

    /// The files whose code it holds, judged by their first, middle and last pages.
    pub fn proven(&self, files: &Files, pid: u32) -> impl Iterator<Item = &Original> {
        self.originals(files, pid).iter().filter(move |original| {
            let Range { start, end } = original.range;
            [start, start.midpoint(end), end - 1].into_iter().any(|address| original.holds(address, files, pid))
        })
    }
}
