//! Saved baselines and histograms, compared with a core.

use std::fs;
use std::path::Path;

use fastrand::Rng;
use serde_json::{Value, json};
use tospace_protocol::{Client, ErrorKind, decode};
use tospace_testkit::{Server, Subject, built, cc, run, tempdir, vms};

use crate::{Harness, Outcome, Scratch, mutate, specimen};

pub struct Saved {
    client: Client,
    method: &'static str,
    seeds: Vec<Value>,
    file: Scratch,
}

impl Saved {
    pub fn histogram() -> Self {
        let (core, folder) = (specimen::of_vm(&vms::semispace()), tempdir().unwrap());
        let saved = folder.path().join("saved");
        run(["histogram".as_ref(), &*core, "-o".as_ref(), &*saved]).ok();
        let reachable = serde_json::from_slice(&fs::read(saved).unwrap()).unwrap();
        let all = |core| run(["histogram".as_ref(), Path::new(&core), "--json".as_ref()]).json();
        Self::new("heap.compare", vec![reachable, all(core), all(specimen::chicken())])
    }

    /// One is of the very core that it is compared with, and one has call sites.
    pub fn baseline() -> Self {
        let (core, books) = (specimen::of_vm(&vms::semispace()), cc("test-vms/native/books.c", &[]));
        let folder = built(&[], ("baselines", &core, &books), |folder| {
            run(["native".as_ref(), "baseline".as_ref(), &*core, &folder.join("own")]).ok();
            let mut subject = Subject::ready(&mut std::process::Command::new(&books));
            let mut server = Server::attached(subject.pid());
            server.call("native.track", json!({ "mode": "exact" }));
            subject.ask("leak 10 100");
            server.call("native.baseline", json!({ "path": folder.join("tracked") }));
        });
        let read = |name| serde_json::from_slice(&fs::read(folder.join(name)).unwrap()).unwrap();
        Self::new("native.diff", ["own", "tracked"].map(read).into())
    }

    fn new(method: &'static str, seeds: Vec<Value>) -> Self {
        Self { client: specimen::session().1, method, seeds, file: Scratch::new() }
    }
}

impl Harness for Saved {
    fn seeds(&self) -> Vec<Vec<u8>> {
        self.seeds.iter().map(|seed| seed.to_string().replace(",\"", ",\n\"").into()).collect()
    }

    fn damage(&self, input: &[u8], random: &mut Rng) -> Vec<u8> {
        mutate::text(input, random)
    }

    fn run(&self, input: &[u8]) -> Outcome {
        let reply = self.client.send(self.method, &json!({ "path": self.file.holding(input) })).unwrap().wait();
        let is_sound =
            reply.map(|answer| decode::<Value>(&answer).unwrap()["notes"].as_array().is_none_or(Vec::is_empty));
        Outcome::of(is_sound.map_err(|error| {
            assert!(
                matches!(error.kind, ErrorKind::BadFile | ErrorKind::BadCore | ErrorKind::LimitExceeded),
                "{error}"
            );
        }))
    }
}
