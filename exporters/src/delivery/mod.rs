//! Delivery, at least once. Each destination has an [`Outbox`]: a queue on disk, and a task that empties it.
//!
//! Those tasks share one thread of their own, so a dead server delays neither capture nor another destination.

mod answer;
mod courier;
mod grpc;
mod protocol;
mod queue;
mod schedule;
mod transport;

pub use protocol::Protocol;
pub(crate) use protocol::halves;
pub use schedule::Schedule;
pub use transport::Transport;

use crate::files::Error;
use crate::{DataDir, Progress};
use parking_lot::{Mutex, MutexGuard};
use queue::Queue;
use sojourn_model::{State, Status};
use std::sync::{Arc, LazyLock};
use std::{io, time::Duration};
use tokio::runtime::{Builder, Handle};
use tokio::sync::{Notify, watch};

static RUNTIME: LazyLock<io::Result<Handle>> = LazyLock::new(|| {
    let runtime = Builder::new_current_thread().enable_all().thread_name("sojourn-export").build()?;
    let handle = runtime.handle().clone();
    std::thread::Builder::new()
        .name("sojourn-export".into())
        .spawn(move || runtime.block_on(std::future::pending::<()>()))?;
    Ok(handle)
});

/// What the courier is to do.
#[derive(Clone)]
struct SenderSettings {
    /// `None` while nothing is to be sent.
    route: Option<(Arc<Transport>, Schedule)>,
    /// The agent is about to end.
    is_last_call: bool,
}

struct Shared {
    protocol: &'static Protocol,
    /// Held while the disk is used. The progress is apart, so that a slow disk holds up no scrape.
    queue: Mutex<Queue>,
    progress: watch::Sender<Progress>,
    arrivals: Notify,
}

impl Shared {
    fn queue(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock()
    }

    /// Changes the queue, and publishes what that did to it.
    fn change<T>(&self, action: impl FnOnce(&mut Queue) -> T) -> T {
        let mut queue = self.queue();
        let result = action(&mut queue);
        self.progress.send_modify(|progress| queue.report(progress));
        result
    }
}

pub struct Outbox {
    shared: Arc<Shared>,
    orders: watch::Sender<SenderSettings>,
}

impl Outbox {
    /// Takes over what an earlier agent has left, and sends nothing until it has a route. Fails for a queue of another
    /// version.
    pub fn open(protocol: &'static Protocol, data: Arc<DataDir>) -> Result<Self, Error> {
        let runtime = RUNTIME.as_ref().map_err(|error| Error::Unusable(data.path().into(), error.to_string()))?;
        let progress =
            watch::Sender::new(Progress::new(Status::new(protocol.name, State::Ok, "nothing has been sent yet")));
        let queue = Mutex::new(Queue::open(data, protocol.name)?);
        let shared = Arc::new(Shared { protocol, queue, progress, arrivals: Notify::new() });
        shared.change(|_| ());
        let orders = watch::Sender::new(SenderSettings { route: None, is_last_call: false });
        runtime.spawn(courier::run(shared.clone(), orders.subscribe()));
        Ok(Self { shared, orders })
    }

    /// Where all that waits goes from now on. With `None` it stays in the queue.
    pub fn route(&self, route: Option<(Transport, Schedule)>) {
        if let Some((_, schedule)) = &route {
            self.shared.change(|queue| queue.set_bound(schedule.max_bytes));
        }
        self.orders
            .send_modify(|orders| orders.route = route.map(|(transport, schedule)| (transport.into(), schedule)));
    }

    pub fn has_route(&self) -> bool {
        self.orders.borrow().route.is_some()
    }

    /// Adds one window's requests. It waits for the disk, and never for the server.
    pub fn push(&self, bodies: impl IntoIterator<Item = Vec<u8>>) {
        let Some(schedule) = self.orders.borrow().route.as_ref().map(|(_, schedule)| *schedule) else { return };
        let bodies: Vec<_> = bodies.into_iter().collect();
        self.shared.change(|queue| queue.push(bodies, schedule.next_turn()));
        self.shared.arrivals.notify_one();
    }

    pub fn progress(&self) -> Progress {
        if self.has_route() { self.shared.progress.borrow().clone() } else { Progress::off(self.shared.protocol.name) }
    }

    /// Has what is fresh sent at once, as the agent is about to end.
    pub fn last_call(&self) {
        self.orders.send_modify(|orders| orders.is_last_call = true);
    }

    /// Waits until that is sent or has failed, or `time` is up, and says what stays behind.
    pub async fn finish(&self, time: Duration) {
        let _ = tokio::time::timeout(time, self.orders.closed()).await;
        let Progress { status, queued_bytes, disk_problem, .. } = self.progress();
        match disk_problem {
            _ if queued_bytes == 0 => {}
            None => tracing::info!("{}: {queued_bytes} bytes wait on disk for the next start", status.name),
            Some(_) => {
                tracing::warn!("{}: {queued_bytes} bytes were not sent, and those in memory are lost", status.name)
            }
        }
    }
}
