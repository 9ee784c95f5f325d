//! Goroutines and the heap profile, in the oldest and the newest Go.

use crate::support::*;

const MIB: f64 = (1 << 20) as f64;
const BUILDS: [(&str, &str); 2] = [("oldest", "-ldflags='-s -w'"), ("newest", "-ldflags='-s -w' -buildmode=pie")];

/// How many tasks were under `chain`, for each that was parked under `reference` all the time.
fn average(stacks: &Stacks, chain: &str, all: &Stacks, reference: &str) -> f64 {
    stacks.under(chain) / all.under(reference)
}

#[test]
fn stripped_programs_show_each_goroutines_stack_creator_reason_and_span() {
    needs!("root", prepared("go-oldest/bin/go"), newest_go());
    for (release, flags) in BUILDS {
        let scene = Scene::new();
        scene.build_go(release, "parked.go", flags);
        scene.record("", "./parked 3 waits");
        let of = |selector: &str| scene.report(&format!("--type tasks --selector '{selector}'"));
        let all = of("");
        for (selector, chain, expected) in [
            (
                r#"reason="lock",idle="false",span_id="00000000000000a1""#,
                "main.waits;[goroutine];*;main.reserveStock",
                7.0,
            ),
            (r#"reason="sleep",idle="true""#, "main.reserveStock;time.Sleep;runtime.gopark", 1.0),
            (r#"reason="channel",idle="false""#, "main.offer;runtime.selectgo", 1.0),
            (r#"reason="channel",idle="true""#, "main.awaitEither;runtime.selectgo", 1.0),
        ] {
            assert_near(
                &format!("{release}: {chain}"),
                average(&of(selector), chain, &all, "main.offer"),
                expected,
                0.1,
            );
        }
        assert!((2.0..3.1).contains(&(all.under("main.offer") / SECOND)), "{all:?}");
        assert!(scene.table("").contains("goroutines wait for a lock in `main.reserveStock` (parked.go:"));
        assert!(scene.table("--type offcpu").contains("a waiting goroutine or asyncio task blocks no thread"));
        assert_eq!(
            scene.metrics().sum("sojourn_task_wait_seconds_total", r#"reason="lock""#).round(),
            (of(r#"reason="lock""#).total() / SECOND).round()
        );
    }
}

#[test]
fn the_heap_is_what_lives_at_the_end_and_alloc_is_all_that_was_allocated() {
    needs!("root", prepared("go-oldest/bin/go"), newest_go());
    for (release, flags) in BUILDS {
        let scene = Scene::new();
        scene.build_go(release, "parked.go", flags);
        scene.record("", "./parked 1 heap");
        let [heap, alloc] = ["heap", "alloc"].map(|kind| scene.report(&format!("--type {kind}")));
        // Go takes about 200 samples of these, and 800 of the garbage.
        assert_near("live", heap.under("runtime.main;main.main;main.fillCache;main.newEntry"), 100.0 * MIB, 0.3);
        assert_near("allocated", alloc.under("runtime.main;main.main;main.makeGarbage"), 400.0 * MIB, 0.15);
        assert!(heap.under("main.makeGarbage") <= MIB && alloc.under("main.fillCache;*;main.fillCache") == 0.0);
        assert_eq!(scene.manifest()["lost"]["last_allocations"], 1);
        assert!(scene.table("--type alloc").contains("after its last reading is missing"));
    }
}

#[test]
fn where_the_linker_turned_heap_sampling_off_the_status_says_so() {
    needs!("root", newest_go());
    let scene = Scene::new();
    scene.build_go("newest", "shop/service.go", "");
    scene.run("sojourn record -- unshare --net timeout 1 ./service 8000 hot");
    assert!(
        scene.manifest()["features"].to_string().contains("in 1 process: heap sampling is off"),
        "{}",
        scene.manifest()
    );
    assert!(scene.table("--type heap").contains("use the type `growth`"));
}

#[test]
fn while_stacks_move_and_goroutines_come_and_go_no_stack_is_invented() {
    needs!("root", prepared("go-oldest/bin/go"), newest_go());
    for (release, flags) in BUILDS {
        let scene = Scene::new();
        scene.build_go(release, "parked.go", flags);
        scene.record("--signals tasks", "./parked 4 churn");
        let all = scene.report("--type tasks");
        let ours = Vec::from_iter(
            all.0
                .iter()
                .filter(|(stack, _)| ["main.left", "main.right", "main.wander"].iter().any(|it| stack.contains(it))),
        );
        for (stack, _) in &ours {
            let mut frames = Vec::from_iter(
                stack.split(';').skip(1).filter(|name| !name.contains("gowrap") && *name != "main.churn.func1"),
            );
            frames.dedup();
            let chain = frames.join(";");
            let rest =
                ["[truncated]", "main.churn;[goroutine];main.wander"].iter().find_map(|root| chain.strip_prefix(root));
            let rest = rest.unwrap_or_else(|| panic!("{release}: {stack}"));
            let allowed = match rest {
                _ if rest.contains("main.left") => {
                    ["main.right", "sync.(*Mutex)", "Gosched"].iter().all(|it| !rest.contains(it))
                }
                _ if rest.contains("main.right") => !rest.contains("time.Sleep"),
                _ => !rest.contains("time.Sleep") && !rest.contains("Gosched"),
            };
            assert!(allowed && !rest.contains("main.churn") && !rest.contains("[goroutine]"), "{release}: {stack}");
        }
        println!("{release}: {} stacks, {} lost of {}", ours.len(), all.under("[lost]"), all.total());
        assert!(ours.len() > 100 && all.under("[lost]") < 0.2 * all.total());
        assert!(scene.report(r#"--type tasks --selector 'reason="runqueue"'"#).under("main.wander") > 0.0);
    }
}

#[test]
fn seven_waiters_among_100_000_parked_goroutines_are_measured_well_by_a_default_agent() {
    needs!("root", "curl", newest_go());
    let scene = Scene::new();
    scene.build_go("newest", "parked.go", "");
    let mut target = scene.shell("./parked 999 waits 100000").start();
    target.await_words("ready");
    let agent =
        Agent::from_line(&scene, &format!("sojourn run --listen 127.0.0.1:0 --data-dir data -p {}", target.pid()));
    agent.await_windows(3);
    let all = agent.history("type=tasks&from=-15s");
    assert_near("waiters", average(&all, "main.reserveStock;sync.(*Mutex).Lock", &all, "main.offer"), 7.0, 0.15);
    assert_near("parked", average(&all, "main.park", &all, "main.offer"), 100_000.0, 0.001);
    assert_near("seconds", all.under("main.offer"), 20.0 * SECOND, 0.1);
}

#[test]
fn go_inlines_the_same_hot_calls_with_our_profile_as_with_its_own() {
    needs!("root", newest_go());
    let (scene, go) = (Scene::new(), format!("env -u GOROOT '{}'", newest_go().display()));
    scene.run(&format!("{go} build -o gofmt cmd/gofmt && ln -s $({go} env GOROOT)/src src")).ok();
    scene
        .record("--signals cpu -F 997", "./gofmt -cpuprofile theirs.pgo -l src/net src/runtime src/crypto src/syscall");
    scene.run("sojourn report --format pgo >ours.pgo").ok();
    let inlined = |(profile, hot_percent): (&str, u32)| {
        let flags = format!(
            "go/...=-pgoprofile={} -d=pgodebug=1,pgoinlinecdfthreshold={hot_percent}",
            scene.path(profile).display()
        );
        let said = scene.run(&format!("{go} build -o /dev/null -gcflags='{flags}' cmd/gofmt")).ok().stderr;
        let calls = said.lines().filter_map(|line| line.strip_prefix("hot-budget check allows inlining for call "));
        // A callee's cost depends on what was inlined into it.
        let call = |line: &str| format!("{} at {}", line.split(' ').next().unwrap(), line.rsplit('/').next().unwrap());
        let place = |line: &str| call(line.split(" in function ").next().unwrap());
        std::collections::BTreeSet::from_iter(calls.map(place))
    };
    // Go's own has a tenth of the samples. The default of 99% would take in calls that one of them met by chance.
    let [ours, theirs] = [("ours.pgo", 99), ("theirs.pgo", 60)].map(inlined);
    let missing = Vec::from_iter(theirs.difference(&ours));
    println!("{} calls with ours, and {} with Go's own, of which ours lacks {missing:#?}", ours.len(), theirs.len());
    // A callee may pass the compiler's budget once more is inlined into it.
    assert!(theirs.len() >= 5 && missing.len() <= theirs.len() / 3);
}
