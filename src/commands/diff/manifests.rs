//! Differences between two sides' recordings that could pass for a change in the program.

use crate::commands::target::THE_COMMAND;
use serde::Deserialize;
use serde_json::Value;
use sojourn_model::{Loss, Losses, text};
use std::collections::{BTreeMap, BTreeSet};

/// A frequency isn't among them, as time is compared and not samples.
const FACTS: [(&str, &str); 5] = [
    ("cpu", "the CPUs"),
    ("kernel", "the kernels"),
    ("unwinding", "the unwinding methods"),
    ("events", "the recorded events, which add their own overhead,"),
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
            warnings.push(
                "one side recorded a whole command and the other a period of time; pass --count to compare \
                 them per unit of work"
                    .into(),
            );
        }
        let [before, after] = sides.each_ref().map(|side| libraries(side));
        let changed = before.iter().filter(|(path, builds)| after.get(*path).is_some_and(|theirs| theirs != *builds));
        let changed: BTreeSet<_> = changed.map(|(path, _)| path.to_string()).collect();
        warnings
            .extend((!changed.is_empty()).then(|| format!("libraries differ in their builds: {}", quoted(&changed))));
    }
    for (name, side) in ["before", "after"].into_iter().zip(sides) {
        let counts = Vec::from_iter(side.iter().filter_map(|manifest| Losses::deserialize(manifest).ok()));
        for loss in [Loss::CpuSample, Loss::EventSample, Loss::Throttled, Loss::WaitStack, Loss::WindowFull] {
            let worst = counts.iter().max_by_key(|run| run.count(loss)).and_then(|run| run.explain(loss));
            warnings.extend(worst.map(|lost| format!("a recording of the \"{name}\" side lost data: {lost}")));
        }
        let stolen = side.iter().filter_map(|manifest| manifest["stolen_share"].as_f64()).fold(0.0, f64::max);
        if stolen >= NOTABLE_STEAL {
            let percent = 100.0 * stolen;
            warnings.push(format!(
                "the hypervisor stole {percent:.0}% of the CPU time on the \"{name}\" side, which inflates its samples"
            ));
        }
        let observed = side.iter().filter_map(|manifest| manifest["observed"].as_object()).flatten();
        if observed.filter_map(|(_, share)| share.as_f64()).any(|share| share < 1.0) {
            warnings.push(format!(
                "some signals of the \"{name}\" side were observed only part of the time, so their values are estimates"
            ));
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
            "a recording of the \"after\" side lost data: 3 times the kernel throttled sampling (throttled); samples \
             are missing, so the total is too low; lower -F",
        ];
        assert_eq!(warnings(&[manifest("6.1", "a", 1, 0), manifest("6.12", "b", 1, 3)]), expected);
        let stolen = [0.01, 0.08].map(|share| vec![json!({"stolen_share": share})]);
        assert_eq!(
            warnings(&stolen),
            ["the hypervisor stole 8% of the CPU time on the \"after\" side, which inflates its samples"]
        );
    }
}
