//! x86-64's registers, and its operands in AT&T's syntax.

use super::{DistanceTo, Location, Machine, integer};

/// In the order of the kernel's `pt_regs`.
const NAMES: [&str; 20] = [
    "r15", "r14", "r13", "r12", "bp", "bx", "r11", "r10", "r9", "r8", "ax", "cx", "dx", "si", "di", "", "ip", "", "",
    "sp",
];

pub(super) const MACHINE: Machine = Machine {
    in_c: &["di", "si", "dx", "cx", "r8", "r9"],
    in_go: &["ax", "bx", "cx", "di", "si", "r8", "r9", "r10", "r11"],
    result: "ax",
    register,
    operand: location,
};

/// The offset of a register, or of the part that a name such as `eax`, `r8d` or `ah` means.
fn register(name: &str) -> Option<u16> {
    let names_it = |whole: &str| match whole.strip_suffix('x') {
        _ if whole.is_empty() => None,
        _ if whole.starts_with('r') => {
            name.strip_prefix(whole).filter(|it| ["", "d", "w", "b"].contains(it)).map(|_| 0)
        }
        _ if name.strip_prefix(['r', 'e']).unwrap_or(name) == whole => Some(0),
        Some(letter) => ["l", "h"].iter().position(|half| name.strip_prefix(letter) == Some(half)),
        None => (name.strip_prefix(whole) == Some("l")).then_some(0),
    };
    NAMES.iter().enumerate().find_map(|(nth, whole)| Some((8 * nth + names_it(whole)?) as u16))
}

fn location(operand: &str, distance_to: DistanceTo<'_>) -> Option<Location> {
    let named = |text: &str| register(text.strip_prefix('%')?);
    if let Some(number) = operand.strip_prefix('$') {
        return integer(number).map(Location::Constant);
    }
    let Some((sum, registers)) = operand.strip_suffix(')').and_then(|operand| operand.split_once('(')) else {
        return named(operand).map(Location::At);
    };
    let mut registers = registers.split(',');
    let base = registers.next()?;
    // The assembler turns a symbol before `(%rip)` into its distance. Elsewhere the note doesn't say what it became.
    let term = |text: &str| integer(text).or_else(|| distance_to(text).filter(|_| base == "%rip"));
    let mut terms = sum.split('+').filter(|term| !term.is_empty());
    let displacement = terms.try_fold(0i64, |sum, text| Some(sum.wrapping_add(term(text)?)))?;
    let index = match registers.next() {
        Some(index) => Some((named(index)?, registers.next().unwrap_or("1").parse().ok()?)),
        None => None,
    };
    Some(Location::Memory { base: named(base)?, index, displacement })
}

#[cfg(test)]
mod tests {
    use super::super::{Argument, Type};
    use super::*;
    use proptest::prelude::*;

    fn parse(operands: &str) -> Vec<Argument> {
        MACHINE.marker_arguments(operands, &|symbol| (symbol == "total").then_some(0x100))
    }

    #[test]
    fn each_form_of_operand_is_found_or_said_to_be_beyond_us() {
        let memory = |base, index, displacement| Location::Memory { base, index, displacement };
        for (operand, natural, location) in [
            ("-4@%eax", Type::Signed(4), Location::At(80)),
            ("1@%ah", Type::Unsigned(1), Location::At(81)),
            ("1@%sil", Type::Unsigned(1), Location::At(104)),
            ("2@%r10w", Type::Unsigned(2), Location::At(56)),
            ("-8@$-5", Type::Signed(8), Location::Constant(-5)),
            ("8@-0x10(%rsp)", Type::Unsigned(8), memory(152, None, -16)),
            ("8@(%rbx,%rdx,8)", Type::Unsigned(8), memory(40, Some((96, 8)), 0)),
            ("4@8+total(%rip)", Type::Unsigned(4), memory(128, None, 0x108)),
        ] {
            assert_eq!(parse(operand), [Argument::new("arg1", natural, location)], "{operand}");
        }
        let beyond = parse("8@%xmm0 8f@%rax 16@%rax 4@other(%rip) 4@total(%rbx) 8@%fs:16 4@%r1");
        assert!(beyond.len() == 7 && beyond.iter().all(|it| matches!(it.location, Location::Beyond(_))), "{beyond:?}");
    }

    proptest! {
        #[test]
        fn no_operand_leads_outside_the_registers(operands in "(-?[0-9]@|%|[re]?[a-ds][xipl]|r1[0-9]|[-+$(), é0-9]){0,12}") {
            for argument in parse(&operands) {
                if let Location::At(offset) | Location::Memory { base: offset, .. } = argument.location {
                    prop_assert!(usize::from(offset) < 8 * NAMES.len());
                }
            }
        }
    }
}
