//! Where a function ends, and the instructions by which it returns.

use crate::{Code, Flow, Instruction, Read, instructions};
use std::collections::BTreeMap;

/// The function, its cold part, and those that it ends by jumping to.
const MAX_PARTS: usize = 16;
const MAX_INSTRUCTIONS: usize = 1 << 19;

/// Where the code from `start` ends: at the first way out that none of its branches leads past.
pub fn end_of(code: &Code<impl Read>, start: u64) -> Option<u64> {
    let mut furthest = start;
    code.in_a_row(start).find_map(|it| {
        furthest = if let Flow::Branch(target) = it.flow() { furthest.max(target) } else { furthest };
        (it.flow().ends_a_path() && it.next() > furthest).then_some(it.next())
    })
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Exits {
    /// The addresses of its `ret` instructions.
    pub returns: Vec<u64>,
    /// Some lie in other functions, which it jumps to as its last act.
    pub are_shared: bool,
    /// It can also leave by a jump that can't be followed, as into another library.
    pub has_others: bool,
}

/// The code of one function, or of its cold part.
pub struct Part {
    start: u64,
    bytes: Vec<u8>,
    is_swept: bool,
}

impl Part {
    pub fn new(start: u64, bytes: Vec<u8>) -> Self {
        Self { start, bytes, is_swept: false }
    }

    fn holds(&self, address: u64) -> bool {
        address.wrapping_sub(self.start) < self.bytes.len() as u64
    }

    fn from(&self, address: u64) -> impl Iterator<Item = Instruction> {
        instructions(&self.bytes[(address - self.start) as usize..], address)
    }

    /// The start of every instruction, for the cases of a `switch`. `None` if it holds something else too.
    fn sweep(&self) -> Option<Vec<u64>> {
        let all = Vec::from_iter(self.from(self.start));
        (!self.holds(all.last()?.next())).then(|| all.iter().map(Instruction::address).collect())
    }
}

/// Of the function at `start`. `load` gives the part that holds an address.
pub fn exits(start: u64, mut load: impl FnMut(u64) -> Option<Part>) -> Exits {
    let (mut exits, mut parts, mut work) = (Exits::default(), Vec::<Part>::new(), vec![start]);
    // Where each instruction so far ends.
    let mut seen = BTreeMap::new();
    while let Some(address) = work.pop() {
        if !parts.iter().any(|part| part.holds(address)) && parts.len() < MAX_PARTS {
            parts.extend(load(address));
        }
        let Some(part) = parts.iter_mut().find(|part| part.holds(address)).filter(|_| seen.len() < MAX_INSTRUCTIONS)
        else {
            exits.has_others = true;
            continue;
        };
        let (mut before, mut has_cases, mut unread) = (None, false, Some(address));
        for it in part.from(address) {
            unread = None;
            if seen.insert(it.address(), it.next()).is_some() {
                break;
            }
            match it.flow() {
                Flow::Return => exits.returns.push(it.address()),
                Flow::JumpVia => {
                    exits.has_others |= !it.is_switch(before.as_ref());
                    has_cases = !it.is_tail_call();
                }
                Flow::Trap => {}
                Flow::Jump(target) => work.push(target),
                flow => {
                    work.extend(if let Flow::Branch(target) = flow { Some(target) } else { None });
                    (before, unread) = (Some(it), Some(it.next()));
                    continue;
                }
            }
            break;
        }
        // That is an invalid instruction, and not the end of the part.
        exits.has_others |= unread.is_some_and(|address| part.holds(address));
        if has_cases && !std::mem::replace(&mut part.is_swept, true) {
            let all = part.sweep();
            exits.has_others |= all.is_none();
            // In their order, so that each jump is met after the instruction before it.
            work.extend(all.into_iter().flatten().rev());
        }
    }
    // A breakpoint within another instruction would change what that does.
    let is_covered = |address: u64| seen.range(address.saturating_sub(15)..address).any(|(_, &end)| end > address);
    exits.has_others |= exits.returns.extract_if(.., |address| is_covered(*address)).count() > 0;
    exits.returns.sort_unstable();
    exits.are_shared = parts.first().is_some_and(|own| exits.returns.iter().any(|&address| !own.holds(address)));
    exits
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    /// The first of `functions`, which lie 0x20 bytes apart.
    fn of(functions: &[&[u8]]) -> Exits {
        super::exits(0, |at| Some(Part::new(at & !0x1f, functions.get(at as usize / 0x20)?.to_vec())))
    }

    fn exits(returns: &[u64], are_shared: bool, has_others: bool) -> Exits {
        Exits { returns: returns.into(), are_shared, has_others }
    }

    #[test]
    #[cfg(target_arch = "x86_64")]
    fn every_way_out_is_found_or_said_to_be_missing() {
        // je +1; ret; mov $0xc3,%al; ret
        assert_eq!(of(&[b"\x74\x01\xc3\xb0\xc3\xc3"]), exits(&[2, 5], false, false));
        // jmp 0x20
        assert_eq!(of(&[b"\xeb\x1e", b"\x90\xc3"]), exits(&[0x21], true, false));
        // jmp *0(%rip); and bytes that nothing leads to
        assert_eq!(of(&[b"\xff\x25\0\0\0\0\xc3"]), exits(&[], false, true));
        // add %rdx,%rax; jmp *%rax; ret; ret
        assert_eq!(of(&[b"\x48\x01\xd0\xff\xe0\xc3\xc3"]), exits(&[5, 6], false, false));
        // The same with data among the cases.
        assert_eq!(of(&[b"\x48\x01\xd0\xff\xe0\xc3\x06"]), exits(&[], false, true));
        // je +1, which is into the next one; mov $0xc3,%al; ret
        assert_eq!(of(&[b"\x74\x01\xb0\xc3\xc3"]), exits(&[4], false, true));
    }

    #[test]
    #[cfg(target_arch = "aarch64")]
    fn every_way_out_is_found_or_said_to_be_missing() {
        let of = |words: &[u32]| of(&[&Vec::from_iter(words.iter().flat_map(|it| it.to_le_bytes()))]);
        const RET: u32 = 0xd65f03c0;
        // b.ne +8; ret; ret
        assert_eq!(of(&[0x54000041, RET, RET]), exits(&[4, 8], false, false));
        // ldr x17, [x16, #24]; br x17
        assert_eq!(of(&[0xf9400e11, 0xd61f0220, RET]), exits(&[], false, true));
        // add x0, x1, w0, sxth #2; br x0
        assert_eq!(of(&[0x8b20a820, 0xd61f0000, RET, RET]), exits(&[8, 12], false, false));
    }

    proptest! {
        #[test]
        fn in_any_code_only_a_return_is_taken_for_one(code in proptest::collection::vec(any::<u8>(), 1..32)) {
            for address in of(&[&code]).returns {
                prop_assert_eq!(Instruction::decode(&code[address as usize..], address).unwrap().flow(), Flow::Return);
            }
        }
    }
}
