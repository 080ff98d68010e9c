//! Core files: headers, notes and compression. What opens is read, unwound and dumped, and the dump must open.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use fastrand::Rng;
use tospace_job::Job;
use tospace_native::Accounts;
use tospace_symbols::{Modules, unwind};
use tospace_target::{Core, Dump, Memory, Target};
use tospace_testkit::{Subject, built, cc, dumpable, output_of, run};

use crate::{Harness, Outcome, Scratch, mutate};

/// Pages that are kept after a kernel core's notes. The first is the program's header.
const PAGES_KEPT: usize = 3;

pub struct CoreFile {
    folder: PathBuf,
    /// The files that the subject had mapped. A core that names any other is not followed to it.
    files: BTreeSet<PathBuf>,
    input: Scratch,
    dump: Scratch,
}

fn files_of(core: &Core) -> BTreeSet<PathBuf> {
    core.mappings().unwrap().into_iter().filter_map(|mapping| mapping.path).collect()
}

impl CoreFile {
    pub fn new() -> Self {
        let books = cc("test-vms/native/books.c", &["-g0"]);
        let folder = built(&[], ("small cores", &books), |folder| {
            let (path, cut) =
                (Subject::ready(&mut dumpable(&Command::new(&books), folder)).kernel_core(folder), folder.join("cut"));
            let whole = fs::read(&path).unwrap();
            let program = whole.chunks(4096).skip(1).position(|page| page.starts_with(b"\x7fELF")).unwrap() + 1;
            fs::write(&cut, &whole[..4096 * (program + PAGES_KEPT)]).unwrap();
            fs::remove_file(path).unwrap();
            run([Path::new("dump"), &cut, &folder.join("dump")]).ok();
            for tool in ["gzip", "zstd", "lz4"] {
                output_of(Command::new(tool).arg("-c").arg(&cut).stdout(fs::File::create(folder.join(tool)).unwrap()));
            }
        });
        let files = files_of(&Core::open(&folder.join("cut"), None, None).unwrap());
        Self { folder, files, input: Scratch::new(), dump: Scratch::new() }
    }
}

impl Harness for CoreFile {
    fn seeds(&self) -> Vec<Vec<u8>> {
        ["cut", "dump", "gzip", "zstd", "lz4"].map(|name| fs::read(self.folder.join(name)).unwrap()).into()
    }

    fn damage(&self, input: &[u8], random: &mut Rng) -> Vec<u8> {
        mutate::fields(input, random)
    }

    fn run(&self, input: &[u8]) -> Outcome {
        let Ok(core) = Core::open(&self.input.holding(input), None, None) else { return Outcome::Refused };
        let (mappings, job) = (core.mappings().unwrap(), &Job::default());
        assert!(mappings.is_sorted_by(|one, next| one.range.end <= next.range.start));
        if !files_of(&core).is_subset(&self.files) {
            return Outcome::Flawed;
        }
        for mapping in &mappings {
            let _ = (core.bytes(mapping.range.end - 100, 200), core.open_mapped(mapping), core.populated(mapping));
        }
        let modules = Modules::new(core.clone());
        core.threads().iter().for_each(|thread| drop(unwind(&modules, thread, None).describe(&modules, None)()));
        let _ = (modules.core_shortfall(), Accounts::new(modules.clone()).snapshot(None, Some(true), job));

        let carried: Vec<_> = modules.all().iter().filter_map(|module| module.to_carried()).collect();
        let path = self.dump.holding(&[]);
        Dump { target: &*core, threads: core.threads(), modules: &carried, needed: &[] }
            .write(&self.dump.0, job)
            .unwrap();
        assert_eq!(Core::open(&path, None, None).unwrap().threads(), core.threads());
        Outcome::Sound
    }
}
