//! `status`, `find` and `show`.

use serde_json::Value;
use tospace_protocol::*;

use super::heap::gaps;
use super::pick::{Pick, PickOne};
use super::{Command, Rows};
use crate::context::{Context, Result};
use crate::text::{self, BOLD, DIM, PLAIN, WARNING, at, count, or_blank, size};

/// Say what is at each address
#[derive(clap::Args)]
#[command(after_help = "Example:\n  tospace status 4242 0x00000000f0a01238 'RAX=0x00007f3a1c000010,'")]
pub struct Status {
    #[command(flatten)]
    pick: Pick,
}

impl Command for Status {
    fn run(self, cx: &mut Context) -> Result {
        let answer = self.pick.ask(cx, |cx, picked| cx.ask::<methods::HeapStatusAt>(picked))?;
        if cx.json {
            return cx.print_json(&answer.0);
        }
        let answer = answer.get()?;
        let row = |status: &AddressStatus| {
            let style = match status.object {
                ObjectStatus::Live | ObjectStatus::Dead => PLAIN,
                _ if status.native.is_some() => PLAIN,
                _ => WARNING,
            };
            let (object, memory) = match status.native {
                // "dead" would be misread beside a block that is in use.
                Some(_) => ("none".into(), "native".into()),
                None => (status.object.to_string(), status.memory.to_string()),
            };
            let what = describe(status, answer.gc, &cx.names);
            (style, [at(status.address, answer.gc), object, memory, or_blank(status.space.as_ref()), what])
        };
        let rows: Vec<_> = answer.statuses.iter().map(row).collect();
        cx.say(|text| text.styled_table(["ADDRESS", "OBJECT", "MEMORY", "SPACE", "WHAT"], rows))
    }
}

fn describe(status: &AddressStatus, gc: u64, names: &crate::names::Names) -> String {
    let object = status.type_name.as_ref().map(|name| {
        let whole = format!("{name}{}", or_blank(status.size.map(|bytes| format!(", {}", size(bytes)))));
        match (status.origin, status.offset) {
            (Some(origin), Some(offset)) if offset != 0 => {
                let field = or_blank(status.field.as_ref().map(|field| format!(" ({field})")));
                format!("{offset:+}{field} in {whole} at {}", at(origin, gc))
            }
            _ => whole,
        }
    });
    let was = status.was.as_ref().map(|was| {
        let now = was.address.map_or_else(|| "gone".into(), |address| format!("at {}", at(address, gc)));
        format!("was {} until collection {}, now {now}", names.label(&was.handle), was.gc)
    });
    let parts = [
        object,
        status.native.as_ref().map(super::native_text::location),
        status.forwarded_to.map(|to| format!("moved to {}", at(to, gc))),
        status.forwarding_word_to.map(|to| format!("as a forwarding word, leads to {}", at(to, gc))),
        status.stale_forwarding_to.map(|to| format!("an old forwarding word here leads to {to}")),
        was,
        status.reason.clone(),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join("; ")
}

/// List the instances of a type
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  tospace find 4242 'Shop$Order' --limit 5\n  tospace find 4242 --root Shop.orders")]
pub struct Find {
    /// As `histogram` spells it, such as java.lang.String, long[] or 'Shop$Order'
    #[arg(value_name = "TYPE", required_unless_present_any = ["root", "type"], group = "choice")]
    type_name: Option<String>,
    #[arg(long = "type", id = "type", hide = true, group = "choice")]
    type_option: Option<String>,
    /// In place of TYPE: the object that a static or global holds
    #[arg(long, value_name = "NAME", group = "choice")]
    root: Option<String>,
    #[command(flatten)]
    rows: Rows,
}

impl Command for Find {
    fn run(self, cx: &mut Context) -> Result {
        let (limit, watched) = (self.rows.limit(cx), cx.screen.is_watched());
        let type_name = self.type_name.or(self.type_option);
        let params = FindParams { type_name, root: self.root, limit: limit.map(|it| it as u64), hold: false };
        let answer = cx.ask::<methods::HeapFind>(params)?;
        let mut gap = None;
        cx.show(&answer, |text, found| {
            text.addresses(&found.addresses, found.gc);
            // A pipe gets addresses and nothing else, so that they can be passed on.
            if !watched {
                gap = found.completeness.gaps().first().cloned();
                return;
            }
            let number = found.addresses.len() as u64;
            match limit == Some(found.addresses.len()) {
                true => text.styled(DIM, format_args!("the first {}: --all lists all", count(number))),
                false => text.styled(DIM, text::counted(number, "object")),
            }
            gaps(text, &found.completeness);
        })?;
        if let Some(Gap { reason, .. }) = gap {
            crate::output::remark(format_args!("this answer is not complete: {reason}"));
        }
        Ok(())
    }
}

/// Print an object's fields
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  tospace show 4242 0xf0a01238@17\n  tospace show 4242 --root Shop.orders")]
pub struct Show {
    #[command(flatten)]
    pick: PickOne,
    /// The index of the first field or element
    #[arg(long, value_name = "N")]
    start: Option<u64>,
    /// How many fields or elements [default: 100]
    #[arg(long, value_name = "N")]
    count: Option<u64>,
}

impl Command for Show {
    fn run(self, cx: &mut Context) -> Result {
        let Self { pick, start, count: how_many } = self;
        let answer = pick.ask(cx, |cx, AddressParams { address, gc }| {
            let address = Some(address);
            cx.ask::<methods::ObjectRead>(ReadObjectParams { handle: None, address, gc, start, count: how_many })
        })?;
        cx.show(&answer, |text, object| {
            let place = at(object.address, object.gc);
            text.styled(BOLD, format_args!("{} at {place}, {}", object.type_name, size(object.size)));
            // The text of an array only repeats the elements below.
            let is_array = object.fields.first().is_some_and(|field| field.name.starts_with('['));
            object.text.iter().for_each(|value| text.line(if is_array { text::brief(value) } else { value.clone() }));
            let row = |field: &Field| {
                let value = field_value(field, object.gc);
                [field.offset.to_string(), field.name.clone(), or_blank(field.type_name.as_ref()), value]
            };
            if !object.fields.is_empty() {
                text.table([">OFFSET", "FIELD", "TYPE", "VALUE"], object.fields.iter().map(row));
            }
            let end = start.unwrap_or(0).saturating_add(object.fields.len() as u64);
            if end < object.total {
                text.styled(DIM, format_args!("… and {} more: --start {end} goes on", count(object.total - end)));
            }
        })
    }
}

/// A field's value, and for a pointer the text of what it points to.
pub fn field_value(field: &Field, gc: u64) -> String {
    let value = match &field.value {
        Value::String(address) if field.pointer => format!("{address}@{gc}"),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    };
    value + &or_blank(field.text.as_ref().map(|text| format!(" {text}")))
}
