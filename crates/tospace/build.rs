//! Compiles the VM that `tospace demo` carries. `demo-vm` links to its sources, so that they travel in this package.

use std::path::PathBuf;
use std::process::Command;
use std::{env, io};

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=demo-vm/src\ncargo::rerun-if-changed=demo-vm/rustc.args");
    let variable = |name| env::var_os(name).ok_or_else(|| io::Error::other(format!("cargo did not set {name}")));
    let mut rustc = Command::new(variable("RUSTC")?);
    rustc.args(["@demo-vm/rustc.args", "demo-vm/src/main.rs", "--cap-lints=allow"]);
    // Nine tenths of the executable are DWARF.
    rustc.arg("-Clink-arg=-Wl,--compress-debug-sections=zlib");
    rustc.arg("--target").arg(variable("TARGET")?).arg("-o").arg(PathBuf::from(variable("OUT_DIR")?).join("semispace"));
    if let Ok(linker) = env::var("RUSTC_LINKER") {
        rustc.arg(format!("-Clinker={linker}"));
    }
    rustc.status()?.success().then_some(()).ok_or_else(|| io::Error::other(format!("{rustc:?} failed")))
}
