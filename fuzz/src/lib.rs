//! Harnesses that feed damaged input to the parsers and decoders. Each must answer or refuse, and never panic or hang.
//!
//! `tests/seeded.rs` runs them on a few seeded inputs, and `scripts/fuzz` under libFuzzer.

mod core_file;
mod description;
mod heap;
mod hprof;
mod malloc;
mod mutate;
mod overlay;
mod program;
mod requests;
mod saved;
mod specimen;

use fastrand::Rng;

/// What tospace made of an input.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outcome {
    Refused,
    /// It answered, and reported damage or a gap.
    Flawed,
    Sound,
}

impl Outcome {
    fn of<E>(is_sound: Result<bool, E>) -> Self {
        is_sound.map_or(Self::Refused, |is_sound| if is_sound { Self::Sound } else { Self::Flawed })
    }
}

/// One kind of input. A harness keeps no state from one input to the next.
pub trait Harness: Send + Sync {
    /// Inputs that come from real subjects, and that are not refused.
    fn seeds(&self) -> Vec<Vec<u8>>;

    /// An input that is not empty, changed in a way that often gets past the first checks.
    fn damage(&self, input: &[u8], random: &mut Rng) -> Vec<u8>;

    fn run(&self, input: &[u8]) -> Outcome;
}

/// The harness of a fuzz target. The first call on a machine runs its subjects.
pub fn harness(name: &str) -> Box<dyn Harness> {
    match name {
        "requests" => Box::new(requests::Requests::new()),
        "core" => Box::new(core_file::CoreFile::new()),
        "program" => Box::new(program::Program::new()),
        "description" => Box::new(description::Descriptions::new()),
        "baseline" => Box::new(saved::Saved::baseline()),
        "histogram" => Box::new(saved::Saved::histogram()),
        "hprof" => Box::new(hprof::Hprof::new()),
        "malloc" => Box::new(overlay::Overwrites::new(specimen::books(), malloc::questions)),
        "described" => Box::new(overlay::Overwrites::new(specimen::described(), heap::described_questions)),
        "ocaml" => Box::new(overlay::Overwrites::new(specimen::ocaml(), heap::questions)),
        "ghc" => Box::new(overlay::Overwrites::new(specimen::ghc(), heap::questions)),
        "hotspot" => Box::new(overlay::Overwrites::new(specimen::hotspot(), heap::questions)),
        _ => panic!("there is no fuzz target {name:?}"),
    }
}

/// A file with no name, whose contents each input replaces.
struct Scratch(std::fs::File);

impl Scratch {
    fn new() -> Self {
        Self(tempfile::tempfile().unwrap())
    }

    /// A path by which this process can open it.
    fn holding(&self, bytes: &[u8]) -> std::path::PathBuf {
        use std::os::fd::AsRawFd;
        use std::os::unix::fs::FileExt;
        self.0.write_all_at(bytes, 0).unwrap();
        self.0.set_len(bytes.len() as u64).unwrap();
        format!("/proc/self/fd/{}", self.0.as_raw_fd()).into()
    }
}
