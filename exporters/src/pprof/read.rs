//! pprof to profiles. The file may be anyone's, so every index is checked and all text is cleaned.

use super::size;
use flate2::read::MultiGzDecoder;
use foldhash::HashMap;
use pprof::protos::{self, Message};
use sojourn_model::{
    BinaryInfo, Frame, FrameId, FrameKind, Labels, Measure, Profile, ProfileKind, TimeRange, Value, text,
};
use std::{borrow::Cow, io::Read, sync::Arc};

/// The largest profile that we read, once it is unpacked.
pub const MAX_BYTES: usize = 64 << 20;
/// The most memory that its message may take, and its frames too.
const MAX_DECODED: usize = 256 << 20;
/// The most frames in all its stacks together, inlined calls included.
const MAX_ENTRIES: usize = 64 << 20;
const MAX_SAMPLE_TYPES: usize = 100;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("its gzip data is damaged: {0}")]
    Gzip(std::io::Error),
    #[error("it holds more than {} MiB", MAX_BYTES >> 20)]
    TooLarge,
    #[error("it would take more than {} MiB of memory", MAX_DECODED >> 20)]
    TooManyParts,
    #[error("it is not a pprof profile: {0}")]
    Malformed(String),
    #[error("it has negative values, as a difference of two profiles does")]
    Negative,
}

fn missing(what: &str, id: impl std::fmt::Display) -> Error {
    Error::Malformed(format!("{what} {id} is used but not defined"))
}

/// A file's content, whether it is gzipped or not.
pub fn unpack(bytes: &[u8]) -> Result<Cow<'_, [u8]>, Error> {
    let mut content = Cow::Borrowed(bytes);
    if bytes.starts_with(&[0x1f, 0x8b]) {
        let mut unpacked = Vec::new();
        MultiGzDecoder::new(bytes).take(MAX_BYTES as u64 + 1).read_to_end(&mut unpacked).map_err(Error::Gzip)?;
        content = unpacked.into();
    }
    if content.len().max(bytes.len()) > MAX_BYTES { Err(Error::TooLarge) } else { Ok(content) }
}

/// The part of a message that tells its sample types.
#[derive(prost::Message)]
struct Outline {
    #[prost(message, repeated, tag = "1")]
    sample_type: Vec<TypeAndUnit>,
    #[prost(bytes = "vec", repeated, tag = "6")]
    string_table: Vec<Vec<u8>>,
    #[prost(int64, tag = "14")]
    default_sample_type: i64,
}

#[derive(prost::Message)]
struct TypeAndUnit {
    #[prost(int64, tag = "1")]
    name: i64,
    #[prost(int64, tag = "2")]
    unit: i64,
}

/// One of the values that each sample has.
pub struct SampleType {
    pub name: Arc<str>,
    /// If it is one of ours.
    pub kind: Option<ProfileKind>,
    /// Its place among a sample's values.
    pub column: usize,
}

fn malformed(error: impl ToString) -> Error {
    Error::Malformed(error.to_string())
}

fn unpack_checked(bytes: &[u8]) -> Result<Cow<'_, [u8]>, Error> {
    let bytes = unpack(bytes)?;
    if size::decoded(&bytes, MAX_DECODED).map_err(malformed)? > MAX_DECODED {
        Err(Error::TooManyParts)
    } else {
        Ok(bytes)
    }
}

/// As in pprof, it is the last unless the file names another.
fn default_column(mut names: impl ExactSizeIterator<Item = i64>, default: i64) -> Result<usize, Error> {
    let last = names.len().checked_sub(1).ok_or_else(|| malformed("it has no sample type"))?;
    Ok(names.position(|name| name != 0 && name == default).unwrap_or(last))
}

/// With the factor that turns a value into its unit.
fn measure(name: Arc<str>, unit: Arc<str>) -> (Measure, u64) {
    match nanos_per(&unit) {
        Some(scale) => (Measure { name, unit: Measure::NANOSECONDS.into() }, scale),
        None => (Measure { name, unit }, 1),
    }
}

fn our_kind(measure: &Measure) -> Option<ProfileKind> {
    ProfileKind::NAMED.into_iter().find(|kind| kind.measure() == *measure)
}

/// The default one comes first.
pub fn sample_types(bytes: &[u8]) -> Result<Vec<SampleType>, Error> {
    let outline: Outline = prost::Message::decode(&*unpack_checked(bytes)?).map_err(malformed)?;
    let default = default_column(outline.sample_type.iter().map(|it| it.name), outline.default_sample_type)?;
    let string = |index: i64| {
        let found = usize::try_from(index).ok().and_then(|at| outline.string_table.get(at));
        found.map(|string| text::clean(string, text::MAX_LABEL)).ok_or_else(|| missing("string", index))
    };
    let others = (0..outline.sample_type.len()).filter(|&column| column != default);
    let describe = |column: usize| {
        let TypeAndUnit { name, unit } = outline.sample_type[column];
        let (measure, _) = measure(string(name)?, string(unit)?);
        Ok(SampleType { kind: our_kind(&measure), name: measure.name, column })
    };
    [default].into_iter().chain(others).take(MAX_SAMPLE_TYPES).map(describe).collect()
}

/// Reads any pprof file. Of several sample types it takes the default one.
pub fn decode(bytes: &[u8]) -> Result<Profile, Error> {
    decode_column(bytes, None)
}

pub fn decode_column(bytes: &[u8], column: Option<usize>) -> Result<Profile, Error> {
    let message = protos::Profile::decode(&*unpack_checked(bytes)?).map_err(malformed)?;
    let strings = message.string_table.iter().map(|string| text::clean(string.as_bytes(), text::MAX_NAME)).collect();
    Reader { message: &message, strings }.profile(column)
}

struct Reader<'a> {
    message: &'a protos::Profile,
    strings: Vec<Arc<str>>,
}

/// Which of a sample's values to take.
struct Columns {
    weight: usize,
    /// Turns that value into the measure's unit.
    scale: u64,
    samples: Option<usize>,
    measure: Measure,
}

fn nanos_per(unit: &str) -> Option<u64> {
    match unit {
        "nanoseconds" => Some(1),
        "microseconds" => Some(1_000),
        "milliseconds" => Some(1_000_000),
        "seconds" => Some(1_000_000_000),
        _ => None,
    }
}

impl Reader<'_> {
    fn string(&self, index: i64) -> Result<Arc<str>, Error> {
        usize::try_from(index).ok().and_then(|at| self.strings.get(at).cloned()).ok_or_else(|| missing("string", index))
    }

    fn columns(&self, chosen: Option<usize>) -> Result<Columns, Error> {
        let types = &self.message.sample_type;
        let default = default_column(types.iter().map(|kind| kind.ty), self.message.default_sample_type)?;
        let weight = chosen.filter(|&column| column < types.len()).unwrap_or(default);
        let samples = types.iter().position(|kind| self.string(kind.ty).is_ok_and(|name| &*name == "samples"));
        let (measure, scale) = measure(self.string(types[weight].ty)?, self.string(types[weight].unit)?);
        Ok(Columns { weight, scale, samples, measure })
    }

    /// Each location's frames, innermost first.
    fn locations(&self, profile: &mut Profile) -> Result<HashMap<u64, Vec<FrameId>>, Error> {
        let mut mappings = HashMap::default();
        for mapping in &self.message.mapping {
            let info = BinaryInfo {
                path: self.string(mapping.filename)?,
                size: mapping.memory_limit.saturating_sub(mapping.memory_start),
                build_id: Some(self.string(mapping.build_id)?).filter(|id| !id.is_empty()),
                ..BinaryInfo::default()
            };
            mappings.insert(mapping.id, (Arc::new(info), mapping.file_offset.wrapping_sub(mapping.memory_start)));
        }
        let functions: HashMap<u64, &protos::Function> =
            self.message.function.iter().map(|function| (function.id, function)).collect();

        let (mut locations, mut bytes) = (HashMap::default(), 0);
        for location in &self.message.location {
            let (binary, offset) = match mappings.get(&location.mapping_id) {
                Some((binary, shift)) => (Some(binary.clone()), location.address.wrapping_add(*shift)),
                None => (None, 0),
            };
            let is_kernel = binary.as_ref().is_some_and(|binary| binary.path.starts_with(BinaryInfo::KERNEL));
            let kind = if is_kernel { FrameKind::Kernel } else { FrameKind::User };
            let at = |name| Frame { binary: binary.clone(), offset, is_inlined: true, ..Frame::named(name, kind) };
            bytes += location.line.len().max(1) * size_of::<Frame>();
            if bytes > MAX_DECODED {
                return Err(Error::TooManyParts);
            }
            let mut frames = Vec::new();
            for line in &location.line {
                let function = functions.get(&line.function_id).ok_or_else(|| missing("function", line.function_id))?;
                let file = Some(self.string(function.filename)?).filter(|file| !file.is_empty());
                let [line, start_line] = [line.line, function.start_line].map(|it| it.try_into().unwrap_or(0));
                frames.push(Frame { file, line, start_line, ..at(self.string(function.name)?) });
            }
            frames.retain(|frame| !frame.name.is_empty());
            let outermost = frames.pop().unwrap_or_else(|| {
                let nameless = binary.as_ref().map(|binary| format!("{}+{offset:#x}", binary.file_name()));
                // Other names are shared, but this holds a copy of the file's.
                bytes += nameless.as_ref().map_or(0, String::len);
                at(nameless.as_deref().unwrap_or(Frame::UNKNOWN).into())
            });
            frames.push(Frame { is_inlined: false, ..outermost });
            locations.insert(location.id, frames.into_iter().map(|frame| profile.intern(frame)).collect());
        }
        Ok(locations)
    }

    fn labels(&self, sample: &protos::Sample) -> Result<Labels, Error> {
        let text_labels = sample.label.iter().filter(|label| label.str != 0);
        text_labels.map(|label| Ok((self.string(label.key)?, self.string(label.str)?))).collect()
    }

    fn profile(&self, column: Option<usize>) -> Result<Profile, Error> {
        let message = self.message;
        let columns = self.columns(column)?;
        let mut profile = Profile::new(our_kind(&columns.measure).unwrap_or(ProfileKind::Foreign));
        profile.measure = columns.measure.clone();
        let unsigned = |value: i64| u64::try_from(value).unwrap_or(0);
        let start = unsigned(message.time_nanos);
        profile.span = TimeRange { start, end: start + unsigned(message.duration_nanos) };
        if profile.kind == ProfileKind::Cpu {
            profile.period_nanos = unsigned(message.period).saturating_mul(columns.scale);
        }
        profile.notes = message.comment.iter().map(|&note| self.string(note)).collect::<Result<_, _>>()?;
        let gap = profile.notes.pop_if(|note| note.starts_with(super::GAP_COMMENT));
        profile.gap_nanos = gap.and_then(|note| note[super::GAP_COMMENT.len()..].parse().ok()).unwrap_or(0);

        let locations = self.locations(&mut profile)?;
        let mut entries = 0;
        for sample in &message.sample {
            let mut frames = Vec::new();
            for id in &sample.location_id {
                frames.extend(locations.get(id).ok_or_else(|| missing("location", id))?);
                if entries + frames.len() > MAX_ENTRIES {
                    return Err(Error::TooLarge);
                }
            }
            entries += frames.len();
            if frames.is_empty() {
                frames.push(profile.intern(Frame::named(Frame::UNKNOWN, FrameKind::User)));
            }
            let column = |at: usize| match sample.value.get(at) {
                Some(&value) => u64::try_from(value).map_err(|_| Error::Negative),
                None => Err(Error::Malformed("a sample lacks a value".into())),
            };
            let weight = column(columns.weight)?.saturating_mul(columns.scale);
            profile.add(
                self.labels(sample)?,
                frames,
                Value { samples: columns.samples.map_or(Ok(0), column)?, weight },
            );
        }
        Ok(profile)
    }
}
