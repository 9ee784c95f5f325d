//! Debian 11's kernel, whose BPF is too old for our programs.

use crate::doctor::Findings;
use crate::support::*;

const INIT: &str = r#"
get() { wget -q -O - "http://127.0.0.1:9464/$1"; }
windows() { get metrics | sed -n 's/^sojourn_agent_windows_total \([0-9]*\).*/\1/p'; }
serve() { mkdir /sys/fs/cgroup/$1; sh -c "echo 0 >/sys/fs/cgroup/$1/cgroup.procs; exec $2" >/dev/null; }
ip link set lo up
part release; uname -r
part doctor; sojourn doctor --json
serve old.service 'shapes plain 999000' &
sojourn run --data-dir data 2>log & agent=$!
until grep -q 'listening on' log; do sleep 0.2; done
serve shop.service 'split 200'
serve docker-CONTAINER.scope 'env OTEL_SERVICE_NAME=cart split 40'
last=$(($(windows) + 2)); until [ "$(windows)" -ge $last ]; do sleep 1; done
part metrics; get metrics
kill $agent; wait $agent
part log; cat log
for service in old shop; do part $service; sojourn report data --format folded --selector "service_name=\"$service\"" 2>/dev/null; done
part cart; sojourn report data --format folded --selector 'service_name="cart",container_id="CONTAINER"' 2>/dev/null
"#;

#[test]
#[ignore = "`make test-kernels` runs it, with that kernel"]
fn on_linux_5_10_cpu_profiles_are_whole_named_and_labelled() {
    needs!("qemu-system-x86_64", "busybox", "cpio", Guest::kernel());
    let scene = Scene::with(&["split", "shapes"]);
    let guest = Guest::run(&scene, 1, &INIT.replace("CONTAINER", &"0123456789abcdef".repeat(4)), "./split ./shapes");
    println!("{}", guest.part("log"));
    assert!(guest.part("release").trim().starts_with("5.10."));

    let findings = Findings(serde_json::from_str(&guest.part("doctor")).unwrap());
    findings.assert("cpu", "degraded", "perf's ring", "the BPF features of Linux 5.15");
    findings.assert("offcpu", "failed", "cannot time waits", "the BPF features of Linux 5.15");
    let [old, shop, cart] = ["old", "shop", "cart"].map(|service| Stacks::parse(&guest.part(service)));
    old.assert_share("_start;__libc_start_main;*;main;*;spin", 0.95..);
    cart.assert_share("_start;__libc_start_main;*;main;*;spin", 0.8..);
    shop.assert_share("_start;__libc_start_main;*;main;*;spin", 0.95..);
    shop.assert_share("main;heavy;spin", 0.6..0.8);
    assert!(Metrics(guest.part("metrics")).sum("sojourn_cpu_seconds_total", r#"service_name="shop""#) > 10.0);
}
