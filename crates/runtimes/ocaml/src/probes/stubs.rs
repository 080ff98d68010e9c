//! A program's C stubs, and which of their calls are probed.

use tospace_heap::HeapError;
use tospace_target::Address;

use crate::layout::amd64::{Code, Operand};
use crate::program::Program;

/// So many of a stub's first calls are probed.
const FIRST_CALLS: u64 = 50;
/// And later so many at a time.
const LATER_CALLS: u64 = 2;

/// The stubs of the libraries that come with OCaml are in most programs, and well tried. Probing them as long as the
/// program's own would be most of the cost of a check, so only so many of their calls are probed, and no later ones.
const SHIPPED_CALLS: u64 = 4;
#[rustfmt::skip]
const SHIPPED: [&str; 10] = [
    "unix_", "caml_unix_", "caml_thread_", "caml_mutex_", "caml_condition_", "re_string_match", "re_partial_match",
    "re_search_forward", "re_search_backward", "re_replacement_text",
];
/// In words: a minor heap of the usual size.
const TICK: u64 = 256 << 10;

/// Functions from the first files of the runtime's archive, which is linked after the stubs.
const RUNTIME_ANCHORS: [&str; 8] = [
    "caml_startup_aux",
    "caml_startup_common",
    "caml_raise",
    "caml_garbage_collection",
    "caml_register_global_root",
    "caml_add_float",
    "caml_alloc",
    "caml_modify",
];

struct Stub {
    address: Address,
    calls: u64,
    /// Calls to be probed before it rests.
    allowance: u64,
    /// Nothing counts the calls of a stub that rests, so it rests while the program allocates so many [`TICK`]s.
    rest: u64,
    wakes_at: u64,
}

pub struct Stubs {
    /// In address order.
    stubs: Vec<Stub>,
    runtime_start: Address,
    clock: u64,
}

impl Stubs {
    /// Finds every function outside the runtime that OCaml code calls.
    pub fn find(program: &Program, every_call: bool) -> Result<Self, HeapError> {
        let anchors = RUNTIME_ANCHORS.into_iter().filter_map(|name| program.find(name));
        let mut found = Self { stubs: Vec::new(), runtime_start: anchors.min().unwrap_or_default(), clock: 0 };
        let (gates, image) = ([program.find("caml_c_call"), program.find("caml_c_call_stack_args")], program.image()?);
        let (Some(text), Some(first), Some(last)) =
            (program.module.section(".text"), image.code.first(), image.code.last())
        else {
            return Ok(found);
        };
        let (all, ocaml) = (Code { start: text.address, bytes: text.data }, first.start..last.end);
        let (mut allocating, mut direct) = (Vec::new(), Vec::new());
        for (site, callee) in image.code.iter().flat_map(|range| all.calls_in(range)) {
            if gates.contains(&Some(callee)) {
                allocating.extend(all.loaded_before(site).and_then(|operand| match operand {
                    Operand::Direct(address) => Some(address),
                    Operand::Indirect(slot) => program.memory().pointer(slot).ok(),
                }));
            } else if !ocaml.contains(&callee) && callee - text.address < text.size {
                direct.push(callee);
            }
        }
        // Some of those bytes only looked like calls, so a `noalloc` stub must also be a function by its symbol.
        direct.sort_unstable();
        direct.dedup();
        direct.retain(|&it| program.module.symbol_at(it).is_some_and(|symbol| symbol.address == it && symbol.size > 0));
        let mut addresses = [allocating, direct].concat();
        addresses.sort_unstable();
        addresses.dedup();
        addresses.retain(|&address| program.modules.at(address).is_some() && !found.is_primitive(program, address));
        let stub = |address| {
            let name = program.module.symbol_at(address).map_or("", |symbol| symbol.name);
            let (allowance, wakes_at) = match SHIPPED.iter().any(|start| name.starts_with(start)) {
                _ if every_call => (u64::MAX, 0),
                true => (SHIPPED_CALLS, u64::MAX),
                false => (FIRST_CALLS, 0),
            };
            Stub { address, calls: 0, allowance, rest: 0, wakes_at }
        };
        found.stubs = addresses.into_iter().map(stub).collect();
        Ok(found)
    }

    /// Stubs are often named `caml_…` too, so it takes both the name and the place.
    fn is_primitive(&self, program: &Program, address: Address) -> bool {
        address >= self.runtime_start
            && program.module.symbol_at(address).is_some_and(|it| it.name.starts_with("caml_"))
    }

    /// Whether code is the runtime's. Its local functions are told by their place, unless stubs lie among them.
    pub fn is_runtime(&self, program: &Program, address: Address) -> bool {
        let later = self.runtime_start..program.module.range().end;
        later.contains(&address)
            && (!self.stubs.iter().any(|stub| later.contains(&stub.address)) || self.is_primitive(program, address))
    }

    pub fn is_empty(&self) -> bool {
        self.stubs.is_empty()
    }

    pub fn all(&self) -> impl Iterator<Item = Address> {
        self.stubs.iter().map(|stub| stub.address)
    }

    pub fn armed(&self) -> impl Iterator<Item = Address> {
        self.stubs.iter().filter(|stub| stub.allowance > 0).map(|stub| stub.address)
    }

    pub fn is_armed(&self, address: Address) -> bool {
        self.armed().any(|armed| armed == address)
    }

    /// Gives the number of this call among the stub's probed ones, from 1.
    pub fn count_call(&mut self, address: Address) -> u64 {
        let Some(stub) = self.stubs.iter_mut().find(|stub| stub.address == address) else { return 0 };
        stub.calls += 1;
        stub.allowance = stub.allowance.saturating_sub(1);
        if stub.allowance == 0 {
            stub.rest += stub.rest / 2 + 1;
            stub.wakes_at = stub.wakes_at.max(self.clock + stub.rest * TICK);
        }
        stub.calls
    }

    /// The program has allocated so many words.
    pub fn tick(&mut self, words: u64) {
        self.clock += words;
        let woken = self.stubs.iter_mut().filter(|stub| stub.allowance == 0 && stub.wakes_at <= self.clock);
        woken.for_each(|stub| stub.allowance = LATER_CALLS);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stub_is_probed_at_first_and_then_ever_more_rarely() {
        let address = Address(0x1000);
        let stub = Stub { address, calls: 0, allowance: FIRST_CALLS, rest: 0, wakes_at: 0 };
        let mut stubs = Stubs { stubs: vec![stub], runtime_start: Address::NULL, clock: 0 };
        let mut probed = Vec::new();
        for collection in 0..100 {
            while stubs.is_armed(address) {
                stubs.count_call(address);
                probed.push(collection);
            }
            stubs.tick(TICK);
        }
        assert_eq!(probed.iter().filter(|&&collection| collection == 0).count() as u64, FIRST_CALLS);
        probed.dedup();
        assert_eq!(probed, [0, 1, 3, 7, 14, 25, 42, 68]);
    }
}
