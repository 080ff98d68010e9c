//! libFuzzer's entry points for the harness that `FUZZ_TARGET` names. Seeds go into the folder `FUZZ_CORPUS`.

#![no_main]

use std::path::Path;
use std::sync::LazyLock;
use std::{env, fs};

use fastrand::Rng;
use libfuzzer_sys::{fuzz_mutator, fuzz_target, fuzzer_mutate};
use tospace_fuzz::{Harness, harness};

static HARNESS: LazyLock<Box<dyn Harness>> = LazyLock::new(|| harness(&env::var("FUZZ_TARGET").unwrap()));

fn sow() {
    let corpus = env::var_os("FUZZ_CORPUS").unwrap();
    for (index, seed) in HARNESS.seeds().iter().enumerate() {
        fs::write(Path::new(&corpus).join(format!("seed-{index}")), seed).unwrap();
    }
}

fuzz_target!(init: sow(), |input: &[u8]| {
    HARNESS.run(input);
});

fuzz_mutator!(|input: &mut [u8], length: usize, most: usize, seed: u32| {
    let mut random = Rng::with_seed(seed.into());
    if length == 0 || random.bool() {
        return fuzzer_mutate(input, length, most);
    }
    let damaged = HARNESS.damage(&input[..length], &mut random);
    let length = damaged.len().min(most);
    input[..length].copy_from_slice(&damaged[..length]);
    length
});
