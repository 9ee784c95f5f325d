use super::*;
use crate::files::{self, BLOCK, Error};
use crate::{DataDir, testing::one_stack};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sojourn_config::Retention;
use sojourn_model::{Frame, Labels, Profile, ProfileKind, TimeRange, Window, fold, labels};
use std::time::{Duration, SystemTime};
use std::{fs, path::Path};

const SECOND: u64 = 1_000_000_000;

const ROOMY: Retention = Retention { max_bytes: 1 << 20, max_age: Duration::from_secs(3600) };

fn open(folder: &Path, retention: Retention) -> Result<Store, Error> {
    Store::open(DataDir::open(folder)?.into(), retention)
}

fn filled(folder: &Path, retention: Retention, start: u64) -> Store {
    let mut store = open(folder, retention).unwrap();
    for (nth, name) in (0..).zip(["a", "b", "c", "d"]) {
        let profile = one_stack(start + nth * 10, name);
        store.add(&Window { span: profile.span, profiles: vec![profile], ..Window::default() });
    }
    store
}

fn names(folder: &Path, span: TimeRange) -> String {
    query(folder, &ProfileKind::Cpu, span, |_| true).unwrap().frames().map(|frame| &*frame.name).collect()
}

#[test]
fn a_query_gets_the_windows_that_it_overlaps() {
    let folder = tempfile::tempdir().unwrap();
    filled(folder.path(), ROOMY, 100);
    assert_eq!(names(folder.path(), TimeRange { start: 110, end: 121 }), "bc");
}

#[test]
fn a_time_in_which_no_agent_ran_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let mut store = open(folder.path(), ROOMY).unwrap();
    let seconds = |start: u64, end: u64| TimeRange { start: start * 1_000_000_000, end: end * 1_000_000_000 };
    for span in [seconds(100, 110), seconds(110, 120), seconds(150, 160)] {
        let mut profile = one_stack(0, "a");
        profile.span = span;
        store.add(&Window { span, profiles: vec![profile], ..Window::default() });
    }
    let notes = |span| query(folder.path(), &ProfileKind::Cpu, span, |_| true).unwrap().notes;
    assert!(notes(seconds(0, 130)).is_empty());
    assert_eq!(notes(TimeRange::ALWAYS), ["the agent has no data for 30.0 s of these 60 s".into()]);
    let sent = crate::pprof::encode(&query(folder.path(), &ProfileKind::Cpu, TimeRange::ALWAYS, |_| true).unwrap());
    let received = crate::pprof::decode(&sent).unwrap();
    assert_eq!((received.covered().as_secs(), received.notes.len()), (30, 1));
}

#[test]
fn a_query_that_outgrows_its_room_is_folded() {
    let folder = tempfile::tempdir().unwrap();
    filled(folder.path(), ROOMY, 100);
    let within =
        |room| query_within(folder.path(), &ProfileKind::Cpu, TimeRange::ALWAYS, |_| true, &Limits::of_room(room));
    assert_eq!(within(5000).unwrap().stacks().len(), 4);
    let folded = within(2000).unwrap();
    assert_eq!((&*folded.frames().next().unwrap().name, folded.total().weight), (Frame::FOLDED, 28));
    assert!(within(10).unwrap_err().to_string().starts_with("the answer would take more than 1 MiB of memory"));
}

#[test]
fn system_calls_that_outgrow_their_room_are_refused() {
    let folder = tempfile::tempdir().unwrap();
    let mut store = open(folder.path(), ROOMY).unwrap();
    for (start, name) in [(100, "read"), (110, "write")] {
        let mut window = Window { span: TimeRange { start, end: start + 10 }, has_syscalls: true, ..Window::default() };
        window.usage.entry(Labels::default()).or_default().syscalls.entry(name.into()).or_default().ok.add(0, 1);
        store.add(&window);
    }
    let within =
        |rows: usize| query_syscalls_within(folder.path(), TimeRange::ALWAYS, |_| true, &Limits::of_room(rows * 750));
    assert!(within(2).is_ok() && matches!(within(1), Err(Error::TooLarge(_))));
}

#[test]
fn the_extent_has_all_windows_and_types() {
    let folder = tempfile::tempdir().unwrap();
    filled(folder.path(), ROOMY, 100);
    let Extent { span, types } = extent(folder.path()).unwrap();
    assert_eq!((span, types), (Some(TimeRange { start: 100, end: 140 }), ["cpu".into()].into()));
}

fn files_of(folder: &Path) -> Vec<fs::DirEntry> {
    let mut found: Vec<_> = folder.join("history").read_dir().unwrap().map(Result::unwrap).collect();
    found.sort_by_key(fs::DirEntry::file_name);
    found
}

#[test]
fn the_oldest_windows_go_by_size_and_by_age() {
    for (retention, kept) in [
        (Retention { max_bytes: 2 * BLOCK, max_age: Duration::from_nanos(100) }, "cd"),
        (Retention { max_age: Duration::from_nanos(25), ..ROOMY }, "bcd"),
    ] {
        let folder = tempfile::tempdir().unwrap();
        filled(folder.path(), retention, 100);
        assert_eq!(names(folder.path(), TimeRange::ALWAYS), kept);
    }
}

/// Ten seconds, with one heavy stack, many rare ones, and a slow wait.
fn varied_window(start: u64, nth: u64) -> Window {
    let span = TimeRange { start: start + nth * 10 * SECOND, end: start + (nth + 1) * 10 * SECOND };
    let [mut cpu, mut tail] = [ProfileKind::Cpu, ProfileKind::Tail].map(Profile::new);
    let service = Labels::from_iter([(labels::SERVICE_NAME, "shop")]);
    cpu.add_marked(service.clone(), "heavy", 1000);
    (0..60).for_each(|rare| cpu.add_marked(service.clone(), &format!("rare{nth}_{rare}"), 1));
    tail.add_marked(
        service.with(labels::START_TIME, span.start.to_string()),
        "slow",
        if nth == 7 { 9999 } else { nth },
    );
    Window { span, profiles: vec![cpu, tail], ..Window::default() }
}

#[test]
fn old_windows_are_merged_and_keep_their_totals_their_heavy_stacks_and_their_tail() {
    let (folder, start) = (tempfile::tempdir().unwrap(), TimeRange::nanos(SystemTime::now()));
    let retention = Retention { max_bytes: 400 << 10, max_age: Duration::from_secs(86_400) };
    // With a restart, and a window that is missing.
    for part in [0..300, 301..601] {
        let mut store = open(folder.path(), retention).unwrap();
        part.for_each(|nth| store.add(&varied_window(start, nth)));
        assert_eq!(store.progress().rejected, 0);
    }
    assert!(files_of(folder.path()).iter().map(|it| it.metadata().unwrap().len()).sum::<u64>() <= retention.max_bytes);
    let ask = |kind, span| query(folder.path(), &kind, span, |_| true).unwrap();
    let all = ask(ProfileKind::Cpu, TimeRange::ALWAYS);
    let weight_of = |name| all.stacks().find(|(stack, _)| &*all.frame(stack.frames[0]).name == name).unwrap().1.weight;
    assert_eq!((all.total().weight, weight_of("heavy"), all.covered().as_secs()), (600 * 1060, 600_000, 6000));
    assert!(weight_of(Frame::FOLDED) > 0 && all.notes.contains(&fold::NOTE.into()));
    assert_eq!(ask(ProfileKind::Tail, TimeRange::ALWAYS).stacks().map(|(_, value)| value.weight).max(), Some(9999));

    let (old, recent) = (varied_window(start, 5).span, varied_window(start, 598).span);
    assert_eq!((ask(ProfileKind::Cpu, recent).span, ask(ProfileKind::Cpu, recent).stacks().len()), (recent, 61));
    let merged = ask(ProfileKind::Cpu, old);
    assert_eq!(merged.total().weight, 106 * merged.covered().as_secs());
    assert!(
        merged.notes.iter().any(|note| note.starts_with("older data is merged into longer periods")),
        "{:?}",
        merged.notes
    );
}

#[test]
fn no_summary_is_made_while_descriptors_are_short() {
    const IN_CHILD: &str = "TEST_IN_CHILD";
    // The limit is the whole process's, so the test runs in one of its own.
    if std::env::var_os(IN_CHILD).is_none() {
        let mut child = std::process::Command::new(std::env::current_exe().unwrap());
        let output =
            child.args(["--exact", std::thread::current().name().unwrap()]).env(IN_CHILD, "1").output().unwrap();
        return assert!(String::from_utf8_lossy(&output.stdout).contains(" 1 passed"), "{output:?}");
    }
    let folder = tempfile::tempdir().unwrap();
    filled(folder.path(), ROOMY, 100);
    let (blocks, usual) = (catalog::Catalog::read(folder.path()).unwrap().roots(), getrlimit(Resource::Nofile));
    let listed = Files::in_blocks(folder.path(), "cpu", TimeRange::ALWAYS, &blocks, None);

    setrlimit(Resource::Nofile, Rlimit { current: Some(0), ..usual }).unwrap();
    let (summary, read) = (rollup::summarize(folder.path(), &blocks), listed.each_merged(|_| Ok::<_, ()>(())));
    setrlimit(Resource::Nofile, usual).unwrap();
    assert!(summary.is_err_and(|error| error.is_shortage()));
    assert!(read.unwrap()[0].contains("os error 24") && listed.check_shortage().is_err());
    assert_eq!(rollup::summarize(folder.path(), &blocks).unwrap().0.span, TimeRange { start: 100, end: 140 });
}

#[test]
fn a_folder_of_version_1_is_read_whole_and_gives_way_to_new_windows() {
    let (folder, now) = (tempfile::tempdir().unwrap(), TimeRange::nanos(SystemTime::now()));
    fs::create_dir(folder.path().join("windows")).unwrap();
    fs::write(folder.path().join("store.json"), r#"{"format_version": 1}"#).unwrap();
    for (start, name) in [(now - 20, "x"), (now - 10, "y")] {
        let path = folder.path().join(format!("windows/{start}-{}.cpu.pb.gz", start + 10));
        files::write(&path, &crate::pprof::encode(&one_stack(start, name))).unwrap();
    }
    assert_eq!(names(folder.path(), TimeRange::ALWAYS), "xy");
    assert_eq!(open(folder.path(), ROOMY).unwrap().last_end(), Some(now));
    drop(filled(folder.path(), ROOMY, now));
    assert_eq!(names(folder.path(), TimeRange::ALWAYS), "xyabcd");
    assert_eq!(fs::read_to_string(folder.path().join("store.json")).unwrap(), "{\"format_version\": 2}\n");
    open(folder.path(), Retention { max_bytes: 2 * BLOCK, ..ROOMY }).unwrap();
    assert_eq!(names(folder.path(), TimeRange::ALWAYS), "yabcd");
}

#[test]
fn damage_is_named_and_costs_only_the_rest_of_its_file() {
    let (folder, now) = (tempfile::tempdir().unwrap(), TimeRange::nanos(SystemTime::now()));
    filled(folder.path(), ROOMY, now);
    fs::write(folder.path().join("store.json"), b"\0\0").unwrap();
    let file = files_of(folder.path())[0].path();
    let mut bytes = fs::read(&file).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(&file, &bytes).unwrap();
    let is_named = || {
        query(folder.path(), &ProfileKind::Cpu, TimeRange::ALWAYS, |_| true)
            .unwrap()
            .notes
            .iter()
            .any(|it| it.contains(file.to_str().unwrap()))
    };
    assert_eq!((&*names(folder.path(), TimeRange::ALWAYS), is_named()), ("abc", true));
    // As if the agent was killed while it wrote.
    fs::write(&file, &bytes[..bytes.len() - 3]).unwrap();
    let profile = one_stack(now + 50, "e");
    open(folder.path(), ROOMY).unwrap().add(&Window {
        span: profile.span,
        profiles: vec![profile],
        ..Window::default()
    });
    assert_eq!((&*names(folder.path(), TimeRange::ALWAYS), is_named()), ("abce", true));
}

#[test]
fn a_second_agent_and_a_later_format_are_refused() {
    let folder = tempfile::tempdir().unwrap();
    let first = open(folder.path(), ROOMY).unwrap();
    let refusal = || open(folder.path(), ROOMY).err().unwrap().to_string();
    assert!(refusal().ends_with("another agent is using it"));
    drop(first);
    fs::write(folder.path().join("store.json"), r#"{"format_version": 3}"#).unwrap();
    assert!(refusal().ends_with("its format version is 3, and this release reads up to 2"));
}
