//! One `NativeModule`: which function each piece of its code is of.
//!
//! V8 publishes none of these layouts. So each member is recognized by its content: a `WasmCode` begins with its module
//! and its first instruction, and the module's bytes begin with their magic number.

use super::binary::{Contents, MAGIC};
use super::maps::{Map, is_pointer, words_at};
use crate::{Cache, frame_weight};
use sojourn_model::{Frame, FrameKind, SharedFrame, fingerprint, text};
use sojourn_process::Memory;
use std::{collections::BTreeMap, ops::Range, sync::Arc};

/// So many words of a `NativeModule` are searched.
const MODULE_WORDS: usize = 128;
const MAX_MODULE_BYTES: u64 = 1 << 30;
/// So many bytes at each end of a module tell it from another that has taken its place.
const COMPARED_BYTES: u64 = 256;
const MAX_PIECES: usize = 32 << 10;
const MAX_FUNCTIONS: usize = 128 << 10;
const FRAME_BYTES: usize = 512 << 10;
/// So many compiled functions show which member of a `WasmCode` has their numbers.
const WITNESSES: usize = 32;

/// The start of a `WasmCode`.
#[derive(Clone, Copy)]
struct Piece {
    start: u64,
    /// Its size comes first. A later one is its function's number, but which one differs between releases.
    numbers: [u32; Self::NUMBERS],
}

impl Piece {
    const NUMBERS: usize = 10;
    const BYTES: usize = 32 + 4 * Self::NUMBERS;

    fn of(bytes: &[u8], module: u64, size_at: usize) -> Option<Self> {
        let numbers = bytemuck::pod_read_unaligned(&bytes[size_at..][..4 * Self::NUMBERS]);
        (crate::word(bytes, 0) == module).then_some(Self { start: crate::word(bytes, 8), numbers })
    }

    fn holds(&self, address: u64) -> bool {
        address.wrapping_sub(self.start) < self.numbers[0].into()
    }
}

/// Where a module's bytes lie, and a fingerprint of them.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Identity {
    start: u64,
    length: u64,
    print: u64,
}

impl Identity {
    /// `member` is the address of a pointer to a vector.
    fn read(memory: &Memory, member: u64) -> Option<Self> {
        let [start, length] = memory.read::<[u64; 2]>(memory.read(member).filter(|&it| is_pointer(it))?)?;
        let compared = (8..MAX_MODULE_BYTES).contains(&length).then_some(length.min(COMPARED_BYTES))?;
        let head = memory.bytes(start, compared as usize).filter(|head| head.starts_with(&MAGIC))?;
        let tail = memory.bytes(start.checked_add(length - compared)?, compared as usize)?;
        Some(Self { start, length, print: fingerprint(&(head, tail)) })
    }
}

pub struct Module {
    address: u64,
    size_in_code: usize,
    bytes_member: u64,
    identity: Identity,
    contents: Contents,
    file: Arc<str>,
    /// By their start. V8 gives the addresses of freed code to no other code of the same module.
    pieces: BTreeMap<u64, Piece>,
    /// When the newest pieces were last read.
    listed_at: u64,
    /// Which of a piece's numbers may be its function's.
    candidates: Vec<usize>,
    frames: Cache<u32, SharedFrame>,
}

impl Module {
    pub fn read(memory: &Memory, address: u64, size_in_code: usize) -> Option<Self> {
        let mut members = (0..MODULE_WORDS as u64).map(|nth| address.wrapping_add(8 * nth));
        let (bytes_member, identity) = members.find_map(|member| Some((member, Identity::read(memory, member)?)))?;
        let contents = Contents::read(identity.length, |at, length| memory.bytes(identity.start + at, length))?;
        let (file, pieces, listed_at, candidates) = Default::default();
        let frames = Cache::new(FRAME_BYTES);
        let mut module = Self {
            address,
            size_in_code,
            bytes_member,
            identity,
            contents,
            file,
            pieces,
            listed_at,
            candidates,
            frames,
        };
        let name = module.contents.name.clone().and_then(|name| module.text(memory, name)).unwrap_or("module".into());
        module.file = text::clean(&[name.strip_suffix(b".wasm").unwrap_or(&name), b".wasm"].concat(), text::MAX_NAME);
        module.is_at(memory, address).then_some(module)
    }

    /// Whether it is the module that now lies at `address`.
    pub fn is_at(&self, memory: &Memory, address: u64) -> bool {
        address == self.address && Identity::read(memory, self.bytes_member) == Some(self.identity)
    }

    fn read_piece(&self, memory: &Memory, address: u64) -> Option<Piece> {
        Piece::of(&memory.bytes(address, Piece::BYTES)?, self.address, self.size_in_code)
    }

    fn text(&self, memory: &Memory, place: Range<u32>) -> Option<Vec<u8>> {
        memory.bytes(self.identity.start + u64::from(place.start), place.len().min(text::MAX_NAME))
    }

    /// If `table` is the module's array of each function's present code: how many have some, and the places at which all
    /// of those have their numbers.
    fn places_of_numbers(&self, memory: &Memory, table: u64) -> Option<(usize, Vec<usize>)> {
        let functions = self.contents.functions.clone();
        let is_table =
            |count| Some(words_at(memory, table, count)).filter(|all| all.iter().all(|&it| it == 0 || is_pointer(it)));
        let entries =
            is_table(functions.len().min(WITNESSES)).and_then(|_| is_table(functions.len().min(MAX_FUNCTIONS)))?;
        let (mut places, mut witnesses) = (None, 0);
        for (function, address) in functions.zip(entries).filter(|entry| entry.1 != 0).take(WITNESSES) {
            let piece = self.read_piece(memory, address)?;
            places.get_or_insert_with(|| Vec::from_iter(1..Piece::NUMBERS)).retain(|&at| piece.numbers[at] == function);
            witnesses += 1;
        }
        Some((witnesses, places.filter(|places| !places.is_empty())?))
    }

    /// V8 keeps new code in a vector, and moves it to a map when it next looks an address up.
    fn list_new_pieces(&mut self, memory: &Memory, words: &[u64]) {
        for &[start, end, capacity] in words.array_windows() {
            let is_vector = [start, end, capacity].into_iter().all(is_pointer) && start < end && end <= capacity;
            let first = || self.read_piece(memory, memory.read(start)?);
            if is_vector && first().is_some() {
                let all = words_at(memory, start, (((end - start) / 8) as usize).min(MAX_PIECES));
                // The table of functions and two of its neighbours can look like a vector, and a long one.
                if !all.iter().copied().all(is_pointer) {
                    continue;
                }
                memory.read_objects(&all, Piece::BYTES, |_, bytes| {
                    self.pieces
                        .extend(Piece::of(bytes, self.address, self.size_in_code).map(|piece| (piece.start, piece)));
                });
            }
        }
    }

    fn known_piece(&self, address: u64) -> Option<Piece> {
        self.pieces.range(..=address).next_back().map(|(_, piece)| *piece).filter(|piece| piece.holds(address))
    }

    /// `time` is when the code at `address` ran.
    fn find_piece(&mut self, memory: &Memory, address: u64, time: u64) -> Option<Piece> {
        if self.pieces.len() > MAX_PIECES {
            (self.pieces, self.listed_at) = Default::default();
        }
        let words = words_at(memory, self.address, MODULE_WORDS);
        if self.listed_at < time {
            self.listed_at = sojourn_abi::now();
            self.list_new_pieces(memory, &words);
            if self.candidates.len() != 1 {
                // A vector of new code can look like a table with one function, so the fullest one counts.
                let pointers = words.iter().filter(|&&word| is_pointer(word));
                let tables = pointers.filter_map(|&table| self.places_of_numbers(memory, table));
                self.candidates = tables.max_by_key(|table| table.0).unwrap_or_default().1;
            }
        }
        let in_map = |map: Map| self.read_piece(memory, memory.read(map.at_or_before(memory, address)?.1)?);
        let mut in_maps = Map::all_in(memory, self.address, &words).filter_map(in_map);
        let piece = self.known_piece(address).or_else(|| in_maps.find(|piece| piece.holds(address)))?;
        self.pieces.insert(piece.start, piece);
        Some(piece)
    }

    /// The function whose code ran at `address`. The inner `None` is for code of no function, such as a jump table.
    pub fn frame(&mut self, memory: &Memory, address: u64, time: u64) -> Option<Option<SharedFrame>> {
        let known = self.known_piece(address).filter(|_| self.candidates.len() == 1 || self.listed_at >= time);
        let piece = known.or_else(|| self.find_piece(memory, address, time))?;
        let mut numbers = self.candidates.iter().map(|&at| piece.numbers[at]);
        let function = numbers.next().filter(|&first| numbers.all(|other| other == first));
        // The one function that has been compiled so far may have a number that other members have by chance.
        let function = function.or((self.contents.functions.len() == 1).then_some(self.contents.functions.start))?;
        if !self.contents.functions.contains(&function) {
            return Some(None);
        }
        if let Some(frame) = self.frames.get(&function) {
            return Some(Some(frame.clone()));
        }
        let name = match self.contents.name_of(function) {
            Some(place) => sojourn_symbols::demangle(&self.text(memory, place)?),
            None => format!("wasm-function[{function}]").into(),
        };
        let frame = Frame { file: Some(self.file.clone()), ..Frame::named(name, FrameKind::V8) };
        let bytes = frame_weight(&frame);
        self.is_at(memory, self.address).then(|| Some(self.frames.insert(function, frame.into(), bytes).clone()))
    }

    pub fn weight(&self) -> usize {
        self.contents.weight() + 2 * size_of::<Piece>() * self.pieces.len() + self.frames.weight()
    }
}
