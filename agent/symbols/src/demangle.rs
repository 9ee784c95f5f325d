//! C++ and Rust symbols as people write them, without parameter lists or hashes.

use cpp_demangle::{BorrowedSymbol, DemangleOptions};
use sojourn_model::text::{self, MAX_NAME};
use std::{fmt, fmt::Write, sync::Arc};

/// A short symbol can expand without bound, so the writer is what stops it.
struct Bounded(String);

impl Write for Bounded {
    fn write_str(&mut self, part: &str) -> fmt::Result {
        self.0.push_str(part);
        if self.0.len() > MAX_NAME { Err(fmt::Error) } else { Ok(()) }
    }
}

fn expand(symbol: &str) -> Option<String> {
    let mut name = Bounded(String::new());
    let result = match rustc_demangle::try_demangle(symbol) {
        Ok(rust) if symbol.starts_with('_') => write!(name, "{rust:#}"),
        _ if symbol.starts_with("_Z") => {
            let options = DemangleOptions::new().no_params().no_return_type();
            BorrowedSymbol::new(symbol.as_bytes()).ok()?.structured_demangle(&mut name, &options)
        }
        _ => return None,
    };
    (!name.0.is_empty() && (result.is_ok() || name.0.len() > MAX_NAME)).then_some(name.0)
}

pub fn demangle(symbol: &[u8]) -> Arc<str> {
    // A version such as `@@GLIBC_2.34` is no part of the name.
    let symbol = symbol.split(|&byte| byte == b'@').next().filter(|name| !name.is_empty()).unwrap_or(symbol);
    match str::from_utf8(symbol).ok().and_then(expand) {
        Some(name) => text::clean(name.as_bytes(), MAX_NAME),
        None => text::clean(symbol, MAX_NAME),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn names_read_as_in_the_source() {
        for (symbol, name) in [
            ("main", "main"),
            ("clone@@GLIBC_2.2.5", "clone"),
            ("_ZN4shop4Cart5totalEi", "shop::Cart::total"),
            ("_ZN4shop3sumIlEET_S1_", "shop::sum<long>"),
            ("_ZN4core3fmt5write17h0123456789abcdefE", "core::fmt::write"),
            ("_RNvNtCs1234_7mycrate4work4spin", "mycrate::work::spin"),
            ("_Znot a symbol", "_Znot a symbol"),
        ] {
            assert_eq!(&*demangle(symbol.as_bytes()), name);
        }
    }

    #[test]
    fn a_symbol_that_doubles_at_each_step_is_cut() {
        let steps: String = "0123456789ABCDEFGHIJKLMNOPQR".chars().map(|n| format!("S0_IS{n}_S{n}_E")).collect();
        let name = demangle(format!("_Z1fI1aIiE{steps}Evv").as_bytes());
        assert!(name.starts_with("f<a<int>") && name.ends_with('…'), "{name}");
    }

    proptest! {
        #[test]
        fn any_symbol_gives_a_bounded_name(symbol in "_(Z|ZN|R)[A-Za-z0-9_$.]{0,60}") {
            prop_assert!((1..=MAX_NAME).contains(&demangle(symbol.as_bytes()).len()));
        }
    }
}
