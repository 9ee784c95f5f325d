//! The ways to the findings: an agent's port, the names of its services, and a selector that misses.

use super::site::Site;
use crate::support::*;
use serde_json::Value;

#[test]
fn bare_commands_find_the_agent_by_its_port_and_a_selector_that_misses_says_what_is_there() {
    needs!("root", "curl");
    let mut site = Site::new(Scene::with(&["orders", "sleeper"]));
    site.serve("checkout", "./orders serve 4000000");
    site.serve("cart", "./sleeper 9999 200000");
    // Only the site's own network has the default port to itself.
    let here = |command: &str| site.scene.run(&site.on_its_network(command));
    here("sojourn report").fails(1, "no agent answers at 127.0.0.1:9464");
    let run = format!("sojourn run --data-dir data --interval 1s --cgroup {}", site.cgroups.0[0].display());
    let mut agent = site.scene.shell(&site.on_its_network(&run)).start();
    agent.await_words("listening on ");
    let lock = "checkout: 2.";
    await_that("there is a finding", || here("sojourn report").stdout.contains(lock));

    for command in ["report", "report localhost:9464 --type offcpu", "report :9464", "top -n 1", "report data"] {
        let text = here(&format!("env HTTP_PROXY=http://127.0.0.1:1 sojourn {command}")).ok().stdout;
        assert!(text.contains("for a lock in `reserve_stock`") && text.contains("No findings in cart."), "{text}");
    }
    let json = |text: Outcome| serde_json::from_str::<Value>(&text.ok().stdout).unwrap();
    let range = format!("--to {}", super::site::unix_seconds() as u64 - 2);
    let listed =
        json(here(&format!("curl -sS --noproxy '*' 127.0.0.1:9464/api/v1/findings?{}", range[2..].replace(' ', "="))));
    for kind in ["cpu", "wakeups", "syscalls"] {
        assert_eq!(json(here(&format!("sojourn report {range} --type {kind} --format json")))["findings"], listed);
    }

    for source in ["", "data"] {
        let labels = here(&format!("sojourn labels {source}")).ok().stdout;
        assert!(
            labels.lines().next().unwrap().ends_with("cart, checkout") && labels.contains("\nprocess_pid "),
            "{labels}"
        );
        let report = |rest: &str| here(&format!("sojourn report {source} --type offcpu --selector {rest}"));
        let pid = here(&format!("sojourn labels {source} -l pid --selector 'service=\"cart\"'")).ok().stdout;
        let own = report(&format!("'pid=\"{}\"' --idle", pid.trim())).ok().stdout;
        assert!(own.contains("nap") && !own.contains("checkout"), "{own}");
        let nearest = r#"no data in this time range has service_name="chekout"; the nearest are "checkout", "cart""#;
        assert!(report("'service=\"chekout\"'").ok().stdout.contains(nearest));
        report("'service=\"chekout\"' --format folded").fails(0, nearest);
        let wrong = report("'servce=\"cart\"'");
        assert!(
            wrong.code != Some(0) && wrong.stderr.contains("no label \"servce\"; the nearest are service_name"),
            "{wrong:?}"
        );
    }
}

#[test]
fn services_have_their_scripts_names_and_keep_them_under_a_title() {
    needs!("root", "redis-server", "/usr/share/doc/python3-setproctitle");
    let scene = Scene::new();
    let titled = "import os, setproctitle, time\nis_worker = os.fork() == 0\n\
        setproctitle.setproctitle('other: worker' if is_worker else 'shop: server')\nprint('titled', flush=True)\ntime.sleep(99)";
    scene.run("mkdir -p billing/src").ok();
    for script in ["cart.py", "billing/src/main.py", "search.py"] {
        scene.write(script, "import time; time.sleep(99)");
    }
    scene.write("shop.py", titled);
    let programs = "P=/usr/bin/python3; $P -u cart.py --token sesame & $P billing/src/main.py & $P -m search & \
        $P shop.py & OTEL_SERVICE_NAME=checkout $P shop.py & redis-server --port 0 --unixsocket $$ --requirepass sesame & wait";
    // They start before the agent, and then under it.
    let early = scene.shell(programs).start();
    await_that("the titles are set", || early.stdout().matches("titled").count() == 4);
    let late = scene.start_behind_gate(programs);
    for (target, is_late) in [(&early, false), (&late, true)] {
        let recorder = scene.start_recording(&format!("-p {}", target.pid()));
        if is_late {
            scene.open_gate();
            await_that("the titles are set", || late.stdout().matches("titled").count() == 4);
        }
        std::thread::sleep(std::time::Duration::from_millis(500));
        recorder.terminate().ok();
        let pids =
            |service: &str| scene.run(&format!("sojourn labels -l pid --selector 'service=\"{service}\"'")).ok().stdout;
        let counts =
            ["cart", "billing", "search", "shop", "checkout", "redis-server"].map(|it| pids(it).lines().count());
        assert_eq!(counts, [1, 1, 1, 2, 2, 1], "{is_late}: {}", scene.run("sojourn labels").stdout);
        assert_eq!(scene.run("zcat -f sojourn.data/*.{gz,prom} | grep -c sesame").stdout.trim(), "0");
    }
}
