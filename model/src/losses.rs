//! Explains what was lost: how much of what total, and what that does to the results.

use crate::{Health, Loss, ProfileKind, Signal};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// The counts of losses with the totals that they are a part of, as a manifest and the agent's status have them.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Losses {
    /// The stacks that were taken, by signal and by how their unwinding ended.
    pub stacks: BTreeMap<String, BTreeMap<String, u64>>,
    /// How often a profiled process called `exec`.
    pub execs: u64,
    /// By cause.
    pub lost: BTreeMap<String, u64>,
}

impl From<&Health> for Losses {
    fn from(health: &Health) -> Self {
        let mut stacks = BTreeMap::<String, BTreeMap<_, _>>::new();
        for (signal, end, count) in health.stacks() {
            stacks.entry(signal.name().into()).or_default().insert(end.name().into(), count);
        }
        Self {
            stacks,
            execs: health.execs(),
            lost: Loss::ALL.map(|loss| (loss.name().into(), health.lost(loss))).into(),
        }
    }
}

fn sum<'a>(counts: impl IntoIterator<Item = &'a u64>) -> u64 {
    counts.into_iter().copied().fold(0, u64::saturating_add)
}

impl Losses {
    pub fn count(&self, loss: Loss) -> u64 {
        self.lost.get(loss.name()).copied().unwrap_or(0)
    }

    /// The stacks of all signals that were kept.
    pub fn all_stacks(&self) -> u64 {
        sum(self.stacks.values().flat_map(BTreeMap::values))
    }

    /// The total that this loss is a part of, if there is one and it is known.
    pub fn total(&self, loss: Loss) -> Option<u64> {
        let with_dropped = |signal: Signal, dropped: &[Loss]| {
            let kept = sum(self.stacks.get(signal.name()).into_iter().flat_map(BTreeMap::values));
            dropped.iter().fold(kept, |all, &loss| all.saturating_add(self.count(loss)))
        };
        let total = match loss {
            _ if self.stacks.is_empty() => return None,
            Loss::CpuSample | Loss::EventSample => with_dropped(Signal::Cpu, &[Loss::CpuSample, Loss::EventSample]),
            Loss::WaitStack => with_dropped(Signal::OffCpu, &[loss]),
            Loss::SlowCall => with_dropped(Signal::Syscalls, &[loss]),
            Loss::GrowthSample | Loss::AllocationSample => {
                with_dropped(Signal::Memory, &[Loss::GrowthSample, Loss::AllocationSample])
            }
            Loss::WindowFull | Loss::RuntimeFrames | Loss::SpanLink => self.all_stacks(),
            Loss::Labels => self.execs,
            _ => return None,
        };
        (total >= self.count(loss)).then_some(total)
    }

    /// Such as `3 of 1204 samples were dropped … (cpu_sample); their time shows as [lost]`. `None` if nothing was lost.
    pub fn explain(&self, loss: Loss) -> Option<String> {
        let (count, (what, effect)) = (self.count(loss), loss.wording());
        let of = self.total(loss).map(|total| format!(" of {total}")).unwrap_or_default();
        (count > 0).then(|| format!("{count}{of} {what} ({}); {effect}", loss.name()))
    }
}

impl Loss {
    /// What the count is of, and its effect on the results.
    fn wording(self) -> (&'static str, &'static str) {
        match self {
            Self::CpuSample => {
                ("samples were dropped by a full ring buffer", "their time shows as [lost], and a lower -F drops fewer")
            }
            Self::EventSample => (
                "samples of -e events were dropped by a full ring buffer",
                "they show as [lost] or are missing, and a longer period drops fewer",
            ),
            Self::Throttled => {
                ("times the kernel throttled sampling", "samples are missing, so the total is too low; lower -F")
            }
            Self::WaitStack => (
                "off-CPU stacks were dropped by a full ring buffer",
                "totals stay exact, and their time shows as [lost]",
            ),
            Self::SlowCall => (
                "stacks of slow system calls were dropped by a full ring buffer",
                "the calls are counted, but missing from the list of the slowest",
            ),
            Self::ThreadTotals => (
                "final reports of exiting threads were dropped",
                "CPU and off-CPU totals may lack those threads' last seconds",
            ),
            Self::Syscall => (
                "system calls didn't fit in the kernel's histogram map",
                "they and their time count under the system call [lost]",
            ),
            Self::UntrackedThread => (
                "threads went unprofiled as the kernel had no memory to track them",
                "totals are too low by their time",
            ),
            Self::MissedEvent => (
                "context switches or system calls were seen only in part",
                "such a wait shows as [lost], and such a call is missing",
            ),
            Self::ReversedTime => {
                ("waits couldn't be timed as two CPUs' clocks disagreed", "their time shows as [lost]")
            }
            Self::SideBand => (
                "perf records of mmap, fork and exit were dropped",
                "processes were read again from /proc, so only short-lived ones may lack symbols",
            ),
            Self::WindowFull => (
                "stacks passed the limit of distinct stacks in one window",
                "totals stay exact, and their time shows as [lost]",
            ),
            Self::FileRead => (
                "reads of binaries timed out or were skipped",
                "totals are unaffected, but some frames lack symbols and some stacks are [truncated]",
            ),
            Self::DebugInfo => (
                "addresses were symbolized without their DWARF",
                "totals are unaffected, but those frames lack source lines and inlined calls",
            ),
            Self::WrongDebugFile => (
                "debug files were ignored as they belong to another build",
                "install the matching ones to get source lines",
            ),
            Self::Labels => (
                "new processes exited before their labels were read",
                "their time counts, but may have their parent's labels or their executable's name as its service",
            ),
            Self::UnknownPod => (
                "stacks and totals were discarded as the API server never listed their pod",
                "that pod's data is missing",
            ),
            Self::RuntimeFrames => (
                "stacks have interpreted or JIT frames that couldn't be symbolized",
                "totals are unaffected, and those frames show as [unknown] or as native code",
            ),
            Self::SpanLink => {
                ("stacks lost their trace and span ids", "totals are unaffected, but selecting that span misses them")
            }
            Self::SpanSource => (
                "processes publish their spans in a form that can't be read",
                "their samples have no trace and span ids",
            ),
            Self::UnwatchedCpu => (
                "times a window closed with a CPU that came online after the start",
                "that CPU's samples and counters are missing",
            ),
            Self::GrowthSample => {
                ("memory stacks were dropped by a full ring buffer", "their growth of resident memory shows as [lost]")
            }
            Self::Inspection => (
                "reads of a process's async tasks or heap profile were late or incomplete",
                "its tasks and heap may be missing or count later",
            ),
            Self::AllocationSample => {
                ("memory stacks were dropped by a full ring buffer", "the total of Java's allocations is too low")
            }
            Self::LastAllocations => (
                "Go processes exited between two readings of their heap profile",
                "what they allocated after the last reading is missing from alloc",
            ),
        }
    }

    /// Whether it can change a profile of this kind. [`ProfileKind::Foreign`] stands for the system calls too.
    pub fn affects(self, kind: &ProfileKind) -> bool {
        use ProfileKind::{
            Alloc, Cpu, Event, Foreign, Growth, Heap, Leaks, Ledger, OffCpu, Tail, Tasks, Wakeups, Wall,
        };
        match self {
            Self::CpuSample => matches!(kind, Cpu | Wall),
            Self::EventSample => matches!(kind, Event(_)),
            Self::Throttled | Self::UnwatchedCpu => matches!(kind, Cpu | Wall | Event(_)),
            Self::WaitStack | Self::ReversedTime => matches!(kind, OffCpu | Wall | Wakeups | Tail),
            Self::ThreadTotals => matches!(kind, OffCpu | Wall | Ledger),
            Self::MissedEvent => matches!(kind, OffCpu | Wall | Ledger | Wakeups | Tail | Foreign),
            Self::SlowCall => *kind == Tail,
            Self::Syscall => *kind == Foreign,
            Self::GrowthSample => *kind == Growth,
            Self::AllocationSample | Self::LastAllocations => *kind == Alloc,
            Self::Inspection => matches!(kind, Tasks | Heap | Alloc | Leaks),
            Self::Labels | Self::UnknownPod | Self::UntrackedThread => true,
            Self::SideBand
            | Self::WindowFull
            | Self::FileRead
            | Self::DebugInfo
            | Self::WrongDebugFile
            | Self::RuntimeFrames
            | Self::SpanLink
            | Self::SpanSource => *kind != Foreign,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Count, StackEnd};

    #[test]
    fn a_loss_is_told_as_a_part_of_its_total() {
        let mut health = Health::default();
        health.add(Count::Stacks(Signal::Cpu, StackEnd::Root), 90);
        health.add(Count::Stacks(Signal::OffCpu, StackEnd::NoRule), 30);
        health.add(Count::Execs, 40);
        [(Loss::CpuSample, 10), (Loss::RuntimeFrames, 3), (Loss::Labels, 1), (Loss::Throttled, 2)]
            .into_iter()
            .for_each(|(loss, count)| health.lose(loss, count));
        let mut losses = Losses::from(&health);
        let starts =
            |losses: &Losses, loss, start| assert!(losses.explain(loss).unwrap().starts_with(start), "{loss:?}");
        starts(&losses, Loss::CpuSample, "10 of 100 samples were dropped");
        starts(&losses, Loss::RuntimeFrames, "3 of 120 stacks");
        starts(&losses, Loss::Labels, "1 of 40 new processes");
        starts(&losses, Loss::Throttled, "2 times the kernel");
        assert_eq!(losses.explain(Loss::WaitStack), None);

        // An older recording has no count of them.
        losses.execs = 0;
        starts(&losses, Loss::Labels, "1 new processes");
    }

    #[test]
    fn every_loss_shows_in_some_report() {
        let mut kinds = ProfileKind::NAMED.to_vec();
        kinds.extend([ProfileKind::Foreign, ProfileKind::event("page-faults")]);
        assert!(Loss::ALL.iter().all(|loss| kinds.iter().any(|kind| loss.affects(kind))));
        assert!(!Loss::WaitStack.affects(&ProfileKind::Cpu));
    }
}
