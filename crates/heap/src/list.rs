//! Following a runtime's linked lists, whose ends cannot be trusted.

use tospace_protocol::Address;

use crate::HeapError;

/// No list or table of a runtime's is longer.
pub const MOST_LINKS: usize = 1 << 24;

/// The nodes from `first` on, until `next` gives null. `what` names the list if it has no end.
pub fn follow_list<E: Into<HeapError>>(
    what: &str,
    first: Address,
    mut next: impl FnMut(Address) -> Result<Address, E>,
) -> Result<Vec<Address>, HeapError> {
    let (mut nodes, mut node) = (Vec::new(), first);
    while !node.is_null() {
        // A cycle brings the list back to the node that it had half as many steps ago.
        if nodes.len() == MOST_LINKS || nodes.get(nodes.len() / 2) == Some(&node) {
            return Err(HeapError::Damaged { address: first, what: format!("{what} has no end") });
        }
        nodes.push(node);
        node = next(node).map_err(Into::into)?;
    }
    Ok(nodes)
}

/// The same for a list that may also end by coming back to `first`.
pub fn follow_ring<E: Into<HeapError>>(
    what: &str,
    first: Address,
    mut next: impl FnMut(Address) -> Result<Address, E>,
) -> Result<Vec<Address>, HeapError> {
    follow_list(what, first, |node| next(node).map(|next| if next == first { Address::NULL } else { next }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ring_ends_and_a_cycle_is_damage() {
        let around = |node: Address| Ok::<_, HeapError>(Address(node.0 % 3 + 1));
        assert_eq!(follow_ring("it", Address(1), around), Ok(vec![Address(1), Address(2), Address(3)]));
        assert!(follow_list("it", Address(1), around).is_err());
        let mut steps = 0;
        let looped = follow_ring("it", Address(1), |node| {
            steps += 1;
            Ok::<_, HeapError>(Address(if node.0 == 9 { 4 } else { node.0 + 1 }))
        });
        assert_eq!(looped, Err(HeapError::Damaged { address: Address(1), what: "it has no end".into() }));
        assert!(steps < 30);
    }
}
