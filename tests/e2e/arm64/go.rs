//! Goroutines with their spans, and Go's heap.

use super::{build_go, scene};
use crate::support::*;

const MIB: f64 = (1 << 20) as f64;
const SCRIPT: &str = r#"
for release in oldest newest; do
  sojourn record -- $release 8 waits 500
  part $release.tasks; sojourn report --format folded --type tasks 2>/dev/null
  part $release.span; sojourn report --format folded --type tasks --selector 'reason="lock",span_id="00000000000000a1"' 2>/dev/null
  part $release.log; sojourn record -- $release 4 heap
  for kind in heap alloc growth; do part $release.$kind; sojourn report --format folded --type $kind 2>/dev/null; done
  part $release.end
done
"#;

#[test]
#[ignore = "make test-arm64"]
fn goroutines_have_their_stacks_and_spans_and_the_heap_its_bytes() {
    needs!("qemu-system-aarch64", "cpio", prepared("arm64/vmlinuz"), prepared("go-newest"), prepared("go-oldest"));
    let scene = scene(&[]);
    build_go(&scene, "oldest", "parked.go", "oldest", "-ldflags='-s -w'");
    build_go(&scene, "newest", "parked.go", "newest", "-ldflags='-s -w' -buildmode=pie");
    let guest = Guest::run_arm64(&scene, "", SCRIPT);
    for release in ["oldest", "newest"] {
        let [tasks, span, heap, alloc, growth] = ["tasks", "span", "heap", "alloc", "growth"]
            .map(|part| Stacks::parse(&guest.part(&format!("{release}.{part}"))));
        let one = tasks.under("main.offer;runtime.selectgo;runtime.gopark");
        assert!(one > 5.0 * SECOND && tasks.under("[lost]") + tasks.under("[truncated]") < 0.1 * one, "{tasks:#?}");
        assert_near("parked", tasks.under("main.main;[goroutine];main.park;*;runtime.gopark") / one, 500.0, 0.1);
        assert_near("waiters", span.under("main.waits;[goroutine];*;main.reserveStock") / one, 7.0, 0.1);
        assert_near("live", heap.under("runtime.main;main.main;main.fillCache;main.newEntry"), 100.0 * MIB, 0.3);
        assert_near("allocated", alloc.under("runtime.main;main.main;main.makeGarbage"), 400.0 * MIB, 0.15);
        assert_near("grown", growth.under("main.fillCache"), 100.0 * MIB, 0.3);
    }
}
