//! The runtime's lists and tables, whose ends cannot be trusted.

use tospace_heap::{HeapError, MOST_LINKS, follow_ring};
use tospace_target::{Address, PageCache, ReadError};

use super::block::WORD;

pub trait Lists {
    /// The pointers at `table`, up to a null one.
    fn table(&mut self, table: Address) -> Result<Vec<Address>, HeapError>;

    /// The nodes of a linked list or ring, each of which has its link at `next`.
    fn list(&mut self, first: Address, next: u64) -> Result<Vec<Address>, HeapError>;
}

impl Lists for PageCache<'_> {
    fn table(&mut self, table: Address) -> Result<Vec<Address>, HeapError> {
        let mut items = Vec::new();
        while items.len() < MOST_LINKS {
            match self.pointer(table + items.len() as u64 * WORD)? {
                Address::NULL => return Ok(items),
                item => items.push(item),
            }
        }
        Err(endless(table))
    }

    fn list(&mut self, first: Address, next: u64) -> Result<Vec<Address>, HeapError> {
        follow(first, |node| self.pointer(node + next))
    }
}

/// The nodes from `first` on, until `next` gives null or `first` again.
pub fn follow(
    first: Address,
    next: impl FnMut(Address) -> Result<Address, ReadError>,
) -> Result<Vec<Address>, HeapError> {
    follow_ring("a list of the OCaml runtime", first, next)
}

pub fn endless(address: Address) -> HeapError {
    HeapError::Damaged { address, what: "a list of the OCaml runtime has no end".into() }
}
