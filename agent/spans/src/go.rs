//! Where a goroutine has its pprof labels. The offset differs between releases, so it is read from the code that sets it.

use sojourn_abi::spans::{SPAN_GO_LIST, SPAN_GO_MAP};
use sojourn_binary::Elf;

/// The linker keeps it only in a program that can set labels.
const SETTER: &[u8] = b"runtime/pprof.runtime_setProfLabel";
/// It is the runtime's, whose code comes early.
const MAX_FUNCTIONS: usize = 6000;
const MAX_SETTER_BYTES: u64 = 1024;
/// Past the fields that `g` has always begun with, and within its size.
const OFFSETS: std::ops::Range<u64> = 128..2048;
const FIRST_WITH_LIST: u32 = 24;

#[derive(Clone, Copy, Debug)]
pub struct Labels {
    pub form: u32,
    pub offset: u64,
}

/// Of the one field that the code stores a register in.
fn stored_field(code: &[u8]) -> Option<u64> {
    let mut offsets = sojourn_machine::go::stored_fields(code).into_iter().filter(|offset| OFFSETS.contains(offset));
    let first = offsets.next()?;
    (first % 8 == 0 && offsets.all(|other| other == first)).then_some(first)
}

/// The `N` of `go1.N`, from the start of `.go.buildinfo`.
fn release(info: &[u8]) -> Option<u32> {
    const INLINE_STRINGS: u8 = 2;
    let (header, rest) = info.split_first_chunk::<32>()?;
    if !header.starts_with(b"\xff Go buildinf:") || header[15] & INLINE_STRINGS == 0 {
        return None;
    }
    // After its length. One that was built from source may begin with `devel`.
    let start = rest.windows(4).position(|it| it == b"go1.")? + 4;
    let digits = rest[start..].iter().take_while(|byte| byte.is_ascii_digit()).count();
    str::from_utf8(&rest[start..start + digits]).ok()?.parse().ok()
}

/// The `N` of the file's `go1.N`.
pub fn release_of(elf: &Elf) -> Option<u32> {
    let info = elf.layout.section(".go.buildinfo")?;
    release(&elf.content.read(info.offset, info.size.min(64) as usize)?)
}

pub fn form_in(release: u32) -> u32 {
    if release < FIRST_WITH_LIST { SPAN_GO_MAP } else { SPAN_GO_LIST }
}

/// `None` if the file can't set labels.
pub fn inspect(elf: &Elf) -> Option<Option<Labels>> {
    let functions = elf.go_functions()?;
    let setter = functions.all().take(MAX_FUNCTIONS).find(|it| it.name().is_some_and(|name| name == SETTER))?;
    let read = || {
        let length = (setter.end - setter.start).min(MAX_SETTER_BYTES) as usize;
        let offset = stored_field(&elf.content.read(elf.layout.offset_of(setter.start)?.0, length)?)?;
        Some(Labels { form: form_in(release_of(elf)?), offset })
    };
    Some(read())
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    #[cfg(target_arch = "x86_64")]
    fn the_field_is_the_one_store_that_is_not_to_the_stack() {
        // mov [rsp+0x100], rax; mov [r11], rax; mov [r14+0x168], rax; mov [rcx+0x170], rax
        let [spill, barrier, field, other]: [&[u8]; 4] =
            [b"\x48\x89\x84\x24\0\x01\0\0", b"\x49\x89\x03", b"\x49\x89\x86\x68\x01\0\0", b"\x48\x89\x81\x70\x01\0\0"];
        assert_eq!(stored_field(&[spill, barrier, field, field].concat()), Some(0x168));
        assert_eq!([stored_field(spill), stored_field(&[field, other].concat())], [None, None]);
    }

    proptest! {
        #[test]
        fn a_release_reads_back_whatever_surrounds_it(minor in 18..200u32, before in "(devel )?", after in "(\\.[0-9]|rc1|-abc| X:a)?") {
            let version = format!("{before}go1.{minor}{after}");
            let info = [b"\xff Go buildinf:\x08\x02", &[0; 16][..], &[version.len() as u8], version.as_bytes()].concat();
            prop_assert_eq!((release(&info), release(&info[1..])), (Some(minor), None));
        }

        #[test]
        fn any_bytes_give_a_likely_offset_or_none(bytes: Vec<u8>) {
            prop_assert!(stored_field(&bytes).is_none_or(|offset| OFFSETS.contains(&offset)) && release(&bytes).is_none());
        }
    }
}
