//! The process beneath the runtime: `read`; and `call`, for any method.

use clap::builder::PossibleValuesParser;
use serde_json::{Map, Value};
use tospace_protocol::methods::Method;
use tospace_protocol::*;

use super::Command;
use super::pick::PickOne;
use crate::context::{Answer, Context, Frontend, Result};

/// Print raw memory, as words and as characters
#[derive(clap::Args)]
#[command(after_help = "Example:\n  tospace read 4242 0xf0a01238 --length 32")]
pub struct Read {
    #[command(flatten)]
    pick: PickOne,
    #[arg(long, short, value_name = "BYTES", default_value_t = 64)]
    length: u64,
}

impl Command for Read {
    fn run(self, cx: &mut Context) -> Result {
        let length = self.length;
        let (start, answer) = self.pick.ask(cx, |cx, AddressParams { address, gc }| {
            Ok((address, cx.ask::<methods::MemoryRead>(ReadMemoryParams { address, length, gc })?))
        })?;
        cx.show(&answer, |text, memory| {
            for (index, line) in hex::decode(memory.hex).unwrap_or_default().chunks(16).enumerate() {
                let word = |bytes: &[u8]| hex::encode(bytes.iter().rev().copied().collect::<Vec<_>>());
                let words = line.chunks(8).map(word).collect::<Vec<_>>().join(" ");
                let letter = |&byte: &u8| if byte.is_ascii_graphic() || byte == b' ' { byte as char } else { '.' };
                let letters: String = line.iter().map(letter).collect();
                text.line(format_args!("{}  {words:33}  {letters}", start + 16 * index as u64));
            }
        })
    }
}

/// Call any method of the protocol, and print its result as JSON
#[derive(clap::Args)]
#[command(after_help = "Example:\n  tospace call 4242 heap.find '{\"type\": \"long[]\", \"limit\": 2}'")]
pub struct Call {
    #[arg(value_parser = PossibleValuesParser::new(methods::NAMES), hide_possible_values = true)]
    method: String,
    /// A JSON object
    #[arg(default_value = "{}", value_parser = |text: &str| serde_json::from_str::<Map<String, Value>>(text))]
    params: Map<String, Value>,
}

impl Command for Call {
    fn run(self, cx: &mut Context) -> Result {
        let answer = call_by_name(cx, &self.method, self.params)?;
        cx.print_json(&answer.0)
    }
}

/// Calls a method, and keeps the names of held objects in step with the handles that it makes or ends.
pub fn call_by_name(cx: &mut Context, method: &str, params: Map<String, Value>) -> Result<Answer<Value>> {
    let answer = cx.request(method, &params)?;
    let handles_in = |value: &Value| {
        let listed = value["handles"].as_array().into_iter().flatten();
        listed.filter_map(|handle| Some(Handle(handle.as_str()?.into()))).collect::<Vec<_>>()
    };
    let holds = method == methods::RefMake::NAME || params.get("hold") == Some(&Value::Bool(true));
    if method == methods::RefRelease::NAME {
        handles_in(&params.into()).iter().for_each(|handle| cx.names.remove(handle));
    } else if holds && cx.frontend != Frontend::CommandLine {
        let held = cx.call::<methods::RefGet>(HandlesParams { handles: handles_in(&answer.get()?) })?;
        held.refs.iter().for_each(|it| cx.names.add(&it.handle, &it.type_name));
    }
    Ok(answer)
}
