//! Builds the recorder, which the library embeds. It is no package of its own, as `cargo install` keeps only programs.

use std::env;
use std::path::PathBuf;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=recorder");
    println!("cargo::rustc-check-cfg=cfg(embedded)");
    let variable = |name| env::var_os(name).unwrap_or_else(|| panic!("cargo sets {name}"));
    // A build for musl still records in processes that use glibc.
    let target = variable("TARGET").to_string_lossy().replace("-musl", "-gnu");
    let mut rustc = Command::new(variable("RUSTC"));
    rustc.args(["recorder/lib.rs", "--edition=2024", "--crate-type=cdylib", "--crate-name=recorder", "--cfg=embedded"]);
    rustc.args(["-Copt-level=3", "-Cpanic=abort", "-Clto=fat", "-Cstrip=symbols", "--target", &target]);
    // A hook finds its caller by its own frame pointer, and C++ exceptions pass through the hooks of `new`.
    rustc.args(["-Cforce-frame-pointers=yes", "-Cforce-unwind-tables=yes"]);
    rustc.args(["-Clink-arg=-Wl,-z,defs,-z,now,-z,nodelete,-z,initfirst", "-Clink-arg=-nostartfiles", "-lc"]);
    if let Some(linker) = env::var_os("RUSTC_LINKER") {
        rustc.arg(format!("-Clinker={}", linker.display()));
    }
    let status = rustc.arg("-o").arg(PathBuf::from(variable("OUT_DIR")).join("recorder.so")).status();
    assert!(status.as_ref().is_ok_and(|status| status.success()), "the recorder did not build: {status:?}");
}
