//! The image and the package.

use super::{GCC, scene};
use crate::support::*;
use serde_json::Value;

const SCRIPT: &str = r#"
ip link set lo up; for folder in proc sys dev; do mkdir /image/$folder; mount --bind /$folder /image/$folder; done
# Under emulation the budget would leave few samples.
SOJOURN_BUDGET=off PATH=/usr/bin /bin/chroot /image ENTRYPOINT >log 2>&1 & agent=$!
until grep -q 'listening on\|rror' log; do sleep 0.2; done
sleep 10; split 40; sleep 20
part cpu; wget -q -O - 'http://127.0.0.1:9464/api/v1/profile?format=folded'
part status; wget -q -O - http://127.0.0.1:9464/api/v1/status
kill $agent; wait $agent; part log; cat log
"#;

#[test]
#[ignore = "make test-arm64"]
fn the_images_index_has_both_architectures_and_that_for_arm64_runs() {
    let dist = in_checkout("target/dist");
    needs!("qemu-system-aarch64", GCC, "cpio", prepared("arm64/vmlinuz"), dist.join("arm64"), dist.join("image.tar"));
    let scene = scene(&["split"]);
    let package = scene.run(&format!("dpkg-deb --field '{}'/arm64/*.deb Architecture", dist.display())).ok();
    assert_eq!(package.stdout, "arm64\n");

    scene.run(&format!("tar -xf '{}/image.tar'", dist.display())).ok();
    let path = |entry: &Value| format!("blobs/{}", entry["digest"].as_str().unwrap().replace(':', "/"));
    let json = |path: &str| serde_json::from_str::<Value>(&scene.read(path)).unwrap();
    let index = json(&path(&json("index.json")["manifests"][0]));
    let images = index["manifests"].as_array().unwrap();
    assert_eq!(Vec::from_iter(images.iter().map(|it| &it["platform"]["architecture"])), ["amd64", "arm64"]);
    let manifest = json(&path(&images[1]));
    for layer in manifest["layers"].as_array().unwrap() {
        scene.run(&format!("mkdir -p root/image && tar -xf {} -C root/image", path(layer))).ok();
    }
    let config = json(&path(&manifest["config"]));
    let words = ["Entrypoint", "Cmd"].map(|key| config["config"][key][0].as_str().unwrap());
    let guest = Guest::run_arm64(&scene, "", &SCRIPT.replace("ENTRYPOINT", &words.join(" ")));

    let status: Value = serde_json::from_str(&guest.part("status")).unwrap();
    assert!(status["signals"].as_array().unwrap().iter().all(|signal| signal["state"] == "ok"), "{status:#}");
    assert!(Stacks::parse(&guest.part("cpu")).under("split;_start;*;main;heavy;spin") > 0.0, "{}", guest.part("log"));
}
