//! Label selectors in Prometheus's syntax: `{service_name="nginx", reason=~"lock|disk"}`.

use crate::catalog::{Catalog, nearest};
use parking_lot::{Mutex, MutexGuard};
use regex_lite::{Regex, RegexBuilder};
use sojourn_model::{Labels, labels};
use std::str::FromStr;

const MAX_BYTES: usize = 4096;
const MAX_TERMS: usize = 32;
const MAX_REGEX_BYTES: usize = 256 << 10;

#[derive(Clone, Debug)]
enum Test {
    Is(String),
    /// With the expression as it was given.
    Matches(Regex, String),
}

impl Test {
    fn accepts(&self, value: &str) -> bool {
        match self {
            Self::Is(text) => value == text,
            Self::Matches(regex, _) => regex.is_match(value),
        }
    }
}

/// The label that a name means: itself, OpenTelemetry's spelling of it, or a key of `--sort`.
pub fn label_named(name: &str) -> String {
    match name {
        "service" => labels::SERVICE_NAME.into(),
        "pid" => labels::PROCESS_PID.into(),
        "comm" => labels::THREAD_NAME.into(),
        _ => name.replace('.', "_"),
    }
}

/// The default selects everything.
#[derive(Clone, Debug, Default)]
pub struct Selector(Vec<(String, Test, bool)>);

impl Selector {
    pub fn names(&self, label: &str) -> bool {
        self.0.iter().any(|(name, ..)| name == label)
    }

    /// This selector with the further term `label="value"`.
    pub fn and(mut self, label: &str, value: &str) -> Self {
        self.0.push((label.into(), Test::Is(value.into()), true));
        self
    }

    /// An absent label counts as empty.
    pub fn matches(&self, labels: &Labels) -> bool {
        self.0.iter().all(|(name, test, wanted)| *wanted == test.accepts(labels.get(name).unwrap_or_default()))
    }

    /// Only its terms about processes and threads. One about waits or calls would take away a finding's evidence.
    pub fn of_threads(&self) -> Self {
        let is_kept = |name: &str| name == labels::THREAD_NAME || !labels::RESERVED.contains(&name);
        Self(self.0.iter().filter(|(name, ..)| is_kept(name)).cloned().collect())
    }

    /// Fails for a label that doesn't exist. Otherwise it gives a note for each term that nothing in `catalog` meets,
    /// which may be a mistake or just a quiet time.
    pub fn check(&self, catalog: &Catalog) -> Result<Vec<String>, String> {
        let mut notes = Vec::new();
        for (name, test, wanted) in &self.0 {
            if test.accepts("") && *wanted {
                continue;
            }
            catalog.check_label(name)?;
            let is_met = catalog.cut.contains(name) || catalog.values(name).any(|value| test.accepts(value));
            if *wanted && !is_met && !catalog.labels.is_empty() {
                let (operator, text) = match test {
                    Test::Is(text) => ("=", text),
                    Test::Matches(_, text) => ("=~", text),
                };
                notes.push(
                    match Vec::from_iter(nearest(text, catalog.values(name)).iter().map(|it| format!("{it:?}"))) {
                        values if values.is_empty() => format!("no data in this time range has the label {name}"),
                        values => {
                            format!(
                                "no data in this time range has {name}{operator}{text:?}; the nearest are {}",
                                values.join(", ")
                            )
                        }
                    },
                );
            }
        }
        Ok(notes)
    }
}

/// A selector that notes the labels which it is shown, to [check](Selector::check) itself against them.
pub struct Watched<'a> {
    selector: &'a Selector,
    seen: Mutex<Catalog>,
}

impl<'a> Watched<'a> {
    pub fn new(selector: &'a Selector) -> Self {
        Self { selector, seen: Mutex::default() }
    }

    pub fn matches(&self, labels: &Labels) -> bool {
        if !self.selector.0.is_empty() {
            self.seen().add(labels);
        }
        self.selector.matches(labels)
    }

    fn seen(&self) -> MutexGuard<'_, Catalog> {
        self.seen.lock()
    }

    pub fn check(&self) -> Result<Vec<String>, String> {
        self.selector.check(&self.seen())
    }
}

/// Splits a quoted value off the front. `\` escapes the quote and itself, and stays before anything else.
fn quoted(text: &str) -> Option<(String, &str)> {
    let mut characters = text.chars();
    let quote = characters.next().filter(|quote| matches!(quote, '"' | '\''))?;
    let mut value = String::new();
    loop {
        match characters.next()? {
            '\\' => match characters.next()? {
                escaped if escaped == quote || escaped == '\\' => value.push(escaped),
                other => value.extend(['\\', other]),
            },
            character if character == quote => return Some((value, characters.as_str())),
            character => value.push(character),
        }
    }
}

impl FromStr for Selector {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.len() > MAX_BYTES {
            return Err(format!("a selector may have at most {MAX_BYTES} bytes"));
        }
        let text = text.trim();
        let mut rest = match (text.strip_prefix('{'), text.ends_with('}')) {
            (Some(inner), true) => inner[..inner.len() - 1].trim(),
            (Some(_), false) => return Err(format!("the selector {text} lacks its closing }}")),
            (None, true) => return Err(format!("the selector {text} lacks its opening {{")),
            (None, false) => text,
        };
        let mut terms = Vec::new();
        while !rest.is_empty() {
            if terms.len() == MAX_TERMS {
                return Err(format!("a selector may have at most {MAX_TERMS} terms"));
            }
            let expected =
                |what: &str| format!("expected {what} at {rest:?}; a selector looks like {{service_name=\"nginx\"}}");
            let is_name = |character: char| character.is_ascii_alphanumeric() || matches!(character, '_' | '.');
            let (name, after) = rest.split_at(rest.find(|character| !is_name(character)).unwrap_or(rest.len()));
            let operator =
                ["=~", "!~", "!=", "="].into_iter().find(|operator| after.trim_start().starts_with(operator));
            let operator =
                operator.filter(|_| !name.is_empty()).ok_or_else(|| expected("a label and one of =, !=, =~ and !~"))?;
            let value = after.trim_start()[operator.len()..].trim_start();
            let missing =
                if value.starts_with(['"', '\'']) { "the value's closing quote" } else { "a value in quotes" };
            let (value, after) = quoted(value).ok_or_else(|| expected(missing))?;
            let test = if operator.ends_with('~') {
                let compile = |pattern: &str| RegexBuilder::new(pattern).size_limit(MAX_REGEX_BYTES).build();
                let regex = compile(&value).and_then(|_| compile(&format!("^(?:{value})$")));
                Test::Matches(regex.map_err(|error| format!("{value:?} is not a regular expression: {error}"))?, value)
            } else {
                Test::Is(value)
            };
            terms.push((label_named(name), test, operator.starts_with('=')));
            rest = match after.trim_start() {
                "" => "",
                more => more.strip_prefix(',').ok_or_else(|| expected("a comma after the value"))?.trim_start(),
            };
        }
        Ok(Self(terms))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn each_operator_selects_as_in_prometheus() {
        let labels = Labels::from_iter([("service_name", "nginx"), ("reason", "lock")]);
        for (selector, selected) in [
            ("", true),
            ("{}", true),
            (r#"{service_name="nginx"}"#, true),
            ("service.name = 'nginx',", true),
            ("service='nginx', pid=''", true),
            (r#"{service_name="ngin"}"#, false),
            (r#"{service_name!="nginx"}"#, false),
            (r#"{service_name=~"ng\w+", reason=~"disk|lock"}"#, true),
            (r#"{reason=~"loc"}"#, false),
            (r#"{reason!~"l.*"}"#, false),
            (r#"{container_id=""}"#, true),
        ] {
            assert_eq!(selector.parse::<Selector>().unwrap().matches(&labels), selected, "{selector}");
        }
    }

    #[test]
    fn a_bad_selector_says_what_was_expected() {
        for (selector, cause) in [
            ("nginx", "a label and one of"),
            ("{a=b}", "a value in quotes"),
            (r#"{a="b""#, "lacks its closing }"),
            ("{", "lacks its closing }"),
            (r#"a="b"}"#, "lacks its opening {"),
            (r#"{a="b}"#, "closing quote"),
            (r#"{a="b" c="d"}"#, "a comma"),
            (r#"{a=~"x)|(y"}"#, "not a regular expression"),
            (r#"{a=~"(x{999}){999}"}"#, "size limit"),
            (&format!("a=~'{}{}'", "(".repeat(1000), ")".repeat(1000)), "too much nesting"),
            (&"a='b',".repeat(33), "at most 32 terms"),
            (&"a".repeat(5000), "at most 4096 bytes"),
        ] {
            let error = selector.parse::<Selector>().unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
    }

    #[test]
    fn a_term_that_nothing_meets_comes_with_the_nearest() {
        let check = |selector: &str| {
            let selector = selector.parse().unwrap();
            let watched = Watched::new(&selector);
            for service in ["a", "b", "c", "d", "e", "checkout", "cart"] {
                watched.matches(&Labels::from_iter([("service_name", service), ("team", "web")]));
            }
            watched.check().map(|notes| notes.join("; ")).unwrap_or_else(|error| format!("error: {error}"))
        };
        for (selector, start) in [
            (
                "service='chekout'",
                r#"no data in this time range has service_name="chekout"; the nearest are "checkout", "#,
            ),
            (
                "service=~'check'",
                r#"no data in this time range has service_name=~"check"; the nearest are "checkout", "#,
            ),
            ("k8s_pod_name='cart'", "no data in this time range has the label k8s_pod_name"),
            ("servise!='cart'", r#"error: there is no label "servise"; the nearest are service_name, team"#),
        ] {
            assert!(check(selector).starts_with(start), "{}", check(selector));
        }
        assert_eq!(check("service='cart', team=~'w.*', tier='', container_id!='1'"), "");
    }

    proptest! {
        #[test]
        fn any_value_can_be_quoted_and_selects_only_itself(value: String, other: String) {
            let selector: Selector = format!("{{a=\"{}\"}}", value.replace('\\', "\\\\").replace('"', "\\\"")).parse().unwrap();
            prop_assert!(selector.matches(&Labels::from_iter([("a", &*value)])));
            prop_assert_eq!(selector.matches(&Labels::from_iter([("a", &*other)])), value == other);
        }
    }
}
