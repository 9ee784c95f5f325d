//! Hardware counters, on QEMU's PMU. That counts instructions exactly while they drive the guest's clock.

use super::{GCC, scene};
use crate::support::*;
use serde_json::Value;

const SCRIPT: &str = r#"
part doctor; sojourn doctor --json
part alone; sojourn stat --no-ledger --json -o counts -e '{cycles,instructions}:u' tally 1 500 >/dev/null; cat counts
part shared; sojourn stat --no-ledger --json -o counts -e MANY tally 1 1500 >/dev/null; cat counts
part default.log; sojourn record -- tally 1 500
part default; cat sojourn.data/metrics.prom
part cycles.log; sojourn record --signals cpu -e cycles -c 5000000 -- split 30
part cycles; sojourn report --format folded --type cycles 2>/dev/null
"#;

#[test]
#[ignore = "make test-arm64"]
fn the_pmu_counts_a_known_loop_is_scaled_when_it_is_shared_and_drives_samples() {
    needs!("qemu-system-aarch64", GCC, "cpio", prepared("arm64/vmlinuz"));
    let script = SCRIPT.replace("MANY", &["instructions:u"; 20].join(","));
    let guest = Guest::run_arm64(&scene(&["tally", "split"]), "-icount shift=0,sleep=off", &script);
    let json = |part: &str| serde_json::from_str::<Value>(&guest.part(part)).unwrap();
    crate::doctor::Findings(json("doctor")).assert("hardware_counters", "ok", "", "");

    let (alone, shared) = (json("alone"), json("shared"));
    assert_near("instructions", alone["events"][1]["value"].as_f64().unwrap(), 1e9, 0.02);
    assert_eq!(alone["events"][1]["metric"]["unit"], "insn per cycle");
    let mean = |field: &str| (0..20).map(|nth| shared["events"][nth][field].as_f64().unwrap()).sum::<f64>() / 20.0;
    assert!(mean("running_share") < 0.9);
    assert_near("scaled instructions", mean("value"), 3e9, 0.2);

    let counted = Metrics(guest.part("default")).sum("sojourn_perf_events_total", r#"event="instructions""#);
    assert_near("the default counter", counted, 1e9, 0.1);
    Stacks::parse(&guest.part("cycles")).assert_share("_start;*;main;heavy;spin", 0.6..0.8);
}
