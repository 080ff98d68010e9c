//! Containers, and files that have changed since the target started.

use std::fs;
use std::process::Command;

use tospace_testkit::{Server, Subject, eventually, items, java, json, runtime};

use crate::world::{Public, Stops, awkward, follows_nodes, ordinary, under, unshared};

fn only_child(parent: &Subject) -> u32 {
    let children = || fs::read_to_string(format!("/proc/{0}/task/{0}/children", parent.pid())).ok();
    eventually("the child", || children()?.trim().parse().ok())
}

/// Mounts the folder `$1` over the folder `$2`, and runs the rest.
const COVER: &str = r#"mount --bind "$1" "$2"; shift 2; exec "$@""#;

#[test]
fn a_vm_in_a_container_is_read_from_its_own_files() {
    let (inside, outside) = (Public::new(), Public::new());
    inside.semispace();
    fs::copy(awkward(), outside.path("semispace")).unwrap();
    fs::write(outside.path("semispace.tospace.toml"), "not the description").unwrap();
    let contained = under(&[inside.path(""), outside.path("")], &Command::new(outside.path("semispace")));
    let flags = ["unshare", "--map-root-user", "--mount", "--pid", "--kill-child", "sh", "-ec", COVER, "sh"];
    let mut vm = Subject::ready(&mut ordinary(&under(&flags, &contained)));
    let pid = only_child(&vm).to_string();
    follows_nodes(&mut Server::spawn(&mut ordinary(&outside.tospace(&["serve", &pid]))), &mut vm);
    for stops in Stops::BOTH {
        follows_nodes(&mut Server::spawn(&mut stops.tospace(&["serve", &pid])), &mut vm);
    }
}

fn follows_orders(server: &mut Server, jvm: &mut Subject) {
    for (dropping, collecting) in [("drop 1", "young 2"), ("drop 2", "full 1")] {
        assert_eq!([jvm.ask(dropping), jvm.ask("restock")], ["ok", "ok"]);
        let spelled =
            |jvm: &mut Subject| jvm.ask("addresses").split_whitespace().map(str::to_owned).collect::<Vec<_>>();
        let handles = server.call("ref.make", json!({ "addresses": spelled(jvm) }))["handles"].take();
        assert_eq!(jvm.ask(collecting), "ok");
        let refs = server.call("ref.get", json!({ "handles": handles }));
        assert_eq!(items(&refs["refs"]).iter().map(|it| it["address"].clone()).collect::<Vec<_>>(), spelled(jvm));
    }
}

#[test]
fn a_jvm_in_a_pid_namespace_is_followed_with_or_without_perf() {
    for (version, collector) in [(17, "-XX:+UseSerialGC"), (21, "-XX:+UseParallelGC"), (25, "-XX:+UseG1GC")] {
        let shop = java(version, &["-Xmx32m", "-XX:-UsePerfData", collector], "Shop");
        let mut jvm = Subject::ready(&mut unshared(&["--pid", "--kill-child", "--mount-proc"], r#"exec "$@""#, &shop));
        let pid = only_child(&jvm).to_string();
        for stops in Stops::BOTH {
            follows_orders(&mut Server::spawn(&mut stops.tospace(&["serve", &pid])), &mut jvm);
        }
    }
}

#[test]
fn an_executable_may_be_deleted_or_replaced() {
    for is_replaced in [false, true] {
        let public = Public::new();
        let mut vm = Subject::ready(&mut ordinary(&public.semispace()));
        fs::remove_file(public.path("semispace")).unwrap();
        if is_replaced {
            fs::copy(awkward(), public.path("semispace")).unwrap();
        }
        follows_nodes(&mut Server::spawn(&mut ordinary(&public.tospace(&["serve", &vm.arg()]))), &mut vm);
    }
}

#[test]
fn a_jdk_may_be_upgraded_under_a_jvm() {
    let public = Public::new();
    let (home, shop) = (public.path("jdk"), java(17, &[], "Shop"));
    let library_of = |version| {
        let launcher = runtime(&format!("jdk-{version}")).join("bin/java").canonicalize().unwrap();
        launcher.ancestors().nth(2).unwrap().join("lib/server/libjvm.so")
    };
    let installed = library_of(17).ancestors().nth(3).unwrap().to_owned();
    fs::create_dir(&home).unwrap();
    // It fails for links that lead nowhere, which the JVM does not need.
    Command::new("cp")
        .arg("-rL")
        .args(["bin", "conf", "lib"].map(|it| installed.join(it)))
        .arg(&home)
        .output()
        .unwrap();
    let classes = public.copy(shop.get_args().nth(1).unwrap().as_ref());
    let mut command = Command::new(home.join("bin/java"));
    command.args(["-Xmx32m", "-XX:+UseSerialGC", "-XX:-UsePerfData", "-cp"]).arg(classes).arg("Shop");
    let mut jvm = Subject::ready(&mut ordinary(&command));
    let install = |version| {
        fs::remove_file(home.join("lib/server/libjvm.so")).unwrap();
        fs::copy(library_of(version), home.join("lib/server/libjvm.so")).unwrap();
    };
    let serve = public.tospace(&["serve", &jvm.arg()]);

    install(17);
    follows_orders(&mut Server::spawn(&mut ordinary(&serve)), &mut jvm);

    // An ordinary user is left with what memory holds, which is all that questions need.
    install(21);
    assert_eq!(jvm.ask("full 1"), "ok");
    let mut server = Server::spawn(&mut ordinary(&serve));
    let target = server.call("initialize", json!({}))["target"].take();
    assert!(target["version"].as_str().unwrap().starts_with("17"), "{target}");
    assert!(target["capabilities"]["missing"].to_string().contains("replaced"), "{target}");
    assert_eq!(
        items(&server.call("heap.find", json!({ "type": "Shop$Order", "limit": 5000 }))["addresses"]).len(),
        1000
    );
}
