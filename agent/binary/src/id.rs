//! The key under which all that is learned of a binary is cached.

/// Equal for the same bytes in the same file. A build id alone won't do, as anyone can copy one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BinaryId(pub(crate) u64);

impl From<BinaryId> for u64 {
    fn from(BinaryId(hash): BinaryId) -> Self {
        hash
    }
}
