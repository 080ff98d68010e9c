//! `heap.holders`: the heap's answer, joined with what is known of threads, modules and malloc.

use std::ops::Range;

use rustc_hash::FxHashMap;
use tospace_heap::{Needle, mapping_name};
use tospace_job::Job;
use tospace_protocol::*;
use tospace_symbols::{ManagedFrames, Modules, Stack, unwind};
use tospace_target::{Mapping, Registers, Target, Thread};

use crate::attachment::TargetState;
use crate::capture::Work;
use crate::pause::Pause;
use crate::request::Request;

pub fn holders(request: &Request, AddressParams { address, gc }: AddressParams) -> Result<At<Holders>, Error> {
    if address.is_null() {
        return Err(super::invalid_params("every empty word holds 0x0: give the address of an object"));
    }
    request.with_capture(gc, Work::Damage, |pause| {
        let threads = pause.snapshot.threads();
        let unlisted = |error| Error::new(ErrorKind::Io, format!("cannot list the target's mappings: {error}"));
        let mappings = pause.snapshot.mappings().map_err(unlisted)?;
        let native = Native::new(pause, &mappings);
        let needle = &Needle::new(address, object_around(request, pause, address)?, pause.view.shape().pointers);
        let mut found = tospace_heap::holders(&*pause.view, &pause.starts, needle, &native.ranges(), &request.job)?;
        native.name(&mut found.holders, &request.job)?;
        found.holders.extend(threads.iter().flat_map(|thread| registers(thread, needle, address)));
        found.holders.sort_by_key(|holder| (holder.points_to.is_some(), holder.kind));
        Ok(found)
    })
}

/// The object that lies around an address, or that did before it moved or died. One that begins there comes first.
fn object_around(request: &Request, pause: &Pause, address: Address) -> Result<Option<Range<Address>>, Error> {
    let (view, starts) = (&*pause.view, &pause.starts);
    let status_of = |address| {
        let statuses = tospace_heap::status_at(view, starts, &*pause.snapshot, &[address], &request.job);
        statuses.map(|mut it| it.statuses.swap_remove(0))
    };
    let now = status_of(address)?;
    let copy_size = now
        .stale_forwarding_to
        .map(status_of)
        .transpose()?
        .and_then(|copy| copy.size.filter(|_| copy.offset == Some(0)));
    let was = super::refs::former_occupants(request, pause, &[address])?.remove(&address);
    let objects = [
        copy_size.map(|size| (address - now.stale_offset.unwrap_or(0), size)),
        now.origin.zip(now.size),
        was.map(|(was, size)| (address - was.offset.unwrap_or(0), size)),
    ];
    let best = objects.into_iter().flatten().max_by_key(|&(origin, size)| (origin == address).then_some(size));
    Ok(best.map(|(origin, size)| origin..origin + size.saturating_sub(view.shape().header_before).max(1)))
}

fn registers<'a>(thread: &'a Thread, needle: &'a Needle, address: Address) -> impl Iterator<Item = Holder> + 'a {
    thread.registers.general.iter().zip(Registers::NAMES).filter_map(move |(&value, name)| {
        let points_to = Some(needle.target_of(value)?).filter(|&target| target != address);
        let (name, thread) = (name.into(), Some(thread.id.0));
        Some(Holder { kind: HolderKind::Register, points_to, name, thread, ..Holder::default() })
    })
}

/// The memory outside the heap.
struct Native<'a> {
    modules: &'a Modules,
    managed: Option<&'a dyn ManagedFrames>,
    mappings: &'a [Mapping],
    /// By the start of a mapping that is a stack, the thread whose it is.
    stacks: FxHashMap<Address, &'a Thread>,
}

impl<'a> Native<'a> {
    fn new(state: &'a TargetState, mappings: &'a [Mapping]) -> Self {
        // A thread may also run on a block from malloc, whose neighbours are no part of any stack.
        let own_stack = |thread: &'a Thread| {
            let (below, rest) = mappings.split_at(mappings.partition_point(|it| it.range.end <= thread.registers.sp()));
            let stack = rest.first().filter(|it| it.range.start <= thread.registers.sp())?;
            let guarded = below.last().is_some_and(|guard| !guard.readable && guard.range.end == stack.range.start);
            (guarded || stack.label.as_deref() == Some("[stack]")).then_some((stack.range.start, thread))
        };
        let stacks = state.snapshot.threads().iter().filter_map(own_stack).collect();
        Self { modules: &state.modules, managed: state.frames(), mappings, stacks }
    }

    /// Where a program can keep an address. What lies below a stack pointer is left over from calls that have ended.
    fn ranges(&self) -> Vec<Range<Address>> {
        let writable = self.mappings.iter().filter(|mapping| mapping.readable && mapping.writable);
        let in_use = |mapping: &Mapping| {
            let thread = self.stacks.get(&mapping.range.start);
            let floor = thread.map_or(Address::NULL, |thread| thread.registers.sp() - Registers::RED_ZONE);
            self.modules.target().populated(mapping).into_iter().map(move |part| part.start.max(floor)..part.end)
        };
        writable.flat_map(in_use).filter(|range| !range.is_empty()).collect()
    }

    /// Says what each word that has no name yet belongs to.
    fn name(&self, holders: &mut [Holder], job: &Job) -> Result<(), Error> {
        let modules = self.modules;
        let (mut unwound, mut rest) = (FxHashMap::default(), Vec::new());
        for holder in holders.iter_mut().filter(|holder| holder.name.is_empty()) {
            let slot = holder.slot.unwrap_or_default();
            let Some(mapping) = Mapping::holding(self.mappings, slot) else { continue };
            holder.name = mapping_name(mapping).to_string();
            if let Some(thread) = self.stacks.get(&mapping.range.start) {
                let stack = unwound.entry(thread.id).or_insert_with(|| unwind(modules, thread, self.managed));
                (holder.kind, holder.thread) = (HolderKind::Stack, Some(thread.id.0));
                holder.name = self.function_at(stack, slot).unwrap_or_else(|| "(no known frame)".into());
            } else {
                rest.push((slot, holder));
            }
        }
        let (slots, rest): (Vec<_>, Vec<_>) = rest.into_iter().unzip();
        for (holder, location) in rest.into_iter().zip(tospace_native::locate(modules, &[], &slots, job)?.found) {
            let Some(NativeLocation { kind, name, start, offset, size, free, .. }) = location else { continue };
            match kind {
                NativeKind::Malloc if free == Some(false) => {
                    (holder.kind, holder.holder) = (HolderKind::Malloc, Some(start));
                    holder.name = format!("offset {offset} of {size} bytes");
                }
                NativeKind::Symbol | NativeKind::Module => {
                    let name = name.unwrap_or_default();
                    holder.kind = HolderKind::Global;
                    holder.name = if offset == 0 { name } else { format!("{name}+{offset:#x}") };
                }
                NativeKind::Malloc | NativeKind::Stack | NativeKind::Handle => {}
            }
        }
        Ok(())
    }

    fn function_at(&self, stack: &Stack, slot: Address) -> Option<String> {
        let frame = stack.frames.iter().find(|frame| frame.cfa.is_some_and(|cfa| slot < cfa))?;
        let alone = Stack { frames: vec![frame.clone()], complete: true };
        // The frame belongs to the outermost of the functions that were inlined into each other.
        let named = alone.describe(self.modules, self.managed)().frames.pop()?;
        Some(named.function.or(named.module).unwrap_or_else(|| frame.pc.to_string()))
    }
}
