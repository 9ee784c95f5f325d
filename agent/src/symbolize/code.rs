//! Copies the machine code of the functions that stacks pass through.

use parking_lot::Mutex;
use sojourn_binary::{Binary, Files, QUICK};
use sojourn_model::{Architecture, BinaryInfo, Build, Code, FileOffset, FunctionCode};
use sojourn_unwind::Unwinder;
use std::sync::Arc;

const MAX_FUNCTION_BYTES: u64 = 1 << 20;
const MAX_BYTES: usize = 16 << 20;

/// A function that is too large, that comes too late or that has no unwind data is left out.
#[derive(Clone, Debug, Default)]
pub struct CodeCollector(Arc<Mutex<(Code, usize)>>);

impl CodeCollector {
    pub(super) fn keep(&self, binary: &Arc<Binary>, offsets: impl Iterator<Item = FileOffset>) {
        let (code, total) = &mut *self.0.lock();
        let (build, mut unwinder) = (Build::from(&*binary.info), Unwinder::default());
        for offset in offsets {
            if *total < MAX_BYTES
                && code.function_at(&build, offset.0).is_none()
                && let Some((start, function)) = read(&mut unwinder, binary, offset)
            {
                *total += function.bytes.len() + size_of_val(&function);
                code.functions.entry(build.clone()).or_default().insert(start, function);
            }
        }
    }

    pub fn take(&self) -> Code {
        std::mem::take(&mut self.0.lock().0)
    }
}

fn read(unwinder: &mut Unwinder, binary: &Arc<Binary>, offset: FileOffset) -> Option<(u64, FunctionCode)> {
    let layout = binary.layout()?;
    let range = unwinder.function(binary, layout.address_of(offset)?)?;
    let length = range.end.checked_sub(range.start).filter(|&length| length <= MAX_FUNCTION_BYTES)?;
    let FileOffset(start) = layout.offset_of(range.start)?;
    let bytes = binary.read(QUICK, move |elf| elf.content.read(start, length as usize)).ok()??;
    let architecture = if layout.is_32_bit { Architecture::I386 } else { Architecture::NATIVE };
    Some((start, FunctionCode { architecture, address: range.start, bytes }))
}

/// The identity of the ELF file with this content, and its functions at these offsets.
pub fn code_of_file(path: &str, content: Vec<u8>, offsets: &[u64]) -> (Arc<BinaryInfo>, Code) {
    let (binary, keeper) =
        (Arc::new(Binary::from_bytes(&Files::new(Vec::new()), path, content)), CodeCollector::default());
    keeper.keep(&binary, offsets.iter().copied().map(FileOffset));
    (binary.info.clone(), keeper.take())
}
