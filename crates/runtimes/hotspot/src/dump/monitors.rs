//! What the JVM's own records say of monitors, where frames say nothing.

use tospace_protocol::Address;

use crate::Result;
use crate::layout::classes::Classes;
use crate::layout::{MARKED, WORD};
use crate::vm::Vm;

/// The low bits of the mark word of an object that has an `ObjectMonitor`. With none set, its owner has not needed one.
const INFLATED: u64 = 2;
const LOCK_STACK_CAPACITY: u64 = 8;

/// One `JavaThread`.
pub struct Locker<'a> {
    classes: &'a Classes,
    vm: &'a Vm,
    thread: Address,
}

/// An `ObjectMonitor`, and its object.
#[derive(Clone, Copy)]
pub struct Monitor {
    pub address: Address,
    pub object: Address,
}

impl<'a> Locker<'a> {
    pub fn new(classes: &'a Classes, thread: Address) -> Self {
        Self { classes, vm: &classes.vm, thread }
    }

    /// The monitor that it is entering.
    pub fn pending(&self) -> Result<Option<Monitor>> {
        self.monitor("JavaThread::_current_pending_monitor")
    }

    /// The monitor on which it has called `wait`.
    pub fn waiting(&self) -> Result<Option<Monitor>> {
        self.monitor("JavaThread::_current_waiting_monitor")
    }

    fn monitor(&self, field: &str) -> Result<Option<Monitor>> {
        let address = self.vm.pointer(self.thread, field)?;
        let handle = if address.is_null() { address } else { self.vm.slot(address, "ObjectMonitor::_object")? };
        Ok(self.classes.in_handle(handle)?.map(|object| Monitor { address, object }))
    }

    fn is_on_stack(&self, address: Address) -> Result<bool> {
        let base = self.vm.pointer(self.thread, "JavaThread::_stack_base")?;
        Ok(base - address <= self.vm.pointer(self.thread, "JavaThread::_stack_size")?.0)
    }

    /// The objects that it has locked with no monitor, under lightweight locking.
    pub fn lock_stack(&self) -> Result<Vec<Address>> {
        let Ok(offset) = self.vm.offset("JavaThread::_lock_stack") else { return Ok(Vec::new()) };
        // The top is counted from the thread.
        let top = self.vm.int(self.thread + offset, "LockStack::_top")?;
        let base = offset + self.vm.offset("LockStack::_base[0]")?;
        let count = (u64::from(top).saturating_sub(base) / WORD).min(LOCK_STACK_CAPACITY);
        let colour = self.classes.stack_colours(self.thread)?.of_caller(Address::NULL);
        let words = self.vm.memory().words(self.thread + base, count as usize)?;
        Ok(words.into_iter().map(|word| self.classes.in_frame(Address(word), colour)).collect())
    }

    /// A monitor names its owner by its address, by a lock word on its stack or, since JDK 24, by its id.
    pub fn owns(&self, monitor: Address) -> Result<bool> {
        let (vm, owner) = (self.vm, self.vm.pointer(monitor, "ObjectMonitor::_owner")?);
        Ok(match vm.has("JavaThread::_monitor_owner_id") {
            true => owner == vm.pointer(self.thread, "JavaThread::_monitor_owner_id")?,
            false => owner == self.thread || self.is_on_stack(owner)?,
        })
    }

    /// Whether an object's lock is biased towards this thread. Its header is then the same whether it is held or not.
    pub fn has_bias(&self, object: Address) -> bool {
        const BIASED: u64 = 5;
        /// Below the owner come an epoch, a spare bit, the age and three bits of tag.
        const OWNER: u64 = !0x3ff;
        self.vm.flag("UseBiasedLocking")
            && self.vm.memory().u64(object).is_ok_and(|mark| mark & 7 == BIASED && mark & OWNER == self.thread.0)
    }

    /// Whether an object's header says that this thread has locked it.
    pub fn has_marked(&self, object: Address) -> Result<bool> {
        let mark = self.vm.memory().u64(object)?;
        match mark & MARKED {
            0 => self.is_on_stack(Address(mark)),
            INFLATED if !self.vm.flag("UseObjectMonitorTable") => self.owns(Address(mark - INFLATED)),
            _ => Ok(false),
        }
    }
}
