//! Tables that stand for many things: one for each thread, each index of an array, or each item of a list or a tree.

use rustc_hash::FxHashSet;
use tospace_heap::{HeapError, follow_ring};
use tospace_target::Address;

use super::section::{Outcome, Section};
use crate::expression::{Compiler, Context, Formula, Local, Scope};

/// Past this, a count or the length of a list is nonsense.
pub(crate) const MOST: u64 = 1 << 24;

pub(crate) struct Repeat {
    /// True if the table names a thread-local variable.
    pub per_thread: bool,
    count: Option<Formula>,
    /// With a count, there is one list or tree for each index.
    links: Option<Links>,
    when: Formula,
}

struct Links {
    first: Formula,
    /// One for a list, which ends at null or where it began. Several for a tree.
    next: Vec<Formula>,
}

type Visit<'v> = &'v mut dyn FnMut(&mut Context<'_, '_>) -> Result<(), HeapError>;

impl Repeat {
    pub(super) const KEYS: &str = "count first next when";

    /// Also gives the scope of the table's other keys.
    pub(super) fn read(section: Section<'_>, compiler: &Compiler<'_>, outer: Scope<'_>) -> Outcome<(Self, Vec<Local>)> {
        let (count, mut scope, mut links) = (section.formula("count", compiler, outer)?, outer.to_vec(), None);
        scope.extend(count.is_some().then_some(Local::Index));
        if section.get("first").or(section.get("next")).is_some() {
            let first = section.need("first")?.formula(compiler, &scope)?;
            scope.extend([Local::Index, Local::Item]);
            let next = section.need("next")?.each().map(|it| it.formula(compiler, &scope)).collect::<Outcome<_>>()?;
            links = Some(Links { first, next });
        }
        Ok((Self { per_thread: false, count, links, when: section.formula_or("when", compiler, &scope, 1)? }, scope))
    }

    /// Calls `visit` with `i` and `item` set, at most `most` times for each thread.
    pub fn each(
        &self,
        context: &mut Context<'_, '_>,
        most: u64,
        mut visit: impl FnMut(&mut Context<'_, '_>) -> Result<(), HeapError>,
    ) -> Result<(), HeapError> {
        let mut turn = |context: &mut Context<'_, '_>| if self.when.holds(context)? { visit(context) } else { Ok(()) };
        if !self.per_thread {
            return self.each_index(context, most, &mut turn);
        }
        context.blocks.iter().try_for_each(|&(thread, block)| {
            context.thread = Some(thread);
            context.set(Local::ThreadBlock, block.0);
            self.each_index(context, most, &mut turn)
        })
    }

    fn each_index(&self, context: &mut Context<'_, '_>, most: u64, turn: Visit<'_>) -> Result<(), HeapError> {
        let turns = self.count.as_ref().map_or(Ok(1), |count| match count.number(context)? {
            turns if turns > most => Err(count.damaged(Address::NULL, &format!("counts {turns}, more than {most}"))),
            turns => Ok(turns),
        })?;
        let mut items = 0;
        for index in 0..turns {
            context.set(Local::Index, index);
            let Some(links) = &self.links else {
                turn(context)?;
                continue;
            };
            links.follow(context, &mut |context| {
                if items == most {
                    return Err(links.first.damaged(Address::NULL, &format!("leads to more than {most} items")));
                }
                context.set(Local::Index, if self.count.is_some() { index } else { items });
                items += 1;
                turn(context)
            })?;
        }
        Ok(())
    }
}

impl Links {
    /// Calls `visit` with `item` set. An item of a tree comes once, so a link to its parent does no harm.
    fn follow(&self, context: &mut Context<'_, '_>, visit: Visit<'_>) -> Result<(), HeapError> {
        let first = self.first.address(context)?;
        if let ([next], false) = (&self.next[..], first.is_null()) {
            let what = format!("the list whose `next` is on line {}", next.line);
            let step = |item: Address| {
                context.set(Local::Item, item.0);
                visit(context).and_then(|()| next.address(context))
            };
            return follow_ring(&what, first, step).map(drop);
        }
        let (mut pending, mut seen) = (vec![first], FxHashSet::default());
        while let Some(item) = pending.pop() {
            if !item.is_null() && seen.insert(item) {
                context.set(Local::Item, item.0);
                visit(context)?;
                for next in self.next.iter().rev() {
                    pending.push(next.address(context)?);
                }
            }
        }
        Ok(())
    }
}
