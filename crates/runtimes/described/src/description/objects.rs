//! The part of a description that lays out pointers and objects: `[pointers]`, `[objects]` and `[[type]]`.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use tospace_heap::{EdgeKind, Encoding, Slots, suggest};
use tospace_symbols::{Form, Layout};

use super::section::{ANY, Item, Outcome, Section};
use crate::expression::{Compiler, Formula, Local, Node, Scope, Template};

const HEADER: Scope<'static> = &[Local::Object];
const TYPED: Scope<'static> = &[Local::Object, Local::Type];
const SIZED: Scope<'static> = &[Local::Object, Local::Type, Local::Size];
const SHIFT: (fn(u64) -> bool, &str) = (|it| it < 64, "below 64");
const OFFSET: (fn(u64) -> bool, &str) = (|it| it < 1 << 32, "an offset from the object's address, not below 0");
/// Fields that one struct may give, with its nested structs and arrays written out.
const MOST_FIELDS: usize = 10_000;

pub(crate) struct Pointers {
    /// With no base, which is read at each moment.
    pub encoding: Encoding,
    pub base: Formula,
    pub foreign: bool,
    /// How a slot holds a small integer: by `tag_mask`, `tag` and `shift` alone.
    pub integer: Option<Encoding>,
    /// The DWARF types of the members that are slots.
    type_names: Vec<String>,
}

impl Pointers {
    pub(super) fn read(section: Section<'_>, compiler: &Compiler<'_>) -> Outcome<Self> {
        section.allow("width tag_mask tag shift base foreign integer type")?;
        let width = section.constant_or("width", compiler, 8, (|it| it == 4 || it == 8, "4 or 8"))? as u8;
        let encoding = |section: Section<'_>| {
            let tag_mask = section.constant_or("tag_mask", compiler, 0, ANY)?;
            let tag = section.constant_or("tag", compiler, 0, ANY)?;
            if tag & !tag_mask != 0 {
                return Err(section.need("tag")?.mistake("it has bits that `tag_mask` lacks"));
            }
            Ok(Encoding {
                width,
                tag_mask,
                tag,
                shift: section.constant_or("shift", compiler, 0, SHIFT)? as u8,
                base: 0,
            })
        };
        let type_name = |item: Item<'_>| {
            let name = item.text()?;
            compiler.program.type_named(name).map(|_| name.to_owned()).map_err(|why| item.mistake(why))
        };
        Ok(Self {
            encoding: encoding(section)?,
            base: section.formula_or("base", compiler, &[], 0)?,
            foreign: section.flag("foreign")?,
            integer: section.optional("integer", |item| encoding(item.table()?.allow("tag_mask tag shift")?))?,
            type_names: section.list("type", type_name)?,
        })
    }
}

/// What a field or an element holds, with its width in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scalar {
    Slot(EdgeKind),
    Unsigned(u8),
    Signed(u8),
    Float(u8),
}

impl Scalar {
    const NAMED: [(&str, Self); 12] = [
        ("value", Self::Slot(EdgeKind::Strong)),
        ("weak", Self::Slot(EdgeKind::Weak)),
        ("u8", Self::Unsigned(1)),
        ("u16", Self::Unsigned(2)),
        ("u32", Self::Unsigned(4)),
        ("u64", Self::Unsigned(8)),
        ("i8", Self::Signed(1)),
        ("i16", Self::Signed(2)),
        ("i32", Self::Signed(4)),
        ("i64", Self::Signed(8)),
        ("f32", Self::Float(4)),
        ("f64", Self::Float(8)),
    ];

    fn read(section: Section<'_>) -> Outcome<Self> {
        let name = section.text_or("kind", "value")?;
        if let Some(&(_, scalar)) = Self::NAMED.iter().find(|(known, _)| *known == name) {
            return Ok(scalar);
        }
        let names = Self::NAMED.map(|(name, _)| name);
        let advice = suggest(name, names).unwrap_or_else(|| format!("there are {}", names.join(", ")));
        Err(section.need("kind")?.mistake(format!("there is no kind `{name}`: {advice}")))
    }

    /// `None` for a record or an array, and for a number that no kind fits.
    fn of(layout: &Layout, pointers: &Pointers) -> Option<Self> {
        let is_slot = |layout: &Layout| layout.names.iter().any(|name| pointers.type_names.contains(name));
        let width = u8::try_from(layout.size).ok()?;
        let scalar = match layout.form {
            _ if is_slot(layout) && width == pointers.encoding.width => Self::Slot(EdgeKind::Strong),
            Form::Integer { signed: true } => Self::Signed(width),
            Form::Integer { signed: false } | Form::Pointer(_) => Self::Unsigned(width),
            Form::Float => Self::Float(width),
            Form::Array { .. } | Form::Record(_) => return None,
        };
        scalar.name().map(|_| scalar)
    }

    pub fn name(self) -> Option<&'static str> {
        Self::NAMED.iter().find(|(_, scalar)| *scalar == self).map(|&(name, _)| name)
    }

    fn width(self, pointers: &Pointers) -> u64 {
        match self {
            Self::Slot(_) => pointers.encoding.width.into(),
            Self::Unsigned(width) | Self::Signed(width) | Self::Float(width) => width.into(),
        }
    }
}

pub(crate) struct FieldRule {
    pub name: String,
    pub offset: u64,
    pub scalar: Scalar,
    pub width: u64,
}

pub(crate) struct Elements {
    pub offset: Formula,
    /// Without it, they fill the rest of the cell.
    pub count: Option<Formula>,
    pub scalar: Scalar,
    pub width: u64,
    /// For slots: which of them hold values, if not all do.
    pub when: Option<Formula>,
}

/// One `[[type]]`.
pub(crate) struct Kind {
    pub name: Template,
    /// The name, unless it is read from the target. Then objects with the same `key` have the same name.
    pub fixed_name: Option<Arc<str>>,
    pub key: Formula,
    pub size: Option<Formula>,
    pub filler: bool,
    /// In the order of their offsets.
    pub fields: Vec<FieldRule>,
    /// The runs of slots among `fields`.
    pub slots: Vec<Slots>,
    pub elements: Option<Elements>,
    pub text: Option<Template>,
}

pub(crate) struct Objects {
    pub alignment: u64,
    pub header_before: u64,
    pub born_whole: bool,
    pub type_of: Formula,
    pub size: Option<Formula>,
    pub valid: Formula,
    pub forwarded: Formula,
    pub forwardee: Formula,
    pub stays: Formula,
    pub kinds: Vec<Kind>,
    /// The index in `kinds` for each `id`, and that of the type without one.
    by_id: FxHashMap<u64, usize>,
    other: Option<usize>,
}

impl Objects {
    /// It is read before all else, because loads from an object are compiled to offsets in its cell.
    pub(super) fn header_before(top: Section<'_>, compiler: &Compiler<'_>) -> Outcome<u64> {
        top.need("objects")?.table()?.constant_or("header_before", compiler, 0, (|it| it <= 4096, "from 0 to 4096"))
    }

    pub(super) fn read(top: Section<'_>, compiler: &Compiler<'_>, pointers: &Pointers) -> Outcome<Self> {
        let section = top.section("objects")?;
        section.allow("alignment header_before born_whole type size valid forwarded forwardee stays")?;
        let power = (|it: u64| it.is_power_of_two() && it <= 4096) as fn(u64) -> bool;
        let mut objects = Self {
            alignment: section.constant_or("alignment", compiler, 8, (power, "a power of two, at most 4096"))?,
            header_before: compiler.header_before,
            born_whole: section.flag("born_whole")?,
            type_of: section.formula_or("type", compiler, HEADER, 0)?,
            size: section.formula("size", compiler, TYPED)?,
            valid: section.formula_or("valid", compiler, HEADER, 1)?,
            forwarded: section.need("forwarded")?.formula(compiler, HEADER)?,
            forwardee: section.need("forwardee")?.formula(compiler, HEADER)?,
            stays: section.formula_or("stays", compiler, HEADER, 0)?,
            kinds: Vec::new(),
            by_id: FxHashMap::default(),
            other: None,
        };
        for (index, item) in top.need("type")?.each().enumerate() {
            let section = item.table()?;
            objects.kinds.push(Kind::read(section, compiler, pointers, &objects)?);
            for id in section.get("id").into_iter().flat_map(Item::each) {
                if objects.by_id.insert(id.constant(compiler)?, index).is_some() {
                    return Err(id.mistake("an earlier type has this id"));
                }
            }
            if section.get("id").is_none() && objects.other.replace(index).is_some() {
                return Err(section.mistake("needs an `id`: only one type may stand for all the others"));
            }
        }
        Ok(objects)
    }

    #[inline]
    pub fn kind_of(&self, id: u64) -> Option<usize> {
        self.by_id.get(&id).copied().or(self.other)
    }
}

impl Kind {
    fn read(section: Section<'_>, compiler: &Compiler<'_>, pointers: &Pointers, objects: &Objects) -> Outcome<Self> {
        section.allow("name id key size filler struct fields elements text")?;
        let name = section.need("name")?.template(compiler, TYPED)?;
        let mut parts = Parts { compiler, pointers, fields: Vec::new(), tail: None };
        let struct_size =
            section.optional("struct", |item| parts.add_struct(item.text()?).map_err(|it| item.mistake(it)))?;
        let Parts { mut fields, tail, .. } = parts;
        for item in section.get("fields").into_iter().flat_map(Item::each) {
            let field = item.table()?.allow("name offset kind")?;
            let (name, scalar) = (field.need("name")?.text()?.to_owned(), Scalar::read(field)?);
            let member = fields.iter().position(|it| it.name == name).map(|index| fields.remove(index).offset);
            let offset = field.constant_or("offset", compiler, member.unwrap_or(0), OFFSET)?;
            if member.is_none() {
                field.need("offset")?;
            }
            fields.push(FieldRule { name, offset, scalar, width: scalar.width(pointers) });
        }
        fields.sort_by_key(|field| field.offset);
        let mut size = section.formula("size", compiler, TYPED)?;
        if size.is_none() && objects.size.is_none() {
            let bytes = struct_size.filter(|_| tail.is_none());
            let bytes = bytes.ok_or_else(|| section.mistake("needs a `size`, since [objects] has none"))?;
            let cell = bytes.saturating_add(objects.header_before).checked_next_multiple_of(objects.alignment);
            size = Some(Formula { node: Node::Constant(cell.unwrap_or(0)), line: section.line });
        }
        let by_type = Formula { node: Node::Local(Local::Type), line: section.line };
        Ok(Self {
            fixed_name: name.literal().map(Arc::from),
            name,
            key: section.formula("key", compiler, TYPED)?.unwrap_or(by_type),
            size,
            filler: section.flag("filler")?,
            slots: runs(&fields),
            fields,
            elements: Elements::read(section, compiler, pointers, tail)?,
            text: section.optional("text", |item| item.template(compiler, SIZED))?,
        })
    }
}

impl Elements {
    /// `tail` is the offset and kind of the flexible array that ends the type's struct.
    fn read(
        kind: Section<'_>,
        compiler: &Compiler<'_>,
        pointers: &Pointers,
        tail: Option<(u64, Scalar)>,
    ) -> Outcome<Option<Self>> {
        if kind.get("elements").is_none() && tail.is_none() {
            return Ok(None);
        }
        let section = kind.section("elements")?.allow("offset count kind when")?;
        let (offset, scalar) = match tail {
            Some(tail) if section.get("kind").is_none() => tail,
            Some((offset, _)) => (offset, Scalar::read(section)?),
            None => (section.need("offset").map(|_| 0)?, Scalar::read(section)?),
        };
        Ok(Some(Self {
            offset: section.formula_or("offset", compiler, SIZED, offset)?,
            count: section.formula("count", compiler, SIZED)?,
            scalar,
            width: scalar.width(pointers),
            when: section.formula("when", compiler, &[SIZED, &[Local::Index]].concat())?,
        }))
    }
}

/// The fields that a DWARF struct gives.
struct Parts<'a> {
    compiler: &'a Compiler<'a>,
    pointers: &'a Pointers,
    fields: Vec<FieldRule>,
    tail: Option<(u64, Scalar)>,
}

impl Parts<'_> {
    /// Gives the struct's size.
    fn add_struct(&mut self, name: &str) -> Result<u64, String> {
        let program = &self.compiler.program;
        let layout = program.layout(program.type_named(name.trim_start_matches("struct ").trim())?)?;
        let size = layout.size;
        let (mut pending, mut seen) = (vec![(String::new(), 0u64, layout)], 0);
        while let Some((name, offset, layout)) = pending.pop() {
            seen += 1;
            if seen + pending.len() > MOST_FIELDS || !OFFSET.0(offset) {
                return Err(format!("it has more than {MOST_FIELDS} fields: give `fields` and `elements` instead"));
            }
            match (self.scalar(&layout), layout.form) {
                (Some(scalar), _) if !name.is_empty() => {
                    self.fields.push(FieldRule { name, offset, scalar, width: layout.size });
                }
                (_, Form::Record(members)) => {
                    for member in members.iter().filter(|member| member.bits.is_none()) {
                        let name =
                            if name.is_empty() { member.name.clone() } else { format!("{name}.{}", member.name) };
                        pending.push((name, offset.saturating_add(member.offset), self.compiler.bare(member.of)?));
                    }
                }
                (_, Form::Array { element, length }) => {
                    let element = self.compiler.bare(element)?;
                    let length = length.unwrap_or(0).min(MOST_FIELDS as u64);
                    if length == 0 {
                        self.tail = self.scalar(&element).map(|scalar| (offset, scalar));
                    }
                    let place = |index: u64| offset.saturating_add(index.saturating_mul(element.size));
                    pending
                        .extend((0..length).map(|index| (format!("{name}[{index}]"), place(index), element.clone())));
                }
                _ => {}
            }
        }
        Ok(size)
    }

    /// A pointer to one of the VM's object types is a slot, as a member of such a type is.
    fn scalar(&self, layout: &Layout) -> Option<Scalar> {
        let mut layout = layout.clone();
        if let Form::Pointer(Some(target)) = layout.form {
            layout.names.extend(self.compiler.program.layout(target).into_iter().flat_map(|target| target.names));
        }
        Scalar::of(&layout, self.pointers).filter(|_| !matches!(layout.form, Form::Record(_)))
    }
}

/// Joins neighbouring slots.
fn runs(fields: &[FieldRule]) -> Vec<Slots> {
    let mut runs: Vec<Slots> = Vec::new();
    for field in fields {
        let Scalar::Slot(kind) = field.scalar else { continue };
        match runs.last_mut() {
            Some(run) if run.kind == kind && run.offset + run.count * field.width == field.offset => run.count += 1,
            _ => runs.push(Slots { offset: field.offset, count: 1, kind }),
        }
    }
    runs
}
