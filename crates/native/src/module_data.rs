//! A library's static data. A stripped one names none of it, so structures are recognised by their contents.

use tospace_symbols::{Module, Modules};
use tospace_target::{Address, Mapping, words_in};

use crate::{length, overlap};

/// The most static data that is searched.
const MOST_BYTES: u64 = 64 << 20;

/// A copy of a module's writable data. What was never touched, or cannot be read, is zero.
#[derive(Default)]
pub(crate) struct ModuleData {
    start: Address,
    pub words: Vec<u64>,
}

impl ModuleData {
    /// `.data` and `.bss`.
    pub fn read(modules: &Modules, module: &Module, mappings: &[Mapping]) -> Self {
        let range = module.range();
        let inside = || mappings.iter().filter(|it| it.writable && !overlap(&it.range, &range).is_empty());
        let Some(first) = inside().find(|it| it.path.as_deref() == Some(module.path())) else { return Self::default() };
        let span = first.range.start..range.end.min(first.range.start + MOST_BYTES);
        let mut words = vec![0; (length(&span) / 8) as usize];
        for mapping in inside() {
            let mapping = Mapping { range: overlap(&mapping.range, &(span.start..span.end + 4095)), ..mapping.clone() };
            let parts = if mapping.range.is_empty() { Vec::new() } else { modules.target().populated(&mapping) };
            for part in parts.iter().map(|part| overlap(part, &span)).filter(|part| !part.is_empty()) {
                let bytes = modules.target().bytes_up_to(part.start, length(&part) as usize);
                let into = &mut words[((part.start - span.start) / 8) as usize..];
                into.iter_mut().zip(words_in(&bytes)).for_each(|(into, word)| *into = word);
            }
        }
        Self { start: span.start, words }
    }

    pub fn address_of(&self, index: usize) -> Address {
        self.start + index as u64 * 8
    }
}

/// The first result of `parse` on the strings in a module's constants. It reads the file, and so touches no page of the
/// target.
pub(crate) fn find_string<T>(module: &Module, parse: impl Fn(&str) -> Option<T>) -> Option<T> {
    let strings = module.section(".rodata")?.data.split(|&byte| byte == 0);
    strings.filter_map(|bytes| str::from_utf8(bytes).ok()).find_map(parse)
}
