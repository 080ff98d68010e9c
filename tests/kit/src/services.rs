//! Tomcat, H2, Netty and a batch loop, with leaks to plant. See `test-vms/services/README.md`.

use std::fs;
use std::path::{Path, PathBuf};

use crate::build::files_beside;
use crate::cores::core_in;
use crate::{Subject, TempDir, built, cc, dumpable, jdk_tool, output_of, repo, runtime, tempdir};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Program {
    Tomcat,
    H2,
    Netty,
    Batch,
}

impl Program {
    pub const ALL: [Self; 4] = [Self::Tomcat, Self::H2, Self::Netty, Self::Batch];

    fn jars(self) -> impl Iterator<Item = PathBuf> {
        let names: &[&str] = match self {
            Self::Tomcat => &[
                "tomcat10-annotations-api",
                "tomcat10-api",
                "tomcat10-catalina",
                "tomcat10-coyote",
                "tomcat10-jaspic-api",
                "tomcat10-jni",
                "tomcat10-juli",
                "tomcat10-servlet-api",
                "tomcat10-util",
                "tomcat10-util-scan",
            ],
            Self::H2 => &["h2"],
            Self::Netty => &["netty-buffer", "netty-codec", "netty-common", "netty-transport", "jctools-core"],
            Self::Batch => &[],
        };
        let jars = names.iter().map(|name| PathBuf::from(format!("/usr/share/java/{name}.jar")));
        jars.inspect(|jar| assert!(jar.exists(), "{} is not installed: run scripts/install-test-tools", jar.display()))
    }
}

/// A way in which one of the programs keeps memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Leak {
    pub program: Program,
    /// The word for it in the service's `plant` command.
    pub name: &'static str,
    /// The field to blame, as `Type.field`, or the method whose local variable it is.
    pub holder: &'static str,
    /// The type of which each planted item has one instance.
    pub item: &'static str,
}

impl Leak {
    pub const CACHE: Self = Self::tomcat("cache", "shop.Catalog.CACHE", "shop.Catalog$Product");
    pub const SESSIONS: Self =
        Self::tomcat("sessions", "org.apache.catalina.session.ManagerBase.sessions", "shop.Cart");
    /// Spread over the ten threads of the pool.
    pub const THREAD_LOCALS: Self = Self::tomcat("thread-locals", "shop.Audit.TRAIL", "shop.Audit$Entry");
    /// An item is a redeployment, which leaves 1 MB. It drops the other leaks, and fails requests: plant it first.
    pub const LOADERS: Self = Self::tomcat("loaders", "library.Plugins.REGISTERED", "shop.Templates");
    /// In the instance that `shop.Events.BUS` holds.
    pub const LISTENERS: Self = Self::tomcat("listeners", "shop.Events.listeners", "shop.Events$Listener");
    /// In the `workQueue` of that executor, but for the one that the thread `mailer` is stuck in.
    pub const QUEUE: Self = Self::tomcat("queue", "shop.Mailer.OUTBOX", "shop.Mailer$Letter");
    /// The backlog forms at the next collection.
    pub const FINALIZERS: Self = Self::tomcat("finalizers", "java.lang.ref.Finalizer.unfinalized", "shop.Connection");
    /// A request that never returns.
    pub const LOCAL: Self = Self::tomcat("local", "shop.Report.build", "shop.Report$Row");
    pub const ROWS: Self = Self {
        program: Program::H2,
        name: "rows",
        holder: "org.h2.engine.Engine.DATABASES",
        item: "org.h2.value.ValueVarbinary",
    };
    pub const MESSAGES: Self = Self {
        program: Program::Netty,
        name: "messages",
        holder: "NettyService.HISTORY",
        item: "NettyService$Message",
    };
    /// Pooled direct buffers, whose bytes are off the heap.
    pub const BUFFERS: Self = Self {
        program: Program::Netty,
        name: "buffers",
        holder: "NettyService.UNRELEASED",
        item: "io.netty.buffer.PooledUnsafeDirectByteBuf",
    };
    /// On the thread `batch`.
    pub const RECORDS: Self =
        Self { program: Program::Batch, name: "records", holder: "BatchService.fill", item: "BatchService$Record" };

    const fn tomcat(name: &'static str, holder: &'static str, item: &'static str) -> Self {
        Self { program: Program::Tomcat, name, holder, item }
    }
}

/// A running service. It is killed when dropped.
pub struct Service {
    pub subject: Subject,
    /// On 127.0.0.1.
    pub port: u16,
    /// Its working folder.
    pub folder: TempDir,
}

impl Service {
    /// With a heap of 32 MB and C1 only, unless `flags` says otherwise. The JVM picks its collector if `flags` has none.
    pub fn start(program: Program, jdk: u32, flags: &[&str]) -> Self {
        let (classes, folder) = (classes(), tempdir().unwrap());
        let mut java = jdk_tool(jdk, "java");
        java.args(["-Xms32m", "-Xmx32m", "-XX:TieredStopAtLevel=1", "-XX:ParallelGCThreads=2"]);
        java.args((jdk >= 24).then_some("--sun-misc-unsafe-memory-access=allow"));
        java.arg(format!("-Djava.io.tmpdir={}", folder.path().display())).args(flags);
        java.arg("-cp").arg(std::env::join_paths(program.jars().chain([classes.join("server")])).unwrap());
        java.arg(format!("{program:?}Service")).arg(classes.join("webapp"));
        let mut subject = Subject::spawn(&mut dumpable(&java, folder.path()));
        let port = subject.skip_to("ready ")["ready ".len()..].parse().unwrap();
        Self { subject, port, folder }
    }

    pub fn pid(&self) -> u32 {
        self.subject.pid()
    }

    /// The process id, as a command-line argument.
    pub fn arg(&self) -> String {
        self.subject.arg()
    }

    #[track_caller]
    fn ask(&mut self, command: &str) -> String {
        self.subject.send(command);
        self.subject.skip_to("answer ")["answer ".len()..].to_owned()
    }

    /// Has it keep `count` more items, each with an array of 4,000 bytes.
    pub fn plant(&mut self, leak: Leak, count: usize) {
        self.ask(&format!("plant {} {count}", leak.name));
    }

    /// Starts `clients` threads in the JVM, each of which waits `pause_ms` between its requests. They leak nothing.
    pub fn load(&mut self, clients: usize, pause_ms: u64) {
        self.ask(&format!("load {clients} {pause_ms}"));
    }

    /// Ends the load.
    pub fn calm(&mut self) {
        self.ask("calm");
    }

    /// How many requests the load has made.
    pub fn served(&mut self) -> u64 {
        self.ask("served").parse().unwrap()
    }

    /// `System.gc()`.
    pub fn collect(&mut self) {
        self.ask("gc");
    }

    /// How many collections the JVM's management beans have counted.
    pub fn collections(&mut self) -> u64 {
        self.ask("collections").parse().unwrap()
    }

    /// Netty's own count of the bytes in [`Leak::BUFFERS`], and of those in its pool's chunks.
    pub fn books(&mut self) -> String {
        self.ask("books")
    }

    /// Has Flight Recorder search for paths to roots from now on, with 100 ms between searches.
    pub fn record(&mut self) {
        self.ask("record");
    }
}

/// The kernel's core of a JVM that `-XX:+CrashOnOutOfMemoryError` ended. It is removed when dropped.
pub struct OutOfMemory {
    pub core: PathBuf,
    /// The JVM's own `hs_err` report, which names the failing thread and lists its frames.
    pub report: String,
    pub folder: TempDir,
}

impl OutOfMemory {
    /// Starts the leak's program, and plants the leak until the heap is full.
    pub fn of(leak: Leak, jdk: u32, flags: &[&str]) -> Self {
        Self::after(leak, jdk, flags, |_| {})
    }

    /// The same, after `prepare` has had the service, to start a load for one.
    pub fn after(leak: Leak, jdk: u32, flags: &[&str], prepare: impl FnOnce(&mut Service)) -> Self {
        let crash = ["-XX:+CrashOnOutOfMemoryError", "-XX:ErrorFile=report"];
        let mut service = Service::start(leak.program, jdk, &[&crash, flags].concat());
        prepare(&mut service);
        let Service { mut subject, folder, .. } = service;
        subject.send(&format!("plant {} {}", leak.name, i32::MAX));
        let core = core_in(subject, folder.path());
        let report = String::from_utf8_lossy(&fs::read(folder.path().join("report")).unwrap()).into_owned();
        Self { core, report, folder }
    }

    /// The core's path, as a command-line argument.
    pub fn arg(&self) -> &str {
        self.core.to_str().unwrap()
    }
}

/// The flag for a Java agent that retransforms `Thread`, `String`, `HashMap` and itself, `Retransformer`, twice.
pub fn retransforming_agent() -> String {
    format!("-javaagent:{}", classes().join("agent.jar").display())
}

/// The flag for a JVMTI agent that follows every reference in the heap, with 100 ms between walks.
pub fn walking_agent() -> String {
    let include = |folder| format!("-I{}", runtime("jdk-17").join(folder).display());
    let flags = ["-shared", "-fPIC", &include("include"), &include("include/linux")];
    format!("-agentpath:{}", cc("test-vms/services/walker.c", &flags).display())
}

/// A folder with `server`, `webapp` and `agent.jar`.
fn classes() -> PathBuf {
    let sources = |folder| Vec::from_iter(files_beside(&repo("test-vms/services").join(folder).join("any"), "java"));
    let (server, webapp) = ([sources(""), sources("library")].concat(), sources("webapp/shop"));
    built(&[&server[..], &webapp].concat(), "services", |out| {
        let compile = |sources: &[PathBuf], into: &Path| {
            let jars = Program::ALL.into_iter().flat_map(Program::jars).chain([out.join("server")]);
            let mut javac = jdk_tool(17, "javac");
            javac.args(["-J-XX:TieredStopAtLevel=1", "-g", "-source", "11", "-target", "11", "-proc:none"]);
            // Concatenation by `invokedynamic` would slow every start.
            javac.args(["-XDstringConcat=inline", "-Xlint:all,-path,-options,-classfile,-deprecation", "-Werror"]);
            output_of(javac.arg("-cp").arg(std::env::join_paths(jars).unwrap()).arg("-d").arg(into).args(sources));
        };
        compile(&server, &out.join("server"));
        compile(&webapp, &out.join("webapp/WEB-INF/classes"));
        fs::write(out.join("manifest"), "Premain-Class: Retransformer\nCan-Retransform-Classes: true\n").unwrap();
        let arguments = ["cfm", "agent.jar", "manifest", "-C", "server", "Retransformer.class"];
        output_of(jdk_tool(17, "jar").args(arguments).current_dir(out));
    })
}
