//! Objects held at a prompt: `hold`, `held`, `history` and `release`.

use tospace_protocol::*;

use super::Command;
use super::pick::{Pick, hold};
use crate::context::{Answer, Context, Result};
use crate::object_arg::ObjectArg;
use crate::target::invalid;
use crate::text::{BAD, BOLD, DIM, PLAIN, WARNING, at, or_blank};

pub fn handle(cx: &Context, object: ObjectArg) -> Result<Handle> {
    match object {
        ObjectArg::Held(number) => cx.names.handle(number),
        _ => Err(invalid("name a held object, such as $1: `held` lists them")),
    }
}

#[derive(clap::Args)]
struct Chosen {
    /// Held objects [default: all]
    #[arg(value_name = "$N")]
    objects: Vec<ObjectArg>,
}

impl Chosen {
    fn handles(self, cx: &Context) -> Result<HandlesParams> {
        let named = self.objects.iter().map(|object| handle(cx, object.clone())).collect::<Result<Vec<_>>>()?;
        Ok(HandlesParams { handles: if named.is_empty() { cx.names.all() } else { named } })
    }
}

/// Prints where held objects are.
pub fn references(cx: &mut Context, answer: &Answer<At<Refs>>) -> Result {
    if cx.json {
        return cx.print_json(&answer.0);
    }
    let held = answer.get()?;
    let row = |it: &Ref| {
        let remarks = [
            Some(it.type_name.to_string()),
            it.forwarded_from.map(|from| format!("moved from {from}")),
            it.forwarded_to.map(|to| format!("moved to {}", at(to, held.gc))),
            it.same_as.as_ref().map(|older| format!("the same as {}", cx.names.name(older))),
            it.reason.clone(),
        ];
        let style = match it.status {
            ObjectStatus::Live => PLAIN,
            ObjectStatus::Dead => BAD,
            _ => WARNING,
        };
        let (address, what) = (it.address.map(|address| at(address, held.gc)), remarks.into_iter().flatten());
        (
            style,
            [cx.names.name(&it.handle), it.status.to_string(), or_blank(address), what.collect::<Vec<_>>().join("; ")],
        )
    };
    let rows: Vec<_> = held.refs.iter().map(row).collect();
    cx.say(|text| match rows.is_empty() {
        true => text.line("nothing is held"),
        false => text.styled_table(["NAME", "STATUS", "ADDRESS", "TYPE"], rows),
    })
}

/// Take hold of objects as $1, $2 and so on, which stay good while the collector moves them
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  hold 0xf0a01238@17\n  hold --type Shop$Order --limit 3")]
pub struct Hold {
    #[command(flatten)]
    pick: Pick,
}

impl Command for Hold {
    fn run(self, cx: &mut Context) -> Result {
        let held = hold(cx, &self.pick)?;
        references(cx, &Answer::of(&held)?)
    }
}

/// Say where held objects are now
#[derive(clap::Args)]
#[command(after_help = "Example:\n  held $1 $2")]
pub struct Held {
    #[command(flatten)]
    chosen: Chosen,
}

impl Command for Held {
    fn run(self, cx: &mut Context) -> Result {
        let answer = cx.ask::<methods::RefGet>(self.chosen.handles(cx)?)?;
        references(cx, &answer)
    }
}

/// List the addresses that held objects have had
#[derive(clap::Args)]
#[command(after_help = "Example:\n  history $1")]
pub struct History {
    #[command(flatten)]
    chosen: Chosen,
}

impl Command for History {
    fn run(self, cx: &mut Context) -> Result {
        let params = self.chosen.handles(cx)?;
        let labels: Vec<_> = params.handles.iter().map(|handle| cx.names.label(handle).to_string()).collect();
        let answer = cx.ask::<methods::RefHistory>(params)?;
        cx.show(&answer, |text, found| {
            for (label, history) in labels.iter().zip(&found.histories) {
                text.styled(BOLD, format_args!("{label}: {}", history.status));
                for entry in &history.entries {
                    if entry.gap {
                        text.styled(DIM, "  … moves not on record");
                    }
                    let location = entry.address.map_or_else(|| history.status.to_string(), |it| it.to_string());
                    text.line(format_args!("  gc {}: {location}", entry.gc));
                }
            }
        })
    }
}

/// Let go of held objects; with none held, the target runs at full speed
#[derive(clap::Args)]
#[command(after_help = "Example:\n  release $1")]
pub struct Release {
    #[command(flatten)]
    chosen: Chosen,
}

impl Command for Release {
    fn run(self, cx: &mut Context) -> Result {
        let params = self.chosen.handles(cx)?;
        let answer = cx.ask::<methods::RefRelease>(params.clone())?;
        params.handles.iter().for_each(|handle| cx.names.remove(handle));
        cx.show(&answer, |_, _| {})
    }
}
