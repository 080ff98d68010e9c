//! A described VM's record of old-to-young pointers.

use parking_lot::Mutex;
use rustc_hash::FxHashSet;
use tospace_heap::{HeapError, HeapView, Object, Remembered};
use tospace_target::{Address, PageCache};

use super::View;
use crate::areas::Stage;
use crate::description::{MOST, RememberedRule};
use crate::expression::Local;

pub(crate) struct Record<'a> {
    view: &'a View,
    slots: FxHashSet<Address>,
    objects: FxHashSet<Address>,
    pages: Mutex<PageCache<'a>>,
}

impl<'a> Record<'a> {
    /// `None` if there is no record, or if the collector or a barrier may be changing it.
    pub fn read(view: &'a View) -> Result<Option<Self>, HeapError> {
        let rules = &view.description.remembered;
        if rules.is_empty() || view.busy || !matches!(view.areas.stage, Stage::Mutating | Stage::Opening) {
            return Ok(None);
        }
        let (mut slots, mut objects, mut pages) =
            (FxHashSet::default(), FxHashSet::default(), PageCache::new(view.memory()));
        for rule in rules {
            let (repeat, entry, set) = match rule {
                RememberedRule::Slots(repeat, entry) => (repeat, entry, &mut slots),
                RememberedRule::Objects(repeat, entry) => (repeat, entry, &mut objects),
                RememberedRule::Covers(_) => continue,
            };
            repeat.each(&mut view.context(&mut pages), MOST, |context| {
                set.insert(entry.address(context)?);
                Ok(())
            })?;
        }
        Ok(Some(Self { view, slots, objects, pages: Mutex::new(pages) }))
    }

    /// A test that cannot be made is no proof of a missing barrier.
    fn covers(&self, holder: &Object, slot: Address) -> bool {
        let (description, mut pages) = (&self.view.description, self.pages.lock());
        let context = &mut self.view.context(&mut pages);
        context.look_at(holder.address, description.objects.header_before, &[]);
        context.set(Local::Slot, slot.0);
        description.remembered.iter().any(|rule| match rule {
            RememberedRule::Covers(covers) => covers.attempt(context) != Some(0),
            _ => false,
        })
    }
}

impl Remembered for Record<'_> {
    fn lacks(&self, holder: &Object, slot: Address, value: Address) -> bool {
        let areas = &self.view.areas;
        let (Some(from), Some(to)) = (areas.at(slot), areas.at(value - self.view.description.objects.header_before))
        else {
            return false;
        };
        // A space of roots is scanned in every collection.
        let needed = !from.roots && to.generation < from.generation;
        needed && !self.slots.contains(&slot) && !self.objects.contains(&holder.address) && !self.covers(holder, slot)
    }
}
