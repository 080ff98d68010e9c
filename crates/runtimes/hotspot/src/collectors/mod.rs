//! What each collector says about its heap.

pub mod bitmap;
pub mod cards;
pub mod epsilon;
pub mod g1;
pub mod generational;
pub mod heap;
pub mod shenandoah;
pub mod z;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use tospace_heap::{Generation, HeapError};
use tospace_protocol::Address;

use self::bitmap::Bitmap;
use crate::Result;
use crate::layout::barrier::LoadBarrier;
use crate::vm::Vm;
use crate::vm::releases::FIRST_WITH_CONCURRENT_COLLECTORS;

pub const YOUNG: Generation = Generation(0);
pub const OLD: Generation = Generation(1);
/// G1's objects of half a region or more, which any young collection may free, and none moves.
pub const HUMONGOUS: Generation = Generation(2);

/// Each collector's flag and name, and its family if tospace can read its heap.
const COLLECTORS: [(&str, &str, Option<Family>); 8] = [
    ("UseG1GC", "G1", Some(Family::G1)),
    ("UseSerialGC", "Serial", Some(Family::Serial)),
    ("UseParallelGC", "Parallel", Some(Family::Parallel)),
    ("UseZGC", "ZGC", Some(Family::Z)),
    ("UseShenandoahGC", "Shenandoah", Some(Family::Shenandoah)),
    ("UseEpsilonGC", "Epsilon", Some(Family::Epsilon)),
    ("UseConcMarkSweepGC", "CMS", None),
    ("UseParNewGC", "ParNew", None),
];

fn selected(vm: &Vm) -> Option<(&'static str, Option<Family>)> {
    let flagged = COLLECTORS.iter().find(|(flag, ..)| vm.flag(flag)).map(|&(_, name, family)| (name, family));
    // On a small machine JDK 8 takes Serial, and sets no flag.
    flagged.or((vm.major == 8).then_some(("Serial", Some(Family::Serial))))
}

pub fn name(vm: &Vm) -> &'static str {
    selected(vm).map_or("unknown", |(name, _)| name)
}

fn unknown_build(what: &str) -> HeapError {
    HeapError::Unsupported(format!(
        "this build keeps {what} where tospace cannot find it: use another build of the JDK"
    ))
}

/// The addresses that the Java heap can grow into. ZGC does not record them here.
pub fn reserved(vm: &Vm) -> Result<Range<Address>> {
    let region = vm.static_pointer("Universe::_collectedHeap")? + vm.offset("CollectedHeap::_reserved")?;
    let start = vm.pointer(region, "MemRegion::_start")?;
    Ok(start..start + vm.pointer(region, "MemRegion::_word_size")?.0.wrapping_mul(8))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    Serial,
    Parallel,
    G1,
    Z,
    Shenandoah,
    Epsilon,
}

impl Family {
    pub fn of(vm: &Vm) -> Result<Self> {
        let family = selected(vm).and_then(|(_, family)| family);
        let (case, remedy) = match family {
            None => ("", "run the JVM with G1, Parallel or Serial"),
            Some(Self::Z) if !z::is_generational(vm) => {
                (" with one generation", "use JDK 25, or JDK 21 with -XX:+ZGenerational")
            }
            Some(family)
                if family.is_concurrent() && (!vm.is_known() || vm.major < FIRST_WITH_CONCURRENT_COLLECTORS) =>
            {
                (" in this JDK", "use JDK 21 or 25, or run the JVM with G1")
            }
            Some(family) if family.is_concurrent() && !vm.library.has_symtab() => {
                (" without the symbol table of libjvm.so", "install the JDK's debug symbols")
            }
            Some(family) => return Ok(family),
        };
        Err(HeapError::Unsupported(format!(
            "tospace cannot read the heap of the {} collector{case}: {remedy} (the native commands work as it is)",
            name(vm)
        )))
    }

    /// Whether it moves objects while the program runs.
    pub fn is_concurrent(self) -> bool {
        matches!(self, Self::Z | Self::Shenandoah)
    }

    /// Whether its record of pointers from old objects to young ones is a card table that tospace can check.
    pub fn has_cards(self) -> bool {
        matches!(self, Self::Serial | Self::Parallel | Self::G1)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Usage {
    Eden,
    Survivor,
    /// The survivor space that the next young collection copies to. It holds objects after one that failed.
    Spare,
    Old,
    /// Shared objects that no collection marks or frees.
    Immortal,
    Humongous,
    /// A later region of a humongous object.
    Continued,
    /// A page of ZGC whose objects are sliding within it.
    Compacting,
    Free,
}

/// A space, a region or a page.
#[derive(Clone, Debug)]
pub struct Area {
    pub name: &'static str,
    pub usage: Usage,
    pub range: Range<Address>,
    pub top: Address,
    /// Below this, only [`Collector::last_marks`] tells objects from garbage, whose classes may be gone.
    pub parsable: Address,
}

impl Area {
    pub fn used(&self) -> Range<Address> {
        self.range.start..self.top
    }

    pub fn generation(&self) -> Generation {
        match self.usage {
            Usage::Eden | Usage::Survivor | Usage::Spare | Usage::Free => YOUNG,
            Usage::Old | Usage::Immortal | Usage::Compacting => OLD,
            Usage::Humongous | Usage::Continued => HUMONGOUS,
        }
    }
}

/// Collections started, by kind.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    pub young: u64,
    pub full: u64,
    /// G1's remark and cleanup pauses, if the JVM counts them apart. If not, one of the two counts as young.
    pub sweeps: Option<u64>,
    /// Flips when Serial counts a young collection that it then declines to run, and for as long as one is running.
    pub declined: bool,
}

/// The areas that a young collection evacuates.
#[derive(Clone, Debug, Default)]
pub struct CollectionSet {
    /// In address order.
    pub ranges: Vec<Range<Address>>,
    pub has_old: bool,
}

impl CollectionSet {
    pub fn contains(&self, address: Address) -> bool {
        tospace_heap::holding(&self.ranges, address, |range| range).is_some()
    }
}

pub trait Collector: Send + Sync {
    /// The same collector, with what has been found out about it, read through `vm`.
    fn over(&self, vm: &Arc<Vm>) -> Box<dyn Collector>;

    /// In address order.
    fn areas(&self) -> Result<Vec<Area>>;

    /// At least the areas that hold these sorted addresses.
    fn areas_at(&self, _addresses: &[Address]) -> Result<Vec<Area>> {
        self.areas()
    }

    /// Given the JVM's own totals, which mean something else under each collector.
    fn counts(&self, totals: Counts) -> Result<Counts> {
        Ok(totals)
    }

    /// Valid while a young collection copies.
    fn collection_set(&self) -> Result<CollectionSet> {
        Ok(CollectionSet::default())
    }

    /// While a young collection copies: where its promotions start, in the area that now takes them.
    fn promotion_start(&self) -> Option<Address> {
        None
    }

    /// The bitmap that a full collection marks in; none if it marks in headers.
    fn full_marks(&self) -> Result<Option<Bitmap>> {
        Ok(None)
    }

    /// None unless references can be stale while the program runs.
    fn load_barrier(&self) -> Result<Option<Box<dyn LoadBarrier>>> {
        Ok(None)
    }

    /// The bitmap of the last concurrent marking that was finished.
    fn last_marks(&self) -> Result<Option<Bitmap>> {
        Ok(None)
    }

    /// The collector's own record of the region at an address of the heap, if it has regions.
    fn region_at(&self, _address: Address) -> Result<Option<Address>> {
        Ok(None)
    }

    /// The start of an object at or before an address in the used part of an old area.
    fn object_before(&self, _area: &Area, _address: Address) -> Option<Address> {
        None
    }

    fn descriptors(&self) -> BTreeMap<String, Address>;
}
