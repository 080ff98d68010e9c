//! Who points to what: `why`, `retained`, `referrers`, `holders` and `roots`.

use tospace_protocol::{self as protocol, *};

use super::heap::gaps;
use super::owners::reachable;
use super::pick::{Pick, PickOne};
use super::{Command, OneHeap, Rows, first};
use crate::context::{Context, Result};
use crate::text::{BOLD, DIM, Text, at, count, or_blank, share, size};

/// Patterns that `why --type` lists.
const PATTERNS: usize = 10;

/// Show why an object is alive: its path from a root. For a type, the merged paths of its instances
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  tospace why 4242 0xf0a01238@17\n  tospace why core.4242 --type 'Shop$Order'")]
pub struct Why {
    #[command(flatten)]
    pick: PickOne,
    #[command(flatten)]
    heap: OneHeap,
}

impl Command for Why {
    fn run(self, cx: &mut Context) -> Result {
        let params = GraphParams { heap: self.heap.name, ..self.pick.for_graph(cx)? };
        let answer = cx.ask::<methods::HeapPathToRoot>(params)?;
        cx.show(&answer, |text, why| {
            let many = why.instances.as_ref().filter(|instances| instances.count > 1);
            many.into_iter().filter(|it| it.reachable > 0).for_each(|instances| patterns(text, instances, why.gc));
            match (&why.root, many) {
                (Some(root), _) => {
                    // A path through a class's static field, or a module's variable, is best known by that.
                    let is_from_static = |expression: &&String| !expression.starts_with(&root.to_string());
                    if let Some(expression) = why.expression.as_ref().filter(is_from_static) {
                        text.styled(BOLD, expression);
                        let holder = if expression.starts_with("module ") { "module" } else { "class" };
                        text.line(format_args!("whose {holder} is kept by {root}"));
                    } else {
                        text.styled(BOLD, root);
                    }
                }
                _ if !why.completeness.is_complete() => text.line("no path was found"),
                (_, None) => text.line("no root keeps this object alive: it is garbage, not yet collected"),
                (_, Some(it)) => text.line(format_args!(
                    "no root keeps any of the {} instances alive: they are garbage, not yet collected",
                    count(it.count)
                )),
            }
            links(text, &why.path, why.gc, 2);
            gaps(text, &why.completeness);
        })
    }
}

fn patterns(text: &mut Text, instances: &Instances, gc: u64) {
    let shown = &instances.paths[..instances.paths.len().min(PATTERNS)];
    let row = |it: &MergedPath| {
        let (part, soft) = (share(it.count as f64, instances.reachable as f64), if it.soft { " (soft)" } else { "" });
        [count(it.count), part, at(it.address, gc), format!("{}{soft}", it.pattern)]
    };
    text.table([">COUNT", ">", "EXAMPLE", "PATH"], shown.iter().map(row));
    let rest = instances.reachable - shown.iter().map(|it| it.count).sum::<u64>();
    let rest = or_blank((rest > 0).then(|| format!(", {} of them by other paths", count(rest))));
    text.styled(
        DIM,
        format_args!("{} of {} instances are reachable{rest}", count(instances.reachable), count(instances.count)),
    );
    text.blank();
}

/// A path's objects, without the internals of collections.
pub fn links(text: &mut Text, path: &[Link], gc: u64, indent: usize) {
    let row = |link: &Link| {
        let onward = link.onward() + if link.soft.is_some() { " (soft)" } else { "" };
        [format!("{:indent$}{}", "", at(link.address, gc)), link.object(), onward]
    };
    text.table(["", "", ""], path.iter().filter(|link| link.internal.is_none()).map(row));
}

/// Show what would be freed with an object, level by level; with none given, the largest owners
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  tospace retained 4242\n  tospace retained core.4242 --root Shop.orders")]
#[command(mut_arg("limit", |limit| limit.help("List this many rows, or take this many instances of the type")))]
pub struct Retained {
    #[command(flatten)]
    pick: Pick,
    #[command(flatten)]
    heap: OneHeap,
}

impl Command for Retained {
    fn run(self, cx: &mut Context) -> Result {
        let (limit, is_by_type) = (self.pick.limit, self.pick.search.type_name.is_some());
        let params =
            RetainedParams { rows: limit.filter(|_| !is_by_type), heap: self.heap.name, ..self.pick.for_graph(cx)? };
        let answer = cx.ask::<methods::HeapRetained>(params)?;
        if is_by_type {
            self.pick.note_cut(answer.get()?.objects.len());
        }
        cx.show(&answer, |text, retained| {
            let part = |bytes| share(bytes as f64, retained.reachable as f64);
            let off_heap_heading = if retained.off_heap.is_some() { ">OFF HEAP" } else { "" };
            let off_heap = |bytes: Option<u64>| or_blank(bytes.map(size));
            let row = |it: &RetainedRow| {
                let depth = it.depth as usize;
                let branch = if depth == 0 { String::new() } else { "  ".repeat(depth.min(20) - 1) + "└ " };
                let field = or_blank(it.field.as_ref().map(|field| format!("{field}: ")));
                let why = or_blank(it.why.as_ref().map(|why| format!("  ← {why}")));
                let name = format!("{branch}{field}{}{why}", named(&it.type_name, it.name.as_deref()));
                [
                    size(it.retained),
                    part(it.retained),
                    off_heap(it.off_heap),
                    count(it.count),
                    at(it.address, retained.gc),
                    name,
                ]
            };
            if retained.types.is_empty() && (retained.objects.len() > 1 || retained.tree.is_empty()) {
                let row = |it: &RetainedObject| {
                    let name = named(&it.type_name, it.name.as_deref());
                    [
                        size(it.retained),
                        part(it.retained),
                        off_heap(it.off_heap),
                        size(it.size),
                        at(it.address, retained.gc),
                        name,
                    ]
                };
                text.table(
                    [">RETAINED", ">", off_heap_heading, ">OWN", "ADDRESS", "OBJECT"],
                    retained.objects.iter().map(row),
                );
                text.blank();
            }
            if !retained.tree.is_empty() {
                text.table(
                    [">RETAINED", ">", off_heap_heading, ">COUNT", "LARGEST", "OBJECT"],
                    retained.tree.iter().map(row),
                );
            }
            if !retained.types.is_empty() {
                let row = |it: &RetainedType| {
                    [
                        size(it.retained),
                        part(it.retained),
                        off_heap(it.off_heap),
                        size(it.bytes),
                        count(it.count),
                        it.type_name.to_string(),
                    ]
                };
                let types = retained.types.iter().take(limit.unwrap_or(10) as usize);
                text.blank();
                text.table([">RETAINED", ">", off_heap_heading, ">OWN", ">COUNT", "TYPE"], types.map(row));
            }
            reachable(text, &retained, retained.reachable, &retained.off_heap);
            gaps(text, &retained.completeness);
        })
    }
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
        let params = self.pick.for_graph(cx)?;
        let answer = cx.ask::<methods::HeapReferrers>(params)?;
        let limit = self.rows.limit(cx);
        cx.show(&answer, |text, found: At<protocol::Referrers>| {
            let row = |link: &Link| [at(link.address, found.gc), link.object(), or_blank(link.field.as_ref())];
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
        let (asked, answer) = self.pick.ask(cx, |cx, it| Ok((it.address, cx.ask::<methods::HeapHolders>(it)?)))?;
        let limit = self.rows.limit(cx);
        cx.show(&answer, |text, found| {
            let row = |it: &Holder| {
                let place = match (&it.type_name, it.holder, it.thread) {
                    (Some(name), Some(holder), _) => format!("{name} at {}", at(holder, found.gc)),
                    (_, Some(block), _) => format!("block at {block}"),
                    (_, _, thread) => or_blank(thread.map(|thread| format!("thread {thread}"))),
                };
                let leads = it.points_to.map(|to| format!(", which holds {to} ({:+})", (to - asked) as i64));
                [it.kind.to_string(), or_blank(it.slot), place, it.name.clone() + &or_blank(leads)]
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
            let row =
                |it: &Root| [it.kind.to_string(), at(it.address, found.gc), format!("{}{}", it.name, it.caveat())];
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
