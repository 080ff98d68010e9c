//! Emptying the threads' rings, and replying to their requests. Every word that is read here is the target's.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use tospace_protocol::Address;
use tospace_target::{SharedMemory, words_in};

use super::code::Code;
use super::layout::{
    self, MAX_RINGS, PAGE_WORDS, RING_WORDS, RINGS_USED, SEQUENCES, WINDOW_WORDS, control, record, request, sequence,
};
use super::request::Request;
use super::staging::{Event, Staging, Tag};
use super::{patch, sandbox};

/// A ring that takes longer than this to fill a page has its pages freed as they are read.
const SLOW_PAGE: Duration = Duration::from_millis(2);
const MAX_TAGS: usize = 4096;

#[derive(Clone, Copy)]
struct Cursor {
    read: u64,
    /// When the tail last moved.
    since: Instant,
}

/// The reader of one program's rings, and all that they have reported.
pub(super) struct Drain {
    pub code: Code,
    pub staging: Staging,
    /// By [`Tag`].
    pub tags: Vec<String>,
    tag_numbers: FxHashMap<[u64; record::NAME_WORDS], Tag>,
    cursors: [Cursor; MAX_RINGS],
    /// The seccomp state that the program started with.
    sandbox: Option<sandbox::State>,
    /// Rings whose contents made no sense.
    pub damaged: u64,
}

impl Drain {
    pub fn new(code: Code) -> Self {
        let (staging, tag_numbers, damaged) = Default::default();
        let (tags, cursors) =
            (vec![String::new(), "arena chunks".into()], [Cursor { read: 0, since: Instant::now() }; _]);
        Self {
            sandbox: sandbox::State::of(&**code.modules.target()),
            code,
            staging,
            tags,
            tag_numbers,
            cursors,
            damaged,
        }
    }

    /// Afterwards staging holds every call that had returned before this began. True if a thread had a request.
    pub fn pass(&mut self, area: &SharedMemory) -> bool {
        let (words, now) = (area.words(), Instant::now());
        // Advancing each counter puts every number given so far below its mark, and every later one above.
        let marks = std::array::from_fn(|stripe| {
            let advance = |word| Some(sequence::advanced(word, sequence::UNOWNED));
            let (Ok(old) | Err(old)) = words[SEQUENCES + stripe * 16].fetch_update(SeqCst, SeqCst, advance);
            sequence::number(old) + 1
        });
        let (used, mut has_replied) = (words[RINGS_USED].load(SeqCst), false);
        self.code.retry_early(words);
        for ring in (0..MAX_RINGS).filter(|ring| used >> ring & 1 != 0) {
            let request = Request::pending(words, layout::ring_start(ring));
            self.empty(area, ring, now);
            if let Some(request) = request {
                let reply = self.serve(words, ring, &request);
                has_replied |= request.kind != request::ROOM;
                request.reply(reply);
            }
        }
        self.staging.apply_below(&marks);
        for (word, shift) in self.staging.unfiltered.drain(..).map(layout::lane) {
            words[word].fetch_sub(1 << shift, SeqCst);
        }
        has_replied
    }

    fn serve(&mut self, words: &[AtomicU64], ring: usize, request: &Request) -> u64 {
        let (code, address) = (&mut self.code, Address(request.argument));
        match request.kind {
            request::RULE => return code.add_rule(words, address).unwrap_or(0),
            request::FRAMES => _ = code.read_frames(request),
            request::WINDOW => {
                let bytes = code.modules.target().bytes_up_to(address, WINDOW_WORDS * 8);
                let window = &words[layout::ring_start(ring) + PAGE_WORDS..];
                window.iter().zip(words_in(&bytes)).for_each(|(to, word)| to.store(word, Relaxed));
                return bytes.len() as u64 & !7;
            }
            request::LIBRARIES => {
                code.forget_unloaded(words);
                code.hooked.refresh(&code.modules);
                // A report says what is left unhooked.
                let _ = patch::hook_unstarted(
                    &**code.modules.target(),
                    words,
                    code.hooked.unstarted(&code.modules),
                    request,
                );
            }
            request::EXEC => {
                return (self.sandbox.is_some() && sandbox::State::of(&**code.modules.target()) == self.sandbox).into();
            }
            _ => {}
        }
        0
    }

    fn empty(&mut self, area: &SharedMemory, ring: usize, now: Instant) {
        let (words, first) = (area.words(), layout::ring_start(ring) + PAGE_WORDS + WINDOW_WORDS);
        let block = &words[layout::ring_start(ring)..];
        let (Cursor { read, since }, head) = (self.cursors[ring], block[control::HEAD].load(Acquire));
        let Some(records) = words[first..].first_chunk().filter(|_| head != read) else { return };
        let is_sound = head.wrapping_sub(read) <= RING_WORDS as u64 && self.decode(records, read..head);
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

    fn decode(&mut self, records: &[AtomicU64; RING_WORDS], span: std::ops::Range<u64>) -> bool {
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
            let bare = Event { sequence, address: word(1), kind: kind as u8, ..Event::default() };
            // Thread pointers are aligned to 64 bytes.
            let thread = |index: u64| (word(index) >> 6) as u32;
            let mut tag = |from: u64| self.tag(std::array::from_fn(|index| word(from + index as u64)));
            let event = match kind {
                record::FREE | record::ARENA_END => bare,
                record::BLOCK | record::SAMPLE => Event { size: word(2), stack: word(3), ..bare },
                record::MOVING | record::UNMOVED => Event { thread: thread(2), ..bare },
                record::ARENA_SIZE | record::UNMAP => Event { size: word(2), ..bare },
                record::REMAPPING => Event { size: word(2), thread: thread(3), ..bare },
                record::REMAPPED => Event { size: word(2), thread: thread(3), stack: word(4), ..bare },
                record::BLOCK_TAG | record::ARENA => Event { tag: tag(2), ..bare },
                record::CHUNK_TAG => Event { tag: Tag::CHUNK, ..bare },
                record::PROTECT => Event { size: word(2), accessible: word(3) != 0, ..bare },
                record::REGION_TAG => Event { size: word(2), stack: word(3), tag: tag(4), ..bare },
                record::MAP | record::MAP_FIXED => {
                    Event { size: word(2), stack: word(3), accessible: word(4) != 0, ..bare }
                }
                record::STACK => {
                    self.code.add_stack(&(1..length).map(word).collect::<Vec<_>>());
                    continue;
                }
                _ => return false,
            };
            self.staging.stage(event);
        }
        true
    }

    fn tag(&mut self, name: [u64; record::NAME_WORDS]) -> Tag {
        if name[0] == 0 || (self.tags.len() >= MAX_TAGS && !self.tag_numbers.contains_key(&name)) {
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
