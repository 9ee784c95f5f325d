//! Wherever the sample lands.

use super::*;

#[test]
fn stacks_are_whole_wherever_the_sample_lands() {
    needs!("root");
    let scene = Scene::with(&["shapes", "landings"]);
    assert!(scene.run("readelf -wf landings").ok().stdout.contains("DW_CFA_def_cfa_expression (DW_OP_breg6"));
    for (command, chain) in [
        ("shapes signal", "shapes;_start;*;main;*;handler;plain;spin"),
        ("shapes thread", "worker;plain;spin"),
        ("shapes vdso", "shapes;_start;*;main;read_clock"),
        ("landings prologue", "landings;_start;*;main;prologues"),
        ("landings expression", "landings;_start;*;main;realigned;plain;spin"),
        ("landings assembly", "landings;_start;*;main;assembly"),
        ("landings noreturn", "landings;_start;*;main;never_returns;last_words;plain;spin"),
        ("landings altstack", "landings;_start;*;main;interrupted;*;handler;plain;spin"),
        ("landings coroutine", "coroutine;roomy;plain;spin"),
    ] {
        scene.assert_chain(command, chain);
        assert!(NEARLY_ALL.contains(&scene.share_ending("root")), "{command}");
    }
    scene.assert_chain("shapes kernel", "shapes;_start;*;main;read_zeros");
    scene.cpu().assert_share("main;read_zeros;*;do_syscall_64_[k]", 0.9..);
}

#[test]
fn a_fiber_of_boost_is_whole_from_its_entry() {
    needs!("root", "/usr/lib/x86_64-linux-gnu/libboost_context.so");
    let scene = Scene::new();
    scene.build("cc", "fibers.c", "fibers", "-Wl,--no-as-needed -lboost_context");
    scene.record("-F 999 --signals cpu", "./fibers");
    scene.cpu().assert_share("fibers;make_fcontext;in_fiber;spin", 0.95..);
}

#[test]
fn a_linkers_stub_has_its_caller_and_its_targets_name() {
    needs!("root", "ld.lld");
    let scene = Scene::new();
    for flags in ["", "-fuse-ld=lld", "-fcf-protection -Wl,-z,now,-z,ibtplt"] {
        scene.build("cc", "landings.c", "landings", &format!("-fno-builtin {flags}"));
        scene.assert_chain("landings plt 1500", "landings;_start;*;main;stubs");
        let profile = scene.cpu();
        assert!(profile.under("stubs;labs@plt") > 0.0, "{flags}: {profile:?}");
    }
}

#[test]
fn code_in_anonymous_memory_has_its_callers() {
    needs!("root");
    let scene = Scene::with(&["landings"]);
    for (code, inside) in [("frameless", ""), ("pointer", ""), ("locals", ""), ("callback", ";plain;spin")] {
        let chain = format!("landings;_start;*;main;compiled;[unknown]{inside}");
        scene.assert_chain(&format!("landings jit-{code}"), &chain);
    }
}

#[test]
fn a_stack_of_1000_frames_and_200_kib_is_whole() {
    needs!("root");
    let scene = Scene::with(&["shapes"]);
    for (shape, root) in [("deep", "shapes;_start;*;main;deep_worker"), ("deep-thread", "deep_worker")] {
        let outcome = scene.run(&format!("sojourn record -F 99 -- shapes {shape} 3000")).ok();
        assert!(outcome.figure("stack_bytes") > 200.0 * 1024.0);
        scene.cpu().assert_share(&format!("{root};{}plain;spin", "descend;".repeat(1001)), NEARLY_ALL);
        assert!(NEARLY_ALL.contains(&scene.share_ending("root")));
    }
}

#[test]
fn one_frame_that_is_larger_than_the_limit_cuts_nothing() {
    needs!("root");
    let scene = Scene::with(&["shapes"]);
    scene.run("sojourn record -F 199 -- shapes vast-frame 1500").ok();
    scene.cpu().assert_share("shapes;_start;*;main;descend;plain;spin", NEARLY_ALL);
}

#[test]
fn a_stack_past_the_limit_is_marked_and_keeps_its_time() {
    needs!("root");
    let scene = Scene::with(&["shapes"]);
    let outcome = scene.run("sojourn record -F 199 -- shapes huge 1000").ok();
    outcome.assert_sampled(scene.cpu().under("shapes;[truncated];descend;*;plain;spin"), 0.1);
    assert!(scene.share_ending("copy_ended") > 0.95);
}

#[test]
fn a_thread_that_still_sleeps_on_a_signal_stack_has_both_of_its_stacks() {
    needs!("root");
    let scene = Scene::with(&["landings"]);
    let program = scene.shell("landings altstack-sleep 60000").start();
    scene.run(&format!("sojourn record -d 1s -p {}", program.pid())).ok();
    let chain = "landings;_start;*;main;interrupted;*;sleepy_handler;usleep";
    scene.off_cpu(r#"reason="sleep""#).assert_share(chain, NEARLY_ALL);
}
