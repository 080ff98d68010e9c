//! What `status` says of a JNI handle.

use tospace_testkit::{java, runtime, tempdir};

use crate::*;

#[test]
fn status_names_each_kind_of_handle_with_its_object_and_whether_it_is_valid() {
    let include = |folder| format!("-I{}", runtime("jdk-17").join(folder).display());
    let library = cc("test-vms/java/handles.c", &["-shared", "-fPIC", &include("include"), &include("include/linux")]);
    for (version, collector) in [(8, "Parallel"), (11, "G1"), (17, "Serial"), (21, "G1"), (25, "Z")] {
        let mut subject =
            Subject::ready(&mut java(version, &[&format!("-XX:+Use{collector}GC"), "-Xmx64m"], "Natives"));
        let (handles, folder) = (subject.ask(&format!("handles {}", library.display())), tempdir().unwrap());
        let core = folder.path().join("core").display().to_string();
        run(["dump", &subject.arg(), &core]).ok();
        for target in [subject.arg(), core] {
            let guest = run(["find", &target, "--root", "Natives.GUEST", "--json"]).json()["addresses"][0].take();
            let status = || ["status", &target].into_iter().chain(handles.split(' '));
            let found = run(status().chain(["--json"])).json();
            let facts = |it: &Value| json!(["kind", "name", "valid", "object", "type"].map(|name| &it["native"][name]));
            let held = |name| json!(["handle", name, true, guest, "Natives$Guest"]);
            let empty = |name, valid| json!(["handle", name, valid, null, null]);
            let [global, weak, local] = ["JNI global", "JNI weak global", "JNI local"];
            let valid = [held(global), held(weak), held(local), held(local), empty(weak, true)];
            let expected =
                Vec::from_iter(valid.into_iter().chain([global, weak, local, local].map(|name| empty(name, false))));
            assert_eq!(Vec::from_iter(items(&found["statuses"]).iter().map(facts)), expected, "JDK {version}");
            assert_eq!(found["complete"], true);
            let text = run(status()).ok();
            assert!(
                text.contains("a JNI global handle, valid: Natives$Guest at 0x") && text.contains("no longer valid"),
                "{text}"
            );
        }
    }
}
