//! Adds what was read of runtimes' tasks and heaps.

use super::Aggregator;
use super::keys::{Owner, SpanLink, StackKind, Threads};
use crate::{inspect::Report, unwind::RawFrame};
use sojourn_model::{Growing, Loss, ProfileKind, Value};
use sojourn_process::Process;
use sojourn_runtimes::RuntimeStack;
use std::rc::Rc;

impl Aggregator {
    fn add_report(&mut self, process: &Rc<Process>, report: &Report) {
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

    pub(super) fn add_runtimes(&mut self) {
        self.add_ended_runtimes();
        let (reports, missing) = self.inspector.close_window();
        self.sums.health.lose(Loss::Inspection, missing);
        for (process, report) in reports {
            match self.sums.selection.includes(&process) {
                true => self.add_report(&process, &report),
                false => self.inspector.forget(&process),
            }
        }
    }
}
