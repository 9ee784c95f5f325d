//! Perf maps and jitdump files.

use super::*;

fn record(scene: &Scene, command: &str) -> Stacks {
    let release = Release { name: "none".into(), prefix: "/usr".into() };
    scene.record("-F 499 --signals cpu", &release.contained(command));
    scene.cpu().of("compiler")
}

#[test]
fn a_growing_file_in_a_container_names_code_and_a_reused_address_never_has_the_other_name() {
    needs!("root", "unshare", "ip");
    let scene = Scene::with(&["compiler"]);
    for format in ["map", "dump"] {
        let stacks = record(&scene, &format!("./compiler {format} 2"));
        stacks.assert_share("_start;*;main;first [made];under_first", 0.4..0.55);
        stacks.assert_share("_start;*;main;second [made];under_second", 0.4..0.55);
        assert_eq!(stacks.under("first [made];under_second") + stacks.under("second [made];under_first"), 0.0);
        assert!(status_of(&scene, "jit").contains(&format!("{format} ")), "{}", scene.manifest());
    }
}

#[test]
fn a_map_of_another_user_or_beyond_a_link_is_not_read() {
    needs!("root", "unshare", "ip");
    let scene = Scene::with(&["compiler"]);
    let beyond = "ln -s /proc/1/cwd/elsewhere /tmp/perf-1.map";
    for setup in ["touch /tmp/perf-1.map && chown 1234 /tmp/perf-1.map", beyond] {
        let stacks = record(&scene, &format!("sh -c '{setup} && exec ./compiler map 0.4'"));
        stacks.assert_share("main;[unknown];under_first", 0.3..0.6);
    }
    assert!(scene.read("elsewhere").contains("first [made]"));
}

/// Its map describes code that the agent also names by itself.
#[test]
fn nodes_own_map_names_its_webassembly() {
    needs!("root", "unshare", "ip");
    let Some(release) = releases("nodejs").pop() else { return };
    let scene = Scene::new();
    // (func $countdown (param i32) (loop (br_if 0 (local.tee 0 (i32.sub (local.get 0) (i32.const 1))))))
    let module = "0061736d0100000001050160017f0003020100070501016600000a10010e000340200041016b22000d000b0b\
        0013046e616d65010c010009636f756e74646f776e";
    let script = format!(
        "const {{ f }} = new WebAssembly.Instance(new WebAssembly.Module(Buffer.from('{module}', 'hex'))).exports;
         while (process.cpuUsage().user < 1.5e6) f(1e7);"
    );
    scene.write("wasm.js", script);
    let command = release.contained("node --perf-basic-prof wasm.js");
    scene.run(&format!("sojourn record -F 499 --signals cpu -- {command}")).ok();
    let stacks = scene.cpu();
    let named = stacks.0.iter().filter(|(stack, _)| stack.contains("countdown")).map(|line| line.1).sum::<f64>();
    assert!(named > 0.6 * stacks.total(), "{stacks:?}");
}
