//! The names of methods and classes. A stripped Ruby has no symbol for its table of names, and the fields of a class
//! move in each release. So both are found by what they must hold: the operator `+`, and the class `Object`.

use super::layout::Layout;
use super::objects::Objects;
use sojourn_abi::ruby::RUBY_METHOD_DEFINITION;
use std::sync::Arc;

const MAX_DATA_BYTES: u64 = 256 << 10;
/// The table has an array for so many names, each with its string and its symbol.
const NAMES_PER_ARRAY: u64 = 512;
/// A larger id has its scope in its four lowest bits.
const MAX_OPERATOR_ID: u64 = 0xff;
const CLASS_WORDS: usize = 20;
const VM_WORDS: usize = 128;
const MAX_VARIABLES: usize = 256;
const NO_SHAPE: u64 = 0xffff_ffff;
/// Indices of words: in an object, in a method's entry, and in its definition.
const CLASS: usize = 1;
const OWNER: usize = 4;
const ORIGINAL_ID: usize = 4;

/// Where a class has its name, and a singleton class its object.
#[derive(Clone, Copy)]
enum Classes {
    /// In 3.1 they are instance variables, in a hash table.
    InTable,
    /// In 3.2 they are in an array, which the class's shape describes. This is the list of all shapes.
    ByShape(u64),
    /// From 3.3 they are fields, with these indices.
    InFields { name: usize, attached: usize },
}

#[derive(Clone, Copy)]
pub struct Names {
    /// The variable that holds the array of arrays.
    table: u64,
    classes: Classes,
}

fn name_in(objects: Objects<'_>, table: u64, id: u64) -> Option<Arc<str>> {
    let serial = if id > MAX_OPERATOR_ID { id >> 4 } else { id };
    let array = objects.element(table, serial / NAMES_PER_ARRAY)?;
    objects.text(objects.element(array, 2 * (serial % NAMES_PER_ARRAY))?)
}

fn find_table(objects: Objects<'_>, layout: &Layout, bias: u64) -> Option<u64> {
    let start = layout.data.start.wrapping_add(bias) & !7;
    let data = objects.memory.bytes(start, (layout.data.end - layout.data.start).min(MAX_DATA_BYTES) as usize)?;
    let is_table = |word: &[u8; 8]| name_in(objects, u64::from_le_bytes(*word), b'+'.into()).as_deref() == Some("+");
    Some(start + 8 * data.as_chunks().0.iter().position(is_table)? as u64)
}

/// The VM has the list twice in a row, as its first shape is the root, which has no parent.
fn find_shapes(objects: Objects<'_>, vm: u64) -> Option<u64> {
    let words: [u64; VM_WORDS] = objects.memory.read(objects.word(vm, 0)?)?;
    let is_root = |shape| objects.word(shape, 3).is_some_and(|word| word >> 32 == NO_SHAPE);
    words.array_windows().find(|[list, root]| list == root && is_root(*root)).map(|pair| pair[0])
}

fn find_fields(objects: Objects<'_>, object_class: u64) -> Option<Classes> {
    let words = |class| objects.memory.read::<[u64; CLASS_WORDS]>(class);
    let name = words(object_class)?.into_iter().position(|it| objects.text(it).as_deref() == Some("Object"))?;
    let attached = words(objects.word(object_class, CLASS)?)?.into_iter().position(|it| it == object_class)?;
    Some(Classes::InFields { name, attached })
}

impl Names {
    /// `None` while the interpreter is still starting.
    pub fn find(objects: Objects<'_>, layout: &Layout, bias: u64) -> Option<Self> {
        let object_class = objects.word(layout.object_class.wrapping_add(bias), 0)?;
        let classes = match layout.release {
            (3, 1) => Classes::InTable,
            (3, 2) => Classes::ByShape(find_shapes(objects, layout.vm?.wrapping_add(bias))?),
            _ => find_fields(objects, object_class)?,
        };
        let names = Self { table: find_table(objects, layout, bias)?, classes };
        (names.class_name(objects, object_class).as_deref() == Some("Object")).then_some(names)
    }

    fn name(self, objects: Objects<'_>, id: u64) -> Option<Arc<str>> {
        name_in(objects, objects.word(self.table, 0)?, id)
    }

    /// One of the instance variables in which a class kept its own facts before 3.3.
    fn variable(self, objects: Objects<'_>, class: u64, wanted: &str) -> Option<u64> {
        let is_wanted = |id| self.name(objects, id).as_deref() == Some(wanted);
        if let Classes::ByShape(shapes) = self.classes {
            let shape = |id: u64| objects.memory.read::<[u64; 4]>(shapes.wrapping_add(32 * id));
            let parent = |it: &[u64; 4]| Some(it[3] >> 32).filter(|&id| id != NO_SHAPE).and_then(shape);
            let mut ancestry = std::iter::successors(shape(objects.word(class, 0)? >> 32), parent).take(MAX_VARIABLES);
            let [_, _, count, _] = ancestry.find(|it| is_wanted(it[1]))?;
            return objects.word(objects.word(class, 4)?, (count as u32).checked_sub(1)? as usize);
        }
        let [.., first, end, entries]: [u64; 7] = objects.memory.read(objects.word(objects.word(class, 3)?, 1)?)?;
        let entry = |nth: u64| objects.memory.read::<[u64; 3]>(entries.wrapping_add(nth.wrapping_mul(24)));
        // A deleted entry has all ones for its hash.
        let mut all = (first..end).take(MAX_VARIABLES).map_while(entry).filter(|[hash, ..]| *hash != u64::MAX);
        all.find(|&[_, id, _]| is_wanted(id)).map(|[.., value]| value)
    }

    /// `None` for an anonymous class. Ruby's provisional name for one has its address, which must not leave the host.
    fn class_name(self, objects: Objects<'_>, class: u64) -> Option<Arc<str>> {
        let name = match self.classes {
            Classes::InFields { name, .. } => objects.word(class, name),
            _ => self.variable(objects, class, "__classpath__"),
        };
        objects.text(name?).filter(|name| !name.contains("#<"))
    }

    /// The object whose singleton class this is.
    fn attached(self, objects: Objects<'_>, class: u64) -> Option<u64> {
        let object = match self.classes {
            Classes::InFields { attached, .. } => objects.word(class, attached),
            _ => self.variable(objects, class, "__attached__"),
        };
        object.filter(|&object| objects.word(object, CLASS) == Some(class))
    }

    /// As backtraces have it since 3.4: `Order#total`, `Order.find`, or without a class if that has no name.
    pub fn of_method(self, objects: Objects<'_>, entry: u64) -> Option<Arc<str>> {
        let name = self.name(objects, objects.word(objects.word(entry, RUBY_METHOD_DEFINITION)?, ORIGINAL_ID)?)?;
        let is_class = |&object: &u64| objects.word(object, 0).is_some_and(|flags| matches!(flags & 0x1f, 2 | 3));
        let owner = objects.word(entry, OWNER)?;
        let (class, separator) = self.attached(objects, owner).map_or((owner, '#'), |object| (object, '.'));
        let class = Some(class).filter(is_class).and_then(|class| self.class_name(objects, class));
        Some(class.map_or(name.clone(), |class| format!("{class}{separator}{name}").into()))
    }
}
