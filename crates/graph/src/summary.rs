//! A suspect in one sentence: what accumulates, how much, in what, and held by which field.

use bytesize::ByteSize;
use indicatif::HumanCount;
use tospace_protocol::RootClass;

use crate::accumulations::Items;
use crate::analysis::{Analysis, NameId};
use crate::holder::{Holder, HolderKind};
use crate::loaders::Staleness;
use crate::path::Path;

/// How a holder holds what accumulates.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Place {
    /// In a collection or an array of this type.
    Container(NameId),
    Linked,
    /// Directly.
    Field,
    /// Spread over the variables of a thread.
    ThreadMap,
    Finalizers,
    /// With the loaders' type, and that of the object of each that the holder has.
    Loaders(Staleness, NameId, NameId),
}

pub(crate) struct Facts<'a> {
    pub holder: &'a Holder,
    pub place: Place,
    pub items: Items,
    pub retained: u64,
    pub share: f64,
    /// How many objects the holder's field leads to, in all the objects or threads that have it.
    pub held: u64,
    /// To one of them.
    pub path: &'a Path,
}

impl Analysis<'_> {
    pub(crate) fn summary(&self, facts: &Facts) -> String {
        let &Facts { holder, place, items, retained, share, held, path } = facts;
        let amount = format!("({}, {:.0}%)", ByteSize(retained).display().iec(), 100.0 * share);
        let (count, item) = (HumanCount(items.count), self.spelled(items.name));
        let (anchor, _) = path.anchor();
        let many = |noun: &str| if held > 1 { format!(" of {} {noun}", HumanCount(held)) } else { String::new() };
        let name = holder.expression();
        let field = match holder.kind {
            HolderKind::Root => name,
            HolderKind::Frame if held > 1 => format!("{name}, in {} frames", HumanCount(held)),
            HolderKind::Frame => format!("{anchor}{}", holder.tail),
            HolderKind::ThreadLocal if held > 1 => format!("the thread local {name}{}", many("threads")),
            HolderKind::ThreadLocal if !matches!(place, Place::Loaders(..)) => {
                format!("the thread local {name} of {anchor}")
            }
            HolderKind::ThreadLocal => format!("the thread local {name}"),
            HolderKind::Field if matches!(place, Place::Loaders(..)) => format!("{name}{}", many("objects")),
            HolderKind::Field => format!("{name}{}, reached from {anchor}", many("objects")),
        };
        let field = if holder.kind == HolderKind::Frame { format!("a local variable on the {field}") } else { field };
        let is_named =
            holder.kind == HolderKind::Field || holder.kind == HolderKind::Root && anchor.class() == RootClass::Named;
        let sentence = match place {
            Place::Container(name) => {
                let container = self.spelled(name);
                let container = container.rsplit_once('.').map_or(&*container, |(_, simple)| simple);
                format!("{count} {item} {amount} in the {container} {}{field}", if is_named { "" } else { "held by " })
            }
            Place::Linked => format!("{count} {item} {amount} linked from {field}"),
            Place::Field if items.count == 1 => format!("One {item} {amount} held by {field}"),
            Place::Field => format!("{count} {item} {amount} held by {field}"),
            Place::ThreadMap if held > 1 => format!("{count} {item} {amount} in the thread locals{}", many("threads")),
            Place::ThreadMap => format!("{count} {item} {amount} in the thread locals of {anchor}"),
            Place::Finalizers => format!("{count} {item} {amount} wait for their finalizers to run, in {field}"),
            Place::Loaders(staleness, loader, pin) => {
                let loaders = match staleness {
                    Staleness::Closed => format!("{count} closed {item} {amount}"),
                    Staleness::Copy => format!("{count} {item} {amount}, whose classes other loaders define too,"),
                };
                let (pin, each) = (self.spelled(pin), if items.count > 1 { "each" } else { "it" });
                let what = if pin == self.spelled(loader) { each.into() } else { format!("a {pin} of {each}") };
                format!("{loaders} cannot be unloaded: {field} holds {what}")
            }
        };
        let caveat = match path.root.conservative {
            _ if path.is_soft() && place != Place::Finalizers => "; only a soft reference leads there",
            true if !sentence.contains("may be no pointer") => {
                "; its root was found by scanning, and may be no pointer"
            }
            _ => "",
        };
        sentence + caveat
    }
}
