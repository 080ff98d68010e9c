//! Mistakes that collectors and runtimes really make, each behind a switch.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

#[derive(Clone, Copy)]
pub enum Bug {
    /// The collector overlooks the cache.
    ForgottenRoot,
    /// The collector overlooks a pair's tail.
    FieldNotScanned,
    /// A text's header leaves its length word out of its size.
    WrongSize,
    /// The bounds check on vectors is off by one.
    Overrun,
}

static SWITCHES: AtomicU8 = AtomicU8::new(0);

impl Bug {
    pub fn named(name: &str) -> Option<Self> {
        match name {
            "forgotten-root" => Some(Self::ForgottenRoot),
            "field-not-scanned" => Some(Self::FieldNotScanned),
            "wrong-size" => Some(Self::WrongSize),
            "overrun" => Some(Self::Overrun),
            _ => None,
        }
    }

    pub fn switch_on(self) {
        SWITCHES.fetch_or(1 << self as u8, Relaxed);
    }

    #[inline]
    pub fn is_on(self) -> bool {
        SWITCHES.load(Relaxed) & 1 << self as u8 != 0
    }
}
