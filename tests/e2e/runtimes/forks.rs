//! A forked worker has its runtime's frames from its first sample.

use super::*;

/// Each script stops the agent, which is its parent, for as long as its child works.
#[test]
fn a_child_has_its_functions_though_the_agent_has_yet_to_hear_of_it() {
    needs!("root", "php", "ruby");
    let ruby = "def work(stop) = (nil while Time.now < stop)
        work(Time.now + 0.7); agent = Process.ppid; Process.kill(:STOP, agent)
        Process.wait(fork { File.write('/proc/self/comm', 'child')
          work(Time.now + 0.2); Process.kill(:CONT, agent); sleep 1; exit! })";
    let php = r#"<?php function work($stop) { while (microtime(true) < $stop); }
        work(microtime(true) + 0.7); $agent = explode(' ', file_get_contents('/proc/self/stat'))[3];
        exec("kill -STOP $agent");
        if (pcntl_fork()) { pcntl_wait($status); exit; }
        file_put_contents('/proc/' . getmypid() . '/comm', 'child');
        work(microtime(true) + 0.2); exec("kill -CONT $agent"); sleep(1);"#;
    for (program, script, function) in [("ruby --disable-gems", ruby, "Object#work"), ("php -n", php, "work")] {
        let scene = Scene::new();
        scene.write("script", script);
        scene.record("-F 499 --signals cpu", &format!("{program} script"));
        scene.cpu().of("child").assert_share(function, 0.8..);
    }
}
