//! The verifier: quiet on a healthy program wherever it is stopped, and exact on a damaged one.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::process::Command;
use std::time::Duration;

use nix::sys::signal::Signal;
use tospace_testkit::*;

use crate::{ITEM, Shop, count, threaded_or_not};

threaded_or_not!(random_stops_raise_no_false_alarm, planted_damage_is_found);

fn random_stops_raise_no_false_alarm(is_threaded: bool) {
    let mut shop = Shop::start(is_threaded, &["-A256k"]);
    shop.order(&["make", "tokens", "shrink", "thunks 200", "toil", "toil"]);
    let (mut stops, mut mutating, mut analyzing) = (0, 0, 0);
    // A stop counts only if its answers are complete, and a thread that has locked a closure leaves a gap.
    while mutating + analyzing < rounds(20, 3000) || mutating.min(analyzing) < 5 {
        shop.ask("target.pause");
        let (phase, verified) = (shop.ask("heap.state")["phase"].take(), shop.ask("heap.verify"));
        assert_eq!(verified["findings"], json!([]), "while {phase}");
        let histogram = shop.ask("heap.histogram");
        if verified["complete"] == true && histogram["complete"] == true {
            assert_eq!(count(&histogram, ITEM), 1000, "while {phase}");
            mutating += usize::from(phase == "mutating");
            analyzing += usize::from(phase == "analyzing");
        }
        shop.ask("target.resume");
        stops += 1;
        assert!(stops < rounds(2000, 6000), "of {stops} stops, {mutating} and {analyzing} were complete: {verified}");
        // The answer shows that the program has had a processor.
        shop.order(&["yield"][..usize::from(stops % 20 == 0)]);
    }
}

/// A thread that a signal has stopped cannot run on to a safe point, as in a core.
#[test]
fn a_thread_that_is_moving_to_its_next_block_raises_no_false_alarm() {
    let mut shop = Shop::start(false, &["-A256k"]);
    shop.order(&["make", "toil"]);
    let pid = shop.subject.pid();
    let symbols = output_of(Command::new("nm").arg("-S").arg(format!("/proc/{pid}/exe")));
    let mut numbers = symbols
        .lines()
        .find(|line| line.ends_with(" stg_gc_noregs"))
        .unwrap()
        .split(' ')
        .map(|it| u64::from_str_radix(it, 16).unwrap());
    let (start, size) = (numbers.next().unwrap(), numbers.next().unwrap());
    for _ in 0..rounds(10, 300) {
        eventually("a stop in stg_gc_noregs", || {
            (0..100).find(|_| {
                shop.subject.signal(Signal::SIGCONT);
                std::thread::sleep(Duration::from_micros(50));
                shop.subject.signal(Signal::SIGSTOP);
                while !is_suspended(pid) {}
                let place = fs::read_to_string(format!("/proc/{pid}/syscall")).unwrap();
                (start..start + size).contains(&unhex(place.split_whitespace().last().unwrap()))
            })
        });
        assert_eq!(shop.ask("heap.verify")["findings"], json!([]));
    }
}

/// Changes a word of the program without tospace's help.
fn change(shop: &Shop, word: u64, change: impl FnOnce(u64) -> u64) {
    let memory = File::options().read(true).write(true).open(format!("/proc/{}/mem", shop.subject.pid())).unwrap();
    let mut old = [0; 8];
    memory.read_exact_at(&mut old, word).unwrap();
    memory.write_all_at(&change(u64::from_le_bytes(old)).to_le_bytes(), word).unwrap();
}

fn planted_damage_is_found(is_threaded: bool) {
    let mut shop = Shop::quiet(is_threaded, &[]);
    shop.order(&["make"]);
    let stale = shop.printed("addresses");
    shop.order(&["tokens", "major", "major", "tree 1"]);
    let (old, young) = (shop.printed("addresses"), shop.find("Main.Node").remove(0));
    let label = |item: usize| unhex(&old[item]) + 16;
    let roots = shop.ask("heap.roots")["roots"].take();
    let slot = &items(&roots).iter().rfind(|root| root["kind"] == "stable-pointer").unwrap()["slot"];
    change(&shop, label(100), |_| unhex(&stale[999]));
    change(&shop, label(300), |_| unhex(&old[9]) + 8);
    change(&shop, label(500), |_| 0x0dea_dbee_f000);
    change(&shop, label(700), |_| unhex(&young));
    change(&shop, unhex(&old[900]), |_| 0x4141_4141_4141_4140);
    change(&shop, address(slot), |_| unhex(&old[9]) + 16);
    let findings = shop.ask("heap.verify")["findings"].take();
    let mut found = Vec::from_iter(items(&findings).iter().map(|it| json!([it["kind"], it["holder"]])));
    found.sort_by_key(Value::to_string);
    let planted = [
        ("bad-header", 900),
        ("free-pointer", 100),
        ("interior-pointer", 300),
        ("missing-barrier", 700),
        ("wild-pointer", 500),
    ];
    let mut expected = planted.map(|(kind, item)| json!([kind, old[item]])).to_vec();
    expected.insert(1, json!(["bad-root", slot]));
    assert_eq!(found, expected, "{findings}");
}
