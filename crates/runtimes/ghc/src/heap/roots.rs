//! Where a trace begins: the collector's own roots, and the words of threads that were stopped while they ran.

use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};
use tospace_heap::{HeapError, follow_list};
use tospace_protocol::Completeness;
use tospace_target::{Address, Registers, ThreadId, words_in};

use super::GcState;
use super::blocks::Blocks;
use super::cells::Starts;
use super::threads::{Tso, threads, weak_pointers};
use crate::layout::info::Kind;
use crate::layout::rts::{BLOCK, WORD, capability, stack, static_ind, untag};
use crate::program::Program;
use crate::program::closures::{Closures, Frames, damaged};
use crate::program::state::Descriptor;
use crate::program::threads::{Mutator, Running};

/// Running code writes its new frames before it moves the stack pointer down to them.
const BELOW_SP: u64 = 256;
/// It may be rewriting so many frames: its own, an update frame, and those of a call with many arguments.
const OWN_FRAMES: usize = 4;
/// How many words above the stack pointer the first whole frame is looked for.
const FRAME_SEARCH: usize = 256;
/// The closures that it is filling in lie within so many bytes of the allocation pointer, and may hold the only pointer.
const BEING_FILLED: u64 = 256;
const MOST_ENTRIES: u64 = 1 << 28;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Origin {
    /// By its id.
    Thread(u64),
    /// A thread's id, and the return address of the frame if that is known.
    Stack(u64, Option<Address>),
    StablePointer(u64),
    WeakPointer,
    /// The value or finalizer of a weak pointer whose key is static.
    StaticKey,
    Caf(Address),
    Message,
    /// It keeps nothing alive.
    Spark,
    Register(ThreadId, usize),
    NativeStack(ThreadId),
    NewClosure(ThreadId),
}

#[derive(Clone, Copy, Debug)]
pub struct RootWord {
    pub origin: Origin,
    pub slot: Option<Address>,
    /// Without its tag. It may be static.
    pub target: Address,
}

#[derive(Default)]
pub struct Roots {
    pub threads: Vec<Tso>,
    pub exact: Vec<RootWord>,
    /// Words that may be stale or no pointers, and that lead to the start of a closure.
    pub scanned: Vec<RootWord>,
    /// The static closures that frames refer to.
    pub srts: Vec<Address>,
    /// Each thread's innermost chunk of stack. Its pointers are roots, and not the chunk's own.
    pub innermost_chunks: FxHashSet<Address>,
    /// The old closures and the CAFs that may point to younger ones.
    pub remembered: FxHashSet<Address>,
    pub weak_pointers: FxHashSet<Address>,
    /// By a weak pointer's key, what lives while it does.
    pub kept_by_key: FxHashMap<Address, Vec<Address>>,
    /// Where the scanned words lead. A thread may be in the middle of writing those closures.
    pub in_hand: FxHashSet<Address>,
    pub gaps: Vec<HeapError>,
}

impl Roots {
    pub fn read(program: &Program, blocks: &Blocks, gc_state: &GcState) -> Result<Self, HeapError> {
        let (closures, starts, roots) = (Closures::new(program), Starts::default(), Self::default());
        let mut reader = Reader { program, blocks, closures, starts, roots };
        for thread in threads(program, gc_state.stage)? {
            reader.exact(Origin::Thread(thread.id), None, thread.address.0);
            let running = gc_state.mutators.iter().filter_map(|it| it.haskell).find(|it| it.tso == thread.address);
            if !thread.has_ended {
                let outcome = reader.stack(&thread, running);
                reader.roots.gaps.extend(outcome.err());
            }
            reader.roots.threads.push(thread);
        }
        reader.weak_pointers(gc_state)?;
        reader.stable_pointers()?;
        reader.kept_cafs()?;
        reader.capabilities(gc_state)?;
        gc_state.mutators.iter().for_each(|mutator| reader.mutator(mutator));
        reader.roots.in_hand = reader.roots.scanned.iter().map(|word| word.target).collect();
        Ok(reader.roots)
    }

    pub fn completeness(&self) -> Completeness {
        let mut completeness = Completeness::COMPLETE;
        self.gaps.iter().for_each(|error| completeness.lack(format_args!("a thread's stack was not read: {error}")));
        completeness
    }

    /// Whether a closure's words may be yet to be written, or its header ahead of them.
    pub fn is_being_written(&self, address: Address, kind: Kind, is_young: bool) -> bool {
        let is_mutable = is_young || matches!(kind, Kind::Tso | Kind::Stack | Kind::Indirection | Kind::Primitive);
        // A transaction counts a new entry before it fills it, and meanwhile may point only to the entry.
        kind == Kind::TrecChunk || is_mutable && self.in_hand.contains(&address)
    }
}

struct Reader<'a> {
    program: &'a Program,
    blocks: &'a Blocks,
    closures: Closures<'a>,
    starts: Starts,
    roots: Roots,
}

impl Reader<'_> {
    fn exact(&mut self, origin: Origin, slot: Option<Address>, word: u64) {
        self.roots.exact.push(RootWord { origin, slot, target: untag(word) });
    }

    fn scanned(&mut self, origin: Origin, slot: Option<Address>, word: u64) {
        if self.starts.contains(&mut self.closures, self.blocks, untag(word)) {
            self.roots.scanned.push(RootWord { origin, slot, target: untag(word) });
        }
    }

    fn scan(&mut self, origin: Origin, range: Range<Address>) {
        let bytes = self.program.memory().bytes_up_to(range.start, (range.end - range.start) as usize);
        for (word, index) in words_in(&bytes).zip(0..) {
            self.scanned(origin, Some(range.start + index * WORD), word);
        }
    }

    fn frames(&mut self, id: u64, first: Address, words: &[u64], frames: &Frames, skipped: usize) {
        for &(frame, index) in frames.pointers.iter().filter(|&&(frame, _)| frame >= skipped) {
            let origin = Origin::Stack(id, Some(frames.starts[frame].1.address));
            self.exact(origin, Some(first + index as u64 * WORD), words[index]);
        }
        self.roots.srts.extend(frames.starts.iter().filter_map(|(_, info)| info.srt));
    }

    fn stack(&mut self, thread: &Tso, running: Option<Running>) -> Result<(), HeapError> {
        let chunk = self.closures.at(thread.stack.0)?;
        let size = chunk.info.size(&chunk.head, self.program.image.way).filter(|_| chunk.info.kind == Kind::Stack);
        let room = self.blocks.in_use(chunk.address).map_or(0, |group| group.top - chunk.address);
        let size =
            size.filter(|&size| size <= room).ok_or_else(|| damaged(chunk.address, "it is no chunk of stack"))?;
        self.roots.innermost_chunks.insert(chunk.address);
        let Some(Running { sp, .. }) = running else {
            let (range, words, frames) = self.closures.stack(chunk.address, &chunk.info, &chunk.head)?;
            self.frames(thread.id, range.start, &words, &frames, 0);
            return Ok(());
        };
        let (bottom, end) = (chunk.address + stack::HEADER, chunk.address + size);
        let Some(sp) = sp.filter(|sp| (bottom..=end).contains(sp) && sp.0.is_multiple_of(WORD)) else {
            self.scan(Origin::Stack(thread.id, None), bottom..end);
            return Ok(());
        };
        let words = self.program.memory().words(sp, ((end - sp) / WORD) as usize)?;
        let whole =
            (0..words.len().min(FRAME_SEARCH)).find_map(|at| Some((at, self.closures.frames(&words[at..]).ok()?)));
        let mut exact_from = end;
        if let Some((at, frames)) = whole {
            // The last frame ends the stack or leads to the next chunk, and no Haskell code writes it.
            let (first, own) = (sp + at as u64 * WORD, OWN_FRAMES.min(frames.starts.len() - 1));
            self.frames(thread.id, first, &words[at..], &frames, own);
            exact_from = first + frames.starts[own].0 as u64 * WORD;
        }
        self.scan(Origin::Stack(thread.id, None), bottom.max(sp - BELOW_SP)..exact_from);
        Ok(())
    }

    fn weak_pointers(&mut self, gc_state: &GcState) -> Result<(), HeapError> {
        for weak in weak_pointers(&mut self.closures, gc_state.stage, gc_state.oldest)? {
            self.exact(Origin::WeakPointer, None, weak.address.0);
            self.roots.weak_pointers.insert(weak.address);
            let kept =
                weak.kept.map(untag).into_iter().filter(|it| self.blocks.range.contains(it) && Some(*it) != weak.key);
            match weak.key {
                Some(key) if self.blocks.range.contains(&key) => {
                    self.roots.kept_by_key.entry(key).or_default().extend(kept)
                }
                Some(_) => self.roots.exact.extend(kept.map(|target| RootWord {
                    origin: Origin::StaticKey,
                    slot: None,
                    target,
                })),
                None => {}
            }
        }
        Ok(())
    }

    /// A free entry is null, or points to the next free one.
    fn stable_pointers(&mut self) -> Result<(), HeapError> {
        let (table, count) = (self.program.pointer("stable_ptr_table")?, u64::from(self.program.count("SPT_size")?));
        if count > MOST_ENTRIES {
            return Err(damaged(table, "the table of stable pointers has an impossible size"));
        }
        for (word, index) in self.program.memory().words(table, count as usize)?.into_iter().zip(0..) {
            if word != 0 && !(table..table + count * WORD).contains(&Address(word)) {
                self.exact(Origin::StablePointer(index), Some(table + index * WORD), word);
            }
        }
        Ok(())
    }

    /// Those that are kept whether or not code refers to them, as for the interpreter.
    fn kept_cafs(&mut self) -> Result<(), HeapError> {
        let memory = self.program.memory();
        for list in ["dyn_caf_list", "revertible_caf_list"] {
            let first = untag(self.program.pointer(list)?.0);
            for caf in follow_list("a list of CAFs", first, |caf| memory.u64(caf + static_ind::LINK).map(untag))? {
                let slot = caf + static_ind::INDIRECTEE;
                self.exact(Origin::Caf(caf), Some(slot), memory.u64(slot)?);
            }
        }
        Ok(())
    }

    fn capabilities(&mut self, gc_state: &GcState) -> Result<(), HeapError> {
        let (memory, generations) = (self.program.memory(), self.program.generations()?.len());
        for own in self.program.capabilities()? {
            let is_threaded = self.program.image.way.is_threaded;
            if is_threaded {
                self.exact(Origin::Message, Some(own.address + capability::INBOX), own.number::<8>(capability::INBOX));
            }
            if gc_state.stage.changes_lists() {
                continue;
            }
            if is_threaded {
                self.sparks(own.pointer(capability::SPARKS))?;
            }
            for first in memory.words(own.pointer(capability::MUT_LISTS), generations)?.into_iter().skip(1) {
                follow_list("a remembered set", Address(first), |place| {
                    let block = Descriptor::read(memory, place)?;
                    let entries = memory.words(block.start, (BLOCK.min(block.free - block.start) / WORD) as usize)?;
                    self.roots.remembered.extend(entries.into_iter().map(untag));
                    Ok::<_, HeapError>(block.link)
                })?;
            }
        }
        Ok(())
    }

    /// A ring of entries, of which those from `top` to `bottom` are in use.
    fn sparks(&mut self, pool: Address) -> Result<(), HeapError> {
        let memory = self.program.memory();
        let [size, mask, top, bottom, entries] = memory.words(pool, 5)?[..] else { unreachable!("five were read") };
        let count = (bottom.wrapping_sub(top) as i64).max(0) as u64;
        for slot in (0..count.min(size).min(MOST_ENTRIES))
            .map(|index| Address(entries) + (top.wrapping_add(index) & mask).wrapping_mul(WORD))
        {
            self.exact(Origin::Spark, Some(slot), memory.u64(slot)?);
        }
        Ok(())
    }

    fn mutator(&mut self, Mutator { thread, native_stack, haskell }: &Mutator) {
        for (index, &word) in thread.registers.general[..Registers::PC].iter().enumerate() {
            self.scanned(Origin::Register(thread.id, index), None, word);
        }
        self.scan(Origin::NativeStack(thread.id), native_stack.clone());
        let Some(running) = haskell else { return };
        self.scanned(Origin::NativeStack(thread.id), None, running.tso.0);
        let block = Descriptor::read(self.program.memory(), running.nursery).ok();
        if let Some(group) = block.and_then(|block| self.blocks.group(block.start)) {
            let reach = if running.hp.is_some() { BEING_FILLED } else { BLOCK };
            self.scan(Origin::NewClosure(thread.id), group.start.max(group.top - reach)..group.top);
        }
    }
}

/// The CAFs that have been entered, and that the last major collection may have kept. Only the code that is running may
/// refer to one, and no table tells. Others among them are long dead, and their pointers stale.
pub fn entered_cafs(closures: &mut Closures, blocks: &Blocks) -> Result<Vec<Address>, HeapError> {
    let (program, mut starts) = (closures.program, Starts::default());
    let Range { start, end } = program.image.data;
    let (header, dead) = (program.image.at("stg_IND_STATIC_info").0, u64::from(program.count("prev_static_flag")?));
    let words = program.memory().words(start, ((end - start) / WORD) as usize)?;
    let mut may_live =
        |caf: &[u64]| caf[0] == header && caf[2] & 3 != dead && starts.contains(closures, blocks, untag(caf[1]));
    Ok(words.windows(3).zip(0..).filter(|(caf, _)| may_live(caf)).map(|(_, index)| start + index * WORD).collect())
}
