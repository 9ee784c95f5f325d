//! Empties one queue: what goes next, and what each answer means for it.

use super::answer::{Obstacle, Outcome};
use super::{Schedule, SenderSettings, Shared, Transport, queue::Key};
use bytes::Bytes;
use sojourn_model::{State, Status};
use std::time::{Duration, Instant};
use std::{collections::BTreeMap, sync::Arc};
use tokio::sync::watch;

const FIRST_PAUSE: Duration = Duration::from_millis(500);
/// After a refusal that takes an operator to mend.
const FIRST_PAUSE_FOR_SETUP: Duration = Duration::from_secs(8);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(3600);
/// How long a server's refusal changes the shape of later requests.
const LIMIT_MEMORY: Duration = Duration::from_secs(3600);
/// A request is given up after so many server errors, if others succeeded between each and the next.
const MAX_SERVER_ERRORS: u32 = 10;
/// Of the requests that have had one, so many of the newest are remembered.
const MAX_SUSPECTS: usize = 1024;

/// The requests that may be the cause of the server's errors, each with their number and the successes before the last.
#[derive(Default)]
struct Suspects(BTreeMap<Key, (u32, u64)>);

impl Suspects {
    /// Notes an error, and gives whether the request is to blame.
    fn blame(&mut self, key: Key, successes: u64) -> bool {
        if self.0.len() >= MAX_SUSPECTS && !self.0.contains_key(&key) {
            self.0.pop_first();
        }
        let (errors, before) = self.0.entry(key).or_insert((1, successes));
        *errors += u32::from(std::mem::replace(before, successes) < successes);
        *errors >= MAX_SERVER_ERRORS
    }
}

struct Courier {
    shared: Arc<Shared>,
    /// The next pause after a failure, before jitter.
    pause: Duration,
    /// Nothing is sent before this. With whether the server has asked for that.
    retry_at: Option<(Instant, bool)>,
    /// Where the backlog goes on, so that a request that always fails holds up no other.
    cursor: Key,
    /// The backlog's window that is being sent, and when the next may follow.
    paced: Option<(u64, Instant)>,
    /// The smallest size that the server has refused, and when.
    too_large: Option<(usize, Instant)>,
    series_limited_at: Option<Instant>,
    suspects: Suspects,
}

pub(super) async fn run(shared: Arc<Shared>, mut orders: watch::Receiver<SenderSettings>) {
    let (retry_at, cursor, paced, too_large, series_limited_at, suspects) = Default::default();
    let mut courier = Courier {
        shared: shared.clone(),
        pause: FIRST_PAUSE,
        retry_at,
        cursor,
        paced,
        too_large,
        series_limited_at,
        suspects,
    };
    loop {
        let SenderSettings { route, is_last_call } = orders.borrow_and_update().clone();
        let next = route.and_then(|(transport, schedule)| Some((courier.next(is_last_call)?, transport, schedule)));
        let wake = match next {
            Some(((key, due), transport, schedule)) if due.is_none_or(|due| due <= Instant::now()) => {
                if !courier.deliver(key, &transport, &schedule).await && is_last_call {
                    return;
                }
                // Work that needs no server mustn't keep the thread from the other destinations.
                tokio::task::yield_now().await;
                continue;
            }
            _ if is_last_call => return,
            Some(((_, due), ..)) => due,
            None => None,
        };
        tokio::select! {
            () = shared.arrivals.notified() => {}
            () = tokio::time::sleep_until(wake.unwrap_or_else(Instant::now).into()), if wake.is_some() => {}
            changed = orders.changed() => match changed {
                Err(_) => return,
                Ok(()) if orders.borrow().is_last_call => {}
                // What the old server has taught us may not hold for a new one.
                Ok(()) => (courier.retry_at, courier.too_large, courier.paced) = Default::default(),
            },
        }
    }
}

impl Courier {
    /// The request that is next, with the time before which it must wait.
    fn next(&self, is_last_call: bool) -> Option<(Key, Option<Instant>)> {
        let mut queue = self.shared.queue();
        let is_failing = self.retry_at.is_some();
        if is_failing {
            queue.keep_fresh(1);
        }
        let not_before = self.retry_at.filter(|&(_, was_asked)| was_asked || !is_last_call).map(|(time, _)| time);
        let fresh = queue.next_fresh().map(|(key, turn)| (key, (!is_last_call).then_some(turn).max(not_before)));
        let old = queue.next_old(self.cursor).filter(|_| !is_last_call && (!is_failing || fresh.is_none()));
        let old = old.map(|key| {
            (key, self.paced.filter(|&(window, _)| window != key.window).map(|(_, time)| time).max(not_before))
        });
        let now = Some(Instant::now());
        // Of two that are due, the first.
        fresh.into_iter().chain(old).min_by_key(|&(_, due)| due.max(now))
    }

    /// The smaller requests that stand for this one, if the server's earlier answers call for them.
    fn parts(&self, body: &Bytes) -> Option<Vec<Vec<u8>>> {
        let protocol = self.shared.protocol;
        let is_limited = self.series_limited_at.is_some_and(|time| time.elapsed() < LIMIT_MEMORY);
        let is_too_large =
            self.too_large.is_some_and(|(bytes, time)| body.len() >= bytes && time.elapsed() < LIMIT_MEMORY);
        let separate = is_limited.then(|| (protocol.separate)(body)).flatten();
        separate.or_else(|| is_too_large.then(|| (protocol.halve)(body)).flatten())
    }

    /// Gives false if the request must be sent again later.
    async fn deliver(&mut self, key: Key, transport: &Transport, schedule: &Schedule) -> bool {
        let shared = self.shared.clone();
        let body = match shared.change(|queue| queue.read(key)) {
            Ok(Some(body)) => body,
            Ok(None) => return true,
            Err(shortage) => {
                self.try_again(Status::new(shared.protocol.name, State::Failed, shortage.in_general()), None);
                return false;
            }
        };
        if let Some(parts) = self.parts(&body) {
            shared.change(|queue| queue.replace(key, parts));
            return true;
        }
        let is_old = shared.queue().next_fresh().is_none_or(|(fresh, _)| fresh != key);
        let (name, started) = (shared.protocol.name, Instant::now());
        let (counter, status): (fn(&mut crate::Progress) -> &mut u64, _) = match transport.send(body.clone()).await {
            Outcome::Accepted(status) => (|it| &mut it.succeeded, status),
            Outcome::Refused(status) => (|it| &mut it.rejected, status),
            Outcome::TooLarge(reason) => match (shared.protocol.halve)(&body) {
                Some(halves) => {
                    self.too_large = Some((body.len(), started));
                    shared.change(|queue| queue.replace(key, halves));
                    shared.progress.send_modify(|progress| progress.split += 1);
                    return true;
                }
                None => (
                    |it| &mut it.rejected,
                    Status::new(
                        name,
                        State::Failed,
                        format!("{reason}; the request can't be split further, and is dropped"),
                    ),
                ),
            },
            Outcome::TryAgain { status, obstacle: Obstacle::ServerError, .. }
                if self.suspects.blame(key, shared.progress.borrow().succeeded) =>
            {
                let reason = format!("{}; the server accepts other requests, so this one is dropped", status.reason);
                (|it| &mut it.rejected, Status { reason, ..status })
            }
            Outcome::TryAgain { status, obstacle, after } => {
                match obstacle {
                    Obstacle::SeriesLimited => self.series_limited_at = Some(started),
                    Obstacle::Setup => self.pause = self.pause.max(FIRST_PAUSE_FOR_SETUP),
                    Obstacle::Unavailable | Obstacle::ServerError => {}
                }
                self.cursor = if is_old { Key { number: key.number + 1, ..key } } else { self.cursor };
                self.try_again(status, after);
                return false;
            }
        };
        (self.retry_at, self.pause) = (None, FIRST_PAUSE);
        if is_old {
            (self.cursor, self.paced) = (key, Some((key.window, started + schedule.pace)));
        }
        shared.progress.send_modify(|progress| {
            *counter(progress) += 1;
            progress.set_status(status);
        });
        shared.change(|queue| queue.remove(key));
        true
    }

    fn try_again(&mut self, status: Status, after: Option<Duration>) {
        self.back_off(after);
        let status =
            Status { reason: format!("{}; the data stays queued, and will be sent again", status.reason), ..status };
        self.shared.progress.send_modify(|progress| {
            progress.retried += 1;
            progress.set_status(status);
        });
    }

    /// Jitter keeps a fleet from returning all at once, also when all were told the same time.
    fn back_off(&mut self, asked: Option<Duration>) {
        let pause = match asked {
            Some(asked) => asked.clamp(FIRST_PAUSE, LONGEST_RETRY_AFTER).mul_f64(1.0 + fastrand::f64() / 5.0),
            None => self.pause.mul_f64(0.5 + fastrand::f64() / 2.0),
        };
        self.retry_at = Some((Instant::now() + pause, asked.is_some()));
        self.pause = (self.pause * 2).min(LONGEST_PAUSE);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_is_to_blame_for_server_errors_only_if_others_succeed_meanwhile() {
        let (mut suspects, key) = (Suspects::default(), Key::default());
        assert!(!(0..1000).any(|_| suspects.blame(key, 7)));
        assert_eq!((8..100).position(|successes| suspects.blame(key, successes)), Some(8));
    }
}
