//! Probes, and `annotate`.

use super::{GCC, build_go, scene};
use crate::probes::Found;
use crate::support::*;
use serde_json::json;

const SCRIPT: &str = r#"
probe() { name=$1; shift; part $name.log; sojourn probe --json -o found "$@"; part $name; cat found; }
probe fib /bin/probed:fib -- probed fib 10
probe jumps -x /bin/probed dive hand_over doze -- probed hand_over 19
probe fields -x /bin/probed 'look_up if key:string == "a*" by weight' 'look_up if retval < 0' -- probed look_up
probe go -x /bin/grows 'main.dive if retval == 1 by arg1' -- grows
probe kernel 'kernel:ksys_write if count <= 7 by count,retval' 'syscalls:sys_enter_write if count <= 7' -- probed write 50
probe marker 'usdt:/bin/marked:shop:order by arg1,arg2' -- marked
part annotate.log; sojourn record -F 97 -- split 20
part annotate; sojourn annotate spin
part recording; tar -cz sojourn.data | base64
"#;

/// Its note is as `sys/sdt.h` writes one.
const MARKED: &str = r#"
int main(void) {
  volatile long price = 42;
  for (int i = 0; i < 9; i++)
    __asm__ volatile("990: nop\n.pushsection .note.stapsdt,\"?\",\"note\"\n.balign 4\n.4byte 992f-991f, 994f-993f, 3\n"
                     "991: .asciz \"stapsdt\"\n992: .balign 4\n993: .8byte 990b, 0, 0\n.asciz \"shop\", \"order\"\n"
                     ".asciz \"-4@%0 -8@%1\"\n994: .balign 4\n.popsection" : : "r"(i % 3 - 1), "m"(price));
}
"#;

#[test]
#[ignore = "make test-arm64"]
fn probes_count_time_and_read_fields_and_annotate_shows_instructions() {
    needs!("qemu-system-aarch64", GCC, "cpio", prepared("arm64/vmlinuz"), prepared("go-newest"));
    let scene = scene(&["probed", "split"]);
    build_go(&scene, "newest", "probed.go", "grows", "-ldflags=-s");
    scene.write("marked.c", MARKED);
    scene.run(&format!("{GCC} -O2 -o root/bin/marked marked.c")).ok();
    let guest = Guest::run_arm64(&scene, "", SCRIPT);

    let ([fib], calls) = (Found::all(&guest.part("fib")), Outcome::printed(guest.part("fib.log")).figure("calls"));
    assert_eq!((fib.counts(), fib.stacks().under("fib_thread;fib")), ((calls, calls), calls));
    assert_eq!(Found::all(&guest.part("jumps")).map(|it| it.counts()), [(20.0, 20.0), (1.0, 1.0), (1.0, 1.0)]);
    let [matching, failed] = Found::all(&guest.part("fields"));
    assert_eq!((matching.groups(), failed.counts().0), (json!({"0": 20, "1": 20, "2": 20}), 20.0));
    let [deepest] = Found::all(&guest.part("go"));
    assert_eq!((deepest.groups(), deepest.stacks().under("main.dive")), (json!({"1": 4}), 4.0));
    let [function, tracepoint] = Found::all(&guest.part("kernel"));
    assert!(function.counts().1 >= 50.0 && function.counts().0 == tracepoint.counts().0, "{}", guest.part("kernel"));
    assert_eq!(function.stacks().under("write;*;__arm64_sys_write_[k];ksys_write_[k]"), function.counts().0);
    let [marker] = Found::all(&guest.part("marker"));
    assert_eq!(marker.groups(), json!({"-1 42": 3, "0 42": 3, "1 42": 3}));

    // This machine reads that recording as the guest does.
    scene.write("recording", guest.part("recording").trim());
    let here = scene.run("base64 -d recording | tar -xz && sojourn annotate spin").ok().stdout;
    let listing = |text: &str| text.split_once("Instruction\n").unwrap().1.trim().to_owned();
    assert_eq!(listing(&here), listing(&guest.part("annotate")));
    assert!(here.lines().any(|line| line.contains('%') && line.contains(" subs ")) && here.contains("  ret"), "{here}");
}
