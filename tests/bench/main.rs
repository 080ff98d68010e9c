//! Every figure in the manual: `scripts/bench`, or `scripts/bench NAME…` for some groups. Run it on a quiet machine.

mod analysis;
mod check;
mod contents;
mod cores;
mod frontends;
mod ghc;
mod graph;
mod handles;
mod heap_files;
mod hotspot;
mod methods;
mod monitor;
mod native;
mod node;
mod pauses;
mod stops;

const GROUPS: &[(&str, fn())] = &[
    // Keep these in the order of the manual's tables.
    ("histogram", analysis::histogram),
    ("described-histogram", analysis::described_histogram),
    ("ghc", ghc::histogram),
    ("core-histogram", analysis::core_histogram),
    ("dump", cores::dump),
    ("verify", analysis::verify),
    ("status", analysis::status),
    ("backtraces", analysis::backtraces),
    ("threads", contents::threads),
    ("huge", analysis::huge),
    ("retained", graph::retained),
    ("waste", contents::waste),
    ("hprof", graph::hprof),
    ("pauses", pauses::run),
    ("pause-threads", pauses::threads),
    ("pause-scale", pauses::scale),
    ("hprof-file", heap_files::hprof),
    ("node", node::retained),
    ("heapsnapshot-file", node::heap_snapshot),
    ("million-handles", handles::million),
    ("soak", handles::soak),
    ("native", native::run),
    ("native-owners", monitor::owners),
    ("monitor", monitor::cost),
    ("stops", stops::stops),
    ("hotspot", hotspot::run),
    ("check", check::run),
    ("methods", methods::run_all),
    ("frontends", frontends::own_work),
];

fn main() {
    let asked: Vec<String> = std::env::args().skip(1).filter(|arg| !arg.starts_with('-')).collect();
    for (name, group) in GROUPS.iter().filter(|(name, _)| asked.is_empty() || asked.iter().any(|it| it == name)) {
        println!("\n### {name}\n");
        if *name != "methods" {
            tospace_testkit::bench::heading();
        }
        group();
    }
}
