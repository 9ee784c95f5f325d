//! Profiles that other tools wrote.

use crate::support::*;

#[test]
fn a_type_chooses_among_a_heap_profiles_and_its_legacy_form_is_refused_with_a_command_that_works() {
    needs!("go");
    let scene = Scene::new();
    scene.write("legacy", "heap profile: 1: 4096 [3: 12288] @ heapprofile\n1: 4096 [3: 12288] @ 0x401000 0x402000\n");
    let refusal = scene.run("sojourn report legacy");
    refusal.fails(1, "it is a legacy pprof heap profile");
    scene.run(&refusal.stderr.split('`').nth(1).unwrap().replace("PROGRAM FILE", "-symbolize=none legacy")).ok();
    let total = |kind: &str| scene.report(&format!("profile.pb.gz {kind}")).total();
    assert_eq!(["", "--type alloc_space", "--type alloc_objects"].map(total), [4096.0, 12288.0, 3.0]);
    assert!(scene.table("profile.pb.gz --type alloc_space").contains("# alloc_space: 12.0 KiB"));
    for kind in ["nonsense", "cpu"] {
        scene
            .run(&format!("sojourn report profile.pb.gz --type {kind}"))
            .fails(1, "choose from heap, alloc_objects, alloc, inuse_objects");
    }
}

#[test]
fn folded_stacks_count_samples_and_may_have_fractions_or_two_sides() {
    let scene = Scene::new();
    scene.write("returns", "main;a 10\rmain 2\r");
    for (name, text) in [("counts", "main;a 10\r\n"), ("fraction", "main;a 10.5\n"), ("sides", "main;a 10 20\n")] {
        scene.write(name, text);
    }
    for (arguments, total) in [
        ("counts", "10 samples"),
        ("counts --unit ms", "10.0 ms"),
        ("returns", "12 samples"),
        ("fraction", "10.5 samples"),
        ("sides", "20 samples"),
        ("sides --type before", "10 samples"),
    ] {
        let table = scene.table(arguments);
        assert!(table.contains(&format!(": {total}\n")) && table.contains("[.] a "), "{table}");
    }
    assert!(scene.table("fraction --format json").contains(r#""total": 10.5,"#));
    assert!(scene.run("sojourn diff counts fraction").ok().stdout.contains("+5.0%"));
}

#[test]
fn perfs_own_file_is_refused_with_a_command_that_gives_its_stacks_and_shares() {
    needs!("root", "perf");
    let scene = Scene::new();
    scene.build("cc", "split.c", "'my app: 2'", "-g");
    let outcome =
        scene.run("perf record -q -F 499 -e cpu-clock,page-faults --call-graph dwarf -- './my app: 2' 10").ok();
    let refusal = scene.run("sojourn report perf.data");
    refusal.fails(1, "it is perf's own format");
    let command = refusal.stderr.split('`').nth(1).unwrap().replace("FILE", "perf.data");
    let stacks = |flags| Stacks::parse(&scene.run(&format!("{command} --format folded {flags}")).ok().stdout);
    outcome.assert_sampled(stacks("").total(), 0.1);
    stacks("").of("my app: 2").assert_share("main;heavy;spin", 0.6..0.8);
    assert!(stacks("--type page-faults").total() > 10.0);
    scene.run(&format!("{command} --type cycles")).fails(1, "choose from cpu, page-faults");
}

#[test]
fn distinct_stacks_take_a_small_multiple_of_their_file() {
    let scene = Scene::new();
    // A tenth of the limit on a file. Few functions on ever new paths, and a new function in each frame.
    for (functions, times) in [(1000, 6), (u64::MAX, 18)] {
        let name = |nth: u64| {
            format!(
                "handler_{}",
                nth.wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(nth as u32 % 61) % functions.min(10_000_000_000)
            )
        };
        let mut text = String::new();
        for line in (0..).take_while(|line| line * 12 * (name(1).len() as u64 + 1) < 6 << 20) {
            text += &format!("main;{} 1\n", Vec::from_iter((0..12).map(|depth| name(line * 12 + depth))).join(";"));
        }
        scene.write("stacks", &text);
        for flags in ["-g", "", "--children"] {
            scene
                .run(&format!("ulimit -d {}; sojourn report stacks {flags} >/dev/null", times * text.len() / 1024))
                .ok();
        }
    }
}
