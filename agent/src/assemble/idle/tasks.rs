//! Why a goroutine or an async task waits, and whether that holds work up.
//!
//! Most tasks wait for something to do, so a wait is idle unless its stack or its task's short life says otherwise.

use super::rules::Role::{self, *};
use super::rules::{Rule, first_match};
use foldhash::HashMap;
use sojourn_config::IdleRules;
use sojourn_model::Reason::{self, Channel, Child, Gc, Lock, Network, Sleep};
use sojourn_model::{Frame, FrameKind, HoldsUp, Origin, SharedFrame};
use sojourn_runtimes::{TaskState, TaskWait};

const MAX_KNOWN: usize = 3000;

const GO: &[Rule] = &[
    ("sync.(*Mutex).*ock*", "", Mutex),
    ("sync.(*RWMutex).*Lock", "", Mutex),
    ("internal/poll.(*fdMutex).rwlock", "", Mutex),
    ("runtime.gcParkAssist", "", Stalls(Gc)),
    ("runtime.gcAssistAlloc", "", Stalls(Gc)),
    ("runtime.gcStart", "", Stalls(Gc)),
    ("runtime.chanrecv", "", Means(Channel)),
    ("runtime.chansend", "", Means(Channel)),
    ("runtime.selectgo", "", Means(Channel)),
    ("runtime.netpollblock", "", Means(Network)),
    ("time.Sleep", "", Means(Sleep)),
    ("sync.(*Cond).Wait", "", Means(Lock)),
    ("sync.(*WaitGroup).Wait", "", Means(Child)),
    ("runtime.block", "", Rest),
    ("*golang.org/x/sync/semaphore.(*Weighted).Acquire", "", Stalls(Lock)),
    ("database/sql.(*DB).conn", "", Stalls(Lock)),
    // Calls of other services.
    ("internal/poll.(*pollDesc).waitWrite", "", Stalls(Network)),
    ("net.(*Resolver).lookupIPAddr", "", Stalls(Network)),
    ("net/http.(*Transport).getConn", "", Stalls(Network)),
    ("net/http.(*persistConn).roundTrip", "", Stalls(Network)),
    ("*http2*ClientConn).?oundTrip*", "", Stalls(Network)),
    ("google.golang.org/grpc.invoke", "", Stalls(Network)),
    ("database/sql.withLock", "", Stalls(Network)),
    ("*/pgconn.(*PgConn).receiveMessage", "", Stalls(Network)),
    ("*redis*.(*baseClient).process", "", Stalls(Network)),
    // These ask for the next job or event.
    ("*/pgconn.(*PgConn).WaitForNotification", "", Rest),
    ("*redis*.cmdable.B*Pop*", "", Rest),
    ("*redis*.cmdable.XRead*", "", Rest),
    ("*/websocket.(*Conn).*Read*", "", Rest),
    ("k8s.io/apiserver/*.(*WatchServer).*", "", Rest),
    ("k8s.io/apiserver/*.(*timeoutHandler).ServeHTTP", "", Means(Child)),
    ("net/http/pprof.sleep", "", Rest),
    ("net/http.serverHandler.ServeHTTP", "", Handler),
    ("*http2*serverConn).runHandler", "", Handler),
    ("google.golang.org/grpc.(*Server).processUnaryRPC", "", Handler),
];

const ASYNCIO: &[Rule] = &[
    ("*Lock.acquire", "/asyncio/locks.py", Mutex),
    ("*Semaphore.acquire", "/asyncio/locks.py", Stalls(Lock)),
    ("*.wait*", "/asyncio/locks.py", Means(Lock)),
    ("sleep", "/asyncio/tasks.py", Means(Sleep)),
    ("*wait*", "/asyncio/tasks.py", Means(Child)),
    ("*", "/asyncio/taskgroups.py", Means(Child)),
    ("*", "/asyncio/threads.py", Means(Child)),
    ("*", "/asyncio/subprocess.py", Means(Child)),
    ("Queue.put", "/asyncio/queues.py", Stalls(Channel)),
    ("Queue.*", "/asyncio/queues.py", Means(Channel)),
    ("*._wait_for_data", "/asyncio/streams.py", Means(Network)),
    ("*.sock_recv*", "/asyncio/", Means(Network)),
    ("*.serve_forever", "/asyncio/", Rest),
    // Calls of other services.
    ("*._drain_helper", "/asyncio/streams.py", Stalls(Network)),
    ("*.create_connection", "/asyncio/", Stalls(Network)),
    ("ClientResponse.start", "/aiohttp/", Stalls(Network)),
    ("*._receive_response_headers", "/httpcore/", Stalls(Network)),
    ("Pool._acquire*", "/asyncpg/", Stalls(Lock)),
    ("Connection.*execute", "/asyncpg/", Stalls(Network)),
    ("*.execute_command", "/redis/", Stalls(Network)),
    ("*WebSocket*.receive*", "", Rest),
    ("*._handle_request", "/aiohttp/", Handler),
    ("*.run_asgi", "/uvicorn/protocols/http/", Handler),
    ("RequestHandler._execute", "/tornado/", Handler),
];

/// Each frame's role, and whether it is the program's own. By its fingerprint.
#[derive(Default)]
pub struct TaskClassifier(HashMap<u64, (Option<Role>, bool)>);

impl TaskClassifier {
    fn traits(&mut self, frame: &SharedFrame) -> (Option<Role>, bool) {
        if self.0.len() > MAX_KNOWN {
            self.0 = HashMap::default();
        }
        let rules = if frame.kind == FrameKind::CPython { ASYNCIO } else { GO };
        *self.0.entry(frame.fingerprint()).or_insert_with(|| (first_match(rules, frame), frame.origin() == Origin::Own))
    }

    /// `frames` are leaf first.
    pub fn judge<'a>(
        &mut self,
        rules: &IdleRules,
        state: TaskState,
        frames: impl Iterator<Item = &'a SharedFrame>,
    ) -> (Reason, HoldsUp) {
        if state.wait == TaskWait::Runnable {
            return (Reason::RunQueue, HoldsUp::Work);
        }
        // What a goroutine's creator was doing says nothing of it.
        let frames = Vec::from_iter(frames.take_while(|frame| &*frame.name != Frame::GOROUTINE));
        let traits = Vec::from_iter(frames.iter().map(|frame| self.traits(frame)));
        let roles = || traits.iter().filter_map(|&(role, _)| role);
        let means = roles().find_map(|role| if let Means(reason) = role { Some(reason) } else { None });
        let stalls = roles().find_map(|role| match role {
            Mutex => Some(Lock),
            Stalls(reason) => Some(reason),
            _ => None,
        });
        let (reason, serves) = (stalls.or(means).unwrap_or(Reason::Other), roles().any(|role| role == Handler));
        let names_any =
            |parts: &[String]| parts.iter().any(|part| frames.iter().any(|frame| frame.name.contains(part)));
        let sends = state.wait == TaskWait::Sending || stalls == Some(Channel);
        let is_request = state.is_short_lived && traits.iter().any(|&(_, is_own)| is_own);
        let holds_up = match reason {
            _ if names_any(&rules.never_functions) => HoldsUp::Work,
            _ if names_any(&rules.functions) || roles().any(|role| role == Rest) => HoldsUp::Nothing,
            // A generator may offer its next value for ever.
            Channel if sends && state.is_long && !serves => HoldsUp::Unknown,
            _ if sends || stalls.is_some() => HoldsUp::Work,
            _ if frames.iter().all(|frame| !frame.has_name()) => HoldsUp::Unknown,
            _ if state.is_long => HoldsUp::Nothing,
            _ if serves => HoldsUp::Work,
            Sleep if is_request => HoldsUp::Work,
            Network if is_request => HoldsUp::Unknown,
            _ => HoldsUp::Nothing,
        };
        (reason, holds_up)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use HoldsUp::{Nothing, Unknown, Work};

    #[test]
    fn a_wait_is_idle_unless_it_is_for_a_lock_or_a_peer_or_within_a_request() {
        const SERVES: &str = "main.order net/http.serverHandler.ServeHTTP";
        for (stack, traits, expected) in [
            ("sync.(*Mutex).lockSlow main.reserve", "long", (Lock, Work)),
            ("runtime.chanrecv main.worker", "", (Channel, Nothing)),
            ("runtime.chanrecv main.watch", "short-lived", (Channel, Nothing)),
            (&format!("runtime.chanrecv {SERVES}"), "", (Channel, Work)),
            (&format!("runtime.chanrecv {SERVES}"), "long", (Channel, Nothing)),
            (&format!("runtime.chanrecv main.worker [goroutine] {SERVES}"), "", (Channel, Nothing)),
            ("runtime.selectgo main.enqueue", "sends", (Channel, Work)),
            ("runtime.chansend main.generate", "sends long", (Channel, Unknown)),
            ("runtime.selectgo net/http.(*persistConn).roundTrip main.fetch", "long", (Network, Work)),
            ("runtime.netpollblock main.serve", "short-lived", (Network, Unknown)),
            ("time.Sleep main.tick", "", (Sleep, Nothing)),
            ("time.Sleep main.retry", "short-lived", (Sleep, Work)),
            ("[lost]", "", (Reason::Other, Unknown)),
        ] {
            let frame =
                |name| SharedFrame::from(Frame { file: Some("a.go".into()), ..Frame::named(name, FrameKind::Go) });
            let wait = if traits.contains("sends") { TaskWait::Sending } else { TaskWait::Parked };
            let state = TaskState { wait, is_long: traits.contains("long"), is_short_lived: traits.contains("short") };
            let (frames, rules) = (Vec::from_iter(stack.split(' ').map(frame)), sojourn_config::Config::default().idle);
            assert_eq!(TaskClassifier::default().judge(&rules, state, frames.iter()), expected, "{stack} {traits}");
        }
    }
}
