//! What one stack says of its wait, before anything is known of how its thread behaves.

use super::rules::{self, Role};
use crate::aggregate::Waited;
use foldhash::fast::FixedState;
use sojourn_config::IdleRules;
use sojourn_model::{Awaited, Frame, FrameKind, HoldsUp, Origin, Reason};
use std::hash::BuildHasher;

/// How much of a call path is compared with others, from its root.
const MAX_PATH: usize = 24;

/// What is worked out once for each frame.
#[derive(Clone, Copy)]
pub struct Traits {
    origin: Origin,
    role: Option<Role>,
    function: u64,
    /// Of its line, or else its instruction.
    call: u64,
}

impl Traits {
    pub fn of(frame: &Frame) -> Self {
        let function = FixedState::default().hash_one((&frame.name, &frame.file));
        let place = if frame.line > 0 { frame.line.into() } else { frame.offset };
        let call = FixedState::default().hash_one((function, place));
        Self { origin: frame.origin(), role: rules::role(frame), function, call }
    }
}

/// The kinds of wait in which a thread may await work, the likeliest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Form {
    /// `epoll_wait`, or a read of an eventfd or the like.
    EventLoop,
    /// A condition variable, a queue, or a parked thread.
    Condition,
    /// A pipe, a terminal, a `poll`, or a peer that streams.
    Input,
    /// A socket whose ends can't be told apart.
    Socket,
    Semaphore,
    Future,
    /// A sleep, or the end of a child.
    Timer,
    /// Only where it guards the turn to await work.
    Mutex,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reading {
    Certain(HoldsUp),
    Open(Form),
}

/// The program's functions on a stack, without those of its runtime.
#[derive(Clone, Default)]
pub struct Path {
    /// From the root.
    outermost: Box<[u64]>,
    pub depth: usize,
    /// The innermost of [`own_calls`].
    pub own: Option<(u64, u64)>,
}

impl Path {
    /// Whether it goes on past the last function that it shares with `other`.
    pub fn branches_from(&self, other: &Self) -> bool {
        self.depth > self.outermost.iter().zip(&other.outermost).take_while(|(a, b)| a == b).count()
    }
}

#[derive(Clone)]
pub struct Clues {
    /// Names the place in the program that waits, also across windows and processes.
    pub site: u64,
    pub reason: Reason,
    pub reading: Reading,
    /// It is under a pool's job.
    pub is_in_job: bool,
    /// It is under a request's handler, whose thread is no event loop even if it rests in `epoll_wait`.
    pub is_in_handler: bool,
    pub path: Path,
}

pub type Stack<'a> = [(&'a Frame, Traits)];

/// The roles on a stack.
#[derive(Default)]
struct Roles {
    /// The outermost of those that tell what is awaited.
    primitive: Option<Role>,
    /// What Ruby's own method says. All of those wait with the same calls of the C library.
    in_ruby: Option<Role>,
    stalls: Option<Reason>,
    rests: bool,
    /// The innermost handler or callback, or else a job, with code of the program's beneath it.
    context: Option<Role>,
}

impl Roles {
    fn of(stack: &Stack<'_>, polls_events: bool) -> Self {
        let mut roles = match rules::role_in_ruby(stack.iter().map(|it| it.0)) {
            Some(Role::Stalls(reason)) => Self { stalls: Some(reason), ..Self::default() },
            primitive => Self { in_ruby: primitive, ..Self::default() },
        };
        let (mut innermost, mut is_past_wait) = (Origin::Kernel, false);
        let mut callee: Option<&Frame> = None;
        let is_dotnet = stack.iter().any(|(frame, _)| frame.kind == FrameKind::DotNet);
        for &(frame, mut traits) in stack {
            // A single-file program holds .NET's stripped runtime, which would pass for the user's own code.
            if is_dotnet && traits.origin == Origin::Own && !frame.has_name() {
                traits.origin = Origin::Runtime;
            }
            let by_callee = |callee| rules::role_in_cpython(callee, frame).or(rules::role_in_dotnet(callee, frame));
            let by_callee = callee.filter(|_| !is_past_wait).and_then(by_callee);
            callee = Some(frame);
            // A server such as PostgreSQL is its own code, and its rules name only its own functions.
            let applies = !is_past_wait || (traits.origin == Origin::Own && frame.kind == FrameKind::User);
            match traits.role.or(by_callee) {
                Some(Role::Stalls(reason)) if applies => roles.stalls = roles.stalls.or(Some(reason)),
                Some(Role::Rest) if applies && roles.context.is_none() => roles.rests = true,
                Some(role @ (Role::Handler | Role::Callback | Role::Job)) => {
                    is_past_wait = true;
                    // A loop's own poll is called from a library too.
                    let enough = if polls_events { Origin::Own } else { Origin::Dependency };
                    let has_work = innermost <= enough || frame.kind == FrameKind::V8;
                    if has_work && matches!(roles.context, None | Some(Role::Job)) {
                        roles.context = Some(role);
                    }
                }
                Some(Role::WorkerThread) => roles.context = roles.context.and(Some(Role::Job)),
                Some(Role::Stalls(_) | Role::Rest) | None => {}
                Some(primitive) if applies => roles.primitive = Some(primitive),
                Some(_) => {}
            }
            innermost = innermost.min(traits.origin);
            is_past_wait |= traits.origin == Origin::Own;
        }
        Self { primitive: roles.in_ruby.or(roles.primitive), ..roles }
    }
}

fn form(waited: Waited, reason: Reason, primitive: Option<Role>) -> Reading {
    Reading::Open(match (reason, primitive, waited.awaited) {
        (Reason::Sleep | Reason::Child, ..) => Form::Timer,
        (Reason::Lock, Some(Role::Semaphore), _) => Form::Semaphore,
        (Reason::Lock, Some(Role::Future), _) => Form::Future,
        (Reason::Lock, Some(Role::Condition), _) => Form::Condition,
        (Reason::Lock, None, _) if waited.wait.idle => Form::Condition,
        (Reason::Lock, ..) => Form::Mutex,
        (_, _, Awaited::Reply | Awaited::Room) => return Reading::Certain(HoldsUp::Work),
        (Reason::Poll, ..) if waited.wait.idle => Form::EventLoop,
        (.., Awaited::Request) => return Reading::Certain(HoldsUp::Nothing),
        // A signal, a connection, or work for a kernel thread.
        _ if waited.wait.idle => return Reading::Certain(HoldsUp::Nothing),
        (Reason::Network, _, Awaited::Unknown) => Form::Socket,
        _ => Form::Input,
    })
}

fn path(stack: &Stack<'_>) -> Path {
    let functions = || stack.iter().rev().map(|(_, traits)| traits).filter(|it| it.origin <= Origin::Dependency);
    Path {
        outermost: functions().take(MAX_PATH).map(|traits| traits.function).collect(),
        depth: functions().count(),
        own: own_calls(stack).next(),
    }
}

/// An interpreter reaches one line of a script by several ways of its own, so those don't count.
fn site(stack: &Stack<'_>, reason: Reason) -> u64 {
    let counts = |(frame, traits): &&(&Frame, Traits)| {
        traits.origin <= Origin::Dependency || !matches!(frame.kind, FrameKind::User | FrameKind::Kernel)
    };
    let hash = |sum: u64, (_, traits): &(_, Traits)| FixedState::default().hash_one((sum, traits.call));
    stack.iter().filter(counts).fold(reason as u64, hash)
}

impl Clues {
    /// `stack` is leaf first.
    pub fn of(rules: &IdleRules, waited: Waited, stack: &Stack<'_>) -> Self {
        let kernel = waited.wait.reason;
        let roles = Roles::of(stack, kernel == Reason::Poll && waited.wait.idle);
        let reason = match (roles.stalls, roles.primitive) {
            _ if kernel.is_never_idle() => kernel,
            (Some(reason), _) | (None, Some(Role::Means(reason))) => reason,
            // A lock's futex can look like a thread's end.
            (None, Some(_)) if kernel == Reason::Child => Reason::Lock,
            // Before 3.3, one of Ruby's threads waits in `ppoll`, to hear of signals too.
            _ if roles.in_ruby.is_some() => Reason::Lock,
            _ => kernel,
        };
        let names_any = |parts: &[String]| parts.iter().any(|part| stack.iter().any(|it| it.0.name.contains(part)));
        let work = if roles.context == Some(Role::Callback) { HoldsUp::EventLoop } else { HoldsUp::Work };
        let serves = matches!(roles.context, Some(Role::Handler | Role::Callback));
        let (path, by_form) = (path(stack), form(waited, reason, roles.primitive));
        let is_whole = stack.last().is_some_and(|(frame, _)| frame.kind != FrameKind::Kernel)
            && !stack.iter().any(|(frame, _)| matches!(&*frame.name, Frame::TRUNCATED | Frame::LOST));
        let reading = match by_form {
            _ if reason.is_queued() || names_any(&rules.never_functions) => Reading::Certain(work),
            _ if names_any(&rules.functions) => Reading::Certain(HoldsUp::Nothing),
            _ if reason.is_never_idle() => Reading::Certain(work),
            _ if roles.rests && !serves => Reading::Certain(HoldsUp::Nothing),
            _ if roles.stalls.is_some() || roles.context == Some(Role::Callback) => Reading::Certain(work),
            // A handler that serves a whole connection awaits its next request too.
            Reading::Certain(_) => by_form,
            _ if serves => Reading::Certain(work),
            // A runtime's or a framework's own thread, which runs nothing of the user's.
            Reading::Open(form) if form != Form::Mutex && is_whole && path.own.is_none() && roles.context.is_none() => {
                Reading::Certain(HoldsUp::Nothing)
            }
            _ => by_form,
        };
        Self {
            site: site(stack, reason),
            reason,
            reading,
            is_in_job: roles.context == Some(Role::Job),
            is_in_handler: roles.context == Some(Role::Handler),
            path,
        }
    }
}

/// For each frame of the user's own code, innermost first: its function, and its line with what that calls.
pub fn own_calls<'a>(stack: &'a Stack<'_>) -> impl Iterator<Item = (u64, u64)> + 'a {
    let own = stack.array_windows().filter(|[_, (_, caller)]| caller.origin == Origin::Own);
    own.map(|[(_, callee), (_, caller)]| (caller.function, caller.call ^ callee.function))
}
