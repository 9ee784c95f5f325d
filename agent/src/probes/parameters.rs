//! The fields of a user function: its argument registers, with the names and types that debug information gives them.

use super::files::{DEBUG_FILE_TIMEOUT, JOB_TIME};
use sojourn_binary::Binary;
use sojourn_capture::probes::{Argument, Convention, Location};
use sojourn_config::probes::Type;
use sojourn_symbols::points::{self, Class, Signature, Symbol, SymbolKind};
use std::{collections::BTreeMap, sync::Arc, time::Instant};

#[derive(Clone)]
pub struct Parameters {
    pub arguments: Vec<Argument>,
    pub result: Option<Argument>,
    /// The names of those whose type is only assumed.
    pub untyped: Vec<String>,
}

fn natural(class: Class) -> Option<Type> {
    match class {
        Class::Signed(bytes) => Some(Type::Signed(bytes)),
        Class::Unsigned(bytes) => Some(Type::Unsigned(bytes)),
        Class::Pointer => Some(Type::Hexadecimal(8)),
        Class::Void | Class::Float | Class::Other => None,
    }
}

impl Parameters {
    fn untyped(convention: Convention) -> Self {
        let (arguments, result) = (convention.arguments(), convention.return_value());
        let untyped = arguments.iter().chain([&result]).map(|it| it.name.clone()).collect();
        Self { arguments, result: Some(result), untyped }
    }

    /// By the C convention, up to the first struct. Where that and all after it lie depends on its members.
    fn declared(signature: &Signature) -> Self {
        let Self { arguments: registers, result, mut untyped } = Self::untyped(Convention::C);
        let (mut registers, mut arguments) = (registers.into_iter(), Vec::new());
        let mut is_lost = signature.result == Class::Other;
        for (name, class) in &signature.parameters {
            is_lost |= *class == Class::Other;
            let found = natural(*class).filter(|_| !is_lost).and_then(|natural| Some((natural, registers.next()?)));
            let why = match class {
                Class::Float => "it is a floating-point number",
                _ if is_lost => "a struct is passed or returned by value; name its register, as in arg1",
                _ => "it is passed on the stack",
            };
            arguments.extend(match (found, name.as_deref()) {
                (Some((natural, register)), name) => {
                    untyped.retain(|other| *other != register.name);
                    let (name, alias) = (name.unwrap_or(&register.name).into(), Some(register.name.clone()));
                    Some(Argument { name, alias, natural, ..register })
                }
                (None, name) => name.map(|name| Argument::new(name, Type::Signed(8), Location::Beyond(why.into()))),
            });
        }
        // A function may take more than it declares, as `printf` does.
        arguments.extend(registers);
        let result = result.and_then(|result| match (natural(signature.result), signature.result) {
            (Some(natural), _) => {
                untyped.retain(|other| *other != result.name);
                Some(Argument { natural, ..result })
            }
            (None, Class::Other) => Some(result),
            (None, _) => None,
        });
        Self { arguments, result, untyped }
    }

    /// One for each of `functions`. Reading debug information takes time, and is left out unless `are_wanted`.
    pub fn of(binary: &Arc<Binary>, functions: &[Symbol], are_wanted: bool) -> Vec<Self> {
        let is_as_declared = |it: &&Symbol| are_wanted && it.kind == SymbolKind::Function && !is_changed(it);
        let mut addresses: Vec<_> = functions.iter().filter(is_as_declared).map(|it| it.address).collect();
        addresses.sort_unstable();
        let has_dwarf = |file: &Arc<Binary>| !addresses.is_empty() && file.layout().is_some_and(|it| it.has_dwarf());
        let file = [binary.clone()].into_iter().chain(binary.debug_file(DEBUG_FILE_TIMEOUT)).find(has_dwarf);
        let read = move |elf: &_| points::signatures(elf, &addresses, Instant::now() + JOB_TIME);
        let signatures: BTreeMap<_, _> = file.and_then(|file| file.read_dwarf(read).ok()).unwrap_or_default();
        let of = |function: &Symbol| match (function.kind, signatures.get(&function.address)) {
            (SymbolKind::Go, _) => Self::untyped(Convention::Go),
            (_, Some(signature)) => Self::declared(signature),
            (_, None) => Self::untyped(Convention::C),
        };
        functions.iter().map(of).collect()
    }
}

/// Whether it is a copy or a part whose parameters the compiler has chosen.
pub fn is_changed(function: &Symbol) -> bool {
    [".isra.", ".constprop.", ".part."].iter().any(|ending| function.name.contains(ending))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_float_takes_no_register_and_a_struct_hides_those_after_it() {
        let declared = [("x", Class::Float), ("n", Class::Signed(4)), ("s", Class::Other), ("p", Class::Pointer)];
        let parameters = declared.map(|(name, class)| (Some(name.into()), class)).into();
        let Parameters { arguments, result, untyped } =
            Parameters::declared(&Signature { parameters, result: Class::Void });
        let readable = arguments.iter().filter(|it| matches!(it.location, Location::At(_)));
        let readable: Vec<_> = readable.take(2).map(|it| (&*it.name, it.alias.as_deref(), it.natural)).collect();
        assert_eq!(readable, [("n", Some("arg1"), Type::Signed(4)), ("arg2", None, Type::Signed(8))]);
        assert!(result.is_none() && untyped[0] == "arg2");
    }
}
