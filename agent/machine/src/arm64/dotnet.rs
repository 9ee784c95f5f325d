//! .NET's unwind codes. Each stands for one instruction of the prologue or of an epilogue.

use crate::dotnet::Position;
use crate::{Exit, Origin, Slot};

/// A `RUNTIME_FUNCTION` has the function's start and its `.xdata`. .NET never uses the packed form.
pub const FUNCTION_BYTES: usize = 8;
pub const MAX_UNWIND_BYTES: usize = 2048;
pub const OF_STUBS: &[Exit] = &[Exit::AT_ENTRY];
const END: u32 = 0xe4;
/// The codes after it are those of the function that this fragment belongs to.
const END_OF_FRAGMENT: u32 = 0xe5;

/// Of the function with this `RUNTIME_FUNCTION` and this unwind data.
pub fn length(_function: &[u32], unwind: &[u8]) -> Option<u32> {
    Some(4 * (u32::from_le_bytes(*unwind.first_chunk()?) & 0x3_ffff))
}

/// Each code as a number, up to the end of its sequence.
fn codes(mut bytes: &[u8]) -> impl Iterator<Item = u32> {
    let next = move || {
        let length = match bytes.first()? {
            0xc0..=0xdf | 0xe2 => 2,
            0xe0 => 4,
            _ => 1,
        };
        Some(bytes.split_off(..length)?.iter().fold(0, |sum, &byte| sum << 8 | u32::from(byte)))
    };
    std::iter::from_fn(next).take_while(|&code| code != END)
}

fn instructions(bytes: &[u8]) -> u32 {
    codes(bytes).take_while(|&code| code != END_OF_FRAGMENT).count() as u32
}

/// The codes that undo the frame as it is at `position`.
fn remaining(mut unwind: &[u8], position: Position<'_>) -> Option<impl Iterator<Item = u32>> {
    let mut word = || Some(u32::from_le_bytes(*unwind.split_off(..4)?.first_chunk()?));
    let header = word().filter(|header| header >> 18 & 3 == 0)?;
    let (epilogues, words) = match header >> 22 {
        0 => word().map(|extended| (extended & 0xffff, extended >> 16 & 0xff))?,
        counts => (counts & 31, counts >> 5),
    };
    // With this bit there is one epilogue, at the end, and its count is the index of its codes.
    let is_at_end = header >> 21 & 1 == 1;
    let scopes: Vec<u32> = (0..if is_at_end { 0 } else { epilogues }).map(|_| word()).collect::<Option<_>>()?;
    let (all, here) = (unwind.get(..4 * words as usize)?, position.offset / 4);
    let last = all.get(epilogues as usize..).filter(|_| is_at_end);
    let last =
        last.and_then(|codes| Some(((position.function_length / 4).checked_sub(instructions(codes) + 1)?, codes)));
    let listed = scopes.iter().filter_map(|scope| Some((scope & 0x3_ffff, all.get((scope >> 22) as usize..)?)));
    let within = |(start, codes)| Some((codes, here.checked_sub(start).filter(|&done| done <= instructions(codes))?));
    let (bytes, skipped) = listed.chain(last).find_map(within).unwrap_or((all, instructions(all).saturating_sub(here)));
    Some(codes(bytes).skip(skipped as usize))
}

/// After on-stack replacement, the codes also undo the frame of the version that was replaced.
pub fn exit(unwind: &[u8], position: Position<'_>) -> Option<Exit> {
    let (mut base, mut top, mut exit) = (Slot::Sp as fn(i32) -> Slot, 0i32, Exit::AT_ENTRY);
    for code in remaining(unwind, position)? {
        let bits = |count: u32| (code & ((1 << count) - 1)) as i32;
        let saved = |offset: i32| Some(Origin::Saved(base(top.checked_add(offset)?)));
        let freed = match code {
            // alloc_s, alloc_m and alloc_l
            0x00..=0x1f => 16 * bits(5),
            0xc000..=0xc7ff => 16 * bits(11),
            0xe000_0000..=0xe0ff_ffff => 16 * bits(24),
            // save_fplr and save_fplr_x
            0x40..=0xbf => {
                let (offset, freed) = if code < 0x80 { (8 * bits(6), 0) } else { (0, 8 + 8 * bits(6)) };
                (exit.frame_pointer, exit.return_address) = (saved(offset)?, saved(offset + 8)?);
                freed
            }
            // save_lrpair
            0xd600..=0xd7ff => {
                exit.return_address = saved(8 + 8 * bits(6))?;
                0
            }
            // Those that save other registers, and make room for them.
            0x20..=0x3f => 8 * bits(5),
            0xcc00..=0xcfff | 0xda00..=0xdbff => 8 + 8 * bits(6),
            0xd400..=0xd5ff | 0xde00..=0xdeff => 8 + 8 * bits(5),
            // set_fp and add_fp
            0xe1 | 0xe200..=0xe2ff => {
                (base, top) = (Slot::Fp, if code == 0xe1 { 0 } else { -8 * bits(8) });
                0
            }
            // Those that only save other registers, nop, save_next and pac_sign_lr.
            0xc800..=0xcbff | 0xd000..=0xd3ff | 0xd800..=0xddff | 0xe3 | END_OF_FRAGMENT | 0xe6 | 0xfc => 0,
            _ => return None,
        };
        top = top.checked_add(freed)?;
    }
    Some(Exit { stack_pointer: base(top), ..exit })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_is_left_from_its_prologue_its_body_and_its_epilogue() {
        // stp fp, lr, [sp, #-32]!; str x19, [sp, #24]; mov fp, sp. The epilogue is at the eighth of ten instructions.
        let unwind = [10, 0, 0x40, 0x10, 7, 0, 0x40, 0, 0xe1, 0xd0, 0x03, 0x83, 0xe4, 0xe4, 0xe4, 0xe4];
        let at = |nth: u32| exit(&unwind, Position { offset: 4 * nth, function_length: 40, ahead: &[0; 4] });
        let by = |base: fn(i32) -> Slot| {
            let [frame_pointer, return_address] = [0, 8].map(|offset| Origin::Saved(base(offset)));
            Some(Exit { return_address, frame_pointer, stack_pointer: base(32), may_skip: false })
        };
        assert_eq!([0, 9].map(at), [Some(Exit::AT_ENTRY); 2]);
        assert_eq!([1, 2, 7, 8].map(at), [by(Slot::Sp); 4]);
        assert_eq!([3, 6].map(at), [by(Slot::Fp); 2]);
    }
}
