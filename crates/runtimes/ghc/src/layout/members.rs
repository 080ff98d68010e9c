//! Names for the words of a closure. GHC keeps none for a constructor's fields, and moves its pointers to the front.

use super::info::{Info, Kind, closure_type};
use super::rts::{WORD, number, stack};

/// The name that the runtime's source gives it, its offset and its size.
type Named = (&'static str, u64, u64);

#[rustfmt::skip]
const TSO: &[Named] = &[
    ("link", 8, 8), ("global_link", 16, 8), ("stackobj", 24, 8), ("what_next", 32, 2), ("why_blocked", 34, 2),
    ("flags", 36, 4), ("block_info", 40, 8), ("id", 48, 8), ("trec", 80, 8), ("blocked_exceptions", 88, 8), ("bq", 96, 8),
];

pub struct Member {
    pub name: String,
    pub offset: u64,
    pub size: u64,
}

/// Named members, and then a run of numbered ones.
pub struct Members {
    info: Info,
    named: &'static [Named],
    /// The offset and the size of the first numbered one.
    numbered: Option<(u64, u64)>,
}

impl Members {
    pub fn of(info: Info) -> Self {
        use closure_type::*;
        let words_from = |offset| Some((offset, WORD));
        let (named, numbered): (&[Named], _) = match (info.kind, info.closure_type) {
            (_, MUT_VAR_CLEAN | MUT_VAR_DIRTY) => (&[("var", 8, 8)], None),
            (_, MVAR_CLEAN | MVAR_DIRTY) => (&[("head", 8, 8), ("tail", 16, 8), ("value", 24, 8)], None),
            (_, TVAR) => (&[("current_value", 8, 8), ("first_watch_queue_entry", 16, 8), ("num_updates", 24, 8)], None),
            (_, BLOCKING_QUEUE) => (&[("link", 8, 8), ("bh", 16, 8), ("owner", 24, 8), ("queue", 32, 8)], None),
            (Kind::Weak, _) => (&[("cfinalizers", 8, 8), ("key", 16, 8), ("value", 24, 8), ("finalizer", 32, 8)], None),
            (Kind::Selector, _) => (&[("selectee", 16, 8)], None),
            (Kind::Indirection | Kind::StaticIndirection, _) => (&[("indirectee", 8, 8)], None),
            (Kind::Bco, _) => (&[("instrs", 8, 8), ("literals", 16, 8), ("ptrs", 24, 8), ("arity", 32, 4)], None),
            (Kind::Pap, _) => (&[("arity", 8, 4), ("fun", 16, 8)], words_from(24)),
            (Kind::Ap | Kind::ApStack, _) => (&[("fun", 24, 8)], words_from(32)),
            (Kind::Tso, _) => (TSO, None),
            (Kind::Stack, _) => (&[("stack_size", stack::WORDS, 4), ("sp", stack::SP, 8)], words_from(stack::HEADER)),
            (Kind::TrecChunk, _) => (&[("prev_chunk", 8, 8), ("next_entry_idx", 16, 8)], words_from(24)),
            (Kind::Bytes, _) => (&[], Some((16, 1))),
            (Kind::SmallArray, _) => (&[], words_from(16)),
            (Kind::Array, _) => (&[], words_from(24)),
            _ => (&[], info.payload().and_then(words_from)),
        };
        Self { info, named, numbered }
    }

    /// How many the closure has that starts with `head` and takes `size` bytes.
    pub fn count(&self, head: &[u8], size: u64) -> u64 {
        let numbered = match (self.info.kind, self.numbered) {
            (Kind::Bytes | Kind::SmallArray | Kind::Array, _) => number::<8>(head, WORD),
            (_, Some((offset, width))) => size.saturating_sub(offset) / width,
            (_, None) => 0,
        };
        self.named.len() as u64 + numbered
    }

    pub fn get(&self, index: u64) -> Option<Member> {
        if let Some(&(name, offset, size)) = self.named.get(index as usize) {
            return Some(Member { name: name.into(), offset, size });
        }
        let ((first, size), index) = (self.numbered?, index - self.named.len() as u64);
        let name = match index.checked_sub(self.info.pointers()) {
            _ if self.info.payload().is_none() => format!("[{index}]"),
            None => format!("ptr{index}"),
            Some(index) => format!("word{index}"),
        };
        Some(Member { name, offset: first + index * size, size })
    }

    /// The index of the member that covers an offset.
    pub fn index_at(&self, offset: u64) -> Option<u64> {
        let named = self.named.iter().position(|&(_, start, size)| (start..start + size).contains(&offset));
        named.map(|index| index as u64).or_else(|| {
            let (first, size) = self.numbered?;
            Some(self.named.len() as u64 + offset.checked_sub(first)? / size)
        })
    }

    /// The index that a member of this name would have.
    pub fn index_of(&self, name: &str) -> Option<u64> {
        if self.info.payload().is_none() || self.numbered.is_none() {
            return self.named.iter().position(|named| named.0 == name).map(|index| index as u64);
        }
        let numbered = |prefix| name.strip_prefix(prefix)?.parse::<u32>().ok().map(u64::from);
        let pointer = numbered("ptr").filter(|&index| index < self.info.pointers());
        pointer.or_else(|| Some(self.info.pointers() + numbered("word")?))
    }
}
