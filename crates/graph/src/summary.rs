//! A suspect in one sentence: what accumulates, how much, in what, and held by which field.

use bytesize::ByteSize;
use indicatif::HumanCount;
use rustc_hash::FxHashSet;
use tospace_protocol::RootClass;

use crate::accumulations::Items;
use crate::analysis::{Analysis, NameId};
use crate::holder::{Holder, HolderKind};
use crate::loaders::Staleness;
use crate::path::{ANY_ENTRY, Path};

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
    /// How many entries those have, if they are collections whose entries have no type to count them by.
    pub entries: Option<u64>,
    /// Whether other fields hold some of the items.
    pub is_shared: bool,
    /// Whether soft references among the items hold most of the bytes.
    pub is_mostly_soft: bool,
    /// To one of them.
    pub path: &'a Path,
}

impl Facts<'_> {
    /// Whether the objects that are held are entries of something, rather than one for each object or thread.
    fn has_entries(&self) -> bool {
        self.holder.tail.contains(ANY_ENTRY) || self.holder.kind == HolderKind::Root
    }

    /// Such as ` of 10 threads`, or nothing for one.
    fn of_many(&self, noun: &str) -> Option<String> {
        (self.held > 1 && !self.has_entries()).then(|| format!(" of {} {noun}", HumanCount(self.held)))
    }

    /// The holder, and where it is in turn. If it is a frame, so many `threads` have it.
    fn holder(&self, threads: u64) -> String {
        let (name, (anchor, _)) = (self.holder.expression(), self.path.anchor());
        // A loader's own path goes on through its classes, whose statics hold nothing for it.
        let anchor = (!matches!(self.place, Place::Loaders(..))).then_some(anchor);
        match (self.holder.kind, anchor) {
            (HolderKind::Root, _) => name,
            (HolderKind::Frame, _) if threads > 1 => {
                let frame = name.split_once(", ").map_or_else(|| name.trim_start_matches("stack "), |(_, frame)| frame);
                format!("a local variable on the stacks of {} threads, in {frame}", HumanCount(threads))
            }
            (HolderKind::Frame, Some(frame)) => {
                format!("a local variable on the {frame}{}", self.holder.tail)
            }
            (HolderKind::Frame, _) => format!("a local variable on the {name}"),
            (HolderKind::ThreadLocal, _) => {
                let thread = anchor.filter(|_| self.held == 1).map(|thread| format!(" of {thread}"));
                format!("the thread local {name}{}", self.of_many("threads").or(thread).unwrap_or_default())
            }
            (HolderKind::Field, _) => {
                let variable = self.holder.variable.as_ref().map(|variable| format!("the thread local {variable}"));
                let from = variable.or(anchor.map(ToString::to_string)).map(|from| format!(", reached from {from}"));
                name + &self.of_many("objects").unwrap_or_default() + &from.unwrap_or_default()
            }
        }
    }
}

impl Analysis<'_> {
    /// How many threads have the holder's frame, if it is one and holds several objects.
    fn threads_in_frame(&self, facts: &Facts) -> u64 {
        let is_several = facts.held > 1 || facts.place == Place::Field && facts.items.count > 1;
        if facts.holder.kind != HolderKind::Frame || !is_several {
            return 1;
        }
        let (frame, roots) = (facts.path.root.anonymous(), self.graph.roots.iter().map(|(_, root)| root));
        let alike = roots.filter(|root| root.kind == frame.kind && root.anonymous().name == frame.name);
        FxHashSet::from_iter(alike.map(|root| root.thread)).len() as u64
    }

    pub(crate) fn summary(&self, facts: &Facts) -> String {
        let &Facts { place, items, held, path, .. } = facts;
        let amount = format!("({}, {:.0}%)", ByteSize(facts.retained).display().iec(), 100.0 * facts.share);
        let (count, holder) =
            (HumanCount(facts.entries.unwrap_or(items.count)), facts.holder(self.threads_in_frame(facts)));
        let item = facts.entries.map_or_else(|| self.spelled(items.name), |_| "entries".into());
        let (anchor, _) = path.anchor();
        let mut sentence = match place {
            Place::Container(name) => {
                let container = self.spelled(name);
                let container = container.rsplit_once('.').map_or(&*container, |(_, simple)| simple);
                let is_named = facts.holder.kind == HolderKind::Field
                    || facts.holder.kind == HolderKind::Root && anchor.class() == RootClass::Named;
                match (held > 1 && facts.has_entries(), is_named) {
                    (true, _) => {
                        format!("{count} {item} {amount} in {} {container} held by {holder}", HumanCount(held))
                    }
                    (_, true) => format!("{count} {item} {amount} in the {container} {holder}"),
                    _ => format!("{count} {item} {amount} in the {container} held by {holder}"),
                }
            }
            Place::Linked => format!("{count} {item} {amount} linked from {holder}"),
            Place::Field if items.count > 1 && &*anchor.kind == "thread" && path.steps.len() == 1 => {
                format!("{count} {item} {amount} are threads that have not ended")
            }
            Place::Field if items.count == 1 => format!("One {item} {amount} held by {holder}"),
            Place::Field => format!("{count} {item} {amount} held by {holder}"),
            Place::ThreadMap if held == 1 => format!("{count} {item} {amount} in the thread locals of {anchor}"),
            Place::ThreadMap => format!("{count} {item} {amount} in the thread locals of {} threads", HumanCount(held)),
            Place::Finalizers => format!("{count} {item} {amount} wait for their finalizers to run, in {holder}"),
            Place::Loaders(staleness, loader, pin) => {
                let loaders = match staleness {
                    Staleness::Closed => format!("{count} closed {item} {amount}"),
                    Staleness::Copy => format!("{count} {item} {amount}, whose classes other loaders define too,"),
                };
                let each = if items.count > 1 { "each" } else { "it" };
                let what = if pin == loader { each.into() } else { format!("a {} of {each}", self.spelled(pin)) };
                format!("{loaders} cannot be unloaded: {holder} holds {what}")
            }
        };
        if facts.is_shared {
            sentence += "; other fields hold some of them";
        }
        if path.is_soft() && place != Place::Finalizers {
            sentence += "; only a soft reference leads there";
        } else if facts.is_mostly_soft && place != Place::Finalizers {
            sentence += "; soft references hold most of that, so the collector frees it when memory runs short";
        }
        if path.root.conservative && !sentence.contains(path.root.caveat()) {
            sentence += "; its root was found by scanning, and may be no pointer";
        }
        sentence
    }
}
