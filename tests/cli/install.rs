//! tospace as it is installed, away from the checkout.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::process::Command;

use tospace_testkit::*;

use crate::{shop, text};

/// `loader` is a dynamic loader and its arguments, or empty for the system's.
fn does_the_main_jobs(prefix: &Path, loader: &[&str]) {
    let program = prefix.join("bin/tospace");
    let words = [loader, &[text(&program)]].concat();
    let installed = |args: &[&str]| {
        let mut command = Command::new(words[0]);
        // No compiler and no other program is to be had.
        command.args(&words[1..]).args(args).current_dir(prefix).env_clear().env("PATH", "/nonexistent");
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

    let dump = prefix.join("shop.hprof");
    output_of(jdk_tool(21, "jcmd").args([&shop.arg(), "GC.heap_dump"]).arg(&dump));
    assert!(Run::of(&mut installed(&["why", text(&dump), "--type", "Shop$Order"])).ok().contains("Shop.orders"));

    let leak = "class Lead {}; leads = Array.from({ length: 1e5 }, () => new Lead()); console.log('ready')";
    let mut node = Command::new(runtime("node-24").join("bin/node"));
    let node = Subject::ready(node.args(["-e", &format!("{leak}; process.stdin.resume()")]));
    assert!(Run::of(&mut installed(&["leaks", &node.arg()])).ok().contains("100,000 Lead"));

    let (growth, vm) = (prefix.join("growth.json"), vms::semispace().executable);
    Run::of(&mut installed(&["native", "track", "--exact", "-o", text(&growth), "--", text(&vm)])).ok();
    assert!(std::fs::read_to_string(growth).unwrap().contains("semispace::main"));
}

fn old_glibc() -> PathBuf {
    runtime("glibc-2.28").join("x86_64-conda-linux-gnu/sysroot")
}

/// Under `scripts/soak` the package has its own release build, and runs on glibc 2.28.
#[test]
fn the_debian_package_is_complete() {
    let (folder, soak) = (tempdir().unwrap(), rounds(0, 1) == 1);
    let mut build = Command::new(repo("scripts/build-deb"));
    let package =
        output_of(build.arg(folder.path()).args((!soak).then(binary)).env("DPKG_DEB_COMPRESSOR_TYPE", "none"));
    let depends = output_of(Command::new("dpkg-deb").args(["--field", package.trim(), "Depends"]));
    assert!(depends.starts_with(if soak { "libc6 (>= 2.28)" } else { "libc6 (>= 2." }), "{depends}");
    output_of(Command::new("dpkg-deb").args(["--extract", package.trim()]).arg(folder.path()));
    let prefix = folder.path().join("usr");
    for file in ["man/man1/tospace.1.gz", "bash-completion/completions/tospace", "tospace/vscode/package.json"] {
        assert!(prefix.join("share").join(file).is_file(), "{file}");
    }
    if soak {
        let libraries = format!("{}/lib64:{}/lib", old_glibc().display(), runtime("libgcc").display());
        does_the_main_jobs(&prefix, &[text(&old_glibc().join("lib64/ld-2.28.so")), "--library-path", &libraries]);
    } else {
        does_the_main_jobs(&prefix, &[]);
    }
}

/// A function that glibc 2.28 lacks would otherwise show only when `scripts/build-deb` links.
#[test]
fn glibc_2_28_has_every_function_that_is_called() {
    let symbols = |flags: &[&str], files: &[PathBuf]| output_of(Command::new("nm").arg("-P").args(flags).args(files));
    let name = |line: &str| line.split(['@', ' ']).next().unwrap().to_owned();
    let shared = ["ld", "libc", "libdl", "libm", "libpthread", "librt", "libutil"];
    let old = symbols(&["--defined-only", "-D"], &shared.map(|it| old_glibc().join(format!("lib64/{it}-2.28.so"))))
        + &symbols(&["--defined-only"], &[old_glibc().join("usr/lib64/libc_nonshared.a")]);
    let old: HashSet<_> = old.lines().map(name).collect();
    // Weak symbols may be absent.
    let imports = symbols(&["--undefined-only", "-D"], &[binary()]);
    let called: HashSet<_> =
        imports.lines().filter(|it| it.contains("@GLIBC_") && it.contains(" U")).map(name).collect();
    assert!(called.contains("ptrace"), "{imports}");
    assert_eq!(called.difference(&old).collect::<Vec<_>>(), [""; 0]);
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
        does_the_main_jobs(folder.path(), &[]);
    }
}
