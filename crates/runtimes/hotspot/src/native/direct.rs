//! The JDK's own count of its direct buffers, which `-XX:MaxDirectMemorySize` limits.

use std::sync::{Arc, OnceLock};

use tospace_protocol::{Address, Tally};
use tospace_target::{Snapshot, words_in};

use crate::collectors::Family;
use crate::collectors::heap::Heap;
use crate::layout::classes::Classes;
use crate::vm::{Vm, gather, uint_in};
use crate::{Result, damaged};

const BITS: &str = "java/nio/Bits";
/// Two of its statics, each an `AtomicLong`, as new and old JDKs name them.
const COUNTERS: [[&str; 2]; 2] = [["RESERVED_MEMORY", "reservedMemory"], ["COUNT", "count"]];
/// A collection may be moving the counters while they are read.
const ATTEMPTS: usize = 3;

#[derive(Default)]
pub struct DirectBuffers {
    /// The boot loader unloads nothing.
    bits: OnceLock<Address>,
}

impl DirectBuffers {
    /// False where a reference may be stale for long, and tospace does not have the collector's load barrier.
    pub fn can_be_read(vm: &Vm) -> bool {
        Family::of(vm).is_ok() || !(vm.flag("UseZGC") || vm.flag("UseShenandoahGC"))
    }

    /// `None` until the program has made one.
    pub fn tally(&self, vm: &Arc<Vm>) -> Result<Option<Tally>> {
        if !Self::can_be_read(vm) {
            return Ok(None);
        }
        let plain = Classes::new(vm)?;
        let found = self.bits.get().map_or_else(|| find_bits(&plain), |&bits| Ok(Some(bits)))?;
        let Some(&bits) = found.map(|bits| self.bits.get_or_init(|| bits)) else { return Ok(None) };
        let attempt = || match Family::of(vm).is_ok_and(Family::is_concurrent) {
            true => read(&Heap::open(vm)?.over(&Snapshot::new(vm.modules.target().clone(), Vec::new()))?.classes, bits),
            false => read(&plain, bits),
        };
        (1..ATTEMPTS).fold(attempt(), |outcome, _| outcome.or_else(|_| attempt()))
    }
}

/// The boot loader is the oldest, and so the last of the list.
fn find_bits(classes: &Classes) -> Result<Option<Address>> {
    let vm = &classes.vm;
    let Some(&boot) = classes.loader_records()?.last() else {
        return Ok(None);
    };
    let klasses = classes.list(vm.pointer(boot, "ClassLoaderData::_klasses")?, "Klass::_next_link")?;
    let (name, length) = (vm.offset("Klass::_name")?, vm.offset("Symbol::_length")?);
    let names = Vec::from_iter(words_in(&gather(vm.memory(), klasses.iter().map(|&it| it + name), 8)?).map(Address));
    let lengths = gather(vm.memory(), names.iter().map(|&it| it + length), 2)?;
    let is_bits = |&index: &usize| {
        uint_in(&lengths, 2 * index as u64, 2) == BITS.len() as u64
            && classes.symbol(names[index]).is_ok_and(|it| it == BITS)
    };
    let found = (0..klasses.len()).find(is_bits).map(|index| klasses[index]);
    Ok(found.filter(|&klass| classes.is_loaded(klass).unwrap_or(false)))
}

fn read(classes: &Classes, bits: Address) -> Result<Option<Tally>> {
    let (memory, layout) = (classes.vm.memory(), &classes.layout);
    let Some(mirror) = classes.mirror(bits)? else { return Ok(None) };
    let (statics, moving) = (classes.statics(mirror)?, || damaged(mirror, "a collection is moving the JDK's count"));
    let counter = |names: [&str; 2]| {
        let field = statics.iter().find(|field| names.contains(&&*field.name)).ok_or_else(moving)?;
        let slot = || memory.uint(mirror + field.offset, layout.pointers.width.into());
        let reference = slot()?;
        // The class may not be initialised yet.
        let Some(counter) = classes.decode(reference) else { return Ok(0) };
        let class = classes.read(layout.klass(layout.key(&memory.bytes(counter, layout.head_bytes)?)))?;
        let value = memory.u64(counter + classes.field_offset(&class, "value")?)?;
        let is_sound = &*class.name == "java.util.concurrent.atomic.AtomicLong" && slot()? == reference;
        if is_sound && classes.mirror(bits)? == Some(mirror) { Ok(value as i64) } else { Err(moving()) }
    };
    let tally = Tally { bytes: counter(COUNTERS[0])?, count: counter(COUNTERS[1])? };
    Ok(Some(tally).filter(|tally| tally.count > 0))
}
