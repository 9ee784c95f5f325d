//! An assembly's PE image, as it lies in the process. So a deleted file, a bundle and an array of bytes all serve.

use super::bytes::{Source, little_endian};
use super::metadata::Metadata;
use object::pe::{self, ImageCor20Header, ImageDataDirectory, ImageDebugDirectory, ImageDosHeader};
use object::read::pe::{ImageNtHeaders, optional_header_magic};
use object::{LittleEndian as LE, pod};
use sojourn_model::text;
use std::io::Read;

const MAX_HEADER_BYTES: usize = 2048;
const MAX_DEBUG_BYTES: u32 = 1024;
/// An embedded PDB must be unpacked whole.
const MAX_EMBEDDED_BYTES: u32 = 4 << 20;

const EMBEDDED_PDB: pe::DebugType = pe::DebugType(17);

pub struct Image<'a> {
    source: &'a dyn Source,
    base: u64,
    /// Empty if the image is mapped, and not laid out as its file is.
    sections: Vec<pe::ImageSectionHeader>,
    debug: Option<ImageDataDirectory>,
}

/// What an image says of its PDB.
pub struct PdbLink {
    pub id: Vec<u8>,
    pub file_name: Vec<u8>,
    /// Where its embedded copy lies, and its length.
    embedded: Option<(u64, u32)>,
}

type Headers = (Vec<pe::ImageSectionHeader>, ImageDataDirectory, Option<ImageDataDirectory>);

fn headers<Pe: ImageNtHeaders>(bytes: &[u8]) -> Option<Headers> {
    let mut offset = ImageDosHeader::parse(bytes).ok()?.nt_headers_offset().into();
    let (headers, directories) = Pe::parse(bytes, &mut offset).ok()?;
    let sections = headers.sections(bytes, offset).ok()?.iter().copied().collect();
    let directory = |index| directories.get(index).copied();
    Some((sections, directory(pe::IMAGE_DIRECTORY_ENTRY_COM_DESCRIPTOR)?, directory(pe::IMAGE_DIRECTORY_ENTRY_DEBUG)))
}

impl<'a> Image<'a> {
    pub fn at(source: &'a dyn Source, base: u64) -> Option<(Self, Metadata<'a>)> {
        let bytes = source.some(base, MAX_HEADER_BYTES);
        let (sections, cli, debug) = match optional_header_magic(&bytes[..]).ok()? {
            pe::IMAGE_NT_OPTIONAL_HDR32_MAGIC => headers::<pe::ImageNtHeaders32>(&bytes)?,
            _ => headers::<pe::ImageNtHeaders64>(&bytes)?,
        };
        // The runtime maps an image with machine code, and may leave one without as it is in its file.
        [Vec::new(), sections].into_iter().find_map(|sections| {
            let image = Self { source, base, sections, debug };
            let bytes = source.exactly(image.address(cli.virtual_address.get(LE))?, size_of::<ImageCor20Header>())?;
            let (header, _) = pod::from_bytes::<ImageCor20Header>(&bytes).ok()?;
            let root = image.address(header.meta_data.virtual_address.get(LE))?;
            Some((image, (header.cb.get(LE) as usize == bytes.len()).then(|| Metadata::at(source, root))??))
        })
    }

    fn address(&self, relative: u32) -> Option<u64> {
        let in_file = self.sections.iter().find_map(|section| section.pe_file_range_at(relative));
        Some(self.base + u64::from(if self.sections.is_empty() { relative } else { in_file?.0 }))
    }

    pub fn pdb_link(&self) -> Option<PdbLink> {
        let (start, length) = self.debug?.address_range();
        let bytes = self.source.some(self.address(start)?, length.min(MAX_DEBUG_BYTES) as usize);
        let count = bytes.len() / size_of::<ImageDebugDirectory>();
        let (entries, _) = pod::slice_from_bytes::<ImageDebugDirectory>(&bytes, count).ok()?;
        let data =
            |it: &ImageDebugDirectory| Some((self.address(it.address_of_raw_data.get(LE))?, it.size_of_data.get(LE)));
        // This version marks a portable PDB. A ReadyToRun image has another entry, for its machine code.
        let link = entries
            .iter()
            .find(|it| it.typ.get(LE) == pe::IMAGE_DEBUG_TYPE_CODEVIEW && it.minor_version.get(LE) == 0x504d)?;
        let record = data(link).map(|(at, length)| self.source.some(at, length.min(MAX_DEBUG_BYTES) as usize))?;
        let (guid, path) = (record.strip_prefix(b"RSDS")?.get(..16)?, text::until_nul(record.get(24..)?));
        Some(PdbLink {
            id: [guid, &link.time_date_stamp.get(LE).to_le_bytes()].concat(),
            file_name: path.rsplit(|byte| b"/\\".contains(byte)).next()?.to_vec(),
            embedded: entries.iter().find(|it| it.typ.get(LE) == EMBEDDED_PDB).and_then(data),
        })
    }
}

impl PdbLink {
    pub fn is_embedded(&self) -> bool {
        self.embedded.is_some()
    }

    pub fn unpack(&self, source: &dyn Source) -> Option<Vec<u8>> {
        let (at, length) = self.embedded.filter(|&(_, length)| length <= MAX_EMBEDDED_BYTES)?;
        let size = Some(little_endian(source.exactly(at, 8)?.strip_prefix(b"MPDB")?));
        let mut bytes = vec![0; size.filter(|&size| size <= MAX_EMBEDDED_BYTES)? as usize];
        let packed = source.exactly(at + 8, length.checked_sub(8)? as usize)?;
        flate2::bufread::DeflateDecoder::new(&packed[..]).read_exact(&mut bytes).ok().map(|()| bytes)
    }
}
