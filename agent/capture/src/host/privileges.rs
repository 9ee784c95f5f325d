//! Gives up `CAP_SYS_ADMIN`. Capabilities belong to threads, so a signal has each thread give up its own.
#![allow(unsafe_code, reason = "only a signal makes another thread run a system call")]

use rustix::thread::{self, CapabilitySet};
use std::time::{Duration, Instant};
use std::{fs, io};

const ADMIN: CapabilitySet = CapabilitySet::SYS_ADMIN;
/// A thread that hangs in the kernel runs no handler.
const TIMEOUT: Duration = Duration::from_secs(5);

/// It makes only system calls, and those without the C library, so it leaves `errno` alone.
extern "C" fn drop_on_this_thread(_signal: libc::c_int) {
    // That takes CAP_SETPCAP. Without it, the next call keeps an `exec` from regaining the capability.
    let _ = thread::remove_capability_from_bounding_set(ADMIN);
    if let (Ok(()), Ok(mut sets)) = (thread::set_no_new_privs(true), thread::capabilities(None)) {
        [&mut sets.effective, &mut sets.permitted, &mut sets.inheritable].into_iter().for_each(|set| set.remove(ADMIN));
        let _checked_by_the_caller = thread::set_capabilities(None, sets);
    }
}

fn threads_with_it() -> io::Result<Vec<libc::pid_t>> {
    let tids = fs::read_dir("/proc/self/task")?.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    let has_it = |&tid: &libc::pid_t| {
        thread::capabilities(thread::Pid::from_raw(tid)).is_ok_and(|sets| sets.permitted.contains(ADMIN))
    };
    Ok(tids.filter(has_it).collect())
}

/// For all threads, and for good. Gives whether any had it.
pub fn drop_sys_admin() -> io::Result<bool> {
    let (signal, start, mut had_it) = (libc::SIGRTMIN(), Instant::now(), false);
    // SAFETY: zeros are a valid `sigaction`, the handler is async-signal-safe, and nothing else here uses this signal.
    let result = unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = drop_on_this_thread as extern "C" fn(libc::c_int) as usize;
        action.sa_flags = libc::SA_RESTART;
        libc::sigaction(signal, &action, std::ptr::null_mut())
    };
    if result != 0 {
        return Err(io::Error::last_os_error());
    }
    // A thread may start another just before it ends or takes the signal, so one clean look isn't enough.
    let mut clean_looks = 0;
    while clean_looks < 2 {
        let tids = threads_with_it()?;
        (clean_looks, had_it) = if tids.is_empty() { (clean_looks + 1, had_it) } else { (0, true) };
        if !tids.is_empty() && start.elapsed() > TIMEOUT {
            return Err(io::Error::other(format!("the threads {tids:?} still have the capability")));
        }
        for tid in tids {
            // SAFETY: the call takes only numbers, and reaches only threads of this process.
            unsafe { libc::syscall(libc::SYS_tgkill, std::process::id(), tid, signal) };
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    Ok(had_it)
}
