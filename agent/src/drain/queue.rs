//! The queue from the drain thread to the aggregator. It is bounded in bytes.

use parking_lot::{Condvar, Mutex};
use sojourn_capture::{Event, EventFd, EventTotal, SiteId};
use sojourn_model::{ProfileKind, Shed, Window};
use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::Duration;

/// Events are sent once they hold so much, or at the end of a round.
const BATCH_BYTES: usize = 1 << 20;

pub enum Message {
    Events {
        events: Vec<Event>,
        bytes: usize,
        /// On the last batch of a round: all events up to this time have been sent.
        horizon: Option<u64>,
    },
    /// A window's totals have been sent. Read the stacks of its open waits, and then drop the sender.
    ReadSleepers(mpsc::Sender<()>),
    Close(Box<WindowEnd>),
    /// The stacks of waits are shed from now on, also in the open window.
    ShedWaitStacks,
}

/// What capture knows of a window that ends.
#[derive(Default)]
pub struct WindowEnd {
    /// With its time, its empty profiles and the kernel's losses.
    pub window: Window,
    /// One for each sampled event.
    pub events: Vec<(ProfileKind, EventTotal)>,
    pub site_nanos: HashMap<SiteId, u64>,
    /// From the events' clock to Unix time.
    pub clock_offset: u64,
    /// What is shed in the next window.
    pub next_shed: Shed,
    pub fate: Fate,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Fate {
    #[default]
    Delivered,
    /// It is delivered, and none follows.
    Last,
    /// It is delivered, and the next one is another agent's.
    HandedOver,
    /// The agent that this one replaces has covered its time.
    Discarded,
}

#[derive(Default)]
struct Load {
    queued: usize,
    /// What the aggregator has taken, and has yet to unwind.
    unwinding: usize,
    is_closed: bool,
}

struct Shared {
    capacity: usize,
    load: Mutex<Load>,
    has_room: Condvar,
    /// The longest time between two rounds that the aggregator asks for, in milliseconds.
    drain_interval: AtomicU64,
    unwinding_nanos: AtomicU64,
    living_processes: AtomicU64,
    wakeup: EventFd,
}

pub struct Producer {
    messages: mpsc::Sender<Message>,
    shared: Arc<Shared>,
    batch: Vec<Event>,
    batch_bytes: usize,
}

pub struct Consumer {
    messages: mpsc::Receiver<Message>,
    shared: Arc<Shared>,
}

/// `wakeup` is signalled when the drain interval gets shorter.
pub fn bounded(capacity: usize, wakeup: EventFd) -> (Producer, Consumer) {
    let (load, has_room, unwinding_nanos, living_processes) = Default::default();
    let shared = Arc::new(Shared {
        capacity,
        load,
        has_room,
        drain_interval: u64::MAX.into(),
        unwinding_nanos,
        living_processes,
        wakeup,
    });
    let (sender, messages) = mpsc::channel();
    (
        Producer { messages: sender, shared: shared.clone(), batch: Vec::new(), batch_bytes: 0 },
        Consumer { messages, shared },
    )
}

impl Producer {
    /// Waits while the queue is full. The rings then fill, and the kernel counts what they lose.
    pub fn push(&mut self, event: Event) {
        self.batch_bytes += event.bytes();
        self.batch.push(event);
        if self.batch_bytes >= BATCH_BYTES {
            self.flush(None);
        }
    }

    fn flush(&mut self, horizon: Option<u64>) {
        let (events, bytes) = (std::mem::take(&mut self.batch), std::mem::take(&mut self.batch_bytes));
        let (mut load, capacity) = (self.shared.load.lock(), self.shared.capacity);
        self.shared.has_room.wait_while(&mut load, |it| it.queued + it.unwinding >= capacity && !it.is_closed);
        load.queued += bytes;
        drop(load);
        let _if_closed = self.messages.send(Message::Events { events, bytes, horizon });
    }

    /// All events up to `horizon` have been pushed.
    pub fn end_round(&mut self, horizon: u64) {
        if !self.batch.is_empty() || self.drain_interval().is_some() {
            self.flush(Some(horizon));
        }
    }

    pub fn send(&mut self, message: Message) {
        if !self.batch.is_empty() {
            self.flush(None);
        }
        let _if_closed = self.messages.send(message);
    }

    /// Whether the aggregator is gone.
    pub fn is_closed(&self) -> bool {
        self.shared.load.lock().is_closed
    }

    pub fn drain_interval(&self) -> Option<Duration> {
        Some(self.shared.drain_interval.load(Relaxed)).filter(|&it| it < u64::MAX).map(Duration::from_millis)
    }

    pub fn living_processes(&self) -> u64 {
        self.shared.living_processes.load(Relaxed)
    }

    /// The CPU time that events have taken since the last call.
    pub fn take_unwinding_nanos(&self) -> u64 {
        self.shared.unwinding_nanos.swap(0, Relaxed)
    }
}

impl Consumer {
    pub fn receive(&self, timeout: Option<Duration>) -> Result<Message, mpsc::RecvTimeoutError> {
        self.messages.recv_timeout(timeout.unwrap_or(Duration::MAX))
    }

    /// Batches of `taken` bytes have left the queue, and stacks of `unwinding` bytes in all wait for a worker.
    pub fn release(&self, taken: usize, unwinding: usize) {
        let mut load = self.shared.load.lock();
        (load.queued, load.unwinding) = (load.queued - taken, unwinding);
        self.shared.has_room.notify_one();
    }

    pub fn is_half_full(&self) -> bool {
        let load = self.shared.load.lock();
        load.queued + load.unwinding >= self.shared.capacity / 2
    }

    pub fn set_drain_interval(&self, interval: Option<Duration>) {
        let millis = interval.map_or(u64::MAX, |interval| interval.as_millis() as u64);
        if self.shared.drain_interval.swap(millis, Relaxed) > millis {
            self.shared.wakeup.signal();
        }
    }

    pub fn set_living_processes(&self, count: usize) {
        self.shared.living_processes.store(count as u64, Relaxed);
    }

    pub fn charge_unwinding(&self, nanos: u64) {
        self.shared.unwinding_nanos.fetch_add(nanos, Relaxed);
    }
}

impl Drop for Consumer {
    fn drop(&mut self) {
        self.shared.load.lock().is_closed = true;
        self.shared.has_room.notify_one();
        self.shared.wakeup.signal();
    }
}
