//! Checks one program in one process: verifies its heap around collections, and runs its runtime's probes.

use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use tospace_heap::{HeapView, Tracker, verify};
use tospace_job::Job;
use tospace_protocol::{Address, Backtrace, Crash, Culprit, Error, Exited, Finding, FindingKind};
use tospace_runtime::{Probes, Runtime, Subject};
use tospace_runtimes::Startup;
use tospace_symbols::{Modules, unwind};
use tospace_target::{Event, Memory, Snapshot, Thread, Tracer, Trap, TrapKind};

use crate::run::Run;
use crate::vacated::{KEEP_IN_ROOT, Pages, Vacated};

/// A backtrace has at most so many frames.
const MOST_FRAMES: usize = 256;
/// So many faults for which the program has a handler get a backtrace, in case that kills it. A runtime that has more
/// uses faults for its own ends.
const HANDLED_FAULTS: u32 = 4;

struct Child<'a> {
    tracer: &'a mut Tracer,
    tracker: &'a mut Tracker,
}

impl Subject for Child<'_> {
    fn tracer(&mut self) -> &mut Tracer {
        self.tracer
    }

    fn view(&mut self) -> Result<Arc<dyn HeapView>, Error> {
        let mut threads = self.tracer.pause()?;
        self.tracker.run_to_safe_point(self.tracer, &mut threads)?;
        self.tracker.observe_pause(&threads)?;
        Ok(self.tracker.view(&Snapshot::new(self.tracer.process().clone(), threads))?)
    }
}

pub struct Checker {
    run: Arc<Run>,
    program: PathBuf,
    /// Of the program in the results.
    index: usize,
    runtime: Arc<dyn Runtime>,
    modules: Arc<Modules>,
    tracker: Tracker,
    probes: Option<Box<dyn Probes>>,
    vacated: Option<Vacated>,
    /// Those of the armed traps that are the scheme's.
    phase_traps: Vec<Trap>,
    /// True if the whole heap was found sound when the collection under way began.
    was_sound: bool,
    /// The crash, if the latest fault turns out to kill the program.
    last_fault: Option<Crash>,
    handled_faults: u32,
}

impl Checker {
    /// Gives `None` for a program with no runtime. The pages that are made unreadable are kept in `protected`.
    pub fn new(
        run: Arc<Run>,
        program: PathBuf,
        startup: Startup,
        protected: Arc<Mutex<Pages>>,
    ) -> Result<Option<Self>, Error> {
        let Startup { modules, runtime: Some(runtime), tracker: Some(tracker), .. } = startup else { return Ok(None) };
        let (tracker, probes) = (tracker?, runtime.probes(run.params.every_call)?);
        tracker.needed_traps(true)?;
        let vacated = runtime.leaves_vacated_memory_alone().then(|| Vacated::new(protected));
        let index = run.results.lock().add_process(&program, runtime.identity().runtime);
        let (phase_traps, was_sound, last_fault, handled_faults) = Default::default();
        Ok(Some(Self {
            run,
            program,
            index,
            runtime,
            modules,
            tracker,
            probes,
            vacated,
            phase_traps,
            was_sound,
            last_fault,
            handled_faults,
        }))
    }

    /// The other runtimes have threads of their own, without which the child of a fork cannot collect.
    pub fn can_follow_forks(&self) -> bool {
        self.probes.is_some() || self.vacated.is_some()
    }

    /// Lets the program run.
    pub fn begin(&mut self, tracer: &mut Tracer, is_fork: bool) -> Result<(), Error> {
        tracer.pause()?;
        tracer.catch_faults(true);
        if let Some(probes) = self.probes.as_mut().filter(|_| is_fork) {
            probes.after_fork(&mut Child { tracer, tracker: &mut self.tracker })?;
        }
        self.resume(tracer)
    }

    /// Deals with an event that leaves the program what it is, and lets it go on.
    pub fn on_event(&mut self, tracer: &mut Tracer, event: Event, job: &Job) -> Result<(), Error> {
        match event {
            Event::Hit { thread, trap } => self.on_hit(tracer, &thread, trap, job)?,
            Event::Fault { thread, signal, address } => self.on_fault(tracer, &thread, signal, address)?,
            Event::Syscall { thread, number, arguments } => {
                self.vacated.iter_mut().try_for_each(|it| it.on_syscall(tracer, thread, number, arguments))?;
            }
            _ => {
                self.run.lack(
                    "a collection may have gone by unchecked, as a breakpoint was missed or tospace was suspended",
                );
                self.was_sound = false;
            }
        }
        if self.run.is_aborted() { Ok(()) } else { self.resume(tracer) }
    }

    /// Leaves the program paused, and able to run on with no tracer.
    pub fn withdraw(&mut self, tracer: &mut Tracer) -> Result<(), Error> {
        let thread = tracer.pause()?[0];
        // A fault that is yet to be reported may be one of ours. Any other comes again.
        tracer.rewind_unreported()?;
        self.probes.iter_mut().try_for_each(|probes| probes.withdraw(tracer, &thread))?;
        self.vacated.iter_mut().try_for_each(|vacated| vacated.lift(tracer, thread.id))
    }

    pub fn finish(self, exit: Option<&Exited>) {
        let mut results = self.run.results.lock();
        results.add_stubs(self.probes.map(|probes| probes.stubs()).unwrap_or_default());
        if let Some(crash) = self.last_fault.filter(|fault| exit.is_some_and(|exit| exit.signal == Some(fault.signal)))
        {
            results.add_crash(crash);
        }
    }

    fn wants_verification(&self) -> bool {
        self.probes.as_ref().is_none_or(|probes| probes.wants_verification())
    }

    fn resume(&mut self, tracer: &mut Tracer) -> Result<(), Error> {
        self.phase_traps = self.tracker.traps(self.wants_verification() || self.tracker.cycle().in_collection())?;
        let mut traps: Vec<_> = self.probes.iter().flat_map(|probes| probes.stops()).map(execute).collect();
        let own: Vec<_> = self.phase_traps.iter().filter(|trap| !traps.contains(trap)).copied().collect();
        traps.extend(own);
        tracer.set_traps(&traps)?;
        Ok(tracer.resume()?)
    }

    fn on_hit(&mut self, tracer: &mut Tracer, thread: &Thread, trap: Trap, job: &Job) -> Result<(), Error> {
        if self.phase_traps.contains(&trap) {
            let before = self.tracker.cycle().in_collection();
            // Probes ration the verifications, and most damage shows before a collection.
            let is_wanted = !before || self.wants_verification();
            if self.tracker.hit(thread)?.in_collection() != before && is_wanted {
                self.verify(tracer, thread, before, job)?;
            }
        }
        if let Some(probes) = &mut self.probes {
            for finding in probes.hit(&mut Child { tracer, tracker: &mut self.tracker }, thread)? {
                require_memory(tracer, thread)?;
                self.run.report(&self.program, finding, || None);
            }
        }
        Ok(())
    }

    fn on_fault(&mut self, tracer: &mut Tracer, thread: &Thread, signal: i32, address: Address) -> Result<(), Error> {
        let is_vacated = self.vacated.as_ref().is_some_and(|vacated| vacated.explains(tracer, address));
        let child = &mut Child { tracer, tracker: &mut self.tracker };
        let finding = match (&mut self.probes, &mut self.vacated) {
            _ if signal != libc::SIGSEGV => None,
            (_, Some(vacated)) if is_vacated => vacated.on_fault(child, &self.modules, thread, address)?,
            (Some(probes), _) => probes.fault(child, thread, address)?,
            _ => None,
        };
        if finding.is_some() || is_vacated && signal == libc::SIGSEGV {
            if let Some(finding) = finding {
                require_memory(tracer, thread)?;
                self.run.report(&self.program, finding, || Some(self.backtrace(thread)));
            }
            return Ok(tracer.dismiss_fault(thread.id)?);
        }
        let is_handled = signal != libc::SIGABRT && tracer.has_handler(signal);
        self.handled_faults = self.handled_faults.saturating_add(is_handled.into());
        self.last_fault = (!is_handled || self.handled_faults <= HANDLED_FAULTS).then(|| Crash {
            program: self.program.clone(),
            signal,
            address: Some(address).filter(|_| signal != libc::SIGABRT),
            backtrace: self.backtrace(thread),
        });
        Ok(())
    }

    fn backtrace(&self, thread: &Thread) -> Backtrace {
        let managed = self.runtime.frames(&self.modules);
        let mut stack = unwind(&self.modules, thread, managed.as_deref());
        stack.complete &= stack.frames.len() <= MOST_FRAMES;
        stack.frames.truncate(MOST_FRAMES);
        stack.describe(&self.modules, managed.as_deref())()
    }

    /// A thread is held where a collection begins, or `after` it.
    fn verify(&mut self, tracer: &mut Tracer, thread: &Thread, after: bool, job: &Job) -> Result<(), Error> {
        self.vacated.iter_mut().try_for_each(|vacated| vacated.lift(tracer, thread.id))?;
        if !after {
            self.run.results.lock().add_collection(self.index);
            let collections = self.run.results.lock().collections();
            job.advance("checking collections", collections, 0)?;
        }
        let view = Child { tracer, tracker: &mut self.tracker }.view()?;
        let verified = verify(&*view, job)?;
        require_memory(tracer, thread)?;
        let collection = self.tracker.cycle().started;
        match &mut self.vacated {
            Some(vacated) if after => vacated.protect(tracer, thread.id, &*view, collection)?,
            Some(vacated) => vacated.note_cells(&*view),
            None => {}
        }
        // Damage that was there or out of sight before the collection may be anybody's.
        let culprit = if after { self.was_sound.then_some(Culprit::Collector) } else { Some(Culprit::Program) };
        self.was_sound = !after && verified.completeness.is_complete() && verified.findings.is_empty();
        if verified.findings.is_empty() {
            // An address means nothing once the program has ended, and would repeat each reason for each collection.
            verified.completeness.gaps().iter().for_each(|gap| self.run.lack(&gap.reason));
        }
        self.probes.iter_mut().for_each(|probes| probes.verified(verified.objects));
        for finding in verified.findings {
            let message =
                format!("{} collection {collection}, {}", if after { "after" } else { "before" }, finding.message);
            let remedy = remedy(finding.kind, culprit).map(str::to_owned);
            let mut finding = Finding { culprit, message, remedy, ..finding };
            self.probes.iter().for_each(|probes| probes.explain(&mut finding));
            self.run.report(&self.program, finding, || None);
        }
        Ok(())
    }
}

/// A process that is killed while it is stopped loses its memory, and what was read in part looks like damage.
fn require_memory(tracer: &Tracer, thread: &Thread) -> Result<(), Error> {
    Ok(tracer.process().u64(thread.registers.sp()).map(drop)?)
}

fn execute(address: Address) -> Trap {
    Trap { address, thread: None, kind: TrapKind::Execute }
}

fn remedy(kind: FindingKind, culprit: Option<Culprit>) -> Option<&'static str> {
    use FindingKind::*;
    Some(match (kind, culprit?) {
        (MissingBarrier, Culprit::Program) => "make every store into this field go through the write barrier",
        (MissingBarrier, Culprit::Collector) => "have the collector record the old-to-young pointers that it leaves",
        (BadHeader | BadSize, Culprit::Program) => {
            "check the size that the object before it is given, and the bounds of the stores into it"
        }
        (BadHeader | BadSize | LeftoverForwarder, Culprit::Collector) => {
            "check how the collector sizes and copies objects"
        }
        (BadRoot, Culprit::Collector) => "have the collector visit this root",
        (_, Culprit::Collector) => "have the collector visit this field",
        (_, Culprit::Program) => KEEP_IN_ROOT,
    })
}
