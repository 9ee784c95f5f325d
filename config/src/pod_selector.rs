//! Kubernetes's label selectors, as `kubectl --selector` takes them: `app=shop, tier in (web, db), !canary`.

use crate::values::Parsed;
use regex_lite::Regex;
use std::{collections::BTreeMap, fmt, str::FromStr, sync::LazyLock};

const MAX_BYTES: usize = 4096;
const NAME: &str = "[A-Za-z0-9](?:[A-Za-z0-9._-]{0,61}[A-Za-z0-9])?";

fn whole(pattern: &str) -> Regex {
    Regex::new(&format!("^(?:{pattern})$")).expect("the pattern is valid")
}

/// Whether a label or an annotation can have this key.
pub(crate) fn check_key(key: &str) -> Parsed<()> {
    static KEY: LazyLock<Regex> = LazyLock::new(|| whole(&format!("(?:[a-z0-9][a-z0-9.-]{{0,252}}/)?{NAME}")));
    KEY.is_match(key).then_some(()).ok_or_else(|| format!("{key:?} is not a valid Kubernetes label key"))
}

#[derive(Clone, Debug, PartialEq)]
struct Requirement {
    key: String,
    /// `None` is any value.
    values: Option<Vec<String>>,
    must_hold: bool,
}

/// The default selects every pod.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PodSelector {
    requirements: Vec<Requirement>,
    written: String,
}

impl PodSelector {
    pub fn keys(&self) -> impl Iterator<Item = &String> {
        self.requirements.iter().map(|requirement| &requirement.key)
    }

    pub fn matches(&self, labels: &BTreeMap<String, String>) -> bool {
        self.requirements.iter().all(|Requirement { key, values, must_hold }| {
            labels.get(key).is_some_and(|value| values.as_ref().is_none_or(|all| all.contains(value))) == *must_hold
        })
    }
}

fn requirement(text: &str) -> Parsed<Requirement> {
    static SET: LazyLock<Regex> = LazyLock::new(|| whole(r"(\S+)\s+(in|notin)\s*\(([^()]*)\)"));
    static VALUE: LazyLock<Regex> = LazyLock::new(|| whole(&format!("(?:{NAME})?")));
    let comparison = ["!=", "==", "="].into_iter().find_map(|sign| Some((text.split_once(sign)?, sign != "!=")));
    let (key, values, must_hold) = match (SET.captures(text).map(|found| found.extract()), comparison) {
        (Some((_, [key, operator, values])), _) => (key, Some(values), operator == "in"),
        (None, Some(((key, value), must_hold))) => (key, Some(value), must_hold),
        (None, None) => text.strip_prefix('!').map_or((text, None, true), |key| (key, None, false)),
    };
    check_key(key.trim()).map_err(|problem| format!("{problem}; a selector looks like app=shop,tier in (web,db)"))?;
    let values: Option<Vec<String>> = values.map(|all| all.split(',').map(|value| value.trim().into()).collect());
    match values.iter().flatten().find(|value| !VALUE.is_match(value)) {
        Some(value) => Err(format!("{value:?} is not a valid Kubernetes label value")),
        None => Ok(Requirement { key: key.trim().into(), values, must_hold }),
    }
}

impl FromStr for PodSelector {
    type Err = String;

    fn from_str(text: &str) -> Parsed<Self> {
        if text.len() > MAX_BYTES {
            return Err(format!("a selector may have at most {MAX_BYTES} bytes"));
        }
        let mut is_in_set = false;
        let parts = text.split(|character| {
            is_in_set = character == '(' || (is_in_set && character != ')');
            character == ',' && !is_in_set
        });
        let requirements = parts.map(|part| requirement(part.trim())).collect::<Parsed<_>>()?;
        Ok(Self { requirements, written: text.into() })
    }
}

impl fmt::Display for PodSelector {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.written)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn selects(selector: &str, key: &str, value: &str) -> bool {
        selector.parse::<PodSelector>().unwrap().matches(&[(key.into(), value.into())].into())
    }

    #[test]
    fn each_operator_selects_as_in_kubernetes() {
        for wanted in ["app", "app=shop", "app == shop", "app!=cart", "tier!=db", "!tier", "app in (cart, shop), !x"] {
            assert!(selects(wanted, "app", "shop"), "{wanted}");
        }
        for unwanted in ["!app", "tier", "app=", "app!=shop", "app notin (a,shop)", "tier in (db)", "app=shop,tier"] {
            assert!(!selects(unwanted, "app", "shop"), "{unwanted}");
        }
        for bad in ["app: shop", "app=\"shop\"", "{app=shop}", "app in shop", "app in (a", "app=a,", "app=~a", "=a"] {
            assert!(bad.parse::<PodSelector>().is_err(), "{bad}");
        }
    }

    proptest! {
        #[test]
        fn a_set_holds_its_members_alone(key in "([a-z]{1,9}/)?[a-zA-Z0-9]{1,9}", set in proptest::collection::vec("[a-c]{1,2}", 1..4), value in "[a-c]{1,2}") {
            for (operator, expected) in [("in", set.contains(&value)), ("notin", !set.contains(&value))] {
                prop_assert_eq!(selects(&format!("{key} {operator} ({})", set.join(" , ")), &key, &value), expected);
            }
        }
    }
}
