//! Names and members as the C++ and Rust compilers describe them.

use std::process::Command;

use tospace_testkit::{Server, Subject, address, built, cc, json, output_of, repo, unhex};

use crate::descriptions::attach;
use crate::fields;

/// The heap is one cell. `[descriptors]` comes last, so that a test can add the expressions that it wants evaluated.
const DESCRIPTION: &str = r#"
    format = 1
    name = "layouts"
    define = { heap = "vm::Heap::instance" }
    collector = { start = "Heap::collect", completed = 0 }
    space = { name = "arena", start = "arena", top = "arena + length(arena)", end = "arena + 48" }
    pointers = { type = "Cell" }
    objects = { forwarded = false, forwardee = 0, size = 48 }
    type = { name = "Cell", struct = "Cell" }
    [descriptors]
"#;

fn assert_values(program: &Subject, description: &str, cases: &[(&str, i64)]) -> Server {
    let keys: String = cases.iter().map(|(expression, _)| format!("'{expression}' = '{expression}'\n")).collect();
    let mut server = attach(program, format!("{description}{keys}")).unwrap();
    let values = server.call("heap.state", json!({}))["descriptors"].take();
    for &(expression, expected) in cases {
        assert_eq!(address(&values[expression]) as i64, expected, "{expression}");
    }
    server
}

#[test]
fn members_of_every_form_are_found_in_dwarf_4_and_5() {
    let cases = [
        ("heap.inherited", 11),
        ("heap->second", 12),
        ("(*heap).count", 13),
        ("heap.colour == Colour::White", 1),
        ("Colour::White + Colour::Black", 1),
        ("heap.small", -14),
        ("heap.grid[2][1]", 15),
        ("length(heap.grid) * 10 + length(heap.grid[0])", 34),
        ("heap.items[1]", 16),
        ("young::top", 17),
        ("vm::old::top", 18),
        ("hidden", 19),
        ("Heap::kPage", 4096),
        ("heap.cell.next.tag", 5),
        ("(arena as Cell).rest[3].size", -21),
        ("sizeof(struct Cell)", 16),
        ("mine", 20),
    ];
    for version in ["-gdwarf-4", "-gdwarf-5"] {
        let mut program = Subject::spawn(&mut Command::new(cc("test-vms/layouts/layouts.cc", &[version, "-lstdc++"])));
        let arena = unhex(&program.line()["ready ".len()..]);
        let mut server = assert_values(&program, DESCRIPTION, &cases);
        let (next, last) = (format!("next={arena:#x}"), format!("[3]={arena:#x}"));
        assert_eq!(fields(&mut server, arena), [&next, "[0]=null", "[1]=null", "[2]=null", &last]);
        let error = attach(&program, format!("{DESCRIPTION}it = 'top'")).err().unwrap();
        assert!(error.message.contains("vm::old::top, vm::young::top"), "{error:?}");
    }
}

#[test]
fn rusts_wrappers_and_containers_are_looked_through() {
    let source = [repo("test-vms/layouts/src/main.rs")];
    let folder = built(&source, "layouts", |out| {
        output_of(Command::new("rustc").args(["-g", "--edition=2024", "-o"]).arg(out.join("layouts")).args(&source));
    });
    let description = r#"
        format = 1
        name = "layouts"
        collector = { start = "main::main", completed = 0 }
        space = { name = "none", start = "&ONCE", top = "&ONCE", end = "&ONCE + 8" }
        objects = { forwarded = false, forwardee = 0, size = 8 }
        type = { name = "none" }
        [descriptors]
    "#;
    let cases = [
        ("ONCE.value.spaces.len", 2),
        ("ONCE.value.spaces[1].top", 2),
        ("ONCE.value.spaces[1].next.top", 3),
        ("LOCKED.data.words[1]", 5),
        ("LOCKED.data.pair.1", -7),
        ("LOCKED.data.phase == Phase::Copying", 1),
        ("*SHARED", 8),
    ];
    assert_values(&Subject::ready(&mut Command::new(folder.join("layouts"))), description, &cases);
}
