//! Call sites as a person reads them.

use super::*;

#[test]
fn three_leaks_of_a_jvm_are_labelled_by_the_applications_lines() {
    let source = fs::read_to_string(repo("test-vms/java/OffHeap.java")).unwrap();
    let mut subject = Subject::ready(&mut tospace_testkit::java(21, &["-Xmx64m", "-Xint"], "OffHeap"));
    let mut command = Command::new("sh");
    command.args(["-c", "exec \"$0\" native track --exact --limit 3 \"$1\" 2>&1"]);
    let mut tracker = Subject::spawn(command.arg(tospace_testkit::binary()).arg(subject.arg()));
    assert!(tracker.line().contains("Ctrl-C ends"));
    subject.ask("");
    tracker.signal(Signal::SIGINT);
    tracker.skip_to("tracked, exact");
    for (method, call) in [("index", "\"allocateMemory\""), ("receive", "allocateDirect"), ("compress", "new Deflater")]
    {
        let line = source.lines().position(|line| line.contains(call)).unwrap() + 1;
        let mut lines = std::iter::repeat_with(|| tracker.line()).skip_while(String::is_empty);
        let heading = lines.next().unwrap();
        assert!(heading.ends_with(&format!(", from OffHeap.{method} at OffHeap.java:{line}")), "{heading}");
        let stack: Vec<_> = lines.take_while(|line| line.starts_with("  ")).collect();
        assert!(stack.len() <= 11 && stack.last().unwrap().ends_with("frames: --all lists them"), "{stack:#?}");
    }
}

#[test]
fn the_c_and_cxx_libraries_are_no_label() {
    let plugin = cc("test-vms/native/plugin.cc", &["-shared", "-fPIC", "-lstdc++", "-DLEAKER=first", "-DTHROWS"]);
    let mut subject = Subject::ready(&mut books());
    let mut server = tracking(&subject, "exact");
    subject.ask(&format!("plugin {} 10", plugin.display()));
    let snapshot = snapshot(&mut server);
    let leaks = items(&snapshot["sites"]).iter().filter(|site| functions(site).contains(&"first"));
    let labels: Vec<_> = leaks.map(|site| functions(site)[number(&site["applicationFrame"]) as usize]).collect();
    assert_eq!(labels, ["first"; 3]);
}
