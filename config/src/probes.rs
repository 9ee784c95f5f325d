//! The specs of probes: `[NAME=]POINT [untimed] [if CONDITION [and CONDITION]…] [by FIELD[,FIELD]]`.

use crate::values::Parsed;
use crate::yaml::{Failure, Node};
use sojourn_model::text;
use std::{fmt, str::FromStr, sync::Arc};

pub const MAX_PROBES: usize = 16;
pub const MAX_CONDITIONS: usize = 4;
pub const MAX_GROUPINGS: usize = 2;
/// The longest text that is read of a field, in bytes.
pub const MAX_TEXT: usize = 63;
const MAX_SPEC: usize = 2048;
const KEYWORDS: [&str; 3] = ["untimed", "if", "by"];
const FORMS: &str = "SUBSYSTEM:TRACEPOINT, kernel:FUNCTION, uprobe:FILE:FUNCTION or usdt:FILE:MARKER";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Spec {
    /// As it was written.
    text: String,
    /// The one that it was given, or else all of its text.
    pub name: Arc<str>,
    pub point: Point,
    /// Whether a function's returns are to be probed too.
    pub wants_time: bool,
    pub conditions: Vec<Condition>,
    pub groupings: Vec<Field>,
}

/// With an `end`, the time from one to the other is taken, on each thread.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Point {
    Tracepoint { begin: String, end: Option<String> },
    Kernel { function: String, means: Option<KernelMeans> },
    User { file: String, function: String, insists_on_return_probe: bool },
    Marker { file: String, begin: String, end: Option<String> },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KernelMeans {
    Fentry,
    Kprobe,
}

/// How a field's bits are read and shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Type {
    Signed(u8),
    Unsigned(u8),
    Hexadecimal(u8),
    /// It points to text, in the memory that is natural to its probe.
    Text,
    /// It points to text in the process's memory.
    UserText,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Field {
    pub name: String,
    /// Whether it is known only at a function's return, or at the second of two points.
    pub is_of_end: bool,
    pub cast: Option<Type>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Test {
    Equal,
    Unequal,
    Less,
    AtMost,
    Greater,
    AtLeast,
    /// Some bit is set in both.
    Overlaps,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Condition {
    pub field: Field,
    pub test: Test,
    /// Without its quotes. Only the field's type tells whether it is a number.
    pub operand: String,
}

impl Field {
    pub const RETURN_VALUE: &str = "retval";
    pub const DURATION: &str = "duration";
    pub const THREAD_NAME: &str = "comm";
}

impl fmt::Display for Field {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_implied = [Self::RETURN_VALUE, Self::DURATION].contains(&&*self.name);
        write!(out, "{}{}", if self.is_of_end && !is_implied { "end." } else { "" }, self.name)
    }
}

impl fmt::Display for Type {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Signed(bytes) => write!(out, "s{}", 8 * bytes),
            Self::Unsigned(bytes) => write!(out, "u{}", 8 * bytes),
            Self::Hexadecimal(bytes) => write!(out, "x{}", 8 * bytes),
            Self::Text => out.write_str("string"),
            Self::UserText => out.write_str("ustring"),
        }
    }
}

impl fmt::Display for Spec {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.text)
    }
}

fn is_word(text: &str, others: &str) -> bool {
    !text.is_empty() && text.chars().all(|it| it.is_ascii_alphanumeric() || it == '_' || others.contains(it))
}

impl FromStr for Type {
    type Err = String;

    fn from_str(text: &str) -> Parsed<Self> {
        let sized =
            [1, 2, 4, 8].into_iter().flat_map(|it| [Self::Signed(it), Self::Unsigned(it), Self::Hexadecimal(it)]);
        let found = sized.chain([Self::Text, Self::UserText]).find(|it| it.to_string() == text);
        found.ok_or_else(|| format!("{text:?} is not a type; use s8 to s64, u8 to u64, x8 to x64, string or ustring"))
    }
}

impl FromStr for Field {
    type Err = String;

    fn from_str(text: &str) -> Parsed<Self> {
        let (name, cast) = text.split_once(':').map_or((text, None), |(name, cast)| (name, Some(cast)));
        let (name, is_of_end) = name.strip_prefix("end.").map_or((name, false), |name| (name, true));
        // As perf writes them.
        let name = name.strip_prefix('$').unwrap_or(name);
        if !is_word(name, "") {
            return Err(format!("{text:?} is not a field, such as arg1, retval or arg2:string"));
        }
        let is_of_end = is_of_end || [Self::RETURN_VALUE, Self::DURATION].contains(&name);
        Ok(Self { name: name.into(), is_of_end, cast: cast.map(str::parse).transpose()? })
    }
}

impl Point {
    /// With `file`, a bare name is a function of that, and not of the kernel. Any name may hold a `*` here.
    pub fn parse(text: &str, file: Option<&str>) -> Parsed<Self> {
        let malformed = || format!("{text:?} is not of the form {FORMS}");
        let in_file = |rest: &str| {
            let parts = rest.split_once(':').filter(|(file, name)| !file.is_empty() && !name.is_empty());
            parts.map(|(file, name)| (file.to_owned(), name.to_owned())).ok_or_else(malformed)
        };
        let user = |(file, function), insists_on_return_probe| Self::User { file, function, insists_on_return_probe };
        let kernel = |function: &str, means| match is_word(function, ".*") {
            true => Ok(Self::Kernel { function: function.into(), means }),
            false => Err(malformed()),
        };
        match (text.split_once(':'), file) {
            (Some(("tracepoint", rest)), _) => Self::tracepoints(rest).ok_or_else(malformed),
            (Some(("kernel", function)), _) => kernel(function, None),
            (Some(("fentry", function)), _) => kernel(function, Some(KernelMeans::Fentry)),
            (Some(("kprobe", function)), _) => kernel(function, Some(KernelMeans::Kprobe)),
            (Some(("uprobe", rest)), _) => Ok(user(in_file(rest)?, false)),
            (Some(("uretprobe", rest)), _) => Ok(user(in_file(rest)?, true)),
            (Some(("usdt", rest)), _) => {
                let (file, names) = in_file(rest)?;
                let (begin, end) = Self::pair(&names).ok_or_else(malformed)?;
                Ok(Self::Marker { file, begin, end })
            }
            (Some((path, _)), _) if path.contains('/') => Ok(user(in_file(text)?, false)),
            (_, Some(file)) if !text.is_empty() => Ok(user((file.into(), text.into()), false)),
            (Some(_), _) => Self::tracepoints(text).ok_or_else(malformed),
            (None, _) => kernel(text, None),
        }
    }

    /// `[GROUP:]NAME[..[GROUP:]NAME]`. The second has the first one's group, unless it has its own.
    fn pair(text: &str) -> Option<(String, Option<String>)> {
        let (begin, end) = text.split_once("..").map_or((text, None), |(begin, end)| (begin, Some(end)));
        let is_sound = |name: &str| name.splitn(2, ':').all(|part| is_word(part, "-*"));
        let complete = |end: &str| match begin.split_once(':') {
            Some((group, _)) if !end.contains(':') => format!("{group}:{end}"),
            _ => end.into(),
        };
        (is_sound(begin) && end.is_none_or(is_sound)).then(|| (begin.into(), end.map(complete)))
    }

    fn tracepoints(text: &str) -> Option<Self> {
        let (begin, end) = Self::pair(text).filter(|(begin, _)| begin.contains([':', '*']))?;
        Some(Self::Tracepoint { begin, end })
    }

    /// The file that it lies in, unless that is the kernel.
    pub fn file(&self) -> Option<&str> {
        if let Self::User { file, .. } | Self::Marker { file, .. } = self { Some(file) } else { None }
    }
}

/// Takes the next word, or all up to one of `stops`.
fn take<'a>(rest: &mut &'a str, stops: &str) -> &'a str {
    let text = rest.trim_start();
    let (word, after) = text.split_at(text.find(|it: char| it == ' ' || stops.contains(it)).unwrap_or(text.len()));
    *rest = after.trim_start();
    word
}

/// Takes the next word if it is one of these.
fn take_one_of(rest: &mut &str, words: &[&str]) -> bool {
    let mut after = *rest;
    let is_it = words.contains(&take(&mut after, ""));
    *rest = if is_it { after } else { rest };
    is_it
}

fn condition(rest: &mut &str) -> Parsed<Condition> {
    use Test::*;
    let field: Field = take(rest, "=!<>&").parse()?;
    let tests =
        [("==", Equal), ("!=", Unequal), ("<=", AtMost), (">=", AtLeast), ("<", Less), (">", Greater), ("&", Overlaps)];
    let found = tests.into_iter().find_map(|(sign, test)| Some((rest.strip_prefix(sign)?, test)));
    let (after, test) = found.ok_or_else(|| format!("{field} must be followed by ==, !=, <, <=, >, >= or &"))?;
    *rest = after.trim_start();
    let operand = match rest.chars().next() {
        Some(quote @ ('"' | '\'')) => {
            let (operand, after) = rest[1..].split_once(quote).ok_or("a quote isn't closed")?;
            *rest = after.trim_start();
            operand
        }
        Some(_) => take(rest, ""),
        None => return Err(format!("{field} must be compared with something")),
    };
    Ok(Condition { field, test, operand: operand.into() })
}

impl Spec {
    /// See [`Point::parse`] for `file`.
    pub fn parse(written: &str, file: Option<&str>) -> Parsed<Self> {
        let written = written.trim();
        if written.len() > MAX_SPEC || written.contains(char::is_control) {
            return Err(format!("a spec is one line of at most {MAX_SPEC} bytes"));
        }
        Self::parse_line(written, file)
            .map_err(|problem| format!("{}: {problem}", text::clean(written.as_bytes(), 120)))
    }

    fn parse_line(written: &str, file: Option<&str>) -> Parsed<Self> {
        let named = written.split_once('=').filter(|(name, _)| is_word(name, "-."));
        let (name, body) = named.unwrap_or((written, written));
        // A function's name may hold spaces, as Rust's `<T as Trait>::f` does.
        let is_clause = |at: &usize| take_one_of(&mut &body[*at..], &KEYWORDS);
        let (point, mut rest) =
            body.split_at(body.match_indices(' ').map(|(at, _)| at).find(is_clause).unwrap_or(body.len()));
        let mut spec = Self {
            text: written.into(),
            name: text::clean(name.as_bytes(), text::MAX_LABEL),
            point: Point::parse(point.trim(), file)?,
            wants_time: !take_one_of(&mut rest, &["untimed"]),
            conditions: Vec::new(),
            groupings: Vec::new(),
        };
        let mut goes_on = take_one_of(&mut rest, &["if"]);
        while goes_on {
            spec.conditions.push(condition(&mut rest)?);
            goes_on = take_one_of(&mut rest, &["and", "&&"]);
        }
        if take_one_of(&mut rest, &["by"]) {
            spec.groupings = rest.split(',').map(|field| field.trim().parse()).collect::<Parsed<_>>()?;
        } else if !rest.is_empty() {
            return Err(format!("{rest:?} is out of place; the order is untimed, if … and …, by …"));
        }
        // The tracepoint at a system call's exit has its result at once.
        if let Point::Tracepoint { end: None, .. } = spec.point {
            let fields = spec.conditions.iter_mut().map(|it| &mut it.field).chain(&mut spec.groupings);
            fields.filter(|field| field.name == Field::RETURN_VALUE).for_each(|field| field.is_of_end = false);
        }
        spec.check().map(|()| spec)
    }

    fn check(&self) -> Parsed<()> {
        if self.conditions.len() > MAX_CONDITIONS || self.groupings.len() > MAX_GROUPINGS {
            return Err(format!(
                "there may be at most {MAX_CONDITIONS} conditions, and {MAX_GROUPINGS} fields after by"
            ));
        }
        if self.groupings.iter().any(|field| field.name == Field::DURATION) {
            return Err("duration can only be in a condition; the histogram already groups hits by duration".into());
        }
        match (self.fields().find(|field| field.is_of_end), self.is_timed()) {
            (Some(field), false) if self.wants_time => Err(format!("{field} needs a second point, as in BEGIN..END")),
            (Some(field), false) => {
                Err(format!("{field} is known only at the end of a call, which an untimed probe doesn't see"))
            }
            _ => Ok(()),
        }
    }

    pub fn fields(&self) -> impl Iterator<Item = &Field> {
        self.conditions.iter().map(|condition| &condition.field).chain(&self.groupings)
    }

    pub fn is_timed(&self) -> bool {
        let is_lone = matches!(self.point, Point::Tracepoint { end: None, .. } | Point::Marker { end: None, .. });
        self.wants_time && !is_lone
    }
}

/// Refuses a list that is too long, or in which two have one name.
pub fn check_all(specs: &[Spec]) -> Parsed<()> {
    if specs.len() > MAX_PROBES {
        return Err(format!("there may be at most {MAX_PROBES} probes"));
    }
    let twin = specs.iter().enumerate().find(|(nth, spec)| specs[..*nth].iter().any(|it| it.name == spec.name));
    twin.map_or(Ok(()), |(_, spec)| Err(format!("two probes have the name {}", spec.name)))
}

pub(crate) fn read(list: &Node) -> Result<Vec<Spec>, Failure> {
    let read = |node: &Node| Spec::parse(node.text("probes")?, None).or_else(|it| node.refuse(format!("probes: {it}")));
    let specs = list.items().iter().map(read).collect::<Result<Vec<_>, _>>()?;
    check_all(&specs).or_else(|problem| list.refuse(format!("probes: {problem}"))).map(|()| specs)
}

pub(crate) fn show(specs: &[Spec]) -> String {
    specs.iter().map(|spec| &*spec.text).collect::<serde_json::Value>().to_string()
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn each_kind_of_point_is_recognised() {
        let user = |file: &str, function: &str| Point::User {
            file: file.into(),
            function: function.into(),
            insists_on_return_probe: false,
        };
        for (text, point) in [
            ("a:b..c by x", Point::Tracepoint { begin: "a:b".into(), end: Some("a:c".into()) }),
            ("tracepoint:a:b", Point::Tracepoint { begin: "a:b".into(), end: None }),
            ("vfs_read untimed", Point::Kernel { function: "vfs_read".into(), means: None }),
            ("n=kprobe:f.isra.0", Point::Kernel { function: "f.isra.0".into(), means: Some(KernelMeans::Kprobe) }),
            ("uprobe:libc:malloc if arg1==8", user("libc", "malloc")),
            ("./a:<T as U>::f by retval", user("./a", "<T as U>::f")),
            ("/a:Cart::operator==", user("/a", "Cart::operator==")),
            ("usdt:py:a..b", Point::Marker { file: "py".into(), begin: "a".into(), end: Some("b".into()) }),
        ] {
            assert_eq!(Spec::parse(text, None).unwrap().point, point);
        }
        assert_eq!(Spec::parse("shop::total", Some("a")).unwrap().point, user("a", "shop::total"));
    }

    #[test]
    fn conditions_and_groups_keep_their_types_and_quoted_text() {
        let spec = Spec::parse("slow=f if $arg1:string == 'a by b' && duration>1ms by end.x:u8, comm", None).unwrap();
        let operands: Vec<_> = spec.conditions.iter().map(|it| (it.field.cast, it.test, &*it.operand)).collect();
        assert_eq!(operands, [(Some(Type::Text), Test::Equal, "a by b"), (None, Test::Greater, "1ms")]);
        assert_eq!(spec.fields().map(Field::to_string).collect::<Vec<_>>(), ["arg1", "duration", "end.x", "comm"]);
        assert_eq!(&*spec.name, "slow");
    }

    #[test]
    fn a_mistake_is_named() {
        for (text, words) in [
            ("", "is not of the form"),
            ("uprobe:f", "is not of the form"),
            ("a:../b", "is not of the form"),
            ("f if x", "must be followed by =="),
            ("f if x == 'a", "isn't closed"),
            ("f if x:int == 1", "is not a type"),
            ("f if x == 1 or y == 2", "out of place"),
            ("f by a,b,c", "2 fields"),
            ("f by duration", "only be in a condition"),
            ("a:b by retval,end.x", "end.x needs a second point"),
            ("f untimed by retval", "only at the end"),
        ] {
            let error = Spec::parse(text, None).unwrap_err();
            assert!(error.contains(words), "{text}: {error}");
        }
        let error = crate::tests::parse("probes:\n- a=f\n- a=g").unwrap_err();
        assert!(error.contains("two probes have the name a"), "{error}");
    }

    proptest! {
        #[test]
        fn a_spec_is_refused_or_reads_back_from_the_shown_config(
            text in "(n=)?(a:b|f|usdt:é:m..n|\\./p:f)( untimed| if | by | and |[x,:'\"=<é ]|retval|==1){0,8}"
        ) {
            if let Ok(spec) = Spec::parse(&text, None) {
                let config = crate::Config { probes: vec![spec], ..Default::default() };
                prop_assert_eq!(crate::tests::parse(config.to_yaml()), Ok(config));
            }
        }
    }
}
