//! Cheney's algorithm. Every other thread is parked while it runs.

use std::sync::atomic::Ordering::Relaxed;

use crate::bugs::Bug;
use crate::heap::{CACHE, HEAP, Phase, Space, Word};
use crate::object::{Kind, Object};

/// What `--debug` leaves in freed space.
const POISON: u64 = 0xdead_beef_dead_beef;

/// `interlude` runs once the roots are copied.
#[inline(never)]
pub fn collect(interlude: Option<fn()>) {
    HEAP.mutators.iter().for_each(|mutator| mutator.buffer.retire());
    let index = HEAP.active.get();
    let (from, to) = (&HEAP.spaces[index as usize], &HEAP.spaces[1 - index as usize]);
    HEAP.from.set(index);
    HEAP.enter(Phase::Copying);
    HEAP.active.set(1 - index);

    HEAP.globals().iter().for_each(|global| forward(&global.value, from, to));
    HEAP.mutators.iter().flat_map(|mutator| mutator.values()).for_each(|slot| forward(slot, from, to));
    if !Bug::ForgottenRoot.is_on() {
        forward(&CACHE, from, to);
    }
    HEAP.immortal.objects().for_each(|object| scan(object, from, to));
    if let Some(interlude) = interlude {
        interlude();
    }
    let mut grey = Object(to.start.get());
    while grey.0 < to.top.get() {
        scan(grey, from, to);
        grey.0 += grey.size();
    }

    release(from);
    HEAP.enter(Phase::Idle);
}

fn scan(object: Object, from: &Space, to: &Space) {
    let mut slots = object.slots();
    if Bug::FieldNotScanned.is_on() && object.kind() == Kind::Pair {
        slots.end -= 1;
    }
    slots.for_each(|index| forward(object.word(index), from, to));
}

fn forward(slot: &Word, from: &Space, to: &Space) {
    let Some(object) = Object::of(slot.get()).filter(|object| from.used().contains(&object.0)) else { return };
    let header = object.word(0);
    if header.get() & 1 == 0 {
        let copy = to.top.get();
        object.copy_to(copy);
        to.top.set(copy + object.size());
        header.set(copy | 1);
    }
    slot.set(header.get() & !1);
}

#[inline(never)]
fn release(from: &Space) {
    HEAP.enter(Phase::Releasing);
    let used = from.used();
    if HEAP.debug.load(Relaxed) {
        used.clone().step_by(8).for_each(|address| Word::at(address).set(POISON));
    }
    from.top.set(used.start);
    HEAP.collections.set(HEAP.collections.get() + 1);
}
