//! The kernel's functions and their parameters, from its BTF.

use super::fields::{Argument, Location};
use super::registers::Convention;
use crate::btf::*;
use sojourn_config::probes::{Field, KernelMeans, Type};

/// No real type is wrapped in more.
const MAX_LINKS: usize = 16;

/// What a function takes, and what it gives.
pub struct Signature {
    pub arguments: Vec<Argument>,
    pub result: Option<Argument>,
}

impl Types {
    /// The type of this id, and each that it wraps or points to.
    fn chain(&self, id: u32) -> impl Iterator<Item = Entry> {
        let inner = move |it: &Entry| {
            matches!(it.kind, POINTER | TYPEDEF..=RESTRICT | TYPE_TAG).then(|| self.entry(it.link))?
        };
        std::iter::successors(self.entry(id), inner).take(MAX_LINKS)
    }

    fn declaration(&self, id: u32) -> String {
        let mut stars = String::new();
        for entry in self.chain(id) {
            let keyword = match entry.kind {
                POINTER => {
                    stars += if stars.is_empty() { " *" } else { "*" };
                    continue;
                }
                VOLATILE | CONST | RESTRICT | TYPE_TAG => continue,
                STRUCT | FORWARD => "struct ",
                UNION => "union ",
                ENUM | ENUM64 => "enum ",
                PROTOTYPE => "function",
                _ => "",
            };
            return format!("{keyword}{}{stars}", self.text(entry.name));
        }
        format!("void{stars}")
    }

    /// With the number of words that it is passed in.
    fn argument(&self, name: &str, id: u32, location: Option<Location>) -> (Argument, usize) {
        let bare = self.chain(id).find(|it| !matches!(it.kind, TYPEDEF..=RESTRICT | TYPE_TAG));
        let natural = bare.and_then(|it| match (it.kind, it.link) {
            (POINTER, _) => Some(Type::Hexadecimal(8)),
            (INT, bytes @ (1 | 2 | 4 | 8)) if self.word(it.rest)? >> 24 & 1 != 0 => Some(Type::Signed(bytes as u8)),
            (ENUM | ENUM64, bytes @ (1 | 2 | 4 | 8)) if it.flag => Some(Type::Signed(bytes as u8)),
            (INT | ENUM | ENUM64, bytes @ (1 | 2 | 4 | 8)) => Some(Type::Unsigned(bytes as u8)),
            (STRUCT | UNION, bytes @ (1 | 2 | 4 | 8)) => Some(Type::Hexadecimal(bytes as u8)),
            _ => None,
        });
        let location = match (natural, location) {
            (None, _) => Location::Beyond("it is not a single integer or pointer".into()),
            (_, None) => Location::Beyond("it is passed on the stack".into()),
            (_, Some(location)) => location,
        };
        let argument = Argument::new(name, natural.unwrap_or(Type::Unsigned(8)), location);
        let words = bare.filter(|it| it.kind != POINTER).map_or(1, |it| it.link.div_ceil(8) as usize);
        (Argument { declared: Some(self.declaration(id)), points_to_user: false, ..argument }, words)
    }

    /// Each with the id of its prototype.
    pub fn functions(&self) -> impl Iterator<Item = (&str, u32)> {
        self.entries.iter().filter(|entry| entry.kind == FUNCTION).map(|entry| (self.text(entry.name), entry.link))
    }

    pub fn prototype_of(&self, function: &str) -> Option<u32> {
        let name = [function.as_bytes(), &[0]].concat();
        let is_it = |it: &&Entry| self.strings().get(it.name as usize..).is_some_and(|it| it.starts_with(&name));
        self.entries.iter().filter(|entry| entry.kind == FUNCTION).find(is_it).map(|entry| entry.link)
    }

    /// An fentry program gets the arguments and then the result in a row, and a kprobe gets the registers.
    pub fn signature(&self, prototype: u32, means: KernelMeans) -> Option<Signature> {
        let prototype = self.chain(prototype).next().filter(|it| it.kind == PROTOTYPE)?;
        let in_row = |word: usize| u16::try_from(8 * word).ok().map(Location::At);
        let (mut arguments, mut word) = (Vec::new(), 0);
        for nth in 0..prototype.members {
            let (name, id) = (self.word(prototype.rest + 8 * nth)?, self.word(prototype.rest + 8 * nth + 4)?);
            // The dots of a variadic function.
            if id == 0 {
                break;
            }
            let location =
                if means == KernelMeans::Fentry { in_row(word) } else { Convention::C.locations().nth(word) };
            let (argument, words) = self.argument(self.text(name), id, location);
            arguments.push(Argument { alias: Some(format!("arg{}", nth + 1)), ..argument });
            // A larger one is passed on the stack.
            word += if words <= 2 { words } else { 0 };
        }
        let location =
            if means == KernelMeans::Fentry { in_row(word) } else { Some(Convention::C.return_value().location) };
        let result = (prototype.link != 0).then(|| self.argument(Field::RETURN_VALUE, prototype.link, location).0);
        Some(Signature { arguments, result })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    /// Of `int f(const int *p, int n)`.
    fn sample() -> Vec<u8> {
        let int = [1, INT << 24, 4, 1 << 24 | 32];
        let pointer = [0, CONST << 24, 1, 0, POINTER << 24, 2];
        let function = [0, PROTOTYPE << 24 | 2, 1, 7, 3, 9, 1, 5, FUNCTION << 24, 4];
        let words = [&[MAGIC, 24, 0, 80, 80, 11], &int[..], &pointer, &function].concat();
        [bytemuck::cast_slice(&words), &b"\0int\0f\0p\0n\0"[..]].concat()
    }

    #[test]
    fn parameters_lie_in_a_row_for_fentry_and_in_registers_for_a_kprobe() {
        let types = Types::parse(sample()).unwrap();
        assert_eq!(types.functions().collect::<Vec<_>>(), [("f", 4)]);
        for (means, offsets) in [(KernelMeans::Fentry, [0, 8, 16]), (KernelMeans::Kprobe, [112, 104, 80])] {
            let Signature { arguments, result } = types.signature(4, means).unwrap();
            let all: Vec<_> = arguments.into_iter().chain(result).collect();
            let shown: Vec<_> =
                all.iter().map(|it| format!("{} {}", it.declared.as_ref().unwrap(), it.natural)).collect();
            assert_eq!(shown, ["int * x64", "int s32", "int s32"]);
            assert_eq!(all.into_iter().map(|it| it.location).collect::<Vec<_>>(), offsets.map(Location::At));
        }
    }

    proptest! {
        #[test]
        fn damaged_types_give_no_more_parameters_than_they_have_bytes_for(at in 0..sample().len(), byte: u8) {
            let mut bytes = sample();
            bytes[at] = byte;
            if let Some(types) = Types::parse(bytes) {
                for signature in types.functions().filter_map(|(_, id)| types.signature(id, KernelMeans::Fentry)) {
                    prop_assert!(signature.arguments.len() < 15);
                }
            }
        }
    }
}
