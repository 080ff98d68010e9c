//! A description, checked and compiled against one target. `docs/describing-a-vm.md` gives the meaning of each key.

mod objects;
mod repeat;
mod section;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

pub(super) use objects::{Elements, Kind, Objects, Pointers, Scalar};
pub(super) use repeat::{MOST, Repeat};
pub(super) use section::Mistake;
use section::{Item, LineStarts, Outcome, Section};
use toml::de::DeTable;
use tospace_heap::{Generation, HeapError, Identity, suggest};
use tospace_symbols::{Module, Modules};
use tospace_target::Address;

use super::expression::{Compiler, Context, Formula, Local, Macro, Program, Scope, Template};

const FORMAT: &str = "1";
/// What the collector's state may depend on, beside the VM's variables.
const STATE: Scope<'static> = &[Local::StackPointer];
/// A thread has room for this many stops, which must cover every way into one phase and out of it.
const MOST_STOPS: usize = 4;

/// The generation of the spaces that are never condemned.
pub(super) const PERMANENT: Generation = Generation(7);

type Functions = Vec<Range<Address>>;

pub(super) struct Description {
    pub identity: Identity,
    /// Whether the heap exists, and where it has just come to.
    pub started_up: Option<Formula>,
    pub startup_stops: Functions,
    pub collector: Collector,
    pub spaces: Vec<SpaceRule>,
    pub buffers: Vec<BufferRule>,
    pub pointers: Pointers,
    pub objects: Objects,
    pub roots: Vec<RootRule>,
    pub remembered: Vec<RememberedRule>,
    pub descriptors: Vec<(String, Formula)>,
}

pub(super) struct Collector {
    pub start: Functions,
    pub reclaim: Functions,
    /// For each of `reclaim`: whether a call of it is the reclaim stop.
    reclaim_when: Vec<Option<Formula>>,
    pub end: Functions,
    pub busy: Functions,
    pub analyzing: Option<Formula>,
    pub reclaiming: Formula,
    pub counter: Formula,
    /// False if the counter rises only after the reclaim stop, and true if at any point of a collection.
    pub counts_early: bool,
    pub unlisted_roots: bool,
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
    pub opaque: Option<Formula>,
    pub copies: Option<Formula>,
    pub downward: bool,
    pub keeps: bool,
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
    pub at: Formula,
    pub slots: Formula,
    pub raw: bool,
    pub weak: bool,
    pub conservative: bool,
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
            startup_stops: stops(startup, "stop", compiler)?,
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

fn stops(section: Section<'_>, key: &str, compiler: &Compiler<'_>) -> Outcome<Functions> {
    let functions = section.list(key, |item| match item.table() {
        Ok(stop) if key == "reclaim" => stop.allow("at when")?.need("at")?.function(compiler),
        _ => item.function(compiler),
    })?;
    if functions.len() > MOST_STOPS {
        return Err(section.need(key)?.mistake(format!("the processor has room for {MOST_STOPS} stops only")));
    }
    Ok(functions)
}

impl Collector {
    /// Whether `is_at` one of the reclaim functions, in a call that counts as the reclaim stop.
    pub fn reclaims(
        &self,
        context: &mut Context<'_, '_>,
        is_at: impl Fn(&[Range<Address>]) -> bool,
    ) -> Result<bool, HeapError> {
        for (function, when) in self.reclaim.chunks(1).zip(&self.reclaim_when) {
            if is_at(function) && when.as_ref().map_or(Ok(true), |when| when.holds(context))? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn read(section: Section<'_>, compiler: &Compiler<'_>) -> Outcome<Self> {
        section.allow("name start reclaim end busy analyzing reclaiming completed counter unlisted_roots")?;
        if section.get("start").or(section.get("analyzing")).is_none() {
            return Err(section.mistake("needs `start` or `analyzing`, to tell when a collection is under way"));
        }
        let (counter, counts_early) = match (section.get("completed"), section.get("counter")) {
            (Some(completed), None) => (completed, false),
            (None, Some(counter)) => (counter, true),
            _ => return Err(section.mistake("needs either `completed` or `counter`, to count collections")),
        };
        Ok(Self {
            start: stops(section, "start", compiler)?,
            reclaim: stops(section, "reclaim", compiler)?,
            reclaim_when: section.list("reclaim", |item| match item.table() {
                Ok(stop) => stop.formula("when", compiler, STATE),
                Err(_) => Ok(None),
            })?,
            end: stops(section, "end", compiler)?,
            busy: section.list("busy", |item| item.function(compiler))?,
            analyzing: section.formula("analyzing", compiler, STATE)?,
            reclaiming: section.formula_or("reclaiming", compiler, STATE, 0)?,
            counter: counter.formula(compiler, STATE)?,
            counts_early,
            unlisted_roots: section.flag("unlisted_roots")?,
        })
    }
}

impl SpaceRule {
    fn read(section: Section<'_>, compiler: &Compiler<'_>) -> Outcome<Self> {
        let keys = "name start top end generation condemned vacant opaque copies downward keeps roots";
        section.allow(&format!("{keys} {}", Repeat::KEYS))?;
        let (repeat, scope) = Repeat::read(section, compiler, STATE)?;
        let moves = ["condemned", "generation", "copies"].into_iter().any(|key| section.get(key).is_some());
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
            opaque: section.formula("opaque", compiler, &scope)?,
            copies: section.formula("copies", compiler, &scope)?,
            downward: section.flag("downward")?,
            keeps: section.flag("keeps")?,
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
        section.allow(&format!("name kind at slots raw weak conservative {}", Repeat::KEYS))?;
        let (repeat, scope) = Repeat::read(section, compiler, &[])?;
        Ok(Self {
            repeat,
            kind: section.text_or("kind", "global")?.into(),
            name: section.need("name")?.template(compiler, &scope)?,
            at: section.need("at")?.formula(compiler, &scope)?,
            slots: section.formula_or("slots", compiler, &scope, 1)?,
            raw: section.flag("raw")?,
            weak: section.flag("weak")?,
            conservative: section.flag("conservative")?,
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
