//! The standard library's lists, `Hashtbl`, `Queue`, `Map` and `Set`, told by their layouts and invariants.

use std::cell::RefCell;
use std::ops::ControlFlow;

use tospace_heap::{CollectionEntry, CollectionKind, HeapError, LaidOutAs, Leads, Object, UntypedCollections, Value};
use tospace_target::{Address, Memory, PageCache};

use crate::layout::block::{self, Header, WORD, tag};

/// So many entries must be in order for a block to be taken for a collection.
const CHECKED_ENTRIES: u64 = 256;
/// The first constant constructor: `[]`, `Empty` or `Nil`.
const EMPTY: u64 = 1;
/// The least number of buckets that `Hashtbl.create` makes.
const FEWEST_BUCKETS: u64 = 16;
/// Two subtrees of a `Map` or a `Set` differ by this much in height at most.
const IMBALANCE: u64 = 2;
/// No balanced tree in memory is higher.
const MOST_HEIGHT: u64 = 100;
const CACHE_BYTES: u64 = 64 << 20;

#[derive(Clone, Copy)]
enum Collection {
    List,
    /// `{ length; first; last }`, with cells as a list's.
    Queue {
        length: u64,
        first: u64,
        last: u64,
    },
    /// `{ size; data; seed; initial_size }`, with buckets of `{ key; data; next }`.
    Hashtbl {
        length: u64,
        buckets: Address,
        count: u64,
    },
    /// `{ l; v; d; r; h }`.
    Map,
    /// `{ l; v; r; h }`.
    Set,
}

impl Collection {
    fn layout(self) -> LaidOutAs {
        let (name, kind, length) = match self {
            Self::List => ("list", CollectionKind::List, None),
            Self::Queue { length, .. } => ("Queue", CollectionKind::Queue, Some(length)),
            Self::Hashtbl { length, .. } => ("Hashtbl", CollectionKind::Map, Some(length)),
            Self::Map => ("Map", CollectionKind::Map, None),
            Self::Set => ("Set", CollectionKind::Set, None),
        };
        LaidOutAs { name, kind, length }
    }
}

/// Why a walk of entries ended early.
enum Halt {
    Asked,
    /// At a word that breaks the collection's invariants.
    Broken,
}

type Each<'a> = &'a mut dyn FnMut(Option<u64>, u64) -> Result<(), Halt>;

fn ensure(holds: bool) -> Result<(), Halt> {
    if holds { Ok(()) } else { Err(Halt::Broken) }
}

fn natural(word: u64) -> Option<u64> {
    u64::try_from(word as i64 >> 1).ok().filter(|_| word & 1 == 1)
}

fn value(word: u64) -> Value {
    if word & 1 == 1 { Value::Integer((word as i64 >> 1).into()) } else { Value::Pointer(block::pointer(word)) }
}

pub struct Collections<'a> {
    memory: &'a dyn Memory,
    pages: RefCell<PageCache<'a>>,
}

impl<'a> Collections<'a> {
    pub fn new(memory: &'a dyn Memory) -> Self {
        Self { memory, pages: RefCell::new(PageCache::keeping(CACHE_BYTES, memory)) }
    }

    fn word(&self, address: Address) -> Result<u64, Halt> {
        self.pages.borrow_mut().word(address).map_err(|_| Halt::Broken)
    }

    fn header(&self, word: u64) -> Option<Header> {
        self.word(block::pointer(word)? - WORD).ok().map(Header)
    }

    /// The fields of a block that must have tag 0 and `N` of them.
    fn fields<const N: usize>(&self, word: u64) -> Result<[u64; N], Halt> {
        ensure(self.header(word).is_some_and(|it| it.tag() == 0 && it.fields() == N as u64))?;
        let mut fields = [0; N];
        for (index, field) in (0..).zip(&mut fields) {
            *field = self.word(Address(word) + index * WORD)?;
        }
        Ok(fields)
    }

    /// What a block's own fields allow it to be. A list of one cell and a tree of one node are too like a tuple.
    fn candidate(&self, word: u64) -> Option<Collection> {
        match self.header(word).filter(|header| header.tag() == 0)?.fields() {
            2 => {
                let [first, rest] = self.fields(word).ok()?;
                let [second, _] = self.fields(rest).ok()?;
                // Values of one type may differ in their constructors, but not in these tags.
                let special = |word| self.header(word).map(Header::tag).filter(|&it| it >= tag::STRING);
                (special(first) == special(second)).then_some(Collection::List)
            }
            3 => {
                let [length, first, last] = self.fields(word).ok()?;
                let is_last = matches!(self.fields(last), Ok([_, EMPTY]));
                is_last.then_some(Collection::Queue { length: natural(length)?, first, last })
            }
            4 => {
                let fields = self.fields(word).ok()?;
                self.hashtbl(fields).or_else(|| (natural(fields[3])? > 1).then_some(Collection::Set))
            }
            5 => (natural(self.fields::<5>(word).ok()?[4])? > 1).then_some(Collection::Map),
            _ => None,
        }
    }

    fn hashtbl(&self, [size, data, seed, initial]: [u64; 4]) -> Option<Collection> {
        let count = self.header(data).filter(|header| header.tag() == 0)?.fields();
        // It is negative during a traversal.
        let least = (initial as i64 >> 1).unsigned_abs();
        let are_sizes = count.is_power_of_two() && least.is_power_of_two() && (FEWEST_BUCKETS..=count).contains(&least);
        let table = Collection::Hashtbl { length: natural(size)?, buckets: Address(data), count };
        (are_sizes && seed & initial & 1 == 1).then_some(table)
    }

    fn recognise(&self, word: u64) -> Option<Collection> {
        let (collection, mut left) = (self.candidate(word)?, 0..CHECKED_ENTRIES);
        let outcome = self.walk(collection, word, &mut |_, _| left.next().map(drop).ok_or(Halt::Asked));
        (!matches!(outcome, Err(Halt::Broken))).then_some(collection)
    }

    fn walk(&self, collection: Collection, head: u64, each: Each) -> Result<(), Halt> {
        let (length, mut count) = (collection.layout().length, 0);
        let each: Each = &mut |key, value| {
            count += 1;
            ensure(length.is_none_or(|length| count <= length)).and_then(|()| each(key, value))
        };
        match collection {
            Collection::List => self.cells(head, each).map(drop)?,
            Collection::Queue { first, last, .. } => ensure(self.cells(first, each)? == last)?,
            Collection::Hashtbl { buckets, count, .. } => {
                for index in 0..count {
                    let mut cell = self.word(buckets + index * WORD)?;
                    while cell != EMPTY {
                        let [key, data, next] = self.fields(cell)?;
                        each(Some(key), data)?;
                        cell = next;
                    }
                }
            }
            Collection::Map => self.tree::<5>(head, MOST_HEIGHT, each).map(drop)?,
            Collection::Set => self.tree::<4>(head, MOST_HEIGHT, each).map(drop)?,
        }
        ensure(length.is_none_or(|length| count == length))
    }

    /// Gives the last cell. `let rec` can make a list that has none.
    fn cells(&self, mut cell: u64, each: Each) -> Result<u64, Halt> {
        let (mut count, mut landmark) = (1u64, cell);
        loop {
            let [element, next] = self.fields(cell)?;
            each(None, element)?;
            if next == EMPTY {
                return Ok(cell);
            }
            ensure(next != landmark)?;
            (cell, count) = (next, count + 1);
            landmark = if count.is_power_of_two() { cell } else { landmark };
        }
    }

    /// Gives the height, which must be below `above`. So it recurses no deeper than [`MOST_HEIGHT`].
    fn tree<const N: usize>(&self, node: u64, above: u64, each: Each) -> Result<u64, Halt> {
        if node == EMPTY {
            return Ok(0);
        }
        let fields = self.fields::<N>(node)?;
        let height = natural(fields[N - 1]).filter(|height| (1..above).contains(height)).ok_or(Halt::Broken)?;
        let left = self.tree::<N>(fields[0], height, each)?;
        each((N == 5).then_some(fields[1]), fields[N - 3])?;
        let right = self.tree::<N>(fields[N - 2], height, each)?;
        ensure(height == 1 + left.max(right) && left.abs_diff(right) <= IMBALANCE).map(|()| height)
    }
}

impl UntypedCollections for Collections<'_> {
    fn laid_out_as(&self, object: &Object) -> Option<LaidOutAs> {
        self.recognise(object.address.0).map(Collection::layout)
    }

    fn entries(
        &self,
        object: &Object,
        each: &mut dyn FnMut(CollectionEntry) -> ControlFlow<()>,
    ) -> Result<(), HeapError> {
        let Some(collection) = self.recognise(object.address.0) else { return Ok(()) };
        let mut each = |key: Option<u64>, data| match each(CollectionEntry { key: key.map(value), value: value(data) })
        {
            ControlFlow::Continue(()) => Ok(()),
            ControlFlow::Break(()) => Err(Halt::Asked),
        };
        if let Err(Halt::Broken) = self.walk(collection, object.address.0, &mut each) {
            let what = format!("it begins as a {}, and is being changed or is none", collection.layout().name);
            return Err(HeapError::Damaged { address: object.address, what });
        }
        Ok(())
    }

    fn leads(&self, collection: &LaidOutAs, part: &Object, field: &str) -> Result<Leads, HeapError> {
        let value_of = |key: u64| Ok(Leads::Value(Some(value(self.memory.u64(part.address + key * WORD)?))));
        match (collection.kind, part.size / WORD - 1, field) {
            (CollectionKind::List | CollectionKind::Queue, 2, "[0]") | (CollectionKind::Set, 4, "[1]") => {
                Ok(Leads::Value(None))
            }
            (CollectionKind::Map, 3, "[0]") | (CollectionKind::Map, 5, "[1]") => Ok(Leads::Key),
            (CollectionKind::Map, 3, "[1]") => value_of(0),
            (CollectionKind::Map, 5, "[2]") => value_of(1),
            _ => Ok(Leads::Part),
        }
    }

    fn spell(&self, key: &Value, limit: usize) -> Option<String> {
        if let Value::Integer(number) = key {
            return Some(number.to_string());
        }
        let address = key.target()?;
        let header = self.header(address.0).filter(|header| header.tag() == tag::STRING)?;
        Some(format!("{:?}", block::string(self.memory, address, header.bytes(), limit).ok()?))
    }
}

#[cfg(test)]
mod tests {
    use tospace_heap::TypeId;
    use tospace_target::FakeTarget;

    use super::*;

    const START: Address = Address(0x10000);

    /// The address of the block that has this index, as a value.
    fn at(index: u64) -> u64 {
        START.0 + index * 8 * WORD + WORD
    }

    /// The name and the length that the first of some blocks of tag 0 is given.
    fn read(blocks: &[Vec<u64>]) -> Option<(&'static str, u64)> {
        let memory = FakeTarget::default();
        memory.map(START, 0x1000);
        for (index, fields) in (0..).zip(blocks) {
            memory.write_words(Address(at(index)) - WORD, &[&[(fields.len() as u64) << 10], &fields[..]].concat());
        }
        let (collections, head) =
            (Collections::new(&memory), Object { address: Address(at(0)), size: 0, type_id: TypeId(0) });
        let name = collections.laid_out_as(&head)?.name;
        Some((name, collections.length(&head, &Default::default()).ok()??))
    }

    #[test]
    fn a_block_that_breaks_an_invariant_is_no_collection() {
        let int = |number: u64| number << 1 | 1;
        let (cell, leaf) = (|next| vec![int(7), next], vec![EMPTY, int(7), EMPTY, int(1)]);
        assert_eq!(read(&[cell(at(1)), cell(EMPTY)]), Some(("list", 2)));
        assert_eq!(read(&[cell(at(1)), cell(int(3))]), None);
        assert_eq!(read(&[cell(at(1)), cell(at(2)), cell(at(1))]), None);
        assert_eq!(read(&[vec![int(2), at(1), at(2)], cell(at(2)), cell(EMPTY)]), Some(("Queue", 2)));
        assert_eq!(read(&[vec![int(3), at(1), at(2)], cell(at(2)), cell(EMPTY)]), None);
        assert_eq!(read(&[vec![int(1), at(1), at(2)], cell(EMPTY), cell(EMPTY)]), None);
        assert_eq!(read(&[vec![at(1), int(8), EMPTY, int(2)], leaf.clone()]), Some(("Set", 2)));
        assert_eq!(read(&[vec![at(1), int(8), EMPTY, int(3)], leaf]), None);
        assert_eq!(read(&[vec![at(0), int(8), EMPTY, int(2)]]), None);
    }

    #[test]
    fn any_blocks_are_read_in_bounded_time() {
        let (mut random, mut recognised) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..3000 {
            let block = |_| {
                let word = |_| [at(random.u64(..5)), EMPTY, random.u64(..4) << 1 | 1][random.usize(..3)];
                let words = [(); 5].map(word);
                words[..random.usize(2..=5)].to_vec()
            };
            let found = read(&[(); 5].map(block));
            assert!(found.is_none_or(|(_, length)| length < 32), "{found:?}");
            recognised += usize::from(found.is_some());
        }
        assert!(recognised > 0);
    }
}
