//! A second copy of the C library, and an old one.

use super::*;

fn assert_both_are_seen(snapshot: &Value) {
    assert_eq!(["leak", "in_second_libc"].map(|it| held_under(snapshot, it)), [[10_000, 10], [100_000, 100]]);
    assert!(!notes(snapshot).contains("not tracked"), "{snapshot}");
}

/// Flags that build a program for glibc 2.28, and run it with that.
fn old_glibc() -> Vec<String> {
    let root = tospace_testkit::runtime("glibc-2.28").join("x86_64-conda-linux-gnu/sysroot").display().to_string();
    let flags = format!(
        "--sysroot={root}\n-B{root}/usr/lib64\n-L{root}/usr/lib64\n-Wl,--dynamic-linker={root}/lib64/ld-2.28.so\n\
         -Wl,--disable-new-dtags,-rpath,{root}/lib64\n-Wl,--no-as-needed\n-ldl\n-lpthread"
    );
    flags.lines().map(String::from).collect()
}

/// The observer, linked with a library whose constructor allocates.
fn observers() -> [Command; 2] {
    [vec!["-Wl,--no-as-needed".into()], old_glibc()].map(|flags| {
        let flags: Vec<_> = flags.iter().map(String::as_str).collect();
        let library = cc("test-vms/native/constructor.c", &[&flags[..], &["-shared", "-fPIC"]].concat());
        Command::new(cc("test-vms/native/observer.c", &[&flags[..], &[library.to_str().unwrap()]].concat()))
    })
}

#[test]
fn a_second_libc_is_tracked_whenever_it_is_loaded() {
    for mut program in observers() {
        for (before, after) in [("dlmopen", "leak 0"), ("leak 0", "dlmopen")] {
            let mut subject = Subject::ready(&mut program);
            subject.ask(before);
            let mut server = tracking(&subject, "exact");
            for order in [after, "leak 10", "second"] {
                assert_eq!(subject.ask(order), "done");
            }
            assert_both_are_seen(&snapshot(&mut server));
        }
    }
}

#[test]
fn a_launched_program_is_tracked_from_the_first_constructor() {
    for program in observers() {
        let mut run = launched(&["--exact"], &[], &program);
        for order in ["dlmopen", "leak 10", "second"] {
            assert_eq!(run.0.ask(order), "done");
        }
        let result = result(run);
        assert_eq!(held_under(&result, "fill_table"), [10_000_000, 1000]);
        assert_both_are_seen(&result);
    }
}

#[test]
fn a_call_of_malloc_inside_the_allocator_is_not_sampled_twice() {
    for mut program in observers() {
        let mut subject = Subject::ready(&mut program);
        let mut server = tracking(&subject, "sampled");
        subject.ask("nested 5000");
        assert_within(10, held_under(&snapshot(&mut server), "nested")[0], 500_000_000, "bytes");
    }
}
