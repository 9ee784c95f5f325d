//! Pyroscope's push API: pprof files inside a Connect request.

use crate::split::{split, time_of_part};
use crate::{Protocol, delivery::halves, pprof};
use prost::Message;
use sojourn_model::{Frame, FrameKind, Labels, Profile, ProfileKind, labels, link};
use std::collections::BTreeMap;

pub static PUSH: Protocol = Protocol {
    name: "pyroscope",
    section: "pyroscope",
    path: "push.v1.PusherService/Push",
    grpc_path: "push.v1.PusherService/Push",
    content_type: "application/proto",
    gzipped: false,
    rejected_part: |_| None,
    reason: |answer| Some(serde_json::from_slice::<serde_json::Value>(answer).ok()?.get("message")?.as_str()?.into()),
    halve,
    separate,
    when_not_found: "the URL must be Pyroscope's base, such as http://HOST:4040",
};

/// Before compression. Pyroscope refuses for ever a profile that exceeds its burst, by default 2 MB.
const REQUEST_BYTES: usize = 512 << 10;
/// Past this many locations it would cut off a stack's leaf, which is where the time went.
const MAX_DEPTH: usize = 1000;
/// What Go calls the time for which goroutines are blocked.
const DELAY: &str = "delay";
/// Of the 30 that it takes, two are for the type and three for a wait.
const MAX_SERIES_LABELS: usize = 25;

#[derive(Clone, Message)]
struct PushRequest {
    #[prost(message, repeated, tag = "1")]
    series: Vec<Series>,
}

#[derive(Clone, Message)]
struct Series {
    #[prost(message, repeated, tag = "1")]
    labels: Vec<Label>,
    #[prost(message, repeated, tag = "2")]
    samples: Vec<RawProfile>,
}

#[derive(Clone, Message)]
struct Label {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "2")]
    value: String,
}

#[derive(Clone, Message)]
struct RawProfile {
    #[prost(bytes = "vec", tag = "1")]
    pprof: Vec<u8>,
}

/// Requests that together hold the profiles.
pub fn encode<'a>(profiles: impl IntoIterator<Item = &'a Profile>) -> Vec<Vec<u8>> {
    let (mut requests, mut size) = (Vec::<PushRequest>::new(), REQUEST_BYTES);
    for (labels, profile) in profiles.into_iter().flat_map(by_series) {
        let parts = split(&profile, REQUEST_BYTES);
        let count = parts.len();
        for (nth, mut part) in parts.into_iter().enumerate() {
            if count > 1 {
                part.to_mut().span = time_of_part(profile.span, nth, count);
            }
            let plain = pprof::encode_plain(&part);
            if size + plain.len() > REQUEST_BYTES {
                requests.push(PushRequest::default());
                size = 0;
            }
            size += plain.len();
            let labels = labels.iter().map(|(name, value)| Label { name: name.into(), value: value.into() }).collect();
            let series = Series { labels, samples: vec![RawProfile { pprof: crate::gzip(&plain) }] };
            if let Some(request) = requests.last_mut() {
                request.series.push(series);
            }
        }
    }
    requests.iter().map(Message::encode_to_vec).collect()
}

/// The config's limit on added labels leaves no room for these two, which few processes have.
fn fitting(series: Labels) -> Labels {
    let is_surplus = |name: &str| matches!(name, labels::SERVICE_NAMESPACE | labels::SERVICE_INSTANCE);
    if series.iter().count() > MAX_SERIES_LABELS { series.filter(|name| !is_surplus(name)) } else { series }
}

fn by_series(profile: &Profile) -> impl Iterator<Item = (Labels, Profile)> {
    // A wait's labels stay on its samples, so that a workload's frames are sent once. The server splits by them.
    let of_wait = |name: &str| matches!(name, labels::REASON | labels::IDLE | labels::WAKER_SERVICE);
    // It keeps a span's ids with the sample, and makes no series of them.
    let of_sample = |name: &str| of_wait(name) || link::is_label(name);
    // Each label makes series there, which these would multiply.
    let dropped = [labels::PROCESS_PID, labels::THREAD_NAME, labels::HOLDS_UP, labels::PREDECESSOR_SERVICE];
    let of_series = |name: &str| !of_sample(name) && !dropped.contains(&name);
    let (mut groups, mut known) = (BTreeMap::<Labels, Vec<_>>::new(), foldhash::HashMap::default());
    for (stack, value) in profile.stacks() {
        let parts = || (fitting(stack.labels.filter(of_series)), stack.labels.filter(of_sample));
        let (series, own) = known.entry(&stack.labels).or_insert_with(parts).clone();
        groups.entry(series).or_default().push((own, &*stack.frames, value));
    }
    groups.into_iter().map(|(labels, stacks)| {
        let mut part = profile.emptied();
        part.measure.name =
            if profile.kind == ProfileKind::Tasks { DELAY.into() } else { crate::type_name(profile).into() };
        let (deep, usual): (Vec<_>, Vec<_>) = stacks
            .into_iter()
            .partition(|(_, frames, _)| frames.len() > MAX_DEPTH && profile.locations(frames).count() > MAX_DEPTH);
        part.copy_from(profile, usual);
        for (labels, frames, value) in deep {
            let kept = profile.locations(frames).take(MAX_DEPTH - 1).flatten().map(|&id| profile.frame(id).clone());
            let frames: Vec<_> =
                kept.chain([Frame::named(Frame::TRUNCATED, FrameKind::User)]).map(|frame| part.intern(frame)).collect();
            part.add(labels, frames, value);
        }
        // The names that Pyroscope's own clients, or its OTLP receiver, give such profiles.
        let name = match profile.kind {
            ProfileKind::Cpu => "process_cpu",
            ProfileKind::Tasks => "block",
            ProfileKind::Heap | ProfileKind::Alloc | ProfileKind::Growth => "memory",
            _ => &part.measure.name,
        };
        (labels.with("__name__", name).with("__delta__", "false"), part)
    })
}

fn halve(body: &[u8]) -> Option<Vec<Vec<u8>>> {
    let whole = PushRequest::decode(body).ok()?;
    if let Some(parts) = halves(&whole, |request| Some(&mut request.series)) {
        return Some(parts.map(|part| part.encode_to_vec()).into());
    }
    let series = whole.series.first()?;
    let mut profile = pprof::decode(&series.samples.first()?.pprof).ok()?;
    // Each half must have the sample types of the whole, as they make its type id.
    if profile.kind == ProfileKind::Foreign && &*profile.measure.name != DELAY {
        profile.kind = ProfileKind::Event(profile.measure.name.clone());
    }
    let stacks: Vec<_> = profile.stacks().map(|(stack, value)| (stack.labels.clone(), &*stack.frames, value)).collect();
    let request = |(nth, stacks)| {
        let mut half = profile.emptied();
        half.span = time_of_part(profile.span, nth, 2);
        half.copy_from(&profile, stacks);
        let samples = vec![RawProfile { pprof: pprof::encode(&half) }];
        PushRequest { series: vec![Series { labels: series.labels.clone(), samples }] }.encode_to_vec()
    };
    Some(halves(&stacks, |stacks| Some(stacks))?.into_iter().enumerate().map(request).collect())
}

/// Its rate limit takes or refuses each series on its own, and its answer doesn't say which.
fn separate(body: &[u8]) -> Option<Vec<Vec<u8>>> {
    let all = Some(PushRequest::decode(body).ok()?.series).filter(|all| all.len() > 1)?;
    Some(all.into_iter().map(|series| PushRequest { series: vec![series] }.encode_to_vec()).collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing;
    use proptest::prelude::*;
    use std::collections::BTreeSet;

    fn read(bodies: &[Vec<u8>]) -> impl Iterator<Item = (Series, Profile)> {
        let all = bodies.iter().flat_map(|body| PushRequest::decode(&body[..]).unwrap().series);
        all.map(|series| (series.clone(), pprof::decode(&series.samples[0].pprof).unwrap()))
    }

    #[test]
    fn a_huge_profile_stays_within_the_default_limits_and_keeps_its_leaves() {
        let mut profile = Profile::new(ProfileKind::OffCpu);
        let names = (0..40_000).map(|nth| Frame::named(format!("{nth:0100}"), FrameKind::User));
        let frames: Vec<_> = names.map(|frame| profile.intern(frame)).collect();
        let value = sojourn_model::Value { samples: 0, weight: 1 };
        profile.span = sojourn_model::TimeRange { start: 1_000_000_000, end: 11_000_000_000 };
        frames.iter().for_each(|&frame| profile.add(Labels::default(), [frame], value));
        profile.add(Labels::default(), &frames[..1500], value);

        let bodies = encode([&profile]);
        let parts: Vec<_> = read(&bodies).map(|(_, part)| part).collect();
        assert!(parts.iter().all(|part| part.stacks().len() <= 16_000 && pprof::encode_plain(part).len() < 1 << 20));
        assert_eq!(parts.iter().map(|part| part.total().weight).sum::<u64>(), 40_001);
        let halved: Vec<_> = bodies.iter().flat_map(|body| halve(body).unwrap()).collect();
        let starts: BTreeSet<_> = read(&halved).map(|(_, part)| part.span.start / 1_000_000).collect();
        assert!(parts.len() > 5 && starts.len() == read(&halved).count(), "{starts:?}");
        let ends = |part: &Profile| {
            let frames = &part.stacks().find(|(stack, _)| stack.frames.len() > 1)?.0.frames;
            Some((frames.len(), [frames[0], frames[frames.len() - 1]].map(|id| part.frame(id).name.to_string())))
        };
        assert_eq!(parts.iter().find_map(ends), Some((MAX_DEPTH, ["0".repeat(100), Frame::TRUNCATED.into()])));
    }

    proptest! {
        #[test]
        fn all_time_is_pushed_however_it_is_parted_and_no_thread_name_or_span_makes_a_series(
            profile in testing::profile(),
            steps in proptest::collection::vec(any::<bool>(), 0..4),
        ) {
            let mut bodies = encode([&profile]);
            for step in steps {
                bodies = bodies.into_iter().flat_map(|body| if step { halve(&body) } else { separate(&body) }.unwrap_or(vec![body])).collect();
            }
            let (mut pushed, mut held, mut rows) = (BTreeMap::new(), BTreeMap::new(), BTreeSet::new());
            for (series, part) in read(&bodies) {
                let names: Vec<_> = series.labels.iter().map(|label| &*label.name).collect();
                prop_assert_eq!(names, ["__delta__", "__name__", "service_name"]);
                prop_assert_eq!((&part.kind, part.period_nanos), (&profile.kind, profile.period_nanos));
                prop_assert_eq!(part.span.union(profile.span), profile.span);
                prop_assert!(rows.insert((series.labels[2].value.clone(), part.span.start)), "it would be taken for a copy");
                part.stacks().for_each(|(stack, value)| *pushed.entry(stack.labels.clone()).or_insert(0) += value.weight);
            }
            profile.stacks().for_each(|(stack, value)| *held.entry(stack.labels.filter(link::is_label)).or_insert(0) += value.weight);
            prop_assert_eq!(pushed, held);
        }
    }
}
