//! Follows the paths through machine code.

use super::Code;
use super::arch::Instruction;
use super::arch::machine::{Machine, Stepper, leaves};
use crate::rule::Rule;
use foldhash::HashSet;
use std::collections::VecDeque;

/// For all the paths of one reading.
const MAX_INSTRUCTIONS: usize = 20_000;
const MAX_PER_SEARCH: usize = 3000;
/// How much longer other paths are followed, once one has led to a return.
const MAX_AFTER_RETURN: usize = 64;
/// How far past its goal a path from a function's start may stray.
const MAX_DETOUR: u64 = 4096;

/// Where an instruction leads.
pub(super) struct Onward {
    /// Of a jump or a branch.
    pub target: Option<u64>,
    /// The instruction after it, unless it ends a path.
    pub next: Option<u64>,
    pub is_call: bool,
}

pub(super) struct Flow<'a> {
    code: &'a Code,
    stepper: Stepper,
    /// Instructions that may yet be followed.
    fuel: usize,
}

impl<'a> Flow<'a> {
    pub fn new(code: &'a Code) -> Self {
        Self { code, stepper: Stepper::new(), fuel: MAX_INSTRUCTIONS }
    }

    /// Visits each instruction once, before it runs, and goes on while `visit` agrees. Paths with fewer calls go first.
    fn search(
        &mut self,
        start: u64,
        outset: Machine,
        mut visit: impl FnMut(u64, Option<&Instruction>, &Machine) -> bool,
    ) {
        let (mut paths, mut seen) = (VecDeque::from([(start, outset)]), HashSet::default());
        while self.fuel > 0 && seen.len() < MAX_PER_SEARCH {
            let Some((address, mut machine)) = paths.pop_front() else { return };
            if !seen.insert(address) {
                continue;
            }
            self.fuel -= 1;
            let decoded = self.code.decode(address);
            let (true, Some(instruction)) = (visit(address, decoded.as_ref(), &machine), decoded) else { continue };
            let Onward { target, next, is_call } = self.stepper.step(&mut machine, &instruction, address);
            if let Some(target) = target {
                paths.push_front((target, machine));
            }
            match next {
                Some(next) if is_call => paths.push_back((next, machine)),
                Some(next) => paths.push_front((next, machine)),
                None => {}
            }
        }
    }

    /// The rules that the paths from `address` to a return give: the clean ones, and the others.
    pub fn until_returns(&mut self, address: u64, follows_call: bool) -> (Vec<Rule>, Vec<Rule>) {
        let (mut clean, mut doubtful, mut after_first) = (Vec::new(), Vec::new(), 0);
        let outset = if follows_call { Machine::after_call() } else { Machine::new() };
        self.search(address, outset, |_, instruction, machine| {
            if let Some(is_exit) = instruction.and_then(leaves)
                && let Some((rule, is_clean)) = machine.rule_until_return()
            {
                if is_exit && is_clean { clean.push(rule) } else { doubtful.push(rule) }
            }
            after_first += usize::from(!clean.is_empty());
            after_first < MAX_AFTER_RETURN
        });
        (clean, doubtful)
    }

    /// The registers at `goal`, if a path leads there from `start`.
    pub fn between(&mut self, start: u64, goal: u64) -> Option<Machine> {
        let mut arrival = None;
        self.search(start, Machine::new(), |address, _, machine| {
            arrival = arrival.or((address == goal).then_some(*machine));
            arrival.is_none() && (start..goal.saturating_add(MAX_DETOUR)).contains(&address)
        });
        arrival
    }
}
