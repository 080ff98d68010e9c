//! Runs the hunts of `docs/jvm-hunt.md` and `docs/node.md` as their readers do.

use std::process::Command;

use tospace_testkit::*;

use crate::with_tools;

/// A line without what differs from run to run: addresses, numbers, units and the widths of columns.
fn outline(line: &str) -> String {
    let words = line.split_whitespace().filter(|word| !word.starts_with("0x"));
    let words = words.filter(|word| !["B", "KiB", "MiB"].contains(&word.trim_end_matches(',')));
    words.flat_map(str::chars).filter(|it| !it.is_ascii_digit() && !".,".contains(*it)).collect()
}

/// The lines of `shown` must be among those of `printed`, in order. `…` stands for the rest of a line.
#[track_caller]
fn assert_shows(shown: &str, printed: &str) {
    let mut rest = printed.lines().map(outline);
    for line in shown.lines().filter(|line| !["", "…"].contains(&line.trim())) {
        let wanted = outline(line);
        let fits = |real: String| wanted.strip_suffix('…').map_or(real == wanted, |start| real.starts_with(start));
        assert!(rest.any(fits), "the page has\n{line}\nbut this was printed:\n{printed}");
    }
}

#[test]
fn the_jvm_hunt_prints_what_its_page_and_the_readme_show() {
    let [page, readme] = ["docs/jvm-hunt.md", "README.md"].map(|it| std::fs::read_to_string(repo(it)).unwrap());
    let mut blocks = page.split("```").skip(1).step_by(2).map(|block| block.split_once('\n').unwrap());
    let checkout = tempdir().unwrap();
    std::os::unix::fs::symlink(repo("test-vms"), checkout.path().join("test-vms")).unwrap();
    let shell = |script: &str, folder| {
        let mut shell = Command::new("bash");
        with_tools(&mut shell).args(["-ec", script]).current_dir(checkout.path().join(folder));
        shell
    };
    let mut tomcat = Subject::ready(&mut shell(&blocks.next().unwrap().1.replace("\njava ", "\nexec java "), ""));

    let mut printed = String::new();
    for (language, block) in blocks {
        if language == "text" {
            for order in block.lines() {
                tomcat.send(order);
                while !["answer", "Terminating"].contains(&tomcat.line().split(' ').next().unwrap()) {}
            }
            continue;
        }
        let (command, shown) = block.strip_prefix("$ ").unwrap().split_once('\n').unwrap();
        let output = output_of(&mut shell(&command.replace("4242", &tomcat.arg()), "target/hunt"));
        assert_shows(shown, &output);
        printed += &output;
    }
    for planted in ["1. 6,000 shop.Catalog$Product", "2. 2,000 shop.Audit$Entry", "3. 3 closed", "250 of 250"] {
        assert!(page.contains(planted) && printed.contains(planted), "{planted}");
    }
    let (_, example) = readme.split_once("$ tospace leaks 4242\n").unwrap();
    assert_shows(example.split_once("\n$ ").unwrap().0, &printed);
}

#[test]
fn the_node_hunt_prints_what_its_page_shows() {
    let page = std::fs::read_to_string(repo("docs/node.md")).unwrap();
    let mut node = Command::new(runtime("node-22").join("bin/node"));
    let mut service = Subject::spawn(node.arg(repo("test-vms/node/orders.cjs")).env_remove("NODE_OPTIONS"));
    let (url, folder) = (service.line(), tempdir().unwrap());

    let mut printed = String::new();
    for step in page.split("```console").skip(1).flat_map(|it| it.split_once("```").unwrap().0.split("\n$ ").skip(1)) {
        let (command, shown) = step.split_once('\n').unwrap_or((step, ""));
        let command = command.replace("4242", &service.arg()).replace("http://127.0.0.1:8080", &url);
        let output = output_of(with_tools(&mut Command::new("bash")).args(["-ec", &command]).current_dir(&folder));
        assert_shows(shown, &output);
        printed += &output;
    }
    for planted in ["4,000 function reprice (orders.cjs:11)", "orders.cjs → prices", "captured lines"] {
        assert!(page.contains(planted) && printed.contains(planted), "{planted}");
    }
}
