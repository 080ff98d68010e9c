//! Questions about the object graph. The target stands still only while the graph is copied.

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::sync::Arc;

use rayon::prelude::*;
use tospace_heap::{Capture, Graph, HeapError, Table};
use tospace_protocol::*;
use tospace_target::{write_failed, write_private};

use crate::request::Request;

const DEFAULT_LARGEST: u64 = 20;

/// The graph of this pause or core, which is built once.
fn graph(request: &Request, gc: Option<u64>) -> Result<At<Arc<Graph>>, Error> {
    let still = request.still(gc)?;
    let standstill = still.paused.standstill();
    let mut cached = standstill.graph.lock();
    if let Some(graph) = &*cached {
        return still.answer(graph.clone());
    }
    let capture = Capture::of(&*still.view, &request.job);
    still.answer(capture)?.try_map(|capture| Ok(cached.insert(Arc::new(capture?.finish()?)).clone()))
}

fn ask<T>(
    request: &Request,
    gc: Option<u64>,
    ask: impl FnOnce(&Graph) -> Result<T, HeapError>,
) -> Result<At<T>, Error> {
    graph(request, gc)?.try_map(|graph| Ok(ask(&graph)?))
}

pub fn referrers(request: &Request, AddressParams { address, gc }: AddressParams) -> Result<At<Referrers>, Error> {
    ask(request, gc, |graph| graph.referrers(address))
}

pub fn path_to_root(request: &Request, AddressParams { address, gc }: AddressParams) -> Result<At<RootPath>, Error> {
    ask(request, gc, |graph| graph.path_to_root(address, &request.job))
}

pub fn retained(request: &Request, params: RetainedParams) -> Result<At<Retained>, Error> {
    ask(request, params.gc, |graph| match params.addresses.filter(|addresses| !addresses.is_empty()) {
        Some(addresses) => graph.retained(&addresses, &request.job),
        None => graph.largest(params.limit.unwrap_or(DEFAULT_LARGEST) as usize, &request.job),
    })
}

/// Writes the Parquet tables into a folder, which is made if need be.
pub fn dump_tables(request: &Request, folder: &Path) -> Result<Dumped, Error> {
    if !folder.is_dir() {
        let cause = |error| write_failed(folder, &format!("{error}: Parquet tables go into a folder"));
        DirBuilder::new().mode(0o700).create(folder).map_err(cause)?;
    }
    let (graph, job) = (graph(request, None)?, &*request.job);
    let write = |table: Table| {
        let path = folder.join(table.file_name());
        write_private(&path, |file| graph.write_table(table, file, job))?;
        Ok(path.metadata().map_err(|error| write_failed(&path, &error))?.len())
    };
    let bytes = Table::ALL.into_par_iter().map(write).sum::<Result<_, Error>>()?;
    let (format, complete) = (DumpFormat::Parquet, graph.is_complete());
    Ok(Dumped { path: folder.into(), format, bytes, complete, paused_ms: graph.paused_ms })
}
