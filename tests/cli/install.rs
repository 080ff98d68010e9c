//! tospace as it is installed, away from the checkout.

use std::path::Path;
use std::process::Command;

use tospace_testkit::*;

use crate::{shop, text};

fn does_the_main_jobs(prefix: &Path) {
    let installed = |args: &[&str]| {
        let mut command = Command::new(prefix.join("bin/tospace"));
        // No compiler and no other program is to be had.
        command.args(args).current_dir(prefix).env_clear().env("PATH", "/nonexistent");
        command
    };
    assert!(Run::of(&mut installed(&["demo"])).ok().contains("forwarder"));

    let mut shop = Subject::ready(shop("G1").arg("1"));
    let mut follow =
        Subject::spawn(&mut installed(&["follow", &shop.arg(), "--type", "Shop$Order", "--collections", "1"]));
    follow.skip_to("following");
    let before = shop.ask("addresses");
    shop.ask("young");
    assert_eq!(follow.line(), format!("gc 1: $1 Shop$Order moved {before} -> {}@1", shop.ask("addresses")));
    assert!(follow.finish().0.success());

    let (growth, vm) = (prefix.join("growth.json"), vms::semispace().executable);
    Run::of(&mut installed(&["native", "track", "--exact", "-o", text(&growth), "--", text(&vm)])).ok();
    assert!(std::fs::read_to_string(growth).unwrap().contains("semispace::main"));
}

#[test]
fn the_debian_package_is_complete() {
    let folder = tempdir().unwrap();
    let mut build = Command::new(repo("scripts/build-deb"));
    let package = output_of(build.arg(folder.path()).arg(binary()).env("DPKG_DEB_COMPRESSOR_TYPE", "none"));
    assert!(output_of(Command::new("dpkg-deb").args(["--field", package.trim(), "Depends"])).contains("libc6 (>= "));
    output_of(Command::new("dpkg-deb").args(["--extract", package.trim()]).arg(folder.path()));
    let prefix = folder.path().join("usr");
    for file in ["man/man1/tospace.1.gz", "bash-completion/completions/tospace", "tospace/vscode/package.json"] {
        assert!(prefix.join("share").join(file).is_file(), "{file}");
    }
    does_the_main_jobs(&prefix);
}

/// Under `scripts/soak` this makes a release build from the last commit, and builds every crate from its package.
#[test]
fn cargo_packages_and_installs_it() {
    let (folder, soak) = (tempdir().unwrap(), rounds(0, 1) == 1);
    let cargo = |args: &[&str]| {
        let mut cargo = Command::new(env!("CARGO"));
        output_of(cargo.args(args).current_dir(repo("")).env("CARGO_TARGET_DIR", folder.path()))
    };
    let package = ["package", "--workspace", "--exclude", "tospace-fuzz", "--locked", "--allow-dirty"];
    cargo(&[&package[..], if soak { &[] } else { &["--no-verify", "--offline"] }].concat());
    for (name, source) in [("tospace", "demo-vm/src/main.rs"), ("tospace-native", "recorder/lib.rs")] {
        let archive = folder.path().join(format!("package/{name}-{}.crate", env!("CARGO_PKG_VERSION")));
        assert!(output_of(Command::new("tar").arg("-tf").arg(archive)).contains(source), "{name} lacks {source}");
    }
    if soak {
        let url = format!("file://{}", repo("").display());
        cargo(&["install", "--locked", "--git", &url, "tospace", "--root", text(folder.path())]);
        does_the_main_jobs(folder.path());
    }
}
