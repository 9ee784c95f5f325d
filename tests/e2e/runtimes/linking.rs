//! A runtime is found however it was linked, and read whatever its version's number is.

use super::*;

const HOST: &str = "int Py_BytesMain(int, char **); int main(int n, char **v) { return Py_BytesMain(n, v); }";
const SCRIPT: &str = "import time
def spin():
    while time.process_time() < 1: pass
def outer(): spin()
outer()
time.sleep(0.1)";

fn scene() -> Scene {
    let scene = Scene::new();
    scene.write("script.py", SCRIPT);
    scene
}

#[track_caller]
fn assert_named(scene: &Scene, command: &str, version: &str) {
    println!("{command}");
    scene.record("-F 999 --signals cpu", &format!("{command} -S script.py"));
    scene.cpu().assert_share("<module>;outer;spin", 0.6..);
    assert!(status_of(scene, "cpython").starts_with(&format!("{version} in 1 process;")), "{}", scene.manifest());
}

/// Replaces some bytes wherever they stand in a file.
fn replace_all(bytes: &mut [u8], old: &[u8], new: &[u8]) {
    let places = Vec::from_iter(memchr::memmem::find_iter(bytes, old));
    assert!(!places.is_empty(), "there is no {}", old.escape_ascii());
    places.into_iter().for_each(|at| bytes[at..][..new.len()].copy_from_slice(new));
}

/// A shell line that runs `command` with `future.so` in the place of a library.
fn in_place_of(library: &str, command: &str) -> String {
    format!(r#"unshare --mount sh -c "mount --bind future.so '{library}' && exec {command}""#)
}

impl Scene {
    /// Makes `name` a changed copy of a program or a library.
    fn copy_changed(&self, original: &str, name: &str, change: impl FnOnce(&mut [u8])) {
        let mut bytes = std::fs::read(original).unwrap();
        change(&mut bytes);
        self.write("changed", bytes);
        // A file that we have open for writing can't be run if another thread forks meanwhile.
        self.run(&format!("install -D changed {name}")).ok();
    }

    /// Where in a file the variable with this name lies.
    fn offset_of(&self, file: &str, variable: &str) -> usize {
        let address = format!("$((0x$(nm '{file}' | awk '$3 == \"{variable}\" {{ print $1 }}')))");
        let dump =
            format!("at={address}; objdump -sF -j .data --start-address=$at --stop-address=$((at + 4)) '{file}'");
        let text = self.run(&dump).ok().stdout;
        usize::from_str_radix(text.split_once("offset: 0x").unwrap().1.split_once(')').unwrap().0, 16).unwrap()
    }
}

#[test]
fn python_is_found_in_a_program_that_exports_nothing() {
    let archive = "/usr/lib/x86_64-linux-gnu/libpython3.11.a";
    needs!("root", "cc", archive);
    let scene = scene();
    scene.write("host.c", HOST);
    let build = format!(
        "set -e; cc -no-pie -Wl,-S -o host host.c {archive} -lz -lexpat -lm
         ! nm -D host | grep ' [TD] _\\?Py'
         strip -o by-section host
         objcopy --rename-section .PyRuntime=.state host by-table
         objcopy --only-keep-debug by-table host.debug
         objcopy --strip-all --add-gnu-debuglink host.debug by-table by-debug-file"
    );
    scene.run(&build).ok();
    for program in ["by-section", "by-table", "by-debug-file"] {
        assert_named(&scene, &format!("env PYTHONHOME=/usr ./{program}"), "CPython 3.11");
    }
}

#[test]
fn python_is_found_by_its_cookie_alone_and_in_a_library_of_any_name() {
    needs!("root", "cc");
    let (scene, Some(newest)) = (scene(), cpython::these(["3.14"]).pop()) else { return };
    let (number, home) = (&newest.name["python-".len()..], format!("env PYTHONHOME='{}'", newest.prefix.display()));
    scene.copy_changed(&newest.program("python3"), "bare", |bytes| {
        for symbol in ["\0PyEval_EvalCode", "\0_PyRuntime", "Py_Version", "_PyEval_EvalFrameDefault"] {
            replace_all(bytes, symbol.as_bytes(), symbol.replace('P', "X").as_bytes());
        }
        // The offset of the section headers.
        bytes[40..48].fill(0);
    });
    assert_named(&scene, &format!("{home} ./bare"), &format!("CPython {number}"));

    let library = format!("{}/lib/libpython{number}.so.1.0", newest.prefix.display());
    let load = "#include <dlfcn.h>
        int main(int n, char **v) {
          return ((int (*)(int, char **))dlsym(dlopen(\"./engine.so\", RTLD_NOW | RTLD_GLOBAL), \"Py_BytesMain\"))(n, v);
        }";
    scene.write("host.c", load);
    scene.run(&format!("cp '{library}' engine.so && cc -o host host.c")).ok();
    assert_named(&scene, &format!("{home} ./host"), &format!("CPython {number}"));
}

/// The table of each of these has its entries in other places.
#[test]
fn an_unknown_python_is_read_by_the_shape_of_its_table() {
    needs!("root");
    let scene = scene();
    for release in cpython::these(["3.13", "3.14", "3.15"]) {
        scene.copy_changed(&release.program("python3"), "future", |bytes| {
            let tables = Vec::from_iter(memchr::memmem::find_iter(bytes, "xdebugpy"));
            let table = tables.into_iter().find(|at| bytes[at + 11..at + 16] == [3, 0, 0, 0, 0]).unwrap();
            bytes[table + 10] = 99;
        });
        assert_named(&scene, &format!("env PYTHONHOME='{}' ./future", release.prefix.display()), "CPython 3.99");
    }
}

#[test]
fn an_unknown_java_is_read_by_its_tables() {
    needs!("root", "cc");
    let (scene, Some(release)) = (Scene::new(), installed("openjdk-2").pop()) else { return };
    let library = scene.run(&format!("find '{}'/ -path '*/server/libjvm.so'", release.prefix.display())).ok().stdout;
    let library = library.lines().next().unwrap();
    let version = scene.offset_of(library, "_ZN19Abstract_VM_Version17_vm_major_versionE");
    scene.copy_changed(library, "future.so", |bytes| bytes[version] = 99);
    scene.run(&format!("cp '{}'/* .", hotspot::compiled(&release).display())).ok();
    let java = format!("'{}' Split 400 direct", release.program("java"));
    scene.record("-F 499 --signals cpu", &in_place_of(library, &java));
    scene.cpu().of("direct").assert_share("Split.work;*;Split.spin", 0.9..);
    assert!(status_of(&scene, "hotspot").starts_with("HotSpot 99 in 1 process;"), "{}", scene.manifest());
}

#[test]
#[ignore = "it copies a large library"]
fn an_unknown_v8_is_read_by_its_symbols() {
    needs!("root");
    let (scene, Some(release)) = (Scene::new(), releases("nodejs").pop()) else { return };
    let library = scene.run(&format!("ls '{}'/lib/libnode.so.*", release.prefix.display())).ok().stdout;
    let (library, node) = (library.trim(), release.program("node"));
    let version = scene.run(&format!("'{node}' -p process.versions.v8")).ok().stdout;
    let major = scene.offset_of(library, "_ZN2v88internal7Version6major_E");
    scene.copy_changed(library, "future.so", |bytes| {
        bytes[major] = 99;
        // V8 compares its snapshot's version with its own.
        replace_all(bytes, version.trim().as_bytes(), b"99");
    });
    scene.copy_in(&["node"]);
    let command = format!("'{node}' --no-node-snapshot node/split.js 0.4 20000");
    scene.record("-F 499 --signals cpu", &in_place_of(library, &command));
    assert!(scene.cpu().under("busy;round;heavy;spin") > 0.1 * SECOND, "{:?}", scene.cpu());
    assert!(status_of(&scene, "v8").starts_with("V8 99."), "{}", scene.manifest());
}

#[test]
fn a_runtime_that_never_becomes_readable_has_a_line_in_the_status() {
    needs!("root", "cc");
    let scene = Scene::new();
    let source = "#include <time.h>
        void *gHotSpotVMStructs;
        int main(void) {
          for (time_t end = time(0) + 4; time(0) < end; nanosleep(&(struct timespec){0, 9000000}, 0))
            for (volatile int n = 0; n < 1e6; n++);
        }";
    scene.write("stuck.c", source);
    scene.run("cc -rdynamic -o stuck stuck.c && sojourn record -F 499 --signals cpu -- ./stuck").ok();
    assert!(status_of(&scene, "hotspot").contains("it has not started"), "{}", scene.manifest());
}
