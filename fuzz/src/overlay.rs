//! A real core, with some of the words that tospace reads overwritten.
//!
//! An input is a byte that picks the core and the questions, and then overwrites. Each picks a kind of read that was made of the sound core,
//! one such read, and a word in it. So a small table of the runtime's is hit as often as a large stretch of heap.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use fastrand::Rng;
use parking_lot::{Mutex, RwLock};
use tospace_symbols::Modules;
use tospace_target::{Address, Core, MappedFile, Mapping, Memory, ReadError, Target, ThreadId, words_in};

use crate::mutate::odd_word;
use crate::{Harness, Outcome};

/// Two bytes each pick the kind, the read and the word, one the operation and one its place. Eight are its operand.
const OVERWRITE: usize = 16;

/// What is asked of each damaged copy of one core. It is made from the sound core. The slow questions take turns, by
/// a number below [`TURNS`].
pub type Questions = Box<dyn Fn(usize) -> Outcome + Send + Sync>;

pub const TURNS: usize = 4;

pub struct Overwrites(Vec<Patient>);

struct Patient {
    overlay: Arc<Overlay>,
    /// The words that are worth changing, by read, and those by their mapping and rough length.
    reads: Vec<Vec<Vec<Address>>>,
    questions: Questions,
}

impl Overwrites {
    pub fn new(cores: Vec<PathBuf>, questions: fn(Arc<Modules>) -> Questions) -> Self {
        let patient = |path: PathBuf| {
            let core = Core::open(&path, None, None).unwrap();
            let overlay = Arc::new(Overlay { core, words: RwLock::default(), reads: Mutex::default() });
            let questions = questions(Modules::new(overlay.clone()));
            *overlay.reads.lock() = Some(BTreeSet::new());
            assert!((0..TURNS).all(|turn| questions(turn) != Outcome::Refused), "{}", path.display());
            let (mappings, mut kinds) = (overlay.mappings().unwrap(), BTreeMap::<_, Vec<_>>::new());
            for (start, length) in overlay.reads.lock().take().unwrap() {
                let mapping = Mapping::holding(&mappings, start).map(|mapping| mapping.range.start);
                let words = words_in_use(&overlay.core, start, length);
                if !words.is_empty() {
                    kinds.entry((mapping, length.next_power_of_two())).or_default().push(words);
                }
            }
            Patient { reads: kinds.into_values().collect(), overlay, questions }
        };
        Self(cores.into_iter().map(patient).collect())
    }
}

/// Leaves out long runs of zeros, and all but the first word of text, which names are read as.
fn words_in_use(core: &Core, start: Address, length: usize) -> Vec<Address> {
    let first = Address(start.0 & !7);
    let bytes = core.bytes_up_to(first, (length + (start - first) as usize).next_multiple_of(8));
    let words: Vec<_> = words_in(&bytes).collect();
    let is_text = bytes.iter().take(8).all(u8::is_ascii_graphic);
    let is_in_use =
        |&index: &usize| index == 0 || !is_text && words[index.saturating_sub(2)..=index].iter().any(|&it| it != 0);
    (0..words.len()).filter(is_in_use).map(|index| first + 8 * index as u64).collect()
}

impl Patient {
    fn word(&self, choice: u64) -> Address {
        fn pick<T>(items: &[T], bits: u64) -> &T {
            &items[bits as u16 as usize % items.len()]
        }
        *pick(pick(pick(&self.reads, choice).as_slice(), choice >> 16).as_slice(), choice >> 32)
    }

    fn overwrite(&self, choice: u64, operand: u64) {
        let (address, [.., operation, place]) = (self.word(choice), choice.to_le_bytes());
        let read = |address| self.overlay.u64(address).unwrap();
        let (old, donor) = (read(address), self.word(operand));
        let part = |bits: u32, value: u64| {
            let (shift, mask) = (u32::from(place) * bits % 64, (1 << bits) - 1);
            old & !(mask << shift) | (value & mask) << shift
        };
        let new = match operation % 10 {
            0 => operand,
            1 => part(8, operand),
            2 => part(16, operand),
            3 => part(32, operand),
            4 => old ^ 1 << (place % 64),
            5 => old.wrapping_add_signed(i64::from(place as i8) * 8),
            6 => read(donor),
            7 => part(32, read(donor) >> (place % 2 * 32)),
            // Tagged pointers, and lists that lead back to themselves.
            8 => donor.0 | u64::from(place % 4),
            _ => address.0.wrapping_sub(u64::from(place % 16) * 8),
        };
        self.overlay.words.write().insert(address, new);
    }
}

impl Harness for Overwrites {
    fn seeds(&self) -> Vec<Vec<u8>> {
        (0..self.0.len() * TURNS).map(|index| vec![index as u8]).collect()
    }

    fn damage(&self, input: &[u8], random: &mut Rng) -> Vec<u8> {
        let kept = random.usize(..=(input.len() - 1) / OVERWRITE).min(32);
        let added = (0..1 << random.u8(..5)).flat_map(|_| [random.u64(..), odd_word(random)]);
        input[..=kept * OVERWRITE].iter().copied().chain(added.flat_map(u64::to_le_bytes)).collect()
    }

    fn run(&self, input: &[u8]) -> Outcome {
        let (&core, overwrites) = input.split_first().unwrap_or((&0, &[]));
        let patient = &self.0[usize::from(core) % self.0.len()];
        patient.overlay.words.write().clear();
        for &[choice, operand] in Vec::from_iter(words_in(overwrites)).as_chunks().0 {
            patient.overwrite(choice, operand);
        }
        (patient.questions)(usize::from(core) / self.0.len() % TURNS)
    }
}

struct Overlay {
    core: Arc<Core>,
    /// By aligned address.
    words: RwLock<BTreeMap<Address, u64>>,
    /// The address and length of each read, while they are noted.
    reads: Mutex<Option<BTreeSet<(Address, usize)>>>,
}

impl Memory for Overlay {
    fn read(&self, address: Address, into: &mut [u8]) -> Result<(), ReadError> {
        if let Some(reads) = &mut *self.reads.lock() {
            reads.insert((address, into.len()));
        }
        let outcome = self.core.read(address, into);
        let reach = Address(address.0 & !7)..Address(address.0.saturating_add(into.len() as u64));
        for (&word, value) in self.words.read().range(reach) {
            for (at, new) in (word.0..).zip(value.to_le_bytes()) {
                into.get_mut((Address(at) - address) as usize).into_iter().for_each(|byte| *byte = new);
            }
        }
        outcome
    }
}

macro_rules! as_the_core_says {
    ($(fn $name:ident($($argument:ident: $kind:ty)?) -> $result:ty;)*) => {$(
        fn $name(&self, $($argument: $kind)?) -> $result {
            self.core.$name($($argument)?)
        }
    )*};
}

impl Target for Overlay {
    as_the_core_says! {
        fn pid() -> u32;
        fn is_live() -> bool;
        fn as_core() -> Option<&Core>;
        fn mappings() -> io::Result<Vec<Mapping>>;
        fn populated(mapping: &Mapping) -> Vec<Range<Address>>;
        fn open_mapped(mapping: &Mapping) -> io::Result<MappedFile>;
        fn open_path(path: &Path) -> io::Result<MappedFile>;
        fn auxv(key: u64) -> Option<u64>;
        fn thread_ids() -> io::Result<Vec<ThreadId>>;
        fn thread_name(thread: ThreadId) -> Option<String>;
    }
}
