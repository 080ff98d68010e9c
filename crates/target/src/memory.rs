//! Reading a target's bytes.

use tospace_protocol::{Error, ErrorKind};

use crate::Address;

/// Bytes that are not mapped, or that a core lacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("cannot read the target's memory at {address}: it is not mapped, or the core lacks it")]
pub struct ReadError {
    /// The first byte that could not be read. Those before it were.
    pub address: Address,
}

impl From<ReadError> for Error {
    fn from(error: ReadError) -> Self {
        Self::new(ErrorKind::Unreadable, error)
    }
}

/// The whole little-endian words in some bytes.
#[inline]
pub fn words_in(bytes: &[u8]) -> impl Iterator<Item = u64> {
    bytes.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word))
}

/// A source of target bytes. One read of a live process costs as much as copying 4 to 7 KB, so read in bulk.
pub trait Memory: Send + Sync {
    /// Fills all of `into`, or fails at the first byte that is not there.
    fn read(&self, address: Address, into: &mut [u8]) -> Result<(), ReadError>;

    /// Reads `width` bytes at each address into consecutive parts of `into`. Neighbours in a sorted list share a read.
    fn gather(&self, addresses: &[Address], width: usize, into: &mut [u8]) -> Result<(), ReadError> {
        addresses.iter().zip(into.chunks_exact_mut(width)).try_for_each(|(&address, part)| self.read(address, part))
    }

    /// The caller bounds `length`.
    fn bytes(&self, address: Address, length: usize) -> Result<Vec<u8>, ReadError> {
        let mut bytes = vec![0; length];
        self.read(address, &mut bytes)?;
        Ok(bytes)
    }

    /// As many of `length` bytes as are there, for a structure whose end is not known yet. The caller bounds `length`.
    fn bytes_up_to(&self, address: Address, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        if let Err(error) = self.read(address, &mut bytes) {
            bytes.truncate((error.address - address) as usize);
        }
        bytes
    }

    /// An unsigned little-endian integer of `width` bytes, at most 8.
    fn uint(&self, address: Address, width: usize) -> Result<u64, ReadError> {
        let mut bytes = [0; 8];
        self.read(address, &mut bytes[..width.min(8)])?;
        Ok(u64::from_le_bytes(bytes))
    }

    fn u8(&self, address: Address) -> Result<u8, ReadError> {
        Ok(self.uint(address, 1)? as u8)
    }

    fn u16(&self, address: Address) -> Result<u16, ReadError> {
        Ok(self.uint(address, 2)? as u16)
    }

    fn u32(&self, address: Address) -> Result<u32, ReadError> {
        Ok(self.uint(address, 4)? as u32)
    }

    fn u64(&self, address: Address) -> Result<u64, ReadError> {
        self.uint(address, 8)
    }

    fn pointer(&self, address: Address) -> Result<Address, ReadError> {
        self.u64(address).map(Address)
    }

    /// The word at each address, by [`Memory::gather`].
    fn words_at(&self, addresses: &[Address]) -> Result<Vec<u64>, ReadError> {
        let mut bytes = vec![0; addresses.len() * 8];
        self.gather(addresses, 8, &mut bytes)?;
        Ok(words_in(&bytes).collect())
    }

    /// Consecutive words. The caller bounds `count`.
    fn words(&self, address: Address, count: usize) -> Result<Vec<u64>, ReadError> {
        Ok(words_in(&self.bytes(address, count * 8)?).collect())
    }

    /// A NUL-terminated string, cut at `limit` bytes.
    fn c_string(&self, address: Address, limit: usize) -> Result<String, ReadError> {
        let mut bytes = vec![0; limit];
        let outcome = self.read(address, &mut bytes);
        let readable = outcome.map_or_else(|error| ((error.address - address) as usize).min(limit), |()| limit);
        let length = match bytes[..readable].iter().position(|&byte| byte == 0) {
            Some(length) => length,
            None => outcome.map(|()| limit)?,
        };
        Ok(String::from_utf8_lossy(&bytes[..length]).into_owned())
    }
}
