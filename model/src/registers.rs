//! The registers of the machine that this build is for.

#[cfg(not(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64"), target_endian = "little")))]
compile_error!("Sojourn builds only for Linux on x86-64 and arm64");

/// Otherwise it is x86-64.
pub const IS_ARM64: bool = cfg!(target_arch = "aarch64");

/// The general registers, in DWARF's numbering.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Registers(pub [u64; Self::COUNT]);

impl Default for Registers {
    fn default() -> Self {
        Self([0; Self::COUNT])
    }
}

impl Registers {
    pub const COUNT: usize = Self::PROGRAM_COUNTER + 1;
    pub const FRAME_POINTER: usize = if IS_ARM64 { 29 } else { 6 };
    pub const STACK_POINTER: usize = if IS_ARM64 { 31 } else { 7 };
    pub const PROGRAM_COUNTER: usize = if IS_ARM64 { 32 } else { 16 };
    /// Those of an address in user space, unless a program asks for higher ones.
    pub const ADDRESS_BITS: u32 = if IS_ARM64 { 48 } else { 47 };
    /// Where a call leaves its return address, if not on the stack.
    pub const LINK: Option<usize> = if IS_ARM64 { Some(30) } else { None };
    /// Those that a function must leave as it found them, besides the stack pointer.
    pub const CALLEE_SAVED: &[usize] =
        if IS_ARM64 { &[19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29] } else { &[3, 6, 12, 13, 14, 15] };

    /// A saved return address without the signature that arm64 may have put in its upper bits.
    #[inline]
    pub fn return_address(saved: u64) -> u64 {
        if IS_ARM64 { saved & ((1 << Self::ADDRESS_BITS) - 1) } else { saved }
    }
}
