//! Prints the OpenRPC document: `cargo run -p tospace-protocol --example openrpc > docs/openrpc.json`.

fn main() {
    println!("{:#}", tospace_protocol::openrpc::document());
}
