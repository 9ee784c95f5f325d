//! Programs whose functions and inlined calls lie in `.dwo` files or in a `.dwp` package.

use super::*;

/// The shell line that builds `inlined.c`, or the same in Rust, as the program `name`.
fn build(name: &str, compiler: &str, flags: &str) -> String {
    match compiler {
        "rustc" => format!("rustc -O -g {flags} -o {name} '{}'", workload("inlined.rs").display()),
        _ => format!(
            "{compiler} -O2 -g -gsplit-dwarf {flags} -c -o {name}.o '{}' && {compiler} -o {name} {name}.o",
            workload("inlined.c").display()
        ),
    }
}

#[test]
fn split_dwarf_gives_inlined_calls_wherever_the_toolchain_put_it() {
    needs!("root", "go", "clang", "rustc", "dwp", "objcopy");
    let scene = Scene::new();
    let split_off = "objcopy --only-keep-debug $p $p.debug && objcopy -S --add-gnu-debuglink=$p.debug $p";
    let beside_debug_file =
        format!("dwp -o $p.debug.dwp $p.dwo && rm $p.dwo && {split_off} && mkdir .debug && mv $p.debug* .debug");
    let cases = [
        ("gcc5", "gcc", "-gdwarf-5", "true"),
        ("gcc4", "gcc", "-gdwarf-4", "true"),
        ("types", "gcc", "-gdwarf-5 -fdebug-types-section", "true"),
        ("packed", "gcc", "-gz", "true"),
        ("clang5", "clang", "-gdwarf-5", "true"),
        ("clang4", "clang", "-gdwarf-4", "true"),
        ("single", "clang", "-gsplit-dwarf=single", "! test -e $p.dwo"),
        ("elsewhere", "gcc", "", "mkdir -p a/b/c/d/e/f && mv $p a/b/c/d/e/f && ln -s a/b/c/d/e/f/$p"),
        ("relative", "gcc", "-fdebug-prefix-map=$PWD=.", "mkdir bin && mv $p bin && ln -s bin/$p"),
        ("stripped", "gcc", "", split_off),
        ("gnu-dwp", "gcc", "-gdwarf-4", "dwp -e $p && rm $p.dwo"),
        ("debug-dwp", "clang", "-gdwarf-4", &beside_debug_file),
        ("rust-packed", "rustc", "-C split-debuginfo=packed -C dwarf-version=5", "test -e $p.dwp"),
        ("rust-unpacked", "rustc", "-C split-debuginfo=unpacked", "ls $p*.dwo"),
    ];
    for (name, compiler, flags, afterwards) in cases {
        scene.run(&format!("p={name} && {} && {afterwards}", build(name, compiler, flags))).ok();
    }
    let profile = scene.profile(&format!("sh -c '{}'", cases.map(|case| format!("./{} 80", case.0)).join("; ")));
    for (name, compiler, ..) in cases {
        println!("{name}");
        let chain = if compiler == "rustc" {
            "inlined::outer;inlined::middle;inlined::innermost"
        } else {
            "main;outer;middle;innermost"
        };
        profile.of(name).assert_share(chain, 0.9..);
    }
    assert_eq!(scene.manifest()["lost"]["wrong_debug_file"], 0);
    scene.profile("sh -c 'gcc4 150; clang5 150; gnu-dwp 150'");
    scene.assert_lines("inlined.c", "", &["innermost", "middle", "outer", "main"]);
}

#[test]
fn split_dwarf_is_taken_only_from_the_containers_root_and_only_with_the_right_id() {
    needs!("root", "unshare", "dwp");
    let scene = Scene::new();
    scene.run(&build("other", "gcc", "-gdwarf-4 -Dmiddle=wrong -Dinnermost=wronger")).ok();
    // Each program's own `.dwo` file stays on the host, at the path that the program has recorded.
    let cases = [
        ("recorded", "install -D $p.dwo $p.image/$PWD/$p.dwo", true),
        ("beside", "cp $p.dwo $p.image/app", true),
        ("package", "dwp -e $p -o $p.image/app/$p.dwp", true),
        ("stale-first", "install -D other.dwo $p.image/$PWD/$p.dwo && cp $p.dwo $p.image/app", true),
        ("stale", "cp other.dwo $p.image/app/$p.dwo", false),
        ("stale-package", "dwp -e other -o $p.image/app/$p.dwp", false),
        ("link", "ln -s $PWD/$p.dwo $p.image/app", false),
        ("fifo", "mkfifo $p.image/app/$p.dwo $p.image/app/$p.dwp", false),
    ];
    let commands = cases.map(|(name, planting, _)| {
        scene
            .run(&format!("p={name} && {} && mkdir -p $p.image/app && {planting}", build(name, "gcc", "-gdwarf-4")))
            .ok();
        scene.container(&format!("{name}.image"), name, "100")
    });
    scene.write("all", commands.join("\n"));
    let profile = scene.profile("sh all");
    for (name, _, is_found) in cases {
        println!("{name}");
        profile.of(name).assert_share("main;outer", 0.9..);
        profile.of(name).assert_share("main;outer;middle;innermost", if is_found { 0.9..=1.0 } else { 0.0..=0.0 });
    }
    profile.assert_share("wrong", ..=0.0);
    let lost = &scene.manifest()["lost"];
    assert_eq!([&lost["wrong_debug_file"], &lost["file_read"]], [2, 0]);
}
