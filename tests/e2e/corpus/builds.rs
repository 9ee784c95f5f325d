//! However the program was built.

use super::*;

const CHAIN: &str = "shapes;_start;*;main;plain;spin";

#[test]
fn any_linker_and_any_layout_gives_whole_stacks() {
    needs!("root", "ld.gold", "ld.lld", "mold");
    let scene = Scene::new();
    for flags in [
        "-pie",
        "-no-pie",
        "-static",
        "-static-pie",
        "-fuse-ld=gold",
        "-fuse-ld=lld",
        "-fuse-ld=lld -Wl,--no-rosegment,--image-base=0x7000000 -no-pie",
        "-fuse-ld=mold",
        "-Wl,-z,noseparate-code,-z,max-page-size=0x200000",
        "-no-pie -Wl,--section-start=.text=0x3000000",
        "-Wl,--no-eh-frame-hdr",
        "-Wl,--build-id=none",
        "-Wl,--build-id=0xab",
        &format!("-Wl,--build-id=0x{}", "ab".repeat(300)),
        &format!("{NO_TABLES} -g"),
        &format!("{NO_TABLES} -g -gz"),
    ] {
        scene.build("cc", "shapes.c", "shapes", flags);
        scene.assert_chain("shapes plain", CHAIN);
        assert!(NEARLY_ALL.contains(&scene.share_ending("root")), "{flags}");
    }
}

#[test]
fn rules_that_only_the_debug_file_has_are_used() {
    needs!("root", "objcopy");
    let scene = Scene::new();
    scene.build("cc", "shapes.c", "shapes", &format!("{NO_TABLES} -g"));
    scene.run("objcopy --only-keep-debug shapes it.debug && objcopy -S --add-gnu-debuglink=it.debug shapes").ok();
    scene.assert_chain("shapes plain", CHAIN);
    assert!(NEARLY_ALL.contains(&scene.share_ending("root")));
}

#[test]
fn a_file_without_section_headers_has_its_rules_and_its_dynamic_names() {
    needs!("root");
    let scene = Scene::new();
    scene.build("cc", "shapes.c", "shapes", "-rdynamic");
    let mut bytes = std::fs::read(scene.path("shapes")).unwrap();
    // The headers' offset, and then their size, count and index of names.
    bytes[0x28..0x30].fill(0);
    bytes[0x3a..0x40].fill(0);
    scene.write("headless", bytes);
    scene.run("install headless shapes").ok();
    scene.assert_chain("shapes plain", "shapes;_start;*;main");
}

#[test]
fn builds_that_share_a_build_id_keep_their_own_rules_and_names() {
    needs!("root");
    let scene = Scene::new();
    let id = format!("-Wl,--build-id=0x{}", "cd".repeat(20));
    scene.build_named("first", &id);
    scene.build_named("second", &format!("{id} -O0"));
    let profile = scene.profile("sh -c 'first; second'");
    profile.of("first").assert_share("first;_start;*;main;in_first", NEARLY_ALL);
    profile.of("second").assert_share("second;_start;*;main;in_second", NEARLY_ALL);
}

#[test]
fn code_without_unwind_data_is_followed_and_counts_as_recovered_unless_it_has_frame_pointers() {
    needs!("root");
    let scene = Scene::new();
    for (flags, end) in [("-O0 -fno-omit-frame-pointer", "root"), ("-O2", "recovered"), ("-Os", "recovered")] {
        scene.build("cc", "shapes.c", "shapes", &format!("{NO_TABLES} {flags}"));
        scene.assert_chain("shapes plain", CHAIN);
        assert!(NEARLY_ALL.contains(&scene.share_ending(end)), "{flags}");
        scene.build("cc", "landings.c", "landings", &format!("{NO_TABLES} {flags}"));
        scene.assert_chain("landings prologue", "landings;_start;*;main;prologues");
        scene.assert_chain("landings noreturn", "landings;_start;*;main;never_returns;last_words;plain;spin");
    }
}

#[test]
fn musl_which_has_neither_unwind_data_nor_frame_pointers_leads_back_to_its_callers() {
    needs!("root", "musl-gcc");
    let scene = Scene::new();
    for flags in ["", "-static", &format!("-static -Os {NO_TABLES}")] {
        for name in ["shapes", "landings", "libc_calls"] {
            scene.build("musl-gcc", &format!("{name}.c"), name, flags);
        }
        for (command, chain) in [
            ("shapes plain", CHAIN),
            ("shapes vdso", "shapes;_start;*;main;read_clock"),
            ("shapes signal", "shapes;_start;*;main;*;handler;plain;spin"),
            ("landings altstack", "landings;_start;*;main;interrupted;*;handler;plain;spin"),
            ("libc_calls sort", "libc_calls;_start;*;main;sort"),
            ("libc_calls format", "libc_calls;_start;*;main;format"),
            ("shapes thread", "worker;plain;spin"),
        ] {
            scene.assert_chain(command, chain);
            assert!(NEARLY_ALL.contains(&scene.share_ending("recovered")), "{command} {flags}");
        }
        scene.run("sojourn record -- libc_calls nap").ok();
        scene.off_cpu(r#"reason="sleep""#).assert_share("libc_calls;_start;*;main;nap;usleep", NEARLY_ALL);
    }
}
