//! What DWARF declares inside functions: their static variables, and the functions that were inlined into them.

use std::ops::Range;

use gimli::{AttributeValue, Reader as _, constants as dw};
use rustc_hash::FxHashMap;
use tospace_target::Address;

use crate::declarations::{Declaration, Declarations, Die, ends_in};
use crate::demangle;

/// One copy of a function, in the code of another.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Inlined {
    /// The instruction with which it begins.
    pub entry: Address,
    pub ranges: Vec<Range<Address>>,
}

impl Declarations {
    /// Each static variable whose path ends in `name`, which is `function::variable` at least, with its whole path.
    pub fn find_statics(&self, name: &str) -> Vec<(String, Declaration)> {
        let Some((_, last)) = name.rsplit_once("::") else { return Vec::new() };
        let named = self.locals.iter().filter(|&&(_, variable)| self.name(variable).is_some_and(|it| it == last));
        let found = named.filter_map(|&(function, variable)| {
            Some((format!("{}::{last}", self.function_path(function)?), self.read(variable)?))
        });
        let is_static = |it: &Declaration| matches!(it, Declaration::Variable { .. } | Declaration::ThreadLocal { .. });
        found.filter(|(path, declaration)| ends_in(path, name) && is_static(declaration)).collect()
    }

    /// Each inlined copy of a function whose path ends in `name`, with that path.
    pub fn find_inlined(&self, name: &str) -> Vec<(String, Inlined)> {
        let by_name = self.inlined_by_name.get_or_init(|| {
            let mut by_name = FxHashMap::<_, Vec<_>>::default();
            for &die in &self.inlined {
                by_name.entry(self.name(die).unwrap_or_default()).or_default().push(die);
            }
            by_name
        });
        let copies = by_name.get(name.rsplit("::").next().unwrap_or(name)).into_iter().flatten();
        let found = copies.filter_map(|&die| Some((self.function_path(die)?, self.inlined_code(die)?)));
        found.filter(|(path, _)| ends_in(path, name)).collect()
    }

    /// Without parameters.
    fn function_path(&self, die: Die) -> Option<String> {
        let Some((at, linkage)) = self.inherited(die, dw::DW_AT_linkage_name) else { return self.name(die) };
        let linkage = self.unit(at).attr_string(linkage).ok()?;
        let path = demangle(&linkage.to_string_lossy().ok()?).replace("(anonymous namespace)::", "");
        path.split('(').next().map(str::to_owned)
    }

    fn inlined_code(&self, die: Die) -> Option<Inlined> {
        let (unit, entry) = (self.unit(die), self.entry(die)?);
        let (mut listed, mut ranges) = (unit.die_ranges(&entry).ok()?, Vec::new());
        while let Some(range) = listed.next().ok()? {
            // The linker leaves zero in the ranges of a function that it dropped.
            ranges.extend((range.begin != 0).then_some(range.begin..range.end));
        }
        // DWARF 5, 2.18: a constant counts from the base address, and with no attribute the entry is the base address.
        let base = ranges.first()?.start;
        let start = match entry.attr_value(dw::DW_AT_entry_pc) {
            Some(value @ (AttributeValue::Addr(_) | AttributeValue::DebugAddrIndex(_))) => {
                unit.attr_address(value).ok()??
            }
            Some(offset) => base.wrapping_add(offset.udata_value()?),
            None => base,
        };
        let loaded = |address| Address(address) + self.bias;
        let ranges = ranges.into_iter().map(|range| loaded(range.start)..loaded(range.end)).collect();
        Some(Inlined { entry: loaded(start), ranges })
    }
}
