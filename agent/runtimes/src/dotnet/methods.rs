//! From a `MethodDesc` to its name and its lines.

use super::bytes::{Source, pointer};
use super::compiled::{Compiled, DebugInfo};
use super::image::{Image, PdbLink};
use super::layout::Layout;
use super::metadata::{MODULE, Metadata};
use super::pdb::{self, Point};
use super::{bounds, names, ready_to_run};
use crate::Cache;
use sojourn_model::{Frame, FrameKind, SharedFrame, text};
use sojourn_process::Memory;
use std::{os::unix::ffi::OsStringExt, sync::Arc};

/// A `MethodDesc`'s classification is in its low flags.
const CLASSIFICATION: u16 = 7;
const DYNAMIC: u16 = 7;
/// In a dynamic one's further flags: the program made it, with `DynamicMethod`.
const IS_EMITTED: u32 = 0x4000;
const MAX_PATH_UNITS: usize = 1024;
/// .NET 8 has no descriptor. These lead from a `Module` to its `PEImage`, and from there to its path and its base.
const MODULE_ASSEMBLY: u64 = 272;
const ASSEMBLY_IMAGE: u64 = 8;
const IMAGE_PATH: u64 = 16;
const IMAGE_LAYOUT: u64 = 120;
const LAYOUT_BASE: u64 = 8;

pub type EmbeddedPdbs = Cache<Vec<u8>, Option<Vec<u8>>>;

pub struct Method {
    pub name: Arc<str>,
    /// Its assembly's path, which stands in where the source is unknown.
    assembly: Option<Arc<str>>,
    /// From each offset in its machine code on: the file and the line.
    lines: Box<[(u32, Arc<str>, u32)]>,
    /// It can be freed by itself, and not only with its assembly.
    pub is_dynamic: bool,
}

/// What is needed to find a method's lines.
pub struct Definition {
    row: u32,
    link: PdbLink,
    assembly_path: Vec<u8>,
}

/// An assembly's metadata, its image unless it is emitted at run time, and its path, which may be empty.
fn module<'a>(layout: &Layout, memory: &'a Memory, module: u64) -> Option<(Metadata<'a>, Option<Image<'a>>, Vec<u8>)> {
    let loaded = |base: Option<u64>, path: Option<u64>| {
        let (image, metadata) = Image::at(memory, base?)?;
        let bytes = path.map(|path| memory.some(path, 2 * MAX_PATH_UNITS)).unwrap_or_default();
        let units = bytes.as_chunks().0.iter().map(|&unit| u16::from_le_bytes(unit)).take_while(|&unit| unit != 0);
        let path = String::from_utf16(&Vec::from_iter(units)).ok().filter(|path| path.starts_with('/'));
        Some((metadata, Some(image), path.unwrap_or_default().into_bytes()))
    };
    let Some(base) = layout.module_base else {
        return layout.past_mutexes(MODULE_ASSEMBLY, 1).find_map(|offset| {
            let image = pointer(memory, pointer(memory, module, offset)?, ASSEMBLY_IMAGE)?;
            let base = pointer(memory, pointer(memory, image, IMAGE_LAYOUT)?, LAYOUT_BASE);
            loaded(base, pointer(memory, image, IMAGE_PATH))
        });
    };
    let path = layout.module_path.and_then(|offset| pointer(memory, module, offset));
    loaded(pointer(memory, module, base), path).or_else(|| {
        let [copy, data] = layout.module_dynamic_metadata?;
        Some((Metadata::at(memory, pointer(memory, module, copy)? + data)?, None, Vec::new()))
    })
}

impl Method {
    fn without_lines(name: &str, assembly: Option<&[u8]>, is_dynamic: bool) -> Self {
        let clean = |bytes| text::clean(bytes, text::MAX_NAME);
        Self { name: clean(name.as_bytes()), assembly: assembly.map(clean), lines: Box::default(), is_dynamic }
    }

    /// Reads all but its lines.
    pub fn read(layout: &Layout, memory: &Memory, method: u64) -> Option<(Self, Option<Definition>)> {
        if memory.read::<u16>(method + layout.method_flags)? & CLASSIFICATION == DYNAMIC {
            let name = memory.string(pointer(memory, method, layout.dynamic_name)?, text::MAX_NAME)?;
            let (name, flags) = (String::from_utf8_lossy(&name), memory.read::<u32>(method + layout.dynamic_flags)?);
            // The others are the runtime's stubs, such as `IL_STUB_PInvoke`.
            let name = if flags & IS_EMITTED == 0 { format!("[{name}]") } else { format!("dynamicClass.{name}") };
            return Some((Self::without_lines(&name, None, true), None));
        }
        let index = u64::from(memory.read::<u8>(method + layout.method_chunk_index)?);
        let chunk = method.checked_sub(layout.chunk_size + index * layout.method_alignment)?;
        let (low_bits, half) = (layout.method_token_bits, |address| memory.read::<u16>(address).map(u32::from));
        let low = half(method + layout.method_token)? & ((1 << low_bits) - 1);
        let row = (half(chunk + layout.chunk_token)? << low_bits | low) & 0xff_ffff;
        let class = pointer(memory, chunk, layout.chunk_type)?;
        let class_row = memory.read::<u32>(class + layout.type_token)? >> if layout.release == 8 { 16 } else { 8 };

        let (metadata, image, path) = module(layout, memory, pointer(memory, class, layout.type_module)?)?;
        let name = names::of_method(&metadata, class_row, row)?;
        let own_name = || metadata.string(metadata.row::<2>(MODULE, 1)?[1]).map(String::into_bytes);
        let assembly = if path.is_empty() { own_name() } else { Some(path.clone()) };
        let definition = image.and_then(|image| Some(Definition { row, link: image.pdb_link()?, assembly_path: path }));
        Some((Self::without_lines(&name, assembly.as_deref(), false), definition))
    }

    pub fn add_lines(&mut self, layout: &Layout, memory: &Memory, code: &Compiled, points: &[Point]) {
        let start = match code.debug_info {
            DebugInfo::OfJit(at) => {
                pointer(memory, at, 0).and_then(|at| bounds::skip_jit_header(memory, layout.release, at))
            }
            DebugInfo::ReadyToRun { base, header, index } => ready_to_run::debug_info(memory, base, header, index),
        };
        let bounds = start.and_then(|start| bounds::read(memory, layout.release, start));
        let line = |(native, il): bounds::Bound| {
            let point = points.get(points.partition_point(|point| point.il_offset <= il).saturating_sub(1))?;
            Some((native, point.file.clone(), point.line))
        };
        let mut lines = Vec::from_iter(bounds.into_iter().flatten().filter_map(line));
        lines.dedup_by(|next, last| (&next.1, next.2) == (&last.1, last.2));
        self.lines = lines.into();
        self.assembly = points.first().map(|point| point.file.clone()).or(self.assembly.take());
    }

    /// For the instruction at this offset. The prologue counts as the first line.
    pub fn frame(&self, offset: u64) -> SharedFrame {
        let place = self.lines.get(self.lines.partition_point(|it| u64::from(it.0) <= offset).saturating_sub(1));
        let (file, line) = place.map_or((self.assembly.clone(), 0), |(_, file, line)| (Some(file.clone()), *line));
        Frame { file, line, ..Frame::named(self.name.clone(), FrameKind::DotNet) }.into()
    }

    pub fn weight(&self) -> usize {
        size_of::<Self>()
            + self.name.len()
            + self.assembly.as_ref().map_or(0, |it| it.len())
            + size_of_val(&*self.lines)
    }
}

impl Definition {
    /// From the PDB in its assembly, or else from the one beside that. The file is opened each time, so it holds no mount.
    pub fn points(&self, memory: &Memory, embedded: &mut EmbeddedPdbs) -> Option<Vec<Point>> {
        let Self { row, link, assembly_path } = self;
        let read = |source: &dyn Source| {
            pdb::points(&Metadata::at(source, 0).filter(|pdb| pdb.pdb_id().as_ref() == Some(&link.id))?, *row)
        };
        if !link.is_embedded() {
            // An assembly in a single-file program has no path, and its PDB lies beside the program.
            let program =
                || Some(std::fs::read_link(format!("/proc/{}/exe", memory.tid())).ok()?.into_os_string().into_vec());
            let path = if assembly_path.is_empty() { program()? } else { assembly_path.clone() };
            let folder = &path[..=path.iter().rposition(|&byte| byte == b'/')?];
            return read(&sojourn_binary::open_in_root(memory.tid(), &[folder, &link.file_name].concat())?);
        }
        if embedded.get(&link.id).is_none() {
            let bytes = link.unpack(memory);
            let weight = bytes.as_ref().map_or(0, Vec::len);
            embedded.insert(link.id.clone(), bytes, weight);
        }
        read(embedded.get(&link.id)?.as_ref()?)
    }
}
