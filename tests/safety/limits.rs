//! Each stated limit, under caps on the server's memory and processor time that the refused work would pass.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use tospace_testkit::vms::semispace;
use tospace_testkit::{Run, Server, Subject, Value, hex, items, json, output_of, rounds, run, tempdir, tospace};

use crate::world::{awkward, under, vm_with_nodes};

const MIB: usize = 1 << 20;
/// What an idle server and its threads' stacks fit into, with a little room.
const SMALL: usize = 48 * MIB;

/// `RLIMIT_DATA` counts all that is private and writable. `RLIMIT_AS` would count what malloc only reserves, too.
fn capped(bytes: usize, seconds: u32, args: &[&str]) -> Command {
    let caps = ["prlimit", &format!("--data={bytes}"), &format!("--cpu={seconds}"), "--core=0"];
    let mut command = under(&caps, &tospace(args));
    // Each worker's stack counts, so there must be as many on every machine.
    command.env("RAYON_NUM_THREADS", "2");
    // Scratch files would get round the cap, and none is made in a tmpfs.
    command.env("TMPDIR", "/dev/shm");
    command
}

fn serve(bytes: usize, seconds: u32, subject: &Subject) -> Server {
    Server::spawn(&mut capped(bytes, seconds, &["serve", &subject.arg()]))
}

/// The next response is a refusal, and the request after it is answered.
#[track_caller]
fn assert_refusal(server: &mut Server, kind: &str, words: &str) {
    let error = server.response().expect_err(words);
    assert!(error.kind == kind && error.message.contains(words), "{error:?}");
    assert_eq!(server.call("initialize", json!({}))["protocolVersion"], 1);
}

/// A request of exactly `length` bytes.
fn padded_request(length: usize) -> String {
    let (start, end) = (r#"{"id":1,"method":"initialize","padding":""#, r#""}"#);
    [start, &"x".repeat(length - start.len() - end.len()), end].concat()
}

#[test]
fn the_cap_binds() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("request");
    fs::write(&path, format!("Content-Length: {}\r\n\r\n{}", 64 * MIB, padded_request(64 * MIB))).unwrap();
    let starved = Run::of(capped(SMALL, 20, &["serve"]).stdin(File::open(path).unwrap()));
    assert!(!starved.stdout.contains("protocolVersion") && format!("{starved:?}").contains("memory"), "{starved:?}");
}

#[test]
fn frame_size() {
    let mut server = Server::spawn(&mut capped(SMALL, 20, &["serve"]));
    server.write(format!("Content-Length: {}\r\n\r\n", 64 * MIB + 1).as_bytes());
    let error = server.response().unwrap_err();
    assert!(error.kind == "frame-too-large" && error.message.contains("limit of 67108864"), "{error:?}");
    server.write(padded_request(64 * MIB + 1).as_bytes());
    assert_eq!(server.call("initialize", json!({}))["protocolVersion"], 1);

    let mut server = Server::spawn(&mut capped(SMALL + 128 * MIB, 20, &["serve"]));
    server.write_frame(&padded_request(64 * MIB));
    assert_eq!(server.response().unwrap()["protocolVersion"], 1);
}

#[test]
fn a_frame_of_many_small_values_takes_no_more_memory_than_its_text() {
    let (mut server, list) = (Server::spawn(&mut capped(SMALL, 20, &["serve"])), format!("[{}0]", "0,".repeat(MIB)));
    server.write_frame(&format!(r#"{{"method":"$/cancelRequest","params":{{"id":{list}}}}}"#));
    server.write_frame(&format!(r#"{{"id":{list},"method":"initialize"}}"#));
    assert_refusal(&mut server, "invalid-request", "a string or a number");
    server.write_frame(&format!(r#"{{"id":1,"method":"initialize","params":{{"client":{list}}}}}"#));
    assert_eq!(server.response().unwrap()["protocolVersion"], 1);
}

#[test]
fn nesting() {
    let mut server = Server::spawn(&mut capped(SMALL, 10, &["serve"]));
    let nested = |levels: usize| {
        let (open, close, text) = ("[".repeat(levels - 2), "]".repeat(levels - 2), r#"[{\"\\"#.repeat(100));
        format!(r#"{{"id":1,"method":"initialize","params":{{"text":"{text}","list":{open}{close}}}}}"#)
    };
    for levels in [129, 1_000_000] {
        server.write_frame(&nested(levels));
        assert_refusal(&mut server, "limit-exceeded", "limit of 128 levels");
    }
    server.write_frame(&nested(128));
    assert_eq!(server.response().unwrap()["protocolVersion"], 1);
}

#[test]
fn read_length() {
    let mut vm = semispace().start(&["--heap", "32M", "v = vector(2200000)"]);
    let start = vm.address_of("v") + 64;
    let read = |length: usize| json!({ "address": hex(start), "length": length });
    let mut server = serve(SMALL, 10, &vm);
    for length in [16 * MIB + 1, 1 << 40, usize::MAX] {
        server.send("memory.read", read(length));
        assert_refusal(&mut server, "limit-exceeded", "limit of 16777216");
    }
    let fields = |count: usize| json!({ "address": hex(start - 64), "count": count });
    server.send("object.read", fields(100_001));
    assert_refusal(&mut server, "limit-exceeded", "limit of 100000");
    drop(server);

    let mut server = serve(SMALL + 160 * MIB, 30, &vm);
    assert!(server.call("memory.read", read(16 * MIB))["hex"] == "0".repeat(32 * MIB));
    assert_eq!(items(&server.call("object.read", fields(100_000))["fields"]).len(), 100_000);
}

#[test]
fn handles() {
    let vm = semispace().start(&["--heap", "160M", "l = list(4000001)"]);
    let hold = |limit: usize| json!({ "type": "Node", "hold": true, "limit": limit });
    // The addresses fit under this cap, and their handles would not.
    let mut server = serve(SMALL + 128 * MIB, 30, &vm);
    server.send("heap.find", hold(4_000_001));
    assert_refusal(&mut server, "limit-exceeded", "limit of 4000000");
    assert_eq!(server.call("session.stats", json!({}))["mapped"], 0);
    drop(server);

    // A debug build takes a quarter of a minute to make them all.
    let (mut server, most) = (serve(2048 * MIB, 120, &vm), rounds(40_000, 4_000_000));
    assert_eq!(items(&server.call("heap.find", hold(most))["handles"]).len(), most);
}

/// `core`, with the file size of its last segment changed so that it ends at `length`.
fn declaring(length: u64, core: &[u8]) -> Vec<u8> {
    let last = 64 + 56 * (usize::from(u16::from_le_bytes([core[56], core[57]])) - 1);
    let size = length - u64::from_le_bytes(core[last + 8..][..8].try_into().unwrap());
    let mut changed = core.to_vec();
    changed[last + 32..last + 48].copy_from_slice([size.to_le_bytes(); 2].as_flattened());
    changed
}

fn compressed(tool: &str, bytes: &[u8], folder: &Path) -> Vec<u8> {
    let (plain, packed) = (folder.join("plain"), folder.join("packed"));
    fs::write(&plain, bytes).unwrap();
    output_of(Command::new(tool).args(["-1", "-c"]).arg(plain).stdout(Stdio::from(File::create(&packed).unwrap())));
    fs::read(packed).unwrap()
}

#[test]
fn decompressed_size() {
    let (vm, folder) = (vm_with_nodes(), tempdir().unwrap());
    let path = folder.path().join("core");
    run(["dump", &vm.arg(), path.to_str().unwrap()]).ok();
    let core = fs::read(&path).unwrap();
    let mut server = Server::spawn(&mut capped(SMALL + 16 * MIB, 8, &["serve"]));
    for tool in ["gzip", "zstd", "lz4"] {
        let zeros = compressed(tool, &vec![0; 16 * MIB], folder.path());
        // The zeros would take many times the cap to expand.
        let write = |core: &[u8], copies: usize| {
            let mut file = File::create(&path).unwrap();
            file.write_all(&compressed(tool, core, folder.path())).unwrap();
            (0..copies).for_each(|_| file.write_all(&zeros).unwrap());
            json!({ "path": path })
        };
        server.send("target.openCore", write(&declaring((128 << 30) + 1, &core), 2000));
        assert_refusal(&mut server, "limit-exceeded", "limit of 128 GiB");
        server.send("target.openCore", write(&core, 2000));
        assert_refusal(&mut server, "bad-core", "past the end");

        // More than the cap on memory is expanded, and the rest is missing, as in any core that was cut short.
        server.call("target.openCore", write(&declaring(128 << 30, &core), 5));
        assert_eq!(items(&server.call("heap.find", json!({ "type": "Node" }))["addresses"]).len(), 100);
        server.call("target.detach", json!({}));
    }

    let asks_for_a_2_gib_window = [0x28, 0xb5, 0x2f, 0xfd, 0, 21 << 3, 1, 0, 0];
    fs::write(&path, asks_for_a_2_gib_window).unwrap();
    server.send("target.openCore", json!({ "path": path }));
    assert_refusal(&mut server, "limit-exceeded", "limit of 128 MiB");
}

#[test]
fn segments_in_a_core() {
    let (vm, folder) = (vm_with_nodes(), tempdir().unwrap());
    let path = folder.path().join("core");
    run(["dump", &vm.arg(), path.to_str().unwrap()]).ok();
    let mut core = fs::read(&path).unwrap();
    // A section header gives the count, and the table moves to the end, where a hole supplies unused entries.
    let (end, table) = (core.len() as u64, core[64..][..56 * usize::from(core[56])].to_vec());
    core[32..48].copy_from_slice([end + 64, end].map(u64::to_le_bytes).as_flattened());
    core[56..58].fill(0xff);
    let listing = |count: u32| {
        fs::write(&path, [&core[..], &[0; 44], &count.to_le_bytes(), &[0; 16], &table].concat()).unwrap();
        resize(&path, end as usize + 64 + 56 * count as usize);
        json!({ "path": path })
    };
    let mut server = Server::spawn(&mut capped(SMALL, 10, &["serve"]));
    server.send("target.openCore", listing(8_000_001));
    assert_refusal(&mut server, "limit-exceeded", "limit of 8000000 segments");

    let mut server = Server::spawn(&mut capped(SMALL + 448 * MIB, 30, &["serve"]));
    server.call("target.openCore", listing(8_000_000));
    assert_eq!(items(&server.call("heap.find", json!({ "type": "Node" }))["addresses"]).len(), 100);
}

fn resize(path: &Path, length: usize) {
    File::options().write(true).open(path).unwrap().set_len(length as u64).unwrap();
}

fn pad(path: &Path, length: usize) {
    let mut bytes = fs::read(path).unwrap();
    bytes.resize(length, b' ');
    fs::write(path, bytes).unwrap();
}

/// `method` takes the file at `path` up to `limit` bytes, and no further. Gives its answer.
fn stored_file(vm: &Subject, method: &str, path: PathBuf, limit: usize) -> Value {
    let (params, whole) = (json!({ "path": path }), fs::read(&path).unwrap());
    resize(&path, limit + 1);
    let mut server = serve(SMALL, 10, vm);
    server.send(method, params.clone());
    assert_refusal(&mut server, "limit-exceeded", &format!("limit of {} MiB", limit / MIB));
    drop(server);

    fs::write(&path, whole).unwrap();
    pad(&path, limit);
    serve(SMALL + 2 * limit, 60, vm).call(method, params)
}

#[test]
fn baseline_size() {
    let (vm, folder) = (vm_with_nodes(), tempdir().unwrap());
    let path = folder.path().join("baseline");
    run(["native", "baseline", &vm.arg(), path.to_str().unwrap()]).ok();
    assert_eq!(stored_file(&vm, "native.diff", path, 1024 * MIB)["threads"], 0);
}

#[test]
fn histogram_size() {
    let (vm, folder) = (vm_with_nodes(), tempdir().unwrap());
    let path = folder.path().join("histogram");
    fs::write(&path, run(["histogram", &vm.arg(), "--json"]).ok()).unwrap();
    assert_eq!(stored_file(&vm, "heap.compare", path, 256 * MIB)["types"], json!([]));
}

#[test]
fn named_baselines() {
    let subject = Subject::ready(&mut Command::new(awkward()));
    let mut server = serve(SMALL, 60, &subject);
    for name in (0..1000).chain([7]) {
        server.call("native.baseline", json!({ "name": name.to_string() }));
    }
    server.send("native.baseline", json!({ "name": "one more" }));
    assert_refusal(&mut server, "limit-exceeded", "at most 1000");
}

#[test]
fn description_size() {
    let (vm, folder) = (vm_with_nodes(), tempdir().unwrap());
    let path = folder.path().join("description");
    fs::copy(semispace().description, &path).unwrap();
    pad(&path, MIB);
    let mut server = Server::spawn(&mut capped(SMALL, 10, &["serve"]));
    server.call("target.attach", json!({ "pid": vm.pid(), "description": path }));
    assert_eq!(items(&server.call("heap.find", json!({ "type": "Node" }))["addresses"]).len(), 100);
    server.call("target.detach", json!({}));
    for length in [MIB + 1, 1 << 40] {
        resize(&path, length);
        let error = server.refused("target.attach", json!({ "pid": vm.pid(), "description": path }));
        assert!(error.message.contains("1048576 bytes") || error.message.contains("limit of 1 MiB"), "{error:?}");
    }
}
