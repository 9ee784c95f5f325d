//! perf's table: for each function, the share of stacks that hold it (Children) and that end in it (Self).

use crate::{
    describe_symbol, folded,
    header::Header,
    own::{OwnCode, from_own_line},
};
use foldhash::{HashMap, HashSet};
use hashbrown::{HashTable, hash_table::Entry};
use sojourn_model::{Frame, FrameId, FrameKind, Labels, Profile, labels};
use std::{borrow::Cow, cmp::Reverse, fmt, hash::BuildHasher, str::FromStr};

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

/// A file can have millions, so each keeps only the way to its key.
#[derive(Clone, Copy)]
struct Row {
    owner: u32,
    frame: FrameId,
    weights: Weights,
}

pub struct Table<'a> {
    profile: &'a Profile,
    columns: &'a [Column],
    with_children: bool,
    has_only_own_functions: bool,
    /// The parts of keys that come from a stack's labels.
    owners: Vec<Key<'a>>,
    rows: Vec<Row>,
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
        Self::build(profile, columns, with_children, None)
    }

    /// Of the program's own functions, ranked by Self.
    pub fn of_own_functions(profile: &'a Profile) -> Self {
        use Column::{Reason, Service, SourceFile, Symbol};
        let has_waits = profile.stacks().any(|(stack, _)| stack.labels.get(labels::REASON).is_some());
        let columns: &[_] =
            if has_waits { &[Service, Reason, Symbol, SourceFile] } else { &[Service, Symbol, SourceFile] };
        Self::build(profile, columns, true, Some(OwnCode::new(profile)))
    }

    fn build(profile: &'a Profile, columns: &'a [Column], with_children: bool, own: Option<OwnCode<'_>>) -> Self {
        let (owners, rows, ambiguous) = Default::default();
        let mut table =
            Self { profile, columns, with_children, has_only_own_functions: own.is_some(), owners, rows, ambiguous };
        table.add_up(own.as_ref());
        let mut paths = HashMap::default();
        let files = table.rows().filter_map(|(key, _)| key.file);
        table.ambiguous =
            files.filter(|&path| *paths.entry(file_name(path)).or_insert(path) != path).map(file_name).collect();
        let mut rows = std::mem::take(&mut table.rows);
        let rank = |row: &Row| if with_children { row.weights.children } else { row.weights.own };
        let order =
            |row: &Row| (Reverse(if own.is_some() { row.weights.own } else { 0 }), Reverse(rank(row)), row.weights.own);
        rows.retain(|row| rank(row) > 0);
        rows.sort_unstable_by(|a, b| order(a).cmp(&order(b)).then_with(|| table.key(a).cmp(&table.key(b))));
        Self { rows, ..table }
    }

    fn key(&self, row: &Row) -> Key<'a> {
        key(self.columns, self.owners[row.owner as usize], self.profile.frame(row.frame))
    }

    fn add_up(&mut self, own: Option<&OwnCode<'_>>) {
        let profile = self.profile;
        let by_source = self.columns.iter().any(|column| matches!(column, Column::SourceLine | Column::SourceFile));
        let (mut owners, mut by_key, hasher) =
            (HashMap::default(), HashTable::<u32>::new(), foldhash::fast::RandomState::default());
        // Comparing names is slow, so each frame remembers its last owner and row. Each row has its last stack.
        let (mut last_rows, mut last_stacks) = (vec![(u32::MAX, 0); profile.frames().len()], Vec::new());
        for (nth, (stack, value)) in (1u32..).zip(profile.stacks()) {
            let owner = *owners.entry(owner_key(self.columns, &stack.labels)).or_insert_with_key(|&key| {
                self.owners.push(key);
                self.owners.len() as u32 - 1
            });
            let frames = own.map_or(Cow::Borrowed(&*stack.frames), |own| own.fold(stack).into());
            let charged = profile
                .locations(&frames)
                .flat_map(|at| if by_source { from_own_line(at, |&id| profile.frame(id)) } else { at });
            for (depth, &frame) in charged.enumerate() {
                if last_rows[frame.index()].0 != owner {
                    let row = Row { owner, frame, weights: Weights::default() };
                    let (key, key_at) = (self.key(&row), |&at: &u32| self.key(&self.rows[at as usize]));
                    let place = match by_key.entry(
                        hasher.hash_one(key),
                        |at| key_at(at) == key,
                        |at| hasher.hash_one(key_at(at)),
                    ) {
                        Entry::Occupied(known) => *known.get(),
                        Entry::Vacant(new) => {
                            self.rows.push(row);
                            last_stacks.push(0);
                            *new.insert(self.rows.len() as u32 - 1).get()
                        }
                    };
                    last_rows[frame.index()] = (owner, place);
                }
                let place = last_rows[frame.index()].1 as usize;
                // A recursive function counts once for each stack.
                if std::mem::replace(&mut last_stacks[place], nth) != nth {
                    let row = &mut self.rows[place].weights;
                    row.children = row.children.saturating_add(value.weight);
                    row.own = row.own.saturating_add(if depth == 0 { value.weight } else { 0 });
                }
            }
        }
    }

    pub fn columns(&self) -> &'a [Column] {
        self.columns
    }

    /// Without the rows below this share of the total, and those of other functions than `symbols` if there are any.
    pub fn narrowed(mut self, share: f64, symbols: &[String]) -> Self {
        let least = share * self.profile.total().weight as f64;
        let mut rows = std::mem::take(&mut self.rows);
        rows.retain(|row| {
            (if self.with_children { row.weights.children } else { row.weights.own }) as f64 >= least
                && (symbols.is_empty() || symbols.iter().any(|symbol| symbol == self.key(row).symbol))
        });
        Self { rows, ..self }
    }

    /// The heaviest first.
    pub fn rows(&self) -> impl Iterator<Item = (Key<'a>, Weights)> {
        self.rows.iter().map(|row| (self.key(row), row.weights))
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
        Header(self.profile).fmt(out)?;
        if self.has_only_own_functions && !self.profile.is_empty() {
            writeln!(
                out,
                "# Self includes the library and kernel code that a function calls. --children lists those frames too."
            )?;
        }
        let total = self.profile.total().weight as f64;
        let share = |weight: u64| format!("{:.2}%", 100.0 * weight as f64 / total);
        let headings = self.columns.iter().map(|&column| COLUMNS[column as usize].2.to_owned());
        let cells = |key: Key<'_>| {
            let cell = |&column: &Column| match column {
                Column::Symbol => describe_symbol(key.symbol, key.is_kernel),
                _ => self.cell(&key, column),
            };
            Vec::from_iter(self.columns.iter().map(cell))
        };
        // One long name must not push the next column off the screen for all.
        let mut widths: Vec<_> = headings.clone().map(|heading| heading.len()).collect();
        for (key, _) in self.rows() {
            widths
                .iter_mut()
                .zip(cells(key))
                .for_each(|(width, cell)| *width = cell.chars().count().min(40).max(*width));
        }
        writeln!(out, "#")?;
        let rows = self.rows().map(|(key, weights)| (" ", [share(weights.children), share(weights.own)], cells(key)));
        for (mark, shares, cells) in
            [("#", ["Children".into(), "Self".into()], headings.collect())].into_iter().chain(rows)
        {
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
            text.contains("# 25.00% of the total is in stacks that couldn't be unwound")
                && text.contains("# 5.00% of the total has no stack"),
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
        assert!(
            text.contains("# warning: too few samples to trust: a share may be off by 50 percentage points"),
            "{text}"
        );
        assert!(Table::new(&profile, &[Column::Symbol], false).to_string().ends_with("100.00%  [.] size\n"));
    }
}
