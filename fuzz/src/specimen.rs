//! Compact cores of small real subjects. They are kept with the built subjects, so that a saved input means the same
//! on the next run.

use std::path::{Path, PathBuf};
use std::process::Command;

use tospace_protocol::methods::TargetOpenCore;
use tospace_protocol::{Client, OpenCoreParams};
use tospace_session::Session;
use tospace_testkit::vms::{self, Vm};
use tospace_testkit::{Subject, built, cc, ghc, java, ocaml, run};

const HEAP: &str = r#"v = nodes(8); gc(); v[2].data = pair("some text", 1.5); p = pair(v, vector(3))"#;

fn core_after(orders: &[&str], mut command: Command) -> PathBuf {
    let recipe = ("core", format!("{command:?}"), orders);
    let take = |folder: &Path| {
        let mut subject = Subject::ready(&mut command);
        orders.iter().for_each(|order| drop(subject.ask(order)));
        run(["dump", &subject.arg(), folder.join("core").to_str().unwrap()]).ok();
    };
    built(&[], recipe, take).join("core")
}

pub fn of_vm(vm: &Vm) -> PathBuf {
    core_after(&[HEAP], vm.command(&[]))
}

pub fn chicken() -> PathBuf {
    core_after(&["d"], vms::chicken_static().command(&[]))
}

pub fn lisp() -> PathBuf {
    core_after(&["orders 8", "table", "thread"], vms::lisp().command(&[]))
}

pub fn described() -> Vec<PathBuf> {
    let collecting = core_after(&[HEAP, "slow_gc()"], vms::semispace().command(&[]));
    vec![of_vm(&vms::semispace()), collecting, of_vm(&vms::generational()), chicken(), lisp()]
}

pub fn ocaml() -> Vec<PathBuf> {
    let orders = ["make", "drop 2", "thin", "compact", "threads 1", "keep", "nest", "stock zoo", "restock 1 5"];
    ocaml::VERSIONS.map(|version| core_after(&orders, Command::new(ocaml::shop(version)))).into()
}

pub fn ghc() -> Vec<PathBuf> {
    let orders = ["tokens", "shrink", "thunks 20", "park", "pin 50 2", "catalog 5", "minor", "tree 5"];
    [false, true].map(|is_threaded| core_after(&orders, ghc::shop(is_threaded, &["-A128k"]))).into()
}

pub fn hotspot() -> Vec<PathBuf> {
    let jvm = |(version, collector)| {
        let mut command = java(version, &[collector, "-Xmx16m", "-XX:NativeMemoryTracking=summary"], "Shop");
        command.arg("20");
        core_after(&["full 1", "restock"], command)
    };
    [(17, "-XX:+UseSerialGC"), (21, "-XX:+UseParallelGC"), (25, "-XX:+UseG1GC")].map(jvm).into()
}

pub fn books() -> Vec<PathBuf> {
    let orders = ["leak 60 40", "leak 20 640", "leak 2 500000", "leak-in-threads 1 100", "thin 2"];
    vec![core_after(&orders, Command::new(cc("test-vms/native/books.c", &[])))]
}

/// A session in this process on the semispace VM's core, and a client of it.
pub fn session() -> (Session, Client) {
    let session = Session::new().unwrap();
    let client = session.client().unwrap();
    client.call::<TargetOpenCore>(OpenCoreParams { path: of_vm(&vms::semispace()), ..Default::default() }).unwrap();
    (session, client)
}
