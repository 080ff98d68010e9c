//! The committed OpenRPC document, against the types and the server.

use super::*;

fn committed() -> Value {
    serde_json::from_slice(&std::fs::read(repo("docs/openrpc.json")).unwrap()).unwrap()
}

#[test]
fn the_committed_document_is_current() {
    let remedy = "run: cargo run -p tospace-protocol --example openrpc > docs/openrpc.json";
    assert!(committed() == tospace_protocol::openrpc::document(), "{remedy}");
}

#[test]
fn the_server_has_every_method_in_it() {
    let mut server = Server::start();
    for method in items(&committed()["methods"]).iter().filter(|method| method.get("result").is_some()) {
        let name = method["name"].as_str().unwrap();
        let kind = server.try_call(name, json!({})).err().map(|error| error.kind);
        assert!(matches!(kind.as_deref(), None | Some("no-target" | "invalid-params")), "{name}: {kind:?}");
    }
}
