//! Java programs on each release of HotSpot, with no flag unless one is needed to reach some kind of code.

use super::{Release, assert_memory_levels_off, assert_split, releases};
use crate::support::*;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

const THREAD: &str = "start_thread;*;JavaCalls::call_helper;java.lang.Thread.run;*";

/// The workloads are compiled once, for all tests and releases.
pub fn compiled(release: &Release) -> &'static Path {
    static FOLDER: OnceLock<PathBuf> = OnceLock::new();
    FOLDER.get_or_init(|| {
        let (scene, folder) = (Scene::new(), Path::new(env!("CARGO_TARGET_TMPDIR")).join("java"));
        // A release that is only a runtime has no compiler.
        let javac = [release.program("javac"), prepared("runtimes/openjdk-debian/bin/javac").display().to_string()];
        let (javac, sources) = (javac.into_iter().find(|it| Path::new(it).exists()).unwrap(), workload("java"));
        let flags = format!("-Xlint:all -Werror --release 11 -d '{}'", folder.display());
        std::fs::create_dir_all(&folder).unwrap();
        scene.run(&format!("'{javac}' -J-XX:TieredStopAtLevel=1 {flags} '{}'/*.java", sources.display())).ok();
        let headers = std::fs::canonicalize(javac).unwrap().parent().unwrap().with_file_name("include");
        let flags = format!("-shared -fPIC -I '{0}' -I '{0}/linux'", headers.display());
        scene.build("cc", "java/through.c", &format!("'{}/libthrough.so'", folder.display()), &flags);
        folder
    })
}

/// Two at a time, as each mostly needs one CPU, and often waits.
fn on_each_release(check: impl Fn(&Scene, &Release) + Sync) {
    let (releases, taken) = (releases("openjdk"), AtomicUsize::new(0));
    let work = || {
        while let Some(release) = releases.get(taken.fetch_add(1, Ordering::Relaxed)) {
            let scene = Scene::new();
            scene.run(&format!("cp '{}'/* .", compiled(release).display())).ok();
            let thread = std::thread::Builder::new().name(release.name.clone());
            std::thread::scope(|scope| drop(thread.spawn_scoped(scope, || check(&scene, release)).unwrap()));
        }
    };
    std::thread::scope(|scope| drop([scope.spawn(work), scope.spawn(work)]));
}

/// Debian's is another build of one of the others.
fn on_each_version(check: impl Fn(&Scene, &Release) + Sync) {
    on_each_release(|scene, release| {
        if !release.name.ends_with("debian") {
            check(scene, release);
        }
    });
}

impl Scene {
    fn record_java(&self, release: &Release, options: &str, arguments: &str) -> Outcome {
        println!("{}: java {arguments}", release.name);
        self.record(options, &release.contained(&format!("java {arguments}")))
    }

    fn lines_of_cpu(&self) -> String {
        self.run("go tool pprof -top -cum -lines -nodefraction=0 -symbolize=none -show=^Split sojourn.data/cpu.pb.gz")
            .ok()
            .stdout
    }
}

/// Checks, in the table of `go tool pprof`, that nearly all of a method's time is at the lines that are
/// marked for it.
#[track_caller]
fn assert_lines(top: &str, method: &str, marks: &[&str]) {
    let source = std::fs::read_to_string(workload("java/Split.java")).unwrap();
    let time = |place: &str| -> f64 {
        let rows = top.lines().filter(|row| format!("{row} ").contains(place));
        rows.map(|row| row.split_whitespace().nth(4).unwrap().trim_end_matches('%').parse::<f64>().unwrap()).sum()
    };
    let line = |mark: &&str| 1 + source.lines().position(|line| line.ends_with(&format!("// {mark}"))).unwrap();
    let marked: f64 = marks.iter().map(|mark| time(&format!(" Split.{method} Split.java:{} ", line(mark)))).sum();
    let all = time(&format!(" Split.{method} "));
    assert!(all > 0.0 && marked >= 0.9 * all, "{method} has {marked}% of {all}% at {marks:?}:\n{top}");
}

#[test]
fn a_split_shows_whole_with_its_lines_whether_compiled_interpreted_or_called_from_c() {
    needs!("root", "cc", "go", "unshare");
    on_each_release(|scene, release| {
        for (mode, threads) in [("-Xmixed", "direct jni"), ("-Xint", "jni")] {
            scene.record_java(release, "-F 999 --signals cpu", &format!("{mode} Split 1800 {threads}"));
            let (cpu, top) = (scene.cpu(), scene.lines_of_cpu());
            for thread in threads.split(' ') {
                let way = match thread {
                    "jni" => "Split.through;Java_Split_through;*;JavaCalls::call_helper;Split.work",
                    _ => "Split$$Lambda.run;Split.lambda$start$0;Split.work",
                };
                let [heavy, light] = ["heavy", "light"].map(|name| format!("{THREAD};{way};Split.{name};Split.spin"));
                assert_split(&cpu.of(thread), &heavy, &light);
            }
            assert_lines(&top, "work", &["to heavy", "to light"]);
            assert_lines(&top, "heavy", &["in heavy"]);
            assert_lines(&top, "light", &["in light"]);
            if mode == "-Xint" {
                cpu.of("jni").assert_share("Split.spin;Split.step;Split.mix", 0.95..);
                assert_lines(&top, "step", &["in step"]);
                assert_lines(&top, "mix", &["in mix"]);
            }
        }
    });
}

#[test]
fn inlined_methods_show_with_their_lines() {
    needs!("root", "cc", "go", "unshare");
    // So `mix` is soon inlined, and the compiler notes where.
    let flags = "-Xbatch -XX:-TieredCompilation -XX:+UnlockDiagnosticVMOptions -XX:+DebugNonSafepoints";
    on_each_version(|scene, release| {
        scene.record_java(
            release,
            "-F 499 --signals cpu",
            &format!("{flags} -XX:CompileThreshold=500 Split 800 direct"),
        );
        scene.cpu().of("direct").assert_share(&format!("{THREAD};Split.spin;Split.step;Split.mix"), 0.9..);
        let top = scene.lines_of_cpu();
        assert_lines(&top, "spin", &["in spin"]);
        assert_lines(&top, "step", &["in step"]);
        assert_lines(&top, "mix", &["in mix"]);
        // A location's further lines are the callers into which its first was inlined.
        let raw = scene.run("go tool pprof -raw -symbolize=none sojourn.data/cpu.pb.gz").ok().stdout;
        assert!(raw.lines().any(|row| row.trim_start().starts_with("Split.step ")));
    });
}

#[test]
fn a_sleep_shows_under_its_method_once_it_has_ended_and_while_it_lasts() {
    needs!("root", "cc", "unshare");
    on_each_version(|scene, release| {
        // Either several begin and end within the recording, or one outlasts it on both sides.
        for naps in [format!("100{}", " napper".repeat(2000)), "999999 napper".into()] {
            let mut java = scene.shell(&release.contained(&format!("java Split {naps}"))).start();
            java.await_words("started napper");
            let pid = std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", java.pid())).unwrap();
            scene.run(&format!("sojourn record --signals offcpu -d 700ms -p {pid}")).ok();
            let waits = scene.off_cpu("").of("napper").0.into_iter();
            let sleeps =
                Stacks(waits.filter(|line| line.0.contains(";JVM_Sleep") && line.0.contains("futex")).collect());
            sleeps.assert_share(&format!("{THREAD};Split.nap;java.lang.Thread.sleep"), 0.99..);
        }
    });
}

#[test]
fn stacks_are_whole_in_stubs_in_the_vm_and_between_frames() {
    needs!("root", "cc", "unshare");
    let arguments = "-XX:CompileCommand=quiet -XX:CompileCommand=exclude,Calls::interpreted Calls 300";
    on_each_version(|scene, release| {
        scene.record_java(release, "-F 499 --signals cpu", arguments);
        let calls = scene.cpu().of("calls");
        calls.assert_share(&format!("{THREAD};Calls.lambda$main$0;Calls.repeat"), 0.95..);
        for chain in [
            "Calls.dispatch;[jvm: vtable chunks]",
            "Calls.unwind;Calls.fail;*;JVM_FillInStackTrace",
            "Calls.adapt;Calls.interpreted",
            "Calls.intrinsics",
        ] {
            calls.assert_share(chain, 0.005..);
        }
    });
}

#[test]
fn a_stub_has_the_inlined_methods_that_called_it() {
    needs!("root", "cc", "unshare");
    on_each_version(|scene, release| {
        scene.record_java(release, "-F 999 --signals cpu", "-Xbatch -XX:-TieredCompilation Stubs 300");
        let cpu = scene.cpu();
        for (name, stub) in [("copy", "arraycopy"), ("pow", "pow"), ("crc", "crc32"), ("equal", "mismatch")] {
            let is_in_stub =
                |stack: &str| stack.rsplit_once(";[jvm: ").is_some_and(|it| it.1.to_lowercase().contains(stub));
            let in_stub = Stacks(cpu.of(name).0.into_iter().filter(|line| is_in_stub(&line.0)).collect());
            in_stub.assert_share(&format!("Stubs.{name};Stubs.{name}Outer;Stubs.{name}Inner"), 0.95..);
        }
        // This intrinsic has no stub, but a loop of its own in its caller.
        cpu.of("find").assert_share("Stubs.find;Stubs.findOuter;Stubs.findInner", 0.7..);
    });
}

fn has_virtual_threads(release: &Release) -> bool {
    !["11", "17", "20", "debian"].iter().any(|old| release.name.ends_with(old))
}

fn assert_outer_frames(scene: &Scene, release: &Release, flags: &str) {
    scene.record_java(release, "-F 999 --signals cpu", &format!("{flags} Yields 300"));
    let burning = Stacks(scene.cpu().0.into_iter().filter(|line| line.0.contains("Yields.burn")).collect());
    let outer =
        "start_thread;*;jdk.internal.vm.Continuation.enterSpecial;*;java.lang.VirtualThread.run;*;Yields.handle";
    let inner = format!("{}Yields.burn", "Yields.descend;".repeat(41));
    let [heavy, light] = ["heavy", "light"].map(|name| format!("{outer};Yields.{name};{inner}"));
    assert_split(&burning, &heavy, &light);
}

#[test]
fn a_virtual_thread_that_has_yielded_has_its_outer_frames() {
    needs!("root", "cc", "unshare");
    on_each_version(|scene, release| {
        if !has_virtual_threads(release) {
            return;
        }
        assert_outer_frames(scene, release, "");
        // One that sleeps on its carrier since before the agent came.
        let mut java = scene.shell(&release.contained("java Yields 0")).start();
        java.await_words("asleep");
        let pid = std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", java.pid())).unwrap();
        scene.run(&format!("sojourn record --signals offcpu -d 300ms -p {pid}")).ok();
        let asleep = Stacks(scene.off_cpu("").0.into_iter().filter(|line| line.0.contains("Yields.doze")).collect());
        asleep.assert_share(&format!("Yields.handle;{}Yields.doze", "Yields.descend;".repeat(41)), 0.99..);
    });
}

#[test]
#[ignore = "it takes half a minute for each release"]
fn so_it_has_with_any_form_of_reference_and_in_the_interpreter() {
    needs!("root", "cc", "unshare");
    on_each_version(|scene, release| {
        let interpreted = "-XX:CompileCommand=exclude,Yields::descend";
        for flags in ["-XX:+UseZGC", "-XX:+UseG1GC -Xmx8g", "-XX:+UseParallelGC -XX:-UseCompressedOops", interpreted] {
            if has_virtual_threads(release) {
                assert_outer_frames(scene, release, flags);
            }
        }
    });
}

#[test]
fn a_virtual_thread_shows_on_its_carrier() {
    needs!("root", "cc", "unshare");
    on_each_version(|scene, release| {
        if !has_virtual_threads(release) {
            return;
        }
        // Its clock is its carrier's, so it must keep to one.
        scene.record_java(
            release,
            "-F 999 --signals cpu",
            "-Djdk.virtualThreadScheduler.parallelism=1 Split 1600 virtual",
        );
        let carriers = Stacks(scene.cpu().0.into_iter().filter(|line| line.0.starts_with("ForkJoinPool")).collect());
        let carrier = "start_thread;*;java.util.concurrent.ForkJoinWorkerThread.run;*;jdk.internal.vm.Continuation.run";
        let [heavy, light] = ["heavy", "light"].map(|name| format!("{carrier};*;Split.{name};Split.spin"));
        assert_split(&carriers, &heavy, &light);
    });
}

/// The time of stacks of `Churn` whose generated classes have their right names, and the stacks with a wrong one.
fn judge_churn(cpu: &Stacks) -> (f64, Vec<&str>) {
    let (mut right, mut wrong) = (0.0, Vec::new());
    for (stack, weight) in &cpu.0 {
        let Some((path, rest)) = stack.split_once(";Churn.run;") else { continue };
        let digit = |frame| ["Churn.zero", "Churn.one"].iter().position(|&name| name == frame);
        let digits: Vec<_> = path.split(';').filter_map(digit).collect();
        let is_generated =
            |frame: &&str| frame.strip_prefix("Gen").is_some_and(|rest| rest.starts_with(char::is_numeric));
        let generated: Vec<_> = rest.split(';').filter(is_generated).collect();
        if generated.is_empty() || path.contains("[unknown]") || path.contains("[truncated]") || path.contains("[jvm:")
        {
            continue;
        }
        let number = format!("{:05}", digits.iter().fold(0, |number, digit| 2 * number + digit));
        let mut expected = ["applyAsLong".into(), format!("outer{number}"), format!("inner{number}")].into_iter();
        let is_next = |frame: &&str| expected.any(|method| *frame == format!("Gen{number}.{method}"));
        if digits.len() == 16 && generated.iter().all(is_next) { right += weight } else { wrong.push(&**stack) }
    }
    (right, wrong)
}

/// So that compiled code is soon made, and soon thrown away.
const CHURN: &str = "-Xmx32m -XX:CompileThresholdScaling=0.05 -XX:ReservedCodeCacheSize=3m -XX:CICompilerCount=2";

fn assert_churn(scene: &Scene, release: &Release, flags: &str, generations: u32) {
    let outcome = scene.record_java(release, "-F 199 --signals cpu", &format!("{CHURN} {flags} Churn {generations}"));
    assert!(outcome.figure("unloaded") >= f64::from(generations / 2));
    let cpu = scene.cpu();
    let ((right, wrong), all) = (judge_churn(&cpu), cpu.under("Churn.run"));
    println!("right: {:.3} of {:.1} s; wrong: {}", right / all, all / SECOND, wrong.len());
    assert!(wrong.is_empty(), "{wrong:#?}");
    assert!(right > 0.0);
}

#[test]
fn no_name_is_wrong_while_classes_and_code_take_each_others_places() {
    needs!("root", "cc", "unshare");
    on_each_release(|scene, release| assert_churn(scene, release, "", 80));
}

#[test]
#[ignore = "it takes a minute for each release"]
fn nor_with_any_collector_or_without_statistics() {
    needs!("root", "cc", "unshare");
    on_each_release(|scene, release| {
        for collector in ["Serial", "Parallel", "G1", "Z", "Shenandoah", "G1GC -XX:-UsePerfData -XX:+UseG1"] {
            let flags = format!("-XX:+UnlockExperimentalVMOptions -XX:+Use{collector}GC");
            // Java 11's ZGC unloads no classes, and not every build has Shenandoah.
            let runs = scene.run(&format!("'{}' {flags} -version", release.program("java"))).code == Some(0);
            if runs && !(collector == "Z" && release.name.ends_with("11")) {
                assert_churn(scene, release, &flags, 100);
            }
        }
    });
}

#[test]
#[ignore = "it takes half an hour"]
fn the_agents_memory_levels_off_meanwhile() {
    needs!("root", "cc", "curl");
    let (scene, Some(release)) = (Scene::new(), releases("openjdk").pop()) else { return };
    scene.run(&format!("cp '{}'/* .", compiled(&release).display())).ok();
    let java = scene.shell(&format!("'{}' {CHURN} Churn 9999999", release.program("java"))).start();
    let stacks = assert_memory_levels_off(&scene, &release, &java);
    let (right, wrong) = judge_churn(&stacks);
    assert!(right > 0.0 && wrong.is_empty(), "{wrong:#?}");
}
