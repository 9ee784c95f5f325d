//! Code that its process has copied and mapped over the original, as loaders for huge pages do.

use super::*;

const WAYS: [&str; 5] = ["mprotect", "writable", "mremap", "memfd", "file"];
const CHAIN: &str = "_start;*;main;work;count";

/// With `moved.c` as a program, as a program whose headers lie in its code's segment, and as a library.
fn scene() -> (Scene, [&'static str; 3]) {
    let scene = Scene::new();
    let linked = "-fno-toplevel-reorder -Wl,--no-as-needed,-rpath,$PWD -L. -lloader";
    scene.build("cc", "loader.c", "libloader.so", "-shared -fPIC");
    scene.build("cc", "moved.c", "program", linked);
    scene.build("cc", "moved.c", "joined", &format!("{linked} -no-pie -Wl,-z,noseparate-code"));
    scene.build("cc", "moved.c", "libmoved.so", &format!("{linked} -shared -fPIC -Wl,-z,noseparate-code"));
    scene.run("cc -o library -Wl,-rpath,$PWD -L. -lmoved").ok();
    (scene, ["program", "joined", "library"])
}

/// The arguments of each run. Its thread has them as its name, cut to 15 bytes.
fn cases() -> Vec<String> {
    let whole = WAYS.map(|how| format!("{how} text"));
    let others = ["mprotect page", "memfd page", "memfd all", "mprotect foreign", "memfd foreign", "mremap foreign"];
    whole.into_iter().chain(others.map(String::from)).collect()
}

fn assert_cases(scene: &Scene, programs: &[&str]) {
    for program in programs {
        let profile = scene.report(&format!("--type cpu --selector 'process_executable_name=\"{program}\"'"));
        for case in cases() {
            println!("{program} {case}");
            let own = profile.of(&format!("{:.15}", case.replace(' ', "-")));
            // Each run has few samples, so one in its exit is a large share.
            if case.ends_with("foreign") {
                own.assert_share("_start;*;main;work", 0.8..);
                own.assert_share("count", ..=0.0);
            } else {
                own.assert_share(CHAIN, 0.8..);
            }
        }
    }
}

#[test]
fn code_that_moves_while_the_agent_watches_keeps_its_names_and_other_code_gets_none() {
    needs!("root");
    let (scene, programs) = scene();
    let runs =
        programs.iter().flat_map(|program| cases().into_iter().map(move |case| format!("{program} {case} 50 1500 &")));
    scene.write("all", Vec::from_iter(runs).join("\n") + "\nwait");
    scene.profile("sh all");
    assert_cases(&scene, &programs);

    // These are gone by the time that their stacks are walked.
    let brief = scene.profile("sh -c 'for how in mprotect writable memfd; do program $how text 40; done'");
    brief.assert_share(CHAIN, 0.5..);
}

#[test]
fn code_that_moved_before_the_agent_came_keeps_its_names_and_other_code_gets_none() {
    needs!("root");
    let (scene, programs) = scene();
    let start = |program, case| {
        let mut process = scene.shell(&format!("{program} {case} 50 600000 go")).start();
        process.await_words("moved");
        process
    };
    let mut processes =
        Vec::from_iter(programs.iter().flat_map(|program| cases().into_iter().map(move |case| start(program, case))));
    let pids = Vec::from_iter(processes.iter().map(|process| process.pid().to_string())).join(",");
    let recorder = scene.start_recording(&format!("-F 999 --signals cpu -p {pids}"));
    scene.write("go", "");
    for process in &mut processes {
        process.await_words("done");
    }
    recorder.signal(rustix::process::Signal::INT);
    recorder.wait().ok();
    drop(processes);
    assert_cases(&scene, &programs);
}

#[test]
fn a_runtime_whose_code_has_all_moved_is_found() {
    needs!("root", "/usr/bin/python3");
    let scene = Scene::new();
    scene.build("cc", "loader.c", "libloader.so", "-shared -fPIC");
    let mut python = scene.shell(&format!("/usr/bin/python3 '{}'", workload("python/moved.py").display())).start();
    python.await_words("moved");
    assert_eq!(scene.run(&format!("grep 'r-xp.*/bin/python' /proc/{}/maps", python.pid())).stdout, "");
    scene.run(&format!("sojourn record -F 499 --signals cpu -d 1s -p {}", python.pid())).ok();
    scene.cpu().assert_share("_start;*;Py_BytesMain;*;main;count", 0.9..);
}
