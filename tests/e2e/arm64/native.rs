//! The stacks of C and Go, system calls and waits.

use super::GCC;
use crate::support::*;
use crate::syscalls::assert_counts_as_strace;

const SPINNING: &str = "_start;*;main;plain;spin";

/// Programs that one recording runs in turn, each under a name of its own.
struct Cases {
    scene: Scene,
    /// Each one's name, arguments and chain.
    all: Vec<(String, String, String)>,
}

impl Cases {
    fn new() -> Self {
        let scene = Scene::new();
        scene.run("mkdir -p root/bin").ok();
        Self { scene, all: Vec::new() }
    }

    /// For the program that was built last.
    fn expect(&mut self, what: &str, arguments: &str, chain: &str) {
        let name = format!("case{}", self.all.len());
        println!("{name} is {what}: {arguments}");
        self.scene.run(&format!("ln built root/bin/{name}")).ok();
        self.all.push((name, arguments.into(), chain.into()));
    }

    fn c(&mut self, source: &str, flags: &str, shapes: &[(&str, &str)]) {
        self.scene.run("rm -f built").ok();
        self.scene.build(GCC, &format!("{source}.c"), "built", flags);
        shapes
            .iter()
            .for_each(|(shape, chain)| self.expect(&format!("{source} {flags}"), &format!("{shape} 2000"), chain));
    }

    fn go(&mut self, go: &str, variables: &str, flags: &str, shapes: &[(&str, String)]) {
        let (go, output) = (prepared(go).join("bin/go"), self.scene.path("built"));
        let settings = format!("GOTOOLCHAIN=local GOFLAGS=-buildvcs=false GOARCH=arm64 CC={GCC} {variables}");
        let build = format!("env -u GOROOT {settings} '{}' build {flags} -o '{}'", go.display(), output.display());
        self.scene.run(&format!("rm -f built && cd '{}' && {build}", workload("golang").display())).ok();
        shapes.iter().for_each(|(shape, chain)| self.expect(&format!("{} {flags}", go.display()), shape, chain));
    }

    /// Emulation makes a program's start and end long. So its chain is held against the samples of its innermost
    /// function, and few of its stacks may be cut.
    fn check(self, variables: &str) {
        let commands: String = self.all.iter().map(|(name, arguments, _)| format!("{name} {arguments}; ")).collect();
        // Under emulation the agent's own start takes seconds, in which reads of files miss their deadlines.
        let script = format!(
            "{variables} sojourn record -F 97 --signals cpu -- sh -c 'sleep 5; {commands}' >/dev/null
             part cpu; sojourn report --format folded --selector 'service_name=~\"case.*\"' 2>/dev/null\n"
        );
        let mut profile = Stacks::parse(&Guest::run_arm64(&self.scene, "", &script).part("cpu"));
        // A snapshot holds two stacks. Emulation makes Go's handlers slow, and those run on a third.
        let is_on_a_third = |stack: &str| stack.contains("[truncated];") && stack.contains("_rt_sigreturn");
        profile.0.retain(|(stack, _)| !is_on_a_third(stack) || stack.contains(";handler;"));
        let mut failures = String::new();
        for (name, _, chain) in &self.all {
            let its = profile.of(name);
            let (whole, innermost) = (its.under(chain), its.under(chain.rsplit(';').next().unwrap()));
            let shares = [whole / innermost, innermost / its.total(), its.under("[truncated]") / its.total()];
            println!("{name}: {shares:.3?}");
            if !(shares[0] >= 0.99 && shares[1] >= 0.05 && shares[2] <= 0.05) {
                let others = its.0.iter().filter(|line| Stacks(vec![(*line).clone()]).under(chain) == 0.0);
                failures.extend(others.take(12).map(|(stack, weight)| format!("{weight} {stack:.700}\n")));
                failures += &format!("{name} has {shares:.3?} for {chain:.200}\n");
            }
        }
        assert!(failures.is_empty(), "{failures}");
    }
}

#[test]
#[ignore = "make test-arm64"]
fn native_stacks_are_whole_however_they_were_built_and_wherever_the_sample_lands() {
    needs!("qemu-system-aarch64", GCC, "cpio", prepared("arm64/vmlinuz"));
    let mut cases = Cases::new();
    let shapes = [
        ("plain", SPINNING),
        ("signal", "_start;*;main;*;handler;plain;spin"),
        ("thread", "worker;plain;spin"),
        ("vdso", "_start;*;main;read_clock"),
    ];
    let landings = [
        ("prologue", "_start;*;main;prologues"),
        ("noreturn", "_start;*;main;never_returns;last_words;plain;spin"),
        ("altstack", "_start;*;main;interrupted;*;handler;plain;spin"),
        ("expression", "_start;*;main;realigned;plain;spin"),
    ];
    for flags in ["", "-static -mbranch-protection=standard", NO_TABLES] {
        cases.c("shapes", flags, &shapes);
        cases.c("landings", flags, &landings);
    }
    let deep = format!("_start;*;main;deep_worker;{}plain;spin", "descend;".repeat(1001));
    cases.c("shapes", "", &[("kernel", "_start;*;main;read_zeros;*;vfs_read_[k]"), ("deep", &deep)]);
    cases.c("shapes", &format!("{NO_TABLES} -g"), &shapes[..1]);
    let odd_ones = [
        ("coroutine", "coroutine;roomy;plain;spin"),
        ("plt", "_start;*;main;stubs;labs@plt"),
        ("jit-frameless", "_start;*;main;compiled;[unknown]"),
        ("jit-pointer", "_start;*;main;compiled;[unknown]"),
        ("jit-locals", "_start;*;main;compiled;[unknown]"),
        ("jit-callback", "_start;*;main;compiled;[unknown];plain;spin"),
    ];
    cases.c("landings", "-fno-builtin -fno-omit-frame-pointer", &odd_ones);

    // Its entry code jumps on, and leaves no frame.
    let musl = format!("-static -specs '{}'", in_checkout("target/musl-arm64/specs").display());
    cases.c("shapes", &musl, &[("plain", "main;plain;spin"), ("signal", "main;*;handler;plain;spin"), shapes[2]]);
    cases.c("libc_calls", &musl, &[("sort", "main;sort"), ("format", "main;format")]);
    cases.check("");
}

#[test]
#[ignore = "make test-arm64"]
fn stacks_from_perfs_ring_are_whole() {
    needs!("qemu-system-aarch64", GCC, "cpio", prepared("arm64/vmlinuz"));
    let mut cases = Cases::new();
    cases.c("shapes", "", &[("plain", SPINNING), ("thread", "worker;plain;spin")]);
    cases.check("SOJOURN_CAPTURE_USER_MEMORY=never");
}

#[test]
#[ignore = "make test-arm64"]
fn gos_stacks_are_whole_also_through_c() {
    needs!("qemu-system-aarch64", GCC, "cpio", prepared("arm64/vmlinuz"), prepared("go-newest"), prepared("go-oldest"));
    let (main, inlined) =
        ("runtime.goexit;runtime.main;main.main;main.repeat", "main.outer;main.middle;main.innermost");
    let to_c = "main.callC;*;runtime.cgocall;*;runtime.asmcgocall;*;c_outer";
    let to_go = "*;crosscall2;runtime.cgocallback;*;main.calledBack";
    let pure = [
        ("inlined", format!("{main};{inlined}")),
        ("goroutine", format!("runtime.goexit;*;main.worker;main.repeat;{inlined}")),
        ("clock", main.into()),
        (
            "system",
            format!("{main};main.dump;runtime.Callers;runtime.callers;runtime.systemstack;runtime.callers.func1"),
        ),
        ("growth", "runtime.goexit;*;runtime.morestack;runtime.newstack;runtime.copystack".into()),
    ];
    let with_c = [
        ("cgo", format!("{main};*;{to_c};spin")),
        ("callback", format!("{main};*;{to_c};{to_go};main.repeat;{inlined}")),
        ("nested", format!("{main};*;{to_c};{to_go};{to_c};{to_go};{to_c};spin")),
        ("c-thread", format!("c_worker;c_outer;{to_go};main.repeat;{inlined}")),
    ];
    let mut cases = Cases::new();
    for go in ["go-oldest", "go-newest"] {
        cases.go(go, "CGO_ENABLED=0", "-ldflags='-s -w'", &pure);
        cases.go(go, "CGO_ENABLED=1", "", &with_c);
    }
    cases.check("");
}

/// Calls `getpid` seven times in the 32-bit ABI, where it has the number 20.
const COMPAT: &str = ".globl _start; _start: mov r7, #20; .rept 7; svc #0; .endr; mov r0, #0; mov r7, #1; svc #0\n";

const CALLS_AND_WAITS: &str = r#"
strace -c -U name,calls,errors -o counts opens >/dev/null; part strace; cat counts
part said; sojourn record -- opens
part opens; cat sojourn.data/metrics.prom
part load; sojourn record -- sh -c 'compat; sleeper 50 30000'
part metrics; cat sojourn.data/metrics.prom
part waits; sojourn report --format folded --type offcpu --selector 'reason="sleep"' 2>/dev/null
part doctor; sojourn doctor --json
"#;

#[test]
#[ignore = "make test-arm64"]
fn calls_are_counted_as_strace_counts_them_and_waits_have_their_stacks() {
    needs!("qemu-system-aarch64", GCC, "cpio", "clang", "ld.lld", prepared("arm64/vmlinuz"));
    let Cases { scene, .. } = Cases::new();
    ["opens", "sleeper"]
        .iter()
        .for_each(|name| scene.build(GCC, &format!("{name}.c"), &format!("root/bin/{name}"), "-static"));
    scene.write("compat.s", COMPAT);
    scene.run("clang --target=armv7-linux-gnueabi -nostdlib -static -fuse-ld=lld -o root/bin/compat compat.s").ok();
    let guest = Guest::run_arm64(&scene, "", CALLS_AND_WAITS);

    assert_counts_as_strace(&guest.part("strace"), &Metrics(guest.part("opens")));
    let metrics = Metrics(guest.part("metrics"));
    assert_eq!(metrics.calls(r#"syscall="compat_20""#), 7.0);
    let slept = Outcome::printed(guest.part("load")).figure("off_cpu_ns");
    let in_calls = metrics.sum("sojourn_syscall_duration_seconds_sum", r#"syscall="clock_nanosleep""#);
    assert_near("the calls", in_calls * SECOND, slept, 0.05);
    // Emulation makes the way back to a CPU long.
    assert_near("the sleeps", Stacks::parse(&guest.part("waits")).under("napper;nap;*;do_nanosleep_[k]"), slept, 0.1);
    let findings = crate::doctor::Findings(serde_json::from_str(&guest.part("doctor")).unwrap());
    ["cpu", "offcpu", "syscalls"]
        .into_iter()
        .for_each(|signal| findings.assert(signal, "ok", "captured a test thread's", ""));
}
