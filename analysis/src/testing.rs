//! Profiles for tests, written as text.

use sojourn_model::{Frame, FrameKind, Labels, Profile, ProfileKind, TimeRange, Value};

/// One that lasts a second. A row is `label=value …`, `function@file:line …` from the root, and its seconds. In a
/// name, `_` within brackets stands for a space.
pub fn profile(kind: ProfileKind, rows: &[(&str, &str, f64)]) -> Profile {
    let mut profile = Profile::new(kind);
    profile.span = TimeRange { start: 1, end: 1_000_000_001 };
    for &(labels, stack, seconds) in rows {
        let frame = |text: &str| {
            let (name, place) = text.split_once('@').map_or((text, None), |(name, place)| (name, Some(place)));
            let (file, line) = place.map(|it| it.split_once(':').unwrap_or((it, "0"))).unzip();
            let name = if name.starts_with('[') { name.replace('_', " ") } else { name.into() };
            let line = line.map_or(0, |line| line.parse().unwrap());
            profile.intern(Frame { file: file.map(Into::into), line, ..Frame::named(name, FrameKind::User) })
        };
        let frames: Vec<_> = stack.split(' ').rev().map(frame).collect();
        let labels: Labels = labels.split(' ').filter_map(|pair| pair.split_once('=')).collect();
        profile.add(labels, frames, Value { samples: 0, weight: (seconds * 1e9).round() as u64 });
    }
    profile
}
