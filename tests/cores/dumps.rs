//! `tospace dump` as a core.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use tospace_testkit::*;

use crate::corpse::*;

#[test]
fn a_dump_is_small_private_and_read_by_gdb() {
    let corpse = Corpse::start();
    // gcore reads every untouched page, which leaves them all mapped to the kernel's page of zeros.
    corpse.subject.gcore(&corpse.folder);
    let (rss, core) = (corpse.subject.rss(), corpse.dump());
    let metadata = core.metadata().unwrap();
    assert!(metadata.len() * 10 <= rss * 12, "{} bytes for an RSS of {rss}", metadata.len());
    assert_eq!(metadata.permissions().mode() & 0o777, 0o600);

    let words = format!("printf \"%ld %ld\\n\", *(long *){0}, *(long *)({0} + 100000)", corpse.facts["sparse"]);
    let text = gdb(&corpse.executable, &core, &[r#"printf "%s, %s\n", relocated[0], motto.text"#, &words]);
    assert!(text.ends_with("as written, read-only bytes\n1 0\n"), "{text}");

    let threads = |mut server: Server| server.call("target.threads", json!({}));
    assert_eq!(threads(open(&core)), threads(Server::attached(corpse.subject.pid())));
}

#[test]
fn a_dump_may_have_more_than_65535_segments() {
    let corpse = Corpse::start_with(&[], &["66000"], |_| ());
    let core = corpse.dump();
    assert!(output_of(Command::new("readelf").arg("-h").arg(&core)).contains("65535 (66"));
    let mut server = open(&core);
    assert_holds(&mut server, corpse.facts["sparse"] + 66_000 * 8192 - 8, [[0; 8], 66_001u64.to_le_bytes()].concat());
    assert_holds(&mut server, corpse.facts["shared"], "shared");
}

#[test]
fn a_failed_dump_leaves_the_old_file_and_the_process_as_they_were() {
    let corpse = Corpse::start();
    let folder = tempdir().unwrap();
    let path = folder.path().join("old.core");
    fs::write(&path, "precious").unwrap();
    for blocks in ["8", "2200"] {
        let mut limited = Command::new("sh");
        limited.args(["-c", r#"trap '' XFSZ; ulimit -f "$0"; exec "$@""#, blocks]).arg(binary());
        let outcome = Run::of(limited.args(["dump", &corpse.subject.arg()]).arg(&path));
        assert!(outcome.status == Some(2) && outcome.stderr.contains("old.core"), "{outcome:?}");
    }
    let redacted = Run::of(tospace(["dump", &corpse.subject.arg(), "--redact"]).arg(&path));
    assert!(redacted.status == Some(2) && redacted.stderr.contains("cannot be redacted"), "{redacted:?}");
    assert_eq!(fs::read_to_string(&path).unwrap(), "precious");
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    assert!(corpse.subject.finish().0.success());
}
