//! CRuby.

use super::*;

const HEAVY: &str = "Object#work;Shop::Order#heavy;Object#spin";
const LIGHT: &str = "Object#work;Shop::Order.light;Object#spin";

fn scene() -> Scene {
    let scene = Scene::new();
    scene.copy_in(&["ruby/split.rb", "ruby/churn.rb", "ruby/waits.rb"]);
    scene
}

/// A shell line for the release, stripped as distributions ship it.
fn ruby(scene: &Scene, release: &Release, arguments: &str) -> String {
    let strip = "for file in $1/lib/libruby.so.?.?; do [ ! -e $file ] || [ -e ${file##*/} ] || strip -o ${file##*/} $file; done";
    scene.run(&format!("set -- '{}'; {strip}", release.prefix.display())).ok();
    let library = release.name.strip_prefix("ruby-").map(|version| format!("libruby.so.{version}"));
    let preload = library.filter(|it| scene.path(it).exists()).map(|it| format!("LD_PRELOAD=/app/{it}"));
    release.contained(&format!("env {} ruby --disable-gems -W0 {arguments}", preload.unwrap_or_default()))
}

/// The samples in which it runs its script.
fn busy(scene: &Scene, release: &Release, arguments: &str) -> Stacks {
    println!("{} {arguments}", release.name);
    scene.record("-F 999 --signals cpu,offcpu", &ruby(scene, release, arguments));
    let all = scene.report(r#"--type cpu --selector 'service_name="split"'"#);
    let is_busy = |stack: &str| [";ruby_run_node;", "Object#", "[truncated]"].iter().any(|it| stack.contains(it));
    Stacks(all.0.into_iter().filter(|(stack, _)| is_busy(stack) && !stack.contains(";ruby_cleanup;")).collect())
}

#[test]
fn each_release_shows_its_split_its_lines_and_its_sleep_with_and_without_yjit() {
    needs!("root", "unshare", "ip", "go", "strip");
    let scene = scene();
    for release in releases("ruby") {
        for jit in ["", "--yjit --yjit-call-threshold=1"] {
            let has_yjit = scene.run(&ruby(&scene, &release, "--yjit -e 'exit RubyVM::YJIT.enabled?'")).code == Some(0);
            if !jit.is_empty() && !has_yjit {
                continue;
            }
            let stacks = busy(&scene, &release, &format!("{jit} split.rb plain 1"));
            let main = "_start;*;<main>;Object#main";
            assert_split(&stacks, &format!("{main};{HEAVY}"), &format!("{main};{LIGHT}"));
            // The program ends before a method in C that it has just called for the first time can be read.
            let waits = scene.off_cpu(r#"reason!="runqueue""#);
            let slept = ["rest", "Object#rest"].map(|rest| waits.under(&format!("{main};{rest};*;do_syscall_64_[k]")));
            assert_near("the sleep", slept[0] + slept[1], 0.3 * SECOND, 0.5);
            // Compiled code keeps no line.
            let functions = [("Object#work", "work"), ("Shop::Order#heavy", "heavy"), ("Object#spin", "spin")];
            assert_lines(&scene, "split.rb", &functions[..if jit.is_empty() { 3 } else { 2 }]);
            assert!(status_of(&scene, "ruby").starts_with("Ruby "));
        }
    }
}

#[test]
fn blocks_threads_fibers_children_and_deep_stacks_keep_their_order() {
    needs!("root", "unshare", "ip", "strip");
    let (scene, Some(release)) = (scene(), releases("ruby").into_iter().rfind(|it| it.name != "ruby-debian")) else {
        return;
    };
    let descent = "Object#descend;Hash#each_key;block in Object#descend;";
    for (mode, chain) in [
        ("block", "_start;*;Object#main;Hash#each_key;block in Object#main;Shop::Order#defined;Object#work".into()),
        ("threads", "start_thread;*;block (2 levels) in Object#main;Object#work".into()),
        ("fiber", "block in Object#main;Object#work".into()),
        ("fork", "_start;*;Object#main;Kernel#fork;block in Object#main;Object#work".into()),
        ("60", format!("_start;*;Object#main;{}Object#descend;Object#work", descent.repeat(60))),
        ("1000", format!("[truncated];*;{descent}Object#descend;Object#work")),
    ] {
        let stacks = busy(&scene, &release, &format!("--yjit --yjit-call-threshold=1 split.rb {mode} 0.3"));
        stacks.assert_share(&chain, 0.8..);
        assert!(mode == "1000" || stacks.under("[truncated]") < 0.05 * stacks.total(), "{stacks:?}");
    }
}

#[test]
fn waits_for_the_gvl_for_a_lock_and_for_work_are_told_apart_in_a_program_that_ran_before_the_agent() {
    needs!("root", "unshare", "ip", "strip");
    let scene = scene();
    for release in releases("ruby") {
        let mut program = scene.shell(&format!("exec {}", ruby(&scene, &release, "waits.rb"))).start();
        program.await_words("started");
        scene.run(&format!("sojourn record -d 1500ms --signals offcpu -p {}", program.pid())).ok();
        for (selector, chain) in [
            (r#"reason="gil",idle="false""#, "Object#score_items"),
            (r#"reason="lock",idle="false""#, "Object#update_cache;Thread::Mutex#synchronize"),
            (r#"idle="true""#, "Object#next_job;Thread::Queue#pop"),
            (r#"reason="sleep""#, "_start;*;<main>;Kernel#sleep"),
        ] {
            let waited = scene.off_cpu(selector).under(chain);
            assert!(waited > 0.5 * SECOND, "{}: {chain} has {waited}: {:#?}", release.name, scene.off_cpu(""));
        }
    }
}

#[test]
fn methods_that_are_freed_or_moved_have_their_own_names_or_none() {
    needs!("root", "unshare", "ip", "strip");
    let scene = scene();
    for release in releases("ruby") {
        scene.record("-F 999 --signals cpu", &ruby(&scene, &release, "churn.rb 1"));
        assert!(count_made(&scene.cpu()) > 50, "{}", release.name);
    }
}

#[test]
#[ignore = "it takes half an hour"]
fn the_agents_memory_levels_off_while_methods_come_and_go() {
    needs!("root", "curl");
    let (scene, Some(release)) = (scene(), releases("ruby").pop()) else { return };
    let mut churn = scene.shell(&format!("exec {} churn.rb 9999", release.program("ruby"))).start();
    churn.await_words("started");
    assert_memory_levels_off(&scene, &release, &churn).assert_share("Object#odd;Object#run", 0.1..);
}
