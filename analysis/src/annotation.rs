//! One function's samples, by source line and by instruction.

use crate::{describe_weight, header::warning, own::from_own_line, table::file_name};
use sojourn_model::{BinaryInfo, Build, Code, Frame, FunctionCode, Profile, Value};
use std::collections::{BTreeMap, BTreeSet};
use std::{fmt, sync::Arc};

/// With what it calls, and without.
#[derive(Clone, Copy, Default)]
struct Weights {
    children: Value,
    own: Value,
}

impl Weights {
    fn add(&mut self, value: Value, is_own: bool) {
        self.children += value;
        self.own += if is_own { value } else { Value::default() };
    }
}

type Line<'a> = (&'a Arc<str>, u32);

/// Of a function in one binary.
pub struct Annotation<'a> {
    profile: &'a Profile,
    name: &'a str,
    pub binary: Option<&'a BinaryInfo>,
    total: Weights,
    lines: BTreeMap<Option<Line<'a>>, Weights>,
    /// By offset, each with the frame of its line.
    instructions: BTreeMap<u64, (Weights, &'a Frame)>,
}

/// The one name that is `wanted`, or else holds it.
pub fn resolve<'a>(profile: &'a Profile, wanted: &str) -> Result<&'a str, String> {
    let names: BTreeSet<&str> =
        profile.frames().map(|frame| &*frame.name).filter(|name| name.contains(wanted)).collect();
    match (names.get(wanted), names.first(), names.len()) {
        (Some(name), ..) | (_, Some(name), 1) => Ok(name),
        (_, None, _) => {
            Err(format!("no stack passes through a function named {wanted:?}; `sojourn report` lists them"))
        }
        (.., count) => {
            let some: String = names.iter().take(10).flat_map(|name| ["\n  ", name]).collect();
            Err(format!("{count} functions have {wanted:?} in their name, such as:{some}"))
        }
    }
}

impl<'a> Annotation<'a> {
    /// One for each binary that has the function, the heaviest first. Where it was inlined counts too.
    pub fn all(profile: &'a Profile, name: &'a str) -> Vec<Self> {
        let mut all = BTreeMap::<Option<Build>, Self>::new();
        for (stack, value) in profile.stacks() {
            // Only its innermost call, so that recursion counts once.
            let found = profile.locations(&stack.frames).enumerate().find_map(|(depth, location)| {
                Some((depth, &location[..=location.iter().position(|&id| &*profile.frame(id).name == name)?]))
            });
            let Some((depth, frames)) = found else { continue };
            let frame = profile.frame(from_own_line(frames, |&id| profile.frame(id))[0]);
            let (binary, is_own) = (frame.binary.as_deref(), depth == 0);
            let one = all.entry(binary.map(Build::from)).or_insert_with(|| {
                let (total, lines, instructions) = Default::default();
                Self { profile, name, binary, total, lines, instructions }
            });
            one.total.add(value, is_own);
            one.lines.entry(frame.file.as_ref().map(|file| (file, frame.line))).or_default().add(value, is_own);
            one.instructions.entry(frame.offset).or_insert((Weights::default(), frame)).0.add(value, is_own);
        }
        let mut all: Vec<_> = all.into_values().collect();
        all.sort_by_key(|one| std::cmp::Reverse(one.total.children.weight));
        all
    }

    /// One for each sampled instruction.
    pub fn frames(&self) -> impl Iterator<Item = &'a Frame> {
        self.instructions.values().map(|it| it.1)
    }

    pub fn with<'b>(&'b self, code: &'b Code) -> impl fmt::Display {
        fmt::from_fn(move |out| {
            self.write_heading(out)?;
            self.write_lines(out, code)?;
            self.write_instructions(out, code)
        })
    }

    fn shares(&self, weights: Weights) -> String {
        let share = |part: Value| match part.weight {
            0 => " ".repeat(9),
            weight => format!("{:8.2}%", 100.0 * weight as f64 / self.total.children.weight as f64),
        };
        share(weights.children) + &share(weights.own)
    }

    fn write_heading(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "# {}", self.name)?;
        if let Some(binary) = self.binary {
            write!(out, " in {}", binary.path)?;
            binary.build_id.iter().try_for_each(|id| write!(out, ", build id {id}"))?;
        }
        let (measure, Weights { children, own }) = (&self.profile.measure, self.total);
        write!(out, "\n# {}: {}", measure.name, describe_weight(children.weight, measure))?;
        if children.samples > 0 {
            write!(out, " in {} samples", children.samples)?;
        }
        let share = 100.0 * children.weight as f64 / self.profile.total().weight.max(1) as f64;
        writeln!(out, ", {share:.2}% of all; {} in its own code", describe_weight(own.weight, measure))?;
        warning(children.samples).iter().try_for_each(|warning| writeln!(out, "# warning: {warning}"))?;
        self.profile.notes.iter().try_for_each(|note| writeln!(out, "# note: {note}"))
    }

    fn write_lines(&self, out: &mut fmt::Formatter<'_>, code: &Code) -> fmt::Result {
        if self.lines.keys().all(Option::is_none) {
            return writeln!(
                out,
                "# note: the function has no source lines; build it with debug information (-g), or install its \
                 debug file"
            );
        }
        let text = |&(file, line): &Line<'_>| code.source.get(file)?.get(&line);
        if self.lines.keys().flatten().any(|line| line.1 > 0 && text(line).is_none()) {
            writeln!(
                out,
                "# note: some lines have no text, as their source file isn't on this machine or changed after the \
                 profile was taken"
            )?;
        }
        let width = self.lines.keys().map(|&line| place(line).chars().count()).max().unwrap_or(0).min(40);
        writeln!(out, "#\n# Children     Self  Source:Line")?;
        self.lines.iter().try_for_each(|(line, &weights)| {
            let row = format!(
                " {}  {:width$}  {}",
                self.shares(weights),
                place(*line),
                line.as_ref().and_then(text).map_or("", |it| it)
            );
            writeln!(out, "{}", row.trim_end())
        })
    }

    fn write_instructions(&self, out: &mut fmt::Formatter<'_>, code: &Code) -> fmt::Result {
        let Some(build) = self.binary.map(Build::from) else { return Ok(()) };
        let (mut functions, mut rest) = (BTreeMap::new(), Vec::new());
        for (&offset, sampled) in &self.instructions {
            match code.function_at(&build, offset) {
                Some((start, function)) => drop(functions.insert(start, function)),
                None => rest.push((offset, sampled)),
            }
        }
        for (start, function) in functions {
            writeln!(out, "#\n# Children     Self   Address  Instruction")?;
            self.disassemble(out, start, function)?;
        }
        if !rest.is_empty() {
            writeln!(out, "#\n# Children     Self    Offset  (the profile has no machine code for this function)")?;
        }
        rest.into_iter().try_for_each(|(offset, (weights, _))| writeln!(out, " {} {offset:9x}", self.shares(*weights)))
    }

    fn disassemble(&self, out: &mut fmt::Formatter<'_>, start: u64, function: &FunctionCode) -> fmt::Result {
        for (place_in_code, text) in
            sojourn_machine::disassemble(function.architecture, &function.bytes, function.address)
        {
            let (from, to) = (place_in_code.start as u64, place_in_code.end as u64);
            // A caller's offset is that of the call's last byte.
            let (mut weights, mut line) = (Weights::default(), None);
            for (_, (sampled, frame)) in self.instructions.range(start.saturating_add(from)..start.saturating_add(to)) {
                weights.children += sampled.children;
                weights.own += sampled.own;
                line = frame.file.as_ref().map(|file| place(Some((file, frame.line))));
            }
            let row = format!(
                " {} {:9x}  {text:40}  {}",
                self.shares(weights),
                function.address.wrapping_add(from),
                line.unwrap_or_default()
            );
            writeln!(out, "{}", row.trim_end())?;
        }
        Ok(())
    }
}

fn place(line: Option<Line<'_>>) -> String {
    line.map_or("?".into(), |(file, line)| format!("{}:{line}", file_name(file)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use sojourn_model::{FrameKind, Labels, ProfileKind};

    /// `walk` has 75 samples at its first byte, and 25 in a call that ends at its eighth.
    fn annotated(bytes: Vec<u8>, address: u64) -> String {
        let (mut profile, binary) = (Profile::new(ProfileKind::Cpu), Arc::new(BinaryInfo::default()));
        let [first, call, other] =
            [("walk", 0x10, 3), ("walk", 0x17, 4), ("other", 0x90, 9)].map(|(name, offset, line)| {
                let named = Frame::named(name, FrameKind::User);
                profile.intern(Frame { binary: Some(binary.clone()), offset, file: Some("/a.c".into()), line, ..named })
            });
        profile.add(Labels::default(), [first, call], Value { samples: 75, weight: 75 });
        profile.add(Labels::default(), [other, call, call], Value { samples: 25, weight: 25 });
        let code = Code {
            functions: [(
                Build::from(&*binary),
                [(0x10, FunctionCode { architecture: Default::default(), address, bytes })].into(),
            )]
            .into(),
            source: [("/a.c".into(), [(3, "sum += n;".into())].into())].into(),
        };
        Annotation::all(&profile, resolve(&profile, "wal").unwrap())[0].with(&code).to_string()
    }

    #[test]
    fn samples_stand_beside_their_lines_and_instructions() {
        let text = annotated(vec![0x48, 0x01, 0xf8, 0xe8, 0x78, 0, 0, 0, 0xc3], 0x1010);
        let words = |line: &str| line.split_whitespace().collect::<Vec<_>>().join(" ");
        let expected = [
            "75.00% 75.00% a.c:3 sum += n;",
            "25.00% a.c:4",
            "75.00% 75.00% 1010 add %rdi,%rax a.c:3",
            "25.00% 1013 call 0x1090 a.c:4",
            "1018 ret",
        ];
        assert_eq!(text.lines().filter(|line| !line.starts_with('#')).map(words).collect::<Vec<_>>(), expected);
    }

    proptest! {
        #[test]
        fn whatever_the_bytes_the_samples_are_all_shown(bytes: Vec<u8>, address: u64) {
            let text = annotated(bytes, address);
            let listing = text.lines().skip_while(|line| !line.contains("Address") && !line.contains("Offset"));
            let shares = listing.filter_map(|line| line.split_whitespace().next()?.strip_suffix('%')?.parse::<f64>().ok());
            prop_assert_eq!(shares.sum::<f64>(), 100.0);
        }
    }
}
