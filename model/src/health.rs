//! Counts of what the agent took, and of every way in which it can fall short.

use crate::Signal;
use std::collections::BTreeMap;

/// Why a walk up a stack stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum StackEnd {
    /// It reached the thread's first frame.
    Root,
    /// It did so through code with neither unwind data nor frame pointers, by reading that code or searching the stack.
    Recovered,
    /// The stack goes on past the bytes that were copied, or past the frame limit.
    CopyEnded,
    /// The code has no unwind rule, and nothing else leads on.
    NoRule,
    /// A rule couldn't be evaluated, or led to something that isn't code.
    BadRule,
}

impl StackEnd {
    pub fn is_whole(self) -> bool {
        matches!(self, Self::Root | Self::Recovered)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Root => "root",
            Self::Recovered => "recovered",
            Self::CopyEnded => "copy_ended",
            Self::NoRule => "no_rule",
            Self::BadRule => "bad_rule",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Loss {
    /// On-CPU samples that found their ring full.
    CpuSample,
    /// The same for the samples of other events.
    EventSample,
    /// Times that the kernel throttled a sampling event.
    Throttled,
    /// Stacks of waits that found the ring full.
    WaitStack,
    /// The same for the stacks of slow system calls.
    SlowCall,
    /// Last totals of ending threads that found the ring full.
    ThreadTotals,
    /// System calls that found the histogram map full.
    Syscall,
    /// Threads for which the kernel had no storage.
    UntrackedThread,
    /// Scheduler or syscall events that arrived without their counterpart, as when task storage was busy.
    MissedEvent,
    /// Times that one CPU's clock was behind another's.
    ReversedTime,
    /// Records of mappings, forks and exits that found their ring full.
    SideBand,
    /// Stacks beyond the most that one window holds.
    WindowFull,
    /// Reads of a process's files that were late, or were skipped for a hung filesystem or a lack of descriptors.
    FileRead,
    /// Addresses that went without their lines and inlined calls, for lack of time or of room to unpack them.
    DebugInfo,
    /// Debug files that were refused, as they come from another build.
    WrongDebugFile,
    /// Processes that ended before their labels were read, and kept their parent's.
    Labels,
    /// Stacks and totals that were held for a pod's answer, which never came.
    UnknownPod,
    /// Stacks in which some of a runtime's frames went without their names.
    RuntimeFrames,
    /// Stacks that lost their link to a span: there were too many, or its ids were unreadable.
    SpanLink,
    /// Processes that publish their spans in a way that can't be read.
    SpanSource,
    /// For each window, the CPUs that have come online since capture began, and so have no perf events.
    UnwatchedCpu,
    /// Stacks of growing memory that found the ring full.
    GrowthSample,
    /// For each window, the processes whose tasks or heap didn't answer in time, or couldn't all be listed.
    Inspection,
    /// Stacks of Java's allocations that found the ring full.
    AllocationSample,
    /// Go processes that exited, and so took along what they allocated after their last reading.
    LastAllocations,
}

impl Loss {
    pub const ALL: [Self; 25] = [
        Self::CpuSample,
        Self::EventSample,
        Self::Throttled,
        Self::WaitStack,
        Self::SlowCall,
        Self::ThreadTotals,
        Self::Syscall,
        Self::UntrackedThread,
        Self::MissedEvent,
        Self::ReversedTime,
        Self::SideBand,
        Self::WindowFull,
        Self::FileRead,
        Self::DebugInfo,
        Self::WrongDebugFile,
        Self::Labels,
        Self::UnknownPod,
        Self::RuntimeFrames,
        Self::SpanLink,
        Self::SpanSource,
        Self::UnwatchedCpu,
        Self::GrowthSample,
        Self::Inspection,
        Self::AllocationSample,
        Self::LastAllocations,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::CpuSample => "cpu_sample",
            Self::EventSample => "event_sample",
            Self::Throttled => "throttled",
            Self::WaitStack => "wait_stack",
            Self::SlowCall => "slow_call",
            Self::ThreadTotals => "thread_totals",
            Self::Syscall => "syscall",
            Self::UntrackedThread => "untracked_thread",
            Self::MissedEvent => "missed_event",
            Self::ReversedTime => "reversed_time",
            Self::SideBand => "side_band",
            Self::WindowFull => "window_full",
            Self::FileRead => "file_read",
            Self::DebugInfo => "debug_info",
            Self::WrongDebugFile => "wrong_debug_file",
            Self::Labels => "labels",
            Self::UnknownPod => "unknown_pod",
            Self::RuntimeFrames => "runtime_frames",
            Self::SpanLink => "span_link",
            Self::SpanSource => "span_source",
            Self::UnwatchedCpu => "unwatched_cpu",
            Self::GrowthSample => "growth_sample",
            Self::Inspection => "inspection",
            Self::AllocationSample => "allocation_sample",
            Self::LastAllocations => "last_allocations",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Count {
    /// Stacks taken for a signal, by how their walk ended.
    Stacks(Signal, StackEnd),
    Lost(Loss),
    /// Calls of `exec`, after each of which a process's labels are read.
    Execs,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Health(BTreeMap<Count, u64>);

impl Health {
    pub fn add(&mut self, count: Count, amount: u64) {
        if amount > 0 {
            *self.0.entry(count).or_default() += amount;
        }
    }

    pub fn lose(&mut self, loss: Loss, amount: u64) {
        self.add(Count::Lost(loss), amount);
    }

    pub fn lost(&self, loss: Loss) -> u64 {
        self.0.get(&Count::Lost(loss)).copied().unwrap_or(0)
    }

    pub fn execs(&self) -> u64 {
        self.0.get(&Count::Execs).copied().unwrap_or(0)
    }

    pub fn stacks(&self) -> impl Iterator<Item = (Signal, StackEnd, u64)> {
        self.0.iter().filter_map(|(count, &amount)| match *count {
            Count::Stacks(signal, end) => Some((signal, end, amount)),
            Count::Lost(_) | Count::Execs => None,
        })
    }

    pub fn merge(&mut self, other: &Self) {
        other.0.iter().for_each(|(&count, &amount)| self.add(count, amount));
    }
}
