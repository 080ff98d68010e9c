//! End-to-end tests of the questions that read a whole heap, on any runtime.

mod barriers;
mod compare;
mod damage;
mod holders;
mod interior;
mod promotions;
mod stops;

use std::fs::File;
use std::os::unix::fs::FileExt;

use tospace_testkit::*;

const COLLECTORS: [(u32, &str); 3] = [(17, "Serial"), (21, "Parallel"), (25, "G1")];

/// 1,000 orders in a heap so low that a compressed reference is the address itself.
fn shop(jdk: u32, collector: &str, flags: &[&str]) -> Subject {
    let collector = format!("-XX:+Use{collector}GC");
    let usual = [&collector, "-Xms32m", "-Xmx32m", "-XX:ParallelGCThreads=2"];
    let quiet = (jdk >= 24).then_some("--sun-misc-unsafe-memory-access=allow");
    let flags: Vec<_> = usual.into_iter().chain(quiet).chain(flags.iter().copied()).collect();
    Subject::ready(&mut java(jdk, &flags, "Shop"))
}

fn orders(shop: &mut Subject) -> Vec<u64> {
    shop.ask("addresses").split(' ').map(unhex).collect()
}

/// Pauses again and again until `find` succeeds while the collector copies, and leaves the target paused there.
fn pause_while_copying<T>(server: &mut Server, what: &str, find: impl Fn(&mut Server) -> Option<T>) -> T {
    eventually(what, || {
        server.call("target.pause", json!({}));
        let is_copying = server.call("heap.state", json!({}))["phase"] == "analyzing";
        let found = is_copying.then(|| find(server)).flatten();
        found.or_else(|| (server.call("target.resume", json!({})), None).1)
    })
}

/// What `ref.get` says of the objects at these addresses.
fn references_to(server: &mut Server, addresses: Value) -> Value {
    let made = server.call("ref.make", json!({ "addresses": addresses }));
    let handles = json!({ "handles": Vec::from_iter(items(&made["handles"]).iter().filter(|it| it.is_string())) });
    let refs = server.call("ref.get", handles.clone())["refs"].take();
    server.call("ref.release", handles);
    refs
}

/// A subject's memory, reached without tospace.
struct Memory(File);

impl Memory {
    fn of(subject: &Subject) -> Self {
        Self(File::options().read(true).write(true).open(format!("/proc/{}/mem", subject.pid())).unwrap())
    }

    fn get(&self, address: u64) -> u32 {
        let mut bytes = [0; 4];
        self.0.read_exact_at(&mut bytes, address).unwrap();
        u32::from_le_bytes(bytes)
    }

    fn word(&self, address: u64) -> u64 {
        u64::from(self.get(address)) | u64::from(self.get(address + 4)) << 32
    }

    /// Gives the old value.
    fn set(&self, address: u64, value: u32) -> u32 {
        let old = self.get(address);
        self.0.write_all_at(&value.to_le_bytes(), address).unwrap();
        old
    }

    /// The offset of an order's `customer`, which is the word that holds that address.
    fn customer_offset(&self, shop: &mut Subject) -> u64 {
        let (order, customer) = (orders(shop)[0], unhex(&shop.ask("address customer")));
        (8..64).step_by(4).find(|offset| u64::from(self.get(order + offset)) == customer).unwrap()
    }
}

/// Some members of each item of a list.
fn columns(list: &Value, names: &[&str]) -> Vec<Value> {
    items(list).iter().map(|item| names.iter().map(|name| item[name].clone()).collect()).collect()
}
