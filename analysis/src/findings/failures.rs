//! Bursts of failing system calls.

use super::samples::{Function, heaviest_function, own_functions};
use super::{Finding, Proof, service_of};
use crate::own::OwnCode;
use sojourn_model::{Estimate, Profile, Syscalls, errno, labels};
use std::collections::BTreeMap;

/// A burst has at least so many failures, and so many in each second. Where the budget has calls seen in time slices, a
/// tenth as many must really have been seen.
const LEAST: (u64, f64) = (100, 1.0);
/// The same for an errno that may be a mere answer. Each program gets dozens of those as it starts, and an interpreter
/// hundreds, so they must also be more than so many for each `exec`.
const LEAST_ANSWERS: (u64, f64) = (2000, 100.0);
const ANSWERS_PER_EXEC: u64 = 1000;
/// The C library makes this call once as it starts. It is seen in the same time slices as those answers.
const FIRST_CALL: &str = "set_tid_address";
/// One that takes no time ranks as at most this many threads do, which is below any other finding.
const IMPORTANCE: f64 = 0.1;

/// The tail keeps a few stacks of each call that fails often.
fn caller<'a>(tail: &'a Profile, wanted: [&str; 3]) -> Option<Function<'a>> {
    let (code, names) = (OwnCode::new(tail), [labels::SERVICE_NAME, labels::SYSCALL, labels::ERRNO]);
    let stacks = tail.stacks().filter(|(stack, _)| names.map(|name| stack.labels.get(name)) == wanted.map(Some));
    let own = stacks.map(|(it, _)| own_functions(tail, &code.functions(&it.frames, wanted[0]), &it.frames));
    heaviest_function(Vec::from_iter(own.map(|functions| (functions.first().copied(), 1.0))).into_iter())
}

pub fn findings(calls: &Syscalls, tail: &Option<Profile>, seconds: f64) -> Vec<Finding> {
    // For each service, call and errno: the failures, their time, and what is estimated of that call.
    let mut sums = BTreeMap::<[&str; 3], (u64, f64, Estimate)>::new();
    let mut starts = BTreeMap::<&str, u64>::new();
    for ((workload, call), usage) in &calls.rows {
        *starts.entry(service_of(workload)).or_default() += if &**call == FIRST_CALL { usage.calls() } else { 0 };
        let each = usage.failed.sum_nanos as f64 / 1e9 / usage.failed.count().max(1) as f64;
        for (errno, &count) in usage.errors.iter().filter(|(errno, _)| !errno::is_routine(errno)) {
            let sum = sums.entry([service_of(workload), call, errno]).or_default();
            (sum.0, sum.1) = (sum.0.saturating_add(count), sum.1 + each * count as f64);
            sum.2.merge(&usage.estimate);
        }
    }
    let observed = 1.0 - calls.unobserved_nanos as f64 / 1e9 / seconds;
    let finding = |(key @ [service, call, errno], (count, time, estimate)): ([&str; 3], (u64, f64, Estimate))| {
        let (rate, least) = (count as f64 / seconds, if errno::is_answer(errno) { LEAST_ANSWERS } else { LEAST });
        let is_startup = errno::is_answer(errno) && count <= starts[service].saturating_mul(ANSWERS_PER_EXEC);
        // Where not even slow calls were seen, a row needn't say that it is estimated.
        let estimated = if calls.slow_unobserved_nanos > 0 { count } else { count.min(estimate.calls) };
        let seen = count as f64 - (1.0 - observed) * estimated as f64;
        if count < least.0 || 10.0 * seen < least.0 as f64 || rate < least.1 || is_startup {
            return None;
        }
        let function = tail.as_ref().and_then(|tail| caller(tail, key));
        let place = function.map(|function| format!(" in {function}")).unwrap_or_default();
        // A part of the estimated calls has a larger error for its size than all of them have.
        let margin = estimate.calls_margin() as f64 * (count as f64 / estimate.calls.max(1) as f64).min(1.0).sqrt();
        let often = match estimated {
            0 => format!("{rate:.0}"),
            _ if margin == 0.0 => format!("about {rate:.0}"),
            _ => format!("about {rate:.0} (±{:.0})", (margin / seconds).ceil()),
        };
        let text = format!("`{call}` fails with {errno} {often} times a second{place}.");
        let finding = Finding::new(service, "errors", function, time / seconds, text);
        let finding = Finding { proof: Some(Proof::Errno(errno.into())), ..finding };
        // Among themselves they go by their rate. A loop of them is the cause of its own CPU time.
        Some(Finding { importance: (4.0 * finding.average).max(IMPORTANCE * rate / (rate + least.1)), ..finding })
    };
    sums.into_iter().filter_map(finding).collect()
}
