//! The slowest waits and system calls, as a list.

use crate::{describe_nanos, describe_span};
use sojourn_model::{Frame, FrameKind, Profile, Stack, labels};
use std::time::{Duration, SystemTime};
use std::{cmp::Reverse, fmt};

/// Of each stack, the list has the kernel's innermost frames and the program's.
const KERNEL_FRAMES: usize = 4;
const USER_FRAMES: usize = 12;

pub struct List<'a>(pub &'a Profile);

impl List<'_> {
    fn write_entry(&self, out: &mut fmt::Formatter<'_>, stack: &Stack, nanos: u64) -> fmt::Result {
        let label = |name| stack.labels.get(name);
        let start = label(labels::START_TIME).and_then(|nanos| nanos.parse().ok()).map(Duration::from_nanos);
        let start = start.map(|since| humantime::format_rfc3339_micros(SystemTime::UNIX_EPOCH + since).to_string());
        let what = label(labels::SYSCALL)
            .map(|call| format!("{call}()"))
            .or(label(labels::REASON).map(|it| format!("wait: {it}")));
        let thread = [labels::THREAD_NAME, labels::THREAD_ID].map(|name| label(name).unwrap_or("-")).join(" ");
        let result = label(labels::ERRNO).or(label(labels::RESULT).map(|_| "result unknown"));
        let parts = [what.as_deref(), result, label(labels::SUBJECT), start.as_deref(), Some(&thread)];
        let ids = [labels::TRACE_ID, labels::SPAN_ID].map(|name| Some(format!("{name}={}", label(name)?)));
        let parts = parts.into_iter().chain(ids.iter().map(Option::as_deref));
        writeln!(out, "{:>10}  {}", describe_nanos(nanos), parts.flatten().collect::<Vec<_>>().join("  "))?;

        let frames = stack.frames.iter().map(|&id| self.0.frame(id));
        let (mut kernel, user): (Vec<&Frame>, _) = frames.partition(|frame| frame.kind == FrameKind::Kernel);
        kernel.retain(|frame| !frame.name.contains("schedule"));
        for (mark, frames, most) in [('k', kernel, KERNEL_FRAMES), ('.', user, USER_FRAMES)] {
            for frame in frames.iter().take(most) {
                let place = frame.file.as_ref().map(|file| format!("  {file}:{}", frame.line)).unwrap_or_default();
                writeln!(out, "{:14}[{mark}] {}{place}", "", frame.name)?;
            }
            if frames.len() > most {
                writeln!(out, "{:14}[{mark}] …", "")?;
            }
        }
        Ok(())
    }
}

impl fmt::Display for List<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let span = describe_span(self.0.span).map(|span| format!(", {span}")).unwrap_or_default();
        writeln!(out, "# the slowest waits and system calls (idle waits are left out){span}")?;
        self.0.notes.iter().try_for_each(|note| writeln!(out, "# note: {note}"))?;
        let mut entries: Vec<_> =
            self.0.stacks().map(|(stack, value)| (stack.labels.workload(), Reverse(value.weight), stack)).collect();
        entries.sort_by(|a, b| (&a.0, a.1).cmp(&(&b.0, b.1)));
        for of_one in entries.chunk_by(|a, b| a.0 == b.0) {
            writeln!(out, "\n{}", crate::describe_workload(&of_one[0].0))?;
            of_one.iter().try_for_each(|&(_, Reverse(nanos), stack)| self.write_entry(out, stack, nanos))?;
        }
        Ok(())
    }
}
