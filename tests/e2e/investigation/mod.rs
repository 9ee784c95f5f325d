//! From a symptom to its line, and from a fix to its proof.

mod annotate;
mod diff;
mod files;
mod guide;
mod report;
mod top;

use crate::support::*;

/// With its source in the scene, where a test may change it.
fn with_source(name: &str, flags: &str) -> Scene {
    let scene = Scene::new();
    let [source, header] = [&format!("{name}.c"), "common.h"].map(workload);
    scene.run(&format!("cp '{}' '{}' .", source.display(), header.display())).ok();
    scene.run(&format!("cc -O2 -g -pthread {flags} -o {name} {name}.c")).ok();
    scene
}

/// The first row that holds `words`.
#[track_caller]
fn row<'a>(text: &'a str, words: &str) -> &'a str {
    let found = text.lines().find(|line| !line.starts_with('#') && line.contains(words));
    found.unwrap_or_else(|| panic!("no row has {words:?}:\n{text}"))
}

/// The percentages in that row.
#[track_caller]
fn shares(text: &str, words: &str) -> Vec<f64> {
    row(text, words).split_whitespace().filter_map(|word| word.strip_suffix('%')?.parse().ok()).collect()
}

/// As `file:line`, of the first line that holds `words`.
fn line_of(scene: &Scene, file: &str, words: &str) -> String {
    format!("{file}:{}", 1 + scene.read(file).lines().position(|line| line.contains(words)).unwrap())
}
