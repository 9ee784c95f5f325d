//! The profiles that a window has, and the notes that say how capture cut into them.

use sojourn_capture::{Capture, Closing, EventTotal, Options, method::Wakers};
use sojourn_model::{Loss, Profile, ProfileKind, Signal, State, Status, probe};
use std::time::Duration;

/// An empty profile of each kind that is captured.
pub fn blank(capture: &Capture, options: &Options) -> Vec<Profile> {
    let [cpu, waits, calls, tasks, memory] = Signal::ALL.map(|signal| &capture.statuses()[signal as usize]);
    let named = [
        (ProfileKind::Cpu, cpu),
        (ProfileKind::OffCpu, waits),
        (ProfileKind::Ledger, waits),
        (ProfileKind::Wakeups, waits),
        (ProfileKind::Tail, if waits.works() { waits } else { calls }),
        (ProfileKind::Tasks, tasks),
        (ProfileKind::Heap, memory),
        (ProfileKind::Alloc, memory),
        (ProfileKind::Growth, memory),
        (ProfileKind::Resident, memory),
        (ProfileKind::OomKills, memory),
        (ProfileKind::Leaks, if memory.works() { memory } else { tasks }),
    ];
    let blank = |(kind, status): (ProfileKind, &Status)| {
        let mut profile = Profile::new(kind);
        profile.period_nanos = if profile.kind == ProfileKind::Cpu { options.period_nanos } else { 0 };
        profile.notes.extend((status.state == State::Degraded).then(|| status.reason.as_str().into()));
        let may_pause =
            profile.kind == ProfileKind::Alloc && options.probes.allocations > 0 && options.budget.is_some();
        profile.notes.extend(may_pause.then(|| {
            "Java's allocations are missing whenever their probes are paused to stay within the overhead budget; \
             /api/v1/status shows whether they are"
                .into()
        }));
        profile
    };
    let all = named
        .into_iter()
        .chain(options.events.iter().map(|event| ProfileKind::event(&event.name)).zip(capture.event_statuses()));
    let of_probes = options.probes.takes_stacks.then(|| Profile::new(ProfileKind::event(probe::PROFILE)));
    let runs = |kind: &ProfileKind| *kind != ProfileKind::Wakeups || capture.method().wakers == Wakers::Sampled;
    all.filter(|(kind, status)| status.works() && runs(kind)).map(blank).chain(of_probes).collect()
}

/// What a reader must know of how the budget, the hardware and new CPUs cut into this profile.
pub fn notes(kind: &ProfileKind, closing: &Closing, total: Option<EventTotal>) -> impl Iterator<Item = String> + use<> {
    let is_cut = |signal| closing.overhead.observed(signal) < 1.0;
    let of_budget = match kind {
        ProfileKind::Cpu | ProfileKind::Event(_) => is_cut(Signal::Cpu).then_some(
            "to stay within the overhead budget, only some samples were kept and their weights are \
                 scaled up; raise the budget to keep more",
        ),
        ProfileKind::Tail if is_cut(Signal::OffCpu) => Some(
            "to stay within the overhead budget, waits and calls were traced only part of the time, so \
                 slower ones may be missing; `sojourn record` traces all",
        ),
        ProfileKind::Tail => is_cut(Signal::Syscalls).then_some(
            "to stay within the overhead budget, waits and calls that blocked for under 1 ms may be \
                 missing; `sojourn record` traces all",
        ),
        ProfileKind::Wakeups => (closing.overhead.wakeups_observed() < 1.0).then_some(
            "to stay within the overhead budget, wakeups were traced only part of the time and are \
                 scaled up; `sojourn record` traces all",
        ),
        _ if kind.signal() != Some(Signal::OffCpu) => None,
        _ => is_cut(Signal::OffCpu).then_some(
            "to stay within the overhead budget, waits were traced only part of the time and are scaled \
                 up; `sojourn record` traces all",
        ),
    };
    let of_hardware = match total {
        Some(EventTotal::Sampled { running_share: 0.0 }) => {
            Some("the PMU had no free counter for the event for part of the time, which is missing; use fewer events")
        }
        Some(EventTotal::Sampled { running_share: ..0.999 }) => {
            Some("the event was multiplexed with others on the PMU, so its counts are scaled up")
        }
        Some(EventTotal::Counted { includes_others: true, .. }) => Some(
            "the event was counted for all processes together, so each process's share is an estimate; -c 1 gives \
             exact counts",
        ),
        _ => None,
    };
    let floor = closing.raised_floor_nanos.filter(|_| *kind == ProfileKind::Tail).map(Duration::from_nanos);
    let of_floor = floor.map(sojourn_model::notes::raised_floor);
    let lacks_cpus =
        matches!(kind, ProfileKind::Cpu | ProfileKind::Event(_)) && closing.health.lost(Loss::UnwatchedCpu) > 0;
    let of_cpus = lacks_cpus.then_some("a CPU came online after capture began, and its samples may be missing");
    of_budget.into_iter().chain(of_hardware).chain(of_cpus).map(String::from).chain(of_floor)
}
