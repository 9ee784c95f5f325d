//! The tables and heaps of ECMA-335, which assemblies and portable PDBs share. Only the rows that are asked for are read.

use super::bytes::{Source, little_endian, partition_point};
use Column::*;
use sojourn_model::text;

pub const MODULE: usize = 0;
pub const TYPE_DEF: usize = 2;
pub const METHOD_PTR: usize = 5;
pub const METHOD_DEF: usize = 6;
pub const NESTED_CLASS: usize = 0x29;
pub const GENERIC_PARAM: usize = 0x2a;
pub const DOCUMENT: usize = 0x30;
pub const METHOD_DEBUG_INFORMATION: usize = 0x31;

const MAX_HEADER_BYTES: usize = 512;
const MAX_NAME_BYTES: usize = 1024;
const MAX_BLOB_BYTES: u32 = 256 << 10;

#[derive(Clone, Copy)]
enum Column {
    Bytes(u8),
    Text,
    Guid,
    Blob,
    Row(u8),
    /// A row of one of these tables, with so many bits to say which.
    Coded(u8, &'static [u8]),
}

const TYPE: Column = Coded(2, &[2, 1, 0x1b]);
const METHOD: Column = Coded(1, &[6, 0xa]);
const IMPLEMENTATION: Column = Coded(2, &[0x26, 0x23, 0x27]);
const HAS_ATTRIBUTE: Column = Coded(
    5,
    &[6, 4, 1, 2, 8, 9, 0xa, 0, 0xe, 0x17, 0x14, 0x11, 0x1a, 0x1b, 0x20, 0x23, 0x26, 0x27, 0x28, 0x2a, 0x2c, 0x2b],
);

/// The columns of each table up to the last that we read. Fixed columns that we don't read are joined.
fn columns(table: usize) -> &'static [Column] {
    match table {
        MODULE => &[Bytes(2), Text, Guid, Guid, Guid],
        0x01 => &[Coded(2, &[0, 0x1a, 0x23, 1]), Text, Text],
        TYPE_DEF => &[Bytes(4), Text, Text, TYPE, Row(4), Row(6)],
        0x03 => &[Row(4)],
        0x04 | 0x17 => &[Bytes(2), Text, Blob],
        METHOD_PTR => &[Row(6)],
        METHOD_DEF => &[Bytes(8), Text, Blob, Row(8)],
        0x07 => &[Row(8)],
        0x08 => &[Bytes(4), Text],
        0x09 => &[Row(2), TYPE],
        0x0a => &[Coded(3, &[2, 1, 0x1a, 6, 0x1b]), Text, Blob],
        0x0b => &[Bytes(2), Coded(2, &[4, 8, 0x17]), Blob],
        0x0c => &[HAS_ATTRIBUTE, Coded(3, &[6, 0xa]), Blob],
        0x0d => &[Coded(1, &[4, 8]), Blob],
        0x0e => &[Bytes(2), Coded(2, &[2, 6, 0x20]), Blob],
        0x0f => &[Bytes(6), Row(2)],
        0x10 | 0x1d => &[Bytes(4), Row(4)],
        0x11 | 0x1b => &[Blob],
        0x12 => &[Row(2), Row(0x14)],
        0x13 => &[Row(0x14)],
        0x14 => &[Bytes(2), Text, TYPE],
        0x15 => &[Row(2), Row(0x17)],
        0x16 => &[Row(0x17)],
        0x18 => &[Bytes(2), Row(6), Coded(1, &[0x14, 0x17])],
        0x19 => &[Row(2), METHOD, METHOD],
        0x1a => &[Text],
        0x1c => &[Bytes(2), Coded(1, &[4, 6]), Text, Row(0x1a)],
        0x1e => &[Bytes(8)],
        0x1f | 0x21 => &[Bytes(4)],
        0x20 => &[Bytes(16), Blob, Text, Text],
        0x22 => &[Bytes(12)],
        0x23 => &[Bytes(12), Blob, Text, Text, Blob],
        0x24 => &[Bytes(4), Row(0x23)],
        0x25 => &[Bytes(12), Row(0x23)],
        0x26 => &[Bytes(4), Text, Blob],
        0x27 => &[Bytes(8), Text, Text, IMPLEMENTATION],
        0x28 => &[Bytes(8), Text, IMPLEMENTATION],
        NESTED_CLASS => &[Row(2), Row(2)],
        GENERIC_PARAM => &[Bytes(4), Coded(1, &[2, 6]), Text],
        DOCUMENT => &[Blob, Guid, Blob, Guid],
        METHOD_DEBUG_INFORMATION => &[Row(0x30), Blob],
        _ => &[],
    }
}

#[derive(Clone, Copy, Default)]
struct Stream {
    start: u64,
    length: u32,
}

pub struct Metadata<'a> {
    source: &'a dyn Source,
    strings: Stream,
    blobs: Stream,
    /// Only a PDB has it.
    identity: Stream,
    /// A bit for each heap whose indices have four bytes.
    wide_heaps: u8,
    rows: [u32; 64],
    tables: [u64; 64],
}

/// Takes a number of one, two or four bytes off the front. Also gives how many bits it has room for.
pub fn compressed(bytes: &mut &[u8]) -> Option<(u32, u32)> {
    let (length, bits) = *[(1, 7), (2, 14), (4, 29)].get(bytes.first()?.leading_ones() as usize)?;
    let value = bytes.split_off(..length)?.iter().fold(0, |sum, &byte| sum << 8 | u32::from(byte));
    Some((value & ((1 << bits) - 1), bits))
}

impl<'a> Metadata<'a> {
    pub fn at(source: &'a dyn Source, root: u64) -> Option<Self> {
        let header = source.some(root, MAX_HEADER_BYTES);
        let version_length = little_endian(header.strip_prefix(b"BSJB")?.get(8..12)?) as usize;
        let mut rest = header.get(16 + version_length..)?;
        let [mut strings, mut blobs, mut identity, mut tables] = [Stream::default(); 4];
        for _ in 0..little_endian(&rest.split_off(..4)?[2..]) {
            let (offset, length) = rest.split_off(..8)?.split_at(4);
            let stream = Stream { start: root + u64::from(little_endian(offset)), length: little_endian(length) };
            let name = text::until_nul(rest);
            match name {
                b"#Strings" => strings = stream,
                b"#Blob" => blobs = stream,
                b"#Pdb" => identity = stream,
                b"#~" | b"#-" => tables = stream,
                _ => {}
            }
            rest = rest.get((name.len() + 1).next_multiple_of(4)..)?;
        }

        let header = source.exactly(tables.start, 24).filter(|_| tables.length > 0)?;
        let (wide_heaps, present) = (header[6], crate::word(&header, 8));
        let counts = source.exactly(tables.start + 24, 4 * present.count_ones() as usize)?;
        let mut metadata = Self { source, strings, blobs, identity, wide_heaps, rows: [0; 64], tables: [0; 64] };
        for (table, count) in (0..64).filter(|table| present >> table & 1 == 1).zip(counts.chunks(4)) {
            metadata.rows[table] = Some(little_endian(count)).filter(|&count| count < 1 << 24)?;
        }
        // This bit announces four bytes more.
        let mut start = tables.start + 24 + counts.len() as u64 + if wide_heaps & 0x40 == 0 { 0 } else { 4 };
        for table in 0..64 {
            metadata.tables[table] = start;
            start += u64::from(metadata.rows[table]) * metadata.row_width(table) as u64;
        }
        (start <= tables.start + u64::from(tables.length)).then_some(metadata)
    }

    fn width(&self, column: Column) -> usize {
        let is_wide = match column {
            Bytes(count) => return count.into(),
            Text => self.wide_heaps & 1 != 0,
            Guid => self.wide_heaps & 2 != 0,
            Blob => self.wide_heaps & 4 != 0,
            Row(table) => self.rows[usize::from(table)] >= 1 << 16,
            Coded(bits, tables) => tables.iter().any(|&table| self.rows[usize::from(table)] >= 1 << (16 - bits)),
        };
        if is_wide { 4 } else { 2 }
    }

    fn row_width(&self, table: usize) -> usize {
        columns(table).iter().map(|&column| self.width(column)).sum()
    }

    pub fn count(&self, table: usize) -> u32 {
        self.rows[table]
    }

    /// The first `N` columns of a row. Rows count from 1.
    pub fn row<const N: usize>(&self, table: usize, row: u32) -> Option<[u32; N]> {
        let (index, width) = (row.checked_sub(1).filter(|&index| index < self.rows[table])?, self.row_width(table));
        let bytes = self.source.exactly(self.tables[table] + u64::from(index) * width as u64, width)?;
        let (mut rest, mut values) = (&bytes[..], [0; N]);
        for (value, &column) in values.iter_mut().zip(columns(table)) {
            *value = little_endian(rest.split_off(..self.width(column))?);
        }
        Some(values)
    }

    /// The rows that have `key` in a column by which their table is sorted.
    pub fn rows_with<const N: usize>(&self, table: usize, column: usize, key: u32) -> impl Iterator<Item = [u32; N]> {
        let before = partition_point(self.rows[table], |index| Some(self.row::<N>(table, index + 1)?[column] < key));
        let rows = before.into_iter().flat_map(|before| before + 1..);
        rows.map_while(move |row| self.row(table, row).filter(|row: &[u32; N]| row[column] == key))
    }

    pub fn string(&self, index: u32) -> Option<String> {
        let most = (self.strings.length.checked_sub(index)? as usize).min(MAX_NAME_BYTES);
        let bytes = self.source.some(self.strings.start + u64::from(index), most);
        (!bytes.is_empty()).then(|| String::from_utf8_lossy(text::until_nul(&bytes)).into())
    }

    pub fn blob(&self, index: u32) -> Option<Vec<u8>> {
        let start = self.blobs.start + u64::from(index);
        let prefix = self.source.some(start, (self.blobs.length.checked_sub(index)? as usize).min(4));
        let mut rest = &prefix[..];
        let (length, _) = compressed(&mut rest).filter(|&(length, _)| length <= MAX_BLOB_BYTES)?;
        self.source.exactly(start + (prefix.len() - rest.len()) as u64, length as usize)
    }

    /// What ties a PDB to one build of its assembly.
    pub fn pdb_id(&self) -> Option<Vec<u8>> {
        self.source.exactly(self.identity.start, 20).filter(|_| self.identity.length >= 20)
    }
}
