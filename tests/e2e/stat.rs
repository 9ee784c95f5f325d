//! `sojourn stat`, beside perf and on programs whose counts are known.

use crate::support::*;
use rustix::process::Signal;
use serde_json::Value;
use std::fs;

/// The word that `tally` writes.
pub const WATCHED: &str = "mem:0x10000000/8:w";
const CALLS: &str = "syscalls:sys_enter_getppid";

/// A result in JSON.
struct Counts(Value);

impl Counts {
    fn of(scene: &Scene, line: &str) -> Self {
        scene.run(line).ok();
        Self::read(scene)
    }

    fn read(scene: &Scene) -> Self {
        let text = scene.read("counts");
        println!("{text}");
        Self(serde_json::from_str(&text).unwrap())
    }

    #[track_caller]
    fn row(&self, event: &str) -> &Value {
        self.0["events"].as_array().unwrap().iter().find(|row| row["event"] == event).unwrap()
    }

    #[track_caller]
    fn value(&self, event: &str) -> f64 {
        self.row(event)["value"].as_f64().unwrap()
    }

    #[track_caller]
    fn at(&self, pointer: &str) -> f64 {
        self.0.pointer(pointer).unwrap().as_f64().unwrap()
    }

    fn seconds(&self, parts: &[&str]) -> f64 {
        parts.iter().map(|part| self.at(&format!("/ledger/{part}/value"))).sum()
    }
}

const STAT: &str = "sojourn stat --json -o counts";
const BARE: &str = "sojourn stat --json -o counts --no-ledger";

pub fn has_pmu(scene: &Scene) -> bool {
    Counts::of(scene, &format!("{BARE} -e instructions:u true")).row("instructions:u")["status"] == "counted"
}

/// Runs `line` where sysfs describes these PMUs, whose files are `PATH=CONTENT`. Their type is that of software events,
/// so the kernel really counts: 2 is page faults, 5 minor ones and 6 major ones.
fn with_pmus(scene: &Scene, pmus: &[(&str, &str)], line: &str) -> String {
    for (pmu, files) in pmus {
        for file in files.split(' ').chain(["type=1", "format/event=config:0-1,2-7"]) {
            let (path, content) = file.split_once('=').unwrap();
            let path = scene.path(&format!("pmus/{pmu}/{path}"));
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{content}\n")).unwrap();
        }
    }
    scene.write("inside", format!("mount --bind pmus /sys/bus/event_source/devices && exec {line}"));
    "unshare --mount sh inside".into()
}

/// The same with two kinds of core, and a `table.json` that gives each its own code for `pages.touched`.
///
/// The first of [`two_cpus`] is the small kind.
pub fn on_hybrid_cpu(scene: &Scene, line: &str) -> Option<String> {
    let entry = |unit, code| format!(r#"{{"EventName": "PAGES.TOUCHED", "EventCode": "{code}", "Unit": "{unit}"}}"#);
    scene.write("table.json", format!("[{}, {}]", entry("cpu_atom", "0x5"), entry("cpu_core", "0x2")));
    let [small, _] = two_cpus()?;
    let others: Vec<_> = (0..1024).filter(|&cpu| cpu != small).map(|cpu| cpu.to_string()).collect();
    let [atom, core] = [small.to_string(), others.join(",")].map(|cpus| format!("cpus={cpus}"));
    Some(with_pmus(scene, &[("cpu_atom", &atom), ("cpu_core", &core)], line))
}

/// `perf stat`, which mounts tracefs where that is missing.
fn perf(arguments: &str) -> String {
    format!("unshare --mount env LC_ALL=C perf stat -x ';' -o perf {arguments}")
}

/// Each of perf's counts, in the order of its events.
fn perfs_counts(scene: &Scene) -> Vec<f64> {
    let text = scene.read("perf");
    let rows = text.lines().filter(|line| !line.starts_with(['#', ';']) && !line.is_empty());
    rows.map(|line| line.split(';').next().unwrap().parse().unwrap_or_else(|_| panic!("{text}"))).collect()
}

#[test]
fn a_commands_counts_are_perfs_and_the_known_ones() {
    needs!("root", "perf");
    let scene = Scene::with(&["tally"]);
    let events = ["page-faults", "minor-faults:u", CALLS, &format!("{WATCHED}:u")];
    // Some versions of perf take a breakpoint's slash for that of a PMU, and so no event after it.
    let arguments = format!(
        "-r 3 -e '{{{},{}}},{},{}' -- sh -c 'tally 4000; tally 1000'",
        events[0], events[1], events[2], events[3]
    );
    let ours = Counts::of(&scene, &format!("{BARE} {arguments}"));
    scene.run(&perf(&arguments)).ok();
    let theirs = perfs_counts(&scene);
    assert_eq!(theirs.len(), events.len());
    events.iter().zip(theirs).for_each(|(event, count)| assert_near(event, ours.value(event), count, 0.02));
    for exact in &events[2..] {
        // The shell asks for its parent too.
        assert!((5000.0..=5002.0).contains(&ours.value(exact)) && ours.row(exact)["deviation"] == 0.0, "{exact}");
    }
}

#[test]
fn counts_of_the_very_same_run_are_perfs() {
    needs!("root", "perf");
    let scene = Scene::with(&["tally", "sleeper", "split"]);
    scene.run("mkfifo done").ok();
    let target = scene.start_behind_gate("tally 3000; sleeper 100 500; split 2; echo >done; read -r <&3");
    let events = ["task-clock", "context-switches", "cpu-migrations", "page-faults"];
    let arguments = format!("-e {} -p {}", events.join(","), target.pid());
    let inner = perf(&format!("{arguments} -- sh -c 'echo >gate; cat done; sleep 0.1'"));
    let ours = Counts::of(&scene, &format!("{STAT} {arguments} -- {inner}"));
    let theirs = perfs_counts(&scene);
    assert_eq!(theirs.len(), events.len());
    for (event, count) in events.iter().zip(theirs) {
        // On a busy machine the shell may come to rest between the two ends.
        assert!((ours.value(event) - count).abs() <= 0.02 * count + 2.0, "{event}: perf counts {count}");
        println!("{event}: {}, perf {count}", ours.value(event));
    }
    assert!(ours.value("context-switches") >= 100.0 && ours.seconds(&["running"]) >= 0.19);
    assert!(ours.at("/ledger/waits/sleep") >= 0.04);
}

#[test]
fn sleep_uses_about_no_cpu_and_a_pipeline_about_one() {
    needs!("root");
    let scene = Scene::new();
    let utilized = |counts: &Counts| counts.row("task-clock")["metric"]["value"].as_f64().unwrap();
    let outcome = scene.run(&format!("{STAT} -- sleep 1")).ok();
    let (asleep, stolen) = (Counts::read(&scene), outcome.stolen / SECOND);
    assert!(utilized(&asleep) < 0.05 + stolen);
    assert!((0.95 - stolen..=asleep.at("/elapsed/value")).contains(&asleep.at("/ledger/waits/sleep")));

    let outcome = scene.run(&format!("{STAT} -- sh -c 'dd if=/dev/zero bs=1M count=200 | sha256sum'")).ok();
    let (busy, stolen) = (Counts::read(&scene), outcome.stolen / SECOND);
    let (elapsed, clock) = (busy.at("/elapsed/value"), busy.value("task-clock") / 1e3);
    assert_near("CPUs utilized", utilized(&busy), clock / elapsed, 1e-6);
    // One of the two can always run, so what it lacks of one CPU was spent in the queue.
    assert!(utilized(&busy) < 1.8 && clock + busy.seconds(&["queued"]) + stolen > 0.7 * elapsed);
    for seconds in [busy.seconds(&["running", "stolen"]), busy.at("/user/value") + busy.at("/system/value")] {
        assert!((seconds - clock).abs() < 0.2 * clock + stolen + 0.02, "{seconds} s, and {clock} s by task-clock");
    }
    assert!(busy.at("/ledger/waits/pipe") > 0.0 && busy.at("/ledger/waits/child") > 0.5 * clock);
}

#[test]
fn the_hardware_counts_a_known_loop_and_is_scaled_when_it_is_shared() {
    let scene = Scene::with(&["tally"]);
    if !has_pmu(&scene) {
        let table = scene.run("sojourn stat --no-ledger -e cycles:u,task-clock true").ok().stdout;
        assert!(
            table.contains("<not supported>      cycles:u\n") && table.contains("cycles:u: this machine has no"),
            "{table}"
        );
        let counts = Counts::of(&scene, &format!("{BARE} -e '{{cycles:u,faults:u}}' tally"));
        assert!(counts.row("cycles:u").get("value").is_none() && counts.value("faults:u") > 1000.0);
        return say_untested("PMU");
    }
    let alone = Counts::of(&scene, &format!("{BARE} -e '{{cycles,instructions}}:u' tally 1 500"));
    assert_near("instructions", alone.value("instructions:u"), 1e9, 0.02);
    assert_eq!(alone.row("instructions:u")["metric"]["unit"], "insn per cycle");

    let shared = Counts::of(&scene, &format!("{BARE} -e {} tally 1 3000", ["instructions:u"; 20].join(",")));
    let mean = |field| (0..20).map(|nth| shared.at(&format!("/events/{nth}/{field}"))).sum::<f64>() / 20.0;
    assert!(mean("running_share") < 0.9);
    assert_near("scaled instructions", mean("value"), 6e9, 0.2);
}

#[test]
fn repeats_leave_out_their_warm_ups_and_end_at_a_failure() {
    needs!("root");
    let scene = Scene::with(&["tally"]);
    // The nth run makes n thousand calls.
    scene.write("nth", "echo >>runs; n=$(wc -l <runs); tally ${n}000; [ $n != 7 ] || exit 3");
    let counts = Counts::of(&scene, &format!("{BARE} --warmup 2 -r 3 -e {WATCHED}:u sh nth"));
    assert_eq!([counts.at("/runs"), counts.at("/events/0/value"), counts.at("/events/0/deviation")], [3.0, 4e3, 1e3]);
    let failed = scene.run("sojourn stat --no-ledger -r 5 sh nth");
    failed.fails(3, "run 2 of 5 of 'sh nth' failed with status 3");
    assert_eq!((&*failed.stdout, scene.read("runs").len()), ("", 7));

    let mut endless =
        scene.shell(&format!("{BARE} -r 9999 sh -c '[ -e once ] && echo again && exec sleep 99; touch once'")).start();
    endless.await_words("again");
    endless.signal(Signal::TERM);
    endless.wait().fails(143, "only the earlier runs count");
    assert_eq!(Counts::read(&scene).at("/runs"), 1.0);
}

#[test]
fn intervals_add_up_to_the_whole() {
    needs!("root");
    let scene = Scene::with(&["tally"]);
    let command = "sh -c 'tally 1000; sleep 0.5; tally 2000; exit 4'";
    assert_eq!(scene.run(&format!("{STAT} -I 100 --summary -e {WATCHED}:u {command}")).code, Some(4));
    let mut intervals: Vec<_> = scene.read("counts").lines().map(|line| Counts(line.parse().unwrap())).collect();
    let whole = intervals.pop().unwrap();
    let sum = |pointer| intervals.iter().filter_map(|it| it.0.pointer(pointer)?.as_f64()).sum::<f64>();
    assert_eq!((sum("/events/0/value"), whole.at("/events/0/value")), (3000.0, 3000.0));
    for figure in ["/elapsed/value", "/ledger/blocked/value"] {
        assert_near(figure, sum(figure), whole.at(figure), 1e-6);
    }
    assert!(intervals.len() >= 2 && intervals.is_sorted_by_key(|it| it.at("/time")));
    assert!(whole.at("/ledger/waits/sleep") > 0.4);

    // It ends with its reader.
    let idle = scene.start_behind_gate("true");
    let table = scene.run(&format!("sojourn stat --no-ledger -I 20 -e cs -p {} | head -n 9", idle.pid())).ok().stdout;
    assert!(table.ends_with("<not counted>      cs\n") && table.contains("cs: the target didn't run"), "{table}");
}

#[test]
fn two_commands_take_turns_and_only_what_changed_differs() {
    needs!("root");
    let scene = Scene::with(&["tally"]);
    let events = format!("syscalls:sys_enter_madvise,{WATCHED}:u");
    let commands = "'printf a >>turns; tally 1000' 'printf b >>turns; tally 1100'";
    let result = Counts::of(&scene, &format!("{BARE} --compare -r 4 -e {events} {commands}")).0;
    assert_eq!(scene.read("turns"), "ab".repeat(5));
    let [_, same, changed] = &result["changes"].as_array().unwrap()[..] else { panic!("{result}") };
    assert!(same["differs"] == false && changed["differs"] == true && result["differs"] == true);
    assert_near("the change", changed["change"].as_f64().unwrap(), 0.1, 1e-9);
    let table = scene.run(&format!("sojourn stat --no-ledger --compare -r 2 -e {WATCHED}:u {commands}")).ok().stdout;
    assert!(table.lines().any(|line| line.contains("+10.0%") && line.ends_with("differs")), "{table}");
}

#[test]
fn an_ordinary_user_gets_user_mode_and_is_told_what_is_missing() {
    needs!("root", "setpriv");
    if users_are_refused() {
        return;
    }
    let scene = Scene::with(&["tally", "sleeper"]);
    let counts = Counts::of(&scene, &format!("{AS_NOBODY} {STAT} sh -c 'tally 5000; sleeper 50 500'"));
    assert!((5000.0..5600.0).contains(&counts.value("page-faults:u")) && counts.value("task-clock") > 0.0);
    assert!(counts.value("context-switches") >= 50.0 && counts.row("cpu-migrations")["status"] == "not supported");
    assert!(counts.0["ledger"]["unavailable"].as_str().unwrap().contains("lacks CAP_BPF"));
    let roots = scene.start_behind_gate("true");
    scene.run(&format!("{AS_NOBODY} sojourn stat -p {} true", roots.pid())).fails(1, "belongs to another user");
    scene.run(&format!("{AS_NOBODY} sojourn record -e cs true")).fails(1, "the event happens in the kernel");
}

#[test]
fn a_cgroup_of_any_hierarchy_is_counted_without_its_neighbours() {
    needs!("root");
    let (scene, cgroups) = (Scene::with(&["tally"]), Cgroups::new());
    scene.run("mkfifo done").ok();
    let target = scene.start_behind_gate("while :; do tally 2000; echo >done; read -r <&3; done");
    cgroups.enter("below", &target.pid());
    let is_chosen =
        |folder: &&std::path::PathBuf| ["cgroup.controllers", "cpu.shares"].iter().any(|it| folder.join(it).exists());
    let command = "sh -c 'echo >gate; tally 500; cat done'";
    let count = |folder: &std::path::PathBuf| {
        Counts::of(&scene, &format!("{BARE} -e {WATCHED}:u --cgroup {} {command}", folder.display()))
            .at("/events/0/value")
    };
    let counts: Vec<_> = cgroups.0.iter().filter(is_chosen).map(count).collect();
    assert!(!counts.is_empty() && counts.iter().all(|&count| count == 2000.0), "{counts:?}");
}

#[test]
fn both_kinds_of_core_are_counted_under_a_models_name() {
    needs!("root", "taskset");
    let (scene, cgroups) = (Scene::with(&["tally"]), Cgroups::new());
    let Some([small, large]) = two_cpus() else { return };
    scene.run("mkfifo done").ok();
    let work = format!("taskset -c {small} tally 10000; taskset -c {large} tally 30000; echo >done; read -r <&3");
    let target = scene.start_behind_gate(&work);
    cgroups.enter("", &target.pid());
    // A cgroup's counters are opened for each CPU, so each kind of core sees its own part.
    let counts_here =
        |file: &str| cgroups.0.iter().find(|folder| folder.parent().unwrap().ancestors().any(|it| it.ends_with(file)));
    let unified = cgroups.0.iter().find(|folder| folder.join("cgroup.controllers").exists());
    let folder = counts_here("perf_event").or(unified).unwrap().display();
    let stat =
        format!("{BARE} --event-table table.json -e pages.touched --cgroup {folder} sh -c 'echo >gate; cat done'");
    let counts = Counts::of(&scene, &on_hybrid_cpu(&scene, &stat).unwrap());
    let [atom, core] = ["atom", "core"].map(|kind| counts.at(&format!("/events/0/by_core/cpu_{kind}")));
    assert!((10_000.0..11_500.0).contains(&atom) && (30_000.0..31_500.0).contains(&core));
    assert_near("both", counts.value("pages.touched"), atom + core, 1e-9);
}

#[test]
fn a_pmu_with_slots_shows_the_top_down_breakdown_unasked() {
    needs!("root");
    let scene = Scene::with(&["tally"]);
    // Each part that is a count of all faults is as large as its scale.
    let parts = [("retiring", 4), ("bad-spec", 1), ("fe-bound", 2), ("be-bound", 3), ("mem-bound", 2)];
    let files = parts.map(|(part, scale)| format!("events/topdown-{part}=event=2 events/topdown-{part}.scale={scale}"));
    let files = format!("events/slots=event=2 {}", files.join(" "));
    let table = scene.run(&with_pmus(&scene, &[("cpu", &files)], "sojourn stat --no-ledger tally")).ok().stdout;
    let lines = table.lines().filter_map(|line| line.strip_suffix("# of cpu's slots"));
    let words: Vec<_> = lines.flat_map(str::split_whitespace).collect();
    let expected = "40.0 % retiring 10.0 % bad speculation 20.0 % frontend bound 30.0 % backend bound \
                    20.0 % memory bound 10.0 % core bound";
    assert_eq!(words.join(" "), expected, "{table}");

    fs::remove_dir_all(scene.path("pmus")).unwrap();
    scene.run(&with_pmus(&scene, &[("cpu", "events/other=event=2")], "sojourn stat --topdown true")).fails(1, "no PMU");
}

#[test]
fn whole_cpus_are_counted_in_a_machine_of_the_tests_own() {
    needs!("qemu-system-x86_64", "busybox", "cpio", Guest::kernel());
    const INIT: &str = r#"
        for cpus in -a -C1; do
            part $cpus
            sojourn stat --json --no-ledger -e '{cpu-clock,syscalls:sys_enter_getppid}' $cpus \
                sh -c 'taskset 1 tally 1000; taskset 2 tally 300'
        done
    "#;
    let guest = Guest::run(&Scene::with(&["tally"]), 2, INIT, "./tally");
    for (flag, cpus, calls) in [("-a", 2.0, 1300.0), ("-C1", 1.0, 300.0)] {
        let counts = Counts(guest.part(flag).parse().unwrap());
        assert!((calls..calls + 5.0).contains(&counts.value(CALLS)), "{flag}");
        // The counters run a little longer than the command.
        assert!(counts.at("/events/0/metric/value") > 0.95 * cpus, "{flag}");
    }
}

#[test]
fn bad_input_is_refused_before_the_command_runs() {
    needs!("root");
    let scene = Scene::new();
    scene.write("cut.json", r#"[{"EventName": "#);
    for (arguments, code, cause) in [
        ("-e cycle", 2, "sojourn list"),
        ("-e '{cs,faults'", 2, "never closed"),
        ("-e 'sched:nothing*'", 1, "no such tracepoint"),
        ("-e software/odd=1/", 1, "no term or event named odd"),
        ("-r 0", 2, "--repeat"),
        ("-I 1", 2, "10ms"),
        ("-I 100 -r 2", 2, "cannot be used with"),
        ("--compare true", 2, "two quoted commands"),
        ("--event-table cut.json", 2, "cut.json: it is not JSON"),
        ("--event-table /dev/zero", 2, "larger than 32 MiB"),
        ("-o none/counts", 1, "cannot write none/counts"),
    ] {
        scene.run(&format!("sojourn stat {arguments} touch ran")).fails(code, cause);
    }
    assert!(!scene.path("ran").exists());
    scene.run("sojourn stat --no-ledger ./absent").fails(127, "cannot run ./absent");
}
