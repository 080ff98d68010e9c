//! A generation's forwarding tables: one hash table for each page of its last relocation set.

use std::sync::OnceLock;

use tospace_protocol::Address;

use super::{GRANULE, Zgc};
use crate::layout::WORD;
use crate::vm::uint_in;
use crate::{Result, damaged};

/// Entries that are read, or made room for, at once.
const BLOCK: u64 = 512;
/// An entry has a bit that says that it is in use, the new offset in the heap, and then the object's index in its page.
const INDEX_SHIFT: u32 = 46;
/// Twice the objects that a page has room for.
const MOST_ENTRIES: u64 = 2 << (64 - INDEX_SHIFT);

/// What is read of it is kept, so one lasts for a snapshot, or for one look at a running JVM.
pub struct Forwardings {
    zgc: Zgc,
    table: Address,
    blocks: Vec<OnceLock<Box<[Granule]>>>,
}

type Granule = OnceLock<Result<Option<Forwarding>>>;

struct Forwarding {
    page: Address,
    shift: u32,
    /// Whether every live object had been copied before any entry was read.
    is_done: bool,
    entries: Address,
    length: u64,
    blocks: Vec<OnceLock<Result<Vec<u64>>>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lookup {
    /// Its page is not in the relocation set.
    Unselected,
    Copied(Address),
    NotYet,
    /// Its page was finished without it.
    Never,
}

impl Forwardings {
    pub fn of(zgc: &Zgc, generation: usize) -> Self {
        let blocks = ((zgc.reserved.end - zgc.reserved.start) / GRANULE).div_ceil(BLOCK);
        Self {
            zgc: zgc.clone(),
            table: zgc.forwardings[generation],
            blocks: (0..blocks).map(|_| OnceLock::new()).collect(),
        }
    }

    #[inline]
    pub fn find(&self, object: Address) -> Result<Lookup> {
        let Some(granule) = self.zgc.granule(object) else { return Ok(Lookup::Unselected) };
        let block =
            self.blocks[(granule / BLOCK) as usize].get_or_init(|| (0..BLOCK).map(|_| OnceLock::new()).collect());
        match block[(granule % BLOCK) as usize].get_or_init(|| self.read(granule)) {
            Ok(None) => Ok(Lookup::Unselected),
            Ok(Some(forwarding)) => self.probe(forwarding, object),
            Err(error) => Err(error.clone()),
        }
    }

    fn probe(&self, forwarding: &Forwarding, object: Address) -> Result<Lookup> {
        let Forwarding { entries, length, .. } = *forwarding;
        let index = (object - forwarding.page) >> forwarding.shift;
        for place in (u64::from(hash(index as u32))..).take(length as usize).map(|place| place & (length - 1)) {
            let read = || {
                Ok(self.zgc.vm.memory().words(entries + place / BLOCK * BLOCK * WORD, length.min(BLOCK) as usize)?)
            };
            let block = forwarding.blocks[(place / BLOCK) as usize].get_or_init(read).as_ref().map_err(Clone::clone)?;
            match block[(place % BLOCK) as usize] {
                entry if entry & 1 == 0 => break,
                entry if entry >> INDEX_SHIFT == index => {
                    return Ok(Lookup::Copied(self.zgc.reserved.start + ((entry % (1 << INDEX_SHIFT)) >> 1)));
                }
                _ => {}
            }
        }
        Ok(if forwarding.is_done { Lookup::Never } else { Lookup::NotYet })
    }

    fn read(&self, granule: u64) -> Result<Option<Forwarding>> {
        let vm = &self.zgc.vm;
        let record = vm.memory().pointer(self.table + granule * WORD)?;
        if record.is_null() {
            return Ok(None);
        }
        let bytes = vm.memory().bytes(record, vm.size_of("ZForwarding")?.min(4096) as usize)?;
        let field = |name, width| vm.offset(name).map(|offset| uint_in(&bytes, offset, width));
        let (length, shift) = (field("ZForwarding::_entries", 8)?, field("ZForwarding::_object_alignment_shift", 8)?);
        let page = self.zgc.range_in(&bytes, vm.offset("ZForwarding::_virtual")?);
        let page = page.filter(|_| length.is_power_of_two() && length <= MOST_ENTRIES && shift < 32);
        Ok(Some(Forwarding {
            page: page.ok_or_else(|| damaged(record, "this is no forwarding table"))?.start,
            shift: shift as u32,
            is_done: field("ZForwarding::_ref_count", 4)? == 0,
            entries: record + (bytes.len() as u64).next_multiple_of(WORD),
            length,
            blocks: (0..length.div_ceil(BLOCK)).map(|_| OnceLock::new()).collect(),
        }))
    }
}

/// Thomas Wang's hash of 32 bits, by which the JVM places an entry.
fn hash(key: u32) -> u32 {
    let fold = |key: u32, shift: u32| key ^ key >> shift;
    let key = fold(key.wrapping_mul(32767).wrapping_sub(1), 12);
    fold(fold(key.wrapping_mul(5), 4).wrapping_mul(2057), 16)
}
