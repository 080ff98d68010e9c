//! Descriptions: parsed, compiled against a real VM, and used on its heap. An input's first byte picks the VM.

use std::sync::Arc;

use fastrand::Rng;
use tospace_protocol::{Address, ErrorKind};
use tospace_runtimes::detect;
use tospace_symbols::Modules;
use tospace_target::Core;
use tospace_testkit::vms;

use crate::overlay::TURNS;
use crate::{Harness, Outcome, Scratch, heap, mutate, specimen};

pub struct Descriptions {
    subjects: Vec<Subject>,
    file: Scratch,
}

struct Subject {
    description: Vec<u8>,
    modules: Arc<Modules>,
    samples: Vec<Address>,
}

impl Descriptions {
    pub fn new() -> Self {
        let own = [vms::semispace(), vms::generational()].map(|vm| (specimen::of_vm(&vm), vm));
        let others = [(specimen::chicken(), vms::chicken_static()), (specimen::lisp(), vms::lisp())];
        let subjects = own.into_iter().chain(others).map(|(core, vm)| {
            let modules = Modules::new(Core::open(&core, None, None).unwrap());
            Subject { description: std::fs::read(vm.description).unwrap(), samples: heap::samples(&modules), modules }
        });
        Self { subjects: subjects.collect(), file: Scratch::new() }
    }
}

impl Harness for Descriptions {
    fn seeds(&self) -> Vec<Vec<u8>> {
        let seed = |(index, subject): (u8, &Subject)| {
            let lines = subject.description.split_inclusive(|&byte| byte == b'\n');
            [index].iter().chain(lines.filter(|line| !line.starts_with(b"#")).flatten()).copied().collect()
        };
        (0..).zip(&self.subjects).map(seed).collect()
    }

    fn damage(&self, input: &[u8], random: &mut Rng) -> Vec<u8> {
        [&input[..1], &mutate::text(&[&input[1..], b"\n"].concat(), random)].concat()
    }

    fn run(&self, input: &[u8]) -> Outcome {
        let (&vm, text) = input.split_first().unwrap_or((&0, &[]));
        let Subject { modules, samples, .. } = &self.subjects[usize::from(vm) % self.subjects.len()];
        let path = self.file.holding(text);
        match detect(modules, Some(&path)) {
            Ok(runtime) => {
                let is_sound = heap::interrogate(&*runtime.unwrap(), modules, samples, &self.file, input.len() % TURNS);
                if is_sound == Ok(true) { Outcome::Sound } else { Outcome::Flawed }
            }
            Err(_) if str::from_utf8(text).is_err() => Outcome::Refused,
            Err(error) => {
                assert_eq!(error.kind, ErrorKind::BadDescription, "{error}");
                let line = error.message.strip_prefix(&format!("{}:", path.display())).unwrap().split(':').next();
                let lines = text.split(|&byte| byte == b'\n').count();
                assert!((1..=lines).contains(&line.unwrap().parse().unwrap()), "{error}");
                Outcome::Refused
            }
        }
    }
}
