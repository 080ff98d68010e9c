//! Programs whose heaps tospace does not know are refused with the reason, and still have their threads listed.

use std::process::Command;

use tospace_testkit::{Subject, ghc, output_of, run, tempdir};

#[test]
fn each_refusal_names_its_cause() {
    let folder = tempdir().unwrap();
    let stripped = folder.path().join("stripped");
    output_of(Command::new("strip").arg(ghc::build("Shop", &[])).arg("-o").arg(&stripped));
    let refused = [
        (Command::new(stripped), "was stripped"),
        (Command::new(ghc::build("Shop", &["-dynamic"])), "without -dynamic"),
        (ghc::shop(false, &["--nonmoving-gc"]), "without --nonmoving-gc"),
    ];
    for (mut command, cause) in refused {
        let subject = Subject::ready(&mut command);
        let refusal = run(["histogram", &subject.arg()]);
        assert!(refusal.status == Some(2) && refusal.stderr.contains(cause), "{refusal:?}");
        assert!(run(["threads", &subject.arg()]).ok().contains(&subject.arg()));
    }
}
