//! Why BPF could not be loaded or used.

use aya::programs::{ProgramError, links::LinkError};
use aya::{BtfError, EbpfError, maps::MapError};
use std::io;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("reading the kernel's BTF failed")]
    Btf(#[from] BtfError),
    #[error("loading BPF failed")]
    Load(#[from] EbpfError),
    #[error("loading the BPF program {0} failed")]
    Program(&'static str, #[source] ProgramError),
    #[error("using a BPF map failed")]
    Map(#[from] MapError),
    #[error("starting the BPF task iterator failed")]
    Iterator(#[from] LinkError),
    #[error("reading from the kernel failed")]
    Io(#[from] io::Error),
    #[error("the BPF object lacks {0}")]
    Missing(&'static str),
    #[error("the kernel has neither the sched_exit_tp tracepoint nor a kprobe on finish_task_switch")]
    NoResumeHook,
}
