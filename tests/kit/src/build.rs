//! Finding runtimes, and building subject programs once for all tests.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use crate::repo;

/// Where `scripts/install-test-tools` puts things.
pub fn tools() -> PathBuf {
    env::var_os("TOSPACE_TOOLS").map_or_else(|| env::home_dir().unwrap().join(".cache/tospace"), PathBuf::from)
}

/// The prefix of a runtime, such as `jdk-21` or `ocaml-5.3`.
pub fn runtime(name: &str) -> PathBuf {
    let prefix = tools().join("runtimes").join(name);
    assert!(prefix.exists(), "{name} is not installed: run scripts/install-test-tools");
    prefix
}

/// Runs a command that must succeed, and gives its standard output.
pub fn output_of(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let text = String::from_utf8_lossy(&output.stdout).into_owned();
    assert!(output.status.success(), "{command:?}: {text}{}", String::from_utf8_lossy(&output.stderr));
    text
}

/// A folder that `build` filled. It is made again only when `recipe` or a source changes, and any user may read it.
pub fn built(sources: &[PathBuf], recipe: impl Hash, build: impl FnOnce(&Path)) -> PathBuf {
    let mut hasher = DefaultHasher::new();
    recipe.hash(&mut hasher);
    sources.iter().for_each(|source| fs::read(source).unwrap().hash(&mut hasher));
    let cache = repo("target/subjects");
    let folder = cache.join(format!("{:016x}", hasher.finish()));
    if !folder.exists() {
        let scratch = folder.with_extension(format!("{}-{:?}", std::process::id(), std::thread::current().id()));
        fs::create_dir_all(&scratch).unwrap();
        build(&scratch);
        // Another test may have won the race, with the same result.
        if fs::rename(&scratch, &folder).is_err() {
            fs::remove_dir_all(&scratch).unwrap();
        }
    }
    folder
}

/// Compiles one C file of the checkout, with warnings denied, and gives the path of the result.
pub fn cc(source: &str, flags: &[&str]) -> PathBuf {
    let path = repo(source);
    let name = path.file_stem().unwrap();
    let mut sources: Vec<_> = files_beside(&path, "h").collect();
    sources.push(path.clone());
    let build = |out: &Path| {
        let common = ["-g", "-O2", "-Wall", "-Wextra", "-Werror", "-pthread", "-o"];
        output_of(Command::new("cc").args(common).arg(out.join(name)).arg(&path).args(flags));
    };
    built(&sources, (source, flags), build).join(name)
}

pub(crate) fn files_beside(path: &Path, extension: &str) -> impl Iterator<Item = PathBuf> {
    let mut files: Vec<_> = fs::read_dir(path.parent().unwrap()).unwrap().map(|entry| entry.unwrap().path()).collect();
    files.retain(|file| file.extension().is_some_and(|found| found == extension));
    files.sort();
    files.into_iter()
}

/// `java`, `jcmd`, `jhsdb` and so on, of one JDK.
pub fn jdk_tool(version: u32, tool: &str) -> Command {
    Command::new(runtime(&format!("jdk-{version}")).join("bin").join(tool))
}

/// A command that runs a class of `test-vms/java`. Add the program's own arguments to it.
pub fn java(version: u32, flags: &[&str], class: &str) -> Command {
    /// The programs that are written in Java 8.
    const PORTABLE: [&str; 9] =
        ["Addresses", "Contents", "Extras", "Hung", "Natives", "Owners", "Shop", "Wasteful", "Zip"];
    let compiler = if version < 17 { 8 } else { 17 };
    let mut sources: Vec<_> = files_beside(&repo("test-vms/java/any"), "java").collect();
    sources.retain(|source| compiler == 17 || PORTABLE.iter().any(|name| source.file_stem().unwrap() == *name));
    let classes = built(&sources, ("javac", compiler), |out| {
        output_of(jdk_tool(compiler, "javac").args(["-Xlint:all", "-d"]).arg(out).args(&sources));
    });
    let mut command = jdk_tool(version, "java");
    if version == 8 {
        // Its C2 makes code that crashes out of a read of a reference as a number.
        command.args(["-XX:CompileCommand=quiet", "-XX:CompileCommand=exclude,Addresses::of"]);
    }
    command.args(flags).arg("-cp").arg(classes).arg(class);
    command
}
