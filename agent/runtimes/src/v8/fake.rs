//! A heap in the test's own memory, laid out as that of Node.js 24.

use super::{heap::Heap, layout::Layout, positions::Encoding};
use bytemuck::Zeroable;
use sojourn_abi::v8::*;
use sojourn_process::Memory;

pub struct Fake {
    pub objects: Vec<Vec<u64>>,
    memory: Memory,
    layout: Layout,
}

impl Default for Fake {
    fn default() -> Self {
        let (shared_type, shared_scope, shared_script, shared_flags) = (282, 24, 40, 56);
        let v8 = V8 { shared_type, shared_scope, shared_script, shared_flags, ..V8::zeroed() };
        let layout = Layout {
            version: String::new(),
            v8: V8 { script_type: 167, scope_variables: 48, longer_scope: 5, ..v8 },
            code_type: 187,
            code_positions: 16,
            deopt_inlinings: 80,
            bytecode_type: 186,
            bytecode_positions: 24,
            bytecode_data: 64,
            byte_array_types: [217, 196],
            scope_begins_with_range: true,
            encoding: Encoding::Signed,
            construct_marks: [48, 50],
            positions_are_in_exits: true,
            bytecode_sizes: Vec::new(),
            zeroed_data: None,
            wasm_code_size: 32,
        };
        Self { objects: Vec::new(), memory: Memory::of(std::process::id()), layout }
    }
}

impl Fake {
    pub fn heap(&self) -> Heap<'_> {
        Heap { memory: &self.memory, layout: &self.layout }
    }

    fn keep(&mut self, words: Vec<u64>) -> u64 {
        let pointer = words.as_ptr().expose_provenance() as u64 + 1;
        self.objects.push(words);
        pointer
    }

    pub fn object(&mut self, kind: u64, fields: &[u64]) -> u64 {
        let map = self.keep(vec![1, kind << 32]);
        self.keep([&[map], fields, &[0]].concat())
    }

    /// Without a hash, and of one byte for each character if they fit.
    pub fn string(&mut self, units: &[u16]) -> u64 {
        let narrow: Option<Vec<u8>> = units.iter().map(|&unit| unit.try_into().ok()).collect();
        let (kind, mut bytes) = narrow.map_or((32, bytemuck::cast_slice(units).to_vec()), |bytes| (40, bytes));
        bytes.resize(bytes.len().next_multiple_of(8), 0);
        let words = bytes.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word));
        self.object(kind, &[(units.len() as u64) << 32 | 3].into_iter().chain(words).collect::<Vec<_>>())
    }

    pub fn text(&mut self, text: &str) -> u64 {
        self.string(&text.encode_utf16().collect::<Vec<_>>())
    }

    /// The same characters, joined at each cut from a slice of a longer string and a thin string.
    pub fn rope(&mut self, units: &[u16], mut cuts: impl Iterator<Item = usize>) -> u64 {
        let Some(cut) = cuts.next() else { return self.string(units) };
        let (first, second) = units.split_at(cut.min(units.len()));
        let header = |units: &[u16]| (units.len() as u64) << 32 | 3;
        let (parent, actual) = (self.string(&[&[0x0a; 3], first].concat()), self.rope(second, cuts));
        let parts = [self.object(35, &[header(first), parent, 3 << 32]), self.object(37, &[header(second), actual])];
        self.object(33, &[header(units), parts[0], parts[1]])
    }

    /// A function that spans the last line of `source`.
    pub fn function(&mut self, name: &str, file: &str, source: &str) -> u64 {
        let file = self.text(file);
        self.function_in(name, file, source)
    }

    pub fn function_in(&mut self, name: &str, file: u64, source: &str) -> u64 {
        let range = [source.rfind('\n').map_or(0, |at| at + 1), source.len()].map(|at| (at as u64) << 32);
        let [name, source] = [name, source].map(|text| self.text(text));
        let script = self.object(167, &[source, file, 0, 0, 0, 0, 0, 7 << 32]);
        let scope = self.object(280, &[V8_SCOPE_HAS_NAME, 0, 0, range[0], range[1], name, 0]);
        self.object(282, &[0, 0, scope, 0, script, 0, 1 << 32])
    }
}
