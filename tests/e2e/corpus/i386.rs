//! 32-bit x86 programs.

use super::*;

const LIBC: &str = "/usr/lib32/libc.a";
/// Debian's gcc-multilib would link the kernel's headers into place, but it conflicts with the arm64 compiler.
const I386: &str = "-m32 -idirafter /usr/include/x86_64-linux-gnu";

/// Whether the test must be skipped.
fn lacks_i386(scene: &Scene) -> bool {
    scene.build("cc", "shapes.c", "shapes", I386);
    scene.run("shapes plain 0").code != Some(0) && skip("the kernel runs no 32-bit programs")
}

#[test]
fn a_32_bit_program_has_whole_stacks_and_names_on_a_cpu() {
    needs!("root", "clang", LIBC);
    let scene = Scene::new();
    if lacks_i386(&scene) {
        return;
    }
    scene.build("cc", "shapes.c", "static", &format!("{I386} -static"));
    scene.build("cc", "shapes.c", "framed", &format!("{I386} {NO_TABLES} -fno-omit-frame-pointer"));
    scene.build("cc", "shapes.c", "bare", &format!("{I386} {NO_TABLES}"));
    scene.build("clang", "shapes.c", "by-clang", &format!("{I386} {NO_TABLES} -fno-omit-frame-pointer"));
    scene.build("cc", "shapes.c", "debug-frame", &format!("{I386} {NO_TABLES} -g -gz"));
    scene.build("cc", "inlined.c", "inlined", &format!("{I386} -g"));
    scene.build("cc", "libc_calls.c", "libc_calls", I386);
    scene.build("cc", "landings.c", "landings", &format!("{I386} -fno-builtin"));
    scene.build("cc", "restorer.c", "restorer", I386);
    let plain = "_start;*;main;plain;spin";
    let cases = [
        ("shapes", "plain", plain),
        ("shapes", "signal", "_start;*;main;*;handler;plain;spin"),
        ("shapes", "thread", "worker;plain;spin"),
        ("shapes", "vdso", "_start;*;main;read_clock"),
        ("shapes", "kernel", "_start;*;main;read_zeros;*;__kernel_vsyscall"),
        ("static", "signal", "_start;*;main;*;handler;plain;spin"),
        ("restorer", "plain", "_start;*;main;raise;*;handler;spin"),
        ("restorer", "rt", "_start;*;main;raise;*;handler;spin"),
        ("framed", "plain", plain),
        ("framed", "thread", "worker;plain;spin"),
        ("bare", "plain", plain),
        ("by-clang", "plain", plain),
        ("debug-frame", "plain", plain),
        ("inlined", "", "_start;*;main;outer;middle;innermost"),
        ("libc_calls", "sort", "_start;*;main;sort"),
        ("landings", "plt", "_start;*;main;stubs"),
        ("landings", "noreturn", "_start;*;main;never_returns;last_words;plain;spin"),
    ];
    // A thread has the name of the link that started it.
    let run = |(nth, (program, shape, _))| {
        // These go by the wall clock, so on a busy machine they need longer for as many samples.
        let ms = if ["vdso", "kernel", "sort"].contains(&shape) { 400 } else { 80 };
        format!("ln -s {program} case{nth} && case{nth} {shape} {ms}")
    };
    scene.write("all", Vec::from_iter(cases.into_iter().enumerate().map(run)).join("\n"));
    let profile = scene.profile("sh all");
    for (nth, (program, shape, chain)) in cases.into_iter().enumerate() {
        println!("{program} {shape}");
        let own = profile.of(&format!("case{nth}"));
        // Each run has few samples, so those in its start and its exit are a large share.
        own.assert_share(chain, 0.75..);
        own.assert_share("[truncated]", ..0.05);
    }
    assert!(profile.under("main;stubs;labs@plt") > 0.0, "{profile:?}");
}

#[test]
fn a_32_bit_program_has_the_stacks_and_reasons_of_its_waits_and_no_64_bit_names_of_calls() {
    needs!("root", LIBC);
    let scene = Scene::new();
    if lacks_i386(&scene) {
        return;
    }
    scene.build("cc", "libc_calls.c", "libc_calls", I386);
    scene.record("", "libc_calls nap 500");
    scene.off_cpu(r#"reason="sleep""#).assert_share("_start;*;main;nap;usleep;*;__kernel_vsyscall", NEARLY_ALL);
    let metrics = scene.metrics();
    // The C library sleeps by one of the two forms of `clock_nanosleep`. On x86-64, 267 is `readlinkat`.
    let sleeps = ["compat_267", "compat_407"].map(|name| metrics.calls_or_zero(&format!("syscall=\"{name}\"")));
    assert!(sleeps[0] + sleeps[1] > 20.0 && metrics.calls_or_zero(r#"syscall="readlinkat""#) == 0.0, "{sleeps:?}");

    // It has slept since before the agent came, and its reason depends on the call's first argument.
    scene.write(
        "read.c",
        "int read(), puts(), fflush(); int main(void) { char it; puts(\"ready\"); fflush(0); read(0, &it, 1); }",
    );
    scene.run("cc -m32 -o reader read.c && mkfifo pipe").ok();
    let mut reader = scene.shell("exec reader <>pipe").start();
    reader.await_words("ready");
    scene.run(&format!("sojourn record -d 1s -p {}", reader.pid())).ok();
    scene.off_cpu(r#"reason="pipe""#).assert_share("_start;*;main;read;__kernel_vsyscall", NEARLY_ALL);
}

#[test]
#[ignore = "building Go's runtime for i386 takes ten seconds"]
fn a_stripped_32_bit_go_program_has_whole_stacks_and_names() {
    needs!("root", LIBC, newest_go());
    let scene = Scene::new();
    if lacks_i386(&scene) {
        return;
    }
    let source = "package main\n//go:noinline\nfunc outer() { inner() }\nvar sum int\n\
        func inner() { for i := 0; i < 500000000; i++ { sum += i } }\nfunc main() { outer() }";
    scene.write("spin.go", source);
    scene
        .run(&format!(
            "env -u GOROOT GOARCH=386 CGO_ENABLED=0 '{}' build -ldflags='-s -w' spin.go",
            newest_go().display()
        ))
        .ok();
    scene.profile("spin").assert_share("runtime.goexit;runtime.main;main.main;main.outer;main.inner", 0.9..);
}
