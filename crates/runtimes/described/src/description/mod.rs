//! A description, checked and compiled against one target. `docs/describing-a-vm.md` gives the meaning of each key.

mod collector;
mod objects;
mod pointers;
mod repeat;
mod section;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

pub(super) use collector::{Call, Collector};
pub(super) use objects::{Elements, Kind, Objects, Scalar};
pub(super) use pointers::{Pointers, Tag};
pub(super) use repeat::{MOST, Repeat};
pub(super) use section::Mistake;
use section::{Item, LineStarts, Outcome, Section};
use toml::de::DeTable;
use tospace_heap::{Generation, Identity, suggest};
use tospace_symbols::{Module, Modules, ThreadStorage};
use tospace_target::Address;

use super::expression::{Compiler, Formula, Local, Macro, Program, Scope, Template};

const FORMAT: &str = "1";
/// What the collector's state may depend on, beside the VM's variables.
const STATE: Scope<'static> = &[Local::StackPointer, Local::Stacks];

/// The generation of the spaces that are never condemned.
pub(super) const PERMANENT: Generation = Generation(7);

pub(super) struct Description {
    pub identity: Identity,
    /// Whether the heap exists, and where it has just come to.
    pub started_up: Option<Formula>,
    pub startup_stops: Vec<Call>,
    pub collector: Collector,
    pub spaces: Vec<SpaceRule>,
    pub buffers: Vec<BufferRule>,
    pub pointers: Pointers,
    pub objects: Objects,
    pub roots: Vec<RootRule>,
    pub remembered: Vec<RememberedRule>,
    pub descriptors: Vec<(String, Formula)>,
    /// Set if it names a thread-local variable.
    pub storage: Option<ThreadStorage>,
    /// True if the collector or the spaces are thread-local, so that the heap is one thread's.
    pub is_thread_local: bool,
}

pub(super) struct SpaceRule {
    pub repeat: Repeat,
    pub name: Template,
    pub start: Formula,
    pub top: Formula,
    pub end: Formula,
    pub generation: Generation,
    pub condemned: Formula,
    pub vacant: Formula,
    /// True if it has `vacant`, and nothing says which collection empties it.
    pub lacks_condemned: bool,
    pub opaque: Option<Formula>,
    pub copies: Option<Formula>,
    pub downward: bool,
    pub keeps: Formula,
    pub sparse: Formula,
    pub exact: Formula,
    pub roots: bool,
}

pub(super) struct BufferRule {
    pub repeat: Repeat,
    pub top: Formula,
    pub end: Formula,
}

pub(super) struct RootRule {
    pub repeat: Repeat,
    pub kind: Arc<str>,
    pub name: Template,
    /// The first slot of each run. With none, the roots are the threads' registers and stacks.
    pub at: Vec<Formula>,
    pub slots: Formula,
    pub raw: bool,
    /// What a raw slot would have.
    pub tag: Tag,
    pub weak: bool,
    pub conservative: Formula,
}

/// Entries of the remembered set, or a test that stands for them.
pub(super) enum RememberedRule {
    Slots(Repeat, Formula),
    Objects(Repeat, Formula),
    Covers(Formula),
}

impl Description {
    /// The VM is in `home`, unless the description names a module.
    pub fn compile(text: &str, modules: &Modules, home: Option<Arc<Module>>) -> Outcome<Self> {
        let lines = LineStarts::new(text);
        let table = DeTable::parse(text).map_err(|error| Mistake {
            line: lines.line(error.span().unwrap_or_default()),
            message: format!("this is not TOML: {}", error.message()),
        })?;
        let top = Section::top(table.get_ref(), &lines);
        match top.get("format") {
            None => return Err(top.mistake(format!("must start with `format = {FORMAT}`"))),
            Some(format) if format.source()? != FORMAT => {
                return Err(format.mistake(format!("this tospace reads format {FORMAT} only: use a later one")));
            }
            Some(_) => {}
        }
        top.allow(
            "format name version module symbols define startup collector space buffer pointers objects type root remembered \
             descriptors",
        )?;
        let module = top.optional("module", |item| module(item, modules))?.or(home);
        let macros = top.section("define")?.items().map(definition).collect::<Outcome<BTreeMap<_, _>>>()?;
        let given = given_symbols(top.section("symbols")?, module.as_deref())?;
        let mut compiler = Compiler::new(Program::new(modules, module), macros);
        compiler.program.given = given;
        compiler.has_tags = top.section("pointers")?.get("when").is_some();
        compiler.header_before = Objects::header_before(top, &compiler)?;
        let (description, is_thread_local) = compiler.noting(Local::ThreadBlock, || Self::read(top, &compiler))?;
        let descriptor = |item: Item<'_>| Ok((item.key.to_owned(), item.formula(&compiler, &[])?));
        let descriptors = top.section("descriptors")?.items().map(descriptor).collect::<Outcome<_>>()?;
        Ok(Self { descriptors, storage: compiler.program.storage(), is_thread_local, ..description })
    }

    fn read(top: Section<'_>, compiler: &Compiler<'_>) -> Outcome<Self> {
        let startup = top.section("startup")?.allow("done stop")?;
        let collector = top.need("collector")?.table()?;
        let pointers = Pointers::read(top.section("pointers")?, compiler)?;
        top.need("space")?;
        let objects = Objects::read(top, compiler, &pointers)?;
        if objects.traced && top.get("root").is_none() {
            return Err(top.section("objects")?.mistake("are found by tracing, so the description needs a [[root]]"));
        }
        let root = |item: Item<'_>| RootRule::read(item.table()?, compiler, &pointers, &objects);
        let roots = top.list("root", |item| per_thread(compiler, || root(item), |rule| Some(&mut rule.repeat)))?;
        let buffer = |item: Item<'_>| BufferRule::read(item.table()?, compiler);
        let remembered = |item: Item<'_>| RememberedRule::read(item.table()?, compiler);
        Ok(Self {
            identity: Identity {
                runtime: top.need("name")?.text()?.to_owned(),
                version: top.text_or("version", "")?.to_owned(),
                collector: collector.text_or("name", "copying")?.to_owned(),
            },
            started_up: startup.formula("done", compiler, STATE)?,
            startup_stops: Call::stops(startup, "stop", compiler)?,
            collector: Collector::read(collector, compiler)?,
            spaces: top.list("space", |item| SpaceRule::read(item.table()?, compiler, &objects))?,
            buffers: top.list("buffer", |item| per_thread(compiler, || buffer(item), |rule| Some(&mut rule.repeat)))?,
            remembered: top
                .list("remembered", |item| per_thread(compiler, || remembered(item), RememberedRule::repeat))?,
            objects,
            pointers,
            roots,
            descriptors: Vec::new(),
            storage: None,
            is_thread_local: false,
        })
    }
}

/// Reads a table that stands for one in each thread if it names a thread-local variable.
fn per_thread<T>(
    compiler: &Compiler<'_>,
    read: impl FnOnce() -> Outcome<T>,
    repeat: impl FnOnce(&mut T) -> Option<&mut Repeat>,
) -> Outcome<T> {
    let (mut rule, is_thread_local) = compiler.noting(Local::ThreadBlock, read)?;
    match repeat(&mut rule) {
        Some(repeat) => repeat.per_thread = is_thread_local,
        None if is_thread_local => compiler.note(Local::ThreadBlock),
        None => {}
    }
    Ok(rule)
}

/// Those of `[symbols.BUILD_ID]`, for the module's own build.
fn given_symbols(builds: Section<'_>, module: Option<&Module>) -> Outcome<Vec<(String, Range<Address>)>> {
    let Some((module, id)) = module.and_then(|it| Some((it, hex::encode(it.build_id()?)))) else {
        return Ok(Vec::new());
    };
    let Some(build) = builds.items().find(|build| build.key.eq_ignore_ascii_case(&id)) else { return Ok(Vec::new()) };
    let symbol = |item: Item<'_>| match item.each().map(Item::whole_number).collect::<Outcome<Vec<_>>>()?[..] {
        [at, size] => Ok((item.key.to_owned(), Address(at) + module.bias()..Address(at) + module.bias() + size)),
        _ => Err(item.mistake("expected [ADDRESS, SIZE]")),
    };
    build.table()?.items().map(symbol).collect()
}

fn module(item: Item<'_>, modules: &Modules) -> Outcome<Arc<Module>> {
    let name = item.text()?;
    modules.named(name).ok_or_else(|| {
        let all = modules.all();
        let near = suggest(name, all.iter().map(|module| module.name()));
        let advice = near.unwrap_or_else(|| "attach once it has loaded it".into());
        item.mistake(format!("the target has no library whose name starts with `{name}`: {advice}"))
    })
}

/// Reads `name = "…"` or `"name(a, b)" = "…"`.
fn definition(item: Item<'_>) -> Outcome<(String, Macro)> {
    let (name, parameters) = match item.key.split_once('(') {
        None => (item.key, Vec::new()),
        Some((name, rest)) => {
            let list =
                rest.trim_end().strip_suffix(')').ok_or_else(|| item.mistake("expected `)` at the key's end"))?;
            (name, list.split(',').map(|parameter| parameter.trim().to_owned()).collect())
        }
    };
    Ok((name.trim().to_owned(), Macro { parameters, body: item.source()?, line: item.line() }))
}

impl SpaceRule {
    fn read(section: Section<'_>, compiler: &Compiler<'_>, objects: &Objects) -> Outcome<Self> {
        let keys = "name start top end generation condemned vacant opaque copies downward keeps sparse exact roots";
        section.allow(&format!("{keys} {}", Repeat::KEYS))?;
        let (repeat, scope) = Repeat::read(section, compiler, STATE)?;
        let moves = ["condemned", "vacant", "generation", "copies"].into_iter().any(|key| section.get(key).is_some());
        if section.get("exact").is_some() && section.get("sparse").is_none() {
            return Err(section.need("exact")?.mistake("this is for a space that is `sparse`"));
        }
        let number = section.constant_or("generation", compiler, 0, (|it| it < PERMANENT.0.into(), "from 0 to 6"))?;
        let space = Self {
            repeat,
            name: section.need("name")?.template(compiler, &scope)?,
            start: section.need("start")?.formula(compiler, &scope)?,
            top: section.need("top")?.formula(compiler, &scope)?,
            end: section.need("end")?.formula(compiler, &scope)?,
            generation: if moves { Generation(number as u8) } else { PERMANENT },
            condemned: section.formula_or("condemned", compiler, &scope, 0)?,
            vacant: section.formula_or("vacant", compiler, &scope, 0)?,
            lacks_condemned: section.get("vacant").is_some() && section.get("condemned").is_none(),
            opaque: section.formula("opaque", compiler, &scope)?,
            copies: section.formula("copies", compiler, &scope)?,
            downward: section.flag("downward")?,
            keeps: section.formula_or("keeps", compiler, &scope, 0)?,
            sparse: section.formula_or("sparse", compiler, &scope, 0)?,
            exact: section.formula_or("exact", compiler, &scope, 0)?,
            roots: section.flag("roots")?,
        };
        space.check(section, objects).map(|()| space)
    }

    fn check(&self, section: Section<'_>, objects: &Objects) -> Outcome<()> {
        let always = |formula: &Formula| formula.node.constant().is_some_and(|value| value != 0);
        let bounds = self.start.node.constant().zip(self.end.node.constant());
        let is_empty = self.start.node == self.end.node || bounds.is_some_and(|(start, end)| end < start);
        section.refuse_if(is_empty, "end", "this is never past `start`")?;
        let why = "a space that is always vacant holds nothing that could be";
        section.refuse_if(
            always(&self.vacant) && always(&self.condemned),
            "condemned",
            format_args!("{why} condemned"),
        )?;
        section.refuse_if(always(&self.vacant) && self.roots, "roots", format_args!("{why} a root"))?;
        let why = "objects are found by tracing from [[root]], so none here is known otherwise";
        section.refuse_if(objects.traced && self.roots, "roots", why)?;
        section.refuse_if(objects.traced, "sparse", "objects are found by tracing in every space already")
    }
}

impl BufferRule {
    fn read(section: Section<'_>, compiler: &Compiler<'_>) -> Outcome<Self> {
        let (repeat, scope) = Repeat::read(section.allow(&format!("top end {}", Repeat::KEYS))?, compiler, &[])?;
        let bound = |key| section.need(key)?.formula(compiler, &scope);
        Ok(Self { repeat, top: bound("top")?, end: bound("end")? })
    }
}

impl RootRule {
    fn read(section: Section<'_>, compiler: &Compiler<'_>, pointers: &Pointers, objects: &Objects) -> Outcome<Self> {
        let threads = section.flag("threads")?;
        match threads {
            true => section.allow("name kind threads raw tag when")?,
            false => {
                section.allow(&format!("name kind at slots threads raw tag weak conservative {}", Repeat::KEYS))?
            }
        };
        let (repeat, scope) = Repeat::read(section, compiler, &[Local::Stacks])?;
        let at = section.list("at", |item| item.formula(compiler, &scope))?;
        if at.is_empty() && !threads {
            return Err(section.mistake("needs the key `at`, with at least one address"));
        }
        let raw = section.flag("raw")?;
        let tag = section.optional("tag", |item| {
            pointers
                .tag_with(item.constant(compiler)?)
                .ok_or_else(|| item.mistake("by [pointers], no pointer has this tag"))
        })?;
        section.refuse_if(!raw, "tag", "this is for a root that is `raw`: any other has its tag in its word")?;
        let why = "a cell is known by the tag of a pointer to it, and these have none: give the root a `tag`";
        section.refuse_if(raw && tag.is_none() && objects.by_tag, "raw", why)?;
        Ok(Self {
            repeat,
            kind: section.text_or("kind", if threads { "stack" } else { "global" })?.into(),
            name: section.need("name")?.template(compiler, &scope)?,
            at,
            slots: section.formula_or("slots", compiler, &scope, 1)?,
            raw,
            tag: tag.unwrap_or(Tag::SOLE),
            weak: section.flag("weak")?,
            conservative: section.formula_or("conservative", compiler, &scope, threads.into())?,
        })
    }
}

impl RememberedRule {
    fn repeat(&mut self) -> Option<&mut Repeat> {
        match self {
            Self::Slots(repeat, _) | Self::Objects(repeat, _) => Some(repeat),
            Self::Covers(_) => None,
        }
    }

    fn read(section: Section<'_>, compiler: &Compiler<'_>) -> Outcome<Self> {
        if let Some(covers) = section.get("covers") {
            section.allow("covers")?;
            return Ok(Self::Covers(covers.formula(compiler, &[Local::Object, Local::Slot])?));
        }
        section.allow(&format!("slot object covers {}", Repeat::KEYS))?;
        let (repeat, scope) = Repeat::read(section, compiler, &[])?;
        match (section.formula("slot", compiler, &scope)?, section.formula("object", compiler, &scope)?) {
            (Some(slot), None) => Ok(Self::Slots(repeat, slot)),
            (None, Some(object)) => Ok(Self::Objects(repeat, object)),
            _ => Err(section.mistake("needs one of `slot`, `object` and `covers`")),
        }
    }
}
