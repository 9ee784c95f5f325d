//! All that is shown of one function, read at once, so that it outlasts the objects that it came from.

use super::heap::Heap;
use super::identity::Identity;
use super::positions::{self, row_at};
use super::source::Index;
use crate::{Cache, frame_weight};
use sojourn_model::{Frame, FrameKind, text};
use std::{ops::Range, sync::Arc};

/// A longer function is the wrapper of a bundle, which runs once and is never optimized.
const MAX_KEPT_LINES: usize = 16 << 10;

#[derive(Default)]
struct Lines {
    /// Its characters in its script.
    range: Range<u32>,
    first: u32,
    /// Where each further one starts.
    starts: Vec<u32>,
}

pub struct Function {
    /// At its first line.
    pub frame: Frame,
    lines: Lines,
    /// The line from each offset in its bytecode on.
    rows: Vec<(u32, u32)>,
}

impl Lines {
    fn read(heap: &Heap<'_>, identity: &Identity, index: &mut Index) -> Option<Self> {
        let (scope, offset) = identity.range;
        let source = identity.script.source;
        // The end of a module's wrapper may lie past that of its source.
        let range = heap.integer(scope, offset)?..heap.integer(scope, offset + 8)?.min(heap.length(source)?);
        let (before, starts) = index.lines(heap, source, range.clone())?;
        Some(Self { range, first: (before + 1).saturating_add_signed(identity.script.line_offset), starts })
    }

    fn of(&self, offset: Option<u32>) -> u32 {
        let offset = offset.filter(|offset| (self.range.start..=self.range.end).contains(offset));
        let further = offset.map_or(0, |offset| self.starts.partition_point(|&start| start <= offset));
        self.first.saturating_add(further as u32)
    }
}

impl Heap<'_> {
    /// From a function's data, which is baseline code once it has some.
    pub fn bytecode(&self, mut data: u64) -> Option<u64> {
        if self.type_of(data)? == self.layout.code_type {
            data = self.field(data, self.layout.v8.code_deopt)?;
        }
        (self.type_of(data)? == self.layout.bytecode_type).then_some(data)
    }

    /// Those of a function and its script, each of which may lack one. `None` if one has died.
    fn names(&self, identity: &Identity) -> Option<[Option<Arc<str>>; 2]> {
        let read = |string: Option<u64>| match string.filter(|&string| self.length(string) > Some(0)) {
            Some(string) => self.text(string).map(Some),
            None => Some(None),
        };
        Some([read(identity.name)?, read(Some(identity.script.name))?])
    }
}

impl Function {
    /// `None` unless `shared` has the fingerprint, both before and after all was read.
    pub fn read(heap: &Heap<'_>, shared: u64, print: u64, indexes: &mut Cache<u64, Index>) -> Option<Self> {
        let identity = heap.identity(shared).filter(|identity| identity.print == print)?;
        let names = heap.names(&identity)?;
        let mut index = indexes.get(&identity.script.print).cloned().unwrap_or_default();
        let mut lines = Lines::read(heap, &identity, &mut index).unwrap_or_default();
        let table =
            heap.bytecode(identity.data).and_then(|bytecode| heap.field(bytecode, heap.layout.bytecode_positions));
        let table = table.and_then(|table| heap.byte_array(table)).unwrap_or_default();
        let after = Identity { data: identity.data, ..heap.identity(shared)? };
        (after == identity && heap.names(&identity)? == names).then_some(())?;

        let bytes = index.weight();
        indexes.insert(identity.script.print, index, bytes);
        let rows = positions::rows(&table, heap.layout.encoding);
        let mut rows: Vec<_> = rows.map(|(offset, position)| (offset, lines.of(position.offset))).collect();
        rows.dedup_by_key(|row| row.1);
        rows.shrink_to_fit();
        if lines.starts.len() > MAX_KEPT_LINES {
            lines.starts = Vec::new();
        }
        let [name, file] = names;
        let file = file.map(|file| file.strip_prefix("file://").map_or_else(|| file.clone(), Arc::from));
        let name = name.unwrap_or_else(|| anonymous(file.as_deref(), lines.first));
        Some(Self { frame: Frame { file, line: lines.first, ..Frame::named(name, FrameKind::V8) }, lines, rows })
    }

    /// The line of a character of its script.
    pub fn line_of(&self, offset: Option<u32>) -> u32 {
        self.lines.of(offset)
    }

    pub fn line_of_bytecode(&self, offset: u32) -> u32 {
        row_at(&self.rows, offset).unwrap_or(self.lines.first)
    }

    pub fn weight(&self) -> usize {
        size_of::<Self>() + frame_weight(&self.frame) + 4 * self.lines.starts.capacity() + 8 * self.rows.capacity()
    }
}

/// A graph would join all functions without a name into one.
fn anonymous(file: Option<&str>, line: u32) -> Arc<str> {
    let name = match (file.and_then(|file| file.rsplit('/').next()), line) {
        (None, _) => "(anonymous)".into(),
        (Some(file), 0) => format!("(anonymous {file})"),
        (Some(file), _) => format!("(anonymous {file}:{line})"),
    };
    text::clean(name.as_bytes(), text::MAX_NAME)
}

#[cfg(test)]
mod tests {
    use super::super::fake::Fake;
    use super::*;
    use proptest::{prelude::*, sample};

    fn read(fake: &Fake, shared: u64, print: u64) -> Option<Frame> {
        Function::read(&fake.heap(), shared, print, &mut Cache::new(1000)).map(|function| function.frame)
    }

    #[test]
    fn a_function_has_its_name_or_else_its_place() {
        let mut fake = Fake::default();
        for (name, shown) in [("größe\u{1b}", "größe\\u{1b}"), ("名前", "名前"), ("", "(anonymous a.mjs:3)")] {
            let shared = fake.function(name, "file:///app/a.mjs", "\n\r\n() => 1");
            let frame = read(&fake, shared, fake.heap().function_print(shared)).unwrap();
            assert_eq!((&*frame.name, frame.file.as_deref(), frame.line), (shown, Some("/app/a.mjs"), 3));
        }
    }

    #[test]
    fn a_joined_name_gives_no_frame_once_a_part_has_died_or_is_anothers() {
        for (replacement, kind) in [("two", 40), ("one", 200)] {
            let mut fake = Fake::default();
            let [folder, stem, ending] = ["/app/", "one", ".js"].map(|text| fake.text(text));
            let start = fake.object(41, &[8 << 32, folder, stem]);
            let file = fake.object(41, &[11 << 32, start, ending]);
            let shared = fake.function_in("first", file, "() => 1");
            let print = fake.heap().function_print(shared);
            assert_eq!(read(&fake, shared, print).unwrap().file.as_deref(), Some("/app/one.js"));

            let [a, b, c] = replacement.as_bytes().try_into().unwrap();
            fake.object(kind, &[3 << 32 | 3, u64::from_le_bytes([a, b, c, 0, 0, 0, 0, 0])]);
            let successor = fake.objects.last().unwrap().clone();
            fake.objects
                .iter_mut()
                .find(|it| it.as_ptr().addr() as u64 + 1 == stem)
                .unwrap()
                .copy_from_slice(&successor);
            assert_eq!(read(&fake, shared, print), None);
        }
    }

    proptest! {
        /// As when objects have died, and others have taken their places.
        #[test]
        fn a_changed_heap_gives_the_same_name_or_none(changes in proptest::collection::vec(any::<[sample::Index; 3]>(), 1..4)) {
            let mut fake = Fake::default();
            let shared = fake.function("first", "/app/one.js", "\n() => 1");
            let print = fake.heap().function_print(shared);
            fake.function("other", "/app/two.js", "\n() => 1");
            let words = fake.objects.concat();
            for [object, field, word] in changes {
                *field.get_mut(object.get_mut(&mut fake.objects).as_mut_slice()) = *word.get(&words);
            }
            if let Some(frame) = read(&fake, shared, print) {
                prop_assert_eq!((&*frame.name, frame.file.as_deref()), ("first", Some("/app/one.js")));
            }
        }
    }
}
