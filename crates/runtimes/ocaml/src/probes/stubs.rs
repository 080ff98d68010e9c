//! A program's C stubs, and which of their calls are probed.

use std::ops::Range;

use tospace_heap::HeapError;
use tospace_symbols::Module;
use tospace_target::Address;

use super::callees;
use crate::program::Program;

/// So many of a stub's first calls are probed.
const FIRST_CALLS: u64 = 50;
/// And later so many at a time.
const LATER_CALLS: u64 = 2;

/// The stubs of the libraries that come with OCaml are in most programs, and well tried. Probing them as long as the
/// program's own would be most of the cost of a check, so only so many of their calls are probed, and no later ones.
const SHIPPED_CALLS: u64 = 4;
#[rustfmt::skip]
const SHIPPED: [&str; 11] = [
    "unix_", "caml_unix_", "caml_thread_", "caml_mutex_", "caml_condition_", "re_string_match", "re_partial_match",
    "re_search_forward", "re_search_backward", "re_replacement_text", "caml_wait_signal",
];
/// In words: a minor heap of the usual size.
const TICK: u64 = 256 << 10;

/// Functions from the first files of the runtime's archive, which is linked after the stubs.
const RUNTIME_ANCHORS: [&str; 10] = [
    "caml_init_frame_descriptors",
    "caml_install_signal_handler",
    "caml_startup_aux",
    "caml_startup_common",
    "caml_raise",
    "caml_garbage_collection",
    "caml_register_global_root",
    "caml_add_float",
    "caml_alloc",
    "caml_modify",
];

#[derive(Default)]
struct Stub {
    address: Address,
    /// Its name, and its calls so far.
    counts: tospace_protocol::Stub,
    /// Calls to be probed before it rests.
    allowance: u64,
    /// Nothing counts the calls of a stub that rests, so it rests while the program allocates so many [`TICK`]s.
    rest: u64,
    wakes_at: u64,
}

#[derive(Default)]
pub struct Stubs {
    /// In address order.
    stubs: Vec<Stub>,
    runtime_start: Address,
    clock: u64,
    every_call: bool,
    /// Where the plugins whose stubs are known start.
    plugins: Vec<Address>,
}

impl Stubs {
    /// Finds every function outside the runtime that OCaml code calls.
    pub fn find(program: &Program, every_call: bool) -> Result<Self, HeapError> {
        let anchors = RUNTIME_ANCHORS.into_iter().filter_map(|name| program.find(name));
        let mut found = Self { runtime_start: anchors.min().unwrap_or_default(), every_call, ..Self::default() };
        found.add(program, &program.module, &program.image()?.code);
        found.add_plugins(program);
        Ok(found)
    }

    /// Adds the stubs of the plugins that have been loaded since the last time.
    pub fn add_plugins(&mut self, program: &Program) {
        if program.find("caml_natdynlink_run").is_none() {
            return;
        }
        program.modules.refresh();
        for module in program.modules.all() {
            if !self.plugins.contains(&module.range().start) && module.exported("caml_plugin_header").is_some() {
                self.plugins.push(module.range().start);
                self.add(program, &module, &callees::plugin_code(&module));
            }
        }
    }

    fn add(&mut self, program: &Program, module: &Module, code: &[Range<Address>]) {
        for address in callees::find(program, module, code) {
            let Err(index) = self.stubs.binary_search_by_key(&address, |stub| stub.address) else { continue };
            if self.is_primitive(program, address) {
                continue;
            }
            let name = program.name_at(address).unwrap_or_else(|| address.to_string());
            let shipped = SHIPPED.iter().any(|start| name.starts_with(start));
            let (allowance, wakes_at) = match shipped {
                _ if self.every_call => (u64::MAX, 0),
                true => (SHIPPED_CALLS, u64::MAX),
                false => (FIRST_CALLS, 0),
            };
            let counts = tospace_protocol::Stub { name, shipped, calls: 0, probed: 0 };
            self.stubs.insert(index, Stub { address, counts, allowance, rest: 0, wakes_at });
        }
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

    pub fn counts(&self) -> Vec<tospace_protocol::Stub> {
        self.stubs.iter().map(|stub| stub.counts.clone()).collect()
    }

    /// Gives the number of this call among the stub's probed ones, from 1.
    pub fn count_call(&mut self, address: Address, is_probed: bool) -> u64 {
        let Some(stub) = self.stubs.iter_mut().find(|stub| stub.address == address) else { return 0 };
        stub.counts.calls += 1;
        stub.counts.probed += u64::from(is_probed);
        stub.allowance = stub.allowance.saturating_sub(1);
        if stub.allowance == 0 {
            stub.rest += stub.rest / 2 + 1;
            stub.wakes_at = stub.wakes_at.max(self.clock + stub.rest * TICK);
        }
        stub.counts.probed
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
        let stub = Stub { address, allowance: FIRST_CALLS, ..Stub::default() };
        let mut stubs = Stubs { stubs: vec![stub], ..Stubs::default() };
        let mut probed = Vec::new();
        for collection in 0..100 {
            while stubs.is_armed(address) {
                stubs.count_call(address, true);
                probed.push(collection);
            }
            stubs.tick(TICK);
        }
        assert_eq!(probed.iter().filter(|&&collection| collection == 0).count() as u64, FIRST_CALLS);
        probed.dedup();
        assert_eq!(probed, [0, 1, 3, 7, 14, 25, 42, 68]);
    }
}
