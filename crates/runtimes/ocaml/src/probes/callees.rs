//! The C functions that the OCaml code of a module calls, found in its machine code.

use std::ops::Range;

use rustc_hash::FxHashMap;
use tospace_symbols::Module;
use tospace_target::{Address, is_glibc};

use crate::layout::amd64::{Code, Operand};
use crate::program::Program;

const LINKAGE_TABLES: [&str; 3] = [".plt", ".plt.sec", ".plt.got"];

/// The code of a plugin's OCaml modules. A stripped one still exports these symbols.
pub fn plugin_code(plugin: &Module) -> Vec<Range<Address>> {
    let range = |name: &str, start| {
        Some(start..plugin.symbol(&format!("{}code_end", name.strip_suffix("code_begin")?))?.address)
    };
    plugin.symbols().filter_map(|symbol| range(symbol.name, symbol.address)).collect()
}

/// Every function that `code` of `module` calls and that is not OCaml's, the runtime's among them. In address order.
pub fn find(program: &Program, module: &Module, code: &[Range<Address>]) -> Vec<Address> {
    let Some(text) = module.section(".text") else { return Vec::new() };
    let (all, gates) = (Code { start: text.address, bytes: text.data }, ["caml_c_call", "caml_c_call_stack_args"]);
    let gates = gates.map(|name| program.find(name));
    let tables: Vec<_> = LINKAGE_TABLES.into_iter().filter_map(|name| module.section(name)).collect();
    let tables: Vec<_> = tables.iter().map(|it| Code { start: it.address, bytes: it.data }).collect();
    let mut linked = FxHashMap::default();
    let mut resolve = |callee: Address| match tables
        .iter()
        .find(|table| callee - table.start < table.bytes.len() as u64)
    {
        Some(table) => *linked.entry(callee).or_insert_with(|| definition(program, module, table.jump_slot(callee)?)),
        None => Some(callee),
    };
    let ocaml = code.iter().map(|range| range.start).min().zip(code.iter().map(|range| range.end).max());
    let ocaml = ocaml.map(|(start, end)| start..end).unwrap_or_default();
    let (mut allocating, mut direct) = (Vec::new(), Vec::new());
    for (site, callee) in code.iter().flat_map(|range| all.calls_in(range)) {
        if ocaml.contains(&callee) || !module.range().contains(&callee) {
            continue;
        }
        match resolve(callee) {
            gate @ Some(_) if gates.contains(&gate) => {
                let loaded = all.loaded_before(site).and_then(|operand| match operand {
                    Operand::Direct(address) => Some(address),
                    Operand::Indirect(slot) => program.memory().pointer(slot).ok(),
                });
                allocating.extend(loaded.and_then(&mut resolve));
            }
            callee => direct.extend(callee),
        }
    }
    direct.sort_unstable();
    direct.dedup();
    // Some of those bytes only looked like calls, so a `noalloc` stub must also be a function by its symbol.
    direct.retain(|&callee| is_function(program, callee) && !program.is_ocaml_code(callee));
    let mut callees = [allocating, direct].concat();
    callees.sort_unstable();
    callees.dedup();
    // The C library's own functions, such as `sin`, know nothing of values.
    let is_standard = |name: &str| is_glibc(name) || name.starts_with("libm.so") || name.starts_with("libm-2.");
    callees.retain(|&callee| program.modules.at(callee).is_some_and(|module| !is_standard(module.name())));
    callees
}

fn is_function(program: &Program, address: Address) -> bool {
    program.modules.at(address).is_some_and(|module| {
        let is_code = module.section(".text").is_some_and(|text| address - text.address < text.size);
        is_code && module.symbol_at(address).is_some_and(|symbol| symbol.address == address && symbol.size > 0)
    })
}

/// The function that a slot of the global offset table leads to, or will once it is bound.
fn definition(program: &Program, module: &Module, slot: Address) -> Option<Address> {
    let bound = program.memory().pointer(slot).ok()?;
    if !module.range().contains(&bound) {
        return Some(bound);
    }
    let (name, own) = module.import_at(slot)?;
    // The loader maps each library below the last, and searches them in that order.
    let exported = || program.modules.all().iter().rev().find_map(|it| Some(it.exported(name)?.address));
    own.or_else(exported)
}
