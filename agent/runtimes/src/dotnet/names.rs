//! A method's name as its author wrote it.
//!
//! The C# compiler moves lambdas, local functions, iterators and async methods into members with names such as
//! `<Checkout>b__3_0` and `<Checkout>d__3`. The brackets hold the method that they came from.

use super::metadata::{GENERIC_PARAM, METHOD_DEF, METHOD_PTR, Metadata, NESTED_CLASS, TYPE_DEF};

const MAX_NESTING: usize = 8;
const MAX_PARAMETERS: usize = 24;

/// A type or a method, with its own generic parameters.
struct Part {
    name: String,
    parameters: Vec<String>,
}

/// What the brackets at the start of a generated name hold, and what follows them.
fn bracketed(name: &str) -> Option<(&str, &str)> {
    let mut depth = 0;
    let end = name.strip_prefix('<')?.find(|character| {
        depth += i32::from(character == '<') - i32::from(character == '>');
        depth < 0
    })?;
    Some((&name[1..=end], &name[end + 2..]))
}

fn source_name(name: &str, depth: usize) -> String {
    let Some((outer, rest)) = bracketed(name).filter(|it| !it.0.is_empty() && depth < MAX_NESTING) else {
        return name.into();
    };
    let outer = source_name(outer, depth + 1);
    if let Some(number) = rest.strip_prefix("b__").and_then(|numbers| numbers.rsplit('_').next()) {
        format!("{outer}.lambda#{number}")
    } else if let Some(local) = rest.strip_prefix("g__").and_then(|local| local.split('|').next()) {
        format!("{outer}.{local}")
    } else if let Some((_, file_local)) = rest.strip_prefix('F').and_then(|rest| rest.split_once("__")) {
        file_local.into()
    } else if matches!(rest, "$" | "d") || rest.starts_with("d__") {
        // A state machine for a method of an interface has dashes in place of the dots in that name.
        outer.replace('-', ".")
    } else {
        name.into()
    }
}

/// `parts` are the types from the outermost, and then the method.
fn join(namespace: &str, mut parts: Vec<Part>) -> String {
    let is_state_machine = |part: &Part| bracketed(&part.name).is_some_and(|(_, rest)| rest.starts_with('d'));
    if matches!(&parts[..], [.., class, method] if is_state_machine(class) && method.name == "MoveNext") {
        parts.pop();
    }
    // These classes only hold lambdas and what they capture.
    parts.retain(|part| !part.name.starts_with("<>c"));
    let text = |Part { name, parameters }: &Part| match source_name(name, 0) {
        // A lambda or a local function repeats the parameters of its method.
        plain if parameters.is_empty() || name.contains(">b__") || name.contains(">g__") => plain,
        name => format!("{name}<{}>", parameters.join(",")),
    };
    let namespace = (!namespace.is_empty()).then(|| namespace.to_owned());
    Vec::from_iter(namespace.into_iter().chain(parts.iter().map(text))).join(".")
}

/// `None` unless the method is one of that type's. Both are given by their rows.
pub fn of_method(metadata: &Metadata<'_>, mut class: u32, method: u32) -> Option<String> {
    let first_method = |class| metadata.row(TYPE_DEF, class).map(|[.., first]: [u32; 6]| first);
    let methods = first_method(class)?..first_method(class + 1).unwrap_or(u32::MAX);
    // In an assembly that is emitted at run time, those may be rows of a table in between.
    if !methods.contains(&method) && metadata.count(METHOD_PTR) == 0 {
        return None;
    }
    let parameters = |owner: u32| -> Vec<String> {
        let rows = metadata.rows_with(GENERIC_PARAM, 1, owner).take(MAX_PARAMETERS);
        rows.filter_map(|[_, _, name]| metadata.string(name)).collect()
    };
    let [_, name] = metadata.row(METHOD_DEF, method)?;
    let mut parts = vec![Part { name: metadata.string(name)?, parameters: parameters(method << 1 | 1) }];
    loop {
        let [flags, name, namespace] = metadata.row(TYPE_DEF, class)?;
        let name = metadata.string(name)?;
        let arity = name.rsplit_once('`').and_then(|(name, arity)| Some((name, arity.parse::<usize>().ok()?)));
        // A nested type repeats the parameters of those around it, before its own.
        let own = |(name, arity): (&str, usize)| {
            let mut all = parameters(class << 1);
            Part { name: name.into(), parameters: all.split_off(all.len().saturating_sub(arity)) }
        };
        parts.insert(0, arity.map_or_else(|| Part { name: name.clone(), parameters: Vec::new() }, own));
        let is_nested = flags & 7 > 1;
        match is_nested.then(|| metadata.rows_with(NESTED_CLASS, 0, class).next()).flatten() {
            Some([_, outer]) if parts.len() <= MAX_NESTING => class = outer,
            _ => return Some(join(&metadata.string(namespace)?, parts)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn generated_members_take_the_name_of_the_method_that_they_came_from() {
        for (parts, expected) in [
            ("Cart <Checkout>d__3 MoveNext", "Cart.Checkout"),
            ("Cart <Items>d__3 System.IDisposable.Dispose", "Cart.Items.System.IDisposable.Dispose"),
            ("Cart <System-IAsyncDisposable-DisposeAsync>d__7 MoveNext", "Cart.System.IAsyncDisposable.DisposeAsync"),
            ("Cart <>c <Total>b__4_1", "Cart.Total.lambda#1"),
            ("Cart <>c__DisplayClass4_0 <<Total>b__0>d MoveNext", "Cart.Total.lambda#0"),
            ("Cart <>c <.cctor>b__9_0", "Cart..cctor.lambda#0"),
            ("Program <<Main>$>g__Round|0_2", "Program.Main.Round"),
            ("Program <<<Main>$>g__Pay|0_0>d MoveNext", "Program.Main.Pay"),
            ("<Cart>F9A1B__Helper Run", "Helper.Run"),
            ("Cart Enumerator MoveNext", "Cart.Enumerator.MoveNext"),
            ("Program <Main>", "Program.<Main>"),
            ("Cart <unclosed", "Cart.<unclosed"),
        ] {
            let parts = parts.split(' ').map(|name| Part { name: name.into(), parameters: Vec::new() });
            assert_eq!(join("Shop", parts.collect()), format!("Shop.{expected}"));
        }
    }

    proptest::proptest! {
        #[test]
        fn no_name_grows_by_more_than_its_lambdas(name in "[<>a-g_|$éF0-9]{0,40}") {
            proptest::prop_assert!(source_name(&name, 0).len() <= name.len() + 4 * MAX_NESTING);
        }
    }
}
