//! Haskell's threads: what each waits for, and its frames.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use tospace_heap::{HeapError, Types};
use tospace_job::Job;
use tospace_protocol::{
    Backtrace, FIRST_VIRTUAL_THREAD, FrameObject, Lock, LockKind, ThreadDetail, ThreadInfo, ThreadState, Threads,
};
use tospace_target::Address;

use super::fields;
use crate::heap::reach::Heap;
use crate::heap::threads::Tso;
use crate::layout::info::{Kind, closure_type};
use crate::layout::rts::{BLOCKING_QUEUE_OWNER, MESSAGE_BLACK_HOLE, WORD, tso};
use crate::program::closures::Closures;

/// A deep recursion has millions.
const MOST_FRAMES: usize = 100_000;
const TEXT: usize = 80;

pub fn list(heap: Heap, detail: ThreadDetail, job: &Job) -> Result<Threads, HeapError> {
    let (mut closures, mut dump) = (Closures::new(heap.program), Threads::none(heap.roots.completeness()));
    let (mut stacks, mut distinct, mut described) = (Vec::new(), FxHashMap::default(), FxHashMap::default());
    let live = heap.roots.threads.iter().filter(|thread| !thread.has_ended && detail > ThreadDetail::Names);
    for thread in live {
        job.check()?;
        let carrier = heap.gc_state.mutators.iter().find(|it| it.haskell.is_some_and(|it| it.tso == thread.address));
        let mut info = ThreadInfo {
            id: FIRST_VIRTUAL_THREAD + (thread.id % u64::from(FIRST_VIRTUAL_THREAD)) as u32,
            name: format!("thread {}", thread.id),
            state: Some(match thread.why_blocked {
                tso::NOT_BLOCKED | tso::ON_C_CALL | tso::ON_INTERRUPTIBLE_C_CALL | tso::MIGRATING => {
                    ThreadState::Runnable
                }
                tso::ON_BLACK_HOLE => ThreadState::Blocked,
                tso::ON_DELAY => ThreadState::TimedWaiting,
                _ => ThreadState::Waiting,
            }),
            is_virtual: Some(true),
            carrier: carrier.map(|it| it.thread.id.0),
            object: Some(thread.address),
            waits_for: awaited(&mut closures, thread),
            ..ThreadInfo::default()
        };
        if detail >= ThreadDetail::Stacks {
            let mut objects = (detail == ThreadDetail::Objects).then(Vec::new);
            // The frames of one that is running are being rewritten, so only its place is told.
            let key = match carrier {
                Some(mutator) => (vec![mutator.thread.registers.pc()], false),
                None => frames(&mut closures, heap, thread.stack, objects.as_mut()),
            };
            let index = distinct.entry(key).or_insert_with_key(|(code, complete)| {
                let describe = |&pc| described.entry(pc).or_insert_with(|| heap.program.image.frame(pc)).clone();
                let frames = code.iter().map(describe).collect();
                stacks.push(Backtrace { frames, complete: *complete });
                stacks.len() as u32 - 1
            });
            (info.stack, info.objects) = (Some(*index), objects);
        }
        dump.threads.push(info);
    }
    let evaluated = dump.threads.iter().filter_map(|thread| thread.waits_for.clone());
    let evaluated: BTreeMap<_, _> = evaluated.map(|lock| (lock.address, lock)).collect();
    for (address, lock) in evaluated {
        let owner = evaluator(&mut closures, address);
        if let Some(owner) = owner.and_then(|owner| dump.threads.iter_mut().find(|it| it.object == Some(owner))) {
            owner.holds.get_or_insert_default().push(lock);
        }
    }
    dump.stacks = (detail >= ThreadDetail::Stacks).then_some(stacks);
    Ok(dump)
}

/// An `MVar`, or a thunk that another thread is evaluating.
fn awaited(closures: &mut Closures, thread: &Tso) -> Option<Lock> {
    let (kind, closure) = match thread.why_blocked {
        tso::ON_MVAR | tso::ON_MVAR_READ => (LockKind::Park, closures.at(thread.block_info).ok()?),
        tso::ON_BLACK_HOLE => {
            let message = closures.at(thread.block_info).ok()?;
            (LockKind::Park, closures.at(message.word(MESSAGE_BLACK_HOLE)).ok()?)
        }
        _ => return None,
    };
    Some(Lock {
        kind,
        address: closure.address,
        type_name: closures.program.types.name(closure.info.type_id),
        ..Lock::default()
    })
}

/// The thread that is evaluating a thunk. Once others wait for it, their queue stands in between.
fn evaluator(closures: &mut Closures, thunk: Address) -> Option<Address> {
    let thunk = closures.at(thunk.0).ok().filter(|it| it.info.kind == Kind::Indirection)?;
    let next = closures.at(thunk.word(WORD)).ok()?;
    let is_queue = next.info.closure_type == closure_type::BLOCKING_QUEUE;
    Some(if is_queue { closures.at(next.word(BLOCKING_QUEUE_OWNER)).ok()?.address } else { next.address })
}

/// The return addresses from a chunk on, and whether they are all.
fn frames(
    closures: &mut Closures,
    heap: Heap,
    mut chunk: Address,
    mut objects: Option<&mut Vec<FrameObject>>,
) -> (Vec<Address>, bool) {
    let mut code = Vec::new();
    while code.len() < MOST_FRAMES {
        let own = closures.at(chunk.0).ok().filter(|own| own.info.kind == Kind::Stack);
        let Some((_, words, frames)) = own.and_then(|own| closures.stack(own.address, &own.info, &own.head).ok())
        else {
            break;
        };
        let Some(&(last, info)) = frames.starts.last() else { break };
        // Only an underflow frame ends a chunk and has a pointer.
        let next = words.get(last + 1).filter(|_| info.layout == 1).map(|&next| Address(next));
        let shown = (frames.starts.len() - usize::from(next.is_some())).min(MOST_FRAMES - code.len());
        if let Some(objects) = &mut objects {
            for &(frame, index) in frames.pointers.iter().filter(|&&(frame, _)| frame < shown) {
                let Some(held) = closures.at(words[index]).ok().filter(|it| heap.blocks.range.contains(&it.address))
                else {
                    continue;
                };
                let (type_name, text) =
                    (heap.program.types.name(held.info.type_id), fields::text(closures, held.address, TEXT));
                objects.push(FrameObject {
                    frame: (code.len() + frame) as u32,
                    address: held.address,
                    type_name,
                    text,
                });
            }
        }
        code.extend(frames.starts[..shown].iter().map(|(_, info)| info.address));
        match next {
            Some(next) if shown > 0 => chunk = next,
            _ => return (code, shown == frames.starts.len()),
        }
    }
    (code, false)
}
