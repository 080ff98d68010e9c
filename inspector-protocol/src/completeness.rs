//! Whether an answer took in all that it is about, and if not, why.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Address, results};

/// Gaps listed in one answer. The last one sums up any more.
const MOST_GAPS: usize = 1000;

results! {
    /// Something that an answer could not take in. If that is no range of the heap, `bytes` is 0.
    pub struct Gap {
        pub start: Address,
        pub bytes: u64,
        pub reason: String,
    }
}

/// The gaps of an answer, gathered from every source. With none it is complete, so it cannot be incomplete without a
/// reason. It has no default, and neither has an answer that holds one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(from = "Members", into = "Members")]
#[must_use]
pub struct Completeness {
    gaps: Vec<Gap>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
struct Members {
    /// False if something is missing from this answer. `gaps` then says what, and why.
    complete: bool,
    #[serde(default)]
    gaps: Vec<Gap>,
}

impl From<Completeness> for Members {
    fn from(Completeness { gaps }: Completeness) -> Self {
        Self { complete: gaps.is_empty(), gaps }
    }
}

impl From<Members> for Completeness {
    fn from(Members { complete, gaps }: Members) -> Self {
        if complete || !gaps.is_empty() { Self { gaps } } else { Self::lacking("the answer was saved as incomplete") }
    }
}

impl Completeness {
    pub const COMPLETE: Self = Self { gaps: Vec::new() };

    /// With one gap that is no range of the heap.
    pub fn lacking(reason: impl ToString) -> Self {
        let mut completeness = Self::COMPLETE;
        completeness.lack(reason);
        completeness
    }

    pub fn is_complete(&self) -> bool {
        self.gaps.is_empty()
    }

    pub fn gaps(&self) -> &[Gap] {
        &self.gaps
    }

    /// Adds a gap that is no range of the heap.
    pub fn lack(&mut self, reason: impl ToString) {
        self.add(Gap { reason: reason.to_string(), ..Gap::default() });
    }

    /// Adds a gap, unless it is here already. One that continues the last for the same reason lengthens it.
    pub fn add(&mut self, gap: Gap) {
        let is_full = self.gaps.len() >= MOST_GAPS;
        let is_known = !is_full && self.gaps.contains(&gap);
        match self.gaps.last_mut() {
            _ if is_known => {}
            Some(last) if last.reason == gap.reason && last.start + last.bytes == gap.start => last.bytes += gap.bytes,
            Some(last) if is_full => {
                last.bytes = last.bytes.saturating_add(gap.bytes);
                last.reason = "the sum of the gaps from here on, which are too many to list".into();
            }
            _ => self.gaps.push(gap),
        }
    }

    pub fn merge(&mut self, other: Self) {
        other.gaps.into_iter().for_each(|gap| self.add(gap));
    }

    /// The gaps of both.
    pub fn and(mut self, other: Self) -> Self {
        self.merge(other);
        self
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_incomplete_answer_always_has_a_reason() {
        assert_eq!(json!(Completeness::COMPLETE), json!({ "complete": true, "gaps": [] }));
        let lacking = json!({ "complete": false, "gaps": [{ "start": "0x0", "bytes": 0, "reason": "no roots" }] });
        assert_eq!(json!(Completeness::lacking("no roots").and(Completeness::lacking("no roots"))), lacking);
        let saved: Completeness = serde_json::from_value(json!({ "complete": false })).unwrap();
        assert_eq!(saved.gaps().len(), 1);
    }

    #[test]
    fn neighbours_join_and_no_byte_is_lost_past_the_limit() {
        let gap = |start| Gap { start: Address(start), bytes: 8, reason: "damage".into() };
        let mut completeness = Completeness::COMPLETE;
        [8, 16].into_iter().chain((1..3000).map(|index| index * 64)).for_each(|start| completeness.add(gap(start)));
        assert_eq!((completeness.gaps().len(), completeness.gaps()[0].bytes), (MOST_GAPS, 16));
        assert_eq!(completeness.gaps().iter().map(|gap| gap.bytes).sum::<u64>(), 3001 * 8);
    }
}
