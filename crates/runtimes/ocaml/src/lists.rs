//! The runtime's lists and tables, whose ends cannot be trusted.

use tospace_heap::HeapError;
use tospace_target::{Address, PageCache, ReadError};

use super::block::WORD;

/// No list of the runtime's is longer, so one that is has a loop in it.
pub const MOST_LINKS: usize = 1 << 24;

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
    mut next: impl FnMut(Address) -> Result<Address, ReadError>,
) -> Result<Vec<Address>, HeapError> {
    let (mut nodes, mut node) = (Vec::new(), first);
    while !node.is_null() && (node != first || nodes.is_empty()) {
        // A loop brings the list back to the node that it had half as many steps ago.
        if nodes.len() == MOST_LINKS || nodes.get(nodes.len() / 2) == Some(&node) {
            return Err(endless(first));
        }
        nodes.push(node);
        node = next(node)?;
    }
    Ok(nodes)
}

pub fn endless(address: Address) -> HeapError {
    HeapError::Damaged { address, what: "a list of the OCaml runtime has no end".into() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ring_ends_and_a_loop_is_damage() {
        let ring = follow(Address(1), |node| Ok(Address(node.0 % 3 + 1)));
        assert_eq!(ring, Ok(vec![Address(1), Address(2), Address(3)]));
        let mut steps = 0;
        let looped = follow(Address(1), |node| {
            steps += 1;
            Ok(Address(if node.0 == 9 { 4 } else { node.0 + 1 }))
        });
        assert_eq!(looped, Err(endless(Address(1))));
        assert!(steps < 30);
    }
}
