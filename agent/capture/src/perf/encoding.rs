//! An event by the numbers that it has on this machine, and whether it opens.

use super::pmus::Reach;
use perf_event::{Builder, events::Software};
use sojourn_config::{PerfEvent, events::Precision};
use std::{fmt, io};

const MOST_PRECISE: u8 = 3;

/// An event on one PMU.
#[derive(Clone, Debug, PartialEq)]
pub struct Encoding {
    /// Empty where the kernel finds the PMU by itself.
    pub pmu: String,
    pub reach: Reach,
    pub kind: u32,
    /// For a breakpoint, the second is its address and the third its length.
    pub config: [u64; 4],
    /// A breakpoint's.
    pub access: u32,
    /// What one count is, in `unit`.
    pub scale: f64,
    pub unit: String,
}

/// As a config can write it, whatever gave it its name.
impl fmt::Display for Encoding {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/config={:#x}", self.pmu, self.config[0])?;
        for (nth, word) in self.config.iter().enumerate().filter(|&(nth, &word)| nth > 0 && word != 0) {
            write!(formatter, ",config{nth}={word:#x}")?;
        }
        formatter.write_str("/")
    }
}

impl Encoding {
    pub(super) fn new(kind: u32, config: u64) -> Self {
        let (pmu, unit) = Default::default();
        Self { pmu, reach: Reach::Anywhere, kind, config: [config, 0, 0, 0], access: 0, scale: 1.0, unit }
    }

    /// For counting, which has no precision.
    pub fn builder<'a>(&self, event: &PerfEvent) -> Builder<'a> {
        let mut builder = Builder::new(Software::DUMMY);
        let attributes = builder.attrs_mut();
        (attributes.type_, attributes.bp_type) = (self.kind, self.access);
        [attributes.config, attributes.config1, attributes.config2, attributes.config3] = self.config;
        builder.exclude_user(!event.in_user).exclude_kernel(!event.in_kernel).exclude_hv(!event.in_hypervisor);
        builder
    }

    /// Opens it for this thread, or for its package, and closes it unused. With a precision it is for sampling. An
    /// ordinary user gets it in user mode only, which the answer tells.
    pub fn attempt(&self, event: &PerfEvent, precision: Option<u8>) -> io::Result<Modes> {
        let mut builder = self.builder(event);
        if let Reach::Shared(cpus) = &self.reach {
            builder.any_pid().one_cpu(cpus.first().map_or(0, |&cpu| cpu as usize));
        }
        if let Some(level) = precision {
            builder.sample_period(1 << 24).attrs_mut().set_precise_ip(level.into());
        }
        match builder.build() {
            Err(refusal) if refusal.raw_os_error() == Some(libc::EACCES) && event.in_user && event.in_kernel => {
                match builder.exclude_kernel(true).exclude_hv(true).build() {
                    // Such a PMU can't tell the modes apart.
                    Err(error) if error.raw_os_error() == Some(libc::EINVAL) && !self.pmu.is_empty() => Err(refusal),
                    opened => opened.map(|_| Modes::UserOnly),
                }
            }
            opened => opened.map(|_| Modes::AsAsked),
        }
    }

    /// The highest `precise_ip` that it can be sampled with.
    pub fn highest_precision(&self, event: &PerfEvent) -> u8 {
        (1..=MOST_PRECISE).rev().find(|&level| self.attempt(event, Some(level)).is_ok()).unwrap_or(0)
    }

    /// The `precise_ip` that `event` asks for.
    pub fn precision(&self, event: &PerfEvent) -> u8 {
        match event.precision {
            Precision::Level(level) => level,
            Precision::Highest => self.highest_precision(event),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Modes {
    AsAsked,
    UserOnly,
}
