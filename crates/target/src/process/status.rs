//! A thread's `/proc/ID/status`.

use std::fmt::Display;
use std::{fs, io};

/// The file's text. Threads name themselves, so it need not be UTF-8.
pub(crate) struct Status(String);

impl Status {
    /// `id` is a thread's id, or `self`.
    pub fn of(id: impl Display) -> io::Result<Self> {
        Ok(Self(String::from_utf8_lossy(&fs::read(format!("/proc/{id}/status"))?).into_owned()))
    }

    /// Empty if the kernel has no such field.
    pub fn text(&self, field: &str) -> &str {
        self.0.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(":\t")).unwrap_or_default()
    }

    pub fn numbers(&self, field: &str) -> impl Iterator<Item = u32> {
        self.text(field).split_whitespace().filter_map(|number| number.parse().ok())
    }

    pub fn number(&self, field: &str) -> u32 {
        self.numbers(field).next().unwrap_or(0)
    }

    /// Whether the calling thread has a seccomp filter.
    pub fn is_confined() -> bool {
        Self::of("thread-self").map_or(true, |status| status.number("Seccomp") != 0)
    }

    /// With one, a return to an address that no call has pushed is fatal.
    pub fn has_shadow_stack(&self) -> bool {
        self.text("x86_Thread_features").contains("shstk")
    }

    pub fn has_ended(&self) -> bool {
        self.text("State").starts_with(['Z', 'X'])
    }

    /// A set of signals or capabilities.
    pub fn mask(&self, field: &str) -> u64 {
        u64::from_str_radix(self.text(field), 16).unwrap_or(0)
    }
}
