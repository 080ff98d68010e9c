//! The global variables, enumerators and named types that a module's DWARF declares.

use std::sync::{Arc, OnceLock};

use gimli::{AttributeValue, DebugInfoOffset, Reader as _, UnitRef, constants as dw};
use rustc_hash::FxHashMap;
use tospace_target::Address;

use crate::types::TypeRef;
use crate::{Module, Reader};

pub(crate) type Entry = gimli::DebuggingInformationEntry<Reader>;

/// What a name stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Declaration {
    Variable {
        address: Address,
        of: TypeRef,
    },
    /// By its offset in the module's [block](crate::ThreadStorage).
    ThreadLocal {
        offset: u64,
        of: TypeRef,
    },
    /// A variable that the compiler took apart.
    Unplaced,
    /// An enumerator, or a variable whose value the compiler knew.
    Constant(u64),
    Type(TypeRef),
}

/// An entry's place: the index of its unit, and its offset there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Die(usize, gimli::UnitOffset);

struct Unit {
    unit: gimli::Unit<Reader>,
    /// Whether it is in the supplementary file, which `dwz` makes.
    supplementary: bool,
}

/// A module's declarations by name. Making it reads every unit that declares a variable or a type.
pub struct Declarations {
    dwarf: Arc<gimli::Dwarf<Reader>>,
    pub(crate) bias: u64,
    /// In the order of `supplementary`, then of offset.
    units: Vec<Unit>,
    /// Paths that end in `::`, or are empty.
    scopes: Vec<String>,
    /// By the last part of the name: the index of the scope, and the entry.
    names: FxHashMap<String, Vec<(usize, Die)>>,
    /// The variables of functions that have one location throughout, as static ones do, each after its function.
    pub(crate) locals: Vec<(Die, Die)>,
    pub(crate) inlined: Vec<Die>,
    pub(crate) inlined_by_name: OnceLock<FxHashMap<String, Vec<Die>>>,
}

/// What one pass over the units gathers.
#[derive(Default)]
struct Index {
    scopes: Vec<String>,
    names: FxHashMap<String, Vec<(usize, Die)>>,
    locals: Vec<(Die, Die)>,
    inlined: Vec<Die>,
}

const TYPE_TAGS: [gimli::DwTag; 6] = [
    dw::DW_TAG_base_type,
    dw::DW_TAG_typedef,
    dw::DW_TAG_structure_type,
    dw::DW_TAG_class_type,
    dw::DW_TAG_union_type,
    dw::DW_TAG_enumeration_type,
];

impl Declarations {
    /// `None` if the module has no DWARF. A unit that is damaged declares what comes before the damage.
    pub fn of(module: &Module) -> Option<Self> {
        Some(Self::new(module.dwarf()?.clone(), module.bias()))
    }

    pub(crate) fn new(dwarf: Arc<gimli::Dwarf<Reader>>, bias: u64) -> Self {
        let mut units = Vec::new();
        for (file, supplementary) in [(Some(&*dwarf), false), (dwarf.sup(), true)] {
            let Some(file) = file else { continue };
            let headers = file.units().map_while(Result::ok).filter(|header| declares_data(file, header));
            units.extend(headers.filter_map(|header| Some(Unit { unit: file.unit(header).ok()?, supplementary })));
        }
        let (scopes, names, locals, inlined, inlined_by_name) = Default::default();
        let this = Self { dwarf, bias, units, scopes, names, locals, inlined, inlined_by_name };
        let mut index = Index { scopes: vec![String::new()], ..Index::default() };
        for unit in 0..this.units.len() {
            this.index(unit, &mut index).ok();
        }
        let Index { scopes, names, locals, inlined } = index;
        Self { scopes, names, locals, inlined, ..this }
    }

    fn index(&self, index: usize, Index { scopes, names, locals, inlined }: &mut Index) -> gimli::Result<()> {
        let mut entries = self.units[index].unit.entries_raw(None)?;
        // The depth and scope of each open entry whose children can be named.
        let mut open = vec![(0, 0)];
        let mut functions: Vec<(isize, Die)> = Vec::new();
        while !entries.is_empty() {
            let (depth, die) = (entries.next_depth(), Die(index, entries.next_offset()));
            let Some(abbreviation) = entries.read_abbreviation()? else { continue };
            entries.skip_attributes(abbreviation.attributes())?;
            open.truncate(open.partition_point(|&(outer, _)| outer < depth).max(1));
            let (outer, scope) = open[open.len() - 1];
            let tag = abbreviation.tag();
            functions.truncate(functions.partition_point(|&(outer, _)| outer < depth));
            let is_fixed = |it: &gimli::AttributeSpecification| {
                it.name() == dw::DW_AT_location && matches!(it.form(), dw::DW_FORM_exprloc | dw::DW_FORM_block1)
            };
            match tag {
                dw::DW_TAG_subprogram => functions.push((depth, die)),
                dw::DW_TAG_inlined_subroutine => {
                    functions.push((depth, die));
                    inlined.push(die);
                }
                dw::DW_TAG_variable if abbreviation.attributes().iter().any(is_fixed) => {
                    locals.extend(functions.last().map(|&(_, function)| (function, die)));
                }
                _ => {}
            }
            let is_scope = tag == dw::DW_TAG_namespace;
            let is_static = || abbreviation.attributes().iter().any(|it| it.name() == dw::DW_AT_declaration);
            let is_value =
                tag == dw::DW_TAG_variable || tag == dw::DW_TAG_enumerator || (tag == dw::DW_TAG_member && is_static());
            if depth != outer + 1 || !(is_scope || is_value || TYPE_TAGS.contains(&tag)) {
                continue;
            }
            let name = self.name(die);
            if abbreviation.has_children() {
                scopes.extend(name.as_ref().map(|name| format!("{}{name}::", scopes[scope])));
                open.push((depth, if name.is_some() { scopes.len() - 1 } else { scope }));
            }
            if let Some(name) = name.filter(|_| !is_scope) {
                names.entry(name).or_default().push((scope, die));
            }
        }
        Ok(())
    }

    /// Each declaration whose path ends in `name`, such as `HEAP` or `heap::HEAP`, with its whole path.
    pub fn find(&self, name: &str) -> Vec<(String, Declaration)> {
        let last = name.rsplit("::").next().unwrap_or(name);
        let entries = self.names.get(last).map_or(&[][..], Vec::as_slice);
        let paths = entries.iter().map(|&(scope, die)| {
            // C++ defines a variable outside the namespace or class that declares it. Entries are in file order.
            let declared = self.inherited(die, dw::DW_AT_name).map(|(declared, _)| declared);
            let home = entries.binary_search_by_key(&declared, |&(_, it)| Some(it)).map_or(scope, |it| entries[it].0);
            (format!("{}{last}", self.scopes[home]), die)
        });
        paths.filter(|(path, _)| ends_in(path, name)).filter_map(|(path, die)| Some((path, self.read(die)?))).collect()
    }

    /// The last part of every name.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.names.keys().map(String::as_str)
    }

    /// `None` for an entry that only refers to a definition elsewhere.
    pub(crate) fn read(&self, die: Die) -> Option<Declaration> {
        let entry = self.entry(die)?;
        if let Some(value) = entry.attr_value(dw::DW_AT_const_value) {
            let number = value.udata_value().or_else(|| value.sdata_value().map(|signed| signed as u64));
            return number.map(Declaration::Constant);
        }
        if entry.has_attr(dw::DW_AT_declaration) {
            return None;
        }
        if entry.tag() != dw::DW_TAG_variable {
            return Some(Declaration::Type(TypeRef::new(die)));
        }
        let Some((address, is_thread_local)) = self.address(die, &entry) else { return Some(Declaration::Unplaced) };
        let of = TypeRef::new(self.inherited(die, dw::DW_AT_type).and_then(|(at, value)| self.follow(at, value))?);
        if is_thread_local {
            return Some(Declaration::ThreadLocal { offset: address, of });
        }
        // The linker leaves zero in the entry of a variable that it dropped.
        (address != 0).then(|| Declaration::Variable { address: Address(address) + self.bias, of })
    }

    /// Also says whether it is an offset in thread-local storage.
    fn address(&self, die: Die, entry: &Entry) -> Option<(u64, bool)> {
        let unit = self.unit(die);
        let mut operations = entry.attr_value(dw::DW_AT_location)?.exprloc_value()?.operations(unit.encoding());
        let (mut address, is_address) = match operations.next().ok()?? {
            gimli::Operation::Address { address } => (address, true),
            gimli::Operation::AddressIndex { index } => (unit.address(index).ok()?, true),
            gimli::Operation::UnsignedConstant { value } => (value, false),
            _ => return None,
        };
        let mut is_thread_local = false;
        while let Some(operation) = operations.next().ok()? {
            match operation {
                gimli::Operation::PlusConstant { value } => address = address.wrapping_add(value),
                gimli::Operation::TLS => is_thread_local = true,
                _ => return None,
            }
        }
        (is_address || is_thread_local).then_some((address, is_thread_local))
    }

    pub(crate) fn unit(&self, die: Die) -> UnitRef<'_, Reader> {
        let Unit { unit, supplementary } = &self.units[die.0];
        unit.unit_ref(self.dwarf.sup().filter(|_| *supplementary).unwrap_or(&self.dwarf))
    }

    pub(crate) fn entry(&self, die: Die) -> Option<Entry> {
        self.unit(die).entry(die.1).ok()
    }

    pub(crate) fn children(&self, die: Die) -> Vec<(Die, Entry)> {
        let mut found = Vec::new();
        let Ok(mut tree) = self.units[die.0].unit.entries_tree(Some(die.1)) else { return found };
        let Ok(mut children) = tree.root().map(gimli::EntriesTreeNode::children) else { return found };
        while let Ok(Some(child)) = children.next() {
            found.push((Die(die.0, child.entry().offset()), child.entry().clone()));
        }
        found
    }

    /// An attribute of an entry or of the declaration that it completes, and the entry that has it.
    pub(crate) fn inherited(&self, mut die: Die, name: gimli::DwAt) -> Option<(Die, AttributeValue<Reader>)> {
        // A placed variable, its abstract origin, and the declaration of that.
        for _ in 0..3 {
            let entry = self.entry(die)?;
            if let Some(value) = entry.attr_value(name) {
                return Some((die, value));
            }
            let origin = entry.attr_value(dw::DW_AT_abstract_origin).or(entry.attr_value(dw::DW_AT_specification));
            die = self.follow(die, origin?)?;
        }
        None
    }

    pub(crate) fn name(&self, die: Die) -> Option<String> {
        let (at, value) = self.inherited(die, dw::DW_AT_name)?;
        Some(self.unit(at).attr_string(value).ok()?.to_string_lossy().ok()?.into_owned())
    }

    /// The entry that a reference in `from` leads to.
    pub(crate) fn follow(&self, from: Die, reference: AttributeValue<Reader>) -> Option<Die> {
        let (supplementary, offset): (bool, DebugInfoOffset) = match reference {
            AttributeValue::UnitRef(offset) => return Some(Die(from.0, offset)),
            AttributeValue::DebugInfoRef(offset) => (self.units[from.0].supplementary, offset),
            AttributeValue::DebugInfoRefSup(offset) => (true, offset),
            _ => return None,
        };
        let starts_by = |it: &Unit| (it.supplementary, it.unit.header.offset().0) <= (supplementary, offset.0);
        let index = self.units.partition_point(starts_by).checked_sub(1)?;
        let unit = Some(&self.units[index]).filter(|unit| unit.supplementary == supplementary)?;
        Some(Die(index, offset.to_unit_offset(&unit.unit.header)?))
    }
}

/// Whether `name` is `path`, or its last parts.
pub fn ends_in(path: &str, name: &str) -> bool {
    path.strip_suffix(name).is_some_and(|before| before.is_empty() || before.ends_with("::"))
}

/// False for a unit with only functions and lines, as those of Rust's standard library are, which is most of the bytes.
fn declares_data(file: &gimli::Dwarf<Reader>, header: &gimli::UnitHeader<Reader>) -> bool {
    let Ok(abbreviations) = file.abbreviations(header) else { return false };
    let mut tags = (1..).map_while(|code| abbreviations.get(code)).map(gimli::Abbreviation::tag);
    abbreviations.get(1).is_none() || tags.any(|tag| tag == dw::DW_TAG_variable || TYPE_TAGS.contains(&tag))
}
