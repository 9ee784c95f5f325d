//! Parts a request of ours that a server found too large, or took only some of.

use super::{profiles::pack as pack_profiles, version_guard};
use crate::{delivery::halves, split::time_of_part};
use indexmap::IndexSet;
use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest as Metrics;
use opentelemetry_proto::tonic::collector::profiles::v1development::ExportProfilesServiceRequest as Profiles;
use opentelemetry_proto::tonic::metrics::v1::{Metric, metric::Data};
use opentelemetry_proto::tonic::profiles::v1development::Profile;
use prost::Message;
use sojourn_model::TimeRange;

fn pack(request: impl Message) -> Vec<u8> {
    crate::gzip(&request.encode_to_vec())
}

/// Each of our resources has one scope.
fn metrics_of(request: &mut Metrics) -> Option<&mut Vec<Metric>> {
    Some(&mut request.resource_metrics.first_mut()?.scope_metrics.first_mut()?.metrics)
}

pub fn metrics(body: &[u8]) -> Option<Vec<Vec<u8>>> {
    let whole = Metrics::decode(&*crate::unpack(body)?).ok()?;
    let numbers = || {
        halves(&whole, |request| match metrics_of(request)?.first_mut()?.data.as_mut()? {
            Data::Sum(sum) => Some(&mut sum.data_points),
            Data::Gauge(gauge) => Some(&mut gauge.data_points),
            _ => None,
        })
    };
    let histograms = || {
        halves(&whole, |request| match metrics_of(request)?.first_mut()?.data.as_mut()? {
            Data::ExponentialHistogram(histogram) => Some(&mut histogram.data_points),
            _ => None,
        })
    };
    let by_resource = halves(&whole, |request| Some(&mut request.resource_metrics));
    Some(by_resource.or_else(|| halves(&whole, metrics_of)).or_else(numbers).or_else(histograms)?.map(pack).into())
}

fn profiles_of(request: &mut Profiles) -> impl Iterator<Item = &mut Profile> {
    request.resource_profiles.iter_mut().flat_map(|it| &mut it.scope_profiles).flat_map(|scope| &mut scope.profiles)
}

fn unpack_profiles(body: &[u8]) -> Option<Profiles> {
    let mut request = Profiles::decode(&*crate::unpack(body)?).ok()?;
    version_guard::remove(&mut request);
    Some(request)
}

fn pack_parts(parts: impl IntoIterator<Item = Profiles>) -> Option<Vec<Vec<u8>>> {
    parts.into_iter().map(|mut part| prune(&mut part).map(|()| pack_profiles(part))).collect()
}

pub fn profiles(body: &[u8]) -> Option<Vec<Vec<u8>>> {
    let whole = unpack_profiles(body)?;
    let by_sample = || {
        let mut parts = halves(&whole, |request| Some(&mut profiles_of(request).next()?.samples))?;
        for (nth, profile) in parts.iter_mut().flat_map(profiles_of).enumerate() {
            let (start, length) = (profile.time_unix_nano, profile.duration_nano);
            let span = time_of_part(TimeRange { start, end: start.saturating_add(length) }, nth, 2);
            (profile.time_unix_nano, profile.duration_nano) = (span.start, span.end - span.start);
            profile.profile_id = super::profiles::new_id();
        }
        Some(parts)
    };
    pack_parts(halves(&whole, |request| Some(&mut request.resource_profiles)).or_else(by_sample)?)
}

pub fn profiles_by_process(body: &[u8]) -> Option<Vec<Vec<u8>>> {
    let Profiles { resource_profiles, dictionary } =
        unpack_profiles(body).filter(|it| it.resource_profiles.len() > 1)?;
    let alone = |resource| Profiles { resource_profiles: vec![resource], dictionary: dictionary.clone() };
    pack_parts(resource_profiles.into_iter().map(alone))
}

/// The entries of one table that are still referred to, in their new order.
struct Used(IndexSet<i32>);

impl Used {
    fn renumber<'a>(&mut self, references: impl IntoIterator<Item = &'a mut i32>) {
        references.into_iter().for_each(|index| *index = self.0.insert_full(*index).0 as i32);
    }

    fn keep<T: Clone>(self, table: &mut Vec<T>) -> Option<std::slice::IterMut<'_, T>> {
        *table = self.0.into_iter().map(|index| table.get(index as usize).cloned()).collect::<Option<_>>()?;
        Some(table.iter_mut())
    }
}

/// Takes from the dictionary what no sample leads to. Each table refers only to those that come later here.
fn prune(request: &mut Profiles) -> Option<()> {
    let [mut links, mut stacks, mut locations, mut mappings, mut functions, mut attributes, mut strings] =
        [(); 7].map(|()| Used(IndexSet::from([0])));
    for profile in profiles_of(request) {
        for kind in profile.sample_type.iter_mut().chain(&mut profile.period_type) {
            strings.renumber([&mut kind.type_strindex, &mut kind.unit_strindex]);
        }
        attributes.renumber(&mut profile.attribute_indices);
        for sample in &mut profile.samples {
            links.renumber([&mut sample.link_index]);
            stacks.renumber([&mut sample.stack_index]);
            attributes.renumber(&mut sample.attribute_indices);
        }
    }
    let tables = request.dictionary.as_mut()?;
    _ = links.keep(&mut tables.link_table)?;
    stacks.keep(&mut tables.stack_table)?.for_each(|stack| locations.renumber(&mut stack.location_indices));
    for location in locations.keep(&mut tables.location_table)? {
        mappings.renumber([&mut location.mapping_index]);
        functions.renumber(location.lines.iter_mut().map(|line| &mut line.function_index));
        attributes.renumber(&mut location.attribute_indices);
    }
    for mapping in mappings.keep(&mut tables.mapping_table)? {
        strings.renumber([&mut mapping.filename_strindex]);
        attributes.renumber(&mut mapping.attribute_indices);
    }
    for function in functions.keep(&mut tables.function_table)? {
        strings.renumber([&mut function.name_strindex, &mut function.filename_strindex]);
    }
    attributes.keep(&mut tables.attribute_table)?.for_each(|attribute| strings.renumber([&mut attribute.key_strindex]));
    strings.keep(&mut tables.string_table).map(drop)
}
