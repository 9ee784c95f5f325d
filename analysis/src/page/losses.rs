//! What was lost, each with whether it matters.

use serde::Serialize;
use sojourn_model::{Loss, Losses};

/// Less than this part of its total changes no conclusion.
const NEGLIGIBLE: f64 = 0.01;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
enum Weight {
    Serious,
    Minor,
    Negligible,
}

#[derive(Debug, Serialize)]
pub struct LossRow {
    cause: &'static str,
    weight: Weight,
    text: String,
}

/// The part of its total from which a loss is serious. `None` if it takes only details or single events.
fn serious_from(loss: Loss) -> Option<f64> {
    use Loss::*;
    match loss {
        CpuSample | EventSample | Throttled | WaitStack | ThreadTotals | Syscall | UntrackedThread | WindowFull
        | UnknownPod | UnwatchedCpu | GrowthSample | AllocationSample => Some(NEGLIGIBLE),
        // Such a stack keeps its time, and often most of its names.
        RuntimeFrames => Some(0.1),
        SlowCall | MissedEvent | ReversedTime | SideBand | FileRead | DebugInfo | WrongDebugFile | Labels
        | SpanLink | SpanSource | Inspection | LastAllocations => None,
    }
}

/// The most serious first.
pub fn loss_rows(losses: &Losses) -> Vec<LossRow> {
    let row = |loss: Loss| {
        // Without a total, it may be any part.
        let part = losses.total(loss).map_or(1.0, |all| losses.count(loss) as f64 / all as f64);
        let weight = match serious_from(loss) {
            _ if part < NEGLIGIBLE => Weight::Negligible,
            Some(least) if part >= least => Weight::Serious,
            _ => Weight::Minor,
        };
        Some(LossRow { cause: loss.name(), weight, text: losses.explain(loss)? })
    };
    let mut rows: Vec<_> = Loss::ALL.into_iter().filter_map(row).collect();
    rows.sort_by_key(|row| row.weight);
    rows
}

#[cfg(test)]
mod tests {
    use super::*;
    use sojourn_model::{Count, Health, Signal, StackEnd};

    #[test]
    fn a_loss_matters_if_it_takes_data_and_is_not_known_to_be_small() {
        let mut health = Health::default();
        health.add(Count::Stacks(Signal::Cpu, StackEnd::Root), 1000);
        health.add(Count::Stacks(Signal::OffCpu, StackEnd::Root), 90);
        for (loss, count) in [(Loss::CpuSample, 3), (Loss::WaitStack, 10), (Loss::DebugInfo, 7), (Loss::UnknownPod, 1)]
        {
            health.lose(loss, count);
        }
        let rows = loss_rows(&Losses::from(&health));
        assert_eq!(
            Vec::from_iter(rows.iter().map(|row| (row.cause, row.weight))),
            [
                ("wait_stack", Weight::Serious),
                ("unknown_pod", Weight::Serious),
                ("debug_info", Weight::Minor),
                ("cpu_sample", Weight::Negligible)
            ]
        );
    }
}
