//! The classes of a file: their fields, their sizes, and where their references lie in the image.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use tospace_heap::{EdgeKind, Slots, TypeId};
use tospace_java::{Basic, Declared};
use tospace_protocol::Error;

use crate::bad_file;
use crate::layout::{Contents, FieldCounts, Layout};
use crate::outline::Outline;
use crate::records::{ClassRecord, ObjectRecord, Of, uint, width};

/// Bounds the fields and superclasses of all classes together, with those that each inherits.
const MOST_MEMBERS: usize = 1 << 23;
/// HotSpot adds fields to these classes that a dump leaves out, in one release or another.
const INJECTED: [&str; 13] = [
    "java.lang.Class",
    "java.lang.ClassLoader",
    "java.lang.InternalError",
    "java.lang.Module",
    "java.lang.StackFrameInfo",
    "java.lang.invoke.CallSite",
    "java.lang.invoke.MemberName",
    "java.lang.invoke.MethodHandleNatives$CallSiteContext",
    "java.lang.invoke.ResolvedMethodName",
    "java.lang.VirtualThread",
    "java.lang.reflect.Module",
    "jdk.internal.vm.Continuation",
    "jdk.internal.vm.StackChunk",
];
const MOST_INJECTED_BYTES: u64 = 64;
/// It pads these, or some of their fields, which are `@Contended`.
const CONTENDED: [&str; 8] = [
    "java.lang.Thread",
    "java.util.concurrent.ConcurrentHashMap$CounterCell",
    "java.util.concurrent.Exchanger$Node",
    "java.util.concurrent.Exchanger$Slot",
    "java.util.concurrent.ForkJoinPool",
    "java.util.concurrent.ForkJoinPool$WorkQueue",
    "java.util.concurrent.SubmissionPublisher$BufferedSubscription",
    "java.util.concurrent.atomic.Striped64$Cell",
];
const MOST_PADDING_BYTES: u64 = 1024;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Form {
    #[default]
    Plain,
    Array(Basic),
    /// With the place in its record of the number of words that its frames have room for.
    StackChunk(usize),
}

pub struct Member {
    /// Its offset is in the instance's record.
    pub declared: Declared,
    /// In the image.
    pub offset: u64,
}

pub struct Static {
    pub name: Arc<str>,
    pub basic: Basic,
    pub bits: u64,
    /// False for what the class holds in no static field, such as its loader.
    pub is_declared: bool,
    /// In the image of the class's `java.lang.Class`, which may be too small to have it.
    pub offset: u64,
}

#[derive(Default)]
pub struct Class {
    pub form: Form,
    /// Of an instance, or of an array's header.
    pub size: u64,
    /// Of each of an array's elements; 0 for an instance.
    pub element_size: u64,
    pub record_bytes: usize,
    /// Where an instance's record has its references. The image has them side by side, in this order.
    pub references: Vec<u32>,
    pub slots: Vec<Slots>,
    /// That of its `java.lang.Class`; 0 if the file does not describe it.
    pub id: u64,
    pub name: Arc<str>,
    pub superclass: Option<TypeId>,
    pub loader: u64,
    /// Those of superclasses first.
    pub members: Vec<Member>,
    /// References first.
    pub statics: Vec<Static>,
    /// How much larger than its fields an instance may turn out to be.
    pub most_hidden_bytes: u64,
    /// How it holds its referent, if it is a `java.lang.ref.Reference`.
    referent: Option<EdgeKind>,
    field_counts: Vec<FieldCounts>,
}

pub struct Classes {
    all: Vec<Class>,
    by_id: FxHashMap<u64, TypeId>,
    /// In the order of [`Basic`].
    primitive_arrays: Vec<TypeId>,
    /// `java.lang.Class`.
    pub mirror: TypeId,
}

impl Class {
    pub fn member(&self, name: &str) -> Option<&Member> {
        self.members.iter().find(|member| *member.declared.name == *name)
    }

    pub fn contents(&self, length: u64) -> Contents<'_> {
        if let Form::Array(it) = self.form {
            Contents::Elements(it, length)
        } else {
            Contents::Fields(&self.field_counts)
        }
    }

    #[inline(always)]
    pub fn size_of(&self, record: &ObjectRecord, layout: &Layout) -> u64 {
        let Form::StackChunk(at) = self.form else {
            return layout.align(self.size + self.element_size * record.length);
        };
        // A bit for each place that could hold a reference follows the frames.
        let stack = 8 * uint(&record.data[at..at + 4]).min(i32::MAX as u64);
        layout.align(self.size + stack + (stack / layout.reference).div_ceil(64) * 8)
    }

    pub fn static_bytes(&self, layout: &Layout) -> u64 {
        layout.static_bytes(&FieldCounts::of(self.statics.iter().filter(|it| it.is_declared).map(|it| it.basic)))
    }

    /// The file does not have the true offsets. References come first, where the header ends or in its last bytes.
    fn lay_out(&mut self, layout: &Layout) {
        let first = layout.first_slot();
        let mut next = first;
        for field in &mut self.statics {
            (field.offset, next) = (next, next + layout.width(field.basic));
        }
        if let Form::Array(element) = self.form {
            // The elements start at a multiple of their size.
            self.element_size = layout.width(element);
            self.references.clear();
            self.size = layout.array_header.next_multiple_of(self.element_size);
            return;
        }
        self.size = layout.size(Contents::Fields(&self.field_counts));
        let (mut next_slot, mut next_primitive) = (first, first + self.references.len() as u64 * layout.reference);
        // Only the first two of these names are the fields of `Reference` itself.
        let mut weak = [("referent", self.referent), ("discovered", self.referent.and(Some(EdgeKind::Weak)))];
        for Member { declared, offset } in &mut self.members {
            let next = if declared.basic == Basic::Reference { &mut next_slot } else { &mut next_primitive };
            (*offset, *next) = (*next, *next + layout.width(declared.basic));
            if declared.basic == Basic::Reference {
                let kind = weak.iter_mut().find(|it| *it.0 == *declared.name).and_then(|it| it.1.take());
                self.slots.push(Slots { offset: *offset, count: 1, kind: kind.unwrap_or(EdgeKind::Strong) });
            }
        }
    }
}

fn statics(record: &ClassRecord, name: impl Fn(u64) -> Arc<str>) -> Vec<Static> {
    let own =
        [("classLoader", record.loader), ("protectionDomain", record.protection_domain), ("signers", record.signers)];
    let held = own.into_iter().chain(record.constants.iter().map(|&id| ("<constant>", id))).filter(|it| it.1 != 0);
    let held = held.map(|(name, bits)| Static {
        name: name.into(),
        basic: Basic::Reference,
        bits,
        is_declared: false,
        offset: 0,
    });
    let declared = record.statics.iter().map(|&(id, basic, bits)| {
        // HotSpot lists such things as `<resolved_references>` among the statics.
        let name = name(id);
        Static { is_declared: !name.starts_with('<'), name, basic, bits, offset: 0 }
    });
    let mut statics = Vec::from_iter(held.chain(declared));
    statics.sort_by_key(|field| field.basic != Basic::Reference);
    statics
}

impl Classes {
    /// The sizes and offsets are left for [`lay_out`](Self::lay_out).
    pub fn new(outline: &Outline, records: &[ClassRecord]) -> Result<Self, Error> {
        // Some JDKs describe a class twice.
        let mut by_id = FxHashMap::default();
        let is_new = |record: &&ClassRecord| {
            let next = TypeId(by_id.len() as u32);
            record.id != 0 && *by_id.entry(record.id).or_insert(next) == next
        };
        let records = Vec::from_iter(records.iter().filter(is_new));
        let name_of = |record: &&ClassRecord| outline.class_name(record.id).unwrap_or("(unnamed class)".into()).into();
        let names: Vec<Arc<str>> = records.iter().map(name_of).collect();
        let mut field_names = FxHashMap::<u64, Arc<str>>::default();
        let ids = records.iter().flat_map(|it| it.fields.iter().map(|it| it.0).chain(it.statics.iter().map(|it| it.0)));
        ids.for_each(|id| _ = field_names.entry(id).or_insert_with(|| outline.string(id).unwrap_or("?".into()).into()));
        let type_names = Vec::from_iter(Basic::all().map(|basic| Arc::from(basic.name())));

        let (mut all, mut room) = (Vec::new(), MOST_MEMBERS);
        let superclass = |index: &usize| by_id.get(&records[*index].superclass).map(|it| it.0 as usize);
        for (index, (record, name)) in records.iter().zip(&names).enumerate() {
            let mut class = Class {
                id: record.id,
                name: name.clone(),
                superclass: by_id.get(&record.superclass).copied(),
                loader: record.loader,
                statics: statics(record, |id| field_names[&id].clone()),
                ..Class::default()
            };
            for ancestor in std::iter::successors(Some(index), superclass) {
                let (fields, name) = (&records[ancestor].fields, &*names[ancestor]);
                room = room.checked_sub(1 + fields.len()).ok_or_else(|| {
                    bad_file(format_args!(
                        "has classes that inherit from themselves, or over {MOST_MEMBERS} fields in all"
                    ))
                })?;
                class.add_fields(
                    fields.iter().map(|&(id, basic)| (field_names[&id].clone(), basic)),
                    outline,
                    &type_names,
                );
                class.inherit_from(name);
            }
            class.members.reverse();
            class.field_counts.reverse();
            let references = class.members.iter().filter(|it| it.declared.basic == Basic::Reference);
            class.references = references.map(|it| it.declared.offset as u32).collect();
            let stack = class.member("size").filter(|it| it.declared.basic == Basic::Int);
            class.form = match (name.strip_suffix("[]"), stack) {
                (Some(element), _) => {
                    Form::Array(Basic::all().find(|it| it.name() == element).unwrap_or(Basic::Reference))
                }
                (_, Some(it)) if &**name == "jdk.internal.vm.StackChunk" => {
                    Form::StackChunk(it.declared.offset as usize)
                }
                _ => Form::Plain,
            };
            all.push(class);
        }
        // A file need not describe these classes to have instances of them.
        let mut named = |name: &str, form| {
            let index = all.iter().position(|class: &Class| *class.name == *name).unwrap_or_else(|| {
                all.push(Class { name: name.into(), form, ..Class::default() });
                all.len() - 1
            });
            TypeId(index as u32)
        };
        let primitives = Basic::all().filter(|&basic| basic != Basic::Reference);
        let primitive_arrays = primitives.map(|it| named(&format!("{}[]", it.name()), Form::Array(it))).collect();
        let mirror = named("java.lang.Class", Form::Plain);
        Ok(Self { all, by_id, primitive_arrays, mirror })
    }

    pub fn lay_out(&mut self, layout: &Layout) {
        self.all.iter_mut().for_each(|class| class.lay_out(layout));
    }

    /// `Class.classData` came with the same release as the new way of laying out fields.
    pub fn fills_holes(&self) -> bool {
        self[self.mirror].member("classData").is_some()
    }

    pub fn len(&self) -> usize {
        self.all.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = (TypeId, &Class)> {
        (0..).map(TypeId).zip(&self.all)
    }

    pub fn with_id(&self, id: u64) -> Option<TypeId> {
        self.by_id.get(&id).copied()
    }

    /// `None` if the file does not describe its class, or describes one that cannot have this record.
    #[inline(always)]
    pub fn of(&self, record: &ObjectRecord) -> Option<(TypeId, &Class)> {
        let type_id = match record.of {
            Of::Instance(id) | Of::ObjectArray(id) => *self.by_id.get(&id)?,
            Of::PrimitiveArray(element) => self.primitive_arrays[element as usize],
        };
        let class = &self[type_id];
        let fits = match record.of {
            Of::Instance(_) => !matches!(class.form, Form::Array(_)) && class.record_bytes == record.data.len(),
            Of::ObjectArray(_) => class.form == Form::Array(Basic::Reference),
            Of::PrimitiveArray(_) => true,
        };
        fits.then_some((type_id, class))
    }

    /// Whether a class is one of these, or a subclass of one.
    pub fn extends(&self, type_id: TypeId, names: &[&str]) -> bool {
        std::iter::successors(Some(type_id), |&it| self[it].superclass).any(|it| names.contains(&&*self[it].name))
    }
}

impl Class {
    /// Adds the fields of the class itself, or of its next superclass. Until the end, `members` is in reverse.
    fn add_fields(&mut self, fields: impl Iterator<Item = (Arc<str>, Basic)>, outline: &Outline, types: &[Arc<str>]) {
        let first = self.members.len();
        for (name, basic) in fields {
            let (offset, type_name) = (self.record_bytes as u64, types[basic as usize].clone());
            self.members
                .push(Member { declared: Declared { name, type_name, basic, offset, is_injected: false }, offset: 0 });
            self.record_bytes += width(basic, outline.id_size);
        }
        self.members[first..].reverse();
        self.field_counts.push(FieldCounts::of(self.members[first..].iter().map(|it| it.declared.basic)));
    }

    fn inherit_from(&mut self, ancestor: &str) {
        match ancestor {
            "java.lang.ref.SoftReference" => self.referent = Some(EdgeKind::Soft),
            "java.lang.ref.Reference" => self.referent = self.referent.or(Some(EdgeKind::Weak)),
            _ if INJECTED.contains(&ancestor) => self.most_hidden_bytes += MOST_INJECTED_BYTES,
            _ if CONTENDED.contains(&ancestor) => self.most_hidden_bytes += MOST_PADDING_BYTES,
            _ => {}
        }
    }
}

impl std::ops::Index<TypeId> for Classes {
    type Output = Class;

    #[inline]
    fn index(&self, type_id: TypeId) -> &Class {
        &self.all[type_id.0 as usize]
    }
}

impl std::ops::IndexMut<TypeId> for Classes {
    fn index_mut(&mut self, type_id: TypeId) -> &mut Class {
        &mut self.all[type_id.0 as usize]
    }
}
