//! The distribution's own kernel in QEMU, for what this host lacks or mustn't be changed to.
//!
//! Kernels before 6.16 have no `sched_exit_tp`, so there a kprobe takes the stacks of waits.

use crate::doctor::Findings;
use crate::probes;
use crate::support::*;

const INIT: &str = r#"
as_nobody() { /bin/setpriv --reuid=65534 --regid=65534 --clear-groups sh -c "$1"; }
paranoid() { echo "$1" >/proc/sys/kernel/perf_event_paranoid; }

part doctor; sojourn doctor --json
part load
mkdir /sys/fs/cgroup/shop.service
SOJOURN_COUNTERS=cpu-clock sojourn record --subjects -e page-faults -c 10 --cgroup /sys/fs/cgroup/shop.service -- \
  sh -c 'echo $$ >/sys/fs/cgroup/shop.service/cgroup.procs; grep -h verified_insns /proc/$PPID/fdinfo/*; split 20; sleeper 100 30000; opens'
part cpu; sojourn report --format folded --selector 'service_name="shop",thread_name="split"'
part offcpu; sojourn report --format folded --type offcpu
part faults; sojourn report --format folded --type page-faults 2>/dev/null
part metrics; cat sojourn.data/metrics.prom
part wakeups; sojourn report --format folded --type wakeups 2>/dev/null
part tail; sojourn report --type tail
part limit
echo +cpu >/sys/fs/cgroup/cgroup.subtree_control; mkdir /sys/fs/cgroup/limited; echo 20000 >/sys/fs/cgroup/limited/cpu.max
split 1000 >/dev/null & spinner=$!
echo $spinner >/sys/fs/cgroup/limited/cgroup.procs
sojourn record --signals offcpu -d 4s -p $spinner; kill $spinner
part limited; sojourn report --format folded --type wall 2>/dev/null
part storm; sojourn record --budget 0.5% -- storm switches 6
part storm_wall; sojourn report --format folded --type wall 2>/dev/null
part connects; ip link set lo up; sojourn record --budget 0.1% -- sh -c 'storm calls 3 >/dev/null & quiet refused 2; wait'
part connects_metrics; cat sojourn.data/metrics.prom
part slow_path
split 1000 >/dev/null & bystander=$!
SOJOURN_CAPTURE_USER_MEMORY=never sojourn record --cgroup /shop.service -- \
  sh -c 'echo $$ >/sys/fs/cgroup/shop.service/cgroup.procs; cp /bin/split inside; ./inside 15'
kill $bystander
part slow_path_cpu; sojourn report --format folded 2>/dev/null
part load_module
sojourn run --budget off --data-dir data --interval 1s -F 99 --signals cpu >/dev/null 2>&1 & agent=$!
until sojourn report --format folded data 2>/dev/null | grep -q '_.k. '; do dd if=/dev/zero of=/dev/null count=20000 2>/dev/null; sleep 1; done
insmod /brd.ko rd_size=65536 && timeout 4 sh -c 'while dd if=/dev/zero of=/dev/ram0 bs=1M count=60 oflag=direct; do :; done' 2>/dev/null
kill $agent; wait $agent
part module; sojourn report --format folded --selector 'thread_name="dd"' data 2>/dev/null | grep submit_bio
part host; sojourn record -a -- sleep 1
part kernel; sojourn report --format folded --type offcpu --selector 'service_name="kernel",idle="true"'
PROBES

part refused; as_nobody 'sojourn record -o user -- split 1'; echo "status $?"
part refused_doctor; as_nobody 'sojourn doctor --json'
part no_admin; /bin/setpriv --bounding-set=-sys_admin sojourn doctor --json
paranoid 2
part cured; as_nobody 'sojourn record -o user -- split 15 >/dev/null 2>&1; sojourn report --format folded user 2>/dev/null'

echo 'profile contained flags=(attach_disconnected) { file, capability, network, signal, ptrace peer=contained, }' >profile
part loading; apparmor_parser --skip-cache profile
part apparmor; sh -c 'echo exec contained >/proc/self/attr/apparmor/exec; exec sojourn doctor --json'

echo 2 >/proc/sys/kernel/kptr_restrict
part hidden; sojourn doctor --json
echo confidentiality >/sys/kernel/security/lockdown
part lockdown; sojourn doctor --json
"#;

#[test]
fn the_distributions_kernel_gives_the_same_answers_and_its_refusals_are_explained() {
    needs!("qemu-system-x86_64", "busybox", "cpio", Guest::kernel());
    let scene = Scene::with(&["split", "sleeper", "opens", "storm", "probed"]);
    scene.run(&format!("install -Dt root '{}'", Guest::kernel().with_file_name("modules/brd.ko").display())).ok();
    scene.build("cc", "busy/quiet.c", "quiet", "");
    let programs = format!(
        "./quiet ./split ./sleeper ./opens ./storm ./probed $(command -v setpriv) '{}'",
        prepared("apparmor_parser").display()
    );
    let guest = Guest::run(&scene, 1, &INIT.replace("PROBES", &probes::guest_script()), &programs);
    let part = |name: &str| guest.part(name);
    let findings = |name| Findings(serde_json::from_str(&part(name)).unwrap());

    ["cpu", "offcpu", "syscalls"]
        .into_iter()
        .for_each(|signal| findings("doctor").assert(signal, "ok", "captured a test thread's", ""));
    let load = Outcome::printed(part("load"));
    // This verifier walks each turn of each loop, and gives up at a million instructions of one program.
    println!("{}", part("load"));
    let steps = load.stdout.lines().filter_map(|line| line.strip_prefix("verified_insns:")?.trim().parse::<u32>().ok());
    assert!(steps.max().unwrap() < 125_000);
    let lacks_counters = part("doctor").contains("\"6.12.") && part("load").contains("but not cpu-clock");
    assert_eq!(part("load").matches("warning").count(), usize::from(lacks_counters));
    // Emulation makes timers late, so these bounds are wider than on the host.
    Stacks::parse(&part("cpu")).assert_share("split;_start;*;main;heavy;spin", 0.55..0.8);
    assert_near(
        "the sleeps",
        Stacks::parse(&part("offcpu")).under("napper;nap;*;__schedule_[k]"),
        load.figure("off_cpu_ns"),
        0.05,
    );
    assert!(!part("offcpu").contains("kprobe") && !part("offcpu").contains("[lost]"));
    let (ours, theirs) = (Metrics(part("metrics")), r#"service_name="shop",syscall="openat",errno="ENOENT""#);
    assert!((300.0..400.0).contains(&ours.sum("sojourn_syscall_errors_total", theirs)));
    Stacks::parse(&part("kernel")).assert_share("kthread_[k]", 0.9..);

    assert!(Stacks::parse(&part("faults")).total() > 0.0);
    let counted = ours.sum_or_zero("sojourn_perf_events_total", r#"event="cpu-clock""#);
    assert!(if lacks_counters { counted == 0.0 } else { counted > 0.9 * load.figure("cpu_ns") });
    assert!(
        Stacks::parse(&part("wakeups")).under("napper;nap;*;[woken by interrupt]") > 0.9 * load.figure("off_cpu_ns")
    );
    assert!(part("tail").contains("clock_nanosleep()") && part("tail").contains("()  /"), "{}", part("tail"));
    // This kernel throttles a whole queue, and newer ones each thread.
    Stacks::parse(&part("limited")).assert_share("[throttled]", 0.7..0.85);
    let storm = Outcome::printed(part("storm"));
    assert!(
        ["offcpu was observed for", "syscalls was observed for"].iter().all(|words| storm.stdout.contains(words)),
        "{storm:?}"
    );
    assert_near(
        "a ledger in time slices",
        Stacks::parse(&part("storm_wall")).of("echo").total(),
        storm.figure("wall_ns"),
        0.03,
    );

    let (connects, counted) = (Outcome::printed(part("connects")), Metrics(part("connects_metrics")));
    assert!(connects.stdout.contains("syscalls was observed for"), "{connects:?}");
    assert_eq!(counted.calls(r#"syscall="connect",result="error""#), connects.figure("count"));

    // It was loaded after the agent had read the kernel's symbols.
    Stacks::parse(&part("module")).assert_share("brd_submit_bio_[k]", 0.5..);

    Stacks::parse(&part("slow_path_cpu")).assert_share("inside;_start;*;main;*;spin", 0.5..);
    Stacks::parse(&part("slow_path_cpu")).assert_share("split", ..=0.0);

    probes::assert_guests_findings(&guest);

    let cure = "sudo sysctl kernel.perf_event_paranoid=2";
    assert!(
        part("refused").contains(cure) && part("refused").contains("status 1") && !part("refused").contains("cpu_ns")
    );
    findings("refused_doctor").assert("perf_event_paranoid", "failed", "refuses perf events to all but root", cure);
    Stacks::parse(&part("cured")).of("split").assert_share("split;_start;*;main;*;spin", 0.8..);

    findings("no_admin").assert("cpu", "failed", "lacks CAP_SYS_ADMIN", "security.sysAdminAtStart");
    findings("doctor").assert("apparmor", "ok", "", "");
    findings("apparmor").assert("apparmor", "degraded", "the AppArmor profile contained", "unconfined");

    findings("hidden").assert("kernel_addresses", "degraded", "kptr_restrict is 2", "kptr_restrict=1");
    findings("lockdown").assert("lockdown", "failed", "confidentiality", "lockdown=integrity");
    findings("lockdown").assert("offcpu", "failed", "lockdown", "lockdown=integrity");
    findings("lockdown").assert("cpu", "degraded", "lockdown", "lockdown=integrity");
}
