//! Which release a file is, and where that keeps things. Two of its own functions tell, so no release needs a table.

use crate::weave::{code_of, cold_part};
use sojourn_abi::php::Php;
use sojourn_binary::Elf;
use sojourn_machine::{Flow, Operand, fields, instructions};
use sojourn_symbols::exported::{self, Symbol};
use std::ops::Range;

pub const MARKER: &str = "zend_is_executing";
const GLOBALS: &str = "executor_globals";
const GETS_FILE: &str = "zend_get_executed_filename_ex";
const LOOP: &str = "execute_ex";
const BEFORE_VERSION: &[u8] = b"X-Powered-By: PHP/";
const OLDEST: (u8, u8) = (7, 4);
const MAX_CONSTANT_BYTES: u64 = 64 << 20;
const CHUNK: u64 = 256 << 10;
/// `filename` lies further into a function than any field of a frame does, and less far than the executor's globals.
const FILE_OFFSETS: Range<u64> = 96..400;
/// The hybrid interpreter has its handlers inside its loop. The others call them, and their loop is tiny.
const MIN_HYBRID_BYTES: u64 = 4096;

/// Addresses are the file's own.
pub struct Layout {
    /// Such as `PHP 8.2`.
    pub version: String,
    current_frame: u64,
    function_file: u64,
    /// All of the interpreter's machine code.
    pub code: Range<u64>,
    pub main_loop: Range<u64>,
    pub cold_loop: Range<u64>,
    /// In the hybrid interpreter, a jump to the next handler. OPcache's JIT code is entered so, and uses the loop's frame.
    pub dispatch: Option<u64>,
}

fn release(elf: &Elf) -> Option<(u8, u8)> {
    let constants = elf.layout.section(".rodata")?;
    let in_chunk = |start: u64| {
        let length = (constants.size - start).min(CHUNK + 32) as usize;
        let bytes = elf.content.read(constants.offset.checked_add(start)?, length)?;
        let after = &bytes[memchr::memmem::find(&bytes, BEFORE_VERSION)? + BEFORE_VERSION.len()..];
        let mut numbers = after.split(|&byte| byte == b'.').map(|it| str::from_utf8(it).ok()?.parse().ok());
        numbers.next()?.zip(numbers.next()?)
    };
    (0..constants.size.min(MAX_CONSTANT_BYTES)).step_by(CHUNK as usize).find_map(in_chunk)
}

fn reads(elf: &Elf, function: Symbol) -> Option<impl Iterator<Item = Operand>> {
    Some(fields::read_by(&code_of(elf, function)?, function.address).into_iter())
}

impl Layout {
    pub fn of(elf: &Elf) -> Result<Self, String> {
        let (major, minor) = release(elf).ok_or("an unusual build of PHP")?;
        let version = format!("PHP {major}.{minor}");
        let symbols = exported::starting_with(elf, &[MARKER, GLOBALS, GETS_FILE, LOOP]);
        let [is_executing, globals, gets_file, main_loop] =
            [MARKER, GLOBALS, GETS_FILE, LOOP].map(|name| symbols.get(name).copied());
        if (major, minor) < OLDEST {
            return Err(version);
        }
        let globals = globals.ok_or_else(|| format!("a thread-safe build of {version}"))?;
        let read = || Self::read(elf, version.clone(), globals, [is_executing?, gets_file?, main_loop?]);
        read().ok_or_else(|| format!("an unusual build of {version}"))
    }

    fn read(elf: &Elf, version: String, globals: Symbol, functions: [Symbol; 3]) -> Option<Self> {
        let [is_executing, gets_file, main_loop] = functions;
        let in_globals = |operand| match operand {
            Operand::Offset(offset) => offset,
            Operand::Address(address) => address.wrapping_sub(globals.address),
        };
        let current_frame = reads(elf, is_executing)?.map(in_globals).find(|it| (8..globals.size).contains(it))?;
        let is_file = |operand| match operand {
            Operand::Offset(offset) => FILE_OFFSETS.contains(&offset).then_some(offset),
            Operand::Address(_) => None,
        };
        let (code, bytes) = (elf.layout.code_at(main_loop.address)?, code_of(elf, main_loop)?);
        let dispatch = instructions(&bytes, main_loop.address).find(|it| it.flow() == Flow::JumpVia);
        Some(Self {
            version,
            current_frame: globals.address.checked_add(current_frame)?,
            function_file: reads(elf, gets_file)?.find_map(is_file)?,
            code: code.address..code.address.checked_add(code.size)?,
            main_loop: main_loop.address..main_loop.address.checked_add(main_loop.size)?,
            cold_loop: cold_part(elf, main_loop).unwrap_or_default(),
            dispatch: dispatch.filter(|_| main_loop.size >= MIN_HYBRID_BYTES).map(|it| it.address()),
        })
    }

    pub fn recipe(&self, bias: u64) -> Php {
        Php { current_frame: self.current_frame.wrapping_add(bias), function_file: self.function_file }
    }
}
