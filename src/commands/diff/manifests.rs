//! Differences between two sides' recordings that could pass for a change in the program.

use crate::commands::target::THE_COMMAND;
use serde_json::Value;
use sojourn_model::{Loss, text};
use std::collections::{BTreeMap, BTreeSet};

/// A frequency isn't among them, as time is compared and not samples.
const FACTS: [(&str, &str); 5] = [
    ("cpu", "the CPUs"),
    ("kernel", "the kernels"),
    ("unwinding", "the ways of unwinding"),
    ("events", "the events, which have costs of their own,"),
    ("command", "the commands"),
];

/// Less than this is within the ticks' rounding.
const NOTABLE_STEAL: f64 = 0.03;

pub fn is_of_command(manifest: &Value) -> bool {
    manifest["target"] == THE_COMMAND
}

fn quoted(values: &BTreeSet<String>) -> String {
    text::clean(values.iter().cloned().collect::<Vec<_>>().join(" and ").as_bytes(), text::MAX_LABEL).to_string()
}

/// For each path of a shared library, its builds. That the program itself was rebuilt is the point.
fn libraries(side: &[Value]) -> BTreeMap<&str, BTreeSet<String>> {
    let mut found = BTreeMap::<_, BTreeSet<_>>::new();
    for binary in side.iter().filter_map(|manifest| manifest["build_ids"].as_array()).flatten() {
        if let Some(path) = binary["path"].as_str().filter(|path| path.contains(".so")) {
            found.entry(path).or_default().insert(binary["htlhash"].to_string());
        }
    }
    found
}

/// `sides` has the manifest of each run that has one.
pub fn warnings(sides: &[Vec<Value>; 2]) -> Vec<String> {
    let mut warnings = Vec::new();
    if sides.iter().all(|side| !side.is_empty()) {
        for (key, what) in FACTS {
            let [before, after] = sides.each_ref().map(|side| side.iter().map(|it| it[key].to_string()).collect());
            if before != after {
                warnings.push(format!("{what} differ: {} before, {} after", quoted(&before), quoted(&after)));
            }
        }
        if is_of_command(&sides[0][0]) != is_of_command(&sides[1][0]) {
            warnings.push("one side is of a whole command, and the other of a stretch of time; give --count".into());
        }
        let [before, after] = sides.each_ref().map(|side| libraries(side));
        let changed = before.iter().filter(|(path, builds)| after.get(*path).is_some_and(|theirs| theirs != *builds));
        let changed: BTreeSet<_> = changed.map(|(path, _)| path.to_string()).collect();
        warnings
            .extend((!changed.is_empty()).then(|| format!("libraries differ in their builds: {}", quoted(&changed))));
    }
    for (name, side) in ["before", "after"].into_iter().zip(sides) {
        for loss in [Loss::CpuSample, Loss::EventSample, Loss::Throttled, Loss::WaitStack, Loss::WindowFull] {
            let count = side.iter().filter_map(|it| it["lost"][loss.name()].as_u64()).fold(0, u64::saturating_add);
            warnings.extend((count > 0).then(|| format!("data was lost {name}: {} {count}", loss.name())));
        }
        let stolen = side.iter().filter_map(|manifest| manifest["stolen_share"].as_f64()).fold(0.0, f64::max);
        if stolen >= NOTABLE_STEAL {
            let percent = 100.0 * stolen;
            warnings
                .push(format!("the hypervisor took {percent:.0}% of the CPU time {name}, and samples include that"));
        }
        let observed = side.iter().filter_map(|manifest| manifest["observed"].as_object()).flatten();
        if observed.filter_map(|(_, share)| share.as_f64()).any(|share| share < 1.0) {
            warnings.push(format!("signals were thinned and scaled {name}, to keep the budget"));
        }
    }
    warnings
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn only_what_could_pass_for_a_change_is_named() {
        let manifest = |kernel, hash, period, lost| {
            let binaries = ["/app", "/libc.so.6"].map(|path| json!({"path": path, "htlhash": hash}));
            vec![json!({"kernel": kernel, "build_ids": binaries, "period_nanos": period, "lost": {"throttled": lost}})]
        };
        assert_eq!(warnings(&[manifest("6.1", "a", 1, 0), manifest("6.1", "a", 2, 0)]), [""; 0]);
        let expected = [
            r#"the kernels differ: "6.1" before, "6.12" after"#,
            "libraries differ in their builds: /libc.so.6",
            "data was lost after: throttled 3",
        ];
        assert_eq!(warnings(&[manifest("6.1", "a", 1, 0), manifest("6.12", "b", 1, 3)]), expected);
        let stolen = [0.01, 0.08].map(|share| vec![json!({"stolen_share": share})]);
        assert_eq!(warnings(&stolen), ["the hypervisor took 8% of the CPU time after, and samples include that"]);
    }
}
