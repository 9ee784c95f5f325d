//! The systemd unit, under a real systemd, in a guest whose kernel has the distribution's defaults.

use crate::support::*;

const SYSTEMD: &str = "/lib/systemd/systemd";

/// A unit's sandbox needs a root that is a mount of its own.
const INIT: &str = "#!/bin/busybox sh
/bin/busybox --install -s /bin
export PATH=/bin
mkdir /real; mount -t tmpfs -o mode=755 none /real
cp -a /bin /dev /etc /lib* /proc /sys /tmp /usr /real; cd /real; mkdir -p run home var/tmp usr/bin
ln -s /bin/sojourn usr/bin; ln -s /bin/kill usr/bin
exec switch_root /real /lib/systemd/systemd --unit=trial.service --show-status=no
";

const TRIAL: &str = r#"#!/bin/sh
export PATH=/bin
exec >/dev/ttyS1 2>&1
stty -F /dev/ttyS1 raw
part() { printf '\n=== %s\n' "$1"; }
fetch() { wget -qO- "http://127.0.0.1:9464$1"; }
patiently() { timeout 60 sh -c "until $1; do sleep 1; done"; }

# Another user's program, in a folder that only that user may enter, and deleted while it runs.
mkdir -m 700 /home/other; cp /bin/split /bin/sleeper /home/other; chown 1234 /home/other
as_other() { /bin/setpriv --reuid=1234 --regid=1234 --clear-groups env OTEL_SERVICE_NAME=shop "$@"; }
as_other /home/other/sleeper 1 600000000 &
systemctl start sojourn
patiently "grep -q listening /run/log"
as_other /home/other/split 6000 >/dev/null &
patiently "pidof split"; rm /home/other/split
closed() { fetch /metrics | sed -n 's/^sojourn_agent_windows_total \([0-9]*\).*/\1/p'; }
goal=$(($(closed) + 8)); for _ in $(seq 60); do [ "$(closed)" -lt $goal ] && sleep 1; done
part status; fetch /api/v1/status
part cpu; fetch '/api/v1/profile?format=folded&selector=%7Bservice_name!=%22%5Binterrupt%5D%22%7D'
part offcpu; fetch '/api/v1/profile?format=folded&type=offcpu'
part identity; grep -E '^(Uid|NoNewPrivs|Seccomp):' "/proc/$(systemctl show --value -p MainPID sojourn)/status"
systemctl reload sojourn; patiently "grep -q 'was reloaded' /run/log"; systemctl stop sojourn
part ending; systemctl show -p Result -p NRestarts sojourn; ls /var/lib/sojourn/
part log; cat /run/log
part end; sleep 1; poweroff -f
"#;

#[test]
fn under_its_unit_the_agent_is_not_root_and_yet_sees_everything() {
    needs!("qemu-system-x86_64", "busybox", "cpio", "systemctl", SYSTEMD, Guest::kernel());
    let scene = Scene::with(&["split", "sleeper"]);
    scene.write("trial", TRIAL);
    // Newer releases start each service through a program of its own.
    let libraries = copy_libraries("$managers", "root");
    let unit = concat!(env!("CARGO_MANIFEST_DIR"), "/packaging/sojourn.service");
    let lay_out = format!(
        "set -e; units=root/etc/systemd/system; mkdir -p $units/sojourn.service.d root/etc/sojourn
         managers=$(ls {SYSTEMD} /usr{SYSTEMD}-executor || true); cp --parents -L $managers /etc/os-release root; {libraries}
         install -Dt root/bin trial; cp '{unit}' $units
         printf 'interval: 1s\\nbudget: off\\ninclude: [labels: {{service_name: shop}}]\\n' >root/etc/sojourn/sojourn.yaml
         printf '[Service]\\nStandardOutput=append:/run/log\\n' >$units/sojourn.service.d/log.conf
         printf '[Service]\\nExecStart=/bin/trial\\nStandardOutput=null\\n' >$units/trial.service
         for target in sysinit basic; do echo '[Unit]' >$units/$target.target; done"
    );
    scene.run(&lay_out).ok();
    let guest = Guest::boot(&scene, 1, INIT, "./split ./sleeper $(command -v setpriv systemctl)");

    let log = guest.part("log");
    assert!(
        log.contains("the configuration was reloaded")
            && log.contains("exporting the last window")
            && !log.contains("WARN"),
        "{log}"
    );
    let status: serde_json::Value = serde_json::from_str(&guest.part("status")).unwrap();
    assert!(status["signals"].as_array().unwrap().iter().all(|signal| signal["state"] == "ok"), "{status}");
    Stacks::parse(&guest.part("cpu")).assert_share("split;_start;*;main;*;spin", 0.8..);
    assert!(Stacks::parse(&guest.part("offcpu")).under("napper;nap;*;hrtimer_nanosleep_[k]") > SECOND);
    assert!(!guest.part("offcpu").contains("systemd;"), "the rule left others in");
    let identity = guest.part("identity");
    assert!(!identity.contains("Uid:\t0") && identity.contains("NoNewPrivs:\t1\nSeccomp:\t2"), "{identity}");
    assert!(["Result=success", "NRestarts=0", "history"].iter().all(|words| guest.part("ending").contains(words)));
}
