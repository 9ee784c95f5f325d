//! Data folders: the windows that they hold, and made-up history.

use super::Scene;
use std::collections::BTreeSet;

/// The start and end of a window in Unix nanoseconds, from the name or path of one of its files.
pub fn window_of(file: &str) -> Option<[u64; 2]> {
    let (start, end) = file.rsplit('/').next()?.split_once('.')?.0.split_once('-')?;
    Some([start.parse().ok()?, end.parse().ok()?])
}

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

    fn spans_in(&self, folder: &str) -> impl Iterator<Item = [u64; 2]> + use<> {
        let files = self.path(folder).join("windows").read_dir().into_iter().flatten();
        files.filter_map(|file| window_of(file.unwrap().file_name().to_str()?))
    }
}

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
