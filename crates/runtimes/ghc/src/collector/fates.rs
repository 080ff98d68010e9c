//! What a collection does with a closure, from its header and the descriptor of its block.

use tospace_heap::{Fate, Generation, HeapError};
use tospace_target::{Address, Memory};

use super::compaction::{Marked, Plan};
use crate::layout::rts::{bdescr, compact, forwardee};
use crate::program::Program;
use crate::program::state::Descriptor;

/// While the collector is copying.
pub fn so_far(memory: &dyn Memory, addresses: &[Address]) -> Result<Vec<Fate>, HeapError> {
    let fate = |header| forwardee(header).map_or(Fate::Undecided, Fate::Moved);
    Ok(memory.words_at(addresses)?.into_iter().map(fate).collect())
}

/// Once it has traced the heap. An indirection that it bypasses, and a small `Int` or `Char` for which it takes a static
/// one, get no copy, and so are dead. There is a `plan` if it goes on to compact.
pub fn at_last(program: &Program, addresses: &[Address], plan: Option<&Plan>) -> Result<Vec<Fate>, HeapError> {
    let (memory, mut fates) = (program.memory(), so_far(program.memory(), addresses)?);
    let mut rest = &mut fates[..];
    for (addresses, descriptor) in by_block(memory, addresses)? {
        let fates = rest.split_off_mut(..addresses.len()).expect("each address has a fate");
        let stays = |is_live| if is_live { Fate::Stays } else { Fate::Dead };
        if descriptor.has(bdescr::COMPACT) {
            fates.fill(stays(region_of(memory, descriptor)?.has(bdescr::EVACUATED)));
        } else if descriptor.has(bdescr::EVACUATED | bdescr::LARGE) {
            fates.fill(stays(descriptor.has(bdescr::EVACUATED)));
        } else if descriptor.has(bdescr::MARKED) {
            let (marked, moves) = (Marked::read(memory, &descriptor)?, plan.map(|it| it.moves(program, &descriptor)));
            let moves = moves.transpose()?;
            for (fate, address) in fates.iter_mut().zip(addresses) {
                *fate = match &moves {
                    Some(moves) => moves.get(address).map_or(Fate::Dead, |&to| Fate::WillMove(to)),
                    None => stays(marked.contains(*address)),
                };
            }
        }
    }
    Ok(fates)
}

/// A compact region counts as young, since only its first block knows better.
pub fn generations(memory: &dyn Memory, addresses: &[Address]) -> Result<Vec<Generation>, HeapError> {
    let of_block = |(addresses, descriptor): (&[Address], Descriptor)| {
        let number = if descriptor.has(bdescr::COMPACT) { 0 } else { descriptor.generation.min(7) };
        std::iter::repeat_n(Generation(number as u8), addresses.len())
    };
    Ok(by_block(memory, addresses)?.into_iter().flat_map(of_block).collect())
}

/// The runs of sorted addresses that share a block.
fn by_block<'a>(memory: &dyn Memory, addresses: &'a [Address]) -> Result<Vec<(&'a [Address], Descriptor)>, HeapError> {
    let runs = addresses.chunk_by(|&one, &next| Descriptor::place(one) == Descriptor::place(next));
    let places = Vec::from_iter(runs.clone().map(|run| Descriptor::place(run[0])));
    let mut bytes = vec![0; places.len() * bdescr::SIZE as usize];
    memory.gather(&places, bdescr::SIZE as usize, &mut bytes)?;
    Ok(runs.zip(bytes.chunks_exact(bdescr::SIZE as usize).map(Descriptor::parse)).collect())
}

/// The descriptor by which a whole compact region lives or dies.
fn region_of(memory: &dyn Memory, block: Descriptor) -> Result<Descriptor, HeapError> {
    let group = if block.blocks == 0 { Descriptor::read(memory, block.link)? } else { block };
    Descriptor::read(memory, Descriptor::place(memory.pointer(group.start + compact::OWNER)?))
}
