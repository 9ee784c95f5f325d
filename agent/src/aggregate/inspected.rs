//! Adds what was read of runtimes' tasks and heaps.

use super::Aggregator;
use super::keys::{Owner, SpanLink, StackKind, Threads};
use crate::inspect::{Coverage, Report};
use crate::unwind::RawFrame;
use sojourn_model::{Growing, Loss, ProfileKind, Signal, Value, Window};
use sojourn_process::Process;
use sojourn_runtimes::RuntimeStack;
use std::{rc::Rc, time::Duration};

impl Aggregator {
    fn add_report(&mut self, process: &Rc<Process>, report: &Report) {
        self.coverage.merge(&report.coverage);
        let (sums, memory) = (&mut self.sums, &mut self.memory);
        let mut add = |kind, stack: &RuntimeStack, span: Option<SpanLink>, weight| {
            let stack = (weight > 0).then(|| sums.intern(&Vec::from_iter(stack.frames.iter().map(RawFrame::from))))?;
            let owner = Owner { threads: Threads { process: process.id, name: None }, kind };
            sums.add(process, owner, stack, span, Value { samples: 0, weight });
            Some(stack)
        };
        for group in &report.tasks {
            add(StackKind::Task(group.state), &group.stack, group.span.map(Into::into), group.nanos);
        }
        for (stack, rise) in &report.task_leaks {
            add(StackKind::Leak(Growing::Tasks), stack, None, rise.per_hour as u64);
        }
        for group in &report.heap {
            add(StackKind::Memory(ProfileKind::Alloc), &group.stack, None, group.allocated);
            if let Some(stack) = add(StackKind::Memory(ProfileKind::Heap), &group.stack, None, group.live) {
                memory.note_heap(process, stack, group.risen);
            }
        }
    }

    pub(super) fn add_ended_runtimes(&mut self) {
        self.inspector.sweep().iter().for_each(|(process, report)| self.add_report(process, report));
    }

    pub(super) fn add_runtimes(&mut self, window: &mut Window) {
        self.add_ended_runtimes();
        let (reports, missing) = self.inspector.close_window();
        for (process, report) in reports {
            match self.sums.selection.includes(&process) {
                true => self.add_report(&process, &report),
                false => self.inspector.forget(&process),
            }
        }
        let coverage = std::mem::take(&mut self.coverage);
        self.sums.health.lose(Loss::Inspection, missing + coverage.incomplete);
        self.sums.health.lose(Loss::LastAllocations, coverage.ended_heaps);
        mark_gaps(window, coverage, missing);
    }
}

/// `missing` processes have given no report.
fn mark_gaps(window: &mut Window, coverage: Coverage, missing: u64) {
    let Coverage { task_time, coasted, overdue, heaps, stale_heaps, ended_heaps, incomplete } = coverage;
    let shares = [
        (Signal::Tasks, (coasted + overdue).div_duration_f64(task_time.max(Duration::from_nanos(1)))),
        (Signal::Memory, f64::from(stale_heaps) / f64::from(heaps.max(1))),
    ];
    for (signal, share) in shares {
        window.overhead.unobserved_nanos[signal as usize] = (share * window.overhead.nanos as f64) as u64;
    }
    let (is_stale, is_late) = (stale_heaps > 0, missing > 0);
    let notes = [
        (
            ProfileKind::Tasks,
            !coasted.is_zero(),
            "there were too many goroutines or async tasks to read on time, so some count where they were last seen; \
             raise the budget, or use `sojourn record`",
        ),
        (
            ProfileKind::Tasks,
            !overdue.is_zero(),
            "a process has so many parked goroutines or async tasks that some were last read over 30 s ago; any that \
             has moved since counts at its old stack",
        ),
        (
            ProfileKind::Alloc,
            ended_heaps > 0,
            "a Go process exited, and what it allocated after its last reading is missing",
        ),
        (
            ProfileKind::Tasks,
            incomplete > 0,
            "a process's list of tasks was too long or unreadable, so the total is too low",
        ),
        (ProfileKind::Tasks, is_late, "reading a process's tasks timed out, so their time counts in a later window"),
        (
            ProfileKind::Heap,
            is_stale,
            "to stay within the overhead budget, some heap profiles were not read again and show an earlier reading",
        ),
        (ProfileKind::Heap, is_late, "reading a process's heap profile timed out, so it is missing"),
        (
            ProfileKind::Alloc,
            is_stale || is_late,
            "some heap profiles were read late, so their allocations count in a later window; choose a longer \
             time range",
        ),
    ];
    for (kind, _, note) in notes.into_iter().filter(|(_, applies, _)| *applies) {
        window.profiles.iter_mut().filter(|it| it.kind == kind).for_each(|it| it.notes.extend([note.into()]));
    }
}
