//! Profiles to pprof.

use crate::locations::LocationCache;
use foldhash::fast::RandomState;
use indexmap::{IndexMap, IndexSet};
use pprof::protos::{self, Message};
use sojourn_model::{BinaryInfo, FrameKind, Profile, ProfileKind};
use std::sync::LazyLock;

/// The profile as a gzipped pprof file.
pub fn encode(profile: &Profile) -> Vec<u8> {
    crate::gzip(&encode_plain(profile))
}

pub(crate) fn encode_plain(profile: &Profile) -> Vec<u8> {
    message(profile).encode_to_vec()
}

fn signed(value: u64) -> i64 {
    value.try_into().unwrap_or(i64::MAX)
}

pub(super) fn message<'a>(profile: &'a Profile) -> protos::Profile {
    // Folded stacks mark kernel frames but have no binaries, and in pprof only a mapping can say so.
    static KERNEL: LazyLock<BinaryInfo> = LazyLock::new(BinaryInfo::kernel);
    let mut strings = IndexSet::<&'a str, RandomState>::from_iter([""]);
    let mut string = |text: &'a str| strings.insert_full(text).0 as i64;
    let mut out = protos::Profile {
        time_nanos: signed(profile.span.start),
        duration_nanos: signed(profile.span.end.saturating_sub(profile.span.start)),
        comment: profile.notes.iter().map(|note| string(note)).collect(),
        ..Default::default()
    };

    let measure = protos::ValueType { ty: string(&profile.measure.name), unit: string(&profile.measure.unit) };
    let counts_samples = profile.kind.counts_samples();
    if counts_samples {
        out.sample_type.push(protos::ValueType { ty: string("samples"), unit: string("count") });
        (out.period_type, out.period) =
            (Some(measure.clone()), signed(profile.period_nanos.max((profile.kind != ProfileKind::Cpu).into())));
    }
    if let Some([kind, unit]) = crate::period_type(&profile.measure).filter(|_| !counts_samples) {
        (out.period_type, out.period) = (Some(protos::ValueType { ty: string(kind), unit: string(unit) }), 1);
    }
    out.sample_type.push(measure);

    let (mut locations, mut known) = (Vec::new(), LocationCache::new(profile));
    out.sample.reserve(profile.stacks().len());
    for (stack, value) in profile.stacks() {
        let label = |(key, text)| protos::Label { key: string(key), str: string(text), ..Default::default() };
        let mut location_id = Vec::with_capacity(stack.frames.len());
        location_id.extend(profile.locations(&stack.frames).map(|run| {
            known.get(run, || {
                locations.push(run);
                locations.len() as u64
            })
        }));
        out.sample.push(protos::Sample {
            location_id,
            value: counts_samples.then_some(value.samples).into_iter().chain([value.weight]).map(signed).collect(),
            label: stack.labels.iter().map(label).collect(),
        });
    }

    // Each with whether it has lines.
    let mut binaries = IndexMap::<&BinaryInfo, bool, RandomState>::default();
    let mut functions = IndexSet::<(i64, i64, i64), RandomState>::default();
    for (id, run) in (1..).zip(locations) {
        let frame = profile.frame(run[0]);
        let binary = frame.binary.as_deref().or((frame.kind == FrameKind::Kernel).then_some(&*KERNEL));
        let mapping_id = binary.map_or(0, |binary| {
            let entry = binaries.entry(binary);
            let id = entry.index() as u64 + 1;
            *entry.or_default() |= frame.file.is_some();
            id
        });
        let line = run.iter().map(|&id| profile.frame(id)).map(|frame| {
            let function =
                (string(&frame.name), string(frame.file.as_deref().unwrap_or_default()), frame.start_line.into());
            protos::Line { function_id: functions.insert_full(function).0 as u64 + 1, line: frame.line.into() }
        });
        let line = line.collect();
        out.location.push(protos::Location { id, mapping_id, address: frame.offset, line, is_folded: false });
    }
    let function =
        |(id, (name, filename, start_line))| protos::Function { id, name, filename, start_line, ..Default::default() };
    out.function = (1..).zip(functions).map(function).collect();
    for (id, (binary, has_lines)) in (1..).zip(binaries) {
        out.mapping.push(protos::Mapping {
            id,
            memory_limit: binary.size,
            filename: string(&binary.path),
            build_id: string(binary.build_id.as_deref().unwrap_or_default()),
            // So that pprof looks for no binary on the reader's machine.
            has_functions: true,
            has_filenames: has_lines,
            has_line_numbers: has_lines,
            has_inline_frames: has_lines,
            ..Default::default()
        });
    }
    out.string_table = strings.into_iter().map(str::to_owned).collect();
    if profile.gap_nanos > 0 {
        out.comment.push(out.string_table.len() as i64);
        out.string_table.push(format!("{}{}", super::GAP_COMMENT, profile.gap_nanos));
    }
    out
}
