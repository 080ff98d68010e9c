//! The layout of the types that DWARF describes.

use gimli::constants as dw;

use crate::declarations::{Declaration, Declarations, Die, Entry};

/// Types nest no deeper than this, unless the DWARF is damaged.
const DEEPEST: usize = 32;
/// The types and members that one layout may look at. In damaged DWARF a record can have itself as a base many times.
const MOST_STEPS: usize = 200_000;

/// A type, which [`Declarations::layout`] reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TypeRef {
    die: Die,
    /// For a row of an array of several dimensions: how many of them are already indexed.
    indexed: usize,
}

impl TypeRef {
    pub(crate) fn new(die: Die) -> Self {
        Self { die, indexed: 0 }
    }
}

/// A type, with typedefs and qualifiers taken off.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    /// The typedefs that lead to it, outermost first, and then its own name.
    pub names: Vec<String>,
    pub size: u64,
    pub form: Form,
    /// The first type argument of a generic type.
    pub argument: Option<TypeRef>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Form {
    /// Also characters, booleans and enumerations.
    Integer {
        signed: bool,
    },
    Float,
    /// `None` for `void *`.
    Pointer(Option<TypeRef>),
    Array {
        element: TypeRef,
        length: Option<u64>,
    },
    /// A struct, class, union or Rust enum. The members of bases and of anonymous members are its own.
    Record(Vec<Member>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Member {
    pub name: String,
    pub offset: u64,
    pub of: TypeRef,
    /// For a bit field: its lowest bit in the byte at `offset`, and its width.
    pub bits: Option<(u64, u64)>,
}

impl Declarations {
    /// `None` for `void`, a function, and a type that no unit defines.
    pub fn layout(&self, of: TypeRef) -> Option<Layout> {
        let mut steps = MOST_STEPS;
        self.layout_within(of, DEEPEST, &mut steps).filter(|_| steps > 0)
    }

    fn layout_within(&self, of: TypeRef, depth: usize, steps: &mut usize) -> Option<Layout> {
        let (entry, depth) = (self.entry(of.die)?, depth.checked_sub(1)?);
        *steps = steps.checked_sub(1)?;
        let name = self.name(of.die);
        let inner = self.type_of(of.die, &entry);
        let size = number(&entry, dw::DW_AT_byte_size);
        if entry.has_attr(dw::DW_AT_declaration) {
            let mut found = self.find(name.as_deref()?).into_iter().filter_map(|(_, declaration)| match declaration {
                Declaration::Type(defined) => Some(defined),
                _ => None,
            });
            let defined = found.find(|it| self.entry(it.die).is_some_and(|it| it.tag() != dw::DW_TAG_typedef))?;
            return self.layout_within(defined, depth, steps);
        }
        let (size, form) = match entry.tag() {
            dw::DW_TAG_base_type => match entry.attr_value(dw::DW_AT_encoding)? {
                gimli::AttributeValue::Encoding(dw::DW_ATE_float) => (size?, Form::Float),
                gimli::AttributeValue::Encoding(it) => {
                    (size?, Form::Integer { signed: it == dw::DW_ATE_signed || it == dw::DW_ATE_signed_char })
                }
                _ => return None,
            },
            dw::DW_TAG_enumeration_type => {
                let base = inner.and_then(|inner| self.layout_within(inner, depth, steps));
                (size?, base.map_or(Form::Integer { signed: false }, |base| base.form))
            }
            dw::DW_TAG_pointer_type | dw::DW_TAG_reference_type | dw::DW_TAG_rvalue_reference_type => {
                (size.unwrap_or(8), Form::Pointer(inner))
            }
            dw::DW_TAG_array_type => self.array(of, inner?, depth, steps)?,
            dw::DW_TAG_structure_type | dw::DW_TAG_class_type | dw::DW_TAG_union_type => {
                (size?, Form::Record(self.members(of.die, depth, steps)))
            }
            dw::DW_TAG_typedef
            | dw::DW_TAG_const_type
            | dw::DW_TAG_volatile_type
            | dw::DW_TAG_restrict_type
            | dw::DW_TAG_atomic_type => {
                let mut layout = self.layout_within(inner?, depth, steps)?;
                layout.names.splice(..0, name);
                return Some(layout);
            }
            _ => return None,
        };
        let parameter =
            self.children(of.die).into_iter().find(|(_, it)| it.tag() == dw::DW_TAG_template_type_parameter);
        let argument = parameter.and_then(|(die, parameter)| self.type_of(die, &parameter));
        Some(Layout { names: name.into_iter().collect(), size, form, argument })
    }

    fn array(&self, of: TypeRef, innermost: TypeRef, depth: usize, steps: &mut usize) -> Option<(u64, Form)> {
        let dimensions = self.children(of.die);
        let (_, range) = dimensions.get(of.indexed)?;
        let length = number(range, dw::DW_AT_count).or_else(|| number(range, dw::DW_AT_upper_bound)?.checked_add(1));
        let indexed = of.indexed + 1;
        let element = if indexed < dimensions.len() { TypeRef { indexed, ..of } } else { innermost };
        let size = self.layout_within(element, depth, steps)?.size.checked_mul(length.unwrap_or(0))?;
        Some((size, Form::Array { element, length }))
    }

    fn members(&self, record: Die, depth: usize, steps: &mut usize) -> Vec<Member> {
        let mut members = Vec::new();
        for (die, entry) in self.children(record) {
            *steps = steps.saturating_sub(1);
            match entry.tag() {
                dw::DW_TAG_variant_part | dw::DW_TAG_variant if depth > 0 => {
                    members.extend(self.members(die, depth - 1, steps));
                }
                // A static member is a declaration.
                dw::DW_TAG_member | dw::DW_TAG_inheritance if !entry.has_attr(dw::DW_AT_declaration) => {
                    let Some(of) = self.type_of(die, &entry) else { continue };
                    let Some((offset, bits)) = position(&entry, self.unit(die).encoding()) else { continue };
                    if let Some(name) = self.name(die) {
                        members.push(Member { name, offset, of, bits });
                    } else if let Some(Form::Record(inner)) = self.layout_within(of, depth, steps).map(|it| it.form) {
                        let shift = |member: Member| Member { offset: member.offset.wrapping_add(offset), ..member };
                        members.extend(inner.into_iter().map(shift));
                    }
                }
                _ => {}
            }
        }
        members
    }

    fn type_of(&self, die: Die, entry: &Entry) -> Option<TypeRef> {
        self.follow(die, entry.attr_value(dw::DW_AT_type)?).map(TypeRef::new)
    }
}

/// A member's offset and bits. `None` if its place is computed, as a virtual base's is.
fn position(member: &Entry, encoding: gimli::Encoding) -> Option<(u64, Option<(u64, u64)>)> {
    let offset = match member.attr_value(dw::DW_AT_data_member_location) {
        None => 0,
        Some(gimli::AttributeValue::Exprloc(location)) => match location.operations(encoding).next().ok()?? {
            gimli::Operation::PlusConstant { value } => value,
            _ => return None,
        },
        Some(constant) => constant.udata_value()?,
    };
    let Some(width) = number(member, dw::DW_AT_bit_size) else { return Some((offset, None)) };
    let lowest = number(member, dw::DW_AT_data_bit_offset).or_else(|| {
        // The older form counts from the highest bit of the storage unit.
        let end = offset.checked_add(number(member, dw::DW_AT_byte_size)?)?.checked_mul(8)?;
        end.checked_sub(number(member, dw::DW_AT_bit_offset)?)?.checked_sub(width)
    })?;
    Some((lowest / 8, Some((lowest % 8, width))))
}

fn number(entry: &Entry, name: gimli::DwAt) -> Option<u64> {
    entry.attr_value(name)?.udata_value()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Reader;

    #[test]
    fn a_record_that_is_its_own_base_many_times_has_no_layout() {
        // A unit; a structure with a name and a size; a base with a type.
        let abbreviations =
            [1, 0x11, 1, 0, 0, 2, 0x13, 1, 0x03, 0x08, 0x0b, 0x0b, 0, 0, 3, 0x1c, 0, 0x49, 0x11, 0, 0, 0];
        let layout = |bases: usize| {
            let unit = [&[4, 0, 0, 0, 0, 0, 8, 1, 2, b's', 0, 8][..], &[3, 12].repeat(bases), &[0, 0]].concat();
            let info = [&(unit.len() as u32).to_le_bytes(), &unit[..]].concat();
            let Ok(dwarf) = gimli::Dwarf::load(|section| {
                let bytes = match section {
                    gimli::SectionId::DebugAbbrev => abbreviations.to_vec(),
                    gimli::SectionId::DebugInfo => info.clone(),
                    _ => Vec::new(),
                };
                Ok::<_, std::convert::Infallible>(Reader::new(bytes.into(), gimli::LittleEndian))
            });
            let declarations = Declarations::new(dwarf.into(), 0);
            let [(_, Declaration::Type(record))] = declarations.find("s")[..] else { panic!("no record") };
            declarations.layout(record).map(|layout| layout.size)
        };
        assert_eq!([0, 4].map(layout), [Some(8), None]);
    }
}
