//! Real programs with known call chains, one for each way in which stacks and names are hard to get.

mod builds;
mod go;
mod harmless;
mod i386;
mod landings;
mod lives;
mod moved;
mod names;
mod split_dwarf;

use crate::support::*;

impl Scene {
    fn profile(&self, command: &str) -> Stacks {
        self.run(&format!("sojourn record -F 999 --signals cpu -- {command}")).ok();
        self.cpu()
    }

    #[track_caller]
    fn assert_chain(&self, command: &str, chain: &str) {
        println!("{command}");
        self.profile(command).assert_share(chain, NEARLY_ALL);
    }

    /// The share of the last recording's samples whose walk ended so.
    fn share_ending(&self, end: &str) -> f64 {
        let ends = self.manifest()["stacks"]["cpu"].as_object().unwrap().clone();
        let count = |count: &serde_json::Value| count.as_f64().unwrap();
        ends.get(end).map_or(0.0, count) / ends.values().map(count).sum::<f64>()
    }

    /// Checks, as `go tool pprof` reads the last recording, that each function is at the line that is marked for it.
    fn assert_lines(&self, source: &str, prefix: &str, functions: &[&str]) {
        let path = workload(source);
        let text = std::fs::read_to_string(&path).unwrap();
        let top = self.run("go tool pprof -top -cum -lines -symbolize=none sojourn.data/cpu.pb.gz").ok().stdout;
        for function in functions {
            let line = 1 + text.lines().position(|line| line.ends_with(&format!("// in {function}"))).unwrap();
            let place = format!("{prefix}{function} {}:{line}", path.display());
            let row = top.lines().find(|row| row.trim_end_matches(" (inline)").ends_with(&place));
            let share = row.unwrap_or_else(|| panic!("no {place} in\n{top}")).split_whitespace().nth(4).unwrap();
            assert!(share.trim_end_matches('%').parse::<f64>().unwrap() >= 95.0, "{top}");
        }
    }

    /// `inlined.c` with its own name for the outer function.
    fn build_named(&self, name: &str, flags: &str) {
        self.build("cc", "inlined.c", name, &format!("-DOUTER=in_{name} {flags}"));
    }
}
