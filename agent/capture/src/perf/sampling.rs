//! The events that drive sampling, through a BPF program or through perf's own rings.

use super::machine::Machine;
use super::rings::{Rings, Scope, with_largest_ring};
use super::{encoding::Encoding, events::encodings};
use crate::{Cause, Event, Image, Snapshot, Thread};
use crate::{abi, arch, bpf::perf_links};
use perf_event::data::{Record as Parsed, Sample, SampleRegsAbi};
use perf_event::{Builder, Counter, ReadFormat, Record, SampleFlag, Sampler, events::Software};
use sojourn_config::events::{Precision, SOFTWARE};
use sojourn_config::{EventSource, PerfEvent};
use sojourn_model::{Health, IS_ARM64, Loss, ProcessAddress, Registers, StackCopy, UserStack};
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

/// Entries from here up in a call chain mark a context, and are no addresses.
const CONTEXT_MARKS: u64 = -4095i64 as u64;
const KERNEL_HALF: u64 = 1 << 63;
/// The default of `kernel.perf_event_max_stack`.
const MAX_CHAIN: usize = 127;

#[derive(Clone, Copy)]
pub struct Sampled<'a> {
    /// Its place among the extra events, and itself. Absent for the CPU's clock.
    pub event: Option<(usize, &'a PerfEvent)>,
    /// The time between two samples, unless the event has a period.
    pub period_nanos: u64,
}

impl Sampled<'_> {
    /// One for each kind of core that has the event, with those of `cpus` that are of that kind.
    fn builders(&self, cpus: &[u32], with_kernel: bool) -> io::Result<Vec<(Builder<'static>, Vec<u32>)>> {
        let Some((_, event)) = self.event else {
            let mut clock = Builder::new(Software::CPU_CLOCK);
            clock.sample_period(self.period_nanos).exclude_idle(true).exclude_kernel(!with_kernel);
            return Ok(vec![(clock, cpus.into())]);
        };
        let prepare = |encoding: Encoding| {
            let mut builder = encoding.builder(event);
            builder.attrs_mut().set_precise_ip(encoding.precision(event).into());
            if !with_kernel {
                builder.exclude_kernel(true).exclude_hv(true);
            }
            match event.period {
                Some(period) => builder.sample_period(period),
                None => builder.sample_frequency(1_000_000_000 / self.period_nanos).sample(SampleFlag::PERIOD),
            };
            let cpus: Vec<_> = cpus.iter().copied().filter(|&cpu| encoding.reach.includes(cpu)).collect();
            (!cpus.is_empty()).then_some((builder, cpus))
        };
        let builders: Vec<_> = encodings(&Machine::read(), event)?.into_iter().filter_map(prepare).collect();
        if builders.is_empty() { Err(io::Error::other("none of the chosen CPUs has this event")) } else { Ok(builders) }
    }

    /// Whether it is to keep a frequency, but is counted by the kernel's code. The kernel then gives its samples wrong
    /// weights: it guesses each period from the gap before it, which for a bursty event is off by any factor.
    pub fn needs_own_total(&self) -> bool {
        self.event.is_some_and(|(_, event)| {
            let is_software =
                matches!(event.source, EventSource::Tracepoint { .. } | EventSource::Numbered { kind: SOFTWARE, .. });
            is_software && event.period.is_none() && !event.is("cpu-clock") && !event.is("task-clock")
        })
    }

    pub fn is_precise(&self) -> bool {
        self.event.is_some_and(|(_, event)| event.precision != Precision::ANY)
    }
}

/// An event on each CPU that runs a BPF program. Its ring gets no samples, only word of throttling.
pub struct BpfSampler(Vec<(Sampler, OwnedFd)>);

impl BpfSampler {
    pub fn start(program: BorrowedFd<'_>, cpus: &[u32], sampled: Sampled<'_>) -> io::Result<Self> {
        let (mut rings, nth) = (Vec::new(), sampled.event.map_or(0, |(nth, _)| nth as u64));
        let cookie = nth + if sampled.needs_own_total() { sampled.period_nanos * abi::COOKIE_PERIOD } else { 0 };
        for (mut event, cpus) in sampled.builders(cpus, true)? {
            // The program counts each one, and chooses the samples.
            if sampled.needs_own_total() {
                event.sample_period(1);
            }
            event.read_format(ReadFormat::TOTAL_TIME_ENABLED | ReadFormat::TOTAL_TIME_RUNNING);
            for cpu in cpus {
                let counter: Counter = event.any_pid().one_cpu(cpu as usize).build()?;
                let link = perf_links::link(program, &counter, cookie)?;
                let mut ring = counter.sampled(0)?;
                ring.enable()?;
                rings.push((ring, link));
            }
        }
        Ok(Self(rings))
    }

    pub fn count_throttling(&mut self, health: &mut Health) {
        for (ring, _) in &mut self.0 {
            while let Some(record) = ring.next_record() {
                decode(&record, health, Loss::CpuSample, |_| None);
            }
        }
    }

    pub fn counters(&mut self) -> impl Iterator<Item = &mut Counter> {
        self.0.iter_mut().map(|(ring, _)| ring.as_counter_mut())
    }
}

/// Has perf itself copy the registers and a fixed part of the stack.
pub fn sample_into_rings(scope: &Scope, cpus: &[u32], sampled: Sampled<'_>, with_kernel: bool) -> io::Result<Rings> {
    open_rings(scope, cpus, sampled, with_kernel, true)
}

/// The same without the user stack, which a kernel may refuse to join to a precise sample.
pub fn sample_leaves(scope: &Scope, cpus: &[u32], sampled: Sampled<'_>, with_kernel: bool) -> io::Result<Rings> {
    open_rings(scope, cpus, sampled, with_kernel, false)
}

fn open_rings(scope: &Scope, cpus: &[u32], sampled: Sampled<'_>, with_kernel: bool, stack: bool) -> io::Result<Rings> {
    let (nth, period) = (sampled.event.map(|(nth, _)| nth), sampled.event.and_then(|(_, event)| event.period));
    let may_be_unprofiled = matches!(scope, Scope::WholeCpus);
    let loss = if nth.is_some() { Loss::EventSample } else { Loss::CpuSample };
    let decode = move |record: &Record<'_>, health: &mut Health| {
        decode(record, health, loss, |sample| match nth {
            None => Some(Cause::Cpu { samples: 1 }),
            Some(nth) => Some(Cause::Event { nth, count: period.or(sample.period())?, may_be_unprofiled }),
        })
    };
    let largest = if sampled.period_nanos > 20_000_000 && period.is_none() { 1 << 20 } else { 2 << 20 };
    let open = |mut event: Builder<'_>, cpus: &[u32], bytes: usize| {
        event.sample(SampleFlag::TID | SampleFlag::TIME | SampleFlag::REGS_USER);
        event.sample_regs_user(arch::PERF_REGISTER_MASK).wakeup_watermark(bytes / 8);
        if stack {
            // A record takes its full size however little of the stack is in use, and can't pass 64 KiB.
            let stack_bytes = (bytes / if period.is_some() { 128 } else { 16 }).min(60 << 10);
            event.sample(SampleFlag::STACK_USER).sample_stack_user(stack_bytes as u32);
        }
        if sampled.is_precise() {
            event.sample(SampleFlag::IP);
        }
        if with_kernel {
            event.sample(SampleFlag::CALLCHAIN).exclude_callchain_user(true);
        }
        Rings::open(event, scope, cpus, bytes, loss, decode)
    };
    let builders = sampled.builders(cpus, with_kernel)?;
    with_largest_ring(largest, 64 << 10, |bytes| {
        let parts = builders.iter().map(|(event, cpus)| open(event.clone(), cpus, bytes));
        let parts = parts.collect::<io::Result<Vec<_>>>()?;
        parts.into_iter().reduce(Rings::join).ok_or_else(|| io::ErrorKind::NotFound.into())
    })
}

fn decode(
    record: &Record<'_>,
    health: &mut Health,
    loss: Loss,
    cause: impl Fn(&Sample<'_>) -> Option<Cause>,
) -> Option<(u64, Event)> {
    match record.parse_record() {
        Ok(Parsed::Sample(sample)) => return snapshot(&sample, cause(&sample)?),
        Ok(Parsed::Lost(lost)) => health.lose(loss, lost.lost),
        Ok(Parsed::Throttle(_)) => health.lose(Loss::Throttled, 1),
        Ok(_) => {}
        Err(_) => health.lose(loss, 1),
    }
    None
}

/// The kernel takes a chain where the interrupt lands, which is later than the instruction of a precise sample.
fn begin_at(kernel: &mut Vec<u64>, precise: u64) {
    match kernel.first_mut() {
        _ if precise < KERNEL_HALF => kernel.clear(),
        Some(leaf) => *leaf = precise,
        None => kernel.push(precise),
    }
}

fn snapshot(sample: &Sample<'_>, cause: Cause) -> Option<(u64, Event)> {
    // 0 is a task outside our PID namespace, and -1 one that has already given up its pid.
    let pid = sample.pid().filter(|&pid| pid != 0 && pid != u32::MAX)?;
    let time = sample.time()?;
    let mut kernel: Vec<u64> =
        sample.callchain().unwrap_or_default().iter().copied().filter(|&at| at < CONTEXT_MARKS).collect();
    if let Some(precise) = sample.ip() {
        begin_at(&mut kernel, precise);
    }
    let user = sample.regs_user().and_then(|registers| arch::from_perf(&registers.regs)).map(|registers| UserStack {
        registers,
        is_32_bit: !IS_ARM64 && sample.regs_user().is_some_and(|registers| registers.abi == SampleRegsAbi::ABI_32),
        copies: vec![StackCopy {
            base: ProcessAddress(registers.0[Registers::STACK_POINTER]),
            bytes: sample.stack_user().unwrap_or_default().to_vec().into(),
            holes: 0,
        }],
        ..UserStack::default()
    });
    let thread = Thread { image: Image { pid, time }, tid: sample.tid()?, name: None, cgroups: None };
    let snapshot = Snapshot { time, thread, kernel_cut: kernel.len() >= MAX_CHAIN, kernel, user, span: Ok(None) };
    Some((time, Event::Stack((cause, snapshot).into())))
}
