//! One function's entry in `.eh_frame` or `.debug_frame`, and the rules in it.

use gimli::{BaseAddresses, CfaRule, DebugFrame, EhFrame, EndianSlice, LittleEndian, RegisterRule, UnwindSection};
use gimli::{CommonInformationEntry, FrameDescriptionEntry, UnwindContext, UnwindExpression, UnwindTableRow, Vendor};
use sojourn_machine::rule::{PC, Recovery, Rule, Value, from_i386};
use sojourn_model::{IS_ARM64, Registers};
use std::ops::Range;

pub(crate) type Bytes<'a> = EndianSlice<'a, LittleEndian>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Form {
    EhFrame,
    DebugFrame,
}

/// A function's FDE behind its CIE: a tiny section of its own.
pub(crate) struct Entry {
    form: Form,
    is_32_bit: bool,
    bytes: Vec<u8>,
    fde_offset: usize,
    /// Where `bytes` would have to begin for the FDE to lie at its true address.
    base: u64,
}

/// Evaluates `$body` with `$section` as gimli's type for the entry's form.
macro_rules! with_section {
    ($entry:expr, $section:ident => $body:expr) => {
        match $entry.form {
            Form::EhFrame => with_section!(EhFrame, $entry, $section, $body),
            Form::DebugFrame => with_section!(DebugFrame, $entry, $section, $body),
        }
    };
    ($type:ident, $entry:expr, $section:ident, $body:expr) => {{
        let mut $section = $type::new(&$entry.bytes, LittleEndian);
        $section.set_address_size(if $entry.is_32_bit { 4 } else { 8 });
        $section.set_vendor(if IS_ARM64 { Vendor::AArch64 } else { Vendor::Default });
        $body
    }};
}

impl Entry {
    pub fn new(form: Form, is_32_bit: bool, cie: &[u8], fde: &[u8], fde_address: u64) -> Option<Self> {
        let (fde_offset, mut bytes) = (cie.len(), [cie, fde].concat());
        // This field leads to the CIE: by the distance back to it, or by its offset.
        let pointer = if form == Form::EhFrame { u32::try_from(fde_offset + 4).ok()? } else { 0 };
        bytes.get_mut(fde_offset + 4..fde_offset + 8)?.copy_from_slice(&pointer.to_le_bytes());
        Some(Self { form, is_32_bit, bytes, fde_offset, base: fde_address.wrapping_sub(fde_offset as u64) })
    }

    pub fn weight(&self) -> usize {
        size_of::<Self>() + self.bytes.len()
    }

    fn bases(&self) -> BaseAddresses {
        BaseAddresses::default().set_eh_frame(self.base)
    }

    fn parse(&self) -> Option<FrameDescriptionEntry<Bytes<'_>>> {
        let (bases, at) = (self.bases(), self.fde_offset);
        with_section!(self, section => section.fde_from_offset(&bases, at.into(), UnwindSection::cie_from_offset)).ok()
    }

    /// The addresses that it covers.
    pub fn range(&self) -> Option<Range<u64>> {
        self.parse().map(|fde| fde.initial_address()..fde.end_address())
    }

    pub fn rule(&self, address: u64) -> Rule {
        let decode = || {
            let (fde, bases, mut context) = (self.parse()?, self.bases(), UnwindContext::new());
            let row =
                with_section!(self, section => fde.unwind_info_for_address(&section, &bases, &mut context, address));
            self.convert(row.ok()?, fde.cie())
        };
        decode().unwrap_or_default()
    }

    fn convert(&self, row: &UnwindTableRow<usize>, cie: &CommonInformationEntry<Bytes<'_>>) -> Option<Rule> {
        let expression = |at: &UnwindExpression<usize>| {
            Some(Value::Expression(self.bytes.get(at.offset..)?.get(..at.length)?.into()))
        };
        let number = |register: &gimli::Register| if self.is_32_bit { from_i386(register.0) } else { Some(register.0) };
        let frame_address = match row.cfa() {
            CfaRule::RegisterAndOffset { register, offset } => Value::Register(number(register)?, *offset),
            CfaRule::Expression(at) => expression(at)?,
        };
        let tracked = row.registers().filter_map(|(register, rule)| Some((number(register)?, rule)));
        let tracked = tracked.filter(|(register, _)| usize::from(*register) < Registers::COUNT);
        let registers = tracked.map(|(register, rule)| {
            let recovery = match rule {
                RegisterRule::Undefined => Recovery::Undefined,
                RegisterRule::SameValue => Recovery::Unchanged,
                RegisterRule::Offset(offset) => Recovery::SavedAt(Value::Frame(*offset)),
                RegisterRule::ValOffset(offset) => Recovery::Is(Value::Frame(*offset)),
                RegisterRule::Register(other) => Recovery::Is(Value::Register(number(other)?, 0)),
                RegisterRule::Expression(at) => Recovery::SavedAt(expression(at)?),
                RegisterRule::ValExpression(at) => Recovery::Is(expression(at)?),
                _ => return None,
            };
            Some((register as u8, recovery))
        });
        let (registers, frame_address) = (registers.collect::<Option<Box<[_]>>>()?, Some(frame_address));
        let (is_signal_frame, column) = (cie.is_signal_trampoline(), usize::from(cie.return_address_register().0));
        if IS_ARM64 && column < PC {
            let saved = registers.into_iter().map(|(register, recovery)| (register.into(), recovery));
            return Some(if is_signal_frame {
                Rule::signal_return()
            } else {
                Rule::linked(frame_address, saved, column)
            });
        }
        Some(Rule { frame_address, registers, is_signal_frame, looks_ahead: false })
    }
}
