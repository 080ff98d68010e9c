//! A description, checked and compiled against one target. `docs/describing-a-vm.md` gives the meaning of each key.

mod collector;
mod objects;
mod repeat;
mod section;

use std::collections::BTreeMap;
use std::sync::Arc;

pub(super) use collector::{Call, Collector};
pub(super) use objects::{Elements, Kind, Objects, Pointers, Scalar};
pub(super) use repeat::{MOST, Repeat};
pub(super) use section::Mistake;
use section::{Item, LineStarts, Outcome, Section};
use toml::de::DeTable;
use tospace_heap::{Generation, Identity, suggest};
use tospace_symbols::{Module, Modules};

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
    pub fn compile(text: &str, modules: &Modules) -> Outcome<Self> {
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
            "format name version module define startup collector space buffer pointers objects type root remembered \
             descriptors",
        )?;
        let module = top.optional("module", |item| module(item, modules))?.or_else(|| modules.executable());
        let macros = top.section("define")?.items().map(definition).collect::<Outcome<BTreeMap<_, _>>>()?;
        let mut compiler = Compiler { program: Program::new(modules, module), macros, header_before: 0 };
        compiler.header_before = Objects::header_before(top, &compiler)?;
        Self::read(top, &compiler)
    }

    fn read(top: Section<'_>, compiler: &Compiler<'_>) -> Outcome<Self> {
        let startup = top.section("startup")?.allow("done stop")?;
        let collector = top.need("collector")?.table()?;
        let pointers = Pointers::read(top.section("pointers")?, compiler)?;
        top.need("space")?;
        let descriptor = |item: Item<'_>| Ok((item.key.to_owned(), item.formula(compiler, &[])?));
        Ok(Self {
            identity: Identity {
                runtime: top.need("name")?.text()?.to_owned(),
                version: top.text_or("version", "")?.to_owned(),
                collector: collector.text_or("name", "copying")?.to_owned(),
            },
            started_up: startup.formula("done", compiler, STATE)?,
            startup_stops: Call::stops(startup, "stop", compiler)?,
            collector: Collector::read(collector, compiler)?,
            spaces: top.list("space", |item| SpaceRule::read(item.table()?, compiler))?,
            buffers: top.list("buffer", |item| BufferRule::read(item.table()?, compiler))?,
            objects: Objects::read(top, compiler, &pointers)?,
            pointers,
            roots: top.list("root", |item| RootRule::read(item.table()?, compiler))?,
            remembered: top.list("remembered", |item| RememberedRule::read(item.table()?, compiler))?,
            descriptors: top.section("descriptors")?.items().map(descriptor).collect::<Outcome<_>>()?,
        })
    }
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
    fn read(section: Section<'_>, compiler: &Compiler<'_>) -> Outcome<Self> {
        let keys = "name start top end generation condemned vacant opaque copies downward keeps sparse exact roots";
        section.allow(&format!("{keys} {}", Repeat::KEYS))?;
        let (repeat, scope) = Repeat::read(section, compiler, STATE)?;
        let moves = ["condemned", "vacant", "generation", "copies"].into_iter().any(|key| section.get(key).is_some());
        if section.get("exact").is_some() && section.get("sparse").is_none() {
            return Err(section.need("exact")?.mistake("this is for a space that is `sparse`"));
        }
        let number = section.constant_or("generation", compiler, 0, (|it| it < PERMANENT.0.into(), "from 0 to 6"))?;
        Ok(Self {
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
        })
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
    fn read(section: Section<'_>, compiler: &Compiler<'_>) -> Outcome<Self> {
        let threads = section.flag("threads")?;
        match threads {
            true => section.allow("name kind threads raw when")?,
            false => section.allow(&format!("name kind at slots threads raw weak conservative {}", Repeat::KEYS))?,
        };
        let (repeat, scope) = Repeat::read(section, compiler, &[Local::Stacks])?;
        let at = section.list("at", |item| item.formula(compiler, &scope))?;
        if at.is_empty() && !threads {
            return Err(section.mistake("needs the key `at`, with at least one address"));
        }
        Ok(Self {
            repeat,
            kind: section.text_or("kind", if threads { "stack" } else { "global" })?.into(),
            name: section.need("name")?.template(compiler, &scope)?,
            at,
            slots: section.formula_or("slots", compiler, &scope, 1)?,
            raw: section.flag("raw")?,
            weak: section.flag("weak")?,
            conservative: section.formula_or("conservative", compiler, &scope, threads.into())?,
        })
    }
}

impl RememberedRule {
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
