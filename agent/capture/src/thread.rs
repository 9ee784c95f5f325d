//! Whom an event is of.

/// One program in one process: the one that had `pid` at `time`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Image {
    pub pid: u32,
    pub time: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Thread {
    pub image: Image,
    pub tid: u32,
    /// Padded with NULs. perf's own samples come without it.
    pub name: Option<[u8; 16]>,
    /// Differs when it has moved to other cgroups. They lack this too.
    pub cgroups: Option<u64>,
}
