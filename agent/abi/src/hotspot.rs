//! What the programs must know of HotSpot to copy a virtual thread's frames from the heap.
//!
//! The notes begin with the address of the `ContinuationEntry`. Each chunk that has frames follows, innermost first: its
//! length in words, and its words from the links of its first frame on. The last may be shorter than its length.

shared! {
    /// The forms of a reference on the heap.
    const HOTSPOT_PLAIN: u32 = 0;
    const HOTSPOT_COMPRESSED: u32 = 1;
    /// That of generational ZGC.
    const HOTSPOT_COLORED: u32 = 2;
    /// Where a `ContinuationEntry` has its `Continuation`.
    const HOTSPOT_ENTRY_CONTINUATION: u64 = 16;
    const HOTSPOT_MAX_CHUNKS: usize = 8;

    ---

    /// How references are decoded, and the offset of each field in the structure that its name begins with.
    struct HotSpot {
        heap_base: u64,
        heap_shift: u32,
        references: u32,
        thread_stack_base: u32,
        thread_stack_size: u32,
        thread_entry: u32,
        continuation_tail: u32,
        chunk_parent: u32,
        chunk_sp: u32,
        /// The frames end at this index, less the count in `chunk_arguments` unless that is 0.
        chunk_end: u32,
        chunk_arguments: u32,
        chunk_stack: u32,
        unused: u32,
    }
}
