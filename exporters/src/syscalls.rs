//! Every system call's histograms, as gzipped JSON: the form in which they are recorded and served.

use serde::{Deserialize, Serialize};
use sojourn_model::{Estimate, Histogram, SyscallUsage, Syscalls, TimeRange, text};
use std::{collections::BTreeMap, sync::Arc};

/// What stands for them where a profile's type would.
pub const TYPE: &str = "syscalls";
pub const EXTENSION: &str = "json.gz";
const FORMAT_VERSION: u32 = 1;
/// From 2^-32 s to 2^32 s.
const BUCKETS: std::ops::RangeInclusive<i32> = -256..=256;

#[derive(Serialize, Deserialize)]
struct File {
    format_version: u32,
    start_unix_nanos: u64,
    end_unix_nanos: u64,
    unobserved_nanos: u64,
    /// If it is absent, it equals that.
    slow_unobserved_nanos: Option<u64>,
    #[serde(default, skip_serializing_if = "is_default")]
    gap_nanos: u64,
    notes: Vec<Arc<str>>,
    workloads: Vec<Workload>,
}

#[derive(Serialize, Deserialize)]
struct Workload {
    labels: BTreeMap<Arc<str>, Arc<str>>,
    syscalls: BTreeMap<Arc<str>, Row>,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Row {
    #[serde(skip_serializing_if = "is_default")]
    ok: Buckets,
    #[serde(skip_serializing_if = "is_default")]
    failed: Buckets,
    #[serde(skip_serializing_if = "is_default")]
    unknown: Buckets,
    #[serde(skip_serializing_if = "is_default")]
    estimate: Estimate,
    #[serde(skip_serializing_if = "is_default")]
    untimed: u64,
    #[serde(skip_serializing_if = "is_default")]
    errors: BTreeMap<Arc<str>, u64>,
}

#[derive(Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Buckets {
    sum_nanos: u64,
    /// Each an index and a count.
    buckets: Vec<(i32, u64)>,
}

pub fn to_json(syscalls: &Syscalls) -> Vec<u8> {
    let mut by_workload = BTreeMap::<_, BTreeMap<_, _>>::new();
    for ((workload, name), calls) in &syscalls.rows {
        let row = Row {
            ok: Buckets::of(&calls.ok),
            failed: Buckets::of(&calls.failed),
            unknown: Buckets::of(&calls.unknown),
            estimate: calls.estimate,
            untimed: calls.untimed,
            errors: calls.errors.clone(),
        };
        by_workload.entry(workload).or_default().insert(name.clone(), row);
    }
    let workloads = by_workload.into_iter().map(|(labels, syscalls)| Workload {
        labels: labels.iter().map(|(name, value)| (name.into(), value.into())).collect(),
        syscalls,
    });
    let file = File {
        format_version: FORMAT_VERSION,
        start_unix_nanos: syscalls.span.start,
        end_unix_nanos: syscalls.span.end,
        unobserved_nanos: syscalls.unobserved_nanos,
        slow_unobserved_nanos: Some(syscalls.slow_unobserved_nanos),
        gap_nanos: syscalls.gap_nanos,
        notes: syscalls.notes.clone(),
        workloads: workloads.collect(),
    };
    serde_json::to_vec(&file).expect("all its keys are strings")
}

pub fn encode(syscalls: &Syscalls) -> Vec<u8> {
    crate::gzip(&to_json(syscalls))
}

impl Buckets {
    pub(crate) fn of(histogram: &Histogram<3>) -> Self {
        Self { sum_nanos: histogram.sum_nanos, buckets: histogram.buckets().collect() }
    }

    pub(crate) fn histogram(self) -> Result<Histogram<3>, String> {
        if let Some((index, _)) = self.buckets.iter().find(|(index, _)| !BUCKETS.contains(index)) {
            return Err(format!("the histogram bucket {index} is out of range"));
        }
        let mut histogram = Histogram { sum_nanos: self.sum_nanos, ..Histogram::default() };
        histogram.counts.extend(self.buckets);
        Ok(histogram)
    }
}

/// Gzipped or not.
pub fn decode(bytes: &[u8]) -> Result<Syscalls, String> {
    let json = text::decode_file(&crate::pprof::unpack(bytes).map_err(|error| error.to_string())?);
    let not_ours = |error| format!("it is not a valid table of system calls: {error}");
    crate::version::is_version(&serde_json::from_str(&json).map_err(not_ours)?, FORMAT_VERSION)?;
    let file: File = serde_json::from_str(&json).map_err(not_ours)?;
    let clean = |text: &str| text::clean(text.as_bytes(), text::MAX_NAME);
    let mut syscalls = Syscalls {
        span: TimeRange { start: file.start_unix_nanos, end: file.end_unix_nanos },
        unobserved_nanos: file.unobserved_nanos,
        slow_unobserved_nanos: file.slow_unobserved_nanos.unwrap_or(file.unobserved_nanos),
        gap_nanos: file.gap_nanos,
        notes: file.notes.iter().map(|note| clean(note)).collect(),
        rows: BTreeMap::new(),
    };
    for workload in file.workloads {
        let labels: sojourn_model::Labels =
            workload.labels.iter().map(|(name, value)| (clean(name), clean(value))).collect();
        for (name, row) in workload.syscalls {
            let errors = row.errors.into_iter().map(|(errno, count)| (clean(&errno), count)).collect();
            let calls = SyscallUsage {
                ok: row.ok.histogram()?,
                failed: row.failed.histogram()?,
                unknown: row.unknown.histogram()?,
                estimate: row.estimate,
                untimed: row.untimed,
                errors,
                exemplars: Vec::new(),
            };
            syscalls.rows.entry((labels.clone(), clean(&name))).or_default().merge(&calls);
        }
    }
    Ok(syscalls)
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::{collection::vec, prelude::*};
    use sojourn_model::Labels;

    #[test]
    fn a_later_format_and_a_wild_bucket_are_refused_by_name() {
        assert!(decode(br#"{"format_version": 2}"#).unwrap_err().contains("version is 2"));
        let mut syscalls = Syscalls::default();
        syscalls.rows.entry(Default::default()).or_default().ok.add(9999, 1);
        assert!(decode(&encode(&syscalls)).unwrap_err().contains("bucket 9999"));
    }

    #[test]
    fn in_a_file_of_the_first_release_the_slow_calls_are_estimates_too() {
        let first =
            br#"{"format_version": 1, "start_unix_nanos": 0, "end_unix_nanos": 9, "unobserved_nanos": 8, "notes": [],
            "workloads": [{"labels": {}, "syscalls": {"read": {"ok": {"sum_nanos": 5, "buckets": [[-80, 2]]}}}}]}"#;
        let read = decode(first).unwrap();
        assert_eq!((read.slow_unobserved_nanos, read.rows.values().map(SyscallUsage::calls).sum()), (8, 2u64));
    }

    proptest! {
        #[test]
        fn calls_read_back_as_they_were(rows in vec(("[aé\"]", "[bc]", BUCKETS, 1..9u64, any::<bool>()), 0..20), time: u32) {
            let span = TimeRange { start: time.into(), end: u64::MAX };
            let mut syscalls = Syscalls { span, unobserved_nanos: 3, slow_unobserved_nanos: 2, gap_nanos: 1, ..Syscalls::default() };
            for (service, name, bucket, count, failed) in rows {
                let calls = syscalls.rows.entry((Labels::from_iter([("service_name", service)]), name.into())).or_default();
                (if failed { &mut calls.failed } else { &mut calls.ok }).add(bucket, count);
                calls.errors.extend(failed.then(|| ("EIO".into(), count)));
                calls.unknown.add(bucket, count / 3);
                calls.estimate = Estimate { calls: count, calls_by_cpu_time: 1, calls_error: 2, nanos_error: 3 };
                (calls.untimed, calls.ok.sum_nanos) = (count / 2, count);
            }
            prop_assert_eq!(decode(&encode(&syscalls)).unwrap(), syscalls);
        }
    }
}
