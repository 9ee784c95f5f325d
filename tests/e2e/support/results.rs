//! Reads the product's output as a user's script would, with none of the product's code.

/// The share of samples that must show a program's chain. The rest is its start and its exit.
pub const NEARLY_ALL: std::ops::RangeFrom<f64> = 0.99..;

#[track_caller]
pub fn assert_near(what: &str, measured: f64, expected: f64, tolerance: f64) {
    println!("{what}: {measured}, expected {expected}");
    assert!(
        (measured - expected).abs() <= expected * tolerance,
        "{what} is {measured}, not within {tolerance} of {expected}"
    );
}

/// The output of a script that starts each part of it with a line `=== NAME`.
pub struct Parts(pub String);

impl Parts {
    pub fn has(&self, name: &str) -> bool {
        self.0.contains(&format!("=== {name}\n"))
    }

    pub fn part(&self, name: &str) -> String {
        self.0.split(&format!("=== {name}\n")).nth(1).unwrap().split("\n=== ").next().unwrap().to_owned()
    }
}

/// Folded stacks.
#[derive(Debug)]
pub struct Stacks(pub Vec<(String, f64)>);

impl Stacks {
    pub fn parse(text: &str) -> Self {
        let split =
            |line: &str| line.rsplit_once(' ').map(|(stack, weight)| (stack.to_owned(), weight.parse().unwrap()));
        Self(text.lines().map(|line| split(line).unwrap()).collect())
    }

    pub fn total(&self) -> f64 {
        self.0.iter().map(|line| line.1).sum()
    }

    /// Those of the threads with this name.
    pub fn of(&self, thread: &str) -> Self {
        Self(self.0.iter().filter(|line| line.0.starts_with(&format!("{thread};"))).cloned().collect())
    }

    /// The weight of stacks that have these frames in a row. `*` stands for any run of frames.
    pub fn under(&self, chain: &str) -> f64 {
        let holds = |stack: &str| {
            let stack = format!(";{stack};");
            let after = |rest: &str, part: &str| rest.find(&format!(";{part};")).map(|at| at + 1 + part.len());
            chain.split(";*;").try_fold(&*stack, |rest, part| Some(&rest[after(rest, part)?..])).is_some()
        };
        self.0.iter().filter(|line| holds(&line.0)).map(|line| line.1).sum()
    }

    #[track_caller]
    pub fn assert_share(&self, chain: &str, expected: impl std::ops::RangeBounds<f64> + std::fmt::Debug) {
        let share = self.under(chain) / self.total();
        println!("{:.60}: {share:.4} of {}", chain, self.total());
        let mut heaviest = self.0.clone();
        heaviest.sort_by(|a, b| b.1.total_cmp(&a.1));
        let lines: String =
            heaviest.iter().take(12).map(|(stack, weight)| format!("\n{weight} {stack:.1500}")).collect();
        assert!(expected.contains(&share), "{chain} has {share}, not {expected:?}. The heaviest stacks:{lines}");
    }
}

/// Prometheus's text format.
pub struct Metrics(pub String);

impl Metrics {
    /// The series of `name` that have all of the comma-separated `labels`.
    pub fn series<'a>(&'a self, name: &'a str, labels: &'a str) -> impl Iterator<Item = (&'a str, f64)> {
        self.0.lines().filter_map(move |line| {
            let (series, value) =
                line.strip_prefix(name).filter(|rest| rest.starts_with(['{', ' ']))?.rsplit_once(' ')?;
            labels.split(',').all(|label| series.contains(label)).then(|| (series, value.parse().unwrap()))
        })
    }

    /// It fails if there is no such series.
    #[track_caller]
    pub fn sum(&self, name: &str, labels: &str) -> f64 {
        assert!(self.series(name, labels).next().is_some(), "there is no series {name} with {labels}");
        self.sum_or_zero(name, labels)
    }

    /// For series that are yet to appear, or that should be absent.
    pub fn sum_or_zero(&self, name: &str, labels: &str) -> f64 {
        self.series(name, labels).map(|series| series.1).sum()
    }

    pub fn calls_or_zero(&self, labels: &str) -> f64 {
        self.sum_or_zero("sojourn_syscall_duration_seconds_count", labels)
    }

    #[track_caller]
    pub fn calls(&self, labels: &str) -> f64 {
        self.sum("sojourn_syscall_duration_seconds_count", labels)
    }
}
