//! The spaces that a description names, as they are at one moment.

use std::ops::Range;
use std::sync::Arc;

use tospace_heap::{Extent, Generation, Generations, HeapError, Parse, Role, Space};
use tospace_protocol::Phase;
use tospace_target::{Address, holding};

use crate::description::{Description, PERMANENT, SpaceRule};
use crate::expression::Context;

const MOST_SPACES: u64 = 1 << 18;
const MOST_BUFFERS: u64 = 1 << 18;
const RETRACING: &str = "objects here are found by tracing, and the collector is changing the pointers to them";
const UNTRACED: &str = "objects lie among other things here, and no exact pointer leads to these bytes";

/// Where a collection is, as far as the roles of the spaces go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    Starting,
    Mutating,
    /// Past the start stop, and before the VM's variables say which spaces are condemned.
    Opening,
    Analyzing,
    /// At the reclaim stop.
    Traced,
    Reclaiming,
}

impl Stage {
    pub fn phase(self) -> Phase {
        match self {
            Self::Starting => Phase::Starting,
            Self::Mutating => Phase::Mutating,
            Self::Opening | Self::Analyzing => Phase::Analyzing,
            Self::Traced | Self::Reclaiming => Phase::Reclaiming,
        }
    }
}

/// What lies between the objects that are found in a sparse space.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Gaps {
    Unknown,
    Free,
}

pub(super) struct Area {
    pub name: Arc<str>,
    pub range: Range<Address>,
    top: Address,
    /// The part that holds cells.
    pub used: Range<Address>,
    /// Where this collection's copies begin, if the description says.
    copies: Option<Address>,
    pub generation: Generation,
    pub condemned: bool,
    vacant: bool,
    keeps: bool,
    downward: bool,
    /// Why its cells cannot be parsed now.
    pub opaque: Option<&'static str>,
    /// For a sparse space whose objects can be traced now.
    pub gaps: Option<Gaps>,
    pub roots: bool,
}

impl Area {
    /// `None` for a space that is not mapped.
    fn read(
        rule: &SpaceRule,
        context: &mut Context<'_, '_>,
        stage: Stage,
        description: &Description,
    ) -> Result<Option<Self>, HeapError> {
        let range = rule.start.address(context)?..rule.end.address(context)?;
        if range.start.is_null() || range.is_empty() {
            return Ok(None);
        }
        let top = rule.top.address(context)?;
        let collecting = matches!(stage, Stage::Analyzing | Stage::Traced | Stage::Reclaiming);
        let used = if rule.downward { top..range.end } else { range.start..top };
        let (used, opaque) = if top < range.start || top > range.end {
            (range.clone(), Some("the allocation mark that the description gives lies outside its space"))
        } else if description.objects.traced && collecting {
            (used, Some(RETRACING))
        } else {
            // No variable tells how far the collection has got.
            let unsure = description.collector.analyzing.is_none() && collecting && rule.generation != PERMANENT;
            let opaque = stage != Stage::Traced && rule.opaque.as_ref().map_or(Ok(unsure), |it| it.holds(context))?;
            (used, opaque.then_some("by its description, this space cannot be parsed now"))
        };
        let is_traced = opaque.is_none() && rule.sparse.holds(context)?;
        // Once the collector copies, the pointers that led to some objects are gone.
        let is_exact = is_traced && !collecting && rule.exact.holds(context)?;
        let gaps = if is_exact { Gaps::Free } else { Gaps::Unknown };
        let copies = rule.copies.as_ref().filter(|_| stage == Stage::Analyzing);
        Ok(Some(Self {
            name: rule.name.render(context, 100)?.into(),
            top: top.clamp(range.start, range.end),
            copies: copies.map(|copies| copies.address(context)).transpose()?.map(|it| it.clamp(used.start, used.end)),
            range,
            used,
            generation: rule.generation,
            condemned: collecting && rule.condemned.holds(context)?,
            vacant: rule.vacant.holds(context)?,
            keeps: rule.keeps.holds(context)?,
            downward: rule.downward,
            opaque,
            gaps: is_traced.then_some(gaps),
            roots: rule.roots,
        }))
    }
}

/// In address order, and disjoint.
pub(super) struct Areas {
    pub list: Vec<Area>,
    pub stage: Stage,
}

impl Areas {
    pub fn read(description: &Description, context: &mut Context<'_, '_>, stage: Stage) -> Result<Self, HeapError> {
        let mut list = Vec::new();
        for rule in description.spaces.iter().filter(|_| stage != Stage::Starting) {
            rule.repeat.each(context, MOST_SPACES, |context| {
                list.extend(Area::read(rule, context, stage, description)?);
                Ok(())
            })?;
        }
        list.sort_by_key(|area| area.range.start);
        // While a new space takes an old one's place, two sets of variables name it. The first in the file counts.
        list.dedup_by_key(|area| area.range.clone());
        if let Some((one, other)) =
            list.iter().zip(list.iter().skip(1)).find(|(one, other)| one.range.end > other.range.start)
        {
            let what = format!("the spaces {} and {} overlap", one.name, other.name);
            return Err(match stage {
                Stage::Starting | Stage::Mutating | Stage::Traced => {
                    HeapError::Damaged { address: other.range.start, what: format!("by the description, {what}") }
                }
                _ => HeapError::InCollection(format!("the collector is changing its spaces, and {what}")),
            });
        }
        Ok(Self { list, stage })
    }

    pub fn at(&self, address: Address) -> Option<&Area> {
        holding(&self.list, address, |area| &area.range)
    }

    /// The spaces that hold objects, and that the collection under way leaves where they are.
    pub fn staying(&self) -> impl Iterator<Item = &Area> {
        self.list.iter().filter(|area| !area.condemned && !area.used.is_empty())
    }

    /// Whether an address is in a space that is in use.
    pub fn is_occupied(&self, address: Address) -> bool {
        self.at(address).is_some_and(|area| !area.vacant)
    }

    /// The spaces that move, and hold objects which lie side by side.
    pub fn filled(&self) -> impl Iterator<Item = &Area> {
        let is_filled =
            |area: &&Area| !area.vacant && area.opaque.is_none() && area.gaps.is_none() && !area.used.is_empty();
        self.list.iter().filter(|area| area.generation != PERMANENT).filter(is_filled)
    }

    /// Whether some space has been emptied since `before`, as only a collection does.
    pub fn shrank_since(&self, before: &Self) -> bool {
        before.filled().any(|old| {
            let now = self.at(old.used.start).filter(|area| !area.vacant);
            now.is_none_or(|now| now.used.start > old.used.start || now.used.end < old.used.end)
        })
    }

    /// The oldest generation that has a condemned space, and all that are younger.
    pub fn condemned(&self) -> Generations {
        let oldest = self.list.iter().filter(|area| area.condemned).map(|area| area.generation).max();
        Generations::ALL.iter().filter(|&it| Some(it) <= oldest).fold(Generations::NONE, Generations::with)
    }

    fn role(&self, area: &Area, condemned: Generations) -> Role {
        let concerned = condemned.contains(area.generation);
        match self.stage {
            Stage::Analyzing if area.condemned => Role::Condemned,
            // It may be half-way through a flip.
            Stage::Reclaiming if area.opaque.is_some() => Role::Settled,
            Stage::Analyzing if concerned && area.copies.is_none() => Role::Copies,
            Stage::Traced | Stage::Reclaiming if area.condemned && !area.keeps => Role::Vacated,
            _ if area.vacant && !concerned => Role::Vacated,
            Stage::Opening if area.generation != PERMANENT => Role::Condemned,
            _ => Role::Settled,
        }
    }

    /// The spaces and their runs of cells. `busy` says that a thread may be half-way through making an object.
    pub fn survey(
        &self,
        description: &Description,
        context: &mut Context<'_, '_>,
        busy: bool,
    ) -> Result<(Vec<Space>, Vec<Extent>), HeapError> {
        let mut holes = Vec::new();
        for rule in description.buffers.iter().filter(|_| self.stage != Stage::Starting) {
            rule.repeat.each(context, MOST_BUFFERS, |context| {
                holes.push(rule.top.address(context)?..rule.end.address(context)?);
                Ok(())
            })?;
        }
        // A full buffer is a hole of no bytes: its last object may be unfinished all the same.
        holes.retain(|hole| hole.start <= hole.end);
        holes.sort_by_key(|hole| hole.start);
        let growing = if description.objects.born_whole && !busy { Parse::Whole } else { Parse::OpenEnded };

        let (mut spaces, mut extents, condemned) = (Vec::new(), Vec::new(), self.condemned());
        for area in &self.list {
            let (role, first) = (self.role(area, condemned), extents.len());
            let concerned = condemned.contains(area.generation);
            let mut add = |range: Range<Address>, role, parse| {
                extents.extend((!range.is_empty()).then_some(Extent { range, role, parse }));
            };
            match (area.opaque, area.copies) {
                _ if role == Role::Vacated => {}
                // The collector may have moved the mark.
                (Some(why), _) if concerned => add(area.range.clone(), role, Parse::Unknown(why)),
                (Some(why), _) => add(area.used.clone(), role, Parse::Unknown(why)),
                (None, _) if area.gaps.is_some() => add(area.used.clone(), role, Parse::Unknown(UNTRACED)),
                (None, Some(split)) if role == Role::Settled => {
                    let (below, above) = if area.downward { (Role::Copies, role) } else { (role, Role::Copies) };
                    add(area.used.start..split, below, Parse::Whole);
                    add(split..area.used.end, above, growing);
                }
                (None, _) => {
                    let mut next = area.used.start;
                    // Buffers from before a collection mean nothing in the space that it fills.
                    let holes = &holes[holes.partition_point(|hole| hole.start < next)..];
                    for hole in holes.iter().take_while(|hole| hole.start < area.used.end && role != Role::Copies) {
                        add(next..hole.start, role, growing);
                        next = next.max(hole.end);
                    }
                    add(next..area.used.end, role, growing);
                }
            }
            let walked: u64 = extents[first..].iter().map(|extent| extent.range.end - extent.range.start).sum();
            let used = walked.min(area.used.end - area.used.start);
            spaces.push(Space { name: area.name.clone(), range: area.range.clone(), top: area.top, used, role });
        }
        Ok((spaces, extents))
    }
}
