//! Finds the inlined methods through which compiled code has called a stub, such as that of `System.arraycopy`.
//!
//! Such a call is no safepoint, so the compiler notes nothing for it. The safepoints around it have scopes, though, and
//! the bytecode of their methods shows which calls lead to the intrinsic method that the stub implements.

use super::blobs::Compiled;
use super::methods::{self, Bytecode};
use super::scopes::Scope;
use super::tables::{Field, Tables};
use foldhash::HashMap;
use sojourn_process::Memory;
use std::rc::Rc;

/// HotSpot's default limits for inlining: `FreqInlineSize` and `MaxInlineLevel`.
const MAX_INLINED_BYTES: usize = 325;
const MAX_DEPTH: usize = 15;
/// One search gives up past so many methods, or so many calls.
const MAX_METHODS: usize = 256;
const MAX_CALLS: usize = 2048;
/// So many of the classes and methods that compiled code refers to are tried as the callees of virtual calls.
const MAX_METADATA: u64 = 512;
const MAX_CANDIDATES: usize = 2048;
const MAX_CLASS_METHODS: u32 = 256;
const INVOKE_VIRTUAL: u8 = 182;
const INVOKE_INTERFACE: u8 = 185;
/// A smaller value is an index into a table of virtual methods.
const LOWEST_METHOD: u64 = 1 << 16;
/// Stands for a stub's name where the compiler has put an intrinsic's own loop in its caller.
pub const VECTOR_SEARCHES: &str = "indexOfChar indexOfLatin1 compareToUTF16 compareToLatin1 equals vectorizedMismatch \
    hasNegatives countPositives compress encodeISOArray encodeAsciiArray";
/// Besides `System.arraycopy`, these methods use its stubs.
const COPIERS: [&str; 4] = ["copyof", "copyofrange", "clone", "copymemory"];

/// Where a constant pool's cache has an entry for each of its class's calls.
enum Entries {
    /// Up to Java 21 they follow the cache.
    Inline {
        count: Field,
    },
    Apart {
        array: Field,
        count: Field,
    },
}

pub struct Layout {
    entries: Entries,
    first_entry: u64,
    entry_size: u64,
    /// In an entry: the method that a virtual call was resolved to, that of any other, and the call's constant.
    of_virtual: u64,
    of_others: u64,
    constant: u64,
    /// In a class.
    methods: Field,
}

#[derive(Clone, Copy)]
enum Callee {
    Method(u64),
    /// Whichever method has the `Symbol` at this address as its name.
    Named(u64),
}

impl Layout {
    pub fn new(tables: &Tables) -> Option<Self> {
        let (field, offset) = (|name| tables.field(name), |name| Some(tables.field(name)?.offset));
        let methods = field("InstanceKlass::_methods")?;
        Some(match field("ConstantPoolCache::_resolved_method_entries") {
            Some(array) => Self {
                entries: Entries::Apart { array, count: field("Array<ResolvedMethodEntry>::_length")? },
                first_entry: offset("Array<ResolvedMethodEntry>::_data[0]")?,
                entry_size: tables.size("ResolvedMethodEntry")?,
                of_virtual: 0,
                of_others: 0,
                constant: offset("ResolvedMethodEntry::_cpool_index")?,
                methods,
            },
            None => Self {
                entries: Entries::Inline { count: field("ConstantPoolCache::_length")? },
                first_entry: tables.size("ConstantPoolCache")?,
                entry_size: tables.size("ConstantPoolCacheEntry")?,
                of_virtual: offset("ConstantPoolCacheEntry::_f2")?,
                of_others: offset("ConstantPoolCacheEntry::_f1")?,
                constant: offset("ConstantPoolCacheEntry::_indices")?,
                methods,
            },
        })
    }

    /// Each call, by its bytecode index.
    ///
    /// Every byte is tried as an opcode, as the lengths of HotSpot's own bytecodes differ between releases. An operand
    /// that looks like a call hardly ever has the index of a resolved method after it.
    fn calls(&self, memory: &Memory, methods: &methods::Layout, method: &Bytecode) -> Option<Vec<(u64, Callee)>> {
        let (base, count) = match self.entries {
            Entries::Inline { count } => (method.pool_cache, count),
            Entries::Apart { array, count } => (array.read(memory, method.pool_cache)?, count),
        };
        let count = count.read(memory, base)?;
        let call = |(at, &[opcode, low, high]): (u64, &[u8; 3])| {
            let index = u64::from(u16::from_le_bytes([low, high]));
            ((INVOKE_VIRTUAL..=INVOKE_INTERFACE).contains(&opcode) && index < count).then_some(())?;
            let entry = base.checked_add(self.first_entry + index * self.entry_size)?;
            let word = if opcode == INVOKE_VIRTUAL { self.of_virtual } else { self.of_others };
            let resolved = memory.pointer(entry, word).filter(|&it| it >= LOWEST_METHOD && opcode != INVOKE_INTERFACE);
            let named = || {
                let constant = memory.read(entry.checked_add(self.constant)?)?;
                let is_virtual = [INVOKE_VIRTUAL, INVOKE_INTERFACE].contains(&opcode);
                is_virtual.then(|| methods.callees_name(memory, method.pool_cache, constant))?
            };
            Some((at, resolved.map(Callee::Method).or_else(|| named().map(Callee::Named))?))
        };
        Some((0..).zip(method.bytes.array_windows()).filter_map(call).take(MAX_CALLS).collect())
    }

    /// Nothing but rubbish if `class` is none.
    fn methods_of(&self, memory: &Memory, class: u64) -> Option<Vec<u64>> {
        let array = self.methods.read(memory, class)?;
        let count = memory.read::<u32>(array).filter(|&count| count <= MAX_CLASS_METHODS)?;
        words(memory, array.checked_add(8)?, count.into())
    }
}

fn words(memory: &Memory, address: u64, count: u64) -> Option<Vec<u64>> {
    Some(memory.bytes(address, 8 * count as usize)?.as_chunks().0.iter().map(|it| u64::from_le_bytes(*it)).collect())
}

/// A stub is named after its method, as `sha256_implCompress` is after `implCompress0` and `libmExp` after `exp`.
fn implements(stub: &str, method: &str) -> bool {
    let (stub, method) = (stub.to_ascii_lowercase(), method.to_ascii_lowercase());
    let method = method.trim_start_matches("impl").trim_end_matches('0').replace("multiblock", "mb");
    stub.contains(&method) || stub.contains("arraycopy") && COPIERS.contains(&&*method)
}

/// What a search needs of one method.
#[derive(Default)]
struct Node {
    is_target: bool,
    can_be_inlined: bool,
    calls: Vec<(u64, Callee)>,
}

pub struct Search<'a> {
    memory: &'a Memory,
    layout: &'a Layout,
    methods: &'a methods::Layout,
    stub: &'a str,
    nodes: HashMap<u64, Rc<Node>>,
    calls_left: usize,
    /// The methods that virtual calls may have been inlined as, each with its name's address.
    candidates: Vec<(u64, u64)>,
}

impl<'a> Search<'a> {
    pub fn new(memory: &'a Memory, layout: &'a Layout, methods: &'a methods::Layout, stub: &'a str) -> Self {
        Self { memory, layout, methods, stub, nodes: HashMap::default(), calls_left: MAX_CALLS, candidates: Vec::new() }
    }

    /// Where the compiler inlines a virtual call, the code checks the receiver's class, or depends on the method's being
    /// the only one. Either way, its table of metadata has that class or that method.
    fn read_candidates(&mut self, code: &Compiled) -> Option<()> {
        let count = (code.metadata.end.checked_sub(code.metadata.start)? / 8).min(MAX_METADATA);
        let with_methods = |item| self.layout.methods_of(self.memory, item).into_iter().flatten().chain([item]);
        let all = words(self.memory, code.metadata.start, count)?.into_iter().flat_map(with_methods);
        let with_name = |method| Some((self.methods.name_address(self.memory, method)?, method));
        self.candidates = all.take(MAX_CANDIDATES).filter_map(with_name).collect();
        self.candidates.sort_unstable();
        self.candidates.dedup();
        Some(())
    }

    fn possible(&self, callee: Callee) -> Vec<u64> {
        match callee {
            Callee::Method(method) => vec![method],
            Callee::Named(name) => self.candidates.iter().filter(|it| it.0 == name).map(|it| it.1).collect(),
        }
    }

    /// `None` once the search has read too much.
    fn node(&mut self, method: u64) -> Option<Rc<Node>> {
        if self.nodes.len() >= MAX_METHODS {
            return self.nodes.get(&method).cloned();
        }
        let read = || {
            let code = self.methods.bytecode(self.memory, method)?;
            Some(Node {
                is_target: code.intrinsic.as_ref().is_some_and(|name| implements(self.stub, name)),
                can_be_inlined: code.bytes.len() <= MAX_INLINED_BYTES,
                calls: self.layout.calls(self.memory, self.methods, &code).unwrap_or_default(),
            })
        };
        Some(self.nodes.entry(method).or_insert_with(|| read().unwrap_or_default().into()).clone())
    }

    /// Adds each chain of calls from `method` to the intrinsic, outermost first and after `path`.
    fn find_paths(&mut self, method: u64, path: &mut Vec<Scope>, found: &mut Vec<Vec<Scope>>) -> Option<()> {
        let caller = self.node(method)?;
        let each = |&(index, callee): &(u64, Callee)| self.possible(callee).into_iter().map(move |it| (index, it));
        for (bytecode_index, callee) in Vec::from_iter(caller.calls.iter().flat_map(each)) {
            self.calls_left = self.calls_left.checked_sub(1)?;
            let node = self.node(callee)?;
            path.push(Scope { method, bytecode_index: Some(bytecode_index) });
            if node.is_target {
                found.push(path.clone());
            } else if node.can_be_inlined && path.len() < MAX_DEPTH && path.iter().all(|it| it.method != callee) {
                self.find_paths(callee, path, found)?;
            }
            path.pop();
        }
        Some(())
    }

    /// Whether the innermost of these scopes stands at a call of the intrinsic itself.
    fn is_at_call(&mut self, scopes: &[Scope]) -> Option<bool> {
        let Scope { method, bytecode_index } = *scopes.first()?;
        let &(_, callee) = self.node(method)?.calls.iter().find(|call| Some(call.0) == bytecode_index)?;
        self.possible(callee).into_iter().try_fold(false, |so_far, it| Some(so_far || self.node(it)?.is_target))
    }

    /// The scopes of the stub's call, innermost first. `nearby` has those of safepoints around it, the nearest first.
    /// Where several chains of calls fit, it gives the part that they share.
    pub fn scopes(&mut self, code: &Compiled, nearby: &[Vec<Scope>]) -> Option<Vec<Scope>> {
        // An intrinsic that checks its arguments has safepoints of its own, for when they fail.
        if let Some(own) = nearby.iter().find(|scopes| self.is_at_call(scopes) == Some(true)) {
            return Some(own.clone());
        }
        let nearest = nearby.first()?;
        self.read_candidates(code);
        for (depth, scope) in nearest.iter().enumerate() {
            let mut paths = Vec::new();
            self.find_paths(scope.method, &mut Vec::new(), &mut paths)?;
            if let Some(shared) = paths.into_iter().reduce(shared_part) {
                return Some(shared.into_iter().rev().chain(nearest[depth + 1..].iter().copied()).collect());
            }
        }
        None
    }
}

/// Of two paths from one method. A method in which they go through different calls has no line.
fn shared_part(path: Vec<Scope>, other: Vec<Scope>) -> Vec<Scope> {
    let shared = path.into_iter().zip(other).take_while(|(ours, theirs)| ours.method == theirs.method);
    shared.map(|(ours, theirs)| if ours == theirs { ours } else { Scope { bytecode_index: None, ..ours } }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stub_is_matched_with_its_method_by_name() {
        for (stub, method) in [
            ("jbyte_disjoint_arraycopy", "arraycopy"),
            ("oop_disjoint_arraycopy_uninit", "copyOf"),
            ("sha256_implCompressMB", "implCompressMultiBlock0"),
            ("aescrypt_encryptBlock", "implEncryptBlock"),
            ("libmExp", "exp"),
        ] {
            assert!(implements(stub, method), "{stub}");
        }
        assert!(!implements("libmExp", "pow") && !implements("updateBytesCRC32", "clone"));
    }

    #[test]
    fn two_paths_share_only_the_methods_above_their_fork() {
        let path = |calls: &[(u64, u64)]| {
            Vec::from_iter(calls.iter().map(|&(method, index)| Scope { method, bytecode_index: Some(index) }))
        };
        let shared = shared_part(path(&[(1, 0), (2, 3), (3, 0)]), path(&[(1, 0), (2, 6), (4, 0)]));
        assert_eq!(shared, [path(&[(1, 0)])[0], Scope { method: 2, bytecode_index: None }]);
    }
}
