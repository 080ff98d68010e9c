//! The mapped regions that the recorder has seen.

use rangemap::RangeMap;
use rustc_hash::FxHashMap;

use super::staging::SiteKey;
use crate::PAGE;

pub(super) type Pages = std::ops::Range<u64>;

/// Neighbours that agree in all of this are one piece.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Piece {
    pub site: SiteKey,
    pub committed: bool,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Regions {
    pub pieces: RangeMap<u64, Piece>,
    /// What each thread is remapping.
    moving: FxHashMap<u32, Vec<(Pages, Piece)>>,
}

/// The pages that the kernel takes a range to mean.
pub(super) fn pages(start: u64, length: u64) -> Option<Pages> {
    let end = start.checked_add(length)?.checked_next_multiple_of(PAGE)?;
    (length > 0 && end >> 57 == 0).then_some(start & !(PAGE - 1)..end)
}

impl Regions {
    /// Mapping at a fixed address is how a runtime commits and uncommits, so what it covers keeps its site.
    pub fn map(&mut self, pages: Pages, piece: Piece, is_fixed: bool) {
        let covered = if is_fixed { self.within(&pages) } else { Vec::new() };
        self.pieces.insert(pages, piece);
        self.pieces.extend(covered.into_iter().map(|(part, old)| (part, Piece { site: old.site, ..piece })));
    }

    pub fn unmap(&mut self, pages: Pages) {
        self.pieces.remove(pages);
    }

    pub fn protect(&mut self, pages: Pages, committed: bool) {
        self.pieces.extend(self.within(&pages).into_iter().map(|(part, old)| (part, Piece { committed, ..old })));
    }

    /// Pages that were reserved before tracking began are first recorded here, with the tag's own stack.
    pub fn tag(&mut self, pages: Pages, site: SiteKey) {
        let covered = self.within(&pages);
        self.pieces.insert(pages, Piece { site, committed: true });
        let tagged = |old: Piece| Piece { site: SiteKey { tag: site.tag, ..old.site }, ..old };
        self.pieces.extend(covered.into_iter().map(|(part, old)| (part, tagged(old))));
    }

    pub fn begin_move(&mut self, thread: u32, pages: Option<Pages>) {
        self.moving.insert(thread, pages.as_ref().map(|pages| self.within(pages)).unwrap_or_default());
        pages.into_iter().for_each(|pages| self.unmap(pages));
    }

    /// With no destination the move failed.
    pub fn end_move(&mut self, thread: u32, destination: Option<(Pages, SiteKey)>) {
        let moved = self.moving.remove(&thread).unwrap_or_default();
        match destination {
            Some((pages, site)) => {
                self.pieces.insert(pages, moved.first().map_or(Piece { site, committed: true }, |it| it.1))
            }
            None => self.pieces.extend(moved),
        }
    }

    fn within(&self, pages: &Pages) -> Vec<(Pages, Piece)> {
        let clip = |(part, &piece): (&Pages, _)| (part.start.max(pages.start)..part.end.min(pages.end), piece);
        self.pieces.overlapping(pages).map(clip).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::super::staging::Tag;
    use super::*;

    #[test]
    fn agrees_with_a_model_of_each_page() {
        const PAGES: usize = 48;
        let mut random = fastrand::Rng::with_seed(5);
        for _ in 0..100 {
            let (mut regions, mut model) = (Regions::default(), [None::<Piece>; PAGES]);
            for _ in 0..60 {
                let first = random.usize(..PAGES);
                let end = random.usize(first + 1..=PAGES.min(first + 16));
                let span = pages(first as u64 * PAGE, (end - first) as u64 * PAGE - random.u64(..PAGE)).unwrap();
                let site = SiteKey { stack: random.u64(1..4), tag: Tag::default() };
                let (committed, touched) = (random.bool(), &mut model[first..end]);
                match random.u8(..6) {
                    0 => {
                        regions.map(span, Piece { site, committed }, false);
                        touched.fill(Some(Piece { site, committed }));
                    }
                    1 => {
                        regions.map(span, Piece { site, committed }, true);
                        touched
                            .iter_mut()
                            .for_each(|page| page.get_or_insert(Piece { site, committed }).committed = committed);
                    }
                    2 => {
                        regions.protect(span, committed);
                        touched.iter_mut().flatten().for_each(|piece| piece.committed = committed);
                    }
                    3 => {
                        let tag = Tag(random.u16(2..4));
                        regions.tag(span, SiteKey { tag, ..site });
                        touched
                            .iter_mut()
                            .for_each(|page| page.get_or_insert(Piece { site, committed: true }).site.tag = tag);
                    }
                    4 => {
                        regions.begin_move(0, Some(span));
                        regions.end_move(0, None);
                    }
                    _ => {
                        regions.unmap(span);
                        touched.fill(None);
                    }
                }
                let found: Vec<_> = (0..PAGES as u64).map(|page| regions.pieces.get(&(page * PAGE)).copied()).collect();
                assert_eq!(found, model);
                assert_eq!(regions.pieces.len(), model.chunk_by(|a, b| a == b).filter(|run| run[0].is_some()).count());
            }
        }
    }
}
