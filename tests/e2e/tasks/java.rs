//! HotSpot's allocations, which are taken on request.

use crate::support::*;

#[test]
fn allocations_have_their_bytes_stack_and_class_only_on_request() {
    needs!("root", "java");
    // A copy, as a breakpoint is in the file and so in every process that runs it.
    let scene = Scene::new();
    scene.run("cp -rL $(dirname $(dirname $(realpath $(which java)))) jdk || test -x jdk/bin/java").ok();
    let command = format!("jdk/bin/java -Xmn16m -XX:+UseSerialGC '{}'", workload("java/Garbage.java").display());
    scene.record("--java-allocations", &format!("{command} 4"));
    let alloc = scene.report("--type alloc");
    assert_near("bytes", alloc.under("Garbage.main;Garbage.heavy;*;[new byte[]]"), 4.0 * 70_000.0 * 1024.0, 0.2);
    assert_near("longs", alloc.under("Garbage.main;Garbage.light;*;[new long[]]"), 4.0 * 30_000.0 * 1024.0, 0.3);
    assert_eq!(
        alloc.under("Garbage.heavy;*;[new long[]]")
            + alloc.under("Garbage.main;*;AllocTracer::send_allocation_in_new_tlab"),
        0.0
    );

    scene.record("", &format!("{command} 0"));
    assert_eq!(scene.report("--type alloc").total(), 0.0);
}
