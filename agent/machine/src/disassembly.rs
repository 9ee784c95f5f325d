//! Instructions as text. Any build can show either architecture's, since a recording may come from another machine.

use iced_x86::{Decoder, DecoderOptions, Formatter, GasFormatter};
use sojourn_model::Architecture;
use std::ops::Range;
use yaxpeax_arch::{Decoder as _, U8Reader};
use yaxpeax_arm::armv8::a64::{InstDecoder, Opcode, Operand};

/// Each instruction's place in `bytes`, which lie at `address`, and its text. They cover all bytes.
pub fn disassemble(architecture: Architecture, bytes: &[u8], address: u64) -> Vec<(Range<usize>, String)> {
    match architecture {
        Architecture::X86_64 => of_x86(64, bytes, address),
        Architecture::I386 => of_x86(32, bytes, address),
        Architecture::Arm64 => {
            let line = |(nth, word): (usize, &[u8])| {
                let text = of_arm64(word, address.wrapping_add(4 * nth as u64));
                (4 * nth..4 * nth + word.len(), text.unwrap_or_else(|| "(bad)".into()))
            };
            bytes.chunks(4).enumerate().map(line).collect()
        }
    }
}

fn of_x86(bits: u32, bytes: &[u8], address: u64) -> Vec<(Range<usize>, String)> {
    let (mut decoder, mut formatter) =
        (Decoder::with_ip(bits, bytes, address, DecoderOptions::NONE), GasFormatter::new());
    let options = formatter.options_mut();
    options.set_first_operand_char_index(7);
    options.set_uppercase_hex(false);
    options.set_rip_relative_addresses(true);
    options.set_branch_leading_zeros(false);
    let mut lines = Vec::new();
    while decoder.can_decode() {
        let (start, mut text) = (decoder.position(), String::new());
        formatter.format(&decoder.decode(), &mut text);
        lines.push((start..decoder.position(), text));
    }
    lines
}

fn of_arm64(word: &[u8], address: u64) -> Option<String> {
    let instruction = InstDecoder::default().decode(&mut U8Reader::new(word)).ok()?;
    let mut text = instruction.to_string();
    // The library writes a target as a distance, such as `$+0x10`.
    if let (Some(Operand::PCOffset(offset)), Some(at)) =
        (instruction.operands.iter().find(|it| matches!(it, Operand::PCOffset(_))), text.find('$'))
    {
        let base = if instruction.opcode == Opcode::ADRP { address & !0xfff } else { address };
        let end = text[at..].find(']').map_or(text.len(), |length| at + length);
        text.replace_range(at..end, &format!("{:#x}", base.wrapping_add_signed(*offset)));
    }
    Some(text.split_once(' ').map(|(mnemonic, operands)| format!("{mnemonic:6} {operands}")).unwrap_or(text))
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn arm64s_targets_are_addresses() {
        let bytes = [0x8b010000u32, 0x97ffffff, 0xb0000010, 0xd65f03c0].map(u32::to_le_bytes).concat();
        let texts = Vec::from_iter(disassemble(Architecture::Arm64, &bytes, 0x1010).into_iter().map(|line| line.1));
        assert_eq!(texts, ["add    x0, x0, x1", "bl     0x1010", "adrp   x16, 0x2000", "ret"]);
    }

    proptest! {
        #[test]
        fn the_lines_cover_any_bytes(bytes in prop::collection::vec(any::<u8>(), 0..4000), address: u64) {
            for architecture in [Architecture::X86_64, Architecture::Arm64, Architecture::I386] {
                let covered = disassemble(architecture, &bytes, address).into_iter().flat_map(|line| line.0);
                prop_assert!(covered.eq(0..bytes.len()));
            }
        }
    }
}
