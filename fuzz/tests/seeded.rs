//! Each harness, on its seeds and on seeded damage to them.

use std::collections::BTreeMap;

use fastrand::Rng;
use tospace_fuzz::{Outcome, harness};
use tospace_testkit::rounds;

fn exercise(name: &str, rounds: usize) {
    let (harness, mut random) = (harness(name), Rng::with_seed(1));
    let seeds = harness.seeds();
    let sound: Vec<_> = seeds.iter().map(|seed| harness.run(seed)).collect();
    assert!(sound.contains(&Outcome::Sound) && !sound.contains(&Outcome::Refused), "{sound:?}");
    let mut outcomes = BTreeMap::<_, usize>::new();
    for seed in seeds.iter().cycle().take(rounds) {
        let mut input = seed.clone();
        for _ in 0..random.u8(1..4) {
            input = if input.is_empty() { input } else { harness.damage(&input, &mut random) };
        }
        *outcomes.entry(harness.run(&input)).or_default() += 1;
    }
    // Some damage is noticed, and some gets past the first checks.
    assert!(outcomes.len() > 1, "{outcomes:?}");
    assert!(seeds.iter().map(|seed| harness.run(seed)).eq(sound), "damage outlasted its input");
}

macro_rules! exercises {
    ($($name:ident: $few:literal, $all:literal;)*) => {$(
        #[test]
        fn $name() {
            exercise(stringify!($name), rounds($few, $all));
        }
    )*};
}

exercises! {
    requests: 1000, 20_000;
    core: 1000, 20_000;
    program: 100, 10_000;
    description: 60, 4000;
    baseline: 500, 10_000;
    histogram: 500, 10_000;
    hprof: 12, 2000;
    malloc: 300, 10_000;
    described: 128, 10_000;
    ocaml: 60, 4000;
    ghc: 60, 4000;
    hotspot: 24, 1000;
}
