//! Bounded reads of `/proc/PID`. The `procfs` crate isn't used here, as it refuses names that aren't UTF-8.

use crate::cgroup::{self, Placement};
use crate::{Memory, command::CommandLine, environment::Service, maps::Maps};
use sojourn_model::text;
use std::{fs, io::Read, ops::Range, os::unix::ffi::OsStrExt, sync::Arc, time::Duration};

const MAX_ENVIRON_BYTES: u64 = 2 << 20;
const MAX_CGROUP_BYTES: u64 = 64 << 10;
/// A class path can come before the main class.
const MAX_COMMAND_BYTES: u64 = 256 << 10;
/// How many forks may lie between a worker and its server.
const MAX_FORKS: usize = 4;

fn read(pid: u32, name: &str, limit: u64) -> Option<Vec<u8>> {
    let mut bytes = Vec::with_capacity(4096);
    fs::File::open(format!("/proc/{pid}/{name}")).ok()?.take(limit).read_to_end(&mut bytes).ok()?;
    Some(bytes)
}

pub(crate) struct Stat {
    name: Arc<str>,
    is_zombie: bool,
    is_exiting: bool,
    is_kernel: bool,
    /// Its parent, if it has not run `exec` since it was forked.
    forked_from: Option<u32>,
    threads: u64,
    /// False early in an `exec`, and when we may not look.
    has_environment: bool,
    /// Where the kernel loaded the program's code.
    code: Range<u64>,
}

impl Stat {
    fn read(pid: u32) -> Option<Self> {
        Self::parse(&read(pid, "stat", 4096)?)
    }

    pub fn parse(bytes: &[u8]) -> Option<Self> {
        const PF_EXITING: u64 = 0x4;
        const PF_FORKNOEXEC: u64 = 0x40;
        const PF_KTHREAD: u64 = 0x20_0000;
        // The name may hold parentheses itself.
        let (open, close) =
            (bytes.iter().position(|&byte| byte == b'(')?, bytes.iter().rposition(|&byte| byte == b')')?);
        let fields: Vec<&str> = str::from_utf8(&bytes[close + 1..]).ok()?.split_ascii_whitespace().collect();
        // Numbered as in proc(5).
        let number = |field: usize| fields.get(field - 3)?.parse::<u64>().ok();
        Some(Self {
            name: text::clean(bytes.get(open + 1..close)?, text::MAX_LABEL),
            is_zombie: matches!(*fields.first()?, "Z" | "X"),
            is_exiting: number(9)? & PF_EXITING != 0,
            is_kernel: number(9)? & PF_KTHREAD != 0,
            forked_from: (number(9)? & PF_FORKNOEXEC != 0).then_some(number(4)? as u32),
            threads: number(20)?,
            has_environment: number(51)? != 0,
            code: number(26)?..number(27)?,
        })
    }
}

/// Whether any thread of the process still runs.
pub fn is_alive(pid: u32) -> bool {
    Stat::read(pid).is_some_and(|stat| !stat.is_zombie || stat.threads > 1)
}

pub(crate) fn thread_name(pid: u32, tid: u32) -> Option<Arc<str>> {
    let name = read(pid, &format!("task/{tid}/comm"), 256)?;
    Some(text::clean(name.strip_suffix(b"\n").unwrap_or(&name), text::MAX_LABEL))
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Executable {
    pub name: Arc<str>,
    pub path: Arc<str>,
}

impl Executable {
    pub fn at(path: &[u8]) -> Self {
        let path = path.strip_suffix(b" (deleted)").unwrap_or(path);
        let name = text::file_name(path);
        Self { name: text::clean(name, text::MAX_LABEL), path: text::clean(path, text::MAX_NAME) }
    }
}

fn executable(pid: u32) -> Option<Executable> {
    fs::read_link(format!("/proc/{pid}/exe")).ok().map(|path| Executable::at(path.as_os_str().as_bytes()))
}

/// The path that was given to `exec`.
fn started_as(pid: u32) -> Option<Vec<u8>> {
    let vector = read(pid, "auxv", 4096)?;
    let mut entries = vector.as_chunks::<16>().0.iter().map(|&entry| bytemuck::cast::<_, [u64; 2]>(entry));
    let [_, address] = entries.find(|&[key, _]| key == libc::AT_EXECFN)?;
    Memory::of(pid).string(address, libc::PATH_MAX as usize)
}

/// What a process's command line tells.
#[derive(Default)]
pub(crate) struct Command {
    pub name: Option<Arc<str>>,
    /// What the kernel named the process at its `exec`.
    pub first_thread_name: Option<Arc<str>>,
    pub is_worker: bool,
    /// A title may have taken the place of its environment too.
    pub is_overwritten: bool,
    /// With a title: the process that it was forked from, if that runs the same program.
    pub server: Option<u32>,
}

impl Command {
    fn read(pid: u32) -> Option<Self> {
        let arguments = read(pid, "cmdline", MAX_COMMAND_BYTES).filter(|bytes| !bytes.is_empty())?;
        let folder = fs::read_link(format!("/proc/{pid}/cwd")).unwrap_or_default();
        let started_as = &started_as(pid).unwrap_or_default();
        let line = CommandLine { arguments: &arguments, started_as, folder: folder.as_os_str().as_bytes() };
        let file = text::file_name(started_as);
        let first_thread_name = (!file.is_empty()).then(|| text::clean(&file[..file.len().min(15)], text::MAX_LABEL));
        Some(Self {
            name: line.name(),
            first_thread_name,
            is_worker: line.is_worker(),
            is_overwritten: line.is_overwritten(),
            server: None,
        })
    }

    /// A worker whose fork we missed still has its server's name, whatever title it has given itself.
    fn read_with_server(pid: u32) -> Option<Self> {
        let own = Self::read(pid)?;
        let parent = |&pid: &u32| Stat::read(pid)?.forked_from.filter(|&parent| executable(parent) == executable(pid));
        let forks = std::iter::successors(own.is_overwritten.then_some(pid), parent);
        let server = forks.skip(1).take(MAX_FORKS).last();
        Some(Self { name: server.and_then(|server| Self::read(server)?.name).or(own.name), server, ..own })
    }
}

/// What surrounds a process, and passes to its children.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Surroundings {
    pub placement: Placement,
    pub cgroup_paths: Arc<str>,
    pub service: Service,
}

/// What could be read of them while the process lived.
#[derive(Default)]
pub(crate) struct Reading {
    /// With the paths of its cgroups.
    pub placement: Option<(Placement, Arc<str>)>,
    pub service: Option<Service>,
    pub command: Option<Command>,
    /// Its `exec` had yet to set the environment up.
    pub is_early: bool,
}

impl Reading {
    pub fn take(pid: u32, with_environment: bool) -> Self {
        // The kernel announces an exec before it has set the environment up.
        let environ = (0..3).take_while(|_| with_environment).find_map(|_| {
            let Some(environ) = read(pid, "environ", MAX_ENVIRON_BYTES) else { return Some(None) };
            let is_early =
                environ.is_empty() && Stat::read(pid).is_some_and(|stat| !stat.has_environment && !stat.is_exiting);
            if is_early {
                std::thread::sleep(Duration::from_millis(1));
            }
            (!is_early).then_some(Some(environ))
        });
        let command = environ.as_ref().and_then(|_| Command::read_with_server(pid));
        let cgroups = read(pid, "cgroup", MAX_CGROUP_BYTES).map(crate::viewpoint::widen);
        // An exiting task shows no environment, and the root cgroup on v1. Neither is true of its life.
        let lived = Stat::read(pid).is_some_and(|stat| !stat.is_exiting);
        Self {
            is_early: with_environment && environ.is_none(),
            command,
            placement: cgroups.filter(|_| lived).map(|file| (Placement::parse(&file), cgroup::paths(&file))),
            service: environ.flatten().filter(|bytes| lived || !bytes.is_empty()).map(|bytes| Service::parse(&bytes)),
        }
    }
}

/// All that `/proc` tells of a process whose history we missed.
pub(crate) struct Survey {
    pub name: Arc<str>,
    pub is_kernel: bool,
    pub executable: Option<Executable>,
    pub maps: Maps,
    pub reading: Reading,
}

impl Survey {
    pub fn take(pid: u32) -> Option<Self> {
        let Stat { name, is_kernel, is_zombie, code, .. } = Stat::read(pid)?;
        if is_kernel {
            return Some(Self {
                name,
                is_kernel,
                executable: None,
                maps: Maps::default(),
                reading: Reading::default(),
            });
        }
        // A leader that has ended shows nothing of its process. Any other thread does.
        let threads = || fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten();
        let other =
            || threads().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()).find(|&tid| tid != pid);
        let task = if is_zombie { other().unwrap_or(pid) } else { pid };

        let (executable, maps) = (executable(task), Maps::read(task, code));
        Some(Self { name, is_kernel, executable, maps, reading: Reading::take(task, true) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use sojourn_model::ProcessAddress;

    #[test]
    fn our_own_code_lies_in_a_region_of_our_executable() {
        let survey = Survey::take(std::process::id()).unwrap();
        let here = ProcessAddress(is_alive as fn(u32) -> bool as usize as u64);
        let (region, _) = survey.maps.code.iter().find(|(region, _)| region.range.contains(&here)).unwrap();
        assert_eq!(Some(Executable::at(&region.path)), survey.executable);
        assert!(!survey.is_kernel && survey.reading.placement.is_some());
    }
}
