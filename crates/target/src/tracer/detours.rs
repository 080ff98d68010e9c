//! Copies of a site's first instructions, kept in arenas that the target maps near its code.
//!
//! A thread goes on from a trap through the copy, so the trap stays in place for the others. Each copy follows a stub,
//! which the site may jump to. An arena is never unmapped, as a thread may be in it; a later tospace uses it again.

use libc::{MAP_ANONYMOUS, MAP_FIXED_NOREPLACE, MAP_PRIVATE, PROT_EXEC, PROT_READ, PROT_WRITE};
use rustc_hash::FxHashMap;

use super::{Result, Tracer};
use crate::arch::relocate::{JUMP_LENGTH, jump_target, relocate};
use crate::arch::stub::{self, SWITCH_DISTANCE};
use crate::process::Status;
use crate::{Address, Mapping, Memory, ProcessError, Target, ThreadId};

/// An arena is this much code, and then as much for the stubs' switches.
const ARENA: u64 = SWITCH_DISTANCE;
/// A slot is a stub, the copy, and at its end the site's original bytes and address.
const SLOT: usize = 256;
/// Enough for whole instructions that cover a jump.
const ORIGINAL: usize = 24;
/// Fills an arena's first slot. The number is that of the layout.
const MAGIC: &[u8] = b"tospace arena 1\0";
/// Half of what a jump spans, which leaves the other half for what the copy refers to.
const REACH: u64 = 1 << 30;

#[derive(Clone, Debug)]
pub(super) struct Detour {
    pub site: Address,
    /// The site's bytes that the copy stands for.
    pub original: Vec<u8>,
    pub stub: Address,
    /// The jump that ends the copy.
    pub back: Address,
}

impl Detour {
    pub fn copy(&self) -> Address {
        self.stub + stub::code().len() as u64
    }

    /// The first instruction that the copy does not stand for.
    pub fn end(&self) -> Address {
        self.site + self.original.len() as u64
    }

    pub fn switch(&self) -> Address {
        self.stub + SWITCH_DISTANCE
    }
}

#[derive(Default)]
pub(super) struct Detours {
    arenas: Vec<Address>,
    by_stub: FxHashMap<Address, Detour>,
    /// `None` for a site that cannot have one.
    stubs: FxHashMap<Address, Option<Address>>,
}

impl Detours {
    pub fn of(&self, site: Address) -> Option<&Detour> {
        self.by_stub.get(self.stubs.get(&site)?.as_ref()?)
    }

    pub fn around(&self, pc: Address) -> Option<&Detour> {
        self.by_stub.get(&Address(pc.0 & !(SLOT as u64 - 1)))
    }

    pub fn was_tried(&self, site: Address) -> bool {
        self.stubs.contains_key(&site)
    }

    /// Forgets a site's detour if its code has changed.
    pub fn check(&mut self, site: Address, memory: &dyn Memory) {
        if self.of(site).is_some_and(|it| memory.bytes(site, it.original.len()).as_ref() != Ok(&it.original)) {
            self.stubs.remove(&site);
        }
    }
}

impl Tracer {
    /// Copies at least so many bytes from a site. `injector` is stopped, and maps an arena if one is needed.
    pub(super) fn make_detour(&mut self, site: Address, at_least: usize, injector: ThreadId) -> Result<Detour> {
        self.detours.stubs.insert(site, None);
        // A relocated call pushes its own return address.
        if Status::of(injector).is_ok_and(|status| status.has_shadow_stack()) {
            return Err(ProcessError::NoStub { address: site, why: "its threads have shadow stacks" });
        }
        let code = self.original_code(site)?;
        let mut arenas = self.detours.arenas.clone();
        let (stub, length, slot) = loop {
            let arena = match arenas.pop() {
                Some(arena) if is_near(arena, site) => arena,
                Some(_) => continue,
                None => self.find_arena(site, injector)?,
            };
            if let Some(place) = self.place(arena, site, &code, at_least)? {
                break place;
            }
        };
        let back = stub + (slot.len() - JUMP_LENGTH) as u64;
        let detour = Detour { site, original: code[..length].to_vec(), stub, back };
        self.detours.stubs.insert(site, Some(stub));
        self.detours.by_stub.insert(stub, detour.clone());
        Ok(detour)
    }

    /// The program's own bytes at a site, under our breakpoint, or a jump that a killed tospace left.
    fn original_code(&self, site: Address) -> Result<[u8; ORIGINAL]> {
        let mut code = [0; ORIGINAL];
        self.process.read(site, &mut code).or_else(|error| if error.address > site { Ok(()) } else { Err(error) })?;
        code[0] = self.breakpoints.original(site).unwrap_or(code[0]);
        let mut record = [0; ORIGINAL + 8];
        let slot_end = jump_target(&code, site).map(|stub| stub + (SLOT - record.len()) as u64);
        if slot_end.is_some_and(|it| self.process.read(it, &mut record).is_ok())
            && record.ends_with(&site.0.to_le_bytes())
        {
            code[..JUMP_LENGTH].copy_from_slice(&record[..JUMP_LENGTH]);
        }
        Ok(code)
    }

    /// Finds the same detour in an arena, or writes it to a free slot. Gives the slot, the bytes copied, and the code.
    fn place(
        &self,
        arena: Address,
        site: Address,
        code: &[u8],
        at_least: usize,
    ) -> Result<Option<(Address, usize, Vec<u8>)>> {
        let slots = self.process.bytes(arena, ARENA as usize)?;
        for (index, found) in slots.chunks(SLOT).enumerate().skip(1) {
            let is_free = found.ends_with(&[0; 8]);
            if !is_free && !found.ends_with(&site.0.to_le_bytes()) {
                continue;
            }
            let stub = arena + (index * SLOT) as u64;
            let copy = relocate(code, site, at_least, stub + stub::code().len() as u64);
            let copy = copy.map_err(|why| ProcessError::NoStub { address: site, why })?;
            let runs = [stub::code(), &copy.code].concat();
            let mut slot = runs.clone();
            slot.resize(SLOT - ORIGINAL - 8, 0);
            slot.extend(&code[..copy.length]);
            slot.resize(SLOT - 8, 0);
            slot.extend(site.0.to_le_bytes());
            if is_free {
                self.mem.write(stub, &slot)?;
            }
            if is_free || found == slot {
                return Ok(Some((stub, copy.length, runs)));
            }
        }
        Ok(None)
    }

    /// An arena near `site` that is not known yet: one that an earlier tospace left, or else a new one.
    fn find_arena(&mut self, site: Address, injector: ThreadId) -> Result<Address> {
        let mappings = self.process.mappings().map_err(ProcessError::system("list the target's mappings"))?;
        let anonymous_code = mappings.iter().filter(|it| it.executable && !it.writable && it.path.is_none());
        let left = anonymous_code.map(|mapping| mapping.range.start).find(|&start| {
            let is_arena = || self.process.bytes(start, MAGIC.len()).is_ok_and(|bytes| bytes == MAGIC);
            is_near(start, site) && !self.detours.arenas.contains(&start) && is_arena()
        });
        let arena = left.map_or_else(|| self.map_arena(&mappings, site, injector), Ok)?;
        self.detours.arenas.push(arena);
        Ok(arena)
    }

    fn map_arena(&mut self, mappings: &[Mapping], site: Address, injector: ThreadId) -> Result<Address> {
        let too_far = ProcessError::NoStub { address: site, why: "no free memory is within reach of it" };
        let arena = free_place(mappings, site).ok_or(too_far)?;
        let flags = (MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE) as u64;
        for (number, arguments) in [
            (libc::SYS_mmap, [arena.0, 2 * ARENA, (PROT_READ | PROT_EXEC) as u64, flags, u64::MAX, 0]),
            (libc::SYS_mprotect, [arena.0 + ARENA, ARENA, (PROT_READ | PROT_WRITE) as u64, 0, 0, 0]),
        ] {
            self.checked_syscall(injector, number, arguments, "map memory for stubs in the target")?;
        }
        self.mem.write(arena, MAGIC).map(|()| arena)
    }
}

/// Where a new arena can go without being in the way of anything that grows.
fn free_place(mappings: &[Mapping], site: Address) -> Option<Address> {
    let ends = std::iter::once(Address(1 << 16)).chain(mappings.iter().map(|mapping| mapping.range.end));
    let gaps = ends.zip(mappings).filter(|(end, above)| *end + 2 * ARENA <= above.range.start);
    // The top of a gap is where the kernel would map too: the bottom may be where the C heap grows. The main stack grows
    // down, so its gap is used from the bottom, and only if the libraries and the runtime's reservations leave no other.
    let places = gaps.map(|(end, above)| match above.label.as_deref() {
        Some("[stack]") => (true, end),
        _ => (false, above.range.start - 2 * ARENA),
    });
    let near = places.filter(|&(_, arena)| is_near(arena, site));
    near.min_by_key(|&(is_under_stack, arena)| (is_under_stack, arena.0.abs_diff(site.0))).map(|(_, arena)| arena)
}

fn is_near(arena: Address, site: Address) -> bool {
    arena.0.abs_diff(site.0) < REACH
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_copy_fits_in_a_slot() {
        assert!(stub::code().len() + 48 + ORIGINAL + 8 <= SLOT);
    }

    #[test]
    fn the_stacks_gap_is_used_only_where_there_is_no_other() {
        let (site, top) = (Address(0x7f00_8000_0000), Address(0x7f00_8200_0000));
        let mapping = |range| Mapping { range, ..Mapping::default() };
        let stack = Mapping { label: Some("[stack]".into()), ..mapping(top + (1 << 36)..top + (1 << 37)) };
        let with_gap = |bytes: u64| {
            let end = site - REACH / 2;
            [mapping(site - 2 * REACH..end - bytes), mapping(end..top), stack.clone()]
        };
        assert_eq!(free_place(&with_gap(2 * ARENA), site), Some(site - REACH / 2 - 2 * ARENA));
        assert_eq!(free_place(&with_gap(ARENA), site), Some(top));
        assert_eq!(free_place(&[mapping(site - 2 * REACH..site + 2 * REACH), stack], site), None);
    }
}
