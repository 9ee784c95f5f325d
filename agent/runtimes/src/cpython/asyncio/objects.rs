//! Reads the few kinds of object that lead to tasks. Each is checked by its type's name first.

use crate::cpython::fields::Offsets;
use crate::word;
use foldhash::HashMap;
use sojourn_model::fingerprint;
use sojourn_process::Memory;

const MAX_TYPES: usize = 256;
const MAX_DICT_ENTRIES: u64 = 1 << 15;
/// A set's table has up to about seven times as many entries as the set has members. It is read in pieces.
const MAX_SET_ENTRIES: u64 = 1 << 20;
const SET_PIECE: u64 = 1 << 12;
const MAX_REFERENTS: usize = 1 << 18;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Type {
    /// Or a generator, which is laid out alike.
    Coroutine,
    /// Its first field is the coroutine that it runs.
    Wrapper,
    Task,
    Int,
    Dict,
    Set,
    Module,
    Other,
}

pub struct Objects {
    pub of: Offsets,
    types: HashMap<u64, Type>,
}

impl Objects {
    pub fn new(of: Offsets) -> Self {
        Self { of, types: HashMap::default() }
    }

    /// The size of what every object begins with.
    pub fn header(&self) -> u64 {
        self.of.object_type + 8
    }

    pub fn type_of(&mut self, memory: &Memory, object: u64) -> Type {
        let Some(address) = memory.pointer(object, self.of.object_type) else { return Type::Other };
        if self.types.len() >= MAX_TYPES {
            self.types.clear();
        }
        *self.types.entry(address).or_insert_with(|| {
            let name = memory.pointer(address, self.of.type_name).and_then(|name| memory.string(name, 32));
            match &*name.unwrap_or_default() {
                b"coroutine" | b"generator" | b"async_generator" => Type::Coroutine,
                b"coroutine_wrapper" | b"async_generator_asend" | b"async_generator_athrow" => Type::Wrapper,
                b"_asyncio.Task" => Type::Task,
                b"int" => Type::Int,
                b"dict" => Type::Dict,
                b"set" => Type::Set,
                b"module" => Type::Module,
                _ => Type::Other,
            }
        })
    }

    /// A class may be freed, and another take its address.
    pub fn forget(&mut self) {
        self.types.clear();
    }

    /// A task's name is its number, or a string that mostly ends with that.
    pub fn hash_of_name(&mut self, memory: &Memory, name: u64) -> Option<u64> {
        if self.type_of(memory, name) == Type::Int {
            return memory.read::<u32>(name.checked_add(self.header() + 8)?).map(u64::from);
        }
        let length: u64 = memory.read(name.checked_add(self.of.text_length)?)?;
        let tail = name.checked_add(self.of.text_data)?.checked_add(length - length.min(8))?;
        Some(fingerprint(&memory.bytes(tail, length.min(8) as usize)?))
    }

    /// The value for an ASCII key, in a dict of 3.11 to 3.13 that isn't an instance's.
    pub fn look_up(&mut self, memory: &Memory, dict: u64, key: &str) -> Option<u64> {
        const KEYS_IN_DICT: u64 = 32;
        const KEYS_HEADER: u64 = 32;
        const WITH_HASHES: u8 = 0;
        let keys = memory.pointer(dict, KEYS_IN_DICT).filter(|_| self.type_of(memory, dict) == Type::Dict)?;
        let [_, sizes, _, count]: [u64; 4] = memory.read(keys)?;
        let [_, index_bits, kind, ..] = sizes.to_le_bytes();
        let width = if kind == WITH_HASHES { 24 } else { 16 };
        let first = keys.checked_add(KEYS_HEADER)?.checked_add(1u64.checked_shl(index_bits.into())?)?;
        let entries = (count <= MAX_DICT_ENTRIES).then(|| memory.bytes(first, count as usize * width))??;
        let field = |from_end: usize| entries.chunks(width).map(move |entry| word(entry, width - from_end));
        let (data, mut found) = (self.of.text_data as usize, None);
        memory.read_objects(&Vec::from_iter(field(16)), data + key.len(), |nth, text| {
            if word(text, self.of.text_length as usize) == key.len() as u64 && text[data..] == *key.as_bytes() {
                found = Some(nth);
            }
        });
        field(8).nth(found?)
    }

    pub fn global(&mut self, memory: &Memory, module: u64, name: &str) -> Option<u64> {
        let dict = memory.pointer(module, self.header()).filter(|_| self.type_of(memory, module) == Type::Module)?;
        self.look_up(memory, dict, name)
    }

    /// The set that a `WeakSet` keeps its references in, which is its first attribute.
    pub fn data_of_weak_set(&mut self, memory: &Memory, object: u64) -> Option<u64> {
        let word = |address: u64| memory.read::<u64>(address);
        // Where 3.11, 3.12 and 3.13 keep the values of an instance's attributes.
        let places = [
            word(object.wrapping_sub(32)),
            word(object.wrapping_sub(24)).map(|it| it.wrapping_add(1)),
            object.checked_add(24),
        ];
        places.into_iter().flatten().filter_map(word).find(|&value| self.type_of(memory, value) == Type::Set)
    }

    /// What the weak references in a set refer to, and whether its table was too large to be read whole.
    pub fn referents(&self, memory: &Memory, set: u64) -> Option<(Vec<u64>, bool)> {
        const REMOVED: u64 = u64::MAX;
        let [.., mask, table]: [u64; 6] = memory.read(set)?;
        let (size, mut fields, mut found) = (mask.saturating_add(1).min(MAX_SET_ENTRIES), Vec::new(), Vec::new());
        for start in (0..size).step_by(SET_PIECE as usize) {
            let entries = memory.bytes(table.checked_add(16 * start)?, 16 * (size - start).min(SET_PIECE) as usize)?;
            let keys = entries.chunks(16).filter(|entry| word(entry, 8) != REMOVED).map(|entry| word(entry, 0));
            fields.extend(keys.filter(|&key| key != 0).map(|key| key.wrapping_add(self.header())));
        }
        let is_cut = mask >= MAX_SET_ENTRIES || fields.len() > MAX_REFERENTS;
        fields.truncate(MAX_REFERENTS);
        memory.read_objects(&fields, 8, |_, bytes| found.push(word(bytes, 0)));
        Some((found, is_cut))
    }
}
