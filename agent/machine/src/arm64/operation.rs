//! Of arm64's instructions, what it takes to follow a stack frame: where each leads, and which general registers it sets.

/// Register 31 is the stack pointer. Where the encoding means the zero register by that number, this stands instead.
pub const ZERO: usize = 32;

/// A load or a store of whole general registers, each 8 bytes after the last.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transfer {
    /// [`ZERO`] for any other kind of register.
    pub registers: [usize; 2],
    pub base: usize,
    pub offset: i64,
    /// What it adds to the base.
    pub step: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    /// To this address, or through a register.
    Call(Option<u64>),
    /// To the link register.
    Return,
    Jump(u64),
    JumpVia(usize),
    /// On a condition.
    Branch(u64),
    Trap,
    Syscall,
    Nop,
    Set {
        to: usize,
        value: u64,
    },
    Add {
        to: usize,
        from: usize,
        amount: i64,
    },
    /// `sign` times the other register.
    AddRegister {
        to: usize,
        from: usize,
        other: usize,
        sign: i64,
    },
    Load(Transfer),
    Store(Transfer),
    /// It sets these to something else, and adds `step` to `base`.
    Other {
        sets: [usize; 2],
        base: usize,
        step: i64,
    },
}

#[derive(Clone, Copy)]
struct Word(u32);

impl Word {
    fn is(self, mask: u32, pattern: u32) -> bool {
        self.0 & mask == pattern
    }

    fn bits(self, low: u32, count: u32) -> u32 {
        self.0 >> low & ((1 << count) - 1)
    }

    fn has(self, bit: u32) -> bool {
        self.bits(bit, 1) == 1
    }

    fn signed(self, low: u32, count: u32) -> i64 {
        ((self.0 << (32 - low - count)) as i32 >> (32 - count)).into()
    }

    fn register_or_sp(self, low: u32) -> usize {
        self.bits(low, 5) as usize
    }

    fn register(self, low: u32) -> usize {
        Some(self.register_or_sp(low)).filter(|&it| it != 31).unwrap_or(ZERO)
    }
}

fn setting(register: usize) -> Operation {
    Operation::Other { sets: [register, ZERO], base: ZERO, step: 0 }
}

impl Operation {
    pub fn decode(word: u32, address: u64) -> Self {
        let word = Word(word);
        match word.bits(25, 4) {
            0b0000 if word.bits(16, 16) == 0 => Self::Trap,
            0b1000 | 0b1001 => with_immediate(word, address),
            0b1010 | 0b1011 => control(word, address),
            0b0101 | 0b1101 => with_registers(word),
            group if group & 0b0101 == 0b0100 => transfer(word),
            // Few of the rest set a general register, and compilers save one before they use it so.
            _ => setting(ZERO),
        }
    }
}

fn with_immediate(word: Word, address: u64) -> Operation {
    let sets_flags = word.is(0x3f00_0000, 0x3100_0000) || word.is(0x7f80_0000, 0x7200_0000);
    let to = if sets_flags || !matches!(word.bits(23, 3), 2..=4) { word.register(0) } else { word.register_or_sp(0) };
    if word.is(0x9f00_0000, 0x9000_0000) {
        let pages = word.signed(5, 19) << 2 | i64::from(word.bits(29, 2));
        Operation::Set { to, value: (address & !0xfff).wrapping_add_signed(pages << 12) }
    } else if word.is(0x9f80_0000, 0x9100_0000) {
        let amount = i64::from(word.bits(10, 12)) << (12 * word.bits(22, 1));
        Operation::Add { to, from: word.register_or_sp(5), amount: if word.has(30) { -amount } else { amount } }
    } else if word.is(0x7f80_0000, 0x5280_0000) {
        Operation::Set { to, value: u64::from(word.bits(5, 16)) << (16 * word.bits(21, 2)) }
    } else {
        setting(to)
    }
}

fn with_registers(word: Word) -> Operation {
    if word.is(0xffe0_ffe0, 0xaa00_03e0) {
        Operation::Add { to: word.register(0), from: word.register(16), amount: 0 }
    } else if word.is(0xbfe0_fc00, 0x8b20_6000) {
        let (to, from) = (word.register_or_sp(0), word.register_or_sp(5));
        Operation::AddRegister { to, from, other: word.register(16), sign: if word.has(30) { -1 } else { 1 } }
    } else if word.is(0x3fe0_0000, 0x0b20_0000) {
        setting(word.register_or_sp(0))
    } else {
        // A conditional comparison has flags in that field.
        setting(if word.is(0x1fe0_0000, 0x1a40_0000) { ZERO } else { word.register(0) })
    }
}

fn control(word: Word, address: u64) -> Operation {
    let target = |low, count| address.wrapping_add_signed(4 * word.signed(low, count));
    match () {
        () if word.is(0xfc00_0000, 0x1400_0000) => Operation::Jump(target(0, 26)),
        () if word.is(0xfc00_0000, 0x9400_0000) => Operation::Call(Some(target(0, 26))),
        () if word.is(0xff00_0000, 0x5400_0000) || word.is(0x7e00_0000, 0x3400_0000) => {
            Operation::Branch(target(5, 19))
        }
        () if word.is(0x7e00_0000, 0x3600_0000) => Operation::Branch(target(5, 14)),
        () if word.is(0xfeff_0000, 0xd63f_0000) => Operation::Call(None),
        // `ret`, and the two that check a signature.
        () if word.0 == 0xd65f_03c0 || word.is(0xffff_fbff, 0xd65f_0bff) => Operation::Return,
        () if word.is(0xfe00_0000, 0xd600_0000) => Operation::JumpVia(word.register(5)),
        () if word.is(0xffe0_001f, 0xd400_0001) => Operation::Syscall,
        () if word.is(0xff00_0000, 0xd400_0000) => Operation::Trap,
        () if word.0 == 0xd503_201f => Operation::Nop,
        () => setting(if word.is(0xfff0_0000, 0xd530_0000) { word.register(0) } else { ZERO }),
    }
}

fn transfer(word: Word) -> Operation {
    let (is_vector, size, base) = (word.has(26), word.bits(30, 2), word.register_or_sp(5));
    let general = |low| if is_vector { ZERO } else { word.register(low) };
    // Whether it changes the base, and whether it does so only afterwards.
    let placed =
        |amount: i64, moves: bool, is_after: bool| (if is_after { 0 } else { amount }, amount * i64::from(moves));
    let (registers, is_load, is_whole, (offset, step)) = if word.bits(27, 3) == 0b101 {
        let amount = word.signed(15, 7) << if is_vector { 2 + size } else { 2 + size / 2 };
        ([general(0), general(10)], word.has(22), size == 2, placed(amount, word.has(23), word.bits(23, 2) == 1))
    } else if word.bits(27, 3) == 0b111 && (word.has(24) || !word.has(21)) {
        let place = match word.has(24) {
            true => (i64::from(word.bits(10, 12)) << size, 0),
            false => placed(word.signed(12, 9), word.has(10), word.bits(10, 2) == 1),
        };
        let is_prefetch = size == 3 && word.has(23);
        ([if is_prefetch { ZERO } else { general(0) }, ZERO], word.bits(22, 2) != 0, size == 3, place)
    } else {
        let is_store = word.is(0x3be0_0c00, 0x3820_0800) || word.is(0x3f40_0000, 0x0800_0000);
        return setting(if is_store { ZERO } else { general(0) });
    };
    match (is_whole && !is_vector, is_load) {
        (true, true) => Operation::Load(Transfer { registers, base, offset, step }),
        (true, false) => Operation::Store(Transfer { registers, base, offset, step }),
        (false, _) => Operation::Other { sets: if is_load { registers } else { [ZERO; 2] }, base, step },
    }
}

#[cfg(test)]
mod tests {
    use super::{Operation::*, *};
    use proptest::prelude::*;

    /// The words are those of GNU as.
    #[test]
    fn the_instructions_of_frames_and_stubs_are_read() {
        let transfer = |registers, base, offset, step| Transfer { registers, base, offset, step };
        for (word, text, expected) in [
            (0xa9be7bfd, "stp x29, x30, [sp, #-32]!", Store(transfer([29, 30], 31, -32, -32))),
            (0xa8c27bfd, "ldp x29, x30, [sp], #32", Load(transfer([29, 30], 31, 0, 32))),
            (0xa94153f3, "ldp x19, x20, [sp, #16]", Load(transfer([19, 20], 31, 16, 0))),
            (0xf81f0ffe, "str x30, [sp, #-16]!", Store(transfer([30, ZERO], 31, -16, -16))),
            (0xf84107fe, "ldr x30, [sp], #16", Load(transfer([30, ZERO], 31, 0, 16))),
            (0xf9400e11, "ldr x17, [x16, #24]", Load(transfer([17, ZERO], 16, 24, 0))),
            (0x6dbf27e8, "stp d8, d9, [sp, #-16]!", Other { sets: [ZERO; 2], base: 31, step: -16 }),
            (0xb9400013, "ldr w19, [x0]", Other { sets: [19, ZERO], base: 0, step: 0 }),
            (0xf8216813, "str x19, [x0, x1]", setting(ZERO)),
            (0x910003fd, "mov x29, sp", Add { to: 29, from: 31, amount: 0 }),
            (0xd14007ff, "sub sp, sp, #0x1000", Add { to: 31, from: 31, amount: -4096 }),
            (0xf100041f, "cmp x0, #1", Add { to: ZERO, from: 0, amount: -1 }),
            (0xaa1e03ef, "mov x15, x30", Add { to: 15, from: 30, amount: 0 }),
            (0xd284e20c, "mov x12, #10000", Set { to: 12, value: 10000 }),
            (0xcb2c63ff, "sub sp, sp, x12", AddRegister { to: 31, from: 31, other: 12, sign: -1 }),
            (0x927cec1f, "and sp, x0, #-16", setting(31)),
            (0xb0000010, "adrp x16, .+0x1000", Set { to: 16, value: 0x2000 }),
            (0x97ffffff, "bl .-4", Call(Some(0x1000))),
            (0xd63f0020, "blr x1", Call(None)),
            (0x14000002, "b .+8", Jump(0x100c)),
            (0x54000041, "b.ne .+8", Branch(0x100c)),
            (0x36000040, "tbz w0, #0, .+8", Branch(0x100c)),
            (0xd61f0220, "br x17", JumpVia(17)),
            (0xd65f03c0, "ret", Return),
            (0xd65f0bff, "retaa", Return),
            (0xd503233f, "paciasp", setting(ZERO)),
            (0xd4000001, "svc #0", Syscall),
            (0xd4207d00, "brk #1000", Trap),
        ] {
            assert_eq!(Operation::decode(word, 0x1004), expected, "{text}");
        }
    }

    proptest! {
        #[test]
        fn any_word_names_only_registers_that_exist(word: u32, address: u64) {
            let named = match Operation::decode(word, address) {
                Set { to, .. } | JumpVia(to) => vec![to],
                Add { to, from, .. } => vec![to, from],
                AddRegister { to, from, other, .. } => vec![to, from, other],
                Load(Transfer { registers, base, .. }) | Store(Transfer { registers, base, .. })
                | Other { sets: registers, base, .. } => vec![registers[0], registers[1], base],
                _ => vec![],
            };
            prop_assert!(named.iter().all(|&register| register <= ZERO));
        }
    }
}
