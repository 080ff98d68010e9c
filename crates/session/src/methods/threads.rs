//! `target.threads`: the kernel's threads, with what the runtime says of them.

use rustc_hash::{FxHashMap, FxHashSet};
use tospace_protocol::*;
use tospace_target::{Target, ThreadId};

use crate::request::Request;

pub fn threads(request: &Request, ThreadsParams { detail }: ThreadsParams) -> Result<Threads, Error> {
    let attachment = request.attachment()?;
    let mut dump = Threads::none(Completeness::COMPLETE);
    if attachment.runtime.get().is_some_and(|runtime| runtime.describes_threads()) {
        let dumped = request.with_heap(None, |pause| {
            let mut dump = pause.view.threads(detail, &request.job)?;
            add_kernel_threads(&mut dump, &*pause.snapshot)?;
            Ok(dump)
        });
        match dumped {
            Ok(At { mut answer, gc, paused_ms, .. }) => {
                (answer.gc, answer.paused_ms) = (Some(gc), Some(paused_ms));
                find_deadlocks(&mut answer);
                return Ok(answer);
            }
            Err(error) => {
                request.job.check()?;
                dump.completeness.lack(format_args!("only the kernel's names are known: {error}"));
            }
        }
    }
    add_kernel_threads(&mut dump, &*attachment.target).map(|()| dump)
}

fn add_kernel_threads(dump: &mut Threads, target: &dyn Target) -> Result<(), Error> {
    let ids =
        target.thread_ids().map_err(|error| Error::new(ErrorKind::Io, format!("cannot list threads: {error}")))?;
    let known: FxHashSet<_> = dump.threads.iter().map(|thread| thread.id).collect();
    let info =
        |id: ThreadId| ThreadInfo { id: id.0, name: target.thread_name(id).unwrap_or_default(), ..Default::default() };
    dump.threads.extend(ids.into_iter().filter(|id| !known.contains(&id.0)).map(info));
    dump.threads.sort_by_key(|thread| thread.id);
    Ok(())
}

/// Names the owner of each lock that is awaited. A thread waits for one lock, so a cycle is found by following owners.
fn find_deadlocks(dump: &mut Threads) {
    let held = |thread: &ThreadInfo| {
        Vec::from_iter(thread.holds.iter().flatten().map(|it| ((it.kind, it.address), thread.id)))
    };
    let owners: FxHashMap<_, _> = dump.threads.iter().flat_map(held).collect();
    let mut next = FxHashMap::default();
    for thread in &mut dump.threads {
        if let Some(lock) = &mut thread.waits_for {
            lock.owner = owners.get(&(lock.kind, lock.address)).copied();
            next.extend(lock.owner.map(|owner| (thread.id, owner)));
        }
    }
    for thread in &dump.threads {
        let (mut chain, mut id) = (Vec::new(), thread.id);
        while let Some(owner) = next.remove(&id) {
            chain.push(id);
            id = owner;
        }
        dump.deadlocks.extend(chain.iter().position(|&it| it == id).map(|start| chain.split_off(start)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_deadlock_has_only_the_threads_of_its_cycle() {
        let lock = |number: u32| Lock { address: Address(number.into()), ..Lock::default() };
        let thread = |(id, awaited)| ThreadInfo {
            id,
            holds: Some(vec![lock(id)]),
            waits_for: Some(lock(awaited)),
            ..Default::default()
        };
        let threads = [(1, 2), (2, 3), (3, 2), (4, 3), (5, 9), (6, 6)].map(thread).into();
        let mut dump = Threads { threads, ..Threads::none(Completeness::COMPLETE) };
        find_deadlocks(&mut dump);
        assert_eq!(dump.deadlocks, [vec![2, 3], vec![6]]);
    }
}
