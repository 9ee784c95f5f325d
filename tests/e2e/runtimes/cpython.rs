//! CPython.

use super::*;

const HEAVY: &str = "work;heavy;spin";
const LIGHT: &str = "work;light;spin";

fn scene() -> Scene {
    let scene = Scene::new();
    scene.copy_in(&["python/split.py", "python/churn.py"]);
    scene
}

/// The samples in which it does its work.
fn busy(scene: &Scene, release: &Release, arguments: &str) -> Stacks {
    println!("{} {arguments}", release.name);
    let signals = if arguments.starts_with("plain") { "cpu,offcpu" } else { "cpu" };
    let command = release.contained(&format!("python3 -S split.py {arguments}"));
    scene.record(&format!("-F 999 --signals {signals}"), &command);
    // Starting takes a time of its own.
    let all = scene.report(r#"--type cpu --selector 'service_name="split"'"#);
    let is_idle = |stack: &str| ["_find_and_load", "Py_InitializeFromConfig"].iter().any(|it| stack.contains(it));
    Stacks(all.0.into_iter().filter(|(stack, _)| !is_idle(stack)).collect())
}

pub fn these<const N: usize>(numbers: [&str; N]) -> Vec<Release> {
    let mut all = installed("python");
    all.retain(|release| numbers.iter().any(|end| release.name.ends_with(end)));
    all
}

/// One for each way in which frames are tied to the native stack.
fn some_releases() -> Vec<Release> {
    these(["3.9", "3.11", "3.15"])
}

#[test]
fn each_release_shows_its_split_its_lines_and_its_sleep() {
    needs!("root", "unshare", "ip", "go");
    let scene = scene();
    for release in releases("python") {
        let stacks = busy(&scene, &release, "plain 2");
        assert_split(&stacks, &format!("_start;*;<module>;main;{HEAVY}"), &format!("_start;*;<module>;main;{LIGHT}"));
        let slept = scene.off_cpu(r#"reason!="runqueue""#).under("<module>;main;rest;*;do_syscall_64_[k]");
        assert_near("the sleep", slept, 0.3 * SECOND, 0.5);

        assert_lines(&scene, "split.py", &["work", "heavy", "spin"].map(|function| (function, function)));
        assert!(status_of(&scene, "cpython").starts_with("CPython 3."));
    }
}

#[test]
fn threads_children_generators_coroutines_and_c_keep_their_order() {
    needs!("root", "unshare", "ip");
    let scene = scene();
    for release in some_releases() {
        let (method, task) = if release.name.ends_with("3.9") { ("", "") } else { ("Order.", "Handle.") };
        for (mode, heavy, light) in [
            ("threads", format!("start_thread;*;{HEAVY}"), format!("start_thread;*;{LIGHT}")),
            ("fork", HEAVY.into(), LIGHT.into()),
            ("async", format!("main;run;*;{task}_run;*;serve;produce;heavy"), format!("{task}_run;*;handle;light")),
            ("c", format!("through_c;{method}__init__;heavy"), "through_c;*;ffi_call;*;größe;light;spin".into()),
        ] {
            let stacks = busy(&scene, &release, &format!("{mode} 0.6"));
            stacks.assert_share(&heavy, 0.55..0.8);
            stacks.assert_share(&light, 0.2..0.4);
        }
    }
}

#[test]
fn the_last_of_1500_workers_has_its_frames() {
    needs!("root", "python3");
    let scene = Scene::new();
    scene.copy_in(&["python/workers.py"]);
    scene.record("-F 499 --signals cpu", "python3 -S workers.py 1500");
    assert!(scene.cpu().under("<module>;last_worker") > 0.5 * SECOND);
}

#[test]
fn a_program_that_loads_the_interpreter_as_a_stripped_library_has_its_frames() {
    needs!("root", "unshare", "ip");
    let scene = scene();
    scene.write("host.c", "int Py_BytesMain(int, char **); int main(int n, char **v) { return Py_BytesMain(n, v); }");
    // conda-forge's 3.15 comes without the library.
    for release in these(["3.9", "3.11", "3.14"]) {
        let (library, prefix) = (format!("lib{}.so.1.0", release.name.replace('-', "")), release.prefix.display());
        let link = format!("cc -o host host.c {library} -Wl,-rpath,/app");
        scene.run(&format!("strip -o {library} '{prefix}/lib/{library}' && {link}")).ok();
        let command = release.contained("env PYTHONHOME=/runtime ./host -S split.py plain 0.6");
        scene.record("-F 999 --signals cpu", &command);
        scene.cpu().of("host").assert_share(&format!("main;Py_BytesMain;*;<module>;main;{HEAVY}"), 0.4..0.75);
    }
}

#[test]
fn a_greenlets_stack_begins_at_its_own_entry() {
    needs!("root", "/usr/lib/python3/dist-packages/gevent");
    let scene = Scene::new();
    scene
        .record("-F 999 --signals cpu", &format!("/usr/bin/python3 '{}' 1", workload("python/greenlets.py").display()));
    let served = Stacks(scene.cpu().0.into_iter().filter(|line| line.0.contains(";serve;")).collect());
    assert_split(&served, "serve;heavy;spin", "serve;light;spin");
    // Neither a mark, nor the frames of the greenlet that started it.
    let is_whole = |stack: &str| stack.split(';').nth(1).is_some_and(|root| root.contains("greenlet"));
    assert!(served.0.iter().all(|line| is_whole(&line.0)), "{served:?}");
}

#[test]
fn with_perfs_trampolines_each_function_shows_once() {
    needs!("root", "unshare", "ip");
    let scene = scene();
    // The later one's trampolines keep a frame pointer.
    for release in these(["3.12", "3.15"]) {
        scene.record("-F 999 --signals cpu", &release.contained("python3 -S -X perf split.py 40 0.4"));
        let deep = format!("Py_BytesMain;*;<module>;main;{}*;work", "descend;".repeat(41));
        assert!(scene.cpu().under(&deep) > 0.3 * SECOND, "{:?}", scene.cpu());
    }
}

#[test]
fn a_deep_stack_is_whole_and_one_past_the_limit_is_marked() {
    needs!("root", "unshare", "ip");
    let scene = scene();
    let Some(release) = some_releases().into_iter().find(|release| !release.name.ends_with("3.9")) else { return };
    let deep = format!("_start;*;main;{}*;work", "descend;".repeat(701));
    busy(&scene, &release, "700 0.4").assert_share(&deep, 0.8..);
    busy(&scene, &release, "3000 0.4").assert_share("python3;[truncated];descend;*;work", 0.8..);
}

#[test]
fn a_thread_that_slept_before_the_agent_started_has_its_functions() {
    needs!("root", "unshare", "ip");
    let scene = scene();
    for release in releases("python") {
        let mut sleeper = scene.shell(&format!("exec {}", release.contained("python3 -S split.py asleep 1"))).start();
        sleeper.await_words("asleep");
        scene.run(&format!("sojourn record -d 300ms --signals offcpu -p {}", sleeper.pid())).ok();
        scene.off_cpu("").of("python3").assert_share("_start;*;<module>;main;*;do_syscall_64_[k]", 0.95..);
    }
}

#[test]
fn functions_that_are_freed_at_once_still_have_their_own_names() {
    needs!("root", "unshare", "ip");
    let scene = scene();
    for release in some_releases() {
        let command = release.contained("python3 -S churn.py 1.5");
        scene.record("-F 999 --signals cpu", &command);
        let (mut named, mut nameless) = (0, 0);
        for (stack, _) in scene.cpu().0 {
            let number =
                |frame: &str| frame.strip_prefix("outer_").or(frame.strip_prefix("inner_"))?.get(..7)?.parse().ok();
            let numbers: Vec<u32> = stack.split(';').filter_map(number).collect();
            let remainder = u32::from(stack.contains(";odd;run;"));
            assert!(numbers.iter().all(|it| *it == numbers[0] && it % 2 == remainder), "{stack}");
            named += numbers.len().min(1);
            nameless += usize::from(stack.contains(";run;[unknown]"));
        }
        println!("{}: {named} named, {nameless} nameless", release.name);
        assert!(named > 100 && nameless == 0);
    }
}

#[test]
#[ignore = "it takes half an hour"]
fn the_agents_memory_levels_off_while_functions_come_and_go() {
    needs!("root", "curl");
    let (scene, Some(release)) = (scene(), some_releases().pop()) else { return };
    let mut churn = scene.shell(&format!("exec {} churn.py 9999", release.program("python3"))).start();
    churn.await_words("started");
    assert_memory_levels_off(&scene, &release, &churn).assert_share("odd;run", 0.1..);
}

/// The program makes its own frame its caller, as a stale link can.
#[test]
fn frames_that_lead_in_a_circle_give_native_ones() {
    needs!("root", "/usr/bin/python3");
    let scene = Scene::new();
    let script = "import ctypes, os, sys, time
def inner():
    at = lambda address: ctypes.c_size_t.from_address(address)
    own, outer = (at(id(sys._getframe(0)) + 24).value, at(id(sys._getframe(1)) + 24).value)
    next(link for link in map(at, range(own, own + 72, 8)) if link.value == outer).value = own
    while time.process_time() < 0.8: pass
    os._exit(0)
inner()";
    scene.write("circle.py", script);
    scene.run("sojourn record -F 499 --signals cpu -- /usr/bin/python3 -S circle.py").ok();
    scene.cpu().assert_share("_start;*;PyEval_EvalCode;_PyEval_EvalFrameDefault", 0.7..);
    assert_eq!(scene.cpu().under("inner;inner"), 0.0);
}

#[test]
fn an_unknown_release_has_native_frames_and_a_line_in_the_status() {
    needs!("root");
    let scene = Scene::new();
    scene.write("future.c", "const long Py_Version = 0x036300f0; void PyEval_EvalCode(void) { for (volatile int n = 0; n < 1e8; n++); } int main(void) { PyEval_EvalCode(); }");
    let outcome = scene.run("cc -rdynamic -o future future.c && sojourn record -F 999 --signals cpu -- ./future").ok();
    let line = "CPython 3.99 in 1 process shows only native frames: it is not supported";
    assert!(outcome.stderr.contains(line) && status_of(&scene, "cpython") == line, "{}", outcome.stderr);
    scene.cpu().assert_share("main;PyEval_EvalCode", 0.8..);
}

#[test]
fn without_reading_memory_in_bpf_it_says_why_the_frames_are_native() {
    needs!("root", "/usr/bin/python3");
    let scene = scene();
    let record =
        "SOJOURN_CAPTURE_USER_MEMORY=never sojourn record --signals cpu -- /usr/bin/python3 split.py plain 0.3";
    scene.run(record).ok();
    assert!(status_of(&scene, "cpython").contains("only native frames: that takes BPF"), "{}", scene.manifest());
    assert_eq!(scene.cpu().under("spin"), 0.0);
}

#[test]
fn a_setting_leaves_runtimes_alone() {
    needs!("root", "/usr/bin/python3");
    let scene = scene();
    scene.run("SOJOURN_SYMBOLS_RUNTIMES=false sojourn record -- /usr/bin/python3 split.py plain 0.3").ok();
    scene.cpu().assert_share("_PyEval_EvalFrameDefault", 0.5..);
    assert_eq!((scene.cpu().under("spin"), status_of(&scene, "cpython")), (0.0, String::new()));
}

#[test]
fn the_offsets_are_those_of_each_releases_headers() {
    let folders = (9..=15).map(|minor| prepared(&format!("runtimes/python-3.{minor}/include/python3.{minor}")));
    let folders: Vec<_> = folders.collect();
    needs!(&folders[0]);
    let written = std::process::Command::new(in_checkout("scripts/cpython-offsets")).args(folders).run().ok().stdout;
    assert_eq!(written, std::fs::read_to_string(in_checkout("agent/runtimes/src/cpython/offsets.rs")).unwrap());
}
