//! `sojourn probe`, and the agent's probes. Breakpoints go only into files that a test has made.

use crate::support::*;
use rustix::process::Signal;
use serde_json::{Value, json};
use std::os::unix::fs::FileExt;

const PYTHON: &str = "/usr/bin/python3";

/// One probe's part of the JSON.
pub struct Found(Value);

impl Found {
    pub fn all<const N: usize>(json: &str) -> [Self; N] {
        let all: Value = serde_json::from_str(json).unwrap_or_else(|error| panic!("{error}: {json}"));
        std::array::from_fn(|nth| Self(all["probes"][nth].clone()))
    }

    /// The hits, and those of them that have a duration.
    pub fn counts(&self) -> (f64, f64) {
        (self.0["count"].as_f64().unwrap(), self.0["latency"]["count"].as_f64().unwrap_or(0.0))
    }

    pub fn groups(&self) -> Value {
        let name = |group: &Value| {
            Vec::from_iter(group["values"].as_object().unwrap().values().flat_map(Value::as_str)).join(" ")
        };
        self.0["groups"].as_array().unwrap().iter().map(|group| (name(group), group["count"].clone())).collect()
    }

    pub fn stacks(&self) -> Stacks {
        let line = |stack: &Value| {
            let frames = Vec::from_iter(stack["frames"].as_array().unwrap().iter().rev().flat_map(Value::as_str));
            format!("{} {}\n", frames.join(";"), stack["count"])
        };
        Stacks::parse(&self.0["stacks"].as_array().unwrap().iter().map(line).collect::<String>())
    }

    #[track_caller]
    fn says(&self, words: &str) {
        assert!(format!("{} {}", self.0["means"], self.0["notes"]).contains(words), "{words:?} is not in {:#}", self.0);
    }
}

fn probe<const N: usize>(scene: &Scene, arguments: &str) -> (Outcome, [Found; N]) {
    let outcome = scene.run(&format!("sojourn probe --json -o found {arguments}")).ok();
    (outcome, Found::all(&scene.read("found")))
}

#[test]
fn a_recursive_functions_calls_are_counted_exactly_and_each_meets_its_own_return() {
    needs!("root");
    let scene = Scene::with(&["probed"]);
    let (outcome, [fib]) = probe(&scene, "./probed:fib -- probed fib 18");
    println!("{} calls, and {:?} were counted and timed", outcome.figure("calls"), fib.counts());
    assert_eq!(fib.counts(), (outcome.figure("calls"), outcome.figure("calls")));
    assert_eq!((fib.stacks().total(), &fib.0["stacks_are_sampled"]), (outcome.figure("calls"), &json!(true)));
    assert_eq!(fib.stacks().under("fib_thread;fib") + fib.stacks().under("[lost]"), fib.stacks().total());

    // Deeper than the kernel's return probes go, and entered by a jump.
    let (outcome, [dive, hand_over, doze]) = probe(&scene, "-x probed dive hand_over doze -- probed hand_over 199");
    let (sum, range) = (&dive.0["latency"]["sum_ns"], outcome.figure("inside_ns")..outcome.figure("outside_ns"));
    println!("{sum} ns were timed, and the program measured {range:?}");
    assert!(dive.counts() == (200.0, 200.0) && range.contains(&sum.as_f64().unwrap()));
    assert_eq!(dive.stacks().under("main;dive;dive"), 199.0);
    assert!(hand_over.counts() == (1.0, 1.0) && hand_over.0["latency"]["sum_ns"].as_u64() > Some(200 * 200_000));
    assert!(doze.counts() == (1.0, 1.0) && doze.0["latency"]["sum_ns"].as_u64() > Some(1_000_000));
    doze.says("a return probe");
}

#[test]
fn fields_filter_and_group_and_what_is_left_out_is_said() {
    needs!("root");
    let scene = Scene::with(&["probed"]);
    scene.build("cc", "probed.c", "described", "-g");
    let specs = r#"'look_up by key:string' 'look_up if retval < 0' 'look_up untimed if key:string == "a*" and arg2 >= 1 by weight'"#;
    let (_, [keys, failed, heavy]) = probe(&scene, &format!("-x ./described {specs} -- described look_up"));
    assert_eq!(keys.groups(), json!({"apple": 30, "avocado": 30, r"\u{1b}[2Jpear": 15, "[unreadable]": 5}));
    assert_eq!(["often", "seldom"].map(|caller| keys.stacks().under(&format!("main;{caller};look_up"))), [60.0, 20.0]);
    assert_eq!((failed.counts(), failed.stacks().under("main;seldom;look_up")), ((20.0, 20.0), 20.0));
    assert_eq!((heavy.groups(), &heavy.0["latency"]), (json!({"1": 20, "2": 20}), &Value::Null));
    heavy.says("5 hits are left out");

    let line =
        "sojourn probe -x probed 'give_up by arg1:s32' 'look_up by arg2:s32' 'dive if duration > 1h and retval > 0'";
    let table = scene.run(&format!("{line} -- sh -c 'probed give_up; probed spread 30000; exit 3'"));
    let has_row =
        |first: &str, last: &str| table.stdout.lines().any(|row| row.trim().starts_with(first) && row.ends_with(last));
    assert!(table.code == Some(3) && has_row("30 ", "all") && has_row("10 ", "-  arg1=1"), "{table:#?}");
    assert!(
        has_row("note: 10 hits have no duration", "") && has_row("note: the type of retval is unknown", ""),
        "{table:#?}"
    );
    assert!(
        has_row("30000 ", "all") && has_row("note:", "are under [other], as there were too many groups"),
        "{table:#?}"
    );
}

#[test]
fn exceptions_and_moving_stacks_pass_a_timed_function_unharmed() {
    let go = prepared("go-oldest/bin/go");
    needs!("root", "c++", &go);
    let scene = Scene::new();
    scene.build("c++", "probed.cc", "throws", "");
    let (outcome, [check, relay]) = probe(&scene, "-x ./throws shop::check shop::relay -- throws");
    assert_eq!((outcome.figure("caught"), check.counts(), relay.counts()), (10.0, (40.0, 30.0), (40.0, 0.0)));
    relay.says("such a call isn't timed");

    scene.run(&format!("'{}' build -ldflags=-s -o grows '{}'", go.display(), workload("probed.go").display())).ok();
    // Apart, as a thousand deep stacks may fill the ring.
    let (outcome, [all]) = probe(&scene, "--no-stacks -x ./grows main.dive -- grows");
    let (_, [deepest]) = probe(&scene, "-x ./grows 'main.dive if retval == 1 by arg1' -- grows");
    assert_eq!((all.counts(), deepest.groups()), ((outcome.figure("calls"), outcome.figure("calls")), json!({"1": 4})));
    assert_eq!(
        (all.0["means"].as_str().unwrap().split(" in ").next(), deepest.stacks().under("main.dive")),
        (Some("uprobes"), 4.0)
    );
    scene.run("sojourn probe uretprobe:./grows:main.dive -- grows").fails(1, "would crash a Go program");
}

/// A copy of Python that collects its garbage so often once the gate opens, and never by itself.
fn collector(scene: &Scene, times: u32) -> Background {
    scene.run(&format!("cp {PYTHON} snake && mkfifo gate")).ok();
    let script = format!(
        "import gc, os; gc.disable(); gate = os.open('gate', os.O_RDWR); print('waiting', flush=True); os.read(gate, 1)\n\
         for n in range({times}): gc.collect(n % 2)\nos._exit(0)"
    );
    let mut python = scene.shell(&format!("PYTHONHOME=/usr snake -S -c \"{script}\"")).start();
    python.await_words("waiting");
    python
}

#[test]
fn pythons_markers_are_counted_exactly_and_kill_9_removes_only_our_own() {
    needs!("root", PYTHON, "readelf");
    let scene = Scene::new();
    let python = collector(&scene, 75);
    let start = |arguments: &str| scene.start_capturing(&format!("sojourn probe {arguments} -p {}", python.pid()));
    // The marker's instruction and its semaphore, in the process's memory.
    let state = |marker: &str| {
        let note =
            scene.run(&format!("readelf -n snake | grep -A1 'Name: {marker}$' | grep -o '0x[0-9a-f]*'")).ok().stdout;
        let [address, _, semaphore] = std::array::from_fn(|nth| note.lines().nth(nth).unwrap());
        let maps = std::fs::read_to_string(format!("/proc/{}/maps", python.pid())).unwrap();
        let hex = |text: &str| u64::from_str_radix(text.trim_start_matches("0x"), 16).unwrap();
        let lowest = hex(maps.split('-').next().unwrap());
        let (memory, base) = (
            std::fs::File::open(format!("/proc/{}/mem", python.pid())).unwrap(),
            if lowest < 1 << 32 { 0 } else { lowest },
        );
        [address, semaphore].map(|address| {
            let mut byte = [0];
            memory.read_exact_at(&mut byte, base + hex(address)).map(|()| byte[0]).unwrap()
        })
    };
    let (idle, probed) = ([0x90, 0], [0xcc, 1]);
    assert_eq!([state("audit"), state("gc__start")], [idle; 2]);
    let doomed = start("usdt:./snake:audit usdt:./snake:gc__start");
    let lasting = start("--json --no-inherit usdt:snake:python:gc__done 'usdt:snake:gc__start..gc__done by arg1'");
    assert_eq!([state("audit"), state("gc__start")], [probed; 2]);
    doomed.signal(Signal::KILL);
    doomed.wait();
    await_that("the kernel has removed the probe", || state("audit") == idle);
    assert_eq!(state("gc__start"), probed);

    scene.open_gate();
    python.wait().ok();
    let [done, collections] = Found::all(&lasting.wait().ok().stdout);
    println!("75 collections, and {:?} were counted and timed", collections.counts());
    assert_eq!((done.counts(), collections.counts()), ((75.0, 0.0), (75.0, 75.0)));
    assert_eq!((collections.groups(), done.stacks().under("Py_BytesMain")), (json!({"0": 38, "1": 37}), 75.0));
}

const WRITES: &str = "'syscalls:sys_enter_write..sys_exit_write if count <= 7 by count,retval'";

fn assert_writes(found: &Found, caller: &str) {
    assert_eq!((found.counts(), found.groups()), ((100.0, 100.0), json!({"7 7": 50, "3 -9": 50})), "{:#}", found.0);
    assert_eq!(found.stacks().under(&format!("main;write_all;{caller}")), 100.0);
}

#[test]
fn tracepoints_count_the_target_alone_and_hide_nothing_from_other_tools() {
    needs!("root");
    let scene = Scene::with(&["probed"]);
    let _bystander = scene.shell("while probed write 50; do sleep 0.01; done").start();
    let (_, [writes, programs]) =
        probe(&scene, &format!("{WRITES} 'sched:sched_process_exec by filename' -- ./probed write 50"));
    assert_writes(&writes, "write");
    assert_eq!(programs.groups(), json!({"./probed": 1}));

    scene.run("sojourn probe syscalls:sys_enter_write -- sojourn record --signals cpu -e syscalls:sys_enter_write -c 1 -- probed write 5").ok();
    assert_eq!(scene.report("--type syscalls:sys_enter_write").under("write_all"), 10.0);
}

/// For the distribution's kernel, which has fentry and kprobes. It runs in the guest that another test boots.
pub fn guest_script() -> String {
    let which = "if count <= 7 by count,retval";
    let specs = format!("'kernel:ksys_write {which}' 'kprobe:ksys_write {which}' {WRITES} uprobe:probed:fib");
    let command = "sh -c 'probed write 50; probed fib 6; sleep 0.1; grep -h verified_insns /proc/$PPID/fdinfo/*'";
    format!(
        "part program; sojourn probe --json -o found {specs} sched:sched_switch -- {command}\npart found; cat found"
    )
}

pub fn assert_guests_findings(guest: &Parts) {
    let [fentry, kprobe, tracepoints, fib, switches] = Found::all(&guest.part("found"));
    fentry.says("fentry");
    kprobe.says("a kprobe");
    [fentry, kprobe].iter().for_each(|found| assert_writes(found, "write;*;ksys_write_[k]"));
    assert_writes(&tracepoints, "write");
    let program = Outcome::printed(guest.part("program"));
    assert_eq!(fib.counts(), (program.figure("calls"), program.figure("calls")));
    // This one fires under the run queue's lock.
    assert!(switches.stacks().under("do_nanosleep_[k];*;__schedule_[k]") >= 1.0);
    // Together they stay far below what this verifier walks of one.
    assert!(program.figure("verified_insns:") < 1e6);
}

#[test]
fn points_are_listed_with_their_fields_and_a_bad_one_is_refused_before_the_command_runs() {
    needs!("root", PYTHON);
    let scene = Scene::with(&["probed"]);
    scene.build("cc", "probed.c", "described", "-g");
    let patterns = format!("'sched:*_switch' kernel:ksys_write './described:look*' 'usdt:{PYTHON}:gc__s*'");
    let listed = scene.run(&format!("sojourn probe --list {patterns}")).ok().stdout;
    for line in [
        "sched:sched_switch  prev_comm:string, prev_pid:s32",
        "kernel:ksys_write  fd:u32, buf:x64 (char *), count:u64, retval:s64\n",
        "uprobe:./described:look_up  key:x64, weight:s32, retval:s32\n",
        ":python:gc__start  arg1:s32\n",
    ] {
        assert!(listed.contains(line), "{line} is not in {listed}");
    }
    for (spec, code, words) in [
        ("sched:sched_switch if", 2, "is not a field"),
        ("sched:sched_switch by pid", 1, "no field pid; it has prev_comm,"),
        ("sched:nothing", 1, "no tracepoint sched:nothing"),
        ("kernel:no_such_function", 1, "no function no_such_function"),
        ("kernel:no_such_spin_lock", 1, "could freeze the host"),
        ("./probed:usleep", 1, "name the library that defines it"),
        ("./absent:main", 1, "./absent is not a file"),
        ("usdt:./probed:start", 1, "no marker start"),
    ] {
        scene.run(&format!("sojourn probe '{spec}' -- touch ran")).fails(code, words);
    }
    let wary = "SOJOURN_CAPTURE_USER_MEMORY=never sojourn probe './probed:look_up by arg1:string' -- touch ran";
    scene.run(wary).fails(1, "which BPF may not read here");
    assert!(!scene.path("ran").exists());
}

#[test]
fn the_agent_exports_probes_as_metrics_and_loads_their_programs_only_for_them() {
    needs!("root", "curl", "promtool", prepared("backends"));
    let scene = Scene::with(&["probed"]);
    // `hidden` lies at a path of its own root, where only its process shows the way to it.
    scene.run("cp probed hidden").ok();
    let contained = scene.container("image", "hidden", "linger");
    let target = scene.start_behind_gate(&format!("probed look_up; probed spread 50; {contained}"));
    scene.write("config.yaml", "");
    let collector = Server::collector(&scene, "http");
    let flags = format!("--interval 1s --signals cpu --otlp-endpoint {} -p {}", collector.url(), target.pid());
    let agent = Agent::start(&scene, &format!("--config config.yaml {flags}"));
    let programs = || {
        scene.run(&format!("grep -l '^prog_type:.2$' /proc/{}/fdinfo/*", agent.process.pid())).stdout.lines().count()
    };
    assert_eq!(programs(), 0);

    let specs = r#"["keys=./probed:look_up by arg2:s32", "late=/app/hidden:doze untimed", "wrong=sched:nothing"]"#;
    scene.write("config.yaml", format!("probes: {specs}"));
    agent.process.signal(Signal::HUP);
    await_that("the probes are attached", || agent.status()["probes"][0]["state"] == "ok");
    assert!(programs() > 0 && agent.status()["probes"][2]["reason"].as_str().unwrap().contains("no tracepoint"));
    scene.open_gate();
    let hits = |labels: &str| agent.metrics().sum_or_zero("sojourn_probe_hits_total", labels);
    await_that("the late file's calls are counted", || hits(r#"probe_name="late",service_name="hidden""#) > 0.0);
    await_that("all calls are timed", || {
        agent.metrics().sum_or_zero("sojourn_probe_duration_seconds_count", "keys") >= 130.0
    });

    let metrics = agent.metrics();
    assert_eq!([hits(r#"probe_name="keys",service_name="probed""#), hits(r#"probe_group="arg2=-7""#)], [130.0, 20.0]);
    assert_eq!(metrics.series("sojourn_probe_hits_total", "keys").count(), 21);
    assert_eq!(["keys", "wrong"].map(|name| metrics.sum("sojourn_agent_probe_up", name)), [1.0, 0.0]);
    scene.write("metrics", &metrics.0);
    scene.run("promtool check metrics <metrics").ok();
    for (name, figure) in [("sojourn_probe_hits_total", "value"), ("sojourn_probe_duration_seconds", "count")] {
        let is_it = |point: &Value| point["name"] == name && point["attributes"]["probe_group"] == "arg2=-7";
        await_that("OTLP has it too", || collector.lines_with(is_it).iter().any(|point| point[figure] == 20));
    }
}

#[test]
fn the_agent_takes_out_a_probe_that_passes_its_budget() {
    needs!("root", "curl");
    let scene = Scene::with(&["probed"]);
    let target = scene.shell("probed spread 2000000000000").start();
    scene.write("config.yaml", "probes: [hot=./probed:look_up]");
    let agent = Agent::start(&scene, &format!("--config config.yaml --signals cpu --budget 0.1% -p {}", target.pid()));
    await_that("it is paused", || agent.metrics().sum_or_zero("sojourn_agent_probe_paused_seconds_total", "hot") > 0.0);
    assert_eq!(agent.metrics().sum("sojourn_agent_probe_up", "hot"), 0.0);
    assert!(agent.status()["probes"][0]["reason"].as_str().unwrap().contains("too often for the budget"));
}

#[test]
fn a_probe_that_cannot_be_put_back_after_its_pause_is_tried_again() {
    needs!("root", "curl");
    let scene = Scene::new();
    let target = scene.shell("exec dd if=/dev/zero of=/dev/null bs=1").start();
    scene.write("config.yaml", "probes: [hot=syscalls:sys_enter_write]");
    let agent = Agent::start(&scene, &format!("--config config.yaml --signals cpu --budget 1% -p {}", target.pid()));
    let has_said = |words: &str| agent.process.stderr().lines().any(|it| it.contains("hot: ") && it.contains(words));
    await_that("it is paused", || has_said("is paused"));
    target.signal(rustix::process::Signal::STOP);
    let limit = |most: &str| scene.run(&format!("prlimit --pid {} --nofile={most}:", agent.process.pid())).ok();
    limit("3");
    await_that("it fails", || has_said("open files"));
    limit("1024");
    await_that("it is back", || agent.metrics().sum_or_zero("sojourn_agent_probe_up", "hot") == 1.0);
}

#[test]
fn a_forgotten_call_counts_for_its_own_probe_and_not_for_the_one_that_took_its_place() {
    needs!("root", "curl");
    let scene = Scene::with(&["probed"]);
    let target = scene.start_behind_gate("probed crowd_out 40000; echo done; read -r <&3");
    scene.write("config.yaml", "probes: [open=./probed:give_up, brief=./probed:fib]");
    let agent = Agent::start(&scene, &format!("--config config.yaml --signals cpu --interval 1s -p {}", target.pid()));
    scene.open_gate();
    await_that("it is counted", || {
        agent.metrics().sum_or_zero("sojourn_probe_duration_seconds_count", "brief") == 465.0
    });
    agent.await_window();
    let forgotten = |name| agent.metrics().sum_or_zero("sojourn_agent_probe_lost_total", &format!("forgotten,{name}"));
    assert!(forgotten("open") > 20_000.0 && forgotten("brief") == 0.0, "{} {}", forgotten("open"), forgotten("brief"));
}
