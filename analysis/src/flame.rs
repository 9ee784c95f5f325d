//! Flame graphs as SVG.

use crate::{describe_span, describe_weight, diff::Comparison, folded};
use inferno::flamegraph::{self, Options, Palette, color::MultiPalette};
use sojourn_model::{Profile, ProfileKind};
use std::{collections::BTreeMap, fmt::Display, io};

const EMPTY: &str =
    r#"<svg xmlns="http://www.w3.org/2000/svg" width="1200" height="60"><text x="20" y="35">No samples</text></svg>"#;

/// inferno reads a line that starts with `# ` as a comment, and one that ends in two numbers as a difference.
fn line(stack: &str, weight: impl Display) -> String {
    const NO_BREAK: &str = "\u{a0}";
    let stack = match stack.trim().rsplit_once(' ') {
        Some((before, last)) if last.chars().all(|c| c.is_ascii_digit() || c == '.') => [before, last].join(NO_BREAK),
        _ => stack.trim().into(),
    };
    format!("{}{stack} {weight}", if stack.starts_with('#') { "\u{200b}" } else { "" })
}

pub fn flame_graph(profile: &Profile) -> io::Result<Vec<u8>> {
    let total = profile.total().weight;
    if total == 0 {
        return Ok(EMPTY.into());
    }
    if total > i64::MAX as u64 / 1000 {
        return Err(io::Error::other("the weights add up to more than a flame graph can draw"));
    }
    let mut options = Options::default();
    let what = match &profile.kind {
        ProfileKind::Cpu => "On-CPU time",
        ProfileKind::OffCpu => "Off-CPU time",
        ProfileKind::Wall | ProfileKind::Ledger => "Wall time",
        ProfileKind::Wakeups => "Blocked time, by waker",
        ProfileKind::Tail => "The slowest waits and system calls",
        ProfileKind::Tasks => "Waiting tasks",
        ProfileKind::Heap => "Live heap",
        ProfileKind::Alloc => "Allocated",
        ProfileKind::Growth => "Growth of resident memory",
        ProfileKind::Resident => "Resident memory",
        ProfileKind::Leaks | ProfileKind::OomKills | ProfileKind::Event(_) | ProfileKind::Foreign => {
            &profile.measure.name
        }
    };
    options.title = format!("{what}: {}", describe_weight(total, &profile.measure));
    let remarks: Vec<String> =
        describe_span(profile.span).into_iter().chain(profile.notes.iter().map(ToString::to_string)).collect();
    options.subtitle = (!remarks.is_empty()).then(|| remarks.join("; "));
    (options.factor, options.count_name) = match total {
        1_000_000.. if profile.measure.is_time() => (1e-3, "µs".into()),
        _ => ((profile.measure.plain_unit().1 as f64).recip(), profile.measure.plain_unit().0.into()),
    };
    // This palette shows the kernel in orange, and C++ and Rust in yellow.
    options.colors = Palette::Multi(MultiPalette::Java);
    let least = (total as f64 * options.min_width / 100.0) as u64;
    let stacks = Vec::from_iter(folded::fold(profile));
    draw(options, without_narrow_frames(&stacks, least).iter().map(|(stack, &weight)| line(stack, weight)).collect())
}

/// Ends each of the sorted stacks at its first frame that weighs less than `least`. inferno draws no such frame, but
/// would first keep them all in memory.
fn without_narrow_frames(stacks: &[(String, u64)], least: u64) -> BTreeMap<&str, u64> {
    let mut sums = vec![0];
    sums.extend(stacks.iter().scan(0, |sum, (_, weight)| {
        *sum += weight;
        Some(*sum)
    }));
    let sum_before = |bound: String| sums[stacks.partition_point(|(stack, _)| *stack < bound)];
    // Those below a frame start with its path and `;`. It may also be a stack itself.
    let weight = |path: &str| {
        sum_before(format!("{path}<")) - sum_before(format!("{path};")) + sum_before(format!("{path}\0"))
            - sum_before(path.into())
    };
    let mut kept = BTreeMap::new();
    for (stack, its) in stacks {
        let narrow = stack.match_indices(';').map(|(at, _)| &stack[..at]).find(|path| weight(path) < least);
        *kept.entry(narrow.unwrap_or(stack)).or_default() += its;
    }
    kept
}

/// Frames are as wide as they are after, red if their own time grew, and blue if it shrank. `runs` are those that were
/// compared.
pub fn differential_flame_graph(comparison: &Comparison, runs: [&[Profile]; 2]) -> io::Result<Vec<u8>> {
    // Weights must be whole numbers, and may be far below 1 for each unit of work.
    const STEPS: f64 = 1e9;
    let step = comparison.total.before.max(comparison.total.after) / STEPS;
    let mut stacks = BTreeMap::<String, [f64; 2]>::new();
    for (side, runs) in runs.into_iter().enumerate() {
        for (profile, divisor) in runs.iter().zip(&comparison.divisors[side]) {
            // The two sides' threads needn't have the same names.
            let mut bare = profile.emptied();
            bare.merge_with(profile, |_| Some(Default::default()));
            for (stack, weight) in folded::fold(&bare) {
                stacks.entry(stack).or_default()[side] += weight as f64 / divisor / runs.len() as f64 / step;
            }
        }
    }
    let mut options = Options::default();
    options.title = format!("{} per {}: {}", comparison.measure, comparison.per, comparison.total.describe());
    let legend = "Widths show the second profile, so removed functions are absent. Red frames grew and blue ones \
         shrank, possibly by noise";
    options.subtitle = Some([&[legend.into()], &comparison.notes[..]].concat().join("; "));
    (options.factor, options.count_name) = (step, comparison.unit.to_string());
    draw(
        options,
        stacks.iter().map(|(stack, [before, after])| line(stack, format!("{before:.0} {after:.0}"))).collect(),
    )
}

fn draw(mut options: Options<'_>, lines: Vec<String>) -> io::Result<Vec<u8>> {
    options.deterministic = true;
    options.text_truncate_direction = flamegraph::TextTruncateDirection::Right;
    let mut svg = Vec::new();
    flamegraph::from_lines(&mut options, lines.iter().map(String::as_str), &mut svg)?;
    Ok(svg)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_lies_below_a_narrow_frame_is_left_out() {
        let stacks = [("a", 3), ("a b;c;d", 4), ("a;b", 4), ("a;b;c;d", 1), ("a;b;c;e", 2), ("a;x;y", 1)];
        let stacks = stacks.map(|(stack, weight)| (stack.to_owned(), weight));
        let expected = [("a", 3), ("a b", 4), ("a;b", 4), ("a;b;c", 3), ("a;x", 1)];
        assert_eq!(without_narrow_frames(&stacks, 5), expected.into());
    }

    #[test]
    fn hostile_names_stay_text_and_keep_their_time() {
        let mut profile = folded::read(b"# a;<script>x</script> 30\nmain;worker 7 70\n").unwrap();
        profile.notes.push("<b>".into());
        let svg = String::from_utf8(flame_graph(&profile).unwrap()).unwrap();
        assert!(!svg.contains("<script>x") && !svg.contains("<b>"));
        assert!(svg.contains("&lt;script&gt;x&lt;/script&gt; (30 samples, 30.00%)"));
        assert!(svg.contains("worker\u{a0}7 (70 samples, 70.00%)"));
    }
}
