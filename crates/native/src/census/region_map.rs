//! The address space, as far as its parts have been named.

use std::collections::BTreeMap;

use rangemap::RangeMap;
use tospace_protocol::{Category, Region};
use tospace_target::{Address, Mapping};

use crate::facts::{Label, category};
use crate::residency::Residency;
use crate::{Span, length, mapped_parts, overlap};

/// The category of the regions in the map that have no name.
pub(super) const UNACCOUNTED: &str = "unaccounted";

/// The first claim to a byte stands.
pub(super) struct RegionMap<'a> {
    mappings: &'a [Mapping],
    labels: Vec<Label>,
    /// Indices into `labels`.
    claims: RangeMap<Address, usize>,
}

impl<'a> RegionMap<'a> {
    pub fn new(mappings: &'a [Mapping]) -> Self {
        Self { mappings, labels: Vec::new(), claims: RangeMap::new() }
    }

    pub fn claim(&mut self, label: Label) {
        if !label.range.is_empty() {
            for gap in self.claims.gaps(&label.range).collect::<Vec<_>>() {
                self.claims.insert(gap, self.labels.len());
            }
            self.labels.push(label);
        }
    }

    /// Marks the part of a span that `category` holds as having no name after all.
    pub fn unclaim(&mut self, span: &Span, category: &str, name: &str) {
        if span.is_empty() {
            return;
        }
        let held = self.claims.overlapping(span).filter(|&(_, &index)| self.labels[index].category == category);
        for part in held.map(|(claim, _)| overlap(claim, span)).collect::<Vec<_>>() {
            self.claims.insert(part, self.labels.len());
        }
        self.labels.push(Label::new(span.clone(), UNACCOUNTED, name));
    }

    /// The parts of each mapping that have no claim yet, in address order.
    pub fn unclaimed(&self) -> Vec<Span> {
        self.mappings.iter().flat_map(|mapping| self.claims.gaps(&mapping.range)).collect()
    }

    /// The map of regions, and their totals by category. What is claimed and not mapped counts for nothing.
    pub fn totals(
        mut self,
        residency: Option<&Residency>,
        aliases: &[Span],
    ) -> (Vec<Region>, BTreeMap<String, Category>) {
        for range in self.unclaimed() {
            self.claim(Label { range, category: UNACCOUNTED.into(), name: None });
        }
        let mut map = Vec::new();
        let mut categories = BTreeMap::<String, Category>::new();
        for (claim, &index) in self.claims.iter() {
            let label = &self.labels[index];
            let parts: Vec<_> = mapped_parts(self.mappings, claim).collect();
            for run in parts.chunk_by(|one, next| one.0.end == next.0.start) {
                let span = run[0].0.start..run[run.len() - 1].0.end;
                let resident = residency.map(|residency| residency.of(&span) as i64);
                let is_alias = aliases.iter().any(|alias| alias.contains(&span.start));
                let accessible = run.iter().filter(|part| part.1 && !is_alias).map(|part| length(&part.0) as i64).sum();
                // A stack is all accessible from the start, and takes memory as it grows.
                let committed = resident.filter(|_| label.category == category::THREAD_STACKS).unwrap_or(accessible);
                let (category, name) = (label.category.clone(), label.name.clone());
                let total = categories.entry(category.clone()).or_default();
                total.reserved = total.reserved.saturating_add(length(&span) as i64);
                total.committed = total.committed.saturating_add(committed);
                total.resident = resident.map(|bytes| bytes + total.resident.unwrap_or(0));
                total.regions += 1;
                map.push(Region { start: span.start, end: span.end, category, committed, resident, name });
            }
        }
        (map, categories)
    }
}
