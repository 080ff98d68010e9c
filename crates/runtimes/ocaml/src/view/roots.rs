//! The roots: modules' globals, stacks, what C code has registered, and finalisers.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use tospace_heap::{HeapError, HeapView, RootSet};
use tospace_protocol::{Completeness, Root};
use tospace_target::{Address, Memory, PageCache, Registers};

use super::View;
use crate::layout::amd64;
use crate::layout::block::{self, Header, WORD};
use crate::layout::lists::{Lists, endless, follow};
use crate::layout::release::{v4, v5};
use crate::program::domain::Domain;
use crate::program::frames::{Top, Walk};
use crate::program::threads::{Activity, ThreadState};
use tospace_heap::MOST_LINKS;

/// The skip lists of `caml_register_global_root`, and of generational roots that hold young and old values.
pub const C_GLOBALS: [&str; 3] = ["caml_global_roots", "caml_global_roots_young", "caml_global_roots_old"];
/// No OCaml frame is larger.
const LARGEST_FRAME: u64 = 1 << 16;
/// An entry of OCaml 5's `thread_table`, which starts with the domain's active thread.
const THREAD_TABLE_ENTRY: u64 = 144;

pub fn fields_of(memory: &dyn Memory, block: Address) -> Result<Vec<u64>, HeapError> {
    match Header(memory.u64(block - WORD)?).fields() as usize {
        count @ ..MOST_LINKS => Ok(memory.words(block, count)?),
        _ => Err(endless(block)),
    }
}

/// The variables that `CAMLparam` and `CAMLlocal` have registered, from `first` up to the table `until`.
pub fn local_slots(pages: &mut PageCache, first: Address, until: Address) -> Result<Vec<Address>, HeapError> {
    let mut slots = Vec::new();
    let before_end = |table| if table == until { Address::NULL } else { table };
    for table in follow(before_end(first), |table| pages.pointer(table).map(before_end))? {
        let (arrays, items) = (pages.word(table + WORD)?, pages.word(table + 2 * WORD)?);
        if arrays > 5 || items > MOST_LINKS as u64 {
            return Err(HeapError::Damaged { address: table, what: "a table of local roots has a wrong size".into() });
        }
        for array in 0..arrays {
            let start = pages.pointer(table + (3 + array) * WORD)?;
            slots.extend((0..items).map(|item| start + item * WORD));
        }
    }
    Ok(slots)
}

/// The first `most` variables on one of the lists of [`C_GLOBALS`].
pub fn global_slots(pages: &mut PageCache, list: Address, most: usize) -> Result<Vec<Address>, HeapError> {
    let (first, mut steps) = (pages.pointer(list)?, 1..most);
    let cells = follow(first, |cell| steps.next().map_or(Ok(Address::NULL), |_| pages.pointer(cell + 2 * WORD)))?;
    cells.into_iter().map(|cell| Ok(pages.pointer(cell)?)).collect()
}

pub fn ephemerons(view: &View) -> Result<FxHashSet<Address>, HeapError> {
    let mut pages = PageCache::new(view.memory());
    let mut lists: Vec<_> = view.program.find("caml_ephe_list_head").into_iter().collect();
    for domain in view.domains.iter().filter(|domain| domain.running && view.program.series.is_multicore()) {
        lists.extend([0, WORD].map(|list| domain.pointer(v5::EPHE_INFO) + list));
    }
    // What ended domains have left for others to adopt.
    lists.extend(view.program.find("orph_structs").filter(|_| view.program.series.is_multicore()));
    let mut all = FxHashSet::default();
    for list in lists {
        let first = pages.pointer(list)?;
        all.extend(pages.list(first, 0)?);
    }
    Ok(all)
}

pub fn all(view: &View) -> Result<RootSet, HeapError> {
    let set = RootSet { roots: Vec::new(), completeness: Completeness::COMPLETE };
    let mut found = Roots { view, pages: PageCache::new(view.memory()), set };
    if !view.gc_state.has_heap {
        return Ok(found.set);
    }
    found.globals()?;
    if !view.program.module.has_symtab() {
        let why = "the program is stripped, so the roots of its finalisers, threads and plugins cannot be found";
        found.set.completeness.lack(why);
    }
    if view.activity.any(Activity::SWITCHING) {
        found.set.completeness.lack("a thread is switching stacks or changing the lists of roots");
    } else {
        found.c_globals()?;
        for domain in view.domains.iter().filter(|domain| domain.running) {
            found.threads(domain)?;
            found.finalisers(domain)?;
        }
    }
    Ok(found.set)
}

/// What the runtime saves of a thread.
struct Saved {
    /// The fiber in OCaml 5; in OCaml 4, the place of the stack pointer, which the return address follows.
    stack: Address,
    registers: Address,
    local_roots: Address,
}

struct Roots<'a> {
    view: &'a View,
    pages: PageCache<'a>,
    set: RootSet,
}

impl Roots<'_> {
    /// Adds a root like `like`, if the slot holds a pointer.
    fn slot(&mut self, slot: Address, like: impl FnOnce() -> Root) -> Result<(), HeapError> {
        let address = block::pointer(self.pages.word(slot)?);
        self.set.roots.extend(address.map(|address| Root { address, slot: Some(slot), ..like() }));
        Ok(())
    }

    fn globals(&mut self) -> Result<(), HeapError> {
        let program = &self.view.program;
        let mut blocks = program.image()?.globals.clone();
        if let Some(list) = program.find("caml_dyn_globals") {
            let first = self.pages.pointer(list)?;
            for link in self.pages.list(first, WORD)? {
                let table = self.pages.pointer(link)?;
                blocks.extend(self.pages.table(table)?);
            }
        }
        let kind: Arc<str> = "global".into();
        for block in blocks {
            let module = program.name_at(block).unwrap_or_else(|| block.to_string());
            for (index, value) in (0..).zip(fields_of(program.memory(), block)?) {
                self.set.roots.extend(block::pointer(value).map(|address| Root {
                    kind: kind.clone(),
                    name: format!("{module}.({index})").into(),
                    address,
                    slot: Some(block + index * WORD),
                    ..Root::default()
                }));
            }
        }
        Ok(())
    }

    fn c_globals(&mut self) -> Result<(), HeapError> {
        let program = &self.view.program;
        for list in C_GLOBALS {
            for slot in global_slots(&mut self.pages, program.at(list)?, usize::MAX)? {
                self.slot(slot, || named("c-global", program.name_at(slot).unwrap_or_else(|| slot.to_string())))?;
            }
        }
        Ok(())
    }

    /// The thread that has the domain, and those of the threads library that wait for it.
    fn threads(&mut self, domain: &Domain) -> Result<(), HeapError> {
        let (program, layout) = (&self.view.program, self.view.program.series.layout());
        let multicore = program.series.is_multicore();
        let stack = if multicore { domain.pointer(v5::CURRENT_STACK) } else { domain.address + v4::BOTTOM_OF_STACK };
        let (registers, local_roots) = (domain.pointer(layout.gc_regs), domain.local_roots());
        let runs_here = |it: &&ThreadState| it.running.as_ref().is_some_and(|running| running.state == domain.address);
        self.stack(&Saved { stack, registers, local_roots }, self.view.gc_state.states.iter().find(runs_here))?;

        let active = match program.find(if multicore { "thread_table" } else { "curr_thread" }) {
            Some(table) if multicore => match self.pages.pointer(table)? {
                Address::NULL => Address::NULL,
                table => self.pages.pointer(table + u64::from(domain.word(v5::ID) as u32) * THREAD_TABLE_ENTRY)?,
            },
            Some(current) => self.pages.pointer(current)?,
            None => Address::NULL,
        };
        // Offsets in `caml_thread_struct`.
        let [registers, local_roots, last_exception] = if multicore { [80, 48, 72] } else { [48, 64, 96] };
        for thread in self.pages.list(active, WORD)? {
            for slot in [thread, thread + last_exception] {
                self.slot(slot, || named("thread", "the threads library"))?;
            }
            if thread != active {
                let stack = if multicore { self.pages.pointer(thread + 32)? } else { thread + 32 };
                let (registers, local_roots) =
                    (self.pages.pointer(thread + registers)?, self.pages.pointer(thread + local_roots)?);
                self.stack(&Saved { stack, registers, local_roots }, None)?;
            }
        }
        Ok(())
    }

    fn stack(&mut self, saved: &Saved, running: Option<&ThreadState>) -> Result<(), HeapError> {
        let (program, multicore) = (&self.view.program, self.view.program.series.is_multicore());
        if saved.stack.is_null() {
            return Ok(());
        }
        let sp = self.pages.pointer(saved.stack)?;
        let stated = match multicore {
            true => Top::saved_at(program, &mut self.pages, sp)?,
            false => Top { sp, pc: self.pages.pointer(saved.stack + WORD)? },
        };
        let waits_here = |it: &&ThreadState| it.frame.as_ref().is_some_and(|frame| frame.sp == stated.sp);
        let thread = running.or_else(|| self.view.gc_state.states.iter().find(waits_here)).map(|it| it.thread.id.0);
        for slot in local_slots(&mut self.pages, saved.local_roots, Address::NULL)? {
            self.slot(slot, || Root { thread, ..named("c-local", "a variable that C code has registered") })?;
        }
        let top = match running.map(|state| self.running_frame(state)).transpose()? {
            Some(None) => {
                self.set.completeness.lack("the stack of a running thread cannot be unwound from where it stopped");
                return Ok(());
            }
            top => top.flatten(),
        };
        let mut walk = Walk::new(program, &mut self.pages);
        match multicore {
            true => walk.fibers(saved.stack, top, saved.registers)?,
            false => walk.linked(top.unwrap_or(stated), saved.registers)?,
        }
        let mut frames: FxHashMap<Address, Root> = FxHashMap::default();
        for slot in walk.slots {
            let name = || if slot.pc.is_null() { "an effect handler".into() } else { self.function(slot.pc - 1) };
            let like = frames.entry(slot.pc).or_insert_with(|| Root { thread, ..named("stack", name()) });
            self.set.roots.push(Root { address: slot.value, slot: Some(slot.address), ..like.clone() });
        }
        Ok(())
    }

    fn function(&self, pc: Address) -> String {
        self.view.program.name_at(pc).unwrap_or_else(|| pc.to_string())
    }

    /// Scans a frame that has no descriptor where it stands, with its registers, and gives its caller.
    fn running_frame(&mut self, state: &ThreadState) -> Result<Option<Top>, HeapError> {
        let Some((frame, end)) = state.frame.as_ref().and_then(|frame| Some((frame, frame.cfa?))) else {
            return Ok(None);
        };
        let starts = [Some(frame.sp), frame.registers[amd64::OCAML_STACK].map(Address)];
        let Some(start) = starts.into_iter().flatten().find(|&start| end - start <= LARGEST_FRAME) else {
            return Ok(None);
        };
        let thread = Some(state.thread.id.0);
        let like = Root { thread, conservative: true, ..named("stack", self.function(frame.site())) };
        (start.0..end.0).step_by(WORD as usize).try_for_each(|slot| self.slot(Address(slot), || like.clone()))?;
        let own = [amd64::STATE, amd64::YOUNG_PTR, Registers::STACK_POINTER, Registers::PC];
        let registers = frame.registers.iter().enumerate().filter(|(number, _)| !own.contains(number));
        let values = registers.filter_map(|(_, value)| block::pointer((*value)?));
        self.set.roots.extend(values.map(|address| Root { address, kind: "register".into(), ..like.clone() }));
        Ok(Some(Top { sp: end, pc: self.pages.pointer(end - WORD)? }))
    }

    /// Each entry is a function, a value and an offset. The value is a root only once its finaliser is due.
    fn finalisers(&mut self, domain: &Domain) -> Result<(), HeapError> {
        const ENTRY: u64 = 3 * WORD;
        let program = &self.view.program;
        let [first, last, due] = match program.series.is_multicore() {
            true => [0, 40, 80].map(|offset| Some(domain.pointer(v5::FINAL_INFO) + offset)),
            false => ["finalisable_first", "finalisable_last", "to_do_hd"].map(|name| program.find(name)),
        };
        let like = named("finaliser", "Gc.finalise");
        for set in [first, last].into_iter().flatten() {
            let (table, count) = (self.pages.pointer(set)?, self.pages.word(set + 2 * WORD)?);
            (0..count.min(MOST_LINKS as u64))
                .try_for_each(|index| self.slot(table + index * ENTRY, || like.clone()))?;
        }
        let first = due.map_or(Ok(Address::NULL), |list| self.pages.pointer(list))?;
        for batch in self.pages.list(first, 0)? {
            for index in 0..u64::from(self.pages.word(batch + WORD)? as u32).min(MOST_LINKS as u64) {
                let entry = batch + 2 * WORD + index * ENTRY;
                [entry, entry + WORD].into_iter().try_for_each(|slot| self.slot(slot, || like.clone()))?;
            }
        }
        Ok(())
    }
}

fn named(kind: &str, name: impl Into<Arc<str>>) -> Root {
    Root { kind: kind.into(), name: name.into(), ..Root::default() }
}
