//! The collector's record of pointers from old objects to young ones.
//!
//! A write barrier marks a card. G1 then *refines* marked cards: it cleans each, and enters it in the card set of every
//! region that it points into.

mod card_set;
mod unfinished;

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tospace_heap::{HeapError, HeapView, Object, Parse, Remembered, holding};
use tospace_protocol::Address;

use self::card_set::CardSet;
use self::unfinished::Unfinished;
use crate::Result;
use crate::collectors::cards::{card_shift, card_table};
use crate::collectors::{Area, Usage, YOUNG};
use crate::layout::classes::Form;
use crate::view::View;

/// Where the card table is, and what a card stands for.
#[derive(Clone, Copy)]
struct Table {
    /// The entry for the card at address zero.
    base: Address,
    shift: u32,
}

/// Only G1 has one.
type SetOfArea = Result<Option<Arc<CardSet>>>;

pub struct Record<'a> {
    view: &'a View,
    table: Table,
    clean: u8,
    /// The used part of each old area, with its cards.
    old: Vec<(Range<Address>, Vec<u8>)>,
    /// Each young area, with its card set once that has been needed.
    young: Vec<(Range<Address>, OnceLock<SetOfArea>)>,
    /// From the first young area to the last.
    young_hull: Range<Address>,
    /// By address, since regions may share one.
    card_sets: Mutex<FxHashMap<Address, Arc<CardSet>>>,
    unfinished: OnceLock<Result<Unfinished>>,
    doubt: OnceLock<HeapError>,
}

impl<'a> Record<'a> {
    pub fn read(view: &'a View) -> Result<Self> {
        let (vm, shift) = (&view.heap.vm, card_shift(&view.heap.vm));
        let base = vm.pointer(card_table(vm)?, "CardTable::_byte_map_base")?;
        let used = view.areas.iter().filter(|area| !area.used().is_empty());
        let (young, old): (Vec<_>, Vec<_>) = used.partition(|area| area.generation() == YOUNG);
        let with_cards = |area: &Area| {
            let count = (area.top - area.range.start).div_ceil(1 << shift);
            Ok((area.used(), vm.memory().bytes(base + (area.range.start.0 >> shift), count as usize)?))
        };
        // An area that is not parsed may have any size.
        let extents = view.extents()?;
        let is_parsed = |area: &&Area| {
            holding(extents, area.range.start, |it| &it.range).is_some_and(|it| !matches!(it.parse, Parse::Unknown(_)))
        };
        let old = old.into_iter().filter(|area| area.usage != Usage::Immortal).filter(is_parsed);
        let hull = young.first().zip(young.last()).map(|(first, last)| first.range.start..last.range.end);
        Ok(Self {
            view,
            table: Table { base, shift },
            clean: vm.constant("CardTable::clean_card")? as u8,
            old: old.map(with_cards).collect::<Result<_>>()?,
            young: young.iter().map(|area| (area.range.clone(), OnceLock::new())).collect(),
            young_hull: hull.unwrap_or_default(),
            card_sets: Mutex::default(),
            unfinished: OnceLock::new(),
            doubt: OnceLock::new(),
        })
    }

    fn card_set(&self, young: Address) -> SetOfArea {
        let heap = &self.view.heap;
        let Some(region) = heap.collector.region_at(young)? else { return Ok(None) };
        let (address, mut known) = (card_set::of_region(heap, region)?, self.card_sets.lock());
        if let Some(set) = known.get(&address) {
            return Ok(Some(set.clone()));
        }
        let set = Arc::new(CardSet::read(heap, address, self.table.shift)?);
        Ok(Some(known.entry(address).or_insert(set).clone()))
    }

    #[inline(never)]
    fn is_missing(&self, holder: &Object, slot: Address, value: Address) -> Result<bool> {
        let old = holding(&self.old, slot, |(used, _)| used);
        let (Some((used, cards)), Some((_, set))) = (old, holding(&self.young, value, |(range, _)| range)) else {
            return Ok(false);
        };
        let is_clean = |address| cards.get(((address - used.start) >> self.table.shift) as usize) == Some(&self.clean);
        // A store to a field may mark the card of the object's header in place of its own.
        if !is_clean(slot) || !is_clean(holder.address) && !self.is_marked_precisely(holder) {
            return Ok(false);
        }
        let set = set.get_or_init(|| self.card_set(value));
        if set.iter().flatten().any(|set| set.has(slot)) {
            return Ok(false);
        }
        let unfinished = self.unfinished.get_or_init(|| Unfinished::read(self.view, self.table));
        let unfinished = unfinished.as_ref().map_err(Clone::clone)?;
        if unfinished.covers(holder, slot) {
            return Ok(false);
        }
        match (set, unfinished.is_changing_sets) {
            (Ok(Some(_)) | Err(_), true) => Err(HeapError::Unsupported("G1 may be changing a card set".into())),
            (set, _) => set.clone().map(|_| true),
        }
    }

    fn is_marked_precisely(&self, holder: &Object) -> bool {
        matches!(self.view.heap.classes.by_id(holder.type_id).form, Form::Array(_))
    }
}

impl Remembered for Record<'_> {
    fn lacks(&self, holder: &Object, slot: Address, value: Address) -> bool {
        self.young_hull.contains(&value)
            && self.is_missing(holder, slot, value).unwrap_or_else(|why| {
                self.doubt.get_or_init(|| why);
                false
            })
    }

    fn doubt(&self) -> Option<&HeapError> {
        self.doubt.get()
    }
}
