//! `status`, `find` and `show`.

use console::{Alignment, measure_text_width, pad_str};
use serde_json::Value;
use tospace_protocol::*;

use super::heap::gaps;
use super::pick::{Pick, PickOne, evaluate, pointee};
use super::{Command, OneHeap, Rows};
use crate::context::{Answer, Context, Result};
use crate::text::{self, BOLD, DIM, PLAIN, Text, WARNING, at, count, or_blank, size};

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
        let offset = or_blank(was.offset.map(|offset| format!("+{offset} in ")));
        format!("was {offset}{} until collection {}, now {now}", names.label(&was.handle), was.gc)
    });
    let parts = [
        status.decoded_to.map(|to| format!("a coloured pointer to {}", at(to, gc))),
        object,
        status.native.as_ref().map(|it| super::native_text::location(it, gc)),
        status.forwarded_to.map(|to| format!("moved to {}", at(to, gc))),
        status.forwarding_word_to.map(|to| format!("as a forwarding word, leads to {}", at(to, gc))),
        status.stale_forwarding_to.map(|to| match status.stale_offset {
            Some(offset) => format!("+{offset} in an old copy, whose forwarding word leads to {to}"),
            None => format!("an old forwarding word here leads to {to}"),
        }),
        was,
        status.reason.clone(),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join("; ")
}

/// List the instances of a type
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  tospace find 4242 'Shop$Order' --limit 5\n  \
    tospace find 4242 'Shop$Order' --where 'total > 100 && customer.name == \"Ada\"' --fields id,total\n  \
    tospace find 4242 java.util.Map --where 'length(this) > 10000'\n  tospace find 4242 --root Shop.orders")]
pub struct Find {
    /// As `histogram` spells it, such as java.lang.String, long[] or 'Shop$Order'
    #[arg(value_name = "TYPE", required_unless_present_any = ["root", "type"], group = "choice")]
    type_name: Option<String>,
    #[arg(long = "type", id = "type", hide = true, group = "choice")]
    type_option: Option<String>,
    /// In place of TYPE: the object that a static or global holds
    #[arg(long, value_name = "NAME", group = "choice")]
    root: Option<String>,
    /// Only instances for which this holds: fields by name, `.`, `[…]`, comparisons, `&&`, `||` and quoted strings
    #[arg(long = "where", value_name = "EXPR", conflicts_with = "root")]
    condition: Option<String>,
    /// Print these fields or expressions as columns, separated by commas
    #[arg(long, value_name = "EXPRS", conflicts_with = "root")]
    fields: Vec<String>,
    /// Take instances of subtypes too, as for a type that has none of its own
    #[arg(long, conflicts_with = "root")]
    subtypes: bool,
    #[command(flatten)]
    heap: OneHeap,
    #[command(flatten)]
    rows: Rows,
}

impl Command for Find {
    fn run(self, cx: &mut Context) -> Result {
        let (limit, watched) = (self.rows.limit(cx), cx.screen.is_watched());
        let type_name = self.type_name.or(self.type_option);
        let Self { root, condition, subtypes, .. } = self;
        let columns: Vec<_> = self.fields.iter().flat_map(|list| split_columns(list)).map(String::from).collect();
        let fields = (!columns.is_empty()).then(|| columns.clone());
        let params = FindParams {
            type_name,
            subtypes,
            condition,
            fields,
            root,
            limit: limit.map(|it| it as u64),
            hold: false,
            heap: self.heap.name,
        };
        let answer = cx.ask::<methods::HeapFind>(params)?;
        let mut gap = None;
        cx.show(&answer, |text, found| {
            match &found.rows {
                Some(rows) => columns_table(text, &columns, found.addresses.iter().zip(rows), found.gc),
                None => text.addresses(&found.addresses, found.gc),
            }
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

/// Splits at the commas that are outside brackets and quotes.
fn split_columns(list: &str) -> impl Iterator<Item = &str> {
    let (mut depth, mut is_quoted) = (0, false);
    let is_separator = move |character| {
        match character {
            '"' => is_quoted = !is_quoted,
            '(' | '[' if !is_quoted => depth += 1,
            ')' | ']' if !is_quoted => depth -= 1,
            _ => {}
        }
        character == ',' && depth == 0 && !is_quoted
    };
    list.split(is_separator).map(str::trim).filter(|column| !column.is_empty())
}

fn columns_table<'a>(
    text: &mut Text,
    columns: &[String],
    rows: impl Iterator<Item = (&'a Address, &'a Vec<Field>)>,
    gc: u64,
) {
    let heading = ["ADDRESS".into()].into_iter().chain(columns.iter().cloned()).collect();
    let row = |(&address, fields): (&Address, &Vec<Field>)| {
        [at(address, gc)].into_iter().chain(fields.iter().map(|field| short_value(field, gc))).collect()
    };
    let table: Vec<Vec<String>> = [heading].into_iter().chain(rows.map(row)).collect();
    let width = |column: usize| table.iter().map(|row| measure_text_width(&row[column])).max().unwrap_or(0);
    let widths: Vec<_> = (0..=columns.len()).map(width).collect();
    for (index, row) in table.iter().enumerate() {
        let cells = row.iter().zip(&widths).map(|(cell, &width)| pad_str(cell, width + 2, Alignment::Left, None));
        text.styled(if index == 0 { BOLD } else { PLAIN }, cells.collect::<String>().trim_end());
    }
}

/// Print an object's fields, a collection's entries, or the value at the end of a path
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  tospace show 4242 0xf0a01238@17\n  tospace show 4242 'App.CACHE[\"k\"].tags'")]
pub struct Show {
    #[command(flatten)]
    pick: PickOne,
    /// The index of the first field, element or entry
    #[arg(long, value_name = "N")]
    start: Option<u64>,
    /// How many fields, elements or entries [default: 100]
    #[arg(long, value_name = "N")]
    count: Option<u64>,
}

enum Shown {
    Object(Answer<At<Object>>),
    /// A number, null or the like, at the end of a path.
    Value(Answer<At<Evaluated>>),
}

impl Command for Show {
    fn run(self, cx: &mut Context) -> Result {
        let Self { pick, start, count } = self;
        let read = |cx: &mut Context, AddressParams { address, gc }| {
            let params = ReadObjectParams { handle: None, address: Some(address), gc, start, count };
            cx.ask::<methods::ObjectRead>(params).map(Shown::Object)
        };
        let shown = match pick.path() {
            Some((path, gc)) => cx.while_paused(|cx| {
                let answer = evaluate(cx, path, gc)?;
                let evaluated = answer.get()?;
                match pointee(&evaluated.value) {
                    Ok(address) => read(cx, AddressParams { address, gc: Some(evaluated.gc) }),
                    Err(_) => Ok(Shown::Value(answer)),
                }
            }),
            None => pick.ask(cx, read),
        };
        match shown? {
            Shown::Object(answer) => cx.show(&answer, |text, found| object(text, &found, start, count)),
            Shown::Value(answer) => cx.show(&answer, |text, found| text.line(field_value(&found.value, found.gc))),
        }
    }
}

fn object(text: &mut Text, object: &At<Object>, start: Option<u64>, how_many: Option<u64>) {
    let (gc, length) = (object.gc, or_blank(object.length.map(|length| format!(", length {}", count(length)))));
    let layout = or_blank(object.laid_out_as.as_ref().map(|name| format!(", laid out as a {name}")));
    text.styled(
        BOLD,
        format_args!("{} at {}, {}{layout}{length}", object.type_name, at(object.address, gc), size(object.size)),
    );
    let is_array = object.fields.first().is_some_and(|field| field.name.starts_with('['));
    // Text or hexadecimal says more of bytes than a row for each does.
    let is_bytes =
        is_array && object.fields[0].size == 1 && object.text.as_ref().is_some_and(|it| !it.starts_with('['));
    if is_bytes && start.or(how_many).is_none() {
        text.line(or_blank(object.text.as_ref()));
        return text.styled(DIM, format_args!("{}: --start N lists them", text::counted(object.total, "element")));
    }
    // The text of an array or a collection only repeats what is below.
    if let (Some(value), None) = (&object.text, object.length) {
        text.line(if is_array { text::brief(value) } else { value.clone() });
    }
    let row = |field: &Field| {
        [field.offset.to_string(), field.name.clone(), or_blank(field.type_name.as_ref()), field_value(field, gc)]
    };
    let entries = object.entries.as_deref().unwrap_or_default();
    if !entries.is_empty() {
        let row = |Entry { key, value }: &Entry| {
            let key = key.as_ref().map_or_else(|| value.name.clone(), |key| short_value(key, gc));
            [key, or_blank(value.type_name.as_ref()), field_value(value, gc)]
        };
        text.table([if entries[0].key.is_some() { "KEY" } else { "INDEX" }, "TYPE", "VALUE"], entries.iter().map(row));
    }
    let rest = |text: &mut Text, shown: usize, total: u64| {
        let end = start.unwrap_or(0).saturating_add(shown as u64);
        if end < total {
            text.styled(DIM, format_args!("… and {} more: --start {end} goes on", count(total - end)));
        }
    };
    rest(text, entries.len(), object.length.unwrap_or(0));
    if !object.fields.is_empty() && (entries.is_empty() || start.is_none()) {
        if !entries.is_empty() {
            text.blank();
        }
        text.table([">OFFSET", "FIELD", "TYPE", "VALUE"], object.fields.iter().map(row));
        rest(text, object.fields.len(), object.total);
    }
    gaps(text, &object.completeness);
}

/// The text of what a value points to if it has one, else its type and address, or the value itself.
pub fn short_value(field: &Field, gc: u64) -> String {
    match (&field.text, pointee(field)) {
        (Some(text), Ok(_)) => text.clone(),
        (None, Ok(address)) => format!("{} {}", or_blank(field.type_name.as_ref()), at(address, gc)),
        _ => field_value(field, gc),
    }
}

/// A field's value, and for a pointer the text of what it points to.
pub fn field_value(field: &Field, gc: u64) -> String {
    let value = match &field.value {
        Value::String(address) if field.pointer => format!("{address}{}", Stamp::suffix(gc)),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    };
    value + &or_blank(field.text.as_ref().map(|text| format!(" {text}")))
}
