//! The heap as an HPROF file, which MAT and VisualVM open.
//!
//! One walk finds the classes in use and places to start from. Then every core encodes stretches of the heap, each as a
//! segment of its own, in no order and in little memory.

mod catalogue;
mod objects;
mod records;
mod virtual_threads;

use std::fs::File;
use std::ops::ControlFlow;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rayon::prelude::*;
use rustc_hash::FxHashMap;
use tospace_heap::walk::{Span, walk, walk_in_order};
use tospace_heap::{CellKind, HeapView, Located, holding, locate};
use tospace_job::Job;
use tospace_protocol::{Address, Completeness, Error, Root};

use self::catalogue::Catalogue;
use self::objects::Encoder;
use self::records::{Buffer, Output, dump, tag};
use crate::Result;
use crate::roots::{ThreadRoots, kind};
use crate::view::View;

/// Bytes of the heap in one segment, about.
const STRETCH: u64 = 1 << 20;
/// The serial number of the empty stack trace, which every object is given.
const NO_TRACE: u32 = 1;
const NO_FRAME: u32 = u32::MAX;

/// The copy that each forwarder stands for. It is empty outside a collection.
#[derive(Default)]
struct Forwarders(FxHashMap<Address, Address>);

impl Forwarders {
    #[inline]
    fn id(&self, object: Address) -> u64 {
        if self.0.is_empty() { object.0 } else { self.0.get(&object).unwrap_or(&object).0 }
    }
}

/// Writes the file, and says what it lacks.
pub fn write(view: &View, file: &File, redact: bool, job: &Job) -> Result<Completeness, Error> {
    let Survey { spans, forwarders, virtual_threads, completeness: of_walk } = survey(view, job)?;
    let output = Output::new(file)?;
    let (mut head, mut segment) = (Buffer::default(), Buffer::default());

    let (mut catalogue, mut threads) = (Catalogue::read(view, &forwarders)?, view.thread_roots()?);
    threads.extend(virtual_threads::roots(view, &virtual_threads)?);
    catalogue.write_classes(view, redact, &mut head, &mut segment)?;

    write_traces(&mut catalogue, &threads, &mut head);
    let of_roots = write_roots(view, &catalogue, threads, &mut segment, job)?;
    output.append(&catalogue.names.records)?;
    output.append(&head)?;
    output.segment(&mut segment)?;

    let (done, total) = (AtomicU64::new(0), spans.len() as u64);
    let encode = |encoder: &mut Encoder, &span: &Span| {
        job.advance("writing objects", done.fetch_add(1, Relaxed), total)?;
        let of_walk = walk_in_order(view, span, job, |batch| encoder.add(batch))?;
        encoder.finish().map(|written| written.and(of_walk))
    };
    let new = || Encoder::new(view, &catalogue, &output, redact);
    let of_objects = spans
        .par_iter()
        .map_init(new, encode)
        .try_reduce(|| Completeness::COMPLETE, |one, other| Ok(one.and(other)))?;
    let mut end = Buffer::default();
    end.record(tag::HEAP_DUMP_END, |_| {});
    output.append(&end)?;
    Ok(of_walk.and(of_roots).and(of_objects))
}

struct Survey<'a> {
    spans: Vec<Span<'a>>,
    forwarders: Forwarders,
    virtual_threads: Vec<Address>,
    completeness: Completeness,
}

fn survey<'a>(view: &'a View, job: &Job) -> Result<Survey<'a>> {
    let extents = <dyn HeapView>::extents_with_pointers(view)?;
    let virtual_thread = virtual_threads::type_id(view)?.map(CellKind::Object);
    let begin = || (Vec::<std::ops::Range<Address>>::new(), Vec::new(), Vec::new());
    let walked = walk(view, extents, (job, "surveying the heap"), begin, |(stretches, forwarders, threads), batch| {
        let ([first, .., last] | [first @ last]) = batch.entries else { return ControlFlow::Continue(()) };
        let end = last.start + last.size;
        let follows = |it: &&mut std::ops::Range<_>| it.end == first.start && first.start != batch.extent.range.start;
        match stretches.last_mut().filter(follows).filter(|stretch| end - stretch.start <= STRETCH) {
            Some(stretch) => stretch.end = end,
            None => stretches.push(first.start..end),
        }
        threads.extend(batch.entries.iter().filter(|it| Some(it.kind) == virtual_thread).map(|it| it.start));
        forwarders.extend(batch.forwarders());
        ControlFlow::Continue(())
    })?;
    let (mut spans, mut forwarders, mut virtual_threads) = (Vec::new(), Forwarders::default(), Vec::new());
    for (stretches, forwarded, threads) in walked.parts {
        virtual_threads.extend(threads);
        spans.extend(stretches.into_iter().filter_map(|stretch| {
            let extent = holding(extents, stretch.start, |extent| &extent.range)?;
            Some(Span { extent, start: stretch.start, until: stretch.end })
        }));
        forwarders.0.extend(forwarded);
    }
    Ok(Survey { spans, forwarders, virtual_threads, completeness: walked.completeness })
}

/// A thread's serial number counts from 1, and its trace's is one more.
fn write_traces(catalogue: &mut Catalogue, threads: &[ThreadRoots], head: &mut Buffer) {
    const UNKNOWN_LINE: u32 = -1i32 as u32;
    const NATIVE_LINE: u32 = -3i32 as u32;
    head.record(tag::TRACE, |trace| _ = trace.u4(NO_TRACE).u4(0).u4(0));
    let mut frames = 0;
    for (serial, thread) in (1..).zip(threads) {
        let ids = frames + 1..=frames + thread.scopes.len() as u64;
        for (id, scope) in ids.clone().zip(&thread.scopes) {
            let method = &scope.method;
            let texts = [&method.name, &method.descriptor, method.source.as_deref().unwrap_or("Unknown Source")];
            let [name, descriptor, source] = texts.map(|text| catalogue.names.id(text));
            let line = if method.is_native { NATIVE_LINE } else { scope.line().unwrap_or(UNKNOWN_LINE) };
            let class = Catalogue::serial(method.holder.id);
            head.record(tag::FRAME, |frame| _ = frame.id(id).id(name).id(descriptor).id(source).u4(class).u4(line));
        }
        frames = *ids.end();
        head.record(tag::TRACE, |trace| {
            trace.u4(serial + NO_TRACE).u4(serial).u4(thread.scopes.len() as u32);
            ids.for_each(|id| _ = trace.id(id));
        });
    }
}

/// Statics are in the classes' records, and are no roots of their own.
fn write_roots(
    view: &View,
    catalogue: &Catalogue,
    threads: Vec<ThreadRoots>,
    out: &mut Buffer,
    job: &Job,
) -> Result<Completeness> {
    let mut handles = Vec::new();
    let completeness = view.add_handles(&mut handles)?;
    let of_thread = |(serial, thread): (u32, ThreadRoots)| {
        thread.roots.into_iter().map(move |(scope, root)| (serial, scope.map_or(NO_FRAME, |it| it as u32), root))
    };
    let mut roots: Vec<(u32, u32, Root)> = (1..).zip(threads).flat_map(of_thread).collect();
    roots.extend(handles.into_iter().map(|root| (0, NO_FRAME, root)));
    let addresses: Vec<_> = roots.iter().map(|(.., root)| root.address).collect();
    for ((serial, frame, root), located) in roots.iter().zip(locate(view, &addresses, job)?) {
        let (Located::Object { object, .. } | Located::Forwarder { object, .. }) = located else { continue };
        let id = catalogue.forwarders.id(root.address);
        if object.address != root.address || !catalogue.is_written(view, &object) {
            continue;
        }
        match &*root.kind {
            kind::THREAD => out.u1(dump::ROOT_THREAD_OBJECT).id(id).u4(*serial).u4(serial + NO_TRACE),
            kind::STACK => out.u1(dump::ROOT_JAVA_FRAME).id(id).u4(*serial).u4(*frame),
            kind::JNI_LOCAL => out.u1(dump::ROOT_JNI_LOCAL).id(id).u4(*serial).u4(*frame),
            kind::JNI => out.u1(dump::ROOT_JNI_GLOBAL).id(id).id(root.slot.unwrap_or_default().0),
            kind::CLASS if catalogue.is_class(id) => out.u1(dump::ROOT_STICKY_CLASS).id(id),
            _ => out.u1(dump::ROOT_UNKNOWN).id(id),
        };
    }
    Ok(completeness)
}
