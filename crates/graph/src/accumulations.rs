//! Accumulation points: where the bytes that an owner retains spread out over many objects, or end in one.

use rustc_hash::FxHashMap;
use tospace_heap::TypeKind;

use crate::analysis::NameId;
use crate::owners::{Owner, OwnerId, OwnerTree, TOP};

/// With fewer entries than this, it is what they hold that matters.
const FEWEST_ITEMS: u64 = 8;
/// Collections inside a collection's entries are to blame instead if they have this many times its entries each.
const INNER_FACTOR: u64 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Form {
    /// A collection or an array, with its entries.
    Container,
    /// The cells of a list or a tree.
    Linked,
    /// One object that is large by itself.
    Object,
    /// One of an owner's groups, by its index.
    Group(usize),
}

/// Objects of one type, with the bytes that they retain.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Items {
    pub name: NameId,
    pub count: u64,
    pub bytes: u64,
}

pub(crate) struct Accumulation {
    pub owner: OwnerId,
    pub form: Form,
    pub bytes: u64,
    /// The type that accounts for most of it.
    pub items: Items,
}

/// Adds up items by type, and gives the type with most bytes.
pub(crate) fn dominant(items: impl IntoIterator<Item = Items>) -> Items {
    let mut sums = FxHashMap::<NameId, Items>::default();
    for Items { name, count, bytes } in items {
        let sum = sums.entry(name).or_default();
        *sum = Items { name, count: sum.count + count, bytes: sum.bytes + bytes };
    }
    sums.into_values().max_by_key(|items| (items.bytes, items.name)).unwrap_or_default()
}

impl OwnerTree {
    /// No two of them share a byte.
    ///
    /// `is_wide` says that an owner has references enough to be an array, in a runtime that does not say which are.
    pub(crate) fn accumulations(&self, is_wide: impl Fn(&Owner) -> bool) -> Vec<Accumulation> {
        let mut found: Vec<Vec<Accumulation>> = self.owners.iter().map(|_| Vec::new()).collect();
        for id in (TOP..self.owners.len() as OwnerId).rev() {
            let owner = self.owner(id);
            let mut inner: Vec<_> =
                owner.children.iter().flat_map(|&it| std::mem::take(&mut found[it as usize])).collect();
            found[id as usize] = match self.as_a_whole(owner, is_wide(owner), &inner).filter(|_| id != TOP) {
                Some((form, items)) => vec![Accumulation { owner: id, form, bytes: owner.retained, items }],
                None => {
                    inner.extend(owner.groups.iter().filter_map(|&index| {
                        let items = self.items_of(index);
                        let form = Form::Group(index);
                        (items.bytes >= self.minimum).then_some(Accumulation {
                            owner: id,
                            form,
                            bytes: items.bytes,
                            items,
                        })
                    }));
                    inner
                }
            };
        }
        found.swap_remove(TOP as usize)
    }

    fn items_of(&self, group: usize) -> Items {
        let group = &self.groups[group];
        Items { name: group.name, count: group.count, bytes: group.retained }
    }

    /// What accumulates in an owner, unless that is better said of `inner`, the accumulations below it.
    fn as_a_whole(&self, owner: &Owner, is_wide: bool, inner: &[Accumulation]) -> Option<(Form, Items)> {
        let children = owner.children.iter().map(|&child| self.owner(child));
        let large = children.clone().map(|it| Items { name: it.info.name, count: 1, bytes: it.retained });
        let held = large.chain(owner.groups.iter().map(|&index| self.items_of(index)));
        let (entries, itself) =
            (dominant(held.clone()), Items { name: owner.info.name, count: owner.cells, bytes: owner.retained });
        let is_most = |bytes: u64| 2 * bytes > owner.retained;
        let (form, items) = match owner.info.kind {
            TypeKind::Finalizer if entries.count > 0 => return Some((Form::Container, entries)),
            // Each of its entries is another variable, so a large one is named by itself.
            TypeKind::ThreadLocalMap if entries.count < 8 * FEWEST_ITEMS => return None,
            _ if owner.cells >= FEWEST_ITEMS => (Form::Linked, itself),
            _ if entries.count >= FEWEST_ITEMS && (owner.info.is_container() || is_wide) => (Form::Container, entries),
            _ => return (!is_most(held.map(|it| it.bytes).sum())).then_some((Form::Object, itself)),
        };
        let is_longer = |it: &&Accumulation| it.items.count > INNER_FACTOR * items.count;
        let is_inner = is_most(inner.iter().filter(is_longer).map(|it| it.bytes).sum());
        (!is_inner && !children.clone().any(|child| is_most(child.retained))).then_some((form, items))
    }
}
