//! Runs a program, verifies its heap around each collection, and stops at the first damage.
//!
//! It names no runtime. One that can do more than be verified supplies [`Probes`].

use std::ops::ControlFlow;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use tospace_heap::{HeapView, Tracker, verify};
use tospace_job::Job;
use tospace_protocol::{Address, CheckParams, Checked, Completeness, Culprit, Error, ErrorKind, Finding, FindingKind};
use tospace_runtime::{Probes, Subject};
use tospace_runtimes::{Launched, launch};
use tospace_target::{Event, EventHandler, Snapshot, Thread, Tracer, Trap, TrapKind, run_event_loop};

/// How long after a failed step the program may take to report that it has ended.
const EXIT_TIMEOUT: Duration = Duration::from_millis(100);

/// Runs the program to its end, or kills it at the first finding. The calling thread traces it.
pub fn check(params: &CheckParams, job: &Job) -> Result<Checked, Error> {
    let mut command = Command::new(&params.program);
    command.args(&params.args).envs(&params.env);
    let Launched { mut tracer, runtime, tracker, .. } = launch(command, params.description.as_deref(), job)?;
    let outcome = runtime.zip(tracker).ok_or_else(|| no_runtime(params)).and_then(|(runtime, tracker)| {
        let (tracker, probes) = (tracker?, runtime.probes(params.every_call)?);
        tracer.catch_faults(probes.is_some());
        let (runtime, completeness) = (runtime.identity().runtime, Completeness::COMPLETE);
        let checked = Checked { runtime, findings: Vec::new(), collections: 0, exit: None, completeness };
        let child = Child { tracer: &mut tracer, tracker };
        Run { child, probes, job, checked, phase_traps: Vec::new(), was_sound: false, is_same_program: true }.finish()
    });
    tracer.kill();
    outcome
}

fn no_runtime(params: &CheckParams) -> Error {
    let program = params.program.display();
    let message = format!(
        "{program} has no runtime that tospace knows: name the program itself, not a script or tool that starts it, \
         or give a description of its VM"
    );
    Error::new(ErrorKind::NoRuntime, message)
}

struct Child<'a> {
    tracer: &'a mut Tracer,
    tracker: Tracker,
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

struct Run<'a> {
    child: Child<'a>,
    probes: Option<Box<dyn Probes>>,
    job: &'a Job,
    checked: Checked,
    /// Those of the armed traps that are the scheme's.
    phase_traps: Vec<Trap>,
    /// True if the whole heap was found sound when the collection under way began.
    was_sound: bool,
    /// False after an exec.
    is_same_program: bool,
}

impl EventHandler for Run<'_> {
    fn tracer(&mut self) -> Option<&mut Tracer> {
        Some(self.child.tracer)
    }

    fn job(&self) -> Option<&Job> {
        Some(self.job)
    }

    fn on_event(&mut self, event: Result<Event, Error>) -> Result<ControlFlow<()>, Error> {
        match self.record(event?).and_then(|()| self.resume_unless_done()) {
            // Another thread may end the program while one is held. The next event tells how.
            Err(_) if self.has_ended() => Ok(ControlFlow::Break(())),
            outcome => outcome,
        }
    }
}

impl Run<'_> {
    fn finish(mut self) -> Result<Checked, Error> {
        if self.resume_unless_done()?.is_continue() {
            run_event_loop(&mut self)?;
        }
        Ok(self.checked)
    }

    fn has_ended(&mut self) -> bool {
        if let Ok(Some(Event::Exited(exit))) = self.child.tracer.wait(Some(EXIT_TIMEOUT)) {
            self.checked.exit = Some(exit);
        }
        self.checked.exit.is_some()
    }

    fn resume_unless_done(&mut self) -> Result<ControlFlow<()>, Error> {
        if !self.checked.findings.is_empty() || self.checked.exit.is_some() {
            return Ok(ControlFlow::Break(()));
        }
        self.job.advance("checking collections", self.checked.collections, 0)?;
        if self.is_same_program {
            self.arm()?;
        }
        self.child.tracer.resume()?;
        Ok(ControlFlow::Continue(()))
    }

    fn record(&mut self, event: Event) -> Result<(), Error> {
        match event {
            Event::Hit { thread, trap } => self.hit(&thread, trap)?,
            Event::Fault { thread, address, .. } => {
                self.checked.findings.extend(self.probes.as_mut().and_then(|probes| probes.fault(&thread, address)));
            }
            Event::Syscall { .. } => {}
            Event::Missed { .. } | Event::Suspend => {
                self.checked.completeness.lack(
                    "a collection may have gone by unchecked, as a breakpoint was missed or tospace was suspended",
                );
                self.was_sound = false;
            }
            Event::Exec => {
                self.probes = None;
                self.checked.completeness.lack("the program called exec, and the new program was not checked");
                self.is_same_program = false;
            }
            Event::Exited(exit) => self.checked.exit = Some(exit),
        }
        Ok(())
    }

    fn arm(&mut self) -> Result<(), Error> {
        let wanted = self.probes.as_ref().is_none_or(|probes| probes.wants_verification());
        self.phase_traps = self.child.tracker.traps(wanted || self.child.tracker.cycle().in_collection())?;
        let mut traps: Vec<_> = self.probes.iter().flat_map(|probes| probes.stops()).map(execute).collect();
        let own: Vec<_> = self.phase_traps.iter().filter(|trap| !traps.contains(trap)).copied().collect();
        traps.extend(own);
        Ok(self.child.tracer.set_traps(&traps)?)
    }

    fn hit(&mut self, thread: &Thread, trap: Trap) -> Result<(), Error> {
        if self.phase_traps.contains(&trap) {
            let before = self.child.tracker.cycle();
            let now = self.child.tracker.hit(thread)?;
            let ended = before.in_collection() && !now.in_collection();
            if ended || now.in_collection() && !before.in_collection() {
                self.checked.collections += u64::from(!ended);
                self.verify(ended)?;
            }
        }
        if let Some(probes) = self.probes.as_mut().filter(|_| self.checked.findings.is_empty()) {
            self.checked.findings = probes.hit(&mut self.child, thread)?;
        }
        Ok(())
    }

    fn verify(&mut self, after: bool) -> Result<(), Error> {
        let verified = verify(&*self.child.view()?, self.job)?;
        // Damage that was out of sight before the collection may be anybody's.
        let culprit = if after { self.was_sound.then_some(Culprit::Collector) } else { Some(Culprit::Program) };
        self.was_sound = !after && verified.completeness.is_complete();
        if verified.findings.is_empty() {
            // An address means nothing once the program has ended, and would repeat each reason for each collection.
            verified.completeness.gaps().iter().for_each(|gap| self.checked.completeness.lack(&gap.reason));
        }
        if let Some(probes) = &mut self.probes {
            probes.verified(verified.objects);
        }
        let when =
            format!("{} collection {}", if after { "after" } else { "before" }, self.child.tracker.cycle().started);
        for finding in verified.findings {
            let (message, remedy) = (format!("{when}, {}", finding.message), remedy(finding.kind, culprit));
            let mut finding = Finding { culprit, message, remedy: remedy.map(str::to_owned), ..finding };
            self.probes.iter().for_each(|probes| probes.explain(&mut finding));
            self.checked.findings.push(finding);
        }
        Ok(())
    }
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
        (_, Culprit::Program) => {
            "keep the value in a root across every call that can collect, and read it back afterwards"
        }
    })
}
