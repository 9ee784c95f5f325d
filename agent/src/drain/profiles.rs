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
            "Java's allocations are missing while the budget pauses their probes, which the status shows".into()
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
        ProfileKind::Cpu | ProfileKind::Event(_) => {
            is_cut(Signal::Cpu).then_some("to keep the budget, only some samples were taken, and they are scaled")
        }
        ProfileKind::Tail if is_cut(Signal::OffCpu) => {
            Some("to keep the budget, it was looked for only in time slices, so slower ones may be missing")
        }
        ProfileKind::Tail => is_cut(Signal::Syscalls)
            .then_some("to keep the budget, waits and calls that were off the CPU for under 1 ms may be missing"),
        ProfileKind::Wakeups => (closing.overhead.wakeups_observed() < 1.0)
            .then_some("to keep the budget, wakers were seen only in time slices, and are scaled"),
        _ if kind.signal() != Some(Signal::OffCpu) => None,
        _ => {
            is_cut(Signal::OffCpu).then_some("to keep the budget, waits were seen only in time slices, and are scaled")
        }
    };
    let of_hardware = match total {
        Some(EventTotal::Sampled { running_share: 0.0 }) => {
            Some("for some of the time the hardware had no room for the event, and that time is missing")
        }
        Some(EventTotal::Sampled { running_share: ..0.999 }) => {
            Some("the event shared the hardware with others, and is scaled")
        }
        Some(EventTotal::Counted { includes_others: true, .. }) => {
            Some("the event was counted for all tasks together, so each one's part is an estimate; -c 1 is exact")
        }
        _ => None,
    };
    let floor = closing.raised_floor_nanos.filter(|_| *kind == ProfileKind::Tail).map(Duration::from_nanos);
    let of_floor = floor
        .map(|floor| format!("so much was slow that at times under {floor:?} only each service's slowest were kept"));
    let lacks_cpus =
        matches!(kind, ProfileKind::Cpu | ProfileKind::Event(_)) && closing.health.lost(Loss::UnwatchedCpu) > 0;
    let of_cpus = lacks_cpus.then_some("a CPU came online after capture began, and its samples may be missing");
    of_budget.into_iter().chain(of_hardware).chain(of_cpus).map(String::from).chain(of_floor)
}
