//! C# programs on each release of .NET, with no flag.

use super::{Release, assert_memory_levels_off, assert_split, releases, status_of};
use crate::support::*;
use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

const DOTNET: &str = "/runtime/lib/dotnet/dotnet";

/// A scene with the workloads, which are compiled once for all tests and releases.
fn scene_with_workloads() -> Scene {
    static FOLDER: OnceLock<PathBuf> = OnceLock::new();
    let scene = Scene::new();
    let folder = FOLDER.get_or_init(|| {
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("dotnet");
        scene.run(&format!("'{}' '{}'", workload("dotnet/compile").display(), folder.display())).ok();
        folder
    });
    scene.run(&format!("cp '{}'/* .", folder.display())).ok();
    scene
}

fn on_each_release(check: impl Fn(&Scene, &Release)) {
    for release in releases("dotnet") {
        println!("{}", release.name);
        check(&scene_with_workloads(), &release);
    }
}

/// The SDK's release. No older one has a whole descriptor, or runs the SDK's ReadyToRun code.
fn newest() -> Option<Release> {
    releases("dotnet").into_iter().find(|release| !["dotnet-8", "dotnet-9"].contains(&&*release.name))
}

impl Scene {
    /// Names are read from the living process, so it lingers for an agent that has fallen behind.
    fn record_dotnet(&self, release: &Release, options: &str, arguments: &str) -> Outcome {
        self.record(
            options,
            &release.contained(&format!("env DOTNET_STARTUP_HOOKS=/app/Linger.dll {DOTNET} {arguments}")),
        )
    }

    /// The percentage of the CPU time that has this line of a workload on its stack.
    fn share_of_line(&self, source: &str, words: &str) -> f64 {
        let text = std::fs::read_to_string(workload(&format!("dotnet/{source}"))).unwrap();
        self.share_of_place(&format!("{source}:{}", 1 + text.lines().position(|line| line.contains(words)).unwrap()))
    }

    fn share_of_place(&self, place: &str) -> f64 {
        let place = format!(" {place}");
        let table = self.table("--sort srcline --children");
        let row = table.lines().find(|row| row.ends_with(&place)).unwrap_or_else(|| panic!("no{place} in {table}"));
        row.split_whitespace().next().unwrap().trim_end_matches('%').parse().unwrap()
    }

    fn findings_of_dotnet(&self) -> Vec<(String, String)> {
        let report: serde_json::Value = serde_json::from_str(&self.table("--format json")).unwrap();
        let text = |finding: &serde_json::Value, key: &str| finding[key].as_str().unwrap_or_default().to_owned();
        report["findings"].as_array().unwrap().iter().map(|it| (text(it, "reason"), text(it, "function"))).collect()
    }
}

fn having(stacks: &Stacks, words: &str) -> Stacks {
    Stacks(stacks.0.iter().filter(|line| line.0.contains(words)).cloned().collect())
}

#[test]
fn a_split_shows_whole_with_its_lines_under_async_code_a_handler_and_a_call_from_c() {
    needs!("root", "unshare");
    on_each_release(|scene, release| {
        scene.record_dotnet(release, "-F 1499 --signals cpu", "Split.dll 10000 direct native async catch");
        let cpu = scene.cpu();
        let ways = [
            ("direct", "Shop.Split.Run"),
            ("native", "Shop.Split.Run;Shop.Native.Sort;*;Shop.Native.Compare"),
            (
                "async",
                "System.Threading.Tasks.Task.RunContinuations;*;Shop.Split.Cart<TItem>.Checkout<TPrice>;\
                 System.Linq.Enumerable.First<TSource>;*;Shop.Split.Cart<TItem>.Checkout.lambda#0;\
                 Shop.Split.Cart<TItem>.Checkout.Round",
            ),
            ("catch", "System.Linq.Enumerable.Sum<TSource,TResult>;Shop.Split.Orders;*;Shop.Split.Orders"),
        ];
        let mut busy = Stacks(Vec::new());
        for (thread, way) in ways {
            let chain = format!("start_thread;*;Shop.Split.Main.lambda#0;*;{way};Shop.Split.Work;*;Shop.Split.Spin");
            cpu.of(thread).assert_share(&chain, 0.9..);
            busy.0.extend(having(&cpu.of(thread), "Shop.Split.Work").0);
        }
        assert_split(
            &busy,
            "Shop.Split.Work;Shop.Split.Heavy;Shop.Split.Spin",
            "Shop.Split.Work;Shop.Split.Light;Shop.Split.Spin",
        );
        // On-stack replacement leaves the first version's frame on the stack.
        assert_eq!(busy.under("Shop.Split.Work;Shop.Split.Work"), 0.0);
        for method in ["Spin", "Heavy", "Light"] {
            let all = 100.0 * cpu.under(&format!("Shop.Split.{method}")) / cpu.total();
            assert_near(method, scene.share_of_line("Split.cs", &format!("// in {method}")), all, 0.1);
        }
        let version = release.name.replace("dotnet-", ".NET ");
        assert!(status_of(scene, "dotnet").starts_with(&format!("{version} in 1 process; ")));
    });
}

#[test]
fn contended_waits_show_under_their_methods_and_the_runtimes_threads_are_idle() {
    needs!("root", "unshare");
    on_each_release(|scene, release| {
        let mut program = scene.shell(&release.contained(&format!("{DOTNET} Waits.dll 600000"))).start();
        program.await_words("started");
        let pid = std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", program.pid())).unwrap();
        scene.run(&format!("sojourn record -d 2500ms -p {pid}")).ok();
        let sleeps = scene.off_cpu(r#"reason="sleep""#).of("nap");
        having(&sleeps, "futex").assert_share("start_thread;*;Shop.Waits.Nap", 0.99..);
        let locks = having(&scene.off_cpu(r#"reason="lock",idle="false""#), "futex");
        locks.of("monitor").assert_share("start_thread;*;Shop.Waits.Reserve", 0.95..);
        locks.of("semaphore").assert_share("Shop.Waits.Query;*;pthread_cond_wait", 0.9..);
        locks.of(".NET TP Worker").assert_share("Shop.Waits.Fetch", 0.9..);
        let all = having(&scene.report(r#"--type offcpu --idle --selector '{reason!="runqueue"}'"#), "futex");
        for thread in ["jobs", ".NET Finalizer", ".NET TP Gate", ".NET Timer"] {
            let (contended, all) = (locks.of(thread).total(), all.of(thread).total());
            assert!(contended < 0.1 * all, "{thread} is held up for {contended} of {all}");
        }
        let findings = scene.findings_of_dotnet();
        assert!(findings.contains(&("lock".into(), "Shop.Waits.Reserve".into())), "{findings:?}");
    });
}

#[test]
fn a_thread_that_is_stopped_for_a_collection_waits_for_gc_and_not_for_a_lock() {
    needs!("root", "unshare");
    on_each_release(|scene, release| {
        scene.record_dotnet(release, "", "Waits.dll 1500 gc");
        let [gc, lock] = ["gc", "lock"].map(|reason| scene.off_cpu(&format!(r#"reason="{reason}",idle="false""#)));
        for (thread, method) in [("allocate", "Allocate"), ("bystander", "Count")] {
            let (gc, lock) = (having(&gc.of(thread), "futex"), having(&lock.of(thread), "futex"));
            gc.assert_share(&format!("Shop.Waits.{method};*;[gc]"), 0.8..);
            assert!(lock.total() < 0.25 * gc.total(), "{thread}: {} for locks, {} for gc", lock.total(), gc.total());
        }
        assert_eq!(gc.of(".NET BGC").total(), 0.0);
    });
}

/// Gives the weight of the stacks that could have had a stale name.
fn assert_no_stale_name(cpu: &Stacks) -> f64 {
    for (caller, foreign) in
        [("Even", ["odd_", "lasting_"]), ("Odd", ["even_", "lasting_"]), ("Lasting", ["odd_", "even_method"])]
    {
        let under = having(cpu, &format!("Shop.Churn.{caller};"));
        for name in foreign {
            assert_eq!(having(&under, name).0, [], "under {caller}");
        }
    }
    cpu.under("Shop.Churn.Even") + cpu.under("Shop.Churn.Odd")
}

#[test]
fn code_that_is_freed_and_replaced_never_gets_anothers_name_and_code_that_stays_has_its_own() {
    needs!("root", "unshare");
    on_each_release(|scene, release| {
        scene.record_dotnet(release, "-F 999 --signals cpu", "Churn.dll 200");
        let cpu = scene.cpu();
        assert!(assert_no_stale_name(&cpu) > 0.05 * cpu.total());

        scene.record_dotnet(release, "-F 499 --signals cpu", "Churn.dll 1200 calm");
        let lasting = having(&scene.cpu(), "Shop.Churn.Lasting;");
        // .NET 8 doesn't say where the metadata of an emitted assembly lies.
        let emitted = if release.name == "dotnet-8" { "[unknown]" } else { "Proxy.Invoke" };
        for name in ["dynamicClass.lasting_method", "Shop.Churn.even_plugin", emitted] {
            lasting.assert_share(&format!("Shop.Churn.Lasting;{name}"), 0.05..);
        }
        // The plugin was loaded from an array of bytes, which holds its PDB.
        assert!(scene.share_of_line("Churn.cs", "value * 31") > 10.0);
    });
}

#[test]
fn a_later_release_is_read_by_its_descriptor_and_one_that_lacks_a_field_is_in_the_status() {
    needs!("root", "unshare");
    let Some(newest) = newest() else { return };
    let (scene, number) = (scene_with_workloads(), newest.name.replace("dotnet-", ""));
    scene.run(&format!("mkdir -p changed/lib && cp -r '{}/lib/dotnet' changed/lib", newest.prefix.display())).ok();
    let changed = Release { name: newest.name, prefix: scene.path("changed") };
    let record_after = |edit: &str| {
        scene.run(&format!("LC_ALL=C sed -i '{edit}' changed/lib/dotnet/shared/*/*/libcoreclr.so")).ok();
        scene.record_dotnet(&changed, "-F 499 --signals cpu", "Split.dll 8000 direct");
        (scene.cpu().of("direct"), status_of(&scene, "dotnet"))
    };
    let (cpu, status) = record_after(&format!("s/@(#)Version {number}/@(#)Version 37/"));
    cpu.assert_share("Shop.Split.Run;Shop.Split.Work", 0.8..);
    assert!(status.starts_with(".NET 37 in 1 process; "), "{status}");
    let (_, status) = record_after(r#"s/"HeaderMap"/"HeaderMop"/"#);
    assert!(
        status.starts_with(".NET 37 without CodeHeapListNode.HeaderMap in 1 process shows only native"),
        "{status}"
    );
}

#[test]
fn ready_to_run_code_has_the_line_that_the_runtime_gives_it() {
    needs!("root", "unshare");
    let Some(release) = newest() else { return };
    let scene = scene_with_workloads();
    let place = scene.record_dotnet(&release, "-F 199 --signals cpu", "Ready.dll 800").stdout;
    scene.cpu().assert_share("Ready.Main;Microsoft.FSharp.Core.StringModule.Map;Ready.Invoke", 0.2..);
    assert!(place.starts_with("string.fs:") && scene.share_of_place(place.trim()) > 20.0);
}

#[test]
fn a_single_file_program_has_its_lines_and_its_waits() {
    needs!("root");
    let (scene, sdk) = (scene_with_workloads(), prepared("dotnet-sdk/lib/dotnet").display().to_string());
    let host = format!("'{sdk}'/packs/*Host*/*/runtimes/*/native/singlefilehost");
    scene.run(&format!("'{sdk}/dotnet' Bundle.dll Waits {host} '{sdk}'/shared/Microsoft.NETCore.App/*")).ok();
    scene.record("", "env DOTNET_SYSTEM_GLOBALIZATION_INVARIANT=1 bundle/Waits 1500 gc");
    having(&scene.off_cpu(r#"reason="gc""#).of("allocate"), "futex").assert_share("Shop.Waits.Allocate;*;[gc]", 0.8..);
    assert!(scene.share_of_line("Waits.cs", "new byte[40]") > 0.0);
}

/// A method's own name and its class's, without generic parameters.
fn short_name(name: &str) -> String {
    let mut depth = 0;
    let plain = String::from_iter(name.chars().filter(|&character| {
        depth += i32::from("<[".contains(character)) - i32::from(">]".contains(character));
        depth == 0 && !">]".contains(character)
    }));
    let parts = plain.rsplit(['.', '+', ':', ' ']).filter(|part| !part.is_empty()).take(2);
    Vec::from_iter(parts.map(|part| part.split('`').next().unwrap())).join(" of ")
}

/// perf samples the same run, and the runtime's own perf map names its addresses.
#[test]
#[ignore = "takes a quarter of a minute"]
fn the_compilers_ten_hottest_methods_are_those_of_perf_with_the_runtimes_own_map() {
    needs!("root", "perf");
    let scene = scene_with_workloads();
    let class = |nth| {
        format!(
            "class C{nth} {{ int F(int[] a, string s) => a.Where(x => x > {nth}).Select(x => x + s.Length).Sum(); }}\n"
        )
    };
    scene.write("big.cs", format!("using System.Linq;\n{}", String::from_iter((0..2500).map(class))));
    let sdk = prepared("dotnet-sdk/lib/dotnet").display().to_string();
    let variables = "DOTNET_SYSTEM_GLOBALIZATION_INVARIANT=1 DOTNET_PerfMapEnabled=3 DOTNET_PerfMapJitDumpPath=.";
    let compiler =
        format!("'{sdk}/dotnet' '{sdk}'/sdk/*/Roslyn/bincore/csc.dll -noconfig -t:library @references.rsp big.cs");
    let hook = format!("DOTNET_STARTUP_HOOKS='{}'", scene.path("Linger.dll").display());
    let perf = format!("perf record -q -N -e cpu-clock:u -F 497 env {variables} {hook} {compiler}");
    scene.record("-F 499 --signals cpu", &perf);

    let (map, hex) = (scene.run("cat perf-*.map").ok().stdout, |text: &str| {
        u64::from_str_radix(text.trim_start_matches("0x"), 16).unwrap()
    });
    let rows = map.lines().filter_map(|row| <[&str; 3]>::try_from(Vec::from_iter(row.splitn(3, ' '))).ok());
    let methods = BTreeMap::from_iter(rows.filter(|row| row[2].contains("::")).map(|[start, size, name]| {
        (
            hex(start),
            (
                hex(size),
                name[..name.find("::").and_then(|at| Some(at + name[at..].find('(')?)).unwrap_or(0)].to_owned(),
            ),
        )
    }));
    let mut theirs = HashMap::<String, f64>::new();
    for address in scene.run("perf script -F ip").ok().stdout.split_whitespace().map(hex) {
        if let Some((_, (_, name))) =
            methods.range(..=address).next_back().filter(|(start, it)| address < *start + it.0)
        {
            // The compiler's own names for lambdas and state machines aren't ours.
            *theirs.entry(if name.contains('<') { String::new() } else { short_name(name) }).or_default() += 1.0;
        }
    }
    let (cpu, mut ours) = (having(&scene.cpu(), "Microsoft.CodeAnalysis"), HashMap::<String, f64>::new());
    for (stack, nanos) in &cpu.0 {
        *ours.entry(short_name(stack.rsplit(';').next().unwrap())).or_default() += nanos * 497e-9;
    }
    let mut hottest = Vec::from_iter(theirs.into_iter().filter(|(name, _)| !name.is_empty()));
    hottest.sort_by(|a, b| b.1.total_cmp(&a.1));
    for (name, samples) in &hottest[..10] {
        let own = ours.get(name).copied().unwrap_or(0.0);
        println!("{samples:5} {own:5.0} {name}");
        assert!(
            own > 0.0 && (own - samples).abs() < 4.0 * (own + samples).sqrt(),
            "{name}: {own}, and perf has {samples}"
        );
    }
    let broken = ["[truncated]", "[unknown]", ".dll+0x"].map(|words| having(&scene.cpu(), words).total());
    assert!(broken.iter().sum::<f64>() < 0.02 * cpu.total(), "{broken:?} of {}", cpu.total());
}

#[test]
#[ignore = "takes half an hour"]
fn the_agents_memory_levels_off_while_code_comes_and_goes() {
    needs!("root");
    let Some(release) = releases("dotnet").into_iter().next() else { return };
    let scene = scene_with_workloads();
    let program =
        scene.shell(&format!("'{}/lib/dotnet/dotnet' Churn.dll 2000000000", release.prefix.display())).start();
    assert!(assert_no_stale_name(&assert_memory_levels_off(&scene, &release, &program)) > 0.0);
}
