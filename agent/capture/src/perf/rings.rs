//! One kind of perf event, open for a scope, with a ring for each CPU.

use crate::event::Event;
use perf_event::data::Record as Parsed;
use perf_event::{Builder, Clock, Counter, ReadFormat, Record, Sampler};
use sojourn_model::{Health, Loss};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

const RECORD_LOST: u32 = 2;

/// Whom an event watches.
#[derive(Clone, Debug)]
pub enum Scope {
    /// Every task, which takes privilege.
    WholeCpus,
    /// These threads, and those that they start.
    Threads(Vec<u32>),
    /// What these threads start, from its `exec`.
    FromExec(Vec<u32>),
}

/// Turns a record into an event with its time, or counts it as a loss.
pub trait Decode: Send + Fn(&Record<'_>, &mut Health) -> Option<(u64, Event)> + 'static {}
impl<F: Send + Fn(&Record<'_>, &mut Health) -> Option<(u64, Event)> + 'static> Decode for F {}

/// One CPU's.
struct Ring {
    sampler: Sampler,
    /// Extra events that write to it.
    guests: Vec<Counter>,
    bytes: usize,
    /// What has been read since it was last empty, and the time of the last record.
    backlog: usize,
    last_time: u64,
    /// Records that found it full: as its own records have told, and as far as they are counted.
    told: u64,
    counted: u64,
}

impl Ring {
    fn new(sampler: Sampler, bytes: usize) -> Self {
        Self { sampler, guests: Vec::new(), bytes, backlog: 0, last_time: 0, told: 0, counted: 0 }
    }

    fn counters(&mut self) -> impl Iterator<Item = &mut Counter> {
        std::iter::once(self.sampler.as_counter_mut()).chain(&mut self.guests)
    }

    fn ask_for_lost(&mut self) -> u64 {
        self.counters().filter_map(|counter| counter.read_full().ok()?.lost()).sum()
    }

    /// Reads up to its first record past `horizon`, so that a flood can't keep us here. Gives how many more were lost,
    /// and the time of the last record before them.
    fn drain(&mut self, horizon: u64, mut read: impl FnMut(&Record<'_>) -> Option<u64>) -> (u64, u64) {
        let mut lost_after = None;
        let is_empty = loop {
            let Some(record) = self.sampler.next_record() else { break true };
            self.backlog += record.len();
            if record.ty() == RECORD_LOST {
                self.told += if let Ok(Parsed::Lost(lost)) = record.parse_record() { lost.lost } else { 1 };
                lost_after = lost_after.or((self.told > self.counted).then_some(self.last_time));
            } else if let Some(time) = read(&record) {
                self.last_time = time;
                if time > horizon {
                    break false;
                }
            }
        };
        // It tells of a loss only with its next record, which may never come. Asking interrupts its CPU.
        let may_have_filled = is_empty && std::mem::take(&mut self.backlog) >= self.bytes / 2;
        let asked = if may_have_filled { self.ask_for_lost() } else { 0 };
        let lost = self.told.max(asked).max(self.counted);
        (lost - std::mem::replace(&mut self.counted, lost), lost_after.unwrap_or(self.last_time))
    }
}

pub struct Rings {
    rings: Vec<Ring>,
    /// What a record that finds its ring full counts as.
    loss: Loss,
    decode: Box<dyn Decode>,
}

impl Rings {
    /// Opens `event` with rings of `bytes`. `ENOBUFS` says that the limit on locked memory doesn't allow that size.
    pub fn open(
        event: Builder<'_>,
        scope: &Scope,
        cpus: &[u32],
        bytes: usize,
        loss: Loss,
        decode: impl Decode,
    ) -> io::Result<Self> {
        let mut counting = event.clone();
        counting.attrs_mut().read_format |= ReadFormat::LOST.bits();
        let rings = match Self::open_each(counting, scope, cpus, bytes) {
            // Kernels before 6.0 can't be asked for lost records.
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => Self::open_each(event, scope, cpus, bytes),
            rings => rings,
        };
        Ok(Self { rings: rings?, loss, decode: Box::new(decode) })
    }

    fn open_each(mut event: Builder<'_>, scope: &Scope, cpus: &[u32], bytes: usize) -> io::Result<Vec<Ring>> {
        // The clock of bpf_ktime_get_ns, so that all records sort together.
        event.clockid(Clock::new(libc::CLOCK_MONOTONIC)).sample_id_all(true);
        let tids: Vec<Option<u32>> = match scope {
            Scope::WholeCpus => vec![None],
            Scope::Threads(tids) | Scope::FromExec(tids) => tids.iter().copied().map(Some).collect(),
        };
        let from_exec = matches!(scope, Scope::FromExec(_));
        event.enable_on_exec(from_exec);

        let mut rings = Vec::new();
        for &cpu in cpus {
            let mut ring: Option<Ring> = None;
            for &tid in &tids {
                match tid {
                    Some(tid) => event.observe_pid(tid as i32).inherit(true),
                    None => event.any_pid(),
                };
                let counter = match event.one_cpu(cpu as usize).build() {
                    Err(error) if error.raw_os_error() == Some(libc::ESRCH) => continue,
                    counter => counter?,
                };
                match &mut ring {
                    Some(ring) => ring.guests.push(redirect(counter, &ring.sampler)?),
                    None => ring = Some(Ring::new(counter.sampled(bytes).map_err(name_lock_limit)?, bytes)),
                }
            }
            rings.push(ring.ok_or_else(|| io::Error::from_raw_os_error(libc::ESRCH))?);
        }
        if !from_exec {
            rings.iter_mut().flat_map(Ring::counters).try_for_each(Counter::enable)?;
        }
        Ok(rings)
    }

    /// How often the event has happened so far, sampled or not.
    pub fn count(&mut self) -> u64 {
        let counters = self.rings.iter_mut().flat_map(Ring::counters);
        counters.filter_map(|counter| counter.read_full().ok()).map(|reading| reading.count()).sum()
    }

    /// With those of the same event on other CPUs.
    pub fn join(mut self, other: Self) -> Self {
        self.rings.extend(other.rings);
        self
    }

    #[allow(unsafe_code, reason = "perf-event2 offers only raw descriptors")]
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        // SAFETY: each ring keeps its descriptor open for as long as `self` is borrowed.
        self.rings.iter().map(|ring| unsafe { BorrowedFd::borrow_raw(ring.sampler.as_raw_fd()) })
    }

    /// Reads each ring up to `horizon`, and counts what found it full. Gives the time after which each such loss began.
    pub fn drain(&mut self, horizon: u64, events: &mut impl Extend<(u64, Event)>, health: &mut Health) -> Vec<u64> {
        let mut lost_after = Vec::new();
        for ring in &mut self.rings {
            let (lost, after) = ring.drain(horizon, |record| {
                let (time, event) = (self.decode)(record, health)?;
                events.extend([(time, event)]);
                Some(time)
            });
            health.lose(self.loss, lost);
            lost_after.extend((lost > 0).then_some(after));
        }
        lost_after
    }
}

/// The kernel says `EPERM` for the limit on locked memory, which would read like a missing privilege.
fn name_lock_limit(error: io::Error) -> io::Error {
    match error.raw_os_error() {
        Some(libc::EPERM | libc::ENOMEM) => io::Error::from_raw_os_error(libc::ENOBUFS),
        _ => error,
    }
}

/// Tries `open` with ever smaller rings, from `largest` bytes down to `smallest`.
pub fn with_largest_ring(
    largest: usize,
    smallest: usize,
    open: impl Fn(usize) -> io::Result<Rings>,
) -> io::Result<Rings> {
    match open(largest) {
        Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) && largest > smallest => {
            with_largest_ring(largest / 2, smallest, open)
        }
        result => result,
    }
}

#[allow(unsafe_code, reason = "perf-event2 doesn't wrap this ioctl")]
fn redirect(counter: Counter, ring: &Sampler) -> io::Result<Counter> {
    const PERF_EVENT_IOC_SET_OUTPUT: libc::Ioctl = 0x2405;
    // SAFETY: the request takes a descriptor by value and touches no memory of ours.
    match unsafe { libc::ioctl(counter.as_raw_fd(), PERF_EVENT_IOC_SET_OUTPUT, ring.as_raw_fd()) } {
        0 => Ok(counter),
        _ => Err(io::Error::last_os_error()),
    }
}
