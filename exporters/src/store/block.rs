//! The files of the store: a run of records, each of one window or one summary, with a section for each type.

use crate::files::{Error, failed};
use serde::{Deserialize, Serialize};
use sojourn_model::TimeRange;
use std::os::unix::fs::FileExt;
use std::{fs::File, path::Path, path::PathBuf};

const MAX_HEADER_BYTES: usize = 1 << 20;
const MAX_SECTION_BYTES: usize = 64 << 20;
/// A header's length and its CRC-32 precede it.
const PREFIX_BYTES: usize = 8;

#[derive(Serialize, Deserialize)]
struct SectionHeader {
    name: String,
    /// In order, and apart from each other. A type may be absent from some of a summary's windows.
    covered: Vec<TimeRange>,
    length: u32,
    crc: u32,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Header {
    span: TimeRange,
    is_gzipped: bool,
    sections: Vec<SectionHeader>,
}

/// One record, as it is written.
pub(super) struct RecordBuilder {
    header: Header,
    bodies: Vec<u8>,
}

impl RecordBuilder {
    pub fn new(span: TimeRange, is_gzipped: bool) -> Self {
        Self { header: Header { span, is_gzipped, sections: Vec::new() }, bodies: Vec::new() }
    }

    pub fn add(&mut self, name: &str, covered: Vec<TimeRange>, body: Vec<u8>) {
        let body = if self.header.is_gzipped { crate::gzip(&body) } else { body };
        let (length, crc) = (body.len() as u32, crc32fast::hash(&body));
        self.header.sections.push(SectionHeader { name: name.into(), covered, length, crc });
        self.bodies.extend(body);
    }

    pub fn finish(self) -> Vec<u8> {
        let header = postcard::to_stdvec(&self.header).expect("all its lengths are known");
        [&(header.len() as u32).to_le_bytes()[..], &crc32fast::hash(&header).to_le_bytes(), &header, &self.bodies]
            .concat()
    }
}

/// Where one type's data of one record lies.
#[derive(Clone)]
pub(super) struct Section {
    pub name: String,
    pub covered: Vec<TimeRange>,
    pub length: u32,
    offset: u64,
    crc: u32,
    is_gzipped: bool,
}

/// What the headers of a file tell.
#[derive(Default)]
pub(super) struct Contents {
    pub spans: Vec<TimeRange>,
    pub sections: Vec<Section>,
    /// It goes on past its last whole record.
    pub is_torn: bool,
}

pub(super) struct BlockFile(File, PathBuf);

impl BlockFile {
    pub fn open(path: &Path) -> Result<Self, Error> {
        Ok(Self(File::open(path).map_err(failed("read", path))?, path.into()))
    }

    fn read(&self, offset: u64, length: usize, crc: Option<u32>) -> Option<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.0.read_exact_at(&mut bytes, offset).ok()?;
        crc.is_none_or(|crc| crc == crc32fast::hash(&bytes)).then_some(bytes)
    }

    fn header(&self, offset: u64) -> Option<(Header, u64)> {
        let prefix = self.read(offset, PREFIX_BYTES, None)?;
        let &[length, crc] = prefix.as_chunks().0 else { return None };
        let length = Some(u32::from_le_bytes(length) as usize).filter(|&length| length <= MAX_HEADER_BYTES)?;
        let bytes = self.read(offset + PREFIX_BYTES as u64, length, Some(u32::from_le_bytes(crc)))?;
        Some((postcard::from_bytes(&bytes).ok()?, offset + (PREFIX_BYTES + length) as u64))
    }

    pub fn contents(&self) -> Result<Contents, Error> {
        let (size, mut found, mut at) =
            (self.0.metadata().map_err(failed("read", &self.1))?.len(), Contents::default(), 0);
        while let Some((Header { span, is_gzipped, sections }, mut offset)) = self.header(at)
            && offset + sections.iter().map(|section| u64::from(section.length)).sum::<u64>() <= size
        {
            for SectionHeader { name, covered, length, crc } in sections {
                found.sections.push(Section { name, covered, length, offset, crc, is_gzipped });
                offset += u64::from(length);
            }
            found.spans.push(span);
            at = offset;
        }
        Ok(Contents { is_torn: at < size || at == 0, ..found })
    }

    pub fn body(&self, section: &Section) -> Result<Vec<u8>, Error> {
        let length = Some(section.length as usize).filter(|&length| length <= MAX_SECTION_BYTES);
        let bytes = length.and_then(|length| self.read(section.offset, length, Some(section.crc)));
        let plain = if section.is_gzipped { bytes.and_then(|it| crate::gunzip(&it, MAX_SECTION_BYTES)) } else { bytes };
        plain.ok_or_else(|| self.damage("its checksum is wrong"))
    }

    pub fn damage(&self, problem: &str) -> Error {
        Error::Unusable(self.1.clone(), problem.into())
    }
}
