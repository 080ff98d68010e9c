//! The roots by name.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use tospace_heap::{RootSet, Trace};
use tospace_protocol::Root;
use tospace_target::{Memory, Registers};

use crate::heap::reach::Heap;
use crate::heap::roots::{Origin, RootWord};
use crate::layout::rts::{WORD, static_ind, untag};
use crate::program::closures::Closures;
use crate::program::image::Image;

/// A CAF is a root if `reachable` has it: the pointer in any other may be stale.
pub fn list(heap: Heap, reachable: &Trace) -> RootSet {
    let (image, memory, marks) = (&*heap.program.image, heap.program.memory(), &reachable.marks);
    let is_uncertain = |address| reachable.uncertain.binary_search(&address).is_ok();
    let statics = std::iter::successors(marks.next(image.data.clone()), |&start| {
        (start + WORD < image.data.end).then(|| marks.next(start + WORD..image.data.end))?
    });
    let cafs =
        statics.filter(|&start| memory.pointer(start) == Ok(image.at("stg_IND_STATIC_info"))).filter_map(|caf| {
            let slot = caf + static_ind::INDIRECTEE;
            Some((
                RootWord { origin: Origin::Caf(caf), slot: Some(slot), target: untag(memory.u64(slot).ok()?) },
                is_uncertain(caf),
            ))
        });
    let (exact, scanned) =
        (heap.roots.exact.iter().map(|&it| (it, false)), heap.roots.scanned.iter().map(|&it| (it, true)));
    let (mut closures, mut names) = (Closures::new(heap.program), FxHashMap::default());
    let mut roots = Vec::new();
    for (RootWord { origin, slot, target }, conservative) in exact.chain(cafs).chain(scanned) {
        // A doubtful word that leads to what is surely alive would only take it from its owner.
        if conservative && !is_uncertain(target) || !heap.blocks.range.contains(&target) && closures.is_static(target) {
            continue;
        }
        let has_ended = |id| {
            heap.roots.threads.binary_search_by_key(&id, |it| it.id).is_ok_and(|at| heap.roots.threads[at].has_ended)
        };
        let weak = origin == Origin::Spark || matches!(origin, Origin::Thread(id) if has_ended(id));
        let (kind, name, thread) = names.entry(origin).or_insert_with(|| describe(image, memory, origin)).clone();
        roots.push(Root { kind, name, address: target, slot, thread, conservative, weak });
    }
    // A CAF that is kept on a list may be reached too.
    let mut seen = rustc_hash::FxHashSet::default();
    roots.retain(|root| &*root.kind != "static" || seen.insert(root.slot));
    RootSet { roots, completeness: heap.roots.completeness().and(reachable.completeness.clone()) }
}

fn describe(image: &Image, memory: &dyn Memory, origin: Origin) -> (Arc<str>, Arc<str>, Option<u32>) {
    let (kind, name, thread) = match origin {
        Origin::Thread(id) => ("thread", format!("thread \"{id}\""), None),
        Origin::Stack(id, None) => ("stack", format!("thread \"{id}\""), None),
        Origin::Stack(id, Some(code)) => ("stack", format!("thread \"{id}\", {}", image.code_with_line(code)), None),
        Origin::StablePointer(index) => ("stable-pointer", index.to_string(), None),
        Origin::WeakPointer => ("runtime", "list of weak pointers".into(), None),
        Origin::StaticKey => ("runtime", "weak pointer with a static key".into(), None),
        Origin::Caf(caf) => {
            let code = memory.pointer(caf + static_ind::SAVED_INFO).ok().filter(|code| image.text.contains(code));
            let place = || code.map_or_else(|| image.unbiased(caf).to_string(), |code| image.code_with_line(code));
            ("static", image.name_at(caf).unwrap_or_else(|| format!("CAF {}", place())), None)
        }
        Origin::Message => ("runtime", "message to a capability".into(), None),
        Origin::Spark => ("runtime", "spark".into(), None),
        Origin::Register(thread, index) => ("register", Registers::NAMES[index].into(), Some(thread.0)),
        Origin::NativeStack(thread) => ("stack", format!("thread {thread} of the kernel"), Some(thread.0)),
        Origin::NewClosure(thread) => ("nursery", "closure under construction".into(), Some(thread.0)),
    };
    (kind.into(), name.into(), thread)
}
