//! The pprof format.
//!
//! A location's address is an offset in its file, and each mapping starts at 0, so one mapping serves all processes.

mod read;
mod size;
mod write;

pub use read::{Error, MAX_BYTES, SampleType, decode, decode_column, sample_types, unpack};
pub use write::encode;
pub(crate) use write::encode_plain;

/// The start of the comment that holds `Profile::gap_nanos`, for which pprof has no field.
const GAP_COMMENT: &str = "gap_nanos=";

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing;
    use ::pprof::protos::{self, Message};
    use proptest::prelude::*;
    use sojourn_model::ProfileKind;

    fn foreign(types: &[(i64, i64)], values: Vec<i64>, location: u64) -> Vec<u8> {
        let line = |function_id| protos::Line { function_id, line: 0 };
        let function = |id, name| protos::Function { id, name, ..Default::default() };
        protos::Profile {
            string_table: ["", "inuse_space", "bytes", "inner\x1b", "outer", "delay", "milliseconds"]
                .map(Into::into)
                .into(),
            sample_type: types.iter().map(|&(ty, unit)| protos::ValueType { ty, unit }).collect(),
            sample: vec![protos::Sample { location_id: vec![location], value: values, label: Vec::new() }],
            location: vec![protos::Location { id: 7, line: vec![line(1), line(2)], ..Default::default() }],
            function: vec![function(1, 3), function(2, 4)],
            ..Default::default()
        }
        .encode_to_vec()
    }

    #[test]
    fn another_profilers_file_keeps_its_unit_and_its_inlined_calls() {
        let heap = decode(&foreign(&[(1, 2)], vec![512], 7)).unwrap();
        assert_eq!((heap.kind.clone(), &*heap.measure.unit, heap.total().weight), (ProfileKind::Heap, "bytes", 512));
        assert_eq!(heap.frames().map(|frame| &*frame.name).collect::<Vec<_>>(), [r"inner\u{1b}", "outer"]);
        assert_eq!(decode(&foreign(&[(5, 6)], vec![3], 7)).unwrap().total().weight, 3_000_000);
    }

    #[test]
    fn a_broken_file_is_refused_with_the_cause() {
        for (bytes, cause) in [
            (foreign(&[(1, 2)], vec![1], 8), "location 8"),
            (foreign(&[(1, 99)], vec![1], 7), "string 99"),
            (foreign(&[(1, 2)], vec![], 7), "lacks a value"),
            (foreign(&[(1, 2)], vec![-1], 7), "negative"),
            (crate::gzip(b"hello")[..12].to_vec(), "gzip"),
            (crate::gzip(&vec![0; 1 << 20]).repeat(MAX_BYTES / (1 << 20) + 1), "more than 64 MiB"),
            // Empty samples, of two bytes each.
            (crate::gzip(&[0x12, 0].repeat(1 << 19)).repeat(8), "more than 256 MiB of memory"),
        ] {
            let error = decode(&bytes).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }

    #[test]
    fn a_small_file_cannot_have_a_long_name_copied_without_end() {
        let location = |id| protos::Location { id, mapping_id: 1, address: id, ..Default::default() };
        let file = protos::Profile {
            string_table: vec![String::new(), "x".repeat(2000)],
            sample_type: vec![protos::ValueType::default()],
            mapping: vec![protos::Mapping { id: 1, filename: 1, ..Default::default() }],
            location: (1..150_000).map(location).collect(),
            ..Default::default()
        };
        assert!(matches!(decode(&file.encode_to_vec()), Err(Error::TooManyParts)));
    }

    proptest! {
        #[test]
        fn a_profile_reads_back_as_it_was(profile in testing::profile()) {
            let read = decode(&encode(&profile)).unwrap();
            prop_assert_eq!(testing::content(&read), testing::content(&profile));
            prop_assert_eq!((read.kind, read.span, read.period_nanos, read.notes), (profile.kind, profile.span, profile.period_nanos, profile.notes));
        }

        #[test]
        fn a_damaged_profile_is_refused_or_can_be_written_again(profile in testing::profile(), at: prop::sample::Index, byte: u8) {
            let mut bytes = write::message(&profile).encode_to_vec();
            *at.get_mut(&mut bytes) = byte;
            if let Ok(read) = decode(&bytes) {
                prop_assert_eq!(decode(&encode(&read)).unwrap().total().weight.min(i64::MAX as u64), read.total().weight.min(i64::MAX as u64));
            }
        }
    }
}
