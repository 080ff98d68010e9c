//! The limits past which a request is refused at once.

/// Bytes in the body of one frame sent to the server.
pub const FRAME_BYTES: usize = 64 << 20;
/// Arrays and objects within each other in one frame.
pub const NESTING: usize = 128;
/// Bytes in one `memory.read`.
pub const READ_BYTES: u64 = 16 << 20;
/// Handles in one session.
pub const HANDLES: usize = 4_000_000;
/// Fields or elements in one `object.read`.
pub const FIELDS: u64 = 100_000;
/// Addresses kept in one object's history.
pub const HISTORY: usize = 16;
/// Findings in one `heap.verify`.
pub const FINDINGS: usize = 1000;
/// Words listed in one `heap.holders`.
pub const HOLDERS: usize = 100_000;
/// Bytes that a compressed core may expand to.
pub const DECOMPRESSED_CORE_BYTES: u64 = 128 << 30;
/// Segments in one core.
pub const CORE_SEGMENTS: usize = 8_000_000;
/// Bytes in a saved baseline.
pub const BASELINE_BYTES: u64 = 1 << 30;
/// Bytes in a saved histogram.
pub const HISTOGRAM_BYTES: u64 = 256 << 20;
