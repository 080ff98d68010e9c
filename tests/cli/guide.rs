//! Runs every example in `docs/protocol.md`.

use std::collections::{HashMap, HashSet};
use std::process::Command;

use tospace_testkit::*;

use crate::{shop, with_tools};

fn guide() -> String {
    std::fs::read_to_string(repo("docs/protocol.md")).unwrap()
}

fn blocks(language: &str) -> Vec<String> {
    let fence = format!("```{language}\n");
    guide().split(&fence).skip(1).map(|block| block.split("```").next().unwrap().into()).collect()
}

/// The real address, handle or id that each of the guide's stands for, from where it first appears.
#[derive(Clone, Default)]
struct Names(HashMap<String, Value>);

impl Names {
    fn is_name(value: &Value) -> bool {
        let is_handle = |text: &str| text.strip_prefix('h').is_some_and(|number| number.parse::<u8>().is_ok());
        value.as_str().is_some_and(|text| text.starts_with("0x") || is_handle(text)) || *value == 4242 || *value == 4250
    }

    fn real(&self, example: &Value) -> Value {
        match example {
            Value::Array(items) => items.iter().map(|item| self.real(item)).collect(),
            Value::Object(members) => members.iter().map(|(name, member)| (name, self.real(member))).collect(),
            _ => self.0.get(&example.to_string()).unwrap_or(example).clone(),
        }
    }

    /// An example may leave out members and items. Of numbers, only small whole ones must be exact.
    fn fit(&mut self, example: &Value, real: &Value) -> bool {
        match (example, real) {
            _ if Self::is_name(example) => {
                !real.is_null() && self.0.entry(example.to_string()).or_insert(real.clone()) == real
            }
            (Value::Object(members), Value::Object(all)) => {
                members.iter().all(|(name, member)| all.get(name).is_some_and(|real| self.fit(member, real)))
            }
            (Value::Array(items), Value::Array(all)) if !items.is_empty() => {
                let mut rest = all.iter();
                items.iter().all(|item| {
                    let tried = |real| Some(self.clone()).and_then(|mut names| names.fit(item, real).then_some(names));
                    rest.find_map(tried).map(|names| *self = names).is_some()
                })
            }
            (Value::Number(number), Value::Number(_)) if number.as_i64().is_none_or(|it| it.abs() > 1000) => true,
            (Value::String(text), Value::String(whole)) if text.ends_with('…') => {
                whole.starts_with(text.trim_end_matches('…'))
            }
            _ => example == real,
        }
    }
}

#[test]
fn the_conversation_is_what_a_jvm_answers_and_covers_every_method() {
    let (folder, vm) = (tempdir().unwrap(), vms::semispace());
    std::os::unix::fs::symlink(vm.executable, folder.path().join("semispace")).unwrap();
    let mut java = shop("Serial");
    let classes = java.get_args().skip_while(|arg| *arg != "-cp").nth(1).unwrap();
    let mut server = Server::spawn(with_tools(&mut tospace(["serve"])).current_dir(&folder).env("CLASSPATH", classes));
    let mut shop = Subject::ready(java.arg("4"));
    let mut names = Names([("4242".into(), shop.pid().into())].into());
    let (mut used, mut unanswered) = (HashSet::new(), 0);

    for line in blocks("text").concat().replace("\n ", " ").lines() {
        let (mark, rest) = line.split_at(2);
        let (word, json) = rest.split_at(rest.find('{').unwrap_or(rest.len()));
        let (word, example) = (word.trim(), json.parse().unwrap_or_else(|_| json!({})));
        assert!(json.is_empty() || json == "{}" || example != json!({}), "not JSON: {line}");
        used.insert(word.to_owned());
        let real = match (mark, word) {
            ("> ", method) => {
                server.send(method, names.real(&example));
                continue;
            }
            // With `&`, the target is about to be stopped, and answers later.
            ("# ", order) => {
                shop.send(order.trim_end_matches(" &"));
                unanswered += 1;
                while unanswered > 0 && !order.ends_with('&') {
                    assert_eq!(shop.line(), "ok");
                    unanswered -= 1;
                }
                continue;
            }
            (_, "") => server.response().unwrap_or_else(|error| panic!("{line}: {error:?}")),
            (_, "error") => json!({ "kind": server.response().unwrap_err().kind }),
            (_, notification) => server.notification(notification),
        };
        assert!(names.fit(&example, &real), "{line}\nbut it is {real:.3000}", real = real.to_string());
    }
    let methods = tospace_protocol::methods::NAMES.iter();
    assert_eq!(methods.filter(|method| !used.contains(**method)).collect::<Vec<_>>(), [&""; 0]);
}

#[test]
fn the_small_clients_work() {
    let shop = Subject::ready(shop("Serial").arg("100000"));
    let printed = |program: &str, language| {
        let [source] = &blocks(language)[..] else { panic!("there is one {language} example") };
        output_of(with_tools(&mut Command::new(program)).arg("-c").arg(source.replace("4242", &shop.arg())))
    };
    assert!(printed("sh", "sh").contains("\"protocolVersion\":1"));
    assert!(printed("python3", "python").contains("4800000 100000 Shop$Order\n"));
}
