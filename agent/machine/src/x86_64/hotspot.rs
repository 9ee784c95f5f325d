//! HotSpot's frames, and the registers of its interpreter.

use crate::hotspot::Stage;
use crate::{Exit, Origin, Slot};
use iced_x86::{Instruction, Mnemonic, OpKind, Register};

const RAX: u8 = 0;
const RBX: u8 = 3;
const RDI: u8 = 5;
const R11: u8 = 11;
const R13: u8 = 13;
const ON_TOP: Origin = Origin::Saved(Slot::Sp(0));
/// `push rax; push rbp; mov rbp, rsp`, with which a method's entry begins its frame.
pub const BEGINS_FRAME: &[u8] = &[0x50, 0x55, 0x48, 0x8b, 0xec];
/// Within so many bytes of code from there, the frame's fixed words are written.
const FILLING_BYTES: i64 = 192;

pub const METHOD_REGISTER: usize = RBX as usize;
pub const BYTECODE_REGISTER: usize = R13 as usize;
pub const POOL_CACHE: i64 = -48;
pub const BYTECODE: i64 = -64;
pub const FIXED_BYTES: u64 = 72;
pub const FRAMES_OVERLAP: bool = false;

/// The code has only aligned the stack for a call, by so many words.
const fn aligned(words: i32) -> Exit {
    Exit::frameless(Origin::Saved(Slot::Sp(8 * words)), Slot::Sp(8 * words + 8))
}

pub const OF_STUBS: &[Exit] = &[Exit::PERHAPS_CHAIN, Exit::AT_ENTRY, aligned(1)];
/// The return address is on top of the arguments or in `rax`. On the way to the interpreter, `r13` has the caller's
/// stack pointer.
pub const OF_ADAPTERS: &[Exit] = &[
    Exit::frameless(ON_TOP, Slot::In(R13)),
    Exit::AT_ENTRY,
    Exit::frameless(Origin::Register(RAX), Slot::In(R13)),
    Exit::frameless(Origin::Register(RAX), Slot::Sp(0)),
];
pub const OF_INTRINSICS: &[Exit] = &[aligned(1), aligned(2)];
pub const WHILE_LINKING: &[Exit] = &[Exit { frame_pointer: ON_TOP, stack_pointer: Slot::In(R13), ..aligned(1) }];
/// Native methods use other registers than the rest.
pub const WHILE_RETURNING: &[Exit] = &[
    Exit::frameless(ON_TOP, Slot::In(RBX)),
    Exit::frameless(Origin::Register(R13), Slot::In(RBX)),
    Exit::frameless(ON_TOP, Slot::In(R11)),
    Exit::frameless(Origin::Register(RDI), Slot::In(R11)),
];

pub fn stage(distance: i64) -> Stage {
    match distance {
        FILLING_BYTES.. => Stage::Running,
        0.. => Stage::Filling,
        -3 => Stage::Linking,
        _ => Stage::Entering,
    }
}

pub fn is_poll(super::Instruction(it): &super::Instruction) -> bool {
    it.mnemonic() == Mnemonic::Test && it.op0_kind() == OpKind::Memory && it.op1_register() == Register::EAX
}

/// Whether it sets the flags by a vector.
pub fn tests_vector(super::Instruction(it): &super::Instruction) -> bool {
    use Mnemonic::*;
    matches!(it.mnemonic(), Ptest | Vptest | Pcmpestri | Vpcmpestri | Kortestd | Kortestq | Ktestd | Ktestq)
}

/// The offset of the field of the current `JavaThread` that it loads.
pub fn load_from_thread(super::Instruction(it): &super::Instruction) -> Option<u32> {
    let is_load = it.mnemonic() == Mnemonic::Mov && it.op1_kind() == OpKind::Memory;
    (is_load && it.memory_base() == Register::R15).then(|| it.memory_displacement32())
}

/// Whether it takes back what was pushed.
pub fn pops(super::Instruction(it): &super::Instruction) -> bool {
    matches!((it.mnemonic(), it.op0_register()), (Mnemonic::Pop, _) | (Mnemonic::Add, Register::RSP))
}

impl Slot {
    fn plus(self, bytes: i64) -> Option<Self> {
        let add = |offset: i32| i64::from(offset).checked_add(bytes)?.try_into().ok();
        match self {
            Self::Sp(offset) => add(offset).map(Self::Sp),
            Self::Fp(offset) => add(offset).map(Self::Fp),
            Self::In(_) => None,
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Value {
    Address(Slot),
    ReadFrom(Slot),
    Lost,
}

#[derive(Clone, Copy)]
pub struct State {
    sp: Option<Slot>,
    fp: Value,
    /// The first slot to which the frame pointer was written on the way, and its value then.
    saved: Option<(Slot, Value)>,
}

impl State {
    pub const START: Self = Self { sp: Some(Slot::Sp(0)), fp: Value::Address(Slot::Fp(0)), saved: None };

    fn value(&self, register: Register) -> Option<Slot> {
        match (register, self.fp) {
            (Register::RSP, _) => self.sp,
            (Register::RBP, Value::Address(slot)) => Some(slot),
            _ => None,
        }
    }

    fn operand(&self, it: &Instruction) -> Option<Slot> {
        let base = self.value(it.memory_base()).filter(|_| it.memory_index() == Register::None)?;
        base.plus(it.memory_displacement64() as i64)
    }

    fn load(&self, slot: Option<Slot>) -> Value {
        match self.saved {
            Some((saved, value)) if Some(saved) == slot => value,
            _ => slot.map_or(Value::Lost, Value::ReadFrom),
        }
    }

    fn move_sp(&mut self, bytes: i64) {
        self.sp = self.sp.and_then(|sp| sp.plus(bytes));
    }

    fn save_fp(&mut self, slot: Option<Slot>) {
        self.saved = self.saved.or(slot.map(|slot| (slot, self.fp)));
    }

    fn pop_fp(&mut self, from: Option<Slot>) {
        (self.fp, self.sp) = (self.load(from), from.and_then(|from| from.plus(8)));
    }

    pub fn execute(&mut self, super::Instruction(it): &super::Instruction) {
        use Register::{RBP, RSP};
        let register =
            |n| if n < it.op_count() && it.op_kind(n) == OpKind::Register { it.op_register(n) } else { Register::None };
        let (target, source) = (register(0).full_register(), register(1));
        let constant = || it.try_immediate(1).ok().map(|bytes| bytes as i64);
        match (it.mnemonic(), target) {
            (Mnemonic::Call | Mnemonic::Cmp | Mnemonic::Test, _) => {}
            (Mnemonic::Leave, _) => self.pop_fp(self.value(RBP)),
            // Code that realigns its stack keeps a frame pointer, and has come back to that by now.
            (Mnemonic::Pop, RBP) => self.pop_fp(self.sp.or(self.value(RBP))),
            (Mnemonic::Push, _) => {
                self.move_sp(it.stack_pointer_increment().into());
                self.save_fp(self.sp.filter(|_| target == RBP));
            }
            (Mnemonic::Add, RSP) => self.sp = constant().and_then(|bytes| self.sp?.plus(bytes)),
            (Mnemonic::Sub, RSP) => self.sp = constant().and_then(|bytes| self.sp?.plus(bytes.checked_neg()?)),
            (Mnemonic::Lea, RSP) => self.sp = self.operand(it),
            (Mnemonic::Mov, RSP) => self.sp = self.value(source),
            (_, RSP) => self.sp = None,
            (Mnemonic::Mov, RBP) if source == RSP => self.fp = self.sp.map_or(Value::Lost, Value::Address),
            // A stub that has saved all registers gets this one back as it was.
            (Mnemonic::Mov, RBP) if it.memory_base() == RSP && matches!(self.fp, Value::Address(_)) => {}
            (_, RBP) => self.fp = Value::Lost,
            (Mnemonic::Mov, Register::None) if source == RBP => self.save_fp(self.operand(it)),
            _ => self.move_sp(it.stack_pointer_increment().into()),
        }
    }

    /// If it returned here.
    pub fn exit(&self) -> Option<Exit> {
        let frame_pointer = match self.fp {
            Value::Address(Slot::Fp(0)) => Origin::FRAME_POINTER,
            Value::ReadFrom(slot) => Origin::Saved(slot),
            _ => return None,
        };
        Some(Exit { frame_pointer, ..Exit::frameless(Origin::Saved(self.sp?), self.sp?.plus(8)?) })
    }

    /// If it had a whole frame of this size here.
    pub fn with_frame(mut self, bytes: u64) -> Option<Exit> {
        self.pop_fp(self.sp?.plus(bytes.checked_sub(16)?.try_into().ok()?));
        self.exit()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{code, hotspot};

    /// Each instruction comes with the place of the return address there, and whether the frame pointer lies below that.
    fn assert_exits(instructions: &[(&[u8], Slot, bool)]) {
        let (bytes, mut address) = (instructions.iter().flat_map(|it| it.0).copied().collect::<Vec<_>>(), 0);
        for &(instruction, slot, is_saved) in instructions {
            let frame_pointer = slot.plus(-8).filter(|_| is_saved).map_or(Origin::FRAME_POINTER, Origin::Saved);
            let expected = Exit { frame_pointer, ..Exit::frameless(Origin::Saved(slot), slot.plus(8).unwrap()) };
            assert_eq!(hotspot::exit(&code::of(&bytes), address, true), Some(expected), "at {address}");
            address += instruction.len() as u64;
        }
    }

    #[test]
    fn a_compiled_method_is_left_from_each_of_its_instructions() {
        assert_exits(&[
            (&[0x48, 0x83, 0xec, 0x18], Slot::Sp(0), false),        // sub rsp, 24
            (&[0x48, 0x89, 0x6c, 0x24, 0x10], Slot::Sp(24), false), // mov [rsp + 16], rbp
            (&[0x33, 0xed], Slot::Sp(24), true),                    // xor ebp, ebp
            (&[0x50], Slot::Sp(24), true),                          // push rax
            (&[0xe8, 0, 0, 1, 0], Slot::Sp(32), true),              // call
            (&[0x58], Slot::Sp(32), true),                          // pop rax
            (&[0x75, 0xf5], Slot::Sp(24), true),                    // jne to the xor
            (&[0x48, 0x83, 0xc4, 0x10], Slot::Sp(24), true),        // add rsp, 16
            (&[0x5d], Slot::Sp(8), true),                           // pop rbp
            (&[0xc3], Slot::Sp(0), false),
        ]);
    }

    #[test]
    fn so_is_a_stub_that_realigns_its_stack() {
        assert_exits(&[
            (&[0x55], Slot::Sp(0), false),                  // push rbp
            (&[0x48, 0x8b, 0xec], Slot::Sp(8), true),       // mov rbp, rsp
            (&[0x48, 0x83, 0xe4, 0xe0], Slot::Fp(8), true), // and rsp, -32
            (&[0xc9], Slot::Fp(8), true),                   // leave
            (&[0xff, 0xe0], Slot::Sp(0), false),            // jmp rax
        ]);
    }

    #[test]
    fn a_calls_guards_are_found_against_the_codes_flow() {
        let parts: [&[u8]; 8] = [
            &[0x72, 0x10],             // 0: jb 18, before another call
            &[0xff, 0xd0],             // 2: call rax
            &[0xeb, 0x03],             // 4: jmp 9
            &[0xff, 0xd1, 0xc3],       // 6: call rcx; ret
            &[0x72, 0x05],             // 9: jb 16
            &[0x75, 0xf9],             // 11: jne 6
            &[0xff, 0xd2, 0xf4],       // 13: call rdx; hlt
            &[0xff, 0xd3, 0xff, 0xd6], // 16: call rbx; call rsi
        ];
        assert_eq!(hotspot::guards(&code::of(&parts.concat()), 0..20, 8, Some), [15, 18]);
    }

    #[test]
    fn the_nearest_safepoint_is_found_by_the_codes_flow_and_not_by_its_order() {
        let parts: [&[u8]; 5] = [
            &[0x85, 0x00],       // 0: a poll
            &[0x74, 0x07],       // 2: je 11
            &[0xeb, 0xfa],       // 4: jmp 0
            &[0xe8, 0, 0, 1, 0], // 6: a call that no path reaches
            &[0xff, 0xd0, 0xc3], // 11: call rax; ret
        ];
        let bytes = parts.concat();
        let code = code::of(&bytes);
        assert_eq!([2, 4, 13].map(|from| hotspot::nearest_safepoint(&code, from, Some)), [Some(13), Some(0), None]);
        assert_eq!(hotspot::nearest_safepoint(&code, 2, |at| (at != 13).then_some(at)), Some(0));
    }
}
