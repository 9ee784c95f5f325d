//! The text of `perf script`: a line for each sample, and below it an indented line for each frame.
//!
//! ```text
//! my app 4711/4712 [001] 15304.186606:   10101010 cpu-clock:ppp:
//!             125b spin+0x5b (/srv/my app)
//! ```

use foldhash::HashMap;
use sojourn_model::{BinaryInfo, Frame, FrameKind, Labels, Measure, Profile, ProfileKind, Value, labels, text};
use std::sync::Arc;

/// perf's own limit is 127, unless a sysctl raises it.
const MAX_FRAMES: usize = 4096;
const MAX_EVENTS: usize = 1000;
const KERNEL_ADDRESSES: u64 = 0xffff << 48;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("line {0} is neither a sample nor a frame of `perf script`")]
    Malformed(usize),
    #[error("the stack at line {0} has more than {MAX_FRAMES} frames")]
    TooDeep(usize),
}

#[derive(Default)]
struct Header<'a> {
    command: &'a str,
    /// perf's default is the thread's id alone.
    pid: &'a str,
    has_time: bool,
    period: Option<u64>,
    event: &'a str,
    /// A tracepoint's fields, or the only frame of a sample without a stack.
    rest: &'a str,
}

fn is_number(word: &str) -> bool {
    !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_digit())
}

fn first_word(text: &str) -> (&str, &str) {
    text.trim_start().split_once([' ', '\t']).unwrap_or((text.trim_start(), ""))
}

/// Takes the last word off `text`, if `accept` likes it and it isn't the only one.
fn take_last<'a>(text: &mut &'a str, accept: impl Fn(&str) -> bool) -> Option<&'a str> {
    let (rest, word) = text.rsplit_once([' ', '\t']).filter(|(_, word)| accept(word))?;
    *text = rest.trim_end();
    Some(word)
}

impl<'a> Header<'a> {
    /// A command may have spaces, digits and colons. So the time is found first, and the rest is read from there.
    fn parse(line: &'a str) -> Self {
        let (line, mut header) = (line.trim(), Self::default());
        let is_time =
            |word: &str| word.split_once('.').is_some_and(|(whole, part)| is_number(whole) && is_number(part));
        let time = line.match_indices(':').take(8).find_map(|(colon, _)| {
            let (before, word) = line[..colon].rsplit_once(' ').unwrap_or(("", &line[..colon]));
            is_time(word).then(|| (before.trim_end(), &line[colon + 1..]))
        });
        let (mut before, mut after) = time.unwrap_or((line, ""));
        header.has_time = time.is_some();
        if let (word, rest) = first_word(after)
            && is_number(word)
            && first_word(rest).0.ends_with(':')
        {
            (header.period, after) = (word.parse().ok(), rest);
        }
        (header.event, header.rest) = match first_word(after) {
            (word, rest) if word.ends_with(':') || word.starts_with("PERF_RECORD_") => (word, rest),
            _ => (take_last(&mut before, |word| word.ends_with(':')).unwrap_or_default(), after),
        };
        take_last(&mut before, |word| {
            word.strip_prefix('[').and_then(|it| it.strip_suffix(']')).is_some_and(is_number)
        });
        let ids = take_last(&mut before, |word| word.split('/').all(|id| is_number(id) || id == "-1"));
        (header.command, header.pid) = (before, ids.and_then(|ids| ids.split_once('/')).unwrap_or_default().0);
        header
    }

    /// `None` for a record that is no sample.
    fn kind(&self) -> Option<ProfileKind> {
        let event = self.event.trim_end_matches(':');
        let are_modifiers = |letters: &str| letters.chars().all(|letter| "ukhpPGHIDSW".contains(letter));
        Some(match event.rsplit_once(':').filter(|(_, last)| are_modifiers(last)).map_or(event, |(name, _)| name) {
            name if name.starts_with("PERF_RECORD_") => return None,
            "cpu-clock" | "task-clock" if self.period.is_some() => ProfileKind::Cpu,
            "" => ProfileKind::event("samples"),
            name => ProfileKind::event(name),
        })
    }
}

struct FrameLine<'a> {
    address: u64,
    symbol: &'a str,
    /// A path, or `inlined`.
    binary: &'a str,
    source: Option<(&'a str, u32)>,
}

impl<'a> FrameLine<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let (address, rest) = first_word(line);
        let (address, rest) = (u64::from_str_radix(address, 16).ok()?, rest.trim());
        // C++ names have parentheses too, and so has a deleted file's.
        let start = [" (/", " ([", " (inlined)"]
            .into_iter()
            .find_map(|start| rest.rfind(start))
            .filter(|_| rest.ends_with(')'));
        let (symbol, binary) = start.map_or((rest, ""), |at| (&rest[..at], &rest[at + 2..rest.len() - 1]));
        let symbol =
            symbol.rsplit_once("+0x").filter(|(_, hex)| u64::from_str_radix(hex, 16).is_ok()).map_or(symbol, |it| it.0);
        Some(Self { address, symbol, binary, source: None })
    }
}

/// Each line that isn't empty or a comment, with its number.
fn lines(text: &str) -> impl Iterator<Item = (&str, usize)> {
    text.lines().zip(1..).filter(|(line, _)| !line.trim().is_empty() && !line.starts_with('#'))
}

fn header_in(line: &str) -> Option<Header<'_>> {
    // A sample without a stack has its command set to the right.
    let header = (!line.starts_with('\t')).then(|| Header::parse(line));
    header.filter(|header| header.has_time || !line.starts_with(' '))
}

pub fn is_one(text: &str) -> bool {
    let mut lines = lines(text).map(|(line, _)| line);
    let starts_a_stack = |line: &str| line.starts_with([' ', '\t']) && FrameLine::parse(line).is_some();
    lines
        .next()
        .and_then(header_in)
        .is_some_and(|first| (first.has_time && !first.event.is_empty()) || lines.next().is_some_and(starts_a_stack))
}

/// One for each event. On-CPU time comes first, and the others in the order of their first samples.
pub fn kinds(text: &str) -> Vec<ProfileKind> {
    let mut kinds = Vec::new();
    for kind in lines(text).filter_map(|(line, _)| header_in(line)?.kind()) {
        if kinds.len() < MAX_EVENTS && !kinds.contains(&kind) {
            kinds.push(kind);
        }
    }
    kinds.sort_by_key(|kind| *kind != ProfileKind::Cpu);
    kinds
}

struct Reader<'a> {
    profile: Profile,
    binaries: HashMap<&'a str, Arc<BinaryInfo>>,
    labels: HashMap<[&'a str; 2], Labels>,
}

impl<'a> Reader<'a> {
    fn add(&mut self, header: &Header<'a>, mut lines: Vec<FrameLine<'a>>) {
        lines.extend(FrameLine::parse(header.rest).filter(|only| lines.is_empty() && !only.binary.is_empty()));
        let (mut frames, mut outer) = (Vec::new(), None::<(u64, &str)>);
        for FrameLine { address, symbol, binary, source } in lines.into_iter().rev() {
            // perf also calls a function inlined if its DWARF has another name than its symbol.
            let host = outer.filter(|&(its, _)| binary == "inlined" && its == address);
            let path = host.map_or(if binary == "inlined" { "" } else { binary }, |(_, path)| path);
            let is_kernel = address >= KERNEL_ADDRESSES || path.starts_with(BinaryInfo::KERNEL);
            let binary = (!matches!(path, "" | Frame::UNKNOWN)).then(|| {
                let info = || {
                    BinaryInfo { path: text::clean(path.as_bytes(), text::MAX_NAME), ..BinaryInfo::default() }.into()
                };
                self.binaries.entry(path).or_insert_with(info).clone()
            });
            let name = text::clean(if symbol.is_empty() { Frame::UNKNOWN } else { symbol }.as_bytes(), text::MAX_NAME);
            frames.push(self.profile.intern(Frame {
                binary,
                file: source.map(|(file, _)| text::clean(file.as_bytes(), text::MAX_NAME)),
                line: source.unwrap_or_default().1,
                is_inlined: host.is_some(),
                ..Frame::named(name, if is_kernel { FrameKind::Kernel } else { FrameKind::User })
            }));
            outer = Some((address, path));
        }
        if frames.is_empty() {
            frames.push(self.profile.intern(Frame::named(Frame::UNKNOWN, FrameKind::User)));
        }
        frames.reverse();
        let labels = self.labels.entry([header.command, header.pid]).or_insert_with_key(|values| {
            let values = values.map(|value| text::clean(value.as_bytes(), text::MAX_LABEL));
            [labels::THREAD_NAME, labels::PROCESS_PID].into_iter().zip(values).collect()
        });
        self.profile.add(labels.clone(), frames, Value { samples: 1, weight: header.period.unwrap_or(1) });
    }
}

/// The samples of one of the text's [`kinds`].
pub fn read(text: &str, kind: &ProfileKind) -> Result<Profile, Error> {
    let mut reader =
        Reader { profile: Profile::new(kind.clone()), binaries: HashMap::default(), labels: HashMap::default() };
    if *kind != ProfileKind::Cpu {
        // A clock without its period has only counts too.
        reader.profile.measure = Measure { name: kind.name().into(), unit: "count".into() };
    }
    let (mut lines, mut has_times, mut lost) = (lines(text).peekable(), None, 0u64);
    while let Some((line, number)) = lines.next() {
        let header = header_in(line).filter(|it| *has_times.get_or_insert(it.has_time) == it.has_time);
        let (header, mut frames) = (header.ok_or(Error::Malformed(number))?, Vec::<FrameLine<'_>>::new());
        while let Some((line, _)) = lines.next_if(|(line, _)| header_in(line).is_none()) {
            let source =
                || line.trim().rsplit_once(':').and_then(|(file, line)| Some((file, first_word(line).0.parse().ok()?)));
            match (FrameLine::parse(line), frames.last_mut()) {
                (Some(frame), _) => frames.push(frame),
                (None, Some(last)) => last.source = source().filter(|&(file, _)| file != "??").or(last.source),
                (None, None) => {}
            }
            if frames.len() > MAX_FRAMES {
                return Err(Error::TooDeep(number));
            }
        }
        if header.event == "PERF_RECORD_LOST" {
            lost =
                lost.saturating_add(header.rest.rsplit(' ').next().and_then(|count| count.parse().ok()).unwrap_or(0));
        } else if header.kind().as_ref() == Some(kind) {
            reader.add(&header, frames);
        }
    }
    reader.profile.notes.extend((lost > 0).then(|| format!("perf lost {lost} records").into()));
    Ok(reader.profile)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::folded;
    use proptest::{collection::vec, prelude::*};

    const TEXT: &str = "# captured on: today
nginx: w 2 4711/4712 [001] 15304.186606:   1000 cpu-clock:ppp: \r
\tffffffff823f21ec unlock+0x1c ([kernel.kallsyms])\r
\t            125b size+0x5b (inlined)
\t            125b shop::total(int (*)())+0x5b (/srv/my app (deleted))
  shop.cc:12
\t           27304 start+0x84 (inlined)
\t               0 [unknown] ([unknown])

           split 18340 15305.444829:          3        page-faults:u:      7f7a8ac7b7ad _dl_start+0x3d (/lib/ld.so)
           split 18340 [000] 15305.444684: sched:sched_switch: prev_comm=split prev_pid=18340
           split 18340 [000] 15305.444685: PERF_RECORD_LOST lost 7
";

    #[test]
    fn each_event_is_a_profile_with_its_periods_and_stacks() {
        let all = Vec::from_iter(kinds(TEXT).iter().map(|kind| read(TEXT, kind).unwrap()));
        assert_eq!(Vec::from_iter(all.iter().map(|it| it.kind.name())), ["cpu", "page-faults", "sched:sched_switch"]);
        let expected = [
            "nginx: w 2;[unknown];start;shop::total(int (*)());size;unlock_[k] 1000\n",
            "split;_dl_start 3\n",
            "split;[unknown] 1\n",
        ];
        assert_eq!(Vec::from_iter(all.iter().map(folded::write)), expected);
        let inlined = Vec::from_iter(
            all[0].frames().filter(|it| it.is_inlined).map(|it| (&*it.name, it.binary.as_ref().unwrap().file_name())),
        );
        assert_eq!(inlined, [("size", "my app (deleted)")]);
        assert!(all[0].frames().any(|frame| (frame.file.as_deref(), frame.line) == (Some("shop.cc"), 12)));
        assert_eq!(all[0].stacks().next().unwrap().0.labels.get(labels::PROCESS_PID), Some("4711"));
        assert_eq!(all[0].notes, ["perf lost 7 records".into()]);
    }

    #[test]
    fn it_is_told_from_folded_stacks_and_a_stray_line_is_named() {
        assert!(is_one(TEXT) && is_one("sh\n\t125b main\n") && !is_one("main;a 10\nmain 5") && !is_one(""));
        let error = read("sh 1 2.5: cycles:\nWarning:\n", &ProfileKind::event("cycles")).unwrap_err();
        assert!(matches!(error, Error::Malformed(2)));
    }

    proptest! {
        #[test]
        fn any_command_and_names_read_back(samples in vec(("[a-z][a-z: 0-9]{0,8}[a-z0-9]", vec("[a-f<>(]{1,3}( [a-f]+)?", 1..4), 1..99u64), 1..9)) {
            let (mut text, mut expected) = (String::new(), String::new());
            for (command, names, period) in &samples {
                let frames: String = names.iter().rev().map(|name| format!("\t    12ab {name}+0x1f (/bin/a)\n")).collect();
                text += &format!("{command}  77 [003] 1.000001: {period:9} cycles:P: \n{frames}\n");
                expected += &format!("{command};{} {period}\n", names.join(";"));
            }
            let profile = read(&text, &kinds(&text)[0]).unwrap();
            prop_assert_eq!(folded::write(&profile), folded::write(&folded::read(expected.as_bytes()).unwrap()));
        }
    }
}
