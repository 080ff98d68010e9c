//! The JVM's `CollectedHeap`: its collector, its classes and its count of collections.

use std::ops::Range;
use std::sync::Arc;

use tospace_protocol::Address;
use tospace_target::Snapshot;

use super::epsilon::Epsilon;
use super::g1::G1;
use super::generational::Generational;
use super::shenandoah::Shenandoah;
use super::z::Zgc;
use super::{Collector, Counts, Family, reserved};
use crate::Result;
use crate::layout::classes::Classes;
use crate::vm::Vm;

/// A JVM's heap, and all that lasts from one pause to the next.
pub struct Heap {
    pub vm: Arc<Vm>,
    pub classes: Arc<Classes>,
    pub family: Family,
    pub collector: Box<dyn Collector>,
    /// The JVM's `CollectedHeap`.
    pub address: Address,
    pub reserved: Range<Address>,
    /// The lock that a thread holds while it has a collection run. It is not exported.
    lock: Option<Address>,
}

impl Heap {
    pub fn open(vm: &Arc<Vm>) -> Result<Self> {
        let (family, classes) = (Family::of(vm)?, Arc::new(Classes::new(vm)?));
        let address = vm.static_pointer("Universe::_collectedHeap")?;
        let mut reserved = reserved(vm)?;
        let collector: Box<dyn Collector> = match family {
            Family::G1 => Box::new(G1::open(vm, address, reserved.clone())?),
            Family::Epsilon => Box::new(Epsilon::open(vm, address)?),
            Family::Shenandoah => Box::new(Shenandoah::open(vm, address, reserved.clone())?),
            Family::Z => {
                let zgc = Zgc::open(vm, address)?;
                reserved = zgc.reserved.clone();
                Box::new(zgc)
            }
            _ => Box::new(Generational::open(vm, family, address, classes.layout.alignment)?),
        };
        let lock = vm.symbol("Heap_lock").ok().map(|lock| vm.memory().pointer(lock)).transpose()?;
        Ok(Self { vm: vm.clone(), classes, family, collector, address, reserved, lock })
    }

    /// The same heap in a snapshot.
    pub fn over(&self, snapshot: &Arc<Snapshot>) -> Result<Arc<Self>> {
        let vm = self.vm.over(self.vm.modules.over(snapshot));
        let collector = self.collector.over(&vm);
        let classes = self.classes.over(&vm, collector.load_barrier()?);
        Ok(Arc::new(Self { vm, classes, collector, reserved: self.reserved.clone(), ..*self }))
    }

    /// The thread that holds the heap's lock, as one does throughout every collection; null if none is known to.
    pub fn lock_owner(&self) -> Result<Address> {
        self.lock.map_or(Ok(Address::NULL), |lock| self.vm.pointer(lock, "Mutex::_owner"))
    }

    /// The JVM's own flag, which is raised a little after a collection has begun, and lowered a little before it ends.
    pub fn is_collecting(&self) -> Result<bool> {
        Ok(self.vm.memory().u8(self.address + self.vm.offset("CollectedHeap::_is_stw_gc_active")?)? != 0)
    }

    pub fn counts(&self) -> Result<Counts> {
        // The count of full collections is not exported, and follows the count of all.
        let both = self.vm.memory().u64(self.address + self.vm.offset("CollectedHeap::_total_collections")?)?;
        let (all, full) = (both & 0xffff_ffff, both >> 32);
        self.collector.counts(Counts { young: all.saturating_sub(full), full, ..Counts::default() })
    }
}
