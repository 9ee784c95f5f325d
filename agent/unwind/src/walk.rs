//! One walk up one stack: which way to try from each frame, and when to believe its result.

use crate::go::{GoCaller, GoRule, Parked};
use crate::guest::is_in_elf;
use crate::step::{Changes, Known, Memory};
use crate::tables::{Guide, Way};
use crate::{Call, Cursor, Found, Guest, MAX_FRAMES, Run, Spot, Unwinder, Unwound};
use sojourn_binary::{Binary, Place};
use sojourn_machine::frames::Landing;
use sojourn_machine::rule::{FP, PC, Rule, SP};
use sojourn_model::{FileOffset, IS_ARM64, ProcessAddress, Registers, SharedFrame, StackEnd, UserStack};
use std::sync::Arc;

/// How far a stack is searched for the caller of code that has no file, and how many finds are tried.
const MAX_SCANNED_WORDS: u64 = 4096;
const MAX_TRIALS: u32 = 8;
/// A new thread's first function may take its arguments off the stack.
const MAX_POPPED: u64 = 16;

/// How a frame was reached.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Step {
    /// It was stopped at its program counter, by the sample or by a signal.
    Interrupt,
    Rule,
    Guess,
}

struct Position {
    registers: Known,
    came_by: Step,
    /// A return address may lie past its function's end, so this is of the byte before it.
    place: Place,
    parked: Parked,
}

impl Position {
    fn was_interrupted(&self) -> bool {
        self.came_by == Step::Interrupt
    }

    fn address(&self) -> u64 {
        self.registers.value(PC).unwrap_or(0).wrapping_sub((!self.was_interrupted()).into())
    }

    fn cursor(&self) -> Option<Cursor> {
        let [pc, sp, fp] = [PC, SP, FP].map(|register| self.registers.value(register));
        Some(Cursor { pc: pc?, sp: sp?, fp, was_interrupted: self.was_interrupted() })
    }

    /// Its binary, and the address there of its next instruction.
    fn next_instruction(&self) -> Option<(&Arc<Binary>, u64)> {
        let Place::InFile(binary, offset) = &self.place else { return None };
        Some((binary, binary.layout()?.address_of(*offset)?.checked_add((!self.was_interrupted()).into())?))
    }

    /// Whether an address in the process lies where its binary's code was loaded.
    fn has_code_at(&self, address: u64) -> bool {
        let next = self.next_instruction().zip(self.registers.value(PC));
        next.is_some_and(|((binary, in_file), pc)| {
            binary.layout().is_some_and(|it| it.code_at(address.wrapping_sub(pc).wrapping_add(in_file)).is_some())
        })
    }

    /// The place of that instruction, for a frame that made no call.
    fn exact_place(&self) -> Call {
        let Place::InFile(binary, offset) = &self.place else {
            return Call { place: Place::Anonymous, function: None };
        };
        let offset = FileOffset(offset.0.wrapping_add((!self.was_interrupted()).into()));
        Call { place: Place::InFile(binary.clone(), offset), function: Some(offset) }
    }
}

type Next = Result<Position, StackEnd>;

struct Walk<'a, 'g> {
    unwinder: &'a mut Unwinder,
    memory: Memory<'a>,
    locate: &'a dyn Fn(ProcessAddress) -> Option<Place>,
    guest: Guest<'g>,
    calls: Vec<Call>,
    spots: Vec<Spot>,
    named: Vec<(usize, SharedFrame)>,
    /// Some step rests on a guess that the stack bore out.
    recovered: bool,
    trials: u32,
}

pub(crate) fn walk(
    unwinder: &mut Unwinder,
    stack: &UserStack<'_>,
    locate: &dyn Fn(ProcessAddress) -> Option<Place>,
    guest: Guest<'_>,
) -> Unwound {
    let (memory, calls, spots) = (Memory::new(stack), Vec::with_capacity(64), Vec::with_capacity(64));
    let place = locate(ProcessAddress(stack.registers.0[PC])).unwrap_or(Place::Anonymous);
    let parked = Parked::at_leaf(&memory);
    let mut walk =
        Walk { unwinder, memory, locate, guest, calls, spots, named: Vec::new(), recovered: false, trials: 0 };
    let end =
        match walk.from(Position { registers: Known::all(stack.registers), came_by: Step::Interrupt, place, parked }) {
            StackEnd::Root if walk.recovered => StackEnd::Recovered,
            end => end,
        };
    Unwound { calls: walk.calls, spots: walk.spots, named: walk.named, end, missing: walk.memory.missing() }
}

impl Walk<'_, '_> {
    fn from(&mut self, mut position: Position) -> StackEnd {
        while self.calls.len() < MAX_FRAMES {
            let run = position.cursor().and_then(|cursor| (self.guest)(cursor, is_in_elf(&position.place)));
            let sp = position.registers.value(SP);
            let next = match run.filter(|run| !run.frames.is_empty() || !run.caller.is_ok_and(|it| Some(it.sp) <= sp)) {
                Some(run) => self.take_run(run, position.parked),
                None => match self.step_in_place(&mut position) {
                    Some(()) => continue,
                    None => self.step(&position),
                },
            };
            match next {
                Ok(caller) => position = caller,
                Err(end) => return end,
            }
        }
        StackEnd::CopyEnded
    }

    fn report(&mut self, frame: &Position, call: Call, guide: Option<&Guide>) {
        let function_size = guide.map_or(0, |guide| guide.function.end.saturating_sub(guide.function.start));
        self.spots.push(Spot { function_size, ..Spot::of(&call, frame.address(), frame.registers.value(SP)) });
        self.calls.push(call);
    }

    fn take_run(&mut self, run: Run, parked: Parked) -> Next {
        for found in run.frames {
            if self.calls.len() >= MAX_FRAMES {
                return Err(StackEnd::CopyEnded);
            }
            let address = match found {
                Found::Native(address) => address,
                Found::Named(frame) => {
                    self.named.push((self.calls.len(), frame));
                    0
                }
            };
            let place = (self.locate)(ProcessAddress(address)).unwrap_or(Place::Anonymous);
            let call = Call { place, function: None };
            self.spots.push(Spot::of(&call, address, None));
            self.calls.push(call);
        }
        let Cursor { pc, sp, fp, was_interrupted } = run.caller?;
        let registers = Known::default().with(PC, Some(pc)).with(SP, Some(sp)).with(FP, fp);
        self.arrive(registers, if was_interrupted { Step::Interrupt } else { Step::Rule }, parked)
    }

    fn guide(&mut self, binary: &Arc<Binary>, address: u64) -> Option<Arc<Guide>> {
        self.unwinder.tables.entry(binary.id).guide(binary, address, &mut self.unwinder.budget)
    }

    /// `None` where the code can't be read.
    fn landing(&mut self, position: &Position) -> Option<Landing> {
        let (binary, address) = position.next_instruction()?;
        let Unwinder { tables, budget } = self.unwinder;
        tables.entry(binary.id).landing(binary, address, budget)
    }

    fn arrive(&self, registers: Known, came_by: Step, parked: Parked) -> Next {
        let address = registers.value(PC).unwrap_or(0).wrapping_sub((came_by != Step::Interrupt).into());
        let place = (self.locate)(ProcessAddress(address)).ok_or(StackEnd::BadRule)?;
        Ok(Position { registers, came_by, place, parked })
    }

    /// The caller, if its address can be one that is returned to.
    fn believe(&mut self, registers: Known, parked: Parked) -> Next {
        let caller = self.arrive(registers, Step::Guess, parked).map_err(|_| StackEnd::NoRule)?;
        let can_be =
            caller.next_instruction().is_none() || self.landing(&caller).is_some_and(|it| it != Landing::Elsewhere);
        if can_be { Ok(caller) } else { Err(StackEnd::NoRule) }
    }

    fn follow(&self, callee: &Position, rule: &Rule) -> Next {
        let registers = callee.registers.follow(rule, &self.memory, callee.was_interrupted())?;
        self.arrive(registers, if rule.is_signal_frame { Step::Interrupt } else { Step::Rule }, callee.parked)
    }

    fn is_at_top(&self, frame: &Position) -> bool {
        let top = self.memory.stack.top.zip(frame.registers.value(SP));
        top.is_some_and(|(top, sp)| sp.wrapping_sub(top.0) <= MAX_POPPED)
    }

    /// A coroutine's stack begins with a return address that no call has pushed. It is that of a function, as with
    /// `makecontext`, or of assembly that never returns, as with Boost.Context.
    fn ends_a_coroutine(&mut self, binary: &Arc<Binary>, address: u64) -> bool {
        if let Some(guide) = self.guide(binary, address) {
            return guide.function.start == address;
        }
        let Unwinder { tables, budget } = self.unwinder;
        tables.entry(binary.id).reading(binary, address, budget).is_some_and(|reading| reading.sure == 0)
    }

    /// Takes the [`step`](Self::step) from an ordinary frame without copying all its registers, or else does nothing.
    fn step_in_place(&mut self, frame: &mut Position) -> Option<()> {
        let (binary, next) = frame.next_instruction()?;
        let guide = self.guide(binary, next - u64::from(!frame.was_interrupted()))?;
        let rule = guide.ordinary_rule().filter(|_| guide.function.end != next && !self.is_at_top(frame))?;
        let mut changes = Changes::default();
        frame.registers.find_changes(rule, &self.memory, frame.was_interrupted(), &mut changes).ok()?;
        let callers_place = (self.locate)(ProcessAddress(changes.values.value(PC)?.checked_sub(1)?))?;
        let call = Call { place: std::mem::replace(&mut frame.place, callers_place), function: guide.function_offset };
        self.report(frame, call, Some(&guide));
        frame.registers.apply(&changes);
        frame.came_by = Step::Rule;
        Some(())
    }

    /// Reports the frame, and finds its caller.
    fn step(&mut self, frame: &Position) -> Next {
        let Some((binary, next)) = frame.next_instruction() else {
            self.report(frame, Call { place: frame.place.clone(), function: None }, None);
            return self.leave_unreadable_code(frame);
        };
        let address = next - u64::from(!frame.was_interrupted());
        let guide = self.guide(binary, address);
        // Between two functions, a return address may be one that no call pushed.
        if guide.as_ref().is_none_or(|guide| guide.function.end == next) {
            match self.landing(frame) {
                Some(Landing::SignalReturn) => {
                    self.report(frame, frame.exact_place(), None);
                    return self.follow(frame, &Rule::signal_return());
                }
                Some(Landing::SignalReturnOnI386(context)) => {
                    self.report(frame, frame.exact_place(), None);
                    return self.follow(frame, &Rule::signal_return_on_i386(context));
                }
                Some(Landing::Elsewhere) if frame.came_by == Step::Rule && self.ends_a_coroutine(binary, next) => {
                    self.report(frame, frame.exact_place(), None);
                    return Err(StackEnd::Root);
                }
                Some(Landing::Elsewhere) if !frame.was_interrupted() => return Err(StackEnd::BadRule),
                _ => {}
            }
        }
        let call = match guide.as_deref() {
            // Its entry begins a byte early, for the sake of unwinders that step back.
            Some(Guide { way: Way::Table(Rule { is_signal_frame: true, .. }), function, .. })
                if function.start == address =>
            {
                frame.exact_place()
            }
            guide => Call { place: frame.place.clone(), function: guide.and_then(|guide| guide.function_offset) },
        };
        self.report(frame, call, guide.as_deref());
        if self.is_at_top(frame) {
            return Err(StackEnd::Root);
        }
        match guide.as_ref().map(|guide| &guide.way) {
            Some(Way::Go(rule)) => self.leave_go(frame, rule),
            // Assembly often has rules that its author didn't keep true.
            Some(Way::Table(rule)) => self.follow(frame, rule).or_else(|end| match end {
                StackEnd::BadRule => self.leave_by_code(frame, true).map_err(|_| end),
                _ => Err(end),
            }),
            None if self.unwinder.tables.entry(binary.id).is_entry_code(binary, address) => Err(StackEnd::Root),
            None => self.leave_without_rule(frame),
        }
    }

    fn leave_without_rule(&mut self, frame: &Position) -> Next {
        // On i386 arguments are pushed, so code that reaches no return says less than the frame pointer does.
        let prefers_chain = self.memory.stack.is_32_bit;
        self.leave_by_code(frame, prefers_chain).or_else(|end| match end {
            StackEnd::Root => Err(end),
            _ if prefers_chain => self.leave_by_chain(frame).or_else(|_| self.leave_by_code(frame, false)),
            _ => self.leave_by_chain(frame).map_err(|_| end),
        })
    }

    fn leave_go(&mut self, frame: &Position, rule: &GoRule) -> Next {
        let [first, second] = rule.callers(&frame.registers, frame.parked, &self.memory, frame.was_interrupted());
        let mut check = |caller: GoCaller| match caller.was_interrupted {
            _ if rule.is_doubtful() => self.believe(caller.registers, caller.parked),
            true => self.arrive(caller.registers, Step::Interrupt, caller.parked),
            false => self.arrive(caller.registers, Step::Rule, caller.parked),
        };
        first.and_then(&mut check).or_else(|end| second.and_then(check).map_err(|_| end))
    }

    fn leave_by_code(&mut self, frame: &Position, only_if_sure: bool) -> Next {
        let (binary, next) = frame.next_instruction().ok_or(StackEnd::NoRule)?;
        let Unwinder { tables, budget } = self.unwinder;
        let reading = tables.entry(binary.id).reading(binary, next, budget);
        let reading = reading.ok_or(StackEnd::NoRule)?;
        if reading.starts_a_thread {
            return Err(StackEnd::Root);
        }
        for rule in reading.guesses.iter().take(if only_if_sure { reading.sure } else { usize::MAX }) {
            let caller = frame.registers.follow(rule, &self.memory, frame.was_interrupted());
            match caller.and_then(|registers| self.believe(registers, frame.parked)) {
                Ok(caller) => {
                    let by_chain =
                        frame.registers.value(FP).map(|pointer| pointer.wrapping_add(2 * self.memory.word_bytes()));
                    self.recovered |= caller.registers.value(SP) != by_chain;
                    return Ok(caller);
                }
                // A worse guess mustn't win because the better one couldn't be checked.
                Err(StackEnd::CopyEnded) => return Err(StackEnd::CopyEnded),
                Err(StackEnd::Root) if IS_ARM64 => {
                    self.recovered = true;
                    return Err(StackEnd::Root);
                }
                Err(_) => {}
            }
        }
        Err(StackEnd::NoRule)
    }

    /// Code that keeps no frame pointer leaves an outer frame's in the register, so this may skip frames.
    fn leave_by_chain(&mut self, frame: &Position) -> Next {
        if frame.registers.value(FP) < frame.registers.value(SP) {
            return Err(StackEnd::NoRule);
        }
        let caller = self.believe(frame.registers.follow_frame_pointer(&self.memory)?, frame.parked)?;
        self.recovered |= frame.next_instruction().is_some();
        Ok(caller)
    }

    fn leave_unreadable_code(&mut self, frame: &Position) -> Next {
        // A compiler's code may lie in a file too, but that opens and is no ELF. Into a library, calls are direct.
        if matches!(&frame.place, Place::InFile(binary, _) if binary.info.size == 0 || binary.layout().is_some()) {
            return self.leave_by_chain(frame).inspect(|_| self.recovered = true).map_err(|_| StackEnd::NoRule);
        }
        // It may have no frame, or none yet.
        if frame.was_interrupted() && self.leave_frameless_code(frame) {
            return Err(StackEnd::Root);
        }
        // If the caller can't have called this code, the link is some outer frame's.
        let by_chain =
            self.leave_by_chain(frame).ok().filter(|caller| self.can_have_called(caller, frame) != Some(false));
        by_chain.ok_or_else(|| if self.scan(frame, MAX_SCANNED_WORDS) { StackEnd::Root } else { StackEnd::NoRule })
    }

    /// Only a call through a pointer leads from a file to code without one, unless that has replaced some of the file's.
    /// `None` if the caller's code can't be read, or made no call.
    fn can_have_called(&mut self, caller: &Position, callee: &Position) -> Option<bool> {
        match self.landing(caller)? {
            Landing::AfterIndirectCall => Some(true),
            Landing::AfterDirectCall => Some(caller.has_code_at(callee.address())),
            _ => None,
        }
    }

    /// Gives whether the walk is complete.
    fn leave_frameless_code(&mut self, frame: &Position) -> bool {
        let Some(link) = Registers::LINK else { return self.scan(frame, 1) };
        let (address, in_chain) = (frame.registers.value(link), frame.registers.follow_frame_pointer(&self.memory));
        let address = address.map(Registers::return_address);
        let registers = frame.registers.with(PC, address).with_link(None).with(SP, None);
        !in_chain.is_ok_and(|caller| caller.value(PC) == address) && self.complete_from(registers, frame)
    }

    /// Searches the stack for a return address. If it has one that [`complete_from`](Self::complete_from) takes, the walk is
    /// complete.
    fn scan(&mut self, frame: &Position, words: u64) -> bool {
        let Some(sp) = frame.registers.value(SP) else { return false };
        let width = self.memory.word_bytes();
        for slot in (0..words).map(|word| sp.wrapping_add(width * word)) {
            let Some(word) = self.memory.word(slot).ok().filter(|_| self.trials < MAX_TRIALS) else { break };
            let registers = frame.registers.with(PC, Some(Registers::return_address(word)));
            if self.complete_from(registers.with(SP, slot.checked_add(width).filter(|_| !IS_ARM64)), frame) {
                return true;
            }
        }
        false
    }

    /// Completes the walk from a frame that can have called `callee`, if the rules lead from it to the root.
    fn complete_from(&mut self, registers: Known, callee: &Position) -> bool {
        let Ok(caller) = self.arrive(registers, Step::Guess, callee.parked) else { return false };
        if self.trials >= MAX_TRIALS || self.can_have_called(&caller, callee) != Some(true) {
            return false;
        }
        let (depth, was_recovered) = (self.calls.len(), self.recovered);
        self.trials += 1;
        self.recovered = true;
        if self.from(caller) == StackEnd::Root {
            return true;
        }
        self.calls.truncate(depth);
        self.spots.truncate(depth);
        self.named.retain(|(at, _)| *at < depth);
        self.recovered = was_recovered;
        false
    }
}
