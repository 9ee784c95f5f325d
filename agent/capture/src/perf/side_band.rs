//! The records that say when processes fork, run `exec`, map code and exit.

use super::rings::{Rings, Scope, with_largest_ring};
use crate::event::{Event, KernelCode};
use perf_event::data::{KSymbolFlags, Record as Parsed};
use perf_event::{Builder, Record, SampleFlag, events::Software};
use sojourn_model::{Change, FileOffset, Health, Inode, Loss, ProcessAddress, Region};
use std::io;

const RECORD_EXIT: u32 = 4;
const RECORD_FORK: u32 = 7;
const MISC_COMM_EXEC: u16 = 1 << 13;

pub fn follow_processes(scope: &Scope, cpus: &[u32]) -> io::Result<Rings> {
    let whole_cpus = matches!(scope, Scope::WholeCpus);
    // A user's locked memory is scarce, and the samples need most of it.
    with_largest_ring(if whole_cpus { 256 << 10 } else { 128 << 10 }, 16 << 10, |bytes| {
        let mut event = Builder::new(Software::DUMMY);
        event.sample(SampleFlag::TIME).mmap(true).mmap2(true).comm(true).comm_exec(true).task(true).ksymbol(whole_cpus);
        // Wake at once: a process's files and labels can be read only while it lives.
        event.wakeup_watermark(1);
        Rings::open(event, scope, cpus, bytes, Loss::SideBand, decode)
    })
}

fn decode(record: &Record<'_>, health: &mut Health) -> Option<(u64, Event)> {
    // The time is the only field that we asked to have after each record.
    let bytes = record.to_contiguous();
    let time = u64::from_ne_bytes(*bytes.last_chunk()?);
    // A thread for each request makes thousands of these a second, and the parser allocates for each.
    if let (RECORD_FORK | RECORD_EXIT, Some(ids)) = (record.ty(), bytes.as_chunks().0.first_chunk()) {
        let [pid, parent, tid, parent_tid] = ids.map(u32::from_ne_bytes);
        let is_fork = record.ty() == RECORD_FORK;
        let change = if is_fork { Change::Fork { pid, tid, parent, parent_tid } } else { Change::Exit { pid, tid } };
        return Some((time, Event::Change { time, change }));
    }
    let change = match record.parse_record() {
        Ok(Parsed::Comm(comm)) if record.misc() & MISC_COMM_EXEC != 0 => {
            Change::Exec { pid: comm.pid, name: comm.comm.into() }
        }
        Ok(Parsed::Comm(comm)) => Change::Rename { pid: comm.pid, tid: comm.tid, name: comm.comm.into() },
        Ok(Parsed::Mmap2(map)) => {
            let inode = Inode { device: (map.maj()?, map.min()?), number: map.ino()? };
            let range = ProcessAddress(map.addr)..ProcessAddress(map.addr.saturating_add(map.len));
            Change::Map {
                pid: map.pid,
                region: Region { range, offset: FileOffset(map.pgoff), inode, path: map.filename.into() },
            }
        }
        Ok(Parsed::KSymbol(symbol)) => {
            let name = (!symbol.flags.contains(KSymbolFlags::UNREGISTER)).then(|| symbol.name.into());
            return Some((time, Event::KernelCode(KernelCode { address: symbol.addr, length: symbol.len, name })));
        }
        Ok(_) => return None,
        Err(_) => {
            health.lose(Loss::SideBand, 1);
            Change::Gap
        }
    };
    Some((time, Event::Change { time, change }))
}
