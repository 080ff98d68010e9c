//! A running `Shop` with a server attached, and the matrix of JDKs and collectors.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::FileExt;
use std::process::Command;

use tospace_testkit::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gc {
    Serial,
    Parallel,
    G1,
    Z,
    Shenandoah,
    Epsilon,
}

/// Makes one test of `$check(jdk, gc)` for each collector of JDK 17, 21 and 25, and for those that are listed.
macro_rules! matrix {
    ($check:ident from 8) => {
        $crate::jvm::matrix!($check, serial_8 8 Serial, serial_11 11 Serial, parallel_8 8 Parallel, parallel_11 11 Parallel,
            g1_8 8 G1, g1_11 11 G1);
    };
    ($check:ident $(, $name:ident $jdk:literal $gc:ident)*) => {
        $crate::jvm::matrix!($check: serial_17 17 Serial, serial_21 21 Serial, serial_25 25 Serial,
            parallel_17 17 Parallel, parallel_21 21 Parallel, parallel_25 25 Parallel, g1_17 17 G1, g1_21 21 G1, g1_25 25 G1
            $(, $name $jdk $gc)*);
    };
    ($check:ident on G1 from 8) => {
        $crate::jvm::matrix!($check: g1_8 8 G1, g1_11 11 G1, g1_17 17 G1, g1_21 21 G1, g1_25 25 G1);
    };
    ($check:ident on G1) => {
        $crate::jvm::matrix!($check: g1_17 17 G1, g1_21 21 G1, g1_25 25 G1);
    };
    ($check:ident: $($name:ident $jdk:literal $gc:ident),*) => {
        mod $check {
            $(#[test]
            fn $name() {
                super::$check($jdk, $crate::jvm::Gc::$gc);
            })*
        }
    };
}
pub(crate) use matrix;

/// Eight bytes of a process's memory, read without tospace.
pub fn word_at(pid: u32, address: u64) -> u64 {
    let mut bytes = [0; 8];
    fs::File::open(format!("/proc/{pid}/mem")).unwrap().read_exact_at(&mut bytes, address).unwrap();
    u64::from_le_bytes(bytes)
}

/// The flag for a copy of JDK 21's `libjvm.so` that has no symbol table.
pub fn stripped_jvm() -> String {
    let java_home = runtime("jdk-21").join("bin/java").canonicalize().unwrap().ancestors().nth(2).unwrap().to_owned();
    let library = java_home.join("lib/server/libjvm.so");
    // The launcher looks for other JVMs in folders beside the usual one, and the JVM finds its JDK from there.
    let jdk = built(std::slice::from_ref(&library), "stripped", |out| {
        output_of(Command::new("cp").arg("-rs").arg(java_home.join("lib")).arg(java_home.join("conf")).arg(out));
        fs::remove_file(out.join("lib/server/libjvm.so")).unwrap();
        output_of(Command::new("strip").arg(&library).arg("-o").arg(out.join("lib/server/libjvm.so")));
    });
    format!("-XXaltjvm={}", jdk.join("lib/server").display())
}

/// The native methods of `Extras`.
pub fn jni_library() -> std::path::PathBuf {
    let javac = runtime("jdk-17").join("bin/javac").canonicalize().unwrap();
    let include = javac.ancestors().nth(2).unwrap().join("include").display().to_string();
    cc("test-vms/java/pin.c", &["-shared", "-fPIC", "-I", &include, "-I", &format!("{include}/linux")])
}

/// Count and bytes by type, of a histogram that must be complete.
#[track_caller]
pub fn counts(histogram: &Value) -> BTreeMap<String, (u64, u64)> {
    assert_eq!(histogram["complete"], true, "{}", histogram["gaps"]);
    let number = |value: &Value| value.as_u64().unwrap();
    let mut by_name = BTreeMap::<_, (u64, u64)>::new();
    for row in items(&histogram["types"]) {
        let sum = by_name.entry(row["type"].as_str().unwrap().into()).or_default();
        *sum = (sum.0 + number(&row["count"]), sum.1 + number(&row["bytes"]));
    }
    by_name
}

pub struct Jvm {
    pub jdk: u32,
    pub gc: Gc,
    pub server: Server,
    pub subject: Subject,
    folder: TempDir,
}

impl Jvm {
    /// With 1,000 orders in 32 MB, unless `flags` says otherwise.
    pub fn start(jdk: u32, gc: Gc, flags: &[&str]) -> Self {
        Self::with_orders(jdk, gc, flags, 1000)
    }

    pub fn with_orders(jdk: u32, gc: Gc, flags: &[&str], orders: usize) -> Self {
        let folder = tempdir().unwrap();
        let log = if jdk == 8 { "-Xloggc:" } else { "-Xlog:gc,gc+promotion,class+unload:file=" };
        let log = format!("{log}{}", folder.path().join("log").display());
        let collector = format!("-XX:+Use{gc:?}GC");
        let usual =
            [&collector, &log, "-Xms32m", "-Xmx32m", "-XX:ParallelGCThreads=2", "-XX:+IgnoreUnrecognizedVMOptions"];
        let quiet = (jdk >= 24).then_some("--sun-misc-unsafe-memory-access=allow");
        let unlocked = ["-XX:+UnlockExperimentalVMOptions", "-XX:+UnlockDiagnosticVMOptions"];
        let own = match gc {
            _ if jdk == 8 => Some("-XX:+PrintGCDetails"),
            Gc::Z if jdk == 21 => Some("-XX:+ZGenerational"),
            // Its advice would go to the standard output.
            Gc::Epsilon => Some("-XX:+AlwaysPreTouch"),
            _ => None,
        };
        let flags: Vec<_> =
            unlocked.into_iter().chain(usual).chain(own).chain(quiet).chain(flags.iter().copied()).collect();
        let subject = Subject::ready(java(jdk, &flags, "Shop").arg(orders.to_string()));
        Self { jdk, gc, server: Server::attached(subject.pid()), subject, folder }
    }

    /// Gives orders, which are separated by commas.
    #[track_caller]
    pub fn tell(&mut self, orders: &str) {
        orders.split(", ").for_each(|order| assert_eq!(self.subject.ask(order), "ok", "{order}"));
    }

    /// What the JVM says that a static array holds; zero for null.
    pub fn addresses(&mut self, root: &str) -> Vec<u64> {
        self.subject.ask(&format!("addresses {root}")).split_whitespace().map(unhex).collect()
    }

    pub fn address(&mut self, root: &str) -> u64 {
        unhex(&self.subject.ask(&format!("address {root}")))
    }

    /// In the words of JDK 9 and later.
    pub fn log(&self) -> String {
        const JDK_8: [(&str, &str); 8] = [
            ("[GC pause", "Pause Young"),
            ("[GC (", "Pause Young ("),
            ("[Full GC", "Pause Full"),
            ("[GC remark", "Pause Remark"),
            ("(mixed)", "(Mixed)"),
            ("promotion failed", "Promotion failed"),
            ("--[PSYoungGen", "Promotion failed"),
            ("to-space exhausted", "To-space exhausted"),
        ];
        let log = fs::read_to_string(self.folder.path().join("log")).unwrap();
        JDK_8.iter().fold(log, |log, (old, new)| log.replace(old, new))
    }

    /// How many lines of the JVM's log have `text`.
    pub fn logged(&self, text: &str) -> usize {
        self.log().lines().filter(|line| line.contains(text)).count()
    }

    pub fn call(&mut self, method: &str) -> Value {
        self.server.call(method, json!({}))
    }

    pub fn statuses(&mut self, addresses: &[u64]) -> Vec<Value> {
        let addresses: Vec<_> = addresses.iter().copied().map(hex).collect();
        items(&self.server.call("heap.statusAt", json!({ "addresses": addresses }))["statuses"]).to_vec()
    }

    #[track_caller]
    pub fn histogram(&mut self) -> BTreeMap<String, (u64, u64)> {
        counts(&self.call("heap.histogram"))
    }

    #[track_caller]
    pub fn assert_sound(&mut self) {
        let verified = self.call("heap.verify");
        assert_eq!((&verified["findings"], &verified["complete"]), (&json!([]), &json!(true)), "{}", verified["gaps"]);
    }

    /// Takes hold of every `step`th element of a static array.
    pub fn hold(&mut self, root: &'static str, step: usize) -> Held {
        let indices: Vec<_> =
            self.addresses(root).into_iter().enumerate().step_by(step).filter(|it| it.1 != 0).collect();
        let addresses: Vec<_> = indices.iter().map(|&(_, address)| hex(address)).collect();
        let handles = items(&self.server.call("ref.make", json!({ "addresses": addresses }))["handles"]).to_vec();
        assert!(handles.iter().all(Value::is_string), "an object was not found");
        Held { root, handles, indices: indices.iter().map(|&(index, _)| Some(index)).collect() }
    }

    /// Checks every handle against the JVM's own references. Gives how many dropped objects are not yet found dead.
    #[track_caller]
    pub fn check(&mut self, held: &mut Held) -> usize {
        let truth = self.addresses(held.root);
        // One pause for both questions, since a concurrent cycle may end at any time.
        self.server.call("target.pause", json!({ "betweenCollections": true }));
        let refs = self.server.call("ref.get", json!({ "handles": held.handles }));
        let mut lingering = Vec::new();
        for (found, index) in items(&refs["refs"]).iter().zip(&mut held.indices) {
            *index = index.filter(|&index| truth.get(index).is_some_and(|&address| address != 0));
            match index {
                Some(index) => {
                    let expected = (&json!("live"), &json!(hex(truth[*index])));
                    assert_eq!((&found["status"], &found["address"]), expected, "{found}\n{}", self.log());
                }
                None if found["status"] == "live" => lingering.push(found),
                None => assert_eq!(found["status"], "dead", "{found}\n{}", self.log()),
            }
        }
        let statuses = self.statuses(&Vec::from_iter(lingering.iter().map(|found| address(&found["address"]))));
        for (found, status) in lingering.iter().zip(statuses) {
            assert_eq!((&found["address"], &found["type"]), (&status["origin"], &status["type"]), "a death was missed");
        }
        self.call("target.resume");
        lingering.len()
    }

    pub fn stat(&mut self, name: &str) -> u64 {
        self.call("session.stats")[name].as_u64().unwrap()
    }
}

/// Handles for elements of a static array.
pub struct Held {
    root: &'static str,
    pub handles: Vec<Value>,
    /// `None` once the element has been dropped.
    indices: Vec<Option<usize>>,
}
