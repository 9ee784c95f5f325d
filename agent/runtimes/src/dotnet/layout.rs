//! Where the runtime's fields lie.
//!
//! From .NET 10 on, its contract descriptor has all that we need. .NET 9's has a part, and .NET 8 has none.

use super::library::Library;
use serde_json::Value;

pub const DESCRIPTOR: &str = "DotNetRuntimeContractDescriptor";
const MAGIC: u64 = u64::from_le_bytes(*b"DNCCDAC\0");
const MAX_DESCRIPTOR_BYTES: usize = 1 << 20;
const MAX_OFFSET: u64 = 1 << 16;

/// Where the map from addresses to code lies, among the file's own addresses.
#[derive(Clone, Copy)]
pub enum CodeMapAddress {
    At(u64),
    /// The runtime writes its address here as it starts.
    Behind(u64),
}

/// The JSON text, and the addresses that its globals refer to by their index.
#[derive(Default)]
pub struct Descriptor {
    json: Value,
    pointers: u64,
}

impl Descriptor {
    pub fn read(library: &Library<'_>, address: u64) -> Option<Self> {
        let field = |offset| library.word(address.checked_add(offset)?);
        let length = field(0).filter(|&magic| magic == MAGIC).and(field(8))? as usize >> 32;
        let text = library.bytes(field(16)?, Some(length).filter(|&length| length <= MAX_DESCRIPTOR_BYTES)?)?;
        Some(Self { json: serde_json::from_slice(sojourn_model::text::until_nul(&text)).ok()?, pointers: field(32)? })
    }

    /// The oldest release that has such a descriptor.
    pub fn oldest_release(&self) -> u32 {
        match &self.json["types"] {
            Value::Null => 8,
            types if types["RangeSection"].is_null() => 9,
            _ => 10,
        }
    }

    /// `path` is a type and its field, a type and `!` for its size, or a global.
    fn number(&self, path: &str) -> Option<u64> {
        let entry = match path.split_once('.') {
            Some((name, field)) => &self.json["types"][name][field],
            None => &self.json["globals"][path],
        };
        // A value may stand in a list with its type.
        match entry.get(0).unwrap_or(entry) {
            Value::String(text) => text.strip_prefix("0x").map_or(text.parse(), |it| u64::from_str_radix(it, 16)).ok(),
            value => value.as_u64(),
        }
    }

    /// The address of a global variable.
    pub fn address(&self, library: &Library<'_>, name: &str) -> Option<u64> {
        let entry = &self.json["globals"][name][0];
        let index = entry.get(0).unwrap_or(entry).as_u64()?;
        library.word(self.pointers.checked_add(index.checked_mul(8)?)?)
    }
}

/// Declares each field with its name in the descriptor, and its value in a release whose descriptor lacks it.
macro_rules! layout {
    ($($field:ident: $path:literal = $old:expr,)*) => {
        pub struct Layout {
            pub release: u32,
            $(pub $field: u64,)*
            /// The rest may be missing.
            pub module_base: Option<u64>,
            pub module_path: Option<u64>,
            pub module_dynamic_metadata: Option<[u64; 2]>,
            pub header_debug_info: u64,
        }

        impl Layout {
            /// An error names the field that is missing or out of bounds.
            pub fn new(release: u32, descriptor: &Descriptor) -> Result<Self, &'static str> {
                let described = |path| descriptor.number(path).filter(|&offset| offset < MAX_OFFSET);
                let old = |values: [u64; 2]| values.get(release.checked_sub(8)? as usize).copied();
                let dynamic_metadata = described("Module.DynamicMetadata").zip(described("DynamicMetadata.Data"));
                Self {
                    release,
                    $($field: described($path).or(old($old)).ok_or($path)?,)*
                    module_base: described("Module.Base"),
                    module_path: described("Module.Path"),
                    module_dynamic_metadata: dynamic_metadata.map(<[u64; 2]>::from),
                    header_debug_info: described("RealCodeHeader.DebugInfo").unwrap_or(0),
                }
                .validated()
            }
        }
    };
}

layout! {
    map_top: "RangeSectionMap.TopLevelData" = [0; 2],
    fragment_next: "RangeSectionFragment.Next" = [0; 2],
    fragment_begin: "RangeSectionFragment.RangeBegin" = [8; 2],
    fragment_end: "RangeSectionFragment.RangeEndOpen" = [16; 2],
    fragment_section: "RangeSectionFragment.RangeSection" = [24; 2],
    section_begin: "RangeSection.RangeBegin" = [0; 2],
    section_flags: "RangeSection.Flags" = [16; 2],
    section_module: "RangeSection.R2RModule" = [32; 2],
    section_heap: "RangeSection.HeapList" = [40; 2],
    heap_map_base: "CodeHeapListNode.MapBase" = [32; 2],
    heap_map: "CodeHeapListNode.HeaderMap" = [40; 2],
    last_stub_kind: "StubCodeBlockLast" = [15; 2],
    header_method: "RealCodeHeader.MethodDesc" = [24; 2],
    header_function_count: "RealCodeHeader.NumUnwindInfos" = [32; 2],
    header_functions: "RealCodeHeader.UnwindInfos" = [36; 2],
    method_token: "MethodDesc.Flags3AndTokenRemainder" = [0; 2],
    method_chunk_index: "MethodDesc.ChunkIndex" = [2; 2],
    method_flags: "MethodDesc.Flags" = [6; 2],
    method_alignment: "MethodDescAlignment" = [8; 2],
    method_token_bits: "MethodDescTokenRemainderBitCount" = [12; 2],
    dynamic_name: "DynamicMethodDesc.MethodName" = [24, 32],
    dynamic_flags: "StoredSigMethodDesc.ExtendedFlags" = [20, 28],
    chunk_size: "MethodDescChunk.!" = [24; 2],
    chunk_type: "MethodDescChunk.MethodTable" = [0; 2],
    chunk_token: "MethodDescChunk.FlagsAndTokenRange" = [18; 2],
    type_token: "MethodTable.MTFlags2" = [8; 2],
    type_module: "MethodTable.Module" = [24; 2],
    module_ready_to_run: "Module.ReadyToRunInfo" = [1152, 984],
    info_header: "ReadyToRunInfo.ReadyToRunHeader" = [16; 2],
    info_composite: "ReadyToRunInfo.CompositeInfo" = [40; 2],
    info_functions: "ReadyToRunInfo.RuntimeFunctions" = [80; 2],
    info_function_count: "ReadyToRunInfo.NumRuntimeFunctions" = [88; 2],
    info_hot_cold_map: "ReadyToRunInfo.HotColdMap" = [96; 2],
    info_methods: "ReadyToRunInfo.EntryPointToMethodDescMap" = [432; 2],
    hash_buckets: "HashMap.Buckets" = [16; 2],
    bucket_size: "Bucket.!" = [64; 2],
    bucket_keys: "Bucket.Keys" = [0; 2],
    bucket_values: "Bucket.Values" = [32; 2],
}

impl Layout {
    fn validated(self) -> Result<Self, &'static str> {
        match () {
            () if !(1..=16).contains(&self.method_token_bits) => Err("MethodDescTokenRemainderBitCount"),
            () if self.bucket_keys.max(self.bucket_values) + 32 > self.bucket_size => Err("Bucket.!"),
            () if self.release > 8 && self.module_base.is_none() => Err("Module.Base"),
            () => Ok(self),
        }
    }

    /// The offsets at which a field may lie that comes after so many mutexes. Our own offsets are those of x86-64, and a
    /// mutex of glibc on arm64 is a word longer. The caller must check what it finds.
    pub fn past_mutexes(&self, offset: u64, mutexes: u64) -> impl Iterator<Item = u64> + use<> {
        (0..=if self.release < 10 { mutexes } else { 0 }).map(move |longer| offset + 8 * longer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn a_descriptor_overrides_our_offsets_and_a_new_release_gets_none_of_ours() {
        let json = json!({
            "types": { "Module": { "Base": [288, "pointer"] }, "MethodDescChunk": { "!": 32 } },
            "globals": { "MethodDescAlignment": ["0x10", "uint64"] },
        });
        let mut descriptor = Descriptor { json, pointers: 0 };
        let layout = Layout::new(9, &descriptor).unwrap();
        assert_eq!((layout.module_base, layout.chunk_size, layout.method_alignment), (Some(288), 32, 16));
        assert_eq!(Layout::new(12, &descriptor).err(), Some("RangeSectionMap.TopLevelData"));
        descriptor.json["globals"]["MethodDescTokenRemainderBitCount"] = json!(["0x40", "uint8"]);
        assert_eq!(Layout::new(9, &descriptor).err(), Some("MethodDescTokenRemainderBitCount"));
    }
}
