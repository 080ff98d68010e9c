//! Many small reads in few system calls.

use std::ops::Range;

use nix::sys::uio::RemoteIoVec;

use super::Process;
use crate::{Address, Memory, ReadError};

/// A gap that is cheaper to copy than to skip. It is less than a page, so no unmapped page can lie within one.
const GAP: usize = 2048;
/// The kernel's `UIO_MAXIOV`.
const SPANS: usize = 1024;
/// A batch should stay in the processor's cache.
const BATCH_BYTES: usize = 256 << 10;

/// The spans of one system call, and where each item lies in what they give.
#[derive(Default)]
struct Batch {
    spans: Vec<RemoteIoVec>,
    offsets: Vec<usize>,
    bytes: usize,
}

impl Batch {
    /// Takes as many of `addresses` as fit, and at least one.
    fn plan(&mut self, addresses: &[Address], width: usize) {
        self.spans.clear();
        self.offsets.clear();
        self.bytes = 0;
        for &Address(address) in addresses {
            let address = address as usize;
            let is_full = self.spans.len() == SPANS;
            match self.spans.last_mut() {
                _ if self.bytes >= BATCH_BYTES => break,
                Some(span) if address.checked_sub(span.base).is_some_and(|offset| offset <= span.len + GAP) => {
                    let (offset, start) = (address - span.base, self.bytes - span.len);
                    span.len = span.len.max(offset + width);
                    self.offsets.push(start + offset);
                    self.bytes = start + span.len;
                }
                _ if is_full => break,
                _ => {
                    self.spans.push(RemoteIoVec { base: address, len: width });
                    self.offsets.push(self.bytes);
                    self.bytes += width;
                }
            }
        }
    }

    fn items(&self, width: usize) -> impl Iterator<Item = Range<usize>> {
        self.offsets.iter().map(move |&offset| offset..offset + width)
    }
}

pub(super) fn gather(process: &Process, addresses: &[Address], width: usize, into: &mut [u8]) -> Result<(), ReadError> {
    if width == 0 {
        return Ok(());
    }
    let (mut batch, mut buffer) = (Batch::default(), Vec::new());
    let (mut rest, mut parts) = (addresses, into.chunks_exact_mut(width));
    while !rest.is_empty() {
        batch.plan(rest, width);
        let (now, later) = rest.split_at(batch.offsets.len());
        buffer.resize(buffer.len().max(batch.bytes), 0);
        let read = process.read_spans(&batch.spans, &mut buffer[..batch.bytes]).unwrap_or(0);
        for ((item, &address), part) in batch.items(width).zip(now).zip(&mut parts) {
            match buffer[..read].get(item) {
                Some(bytes) => part.copy_from_slice(bytes),
                None => process.read(address, part)?,
            }
        }
        rest = later;
    }
    Ok(())
}
