//! Data folders: the windows that they hold, and made-up history.

use super::{SECOND, Scene, Stacks};
use std::collections::BTreeSet;

impl Scene {
    /// The starts of the windows in the agent's folder `data`.
    pub fn stored_windows(&self) -> BTreeSet<u64> {
        self.windows_in("data")
    }

    /// The end of the newest.
    pub fn stored_until(&self) -> u64 {
        self.spans_in("data").map(|[_, end]| end).max().unwrap()
    }

    pub fn windows_in(&self, folder: &str) -> BTreeSet<u64> {
        self.spans_in(folder).map(|[start, _]| start).collect()
    }

    /// The CPU profile, or that of `flags`, of the one window in `data` that has this span.
    pub fn report_window(&self, [start, end]: [u64; 2], flags: &str) -> Stacks {
        let middle = start.midpoint(end) as f64 / SECOND;
        self.report(&format!("data --from {middle} --to {} {flags}", middle + 0.001))
    }

    /// The start and end of each window in Unix nanoseconds, in the order in which they were stored.
    pub fn spans_in(&self, folder: &str) -> impl Iterator<Item = [u64; 2]> + use<> {
        sojourn_exporters::store::windows(&self.path(folder)).unwrap().into_iter().map(|span| [span.start, span.end])
    }
}

/// Of version 1, whose windows are plain pprof files.
pub fn empty_store(scene: &Scene) {
    std::fs::create_dir_all(scene.path("data/windows")).unwrap();
    scene.write("data/store.json", r#"{"format_version": 1}"#);
}

/// When window 0 starts, in Unix seconds.
pub const FIRST_WINDOW: u64 = 1_700_000_000;

/// Of windows that last 10 s each.
pub fn cpu_file(nth: u64) -> String {
    let [start, end] = [nth, nth + 1].map(|nth| (FIRST_WINDOW + nth * 10) * 1_000_000_000);
    format!("data/windows/{start}-{end}.cpu.pb.gz")
}

/// Window `first` and the next, each with 26,000 stacks of its own.
pub fn crowded_store(scene: &Scene, first: u64) {
    empty_store(scene);
    for window in first..first + 2 {
        let name = |nth| format!("f{window}{nth} 1\n");
        scene.write("stacks", (0..26_000).map(name).collect::<String>());
        scene.run(&format!("sojourn report stacks --format pprof >{}", cpu_file(window))).ok();
    }
}
