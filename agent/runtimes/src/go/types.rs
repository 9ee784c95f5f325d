//! The offsets of the runtime's fields, from the descriptors that Go keeps of its types for the garbage collector and
//! for reflection. They are read from the process, where their pointers are relocated.

use super::code::Program;
use sojourn_process::Memory;

/// Every descriptor begins with so many words. Its kind is in the last byte of the third.
const COMMON_WORDS: usize = 6;
const KIND_POINTER: u64 = 22;
const KIND_STRUCT: u64 = 25;
const MAX_FIELDS: u64 = 200;
const MAX_SIZE: u64 = 4096;
/// A byte of flags, a byte of length, and room for any name that we look for.
const NAME_BYTES: usize = 2 + 14;

struct Field {
    name: Vec<u8>,
    descriptor: u64,
    offset: usize,
}

struct Struct(Vec<Field>);

fn descriptor(memory: &Memory, address: u64, kind: u64) -> Option<[u64; COMMON_WORDS + 3]> {
    memory.read(address).filter(|words: &[u64; COMMON_WORDS + 3]| words[2] >> 56 & 31 == kind)
}

impl Struct {
    fn read(memory: &Memory, address: u64) -> Option<Self> {
        let [size, .., _package, first, count] = descriptor(memory, address, KIND_STRUCT)?;
        let bytes = (size <= MAX_SIZE && count <= MAX_FIELDS).then(|| memory.bytes(first, 24 * count as usize))??;
        let rows: Vec<[u64; 3]> = bytes.chunks(24).map(bytemuck::pod_read_unaligned).collect();
        let mut fields = Vec::new();
        memory.read_objects(&Vec::from_iter(rows.iter().map(|row| row[0])), NAME_BYTES, |nth, name| {
            let ([_, descriptor, offset], name) = (rows[nth], name[2..].get(..name[1].into()));
            fields.extend(name.filter(|_| offset < size).map(|name| Field {
                name: name.into(),
                descriptor,
                offset: offset as usize,
            }));
        });
        Some(Self(fields))
    }

    fn field(&self, name: &str) -> Option<&Field> {
        self.0.iter().find(|field| field.name == name.as_bytes())
    }

    fn offset(&self, name: &str) -> Option<usize> {
        Some(self.field(name)?.offset)
    }
}

/// Offsets in `g`.
pub(super) struct Offsets {
    /// Its lowest address, and then its highest.
    pub stack: usize,
    pub stack_pointer: usize,
    pub program_counter: usize,
    pub frame_pointer: usize,
    pub link: usize,
    pub status: usize,
    pub id: usize,
    /// A byte that counts how often it has stopped running.
    pub runs: usize,
    /// When the collector first found it blocked, or 0.
    pub blocked_since: usize,
    pub creator: usize,
    pub function: usize,
    pub labels: usize,
    /// The first of the `sudog`s that link it to its channels.
    pub channels: usize,
    /// Up to the end of the last of these.
    pub length: usize,
    /// In a `sudog`.
    pub link_channel: u64,
    pub link_next: u64,
    /// In a channel: the first of its blocked senders.
    pub channel_senders: u64,
}

impl Offsets {
    pub fn read(memory: &Memory, program: &Program) -> Option<Self> {
        let find = |candidates: &[u64], field| {
            candidates
                .iter()
                .filter_map(|&at| Struct::read(memory, program.address(at)))
                .find(|it| it.field(field).is_some())
        };
        let (g, channel) =
            (find(&program.build.goroutine_types, "goid")?, find(&program.build.channel_types, "sendq")?);
        let saved = Struct::read(memory, g.field("sched")?.descriptor)?;
        let link =
            Struct::read(memory, descriptor(memory, g.field("waiting")?.descriptor, KIND_POINTER)?[COMMON_WORDS])?;
        let register = |name| Some(g.offset("sched")? + saved.offset(name)?);
        let mut length = 0;
        let mut used = |offset: Option<usize>| offset.inspect(|offset| length = length.max(offset + 16));
        Some(Self {
            stack: used(g.offset("stack"))?,
            stack_pointer: used(register("sp"))?,
            program_counter: used(register("pc"))?,
            frame_pointer: used(register("bp"))?,
            link: used(register("lr"))?,
            status: used(g.offset("atomicstatus"))?,
            id: used(g.offset("goid"))?,
            runs: used(g.offset("trackingSeq"))?,
            blocked_since: used(g.offset("waitsince"))?,
            creator: used(g.offset("gopc"))?,
            function: used(g.offset("startpc"))?,
            labels: used(g.offset("labels"))?,
            channels: used(g.offset("waiting"))?,
            length,
            link_channel: link.offset("c")? as u64,
            link_next: link.offset("waitlink")? as u64,
            channel_senders: channel.offset("sendq")? as u64,
        })
    }
}
