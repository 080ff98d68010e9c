//! Haskell's threads and weak pointers, which the runtime keeps on lists.

use rustc_hash::FxHashSet;
use tospace_heap::{HeapError, follow_list};
use tospace_target::{Address, Memory};

use crate::layout::info::Kind;
use crate::layout::rts::{capability, forwardee, generation, tso, weak};
use crate::program::Program;
use crate::program::closures::Closures;
use crate::program::stages::Stage;
use crate::program::state::Record;

pub struct Tso {
    pub address: Address,
    pub id: u64,
    pub has_ended: bool,
    pub why_blocked: u64,
    pub block_info: u64,
    /// Its innermost chunk.
    pub stack: Address,
}

/// The copy of a closure, or else the closure.
fn current(memory: &dyn Memory, address: Address) -> Result<Address, HeapError> {
    Ok(forwardee(memory.u64(address)?).unwrap_or(address))
}

/// The closures on some lists, each once. A list ends with null or with `end`.
fn members(memory: &dyn Memory, heads: Vec<Address>, link: u64, end: Address) -> Result<Vec<Address>, HeapError> {
    let resolve = |node: Address| if node == end || node.is_null() { Ok(Address::NULL) } else { current(memory, node) };
    let (mut all, mut seen) = (Vec::new(), FxHashSet::default());
    for head in heads {
        let next = |node: Address| resolve(memory.pointer(node + link)?);
        all.extend(
            follow_list("a list of the runtime's", resolve(head)?, next)?.into_iter().filter(|&it| seen.insert(it)),
        );
    }
    Ok(all)
}

/// In the order of their ids. One that has ended is listed until its generation is collected.
pub fn threads(program: &Program, stage: Stage) -> Result<Vec<Tso>, HeapError> {
    let (memory, mut heads) = (program.memory(), Vec::new());
    for own in program.generations()? {
        heads.push(own.pointer(generation::THREADS));
        heads.extend(stage.changes_lists().then(|| own.pointer(program.image.way.old_threads)));
    }
    let read = |address| {
        let own = Record::read(memory, address, tso::SIZE)?;
        Ok(Tso {
            address,
            id: own.number::<8>(tso::ID),
            has_ended: own.number::<2>(tso::WHAT_NEXT) >= tso::KILLED,
            why_blocked: own.number::<2>(tso::WHY_BLOCKED),
            block_info: own.number::<8>(tso::BLOCK_INFO),
            // A damaged pointer is for the verifier to report.
            stack: current(memory, own.pointer(tso::STACK)).unwrap_or(own.pointer(tso::STACK)),
        })
    };
    let listed = members(memory, heads, tso::GLOBAL_LINK, program.image.at("stg_END_TSO_QUEUE_closure"))?;
    let mut threads = listed.into_iter().map(read).collect::<Result<Vec<_>, HeapError>>()?;
    threads.sort_by_key(|thread| thread.id);
    Ok(threads)
}

pub struct Weak {
    pub address: Address,
    /// Past any indirections, as the collector takes it. `None` once it has been finalized.
    pub key: Option<Address>,
    /// Its value and its finalizer, which live while the key does.
    pub kept: [u64; 2],
}

pub fn weak_pointers(closures: &mut Closures, stage: Stage, oldest: u16) -> Result<Vec<Weak>, HeapError> {
    let program = closures.program;
    let mut heads = Vec::from_iter(program.capabilities()?.iter().map(|it| it.pointer(capability::WEAK_PTR_LIST)));
    // At any other time this list is stale.
    let has_old_list = (Stage::CopyingPastWeakPointers..Stage::Traced).contains(&stage);
    for (number, own) in (0..).zip(program.generations()?) {
        heads.push(own.pointer(generation::WEAK_PTR_LIST));
        heads.extend((has_old_list && number <= oldest).then(|| own.pointer(program.image.way.old_weak_ptr_list)));
    }
    let read = |address: Address| {
        let own = closures.at(address.0)?;
        let key = (own.info.kind == Kind::Weak).then(|| closures.value(own.word(weak::KEY)).ok()).flatten();
        Ok(Weak {
            address,
            key: key.map(|key| key.address),
            kept: [weak::VALUE, weak::FINALIZER].map(|it| own.word(it)),
        })
    };
    members(program.memory(), heads, weak::LINK, Address::NULL)?.into_iter().map(read).collect()
}
