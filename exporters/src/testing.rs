//! Random profiles, and a form of them that doesn't depend on ids.

use proptest::collection::vec;
use proptest::prelude::*;
use sojourn_model::{BinaryInfo, Frame, FrameKind, Labels, Link, Profile, ProfileKind, TimeRange, Value, labels, link};
use std::collections::HashMap;

pub const PERIOD: u64 = 10_000_000;

fn frame() -> impl Strategy<Value = Frame> {
    ("[a-c<>; é]{1,3}", 0..4u8, 0..3u64).prop_map(|(name, place, offset)| {
        let binary = |path: &str, id: Option<&str>| {
            let info = BinaryInfo { path: path.into(), size: 9, build_id: id.map(Into::into), ..Default::default() };
            Frame { binary: Some(info.into()), offset, ..Frame::named(&*name, FrameKind::User) }
        };
        match place {
            0 => Frame::named(&*name, FrameKind::User),
            1 => Frame { kind: FrameKind::Kernel, ..binary(BinaryInfo::KERNEL, None) },
            2 => binary("/bin/a", Some("aa")),
            _ => binary("/bin/a", Some("bb")),
        }
    })
}

/// A function, after the calls that were inlined into it.
fn location() -> impl Strategy<Value = Vec<Frame>> {
    (frame(), vec(("[de]", proptest::option::of("[fg]\\.c"), 0..3u32), 0..3)).prop_map(|(outermost, inlined)| {
        let inner = |(name, file, line): (String, Option<String>, u32)| Frame {
            name: name.into(),
            file: file.map(Into::into),
            line,
            start_line: line / 2,
            is_inlined: true,
            ..outermost.clone()
        };
        inlined.into_iter().map(inner).chain([outermost.clone()]).collect()
    })
}

pub fn profile() -> impl Strategy<Value = Profile> {
    (any::<bool>(), vec((vec(location(), 1..6), "[ab]", "[xy]?", 0..4u8, 1..1000u64), 0..30)).prop_map(
        |(is_cpu, stacks)| {
            let mut profile = Profile::new(if is_cpu { ProfileKind::Cpu } else { ProfileKind::OffCpu });
            (profile.span, profile.period_nanos) = (TimeRange { start: 5, end: 999 }, if is_cpu { PERIOD } else { 0 });
            profile.notes.push("a note".into());
            for (frames, service, thread, span, count) in stacks {
                let frames: Vec<_> = frames.into_iter().flatten().map(|frame| profile.intern(frame)).collect();
                let labels = Labels::from_iter([(labels::SERVICE_NAME, service), (labels::THREAD_NAME, thread)]);
                let labels = link::with(&labels, Link::new([span / 2; 16], [span; 8]));
                profile.add(labels, frames, Value { samples: if is_cpu { count } else { 0 }, weight: count * PERIOD });
            }
            profile
        },
    )
}

pub fn content(profile: &Profile) -> HashMap<(Labels, Vec<Frame>), Value> {
    let frames = |ids: &[_]| ids.iter().map(|&id| profile.frame(id).clone()).collect();
    profile.stacks().map(|(stack, value)| ((stack.labels.clone(), frames(&stack.frames)), value)).collect()
}

pub fn one_stack(start: u64, name: &str) -> Profile {
    let mut profile = Profile::new(ProfileKind::Cpu);
    profile.span = TimeRange { start, end: start + 10 };
    let frame = profile.intern(Frame::named(name, FrameKind::User));
    profile.add(Labels::default(), [frame], Value { samples: 1, weight: 7 });
    profile
}
