//! Where a probe's fields lie, and how a spec's use of them becomes what the programs read.

use bytemuck::Zeroable;
use sojourn_abi::{self as abi, Fetch};
use sojourn_config::probes::{Condition, Field, MAX_TEXT, Spec, Test, Type};
use sojourn_model::{probe::UNREADABLE, text};
use std::{sync::Arc, time::Duration};

/// Of a text with its escapes. Two of them fit into a label.
const MAX_SHOWN: usize = 100;

/// Offsets count from what the kernel hands the program: a record, an array of arguments, or the registers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Location {
    At(u16),
    Constant(i64),
    /// In the process's memory, at the sum of a register, another times its scale, and a displacement.
    Memory {
        base: u16,
        index: Option<(u16, u8)>,
        displacement: i64,
    },
    /// Text of at most this length that lies there.
    Text {
        offset: u16,
        length: u16,
    },
    /// There lie the length of a text and its distance from `base`.
    PackedText {
        offset: u16,
        base: u16,
    },
    ThreadName,
    Duration,
    /// Why it can't be read.
    Beyond(String),
}

/// A value that a probe point offers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Argument {
    pub name: String,
    /// Another that it answers to, such as `arg1`.
    pub alias: Option<String>,
    /// Its type in its source's words, if that has any.
    pub declared: Option<String>,
    /// How it is read unless the spec says otherwise.
    pub natural: Type,
    pub location: Location,
    /// Whether text that it points to lies in the process.
    pub points_to_user: bool,
}

impl Argument {
    pub fn new(name: impl Into<String>, natural: Type, location: Location) -> Self {
        Self { name: name.into(), alias: None, declared: None, natural, location, points_to_user: true }
    }

    fn fetch(&self, wanted: Type) -> Result<Fetch, String> {
        let (mut fetch, name) = (Fetch::zeroed(), &self.name);
        let width = |kind| match kind {
            Type::Signed(bytes) | Type::Unsigned(bytes) | Type::Hexadecimal(bytes) => bytes,
            Type::Text | Type::UserText => 8,
        };
        (fetch.size, fetch.is_signed) =
            (width(wanted).min(width(self.natural)), matches!(wanted, Type::Signed(_)).into());
        fetch.text = match wanted {
            Type::Text if !self.points_to_user => abi::TEXT_IN_KERNEL,
            Type::Text | Type::UserText => abi::TEXT_IN_PROCESS,
            _ => abi::TEXT_NONE,
        };
        let is_text =
            matches!(self.location, Location::Text { .. } | Location::PackedText { .. } | Location::ThreadName);
        match self.location {
            Location::Beyond(ref why) => return Err(format!("{name} can't be read: {why}")),
            _ if is_text && wanted != Type::Text => {
                return Err(format!("{name} is text, and can't be read as {wanted}"));
            }
            _ if width(self.natural) < 8 && fetch.text != abi::TEXT_NONE => {
                return Err(format!("{name} is not a pointer"));
            }
            Location::At(offset) => (fetch.from, fetch.offset) = (abi::FROM_CONTEXT, offset),
            Location::Constant(number) => (fetch.from, fetch.constant) = (abi::FROM_CONSTANT, number as u64),
            Location::Memory { base, index, displacement } => {
                (fetch.from, fetch.offset, fetch.constant) = (abi::FROM_MEMORY, base, displacement as u64);
                (fetch.index_offset, fetch.scale) = index.map_or((0, 0), |(index, scale)| (index, scale.into()));
            }
            Location::Text { offset, length } => {
                (fetch.from, fetch.text) = (abi::FROM_CONSTANT, abi::TEXT_IN_CONTEXT);
                fetch.constant = u64::from(length) << 16 | u64::from(offset);
            }
            Location::PackedText { offset, base } => {
                (fetch.from, fetch.offset, fetch.size) = (abi::FROM_CONTEXT, offset, 4);
                (fetch.text, fetch.text_base) = (abi::TEXT_IN_CONTEXT, base);
            }
            Location::ThreadName => (fetch.from, fetch.text) = (abi::FROM_THREAD_NAME, abi::TEXT_IN_KERNEL),
            Location::Duration => fetch.from = abi::FROM_DURATION,
        }
        Ok(fetch)
    }
}

/// How a value is put into words. It travels with each tally, since one spec may meet other types in another file.
const SHOWN_AS: [Type; 4] = [Type::Signed(8), Type::Unsigned(8), Type::Hexadecimal(8), Type::Text];

fn shown_as(kind: Type) -> u8 {
    match kind {
        Type::Signed(_) => 0,
        Type::Unsigned(_) => 1,
        Type::Hexadecimal(_) => 2,
        Type::Text | Type::UserText => 3,
    }
}

/// The `nth` value of a group.
pub(super) fn describe(groups: &abi::Groups, nth: usize) -> Arc<str> {
    let (words, is_unreadable) = (&groups.values[nth].words, groups.unreadable >> nth & 1 != 0);
    match SHOWN_AS[usize::from(groups.shown_as[nth]) % SHOWN_AS.len()] {
        _ if is_unreadable => UNREADABLE.into(),
        Type::Signed(_) => (words[0] as i64).to_string().into(),
        Type::Unsigned(_) => words[0].to_string().into(),
        Type::Hexadecimal(_) => format!("{:#x}", words[0]).into(),
        Type::Text | Type::UserText => {
            let bytes = text::until_nul(bytemuck::bytes_of(words));
            let mark = if bytes.len() >= MAX_TEXT { "…" } else { "" };
            text::clean(&[bytes, mark.as_bytes()].concat(), MAX_SHOWN)
        }
    }
}

fn number(operand: &str, fetch: &Fetch) -> Result<u64, String> {
    if fetch.from == abi::FROM_DURATION {
        let time = sojourn_config::duration(operand, Duration::ZERO..=Duration::from_secs(86_400))?;
        return Ok(time.as_nanos() as u64);
    }
    let (digits, sign) = operand.strip_prefix('-').map_or((operand, 1), |digits| (digits, -1));
    let parsed = digits.strip_prefix("0x").map_or_else(|| digits.parse(), |digits| u64::from_str_radix(digits, 16));
    let number = sign * i128::from(parsed.map_err(|_| format!("{operand:?} is not a number; for text, add :string"))?);
    let (bits, is_signed) = (8 * u32::from(fetch.size), fetch.is_signed != 0);
    let range = if is_signed { -(1 << (bits - 1))..1 << (bits - 1) } else { 0..1 << bits };
    let kind = if is_signed { Type::Signed(fetch.size) } else { Type::Unsigned(fetch.size) };
    range.contains(&number).then_some(number as u64).ok_or_else(|| format!("{operand} is out of range for {kind}"))
}

fn condition(Condition { field, test, operand }: &Condition, fetch: Fetch) -> Result<abi::Condition, String> {
    let accepts = match test {
        Test::Equal => abi::ACCEPTS_EQUAL,
        Test::Unequal => abi::ACCEPTS_LESS | abi::ACCEPTS_GREATER,
        Test::Less => abi::ACCEPTS_LESS,
        Test::AtMost => abi::ACCEPTS_LESS | abi::ACCEPTS_EQUAL,
        Test::Greater => abi::ACCEPTS_GREATER,
        Test::AtLeast => abi::ACCEPTS_GREATER | abi::ACCEPTS_EQUAL,
        Test::Overlaps => abi::ACCEPTS_OVERLAP,
    };
    let mut condition = abi::Condition { fetch, accepts, ..Zeroable::zeroed() };
    if fetch.text == abi::TEXT_NONE {
        condition.operand.words[0] = number(operand, &fetch).map_err(|problem| format!("{field}: {problem}"))?;
        condition.mask.words[0] = u64::MAX;
        return Ok(condition);
    }
    // Unless only its start is given, its NUL must match too.
    let (bytes, compared) = operand.strip_suffix('*').map_or((&**operand, operand.len() + 1), |it| (it, it.len()));
    if !matches!(test, Test::Equal | Test::Unequal) || compared > MAX_TEXT {
        return Err(format!("{field} is text, which takes == or != and fewer than {MAX_TEXT} bytes"));
    }
    bytemuck::bytes_of_mut(&mut condition.operand)[..bytes.len()].copy_from_slice(bytes.as_bytes());
    bytemuck::bytes_of_mut(&mut condition.mask)[..compared].fill(u8::MAX);
    Ok(condition)
}

fn resolve(field: &Field, offered: &[Argument], reads_user_memory: bool) -> Result<Fetch, String> {
    let is_it = |it: &&Argument| it.name == field.name || it.alias.as_ref() == Some(&field.name);
    let ours = [
        Argument::new(Field::THREAD_NAME, Type::Text, Location::ThreadName),
        Argument::new(Field::DURATION, Type::Unsigned(8), Location::Duration),
    ];
    let Some(argument) = offered.iter().chain(&ours).find(is_it) else {
        let names: Vec<_> = offered.iter().chain(&ours[..1]).map(|it| &*it.name).collect();
        return Err(format!("there is no field {field}; it has {}", names.join(", ")));
    };
    let wanted = field.cast.unwrap_or(argument.natural);
    let fetch = Fetch { shown_as: shown_as(wanted).into(), ..argument.fetch(wanted)? };
    match fetch.from == abi::FROM_MEMORY || fetch.text == abi::TEXT_IN_PROCESS {
        true if !reads_user_memory => {
            Err(format!("{field} lies in the process's memory, which BPF may not read here; see capture.user_memory"))
        }
        _ => Ok(fetch),
    }
}

/// The part of `spec` that is done at its beginning, or at its end, where these fields are `offered`.
pub(super) fn site(
    spec: &Spec,
    is_end: bool,
    offered: &[Argument],
    reads_user_memory: bool,
) -> Result<abi::Site, String> {
    let mut site = abi::Site::zeroed();
    let fetch = |field: &Field| resolve(field, offered, reads_user_memory);
    for (slot, asked) in site.conditions.iter_mut().zip(&spec.conditions).filter(|it| it.1.field.is_of_end == is_end) {
        *slot = condition(asked, fetch(&asked.field)?)?;
    }
    for (slot, field) in site.groupings.iter_mut().zip(&spec.groupings).filter(|it| it.1.is_of_end == is_end) {
        *slot = fetch(field)?;
    }
    site.role = match (spec.is_timed(), is_end) {
        (false, _) => abi::ROLE_ALONE,
        (true, false) => abi::ROLE_BEGIN,
        (true, true) => abi::ROLE_END,
    };
    // Each as early as it can be, so that a call which never ends is still seen.
    site.counts = (is_end == spec.fields().any(|field| field.is_of_end)).into();
    site.takes_stack = (is_end == spec.conditions.iter().any(|it| it.field.is_of_end)).into();
    Ok(site)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_condition_that_could_never_hold_is_refused() {
        let offered = [Argument::new("fd", Type::Unsigned(4), Location::At(16))];
        let long = format!("comm == {}", "x".repeat(MAX_TEXT));
        for (condition, words) in [
            ("fd == -1", "-1 is out of range for u32"),
            ("fd:s8 > 0x80", "0x80 is out of range for s8"),
            ("fd == three", "is not a number"),
            ("fd:string == a", "fd is not a pointer"),
            ("comm < a", "takes == or !="),
            (&long, "fewer than 63 bytes"),
            ("comm:u8 == 1", "comm is text"),
            ("arg0 == 1", "no field arg0; it has fd, comm"),
        ] {
            let spec = Spec::parse(&format!("f if {condition}"), None).unwrap();
            let error = site(&spec, false, &offered, true).err().unwrap();
            assert!(error.contains(words), "{condition}: {error}");
        }
    }

    #[test]
    fn a_value_stays_text_and_a_cut_one_is_marked() {
        let mut groups = abi::Groups { shown_as: [shown_as(Type::Text); 2], ..Zeroable::zeroed() };
        bytemuck::bytes_of_mut(&mut groups.values[0])[..3].copy_from_slice(b"a\x1b\xff");
        bytemuck::bytes_of_mut(&mut groups.values[1])[..MAX_TEXT].fill(b'x');
        assert_eq!(&*describe(&groups, 0), r"a\u{1b}\xff");
        assert!(describe(&groups, 1).ends_with("x…"));
    }
}
