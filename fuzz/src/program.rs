//! A damaged program file behind a sound core: symbols, DWARF, unwind tables, and the copy that a dump carries.

use std::fs;
use std::path::PathBuf;

use fastrand::Rng;
use tospace_runtimes::detect;
use tospace_symbols::{Declaration, Declarations, Modules, unwind};
use tospace_target::Core;
use tospace_testkit::vms::{Vm, generational};

use crate::{Harness, Outcome, Scratch, mutate, specimen};

pub struct Program {
    vm: Vm,
    core: PathBuf,
    file: Scratch,
}

impl Program {
    pub fn new() -> Self {
        Self { vm: generational(), core: specimen::of_vm(&generational()), file: Scratch::new() }
    }
}

impl Harness for Program {
    fn seeds(&self) -> Vec<Vec<u8>> {
        vec![fs::read(&self.vm.executable).unwrap()]
    }

    fn damage(&self, input: &[u8], random: &mut Rng) -> Vec<u8> {
        let (kept, rest) = input.split_at(random.usize(..input.len()));
        [kept, &mutate::fields(rest, random)].concat()
    }

    fn run(&self, input: &[u8]) -> Outcome {
        let Ok(core) = Core::open(&self.core, Some(&self.file.holding(input)), None) else { return Outcome::Refused };
        let modules = Modules::new(core.clone());
        let program = modules.executable().unwrap();
        let stack = unwind(&modules, &core.threads()[0], None);
        for site in stack.frames.iter().map(|frame| frame.site()).filter(|site| program.range().contains(site)) {
            let _ = (program.describe(site), program.frame_layout(site));
        }
        let _ = (program.symbols().count(), program.to_carried());
        if let Some(declarations) = Declarations::of(&program) {
            for (_, declaration) in declarations.names().flat_map(|name| declarations.find(name)) {
                if let Declaration::Type(of) | Declaration::Variable { of, .. } = declaration {
                    declarations.layout(of);
                }
            }
        }
        if detect(&modules, Some(&self.vm.description)).is_ok() { Outcome::Sound } else { Outcome::Flawed }
    }
}
