//! What stands above a table or a tree: the total, its parts, and what a reader must know to trust it.

use crate::{describe_span, describe_weight, waits};
use sojourn_model::{Frame, Profile};
use std::fmt;

/// With fewer, a share may be off by over 10 points.
const ENOUGH_SAMPLES: u64 = 100;

/// That there are too few samples, if so.
pub fn warning(samples: u64) -> Option<String> {
    // Two standard errors of a share of one half.
    let points = 100.0 / (samples as f64).sqrt();
    (1..ENOUGH_SAMPLES).contains(&samples).then(|| {
        format!(
            "too few samples to trust: a share may be off by {points:.0} percentage points; profile for \
             longer, or raise -F"
        )
    })
}

pub(crate) struct Header<'a>(pub &'a Profile);

impl fmt::Display for Header<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (profile, total) = (self.0, self.0.total());
        write!(out, "# {}: {}", profile.measure.name, describe_weight(total.weight, &profile.measure))?;
        if total.samples > 0 {
            write!(out, " in {} samples", total.samples)?;
        }
        describe_span(profile.span).iter().try_for_each(|span| write!(out, ", {span}"))?;
        writeln!(out)?;
        for (state, nanos) in waits::by_state(profile).into_iter().chain(crate::wakeups::pairs(profile)) {
            let share = 100.0 * nanos as f64 / total.weight.max(1) as f64;
            writeln!(out, "# {share:7.2}% {:>10}  {state}", describe_weight(nanos, &profile.measure))?;
        }
        for (marker, meaning) in [
            (Frame::TRUNCATED, "is in stacks that couldn't be unwound to their root"),
            (Frame::LOST, "has no stack, as the profiler dropped it"),
        ] {
            let is_marked = |frames: &[_]| frames.last().is_some_and(|&id| &*profile.frame(id).name == marker);
            let weight: f64 = profile
                .stacks()
                .filter(|(stack, _)| is_marked(&stack.frames))
                .map(|(_, value)| value.weight as f64)
                .sum();
            if weight > 0.0 {
                writeln!(
                    out,
                    "# {:.2}% of the total {meaning}; it shows under {marker}",
                    100.0 * weight / total.weight as f64
                )?;
            }
        }
        warning(total.samples).iter().try_for_each(|warning| writeln!(out, "# warning: {warning}"))?;
        profile.notes.iter().try_for_each(|note| writeln!(out, "# note: {note}"))
    }
}
