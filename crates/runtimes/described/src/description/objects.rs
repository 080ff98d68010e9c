//! The part of a description that lays out objects: `[objects]` and `[[type]]`.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use tospace_heap::{EdgeKind, Slots, suggest};
use tospace_symbols::{Form, Layout};

use super::pointers::Pointers;
use super::section::{Item, Outcome, Section};
use crate::expression::{Compiler, Formula, Local, Node, Scope, Template};

/// All that is known of an object when its fate is decided.
const OBJECT: Scope<'static> = &[Local::Object];
const HEADER: Scope<'static> = &[Local::Object, Local::Tag];
const TYPED: Scope<'static> = &[Local::Object, Local::Tag, Local::Type];
const SIZED: Scope<'static> = &[Local::Object, Local::Tag, Local::Type, Local::Size];
const OFFSET: (fn(u64) -> bool, &str) = (|it| it < 1 << 32, "an offset from the object's address, not below 0");
/// Fields that one struct may give, with its nested structs and arrays written out.
const MOST_FIELDS: usize = 10_000;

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

/// Slots of an object that lie elsewhere than in its cell.
pub(crate) struct External {
    pub at: Formula,
    pub slots: Formula,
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
    pub external: Option<External>,
    pub text: Option<Template>,
}

pub(crate) struct Objects {
    pub alignment: u64,
    pub header_before: u64,
    pub born_whole: bool,
    /// True if only the tag of a pointer to it tells what a cell is.
    pub by_tag: bool,
    /// True if no space can be walked.
    pub traced: bool,
    pub slop: Formula,
    /// True if some type has `external`.
    pub has_external: bool,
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
        let (objects, by_tag) = compiler.noting(Local::Tag, || Self::read_tables(top, compiler, pointers))?;
        section.refuse_if(by_tag && !objects.traced, "traced", "no walk can tell a cell that is known by its `tag`")?;
        let always = |formula: &Formula| formula.node.constant().map(|value| value != 0);
        let is_forwarded = always(&objects.forwarded);
        section.refuse_if(
            is_forwarded == Some(true),
            "forwarded",
            "this is always true, so there would be no object",
        )?;
        let is_fixed = is_forwarded.is_none() && always(&objects.forwardee).is_some();
        section.refuse_if(is_fixed, "forwardee", "this is the same for every object")?;
        section.refuse_if(always(&objects.valid) == Some(false), "valid", "this is never true")?;
        section.refuse_if(
            always(&objects.slop) == Some(true),
            "slop",
            "this is always true, so there would be no object",
        )?;
        let has_external = objects.kinds.iter().any(|kind| kind.external.is_some());
        Ok(Self { by_tag, has_external, traced: objects.traced || by_tag, ..objects })
    }

    fn read_tables(top: Section<'_>, compiler: &Compiler<'_>, pointers: &Pointers) -> Outcome<Self> {
        let section = top.section("objects")?;
        section.allow("alignment header_before born_whole traced slop type size valid forwarded forwardee stays")?;
        let power = (|it: u64| it.is_power_of_two() && it <= 4096) as fn(u64) -> bool;
        let mut objects = Self {
            alignment: section.constant_or("alignment", compiler, 8, (power, "a power of two, at most 4096"))?,
            header_before: compiler.header_before,
            born_whole: section.flag("born_whole")?,
            by_tag: false,
            has_external: false,
            traced: section.flag("traced")?,
            slop: section.formula_or("slop", compiler, OBJECT, 0)?,
            type_of: section.formula_or("type", compiler, HEADER, 0)?,
            size: section.formula("size", compiler, TYPED)?,
            valid: section.formula_or("valid", compiler, HEADER, 1)?,
            forwarded: section.need("forwarded")?.formula(compiler, OBJECT)?,
            forwardee: section.need("forwardee")?.formula(compiler, OBJECT)?,
            stays: section.formula_or("stays", compiler, OBJECT, 0)?,
            kinds: Vec::new(),
            by_id: FxHashMap::default(),
            other: None,
        };
        if let Some(size) = &objects.size {
            objects.check_size(section, size)?;
        }
        for (index, item) in top.need("type")?.each().enumerate() {
            let section = item.table()?;
            objects.kinds.push(Kind::read(section, compiler, pointers, &objects)?);
            for id in section.get("id").into_iter().flat_map(Item::each) {
                let value = id.constant(compiler)?;
                if objects.type_of.node.constant().is_some_and(|sole| sole != value) {
                    return Err(id.mistake("no object can have this id: give [objects] a `type` that tells them apart"));
                } else if objects.type_of.node == Node::Local(Local::Tag) && pointers.tag_with(value).is_none() {
                    return Err(id.mistake("by [pointers], no pointer has this tag"));
                } else if objects.by_id.insert(value, index).is_some() {
                    return Err(id.mistake("an earlier type has this id"));
                }
            }
            if section.get("id").is_none() && objects.other.replace(index).is_some() {
                return Err(section.mistake("needs an `id`: only one type may stand for all the others"));
            }
        }
        Ok(objects)
    }

    fn check_size(&self, section: Section<'_>, size: &Formula) -> Outcome<()> {
        let (Some(size), alignment) = (size.node.constant(), self.alignment) else { return Ok(()) };
        let why = format_args!("a cell of {size} bytes does not fit the `alignment` of {alignment}");
        section.refuse_if(size == 0 || !size.is_multiple_of(alignment), "size", why)?;
        let why = format_args!("a cell of {size} bytes ends before its object's address, by `header_before`");
        section.refuse_if(size < self.header_before, "size", why)
    }

    #[inline]
    pub fn kind_of(&self, id: u64) -> Option<usize> {
        self.by_id.get(&id).copied().or(self.other)
    }
}

impl Kind {
    fn read(section: Section<'_>, compiler: &Compiler<'_>, pointers: &Pointers, objects: &Objects) -> Outcome<Self> {
        section.allow("name id key size filler struct fields elements external text")?;
        let name = section.need("name")?.template(compiler, TYPED)?;
        let mut parts = Parts { compiler, pointers, fields: Vec::new(), tail: None };
        let struct_size =
            section.optional("struct", |item| parts.add_struct(item.text()?).map_err(|it| item.mistake(it)))?;
        let Parts { mut fields, tail, .. } = parts;
        let mut listed = Vec::<(u64, u64, Scalar, String)>::new();
        for item in section.get("fields").into_iter().flat_map(Item::each) {
            let field = item.table()?.allow("name offset kind")?;
            let (name, scalar) = (field.need("name")?.text()?.to_owned(), Scalar::read(field)?);
            let member = fields.iter().position(|it| it.name == name).map(|index| fields.remove(index).offset);
            let offset = field.constant_or("offset", compiler, member.unwrap_or(0), OFFSET)?;
            if member.is_none() {
                field.need("offset")?;
            }
            let (end, is_slot) = (offset + scalar.width(pointers), |it| matches!(it, Scalar::Slot(_)));
            let clash = listed.iter().find(|&&(from, to, other, _)| {
                from < end && offset < to && is_slot(scalar) && is_slot(other) && (from, other) != (offset, scalar)
            });
            if let Some((.., other)) = clash {
                return Err(item.mistake(format!("the slots `{other}` and `{name}` overlap")));
            }
            listed.push((offset, end, scalar, name.clone()));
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
        let external = |item: Item<'_>| {
            let table = item.table()?.allow("at slots")?;
            let at = table.need("at")?.formula(compiler, SIZED)?;
            Ok(External { at, slots: table.formula_or("slots", compiler, SIZED, 1)? })
        };
        let kind = Self {
            fixed_name: name.literal().map(Arc::from),
            name,
            key: section.formula("key", compiler, TYPED)?.unwrap_or(by_type),
            size,
            filler: section.flag("filler")?,
            slots: runs(&fields),
            fields,
            elements: Elements::read(section, compiler, pointers, tail)?,
            external: section.optional("external", external)?,
            text: section.optional("text", |item| item.template(compiler, SIZED))?,
        };
        kind.check(section, objects).map(|()| kind)
    }

    /// Refuses a type of which no cell could be sound.
    fn check(&self, section: Section<'_>, objects: &Objects) -> Outcome<()> {
        if let Some(size) = &self.size {
            objects.check_size(section, size)?;
        }
        let [own, common] = [&self.size, &objects.size].map(|size| size.as_ref().and_then(|it| it.node.constant()));
        if let Some((own, common)) = own.zip(common) {
            section.refuse_if(
                own != common,
                "size",
                format_args!("this is {own}, and that of [objects] is {common}"),
            )?;
        }
        let Some(room) = own.or(common).map(|size| size.saturating_sub(objects.header_before)) else { return Ok(()) };
        if let Some(field) = self.fields.iter().find(|field| field.offset + field.width > room) {
            let key = if section.get("fields").is_some() { "fields" } else { "struct" };
            section.refuse_if(true, key, format_args!("`{}` ends past the object's {room} bytes", field.name))?;
        }
        let end = self.elements.as_ref().and_then(|elements| {
            let count = elements.count.as_ref().and_then(|count| count.node.constant()).unwrap_or(0);
            Some(elements.offset.node.constant()?.saturating_add(count.saturating_mul(elements.width)))
        });
        section.refuse_if(end > Some(room), "elements", format_args!("they end past the object's {room} bytes"))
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
