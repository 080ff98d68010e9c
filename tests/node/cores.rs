//! Cores: the kernel's, and tospace's own.

use tospace_testkit::*;

use crate::shop::*;

matrix!(a_core_reads_as_the_process_did: node_20 "20", node_26 "26", conda_24 "conda-24");
fn a_core_reads_as_the_process_did(build: &str) {
    let folder = tempdir().unwrap();
    let command = shop_command(build, &[], 300);
    let mut subject = Subject::ready(
        dumpable(&command, folder.path()).envs(command.get_envs().filter_map(|(name, value)| Some((name, value?)))),
    );
    assert_eq!([subject.ask("worker 40"), subject.ask("full")], ["ok"; 2]);
    let compact = folder.path().join("compact");
    run(["dump", &subject.arg(), compact.to_str().unwrap()]).ok();
    for core in [compact, subject.kernel_core(folder.path())] {
        let core = core.to_str().unwrap();
        assert_eq!(counts(&run(["histogram", core, "--json"]).json())["Order"].0, 342);
        assert_sound(&run(["verify", core, "--json"]).json());
    }
}
