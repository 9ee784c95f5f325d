//! Who is behind a wait: a lock's holder, the peer that answers, or the neighbour that had the CPU.

use super::samples::{
    Function, Group, Sample, State, commonest, heaviest, heaviest_function, own_functions, quoted, threads,
};
use super::{Service, service_of};
use crate::own::OwnCode;
use sojourn_model::{Frame, HoldsUp, Profile, Reason, labels};

/// With less time than this in a function, on average, its threads aren't what keeps a lock held.
const LEAST_HOLDING: f64 = 0.1;

pub struct Wakeup<'a> {
    reason: Reason,
    /// The own functions of each, innermost first.
    waiter: Vec<Function<'a>>,
    waker: Vec<Function<'a>>,
    waker_service: &'a str,
    weight: f64,
}

/// Each with the service that waited.
pub fn wakeups(profile: &Profile) -> Vec<(&str, Wakeup<'_>)> {
    let code = OwnCode::new(profile);
    let mut found = Vec::new();
    for (stack, value) in profile.stacks() {
        let marker = stack.frames.iter().position(|&id| profile.frame(id).name.starts_with(Frame::WOKEN_BY));
        let known = (marker, Reason::of(&stack.labels), stack.labels.get(labels::WAKER_SERVICE));
        let (Some(marker), Some(reason), Some(waker_service)) = known else { continue };
        let (service, (waker, waiter)) = (service_of(&stack.labels), stack.frames.split_at(marker));
        let own = |frames, service| own_functions(profile, &code.functions(frames, service), frames);
        let (waiter, waker) = (own(waiter, service), own(waker, waker_service));
        found.push((service, Wakeup { reason, waiter, waker, waker_service, weight: value.weight as f64 }));
    }
    found
}

fn activity(state: State) -> &'static str {
    match state {
        State::Running => "runs",
        State::Collecting | State::Waiting(Reason::Gc, _) => "waits for the garbage collector",
        State::Waiting(Reason::Sleep, _) => "sleeps",
        State::Waiting(Reason::Network, _) => "waits for a network peer",
        State::Waiting(Reason::Disk | Reason::Fault, _) => "waits for a disk",
        State::Waiting(Reason::Lock, _) => "waits for another lock",
        State::Waiting(Reason::Gil, _) => "waits for the GIL",
        State::Waiting(Reason::RunQueue | Reason::Throttled, _) => "waits for a CPU",
        State::Waiting(Reason::Child, _) => "waits for a child process or a thread",
        State::Waiting(..) => "waits",
    }
}

fn place(function: Function<'_>, group: &Group<'_, '_>) -> String {
    let is_same = group.function.is_some_and(|waiting| waiting.key() == function.key());
    if is_same { "the same function".into() } else { function.to_string() }
}

/// What most of these samples do, and where.
fn holder_among(samples: &[&Sample<'_>], group: &Group<'_, '_>) -> Option<String> {
    let (doing, _) = heaviest(samples.iter().map(|sample| (Some(activity(sample.state)), sample.threads)))?;
    let those: Vec<_> = samples.iter().copied().filter(|sample| activity(sample.state) == doing).collect();
    Some(format!("The lock's holder {doing} in {}.", place(commonest(&those)?, group)))
}

/// Whoever ends a wait for a lock has held it. It did so under the function that lets go, or under one of that one's
/// callers, up to the one in which the waiters' path joins its own.
fn holder(service: &Service<'_>, wakeup: &Wakeup<'_>, group: &Group<'_, '_>) -> Option<String> {
    let joins = wakeup.waker.iter().position(|its| wakeup.waiter.iter().any(|waiting| waiting.key() == its.key()));
    let is_waiter = |sample: &Sample<'_>| {
        let innermost = sample.functions.first().map(|function| function.key());
        matches!(sample.state, State::Waiting(Reason::Lock, _)) && innermost == wakeup.waiter.first().map(|it| it.key())
    };
    let mut others = service.select(|state| !matches!(state, State::Waiting(_, HoldsUp::Nothing)));
    others.retain(|sample| !is_waiter(sample));
    wakeup.waker.iter().take(joins.map_or(2, |at| at + 1)).find_map(|&function| {
        let under: Vec<_> = others.iter().copied().filter(|sample| sample.call_of(function).is_some()).collect();
        holder_among(&under, group).filter(|_| threads(&under) >= LEAST_HOLDING)
    })
}

pub fn of_wait(service: &Service<'_>, reason: Reason, group: &Group<'_, '_>) -> Option<String> {
    if reason == Reason::Gil {
        return holder_among(&service.select(|state| state == State::Running), group);
    }
    let is_ours = |wakeup: &&Wakeup<'_>| {
        wakeup.reason == reason && group.function.is_none_or(|it| wakeup.waiter.iter().any(|its| its.key() == it.key()))
    };
    let mut wakeups: Vec<_> = service.wakeups.iter().filter(is_ours).collect();
    wakeups.retain(|wakeup| !matches!(wakeup.waker_service, Frame::UNOBSERVED | Frame::LOST));
    let (waker, share) = heaviest(wakeups.iter().map(|wakeup| (Some(wakeup.waker_service), wakeup.weight)))?;
    // A timer, a device or another host ends it, or nobody most of the time.
    if waker.starts_with('[') || share < 0.5 || reason == Reason::Sleep {
        return None;
    }
    wakeups.retain(|wakeup| wakeup.waker_service == waker);
    let function = heaviest_function(wakeups.iter().map(|wakeup| (wakeup.waker.first().copied(), wakeup.weight)));
    wakeups.retain(|wakeup| wakeup.waker.first().map(|it| it.key()) == function.map(Function::key));
    let commonest = wakeups.iter().max_by(|a, b| a.weight.total_cmp(&b.weight))?;
    match (reason, function) {
        (Reason::Lock, Some(function)) if waker == service.name => {
            holder(service, commonest, group).or(Some(format!("The lock is released in {}.", place(function, group))))
        }
        (_, Some(function)) if waker == service.name => Some(format!("Another thread wakes them, in {function}.")),
        (_, Some(function)) => Some(format!("The service {} ends the wait, in {function}.", quoted(waker))),
        (_, None) => (waker != service.name).then(|| format!("The service {} ends the wait.", quoted(waker))),
    }
}

pub fn predecessor(service: &Service<'_>, queued: &[&Sample<'_>]) -> Option<String> {
    // Time without a stack says nothing either way.
    let known = queued.iter().filter(|sample| sample.predecessor.is_some() || !sample.is_incomplete);
    let (name, share) = heaviest(known.map(|sample| (sample.predecessor, sample.threads)))?;
    let who = match name {
        _ if name == service.name => "The service's own threads".into(),
        _ if name.starts_with('[') => "Processes that aren't profiled".into(),
        _ => format!("The service {}", quoted(name)),
    };
    Some(format!(
        "{who} had the CPU {}.",
        if share > 0.5 { "most of that time" } else { "more than any other service" }
    ))
}
