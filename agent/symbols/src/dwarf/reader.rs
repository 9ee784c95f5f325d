//! Lets gimli read a section a page at a time, and stops it when time or fuel runs out.
//!
//! All that gimli builds comes from what it reads. So fuel bounds its memory, as the deadline bounds its loops.

use gimli::{Error, LittleEndian, ReaderOffsetId, Result};
use sojourn_binary::Pages;
use std::{borrow::Cow, cell::Cell, rc::Rc, time::Instant};

/// The longest string.
const MAX_SLICE: usize = 64 << 10;
const READS_BETWEEN_CLOCKS: u64 = 1 << 14;

#[derive(Debug)]
pub(super) struct Allowance {
    due: Instant,
    reads: Cell<u64>,
    /// No read is allowed past this many.
    most: Cell<u64>,
    is_late: Cell<bool>,
}

impl Allowance {
    pub fn until(due: Instant) -> Rc<Self> {
        Rc::new(Self { due, reads: Cell::new(0), most: Cell::new(u64::MAX), is_late: Cell::new(false) })
    }

    pub fn is_late(&self) -> bool {
        self.is_late.get()
    }

    /// Runs `work`, whose reads fail after `reads` of them.
    pub fn with_fuel<T>(&self, reads: u64, work: impl FnOnce() -> T) -> T {
        let before = self.most.replace(self.reads.get() + reads);
        let result = work();
        self.most.set(before);
        result
    }

    #[cold]
    fn look_at_clock(&self) {
        self.is_late.set(Instant::now() > self.due);
    }

    #[inline(always)]
    fn spend(&self) -> bool {
        let reads = self.reads.get() + 1;
        self.reads.set(reads);
        if reads.is_multiple_of(READS_BETWEEN_CLOCKS) {
            self.look_at_clock();
        }
        reads <= self.most.get() && !self.is_late()
    }
}

#[derive(Debug)]
struct Source {
    pages: Pages,
    allowance: Rc<Allowance>,
}

#[derive(Clone, Debug)]
pub(super) struct Reader {
    source: Rc<Source>,
    at: usize,
    end: usize,
    /// The page that it last read, and that page's number.
    page: Option<(Rc<[u8]>, usize)>,
}

const PAGE: usize = Pages::PAGE as usize;

impl Reader {
    pub fn new(pages: Pages, allowance: &Rc<Allowance>) -> Self {
        Self {
            end: pages.size() as usize,
            source: Rc::new(Source { pages, allowance: allowance.clone() }),
            at: 0,
            page: None,
        }
    }

    fn ended(&self) -> Error {
        Error::UnexpectedEof(ReaderOffsetId(self.at as u64))
    }

    fn need(&self, length: usize) -> Result<()> {
        if length <= self.end - self.at { Ok(()) } else { Err(self.ended()) }
    }

    #[cold]
    fn turn_page(&mut self) -> Option<()> {
        self.page = Some((self.source.pages.page(self.at as u64)?, self.at / PAGE));
        Some(())
    }

    /// From here to the page's end. Most of the time in DWARF goes to this, a byte at a time.
    #[inline(always)]
    fn rest_of_page(&mut self) -> Option<&[u8]> {
        if self.page.as_ref().is_none_or(|(_, number)| *number != self.at / PAGE) {
            self.turn_page()?;
        }
        self.page.as_ref()?.0.get(self.at % PAGE..).filter(|rest| !rest.is_empty() && self.source.allowance.spend())
    }

    #[cold]
    fn read_across_pages(&mut self, mut buffer: &mut [u8]) -> Result<()> {
        while !buffer.is_empty() {
            let Some(rest) = self.rest_of_page() else { return Err(self.ended()) };
            let (part, unfilled) = buffer.split_at_mut(rest.len().min(buffer.len()));
            part.copy_from_slice(&rest[..part.len()]);
            self.at += part.len();
            buffer = unfilled;
        }
        Ok(())
    }
}

impl gimli::Reader for Reader {
    type Endian = LittleEndian;
    type Offset = usize;

    fn endian(&self) -> LittleEndian {
        LittleEndian
    }

    fn len(&self) -> usize {
        self.end - self.at
    }

    fn empty(&mut self) {
        self.at = self.end;
    }

    fn truncate(&mut self, length: usize) -> Result<()> {
        self.need(length).map(|()| self.end = self.at + length)
    }

    fn offset_from(&self, base: &Self) -> usize {
        self.at.wrapping_sub(base.at)
    }

    fn offset_id(&self) -> ReaderOffsetId {
        ReaderOffsetId(self.at as u64)
    }

    fn lookup_offset_id(&self, _: ReaderOffsetId) -> Option<usize> {
        None
    }

    fn find(&self, byte: u8) -> Result<usize> {
        let mut ahead = self.clone();
        while ahead.at - self.at < self.len().min(MAX_SLICE) {
            let passed = ahead.at - self.at;
            let rest = ahead.rest_of_page().ok_or(self.ended())?;
            match rest.iter().position(|&it| it == byte) {
                Some(at) => return self.need(passed + at + 1).map(|()| passed + at),
                None => ahead.at += rest.len(),
            }
        }
        Err(self.ended())
    }

    fn skip(&mut self, length: usize) -> Result<()> {
        self.need(length).map(|()| self.at += length)
    }

    fn split(&mut self, length: usize) -> Result<Self> {
        let mut head = self.clone();
        head.truncate(length)?;
        self.skip(length).map(|()| head)
    }

    fn to_slice(&self) -> Result<Cow<'_, [u8]>> {
        let mut bytes = vec![0; Some(self.len()).filter(|&length| length <= MAX_SLICE).ok_or(self.ended())?];
        self.clone().read_slice(&mut bytes).map(|()| bytes.into())
    }

    fn to_string(&self) -> Result<Cow<'_, str>> {
        String::from_utf8(self.to_slice()?.into_owned()).map(Cow::Owned).map_err(|_| Error::BadUtf8)
    }

    fn to_string_lossy(&self) -> Result<Cow<'_, str>> {
        Ok(String::from_utf8_lossy(&self.to_slice()?).into_owned().into())
    }

    /// Inlined, so that a number's few bytes take no call to copy.
    #[inline(always)]
    fn read_slice(&mut self, buffer: &mut [u8]) -> Result<()> {
        self.need(buffer.len())?;
        let Some(bytes) = self.rest_of_page().and_then(|rest| rest.get(..buffer.len())) else {
            return self.read_across_pages(buffer);
        };
        buffer.copy_from_slice(bytes);
        self.at += buffer.len();
        Ok(())
    }

    #[inline(always)]
    fn read_u8(&mut self) -> Result<u8> {
        self.need(1)?;
        let Some(&[byte, ..]) = self.rest_of_page() else { return Err(self.ended()) };
        self.at += 1;
        Ok(byte)
    }
}
