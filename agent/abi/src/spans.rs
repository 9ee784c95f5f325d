//! How the programs find a thread's active span.

shared! {
    /// Where the thread-local symbol lies: at a distance from the thread pointer, or in a module's block, which a table
    /// of that C library's leads to. Both have the table's address at the same place.
    const SPAN_TLS_FIXED: u32 = 1;
    const SPAN_TLS_GLIBC: u32 = 2;
    const SPAN_TLS_MUSL: u32 = 3;

    /// The forms of Go's labels, and how much of each is read.
    const SPAN_GO_MAP: u32 = 1;
    const SPAN_GO_LIST: u32 = 2;
    const SPAN_MAX_LABELS: u64 = 32;
    const SPAN_MAX_BUCKET_POWER: u64 = 2;
    const SPAN_MAX_BUCKETS: u64 = 8;
    const SPAN_BUCKET_BYTES: u64 = 272;
    /// A lesser byte marks an empty slot.
    const SPAN_LEAST_HASH: u8 = 5;

    /// The forms of the ids that were found.
    const SPAN_IN_BYTES: u32 = 1;
    const SPAN_IN_HEX: u32 = 2;
    const SPAN_UNREADABLE: u32 = 3;

    ---

    /// A form of 0 means that the process lacks that source.
    struct SpanRecipe {
        /// It is void for a program that began later.
        made_ns: u64,
        tls_form: u32,
        go_form: u32,
        tls_module: u64,
        tls_offset: u64,
        /// Within a goroutine's `g`.
        go_labels: u64,
    }

    /// The form is 0 outside any span.
    struct SpanIds {
        form: u32,
        /// Only the thread context has the trace's flags.
        is_sampled: u32,
        trace: [u64; 4],
        span: [u64; 2],
    }
}

impl Default for SpanRecipe {
    fn default() -> Self {
        bytemuck::Zeroable::zeroed()
    }
}

impl PartialEq for SpanRecipe {
    fn eq(&self, other: &Self) -> bool {
        bytemuck::bytes_of(self) == bytemuck::bytes_of(other)
    }
}
