//! The one method table. Every frontend comes through here.

mod blocks;
mod check;
mod compare;
mod dump;
mod graph;
mod heap;
mod holders;
mod monitor;
mod native;
mod params;
mod paths;
mod refs;
mod snapshot;
mod stats;
mod target;
mod threads;
mod watch;

use serde_json::Value;
use serde_json::value::RawValue;
use tospace_job::Interrupted;
use tospace_protocol::methods::*;
use tospace_protocol::{Error, ErrorKind, message};
use tospace_target::own_memory::keep_reserve;

pub use self::monitor::Monitor;
use crate::request::Request;
use crate::resources::start_pool;

/// Runs a method, and gives the body of its response.
pub fn call(request: &Request, id: &Value, method: &str, params: Option<Box<RawValue>>) -> Result<Vec<u8>, Error> {
    macro_rules! table {
        ($($method:ident => $handler:path,)*) => {
            match method {
                $($method::NAME => run::<$method>(request, id, params, $handler),)*
                _ => Err(unknown(method)),
            }
        };
    }
    table! {
        Initialize => target::initialize,
        TargetAttach => target::attach,
        TargetLaunch => target::launch,
        TargetOpenCore => target::open_core,
        TargetPause => target::pause,
        TargetResume => target::resume,
        TargetPauses => target::pauses,
        TargetSnapshot => snapshot::take,
        TargetReleaseSnapshot => snapshot::release,
        TargetDetach => target::detach,
        TargetStopAt => target::stop_at,
        TargetThreads => threads::threads,
        TargetBacktrace => target::backtrace,
        MemoryRead => target::read_memory,

        HeapGetState => heap::state,
        HeapStatusAt => heap::status_at,
        HeapFind => heap::find,
        HeapHistogram => graph::histogram,
        HeapCompare => compare::compare,
        HeapVerify => heap::verify,
        HeapRoots => heap::roots,
        HeapHolders => holders::holders,
        ObjectRead => heap::read_object,
        ObjectEvaluate => heap::evaluate,

        HeapReferrers => graph::referrers,
        HeapPathToRoot => graph::path_to_root,
        HeapRetained => graph::retained,
        HeapLeaks => graph::leaks,
        HeapLoaders => graph::loaders,
        HeapWaste => graph::waste,
        HeapDump => dump::dump,

        RefMake => refs::make,
        RefGet => refs::get,
        RefHistory => refs::history,
        RefRelease => refs::release,
        WatchAdd => watch::add,
        WatchRemove => watch::remove,
        SessionStats => stats::stats,
        CheckRun => check::run,

        NativeSnapshot => native::snapshot,
        NativeOwners => graph::native_owners,
        NativeTrack => native::track,
        NativeBaseline => native::baseline,
        NativeDiff => native::diff,
        NativeBaselines => native::baselines,
        NativeDrop => native::drop_baseline,
        NativeExport => native::export,

        MonitorStart => monitor::start,
        MonitorTrends => monitor::trends,
        MonitorStop => monitor::stop,
    }
}

fn run<M: Method>(
    request: &Request,
    id: &Value,
    params: Option<Box<RawValue>>,
    handler: fn(&Request, M::Params) -> Result<M::Result, Error>,
) -> Result<Vec<u8>, Error> {
    request.job.check()?;
    start_pool()?;
    keep_reserve();
    let parsed = params::parse::<M>(params.as_deref().map_or("{}", RawValue::get))?;
    // A million addresses are worth freeing before the work begins.
    drop(params);
    // A lack of memory can show as another error, such as a missing symbol.
    let true_cause =
        |error| request.job.check().err().filter(|&why| why == Interrupted::OutOfMemory).map_or(error, Error::from);
    message::success(id, &handler(request, parsed).map_err(true_cause)?)
}

fn unknown(method: &str) -> Error {
    let method: String = method.chars().take(60).collect();
    let near = tospace_heap::suggest(&method, NAMES.iter().copied());
    let remedy = near.as_deref().unwrap_or("the OpenRPC document lists them");
    Error::new(ErrorKind::UnknownMethod, format!("there is no method {method:?}: {remedy}"))
}

fn invalid_params(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidParams, message)
}

/// Refuses a number that is past a stated limit.
fn within(limit: u64, asked: u64, what: &str) -> Result<(), Error> {
    let message = || format!("{asked} {what} is over the limit of {limit}: ask for fewer at a time");
    if asked > limit { Err(Error::new(ErrorKind::LimitExceeded, message())) } else { Ok(()) }
}
