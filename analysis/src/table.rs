//! perf's table: for each function, the share of stacks that hold it (Children) and that end in it (Self).

use crate::{describe_symbol, folded, header::Header, own::from_own_line};
use foldhash::{HashMap, HashSet};
use sojourn_model::{Frame, FrameKind, Labels, Profile, labels};
use std::{cmp::Reverse, fmt, str::FromStr};

/// What a row stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Column {
    Service,
    Pid,
    Command,
    Reason,
    Binary,
    Symbol,
    SourceFile,
    SourceLine,
}

/// With the key of `--sort` and the heading.
const COLUMNS: [(Column, &str, &str); 8] = [
    (Column::Service, "service", "Service"),
    (Column::Pid, "pid", "Pid"),
    (Column::Command, "comm", "Command"),
    (Column::Reason, "reason", "Reason"),
    (Column::Binary, "dso", "Shared Object"),
    (Column::Symbol, "symbol", "Symbol"),
    (Column::SourceFile, "srcfile", "Source File"),
    (Column::SourceLine, "srcline", "Source:Line"),
];

impl Column {
    pub fn key(self) -> &'static str {
        COLUMNS[self as usize].1
    }
}

impl FromStr for Column {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let found = COLUMNS.iter().find(|(_, key, _)| *key == if name == "sym" { "symbol" } else { name });
        found.map(|it| it.0).ok_or_else(|| format!("choose from {}", COLUMNS.map(|it| it.1).join(", ")))
    }
}

/// What no column asks for is left empty.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key<'a> {
    service: &'a str,
    pid: &'a str,
    command: &'a str,
    reason: &'a str,
    binary: &'a str,
    /// It also stands in for a line that isn't known.
    pub symbol: &'a str,
    pub is_kernel: bool,
    file: Option<&'a str>,
    line: u32,
}

#[derive(Clone, Copy, Default)]
pub struct Weights {
    pub children: u64,
    pub own: u64,
}

pub struct Table<'a> {
    profile: &'a Profile,
    /// What the header is of. If `profile` has only the program's own functions, this has all frames.
    whole: &'a Profile,
    columns: &'a [Column],
    with_children: bool,
    rows: Vec<(Key<'a>, Weights)>,
    /// The names of source files that lie in more than one folder.
    ambiguous: HashSet<&'a str>,
}

/// The part that all frames of a stack share.
fn owner_key<'a>(columns: &[Column], labels: &'a Labels) -> Key<'a> {
    let cell = |column, text: Option<&'a str>| if columns.contains(&column) { text.unwrap_or("-") } else { "" };
    Key {
        service: cell(Column::Service, labels.get(labels::SERVICE_NAME)),
        pid: cell(Column::Pid, labels.get(labels::PROCESS_PID)),
        command: cell(Column::Command, folded::command(labels)),
        reason: cell(Column::Reason, labels.get(labels::REASON).or(Some("cpu"))),
        ..Key::default()
    }
}

fn key<'a>(columns: &[Column], mut key: Key<'a>, frame: &'a Frame) -> Key<'a> {
    for column in columns {
        match column {
            Column::Service | Column::Pid | Column::Command | Column::Reason => {}
            Column::Binary => {
                // A runtime's function has only its source, which tells one `__init__` from another.
                let source = frame.file.as_deref().map(file_name);
                key.binary = frame.binary.as_ref().map(|binary| binary.file_name()).or(source).unwrap_or("-");
            }
            Column::SourceFile => key.file = frame.file.as_deref(),
            Column::SourceLine if frame.file.is_some() => (key.file, key.line) = (frame.file.as_deref(), frame.line),
            Column::Symbol | Column::SourceLine => {
                (key.symbol, key.is_kernel) = (&frame.name, frame.kind == FrameKind::Kernel)
            }
        }
    }
    key
}

pub(crate) fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or_default()
}

impl<'a> Table<'a> {
    pub fn new(profile: &'a Profile, columns: &'a [Column], with_children: bool) -> Self {
        let by_source = columns.iter().any(|column| matches!(column, Column::SourceLine | Column::SourceFile));
        let charged = |location| if by_source { from_own_line(location, |&id| profile.frame(id)) } else { location };
        // Each row has the last stack that counted in it. Numbers lead there, as comparing names for each frame is slow.
        let mut rows = Vec::<(Key, Weights, usize)>::new();
        let (mut owners, mut by_key, mut by_frame) = (HashMap::default(), HashMap::default(), HashMap::default());
        for (nth, (stack, value)) in (1..).zip(profile.stacks()) {
            let (owner, next) = (owner_key(columns, &stack.labels), owners.len());
            let number = *owners.entry(owner).or_insert(next);
            for (depth, &id) in profile.locations(&stack.frames).flat_map(charged).enumerate() {
                let place = *by_frame.entry((number, id)).or_insert_with(|| {
                    *by_key.entry(key(columns, owner, profile.frame(id))).or_insert_with_key(|&key| {
                        rows.push((key, Weights::default(), 0));
                        rows.len() - 1
                    })
                });
                let (_, row, last) = &mut rows[place];
                // A recursive function counts once for each stack.
                if std::mem::replace(last, nth) != nth {
                    row.children = row.children.saturating_add(value.weight);
                    row.own = row.own.saturating_add(if depth == 0 { value.weight } else { 0 });
                }
            }
        }
        let mut paths = HashMap::default();
        let files = rows.iter().filter_map(|(key, ..)| key.file);
        let ambiguous =
            files.filter(|&path| *paths.entry(file_name(path)).or_insert(path) != path).map(file_name).collect();
        let rank = |row: &Weights| if with_children { row.children } else { row.own };
        let mut rows: Vec<_> =
            rows.into_iter().map(|(key, row, _)| (key, row)).filter(|(_, row)| rank(row) > 0).collect();
        rows.sort_by_key(|&(key, row)| (Reverse(rank(&row)), row.own, key));
        Self { profile, whole: profile, columns, with_children, rows, ambiguous }
    }

    /// Of the program's own functions, ranked by Self. `own` is [`whole`, folded](crate::own::folded).
    pub fn of_own_functions(own: &'a Profile, whole: &'a Profile) -> Self {
        use Column::{Reason, Service, SourceFile, Symbol};
        let has_waits = whole.stacks().any(|(stack, _)| stack.labels.get(labels::REASON).is_some());
        let columns: &[_] =
            if has_waits { &[Service, Reason, Symbol, SourceFile] } else { &[Service, Symbol, SourceFile] };
        let mut table = Self { whole, ..Self::new(own, columns, true) };
        table.rows.sort_by_key(|&(_, row)| Reverse(row.own));
        table
    }

    pub fn columns(&self) -> &'a [Column] {
        self.columns
    }

    /// Without the rows below this share of the total, and those of other functions than `symbols` if there are any.
    pub fn narrowed(mut self, share: f64, symbols: &[String]) -> Self {
        let least = share * self.profile.total().weight as f64;
        self.rows.retain(|(key, row)| {
            (if self.with_children { row.children } else { row.own }) as f64 >= least
                && (symbols.is_empty() || symbols.iter().any(|symbol| symbol == key.symbol))
        });
        self
    }

    /// The heaviest first.
    pub fn rows(&self) -> &[(Key<'a>, Weights)] {
        &self.rows
    }

    /// A row's text for one of the table's columns. A symbol comes without its `[k]` or `[.]`.
    pub fn cell(&self, key: &Key<'_>, column: Column) -> String {
        let file = key.file.map(|path| if self.ambiguous.contains(file_name(path)) { path } else { file_name(path) });
        match column {
            Column::Service => key.service.into(),
            Column::Pid => key.pid.into(),
            Column::Command => key.command.into(),
            Column::Reason => key.reason.into(),
            Column::Binary => key.binary.into(),
            Column::Symbol => key.symbol.into(),
            Column::SourceFile => file.unwrap_or("-").into(),
            Column::SourceLine => file.map_or(format!("{}:?", key.symbol), |file| format!("{file}:{}", key.line)),
        }
    }
}

impl fmt::Display for Table<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        Header(self.whole).fmt(out)?;
        if !std::ptr::eq(self.whole, self.profile) {
            writeln!(
                out,
                "# Self has the library and kernel code that a function calls. --sort comm,dso,symbol shows that too."
            )?;
        }
        let total = self.profile.total().weight as f64;
        let share = |weight: u64| format!("{:.2}%", 100.0 * weight as f64 / total);
        let headings: Vec<String> = self.columns.iter().map(|&column| COLUMNS[column as usize].2.into()).collect();
        let mut lines = vec![("#", ["Children".into(), "Self".into()], headings)];
        for (key, weights) in &self.rows {
            let cell = |&column: &Column| match column {
                Column::Symbol => describe_symbol(key.symbol, key.is_kernel),
                _ => self.cell(key, column),
            };
            lines.push((" ", [share(weights.children), share(weights.own)], self.columns.iter().map(cell).collect()));
        }
        // One long name must not push the next column off the screen for all.
        let width = |at: usize| lines.iter().map(|line| line.2[at].chars().count()).max().unwrap_or(0).min(40);
        let widths: Vec<usize> = (0..self.columns.len()).map(width).collect();
        writeln!(out, "#")?;
        for (mark, shares, cells) in &lines {
            let shares = shares.iter().skip(usize::from(!self.with_children)).map(|share| format!("{share:>9}"));
            let cells = cells.iter().zip(&widths).map(|(cell, width)| format!("  {cell:width$}"));
            writeln!(out, "{mark}{}", shares.chain(cells).collect::<String>().trim_end())?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rows(stacks: &str, with_children: bool) -> Vec<String> {
        let profile = folded::read(stacks.as_bytes()).unwrap();
        let text = Table::new(&profile, &[Column::Symbol], with_children).to_string();
        text.lines()
            .filter(|line| !line.starts_with('#'))
            .map(|line| line.split_whitespace().collect::<Vec<_>>().join(" "))
            .collect()
    }

    #[test]
    fn children_include_callees_and_self_does_not() {
        let stacks = "main 10\nmain;handle;parse 60\nmain;handle;write_[k] 30";
        let expected = [
            "100.00% 10.00% [.] main",
            "90.00% 0.00% [.] handle",
            "60.00% 60.00% [.] parse",
            "30.00% 30.00% [k] write",
        ];
        assert_eq!(rows(stacks, true), expected);
        assert_eq!(rows(stacks, false), ["60.00% [.] parse", "30.00% [k] write", "10.00% [.] main"]);
    }

    #[test]
    fn recursion_counts_once() {
        assert_eq!(rows("walk;walk;walk 5", true), ["100.00% 100.00% [.] walk"]);
    }

    #[test]
    fn cut_and_lost_time_is_announced() {
        let profile = folded::read(b"[truncated];a 25\n[lost] 5\nmain 70").unwrap();
        let text = Table::new(&profile, &[Column::Symbol], true).to_string();
        assert!(
            text.contains("# 25.00% is in stacks that were cut") && text.contains("# 5.00% has lost its stack"),
            "{text}"
        );
    }

    #[test]
    fn inlined_library_code_is_charged_to_the_line_that_called_it() {
        let mut profile = Profile::new(sojourn_model::ProfileKind::Cpu);
        let frames = [("size", "/usr/include/c++/12/vector", 7), ("price", "a/shop.h", 12), ("main", "b/shop.h", 30)];
        let frames = frames.map(|(name, file, line)| {
            let place = Frame { file: Some(file.into()), line, ..Frame::named(name, FrameKind::User) };
            profile.intern(Frame { is_inlined: name != "main", ..place })
        });
        profile.add(Labels::default(), frames, sojourn_model::Value { samples: 4, weight: 4 });
        let text = Table::new(&profile, &[Column::SourceLine, Column::Symbol], true).to_string();
        assert!(
            text.ends_with("0.00%  b/shop.h:30  [.] main\n   100.00%  100.00%  a/shop.h:12  [.] price\n"),
            "{text}"
        );
        assert!(text.contains("# warning: too few samples to trust: a share may be off by 50 points"), "{text}");
        assert!(Table::new(&profile, &[Column::Symbol], false).to_string().ends_with("100.00%  [.] size\n"));
    }
}
