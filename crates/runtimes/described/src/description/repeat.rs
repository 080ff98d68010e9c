//! Tables that stand for many things: one for each index of an array, or for each item of a list.

use tospace_heap::{HeapError, follow_ring};
use tospace_target::Address;

use super::section::{Outcome, Section};
use crate::expression::{Compiler, Context, Formula, Local, Scope};

/// Past this, a count or the length of a list is nonsense.
pub(crate) const MOST: u64 = 1 << 24;

pub(crate) struct Repeat {
    count: Option<Formula>,
    /// `first` and `next`. The list ends at null, or where it began. With a count, there is one for each index.
    list: Option<(Formula, Formula)>,
    when: Formula,
}

impl Repeat {
    pub(super) const KEYS: &str = "count first next when";

    /// Also gives the scope of the table's other keys.
    pub(super) fn read(section: Section<'_>, compiler: &Compiler<'_>, outer: Scope<'_>) -> Outcome<(Self, Vec<Local>)> {
        let (count, mut scope, mut list) = (section.formula("count", compiler, outer)?, outer.to_vec(), None);
        scope.extend(count.is_some().then_some(Local::Index));
        if section.get("first").or(section.get("next")).is_some() {
            let first = section.need("first")?.formula(compiler, &scope)?;
            scope.extend([Local::Index, Local::Item]);
            list = Some((first, section.need("next")?.formula(compiler, &scope)?));
        }
        Ok((Self { count, list, when: section.formula_or("when", compiler, &scope, 1)? }, scope))
    }

    /// Calls `visit` with `i` and `item` set, at most `most` times.
    pub fn each(
        &self,
        context: &mut Context<'_, '_>,
        most: u64,
        mut visit: impl FnMut(&mut Context<'_, '_>) -> Result<(), HeapError>,
    ) -> Result<(), HeapError> {
        let mut turn = |context: &mut Context<'_, '_>| if self.when.holds(context)? { visit(context) } else { Ok(()) };
        let turns = self.count.as_ref().map_or(Ok(1), |count| match count.number(context)? {
            turns if turns > most => Err(count.damaged(Address::NULL, &format!("counts {turns}, more than {most}"))),
            turns => Ok(turns),
        })?;
        let (mut items, what) =
            (0, self.list.as_ref().map(|(_, next)| format!("the list whose `next` is on line {}", next.line)));
        for index in 0..turns {
            context.set(Local::Index, index);
            let (Some((first, next)), Some(what)) = (&self.list, &what) else {
                turn(context)?;
                continue;
            };
            let head = first.address(context)?;
            let mut place = 0;
            follow_ring(what, head, |item| {
                if items == most {
                    return Err(next.damaged(head, &format!("follows a list of more than {most} items")));
                }
                context.set(Local::Index, if self.count.is_some() { index } else { place });
                context.set(Local::Item, item.0);
                turn(context)?;
                (place, items) = (place + 1, items + 1);
                next.address(context)
            })?;
        }
        Ok(())
    }
}
