//! Each way in which a C program can hold the thread context, and Go's labels.

use super::{GCC, build_go, scene};
use crate::spans::span;
use crate::support::*;

const MODELS: [(&str, &str); 3] =
    [("descriptor", "-mtls-dialect=desc"), ("dynamic", "-mtls-dialect=trad"), ("initial", "-ftls-model=initial-exec")];

#[test]
#[ignore = "make test-arm64"]
fn every_model_of_thread_local_storage_is_read_with_glibc_and_with_musl() {
    let musl = in_checkout("target/musl-arm64");
    needs!("qemu-system-aarch64", GCC, "cpio", prepared("arm64/vmlinuz"), &musl);
    let (scene, mut lines) = (scene(&[]), Vec::new());
    scene
        .run(&format!("install -D '{}'/lib/aarch64-linux-musl/libc.so root/lib/ld-musl-aarch64.so.1", musl.display()))
        .ok();
    let export = format!("-Wl,--export-dynamic-symbol=otel_thread_ctx_v1 '{}'", workload("span_library.c").display());
    for (library, flags, models) in [
        ("glibc", String::new(), &MODELS[..]),
        ("musl", format!("-specs '{0}/specs' -L '{0}/lib/aarch64-linux-musl'", musl.display()), &MODELS[..2]),
    ] {
        scene.build(GCC, "spans.c", &format!("root/bin/{library}-own"), &format!("{flags} {export}"));
        scene.build(GCC, "spans.c", &format!("root/bin/{library}-loader"), &flags);
        lines.push((format!("{library}-program"), format!("{library}-own"), String::new()));
        for (model, more) in models {
            let name = format!("{library}-{model}");
            scene.build(GCC, "span_library.c", &format!("root/{name}.so"), &format!("{flags} -shared -fPIC -s {more}"));
            lines.push((name.clone(), format!("{library}-loader"), format!("/{name}.so")));
        }
    }
    let without_room = "env GLIBC_TUNABLES=glibc.rtld.optional_static_tls=0 glibc-loader";
    lines.push(("glibc-late".into(), without_room.into(), "/glibc-descriptor.so".into()));
    let script = lines.iter().map(|(name, program, library)| {
        let report = |part, kind, selector| {
            format!(
                "part {name}.{part}; sojourn report --format folded --type {kind} --selector '{selector}' 2>/dev/null\n"
            )
        };
        format!(
            "part {name}.log; {program} {name} tls_v1 {library} & sleep 1; sojourn record -F 97 -d 4s -p $!; kill $!\n"
        ) + &report("first", "cpu", span(1))
            + &report("waits", "offcpu", span(3))
    });
    let guest = Guest::run_arm64(&scene, "", &String::from_iter(script));
    for (name, ..) in &lines {
        println!("{name}");
        let [first, waits] = ["first", "waits"].map(|part| Stacks::parse(&guest.part(&format!("{name}.{part}"))));
        assert!(first.under("in_first") > 0.0 && first.under("in_second") + first.under("in_none") == 0.0, "{first:?}");
        waits.assert_share("await_lock", NEARLY_ALL);
    }
}

#[test]
#[ignore = "make test-arm64"]
fn a_running_goroutine_has_the_span_of_its_labels() {
    needs!("qemu-system-aarch64", "cpio", prepared("arm64/vmlinuz"), prepared("go-newest"), prepared("go-oldest"));
    let (scene, releases) = (scene(&[]), ["oldest", "newest"]);
    let script = releases.map(|release| {
        build_go(&scene, release, "parked.go", release, "-ldflags='-s -w'");
        format!(
            "part {release}.log; sojourn record -F 97 -- {release} 6 spin
             part {release}; sojourn report --format folded --selector 'span_id=\"00000000000000b2\"' 2>/dev/null\n"
        )
    });
    let guest = Guest::run_arm64(&scene, "", &script.concat());
    for stacks in releases.map(|release| Stacks::parse(&guest.part(release))) {
        assert!(stacks.under("main.spinInSpan") > SECOND && stacks.under("main.spinOutside") == 0.0, "{stacks:#?}");
    }
}
