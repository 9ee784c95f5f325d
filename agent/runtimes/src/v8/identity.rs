//! The fingerprints of functions and of compiled code, as `v8_objects.h` takes them at a sample.
//!
//! An object that has died stays readable, while what it points to is given to others. So a fingerprint covers the
//! strings that are shown, and not only the object that leads to them.

use super::heap::{CONCATENATED, FORM, Heap, INDIRECT, ONE_BYTE, SEQUENTIAL, STRING_TYPES_END, is_object};
use super::layout::{CONTEXT, FUNCTION};
use sojourn_abi::runtimes::mix;
use sojourn_abi::v8::*;
use sojourn_machine::v8::CODE_ALIGNMENT;
use sojourn_model::UserStack;

const BLOCK: u64 = 4096;
const MAX_FRAME: u64 = 1 << 20;
const MAX_SLEEPER_NOTES: usize = 1024;
/// The fingerprint of a function without JavaScript source.
const SCRIPTLESS: u64 = 1;

/// What a `SharedFunctionInfo` leads to.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Identity {
    pub print: u64,
    /// Its bytecode, or its baseline code.
    pub data: u64,
    pub name: Option<u64>,
    /// The scope, and the offset there of the function's start and end in its source.
    pub range: (u64, u64),
    pub script: Script,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Script {
    pub print: u64,
    pub source: u64,
    pub name: u64,
    pub line_offset: i32,
}

/// A `Code` object, with the kind of note for it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Compiled {
    pub object: u64,
    pub start: u64,
    pub kind: u32,
    /// Its `DeoptimizationData`, or the bytecode that baseline code was made from.
    pub data: u64,
}

/// A note, taken apart.
#[derive(Clone, Copy, Default)]
pub struct Note {
    pub frame: u32,
    pub address: u64,
    pub kind: u32,
    pub detail: u32,
    pub shared: u64,
    pub print: u64,
}

impl From<&V8Note> for Note {
    fn from(&V8Note { frame, detail, address_and_kind, shared, print }: &V8Note) -> Self {
        let (address, kind) = (address_and_kind % (1 << V8_KIND_SHIFT), (address_and_kind >> V8_KIND_SHIFT) as u32);
        Self { frame, address, kind, detail, shared, print }
    }
}

impl From<Note> for V8Note {
    fn from(Note { frame, address, kind, detail, shared, print }: Note) -> Self {
        let address_and_kind = (address % (1 << V8_KIND_SHIFT)) | (u64::from(kind) << V8_KIND_SHIFT);
        Self { frame, detail, address_and_kind, shared, print }
    }
}

impl Heap<'_> {
    fn text_print(&self, string: u64) -> u64 {
        let [map, header] = self.read(string, 0u64).unwrap_or([0u64; 2]);
        let (length, has_hash) = (header >> 32, header & 1 == 0);
        if length == 0 || has_hash {
            return if length == 0 { 0 } else { header };
        }
        let kind = self.type_by_map(map).filter(|&kind| kind < STRING_TYPES_END && kind & FORM == SEQUENTIAL);
        let tail = kind.and_then(|kind| self.read(string, if kind & ONE_BYTE == 0 { 2 * length } else { length }));
        tail.map_or(length, |[first, second]: [u64; 2]| mix(mix(length, first), second))
    }

    /// A string that is made of others stays whole when those have died, so their fingerprints stand for it.
    fn mix_in_name(&self, mut print: u64, mut name: u64) -> u64 {
        for _ in 0..V8_NAME_STEPS {
            let Some([map, _, first, second]) = self.read::<[u64; 4]>(name, 0u64) else { break };
            let kind = self.type_by_map(map).filter(|&kind| kind < STRING_TYPES_END && kind & INDIRECT != 0);
            let Some(kind) = kind else { break };
            name = first;
            if let second @ 1.. = if kind & FORM == CONCATENATED { self.text_print(second) } else { 0 } {
                print = mix(print, second);
            }
        }
        mix(print, self.text_print(name)) | 1
    }

    fn script(&self, script: u64) -> Option<Script> {
        let [map, source, name, line_offset, .., kind, _, id]: [u64; V8_SCRIPT_ID as usize / 8 + 1] =
            self.read(script, 0u64)?;
        (kind != V8_SCRIPT_OF_WASM && self.type_by_map(map)? == self.layout.v8.script_type).then(|| Script {
            print: self.mix_in_name(mix(mix(0, id), self.text_print(source)), name),
            source,
            name,
            line_offset: (line_offset >> 32) as i32,
        })
    }

    pub fn identity(&self, shared: u64) -> Option<Identity> {
        let v8 = &self.layout.v8;
        let mut words: [u64; 8] = self.read(shared, 0u64)?;
        // It has moved, and only the new copy is kept up to date.
        if words[0] & 1 == 0 {
            words = self.read(words[0] + 1, 0u64)?;
        }
        let [scope, script, flags] =
            [v8.shared_scope, v8.shared_script, v8.shared_flags].map(|at| words[at as usize / 8 % 8]);
        (self.type_by_map(words[0])? == v8.shared_type).then_some(())?;
        let Some(script) = self.script(script) else {
            return Some(Identity { print: SCRIPTLESS, ..Identity::default() });
        };

        let [_, scope_flags, _, locals]: [u64; 4] = self.read(scope, 0u64)?;
        let (scope_flags, locals) = (scope_flags >> v8.scope_flags_shift, locals >> 32);
        let slots = locals
            + if locals < V8_MAX_LOCAL_NAMES { locals } else { 1 }
            + u64::from(scope_flags & 15 == u64::from(v8.longer_scope))
            + u64::from(scope_flags & V8_SCOPE_HAS_CLASS != 0);
        let (mut offset, mut name, mut name_print) = (u64::from(v8.scope_variables) + 8 * slots, None, 0);
        for (flag, size) in [(V8_SCOPE_HAS_NAME, 16), (V8_SCOPE_HAS_INFERRED_NAME, 8)] {
            if scope_flags & flag != 0 {
                if name.is_none() {
                    let string = self.field(scope, offset)?;
                    name_print = self.text_print(string);
                    name = (name_print != 0).then_some(string);
                }
                offset += size;
            }
        }
        let range = (scope, if self.layout.scope_begins_with_range { 32 } else { offset });
        let print = mix(mix(script.print, flags >> 32), name_print) | 2;
        Some(Identity { print, data: words[1], name, range, script })
    }

    pub fn function_print(&self, shared: u64) -> u64 {
        self.identity(shared).map_or(0, |identity| identity.print)
    }

    /// A chunk begins with its flags or its size, and a pointer follows. `None` if that can't be read.
    pub fn holds(&self, address: u64) -> Option<bool> {
        let [first, second, third]: [u64; 3] = self.memory.read(address & !(V8_CHUNK - 1))?;
        let pointer = if second >> 32 == 0 { third } else { second };
        Some(first >> 32 == 0 && pointer >> 16 != 0 && is_object(pointer.wrapping_add(1)))
    }

    /// Searches backward for the header of the code that holds `address`.
    pub fn compiled_at(&self, address: u64) -> Option<Compiled> {
        const UNIT: usize = CODE_ALIGNMENT as usize / 8;
        let v8 = &self.layout.v8;
        let blocks = (address / V8_CHUNK * (V8_CHUNK / BLOCK)..=address / BLOCK).rev().map(|block| block * BLOCK);
        let (object, start) = blocks
            .map_while(|block| Some((block, self.memory.read::<[u64; BLOCK as usize / 8]>(block)?)))
            .find_map(|(block, words)| {
                words.as_chunks::<UNIT>().0.iter().enumerate().rev().find_map(|(index, unit)| {
                    let start = block.checked_add(CODE_ALIGNMENT * (index as u64 + 1)).filter(|&it| it <= address)?;
                    let &[map, code] = unit.get(UNIT - v8.stream_header as usize / 8..)?.first_chunk()?;
                    (is_object(map) && self.field(code, v8.code_start)? == start).then_some((code, start))
                })
            })?;
        (address - start <= u64::from(self.read::<u32>(object, v8.code_size)?)).then_some(())?;
        let kind = self.read::<u32>(object, v8.code_flags)? & 15;
        let kind = match kind.checked_sub(v8.baseline_kind) {
            Some(0) => V8_BASELINE,
            Some(1 | 2) => V8_OPTIMIZED,
            _ if kind == v8.regexp_kind => V8_REGEXP,
            _ => V8_FUNCTION,
        };
        Some(Compiled { object, start, kind, data: self.field(object, v8.code_deopt)? })
    }

    /// The function that optimized code was made for.
    pub fn owner(&self, code: &Compiled) -> Option<u64> {
        let shared = self.field(code.data, self.layout.v8.deopt_shared)?;
        if self.layout.v8.deopt_wraps_shared == 0 { Some(shared) } else { self.field(shared, 8u64) }
    }

    /// Optimized code's fingerprint, and each function that is inlined in it with its own.
    pub fn code_print(&self, code: &Compiled, function_print: u64) -> Option<(u32, Vec<(u64, u64)>)> {
        let print = mix(mix(function_print, code.start), self.field(code.data, self.layout.v8.deopt_id)?);
        let count = u64::from(self.integer(code.data, V8_DEOPT_INLINED_COUNT)?).min(V8_MAX_INLINED);
        let literals = self.field(code.data, self.layout.v8.deopt_literals)?;
        // The second bit marks a weak pointer.
        let inlined = (0..count).map(|index| self.field(literals, V8_ARRAY_DATA + 8 * index).unwrap_or(0) & !2);
        let inlined: Vec<_> = inlined.map(|shared| (shared, self.function_print(shared))).collect();
        Some((inlined.iter().fold(print, |print, inlined| mix(print, inlined.1)) as u32, inlined))
    }

    /// Adds to a function's note what is known of the code at `address`.
    pub fn note_code(&self, function: Note, address: u64) -> Note {
        let coded = || {
            let code = self.holds(address)?.then(|| self.compiled_at(address))??;
            let detail = match code.kind {
                V8_OPTIMIZED if self.function_print(self.owner(&code)?) != function.print => return None,
                V8_OPTIMIZED => self.code_print(&code, function.print)?.0,
                _ => (address - code.start) as u32,
            };
            Some(Note { address, kind: code.kind, detail, ..function })
        };
        coded().unwrap_or(Note { address, kind: V8_FUNCTION, detail: 0, ..function })
    }

    /// Notes whatever on a stack looks like a link to a function's frame, and gives whether there was more.
    pub fn note_stack(&self, stack: &UserStack<'_>) -> (Vec<V8Note>, bool) {
        let sp = stack.registers.0[sojourn_model::Registers::STACK_POINTER];
        let slots = (sp & !7..).step_by(8).map_while(|slot| Some((slot, stack.word(slot)?)));
        let links = slots.filter(|&(slot, frame)| frame.wrapping_sub(slot) < MAX_FRAME);
        let links = links.map(|(slot, frame)| {
            (frame, stack.word(slot.wrapping_add(8)).map_or(0, sojourn_model::Registers::return_address))
        });
        let first = (stack.registers.0[sojourn_model::Registers::FRAME_POINTER], 0);
        let mut notes = [first].into_iter().chain(links).filter_map(|(frame, address)| {
            stack.word(frame.wrapping_sub(CONTEXT)).filter(|&context| is_object(context))?;
            let shared = self.field(stack.word(frame.wrapping_sub(FUNCTION))?, self.layout.v8.function_shared)?;
            let print = self.identity(shared)?.print;
            let note = Note { frame: frame as u32, address, kind: V8_BUILTIN, detail: 0, shared, print };
            Some(if print == SCRIPTLESS { note } else { self.note_code(note, address) }.into())
        });
        (notes.by_ref().take(MAX_SLEEPER_NOTES).collect(), notes.next().is_some())
    }
}
