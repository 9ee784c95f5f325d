use super::*;
use sojourn_model::{Frame, Labels, ProfileKind, SyscallUsage, Syscalls, TimeRange};

const MILLISECOND: u64 = 1_000_000;

/// Each function is called by `main`, and has so many samples.
fn profile(period: u64, functions: impl IntoIterator<Item = (impl Into<Arc<str>>, u64)>) -> Profile {
    let mut profile = Profile::new(ProfileKind::Cpu);
    for (name, samples) in functions {
        let frames = [name.into(), "main".into()].map(|name| profile.intern(Frame::named(name, FrameKind::User)));
        profile.add(Labels::default(), frames, Value { samples, weight: samples * period });
    }
    profile
}

fn compare(before: &[Profile], after: &[Profile]) -> Comparison {
    let [before, after] = [before, after].map(|runs| Side { runs, count: None });
    Comparison::new(before, after, Per::Run, true).unwrap()
}

fn found(comparison: &Comparison) -> Vec<&str> {
    comparison.regressions(0.0).into_iter().map(|(name, _)| name).collect()
}

/// A run of 100 functions, from common to rare, sampled at random.
fn simulated(random: &mut fastrand::Rng, first_grows_by: f64) -> Profile {
    let mut poisson = |mean: f64| {
        let arrivals = std::iter::successors(Some(0.0), |time| Some(time - (1.0 - random.f64()).ln()));
        arrivals.skip(1).take_while(|&time| time < mean).count() as u64
    };
    let mean = |nth: u32| 10_000.0 / f64::from(nth * nth) * if nth == 1 { first_grows_by } else { 1.0 };
    profile(MILLISECOND, (1..=100).map(|nth| (format!("f{nth}"), poisson(mean(nth)))))
}

#[test]
fn chance_alone_rarely_counts_as_a_change_and_a_tenth_more_does() {
    let random = &mut fastrand::Rng::with_seed(1);
    let mut trial = |growth| compare(&[simulated(random, 1.0)], &[simulated(random, growth)]);
    let alarms = (0..200).filter(|_| !trial(1.0).to_string().contains("No change exceeds")).count();
    let finds = (0..20).filter(|_| found(&trial(1.1)).contains(&"f1")).count();
    assert!(alarms <= 2 && finds >= 19, "{alarms} alarms, {finds} finds");
}

#[test]
fn time_is_compared_even_where_the_shares_stay() {
    let [before, after] = [1000, 2000].map(|samples| [profile(MILLISECOND, [("a", samples), ("b", samples)])]);
    let mut comparison = compare(&before, &after);
    assert_eq!(found(&comparison), ["the total", "a", "b", "main"]);
    assert!(
        comparison.to_string().contains("1.00 s     2.00 s  +100.0%*  50.00% ->  50.00%    +100.0%*  [.] a"),
        "{comparison}"
    );
    assert!(comparison.regressions(1.5).is_empty());
    comparison.narrow(0.6);
    assert_eq!(found(&comparison), ["the total", "main"]);

    let sides = [(&before, 10.0), (&after, 20.0)].map(|(runs, count)| Side { runs, count: Some(count) });
    let each = Comparison::new(sides[0], sides[1], Per::Run, true).unwrap();
    assert_eq!((each.total.before, each.total.after, each.total.chance), (2e8, 2e8, Some(1.0)));
}

#[test]
fn neither_another_frequency_nor_a_longer_range_is_a_change() {
    let (mut slow, mut fast) = (profile(10 * MILLISECOND, [("a", 1000)]), profile(MILLISECOND, [("a", 30_000)]));
    (slow.span, fast.span) =
        (TimeRange { start: 0, end: 10_000 * MILLISECOND }, TimeRange { start: 0, end: 30_000 * MILLISECOND });
    let runs = [[slow], [fast]];
    let [before, after] = runs.each_ref().map(|runs| Side { runs, count: None });
    let total = Comparison::new(before, after, Per::Second, false).unwrap().total;
    assert_eq!((total.before, total.after, total.exceeds_noise), (1e9, 1e9, false));
}

#[test]
fn a_function_on_one_side_alone_is_new_or_gone() {
    let text = compare(&[profile(1000, [("old", 100)])], &[profile(1000, [("young", 100)])]).to_string();
    assert!(text.contains("gone* 100.00% ->   0.00%") && text.contains("new*   0.00% -> 100.00%"), "{text}");
}

#[test]
fn repeated_runs_are_judged_by_their_spread() {
    let runs = |samples: [u64; 4]| samples.map(|samples| profile(MILLISECOND, [("a", samples)]));
    let before = runs([10_000, 10_010, 9990, 10_005]);
    assert_eq!(found(&compare(&before, &runs([11_000, 11_010, 10_990, 11_005]))), ["the total", "a", "main"]);
    assert!(found(&compare(&before, &runs([8000, 14_000, 9000, 13_000]))).is_empty());
    assert!(found(&compare(&runs([1; 4]), &runs([2; 4]))).is_empty());
}

#[test]
fn what_cannot_be_judged_or_compared_says_so() {
    let [before, after] = ["a 1", "a 9"].map(|text| [crate::folded::read(text.as_bytes()).unwrap()]);
    assert_eq!((compare(&before, &after).noise, compare(&before, &after).total.chance), (Noise::Unknown, None));
    let refusal =
        |runs| Comparison::new(Side { runs: &before, count: None }, Side { runs, count: None }, Per::Run, true);
    let others = [Profile::new(ProfileKind::Cpu), profile(1, [("a", 1)])];
    assert_eq!(refusal(&others[..1]).unwrap_err(), "the \"after\" side has no samples");
    assert_eq!(
        refusal(&others[1..]).unwrap_err(),
        "one profile measures weight in samples, and another cpu in nanoseconds"
    );
}

/// Ten seconds of one call, of which the agent ran for those after the gap.
fn calls(millis: u64, error_millis: u64, gap_seconds: u64) -> [Profile; 1] {
    let mut usage = SyscallUsage::default();
    (usage.ok.sum_nanos, usage.estimate.nanos_error) = (millis * MILLISECOND, error_millis * MILLISECOND);
    let (span, gap_nanos) = (TimeRange { start: 0, end: 10_000 * MILLISECOND }, gap_seconds * 1000 * MILLISECOND);
    let rows = [((Labels::default(), "read".into()), usage)].into();
    [syscalls::profile(&Syscalls { span, gap_nanos, rows, ..Syscalls::default() })]
}

#[test]
fn a_change_within_the_error_of_an_estimate_is_none() {
    let exact = calls(1000, 0, 0);
    assert!(found(&compare(&exact, &calls(1300, 150, 0))).is_empty());
    assert_eq!(found(&compare(&exact, &calls(1300, 15, 0))), ["the total", "read"]);
}

#[test]
fn the_time_in_which_no_agent_ran_is_no_change() {
    let runs = [calls(1000, 0, 0), calls(400, 0, 6)];
    let [before, after] = runs.each_ref().map(|runs| Side { runs, count: None });
    assert_eq!(Comparison::new(before, after, Per::Second, true).unwrap().total.relative(), 0.0);
}
