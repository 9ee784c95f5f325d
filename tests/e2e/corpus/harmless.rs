//! What one process or file does costs no other its profile, and the host nothing.

use super::lives::scene;
use super::*;
use rustix::process::Signal;

const SECOND_CHAIN: &str = "second;_start;*;main;in_second";

#[test]
fn a_hung_filesystem_stalls_no_other_profile() {
    needs!("root", "bindfs", "unshare", "curl", "/dev/fuse");
    let scene = scene();
    scene.run("mkdir source mounted && cp first source").ok();
    let server = scene.shell("unshare --mount bindfs -f -o attr_timeout=0,entry_timeout=0 source mounted").start();
    let inside = format!("nsenter --mount --target {} {}", server.pid(), scene.path("mounted/first").display());
    await_that("it is mounted", || scene.run(&format!("{inside} 0")).code == Some(0));
    let stuck = scene.shell(&format!("{inside} 60000")).start();
    let other = scene.shell("second 60000").start();
    await_that("it runs", || {
        scene.run(&format!("ps -o comm=,times= {} | grep 'first *[1-9]'", stuck.pid())).code == Some(0)
    });
    server.signal(Signal::STOP);

    let agent = Agent::start(&scene, &format!("--interval 1s -F 99 -p {},{}", stuck.pid(), other.pid()));
    agent.await_window();
    agent.await_window();
    let profile = agent.history("type=cpu");
    // Of so few samples, several can fall to its look at the clock.
    profile.of("second").assert_share(SECOND_CHAIN, 0.97..);
    assert!(profile.of("first").total() > 0.0 && profile.under("in_first") == 0.0);
    assert!(agent.metrics().sum("sojourn_agent_lost_total", "file_read") > 0.0);
    server.signal(Signal::CONT);
    await_that("its names return", || agent.history("type=cpu").under("first;_start;*;main;in_first") > 0.0);
}

#[test]
fn the_mount_of_an_ended_process_can_be_removed_while_its_window_is_open() {
    needs!("root", "unshare");
    let scene = scene();
    // The file lives on at another path, where a process still runs it.
    let story = "mkdir shared volume && cp first shared && mount --bind shared volume && volume/first 300 \
        && { shared/first 60000 & } && timeout 20 sh -c 'until umount volume; do sleep 0.2; done' && kill $!";
    let target = scene.start_behind_gate(&format!("exec unshare --mount sh -c \"{}\"", story.replace('$', "\\$")));
    let agent = Agent::start(&scene, &format!("--interval 1h -F 499 -p {}", target.pid()));
    scene.open_gate();
    target.wait().ok();
    agent.process.terminate().ok();
    scene.report("data").of("first").assert_share("first;_start;*;main;in_first", NEARLY_ALL);
}

#[test]
#[ignore = "it is long: make test-soak"]
fn descriptors_and_memory_stay_flat_over_10000_short_processes() {
    needs!("root", "curl");
    let scene = scene();
    let script = "lives many 10000; echo warm; read -r <&3; lives many 10000; echo done; read -r <&3";
    let mut target = scene.start_behind_gate(script);
    let agent = Agent::start(&scene, &format!("--interval 1s -F 199 -p {}", target.pid()));
    let mut settled = |words| {
        scene.open_gate();
        target.await_words(words);
        // An ended process's labels are kept for 15 s.
        (0..9).for_each(|_| agent.await_window());
        let files = scene.run(&format!("ls -l /proc/{}/fd | grep -vc socket:", agent.process.pid())).ok().stdout;
        [files.trim().parse::<u64>().unwrap(), agent.process.anonymous_kib()]
    };
    let ([files, kib], [files_after, kib_after]) = (settled("warm"), settled("done"));
    println!("descriptors {files} to {files_after}, KiB {kib} to {kib_after}");
    assert!(files_after <= files + 1 && kib_after < kib + 2048);
    // So many calls pass the budget, so their count is an estimate.
    assert_near("the processes", agent.metrics().calls(r#"syscall="execve""#), 20_000.0, 0.25);
}

#[test]
fn a_malformed_section_costs_its_own_binary_its_names_and_nothing_more() {
    needs!("root", "readelf");
    let scene = scene();
    for (section, still_has) in [
        (".debug_info", "first;_start;*;main;in_first"),
        (".debug_abbrev", "first;_start;*;main;in_first"),
        (".debug_line", "first;_start;*;main;in_first"),
        (".eh_frame", "first;_start;*;main;in_first"),
        (".eh_frame_hdr", "first;_start;*;main;in_first"),
        (".symtab", "main;in_first;middle;innermost"),
        (".shstrtab", "first;_start;*;main;in_first"),
    ] {
        scene.build_named("first", "-g");
        let row = scene.run(&format!(r"readelf -SW first | sed -n 's/.*] \{section} //p'")).ok().stdout;
        let [offset, size] =
            [2, 3].map(|at| usize::from_str_radix(row.split_whitespace().nth(at).unwrap(), 16).unwrap());
        let mut bytes = std::fs::read(scene.path("first")).unwrap();
        bytes[offset..offset + size].fill(0xf7);
        scene.write("damaged", bytes);
        let profile = scene.profile("sh -c 'install damaged first; first; second'");
        profile.of("first").assert_share(still_has, NEARLY_ALL);
        profile.of("second").assert_share(SECOND_CHAIN, NEARLY_ALL);
    }
}

#[test]
fn names_that_are_hostile_or_not_utf_8_stay_text_and_lose_no_sample() {
    needs!("root", "go", "objcopy");
    let scene = Scene::with(&["shapes"]);
    scene.run(r"objcopy --redefine-sym $'plain=pl\xffain' --strip-symbol spin shapes $'sha\xfepes'").ok();
    let profile = scene.profile(r"$'sha\xfepes' hostile");
    profile.assert_share(r#"\u{1b}[2J\xff\n<b>:");_start;*;pl\xffain"#, NEARLY_ALL);
    let own = scene.run("sojourn report").ok().stdout;
    assert!(own.contains(r"pl\xffain") && !own.contains('\x1b'), "{own}");
    for format in ["table", "svg"] {
        let shown = scene.run(&format!("sojourn report --children --format {format}")).ok().stdout;
        assert!(shown.contains("[2J") && shown.contains(r"sha\xfepes+0x") && !shown.contains('\x1b'));
        assert_eq!(shown.contains("<b>"), format == "table");
    }
    let top = scene.run("go tool pprof -top -sample_index=samples sojourn.data/cpu.pb.gz").ok().stdout;
    let samples = scene.report("--type cpu").total() / scene.manifest()["period_nanos"].as_f64().unwrap();
    assert!(top.contains(&format!("Total samples = {samples} ")) && top.contains(r"pl\xffain"), "{top}");
}
