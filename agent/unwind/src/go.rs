//! Rules from Go's function table, and the runtime's passages between a goroutine's stack and its thread's own.

use crate::step::{Known, Memory};
use sojourn_binary::Elf;
use sojourn_machine::rule::{FP, PC, Recovery, Rule, SP, Value};
use sojourn_model::{IS_ARM64, Registers, StackEnd};
use std::ops::Range;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Role {
    Ordinary,
    Outermost,
    /// A signal's handler made it look called from the instruction that was interrupted.
    Injected,
    /// It calls a function on the thread's own stack, and returns to the goroutine's.
    ToSystem,
    /// The same, for a goroutine whose stack must grow.
    Growth,
    /// It leaves the goroutine for good.
    Scheduler,
    /// C calls it, and it goes on upon a goroutine's stack.
    Callback,
    /// On arm64, C calls it, and it keeps its links at the top of its frame, as C may.
    FromC,
    /// It sets the stack pointer in some other way.
    Irregular,
}

/// One function's frame sizes.
pub(crate) struct GoFrames {
    sizes: Vec<(u64, i32)>,
    role: Role,
    is_32_bit: bool,
}

impl GoFrames {
    /// The function that covers `address`, or else a gap that holds it.
    pub fn find(elf: &Elf, address: u64) -> (Range<u64>, Option<Self>) {
        let Some(table) = elf.go_functions() else { return (0..u64::MAX, None) };
        let find = || {
            let function = table.find(address)?;
            let sizes = function.frame_sizes();
            let end = sizes.last().map(|run| run.0.min(function.end)).filter(|&end| address < end)?;
            // A wrapper has the name of what it wraps, but not its flags.
            let role = match (&*function.name().unwrap_or_default(), function.moves_stack()) {
                (b"runtime.sigtramp", _) => Role::Ordinary,
                _ if function.is_outermost() => Role::Outermost,
                (b"runtime.asyncPreempt" | b"runtime.sigpanic", _) => Role::Injected,
                (b"crosscall2", _) if IS_ARM64 => Role::FromC,
                (_, false) => Role::Ordinary,
                (b"runtime.systemstack" | b"runtime.asmcgocall", _) => Role::ToSystem,
                (b"runtime.morestack", _) => Role::Growth,
                (b"runtime.mcall", _) => Role::Scheduler,
                (b"runtime.cgocallback", _) => Role::Callback,
                _ => Role::Irregular,
            };
            Some((function.start..end, Some(Self { sizes, role, is_32_bit: elf.layout.is_32_bit })))
        };
        find().unwrap_or((address..address.saturating_add(1), None))
    }

    pub fn weight(&self) -> usize {
        size_of_val(&*self.sizes)
    }

    pub fn rule(&self, address: u64) -> GoRule {
        let size = self.sizes.iter().find(|run| address < run.0).map_or(0, |run| run.1);
        // Go keeps no register for its caller but the frame pointer, which any frame holds below the return address.
        let others = Registers::CALLEE_SAVED.iter().filter(|&&it| it != FP).map(|&it| (it, Recovery::Undefined));
        let (size, has_frame) = (i64::from(size), size > 0);
        let saved = |register, offset| has_frame.then_some((register, Recovery::SavedAt(Value::Frame(offset))));
        let rule = match Registers::LINK {
            Some(link) => {
                // Assembly may lower the stack pointer further, after its prologue.
                let first = self.sizes.iter().map(|run| i64::from(run.1)).find(|&size| size > 0);
                let slot = if self.role == Role::FromC { -8 } else { -first.unwrap_or(size).min(size) };
                let saved = others.chain(saved(FP, slot - 8)).chain(saved(link, slot));
                Rule::linked(Some(Value::Register(SP as u16, size)), saved, link)
            }
            // On i386 Go keeps no frame pointer either.
            None if self.is_32_bit => Rule::returning_from(SP, size, 4, others.chain([(FP, Recovery::Undefined)])),
            None => Rule::returning_from(SP, size, 8, others.chain(saved(FP, -16))),
        };
        GoRule { rule, has_frame, role: self.role }
    }
}

#[derive(PartialEq, Eq, Hash)]
pub(crate) struct GoRule {
    pub rule: Rule,
    has_frame: bool,
    role: Role,
}

/// Where the frames on each of the two stacks go on. Nested callbacks pass between them more than once.
#[derive(Clone, Copy, Default)]
pub(crate) struct Parked {
    goroutine: Option<u64>,
    system: Option<u64>,
}

impl Parked {
    pub fn at_leaf(memory: &Memory<'_>) -> Self {
        let goroutine = memory.stack.goroutine.as_ref();
        Self { goroutine: goroutine.map(|it| it.stack_pointer), system: goroutine.map(|it| it.system_stack_pointer) }
    }
}

/// A caller that a Go frame may have.
pub(crate) struct GoCaller {
    pub registers: Known,
    pub parked: Parked,
    pub was_interrupted: bool,
}

impl GoRule {
    pub fn is_ordinary(&self) -> bool {
        self.role == Role::Ordinary
    }

    /// Whether its callers must be checked, as the frame's size may not hold.
    pub fn is_doubtful(&self) -> bool {
        !matches!(self.role, Role::Ordinary | Role::Injected)
    }

    /// The callers that it may have, the likeliest first.
    pub fn callers(
        &self,
        callee: &Known,
        parked: Parked,
        memory: &Memory<'_>,
        was_interrupted: bool,
    ) -> [Result<GoCaller, StackEnd>; 2] {
        let callee = if IS_ARM64 { &callee.anchored(&self.rule) } else { callee };
        let goroutine = memory.stack.goroutine.as_ref();
        let in_goroutine = |value: Option<u64>| goroutine.zip(value).is_some_and(|(it, at)| it.stack.contains(&at));
        let caller = |registers, parked| GoCaller { registers, parked, was_interrupted: self.role == Role::Injected };
        let by_size_at = |sp: Option<u64>| callee.with(SP, sp).follow(&self.rule, memory, was_interrupted);
        let by_size = || by_size_at(callee.value(SP)).map(|registers| caller(registers, parked));
        let by_chain = || {
            // On arm64 this also gives the stack pointer.
            let anchored = if IS_ARM64 { by_size_at(None).ok() } else { None };
            anchored.map_or_else(|| callee.follow_frame_pointer(memory), Ok).map(|registers| caller(registers, parked))
        };
        let only = |caller| [caller, Err(StackEnd::NoRule)];
        let on_goroutine = in_goroutine(callee.value(SP));
        let has_switched = || callee.value(SP).is_some_and(|sp| memory.word(sp) != Ok(0));
        match self.role {
            Role::Outermost => only(Err(StackEnd::Root)),
            // The handler has put the link register in a frame of its own.
            Role::Injected if IS_ARM64 => only(by_size().and_then(|inner| {
                let sp = inner.registers.value(SP).ok_or(StackEnd::BadRule)?;
                Ok(caller(inner.registers.with(SP, sp.checked_add(16)).with_link(memory.word(sp).ok()), parked))
            })),
            Role::FromC => only(by_size()),
            Role::Ordinary | Role::Injected => only(by_size().or_else(|end| match end {
                // The chain of frame pointers reaches past the copy.
                StackEnd::CopyEnded if self.has_frame && !was_interrupted => by_chain().map_err(|_| end),
                _ => Err(end),
            })),
            Role::Callback if on_goroutine => {
                // It has a frame of one size on both stacks. That on the thread's holds the last parked pointer.
                const SLOT: u64 = if IS_ARM64 { 16 } else { 0 };
                let in_c = by_size_at(parked.system).and_then(|registers| {
                    let goroutine = by_size_at(callee.value(SP))?.value(SP);
                    let system = parked.system.and_then(|frame| memory.word(frame.wrapping_add(SLOT)).ok());
                    Ok(caller(registers, Parked { goroutine, system }))
                });
                // Without the thread's stack, that would skip the frames of C and say nothing of it.
                only(in_c.map_err(|_| StackEnd::CopyEnded))
            }
            Role::Callback if goroutine.is_none() && !was_interrupted => only(Err(StackEnd::NoRule)),
            Role::Callback => only(by_size()),
            _ if on_goroutine => [by_size(), by_chain()],
            Role::Growth if in_goroutine(parked.goroutine) => {
                let registers = Known::default().with(SP, parked.goroutine).with_link(goroutine.map(|it| it.link));
                only(Ok(caller(registers.with(PC, goroutine.map(|it| it.program_counter)), parked)))
            }
            Role::Growth | Role::Scheduler => only(Err(StackEnd::Root)),
            // There the chain is broken. A call that was on the thread's stack already leaves a zero on top.
            Role::ToSystem if IS_ARM64 && has_switched() && in_goroutine(parked.goroutine) => {
                [by_size_at(parked.goroutine).map(|registers| caller(registers, parked)), by_chain()]
            }
            // Before Go 1.21 these have no frame, so the chain would skip their caller.
            Role::ToSystem if !self.has_frame && in_goroutine(callee.value(FP)) && in_goroutine(parked.goroutine) => {
                [by_size_at(parked.goroutine).map(|registers| caller(registers, parked)), by_size()]
            }
            Role::ToSystem | Role::Irregular if self.has_frame => [by_chain(), by_size()],
            Role::ToSystem | Role::Irregular => only(by_size()),
        }
    }
}
