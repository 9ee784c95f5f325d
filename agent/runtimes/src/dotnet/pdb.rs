//! The lines of a method's IL, from a portable PDB.

use super::metadata::{DOCUMENT, METHOD_DEBUG_INFORMATION, Metadata, compressed};
use sojourn_model::text;
use std::sync::Arc;

const MAX_PATH_PARTS: usize = 64;
/// Of one method. Razor and `#line` make several.
const MAX_DOCUMENTS: usize = 32;

/// A statement.
pub struct Point {
    pub il_offset: u32,
    pub file: Arc<str>,
    pub line: u32,
}

fn unsigned(bytes: &mut &[u8]) -> Option<u32> {
    compressed(bytes).map(|(value, _)| value)
}

/// The sign is in the lowest bit.
fn signed(bytes: &mut &[u8]) -> Option<i32> {
    compressed(bytes).map(|(value, bits)| (value >> 1) as i32 - ((value as i32 & 1) << (bits - 1)))
}

/// A path is stored as its separator, and the indices of its parts.
fn path(pdb: &Metadata<'_>, document: u32) -> Option<Arc<str>> {
    let [name] = pdb.row(DOCUMENT, document)?;
    let blob = pdb.blob(name)?;
    let (separator, mut rest) = blob.split_at_checked(1)?;
    let indices = std::iter::from_fn(|| unsigned(&mut rest)).take(MAX_PATH_PARTS);
    let parts = indices.map(|index| pdb.blob(index).filter(|part| part.len() <= text::MAX_NAME));
    Some(text::clean(&parts.collect::<Option<Vec<_>>>()?.join(text::until_nul(separator)), text::MAX_NAME))
}

/// In the order of the IL, and without the hidden ones, which stand for code that the compiler made up.
pub fn points(pdb: &Metadata<'_>, method: u32) -> Option<Vec<Point>> {
    let [document, blob] = pdb.row(METHOD_DEBUG_INFORMATION, method)?;
    let blob = pdb.blob(blob)?;
    let (mut rest, mut paths) = (&blob[..], Vec::<(u32, Arc<str>)>::new());
    let mut path_of = |document| {
        if !paths.iter().any(|known| known.0 == document) && paths.len() < MAX_DOCUMENTS {
            paths.push((document, path(pdb, document)?));
        }
        paths.iter().find(|known| known.0 == document).map(|known| known.1.clone())
    };
    let _signature_of_locals = unsigned(&mut rest)?;
    let mut file = path_of(if document == 0 { unsigned(&mut rest)? } else { document })?;
    let (mut points, mut last_offset) = (Vec::<Point>::new(), None::<u32>);
    while !rest.is_empty() {
        let step = unsigned(&mut rest)?;
        if step == 0 && last_offset.is_some() {
            file = path_of(unsigned(&mut rest)?)?;
            continue;
        }
        let il_offset = *last_offset.insert(last_offset.unwrap_or(0).checked_add(step)?);
        // Signed or not, the count of columns is only compared with zero.
        if [unsigned(&mut rest)?, unsigned(&mut rest)?] != [0, 0] {
            let line = match points.last() {
                Some(last) => last.line.checked_add_signed(signed(&mut rest)?)?,
                None => unsigned(&mut rest)?,
            };
            let _column = unsigned(&mut rest)?;
            points.push(Point { il_offset, file: file.clone(), line });
        }
    }
    Some(points)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn signed_numbers_read_as_in_the_examples_of_ecma_335() {
        let mut bytes = &[0x06, 0x7b, 0x80, 0x80, 0x01, 0x80, 0x01, 0xc0, 0, 0x40, 0, 0xc0, 0, 0, 1][..];
        let numbers = Vec::from_iter(std::iter::from_fn(|| signed(&mut bytes)));
        assert_eq!(numbers, [3, -3, 64, -64, -8192, 8192, -268_435_456]);
    }
}
