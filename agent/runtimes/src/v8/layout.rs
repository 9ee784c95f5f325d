//! Where one build of V8 keeps things: from its `v8dbg_` symbols, and by its version where it publishes nothing.

use super::positions::Encoding;
use foldhash::HashMap;
use sojourn_abi::v8::*;
use sojourn_binary::Elf;
use sojourn_symbols::exported::{self, Symbol};

const VERSION: &str = "_ZN2v88internal7Version6m";
const BYTECODE_SIZES: &str = "_ZN2v88internal11interpreter9Bytecodes14kBytecodeSizesE";
/// V8's, with Node's. What isn't published is known for these. A later release is taken to be like the last.
const RELEASES: [((u32, u32), u32); 5] = [((11, 3), 20), ((12, 4), 22), ((13, 6), 24), ((14, 1), 25), ((14, 6), 26)];
/// Below a function's frame pointer.
pub const CONTEXT: u64 = 8;
pub const FUNCTION: u64 = 16;
pub const BYTECODE: u64 = 32;
pub const BYTECODE_OFFSET: u64 = 40;
/// From a string's start.
pub const STRING_LENGTH: u64 = 12;
/// What the readers take for granted. Compressed pointers, as Electron has them, fail here.
const CONSTANTS: [(&str, i64); 12] = [
    ("TaggedSize", 8),
    ("SmiShiftSize", 31),
    ("class_Map__instance_type__", V8_MAP_TYPE as i64),
    ("class_FixedArray__data__", V8_ARRAY_DATA as i64),
    ("class_SeqOneByteString__chars__", V8_STRING_DATA as i64),
    ("class_String__length__", STRING_LENGTH as i64),
    ("class_Script__source__", V8_SCRIPT_SOURCE as i64),
    ("class_Script__name__", V8_SCRIPT_NAME as i64),
    ("class_Script__line_ends__", V8_SCRIPT_ID as i64 - 8),
    ("off_fp_function", -(FUNCTION as i64)),
    ("off_fp_bytecode_array", -(BYTECODE as i64)),
    ("off_fp_bytecode_offset", -(BYTECODE_OFFSET as i64)),
];

pub struct Layout {
    pub version: String,
    /// All that the BPF programs know too.
    pub v8: V8,
    pub code_type: u32,
    pub code_positions: u32,
    pub deopt_inlinings: u32,
    pub bytecode_type: u32,
    pub bytecode_positions: u32,
    pub bytecode_data: u32,
    pub byte_array_types: [u32; 2],
    /// Otherwise a scope's place in its source follows its names.
    pub scope_begins_with_range: bool,
    pub encoding: Encoding,
    /// Maglev keeps positions only with its exits, in a form that we read.
    pub positions_are_in_exits: bool,
    /// What the frames of the builtins that call a constructor hold in place of a context.
    pub construct_marks: [u64; 2],
    /// For each of three widths of operands, each bytecode's size. Empty if the file doesn't tell.
    pub bytecode_sizes: Vec<u8>,
    /// Where the variables that start as zeros begin.
    pub zeroed_data: Option<u64>,
    /// Where a `WasmCode` has the size of its instructions.
    pub wasm_code_size: usize,
}

fn content(elf: &Elf, symbol: &Symbol, length: usize) -> Option<Vec<u8>> {
    elf.content.read(elf.layout.offset_of(symbol.address)?.0, length)
}

struct Published<'a>(&'a Elf, HashMap<String, Symbol>);

impl Published<'_> {
    /// A name that ends in `__` goes on with a C++ type, which varies. A zero may lie outside the file.
    fn value(&self, name: &str) -> Option<i32> {
        let fits = |its: &str| its == name || name.ends_with("__") && its.starts_with(name);
        let (_, symbol) = self.1.iter().find(|(its, _)| fits(its.strip_prefix("v8dbg_").unwrap_or(its)))?;
        Some(content(self.0, symbol, 4).and_then(|bytes| bytes.try_into().ok()).map_or(0, i32::from_le_bytes))
    }

    fn get(&self, name: &str) -> Option<u32> {
        self.value(name)?.try_into().ok().filter(|&value| value < 4096)
    }

    /// The offset of an element of a `DeoptimizationData`.
    fn deopt(&self, element: &str) -> Option<u32> {
        Some(V8_ARRAY_DATA as u32 + 8 * self.get(&format!("DeoptimizationData{element}Index"))?)
    }

    fn bytecode_sizes(&self) -> Option<Vec<u8>> {
        let symbol = *self.1.get(BYTECODE_SIZES)?;
        content(self.0, &symbol, (symbol.size % 3 == 0 && symbol.size <= 3 * 256).then_some(symbol.size as usize)?)
    }
}

impl Layout {
    pub fn of(elf: &Elf) -> Result<Self, String> {
        let published = Published(elf, exported::starting_with(elf, &["v8dbg_", VERSION, BYTECODE_SIZES]));
        let [major, minor] = ["ajor_E", "inor_E"].map(|part| published.get(&format!("{VERSION}{part}")));
        let (major, minor) = major.zip(minor).ok_or("V8 of an unknown version")?;
        let [.., (newest, newest_node)] = RELEASES;
        let (node, version) = match RELEASES.iter().find(|(v8, _)| *v8 == (major, minor)) {
            Some(&(_, node)) => (node, format!("Node.js {node} (V8 {major}.{minor})")),
            None if (major, minor) > newest => (newest_node, format!("V8 {major}.{minor}")),
            None => return Err(format!("V8 {major}.{minor}")),
        };
        let is_usual = CONSTANTS.iter().all(|&(name, value)| published.value(name).map(i64::from) == Some(value));
        let layout = is_usual.then(|| Self::read(&published, node, version));
        layout.flatten().ok_or(format!("V8 {major}.{minor} with unusual build options"))
    }

    fn read(published: &Published<'_>, node: u32, version: String) -> Option<Self> {
        let get = |name| published.get(name);
        let since_22 = |name, before| if node < 22 { Some(before) } else { get(name) };
        let baseline_kind = get("CodeKindBaseline")?;
        let byte_array = get("type_ByteArray__BYTE_ARRAY_TYPE")?;
        let construct = get("frametype_ConstructFrame")?;
        let v8 = V8 {
            text_start: 0,
            text_end: 0,
            function_shared: get("class_JSFunction__shared__")?,
            shared_type: get("type_SharedFunctionInfo__SHARED_FUNCTION_INFO_TYPE")?,
            shared_scope: get("class_SharedFunctionInfo__name_or_scope_info__")?,
            shared_script: get("class_SharedFunctionInfo__script__")
                .or_else(|| get("class_SharedFunctionInfo__script_or_debug_info__"))?,
            shared_flags: get("class_SharedFunctionInfo__flags__")?,
            script_type: get("type_Script__SCRIPT_TYPE")?,
            scope_flags_shift: if node < 24 { 32 } else { 0 },
            scope_variables: 8 + 8 * get("scopeinfo_idx_first_vars")?,
            // That of a module.
            longer_scope: match node {
                20 => u32::MAX,
                22 => 3,
                _ => 5,
            },
            stream_header: get("class_InstructionStream__instruction_start__").filter(|it| [16, 32].contains(it))?,
            code_start: since_22("class_Code__instruction_start__", 40)?,
            code_flags: since_22("class_Code__flags__", 48)?,
            code_size: since_22("class_Code__instruction_size__", 56)?,
            code_deopt: get("class_Code__deoptimization_data__").unwrap_or(8),
            regexp_kind: if node < 26 { 3 } else { 4 },
            baseline_kind,
            deopt_literals: published.deopt("LiteralArray")?,
            deopt_id: published.deopt("OptimizationId")?,
            deopt_shared: published.deopt(if node < 24 {
                "SharedFunctionInfo"
            } else {
                "WrappedSharedFunctionInfo"
            })?,
            deopt_wraps_shared: (node >= 24).into(),
        };
        Some(Self {
            version,
            v8,
            code_type: get("type_Code__CODE_TYPE")?,
            code_positions: get("class_Code__source_position_table__").unwrap_or(16),
            deopt_inlinings: published.deopt("InliningPositions")?,
            bytecode_type: get("type_BytecodeArray__BYTECODE_ARRAY_TYPE")?,
            bytecode_positions: if node < 22 { 32 } else { 24 },
            bytecode_data: get("class_BytecodeArray__data__")?,
            byte_array_types: [byte_array, since_22("type_TrustedByteArray__TRUSTED_BYTE_ARRAY_TYPE", byte_array)?],
            scope_begins_with_range: node >= 24,
            encoding: if node < 25 { Encoding::Signed } else { Encoding::Flagged },
            construct_marks: [construct, get("frametype_FastConstructFrame").unwrap_or(construct)]
                .map(|it| 2 * u64::from(it)),
            positions_are_in_exits: node == 24,
            bytecode_sizes: published.bytecode_sizes().unwrap_or_default(),
            wasm_code_size: if node < 24 { 24 } else { 32 },
            zeroed_data: published.0.layout.data().map(|data| data.address.saturating_add(data.size)).max(),
        })
    }
}
