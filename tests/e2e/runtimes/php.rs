//! PHP.

use super::*;

const HEAVY: &str = r"Shop\work;Shop\Order::heavy;Shop\spin";
const LIGHT: &str = r"Shop\work;Shop\Order::light;Shop\spin";
const JIT: &str =
    "-d opcache.enable_cli=1 -d opcache.jit_buffer_size=16M -d opcache.file_update_protection=0 -d opcache.jit=";

fn scene() -> Scene {
    let scene = Scene::new();
    scene.copy_in(&["php/split.php", "php/churn.php"]);
    scene
}

/// Without any configuration, but with OPcache, which is a library before 8.5.
fn php(release: &Release) -> String {
    let found = ["lib/php/extensions", "lib/php"].into_iter().flat_map(|it| std::fs::read_dir(release.prefix.join(it)));
    let library = found.flatten().map(|it| it.unwrap().path().join("opcache.so")).find(|path| path.exists());
    let inside = library.map(|path| path.strip_prefix(&release.prefix).unwrap().display().to_string());
    format!("php -n {}", inside.map(|path| format!("-d zend_extension=/runtime/{path}")).unwrap_or_default())
}

/// The samples in which it runs its script.
fn busy(scene: &Scene, release: &Release, options: &str, arguments: &str) -> Stacks {
    println!("{} {options} {arguments}", release.name);
    let command = release.contained(&format!("{} {options} split.php {arguments}", php(release)));
    scene.record("-F 999 --signals cpu,offcpu", &command);
    let all = scene.report(r#"--type cpu --selector 'service_name="split"'"#);
    let is_busy =
        |stack: &str| [";zend_execute;", ";zend_fiber", "Shop", "[truncated]"].iter().any(|it| stack.contains(it));
    Stacks(all.0.into_iter().filter(|(stack, _)| is_busy(stack)).collect())
}

#[test]
fn each_release_shows_its_split_its_lines_and_its_sleep_with_and_without_its_jit() {
    needs!("root", "unshare", "ip", "go");
    let scene = scene();
    for release in releases("php") {
        for jit in ["off", "tracing"] {
            let stacks = busy(&scene, &release, &format!("{JIT}{jit}"), "plain 1");
            let main = r"_start;*;zend_execute;{main};Shop\main";
            assert_split(&stacks, &format!("{main};{HEAVY}"), &format!("{main};{LIGHT}"));
            assert!(
                stacks.0.iter().all(|(stack, _)| !stack.split_once("{main}").is_some_and(|it| it.1.contains("php8")))
            );
            let slept =
                scene.off_cpu(r#"reason="sleep""#).under(&format!(r"{main};Shop\rest;usleep;*;do_syscall_64_[k]"));
            assert_near("the sleep", slept, 0.3 * SECOND, 0.5);
            // Compiled code keeps no line.
            let functions = [(r"Shop\work", "work"), (r"Shop\Order::heavy", "heavy"), (r"Shop\spin", "spin")];
            assert_lines(&scene, "split.php", &functions[..if jit == "off" { 3 } else { 2 }]);
            assert!(status_of(&scene, "php").starts_with("PHP 8."));
        }
    }
}

#[test]
fn callbacks_generators_fibers_and_deep_stacks_keep_their_order() {
    needs!("root", "unshare", "ip");
    let (scene, Some(release)) = (scene(), releases("php").pop()) else { return };
    for (mode, chain) in [
        ("callback", r"_start;*;Shop\main;array_map;*;Shop\work".into()),
        ("generator", r"_start;*;Shop\main;iterator_to_array;Shop\produce;Shop\work".into()),
        ("fiber", r"{main};Shop\main;Fiber::start;Shop\work".into()),
        ("800", format!(r"_start;*;Shop\main;{}Shop\work", r"Shop\descend;".repeat(801))),
        ("3000", r"[truncated];Shop\descend;*;Shop\work".into()),
    ] {
        let stacks = busy(&scene, &release, &format!("{JIT}function"), &format!("{mode} 0.2"));
        stacks.assert_share(&chain, 0.85..);
        assert!(mode == "3000" || stacks.under("[truncated]") < 0.05 * stacks.total(), "{stacks:?}");
    }
}

#[test]
fn a_script_that_slept_before_the_agent_started_has_its_functions() {
    needs!("root", "unshare", "ip");
    let scene = scene();
    for release in releases("php") {
        let mut sleeper = scene.shell(&format!("exec {}", release.contained("php -n split.php asleep 1"))).start();
        sleeper.await_words("asleep");
        scene.run(&format!("sojourn record -d 300ms --signals offcpu -p {}", sleeper.pid())).ok();
        scene
            .off_cpu("")
            .of("php")
            .assert_share(r"_start;*;{main};Shop\main;Shop\rest;usleep;*;do_syscall_64_[k]", 0.95..);
    }
}

#[test]
fn fpm_has_the_functions_of_short_requests() {
    needs!("root", "unshare", "ip", "nginx", "curl", "/etc/php");
    let scene = scene();
    scene.copy_in(&["shop/servers"]);
    // Without OPcache, each request's code is freed long before the agent looks.
    let script = "ip link set lo up
        ./servers fpm 8000 -d opcache.enable=0 & ./servers gateway 8000 $PWD/split.php &
        until curl -sf 'localhost:8000/?mode=plain&seconds=0'; do sleep 0.1; done; sleep 1
        curl -sfZ --parallel-max 6 'localhost:8000/[1-24]?mode=plain&seconds=0.05'";
    scene.write("serve.sh", script);
    scene.record("-F 999 --signals cpu", "unshare --net --pid --fork bash serve.sh");
    let all = scene.report(r#"--type cpu --selector 'service_name=~"php-fpm.*"'"#);
    let stacks = Stacks(all.0.into_iter().filter(|(stack, _)| stack.contains(";zend_execute;")).collect());
    assert_split(&stacks, &format!(r"{{main}};Shop\main;{HEAVY}"), &format!(r"{{main}};Shop\main;{LIGHT}"));
}

#[test]
fn functions_that_are_freed_at_once_still_have_their_own_names() {
    needs!("root", "php");
    let scene = scene();
    scene.record("-F 999 --signals cpu", "php -n churn.php 1");
    assert!(count_made(&scene.cpu()) > 100 && scene.cpu().under("[unknown]") == 0.0);
}

#[test]
#[ignore = "it takes half an hour"]
fn the_agents_memory_levels_off_while_functions_come_and_go() {
    needs!("root", "curl");
    let (scene, Some(release)) = (scene(), releases("php").pop()) else { return };
    let line = format!("exec {} -n -d memory_limit=-1 churn.php 9999", release.program("php"));
    let mut churn = scene.shell(&line).start();
    churn.await_words("started");
    assert_memory_levels_off(&scene, &release, &churn).assert_share("odd;run", 0.1..);
}

#[test]
fn a_thread_safe_build_has_native_frames_and_a_line_in_the_status() {
    needs!("root");
    let scene = Scene::new();
    let source = r#"const char header[] = "X-Powered-By: PHP/8.4.1";
        void zend_is_executing(void) { for (volatile int n = 0; n < 1e8; n++); }
        int main(void) { zend_is_executing(); }"#;
    scene.write("server.c", source);
    scene.run("cc -rdynamic -o server server.c && sojourn record -F 999 --signals cpu -- ./server").ok();
    assert!(
        status_of(&scene, "php").starts_with("a thread-safe build of PHP 8.4 in 1 process"),
        "{}",
        scene.manifest()
    );
}

#[test]
fn a_librarys_own_thread_does_not_get_the_scripts_frames() {
    needs!("root", "php");
    let scene = scene();
    let source = "#include <pthread.h>
        static void *spin_in_library(void *unused) { for (;;); }
        __attribute__((constructor)) static void start(void) { pthread_t id; pthread_create(&id, 0, spin_in_library, 0); }";
    scene.write("library.c", source);
    scene.run("cc -shared -fPIC -o library.so library.c").ok();
    scene.record("-F 499 --signals cpu", "env LD_PRELOAD=./library.so php -n split.php plain 0.2");
    let stacks = scene.cpu();
    assert!(stacks.under("spin_in_library") > 0.0 && stacks.under(HEAVY) > 0.0);
    assert_eq!(stacks.under("{main};*;spin_in_library"), 0.0);
}
