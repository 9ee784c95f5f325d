//! The tail: each workload's slowest waits and system calls, one by one. Those within spans are exemplars too.

use super::Assembly;
use crate::aggregate::{SlowEvent, Waited};
use crate::symbolize::kernel_stack;
use sojourn_capture::{Basis, Slow};
use sojourn_model::slowest::{self, Quota};
use sojourn_model::{Exemplar, Labels, Link, ProfileKind, Value, errno, labels, link};

impl Assembly<'_> {
    /// `clock_offset` leads from the events' clock to Unix time.
    pub(super) fn add_tail(&mut self, clock_offset: u64) {
        let stacks = self.stacks;
        let length = |SlowEvent { tid, slow, .. }: &SlowEvent| {
            slow.open_since.and_then(|since| stacks.longer_calls.get(&(*tid, since)).copied()).unwrap_or(slow.nanos)
        };
        let mut events = Vec::from_iter(stacks.slow.iter().map(|event| (length(event), event)));
        events.sort_by_key(|&(nanos, _)| std::cmp::Reverse(nanos));
        let mut quota = Quota::new(slowest::PER_WINDOW);
        for (nanos, &SlowEvent { ref threads, tid, ref slow, is_long, span, stack }) in events {
            let waited = Waited { wait: slow.wait, awaited: slow.awaited, is_long, basis: Basis::Exact };
            let (verdict, span) = self.classify(threads.process, waited, stack, span);
            // A failure is worth its place wherever it happens.
            if verdict.wait.idle && slow.errno.as_deref().is_none_or(errno::is_routine) {
                continue;
            }
            let slow = Slow { start: slow.start.wrapping_add(clock_offset), nanos, ..slow.clone() };
            let of_thread = self.labels(threads);
            span.into_iter().for_each(|link| self.add_exemplar(&of_thread, &slow, link));
            let kind = [
                slow.call
                    .as_deref()
                    .map_or((labels::REASON, verdict.wait.reason.name()), |call| (labels::SYSCALL, call)),
                (labels::ERRNO, slow.errno.as_deref().unwrap_or_default()),
            ];
            if !quota.admits(of_thread.iter().chain(kind), span.is_some()) {
                continue;
            }
            let (tid, start) = (tid.to_string(), slow.start.to_string());
            let details = [
                (labels::RESULT, if slow.open_since.is_some() { labels::UNKNOWN_RESULT } else { "" }),
                (labels::SUBJECT, slow.subject.as_deref().unwrap_or_default()),
                (labels::THREAD_ID, &tid),
                (labels::START_TIME, &start),
            ];
            let all = link::with(&of_thread, span).and(&kind.into_iter().chain(details).collect());
            let stack = kernel_stack::of_wait(stacks.get(stack), self.frames);
            self.add(&ProfileKind::Tail, all, stack, Value { samples: 0, weight: nanos });
        }
    }

    fn add_exemplar(&mut self, of_thread: &Labels, slow: &Slow, link: Link) {
        let exemplar = Exemplar {
            link,
            nanos: slow.nanos,
            end: slow.start.wrapping_add(slow.nanos),
            failed: slow.open_since.is_none().then_some(slow.errno.is_some()),
            is_sampled: slow.is_sampled,
        };
        let usage = slow.call.as_deref().zip(self.window.usage.get_mut(&of_thread.workload()));
        if let Some(calls) = usage.and_then(|(call, usage)| usage.syscalls.get_mut(call)) {
            calls.add_exemplars(&[exemplar]);
        }
    }
}
