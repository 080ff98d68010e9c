//! Questions about the object graph.

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::sync::Arc;

use rayon::prelude::*;
use tospace_files::{Draft, write_failed, write_private};
use tospace_graph::{Analysis, Capture, Graph};
use tospace_heap::{HeapError, HeapView};
use tospace_heapsnapshot::HeapSnapshot;
use tospace_parquet::Table;
use tospace_protocol::*;

use super::blocks::LazyBlocks;
use super::{invalid_params, refs};
use crate::capture::Work;
use crate::pause::Pause;
use crate::request::Request;

const DEFAULT_LARGEST: u64 = 20;

/// The graph of this pause or core, which is built once.
pub fn graph(request: &Request, pause: &Pause<'_>) -> Result<Arc<Graph>, Error> {
    let mut cached = pause.graph.lock();
    if let Some(graph) = &*cached {
        return Ok(graph.clone());
    }
    Ok(cached.insert(Arc::new(Capture::of(&*pause.view, &request.job)?.finish()?)).clone())
}

/// Answers a question about the graph of one heap or of all, whose objects are named from the snapshot.
fn analyse<T>(
    request: &Request,
    heap: Option<String>,
    ask: impl FnOnce(Analysis, &dyn HeapView) -> Result<T, HeapError>,
) -> Result<At<T>, Error> {
    request
        .capture(None, Work::Graph)?
        .only(heap.as_deref())?
        .ask(|pause| with_analysis(request, pause, |analysis| ask(analysis, &*pause.view)))
}

pub fn with_analysis<T>(
    request: &Request,
    pause: &Pause<'_>,
    ask: impl FnOnce(Analysis) -> Result<T, HeapError>,
) -> Result<T, Error> {
    let (graph, malloc) = (graph(request, pause)?, LazyBlocks::new(&pause.modules, &request.job));
    Ok(ask(Analysis::new(&graph, &*pause.view, &request.job).with_malloc(&malloc))?)
}

/// The addresses of the objects that the params name. `held` are those of their handles.
fn pick(
    request: &Request,
    pause: &Pause<'_>,
    params: RetainedParams,
    held: Vec<Address>,
) -> Result<Vec<Address>, Error> {
    let RetainedParams { addresses, type_name, root, limit, .. } = params;
    let addresses = [addresses.unwrap_or_default(), held].concat();
    let (view, job) = (&*pause.view, &*request.job);
    let found = match (&type_name, &root) {
        (None, None) => return Ok(addresses),
        (Some(name), None) if addresses.is_empty() => {
            tospace_query::find(view, tospace_query::Search { type_name: name, limit, ..Default::default() }, job)?
        }
        (None, Some(name)) if addresses.is_empty() => super::paths::find_root(pause, name, job)?,
        _ => return Err(invalid_params("\"type\" and \"root\" stand alone, in place of addresses and handles")),
    };
    if let (Some(name), Some(1), [first, second, ..]) = (&root, limit, &found.addresses[..]) {
        let message =
            format!("{name:?} fits {} roots: give an address, such as {first} or {second}", found.addresses.len());
        return Err(HeapError::UnknownRoot(message).into());
    }
    found.some(&FindParams { type_name, root, ..FindParams::default() })
}

fn ask<T>(
    request: &Request,
    params: RetainedParams,
    ask: impl FnOnce(Analysis, &[Address]) -> Result<T, HeapError>,
) -> Result<At<T>, Error> {
    let redact = params.redact;
    let (pause, held) = match &params.handles {
        Some(handles) => {
            let resolve = || handles.iter().map(|handle| Ok(refs::resolve(request, handle.clone())?.1)).collect();
            request.capture_resolving(params.gc, Work::Graph, resolve)?
        }
        None => (request.capture(params.gc, Work::Graph)?, Vec::new()),
    };
    pause.only(params.heap.as_deref())?.ask(|pause| {
        let addresses = pick(request, pause, params, held)?;
        with_analysis(request, pause, |analysis| ask(analysis.redacting(redact), &addresses))
    })
}

fn one(params: GraphParams) -> Result<RetainedParams, Error> {
    let GraphParams { address, handle, type_name, root, .. } = &params;
    match [address.is_some(), handle.is_some(), type_name.is_some(), root.is_some()].iter().filter(|&&it| it).count() {
        1 => Ok(params.into()),
        _ => Err(invalid_params("give one of \"address\", \"handle\", \"type\" and \"root\"")),
    }
}

pub fn referrers(request: &Request, params: GraphParams) -> Result<At<Referrers>, Error> {
    ask(request, one(params)?, |graph, addresses| graph.referrers(addresses[0]))
}

pub fn path_to_root(request: &Request, params: GraphParams) -> Result<At<RootPath>, Error> {
    if params.type_name.is_some() {
        ask(request, RetainedParams { limit: None, ..one(params)? }, |graph, addresses| graph.merged_paths(addresses))
    } else {
        ask(request, one(params)?, |graph, addresses| graph.path_to_root(addresses[0]))
    }
}

pub fn retained(request: &Request, params: RetainedParams) -> Result<At<Retained>, Error> {
    let (largest, rows) = (params.limit.unwrap_or(DEFAULT_LARGEST) as usize, params.rows.map(|rows| rows as usize));
    ask(request, params, |graph, addresses| match addresses {
        [] => graph.largest(largest, rows.unwrap_or(largest)),
        _ => graph.retained(addresses, rows.unwrap_or(DEFAULT_LARGEST as usize)),
    })
}

pub fn leaks(request: &Request, LeaksParams { redact, heap }: LeaksParams) -> Result<At<Leaks>, Error> {
    analyse(request, heap, |graph, view| {
        let mut leaks = graph.redacting(redact).leaks()?;
        for suspect in &mut leaks.suspects {
            suspect.summary.extend(view.heap_at(suspect.address).map(|heap| format!(", in the heap of {heap}")));
        }
        Ok(leaks)
    })
}

pub fn loaders(request: &Request, LeaksParams { redact, heap }: LeaksParams) -> Result<At<Loaders>, Error> {
    analyse(request, heap, |graph, _| graph.redacting(redact).loaders())
}

pub fn native_owners(request: &Request, _: Empty) -> Result<At<OffHeapOwners>, Error> {
    analyse(request, None, |analysis, _| analysis.native_owners(true))
}

pub fn histogram(
    request: &Request,
    HistogramParams { by, reachable, heap }: HistogramParams,
) -> Result<At<Histogram>, Error> {
    match heap {
        _ if reachable => analyse(request, heap, |graph, _| graph.histogram(by, None)),
        None => request.histogram(by),
        Some(heap) => {
            let pause = request.capture(None, Work::Cells)?.only(Some(&heap))?;
            pause.ask(|pause| Ok(tospace_heap::histogram_by(&*pause.view, by, &request.job)?))
        }
    }
}

pub fn waste(request: &Request, WasteParams { redact, heap }: WasteParams) -> Result<At<Waste>, Error> {
    analyse(request, heap, |analysis, _| analysis.redacting(redact).waste())
}

pub fn dump_heapsnapshot(request: &Request, DumpParams { path, format, redact }: DumpParams) -> Result<Dumped, Error> {
    write_private(&path, |file| {
        let At { answer: (snapshot, completeness), paused_ms, capture, .. } =
            request.with_capture(None, Work::Graph, |pause| {
                let graph = graph(request, pause)?;
                let analysis = Analysis::new(&graph, &*pause.view, &request.job).redacting(redact);
                Ok((HeapSnapshot::of(&analysis, redact)?, graph.completeness()))
            })?;
        let bytes =
            snapshot.write(&*file).and_then(|()| file.metadata()).map_err(|error| write_failed(&path, &error))?.len();
        Ok::<_, Error>(Dumped { path: path.clone(), format, bytes, paused_ms, capture, completeness })
    })
}

/// Writes the Parquet tables into a folder, which is made if need be. If it fails, an earlier dump there stays whole.
pub fn dump_tables(request: &Request, folder: &Path) -> Result<Dumped, Error> {
    let is_new = !folder.is_dir();
    if is_new {
        let cause = |error| write_failed(folder, &format!("{error}: Parquet tables go into a folder"));
        DirBuilder::new().mode(0o700).create(folder).map_err(cause)?;
    }
    write_tables(request, folder).inspect_err(|_| {
        if is_new {
            let _ = std::fs::remove_dir(folder);
        }
    })
}

fn write_tables(request: &Request, folder: &Path) -> Result<Dumped, Error> {
    let drafts = Table::ALL.iter().map(|table| Draft::new(&folder.join(table.file_name())));
    let (drafts, job) = (drafts.collect::<Result<Vec<_>, _>>()?, &*request.job);
    let At { answer: (classes, graph), paused_ms, capture, .. } = request.with_capture(None, Work::Graph, |pause| {
        let graph = graph(request, pause)?;
        let classes = Analysis::new(&graph, &*pause.view, job).classes()?;
        Ok((classes, graph))
    })?;
    let write = |(table, draft): (Table, &Draft)| {
        table.write(&graph, &classes, &draft.file, job)?;
        Ok(draft.file.metadata().map_err(|error| write_failed(folder, &error))?.len())
    };
    let bytes = Table::ALL.into_par_iter().zip(&drafts).map(write).sum::<Result<_, Error>>()?;
    Draft::keep_all(drafts)?;
    let (format, completeness) = (DumpFormat::Parquet, graph.completeness());
    Ok(Dumped { path: folder.into(), format, bytes, paused_ms, capture, completeness })
}
