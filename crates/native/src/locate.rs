//! What an address outside the managed heap belongs to.

use tospace_job::{Interrupted, Job};
use tospace_protocol::{NativeKind, NativeLocation};
use tospace_symbols::{Modules, demangle};
use tospace_target::{Address, Mapping, Thread, holding};

use crate::census::stacks::Stacks;
use crate::malloc::{Blocks, Keep, Malloc};
use crate::{Span, length};

/// For each address, the stack, symbol, malloc block or module around it.
pub struct Locations {
    pub found: Vec<Option<NativeLocation>>,
    /// Why an address that has none may still be in a malloc block.
    pub reasons: Vec<String>,
}

/// `threads` are stopped. If any address is in writable memory, and in no stack or symbol, it costs a walk of malloc's
/// heaps.
pub fn locate(
    modules: &Modules,
    threads: &[Thread],
    addresses: &[Address],
    job: &Job,
) -> Result<Locations, Interrupted> {
    let target = modules.target();
    let mappings = target.mappings().unwrap_or_default();
    if addresses.iter().all(|&address| Mapping::holding(&mappings, address).is_none()) {
        return Ok(Locations { found: vec![None; addresses.len()], reasons: Vec::new() });
    }
    modules.refresh();
    let malloc = Malloc::find(modules, &mappings);
    let stacks = Stacks::find(modules, &mappings, &malloc).labels;
    let in_stack = |address: Address| {
        let stack = &holding(&stacks, address, |stack| &stack.range)?.range;
        let thread = threads.iter().find(|it| stack.contains(&it.registers.sp()));
        let thread = thread.or_else(|| threads.iter().find(|it| stack.contains(&it.registers.thread_pointer)));
        let name = thread.and_then(|thread| target.thread_name(thread.id));
        Some(NativeLocation { thread: thread.map(|it| it.id.0), name, ..location(NativeKind::Stack, stack, address) })
    };
    let in_symbol = |address: Address| {
        let module = modules.at(address)?;
        let symbol = module.symbol_at(address)?;
        let place = location(NativeKind::Symbol, &(symbol.address..symbol.address + symbol.size), address);
        Some(NativeLocation { name: Some(demangle(symbol.name)), ..place })
    };
    let mut found: Vec<_> = addresses.iter().map(|&address| in_stack(address).or_else(|| in_symbol(address))).collect();

    let is_data =
        |address: &Address| Mapping::holding(&mappings, *address).is_some_and(|it| it.writable || !it.readable);
    let rest = addresses.iter().zip(&found).filter(|(address, found)| found.is_none() && is_data(address));
    let mut rest: Vec<_> = rest.map(|(&address, _)| address).collect();
    rest.sort_unstable();
    let blocks =
        if rest.is_empty() { Blocks::default() } else { malloc.blocks(modules, &mappings, Keep::Near(rest), job)? };
    let in_block = |address: Address| {
        let block = blocks.at(address)?;
        let place = location(NativeKind::Malloc, &block.range, address);
        Some(NativeLocation { name: Some(blocks.allocator.clone()), free: Some(block.is_free), ..place })
    };
    let in_module = |address: Address| {
        let module = modules.at(address)?;
        Some(NativeLocation {
            name: Some(module.name().into()),
            ..location(NativeKind::Module, &module.range(), address)
        })
    };
    for (found, &address) in found.iter_mut().zip(addresses).filter(|(found, _)| found.is_none()) {
        *found = in_block(address).or_else(|| in_module(address));
    }
    let any_unknown = found.iter().zip(addresses).any(|(found, address)| found.is_none() && is_data(address));
    Ok(Locations { reasons: if any_unknown { blocks.reasons } else { Vec::new() }, found })
}

fn location(kind: NativeKind, span: &Span, address: Address) -> NativeLocation {
    NativeLocation { kind, start: span.start, offset: address - span.start, size: length(span), ..Default::default() }
}
