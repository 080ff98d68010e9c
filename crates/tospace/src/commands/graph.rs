//! Who points to what: `why`, `retained`, `referrers`, `holders` and `roots`.

use std::collections::{HashMap, HashSet};

use tospace_protocol::{self as protocol, *};

use super::heap::{gaps, paused};
use super::pick::{Pick, PickOne};
use super::{Command, Rows, first};
use crate::context::{Context, Result};
use crate::text::{BOLD, DIM, Text, at, count, or_blank, share, size};

/// Show why an object is alive: a shortest path from a root
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  tospace why 4242 0xf0a01238@17\n  tospace why core.4242 --type 'Shop$Order'")]
pub struct Why {
    #[command(flatten)]
    pick: PickOne,
}

impl Command for Why {
    fn run(self, cx: &mut Context) -> Result {
        let answer = cx.ask::<methods::HeapPathToRoot>(self.pick.for_graph(cx)?)?;
        cx.show(&answer, |text, why| {
            match &why.root {
                Some(root) => text.styled(BOLD, root_name(root)),
                None if why.completeness.is_complete() => {
                    text.line("no root keeps this object alive: it is garbage, not yet collected")
                }
                None => text.line("no path was found"),
            }
            let row =
                |link: &Link| [format!("  {}", at(link.address, why.gc)), link.type_name.to_string(), onward(link)];
            text.table(["", "", ""], why.path.iter().map(row));
            gaps(text, &why.completeness);
        })
    }
}

/// `static Shop.orders`, and how far it can be trusted.
pub fn root_name(root: &Root) -> String {
    format!("{} {}{}", root.kind, root.name, caveat(root))
}

pub fn caveat(root: &Root) -> &'static str {
    match (root.weak, root.conservative) {
        (true, _) => " (weak)",
        (_, true) => " (found by scanning; may be no pointer)",
        _ => "",
    }
}

/// `.next`, or `[3]`, and how often that repeats.
fn onward(link: &Link) -> String {
    let field = link.field.as_ref().map(|field| format!("{}{field}", if field.starts_with('[') { "" } else { "." }));
    or_blank(field) + &or_blank(link.repeats.map(|more| format!(" (and {} more like it)", count(more))))
}

/// A path as one expression, such as `static Shop.orders.elementData[3]`.
pub fn path_expression(why: &RootPath) -> String {
    or_blank(why.root.as_ref().map(root_name)) + &why.path.iter().map(onward).collect::<String>()
}

/// Show what would be freed with an object; with none given, the largest owners
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  tospace retained 4242\n  tospace retained core.4242 --root Shop.orders")]
#[command(mut_arg("limit", |limit| limit.help("List this many owners, or take this many instances of the type")))]
pub struct Retained {
    #[command(flatten)]
    pick: Pick,
}

impl Command for Retained {
    fn run(self, cx: &mut Context) -> Result {
        let limit = self.pick.limit;
        let answer = cx.ask::<methods::HeapRetained>(self.pick.for_graph(cx)?)?;
        if self.pick.search.type_name.is_some() {
            self.pick.note_cut(answer.get()?.objects.len());
        }
        cx.show(&answer, |text, retained| {
            let part = |bytes| share(bytes as f64, retained.reachable as f64);
            let row = |(depth, object): (usize, &RetainedObject)| {
                let branch = if depth == 0 { String::new() } else { "  ".repeat(depth.min(20) - 1) + "└ " };
                let why = or_blank(object.why.as_ref().map(|why| format!("  ← {}", path_expression(why))));
                let name = format!("{branch}{}{why}", object.type_name);
                [size(object.retained), part(object.retained), size(object.size), at(object.address, retained.gc), name]
            };
            text.table(
                [">RETAINED", ">", ">OWN", "ADDRESS", "OBJECT"],
                as_tree(&retained.objects).into_iter().map(row),
            );
            if !retained.types.is_empty() {
                let row = |it: &RetainedType| {
                    [size(it.retained), part(it.retained), size(it.bytes), count(it.count), it.type_name.to_string()]
                };
                let types = retained.types.iter().take(limit.unwrap_or(10) as usize);
                text.blank();
                text.table([">RETAINED", ">", ">OWN", ">COUNT", "TYPE"], types.map(row));
            }
            text.styled(DIM, format_args!("{} reachable{}", size(retained.reachable), paused(retained.paused_ms)));
            gaps(text, &retained.completeness);
        })
    }
}

/// Each object with its depth, after its owner.
fn as_tree(objects: &[RetainedObject]) -> Vec<(usize, &RetainedObject)> {
    let listed: HashSet<_> = objects.iter().map(|object| object.address).collect();
    let mut owned: HashMap<_, Vec<_>> = HashMap::new();
    for object in objects.iter().rev() {
        owned.entry(object.owner.filter(|owner| listed.contains(owner))).or_default().push(object);
    }
    let mut below = |owner, depth| owned.remove(&owner).into_iter().flatten().map(move |object| (depth, object));
    let (mut tree, mut stack) = (Vec::new(), below(None, 0).collect::<Vec<_>>());
    while let Some((depth, object)) = stack.pop() {
        tree.push((depth, object));
        stack.extend(below(Some(object.address), depth + 1));
    }
    tree
}

fn list<T>(text: &mut Text, items: &[T], limit: Option<usize>, if_none: &str, lay_out: impl FnOnce(&mut Text, &[T])) {
    if items.is_empty() { text.line(if_none) } else { first(text, items, limit, lay_out) }
}

/// List the objects that point to an object
#[derive(clap::Args)]
#[command(after_help = "Example:\n  tospace referrers 4242 0xf0a01238@17")]
pub struct Referrers {
    #[command(flatten)]
    pick: PickOne,
    #[command(flatten)]
    rows: Rows,
}

impl Command for Referrers {
    fn run(self, cx: &mut Context) -> Result {
        let answer = cx.ask::<methods::HeapReferrers>(self.pick.for_graph(cx)?)?;
        let limit = self.rows.limit(cx);
        cx.show(&answer, |text, found: At<protocol::Referrers>| {
            let row =
                |link: &Link| [at(link.address, found.gc), link.type_name.to_string(), or_blank(link.field.as_ref())];
            list(text, &found.referrers, limit, "no object points to it; a root may: `why` tells", |text, links| {
                text.table(["ADDRESS", "TYPE", "FIELD"], links.iter().map(row));
            });
            gaps(text, &found.completeness);
        })
    }
}

/// List every word that holds an address, stale or not: fields, registers, stacks, globals and malloc blocks
#[derive(clap::Args)]
#[command(after_help = "Example:\n  tospace holders core.4242 0x7f3a1c000010")]
pub struct Holders {
    #[command(flatten)]
    pick: PickOne,
    #[command(flatten)]
    rows: Rows,
}

impl Command for Holders {
    fn run(self, cx: &mut Context) -> Result {
        let answer = self.pick.ask(cx, |cx, picked| cx.ask::<methods::HeapHolders>(picked))?;
        let limit = self.rows.limit(cx);
        cx.show(&answer, |text, found| {
            let row = |it: &Holder| {
                let place = match (&it.type_name, it.holder, it.thread) {
                    (Some(name), Some(holder), _) => format!("{name} at {}", at(holder, found.gc)),
                    (_, Some(block), _) => format!("block at {block}"),
                    (_, _, thread) => or_blank(thread.map(|thread| format!("thread {thread}"))),
                };
                [it.kind.to_string(), or_blank(it.slot), place, it.name.clone()]
            };
            list(text, &found.holders, limit, "no word holds it", |text, holders| {
                text.table(["KIND", "WORD", "IN", "NAME"], holders.iter().map(row));
            });
            gaps(text, &found.completeness);
        })
    }
}

/// List the roots
#[derive(clap::Args)]
#[command(after_help = "Example:\n  tospace roots 4242 --all")]
pub struct Roots {
    #[command(flatten)]
    rows: Rows,
}

impl Command for Roots {
    fn run(self, cx: &mut Context) -> Result {
        let answer = cx.ask::<methods::HeapRoots>(Empty {})?;
        let limit = self.rows.limit(cx);
        cx.show(&answer, |text, mut found| {
            found.answer.roots.sort_by(|one, other| (one.weak, &one.kind).cmp(&(other.weak, &other.kind)));
            let row = |it: &Root| [it.kind.to_string(), at(it.address, found.gc), format!("{}{}", it.name, caveat(it))];
            list(text, &found.roots, limit, "no root holds an object", |text, roots| {
                text.table(["KIND", "OBJECT", "NAME"], roots.iter().map(row));
            });
            let kinds = found.roots.chunk_by(|one, other| (one.weak, &one.kind) == (other.weak, &other.kind));
            let tally = |same: &[Root]| {
                format!("{} {}{}", count(same.len() as u64), if same[0].weak { "weak " } else { "" }, same[0].kind)
            };
            text.styled(DIM, kinds.map(tally).collect::<Vec<_>>().join(", "));
            gaps(text, &found.completeness);
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn owned_objects_follow_their_owner_in_the_order_given() {
        let object = |(address, owner): (u64, Option<u64>)| RetainedObject {
            address: Address(address),
            owner: owner.map(Address),
            ..Default::default()
        };
        let objects = [(1, None), (2, None), (3, Some(1)), (4, Some(99)), (5, Some(1)), (6, Some(3))].map(object);
        let tree: Vec<_> = as_tree(&objects).into_iter().map(|(depth, object)| (depth, object.address.0)).collect();
        assert_eq!(tree, [(0, 1), (1, 3), (2, 6), (1, 5), (0, 2), (0, 4)]);
    }
}
