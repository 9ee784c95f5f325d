//! Profiles as OTLP requests.

use super::attributes::{self, Attributes};
use crate::locations::LocationCache;
use crate::split::{split, time_of_part};
use foldhash::fast::RandomState;
use indexmap::{IndexMap, IndexSet};
use opentelemetry_proto::tonic::collector::profiles::v1development::ExportProfilesServiceRequest;
use opentelemetry_proto::tonic::profiles::v1development as proto;
use prost::Message;
use sojourn_model::{BinaryInfo, FrameId, FrameKind, Labels, Link, Profile, ProfileKind, Signal, Stack, labels};
use std::{borrow::Cow, collections::HashMap, hash::Hash};

/// Well within the 4 MiB that gRPC servers take, and Pyroscope's burst of 2 MB.
const REQUEST_BYTES: usize = 1 << 20;
/// The other labels describe the process, which is the resource.
const SAMPLE_LABELS: [&str; 5] =
    [labels::THREAD_NAME, labels::REASON, labels::IDLE, labels::WAKER_SERVICE, labels::INTERRUPTED_SERVICE];

fn process_of(stack: &Labels) -> Labels {
    stack.filter(|name| !SAMPLE_LABELS.contains(&name) && !labels::SAMPLED.contains(&name))
}

/// A process in one part of a profile.
struct Process {
    resource: Attributes,
    of_profile: Attributes,
    /// How many of the parts before it have an equal resource.
    earlier: usize,
}

/// Gzipped requests that together hold a window's profiles. Those of tasks and memory are mostly small and of the same
/// functions, so they share their requests.
pub fn encode_profiles<'a>(profiles: impl Iterator<Item = &'a Profile>, configured: &Labels) -> Vec<Vec<u8>> {
    let is_shared = |profile: &&Profile| matches!(profile.kind.signal(), Some(Signal::Tasks | Signal::Memory));
    let (shared, alone): (Vec<_>, Vec<_>) = profiles.partition(is_shared);
    alone.chunks(1).chain([&*shared]).flat_map(|group| encode_together(group, configured)).collect()
}

/// Each request has a part of each profile that has one left.
fn encode_together(profiles: &[&Profile], configured: &Labels) -> Vec<Vec<u8>> {
    let parts = Vec::from_iter(profiles.iter().map(|profile| split(profile, REQUEST_BYTES / profiles.len())));
    let described = Vec::from_iter(parts.iter().map(|parts| describe(parts, configured)));
    let request = |nth: usize| {
        let (mut dictionary, mut resource_profiles) = (Dictionary::default(), Vec::new());
        for (parts, described) in parts.iter().zip(&described).filter(|(parts, _)| nth < parts.len()) {
            let (processes, places) = &described.parts[nth];
            resource_profiles.extend(add(&mut dictionary, &parts[nth], described, processes, places));
        }
        pack(ExportProfilesServiceRequest { resource_profiles, dictionary: Some(dictionary.finish()) })
    };
    (0..parts.iter().map(Vec::len).max().unwrap_or(0)).map(request).collect()
}

/// Of one profile.
struct Description {
    type_name: String,
    /// For each part, its processes, and each stack's place among those.
    parts: Vec<(Vec<Process>, Vec<usize>)>,
    /// The number of parts of each resource.
    counts: HashMap<Attributes, usize>,
}

fn describe(parts: &[Cow<'_, Profile>], configured: &Labels) -> Description {
    let mut counts = HashMap::<Attributes, usize>::new();
    let mut describe = |labels: &Labels| {
        let [resource, of_profile] = Attributes::of_process(labels, configured);
        let count = counts.entry(resource.clone()).or_default();
        Process { resource, of_profile, earlier: std::mem::replace(count, *count + 1) }
    };
    let mut processes_of = |part: &Profile| {
        let (mut processes, mut known) = (IndexMap::<_, _, RandomState>::default(), foldhash::HashMap::default());
        let place = |(stack, _): (&Stack, _)| {
            *known.entry(stack.labels.clone()).or_insert_with(|| {
                let entry = processes.entry(process_of(&stack.labels));
                let place = entry.index();
                entry.or_insert_with_key(&mut describe);
                place
            })
        };
        let places: Vec<_> = part.stacks().map(place).collect();
        (Vec::from_iter(processes.into_values()), places)
    };
    let type_name = parts.first().map(|part| crate::type_name(part)).unwrap_or_default();
    let parts = parts.iter().map(|part| processes_of(part)).collect();
    Description { type_name, parts, counts }
}

pub(super) fn pack(mut request: ExportProfilesServiceRequest) -> Vec<u8> {
    super::version_guard::add(&mut request);
    crate::gzip(&request.encode_to_vec())
}

pub(super) fn new_id() -> Vec<u8> {
    fastrand::u128(1..).to_be_bytes().into()
}

/// One of the dictionary's tables: free of duplicates, with the zero value first.
struct Table<T>(IndexSet<T, RandomState>);

impl<T: Default + Hash + Eq> Default for Table<T> {
    fn default() -> Self {
        Self(IndexSet::from_iter([T::default()]))
    }
}

impl<T: Hash + Eq> Table<T> {
    fn index(&mut self, entry: T) -> i32 {
        self.0.insert_full(entry).0 as i32
    }

    fn into_vec<U>(self, convert: impl FnMut(T) -> U) -> Vec<U> {
        self.0.into_iter().map(convert).collect()
    }
}

#[derive(Default, PartialEq, Eq, Hash)]
struct Location {
    mapping: i32,
    address: u64,
    /// Each function and line, innermost first.
    lines: Vec<(i32, u32)>,
    frame_type: i32,
}

#[derive(Default)]
struct Dictionary<'a> {
    strings: Table<&'a str>,
    /// A key and its value, with the key's index.
    attributes: Table<(&'a str, &'a str, i32)>,
    mappings: Table<proto::Mapping>,
    functions: Table<proto::Function>,
    locations: Table<Location>,
    stacks: Table<proto::Stack>,
    links: Table<Option<Link>>,
    /// The mapping of each binary, by its address, and the attribute of each kind of frame.
    known_mappings: foldhash::HashMap<*const BinaryInfo, i32>,
    frame_types: foldhash::HashMap<FrameKind, i32>,
}

impl<'a> Dictionary<'a> {
    fn attribute(&mut self, key: &'a str, value: &'a str) -> i32 {
        let index = self.strings.index(key);
        self.attributes.index((key, value, index))
    }

    fn value_type(&mut self, name: &'a str, unit: &'a str) -> Option<proto::ValueType> {
        Some(proto::ValueType { type_strindex: self.strings.index(name), unit_strindex: self.strings.index(unit) })
    }

    /// The specification wants a build id on every mapping, so a file with none gets no mapping.
    fn mapping(&mut self, binary: &'a BinaryInfo) -> i32 {
        let ids = [
            ("process.executable.build_id.gnu", &binary.build_id),
            ("process.executable.build_id.go", &binary.go_build_id),
            ("process.executable.build_id.htlhash", &binary.content_hash),
        ];
        let attribute_indices: Vec<_> =
            ids.into_iter().filter_map(|(key, id)| Some(self.attribute(key, id.as_deref()?))).collect();
        if attribute_indices.is_empty() {
            return 0;
        }
        let filename_strindex = self.strings.index(&binary.path);
        self.mappings.index(proto::Mapping {
            memory_limit: binary.size,
            filename_strindex,
            attribute_indices,
            ..Default::default()
        })
    }

    fn location(&mut self, profile: &'a Profile, run: &[FrameId]) -> i32 {
        let frame = profile.frame(run[0]);
        let mapping = frame.binary.as_deref().map_or(0, |binary| {
            let mapping =
                self.known_mappings.get(&std::ptr::from_ref(binary)).copied().unwrap_or_else(|| self.mapping(binary));
            *self.known_mappings.entry(binary).or_insert(mapping)
        });
        let lines = run.iter().map(|&id| profile.frame(id)).map(|frame| {
            let [name_strindex, filename_strindex] =
                [&frame.name, frame.file.as_deref().unwrap_or_default()].map(|text| self.strings.index(text));
            let function = proto::Function {
                name_strindex,
                filename_strindex,
                start_line: frame.start_line.into(),
                ..Default::default()
            };
            (self.functions.index(function), frame.line)
        });
        let frame_type = match frame.kind {
            FrameKind::User => "native",
            FrameKind::Go => "go",
            FrameKind::CPython => "cpython",
            FrameKind::Jvm => "jvm",
            FrameKind::V8 => "v8js",
            FrameKind::Php => "php",
            FrameKind::Ruby => "ruby",
            FrameKind::DotNet => "dotnet",
            FrameKind::Kernel => "kernel",
        };
        let lines = lines.collect();
        let known = self.frame_types.get(&frame.kind).copied();
        let frame_type = known.unwrap_or_else(|| self.attribute("profile.frame.type", frame_type));
        self.frame_types.insert(frame.kind, frame_type);
        self.locations.index(Location {
            mapping,
            address: if mapping == 0 { 0 } else { frame.offset },
            lines,
            frame_type,
        })
    }

    fn finish(self) -> proto::ProfilesDictionary {
        let line = |(function_index, line): (i32, u32)| proto::Line { function_index, line: line.into(), column: 0 };
        let location = |location: Location| match location == Location::default() {
            true => proto::Location::default(),
            false => proto::Location {
                mapping_index: location.mapping,
                address: location.address,
                lines: location.lines.into_iter().map(line).collect(),
                attribute_indices: vec![location.frame_type],
            },
        };
        let attribute = |(key, value, key_strindex)| {
            let value = (key_strindex != 0).then(|| attributes::value(key, value));
            proto::KeyValueAndUnit { key_strindex, value, unit_strindex: 0 }
        };
        let link = |link: Link| proto::Link { trace_id: link.trace_id.into(), span_id: link.span_id.into() };
        proto::ProfilesDictionary {
            mapping_table: self.mappings.into_vec(|mapping| mapping),
            location_table: self.locations.into_vec(location),
            function_table: self.functions.into_vec(|function| function),
            link_table: self.links.into_vec(|entry| entry.map(link).unwrap_or_default()),
            string_table: self.strings.into_vec(str::to_owned),
            attribute_table: self.attributes.into_vec(attribute),
            stack_table: self.stacks.into_vec(|stack| stack),
        }
    }
}

/// Adds one part of a profile.
fn add<'a>(
    dictionary: &mut Dictionary<'a>,
    profile: &'a Profile,
    Description { type_name, counts, .. }: &'a Description,
    processes: &'a [Process],
    places: &[usize],
) -> Vec<proto::ResourceProfiles> {
    dictionary.locations.0.reserve(profile.frames().len());
    dictionary.stacks.0.reserve(places.len());
    let (mut locations, mut of_labels) = (LocationCache::new(profile), foldhash::HashMap::default());
    // Backends know a CPU profile as counts with a period, and an off-CPU one as nanoseconds with none. Any
    // other takes its name from its period's type.
    let is_cpu = profile.kind == ProfileKind::Cpu;

    let mut by_process = vec![IndexMap::<(i32, Vec<i32>, i32), u64, RandomState>::default(); processes.len()];
    for ((stack, value), &place) in profile.stacks().zip(places) {
        let mut location_indices = Vec::with_capacity(stack.frames.len());
        location_indices.extend(
            profile.locations(&stack.frames).map(|run| locations.get(run, || dictionary.location(profile, run))),
        );
        let (attributes, link): &(Vec<_>, _) = of_labels.entry(&stack.labels).or_insert_with(|| {
            let own = stack.labels.iter().filter(|(name, _)| SAMPLE_LABELS.contains(name));
            let attributes = own.map(|(name, value)| dictionary.attribute(attributes::key(name), value)).collect();
            (attributes, dictionary.links.index(Link::of(&stack.labels)))
        });
        let (samples, key) = (
            &mut by_process[place],
            (dictionary.stacks.index(proto::Stack { location_indices }), attributes.clone(), *link),
        );
        *samples.entry(key).or_default() += if is_cpu { value.samples } else { value.weight };
    }

    let measure = dictionary.value_type(type_name, &profile.measure.unit);
    let (sample_type, period_type, period) = match profile.kind {
        ProfileKind::Cpu => (dictionary.value_type("samples", "count"), measure, profile.period_nanos as i64),
        ProfileKind::OffCpu => (measure, None, 0),
        _ => (measure, measure, 1),
    };
    let resource_profiles = processes.iter().zip(by_process).map(|(process, samples)| {
        let span = time_of_part(profile.span, process.earlier, counts[&process.resource]);
        let samples = samples.into_iter().map(|((stack_index, attribute_indices, link_index), value)| proto::Sample {
            stack_index,
            attribute_indices,
            link_index,
            values: vec![value as i64],
            ..Default::default()
        });
        let profiles = vec![proto::Profile {
            sample_type,
            period_type,
            period,
            samples: samples.collect(),
            time_unix_nano: span.start,
            duration_nano: span.end - span.start,
            attribute_indices: process
                .of_profile
                .0
                .iter()
                .map(|(key, value)| dictionary.attribute(key, value))
                .collect(),
            profile_id: new_id(),
            ..Default::default()
        }];
        proto::ResourceProfiles {
            resource: process.resource.resource(),
            scope_profiles: vec![proto::ScopeProfiles { scope: super::scope(), profiles, ..Default::default() }],
            ..Default::default()
        }
    });
    resource_profiles.collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing;
    use proptest::prelude::*;
    use std::collections::{BTreeMap, BTreeSet};

    /// Adds up each stack's weight, and checks that the dictionary has its zeros and no string or stack to spare.
    fn add_up(request: &ExportProfilesServiceRequest, sent: &mut BTreeMap<(Vec<String>, Option<Link>), u64>) {
        let tables = request.dictionary.as_ref().unwrap();
        let zeros =
            (&*tables.string_table[0], &tables.mapping_table[0], &tables.location_table[0], &tables.function_table[0]);
        assert_eq!(zeros, ("", &Default::default(), &Default::default(), &Default::default()));
        assert_eq!((&tables.attribute_table[0], &tables.stack_table[0]), (&Default::default(), &Default::default()));
        assert!(tables.mapping_table[1..].iter().all(|mapping| !mapping.attribute_indices.is_empty()));
        assert_eq!(BTreeSet::from_iter(&tables.string_table).len(), tables.string_table.len());

        let text = |at: i32| &tables.string_table[at as usize];
        let lines = |&location: &i32| {
            let location = &tables.location_table[location as usize];
            assert_eq!(
                text(tables.attribute_table[location.attribute_indices[0] as usize].key_strindex),
                "profile.frame.type"
            );
            let file = text(tables.mapping_table[location.mapping_index as usize].filename_strindex);
            assert!(matches!(&**file, "" | "/bin/a"));
            location.lines.iter().map(|line| {
                let function = &tables.function_table[line.function_index as usize];
                format!("{} {}:{}", text(function.name_strindex), text(function.filename_strindex), line.line)
            })
        };
        let (mut used_stacks, mut used_links) = (BTreeSet::from([0]), BTreeSet::from([0]));
        for part in request.resource_profiles.iter().map(|resource| &resource.scope_profiles[0].profiles[0]) {
            assert!(matches!(&**text(part.sample_type.unwrap().type_strindex), "samples" | "off_cpu"));
            for sample in &part.samples {
                used_stacks.insert(sample.stack_index);
                let names =
                    tables.stack_table[sample.stack_index as usize].location_indices.iter().flat_map(lines).collect();
                used_links.insert(sample.link_index);
                let proto::Link { trace_id, span_id } = tables.link_table[sample.link_index as usize].clone();
                let link = (sample.link_index != 0)
                    .then(|| Link { trace_id: trace_id.try_into().unwrap(), span_id: span_id.try_into().unwrap() });
                *sent.entry((names, link)).or_default() += (sample.values[0] * part.period.max(1)) as u64;
            }
        }
        assert_eq!((used_stacks.len(), used_links.len()), (tables.stack_table.len(), tables.link_table.len()));
        assert_eq!(tables.link_table[0], Default::default());
    }

    /// The resource and the millisecond of each profile, by which Pyroscope tells copies.
    fn rows(bodies: &[Vec<u8>]) -> Vec<(Vec<u8>, u64)> {
        let requests =
            bodies.iter().map(|body| ExportProfilesServiceRequest::decode(&*crate::unpack(body).unwrap()).unwrap());
        let row = |it: proto::ResourceProfiles| {
            (it.resource.unwrap().encode_to_vec(), it.scope_profiles[0].profiles[0].time_unix_nano / 1_000_000)
        };
        requests.flat_map(|request| request.resource_profiles).map(row).collect()
    }

    fn crowded() -> Profile {
        let mut profile = Profile::new(ProfileKind::Cpu);
        profile.span = sojourn_model::TimeRange { start: 1_000_000_000, end: 11_000_000_000 };
        for nth in 0..20_000 {
            let pid = if nth == 19_999 { "small" } else { "large" };
            let labels = Labels::from_iter([(labels::PROCESS_PID, pid), (labels::THREAD_NAME, "worker")]);
            profile.add_marked(labels, &nth.to_string(), 1);
        }
        profile
    }

    #[test]
    fn no_two_parts_of_a_process_have_the_same_time_and_one_that_is_whole_keeps_its_own() {
        let mut bodies = encode_together(&[&crowded()], &Labels::default());
        assert_eq!(Vec::from_iter(rows(&bodies).into_iter().map(|row| row.1)), [1000, 3500, 6000, 8500, 1000]);
        for _ in 0..3 {
            bodies = bodies
                .into_iter()
                .flat_map(|body| super::super::halve::profiles(&body).unwrap_or(vec![body]))
                .collect();
        }
        assert!(bodies.len() > 16 && BTreeSet::from_iter(rows(&bodies)).len() == bodies.len());
    }

    #[test]
    fn each_request_starts_with_a_profile_that_a_reader_of_proto_1_9_refuses() {
        #[derive(Message)]
        struct SampleOf1_9 {
            #[prost(int64, repeated, tag = "2")]
            values: Vec<i64>,
        }
        let whole = encode_together(&[&crowded()], &Labels::default()).pop().unwrap();
        for body in super::super::halve::profiles_by_process(&whole).unwrap().iter().chain([&whole]) {
            let request = ExportProfilesServiceRequest::decode(&*crate::unpack(body).unwrap()).unwrap();
            let samples = request.resource_profiles[0].scope_profiles[0].profiles[0].samples.iter();
            let misread = samples.map(|sample| SampleOf1_9::decode(&*sample.encode_to_vec()).unwrap());
            assert_eq!(misread.filter(|sample| sample.values.is_empty()).count(), 1);
        }
    }

    proptest! {
        #[test]
        fn the_dictionary_leads_back_to_every_stack_however_often_a_request_is_halved(profile in testing::profile(), times in 0..5) {
            let mut bodies = encode_together(&[&profile], &Labels::default());
            for _ in 0..times {
                bodies = bodies.into_iter().flat_map(|body| super::super::halve::profiles(&body).unwrap_or(vec![body])).collect();
            }
            let (mut sent, mut held) = (BTreeMap::new(), BTreeMap::new());
            for body in bodies {
                let mut request = Message::decode(&*crate::unpack(&body).unwrap()).unwrap();
                super::super::version_guard::remove(&mut request);
                add_up(&request, &mut sent);
            }
            for ((labels, frames), value) in testing::content(&profile) {
                let lines = frames.iter().map(|it| format!("{} {}:{}", it.name, it.file.as_deref().unwrap_or_default(), it.line));
                *held.entry((lines.collect(), Link::of(&labels))).or_default() += value.weight;
            }
            prop_assert_eq!(sent, held);
        }
    }
}
