//! Go's function table, which even a stripped binary has: names, frame sizes, lines and inlined calls.

mod module;

pub(crate) use module::Module;

use crate::Pages;

/// The longest table of one value over one function.
const MAX_TABLE_BYTES: usize = 256 << 10;
const MAX_INLINED: usize = 64;
/// Which of a function's tables gives the node of its inline tree, and which of its data is that tree.
const INLINE_NODES: u32 = 2;
const INLINE_TREE: u8 = 3;

pub struct GoFunctions<'a> {
    module: &'a Module,
    pages: Pages,
}

pub struct GoFunction<'a> {
    table: &'a GoFunctions<'a>,
    /// Of its record in the file.
    record: u64,
    pub start: u64,
    /// Where the next function starts.
    pub end: u64,
}

/// A function, and the place in it.
pub struct GoLine {
    pub name: Vec<u8>,
    pub file: Option<Vec<u8>>,
    pub line: u32,
    /// 0 before Go 1.20.
    pub start_line: u32,
}

impl<'a> GoFunctions<'a> {
    pub(crate) fn new(module: &'a Module, pages: Pages) -> Self {
        Self { module, pages }
    }

    /// The function that `address` lies in, or in the padding after.
    pub fn find(&self, address: u64) -> Option<GoFunction<'_>> {
        let Module { text, count, functions, .. } = *self.module;
        let start = |index: u64| text.checked_add(self.pages.u32(functions + 8 * index)?.into());
        // One more row holds the end of the last function.
        let (mut low, mut high) = (0, count);
        while high - low > 1 {
            let middle = low + (high - low) / 2;
            if start(middle)? <= address { low = middle } else { high = middle }
        }
        let record = functions + u64::from(self.pages.u32(functions + 8 * low + 4)?);
        let function = GoFunction { table: self, record, start: start(low)?, end: start(high)? };
        // The record repeats the start, which shows up a damaged row.
        let is_sound = u64::from(function.field(0)?) == function.start - text;
        (is_sound && (function.start..function.end).contains(&address)).then_some(function)
    }

    /// In the order of their addresses, up to the first that is damaged.
    pub fn all(&self) -> impl Iterator<Item = GoFunction<'_>> {
        let first = self.pages.u32(self.module.functions).and_then(|start| self.module.text.checked_add(start.into()));
        std::iter::successors(first.and_then(|start| self.find(start)), |function| self.find(function.end))
    }

    /// A string of a table in which each follows another's end.
    fn string(&self, table: u64, offset: u32) -> Option<Vec<u8>> {
        let at = table + u64::from(offset);
        (offset == 0 || self.pages.array(at - 1)? == [0]).then(|| self.pages.string(at))?
    }
}

fn varint(bytes: &mut impl Iterator<Item = u8>) -> Option<u32> {
    let mut value = 0;
    for (shift, byte) in (0..32).step_by(7).zip(bytes) {
        value |= u32::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}

impl GoFunction<'_> {
    fn field(&self, index: u64) -> Option<u32> {
        self.table.pages.u32(self.record + 4 * index)
    }

    /// The field with the flags, after which come the offsets of further tables.
    fn last_field(&self) -> u64 {
        if self.table.module.is_before_1_20 { 9 } else { 10 }
    }

    fn flags(&self) -> u8 {
        self.field(self.last_field()).map_or(0, |word| word.to_le_bytes()[1])
    }

    /// Whether Go's own tracebacks end here.
    pub fn is_outermost(&self) -> bool {
        self.flags() & 1 != 0
    }

    /// Whether it may set the stack pointer to a value that [`frame_sizes`](Self::frame_sizes) doesn't follow.
    pub fn moves_stack(&self) -> bool {
        self.flags() & 2 != 0
    }

    /// The table also names C code that Go's linker took in.
    pub fn is_written_in_go(&self) -> bool {
        self.field(4).is_some_and(|frame_sizes| frame_sizes != 0)
    }

    pub fn name(&self) -> Option<Vec<u8>> {
        self.table.string(self.table.module.names, self.field(1)?)
    }

    /// Runs of instructions, each as the address where it ends and the value that holds in it.
    fn runs(&self, table: u32) -> impl Iterator<Item = (u64, i32)> {
        let bytes = self.table.pages.bytes(self.table.module.values + u64::from(table));
        let mut bytes = bytes.take(if table == 0 { 0 } else { MAX_TABLE_BYTES });
        let (start, mut end, mut value) = (self.start, self.start, -1i32);
        std::iter::from_fn(move || {
            let zigzag = varint(&mut bytes).filter(|&change| change != 0 || end == start)?;
            value = value.wrapping_add((zigzag >> 1) as i32 ^ -((zigzag & 1) as i32));
            end = end.checked_add(u64::from(varint(&mut bytes)?) * u64::from(module::QUANTUM))?;
            Some((end, value))
        })
    }

    fn value(&self, table: u32, address: u64) -> Option<u32> {
        self.runs(table).find(|&(end, _)| address < end)?.1.try_into().ok()
    }

    /// How far the stack pointer has fallen since the entry, as the end of each run of instructions and its size. C code that
    /// Go's linker took in has none.
    pub fn frame_sizes(&self) -> Vec<(u64, i32)> {
        self.runs(self.field(4).unwrap_or(0)).collect()
    }

    fn line(&self, name: Vec<u8>, start_line: Option<u32>, address: u64) -> GoLine {
        let GoFunctions { module, pages } = self.table;
        let file = || {
            let index = u64::from(self.field(8)?) + u64::from(self.value(self.field(5)?, address)?);
            self.table.string(module.files, pages.u32(module.units + 4 * index)?)
        };
        let line = self.field(6).and_then(|table| self.value(table, address)).unwrap_or(0);
        GoLine { name, file: file(), line, start_line: start_line.filter(|_| !module.is_before_1_20).unwrap_or(0) }
    }

    /// The calls that were inlined at `address`, innermost first, each with the address that stands for its call.
    fn inlined(&self, mut address: u64) -> Option<Vec<(GoLine, u64)>> {
        let GoFunctions { module, pages } = self.table;
        let (tables, data) = (self.field(7)?, self.field(self.last_field())?.to_le_bytes()[3]);
        let mut lines = Vec::new();
        if tables <= INLINE_NODES || data <= INLINE_TREE {
            return Some(lines);
        }
        let nodes = self.field(self.last_field() + 1 + u64::from(INLINE_NODES))?;
        let tree = self.field(self.last_field() + 1 + u64::from(tables) + u64::from(INLINE_TREE))?;
        let (width, name_at) = if module.is_before_1_20 { (20, 12) } else { (16, 4) };
        while let Some(node) = self.value(nodes, address) {
            let name_at = module.function_data? + u64::from(tree) + u64::from(node) * width + name_at;
            let name = self.table.string(module.names, pages.u32(name_at)?)?;
            let line = self.line(name, pages.u32(name_at + 8), address);
            address = self.start.checked_add(pages.u32(name_at + 4)?.into())?;
            lines.push((line, address));
            if address >= self.end || lines.len() > MAX_INLINED {
                return None;
            }
        }
        Some(lines)
    }

    /// The addresses by which Go's own stack traces list the callers of what is inlined at `address`, innermost first.
    pub fn inlined_callers(&self, address: u64) -> Vec<u64> {
        self.inlined(address).into_iter().flatten().map(|(_, call)| call).collect()
    }

    /// What runs at `address`: the inlined calls, innermost first, and then this function.
    pub fn lines(&self, address: u64) -> Vec<GoLine> {
        let Some(name) = self.name() else { return Vec::new() };
        match self.inlined(address) {
            Some(inlined) => {
                let own = self.line(name, self.field(9), inlined.last().map_or(address, |&(_, call)| call));
                inlined.into_iter().map(|(line, _)| line).chain([own]).collect()
            }
            // The line would be that of some inlined function.
            None => vec![GoLine { name, file: None, line: 0, start_line: 0 }],
        }
    }
}
