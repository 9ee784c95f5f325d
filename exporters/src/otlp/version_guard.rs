//! Makes Pyroscope before 1.20 refuse a request that it would misread.
//!
//! It has opentelemetry-proto 1.9, whose `Sample.values` has the number of 1.10's `attribute_indices`, so it would store
//! indices as times. It refuses a sample that seems to have no value, and converts a request's profiles in their order.
//! So the first profile ends in a sample of 0 without attributes, which adds nothing for any other reader.

use opentelemetry_proto::tonic::collector::profiles::v1development::ExportProfilesServiceRequest as Request;
use opentelemetry_proto::tonic::profiles::v1development::Sample;

fn first_samples(request: &mut Request) -> Option<&mut Vec<Sample>> {
    Some(&mut request.resource_profiles.first_mut()?.scope_profiles.first_mut()?.profiles.first_mut()?.samples)
}

pub fn add(request: &mut Request) {
    if let Some(samples) = first_samples(request) {
        let guard = |like: &Sample| Sample { stack_index: like.stack_index, values: vec![0], ..Sample::default() };
        samples.extend(samples.first().map(guard));
    }
}

pub fn remove(request: &mut Request) {
    first_samples(request).and_then(|samples| samples.pop_if(|it| it.values == [0] && it.attribute_indices.is_empty()));
}
