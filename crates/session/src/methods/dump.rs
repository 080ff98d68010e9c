//! `heap.dump`.

use std::path::Path;

use tospace_files::{write_failed, write_private};
use tospace_protocol::*;
use tospace_target::{Dump, DumpError};

use super::graph;
use crate::capture::{Work, used_ranges, view_of};
use crate::pause::Pause;
use crate::request::Request;

/// A dump has no code but this much on each side of each thread, which tells a runtime what the thread was doing.
const CODE_AROUND_THREADS: u64 = 8 << 10;

pub fn dump(request: &Request, params: DumpParams) -> Result<Dumped, Error> {
    match params.format {
        DumpFormat::Core if params.redact => Err(Error::new(
            ErrorKind::Unsupported,
            "a core cannot be redacted, as stacks and native memory hold data too: dump as hprof or parquet",
        )),
        DumpFormat::Core => dump_core(request, &params.path),
        // The tables hold no contents, so there is nothing in them to redact.
        DumpFormat::Parquet => graph::dump_tables(request, &params.path),
        DumpFormat::Heapsnapshot => graph::dump_heapsnapshot(request, params),
        DumpFormat::Hprof => export(request, params),
    }
}

/// Writes a format that is the runtime's own.
fn export(request: &Request, DumpParams { path, format, redact }: DumpParams) -> Result<Dumped, Error> {
    write_private(&path, |file| {
        let message = || format!("this runtime has no {format} format: dump it as core, heapsnapshot or parquet");
        let unsupported = || Err(Error::new(ErrorKind::Unsupported, message()));
        let export = |pause: &Pause| pause.view.export(format, file, redact, &request.job).unwrap_or_else(unsupported);
        let At { answer: completeness, paused_ms, capture, .. } = request.with_capture(None, Work::Export, export)?;
        let bytes = file.metadata().map_err(|error| write_failed(&path, &error))?.len();
        Ok::<_, Error>(Dumped { path: path.clone(), format, bytes, paused_ms, capture, completeness })
    })
}

fn dump_core(request: &Request, path: &Path) -> Result<Dumped, Error> {
    crate::heap_file::refuse(request, "memory or registers to make a core of")?;
    let attachment = request.attachment()?;
    attachment.modules.refresh();
    let modules: Vec<_> = attachment.modules.all().iter().filter_map(|module| module.to_carried()).collect();
    write_private(path, |file| {
        // Any process can be dumped, whether or not its heap can be read.
        let pause = request.capture_process(Work::Core)?;
        let mut needed = Vec::from_iter(view_of(&pause).into_iter().flat_map(|view| used_ranges(&**view)));
        let pcs = pause.snapshot.threads().iter().map(|thread| thread.registers.pc());
        needed.extend(pcs.map(|pc| pc - CODE_AROUND_THREADS..pc + CODE_AROUND_THREADS));
        let dump =
            Dump { target: &*pause.snapshot, threads: pause.snapshot.threads(), modules: &modules, needed: &needed };
        let outcome = dump.write(file, &request.job);
        let (capture, paused_ms) = (pause.capture(), pause.finish()?);
        let written = outcome.map_err(|error| match error {
            DumpError::Interrupted(why) => why.into(),
            DumpError::Io(cause) => write_failed(path, &cause),
        })?;
        let (bytes, mut completeness) = (written.bytes, Completeness::COMPLETE);
        if !written.complete {
            completeness.lack("some pages of the target could not be read, and are not in the file");
        }
        Ok::<_, Error>(Dumped { path: path.into(), format: DumpFormat::Core, bytes, paused_ms, capture, completeness })
    })
}
