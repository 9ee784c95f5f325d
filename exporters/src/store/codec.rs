//! The sections of one type in one file. Each adds to tables that the later ones refer to, so nothing stands twice.

use crate::syscalls::Buckets;
use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use sojourn_model::{
    BinaryInfo, Estimate, Frame, FrameId, FrameKind, Label, Labels, Measure, Profile, ProfileKind, SharedFrame,
    SyscallUsage, Syscalls, Value, fingerprint, text,
};
use std::sync::Arc;

/// For all stacks of a file together. A few bytes can stand for a long one.
const MAX_STACK_ENTRIES: usize = 16 << 20;

pub(super) type Problem = &'static str;
const MALFORMED: Problem = "a section is malformed";

/// An index into its table. Where it may be absent, 0 says so, and the others count from 1.
type Id = u32;

#[derive(Serialize, Deserialize)]
struct StoredBinary {
    path: Id,
    size: u64,
    /// Its GNU build id, its Go build id and the hash of its content.
    ids: [Id; 3],
}

#[derive(Serialize, Deserialize)]
struct StoredFrame {
    name: Id,
    kind: FrameKind,
    binary: Id,
    offset: u64,
    file: Id,
    line: u32,
    start_line: u32,
    is_inlined: bool,
}

/// What a section adds to the tables.
#[derive(Default, Serialize, Deserialize)]
struct Additions<'a> {
    #[serde(borrow)]
    strings: Vec<&'a str>,
    binaries: Vec<StoredBinary>,
    frames: Vec<StoredFrame>,
    /// Each a name and a value.
    labels: Vec<[Id; 2]>,
    /// For each set its length, and then its labels.
    label_sets: Vec<Id>,
    /// For each stack how many frames it shares with the one before, how many more it has, and those. From the root.
    stacks: Vec<Id>,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct ProfileSection {
    /// Its name and its unit.
    measure: [Id; 2],
    period_nanos: u64,
    notes: Vec<Id>,
    /// Each a label set, a stack and its value. A weight is less the period for each sample, which mostly leaves 0.
    sums: Vec<(Id, Id, Value)>,
}

impl ProfileSection {
    /// For a later section of the same file.
    pub fn append(&mut self, mut later: Self) {
        later.sums.splice(..0, std::mem::take(&mut self.sums));
        later.notes.retain(|note| !self.notes.contains(note));
        later.notes.splice(..0, std::mem::take(&mut self.notes));
        *self = later;
    }
}

#[derive(Serialize, Deserialize)]
struct SyscallRow {
    labels: Id,
    name: Id,
    /// Those that succeeded, that failed, and whose result is unknown.
    histograms: [Buckets; 3],
    estimate: Estimate,
    untimed: u64,
    errors: Vec<(Id, u64)>,
}

#[derive(Serialize, Deserialize)]
struct SyscallsSection {
    unobserved_nanos: u64,
    slow_unobserved_nanos: u64,
    notes: Vec<Id>,
    rows: Vec<SyscallRow>,
}

/// The ids that were given out, by the fingerprint of their value.
#[derive(Default)]
struct Table(HashMap<u64, Id>);

impl Table {
    fn get(&self, fingerprint: u64) -> Option<Id> {
        self.0.get(&fingerprint).copied()
    }

    /// `define` adds a new one to the section.
    fn intern(&mut self, fingerprint: u64, define: impl FnOnce()) -> Id {
        let next = self.0.len() as Id;
        *self.0.entry(fingerprint).or_insert_with(|| {
            define();
            next
        })
    }
}

#[derive(Default)]
pub(super) struct Encoder {
    strings: Table,
    binaries: Table,
    frames: Table,
    labels: Table,
    label_sets: Table,
    stacks: Table,
}

fn serialize(section: &impl Serialize) -> Vec<u8> {
    postcard::to_extend(section, Vec::with_capacity(8 << 10)).expect("all its lengths are known")
}

impl Encoder {
    fn string<'a>(&mut self, new: &mut Additions<'a>, text: &'a str) -> Id {
        self.strings.intern(fingerprint(&text), || new.strings.push(text))
    }

    fn optional<'a>(&mut self, new: &mut Additions<'a>, text: &'a Option<Arc<str>>) -> Id {
        text.as_ref().map_or(0, |text| self.string(new, text) + 1)
    }

    fn binary<'a>(&mut self, new: &mut Additions<'a>, binary: &'a BinaryInfo) -> Id {
        let key = fingerprint(binary);
        self.binaries.get(key).unwrap_or_else(|| {
            let ids = [&binary.build_id, &binary.go_build_id, &binary.content_hash].map(|id| self.optional(new, id));
            let stored = StoredBinary { path: self.string(new, &binary.path), size: binary.size, ids };
            self.binaries.intern(key, || new.binaries.push(stored))
        })
    }

    fn frame<'a>(&mut self, new: &mut Additions<'a>, frame: &'a SharedFrame) -> Id {
        self.frames.get(frame.fingerprint()).unwrap_or_else(|| {
            let Frame { kind, offset, line, start_line, is_inlined, .. } = **frame;
            let binary = frame.binary.as_ref().map_or(0, |binary| self.binary(new, binary) + 1);
            let (name, file) = (self.string(new, &frame.name), self.optional(new, &frame.file));
            self.frames.intern(frame.fingerprint(), || {
                new.frames.push(StoredFrame { name, kind, binary, offset, file, line, start_line, is_inlined })
            })
        })
    }

    fn label_set<'a>(&mut self, new: &mut Additions<'a>, labels: &'a Labels) -> Id {
        self.label_sets.get(labels.fingerprint()).unwrap_or_else(|| {
            new.label_sets.push(labels.as_slice().len() as Id);
            for label in labels.as_slice() {
                let id = self.labels.get(label.fingerprint()).unwrap_or_else(|| {
                    let pair = <[_; 2]>::from(label.pair()).map(|text| self.string(new, text));
                    self.labels.intern(label.fingerprint(), || new.labels.push(pair))
                });
                new.label_sets.push(id);
            }
            self.label_sets.intern(labels.fingerprint(), || ())
        })
    }

    pub fn profile(&mut self, profile: &Profile) -> Vec<u8> {
        let new = &mut Additions::default();
        let frames: Vec<Id> = profile.shared_frames().map(|frame| self.frame(new, frame)).collect();
        // All stacks from their root, one after the other.
        let (mut paths, mut sums, mut unknown) = (Vec::new(), Vec::with_capacity(profile.stacks().len()), Vec::new());
        for (stack, Value { samples, weight }) in profile.stacks() {
            let start = paths.len();
            paths.extend(stack.frames.iter().rev().map(|id| frames[id.index()]));
            let key = fingerprint(&&paths[start..]);
            let id = self.stacks.get(key);
            if id.is_some() {
                paths.truncate(start)
            } else {
                unknown.push((start..paths.len(), key, sums.len()))
            }
            let weight = weight.wrapping_sub(samples.wrapping_mul(profile.period_nanos));
            sums.push((self.label_set(new, &stack.labels), id.unwrap_or(0), Value { samples, weight }));
        }
        unknown.sort_unstable_by(|a, b| paths[a.0.clone()].cmp(&paths[b.0.clone()]));
        let mut last = &paths[..0];
        for (range, key, sum) in unknown {
            sums[sum].1 = self.stacks.intern(key, || {
                let shared = last.iter().zip(&paths[range.clone()]).take_while(|(a, b)| a == b).count();
                last = &paths[range];
                new.stacks.extend([shared as Id, (last.len() - shared) as Id].iter().chain(&last[shared..]));
            });
        }
        let measure = [&profile.measure.name, &profile.measure.unit].map(|text| self.string(new, text));
        let notes = profile.notes.iter().map(|note| self.string(new, note)).collect();
        serialize(&(new, ProfileSection { measure, period_nanos: profile.period_nanos, notes, sums }))
    }

    pub fn syscalls(&mut self, syscalls: &Syscalls) -> Vec<u8> {
        let (new, mut rows) = (&mut Additions::default(), Vec::with_capacity(syscalls.rows.len()));
        for ((workload, name), calls) in &syscalls.rows {
            rows.push(SyscallRow {
                labels: self.label_set(new, workload),
                name: self.string(new, name),
                histograms: [&calls.ok, &calls.failed, &calls.unknown].map(Buckets::of),
                estimate: calls.estimate,
                untimed: calls.untimed,
                errors: calls.errors.iter().map(|(errno, &count)| (self.string(new, errno), count)).collect(),
            });
        }
        let notes = syscalls.notes.iter().map(|note| self.string(new, note)).collect();
        let &Syscalls { unobserved_nanos, slow_unobserved_nanos, .. } = syscalls;
        serialize(&(new, SyscallsSection { unobserved_nanos, slow_unobserved_nanos, notes, rows }))
    }
}

/// It must be given a file's sections in their order.
#[derive(Default)]
pub(super) struct Decoder {
    strings: Vec<Arc<str>>,
    binaries: Vec<Arc<BinaryInfo>>,
    frames: Vec<SharedFrame>,
    labels: Vec<Label>,
    label_sets: Vec<Labels>,
    /// Where each lies in `paths`.
    stacks: Vec<std::ops::Range<u32>>,
    paths: Vec<Id>,
}

fn entry<T: Clone>(table: &[T], id: Id) -> Result<T, Problem> {
    table.get(id as usize).cloned().ok_or(MALFORMED)
}

fn optional<T: Clone>(table: &[T], id: Id) -> Result<Option<T>, Problem> {
    id.checked_sub(1).map(|id| entry(table, id)).transpose()
}

impl Decoder {
    fn extend(&mut self, new: Additions<'_>) -> Result<(), Problem> {
        self.strings.extend(new.strings.into_iter().map(|string| text::clean(string.as_bytes(), text::MAX_NAME)));
        let strings = &self.strings;
        for StoredBinary { path, size, ids } in new.binaries {
            let [build_id, go_build_id, content_hash] = ids.map(|id| optional(strings, id));
            let (path, build_id, go_build_id, content_hash) =
                (entry(strings, path)?, build_id?, go_build_id?, content_hash?);
            self.binaries.push(BinaryInfo { path, size, build_id, go_build_id, content_hash }.into());
        }
        for StoredFrame { name, kind, binary, offset, file, line, start_line, is_inlined } in new.frames {
            let (name, binary, file) =
                (entry(strings, name)?, optional(&self.binaries, binary)?, optional(strings, file)?);
            self.frames.push(Frame { name, kind, binary, offset, file, line, start_line, is_inlined }.into());
        }
        for [name, value] in new.labels {
            self.labels.push(Label::new(&entry(strings, name)?, &entry(strings, value)?));
        }
        let mut rest = &new.label_sets[..];
        while let [length, tail @ ..] = rest {
            let ids;
            (ids, rest) = tail.split_at_checked(*length as usize).ok_or(MALFORMED)?;
            self.label_sets.push(ids.iter().map(|&id| entry(&self.labels, id)).collect::<Result<_, _>>()?);
        }
        let (mut rest, mut last) = (&new.stacks[..], 0..0);
        while let [shared, length, tail @ ..] = rest {
            let (own, start): (&[Id], _);
            ((own, rest), start) = (tail.split_at_checked(*length as usize).ok_or(MALFORMED)?, self.paths.len());
            if *shared as usize > last.len()
                || start > MAX_STACK_ENTRIES
                || own.iter().any(|&id| id as usize >= self.frames.len())
            {
                return Err(MALFORMED);
            }
            self.paths.extend_from_within(last.start..last.start + *shared as usize);
            self.paths.extend(own);
            last = start..self.paths.len();
            self.stacks.push(start as u32..last.end as u32);
        }
        Ok(())
    }

    pub fn profile(&mut self, bytes: &[u8]) -> Result<ProfileSection, Problem> {
        let (new, mut section): (_, ProfileSection) = postcard::from_bytes(bytes).map_err(|_| MALFORMED)?;
        for (.., value) in &mut section.sums {
            value.weight = value.weight.wrapping_add(value.samples.wrapping_mul(section.period_nanos));
        }
        self.extend(new).map(|()| section)
    }

    /// Without its time.
    pub fn to_profile(&self, kind: &ProfileKind, mut section: ProfileSection) -> Result<Profile, Problem> {
        let (mut profile, [name, unit]) =
            (Profile::new(kind.clone()), section.measure.map(|id| entry(&self.strings, id)));
        (profile.measure, profile.period_nanos) = (Measure { name: name?, unit: unit? }, section.period_nanos);
        profile.notes = section.notes.iter().map(|&id| entry(&self.strings, id)).collect::<Result<_, _>>()?;
        section.sums.sort_unstable_by_key(|&(labels, stack, _)| (stack, labels));
        let (mut ids, mut entries) = (vec![None::<FrameId>; self.frames.len()], 0);
        for run in section.sums.chunk_by(|a, b| (a.0, a.1) == (b.0, b.1)) {
            let (labels, path, mut value) =
                (entry(&self.label_sets, run[0].0)?, entry(&self.stacks, run[0].1)?, Value::default());
            entries = Some(entries + path.len()).filter(|&entries| entries <= MAX_STACK_ENTRIES).ok_or(MALFORMED)?;
            run.iter().for_each(|sum| value += sum.2);
            let id =
                |&id: &Id| *ids[id as usize].get_or_insert_with(|| profile.intern(self.frames[id as usize].clone()));
            let frames: Box<[_]> = self.paths[path.start as usize..path.end as usize].iter().rev().map(id).collect();
            profile.add(labels, frames, value);
        }
        Ok(profile)
    }

    /// Without their time.
    pub fn syscalls(&mut self, bytes: &[u8]) -> Result<Syscalls, Problem> {
        let (new, SyscallsSection { unobserved_nanos, slow_unobserved_nanos, notes, rows }) =
            postcard::from_bytes(bytes).map_err(|_| MALFORMED)?;
        self.extend(new)?;
        let string = |id| entry(&self.strings, id);
        let row = |SyscallRow { labels, name, histograms, estimate, untimed, errors }| {
            let [ok, failed, unknown] = histograms.map(|buckets| buckets.histogram().map_err(|_| MALFORMED));
            let errors =
                errors.into_iter().map(|(errno, count)| Ok((string(errno)?, count))).collect::<Result<_, Problem>>()?;
            let calls = SyscallUsage {
                ok: ok?,
                failed: failed?,
                unknown: unknown?,
                estimate,
                untimed,
                errors,
                exemplars: Vec::new(),
            };
            Ok::<_, Problem>(((entry(&self.label_sets, labels)?, string(name)?), calls))
        };
        let (notes, rows) = (
            notes.into_iter().map(string).collect::<Result<_, _>>()?,
            rows.into_iter().map(row).collect::<Result<_, _>>()?,
        );
        Ok(Syscalls { unobserved_nanos, slow_unobserved_nanos, notes, rows, ..Syscalls::default() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing;
    use proptest::prelude::*;

    proptest! {
        #[test]
        fn profiles_read_back_as_they_were_and_a_repeat_holds_only_its_sums(profiles in prop::collection::vec(testing::profile(), 1..4)) {
            let (mut encoder, mut decoder) = (Encoder::default(), Decoder::default());
            for profile in &profiles {
                let section = decoder.profile(&encoder.profile(profile)).unwrap();
                let read = decoder.to_profile(&profile.kind, section).unwrap();
                prop_assert_eq!(testing::content(&read), testing::content(profile));
                prop_assert_eq!((&read.measure, read.period_nanos, &read.notes), (&profile.measure, profile.period_nanos, &profile.notes));
            }
            prop_assert!(encoder.profile(&profiles[0]).len() <= 20 + 9 * profiles[0].stacks().len());
        }

        #[test]
        fn a_damaged_section_is_refused_or_can_be_written_again(profile in testing::profile(), at: prop::sample::Index, byte: u8) {
            let (mut bytes, mut decoder) = (Encoder::default().profile(&profile), Decoder::default());
            *at.get_mut(&mut bytes) = byte;
            if let Ok(read) = decoder.profile(&bytes).and_then(|section| decoder.to_profile(&profile.kind, section)) {
                prop_assert!(Decoder::default().profile(&Encoder::default().profile(&read)).is_ok());
            }
        }
    }
}
