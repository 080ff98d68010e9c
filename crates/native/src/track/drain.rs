//! Emptying the threads' rings, and answering their questions. Every word that is read here is the target's.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use tospace_protocol::Address;
use tospace_target::SharedMemory;

use super::code::Code;
use super::layout::{
    self, CONTROLS, MOST_RINGS, PAGE_WORDS, RING_WORDS, RINGS, RINGS_USED, SEQUENCES, control, question, record,
    sequence,
};
use super::staging::{Event, Staging, Tag};

/// A ring that takes longer than this to fill a page is given no memory to keep.
const SLOW_PAGE: Duration = Duration::from_millis(2);
const MOST_TAGS: usize = 4096;

#[derive(Clone, Copy)]
struct Cursor {
    read: u64,
    /// When the tail last moved.
    since: Instant,
}

/// All that one run of the recorder has reported.
pub(super) struct Ledger {
    pub code: Code,
    pub staging: Staging,
    /// By [`Tag`].
    pub tags: Vec<String>,
    tag_numbers: FxHashMap<[u64; record::NAME_WORDS], Tag>,
    cursors: Vec<Cursor>,
    /// Rings whose contents made no sense.
    pub damaged: u64,
}

impl Ledger {
    pub fn new(code: Code) -> Self {
        let (staging, tag_numbers, cursors, damaged) = Default::default();
        Self { code, staging, tags: vec![String::new(), "arena chunks".into()], tag_numbers, cursors, damaged }
    }

    /// Afterwards the ledger holds every call that had returned before this began.
    pub fn drain(&mut self, area: &SharedMemory) {
        let (words, now) = (area.words(), Instant::now());
        // Advancing each counter puts every number given so far below its mark, and every later one above.
        let marks = std::array::from_fn(|stripe| {
            let advance = |word| Some(sequence::advanced(word, sequence::UNOWNED));
            let (Ok(old) | Err(old)) = words[SEQUENCES + stripe * 16].fetch_update(SeqCst, SeqCst, advance);
            sequence::number(old) + 1
        });
        let rings = (words[RINGS_USED].load(SeqCst) as usize).min(MOST_RINGS);
        self.cursors.resize(rings.max(self.cursors.len()), Cursor { read: 0, since: now });
        self.code.review(words);
        for ring in 0..rings {
            let block = CONTROLS + ring * control::WORDS;
            let asked = asked(words, block);
            self.empty(area, ring, now);
            match asked {
                None => continue,
                Some(question::ROOM) => {}
                Some(question::UNLOADED) => self.code.forget_unloaded(words),
                Some(pc) => self.code.teach(words, Address(pc)),
            }
            answer(area, block);
        }
        self.staging.settle(&marks);
        for (word, shift) in self.staging.unfiltered.drain(..).map(layout::lane) {
            words[word].fetch_sub(1 << shift, SeqCst);
        }
    }

    fn empty(&mut self, area: &SharedMemory, ring: usize, now: Instant) {
        let (words, first) = (area.words(), RINGS + ring * RING_WORDS);
        let block = &words[CONTROLS + ring * control::WORDS..];
        let (Cursor { read, since }, head) = (self.cursors[ring], block[control::HEAD].load(Acquire));
        let Some(records) = words[first..].first_chunk().filter(|_| head != read) else { return };
        let is_sound = head.wrapping_sub(read) <= RING_WORDS as u64 && self.decode(records, ring as u16, read..head);
        self.damaged += u64::from(!is_sound);
        self.cursors[ring].read = head;

        let pages = read / PAGE_WORDS as u64..head / PAGE_WORDS as u64;
        if !pages.is_empty() {
            if is_sound && now - since > SLOW_PAGE * (pages.end - pages.start) as u32 {
                let starts = pages.clone().map(|page| first + page as usize * PAGE_WORDS % RING_WORDS);
                starts.for_each(|start| area.discard(start..start + PAGE_WORDS));
            }
            self.cursors[ring].since = now;
            block[control::TAIL].store(pages.end * PAGE_WORDS as u64, Release);
        }
    }

    fn decode(&mut self, records: &[AtomicU64; RING_WORDS], ring: u16, span: std::ops::Range<u64>) -> bool {
        let mut at = span.start;
        while at < span.end {
            let word = move |index: u64| records[at.wrapping_add(index) as usize % RING_WORDS].load(Relaxed);
            let first = word(0);
            let kind = first % (1 << record::LENGTH_SHIFT);
            let length = u64::from(first as u16 >> record::LENGTH_SHIFT);
            if length < 2 || length > span.end - at {
                return false;
            }
            at += length;
            let sequence = first >> record::SEQUENCE_SHIFT;
            let bare = Event { sequence, address: word(1), ring, kind: kind as u8, ..Event::default() };
            let mut tag = |from: u64| self.tag(std::array::from_fn(|index| word(from + index as u64)));
            let event = match kind {
                record::FREE | record::MOVING | record::UNMOVED | record::ARENA_END => bare,
                record::BLOCK | record::SAMPLE | record::REMAPPED => Event { size: word(2), stack: word(3), ..bare },
                record::ARENA_SIZE | record::UNMAP | record::REMAPPING => Event { size: word(2), ..bare },
                record::BLOCK_TAG | record::ARENA => Event { tag: tag(2), ..bare },
                record::CHUNK_TAG => Event { tag: Tag::CHUNK, ..bare },
                record::PROTECT => Event { size: word(2), accessible: word(3) != 0, ..bare },
                record::REGION_TAG => Event { size: word(2), stack: word(3), tag: tag(4), ..bare },
                record::MAP => {
                    Event { size: word(2), stack: word(3), accessible: word(4) != 0, is_fixed: word(5) != 0, ..bare }
                }
                record::STACK => {
                    self.code.learn_stack(&(1..length).map(word).collect::<Vec<_>>());
                    continue;
                }
                _ => return false,
            };
            self.staging.stage(event);
        }
        true
    }

    fn tag(&mut self, name: [u64; record::NAME_WORDS]) -> Tag {
        if name[0] == 0 || (self.tags.len() >= MOST_TAGS && !self.tag_numbers.contains_key(&name)) {
            self.code.is_full |= name[0] != 0;
            return Tag::default();
        }
        *self.tag_numbers.entry(name).or_insert_with(|| {
            let text = String::from_utf8_lossy(name.map(u64::to_le_bytes).as_flattened()).into_owned();
            self.tags.push(text.trim_end_matches('\0').into());
            Tag(self.tags.len() as u16 - 1)
        })
    }
}

/// The question that waits in a control block.
pub(super) fn asked(words: &[AtomicU64], block: usize) -> Option<u64> {
    (words[block + control::PENDING].load(Acquire) != 0).then(|| words[block + control::QUESTION].load(Relaxed))
}

pub(super) fn answer(area: &SharedMemory, block: usize) {
    area.words()[block + control::PENDING].store(0, Release);
    area.wake(block + control::PENDING);
}
