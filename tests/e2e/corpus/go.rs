//! Go, from the oldest release that we read to the newest.

use super::*;
use std::path::Path;

const FROM_MAIN: &str = "golang;runtime.goexit;runtime.main;main.main;main.repeat";
const INLINED: &str = "main.outer;main.middle;main.innermost";

fn build(scene: &Scene, go: &Path, variables: &str, flags: &str) {
    let (folder, output) = (workload("golang"), scene.path("golang"));
    let settings =
        format!("GOTOOLCHAIN=local GOFLAGS=-buildvcs=false CGO_CFLAGS='-O2 -fomit-frame-pointer' {variables}");
    let command = format!("env -u GOROOT {settings} '{}' build {flags} -o '{}'", go.display(), output.display());
    scene.run(&format!("cd '{}' && {command}", folder.display())).ok();
}

/// The samples outside the runtime's own threads and goroutines, which must be whole too.
fn profile(scene: &Scene, shape: &str) -> Stacks {
    println!("{shape}");
    let mut profile = scene.profile(&format!("golang {shape}"));
    profile.assert_share("[truncated]", ..0.01);
    let is_housekeeping = |stack: &str| stack.contains(";runtime.sysmon") || stack.starts_with("golang;runtime.mcall");
    profile.0.retain(|(stack, _)| !is_housekeeping(stack));
    profile
}

fn check_pure_go(go: &Path) {
    let scene = Scene::new();
    for flags in ["-buildmode=pie -ldflags=-s", "", "-ldflags='-s -w'"] {
        build(&scene, go, "CGO_ENABLED=0", flags);
        profile(&scene, "inlined").assert_share(&format!("{FROM_MAIN};{INLINED}"), NEARLY_ALL);
        scene.assert_lines("golang/main.go", "main.", &["middle", "outer"]);
    }
    for (shape, chain) in [
        ("goroutine", format!("golang;runtime.goexit;*;main.worker;main.repeat;{INLINED}")),
        ("clock", FROM_MAIN.into()),
        ("system", FROM_MAIN.into()),
    ] {
        profile(&scene, shape).assert_share(&chain, NEARLY_ALL);
    }
    scene.cpu().assert_share("main.repeat;main.dump;runtime.Callers;runtime.callers;runtime.systemstack", 0.5..);
    let growth = profile(&scene, "growth");
    assert!(growth.under("runtime.copystack") > 0.0);
    assert_near(
        "growth",
        growth.under("golang;runtime.goexit;*;runtime.copystack"),
        growth.under("runtime.copystack"),
        0.01,
    );

    for (shape, frames) in [("deep", "main.descend;".repeat(1000)), ("wide", "main.widen;".repeat(60))] {
        scene.run(&format!("sojourn record -F 199 -- golang {shape}")).ok();
        let (profile, chain) = (scene.cpu(), format!("{FROM_MAIN};*;{frames}main.repeat;{INLINED}"));
        assert_near(shape, profile.under(&chain), profile.under("main.innermost"), 0.01);
        profile.assert_share(&chain, 0.9..);
    }
    let sleeper = scene.shell("golang sleep").start();
    scene.run(&format!("sojourn record -d 1s -p {}", sleeper.pid())).ok();
    assert!(
        scene.off_cpu(r#"reason="sleep""#).under(&format!("{FROM_MAIN};*;main.block;syscall.Nanosleep")) > 0.5 * SECOND
    );
    scene.off_cpu("").assert_share("[truncated]", ..0.01);
}

fn check_cgo(go: &Path) {
    let scene = Scene::new();
    let to_c = "main.callC;*;runtime.cgocall;*;runtime.asmcgocall;*;c_outer";
    let to_go = "*;crosscall2;runtime.cgocallback;*;main.calledBack";
    for flags in ["", "-buildmode=pie -ldflags='-w -extldflags=-fuse-ld=lld'", "-ldflags='-w -extldflags=-static'"] {
        build(&scene, go, "CGO_ENABLED=1", flags);
        profile(&scene, "cgo").assert_share(&format!("{FROM_MAIN};*;{to_c};spin"), NEARLY_ALL);
        profile(&scene, "callback")
            .assert_share(&format!("{FROM_MAIN};*;{to_c};{to_go};main.repeat;{INLINED}"), NEARLY_ALL);
    }
    let thrice = format!("{FROM_MAIN};*;{to_c};{to_go};{to_c};{to_go};{to_c};spin");
    profile(&scene, "nested").assert_share(&thrice, NEARLY_ALL);
    profile(&scene, "c-thread").assert_share(&format!("c_worker;c_outer;{to_go};main.repeat;{INLINED}"), NEARLY_ALL);
}

#[test]
fn the_oldest_go_has_whole_stacks_with_names_lines_and_inlined_calls() {
    let go = prepared("go-oldest/bin/go");
    needs!("root", "go", "ld.lld", &go);
    check_pure_go(&go);
    check_cgo(&go);
}

#[test]
fn the_newest_go_has_whole_stacks_with_names_lines_and_inlined_calls() {
    let go = newest_go();
    needs!("root", "go", "ld.lld", &go);
    check_pure_go(&go);
    check_cgo(&go);
}
