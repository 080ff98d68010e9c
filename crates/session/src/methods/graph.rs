//! Questions about the object graph. The target is stopped only while the graph is copied.

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::sync::Arc;

use rayon::prelude::*;
use tospace_files::{write_failed, write_private};
use tospace_graph::{Capture, Graph};
use tospace_heap::HeapError;
use tospace_parquet::Table;
use tospace_protocol::*;

use super::{invalid_params, refs};
use crate::pause::Pause;
use crate::request::Request;

const DEFAULT_LARGEST: u64 = 20;

/// The graph of this pause or core, which is built once. A pause that the request took ends once it is copied.
fn graph(request: &Request, pause: Pause<'_>) -> Result<At<Arc<Graph>>, Error> {
    let state = pause.state();
    let mut cached = state.graph.lock();
    if let Some(graph) = &*cached {
        return pause.answer(graph.clone());
    }
    let capture = Capture::of(&*pause.view, &request.job);
    pause.answer(capture)?.try_map(|capture| Ok(cached.insert(Arc::new(capture?.finish()?)).clone()))
}

/// The addresses of the objects that the params name.
fn pick(request: &Request, pause: &Pause<'_>, params: RetainedParams) -> Result<Vec<Address>, Error> {
    let RetainedParams { addresses, handles, type_name, root, limit, .. } = params;
    let mut addresses = addresses.unwrap_or_default();
    for handle in handles.into_iter().flatten() {
        addresses.push(refs::resolve(request, handle)?.1);
    }
    let (view, job) = (&*pause.view, &*request.job);
    let found = match (&type_name, &root) {
        (None, None) => return Ok(addresses),
        (Some(name), None) if addresses.is_empty() => {
            tospace_query::find(view, tospace_query::Search { type_name: name, limit, ..Default::default() }, job)?
        }
        (None, Some(name)) if addresses.is_empty() => tospace_query::find_root(view, &pause.starts, name, job)?,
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
    ask: impl FnOnce(&Graph, &[Address]) -> Result<T, HeapError>,
) -> Result<At<T>, Error> {
    let pause = request.pause_heap(params.gc)?;
    match pick(request, &pause, params) {
        Ok(addresses) => graph(request, pause)?.try_map(|graph| Ok(ask(&graph, &addresses)?)),
        // If the target was resumed meanwhile, that is the error.
        Err(error) => pause.answer(()).and(Err(error)),
    }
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
    ask(request, one(params)?, |graph, addresses| graph.path_to_root(addresses[0], &request.job))
}

pub fn retained(request: &Request, params: RetainedParams) -> Result<At<Retained>, Error> {
    let largest = params.limit.unwrap_or(DEFAULT_LARGEST) as usize;
    ask(request, params, |graph, addresses| match addresses {
        [] => graph.largest(largest, &request.job),
        _ => graph.retained(addresses, &request.job),
    })
}

/// Writes the Parquet tables into a folder, which is made if need be.
pub fn dump_tables(request: &Request, folder: &Path) -> Result<Dumped, Error> {
    if !folder.is_dir() {
        let cause = |error| write_failed(folder, &format!("{error}: Parquet tables go into a folder"));
        DirBuilder::new().mode(0o700).create(folder).map_err(cause)?;
    }
    let (graph, job) = (graph(request, request.pause_heap(None)?)?, &*request.job);
    let write = |table: Table| {
        let path = folder.join(table.file_name());
        write_private(&path, |file| table.write(&graph, file, job))?;
        Ok(path.metadata().map_err(|error| write_failed(&path, &error))?.len())
    };
    let bytes = Table::ALL.into_par_iter().map(write).sum::<Result<_, Error>>()?;
    let (format, completeness) = (DumpFormat::Parquet, graph.completeness());
    Ok(Dumped { path: folder.into(), format, bytes, paused_ms: graph.paused_ms, completeness })
}
