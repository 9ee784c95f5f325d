//! Go's own heap profile: a list of buckets, each with a stack, a size and counts of sampled objects. The runtime adds
//! buckets in front, and never frees or moves one.

use super::code::Program;
use crate::stack::{self, RuntimeFrame, RuntimeStack};
use foldhash::HashMap;
use sojourn_binary::{Elf, QUICK};
use sojourn_model::{Frame, ProcessAddress};
use sojourn_process::Memory;
use sojourn_unwind::Call;
use std::{sync::Arc, time::Duration};

const MAX_BUCKETS: usize = 150_000;
/// The lighter ones count as `[folded]`.
const MAX_STACKS: usize = 2048;
const MAX_DEPTH: u64 = 1024 + 8;
const MAX_CALLS: usize = 1 << 15;
const CALLS_AT_ONCE: usize = 256;
/// A bucket's header: two links, its type, a hash, the objects' size, and its stack's depth.
type Header = [u64; 6];
const HEAP_BUCKET: u64 = 1;
/// A bucket counts allocations and frees as of the last collection that was swept, and for three to come.
const CYCLES: usize = 4;
/// Before this release, each cycle also has the bytes of both.
const WITHOUT_BYTES: u32 = 27;
const MAX_BYTES: f64 = (1u64 << 48) as f64;
/// A stack's growth counts for less as it ages, by this time constant.
const MEMORY: Duration = Duration::from_secs(600);

struct Bucket {
    /// Of its counts, which follow its stack.
    address: u64,
    depth: u32,
    /// Of each object.
    size: f32,
    /// Its sampled allocations at the last reading.
    allocations: u32,
}

/// What a return address in a bucket stands for.
struct CallSite {
    is_in_runtime: bool,
    /// Go lists the functions that it is inlined into after it, by these addresses.
    callers: Vec<u64>,
}

/// The bytes of one stack, scaled up from the samples.
#[derive(Clone)]
pub struct HeapGroup {
    pub stack: Arc<RuntimeStack>,
    pub live: u64,
    /// Since the last [`Heap::take`].
    pub allocated: u64,
    /// By how much `live` has risen in about the last ten minutes.
    pub risen: f64,
}

pub struct Heap {
    program: Program,
    /// The addresses of `MemProfileRate`, and of `mbuckets` once that has a bucket.
    rate: u64,
    list: Option<u64>,
    newest: u64,
    buckets: Vec<Bucket>,
    /// Whether what the next reading finds was allocated while we watched.
    counts_allocations: bool,
    /// By the address of their bucket's counts.
    stacks: HashMap<u64, Arc<RuntimeStack>>,
    calls: HashMap<u64, CallSite>,
    /// By their stack's fingerprint.
    groups: HashMap<u64, HeapGroup>,
}

/// Go samples an object with a chance that grows with its size.
fn scaled(objects: u64, size: f64, rate: u64) -> u64 {
    let chance = if rate <= 1 { 1.0 } else { 1.0 - (-size / rate as f64).exp() };
    (objects as f64 * size / chance).min(MAX_BYTES) as u64 * u64::from(size > 0.0)
}

fn call_sites(elf: &Elf, addresses: &[u64]) -> Vec<Option<CallSite>> {
    let table = elf.go_functions();
    let site = |&address: &u64| {
        let function = table.as_ref()?.find(address)?;
        let name = function.lines(address).into_iter().next()?.name;
        let is_in_runtime = name.starts_with(b"runtime.") || name.starts_with(b"internal/runtime/");
        Some(CallSite { is_in_runtime, callers: function.inlined_callers(address) })
    };
    addresses.iter().map(site).collect()
}

impl Heap {
    /// `is_new` says that the process began while we watched. An error says why it has no profile.
    pub(crate) fn attach(program: Program, memory: &Memory, is_new: bool) -> Result<Self, &'static str> {
        let rate = program.address(program.build.sampling_rate.ok_or("the heap profile can't be found")?);
        if memory.read::<u64>(rate) == Some(0) {
            return Err(
                "heap sampling is off, as Go's linker turns it off without runtime/pprof; the type `growth` serves instead",
            );
        }
        let (buckets, stacks, calls, groups) = Default::default();
        Ok(Self { program, rate, list: None, newest: 0, buckets, counts_allocations: is_new, stacks, calls, groups })
    }

    /// An error for a list that is corrupt or too long.
    fn read_new_buckets(&mut self, memory: &Memory) -> Result<(), &'static str> {
        let header = |bucket: u64| memory.read(bucket).filter(|it: &Header| it[2] == HEAP_BUCKET && it[5] <= MAX_DEPTH);
        let mut lists = self.program.build.bucket_lists.iter().map(|&at| self.program.address(at));
        self.list = self.list.or_else(|| lists.find(|&list| memory.pointer(list, 0).and_then(header).is_some()));
        let Some(newest) = self.list.and_then(|list| memory.pointer(list, 0)) else { return Ok(()) };
        let (mut address, known) = (newest, self.buckets.len());
        while address != self.newest {
            let Some([_, next, .., size, depth]) = header(address) else {
                // The process may just have ended.
                self.buckets.truncate(known);
                return if memory.read::<u64>(self.rate).is_some() {
                    Err("its heap profile is corrupt")
                } else {
                    Ok(())
                };
            };
            if self.buckets.len() >= MAX_BUCKETS {
                return Err("its heap profile has over 150,000 records");
            }
            let counts = address.wrapping_add(size_of::<Header>() as u64 + 8 * depth);
            self.buckets.push(Bucket { address: counts, depth: depth as u32, size: size as f32, allocations: 0 });
            address = next;
        }
        self.newest = newest;
        Ok(())
    }

    /// The buckets that hold live objects or have new ones, each with the bytes of both. `None` if any is unreadable.
    fn read_counts(&mut self, memory: &Memory, rate: u64) -> Option<Vec<(usize, [u64; 2])>> {
        let (mut found, mut unread, mut has_collected) = (Vec::new(), self.buckets.len(), false);
        let addresses = Vec::from_iter(self.buckets.iter().map(|bucket| bucket.address));
        let cycle_bytes = if self.program.build.release >= WITHOUT_BYTES { 16 } else { 32 };
        memory.read_objects(&addresses, CYCLES * cycle_bytes, |nth, bytes| {
            let counts: [[u64; 2]; CYCLES] =
                std::array::from_fn(|at| bytemuck::pod_read_unaligned(&bytes[at * cycle_bytes..][..16]));
            let allocations = counts.iter().fold(0, |sum, it| it[0].wrapping_add(sum));
            // The runtime moves counts between the four while we read, so the sum may seem to fall.
            let new = (allocations as u32).wrapping_sub(self.buckets[nth].allocations).cast_signed().max(0) as u32;
            let live = counts[0][0].saturating_sub(counts[0][1]);
            (unread, has_collected) = (unread - 1, has_collected || counts[0][0] > 0);
            if new > 0 || live > 0 || (!has_collected && allocations > 0) {
                found.push((nth, self.buckets[nth].size.into(), [live, allocations], new));
            }
        });
        let weigh = |(nth, size, [live, all], new): (usize, f64, [u64; 2], u32)| {
            self.buckets[nth].allocations = self.buckets[nth].allocations.wrapping_add(new);
            // As in Go's own profile, all counts as live until the first collection.
            let objects =
                [if has_collected { live } else { all }, if self.counts_allocations { new.into() } else { 0 }];
            (nth, objects.map(|objects| scaled(objects, size, rate)))
        };
        (unread == 0).then(|| found.into_iter().map(weigh).filter(|(_, bytes)| *bytes != [0; 2]).collect())
    }

    /// `calls` are in the file's own addresses, leaf first.
    fn stack_of(&self, calls: &[u64]) -> Arc<RuntimeStack> {
        // Go's own profile hides the allocator too.
        let first = calls.iter().position(|call| self.calls.get(call).is_some_and(|site| !site.is_in_runtime));
        let (mut frames, mut implied) = (Vec::new(), &[][..]);
        for call in &calls[first.unwrap_or(0)..] {
            if let Some(at) = implied.iter().position(|caller| caller == call) {
                implied = &implied[at + 1..];
                continue;
            }
            let place = self.program.locate(ProcessAddress(self.program.address(*call)));
            let Some((place, site)) = place.zip(self.calls.get(call)) else {
                frames.push(RuntimeFrame::Marker(Frame::TRUNCATED));
                break;
            };
            frames.push(RuntimeFrame::Call(Call { place, function: None }));
            implied = &site.callers;
        }
        if frames.is_empty() { RuntimeStack::marked(Frame::LOST) } else { RuntimeStack::new(frames) }
    }

    /// Keeps just the stacks of these buckets.
    fn read_stacks(&mut self, memory: &Memory, wanted: impl Iterator<Item = usize>) {
        let (mut old, mut unread) = (std::mem::take(&mut self.stacks), Vec::new());
        for &Bucket { address, depth, .. } in wanted.map(|nth| &self.buckets[nth]) {
            match old.remove(&address) {
                Some(stack) => drop(self.stacks.insert(address, stack)),
                None => unread.push((address, depth as usize)),
            }
        }
        let part =
            |&(end, depth): &(u64, usize)| (end.wrapping_sub(8 * depth as u64), 8 * depth.min(2 * stack::MAX_DEPTH));
        let mut read = Vec::new();
        memory.read_parts(&Vec::from_iter(unread.iter().map(part)), |nth, bytes| {
            let call = |word: &[u8; 8]| u64::from_le_bytes(*word).wrapping_sub(self.program.bias).wrapping_sub(1);
            read.push((nth, Vec::from_iter(bytes.as_chunks().0.iter().map(call))));
        });
        if self.calls.len() >= MAX_CALLS {
            self.calls = HashMap::default();
        }
        let mut new =
            Vec::from_iter(read.iter().flat_map(|it| &it.1).copied().filter(|call| !self.calls.contains_key(call)));
        new.sort_unstable();
        new.dedup();
        for addresses in new[..new.len().min(MAX_CALLS)].chunks(CALLS_AT_ONCE) {
            let theirs = addresses.to_vec();
            let Ok(sites) = self.program.binary.read(QUICK, move |elf| call_sites(elf, &theirs)) else { return };
            self.calls.extend(addresses.iter().zip(sites).filter_map(|(&address, site)| Some((address, site?))));
        }
        for (nth, calls) in read {
            let stack = self.stack_of(&calls);
            self.stacks.insert(unread[nth].0, stack);
        }
    }

    /// `step` has passed since the last reading. After an error there is nothing more to read.
    pub fn read(&mut self, memory: &Memory, step: Duration) -> Result<(), &'static str> {
        let Some(rate) = memory.read::<u64>(self.rate) else { return Ok(()) };
        self.read_new_buckets(memory)?;
        let Some(mut found) = self.read_counts(memory, rate) else { return Ok(()) };
        found.sort_unstable_by_key(|&(_, [live, allocated])| std::cmp::Reverse(live.max(allocated)));
        self.read_stacks(memory, found.iter().take(MAX_STACKS).map(|&(nth, _)| nth));
        let kept = (-step.div_duration_f64(MEMORY)).exp();
        self.groups.values_mut().for_each(|it| it.risen = it.risen * kept - std::mem::take(&mut it.live) as f64);
        let [lost, folded] = [Frame::LOST, Frame::FOLDED].map(RuntimeStack::marked);
        for (rank, (nth, [live, allocated])) in found.into_iter().enumerate() {
            let stack =
                self.stacks.get(&self.buckets[nth].address).unwrap_or(if rank < MAX_STACKS { &lost } else { &folded });
            let fits = self.groups.len() < 2 * MAX_STACKS || self.groups.contains_key(&stack.fingerprint);
            let stack = if fits { stack } else { &folded };
            let new = || HeapGroup { stack: stack.clone(), live: 0, allocated: 0, risen: 0.0 };
            let group = self.groups.entry(stack.fingerprint).or_insert_with(new);
            (group.live, group.allocated) =
                (group.live.saturating_add(live), group.allocated.saturating_add(allocated));
            group.risen += if self.counts_allocations { live as f64 } else { 0.0 };
        }
        self.counts_allocations = true;
        Ok(())
    }

    /// Whether the process has exited, which shows here before the kernel's record of that is read.
    pub fn is_gone(&self, memory: &Memory) -> bool {
        memory.read::<u64>(self.rate).is_none()
    }

    /// As of the last reading.
    pub fn take(&mut self) -> Vec<HeapGroup> {
        let all = self.groups.values().cloned().collect();
        self.groups.retain(|_, group| {
            group.allocated = 0;
            group.live > 0
        });
        all
    }

    /// About how many bytes it holds.
    pub fn weight(&self) -> usize {
        let stacks = self.groups.values().map(|group| &group.stack).chain(self.stacks.values());
        stacks.map(|stack| stack.weight()).sum::<usize>() + size_of_val(&*self.buckets) + 64 * self.calls.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sample_of_a_small_object_stands_for_the_rate_and_one_of_a_huge_one_for_itself() {
        let rate = 512 << 10;
        assert_eq!(
            [(16.0, rate), (1e9, rate), (16.0, 1), (0.0, rate)].map(|(size, rate)| scaled(2, size, rate)),
            [2 * rate + 16, 2_000_000_000, 32, 0]
        );
    }
}
