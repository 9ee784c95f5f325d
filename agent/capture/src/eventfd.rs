//! Wakes a thread that waits in `poll`.

use rustix::event::{EventfdFlags, eventfd};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::{io, sync::Arc};

/// Nobody reads it, so wait for its edge unless one signal is to last.
#[derive(Clone)]
pub struct EventFd(Arc<OwnedFd>);

impl EventFd {
    pub fn new() -> io::Result<Self> {
        Ok(Self(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?.into()))
    }

    pub fn signal(&self) {
        // This fails only once its count has reached 2^64.
        let _ = rustix::io::write(self, &1u64.to_ne_bytes());
    }
}

impl AsFd for EventFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
