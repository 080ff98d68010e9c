//! Descriptions as users write them: with mistakes, saved by any editor, or for a VM with no DWARF.

use std::fs;
use std::os::unix::fs::FileExt;
use std::process::Command;

use tospace_testkit::vms::{Vm, generational, generational_with, lisp, semispace};
use tospace_testkit::{RpcError, Server, Subject, hex, json, output_of, tempdir};

use crate::{census, hold, sorted, whereabouts};

pub fn attach(vm: &Subject, description: impl AsRef<[u8]>) -> Result<Server, RpcError> {
    let (folder, mut server) = (tempdir().unwrap(), Server::start());
    let path = folder.path().join("my vm.toml");
    fs::write(&path, description).unwrap();
    server.try_call("target.attach", json!({ "pid": vm.pid(), "description": path })).map(|_| server)
}

pub fn text_of(vm: &Vm) -> String {
    fs::read_to_string(&vm.description).unwrap()
}

/// Each case is text of the description, what replaces it, and part of the message.
pub fn assert_mistakes(vm: &Vm, cases: &[(&str, &str, &str)]) {
    let (text, subject) = (text_of(vm), vm.start(&[]));
    for (right, wrong, advice) in cases {
        let line = 1 + text[..text.find(right).expect(right)].matches('\n').count();
        let error = attach(&subject, text.replacen(right, wrong, 1)).err().expect(wrong);
        assert_eq!(error.kind, "bad-description");
        assert!(error.message.contains(&format!("my vm.toml:{line}: ")), "line {line}: {}", error.message);
        assert!(error.message.contains(advice), "{advice}: {}", error.message);
    }
}

#[test]
fn a_mistake_gets_its_line_and_the_near_names_in_rust() {
    assert_mistakes(
        &semispace(),
        &[
            ("HEAP.collections", "HAEP.collections", "did you mean HEAP"),
            ("HEAP.collections", "HEAP.colections", "has no member `colections`: did you mean collections?"),
            ("HEAP.collections", "HEAP.immortal", "is not a number"),
            ("collector::release", "collector::relase", "semispace::collector::release"),
            ("Phase::Copying", "Phase::Copyng", "did you mean Copying"),
            ("HEAP.collections", "HEAP.spaces[i].top", "it needs a `count`"),
        ],
    );
}

#[test]
fn a_mistake_gets_its_line_and_the_near_names_in_c() {
    assert_mistakes(
        &generational(),
        &[
            ("format = 1", "format = 2", "reads format 1 only"),
            ("reclaim =", "recliam =", "did you mean reclaim"),
            ("\"release_spaces\"", "\"heap.depth\"", "expected a function"),
            ("\"release_spaces\"", "\"release_spaces", "this is not TOML"),
            ("heap.state == COPYING", "heap.state = COPYING", "expected an operator before `= COPYING`"),
            ("heap.state == COPYING", "(heap.state", "expected `)` at the end"),
            ("u32(object)", "u23(object)", "there is no function `u23`"),
            ("struct = \"node\"", "struct = \"globl\"", "did you mean global"),
            ("id = \"NODE\"", "id = \"PAIR\"", "an earlier type has this id"),
            ("id = \"NODE\"", "id = \"heap.depth\"", "must be a constant"),
            ("width = 4", "width = 3", "must be 4 or 8"),
            ("born_whole = true", "born_whole = \"yes\"", "expected true or false"),
            ("kind = \"f64\"", "kind = \"double\"", "there is no kind `double`"),
            ("condemned = true", "exact = true", "for a space that is `sparse`"),
            ("slots = \"heap.depth\"", "slots = \"sp\"", "`sp` has no meaning here"),
            ("\"header.marked\"", "\"entering(collect)\"", "may be used only in"),
            ("[[remembered]]", "[[remembred]]", "did you mean remembered"),
        ],
    );
}

#[test]
fn files_that_are_no_descriptions_are_refused() {
    let vm = generational().start(&[]);
    let large = "# padding\n".repeat(200_000);
    for (bytes, cause) in [(&b""[..], "format = 1"), (b"\xff\xfef\0", "UTF-8"), (large.as_bytes(), "larger than")] {
        let error = attach(&vm, bytes).err().unwrap();
        assert!(error.kind == "bad-description" && error.message.contains(cause), "{error:?}");
    }
    let missing = Server::start().refused("target.attach", json!({ "pid": vm.pid(), "description": "/no/such.toml" }));
    assert!(missing.kind == "io" && missing.message.contains("/no/such.toml"), "{missing:?}");
}

#[test]
fn a_byte_order_mark_and_windows_line_ends_change_nothing() {
    let mut vm = generational().start(&["v = nodes(3)"]);
    let saved = format!("\u{feff}{}", text_of(&generational()).replace('\n', " \r\n\r\n"));
    assert_eq!(census(&mut attach(&vm, saved).unwrap()), sorted(vm.ask("count()").split(' ')));
}

/// The generational VM, by one symbol and two functions.
const BY_OFFSETS: &str = r#"
    format = 1
    name = "plain"
    define = { "word(n)" = "u64(&heap + 8 * n)", header = "u32(object - 8)" }
    collector = { start = "collect", reclaim = "release_spaces", counter = "word(9)" }
    pointers = { width = 4, tag_mask = 1, tag = 1, shift = 2, base = "word(0)" }
    type = [
        { name = "Node", id = 2, size = 24 },
        { name = "Vector", id = 3, size = "8 + align(4 * u32(object - 4), 8)" },
    ]
    [[space]]
    name = "nursery"
    start = "word(1)"
    top = "word(2)"
    end = "word(3)"
    condemned = true
    [[space]]
    name = "old"
    generation = 1
    first = "word(7)"
    next = "u64(item + 40)"
    start = "u64(item)"
    top = "u64(item + 8)"
    end = "u64(item + 16)"
    condemned = "u8(item + 32)"
    [objects]
    header_before = 8
    type = "header >> 1 & 0x7f"
    forwarded = "header & 1"
    forwardee = "word(0) + (u32(object) - 1) * 4"
"#;

#[track_caller]
fn assert_followed(vm: &mut Subject, description: &str) {
    let mut server = attach(vm, description).unwrap();
    let handles = hold(&mut server, &vm.addresses_in("v"));
    vm.run("minor(); v[1] = nil; gc()");
    assert_eq!(whereabouts(&mut server, &handles), vm.addresses_in("v"));
}

#[test]
fn a_vm_without_dwarf_is_told_so_and_can_be_described_by_offsets() {
    let mut vm = generational_with(&["-g0"]).start(&["v = nodes(3)"]);
    let error = attach(&vm, text_of(&generational())).err().unwrap();
    assert!(error.message.contains("it has no DWARF"), "{error:?}");
    assert_followed(&mut vm, BY_OFFSETS);
}

#[test]
fn a_stripped_vm_can_be_described_by_addresses() {
    let (built, folder) = (generational().executable, tempdir().unwrap());
    let stripped = folder.path().join("stripped");
    output_of(Command::new("strip").arg("-o").arg(&stripped).arg(&built));
    let symbols = output_of(Command::new("nm").arg(&built));
    let place = |name: &str| {
        let line = symbols.lines().find(|line| line.ends_with(&format!(" {name}"))).unwrap();
        format!("bias + 0x{}", &line[..16])
    };
    let description = BY_OFFSETS
        .replace("&heap", &place("heap"))
        .replace("release_spaces", &place("release_spaces"))
        .replace(r#"start = "collect""#, r#"analyzing = "word(8) == 1", reclaiming = "word(8) == 2""#);
    assert_followed(&mut Subject::ready(Command::new(stripped).arg("v = nodes(3)")), &description);
}

#[test]
fn a_vm_can_be_in_a_library() {
    let (library, folder) = (generational_with(&["-shared", "-fPIC"]), tempdir().unwrap());
    let launcher = folder.path().join("launcher");
    output_of(Command::new("cc").arg("-o").arg(&launcher).arg(&library.executable));
    let mut vm = Subject::ready(Command::new(launcher).arg("v = nodes(3)"));
    let with_module = |name: &str| format!("module = {name:?}\n{}", text_of(&library));
    assert!(attach(&vm, with_module("generatoinal")).err().unwrap().message.contains("did you mean generational?"));
    assert_followed(&mut vm, &with_module("generational"));
}

#[test]
fn a_reclaim_stop_that_is_never_reached_loses_handles_and_gives_no_wrong_address() {
    let mut vm = generational().start(&["v = nodes(3)"]);
    let mut server = attach(&vm, text_of(&generational()).replace("\"release_spaces\"", "\"heap_create\"")).unwrap();
    let handles = hold(&mut server, &vm.addresses_in("v"));
    vm.run("minor()");
    assert_eq!(server.call("ref.get", json!({ "handles": handles }))["refs"][0]["status"], "lost");
}

#[test]
fn each_step_of_the_guide_does_what_it_says() {
    let guide = fs::read_to_string(tospace_testkit::repo("docs/describing-a-vm.md")).unwrap();
    let blocks_of =
        |text: &str| Vec::from_iter(text.split("```toml\n").skip(1).map(|it| it[..it.find("```").unwrap()].to_owned()));
    let (steps, others) = guide.split_once("## Cells with no header").unwrap();
    let (blocks, headerless) = (blocks_of(steps), text_of(&lisp()));
    blocks_of(others)
        .iter()
        .flat_map(|block| block.split("\n\n"))
        .for_each(|it| assert!(headerless.contains(it), "{it}"));
    let mut vm = generational().start(&["p = pair(1, node(7, nil, nil))"]);
    let after = |vm: &Subject, count: usize| attach(vm, blocks[..count].concat()).unwrap();

    assert_eq!(census(&mut after(&vm, 1)), sorted(vm.ask("count()").split(' ')));
    let mistake = attach(&vm, blocks[0].replace("nursery.top", "nursery.tops")).err().unwrap().message;
    assert!(guide.contains(mistake.split_once(".toml").unwrap().1), "{mistake}");

    let mut server = after(&vm, 3);
    let handles = hold(&mut server, &[vm.address_of("p")]);
    vm.run("minor(); gc()");
    assert_eq!(whereabouts(&mut server, &handles), [vm.address_of("p")]);
    drop(server);

    let path = after(&vm, 4).call("heap.pathToRoot", json!({ "address": vm.ask("address(p.tail)") }));
    assert_eq!(json!([path["root"]["name"], path["path"][0]["field"]]), json!(["p", "tail"]));

    vm.run(r#"bug("missing-barrier"); p.head = pair(1, 2)"#);
    assert_eq!(after(&vm, blocks.len()).call("heap.verify", json!({}))["findings"][0]["kind"], "missing-barrier");
}

#[test]
fn with_no_phase_variable_a_collection_is_opaque_and_handles_still_follow() {
    let mut vm = semispace().start(&["--debug", "v = nodes(3)"]);
    let text = text_of(&semispace());
    let lines = text.split_inclusive('\n').filter(|line| !line.contains("HEAP.phase"));
    let (mut server, vector) = (attach(&vm, lines.collect::<String>()).unwrap(), vm.address_of("v"));
    let handles = hold(&mut server, &vm.addresses_in("v"));
    vm.ask("v[0] = nil; slow_gc()");
    server.call("target.pause", json!({}));
    assert_eq!(server.call("heap.state", json!({}))["phase"], "analyzing");
    assert_eq!(crate::status(&mut server, vector)["object"], "unknown");
    server.call("target.resume", json!({}));
    vm.run("");
    assert_eq!(whereabouts(&mut server, &handles), vm.addresses_in("v"));
}

/// Each half of the semispace is emptied in turn, whatever the description says.
#[test]
fn a_handle_is_never_live_in_a_space_that_was_vacated() {
    let (vm, condemned) = (semispace(), "condemned = \"HEAP.from == i\"");
    let mut subject = vm.start(&["p = pair(1, 2)"]);
    let mut server = attach(&subject, text_of(&vm).replace(condemned, "")).unwrap();
    let refusal = server.refused("ref.make", json!({ "addresses": [hex(subject.address_of("p"))] }));
    assert!(refusal.message.contains("give it `condemned`"), "{refusal:?}");
    drop(server);

    let mut server = attach(&subject, text_of(&vm).replace(condemned, "condemned = false")).unwrap();
    let handles = hold(&mut server, &[subject.address_of("p")]);
    subject.run("gc()");
    let held = server.call("ref.get", json!({ "handles": handles }))["refs"][0].take();
    assert_eq!(held["status"], "lost", "{held}");
    assert!(held["reason"].as_str().unwrap().contains("does not call `condemned`"), "{held}");
}

/// With no `born_whole`, any missing header could be that of a new object, but here every thread waits for input.
#[test]
fn a_smashed_header_is_damage_while_no_thread_can_be_allocating() {
    for index in [10, 98] {
        let vm = semispace();
        let mut subject = vm.start(&["v = nodes(100); gc()"]);
        let node = subject.addresses_in("v")[index];
        let memory = fs::File::options().write(true).open(format!("/proc/{}/mem", subject.pid())).unwrap();
        memory.write_all_at(&0x4242u64.to_le_bytes(), node).unwrap();
        let mut server = attach(&subject, text_of(&vm).replace("born_whole = true", "")).unwrap();
        let found = server.call("heap.verify", json!({}))["findings"].take();
        assert_eq!(json!([found[0]["kind"], found[0]["holder"]]), json!(["bad-header", hex(node)]), "{found}");
    }
}
