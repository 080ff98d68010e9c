//! The targets of the `methods` group: ours at several sizes, and real programs.

use std::process::Command;

use tospace_testkit::services::{self, Leak, Service};
use tospace_testkit::*;

use crate::analysis::{JDK, count, shapes};

const SMALL: usize = 20_000;
const MEDIUM: usize = 2_000_000;
const LARGE: usize = 20_000_000;

#[derive(Clone, Copy, PartialEq)]
pub enum Runtime {
    Described,
    Ocaml,
    Ghc,
    Jvm,
    Node,
}

pub struct Program {
    pub name: String,
    pub runtime: Runtime,
    pub subject: Subject,
    /// It has instances of this type, which has this field.
    pub instances: [&'static str; 2],
    pub runs: usize,
    /// How to start another, if it is small enough for launching and checking to be timed.
    pub command: Option<Command>,
    _folder: Option<TempDir>,
}

impl Program {
    fn new(name: &str, runtime: Runtime, subject: Subject, instances: [&'static str; 2]) -> Self {
        Self { name: name.into(), runtime, subject, instances, runs: 3, command: None, _folder: None }
    }

    fn sized(mut self, objects: usize) -> Self {
        self.name = format!("{} {}", self.name, count(objects));
        Self { runs: if objects > MEDIUM { 1 } else { 3 }, ..self }
    }

    fn of(name: &str, runtime: Runtime, objects: usize, mut command: Command, instances: [&'static str; 2]) -> Self {
        let program = Self::new(name, runtime, Subject::ready(&mut command), instances).sized(objects);
        Self { command: (objects == SMALL).then_some(command), ..program }
    }

    /// The format of its runtime's own heap dumps.
    pub fn file_format(&self) -> Option<&'static str> {
        match self.runtime {
            Runtime::Jvm => Some("hprof"),
            Runtime::Node => Some("heapsnapshot"),
            Runtime::Described | Runtime::Ocaml | Runtime::Ghc => None,
        }
    }
}

fn vm(objects: usize) -> Program {
    let (heap, make) = (format!("{}M", 4 + objects / 20_000), format!("v = nodes({objects})"));
    let command = vms::semispace().command(&["--heap", &heap, &make]);
    Program::of("VM", Runtime::Described, objects, command, ["Node", "next"])
}

fn ocaml(objects: usize) -> Program {
    let mut command = Command::new(ocaml::build("5.3", &["large.ml"], &[]));
    command.arg(objects.to_string());
    Program::of("OCaml", Runtime::Ocaml, objects, command, ["block tag 0 size 7", "[0]"])
}

fn ghc(objects: usize) -> Program {
    let mut shop = Subject::ready(&mut ghc::shop(false, &[]));
    [&format!("ledger {}", objects / 10), "major"].iter().for_each(|order| _ = shop.ask(order));
    Program::new("GHC", Runtime::Ghc, shop, ["Main.Entry", "ptr0"]).sized(objects)
}

fn jvm(name: &str, subject: Subject) -> Program {
    Program::new(name, Runtime::Jvm, subject, ["java.lang.String", "hash"])
}

fn service(program: services::Program, leak: Leak) -> Program {
    let mut service = Service::start(program, JDK, &["-XX:+UseG1GC", "-Xmx256m"]);
    service.plant(leak, 20_000);
    Program { _folder: Some(service.folder), ..jvm(&format!("{program:?}"), service.subject) }
}

fn node(objects: usize) -> Program {
    Program::new("Node", Runtime::Node, crate::node::shop(objects / 4), ["Order", "id"]).sized(objects)
}

fn typescript() -> Program {
    let (folder, mut command) = (tempdir().unwrap(), crate::node::node("--expose-gc", "still.cjs"));
    let subject = Subject::ready(command.arg("typescript").arg(folder.path().join("own.heapsnapshot")));
    Program::new("TypeScript", Runtime::Node, subject, ["NodeObject", "pos"])
}

/// Each starts when it is asked for.
pub fn programs() -> impl Iterator<Item = Program> {
    let mixed = |objects| jvm("G1", shapes("G1", "mixed", objects, &[])).sized(objects);
    let sized: [fn(usize) -> Program; 5] = [vm, ocaml, ghc, mixed, node];
    let shaped = |shape| jvm(shape, shapes("G1", shape, MEDIUM, &[]));
    let concurrent = |collector| jvm(collector, shapes(collector, "mixed", MEDIUM, &["-Xmx512m"])).sized(MEDIUM);
    let services = [(services::Program::Tomcat, Leak::CACHE), (services::Program::H2, Leak::ROWS)];
    (sized.into_iter().flat_map(|start| [SMALL, MEDIUM].into_iter().map(start)))
        .chain(std::iter::once(LARGE).map(mixed))
        .chain(["list", "wide", "classes", "threads", "javac"].into_iter().map(shaped))
        .chain(["Z", "Shenandoah"].into_iter().map(concurrent))
        .chain(services.into_iter().map(|(program, leak)| service(program, leak)))
        .chain(std::iter::once_with(typescript))
}
