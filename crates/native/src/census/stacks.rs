//! Finding the stacks of a running process, through the C library's thread control blocks.

use rustc_hash::FxHashSet;
use tospace_symbols::Modules;
use tospace_target::{AT_BASE, AT_RANDOM, Address, Mapping, Memory};

use crate::facts::{Label, category};
use crate::malloc::{self, Malloc};
use crate::module_data::ModuleData;
use crate::{PAGE, Span};

/// Offsets in a C library's `struct pthread`.
struct Layout {
    /// The two links of its list.
    links: u64,
    /// What a link points to.
    linked: u64,
    thread_id: u64,
}

const GLIBC: Layout = Layout { links: 0x2c0, linked: 0x2c0, thread_id: 0x2d0 };
const MUSL: Layout = Layout { links: 0x10, linked: 0, thread_id: 0x30 };
/// The words of a control block that are searched for the bounds of its stack.
const SEARCHED: usize = 256;
const MOST_THREADS: usize = 1 << 17;

pub(crate) struct Stacks {
    /// Every stack with its guard, those that are kept for reuse too, in address order.
    pub labels: Vec<Label>,
    /// The pointers in the loader's data.
    pub loader_words: Vec<Address>,
}

impl Stacks {
    pub fn find(modules: &Modules, mappings: &[Mapping], malloc: &Malloc) -> Self {
        let loader_words = loader_words(modules, mappings);
        let mut labels = stacks(modules, mappings, &loader_words, malloc.name == malloc::MUSL);
        labels.sort_by_key(|label| label.range.start);
        Self { labels, loader_words }
    }
}

/// The words in the writable data of the loader and the thread library, which hold the heads of the lists of stacks.
fn loader_words(modules: &Modules, mappings: &[Mapping]) -> Vec<Address> {
    let target = modules.target();
    let loader = target.auxv(AT_BASE).and_then(|base| modules.at(Address(base)));
    let holders = loader.into_iter().chain(modules.named("libpthread"));
    let words = holders.flat_map(|module| ModuleData::read(modules, &module, mappings).words);
    words.filter(|word| word >> 32 != 0).map(Address).collect()
}

/// The words of musl's data that point to themselves. One is the main thread's control block, in a ring with the others.
fn musl_control_blocks(modules: &Modules, mappings: &[Mapping]) -> Vec<Address> {
    let loader = modules.target().auxv(AT_BASE).and_then(|base| modules.at(Address(base)));
    let data = loader.or_else(|| modules.executable()).map(|it| ModuleData::read(modules, &it, mappings));
    let data = data.unwrap_or_default();
    (0..).zip(&data.words).filter(|&(index, word)| data.address_of(index).0 == *word).map(|it| Address(*it.1)).collect()
}

fn stacks(modules: &Modules, mappings: &[Mapping], loader_words: &[Address], is_musl: bool) -> Vec<Label> {
    let target = modules.target();
    let holding = |address: Address| Mapping::holding(mappings, address).filter(|it| it.writable);
    let main = target.auxv(AT_RANDOM).and_then(|address| holding(Address(address)));
    let mut labels: Vec<_> =
        main.iter().map(|it| Label::new(it.range.clone(), category::THREAD_STACKS, "main")).collect();

    let has_lists = !loader_words.is_empty() && !is_musl;
    let (layout, mut pending) = match is_musl {
        true => (MUSL, musl_control_blocks(modules, mappings)),
        false => (GLIBC, loader_words.iter().map(|&link| link - GLIBC.linked).collect()),
    };
    // Without such lists, a control block is still at the top of a mapping that has a guard below it.
    let guarded = mappings.windows(2).filter(|it| !it[0].readable && it[0].range.end == it[1].range.start);
    for mapping in guarded.map(|it| &it[1]).filter(|it| it.writable && it.path.is_none() && !has_lists) {
        let page = mapping.range.end - PAGE;
        let words = target.words(page, (PAGE / 8) as usize).unwrap_or_default();
        pending.extend((page.0..).step_by(8).zip(words).filter(|(at, word)| at == word).map(|(at, _)| Address(at)));
    }
    let mut seen = FxHashSet::default();
    while let Some(block) = pending.pop().filter(|_| labels.len() < MOST_THREADS) {
        let Some(mapping) = holding(block).filter(|_| seen.insert(block)) else { continue };
        let Some(words) = control_block(&**target, block, mapping) else { continue };
        let links = words.iter().skip((layout.links / 8) as usize).take(2);
        pending.extend(links.map(|&link| Address(link) - layout.linked));
        let name = match words.get((layout.thread_id / 8) as usize).map(|&word| word as i32) {
            Some(id) if id > 0 => format!("thread {id}"),
            _ => "kept for reuse".into(),
        };
        labels.extend(bounds(block, &words).map(|span| Label::new(span, category::THREAD_STACKS, name)));
    }
    labels
}

/// On x86-64 a control block starts with its own address.
fn control_block(memory: &dyn Memory, block: Address, mapping: &Mapping) -> Option<Vec<u64>> {
    let words = memory.words(block, SEARCHED.min(((mapping.range.end - block) / 8) as usize)).ok()?;
    (words.first() == Some(&block.0)).then_some(words)
}

/// The start and the size of the stack are two words in a row, and the control block is at its top.
fn bounds(block: Address, words: &[u64]) -> Option<Span> {
    words.windows(2).find_map(|pair| {
        let span = Address(pair[0])..Address(pair[0].checked_add(pair[1])?);
        let aligned = pair[0] != 0 && (pair[0] | pair[1]) % 64 == 0;
        (aligned && span.contains(&block) && span.end - block < 16 * PAGE && pair[1] >= 4 * PAGE).then_some(span)
    })
}
