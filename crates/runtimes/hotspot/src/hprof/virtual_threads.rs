//! What the frames of virtual threads hold. They lie in stack chunks, but an HPROF instance has only its declared
//! fields, so the references in them are written as roots of a thread, as the JVM's own dump does.

use tospace_heap::{Decoder, HeapView, Object, TypeId};
use tospace_protocol::{Address, Root};

use crate::Result;
use crate::roots::{ThreadRoots, kind};
use crate::view::View;
use crate::view::chunks::Chunk;
use crate::view::decoder::CellDecoder;

/// None if the JVM has not loaded the class.
pub fn type_id(view: &View) -> Result<Option<TypeId>> {
    let boot = view.loaders()?.all.iter().filter(|loader| loader.object.is_none());
    let mut classes = boot.flat_map(|loader| &loader.klasses).filter_map(|&klass| view.class_at(klass));
    Ok(classes.find(|class| &*class.name == "java.lang.VirtualThread").map(|class| class.id))
}

/// For each of `threads` that has frames in the heap.
pub fn roots(view: &View, threads: &[Address]) -> Result<Vec<ThreadRoots>> {
    let (java, mut decoder, mut found) = (view.java(), CellDecoder::new(view), Vec::new());
    let root = |kind: &str, address| (None, Root { kind: kind.into(), address, ..Root::default() });
    for &thread in threads {
        let (mut roots, mut scopes) = (vec![root(kind::THREAD, thread)], Vec::new());
        for chunk in view.chunks_of(&java, thread) {
            let head = decoder.head_at(chunk.address);
            scopes.extend(Chunk::new(view, &chunk, &head)?.frames().unwrap_or_default().scopes);
            roots
                .extend(held_by_frames(view, &mut decoder, &chunk, &head)?.into_iter().map(|it| root(kind::STACK, it)));
        }
        if roots.len() > 1 {
            found.push(ThreadRoots { object: Some(thread), scopes, roots, handle_chains: Vec::new() });
        }
    }
    Ok(found)
}

fn held_by_frames(view: &View, decoder: &mut CellDecoder, chunk: &Object, head: &[u8]) -> Result<Vec<Address>> {
    let (mut slots, mut held) = (Vec::new(), Vec::new());
    decoder.slots(chunk, head, &mut slots)?;
    decoder.implicit_references(chunk, head, &mut held)?;
    let (fields_end, pointers) = (view.heap.classes.by_id(chunk.type_id).size, view.shape().pointers);
    // In the frames, each run is one slot.
    for slot in slots.iter().filter(|slot| slot.offset >= fields_end) {
        held.extend(
            view.heap.classes.decode(view.heap.vm.memory().uint(chunk.address + slot.offset, pointers.width.into())?),
        );
    }
    Ok(held)
}
