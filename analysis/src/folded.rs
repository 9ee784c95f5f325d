//! Folded stacks: `comm;outermost;…;leaf WEIGHT`, a line for each stack.

use sojourn_model::{Frame, FrameKind, Labels, Measure, Profile, ProfileKind, Value, labels, text};
use std::collections::BTreeMap;

const KERNEL_SUFFIX: &str = "_[k]";
/// Each takes about 200 bytes in a report, however short its name.
const MAX_FUNCTIONS: usize = 8_000_000;

/// The thread's name, which perf calls `comm`. Another profiler's stacks have none.
pub(crate) fn command(labels: &Labels) -> Option<&str> {
    labels.get(labels::THREAD_NAME).or(labels.get(labels::SERVICE_NAME))
}

/// Each distinct line without its weight, sorted. A `;` within a name becomes `:`.
pub(crate) fn fold(profile: &Profile) -> BTreeMap<String, u64> {
    let suffix = |frame: &Frame| if frame.kind == FrameKind::Kernel { KERNEL_SUFFIX } else { "" };
    let names: Vec<String> = profile.frames().map(|frame| frame.name.replace(';', ":") + suffix(frame)).collect();
    let mut lines = BTreeMap::<String, u64>::new();
    for (stack, value) in profile.stacks() {
        let command = command(&stack.labels).map(|name| name.replace(';', ":"));
        let parts: Vec<&str> =
            command.as_deref().into_iter().chain(stack.frames.iter().rev().map(|id| &*names[id.index()])).collect();
        let sum = lines.entry(parts.join(";")).or_default();
        *sum = sum.saturating_add(value.weight);
    }
    lines
}

pub fn write(profile: &Profile) -> String {
    fold(profile).into_iter().map(|(stack, weight)| format!("{stack} {}\n", profile.measure.decimal(weight))).collect()
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("line {0} is not of the form `outer;inner NUMBER`")]
    Malformed(usize),
    #[error("the number on line {0} is too large")]
    TooLarge(usize),
    #[error("it has more than {MAX_FUNCTIONS} functions")]
    TooManyFunctions,
}

/// The two numbers on each line of a comparison, as `difffolded.pl` writes it.
pub const SIDES: [&str; 2] = ["before", "after"];

/// What a file doesn't say of itself.
#[derive(Clone, Copy, Default)]
pub struct Options<'a> {
    /// `ns`, `us`, `ms`, `s`, or the name of any other.
    pub unit: Option<&'a str>,
    /// Of a comparison, take the first number and not the second.
    pub before: bool,
}

#[derive(Clone, Copy)]
enum Number {
    Whole(u64),
    Fraction(f64),
}

impl Number {
    fn times(self, scale: u64) -> Option<u64> {
        match self {
            Self::Whole(number) => number.checked_mul(scale),
            Self::Fraction(number) => {
                Some((number * scale as f64).round()).filter(|it| *it < u64::MAX as f64).map(|it| it as u64)
            }
        }
    }
}

/// What stands before a line's last number, and that number.
fn split_number(line: &str) -> Option<(&str, Number)> {
    let (stack, last) =
        line.rsplit_once([' ', '\t']).filter(|(_, last)| last.starts_with(|c: char| c.is_ascii_digit() || c == '.'))?;
    let number = last.parse().map(Number::Whole).or_else(|_| last.parse().map(Number::Fraction)).ok()?;
    Some((stack.trim_end(), number)).filter(|(stack, _)| !stack.is_empty())
}

/// Each that isn't empty or a comment, with its number.
fn lines(text: &str) -> impl Iterator<Item = (&str, usize)> {
    let is_comment = |line: &str| line.starts_with('#') && split_number(line).is_none();
    text.lines().map(str::trim_end).zip(1..).filter(move |(line, _)| !line.is_empty() && !is_comment(line))
}

fn has_two_numbers(line: &str) -> bool {
    split_number(line).is_some_and(|(rest, _)| split_number(rest).is_some())
}

/// A name may end in a number too, so it takes all lines to tell.
pub fn is_comparison(text: &str) -> bool {
    lines(text).next().is_some() && lines(text).all(|(line, _)| has_two_numbers(line))
}

pub fn read(bytes: &[u8]) -> Result<Profile, Error> {
    read_text(&text::decode_file(bytes), Options::default())
}

/// Folded stacks don't say whether the first name is a thread's, so it stays a frame.
pub fn read_text(text: &str, options: Options<'_>) -> Result<Profile, Error> {
    let has_sides = is_comparison(text);
    let split = |line| {
        let (rest, last) = split_number(line)?;
        let first = has_sides.then(|| split_number(rest)).flatten();
        Some(first.map_or((rest, last), |(stack, first)| (stack, if options.before { first } else { last })))
    };
    let mut profile = Profile::new(ProfileKind::Foreign);
    let nanos = [("ns", 1), ("us", 1_000), ("ms", 1_000_000), ("s", 1_000_000_000)];
    let scale =
        nanos.into_iter().find(|&(unit, _)| Some(unit) == options.unit).map(|(_, scale)| scale).unwrap_or_else(|| {
            let has_fractions = lines(text).any(|(line, _)| matches!(split(line), Some((_, Number::Fraction(_)))));
            let (prefix, unit) =
                (if has_fractions { Measure::MILLIONTHS } else { "" }, options.unit.unwrap_or("samples"));
            profile.measure = Measure {
                name: "weight".into(),
                unit: text::clean([prefix, unit].concat().as_bytes(), text::MAX_LABEL),
            };
            profile.measure.plain_unit().1
        });
    for (line, number) in lines(text) {
        let (stack, weight) = split(line).ok_or(Error::Malformed(number))?;
        let weight = weight.times(scale).ok_or(Error::TooLarge(number))?;
        let frames = stack.rsplit(';').map(|name| {
            let (name, kind) =
                name.strip_suffix(KERNEL_SUFFIX).map_or((name, FrameKind::User), |name| (name, FrameKind::Kernel));
            profile.intern(Frame::named(text::clean(name.as_bytes(), text::MAX_NAME), kind))
        });
        let frames = frames.map(|id| (id.index() < MAX_FUNCTIONS).then_some(id).ok_or(Error::TooManyFunctions));
        let frames = frames.collect::<Result<Vec<_>, _>>()?;
        profile.add(Labels::default(), frames, Value { samples: 0, weight });
    }
    if has_sides && !options.before {
        profile.notes.push(
            "each line of the file has two numbers, and this profile shows the second; --type before shows the first"
                .into(),
        );
    }
    Ok(profile)
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn a_file_as_people_save_it_reads_like_a_clean_one() {
        let messy = "\u{feff}# made by hand\r\nmain;b 1 \r\n\r\nmain;a_[k]\t2\r\nmain;b  4";
        assert_eq!(write(&read(messy.as_bytes()).unwrap()), "main;a_[k] 2\nmain;b 5\n");
    }

    #[test]
    fn numbers_are_samples_unless_a_unit_is_given_and_may_have_fractions() {
        let total = |text, unit| {
            let profile = read_text(text, Options { unit, before: false }).unwrap();
            crate::describe_weight(profile.total().weight, &profile.measure)
        };
        assert_eq!(total("main;a 10\nmain 5", None), "15 samples");
        assert_eq!(total("main;a 10.5\nmain 2e-3", None), "10.502 samples");
        assert_eq!(total("main;a 10.5", Some("ms")), "10.5 ms");
        assert_eq!(total("main;a 7", Some("bytes")), "7 bytes");
        assert_eq!(write(&read(b"main;a 10.50\nmain 3").unwrap()), "main 3\nmain;a 10.5\n");
        assert!(matches!(read(b"a 1e30"), Err(Error::TooLarge(1))));
    }

    #[test]
    fn two_numbers_on_every_line_are_before_and_after() {
        let side = |text, before| write(&read_text(text, Options { unit: None, before }).unwrap());
        assert_eq!([true, false].map(|before| side("main;a 10 20", before)), ["main;a 10\n", "main;a 20\n"]);
        assert_eq!(side("main;a 5\nmain;worker 7 20", false), "main;a 5\nmain;worker 7 20\n");
    }

    #[test]
    fn a_bad_line_is_named() {
        assert_eq!(read(b"a 1\n\nb;c\n").unwrap_err().to_string(), "line 3 is not of the form `outer;inner NUMBER`");
    }

    #[test]
    fn a_semicolon_in_a_name_makes_no_frame() {
        let mut profile = Profile::new(ProfileKind::Cpu);
        let frame = profile.intern(Frame::named("<[u8; 4]>::len", FrameKind::User));
        profile.add(Labels::from_iter([(labels::THREAD_NAME, "a;b")]), [frame], Value { samples: 1, weight: 3 });
        assert_eq!(write(&profile), "a:b;<[u8: 4]>::len 3\n");
    }

    proptest! {
        #[test]
        fn lines_read_back_as_they_were(lines in proptest::collection::btree_map("([a-c 1#]{0,3}[ab1](_\\[k\\])?;){0,4}[ab1]", any::<u32>(), 0..20)) {
            let text: String = lines.iter().map(|(stack, weight)| format!("{stack} {weight}\n")).collect();
            prop_assume!(!is_comparison(&text));
            prop_assert_eq!(write(&read(text.as_bytes()).unwrap()), text);
        }
    }
}
