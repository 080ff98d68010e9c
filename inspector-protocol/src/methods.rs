//! Every method and notification, as a type that ties its name to its params and result.

use schemars::JsonSchema;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::*;

/// What travels on the wire.
pub trait Wire: Serialize + DeserializeOwned + JsonSchema + Send + 'static {}
impl<T: Serialize + DeserializeOwned + JsonSchema + Send + 'static> Wire for T {}

pub trait Method {
    const NAME: &'static str;
    const SUMMARY: &'static str;
    type Params: Wire;
    type Result: Wire;
}

pub trait Notification: Wire {
    const NAME: &'static str;
    const SUMMARY: &'static str;
}

/// Is shown each method and notification in turn, by [`visit_all`].
pub trait Visitor {
    fn method<M: Method>(&mut self);
    fn notification<N: Notification>(&mut self) {}
}

macro_rules! protocol {
    (
        methods { $(#[doc = $summary:literal] $method:ident $name:literal ($params:ty) -> $result:ty;)* }
        notifications { $(#[doc = $note_summary:literal] $note_name:literal ($note:ty);)* }
    ) => {
        $(
            #[doc = $summary]
            pub enum $method {}
            impl Method for $method {
                const NAME: &'static str = $name;
                const SUMMARY: &'static str = $summary.trim_ascii();
                type Params = $params;
                type Result = $result;
            }
        )*
        $(impl Notification for $note {
            const NAME: &'static str = $note_name;
            const SUMMARY: &'static str = $note_summary.trim_ascii();
        })*

        /// The name of every method.
        pub const NAMES: &[&str] = &[$($name),*];

        pub fn visit_all(visitor: &mut impl Visitor) {
            $(visitor.method::<$method>();)*
            $(visitor.notification::<$note>();)*
        }
    };
}

protocol! {
    methods {
        /// Gives the protocol's version, and the session's target if it has one.
        Initialize "initialize" (InitializeParams) -> Initialized;
        /// Attaches to a process, and leaves it running.
        TargetAttach "target.attach" (AttachParams) -> TargetInfo;
        /// Starts a program, and pauses it once its heap exists.
        TargetLaunch "target.launch" (LaunchParams) -> TargetInfo;
        /// Opens a core file.
        TargetOpenCore "target.openCore" (OpenCoreParams) -> TargetInfo;
        /// Stops every thread. Pauses are counted for each client.
        TargetPause "target.pause" (PauseParams) -> Done;
        /// Ends one of this client's pauses.
        TargetResume "target.resume" (Empty) -> Done;
        /// Counts this client's pauses.
        TargetPauses "target.pauses" (Empty) -> Pauses;
        /// Copies the target. From then on this client's questions are about that moment, while the target runs on.
        TargetSnapshot "target.snapshot" (Empty) -> SnapshotTaken;
        /// Frees this client's snapshot, if it has one.
        TargetReleaseSnapshot "target.releaseSnapshot" (Empty) -> Done;
        /// Lets go of the target, and ends every handle.
        TargetDetach "target.detach" (Empty) -> Done;
        /// Pauses the target whenever its collector enters one of these phases.
        TargetStopAt "target.stopAt" (StopAtParams) -> Done;
        /// Lists the threads, with their states, locks, deadlocks and stacks.
        TargetThreads "target.threads" (ThreadsParams) -> Threads;
        /// Unwinds one thread's native stack.
        TargetBacktrace "target.backtrace" (ThreadParams) -> Backtrace;
        /// Reads raw bytes.
        MemoryRead "memory.read" (ReadMemoryParams) -> MemoryBytes;
        /// Gives the phase, the collection counts and the spaces.
        HeapGetState "heap.state" (Empty) -> At<HeapState>;
        /// Says what is at each address.
        HeapStatusAt "heap.statusAt" (AddressesParams) -> At<Statuses>;
        /// Finds the instances of a type, or the object that a root holds.
        HeapFind "heap.find" (FindParams) -> At<Found>;
        /// Counts objects and bytes by type.
        HeapHistogram "heap.histogram" (HistogramParams) -> At<Histogram>;
        /// Reports all damage to the heap.
        HeapVerify "heap.verify" (Empty) -> At<Verified>;
        /// Lists the roots.
        HeapRoots "heap.roots" (Empty) -> At<Roots>;
        /// Lists every word that holds an address, in the heap or not.
        HeapHolders "heap.holders" (AddressParams) -> At<Holders>;
        /// Lists the objects that point to an object.
        HeapReferrers "heap.referrers" (GraphParams) -> At<Referrers>;
        /// Gives the path from a root that best explains an object; for a type, the merged paths of its instances.
        HeapPathToRoot "heap.pathToRoot" (GraphParams) -> At<RootPath>;
        /// Gives retained sizes.
        HeapRetained "heap.retained" (RetainedParams) -> At<Retained>;
        /// Names what fills the heap, and the field that holds it.
        HeapLeaks "heap.leaks" (LeaksParams) -> At<Leaks>;
        /// Lists the class loaders, with their classes, instances and retained sizes.
        HeapLoaders "heap.loaders" (LeaksParams) -> At<Loaders>;
        /// Gives the growth by type and by owner since a saved histogram or a core.
        HeapCompare "heap.compare" (CompareParams) -> At<Histogram>;
        /// Finds duplicates, empty and sparse collections and boxes, by the field that holds them.
        HeapWaste "heap.waste" (WasteParams) -> At<Waste>;
        /// Writes a compact core, an HPROF file or Parquet tables.
        HeapDump "heap.dump" (DumpParams) -> Dumped;
        /// Takes hold of the object at each address. One object has one handle, which one release ends.
        RefMake "ref.make" (AddressesParams) -> At<Handles>;
        /// Says where each held object is now.
        RefGet "ref.get" (HandlesParams) -> At<Refs>;
        /// Gives the addresses that each held object has had.
        RefHistory "ref.history" (HandlesParams) -> At<Histories>;
        /// Ends handles. If one is unknown, none is ended.
        RefRelease "ref.release" (HandlesParams) -> Done;
        /// Reads an object's fields, and a collection's entries.
        ObjectRead "object.read" (ReadObjectParams) -> At<Object>;
        /// Gives the value of a path or another expression.
        ObjectEvaluate "object.evaluate" (EvaluateParams) -> At<Evaluated>;
        /// Pauses the target when the program writes a field, wherever the collector puts its object.
        WatchAdd "watch.add" (WatchParams) -> Watch;
        /// Ends a watchpoint.
        WatchRemove "watch.remove" (WatchParams) -> Done;
        /// Gives the session statistics.
        SessionStats "session.stats" (StatsParams) -> Stats;
        /// Splits the resident set into categories.
        NativeSnapshot "native.snapshot" (SnapshotParams) -> Census;
        /// Gives native memory by the managed objects that own it, and the fields that hold those.
        NativeOwners "native.owners" (Empty) -> At<OffHeapOwners>;
        /// Puts the recorder into the target, changes its mode, or switches it off.
        NativeTrack "native.track" (TrackParams) -> Tracking;
        /// Freezes a snapshot, under a name or in a file.
        NativeBaseline "native.baseline" (BaselineParams) -> BaselineInfo;
        /// Gives the snapshot's fields as signed differences from a baseline.
        NativeDiff "native.diff" (DiffParams) -> Census;
        /// Lists the named baselines.
        NativeBaselines "native.baselines" (Empty) -> Baselines;
        /// Forgets a named baseline.
        NativeDrop "native.drop" (NameParams) -> Done;
        /// Writes the tracked call sites as a pprof profile or as folded stacks.
        NativeExport "native.export" (ExportParams) -> Exported;
        /// Subscribes this client to samples of the target's memory, in place of any earlier subscription.
        MonitorStart "monitor.start" (MonitorParams) -> Done;
        /// Says what grows in the samples so far. It works after the target has ended, too.
        MonitorTrends "monitor.trends" (TrendsParams) -> Trends;
        /// Ends the subscription, and says what grows.
        MonitorStop "monitor.stop" (TrendsParams) -> Trends;
        /// Runs a program under the verifier, apart from the session's target.
        CheckRun "check.run" (CheckParams) -> Checked;
    }
    notifications {
        /// The target stopped, and is paused for this client.
        "target.stopped" (Stopped);
        /// The target ended.
        "target.exited" (Exited);
        /// A collection moved or freed held objects.
        "heap.collected" (Collected);
        /// A watchpoint ended with its object.
        "watch.ended" (WatchEnded);
        /// The monitor has taken a sample.
        "monitor.sample" (Sample);
        /// A threshold of the monitor was passed. It comes once for each.
        "monitor.passed" (ThresholdPassed);
        /// A long request is under way.
        "$/progress" (Progress);
        /// From the client: cancels a request, which then fails with the kind `cancelled`.
        "$/cancelRequest" (CancelParams);
    }
}
