//! Each command on a real target, against what the target says of itself.

use nix::sys::signal::Signal;
use tospace_testkit::*;

use crate::{row, shop, text, vm};

/// The message of a command that could not be done.
#[track_caller]
fn refusal(args: &[&str]) -> String {
    let run = run(args);
    assert_eq!((run.status, &*run.stdout), (Some(2), ""), "{run:?}");
    run.stderr
}

#[test]
fn an_address_from_find_is_good_until_the_next_collection() {
    let mut vm = vm("p = pair(7, \"hi\"); gc()");
    let (pid, tail) = (vm.arg(), hex(vm.address_of("p.tail")));
    let found = run(["find", &pid, "Pair"]).ok();
    assert_eq!(found, format!("{}@1\n", hex(vm.address_of("p"))));
    let shown = run(["show", &pid, found.trim()]).ok();
    assert_eq!(row(&shown, "head").last(), Some(&"7"));
    assert_eq!(row(&shown, "tail")[2..], ["Text", &format!("{tail}@1"), "\"hi\""]);

    vm.run("gc(2)");
    for command in ["show", "status", "why", "referrers", "retained", "holders", "follow", "read"] {
        assert!(refusal(&[command, &pid, found.trim()]).contains("objects may have moved"), "{command}");
    }
    assert!(refusal(&["status", &pid, "0x10@3", "0x20@1"]).contains("different collections"));
}

#[test]
fn status_takes_pasted_addresses_and_names_the_field() {
    let mut vm = vm("p = pair(7, nil); gc()");
    let (pid, old) = (vm.arg(), vm.address_of("p"));
    vm.run("gc()");
    let pair = vm.address_of("p");
    let pasted =
        [format!("RAX=0x{pair:016X},"), format!("$1 = (Word *) {:#x} <heap+8>", pair + 16), format!("{old:016x}")];
    let table = run(["status", &pid, &pasted[0], &pasted[1], &pasted[2]]).ok();
    let at = |address: u64| format!("{address:#x}@2");
    assert_eq!(row(&table, "Pair,")[..3], [&at(pair), "live", "live"]);
    assert!(table.contains(&format!("+16 (tail) in Pair, 24 B at {}", at(pair))), "{table}");
    assert_eq!(row(&table, &at(old))[1..3], ["dead", "dead"]);
    assert!(refusal(&["status", &pid, "4096"]).contains("0x1000 if it is decimal"));
}

#[test]
fn json_is_the_methods_result_wherever_the_flag_stands() {
    let mut vm = vm("v = nodes(40)");
    let (pid, nodes) = (vm.arg(), vm.addresses_in("v"));
    let without_time = |mut result: Value| (result["pausedMs"].take().is_number(), result);
    let served = without_time(Server::attached(vm.pid()).call("heap.find", json!({ "type": "Node" })));
    assert_eq!(items(&served.1["addresses"]).iter().map(address).collect::<Vec<_>>(), nodes);
    for place in 0..4 {
        let mut args = vec!["find", &pid, "Node"];
        args.insert(place, "--json");
        assert_eq!(without_time(run(args).json()), served);
    }
    assert_eq!(without_time(run(["call", &pid, "heap.find", r#"{"type":"Node"}"#]).json()), served);
    assert!(refusal(&["--json", "find", &pid, "Nod"]).contains("Node"));
}

#[test]
fn type_and_root_pick_objects_while_the_collector_never_rests() {
    let mut vm = vms::semispace().start(&["--heap", "256K", "l = list(3); v = vector(777); churn(1)"]);
    let pid = vm.arg();
    for _ in 0..rounds(10, 200) {
        assert_eq!(run(["show", &pid, "--root", "v", "--json"]).json()["total"], 777);
        assert_eq!(run(["status", &pid, "--type", "Vector", "--json"]).json()["statuses"][0]["type"], "Vector");
    }
    vm.run("stop(); gc()");
    assert!(refusal(&["show", &pid, "--type", "Text"]).contains("no instance of Text"));
    assert!(refusal(&["show", &pid]).contains("--type"));
}

#[test]
fn graph_commands_name_paths_owners_and_holders() {
    let mut vm = vm("p = pair(list(100), \"hi\"); gc()");
    let pid = vm.arg();
    let [pair, list, text] = ["p", "p.head", "p.tail"].map(|it| format!("{}@1", hex(vm.address_of(it))));
    let why = run(["why", &pid, "--type", "Text"]).ok();
    assert_eq!(why.split_whitespace().collect::<Vec<_>>(), ["global", "p", &pair, "Pair", ".tail", &text, "Text"]);
    let retained = run(["retained", &pid]).ok();
    assert_eq!(row(&retained, &pair)[2..], ["100.0%", "1", &pair, "Pair", "←", "global", "p"]);
    assert_eq!(row(&retained, &list)[..2], ["3.1", "KiB"]);
    assert_eq!(row(&run(["referrers", &pid, &list]).ok(), &pair), [&pair, "Pair", "head"]);
    assert_eq!(row(&run(["holders", &pid, &text]).ok(), "field")[2..], ["Pair", "at", &pair, "tail"]);
    assert_eq!(row(&run(["roots", &pid]).ok(), &pair), ["global", &pair, "p"]);
    assert_eq!(row(&run(["read", &pid, &pair]).ok(), "0000000000001804")[0], pair.trim_end_matches("@1"));
}

#[test]
fn a_graph_request_finds_its_objects_in_the_pause_that_it_ends_itself() {
    let mut vm = vm("p = pair(list(100), \"hi\"); gc()");
    let (pid, pair, text) = (vm.arg(), hex(vm.address_of("p")), hex(vm.address_of("p.tail")));
    // A request that borrows a pause of its client's reports none.
    let answer = |args: [&str; 3]| {
        let answer = run([args[0], &pid, args[1], args[2], "--json"]).json();
        assert!(answer["pausedMs"].as_f64().unwrap() > 0.0, "{answer}");
        answer
    };
    assert_eq!(answer(["why", "--type", "Text"])["path"][1]["address"], text);
    assert_eq!(answer(["referrers", "--type", "Text"])["referrers"][0]["address"], pair);
    assert_eq!(answer(["retained", "--root", "p"])["objects"][0]["address"], pair);
    assert_eq!(items(&answer(["retained", "--type", "Node"])["objects"]).len(), 100);
    assert!(refusal(&["why", &pid, "--type", "Vector"]).contains("no instance of Vector"));

    let mut server = Server::attached(vm.pid());
    let handles = server.call("ref.make", json!({ "addresses": [text] }))["handles"].take();
    vm.run("gc()");
    let text = hex(vm.address_of("p.tail"));
    assert_eq!(server.call("heap.pathToRoot", json!({ "handle": handles[0] }))["path"][1]["address"], text);
    assert_eq!(server.call("heap.retained", json!({ "handles": handles }))["objects"][0]["address"], text);
    for params in [json!({}), json!({ "type": "Text", "root": "p" })] {
        assert_eq!(server.refused("heap.referrers", params).kind, "invalid-params");
    }
}

#[test]
fn an_earlier_core_is_opened_with_the_executable_or_the_sysroot_given() {
    let (built, folder) = (vms::semispace(), tempdir().unwrap());
    let (gone, root) = (folder.path().join("gone"), folder.path().join("root"));
    output_of(std::process::Command::new("cp").args([&built.executable, &gone]));
    let earlier = Subject::ready(std::process::Command::new(&gone).arg("l = list(10)"));
    let described = ["--description", text(&built.description)];
    let core = earlier.gcore(folder.path());
    drop(earlier);
    let moved = root.join(gone.strip_prefix("/").unwrap());
    std::fs::create_dir_all(moved.parent().unwrap()).unwrap();
    std::fs::rename(&gone, &moved).unwrap();

    let vm = vm("l = list(15)");
    let compare = |options: &[&str]| run([&["compare", &vm.arg(), text(&core)], &described[..], options].concat());
    assert_eq!(compare(&[]).status, Some(2));
    for options in [["--executable", text(&moved)], ["--sysroot", text(&root)]] {
        assert_eq!(row(&compare(&options).ok(), "Node")[2], "+5");
    }
}

#[test]
fn commands_that_need_a_process_offer_no_core() {
    for command in [&["follow"][..], &["watch"], &["native", "track"]] {
        let help = run([command, &["--help"]].concat()).ok();
        assert!(help.contains("A process id") && !help.contains("core"), "{help}");
    }
}

#[test]
fn histograms_are_saved_and_compared_and_a_core_answers_like_its_process() {
    let (mut vm, folder) = (vm("l = list(2000)"), tempdir().unwrap());
    let (pid, saved, core) = (vm.arg(), folder.path().join("before.json"), folder.path().join("a core"));
    let before = run(["histogram", &pid, "-o", text(&saved)]).ok();
    assert_eq!(row(&before, "Node"), ["62.5", "KiB", "100.0%", "2,000", "Node"]);
    run(["dump", &pid, text(&core)]).ok();
    vm.run("m = list(1024)");
    assert_eq!(row(&run(["histogram", text(&core)]).ok(), "Node"), row(&before, "Node"));
    for earlier in [&saved, &core] {
        assert_eq!(row(&run(["compare", &pid, text(earlier)]).ok(), "Node"), ["+32.0", "KiB", "+1,024", "Node"]);
    }
    assert!(run(["info", text(&core)]).ok().starts_with(&format!("core of process {pid}: semispace")));
    assert!(run(["backtrace", text(&core)]).ok().contains("semispace::main"));
    assert!(refusal(&["follow", text(&core), "--root", "l"]).contains("nothing happens in a core"));
    assert!(refusal(&["info", &pid, "--sysroot", "/"]).contains("for core files"));
}

#[test]
fn damage_is_exit_status_one() {
    let mut vm = vm("p = pair(nil, nil)");
    assert!(run(["verify", &vm.arg()]).ok().starts_with("no damage found in 1 object"));
    vm.run("poke(p, 16, 4096)");
    let verified = run(["verify", &vm.arg()]);
    assert_eq!(verified.status, Some(1));
    assert_eq!(row(&verified.stdout, "holder"), ["holder", "Pair", "at", &hex(vm.address_of("p"))]);
    assert_eq!(run(["verify", &vm.arg(), "--json"]).status, Some(1));
}

#[test]
fn follow_prints_the_true_moves_and_deaths_of_a_jvm_and_statistics_after_ctrl_c() {
    let mut shop = Subject::ready(shop("Serial").arg("4"));
    let before = shop.ask("addresses");
    let mut follow = Subject::spawn(&mut tospace(["follow", &shop.arg(), "--type", "Shop$Order"]));
    follow.skip_to("following 4 objects");
    shop.ask("drop 4 3");
    shop.ask("young");
    let after = shop.ask("addresses");
    let mut printed: Vec<_> = (0..4).map(|_| follow.line()).collect();
    printed.sort();
    let expected = before.split(' ').zip(after.split(' ')).zip(1..).map(|((from, to), name)| match to {
        "0x0" => format!("gc 1: ${name} Shop$Order died"),
        _ => format!("gc 1: ${name} Shop$Order moved {from} -> {to}@1"),
    });
    assert_eq!(printed, expected.collect::<Vec<_>>());

    follow.signal(Signal::SIGINT);
    let (status, lines) = follow.finish();
    let statistics = lines.join("\n");
    assert!(status.success());
    assert_eq!(["mapped", "forwarded", "collected"].map(|name| row(&statistics, name)[1]), ["3", "3", "1"]);
    assert_eq!(shop.ask("young"), "ok");
}

#[test]
fn follow_ends_with_its_objects_its_count_or_its_process() {
    for (flags, statements) in
        [(&[][..], Some("gc(); p = nil; gc()")), (&["--collections", "1"], Some("gc()")), (&[], None)]
    {
        let mut vm = vm("p = pair(1, 2)");
        let mut follow = Subject::spawn(tospace(["follow", &vm.arg(), "--json", "--root", "p"]).args(flags));
        let held: Value = follow.line().parse().unwrap();
        assert_eq!(address(&held["refs"][0]["address"]), vm.address_of("p"));
        match statements {
            Some(statements) => vm.run(statements),
            None => drop(vm.finish()),
        }
        let (status, lines) = follow.finish();
        assert!(status.success());
        assert_eq!(lines.last().unwrap().parse::<Value>().unwrap()["forwarded"], u64::from(statements.is_some()));
    }
}

#[test]
fn watch_prints_the_writer_and_lets_it_go_on() {
    let mut vm = vm("p = pair(1, 2)");
    let mut watch = Subject::spawn(&mut tospace(["watch", &vm.arg(), "--root", "p", "tail", "--count", "2"]));
    assert_eq!(watch.line(), "watching tail of $1 Pair");
    vm.run("p.tail = 3; gc(); p.head = 4; p.tail = 5");
    let (status, lines) = watch.finish();
    assert!(status.success());
    let writes = lines.iter().filter(|line| **line == format!("thread {} wrote tail of $1 Pair", vm.pid()));
    assert_eq!((writes.count(), lines.iter().filter(|line| line.contains("semispace::main")).count()), (2, 2));
}

#[test]
fn padding_is_mentioned_only_where_it_is_counted() {
    let jvm = Subject::ready(&mut java(17, &["-Xmx32m", "-XX:+UseSerialGC"], "Shop"));
    assert!(run(["histogram", &jvm.arg()]).ok().contains("padding"));
    assert!(!run(["histogram", &jvm.arg(), "--reachable"]).ok().contains("padding"));
}

#[test]
fn the_statistics_of_a_jvm_that_has_ended_name_its_collector_and_no_spaces() {
    let jvm = Subject::ready(crate::shop("Serial").arg("1"));
    let mut follow = Subject::spawn(&mut tospace(["follow", &jvm.arg(), "--type", "Shop$Order"]));
    follow.skip_to("following");
    jvm.finish();
    follow.skip_to("the process exited");
    let statistics = follow.finish().1.join("\n");
    assert!(statistics.contains("hotspot Serial: ") && !statistics.contains("SPACE"), "{statistics}");
}

#[test]
fn the_manual_and_the_completions_cover_every_command() {
    let help = run(["--help"]).ok();
    let (manual, script) = (run(["man"]).ok(), run(["completions", "bash"]).ok());
    let guide = std::fs::read_to_string(repo("docs/commands.md")).unwrap();
    let rows = help.lines().take_while(|line| *line != "Options:").filter_map(|line| line.strip_prefix("  "));
    let names: Vec<_> = rows.filter_map(|row| row.split("  ").next()).filter(|name| !name.is_empty()).collect();
    assert_eq!(names.len(), manual.matches("\n.SS ").count(), "{help}");
    assert!(help.contains("\n\nFind why it hangs:\n  threads "), "{help}");
    for name in names {
        assert!(manual.contains(&format!(".SS tospace {name}")), "{name}");
        assert!(guide.contains(&format!("`{name}")), "docs/commands.md lacks {name}");
    }
    let complete = "COMP_WORDS=(tospace hist); COMP_CWORD=1; _tospace tospace hist tospace; echo ${COMPREPLY[*]}";
    let folder = tempdir().unwrap();
    std::fs::write(folder.path().join("script"), script + complete).unwrap();
    assert_eq!(output_of(std::process::Command::new("bash").arg(folder.path().join("script"))), "histogram\n");
}
