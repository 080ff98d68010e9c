//! Tables that stand for many things: one for each index of an array, or for each item of a list.

use tospace_heap::HeapError;
use tospace_target::Address;

use super::section::{Outcome, Section};
use crate::described::expression::{Compiler, Context, Formula, Local, Scope};

/// Past this, a count or the length of a list is nonsense.
pub(in crate::described) const MOST: u64 = 1 << 24;

enum Kind {
    Once,
    Count(Formula),
    /// `first` and `next`. The list ends at null, or where it began.
    List(Formula, Formula),
}

pub(in crate::described) struct Repeat {
    kind: Kind,
    when: Formula,
}

impl Repeat {
    pub(super) const KEYS: &str = "count first next when";

    /// Also gives the scope of the table's other keys.
    pub(super) fn read(section: Section<'_>, compiler: &Compiler<'_>, outer: Scope<'_>) -> Outcome<(Self, Vec<Local>)> {
        let mut scope = outer.to_vec();
        let kind = match (section.get("count"), section.get("first").or(section.get("next"))) {
            (None, None) => Kind::Once,
            (Some(count), None) => {
                scope.push(Local::Index);
                Kind::Count(count.formula(compiler, outer)?)
            }
            (None, Some(_)) => {
                scope.extend([Local::Index, Local::Item]);
                let first = section.need("first")?.formula(compiler, outer)?;
                Kind::List(first, section.need("next")?.formula(compiler, &scope)?)
            }
            (Some(count), Some(_)) => return Err(count.mistake("give either this, or `first` and `next`")),
        };
        Ok((Self { kind, when: section.formula_or("when", compiler, &scope, 1)? }, scope))
    }

    /// Calls `visit` with `i` and `item` set, at most `most` times.
    pub fn each(
        &self,
        context: &mut Context<'_, '_>,
        most: u64,
        mut visit: impl FnMut(&mut Context<'_, '_>) -> Result<(), HeapError>,
    ) -> Result<(), HeapError> {
        let mut turn = |context: &mut Context<'_, '_>, index| {
            context.set(Local::Index, index);
            if self.when.holds(context)? { visit(context) } else { Ok(()) }
        };
        match &self.kind {
            Kind::Once => turn(context, 0),
            Kind::Count(count) => match count.number(context)? {
                turns if turns > most => {
                    Err(count.damaged(Address::NULL, &format!("counts {turns}, more than {most}")))
                }
                turns => (0..turns).try_for_each(|index| turn(context, index)),
            },
            Kind::List(first, next) => {
                let head = first.address(context)?;
                // Brent's way of finding a circle: compare with the item at the last power of two.
                let (mut item, mut landmark) = (head, Address::NULL);
                for index in 0..most {
                    if item.is_null() || (item == head && index > 0) {
                        return Ok(());
                    }
                    if item == landmark {
                        return Err(next.damaged(item, "follows a list that runs in a circle"));
                    } else if index.is_power_of_two() {
                        landmark = item;
                    }
                    context.set(Local::Item, item.0);
                    turn(context, index)?;
                    item = next.address(context)?;
                }
                Err(next.damaged(head, &format!("follows a list of more than {most} items")))
            }
        }
    }
}
