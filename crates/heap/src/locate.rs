//! The cell around an address, found by walking from a known start.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use parking_lot::RwLock;
use rayon::prelude::*;
use tospace_job::Job;
use tospace_protocol::Address;

use crate::view::holding;
use crate::walk::{Batch, Span, walk};
use crate::{CellKind, Extent, HeapError, HeapView, Object, Role, Scanner};

/// One cell start is remembered for so many bytes.
const CARD: u64 = 2048;
/// Cards in one entry of the map.
const SHEET: u64 = 256;
const NO_START: u16 = u16::MAX;
/// Walking this far costs about as much as starting afresh.
const NEAR: u64 = 4 << 10;
/// So many addresses are worth another thread.
const PART: usize = if cfg!(test) { 16 } else { 4096 };

/// What is at an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Located {
    /// `role` is that of the object's extent.
    Object { object: Object, role: Role },
    /// The old copy of a moved object, and where the new one is.
    Forwarder { object: Object, to: Option<Address> },
    /// An object that the collector has found dead and not yet swept.
    Garbage,
    /// Filler, or the part of a space that holds no cell.
    Free,
    /// From-space outside an analysis.
    Vacated,
    /// In no space.
    Outside,
    /// Among cells that cannot be parsed, for the reason given.
    Unknown(&'static str),
}

/// What is at each address, in one pass. To ask again in the same pause, keep [`StartTable`].
pub fn locate(view: &dyn HeapView, addresses: &[Address], job: &Job) -> Result<Vec<Located>, HeapError> {
    StartTable::default().locate(view, addresses, job)
}

/// Sparse cell starts that earlier walks of one view came by. They take 0.1% of the bytes walked.
#[derive(Debug, Default)]
pub struct StartTable {
    /// For each card, the offset of a cell that starts in it.
    sheets: RwLock<BTreeMap<u64, Box<[u16; SHEET as usize]>>>,
}

/// What one stretch of a walk came by.
#[derive(Default)]
struct Seen {
    /// By index into the sorted addresses.
    answers: Vec<(usize, Located)>,
    starts: Vec<Address>,
}

impl StartTable {
    /// What is at each address of the view that these starts belong to.
    pub fn locate(&self, view: &dyn HeapView, addresses: &[Address], job: &Job) -> Result<Vec<Located>, HeapError> {
        let mut sorted: Vec<(Address, usize)> = addresses.iter().copied().zip(0..).collect();
        sorted.sort_unstable();
        let extents = view.extents()?;
        let mut answers = vec![Located::Outside; addresses.len()];
        let mut held = Vec::new();
        sorted.retain(|&(address, index)| {
            let extent = holding(extents, address, |extent| &extent.range);
            match (extent, view.space_at(address)) {
                (Some(extent), _) => held.push((extent, address)),
                (None, Some(space)) if space.role == Role::Vacated => answers[index] = Located::Vacated,
                (None, Some(_)) => answers[index] = Located::Free,
                (None, None) => {}
            }
            extent.is_some()
        });
        let spans = self.plan(view, &held);
        let walked = walk(view, spans, (job, "finding objects"), Seen::default, |seen, batch| {
            seen.note(batch, &sorted);
            ControlFlow::Continue(())
        })?;
        for &(address, index) in &sorted {
            let unparsed = holding(&walked.unparsed, address, |unparsed| &unparsed.range);
            answers[index] = Located::Unknown(unparsed.map_or("the runtime's tables disagree", |it| it.cause.reason()));
        }
        for seen in walked.parts {
            seen.answers.into_iter().for_each(|(place, located)| answers[sorted[place].1] = located);
            self.keep(&seen.starts);
        }
        Ok(answers)
    }

    /// Spans that reach each of some addresses, which are in order.
    fn plan<'a>(&self, view: &dyn HeapView, addresses: &[(&'a Extent, Address)]) -> Vec<Span<'a>> {
        // Where to walk from, unless that is the address before. The runtime's table may cost a read for each.
        let start = |decoder: &mut Box<dyn Scanner + '_>, index: usize| {
            let (extent, address) = addresses[index];
            let earlier = addresses[..index].last().filter(|it| std::ptr::eq(it.0, extent)).map(|it| it.1);
            let floor = earlier.unwrap_or(extent.range.start);
            let mut start =
                if address - floor > NEAR || earlier.is_none() { self.before(address, floor) } else { floor };
            if address - start > NEAR {
                start = decoder.cell_before(address).filter(|cell| (start..=address).contains(cell)).unwrap_or(start);
            }
            (earlier.is_none() || start - floor > NEAR).then_some(start)
        };
        let part = |first: usize| {
            let mut decoder = view.decoder();
            Vec::from_iter((first..addresses.len().min(first + PART)).map(|index| start(&mut decoder, index)))
        };
        let starts = match addresses.len() {
            ..=PART => part(0),
            count => (0..count).into_par_iter().step_by(PART).flat_map_iter(part).collect(),
        };
        let mut spans = Vec::<Span>::new();
        for (&(extent, address), start) in addresses.iter().zip(starts) {
            match start {
                Some(start) => spans.push(Span { extent, start, until: address + 1 }),
                None => spans.last_mut().expect("an extent's first address has a start").until = address + 1,
            }
        }
        spans
    }

    /// The last start in `floor..=address`, or else `floor`.
    fn before(&self, address: Address, floor: Address) -> Address {
        let (sheets, last) = (self.sheets.read(), address.0 / CARD);
        let cards = sheets.range(floor.0 / CARD / SHEET..=last / SHEET).rev().flat_map(|(&sheet, offsets)| {
            let count = SHEET.min(last - sheet * SHEET + 1) as usize;
            offsets[..count].iter().enumerate().rev().map(move |(card, &offset)| (sheet * SHEET + card as u64, offset))
        });
        let starts = cards.filter(|&(_, offset)| offset != NO_START);
        let mut starts = starts.map(|(card, offset)| Address(card * CARD + u64::from(offset)));
        starts.find(|&start| start <= address).map_or(floor, |start| start.max(floor))
    }

    fn keep(&self, starts: &[Address]) {
        let mut sheets = self.sheets.write();
        for run in starts.chunk_by(|one, next| one.0 / CARD / SHEET == next.0 / CARD / SHEET) {
            let sheet = sheets.entry(run[0].0 / CARD / SHEET).or_insert_with(|| Box::new([NO_START; SHEET as usize]));
            for start in run {
                let offset = &mut sheet[(start.0 / CARD % SHEET) as usize];
                *offset = (*offset).min((start.0 % CARD) as u16);
            }
        }
    }
}

impl Seen {
    fn note(&mut self, batch: &mut Batch<'_>, sorted: &[(Address, usize)]) {
        let entries = batch.entries;
        let mut card = self.starts.last().map_or(u64::MAX, |start| start.0 / CARD);
        for entry in entries {
            if entry.start.0 / CARD != card {
                card = entry.start.0 / CARD;
                self.starts.push(entry.start);
            }
        }
        let first = sorted.partition_point(|&(address, _)| address < entries[0].start);
        for (place, &(address, _)) in sorted.iter().enumerate().skip(first) {
            let Some(entry) = entries.get(entries.partition_point(|entry| entry.end() <= address)) else { break };
            let located = match (entry.kind, entry.object(&batch.shape())) {
                (CellKind::Forwarder(_), Some(object)) => Located::Forwarder { object, to: batch.forwardee(entry) },
                (_, Some(object)) => Located::Object { object, role: batch.extent.role },
                (CellKind::Garbage, None) => Located::Garbage,
                (_, None) => Located::Free,
            };
            self.answers.push((place, located));
        }
    }
}

/// The object that a pointer read from the heap leads to, or its copy. It trusts the header there, and walks nothing.
pub fn object_at(view: &dyn HeapView, decoder: &mut dyn crate::Scanner, pointer: Address) -> Option<Object> {
    let shape = view.shape();
    let start = pointer - shape.header_before;
    view.space_at(start)?;
    let mut head = view.memory().bytes_up_to(start, shape.head_bytes);
    head.resize(shape.head_bytes, 0);
    let cell = decoder.cell(start, &head).ok()?;
    let (address, type_id) = match cell.kind {
        CellKind::Object(type_id) => (pointer, type_id),
        CellKind::Forwarder(type_id) => (decoder.forwardee(start, &head)?, type_id),
        CellKind::Filler | CellKind::Garbage => return None,
    };
    Some(Object { address, size: cell.size, type_id })
}
