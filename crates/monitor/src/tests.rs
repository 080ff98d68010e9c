use std::time::{Duration, Instant};

use tospace_protocol::SeriesKind;

use crate::{History, Pace};

type Shape<'a> = &'a dyn Fn(f64, &mut fastrand::Rng) -> f64;

const MIB: f64 = 1048576.0;
/// A MiB in a minute.
const LEAK: f64 = MIB / 60.0;
const DAY: usize = 8640;

/// The bytes in a second at which a figure is said to grow, with a sample about every 10 seconds.
fn judged(samples: usize, seed: u64, mut figure: impl FnMut(f64, &mut fastrand::Rng) -> f64) -> Option<f64> {
    let (mut history, mut random) = (History::default(), fastrand::Rng::with_seed(seed));
    for index in 0..samples {
        let seconds = 10.0 * index as f64 + random.f64();
        history.add(SeriesKind::Malloc, seconds, [("it", (50.0 * MIB + figure(seconds, &mut random)) as i64)]);
    }
    history.trends(|_, _| true)[0].first().map(|trend| trend.bytes_per_hour as f64 / 3600.0)
}

#[track_caller]
fn assert_leaks(found: Option<f64>) {
    assert!(found.is_some_and(|rate| (rate / LEAK - 1.0).abs() < 0.15), "{found:?} is not near {LEAK}");
}

#[test]
fn a_leak_is_found_under_garbage_after_a_warm_up_and_when_it_starts_late() {
    for seed in 0..20 {
        assert_leaks(judged(8, seed, |time, random| LEAK * time + 20_000.0 * random.f64()));
        assert_leaks(judged(2000, seed, |time, random| LEAK * time + 100.0 * MIB * random.f64()));
        assert_leaks(judged(100, seed, |time, _| LEAK * time + 300.0 * MIB * (time / 400.0).min(1.0)));
        assert_leaks(judged(DAY, seed, |time, _| LEAK * (time - 3700.0 * seed as f64).max(0.0)));
        assert_leaks(judged(300, seed, |time, _| MIB * (time / 60.0).floor()));
    }
}

#[test]
fn garbage_warm_up_a_step_and_a_cache_that_is_emptied_are_no_growth() {
    for seed in 0..300 {
        let samples = [8, 12, 30, 100, 1000][seed as usize % 5];
        let end = 10.0 * samples as f64;
        let shapes: [Shape; 7] = [
            &|_, random| random.f64(),
            &|time, _| 1.0 - (-2.0 * time / end).exp(),
            &|time, _| (1.0 + time).ln(),
            &|time, _| (time / end).min(0.7),
            &|time, _| f64::from(time / end > (seed as f64 / 300.0)),
            &|time, _| (time / end * (2.0 + seed as f64 / 50.0)).fract() * f64::from(samples >= 100),
            &|time, _| -time / end / 4.0,
        ];
        for (index, shape) in shapes.iter().enumerate() {
            assert_eq!(judged(samples, seed, |time, random| 100.0 * MIB * shape(time, random)), None, "{index} {seed}");
        }
    }
}

#[test]
fn too_few_samples_and_too_little_growth_say_nothing() {
    assert_eq!([judged(7, 0, |time, _| MIB * time), judged(100, 0, |time, _| 100.0 * time)], [None; 2]);
}

#[test]
fn a_day_of_ever_new_names_takes_bounded_memory_and_keeps_the_leak() {
    let mut history = History::default();
    for index in 0..DAY as i64 {
        let names = Vec::from_iter((index / 4..index / 4 + 10).map(|it| it.to_string()));
        let figures = names.iter().map(|name| (&**name, 1 << 20)).chain([("leak", 100_000 * index)]);
        history.add(SeriesKind::Type, 10.0 * index as f64, figures);
        assert!(index % 100 != 0 || history.points() <= 1000 * 128);
    }
    let [growing, _] = history.trends(|_, _| true);
    assert_eq!(Vec::from_iter(growing.iter().map(|it| (&*it.name, it.bytes_per_hour))), [("leak", 36_000_000)]);
}

#[test]
fn costly_work_is_spaced_out_and_one_slow_run_is_not() {
    let (mut pace, start) = (Pace::new(Duration::from_secs(10), 200), Instant::now());
    let waits = [10, 9000, 1000, 1000].map(|millis| {
        pace.done(start, Duration::from_millis(millis));
        (pace.due - start).as_secs()
    });
    assert_eq!(waits, [10, 10, 200, 200]);
    let waits = [100, 500, 2000].map(|millis| {
        let mut pace = Pace::new(Duration::from_secs(10), 200).at_most(Duration::from_secs(40), 50);
        pace.done(start, Duration::from_millis(millis));
        (pace.due - start).as_secs()
    });
    assert_eq!(waits, [20, 40, 100]);
}
