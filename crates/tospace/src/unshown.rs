//! Moves that the prompt has received and not printed. They may come a hundred times a second, so they wait for a
//! command that prints them.

use std::collections::VecDeque;

use tospace_protocol::methods::Notification;
use tospace_protocol::{Collected, Notice};

/// Past this the oldest collections are dropped, and counted as `skipped`.
const MOST_MOVES: usize = 100_000;

#[derive(Default)]
pub struct UnshownMoves {
    collections: VecDeque<Collected>,
    moves: usize,
    skipped: u64,
}

impl UnshownMoves {
    /// Keeps the moves of a collection whose deaths and losses have been printed.
    pub fn push(&mut self, Collected { gc, moved, .. }: Collected) {
        if moved.is_empty() {
            return;
        }
        self.moves += moved.len();
        self.collections.push_back(Collected { gc, moved, ..Collected::default() });
        while self.moves > MOST_MOVES && self.collections.len() > 1 {
            self.moves -= self.collections.pop_front().map_or(0, |oldest| oldest.moved.len());
            self.skipped += 1;
        }
    }

    pub fn pop(&mut self) -> Option<Notice> {
        let mut oldest = self.collections.pop_front()?;
        self.moves -= oldest.moved.len();
        oldest.skipped = Some(std::mem::take(&mut self.skipped)).filter(|&skipped| skipped > 0);
        Some(Notice { method: Collected::NAME.into(), params: serde_json::value::to_raw_value(&oldest).ok()? })
    }
}
