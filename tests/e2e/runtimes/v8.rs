//! Node.js.

use super::{Release, assert_memory_levels_off, assert_split, releases};
use crate::support::*;
use std::collections::HashMap;

/// Each with how many steps of the workload's loop take about 30 µs there.
const INTERPRETED: (&str, u32) = ("--no-opt --no-maglev --no-sparkplug", 1000);
const BASELINE: (&str, u32) = ("--no-opt --no-maglev --always-sparkplug", 2000);
const MAGLEV: (&str, u32) = ("--maglev --no-turbofan", 20_000);
const TURBOFAN: (&str, u32) = ("", 20_000);
const CHURN: &str = "--allow-natives-syntax --expose-gc node/churn.js";

fn scene() -> Scene {
    let scene = Scene::new();
    scene.copy_in(&["node"]);
    scene
}

/// Each function with a file and a line, and the percentage of the last recording's samples that show it there.
fn places(scene: &Scene) -> Vec<(String, String, u32, f64)> {
    let row = |row: &str| {
        let [share, _, _, name, place] = row.split_whitespace().collect::<Vec<_>>().try_into().ok()?;
        let (file, line) = place.rsplit_once(':')?;
        Some((name.into(), file.into(), line.parse().unwrap_or(0), share.strip_suffix('%')?.parse().ok()?))
    };
    scene.table("--sort symbol,srcline").lines().filter_map(row).collect()
}

fn assert_lines(scene: &Scene) {
    let (source, places) = (scene.read("node/split.js"), places(scene));
    // The other loop of `round` has 30%.
    for (function, least) in [("spin", 0.9), ("heavy", 0.9), ("Light", 0.9), ("round", 0.55), ("busy", 0.9)] {
        let line = 1 + source.lines().position(|line| line.ends_with(&format!("// in {function}"))).unwrap() as u32;
        let its: Vec<_> = places.iter().filter(|place| place.0 == function).collect();
        let there: f64 = its.iter().filter(|place| (&*place.1, place.2) == ("split.js", line)).map(|it| it.3).sum();
        let all: f64 = its.iter().map(|place| place.3).sum();
        assert!(there / all >= least, "{function} is not at line {line}: {its:?}");
    }
}

/// Checks the lines and the waits. Gives the busy stacks, and the two chains that they should show.
fn profile(release: &Release, (flags, steps): (&str, u32), seconds: f64, thread: &str) -> (Stacks, [String; 2]) {
    println!("{} {flags} {thread}", release.name);
    let scene = scene();
    let command = release.contained(&format!("node {flags} node/split.js {seconds} {steps} {thread}"));
    scene.record("-F 999 --signals cpu,offcpu", &command);
    // By a native frame, so that stacks without names count too.
    let is_busy = |stack: &str| stack.contains(";node::Environment::RunTimers;") || stack.contains(";[truncated];");
    let busy = Stacks(scene.cpu().0.into_iter().filter(|line| is_busy(&line.0)).collect());
    let root = if thread.is_empty() { "_start;*;node::Start" } else { "start_thread" };
    let chain = |callee| format!("{root};*;Builtins_JSEntry;*;listOnTimeout;busy;round;{callee};spin");
    assert_lines(&scene);

    let waits = scene.off_cpu("");
    for chain in ["nap;*;v8::internal::Builtin_AtomicsWait", "awaitChild;execFileSync;spawnSync;*;uv_run"] {
        let seconds = waits.under(&format!("{root};*;{chain}")) / SECOND;
        assert!(seconds >= 0.05, "{chain} has {seconds} s of {:#?}", waits.of("node"));
    }
    (busy, ["heavy", "Light"].map(chain))
}

fn assert_split_on_each_release(tier: (&str, u32)) {
    needs!("root", "unshare", "ip");
    for release in releases("nodejs") {
        let (busy, [heavy, light]) = profile(&release, tier, 2.0, "");
        assert_split(&busy, &heavy, &light);
    }
}

/// A short run, so the shares are rough.
fn assert_chains(release: &Release, tier: (&str, u32), thread: &str) {
    let (busy, [heavy, light]) = profile(release, tier, 0.5, thread);
    busy.assert_share(&heavy, 0.6..0.8);
    busy.assert_share(&light, 0.2..0.4);
}

#[test]
fn interpreted_functions_have_their_shares_lines_and_waits() {
    assert_split_on_each_release(INTERPRETED);
}

#[test]
fn optimized_functions_have_their_shares_lines_and_waits() {
    assert_split_on_each_release(TURBOFAN);
}

#[test]
fn baseline_code_in_a_worker_thread_has_its_lines() {
    needs!("root", "unshare", "ip");
    releases("nodejs").iter().for_each(|release| assert_chains(release, BASELINE, "worker"));
}

#[test]
fn maglevs_code_has_its_inlined_functions() {
    needs!("root", "unshare", "ip");
    let has_it = |release: &&Release| {
        let question = format!("'{}' -p process.config.variables.v8_enable_maglev", release.program("node"));
        Scene::new().run(&question).ok().stdout.trim() == "1"
    };
    releases("nodejs").iter().filter(has_it).for_each(|release| assert_chains(release, MAGLEV, ""));
}

#[test]
fn threads_that_never_wake_show_their_functions() {
    needs!("root");
    let scene = scene();
    for release in releases("nodejs") {
        let mut node =
            scene.shell(&format!("'{}' --allow-natives-syntax node/asleep.js", release.program("node"))).start();
        node.await_words("asleep");
        // A recording that starts while they still settle has little else.
        await_that("both waits have their names", || {
            scene.run(&format!("sojourn record --signals offcpu -d 300ms -p {}", node.pid())).ok();
            let waits = scene.off_cpu("");
            let chains = ["_start;*;settle;inMain", "start_thread;*;settle;inWorker"];
            chains
                .iter()
                .all(|it| waits.under(&format!("{it};doze;*;v8::internal::Builtin_AtomicsWait")) > 0.2 * SECOND)
        });
        let functions = scene.table("--type offcpu --idle --sort symbol,srcline");
        assert!(functions.lines().any(|row| row.contains(" doze ") && row.ends_with(" asleep.js:9")), "{functions}");
    }
}

#[test]
fn webassembly_has_its_functions_names_and_its_place_among_javascript() {
    needs!("root", "unshare", "ip");
    let scene = scene();
    for release in releases("nodejs") {
        println!("{}", release.name);
        scene.record("-F 999 --signals cpu,offcpu", &release.contained("node node/wasm.js 1.2"));
        let is_wasm = |stack: &str| stack.contains(";work;") && !stack.contains(";compile");
        let busy = Stacks(scene.cpu().0.into_iter().filter(|line| is_wasm(&line.0)).collect());
        // The samples from before a module is first read have only `[wasm]`.
        let named = Stacks(busy.0.iter().filter(|line| !line.0.contains(";[wasm]")).cloned().collect());
        assert!(named.total() > 0.8 * busy.total(), "{busy:?}");
        assert_split(&named, "_start;*;work;*;heavy;spin", "_start;*;work;*;light;spin");
        // A wrapper is no JavaScript function.
        let is_wrapped = |stack: &str| stack.split_once(";work;").is_some_and(|it| it.1.starts_with("(anonymous"));
        let wrapped: f64 = named.0.iter().filter(|line| is_wrapped(&line.0)).map(|line| line.1).sum();
        assert!(wrapped < 0.01 * named.total(), "{named:?}");
        let waits = scene.off_cpu("");
        assert!(waits.under("work;*;leave;wasm-function[5];*;back") > 0.1 * SECOND, "{:?}", waits.of("node"));
    }
}

#[test]
fn no_name_is_wrong_while_modules_of_webassembly_take_each_others_places() {
    needs!("root");
    let (scene, Some(release)) = (scene(), releases("nodejs").pop()) else { return };
    let node = format!("'{}' --expose-gc", release.program("node"));
    scene.record("-F 999 --signals cpu", &format!("{node} node/wasm.js 1 churn"));
    let cpu = scene.cpu();
    let under = |lane, digit| cpu.under(&format!("lane{lane};*;spin{digit}"));
    assert_eq!(under(0, 1) + under(1, 0), 0.0);
    assert!(under(0, 0) + under(1, 1) > 0.0, "{cpu:?}");
}

/// The role and the identity of a function that `churn.js` made.
fn generated(name: &str) -> Option<(&str, &str)> {
    let (role, id) = name.split_once('_')?;
    (["make", "outer", "between", "inner"].contains(&role) && id.starts_with(char::is_numeric)).then_some((role, id))
}

/// Gives the weight of the stacks that have a generated function's name.
fn assert_no_wrong_name(stacks: &Stacks) -> f64 {
    let is_named = |(stack, _): &&(String, f64)| {
        let lane = stack.split(';').find_map(|frame| frame.strip_prefix("lane"));
        let (roles, ids): (Vec<_>, Vec<_>) = stack.split(';').filter_map(generated).unzip();
        let is_of_lane = |id: &&str| *id == ids[0] && lane.is_none_or(|lane| id.starts_with(lane));
        let ranks = roles.iter().map(|role| ["outer", "between", "inner"].iter().position(|it| it == role));
        assert!(ids.iter().all(is_of_lane) && ranks.is_sorted_by(|a, b| a < b), "a wrong name in {stack}");
        !ids.is_empty() && lane.is_some()
    };
    stacks.0.iter().filter(is_named).map(|line| line.1).sum()
}

/// One process compacts its heap at each collection. The other gives the places of dead objects to new ones.
fn churn(release: &Release, seconds: u32) -> String {
    let node = release.program("node");
    format!("'{node}' --compact-on-every-full-gc {CHURN} {seconds} & '{node}' {CHURN} {seconds} && wait $!")
}

fn assert_churn(seconds: u32) {
    needs!("root");
    let scene = scene();
    for release in releases("nodejs") {
        scene.write("churn", churn(&release, seconds));
        scene.record("-F 499 --signals cpu", "sh churn");
        let stacks = scene.cpu();
        let (named, all) = (assert_no_wrong_name(&stacks), stacks.under("exercise"));
        println!("{}: {:.2} s under `exercise`, {:.2} s of it named", release.name, all / SECOND, named / SECOND);
        // How many die before they are read depends on the machine's load.
        assert!(named > 0.0);
        let lines = HashMap::from([("make", 1..=11), ("inner", 2..=5), ("between", 6..=6), ("outer", 7..=9)]);
        for (name, file, line, _) in places(&scene) {
            let Some((role, id)) = generated(&name) else { continue };
            assert!(file == format!("file_{id}.js") && lines[role].contains(&line), "{name} is at {file}:{line}");
        }
    }
}

#[test]
fn no_name_is_wrong_while_code_is_moved_replaced_and_discarded() {
    assert_churn(2);
}

#[test]
#[ignore = "it takes half a minute for each release"]
fn no_name_is_wrong_in_a_long_run() {
    assert_churn(10);
}

#[test]
#[ignore = "it takes half an hour"]
fn the_agents_memory_levels_off_while_scripts_come_and_go() {
    needs!("root", "curl");
    let (scene, Some(release)) = (scene(), releases("nodejs").pop()) else { return };
    let node = scene.shell(&format!("'{}' {CHURN} 9999", release.program("node"))).start();
    assert!(assert_no_wrong_name(&assert_memory_levels_off(&scene, &release, &node)) > 0.0);
}
