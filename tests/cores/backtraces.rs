//! Backtraces agree with gdb's, however the program was built.

use std::fs;
use std::path::Path;
use std::process::Command;

use tospace_testkit::*;

use crate::corpse::*;

/// The frames that gdb gives too. It cannot unwind generated code.
const THREADS: [&str; 3] = ["plain", "in_vdso", "null_call"];

fn frames(server: &mut Server, thread: u64) -> Vec<Value> {
    let backtrace = server.call("target.backtrace", json!({ "thread": thread }));
    assert_eq!(backtrace["complete"], true, "{backtrace:#}");
    items(&backtrace["frames"]).to_vec()
}

fn own_functions(frames: &[Value]) -> Vec<&str> {
    frames.iter().filter(|it| it["module"] == "the corpse").filter_map(|it| it["function"].as_str()).collect()
}

/// Each frame's address, with its function and line if it is in the subject's source.
fn outline(frames: &[Value]) -> Vec<String> {
    let line = |frame: &Value| match frame["file"].as_str().is_some_and(|file| file.ends_with("corpse.c")) {
        true => format!("{} {} {}", address(&frame["pc"]), frame["function"].as_str().unwrap(), frame["line"]),
        false => address(&frame["pc"]).to_string(),
    };
    frames.iter().map(line).collect()
}

fn outlines_by_gdb(corpse_file: &Path, core: &Path, threads: &[u64]) -> Vec<Vec<String>> {
    let commands = [
        "set print frame-info location-and-address",
        "set print frame-arguments none",
        "thread apply all frame apply all -q printf \"@ %lu\\n\", $pc",
        "thread apply all backtrace",
    ];
    let text = gdb(corpse_file, core, &commands);
    let outline = |thread: &u64| {
        let sections: Vec<_> = text
            .split("\nThread ")
            .filter(|it| it.lines().next().unwrap().contains(&format!("LWP {thread})")))
            .collect();
        let [.., addresses, names] = sections[..] else { panic!("{text}") };
        let addresses = addresses.lines().filter_map(|line| line.strip_prefix("@ "));
        let frame = |(pc, line): (&str, &str)| match line.split_once("corpse.c:") {
            Some((call, number)) => {
                format!("{pc} {} {number}", call.split(" (").next().unwrap().rsplit(' ').next().unwrap())
            }
            None => pc.to_owned(),
        };
        addresses.zip(names.lines().filter(|line| line.starts_with('#'))).map(frame).collect()
    };
    threads.iter().map(outline).collect()
}

/// Where libc's own debug file is installed, tospace adds the frames inlined there.
fn assert_agrees(server: &mut Server, threads: &[u64], expected: &[Vec<String>]) {
    for (&thread, expected) in threads.iter().zip(expected) {
        let mut outline = outline(&frames(server, thread));
        outline.dedup_by(|a, b| a == b && !a.contains(' '));
        assert_eq!(&outline, expected);
    }
}

#[test]
fn a_process_and_its_cores_have_the_frames_that_gdb_finds() {
    let corpse = Corpse::start();
    let threads = THREADS.map(|name| corpse.facts[name]);
    let gcore = corpse.subject.gcore(&corpse.folder);
    let expected = outlines_by_gdb(&corpse.executable, &gcore, &threads);
    assert!(expected[0].iter().any(|frame| frame.contains(" inlined ")), "{expected:?}");
    assert_agrees(&mut Server::attached(corpse.subject.pid()), &threads, &expected);
    let ours = corpse.dump();
    assert_eq!(outlines_by_gdb(&corpse.executable, &ours, &threads), expected, "gdb reads a dump as it reads its own");
    for core in [gcore, ours, corpse.subject.kernel_core(&corpse.folder)] {
        assert_agrees(&mut open(&core), &threads, &expected);
    }
}

#[test]
fn every_way_to_build_gives_the_frames_that_gdb_finds() {
    let builds: [&[&str]; 6] = [
        &["-gdwarf-4", "-no-pie"],
        &["-gdwarf-5", "-gz=zlib", "-O0"],
        &["-gz=zlib-gnu"],
        &["-Wl,--compress-debug-sections=zstd"],
        &["-fno-asynchronous-unwind-tables"],
        &["-static"],
    ];
    for flags in builds {
        let corpse = Corpse::start_with(flags, &[], |_| ());
        let (threads, core) = (THREADS.map(|name| corpse.facts[name]), corpse.dump());
        assert_agrees(&mut open(&core), &threads, &outlines_by_gdb(&corpse.executable, &core, &threads));
    }
}

#[test]
fn generated_code_is_crossed_by_its_frame_pointer_and_the_vdso_is_named() {
    let corpse = Corpse::start();
    let mut server = Server::attached(corpse.subject.pid());
    assert_eq!(own_functions(&frames(&mut server, corpse.facts["generated"])), ["park", "generated", "enter"]);
    assert!(frames(&mut server, corpse.facts["in_vdso"]).iter().any(|frame| frame["module"] == "[vdso]"));
}

const PLAIN: [&str; 8] = ["park", "inlined", "recurse", "recurse", "recurse", "recurse", "plain", "enter"];

fn objcopy(args: &[&str], from: &Path, to: &Path) {
    output_of(Command::new("objcopy").args(args).arg(from).arg(to));
}

#[test]
fn a_linked_debug_file_is_used_only_if_it_belongs_to_the_program() {
    for id in ["-Wl,--build-id", "-Wl,--build-id=none"] {
        let corpse = Corpse::start_with(&[id], &[], |program| {
            let debug = program.with_file_name(".debug/the corpse.debug");
            fs::create_dir(debug.parent().unwrap()).unwrap();
            objcopy(&["--only-keep-debug", "--compress-debug-sections"], program, &debug);
            objcopy(&["--strip-all", "--add-gnu-debuglink", debug.to_str().unwrap()], program, program);
        });
        let functions = |mut server: Server| own_functions(&frames(&mut server, corpse.facts["plain"])).join(" ");
        assert_eq!(functions(Server::attached(corpse.subject.pid())), PLAIN.join(" "));
        let ours = corpse.dump();

        objcopy(&["--only-keep-debug"], &build(&[id, "-O0"]), &corpse.folder.join(".debug/the corpse.debug"));
        assert_eq!(functions(Server::attached(corpse.subject.pid())), "");
        let without_inlined = PLAIN.join(" ").replace("inlined ", "");
        assert_eq!(functions(open(&ours)), without_inlined, "a dump carries the symbols of a debug file");
        fs::remove_file(&corpse.executable).unwrap();
        assert_eq!(functions(open(&ours)), without_inlined);
    }
}

#[test]
fn a_debug_file_is_found_by_build_id() {
    let flags = ["-Wl,--build-id=0xabcdef0123456789"];
    let corpse = Corpse::start_with(&flags, &[], |program| objcopy(&["--strip-all"], program, program));
    let sysroot = corpse.folder.join("root");
    install(&build(&flags), &sysroot.join("usr/lib/debug/.build-id/ab/cdef0123456789.debug"));
    let mut server = open_with(json!({ "path": corpse.subject.kernel_core(&corpse.folder), "sysroot": sysroot }));
    assert_eq!(own_functions(&frames(&mut server, corpse.facts["plain"])), PLAIN);
}
