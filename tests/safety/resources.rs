//! tospace short of memory, threads or descriptors: the right answer or a clear error, and the target runs on.

use std::fs;
use std::process::Command;

use tospace_testkit::vms::semispace;
use tospace_testkit::{Run, Server, Subject, Value, items, json, rounds, tempdir, tospace};

use crate::world::{Public, as_user, await_release, follows_nodes, under, unshared, vm_with_nodes};

const MIB: u64 = 1 << 20;
/// A tmpfs, so there is no room for scratch files.
const NO_DISK: &str = "/dev/shm";

/// A VM with a list of `nodes`, and the bytes in them by its own count.
fn vm_with_list(nodes: usize) -> (Subject, u64) {
    let mut vm = semispace().start(&["--heap", "64M", &format!("chain = list({nodes})")]);
    let counts = vm.ask("count()");
    let bytes = counts.split(' ').find_map(|it| it.strip_prefix(&format!("Node:{nodes}:"))).unwrap().parse().unwrap();
    (vm, bytes)
}

fn limited(limit: &str, args: &[&str]) -> Command {
    let mut command = under(&["prlimit", limit, "--core=0"], &tospace(args));
    command.env("RAYON_NUM_THREADS", "2");
    command
}

/// Whether `retained --root chain` answered. If so it was right, and if not it named one of `causes`.
#[track_caller]
fn answers_or_names(command: &mut Command, vm: &mut Subject, bytes: u64, causes: &[&str]) -> bool {
    let run = Run::of(command);
    await_release(vm);
    vm.run("p = nil");
    if run.status == Some(0) {
        let answer = run.json();
        assert_eq!((&answer["objects"][0]["retained"], &answer["complete"]), (&json!(bytes), &json!(true)));
        return true;
    }
    let is_clear = causes.iter().any(|cause| run.stderr.contains(cause)) && !run.stderr.contains("panicked");
    assert!(run.status == Some(2) && is_clear, "{command:?}: {run:?}");
    false
}

fn retained(pid: &str) -> [&str; 5] {
    ["retained", pid, "--root", "chain", "--json"]
}

#[test]
fn every_limit_on_data_and_address_space() {
    let (mut vm, bytes) = vm_with_list(300_000);
    let pid = vm.arg();
    // Below this much address space the dynamic loader fails.
    let program = fs::metadata(tospace_testkit::binary()).unwrap().len().min(96 * MIB);
    for (resource, least) in [("data", 4 * MIB), ("as", program)] {
        let limits = (0..).map(|step| least + step * rounds(4 << 20, 256 << 10) as u64).take(1000);
        let is_enough = |&limit: &u64| {
            let mut command = limited(&format!("--{resource}={limit}"), &retained(&pid));
            answers_or_names(command.env("TMPDIR", NO_DISK), &mut vm, bytes, &["out of memory", "ulimit -v"])
        };
        assert!(limits.clone().find(is_enough).is_some(), "{resource}");
    }
}

#[test]
fn every_limit_on_descriptors() {
    let (mut vm, bytes) = vm_with_list(100_000);
    let pid = vm.arg();
    let is_enough = |limit: &usize| {
        let mut command = limited(&format!("--nofile={limit}"), &retained(&pid));
        answers_or_names(&mut command, &mut vm, bytes, &["Too many open files"])
    };
    assert!((4..40).find(is_enough).is_some());
}

#[test]
fn every_limit_on_threads() {
    // Root is exempt from the limit, and it counts all of a user's threads. A new user namespace has its own count.
    let as_new_user = |command: &Command| match nix::unistd::getuid().is_root() {
        true => as_user(60_000 + std::process::id() % 5000, command),
        false => under(&["unshare", "--user"], command),
    };
    let (public, (mut vm, bytes)) = (Public::new(), vm_with_list(100_000));
    let core = public.path("core").display().to_string();
    Run::of(&mut tospace(["dump", &vm.arg(), &core])).ok();
    fs::set_permissions(&core, std::os::unix::fs::PermissionsExt::from_mode(0o644)).unwrap();
    let (executable, description) = (public.copy(&semispace().executable), public.copy(&semispace().description));
    let mut ask = public.tospace(&retained(&core));
    ask.arg("--executable").arg(executable).arg("--description").arg(description);
    let is_enough = |limit: &usize| {
        let mut command = as_new_user(&under(&["prlimit", &format!("--nproc={limit}")], &ask));
        answers_or_names(command.env("RAYON_NUM_THREADS", "4"), &mut vm, bytes, &["ulimit -u"])
    };
    assert!((1..20).find(is_enough).is_some());
}

fn kilobytes(pid: u32, field: &str) -> u64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    status
        .lines()
        .find_map(|line| line.strip_prefix(field))
        .unwrap()
        .trim_matches([':', '\t', ' ', 'k', 'B'])
        .parse()
        .unwrap()
}

/// The request fails for want of memory, and both the target and the server go on.
fn runs_out_and_goes_on(command: &mut Command, vm: &mut Subject) {
    let mut server = Server::spawn(command.env("TMPDIR", NO_DISK));
    for _ in 0..2 {
        let error = server.refused("heap.retained", json!({ "root": "chain" }));
        assert!(error.kind == "limit-exceeded" && error.message.contains("out of memory"), "{error:?}");
        await_release(vm);
        let shown = server.call("object.read", json!({ "address": tospace_testkit::hex(vm.address_of("chain")) }));
        assert_eq!(shown["type"], "Node");
    }
}

/// The graph of this list takes about 60 MB.
const LONG: usize = 1_500_000;

#[test]
fn a_server_that_runs_out_of_memory_in_a_pause_resumes_the_target_and_goes_on() {
    let (mut vm, _) = vm_with_list(LONG);
    let pid = vm.arg();
    runs_out_and_goes_on(&mut limited(&format!("--data={}", 40 * MIB), &["serve", &pid]), &mut vm);
    runs_out_and_goes_on(&mut tospace(["serve", &pid, "--max-memory", "20M"]), &mut vm);

    runs_out_and_goes_on(&mut limited(&address_space(&pid, 20 * MIB), &["serve", &pid]), &mut vm);
}

/// The limit that leaves a server so much address space.
fn address_space(pid: &str, room: u64) -> String {
    let mut idle = Server::spawn(&mut limited("--as=800000000", &["serve", pid]));
    idle.call("initialize", json!({}));
    // An eighth of the limit is the reserve.
    let needed = (kilobytes(idle.pid(), "VmSize") << 10) - 100_000_000;
    format!("--as={}", (needed + room) * 8 / 7)
}

#[test]
fn one_buffer_that_is_larger_than_the_reserve_fails_only_its_request() {
    let (mut vm, _) = vm_with_list(LONG);
    let (pid, chain) = (vm.arg(), tospace_testkit::hex(vm.address_of("chain")));
    for limit in [format!("--data={}", 40 * MIB), address_space(&pid, 30 * MIB)] {
        let mut server = Server::spawn(limited(&limit, &["serve", &pid]).env("TMPDIR", NO_DISK));
        for (method, params) in [
            ("heap.statusAt", json!({ "addresses": vec![&chain; 300_000] })),
            ("heap.statusAt", json!({ "padding": " ".repeat(60 << 20) })),
            ("memory.read", json!({ "address": chain, "length": 16 * MIB })),
            ("heap.find", json!({ "type": "Node", "hold": true })),
        ] {
            let error = server.refused(method, params);
            assert!(error.kind == "limit-exceeded" && error.message.contains("memory"), "{limit} {method}: {error:?}");
            await_release(&vm);
            assert_eq!(server.call("object.read", json!({ "address": chain }))["type"], "Node");
        }
    }
}

/// The graph of a core is kept, so that it can be looked at.
fn spills(command: &mut Command, bytes: u64, most: u64) {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let mut server = Server::spawn(command.env("TMPDIR", folder.path()));
    assert_eq!(server.call("heap.retained", json!({ "root": "chain" }))["objects"][0]["retained"], bytes);
    let anonymous = kilobytes(server.pid(), "RssAnon") << 10;
    let maps = fs::read_to_string(format!("/proc/{}/maps", server.pid())).unwrap();
    assert!(anonymous < most && maps.contains(folder.path().to_str().unwrap()), "{anonymous}\n{maps}");
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}

/// `command`, where the files of the root cgroup say that 40 MB are free.
fn in_a_full_cgroup(command: &Command) -> Command {
    let script = r#"for group in $(awk '$3 ~ /^cgroup/ { print $2 }' /proc/mounts); do
            mount -t tmpfs none $group
            echo 1000000000 > $group/memory.max
            echo 990000000 > $group/memory.current
            echo inactive_file 30000000 > $group/memory.stat
        done
        exec "$@""#;
    unshared(&["--mount"], script, command)
}

#[test]
fn the_graph_goes_to_scratch_files_past_the_budget() {
    let ((mut vm, bytes), folder) = (vm_with_list(LONG), tempdir().unwrap());
    let (pid, core) = (vm.arg(), folder.path().join("core").display().to_string());
    Run::of(&mut tospace(["dump", &pid, &core])).ok();
    spills(&mut tospace(["serve", &core, "--max-memory", "20MB"]), bytes, 20_000_000);
    spills(&mut in_a_full_cgroup(&tospace(["serve", &core])), bytes, 40_000_000);
    runs_out_and_goes_on(&mut in_a_full_cgroup(&tospace(["serve", &core])), &mut vm);
}

#[test]
fn a_server_with_no_descriptors_left_refuses_new_clients_and_serves_the_old() {
    let (mut vm, folder) = (vm_with_nodes(), tempdir().unwrap());
    let socket = folder.path().join("socket");
    let _server =
        Subject::spawn(&mut limited("--nofile=48", &["serve", &vm.arg(), "--socket", socket.to_str().unwrap()]));
    let mut first = Server::connect(&socket);
    first.call("initialize", json!({}));
    let mut others = Vec::from_iter((0..24).map(|_| Server::connect(&socket)));
    let error = others.last_mut().unwrap().response().unwrap_err();
    assert!(error.kind == "limit-exceeded" && error.message.contains("ulimit -n"), "{error:?}");
    follows_nodes(&mut first, &mut vm);
}

#[test]
fn the_oom_killer_prefers_tospace_and_not_what_it_launches() {
    let score = |pid: &Value| fs::read_to_string(format!("/proc/{pid}/oom_score_adj")).unwrap();
    let mut server = Server::spawn(&mut under(&["choom", "-n", "700", "--"], &tospace(["serve"])));
    let launched = server.call("target.launch", json!({ "program": semispace().executable }));
    assert_eq!([score(&server.pid().into()), score(&launched["pid"])], ["1000\n", "700\n"]);
    assert!(!items(&server.call("heap.state", json!({}))["spaces"]).is_empty());
}
