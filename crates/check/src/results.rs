//! Gathers what the processes of a run show, with each finding once.

use std::collections::BTreeMap;
use std::path::Path;

use tospace_protocol::{
    Backtrace, Checked, CheckedProgram, Completeness, Crash, DistinctFinding, Error, Exited, Finding, FindingKind,
    Stub, limits,
};

use crate::suppressions::{Suppressions, line_for, place};

pub struct Results {
    suppressions: Suppressions,
    findings: Vec<DistinctFinding>,
    suppressed: Vec<DistinctFinding>,
    stubs: BTreeMap<String, Stub>,
    programs: Vec<CheckedProgram>,
    crashes: Vec<Crash>,
    pub completeness: Completeness,
    /// Why the first program with a runtime that cannot be checked was not.
    refusal: Option<Error>,
    /// The first error that cut the check of a process short.
    failure: Option<Error>,
}

impl Results {
    pub fn new(suppressions: Suppressions) -> Self {
        let (findings, suppressed, stubs, programs, crashes, refusal, failure) = Default::default();
        let completeness = Completeness::COMPLETE;
        Self { suppressions, findings, suppressed, stubs, programs, crashes, completeness, refusal, failure }
    }

    /// True if the finding is suppressed.
    pub fn add_finding(
        &mut self,
        program: &Path,
        finding: Finding,
        backtrace: impl FnOnce() -> Option<Backtrace>,
    ) -> bool {
        let suppression = self.suppressions.matching(program, &finding);
        let is_same = |known: &&mut DistinctFinding| repeats(known, program, &finding);
        // Damage that names no function may repeat a finding that does, and was suppressed by that name.
        let may_be_suppressed = suppression.is_some() || finding.function.is_none();
        if let Some(known) = self.suppressed.iter_mut().filter(|_| may_be_suppressed).find(is_same) {
            known.count += 1;
            return true;
        }
        let is_suppressed = suppression.is_some();
        let list = if is_suppressed { &mut self.suppressed } else { &mut self.findings };
        if let Some(known) = list.iter_mut().find(is_same) {
            known.count += 1;
        } else if list.len() < limits::FINDINGS {
            let suppression = suppression.unwrap_or_else(|| line_for(program, &finding));
            list.push(DistinctFinding {
                finding,
                program: program.into(),
                count: 1,
                backtrace: backtrace(),
                suppression,
            });
        } else {
            self.completeness.lack(format_args!("only the first {} findings are listed", limits::FINDINGS));
        }
        is_suppressed
    }

    /// A process has begun to be checked. Gives the index of its program.
    pub fn add_process(&mut self, program: &Path, runtime: String) -> usize {
        let index = self.programs.iter().position(|known| known.program == program).unwrap_or_else(|| {
            self.programs.push(CheckedProgram { program: program.into(), runtime, ..Default::default() });
            self.programs.len() - 1
        });
        self.programs[index].processes += 1;
        index
    }

    pub fn add_collection(&mut self, program: usize) {
        self.programs[program].collections += 1;
    }

    pub fn collections(&self) -> u64 {
        self.programs.iter().map(|program| program.collections).sum()
    }

    pub fn add_stubs(&mut self, stubs: Vec<Stub>) {
        for stub in stubs {
            let add =
                |known: &mut Stub| (known.calls, known.probed) = (known.calls + stub.calls, known.probed + stub.probed);
            self.stubs.entry(stub.name.clone()).and_modify(add).or_insert(stub);
        }
    }

    pub fn add_crash(&mut self, crash: Crash) {
        if self.crashes.len() < limits::FINDINGS {
            self.crashes.push(crash);
        }
    }

    pub fn refuse(&mut self, program: &str, why: Error) {
        self.completeness.lack(format_args!("{program} was not checked: {why}"));
        self.refusal.get_or_insert(why);
    }

    pub fn fail(&mut self, error: Error) {
        self.completeness.lack(format_args!("the check was cut short: {error}"));
        self.failure.get_or_insert(error);
    }

    pub fn finish(self, exit: Option<Exited>, nothing_checked: impl FnOnce() -> Error) -> Result<Checked, Error> {
        let collections = self.collections();
        let Self { suppressions, findings, suppressed, stubs, programs, crashes, completeness, refusal, failure } =
            self;
        if let Some(failure) = failure.filter(|_| findings.is_empty()) {
            return Err(failure);
        }
        let runtime = programs.first().ok_or_else(|| refusal.unwrap_or_else(nothing_checked))?.runtime.clone();
        let (unused_suppressions, stubs) = (suppressions.unused(), stubs.into_values().collect());
        Ok(Checked {
            runtime,
            findings,
            suppressed,
            unused_suppressions,
            stubs,
            programs,
            crashes,
            collections,
            exit,
            completeness,
        })
    }
}

/// A finding is told by its source line, in whichever program, and else by its place in the heap.
fn repeats(known: &DistinctFinding, program: &Path, new: &Finding) -> bool {
    let old = &known.finding;
    if new.function.is_some() {
        return (old.kind, &old.function, &old.file, old.line) == (new.kind, &new.function, &new.file, new.line);
    }
    // A bad pointer changes its kind as the memory that it leads to is reused.
    let is_pointer = |kind| {
        use FindingKind::*;
        matches!(kind, StalePointer | FreePointer | InteriorPointer | WildPointer | UnregisteredValue)
    };
    let is_alike = old.kind == new.kind || is_pointer(old.kind) && is_pointer(new.kind);
    known.program == program && is_alike && place(old) == place(new) && (old.function.is_none() || place(new).is_some())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn in_field(kind: FindingKind, field: &str) -> Finding {
        Finding { kind, holder_type: Some("Vector".into()), field: Some(field.into()), ..Finding::default() }
    }

    fn counts(suppressions: &str, findings: impl IntoIterator<Item = Finding>) -> [Vec<u64>; 2] {
        let mut results = Results::new(Suppressions::parse(suppressions).unwrap());
        findings.into_iter().for_each(|finding| _ = results.add_finding("vm".as_ref(), finding, || None));
        [results.findings, results.suppressed].map(|list| list.iter().map(|it| it.count).collect())
    }

    #[test]
    fn one_bad_pointer_is_one_finding_whatever_becomes_of_it() {
        use FindingKind::*;
        let seen = [(StalePointer, "[1]"), (InteriorPointer, "[7]"), (MissingBarrier, "[1]"), (StalePointer, "next")];
        assert_eq!(counts("", seen.map(|(kind, field)| in_field(kind, field))), [vec![2, 1, 1], vec![]]);
    }

    #[test]
    fn a_suppressed_function_hides_its_own_damage_and_no_other_functions() {
        let by = |name: Option<&str>| Finding {
            function: name.map(Into::into),
            ..in_field(FindingKind::MissingBarrier, "[0]")
        };
        assert_eq!(counts("theirs", [Some("theirs"), None, Some("ours")].map(by)), [vec![1], vec![2]]);
    }
}
