//! Forcing minor collections, and keeping what they vacate out of use.
//!
//! A minor heap fills downwards and starts again from its end. After a forced collection it goes on below what it
//! had used instead, and the part above is made unreadable. That ends when the heap has filled up.

use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use tospace_protocol::Error;
use tospace_target::{Address, PAGE, ThreadId, Tracer};

use super::audit::UNSET;
use crate::layout::block::{MOST_YOUNG_FIELDS, WORD};
use crate::layout::release::v4;
use crate::program::Program;
use crate::program::domain::{Ceiling, Domain, shares_collection};

/// With less room than this below it, a quarantine ends.
const LEAST_ROOM: u64 = 2 * PAGE;
/// A quarantine outlasts so many collections that the program asks for.
const GRACE: u32 = 8;

/// The call in a stub for which a collection was forced.
#[derive(Clone)]
pub struct Cause {
    pub stub: Address,
    /// Its return address.
    pub site: Address,
    /// Whether it was one that begins a blocking section.
    pub blocks: bool,
    /// What the stub's registered variables held.
    pub registered: Vec<u64>,
}

/// What one collection vacated.
pub struct Layer {
    /// Whole pages.
    pub range: Range<Address>,
    /// The part that held blocks.
    pub cells: Range<Address>,
    /// None if it was between calls.
    pub cause: Option<Cause>,
    /// Whether it is accessible until the next collection has ended, since the program has been found to use it.
    pub is_open: bool,
}

#[derive(Default)]
struct Quarantine {
    /// Lowest last.
    layers: Vec<Layer>,
    request: Option<Option<Cause>>,
    grace: u32,
    /// The domain's count of young words, after its last collection.
    counted: u64,
    /// OCaml 4's heap size when the first layer was made.
    heap_words: u64,
}

/// A minor collection that has ended.
pub struct Ended {
    /// True if the program asked for it, or filled this minor heap.
    pub is_natural: bool,
    /// Allocated since the one before.
    pub words: u64,
}

pub struct Quarantines {
    program: Arc<Program>,
    by_domain: FxHashMap<Address, Quarantine>,
}

/// Makes the domain's next allocation collect first.
pub fn request_collection(program: &Program, tracer: &Tracer, domain: &Domain) -> Result<(), Error> {
    tracer.write(domain.address + program.series.layout().requested_minor_gc, &1_u64.to_le_bytes())?;
    Ok(tracer.write(domain.address, &u64::MAX.to_le_bytes())?)
}

impl Quarantines {
    pub fn new(program: Arc<Program>) -> Self {
        Self { program, by_domain: FxHashMap::default() }
    }

    pub fn layer_at(&self, address: Address) -> Option<&Layer> {
        self.by_domain.values().flat_map(|it| &it.layers).find(|layer| layer.range.contains(&address))
    }

    pub fn any_open(&self) -> bool {
        self.by_domain.values().flat_map(|it| &it.layers).any(|layer| layer.is_open)
    }

    /// Opens the layer that holds `address`, and gives its cells.
    pub fn open(
        &mut self,
        tracer: &mut Tracer,
        thread: ThreadId,
        address: Address,
    ) -> Result<Option<Range<Address>>, Error> {
        let mut layers = self.by_domain.values_mut().flat_map(|it| &mut it.layers);
        let Some(layer) = layers.find(|layer| layer.range.contains(&address)) else { return Ok(None) };
        if !std::mem::replace(&mut layer.is_open, true) {
            tracer.protect(thread, layer.range.clone(), true)?;
        }
        Ok(Some(layer.cells.clone()))
    }

    /// Makes the domain's next allocation collect first, and puts what that vacates in quarantine.
    pub fn request(&mut self, tracer: &Tracer, domain: &Domain, cause: Option<Cause>) -> Result<(), Error> {
        self.by_domain.entry(domain.address).or_default().request = Some(cause);
        request_collection(&self.program, tracer, domain)
    }

    /// Makes every minor heap readable again, and keeps it so through the next collection. OCaml 5 maps a minor heap
    /// anew when it ends or changes its size, so that one may be gone already.
    pub fn lift_all(&mut self, tracer: &mut Tracer, thread: ThreadId) -> Result<(), Error> {
        for (&state, quarantine) in &mut self.by_domain {
            let domain = Domain::read(&self.program, state)?;
            if !std::mem::take(&mut quarantine.layers).is_empty() && domain.ceiling < domain.minor_heap().end {
                tracer.protect(thread, domain.ceiling..domain.minor_heap().end, true)?;
            }
            (quarantine.request, quarantine.grace) = (None, 0);
        }
        Ok(())
    }

    /// For a thread that has just emptied a domain's minor heap.
    pub fn after_minor(&mut self, tracer: &mut Tracer, thread: ThreadId, domain: &Domain) -> Result<Ended, Error> {
        let (heap, layout) = (domain.minor_heap(), self.program.series.layout());
        let is_four = !self.program.series.is_multicore();
        let quarantine = self.by_domain.entry(domain.address).or_default();
        if domain.ceiling == heap.end {
            quarantine.layers.clear();
        }
        // The allocation pointer has been reset, but how far it had come has been added to this count.
        let count = domain.word(layout.minor_words);
        let count = if is_four { f64::from_bits(count) as u64 } else { count };
        let used = count.wrapping_sub(std::mem::replace(&mut quarantine.counted, count)).saturating_mul(WORD);
        let lowest = (heap.end - used.min(heap.end - heap.start)).min(domain.ceiling);
        let (request, top) = (quarantine.request.take(), Address(lowest.0 / PAGE * PAGE));
        // One domain's request makes them all collect.
        let is_natural = top < heap.start + LEAST_ROOM || request.is_none() && !shares_collection(&self.program)?;
        let ended = Ended { is_natural, words: (domain.ceiling - lowest) / WORD };

        quarantine.grace = if request.is_some() { GRACE } else { quarantine.grace.saturating_sub(1) };
        // OCaml 4 starts no major cycle while there is a quarantine, so a heap that grows must end it.
        let heap_words = if is_four { domain.word(v4::HEAP_WORDS) } else { 0 };
        if quarantine.layers.is_empty() {
            quarantine.heap_words = heap_words;
        }
        let goes_on = quarantine.grace > 0 && top >= heap.start + LEAST_ROOM && heap_words / 2 <= quarantine.heap_words;
        if !goes_on {
            if !std::mem::take(&mut quarantine.layers).is_empty() {
                tracer.protect(thread, domain.ceiling..heap.end, true)?;
            }
            self.program.ceilings.lock().remove(&domain.address);
            quarantine.grace = 0;
            return Ok(ended);
        }
        for layer in quarantine.layers.iter_mut().filter(|layer| layer.is_open) {
            tracer.protect(thread, layer.range.clone(), false)?;
            layer.is_open = false;
        }
        let protected = quarantine.layers.last().map_or(heap.end, |layer| layer.range.start);
        if top < protected {
            tracer.protect(thread, top..protected, false)?;
            let (cells, cause) = (lowest..domain.ceiling, request.flatten());
            quarantine.layers.push(Layer { range: top..protected, cells, cause, is_open: false });
        }
        self.program.ceilings.lock().insert(domain.address, Ceiling::of(domain, top));
        // `Gc.minor_words` is not to count what is skipped.
        quarantine.counted = count.saturating_sub((heap.end - top) / WORD);
        let count = if is_four { (quarantine.counted as f64).to_bits() } else { quarantine.counted };
        let write = |offset, word: u64| tracer.write(domain.address + offset, &word.to_le_bytes());
        write(layout.minor_words, count)?;
        write(layout.young_ptr, top.0)?;
        if is_four {
            // Below the trigger, OCaml 4 would collect again at once.
            write(v4::YOUNG_TRIGGER, heap.start.0)?;
        }
        let unset = UNSET.to_le_bytes().repeat(MOST_YOUNG_FIELDS as usize);
        tracer.write(top - unset.len() as u64, &unset)?;
        Ok(ended)
    }
}
