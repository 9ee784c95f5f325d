//! Where arguments are: by the calling conventions, and by the operands in a USDT marker's note. A register is known by
//! its offset in the kernel's `pt_regs`.

mod arm64;
mod x86_64;

use super::fields::{Argument, Location};
use sojourn_config::probes::{Field, Type};

/// Gives how far a symbol lies from the marker.
type DistanceTo<'a> = &'a dyn Fn(&str) -> Option<i64>;

struct Machine {
    /// The registers that take a function's integers and pointers, in their order.
    in_c: &'static [&'static str],
    in_go: &'static [&'static str],
    result: &'static str,
    register: fn(&str) -> Option<u16>,
    operand: fn(&str, DistanceTo<'_>) -> Option<Location>,
}

const NATIVE: Machine = if sojourn_model::IS_ARM64 { arm64::MACHINE } else { x86_64::MACHINE };

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Convention {
    C,
    Go,
}

impl Convention {
    pub fn locations(self) -> impl Iterator<Item = Location> {
        let names = if self == Self::C { NATIVE.in_c } else { NATIVE.in_go };
        names.iter().filter_map(|name| (NATIVE.register)(name)).map(Location::At)
    }

    /// For a function of which nothing is known.
    pub fn arguments(self) -> Vec<Argument> {
        let argument = |(nth, location)| Argument::new(format!("arg{nth}"), Type::Signed(8), location);
        (1..).zip(self.locations()).map(argument).collect()
    }

    pub fn return_value(self) -> Argument {
        Argument::new(
            Field::RETURN_VALUE,
            Type::Signed(8),
            Location::At((NATIVE.register)(NATIVE.result).unwrap_or_default()),
        )
    }
}

fn integer(text: &str) -> Option<i64> {
    let (digits, is_negative) = text.strip_prefix('-').map_or((text, false), |digits| (digits, true));
    let number =
        digits.strip_prefix("0x").map_or_else(|| digits.parse(), |it| u64::from_str_radix(it, 16)).ok()? as i64;
    Some(if is_negative { number.wrapping_neg() } else { number })
}

/// A marker's arguments, from the operands that its note lists, such as `-4@%eax 8@16(%rsp)` or `-4@x0 8@[sp, 16]`.
pub fn marker_arguments(operands: &str, distance_to: DistanceTo<'_>) -> Vec<Argument> {
    NATIVE.marker_arguments(operands, distance_to)
}

impl Machine {
    fn marker_arguments(&self, operands: &str, distance_to: DistanceTo<'_>) -> Vec<Argument> {
        let argument = |(nth, text): (usize, &str)| {
            let (size, operand) = text.split_once('@').unwrap_or(("8", text));
            let natural = match size.parse::<i8>() {
                Ok(bytes @ (1 | 2 | 4 | 8)) => Some(Type::Unsigned(bytes.unsigned_abs())),
                Ok(bytes @ (-1 | -2 | -4 | -8)) => Some(Type::Signed(bytes.unsigned_abs())),
                _ => None,
            };
            let beyond = || Location::Beyond(format!("the USDT note has the unsupported operand {text}"));
            let location = natural.and_then(|_| (self.operand)(operand, distance_to)).unwrap_or_else(beyond);
            Argument::new(format!("arg{nth}"), natural.unwrap_or(Type::Unsigned(8)), location)
        };
        (1..).zip(operands.replace(", ", ",").split_whitespace()).map(argument).collect()
    }
}
