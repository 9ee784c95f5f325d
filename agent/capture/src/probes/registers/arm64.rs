//! arm64's registers and operands.

use super::{DistanceTo, Location, Machine, integer};

const ARGUMENTS: [&str; 16] =
    ["x0", "x1", "x2", "x3", "x4", "x5", "x6", "x7", "x8", "x9", "x10", "x11", "x12", "x13", "x14", "x15"];

pub(super) const MACHINE: Machine =
    Machine { in_c: ARGUMENTS.split_at(8).0, in_go: &ARGUMENTS, result: "x0", register, operand: location };

fn register(name: &str) -> Option<u16> {
    let numbered = || name.strip_prefix(['x', 'w'])?.parse().ok().filter(|&number| number <= 30);
    Some(8 * if name == "sp" { 31 } else { numbered()? })
}

fn location(operand: &str, _: DistanceTo<'_>) -> Option<Location> {
    let number = |text: &str| integer(text.trim_start_matches('#'));
    let Some(address) = operand.strip_prefix('[').and_then(|it| it.strip_suffix(']')) else {
        return register(operand).map(Location::At).or_else(|| number(operand).map(Location::Constant));
    };
    let (base, rest) = address.split_once(',').unwrap_or((address, "0"));
    let index = register(rest).filter(|_| rest.starts_with('x')).map(|index| (index, 1));
    Some(Location::Memory {
        base: register(base)?,
        index,
        displacement: if index.is_some() { 0 } else { number(rest)? },
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn parse(operands: &str) -> Vec<Location> {
        MACHINE.marker_arguments(operands, &|_| None).into_iter().map(|it| it.location).collect()
    }

    #[test]
    fn each_form_of_operand_is_found_or_said_to_be_beyond_us() {
        let memory = |base, index, displacement| Location::Memory { base, index, displacement };
        assert_eq!(
            parse("-4@x1 4@w19 -8@-5 8@[sp, 16] 8@[x29, #-8] 1@[x0] 4@[x1, x2]"),
            [
                Location::At(8),
                Location::At(152),
                Location::Constant(-5),
                memory(248, None, 16),
                memory(232, None, -8),
                memory(0, None, 0),
                memory(8, Some((16, 1)), 0),
            ]
        );
        let beyond = parse("8@v0 8@x31 4@[x0, #:lo12:total] 4@[x0, w1]");
        assert!(beyond.len() == 4 && beyond.iter().all(|it| matches!(it, Location::Beyond(_))), "{beyond:?}");
    }

    proptest! {
        #[test]
        fn no_operand_leads_outside_the_registers(operands in "(-?[0-9]@|[xw][0-9]{1,5}|sp|[-#\\[\\], é0-9]){0,12}") {
            for location in parse(&operands) {
                if let Location::At(offset) | Location::Memory { base: offset, .. } = location {
                    prop_assert!(offset <= 248);
                }
            }
        }
    }
}
