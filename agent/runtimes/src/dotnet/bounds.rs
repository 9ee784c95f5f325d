//! The compiler's map from a method's machine code to its IL.

use super::bytes::Source;

const MAX_BYTES: u32 = 256 << 10;
/// In the first byte of the JIT's data, before .NET 11.
const HAS_PATCHPOINTS: u32 = 1;
const HAS_RICH_INFO: u32 = 2;
/// A profiler has rewritten the IL, and the map to the original follows the other.
const INSTRUMENTED: u32 = u32::MAX;
/// An IL offset is stored plus this. The values below it mean no mapping, the prologue and an epilogue.
const BIAS: u32 = 3;

/// An offset in the machine code, and the offset in the IL that the code from there on comes from.
pub type Bound = (u32, u32);

/// Numbers of three bits a nibble, the highest first.
struct Nibbles<'a> {
    bytes: &'a [u8],
    taken: usize,
}

impl Nibbles<'_> {
    fn number(&mut self) -> Option<u32> {
        let mut value = 0u32;
        loop {
            let nibble = self.bytes.get(self.taken / 2)? >> (4 * (self.taken % 2)) & 15;
            self.taken += 1;
            value = value.checked_mul(8)? | u32::from(nibble & 7);
            if nibble < 8 {
                return Some(value);
            }
        }
    }

    fn bytes_taken(&self) -> usize {
        self.taken.div_ceil(2)
    }
}

/// The JIT's data begins with parts that ReadyToRun's lacks.
pub fn skip_jit_header(source: &impl Source, release: u32, mut at: u64) -> Option<u64> {
    if release >= 11 {
        return Some(at);
    }
    let flags = source.number(at, 1).filter(|flags| flags & !(HAS_PATCHPOINTS | HAS_RICH_INFO) == 0)?;
    at += 1;
    if flags & HAS_PATCHPOINTS != 0 {
        // A `PatchpointInfo` ends with four bytes for each local variable.
        let (size, count) = if release < 10 { (32, 8) } else { (40, 16) };
        at += size + 4 * u64::from(source.number(at + count, 4)?);
    }
    if flags & HAS_RICH_INFO != 0 {
        at += 4 + u64::from(source.number(at, 4)?);
    }
    Some(at)
}

/// In the order of the machine code.
pub fn read(source: &impl Source, release: u32, at: u64) -> Option<Vec<Bound>> {
    let bytes = source.some(at, 48);
    let mut header = Nibbles { bytes: &bytes, taken: 0 };
    // How many bytes after the header precede the map, and how many it has.
    let (skipped, length) = match header.number()? {
        0 if release >= 11 => {
            let [own, variables, original, _, _, _] = [(); 6].map(|()| header.number());
            if original? == 0 { (0, own?) } else { (own?.checked_add(variables?)?, original?) }
        }
        INSTRUMENTED => (header.number()?, header.number().filter(|_| header.number().is_some())?),
        length => header.number().map(|_variables| (0, length))?,
    };
    let start = at + header.bytes_taken() as u64 + u64::from(skipped);
    let bytes = source.exactly(start, Some(length).filter(|&length| length <= MAX_BYTES)? as usize)?;
    let entries = if release < 10 { of_nibbles(&bytes)? } else { of_bits(&bytes, if release == 10 { 2 } else { 3 })? };
    let mut native = 0u32;
    let bound = |(step, il): (u32, u32)| {
        native = native.saturating_add(step);
        Some((native, il.checked_sub(BIAS)?))
    };
    Some(entries.into_iter().filter_map(bound).collect())
}

/// Both forms must fill their bytes exactly, so one that we don't know gives no lines rather than wrong ones.
fn of_nibbles(bytes: &[u8]) -> Option<Vec<(u32, u32)>> {
    let mut nibbles = Nibbles { bytes, taken: 0 };
    let count = nibbles.number()?;
    let entry = |_| Some((nibbles.number()?, nibbles.number()?)).filter(|_| nibbles.number().is_some());
    let entries = (0..count).map(entry).collect();
    if nibbles.bytes_taken() == bytes.len() { entries } else { None }
}

fn of_bits(bytes: &[u8], flag_bits: usize) -> Option<Vec<(u32, u32)>> {
    let mut header = Nibbles { bytes, taken: 0 };
    let count = header.number()? as usize;
    let [step_bits, il_bits] =
        [(); 2].map(|()| header.number().filter(|&bits| bits < 32).map(|bits| bits as usize + 1));
    let (step_bits, il_bits) = (step_bits?, il_bits?);
    let (packed, width) = (&bytes[header.bytes_taken()..], flag_bits + step_bits + il_bits);
    let field = |start: usize, bits: usize| {
        (start..start + bits).rev().fold(0, |sum, bit| sum << 1 | u32::from(packed[bit / 8] >> (bit % 8) & 1))
    };
    let entry = |start| (field(start + flag_bits, step_bits), field(start + flag_bits + step_bits, il_bits));
    ((count * width).div_ceil(8) == packed.len()).then(|| (0..count).map(|nth| entry(nth * width)).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_methods_map_reads_the_same_in_the_forms_of_two_releases() {
        // As their JITs wrote it for `Thread.Sleep(20)`.
        let old = vec![0, 0x09, 0x00, 0x04, 0x21, 0x34, 0x92, 0x93, 0x22, 0x00, 0x02, 0];
        let new = vec![0, 0x07, 0x34, 0x03, 0x42, 0x48, 0xe3, 0xaa, 0, 0];
        for (release, bytes) in [(8, old), (10, new)] {
            let at = skip_jit_header(&bytes, release, 0).unwrap();
            assert_eq!(read(&bytes, release, at), Some(vec![(4, 0), (15, 7)]), "{release}");
            assert_eq!(read(&bytes, 18 - release, at), None);
        }
    }
}
