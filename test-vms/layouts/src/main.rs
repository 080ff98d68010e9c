//! Rust declarations of the forms that a description may have to name. They stand until a line is read.

#![expect(dead_code, reason = "tospace alone reads the fields")]

use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering};
use std::sync::{Mutex, OnceLock};

struct Space {
    top: AtomicUsize,
    next: Option<Box<Space>>,
}

enum Phase {
    Idle,
    Copying,
}

struct Heap {
    spaces: Vec<Space>,
    words: Box<[u32]>,
    pair: (u8, i32),
    phase: Phase,
}

static ONCE: OnceLock<Heap> = OnceLock::new();
static LOCKED: Mutex<Option<Box<Heap>>> = Mutex::new(None);
static SHARED: AtomicPtr<u16> = AtomicPtr::new(std::ptr::null_mut());

fn heap() -> Heap {
    let space = |top: usize, next| Space { top: top.into(), next };
    let spaces = vec![space(1, None), space(2, Some(Box::new(space(3, None))))];
    Heap { spaces, words: Box::new([4, 5]), pair: (6, -7), phase: Phase::Copying }
}

fn main() {
    ONCE.get_or_init(heap);
    *LOCKED.lock().unwrap() = Some(Box::new(heap()));
    SHARED.store(Box::leak(Box::new(8)), Ordering::Relaxed);
    println!("ready");
    std::io::stdin().read_line(&mut String::new()).unwrap();
}
