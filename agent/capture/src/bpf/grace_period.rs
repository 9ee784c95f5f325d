//! Waits for the BPF programs that run now to end, on a thread of its own, so that the rings can be drained meanwhile.

use rustix::thread::{MembarrierCommand, membarrier};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::{io, thread, time::Duration};

pub struct GracePeriod {
    start: mpsc::Sender<()>,
    ended: mpsc::Receiver<()>,
}

impl GracePeriod {
    pub fn new() -> io::Result<Self> {
        let ((start, started), (end, ended)) = (mpsc::channel(), mpsc::channel());
        thread::Builder::new().name("sojourn-rcu".into()).spawn(move || {
            started.iter().try_for_each(|()| {
                // Programs run as RCU readers. nohz_full kernels refuse this call.
                if membarrier(MembarrierCommand::Global).is_err() {
                    thread::sleep(Duration::from_millis(20));
                }
                end.send(())
            })
        })?;
        Ok(Self { start, ended })
    }

    pub fn start(&self) {
        // The thread ends only with `self`.
        let _ = self.start.send(());
    }

    pub fn ends_within(&self, timeout: Duration) -> bool {
        self.ended.recv_timeout(timeout) != Err(RecvTimeoutError::Timeout)
    }
}
