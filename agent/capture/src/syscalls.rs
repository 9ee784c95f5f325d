//! What we know of each system call: its name, and what a thread that blocks in it waits for.

use sojourn_abi::*;
use sojourn_model::{Awaited, Reason, Wait};
use std::borrow::Cow;
// x86-64 has every call that arm64 has, so the tables here go by its names.
use syscalls::{Errno, x86_64::Sysno};

fn native(number: usize) -> Option<Sysno> {
    match syscalls::Sysno::new(number)?.name() {
        "fstatat" => Some(Sysno::newfstatat),
        name => name.parse().ok(),
    }
}

/// The native call that waits as this one of i386 does, and has its descriptor or path in the same argument.
fn like_i386(number: usize) -> Option<Sysno> {
    match syscalls::x86::Sysno::new(number)?.name() {
        "_newselect" => Some(Sysno::select),
        "fstatat64" => Some(Sysno::newfstatat),
        "mmap2" => Some(Sysno::mmap),
        "sigsuspend" => Some(Sysno::rt_sigsuspend),
        "waitpid" => Some(Sysno::wait4),
        name => ["", "_time64", "64", "32"].iter().find_map(|suffix| name.strip_suffix(suffix)?.parse().ok()),
    }
}

/// A number without a name is shown as a number, and another ABI's calls never get the native names.
pub fn name(abi: u32, number: u16) -> Cow<'static, str> {
    let known = usize::from(number) < MAX_SYSCALL;
    match (abi, native(number.into())) {
        (ABI_NATIVE, Some(call)) => call.name().into(),
        (ABI_NATIVE, None) if known => format!("syscall_{number}").into(),
        (ABI_NATIVE, None) => "unknown".into(),
        _ if known => format!("compat_{number}").into(),
        _ => "compat_unknown".into(),
    }
}

/// `None` for a call that succeeded.
pub fn errno_name(errno: u16) -> Option<Cow<'static, str>> {
    (errno != 0).then(|| Errno::new(errno.into()).name().map_or_else(|| format!("errno_{errno}").into(), Cow::from))
}

/// What one call adds to the kernel's count of a thread's reads and writes.
pub fn transfers(name: &str) -> u64 {
    use Sysno::*;
    match name.parse() {
        Ok(read | readv | pread64 | preadv | preadv2 | write | writev | pwrite64 | pwritev | pwritev2) => 1,
        Ok(sendfile | copy_file_range) => 2,
        _ => 0,
    }
}

/// What a thread that blocks in the call waits for, and where the call names its file or socket.
fn facts(call: Sysno) -> (u8, u8) {
    use Sysno::*;
    match call {
        nanosleep | clock_nanosleep => (WAIT_SLEEP, SUBJECT_NONE),
        futex => (WAIT_BY_FUTEX, SUBJECT_NONE),
        futex_wait | futex_waitv | semop | semtimedop => (WAIT_LOCK, SUBJECT_NONE),
        // For the lock on the address space.
        mmap | munmap | mprotect | mremap | madvise | brk => (WAIT_LOCK, SUBJECT_NONE),
        flock | fcntl => (WAIT_LOCK, SUBJECT_DESCRIPTOR),
        fsync | fdatasync | syncfs | sync_file_range | fallocate | ftruncate => (WAIT_DISK, SUBJECT_DESCRIPTOR),
        sync | msync | io_submit | io_getevents | io_pgetevents => (WAIT_DISK, SUBJECT_NONE),
        open | creat | stat | lstat | access | readlink | rename | link | unlink | mkdir | rmdir | truncate | chmod
        | chown | statfs | execve => (WAIT_BY_PATH, SUBJECT_FIRST_PATH),
        openat | openat2 | newfstatat | statx | faccessat | faccessat2 | readlinkat | renameat | renameat2 | linkat
        | unlinkat | mkdirat | fchmodat | fchownat | utimensat => (WAIT_BY_PATH, SUBJECT_SECOND_PATH),
        accept | accept4 => (WAIT_ACCEPT, SUBJECT_DESCRIPTOR),
        poll | ppoll => (WAIT_BY_POLL, SUBJECT_NONE),
        select | pselect6 => (WAIT_POLL, SUBJECT_NONE),
        epoll_wait | epoll_pwait | epoll_pwait2 => (WAIT_EVENT_LOOP, SUBJECT_NONE),
        io_uring_enter => (WAIT_IN_IO_URING, SUBJECT_NONE),
        msgsnd | msgrcv | mq_timedsend | mq_timedreceive => (WAIT_PIPE, SUBJECT_NONE),
        wait4 | waitid | vfork | clone | clone3 => (WAIT_CHILD, SUBJECT_NONE),
        pause | rt_sigsuspend | rt_sigtimedwait => (WAIT_PARKED, SUBJECT_NONE),
        read | readv | pread64 | preadv | preadv2 | recvfrom | recvmsg | recvmmsg | splice | tee | vmsplice
        | copy_file_range | getdents | getdents64 | fstat => (WAIT_BY_FILE, SUBJECT_DESCRIPTOR),
        write | writev | pwrite64 | pwritev | pwritev2 | sendfile | connect | sendto | sendmsg | sendmmsg => {
            (WAIT_BY_OUTPUT, SUBJECT_DESCRIPTOR)
        }
        ioctl => (WAIT_OTHER, SUBJECT_DESCRIPTOR),
        restart_syscall => (WAIT_AS_BEFORE, SUBJECT_NONE),
        _ => (WAIT_OTHER, SUBJECT_NONE),
    }
}

fn facts_of_row(row: usize) -> (u8, u8) {
    let call = match row.checked_sub(MAX_SYSCALL) {
        None => native(row),
        // It stands for all calls on sockets, whose arguments then lie in memory.
        Some(number) if number == syscalls::x86::Sysno::socketcall as usize => return (WAIT_NETWORK, SUBJECT_NONE),
        Some(number) => like_i386(number),
    };
    call.map_or((WAIT_OTHER, SUBJECT_NONE), facts)
}

pub fn wait_table() -> [u8; SYSCALL_ROWS] {
    std::array::from_fn(|row| facts_of_row(row).0)
}

pub fn subject_table() -> [u8; SYSCALL_ROWS] {
    std::array::from_fn(|row| facts_of_row(row).1)
}

pub fn wait(kind: usize) -> Wait {
    let (reason, idle) = match u8::try_from(kind).unwrap_or(WAIT_OTHER) {
        WAIT_RUNQUEUE => (Reason::RunQueue, false),
        WAIT_THROTTLED => (Reason::Throttled, false),
        WAIT_SLEEP => (Reason::Sleep, false),
        WAIT_NOTIFICATION => (Reason::Lock, true),
        WAIT_LOCK => (Reason::Lock, false),
        WAIT_DISK => (Reason::Disk, false),
        WAIT_NETWORK => (Reason::Network, false),
        WAIT_ACCEPT => (Reason::Network, true),
        WAIT_POLL => (Reason::Poll, false),
        WAIT_EVENT_LOOP => (Reason::Poll, true),
        WAIT_PIPE => (Reason::Pipe, false),
        WAIT_CHILD => (Reason::Child, false),
        WAIT_FAULT => (Reason::Fault, false),
        WAIT_PARKED => (Reason::Other, true),
        _ => (Reason::Other, false),
    };
    Wait { reason, idle }
}

pub fn awaited(number: u8) -> Awaited {
    match number {
        AWAITS_REQUEST => Awaited::Request,
        AWAITS_REPLY => Awaited::Reply,
        AWAITS_STREAM => Awaited::Stream,
        AWAITS_ROOM => Awaited::Room,
        _ => Awaited::Unknown,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_that_we_cannot_name_gets_no_other_calls_name() {
        assert_eq!(name(ABI_NATIVE, libc::SYS_openat as u16), "openat");
        assert_eq!(name(ABI_COMPAT, 20), "compat_20");
        assert_eq!(name(ABI_NATIVE, 1000), "syscall_1000");
        assert_eq!(name(ABI_NATIVE, MAX_SYSCALL as u16), "unknown");
        assert_eq!([2, 512, 4000].map(|errno| errno_name(errno).unwrap()), ["ENOENT", "ERESTARTSYS", "errno_4000"]);
    }
}
