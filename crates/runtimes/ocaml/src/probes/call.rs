//! One probed call of a stub.

use rustc_hash::FxHashMap;
use tospace_heap::HeapError;
use tospace_protocol::Error;
use tospace_target::{Address, Memory, PageCache, Registers, Thread, ThreadId, Tracer};

use super::audit::{Occasion, Point, UNSET};
use crate::layout::amd64;
use crate::layout::block::{self, Header, WORD};
use crate::layout::release::{v4, v5};
use crate::program::Program;
use crate::program::domain::Domain;
use crate::program::frames::Top;

/// In one call, a collection is forced so many times at one place. A loop's bugs show in its first rounds.
const ROUNDS: u32 = 3;
/// A call keeps the hooks armed through so many hits that are not its own, or not worth a collection.
const IDLE_HITS: u32 = 64;
/// A larger block is filled only so far.
const MOST_UNSET_FIELDS: u64 = 1 << 17;

pub struct Call {
    pub stub: Address,
    /// Among the stub's probed calls, from 1.
    pub number: u64,
    pub thread: ThreadId,
    pub state: Address,
    /// At the entry: all the stub's frames lie below.
    pub sp: Address,
    pub is_noalloc: bool,
    /// In a `noalloc` call, the caller's allocation pointer, until the stub allocates and the domain's state takes it over.
    pub young_ptr: Option<Address>,
    pub return_address: Address,
    /// Where the OCaml caller goes on.
    pub ends_at: Address,
    /// What tells this call from those that its callbacks make.
    depth: u64,
    pub local_roots: Address,
    /// The registers that may be arguments, where they are now. Some are left over from other code.
    pub arguments: Vec<Address>,
    compactions: u64,
    /// What the result register held at the entry. A stub that returns a float may leave it so.
    pub leftover: u64,
    /// The return address of the stub's latest allocation.
    pub site: Address,
    sites: FxHashMap<Address, u32>,
    idle_hits: u32,
    /// Young blocks below this address were made by the allocation at this site.
    pub youngest: (Address, Address),
    /// Blocks from `caml_alloc_shr`, with their sites.
    pub old_blocks: Vec<(Address, Address)>,
    /// `caml_alloc_shr` is about to return to `site`.
    pub awaits_block: bool,
    /// The thread has been sent to the collector, and comes back to the hook that it was at.
    pub is_resuming: bool,
}

fn depth(program: &Program, domain: &Domain) -> u64 {
    domain.word(if program.series.is_multicore() { v5::C_STACK } else { v4::BOTTOM_OF_STACK })
}

/// OCaml 5 compacts only when it is told to, and unmaps what it vacates.
fn compactions(program: &Program, domain: &Domain) -> u64 {
    if program.series.is_multicore() { 0 } else { domain.word(v4::COMPACTIONS) }
}

impl Call {
    /// For a thread at a stub's entry. Gives `None` if it was C code that called.
    pub fn begin(program: &Program, thread: &Thread) -> Result<Option<(Self, Domain)>, HeapError> {
        let (memory, registers) = (program.memory(), &thread.registers);
        let return_address = memory.pointer(registers.sp())?;
        let through_gate = program.series.is_multicore() && program.is_glue(return_address);
        if !through_gate && !program.is_ocaml_code(return_address) {
            return Ok(None);
        }
        let domain = Domain::read(program, Address(registers.general[amd64::STATE]))?;
        let ends_at = match through_gate {
            true => {
                Top::saved_at(program, &mut PageCache::new(memory), memory.pointer(domain.pointer(v5::CURRENT_STACK))?)?
                    .pc
            }
            false => return_address,
        };
        let arguments = (0..Registers::ARGUMENTS.len()).filter_map(|index| block::pointer(registers.argument(index)));
        let is_noalloc = program.descriptors.find(program, ends_at)?.is_none();
        let call = Self {
            stub: registers.pc(),
            number: 0,
            thread: thread.id,
            sp: registers.sp(),
            state: domain.address,
            is_noalloc,
            young_ptr: is_noalloc.then_some(Address(registers.general[amd64::YOUNG_PTR])),
            return_address,
            ends_at,
            depth: depth(program, &domain),
            local_roots: domain.local_roots(),
            arguments: arguments.collect(),
            compactions: compactions(program, &domain),
            leftover: registers.general[Registers::RESULT],
            site: return_address,
            sites: FxHashMap::default(),
            idle_hits: 0,
            youngest: Default::default(),
            old_blocks: Vec::new(),
            awaits_block: false,
            is_resuming: false,
        };
        Ok(Some((call, domain)))
    }

    pub fn is_innermost(&self, program: &Program, domain: &Domain) -> bool {
        self.depth == depth(program, domain)
    }

    /// False once a compaction has moved what `arguments` and `old_blocks` point to.
    pub fn knows_its_blocks(&self, program: &Program, domain: &Domain) -> bool {
        self.compactions == compactions(program, domain)
    }

    pub fn breakpoints(&self) -> impl Iterator<Item = Address> {
        [self.ends_at].into_iter().chain(self.awaits_block.then_some(self.site))
    }

    pub fn occasion(&self, domain: Domain, point: Point) -> Occasion {
        Occasion { young_ptr: self.young_ptr.unwrap_or(domain.young_ptr()), domain, point }
    }

    /// Whether an allocation at `site` is to be probed.
    pub fn count_site(&mut self, site: Address) -> bool {
        let rounds = self.sites.entry(site).or_default();
        *rounds += 1;
        self.site = site;
        *rounds <= ROUNDS
    }

    pub fn bears_idle_hit(&mut self) -> bool {
        self.idle_hits += 1;
        self.idle_hits <= IDLE_HITS
    }

    pub fn note_allocation(&mut self, site: Address, young_ptr: Address) {
        self.youngest = (young_ptr, site);
    }

    /// Marks the fields of the block that `caml_alloc_shr` has just returned as unset.
    pub fn take_block(&mut self, tracer: &Tracer, block: Address) -> Result<(), Error> {
        self.awaits_block = false;
        let fields = Header(tracer.process().u64(block - WORD)?).fields().min(MOST_UNSET_FIELDS);
        self.old_blocks.push((block, self.site));
        Ok(tracer.write(block, &UNSET.to_le_bytes().repeat(fields as usize))?)
    }

    /// Follows the arguments out of a minor heap that has just been emptied.
    pub fn follow_minor(&mut self, memory: &dyn Memory, domain: &Domain) {
        let promoted = |young: Address| memory.words(young - WORD, 2).ok().filter(|head| head[0] == 0);
        let follow = |argument| match domain.minor_heap().contains(&argument) {
            true => block::pointer(promoted(argument)?[1]),
            false => Some(argument),
        };
        self.arguments = self.arguments.drain(..).filter_map(follow).collect();
        if self.state == domain.address {
            self.youngest.0 = domain.minor_heap().end;
        }
    }
}
