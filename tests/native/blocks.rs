//! Single blocks: what `status` says of a native address, and which blocks nothing points to.

use std::os::unix::fs::FileExt;

use tospace_testkit::{Subject, hex, items, java, rounds, run, tempdir, tospace, unhex};

use crate::allocators::{Setup, core_of, every_allocator};
use crate::*;

fn locations(target: &str, addresses: &[u64]) -> Vec<Value> {
    let arguments =
        ["status", "--json", target].map(String::from).into_iter().chain(addresses.iter().map(|&it| hex(it)));
    items(&run(arguments).json()["statuses"]).iter().map(|status| status["native"].clone()).collect()
}

#[test]
fn status_names_blocks_stacks_and_symbols_under_each_allocator() {
    for Setup { mut command, allocator, .. } in every_allocator() {
        let (mut subject, folder) = (Subject::ready(&mut command), tempdir().unwrap());
        for order in ["keep 40 1000", "thin 5", "keep 1 40", "keep 1 3000000"] {
            subject.ask(order);
        }
        let kept = [3, 32, 33].map(|index| {
            let answer = subject.ask(&format!("kept {index}"));
            answer.split_once(' ').map(|(block, size)| (unhex(block), size.parse::<u64>().unwrap())).unwrap()
        });
        let freed = [1, 6].map(|index| unhex(&subject.ask(&format!("freed {index}"))));
        let places: Vec<_> = subject.ask("places").split(' ').map(unhex).collect();
        let addresses = [&kept.map(|(block, size)| block + size - 1)[..], &freed, &places].concat();
        for target in [subject.arg(), core_of(&subject, folder.path())] {
            let found = locations(&target, &addresses);
            for ((block, size), found) in kept.into_iter().zip(&found) {
                assert_eq!((&found["kind"], &found["name"]), (&json!("malloc"), &json!(allocator)));
                let (start, room) = (unhex(found["start"].as_str().unwrap()), number(&found["size"]) as u64);
                // musl moves a block about within its slot, and reports the size that was asked for.
                let fits = if allocator == "musl" {
                    start <= block && room < size + 4096
                } else {
                    (start, room) == (block, size)
                };
                assert!(fits && found["free"] == false, "{block:#x} of {size}: {found}");
            }
            assert_eq!([&found[3]["free"], &found[4]["free"]], [true; 2], "{allocator}");
            assert_eq!((&found[5]["kind"], &found[5]["thread"]), (&json!("stack"), &json!(subject.pid())));
            let is_stripped = found[6]["kind"] == "module" && allocator == "musl";
            assert!(is_stripped || found[6]["name"] == "kept_count", "{}", found[6]);
        }
        let text = run(["status", &subject.arg(), &hex(kept[0].0 + 16), &hex(freed[0])]).ok();
        assert!(text.contains("bytes at 0x") && text.contains("in use") && text.contains("a free"), "{text}");
    }
}

#[test]
fn status_names_the_stack_of_a_thread_of_a_jvm() {
    let subject = Subject::ready(&mut java(25, &[], "Zip"));
    let mut tasks = fs::read_dir(format!("/proc/{}/task", subject.pid())).unwrap().map(|task| task.unwrap().path());
    let task = tasks.find(|task| fs::read_to_string(task.join("comm")).unwrap() == "Finalizer\n").unwrap();
    // While a thread is in a system call, the kernel shows its stack pointer.
    let stack_pointer = || fs::read_to_string(task.join("syscall")).unwrap().split(' ').nth(7).map(unhex);
    let address = std::iter::repeat_with(stack_pointer).flatten().next().unwrap();
    let found = &locations(&subject.arg(), &[address])[0];
    assert_eq!((&found["kind"], &found["name"]), (&json!("stack"), &json!("Finalizer")));
    assert!(task.ends_with(found["thread"].to_string()), "{found}");
}

#[test]
fn blocks_that_nothing_points_to_are_counted_apart_under_each_allocator() {
    for Setup { mut command, allocator, .. } in every_allocator() {
        let (mut subject, folder) = (Subject::ready(&mut command), tempdir().unwrap());
        for order in ["keep 3000 1000", "thread keep 500 40", "keep 2 400000", "thin 4"] {
            subject.ask(order);
        }
        let unreachable =
            |target: &str| run(["native", "summary", "--unreachable", "--json", target]).json()["unreachable"].take();
        // tcmalloc drops the first `MallocExtension` that it makes.
        let own_leaks = i64::from(allocator == "tcmalloc");
        assert_eq!(unreachable(&subject.arg())["count"], own_leaks, "{allocator}");
        subject.ask("lose 1000 2 500");
        for target in [subject.arg(), core_of(&subject, folder.path())] {
            let found = unreachable(&target);
            let lost = items(&found["sizes"]).iter().filter(|class| (500..700).contains(&number(&class["min"])));
            let lost: i64 = lost.map(|class| number(&class["count"])).sum();
            assert_eq!((number(&found["count"]), &found["complete"]), (lost + own_leaks, &json!(true)), "{allocator}");
            // A stale pointer in a register or in an allocator's data keeps a list.
            assert!((1960..=2000).contains(&lost), "{allocator}: {found}");
        }
    }
}

#[test]
fn a_damaged_allocator_gives_no_more_blocks_than_there_is_memory() {
    let mut random = fastrand::Rng::with_seed(1);
    for Setup { mut command, allocator, .. } in every_allocator() {
        let (mut subject, folder) = (Subject::ready(&mut command), tempdir().unwrap());
        for order in ["keep 300 1000", "keep 300 40", "keep 2 400000", "thin 4"] {
            subject.ask(order);
        }
        let path = core_of(&subject, folder.path());
        let (bytes, core) = (fs::read(&path).unwrap(), fs::File::options().write(true).open(&path).unwrap());
        // The headers come first, and the blocks are filled with ones.
        let is_structure = |word: &[u8]| word != [0; 8] && word != [1; 8];
        let words = bytes.chunks_exact(8).zip((0..).step_by(8)).skip(1024).filter(|(word, _)| is_structure(word));
        let words: Vec<_> = words.collect();
        for round in 0..rounds(2, 40) {
            let victims: Vec<_> = (0..words.len() / 100).map(|_| words[random.usize(..words.len())]).collect();
            for &(word, offset) in &victims {
                let flipped = u64::from_le_bytes(word.try_into().unwrap()) ^ 1 << random.u32(..64);
                let noise = if random.bool() { flipped } else { random.u64(..) >> random.u32(..64) };
                core.write_all_at(&noise.to_le_bytes(), offset).unwrap();
            }
            let output = tospace(["native", "summary", "--unreachable", "--json", &path]).output().unwrap();
            let errors = String::from_utf8_lossy(&output.stderr);
            assert!(
                matches!(output.status.code(), Some(0 | 2)) && !errors.contains("panic"),
                "{allocator} {round}: {errors}"
            );
            let snapshot: Value = String::from_utf8_lossy(&output.stdout).parse().unwrap_or_default();
            assert!(snapshot["unreachable"]["bytes"].as_i64() < Some(bytes.len() as i64), "{allocator} {round}");
            victims.into_iter().for_each(|(word, offset)| core.write_all_at(word, offset).unwrap());
        }
    }
}
