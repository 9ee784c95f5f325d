//! What can befall a running agent: a stall, CPUs that come and go, a stepped clock, and a kernel that closes up.

use crate::support::*;
use rustix::process::Signal;

#[test]
fn a_minutes_stall_holds_up_no_workload_and_loses_no_time() {
    needs!("root", "curl");
    let scene = Scene::with(&["sleeper", "split"]);
    let mut target = scene.start_behind_gate("split 10; sleeper 6500 10000; echo done; read -r <&3");
    let agent = Agent::start(&scene, &format!("--interval 1s --budget 20% -F 99 -p {}", target.pid()));
    agent.await_window();
    agent.process.signal(Signal::STOP);
    scene.open_gate();
    std::thread::sleep(std::time::Duration::from_secs(60));
    target.await_words("cpu_ns");
    agent.process.signal(Signal::CONT);
    target.await_words("done");
    agent.await_window();
    let (metrics, theirs) = (agent.metrics(), Outcome::printed(target.stdout()));
    agent.process.terminate().ok();

    assert_near("CPU time", metrics.sum("sojourn_cpu_seconds_total", "split") * SECOND, theirs.figure("cpu_ns"), 0.02);
    assert_eq!(metrics.calls("clock_nanosleep"), 6500.0);
    // On a busy machine, the stacks of its waits for a CPU fill the ring before it ends.
    let split = scene.report("data").of("split");
    let [heavy, light, lost] = ["main;heavy;spin", "main;light;spin", "[lost]"].map(|chain| split.under(chain));
    assert_near("its samples", heavy + light + lost, SECOND, 0.25);
    assert!(heavy > light, "{split:?}");
    let wall = scene.report("data --type wall");
    let windows = Vec::from_iter(scene.spans_in("data").map(|span| span.map(|nanos| nanos as f64 / SECOND)));
    assert_near("the sleeps", wall.of("napper").total(), theirs.figure("off_cpu_ns"), 0.02);
    assert!(windows.windows(2).all(|pair| pair[0][1] == pair[1][0]), "{windows:?}");
    assert_eq!(windows.iter().filter(|[start, end]| end - start >= 60.0).count(), 1, "{windows:?}");
    let shell = scene.report(&format!(r#"data --type wall --selector 'process_pid="{}"'"#, target.pid()));
    assert_near("the shell's ledger", shell.total() / SECOND, windows.last().unwrap()[1] - windows[0][0], 0.01);
}

const INIT: &str = r#"
online() { echo "$1" >/sys/devices/system/cpu/cpu1/online; }
# Under emulation, the kernel's symbols take so long that windows queue up behind them.
catch_up() { for _ in 1 2 3 4 5 6 7; do size=$(cat "$1"/history/* | wc -c); while [ "$(cat "$1"/history/* | wc -c)" = "$size" ]; do sleep 1; done; done; }
on_second() { catch_up data; cp /bin/split "$1"; taskset 2 "./$1" 10 >/dev/null; }
await() { until [ "$(grep -c "$1" log)" -ge "$2" ]; do sleep 0.2; done; }
ifconfig lo up

online 0
sojourn run --budget off --data-dir data --interval 1s -F 99 --signals cpu 2>log & agent=$!
await listening 1
online 1; await 'capture was restarted' 1; on_second added
kill -STOP $agent; online 0; online 1; kill -CONT $agent; await 'capture was restarted' 2; on_second returned
online 0; sleep 3
part metrics; wget -q -O - http://127.0.0.1:9464/metrics
kill $agent; wait $agent
part log; cat log
part cpu; sojourn report --format folded data 2>/dev/null
part late
sojourn record -- sh -c 'echo 1 >/sys/devices/system/cpu/cpu1/online; taskset 2 split 3'; sojourn report 2>&1
online 0

sojourn run --budget off --data-dir stepped --interval 1s -F 99 --signals cpu 2>log & agent=$!
await listening 1; catch_up stepped
step() { sleep 3; date -s "@$(($(date +%s) + $1))" >/dev/null; sleep 3; cp /bin/split "$2"; date +%s >"$2.time"; "./$2" 10; }
step 7200 ahead >/dev/null; step -3600 behind >/dev/null
kill $agent; wait $agent
part windows; sojourn report stepped 2>&1
for name in ahead behind; do
  part $name; sojourn report --format folded --from $(cat $name.time) --to $(($(cat $name.time) + 60)) stepped 2>/dev/null
done

try() { part "$1"; sojourn record -o "$1" -- split 15; part "$1_cpu"; sojourn report --format folded "$1" 2>/dev/null; }
mount -t tmpfs none /sys/kernel/btf; try no_btf; umount /sys/kernel/btf
echo 2 >/proc/sys/kernel/kptr_restrict; try hidden
part hidden_waits; sojourn record -o waits -- sleeper 20 >/dev/null 2>&1; sojourn report --format folded --type offcpu waits 2>/dev/null
echo confidentiality >/sys/kernel/security/lockdown; try lockdown
"#;

#[test]
#[ignore = "a guest with two CPUs takes minutes; `make test-kernels` runs it"]
fn in_a_guest_it_keeps_what_it_can_and_names_what_it_lost() {
    needs!("qemu-system-x86_64", "busybox", "cpio", Guest::kernel());
    let scene = Scene::with(&["split", "sleeper"]);
    let guest = Guest::run(&scene, 2, INIT, "./split ./sleeper");
    let says = |part: &str, words: &str| assert!(guest.part(part).contains(words), "{}", guest.part(part));
    // Each of these programs spins for a second. Emulation makes timers late.
    let assert_sampled = |part: &str, program: &str| {
        let its = Stacks::parse(&guest.part(part)).of(program);
        its.assert_share("_start;*;main;*;spin", 0.7..);
        assert_near(program, its.total(), SECOND, 0.5);
    };

    ["added", "returned"].into_iter().for_each(|program| assert_sampled("cpu", program));
    assert_eq!(guest.part("log").matches("capture was restarted").count(), 2, "{}", guest.part("log"));
    assert!(Metrics(guest.part("metrics")).sum("sojourn_agent_lost_total", "unwatched_cpu") >= 2.0);
    says("late", "came online after the start (unwatched_cpu)");
    says("late", "a CPU came online after capture began");

    // No window has the two hours that were skipped.
    let report = guest.part("windows");
    let words = Vec::from_iter(report.split_once("the agent has no data for ").expect(&report).1.split(' '));
    let [uncovered, whole] = [words[0], words[4]].map(|seconds| seconds.parse::<f64>().unwrap());
    assert!(whole > 7200.0 && whole - uncovered < 300.0, "{report}");
    for (step, other) in [("ahead", "behind"), ("behind", "ahead")] {
        assert_sampled(step, step);
        assert_eq!(Stacks::parse(&guest.part(step)).of(other).total(), 0.0);
    }

    for (part, cause) in [("no_btf", "has no BTF"), ("hidden", "kptr_restrict is 2"), ("lockdown", "lockdown")] {
        says(part, cause);
        Stacks::parse(&guest.part(&format!("{part}_cpu"))).of("split").assert_share("_start;*;main;*;spin", 0.7..);
    }
    Stacks::parse(&guest.part("hidden_waits")).of("napper").assert_share("napper;nap", 0.7..);
}
