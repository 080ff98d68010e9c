//! Opening a file: its classes, its layout and its index, in that order.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use tospace_heap::{Encoding, Extent, Parse, Role, Space, TypeId};
use tospace_java::Basic;
use tospace_job::Job;
use tospace_protocol::{Address, Completeness, Error};
use tospace_target::MappedFile;

use crate::bad_file;
use crate::classes::Classes;
use crate::index::{Index, Scan};
use crate::layout::{Contents, Evidence, Layout};
use crate::outline::Outline;
use crate::records::{ClassRecord, RootRecord};

/// The layout is worked out from so many objects, at the starts of up to so many segments.
const SAMPLE_OBJECTS: usize = 1 << 15;
const SAMPLE_SEGMENTS: usize = 32;
/// Objects further apart than this are in different spaces.
const SPACE_HOLE: u64 = 256 << 20;
/// The loaders that last as long as the JVM: since JDK 9, and before.
const BUILT_IN_LOADERS: [&str; 2] = ["jdk.internal.loader.ClassLoaders$", "sun.misc.Launcher$"];

/// What outlives a question about the heap.
pub struct Schema {
    pub classes: Classes,
    pub layout: Layout,
    /// The class that each `java.lang.Class` stands for.
    pub mirrored: FxHashMap<Address, TypeId>,
}

pub struct Heap {
    pub outline: Outline,
    pub schema: Arc<Schema>,
    pub index: Index,
    pub roots: Vec<RootRecord>,
    pub pointers: Encoding,
    pub spaces: Vec<Space>,
    pub extents: Vec<Extent>,
    /// By type: its `java.lang.Class`, if the class can be unloaded.
    pub unloadable: Vec<Option<Address>>,
    /// The `java.lang.Class` objects of each loader that can be unloaded.
    pub defined: FxHashMap<Address, Vec<Address>>,
    /// By type: whether some of those loaders are of it.
    pub is_loader: Vec<bool>,
    pub completeness: Completeness,
    pub notes: Vec<String>,
}

/// The classes that come before the first object, which in HotSpot's dumps is all of them.
fn leading_classes(outline: &Outline) -> Vec<ClassRecord> {
    let (mut classes, mut roots) = (Vec::new(), Vec::new());
    for segment in &outline.segments {
        let mut cursor = outline.cursor(segment.clone());
        while cursor.other(&mut classes, &mut roots).is_some() {}
        if !cursor.bytes.is_empty() {
            break;
        }
    }
    classes
}

/// The ids of some objects from all over the file, with what decides their sizes.
fn sample<'a>(outline: &Outline, classes: &'a Classes) -> Vec<(u64, Contents<'a>)> {
    let segments = outline.segments.iter().step_by(outline.segments.len().div_ceil(SAMPLE_SEGMENTS));
    let (mut sample, share) = (Vec::new(), SAMPLE_OBJECTS / segments.len());
    for segment in segments {
        let (mut cursor, end) = (outline.cursor(segment.clone()), sample.len() + share);
        while sample.len() < end {
            if let Some(record) = cursor.object() {
                sample.extend(classes.of(&record).map(|(_, class)| (record.id, class.contents(record.length))));
            } else if cursor.other(&mut Vec::new(), &mut Vec::new()).is_none() {
                break;
            }
        }
    }
    sample
}

impl Heap {
    pub fn read(file: MappedFile, job: &Job) -> Result<Self, Error> {
        let outline = Outline::read(file, job)?;
        let mut records = leading_classes(&outline);
        let (mut classes, layout, evidence, mut scan) = loop {
            let mut classes = Classes::new(&outline, &records)?;
            let (layout, evidence) = Layout::infer(sample(&outline, &classes), outline.id_size, classes.fills_holes());
            classes.lay_out(&layout);
            let mut scan = Scan::of(&outline, &classes, &layout, evidence != Evidence::None, job)?;
            // Other writers put classes among the objects, which takes a second pass.
            if scan.classes.len() == records.len() {
                break (classes, layout, evidence, scan);
            }
            records = std::mem::take(&mut scan.classes);
        };
        let index = match evidence {
            Evidence::None => scan.index_by_id(&classes, &layout),
            _ => match scan.index_by_address(&mut classes, &layout) {
                Some(index) => index,
                None => Scan::of(&outline, &classes, &layout, false, job)?.index_by_id(&classes, &layout),
            },
        };
        let (Some(first), Some(last)) = (index.runs.first(), index.runs.last()) else {
            return Err(bad_file("is an HPROF file with no objects: it was cut short early, or is damaged"));
        };
        let pointers = match layout.reference {
            8 => Encoding::PLAIN,
            _ if (last.end - first.start) / layout.alignment >= u32::MAX.into() => {
                return Err(bad_file("has over 32 GiB of objects, and ids from which their sizes cannot be told"));
            }
            _ => Encoding {
                width: 4,
                shift: layout.alignment.ilog2() as u8,
                base: first.start - layout.alignment,
                ..Encoding::PLAIN
            },
        };
        let mirrors = index.runs.iter().filter(|run| run.objects == 0);
        let mirrored = mirrors.map(|run| (Address(run.start), run.last)).collect();
        let (extents, notes) = (extents(&index), notes(&index, &layout, evidence));
        let mut heap = Self {
            completeness: outline.completeness().and(scan.completeness),
            notes: [notes, outline.notes.clone()].concat(),
            outline,
            index,
            roots: scan.roots,
            pointers,
            spaces: spaces(&extents),
            extents,
            unloadable: vec![None; classes.len()],
            defined: FxHashMap::default(),
            is_loader: vec![false; classes.len()],
            schema: Arc::new(Schema { classes, layout, mirrored }),
        };
        heap.find_unloadable();
        Ok(heap)
    }

    /// A class whose loader is missing from the file is taken to be alive.
    fn find_unloadable(&mut self) {
        let schema = self.schema.clone();
        for (type_id, class) in schema.classes.iter().filter(|(_, class)| class.loader != 0) {
            let Some((loader, _)) = self.find(self.index.address(class.loader)) else { continue };
            if !BUILT_IN_LOADERS.iter().any(|name| schema.classes[loader.type_id].name.starts_with(name)) {
                let mirror = self.index.address(class.id);
                self.unloadable[type_id.0 as usize] = Some(mirror);
                self.defined.entry(loader.address).or_default().push(mirror);
                self.is_loader[loader.type_id.0 as usize] = true;
            }
        }
    }

    /// What `java -version` says.
    pub fn version(&self) -> Option<String> {
        let is_wanted = |name: &str| ["java.lang.VersionProps", "sun.misc.Version"].contains(&name);
        let (_, class) = self.schema.classes.iter().find(|(_, class)| is_wanted(&class.name))?;
        let field = class
            .statics
            .iter()
            .find(|it| it.basic == Basic::Reference && ["java_version", "VERSION"].contains(&&*it.name))?;
        let (string, _) = self.find(self.index.address(field.bits))?;
        let version = self.java().string(&string, 100).ok()??;
        version.bytes().all(|byte| byte.is_ascii_graphic()).then_some(version)
    }
}

fn extents(index: &Index) -> Vec<Extent> {
    let extent = |runs: &[crate::index::Run]| Extent {
        range: Address(runs[0].start)..Address(runs[runs.len() - 1].end),
        role: Role::Settled,
        parse: Parse::Whole,
    };
    index.runs.chunk_by(|run, next| run.end == next.start).map(extent).collect()
}

fn spaces(extents: &[Extent]) -> Vec<Space> {
    let space = |extents: &[Extent]| {
        let range = extents[0].range.start..extents[extents.len() - 1].range.end;
        let used = extents.iter().map(|extent| extent.range.end - extent.range.start).sum();
        Space { name: "heap".into(), top: range.end, range, used, role: Role::Settled }
    };
    extents.chunk_by(|extent, next| next.range.start - extent.range.end < SPACE_HOLE).map(space).collect()
}

fn notes(index: &Index, layout: &Layout, evidence: Evidence) -> Vec<String> {
    vec![match evidence {
        _ if !index.has_true_addresses() => format!(
            "the file has no sizes, and its ids do not fit together as addresses: sizes assume {layout}, and the \
             addresses shown are tospace's own"
        ),
        Evidence::Clear => format!(
            "the file has no sizes: its addresses show {layout}. The JVM's padding counts as int[] or java.lang.Object"
        ),
        _ => format!("the file has no sizes, and its addresses fit several layouts: sizes assume {layout}"),
    }]
}
