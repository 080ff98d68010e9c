//! Threads that make garbage on their own, and check what they keep.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{Builder, JoinHandle, sleep};
use std::time::Duration;

use crate::heap::HEAP;
use crate::mutator::Mutator;
use crate::object::{Object, as_integer, integer};

const KEPT: u64 = 32;

#[derive(Default)]
pub struct Churn {
    stop: Arc<AtomicBool>,
    threads: Vec<JoinHandle<()>>,
}

impl Churn {
    /// Adds a thread, which rests after each round of about 2 KB. False if there is no room for one.
    pub fn start(&mut self, rest: Duration) -> bool {
        let (index, stop) = (self.threads.len() + 1, self.stop.clone());
        if index == HEAP.mutators.len() {
            return false;
        }
        let thread = Builder::new().name(format!("churn-{index}")).spawn(move || churn(index, rest, &stop));
        thread.map(|thread| self.threads.push(thread)).is_ok()
    }

    /// The caller must be parked.
    pub fn stop(&mut self) {
        self.stop.store(true, Relaxed);
        self.threads.drain(..).for_each(|thread| thread.join().expect("a panic aborts"));
        self.stop.store(false, Relaxed);
    }
}

fn churn(index: usize, rest: Duration, stop: &AtomicBool) {
    let mut mutator = Mutator::enter(index);
    mutator.vector(KEPT);
    for round in (0..).take_while(|_| !stop.load(Relaxed)) {
        for turn in 0..KEPT {
            if let Some(pair) = Object::of(Object(mutator.peek(0)).word(1 + turn).get()) {
                let number = f64::from_bits(Object(pair.word(2).get()).word(1).get());
                let whole = as_integer(pair.word(1).get()) == Some(round - 1) && number == turn as f64;
                assert!(whole, "the heap is corrupt: a kept pair has changed");
            }
            mutator.text("garbage");
            mutator.pop();
            mutator.push(integer(round));
            mutator.float(turn as f64);
            mutator.pair();
            let pair = mutator.pop();
            Object(mutator.peek(0)).word(1 + turn).set(pair);
        }
        if !rest.is_zero() {
            mutator.parked(|| sleep(rest));
        }
    }
}
