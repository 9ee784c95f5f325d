//! The command line: statuses, errors, folders and inputs.

use crate::support::*;

#[test]
fn a_bad_config_exits_with_2_and_names_the_key_and_its_line() {
    let scene = Scene::new();
    scene.write("unknown.yaml", "frequency: 19\nstore:\n  max_sise: 1GiB\n");
    scene.write("bad.yaml", "\u{feff}# a comment\r\n\r\ninterval: often\r\n");
    // No process has this pid, so an agent that took a bad file would profile nothing.
    for command in ["run -p 2000000000 --config", "config check"] {
        scene
            .run(&format!("sojourn {command} unknown.yaml"))
            .fails(2, r#"unknown.yaml, line 3: unknown key "store.max_sise""#);
        scene
            .run(&format!("sojourn {command} bad.yaml"))
            .fails(2, r#"bad.yaml, line 3: interval: "often" is not a duration"#);
        scene.run(&format!("sojourn {command} absent.yaml")).fails(2, "the config: cannot read absent.yaml");
    }
    scene.run("SOJOURN_FREQUENCY=fast sojourn config show").fails(2, "SOJOURN_FREQUENCY: frequency:");
    scene.run("sojourn config example >example.yaml && sojourn config check example.yaml").ok();
}

#[test]
fn a_real_validator_agrees_with_the_agent_by_the_schema() {
    needs!(prepared("backends"));
    let scene = Scene::new();
    scene.run("sojourn config schema >schema.json").ok();
    let rules = "exclude: [{executable: sh, labels: {service_name: a}}]\nrelabel: [{action: drop, source_labels: [a]}]";
    for (content, is_valid) in [
        (&*scene.run("sojourn config example").stdout, true),
        (&*scene.run("sojourn config show").stdout, true),
        (rules, true),
        ("frequency: '49'\notlp: {metrics: {protocol: grpc}}", true),
        ("otlp: {protocol: smoke}", false),
        ("store: {max_sise: 1GiB}", false),
        ("exclude: [{program: sh}]", false),
        ("frequency: 0", false),
    ] {
        scene.write("settings", content);
        for check in ["sojourn config check", &format!("'{}' validate schema.json", prepared("backends").display())] {
            let outcome = scene.run(&format!("{check} settings"));
            assert_eq!(outcome.code == Some(0), is_valid, "{check}: {content:.80}: {}", outcome.stderr);
        }
    }
}

#[test]
fn bad_usage_exits_with_2_and_a_failure_with_1() {
    let scene = Scene::new();
    scene.write("junk", "not stacks\n");
    for (arguments, code, words) in [
        ("run -p 2000000000 --signals heap", 2, r#"--signals: signals: "heap" is not a signal"#),
        ("run -p 2000000000", 1, "there is no process or thread 2000000000"),
        ("record", 2, "required"),
        ("record -F 0 -- true", 2, "from 1 to 10000"),
        ("record -c 5 -- true", 2, "from 100000 to"),
        ("record -e cpu-clock --signals offcpu -- true", 2, "which --signals leaves out"),
        ("record -C 9999", 2, "CPU 9999 is not online"),
        ("record --cgroup /no/such", 1, "/no/such is not a cgroup's folder"),
        ("report", 1, "cannot read sojourn.data"),
        ("report .", 1, "neither a recording nor an agent's data folder"),
        ("report junk", 1, "line 1 is not of the form"),
        ("report /dev/zero", 1, "more than 64 MiB"),
        ("report junk --selector x", 2, "--selector: expected"),
        ("report junk --from -5m", 2, "need an agent's data folder"),
    ] {
        scene.run(&format!("sojourn {arguments}")).fails(code, words);
    }
}

#[test]
fn a_commands_output_status_and_limits_are_its_own() {
    needs!("root");
    let scene = Scene::new();
    let look_around = "sh -c 'cat; ulimit -Sn; ls /proc/self/fd; grep ^Sig[BI] /proc/self/status | cut -c18-; exit 7'";
    let [alone, recorded] = ["", "sojourn record --"]
        .map(|recorder| scene.run(&format!("ulimit -Sn 777; trap '' INT; echo input | {recorder} {look_around}")));
    assert!(alone.stdout.starts_with("input\n777\n"));
    assert_eq!((recorded.code, recorded.stdout), (Some(7), alone.stdout));
    assert_eq!(scene.run("sojourn record -- sh -c 'kill -KILL $$'").code, Some(137));
    scene.run("sojourn record -o unused -- no-such-program").fails(127, "cannot run no-such-program");
    assert!(!scene.path("unused").exists());
}

#[test]
fn a_duration_or_a_signal_ends_the_command_and_keeps_the_recording() {
    needs!("root");
    let scene = Scene::with(&["split"]);
    scene.run("sojourn record -d 500ms -- split 6000").ok();
    scene.cpu().assert_share("main;*;spin", 0.9..);

    let mut recorder = scene.shell("sojourn record -o stopped -- sh -c 'split 3; exec sleep 600'").start();
    recorder.await_words("cpu_ns");
    assert_eq!(recorder.terminate().code, Some(143));
    scene.report("stopped").assert_share("main;*;spin", 0.9..);
}

#[test]
fn an_earlier_recording_moves_aside_and_nothing_else_is_ever_replaced() {
    needs!("root");
    let scene = Scene::new();
    scene.run("for word in first second third; do sojourn record -o out/ -- echo $word; done").ok();
    assert!(
        scene.read("out/manifest.json").contains("third") && scene.read("out.old/manifest.json").contains("second")
    );
    let files = "alloc.pb.gz code.json.gz cpu.pb.gz growth.pb.gz heap.pb.gz leaks.pb.gz ledger.pb.gz manifest.json metrics.prom \
        offcpu.pb.gz oom.pb.gz resident.pb.gz syscalls.json.gz tail.pb.gz tasks.pb.gz wakeups.pb.gz";
    assert_eq!(scene.run("ls -A out | xargs").stdout.trim(), files);

    scene.write("out.old/notes", "mine");
    scene.run("sojourn record -o out -- touch ran").fails(1, r#"it holds "notes""#);
    scene
        .run("mkdir other && echo {} >other/manifest.json && sojourn record -o other -- touch ran")
        .fails(1, "is not a recording");
    assert!(scene.read("out.old/notes") == "mine" && !scene.path("ran").exists());

    scene
        .run(r#"sed -i 's/"format_version": 1/"format_version": 2/' out/manifest.json; sojourn report out"#)
        .fails(1, "format version is 2");
}

#[test]
fn report_turns_each_input_into_each_format() {
    let scene = Scene::new();
    let folded = "main 10\nmain;handle;parse 60\nmain;handle;write_[k] 30\n";
    scene.write("stacks", folded);
    let table = scene.run("sojourn report --sort symbol -i stacks").ok().stdout;
    let expected = "# Children     Self  Symbol\n   100.00%   10.00%  [.] main\n    90.00%    0.00%  [.] handle\n    60.00%   60.00%  [.] parse\n    30.00%   30.00%  [k] write\n";
    assert!(table.ends_with(expected), "{table}");
    assert_eq!(
        scene.run("sojourn report --format pprof stacks | sojourn report --format folded -").ok().stdout,
        folded
    );
    assert!(
        scene
            .run("sojourn report --format svg stacks")
            .ok()
            .stdout
            .contains("<title>parse (60 samples, 60.00%)</title>")
    );
    assert_eq!(scene.run("gzip <stacks | sojourn report --format folded -").ok().stdout, folded);
}
