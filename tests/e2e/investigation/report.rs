use super::*;
use serde_json::Value;

#[test]
fn children_and_self_are_the_programs_shares_and_perfs() {
    needs!("root", "perf");
    let scene = with_source("handler", "");
    // Both watch one run, so that they see the same time.
    let perf = "perf record -q -N -e cpu-clock -F 499 --call-graph dwarf,1024 --";
    scene.run(&format!("{perf} sojourn record -F 499 -- handler 2000")).ok();
    let ours = scene.table("--sort symbol");
    let theirs =
        "perf report --stdio --children --no-inline -g none --sort symbol --comms handler --percentage relative";
    let theirs = scene.run(theirs).ok().stdout;
    for (function, expected) in [("main", [100.0, 10.0]), ("handle", [90.0, 0.0]), ("parse", [60.0, 60.0])] {
        let [ours, theirs] =
            [&ours, &theirs].map(|table| shares(&table.replace('\n', " \n"), &format!("[.] {function} ")));
        println!("{function}: {ours:?}, and perf has {theirs:?}");
        let is_near = |other: &[f64]| ours.len() == 2 && ours.iter().zip(other).all(|(a, b)| (a - b).abs() < 5.0);
        assert!(is_near(&expected) && is_near(&theirs), "{function}: {ours:?}, and perf has {theirs:?}");
    }

    assert!(
        ours.starts_with("# Findings (numbers of threads and tasks are averages)\n#   handler: 0.")
            && ours.contains(" run in `parse` (handler.c:"),
        "{ours}"
    );
    assert!(ours.contains("# Lost: 0 of ") && !ours.contains("too few"), "{ours}");
    let lines = scene.table("--sort srcline --no-children");
    assert!(row(&lines, "%").ends_with(&line_of(&scene, "handler.c", "The hot line")), "{lines}");
    let callers = scene.table("-g callee -S parse");
    let names = callers.lines().filter(|line| !line.starts_with('#')).filter_map(|line| line.rsplit(' ').next());
    assert_eq!(names.take(3).collect::<Vec<_>>(), ["parse", "handle", "main"]);
    assert!(row(&scene.table("--format tree -S handle"), "reply").contains("└─"));

    let json: Value = serde_json::from_str(&scene.table("--format json --sort symbol")).unwrap();
    let parse = json["rows"].as_array().unwrap().iter().find(|row| row["symbol"] == "parse").unwrap();
    assert_eq!(parse["children"].as_f64().unwrap(), scene.report("").under("parse"));
    assert_eq!([&json["findings"][0]["function"], &json["functions"][0]["symbol"]], ["parse"; 2]);
}

#[test]
fn a_librarys_inlined_loop_is_charged_to_the_line_that_called_it() {
    needs!("root", "c++");
    let scene = Scene::new();
    let source = "#include <numeric>\ndouble prices[5000];\nint main(int argc, char **) {\n\
        double sum = argc;\n\
        for (int i = 0; i < 80000; i++)\n\
        sum = std::accumulate(prices, prices + 5000, sum);\n\
        return sum < 0; }\n";
    scene.write("sum.cc", source);
    scene.run("c++ -O2 -g -o sum sum.cc && sojourn record --signals cpu -F 499 -- ./sum").ok();
    assert!(row(&scene.table("--sort symbol --no-children"), "%").contains("std::"));
    let lines = scene.table("--sort srcline --no-children");
    assert!(row(&lines, "%").ends_with("sum.cc:6") && !lines.contains("stl_"), "{lines}");
}

#[test]
fn frame_pointers_alone_need_them_and_a_short_run_is_doubted() {
    needs!("root");
    let scene = with_source("handler", "-fno-omit-frame-pointer");
    scene.run("sojourn record --signals cpu --call-graph fp -- handler 300").ok();
    scene.cpu().assert_share("main;handle;parse", 0.4..0.8);
    assert_eq!(scene.manifest()["unwinding"], "frame pointers alone");
    assert!(scene.table("").contains("# warning: too few samples to trust"));

    scene.build("cc", "handler.c", "bare", "");
    scene.run("sojourn record --signals cpu --call-graph fp -- bare 300").ok();
    scene.cpu().assert_share("handle;parse", ..0.1);
    scene.run("sojourn record --signals cpu --call-graph lbr -- bare 300").fails(0, "falling back to unwind tables");
    scene.cpu().assert_share("main;handle;parse", 0.4..0.8);
}
