//! The names and lines of methods, by the addresses of their `Method` structures.

use super::epoch::{Epoch, Moment};
use super::streams::{Lines, Stream};
use super::tables::{Field, Tables};
use crate::Cache;
use sojourn_abi::now;
use sojourn_model::{Frame, FrameKind, SharedFrame, text};
use sojourn_process::Memory;
use std::{ops::Range, sync::Arc};

const CACHE_BYTES: usize = 2 << 20;
const MAX_TABLE_BYTES: u64 = 32 << 10;
/// The flag of a method that has a line table.
const HAS_LINES: u64 = 1;
/// A method is read again after so many nanoseconds, as redefining its class frees it without a collection.
const MAX_AGE: u64 = 2_000_000_000;

#[derive(Debug, PartialEq)]
pub struct Method {
    name: Arc<str>,
    file: Option<Arc<str>>,
    lines: Lines,
    pub bytecodes: Range<u64>,
    /// Of its class's constant pool. An interpreted frame holds this too.
    pub pool_cache: u64,
}

impl Method {
    /// `index` is of a bytecode.
    pub fn frame(&self, index: Option<u64>, is_inlined: bool) -> SharedFrame {
        let (file, line) = (self.file.clone(), index.map_or(0, |index| self.lines.at(index)));
        SharedFrame::from(Frame { file, line, is_inlined, ..Frame::named(self.name.clone(), FrameKind::Jvm) })
    }

    fn weight(&self) -> usize {
        size_of::<Self>() + self.name.len() + self.file.as_ref().map_or(0, |file| file.len()) + self.lines.weight() + 64
    }
}

/// What a method's calls are found by.
pub struct Bytecode {
    pub bytes: Vec<u8>,
    pub pool_cache: u64,
    /// Its name without its class's, if the compilers have code of their own for it.
    pub intrinsic: Option<String>,
}

/// Java 11 keeps a class's source file in the class, and later ones in its constant pool.
enum SourceFile {
    InClass(Field),
    InPool(Field),
}

pub struct Layout {
    release: u32,
    intrinsic_id: Option<Field>,
    constant_part: Field,
    constant_part_size: u64,
    words: Field,
    flags: Field,
    code_size: Field,
    name_index: Field,
    pool: Field,
    pool_size: u64,
    pool_length: Field,
    pool_cache: Field,
    caches_pool: Field,
    class: Field,
    class_name: Field,
    source_file: SourceFile,
    symbol_length: Field,
    symbol_text: u64,
}

impl Layout {
    pub fn new(tables: &Tables, release: u32) -> Option<Self> {
        let field = |name| tables.field(name);
        let in_class = || field("InstanceKlass::_source_file_name_index").map(SourceFile::InClass);
        Some(Self {
            release,
            intrinsic_id: field("Method::_intrinsic_id"),
            constant_part: field("Method::_constMethod")?,
            constant_part_size: tables.size("ConstMethod")?,
            words: field("ConstMethod::_constMethod_size")?,
            flags: field("ConstMethod::_flags").or(field("ConstMethod::_flags._flags"))?,
            code_size: field("ConstMethod::_code_size")?,
            name_index: field("ConstMethod::_name_index")?,
            pool: field("ConstMethod::_constants")?,
            pool_size: tables.size("ConstantPool")?,
            pool_length: field("ConstantPool::_length")?,
            pool_cache: field("ConstantPool::_cache")?,
            caches_pool: field("ConstantPoolCache::_constant_pool")?,
            class: field("ConstantPool::_pool_holder")?,
            class_name: field("Klass::_name")?,
            source_file: field("ConstantPool::_source_file_name_index").map(SourceFile::InPool).or_else(in_class)?,
            symbol_length: field("Symbol::_length")?,
            symbol_text: field("Symbol::_body")?.offset,
        })
    }

    fn symbol(&self, memory: &Memory, address: u64) -> Option<Vec<u8>> {
        let length = (self.symbol_length.read(memory, address)? as usize).min(text::MAX_NAME);
        memory.bytes(address.checked_add(self.symbol_text)?, length).filter(|text| !text.is_empty())
    }

    fn constant<T: bytemuck::Pod>(&self, memory: &Memory, pool: u64, index: u64) -> Option<T> {
        memory.read(pool.checked_add(self.pool_size + 8 * (index & 0xffff))?)
    }

    /// That of the `Symbol` of a method's name. HotSpot has one `Symbol` for each text.
    pub fn name_address(&self, memory: &Memory, method: u64) -> Option<u64> {
        let part = memory.bytes(self.constant_part.read(memory, method)?, self.constant_part_size as usize)?;
        self.constant(memory, self.pool.of(&part)?, self.name_index.of(&part)?)
    }

    /// The same for the method that a constant refers to. Its upper half leads to a pair whose lower half is the name.
    pub fn callees_name(&self, memory: &Memory, pool_cache: u64, constant: u16) -> Option<u64> {
        let pool = self.caches_pool.read(memory, pool_cache)?;
        let [_class, name_and_type] = self.constant::<[u16; 2]>(memory, pool, constant.into())?;
        self.constant(memory, pool, self.constant::<u16>(memory, pool, name_and_type.into())?.into())
    }

    pub fn bytecode(&self, memory: &Memory, address: u64) -> Option<Bytecode> {
        let Method { name, bytecodes, pool_cache, .. } = self.read(memory, address)?;
        let is_intrinsic = self.intrinsic_id?.read(memory, address)? != 0;
        let intrinsic = name.rsplit('.').next().filter(|_| is_intrinsic).map(String::from);
        let length = u16::try_from(bytecodes.end - bytecodes.start).ok()?;
        Some(Bytecode { bytes: memory.bytes(bytecodes.start, length.into())?, pool_cache, intrinsic })
    }

    fn read(&self, memory: &Memory, address: u64) -> Option<Method> {
        let part_address = self.constant_part.read(memory, address)?;
        let part = memory.bytes(part_address, self.constant_part_size as usize)?;
        let pool_address = self.pool.of(&part)?;
        let pool = memory.bytes(pool_address, self.pool_size as usize)?;
        // The methods that HotSpot makes for method handles have no cache.
        let pool_cache = self.pool_cache.of(&pool)?;
        if pool_cache != 0 && self.caches_pool.read(memory, pool_cache)? != pool_address {
            return None;
        }
        let constant = |index: u64| {
            let index = Some(index).filter(|&index| index > 0 && Some(index) < self.pool_length.of(&pool))?;
            self.symbol(memory, memory.pointer(pool_address, index.checked_mul(8)?.checked_add(self.pool_size)?)?)
        };
        let class = self.class.of(&pool)?;
        let class_name = self.symbol(memory, self.class_name.read(memory, class)?)?;
        let name = full_name(&class_name, &constant(self.name_index.of(&part)?)?);
        let file = constant(match self.source_file {
            SourceFile::InClass(index) => index.read(memory, class)?,
            SourceFile::InPool(index) => index.of(&pool)?,
        });

        // The bytecodes follow the structure, and the line table follows them.
        let start = part_address.checked_add(self.constant_part_size)?;
        let bytecodes = start..start.checked_add(self.code_size.of(&part)?)?;
        let rest = part_address.checked_add(self.words.of(&part)?.checked_mul(8)?)?.checked_sub(bytecodes.end)?;
        let mut lines = Lines::default();
        if self.flags.of(&part)? & HAS_LINES != 0 && rest <= MAX_TABLE_BYTES {
            lines = Lines::decode(Stream::new(&memory.bytes(bytecodes.end, rest as usize)?, self.release));
        }
        Some(Method { name, file: file.map(|file| text::clean(&file, text::MAX_NAME)), lines, bytecodes, pool_cache })
    }
}

/// Without the address and the serial number that a generated class has, which differ from run to run.
fn full_name(class: &[u8], method: &[u8]) -> Arc<str> {
    const LAMBDA: &[u8] = b"$$Lambda";
    let without = |name: &[u8], start: &[u8], is_digit: fn(&u8) -> bool| {
        let digits = name.iter().rev().take_while(|&byte| is_digit(byte)).count();
        name[..name.len() - digits].strip_suffix(start).filter(|_| digits > 0).map(<[u8]>::len)
    };
    let class = &class[..without(class, b"+0x", u8::is_ascii_hexdigit).unwrap_or(class.len())];
    let end = without(class, b"$", u8::is_ascii_digit).filter(|&end| class[..end].ends_with(LAMBDA));
    let class = class[..end.unwrap_or(class.len())].iter().map(|&byte| if byte == b'/' { b'.' } else { byte });
    text::clean(&class.chain([b'.']).chain(method.iter().copied()).collect::<Vec<_>>(), text::MAX_NAME)
}

/// As Java's source writes it. An array's own name is a descriptor, such as `[[I` or `[Ljava/lang/String;`.
fn source_name(class: &[u8]) -> String {
    const PRIMITIVES: [&str; 8] = ["Bbyte", "Cchar", "Ddouble", "Ffloat", "Iint", "Jlong", "Sshort", "Zboolean"];
    let (dimensions, element) = class.split_at(class.iter().take_while(|&&byte| byte == b'[').count());
    let element = match element {
        _ if dimensions.is_empty() => element,
        [b'L', name @ .., b';'] => name,
        _ => PRIMITIVES.iter().find_map(|it| it.as_bytes().strip_prefix(element)).unwrap_or(element),
    };
    format!("{}{}", full_name(element, b"").trim_end_matches('.'), "[]".repeat(dimensions.len()))
}

struct Known {
    method: Arc<Method>,
    /// It was what ran at its address all this time.
    since: u64,
    read_at: u64,
    /// An epoch in which a thread ran it, so that it lasts to that one's end.
    alive_in: Option<u64>,
}

pub struct Methods {
    pub layout: Layout,
    epoch: Epoch,
    known: Cache<u64, Known>,
}

impl Methods {
    pub fn new(layout: Layout, epoch: Epoch) -> Self {
        Self { layout, epoch, known: Cache::new(CACHE_BYTES) }
    }

    /// The method at `address`, and whether it is proved to be the sample's. It is read unless what was read since
    /// `not_before` still holds and `fits`.
    pub fn get(
        &mut self,
        moment: &Moment<'_>,
        address: u64,
        not_before: u64,
        fits: impl Fn(&Method) -> bool,
    ) -> Option<(Arc<Method>, bool)> {
        let (sample, epoch) = (moment.sample, self.epoch.after(moment.sample));
        let known = self.known.get(&address).filter(|known| fits(&known.method));
        if let Some(known) = known.as_ref().filter(|known| known.since <= sample.time && known.read_at >= not_before) {
            let age = sample.time.saturating_sub(known.read_at);
            if age == 0 || known.alive_in == Some(epoch) && age < MAX_AGE {
                return Some((known.method.clone(), true));
            }
        }
        let read_at = now();
        let method = self.layout.read(sample.memory, address).filter(fits)?;
        let same = known.filter(|known| *known.method == method).map(|known| (known.method.clone(), known.since));
        let (method, since) = same.unwrap_or_else(|| (method.into(), now()));
        let vouched = self.epoch.vouch(moment);
        let (since, alive_in) = (since.min(vouched.unwrap_or(since)), vouched.map(|_| self.epoch.since));
        self.known.insert(address, Known { method: method.clone(), since, read_at, alive_in }, method.weight());
        Some((method, since <= sample.time))
    }

    pub fn class_name(&self, memory: &Memory, class: u64) -> Option<String> {
        Some(source_name(&self.layout.symbol(memory, self.layout.class_name.read(memory, class)?)?))
    }

    pub fn weight(&self) -> usize {
        self.known.weight()
    }

    pub fn age(&mut self) {
        self.known.age();
    }

    pub fn forget(&mut self) {
        self.known.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_the_same_in_every_run() {
        for (class, expected) in [
            ("java/util/Map$Entry", "java.util.Map$Entry.run"),
            ("a/Outer$1", "a.Outer$1.run"),
            ("a/B$$Lambda$14", "a.B$$Lambda.run"),
            ("a/B$$Lambda$14+0x0000000800c03000", "a.B$$Lambda.run"),
            ("a/B$$Lambda+0x00007f5c2c000a00", "a.B$$Lambda.run"),
            ("Face\n", "Face\\n.run"),
        ] {
            assert_eq!(&*full_name(class.as_bytes(), b"run"), expected);
        }
    }

    #[test]
    fn a_class_is_named_as_in_the_source() {
        let names = ["java/util/HashMap$Node", "[[I", "[Ljava/lang/String;", "B"].map(|it| source_name(it.as_bytes()));
        assert_eq!(names, ["java.util.HashMap$Node", "int[][]", "java.lang.String[]", "B"]);
    }
}
