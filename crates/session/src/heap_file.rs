//! What differs when the target is a heap file.

use tospace_protocol::methods::*;
use tospace_protocol::{Backtrace, Error, ErrorKind, ThreadDetail};

use crate::request::Request;

fn format(request: &Request) -> Option<&'static str> {
    request.attachment().ok()?.runtime.get()?.file_format()
}

/// Fails if the target is a heap file, which lacks `what`.
pub fn refuse(request: &Request, what: &str) -> Result<(), Error> {
    let message = |format| format!("this {format} file has no {what}: ask the process, or a core of it");
    format(request).map_or(Ok(()), |format| Err(Error::new(ErrorKind::Unsupported, message(format))))
}

/// Refuses the methods that need more of a process than a heap file has.
pub fn check_method(request: &Request, method: &str) -> Result<(), Error> {
    match method {
        MemoryRead::NAME => refuse(request, "raw memory, only the values of fields"),
        HeapHolders::NAME => refuse(request, "raw memory to search, only the references that `referrers` lists"),
        HeapVerify::NAME => refuse(request, "headers or tables of the collector to verify"),
        _ if method.starts_with("native.") => refuse(request, "native memory"),
        _ => Ok(()),
    }
}

/// Refuses the methods that read the target, once one of its files has changed.
pub fn check_unchanged(method: &str) -> Result<(), Error> {
    match method {
        Initialize::NAME | TargetDetach::NAME | TargetPauses::NAME | TargetResume::NAME => Ok(()),
        TargetReleaseSnapshot::NAME | RefRelease::NAME | WatchRemove::NAME => Ok(()),
        _ => tospace_target::check_open_files(),
    }
}

/// The stack that a heap file recorded for a thread. `None` for any other target.
pub fn backtrace(request: &Request, id: u32) -> Result<Option<Backtrace>, Error> {
    if format(request).is_none() {
        return Ok(None);
    }
    let dump = request.with_heap(None, |pause| Ok(pause.view.threads(ThreadDetail::Stacks, &request.job)?))?.answer;
    let stack = dump.threads.iter().find(|thread| thread.id == id).and_then(|thread| thread.stack);
    Ok(stack.and_then(|index| dump.stacks?.into_iter().nth(index as usize)))
}
