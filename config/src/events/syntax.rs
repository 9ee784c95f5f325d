//! Reads one event, and finds the events and groups of a list.

use super::{EventSource, PerfEvent, Precision, Term, names};
use crate::values::Parsed;

pub(super) const FORMS: &str = "write a name such as page-faults or cycles, rNNN, pmu/terms/, or subsystem:tracepoint";

pub(super) fn number(text: &str) -> Parsed<u64> {
    let hex = text.strip_prefix("0x").or_else(|| text.strip_prefix("0X"));
    let parsed = hex.map_or_else(|| text.parse(), |hex| u64::from_str_radix(hex, 16));
    parsed.map_err(|_| format!("{text:?} is not a number"))
}

fn made_of(text: &str, signs: &str) -> Parsed<String> {
    let is_word = text.starts_with(|first: char| first != '.')
        && text.chars().all(|letter| letter.is_ascii_alphanumeric() || signs.contains(letter));
    is_word.then(|| text.into()).ok_or_else(|| format!("{text:?} is not a name"))
}

/// These become parts of paths in sysfs and tracefs.
pub(super) fn word(text: &str) -> Parsed<String> {
    made_of(text, "_-.")
}

fn pattern(text: &str) -> Parsed<String> {
    made_of(text, "_-.*?")
}

fn term(text: &str) -> Parsed<Term> {
    match text.split_once('=') {
        Some((name, value)) => Ok((word(name.trim())?, Some(number(value.trim())?))),
        None => Ok((word(text)?, None)),
    }
}

fn pieces(text: &str) -> impl Iterator<Item = &str> {
    text.split(',').map(str::trim).filter(|piece| !piece.is_empty())
}

/// A list such as `event=0x3c,edge`.
pub fn terms(text: &str) -> Parsed<Vec<Term>> {
    pieces(text).map(term).collect()
}

fn is_modifiers(text: &str) -> bool {
    text.chars().all(|letter| "ukhpP".contains(letter))
}

/// `ADDRESS[/LENGTH][:ACCESS][:MODIFIERS]`, and those modifiers.
fn breakpoint(text: &str) -> Parsed<(EventSource, &str)> {
    let (text, modifiers) = text.rsplit_once(':').filter(|(_, last)| is_modifiers(last)).unwrap_or((text, ""));
    let (place, access) = text.split_once(':').unwrap_or((text, "rw"));
    let (address, length) = place.split_once('/').unwrap_or((place, if access == "x" { "8" } else { "4" }));
    let access = match access {
        "r" => 1,
        "w" => 2,
        "rw" | "wr" => 3,
        "x" => 4,
        _ => return Err("a breakpoint's access is r, w, rw or x".into()),
    };
    let length = number(length).ok().filter(|length| [1, 2, 4, 8].contains(length));
    let length = length.ok_or("a breakpoint's length is 1, 2, 4 or 8")?;
    Ok((EventSource::Breakpoint { address: number(address)?, length, access }, modifiers))
}

/// What stands between the slashes.
#[derive(Default)]
struct Written<'a> {
    terms: Vec<Term>,
    /// The text of each of those.
    kept: Vec<&'a str>,
    period: Option<u64>,
    name: Option<String>,
}

impl<'a> Written<'a> {
    fn read(text: &'a str) -> Parsed<Self> {
        let mut written = Self::default();
        for piece in pieces(text) {
            match piece.split_once('=') {
                Some(("period", value)) => {
                    let period = number(value).ok().filter(|period| (1..=i64::MAX as u64).contains(period));
                    written.period = Some(period.ok_or("a period must be a whole number of at least 1")?);
                }
                Some(("name", value)) => written.name = Some(word(value)?),
                _ => {
                    written.terms.push(term(piece)?);
                    written.kept.push(piece);
                }
            }
        }
        Ok(written)
    }
}

fn source(base: &str, terms: Vec<Term>) -> Parsed<EventSource> {
    // A name of a CPU model's own may take terms too, and those have a dot where no PMU has.
    let is_pmu = !terms.is_empty() && !base.contains('.');
    Ok(match (names::find(base), base.split_once(':')) {
        (Some(_), _) | (_, Some(_)) if !terms.is_empty() => {
            return Err("this event takes only the terms period and name".into());
        }
        (Some(source), _) => source,
        (_, Some((subsystem, name))) => {
            EventSource::Tracepoint { subsystem: pattern(subsystem)?, name: pattern(name)? }
        }
        _ if is_pmu => EventSource::Pmu { name: word(base)?, terms },
        _ => EventSource::Named { name: word(base)?, terms },
    })
}

fn assemble(text: &str, name: String, source: EventSource, modifiers: &str, period: Option<u64>) -> Parsed<PerfEvent> {
    if !is_modifiers(modifiers) {
        return Err("the modifiers are u, k, h, p and P".into());
    }
    let precision = match modifiers.matches('p').count() {
        4.. => return Err("the modifier p may appear at most three times".into()),
        _ if modifiers.contains('P') => Precision::Highest,
        level => Precision::Level(level as u8),
    };
    const MODES: [char; 3] = ['u', 'k', 'h'];
    let [in_user, in_kernel, in_hypervisor] = MODES.map(|mode| !modifiers.contains(MODES) || modifiers.contains(mode));
    Ok(PerfEvent {
        name,
        source,
        in_user,
        in_kernel,
        in_hypervisor,
        precision,
        period,
        definitions: Vec::new(),
        modifiers: modifiers.into(),
        text: text.into(),
    })
}

pub(super) fn event(text: &str) -> Parsed<PerfEvent> {
    if text.is_empty() {
        return Err("it is empty".into());
    }
    if let Some(rest) = text.strip_prefix("mem:") {
        let (source, modifiers) = breakpoint(rest)?;
        return assemble(text, text.into(), source, modifiers, None);
    }
    let (base, written, modifiers) = match text.split('/').collect::<Vec<_>>()[..] {
        [base, terms, modifiers] => (base, terms, modifiers.trim_start_matches(':')),
        [_] => match text.rsplit_once(':') {
            Some((base, last)) if is_modifiers(last) || base.contains(':') || names::find(base).is_some() => {
                (base, "", last)
            }
            _ => (text, "", ""),
        },
        _ => return Err("terms go between two slashes, as in cpu/event=0x3c/".into()),
    };
    let Written { terms, kept, period, name } = Written::read(written)?;
    let name = name.unwrap_or_else(|| match (kept.is_empty(), modifiers) {
        (true, "") => base.into(),
        (true, _) => format!("{base}:{modifiers}"),
        (false, _) => format!("{base}/{}/{modifiers}", kept.join(",")),
    });
    assemble(text, name, source(base, terms)?, modifiers, period)
}

/// The members and the modifiers of `{a,b}:u`. An event outside braces is a group of one.
pub(super) fn group(item: &str) -> Parsed<(&str, &str)> {
    let Some(rest) = item.strip_prefix('{') else { return Ok((item, "")) };
    let (members, after) = rest.split_once('}').ok_or_else(|| format!("the group {item:?} is never closed"))?;
    match after.strip_prefix(':').unwrap_or(after) {
        _ if members.contains('{') => Err(format!("the group {item:?} holds another group")),
        modifiers if is_modifiers(modifiers) => Ok((members, modifiers)),
        _ => Err(format!("only the modifiers u, k, h, p and P may follow the group in {item:?}")),
    }
}

/// Splits at the commas that stand neither between a pair of slashes nor within braces.
pub(super) fn items(text: &str) -> Vec<&str> {
    let (mut items, mut start, mut in_terms, mut in_braces, mut is_breakpoint) = (Vec::new(), 0, false, false, None);
    for (at, letter) in text.char_indices() {
        match letter {
            '/' if !in_braces => {
                in_terms ^= !*is_breakpoint.get_or_insert_with(|| text[start..].trim_start().starts_with("mem:"));
            }
            '{' | '}' => in_braces = letter == '{',
            ',' if !in_terms && !in_braces => {
                items.push(text[start..at].trim());
                (start, is_breakpoint) = (at + 1, None);
            }
            _ => {}
        }
    }
    items.push(text[start..].trim());
    items
}
