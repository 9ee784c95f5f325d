//! What a failed system call means.

/// Programs that work well get these all the time: to try again, an interruption, a timeout, or to restart the call.
pub fn is_routine(errno: &str) -> bool {
    matches!(errno, "EAGAIN" | "EWOULDBLOCK" | "EINTR" | "ETIMEDOUT" | "ETIME" | "EINPROGRESS" | "ECHILD")
        || errno.starts_with("ERESTART")
}

/// These also answer a question, such as whether a file exists, so only a flood of them is a fault.
pub fn is_answer(errno: &str) -> bool {
    #[rustfmt::skip]
    const ANSWERS: [&str; 14] = [
        "ENOENT", "EEXIST", "ENOTDIR", "EISDIR", "ENODATA", "EINVAL", "ENOTTY", "ESPIPE", "ENOSYS", "EOPNOTSUPP",
        "ESRCH", "ENOTCONN", "ENXIO", "EPERM",
    ];
    ANSWERS.contains(&errno)
}
