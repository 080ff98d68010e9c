//! Space leaks, and pinned blocks that are nearly empty.

use std::process::Command;

use tospace_testkit::{Subject, ghc, items, repo, run};

use crate::{Shop, threaded_or_not};

threaded_or_not!(pinned_blocks_say_how_full_they_are);

/// It is the hunt in `docs/ghc.md`.
#[test]
fn a_space_leak_is_a_chain_of_thunks_with_its_line_and_its_owner() {
    let mut tally = Subject::spawn(&mut Command::new(ghc::build("Tally", &["-g"])));
    (0..5000).for_each(|_| tally.send("the quick brown fox"));
    assert_eq!(tally.ask(""), "4 distinct");
    let source = std::fs::read_to_string(repo("test-vms/ghc/Tally.hs")).unwrap();
    let line = 1 + source.lines().position(|line| line.contains("modifyIORef (total")).unwrap();

    let leaks = run(["leaks", "--json", &tally.arg()]).json();
    let [suspect] = items(&leaks["suspects"]) else { panic!("{leaks}") };
    let summary = suspect["summary"].as_str().unwrap();
    assert!(summary.starts_with("5,000 THUNK ") && summary.contains(&format!("(Tally.hs:{line})")), "{summary}");
    assert!(summary.ends_with("MUT_VAR.var") && suspect["root"]["kind"] == "stack", "{suspect}");

    assert_eq!(tally.ask("total"), "20000");
    assert_eq!(items(&run(["leaks", "--json", &tally.arg()]).json()["suspects"]).len(), 0);
}

/// The sentence of the one suspect that some orders give.
fn suspect(orders: &[&str]) -> String {
    let mut shop = Shop::quiet(false, &[]);
    shop.order(orders);
    let leaks = shop.ask("heap.leaks");
    let [suspect] = items(&leaks["suspects"]) else { panic!("{leaks}") };
    suspect["summary"].as_str().unwrap().into()
}

#[test]
fn the_thunks_in_all_values_of_a_map_are_one_suspect() {
    let summary = suspect(&["sums 100100", "major"]);
    assert!(summary.starts_with("100,000 THUNK ") && summary.contains("from Main.Box.ptr0[…],"), "{summary}");
}

#[test]
fn threads_that_wait_for_ever_are_a_suspect() {
    let summary = suspect(&["wait 5000", "major"]);
    assert!(summary.contains(" TSO ") && summary.ends_with("are threads that have not ended"), "{summary}");
}

fn pinned_blocks_say_how_full_they_are(is_threaded: bool) {
    let mut shop = Shop::start(is_threaded, &[]);
    // An array takes 64 bytes, so a block has 64 of them, and two are kept.
    shop.order(&["pin 64000 32", "major"]);
    let text = run(["histogram", &shop.subject.arg()]).ok();
    let note = text.lines().find(|line| line.contains("pinned blocks take")).unwrap_or_else(|| panic!("{text}"));
    assert!(note.contains("are 3% full"), "{note}");
}
