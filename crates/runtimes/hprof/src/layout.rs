//! How large the JVM made its objects. The file does not say, but the distances between its ids do.

use std::fmt;

use rustc_hash::FxHashMap;
use tospace_java::Basic;

/// The most that `-XX:ObjectAlignmentInBytes` allows.
const MOST_ALIGNMENT: u64 = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    pub header: u64,
    /// With the length, and any padding after it.
    pub array_header: u64,
    pub reference: u64,
    pub alignment: u64,
    /// Since JDK 15 a class's fields fill the holes between those of its superclasses.
    pub fills_holes: bool,
}

/// The fields that one class declares.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct FieldCounts {
    /// Of 1, 2, 4 and 8 bytes.
    pub primitives: [u32; 4],
    pub references: u32,
}

impl FieldCounts {
    pub fn of(fields: impl Iterator<Item = Basic>) -> Self {
        fields.fold(Self::default(), |mut counts, basic| {
            *basic.primitive_size().map_or(&mut counts.references, |it| &mut counts.primitives[it.ilog2() as usize]) +=
                1;
            counts
        })
    }

    fn primitive_bytes(&self) -> u64 {
        self.primitives.iter().zip(0..).map(|(&count, shift)| u64::from(count) << shift).sum()
    }
}

/// What decides an object's size.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Contents<'a> {
    /// For each class from `java.lang.Object` down.
    Fields(&'a [FieldCounts]),
    Elements(Basic, u64),
}

/// What a layout rests on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Evidence {
    /// It explains more distances between neighbours than any other.
    Clear,
    /// Others explain as many.
    Ambiguous,
    /// The ids are no addresses.
    None,
}

impl Layout {
    /// Those that HotSpot has, the usual one first.
    fn candidates(id_size: usize, alignment: u64, fills_holes: bool) -> impl Iterator<Item = Self> {
        let sizes: &[_] = match id_size {
            4 => &[(8, 12, 4)],
            _ => {
                &[(12, 16, 4), (12, 16, 8), (8, 12, 4), (8, 12, 8), (16, 24, 8), (16, 20, 8), (16, 24, 4), (16, 20, 4)]
            }
        };
        sizes.iter().map(move |&(header, array_header, reference)| Self {
            header,
            array_header,
            reference,
            alignment,
            fills_holes,
        })
    }

    /// The layout under which most objects of a sample end where the next one starts.
    pub fn infer(mut sample: Vec<(u64, Contents)>, id_size: usize, fills_holes: bool) -> (Self, Evidence) {
        sample.sort_unstable_by_key(|&(id, _)| id);
        let alignment = 1 << sample.iter().fold(MOST_ALIGNMENT, |bits, (id, _)| bits | id).trailing_zeros();
        let mut distances = FxHashMap::<_, usize>::default();
        for (&(id, contents), &(next, _)) in sample.iter().zip(sample.iter().skip(1)) {
            *distances.entry((contents, next - id)).or_default() += 1;
        }
        let score = |layout: Self| {
            let explained = distances.iter().filter(|&(&(contents, distance), _)| layout.size(contents) == distance);
            (layout, explained.map(|(_, count)| count).sum::<usize>())
        };
        let mut scores = Vec::from_iter(Self::candidates(id_size, alignment.max(8), fills_holes).map(score));
        let usual = Self { alignment: 8, ..scores[0].0 };
        scores.sort_by_key(|&(_, score)| std::cmp::Reverse(score));
        match scores[..] {
            // A collector that leaves dead objects in place still has some that lie side by side.
            [(_, best), ..] if alignment < 8 || best <= sample.len() / 50 => (usual, Evidence::None),
            [(layout, best), (_, next), ..] if best == next => (layout, Evidence::Ambiguous),
            _ => (scores[0].0, Evidence::Clear),
        }
    }

    #[inline]
    pub fn align(&self, bytes: u64) -> u64 {
        (bytes + self.alignment - 1) & self.alignment.wrapping_neg()
    }

    /// Where the image has an instance's first reference.
    pub fn first_slot(&self) -> u64 {
        self.header - self.header % self.reference
    }

    pub fn width(&self, basic: Basic) -> u64 {
        basic.primitive_size().unwrap_or(self.reference)
    }

    pub fn size(&self, contents: Contents) -> u64 {
        self.align(match contents {
            Contents::Fields(classes) => classes.iter().fold(self.header, |start, own| self.end_of_fields(start, own)),
            Contents::Elements(element, length) => self.array_header + length * self.width(element),
        })
    }

    /// The bytes that static fields add to a `java.lang.Class`. Their references come first, and no hole is filled.
    pub fn static_bytes(&self, statics: &FieldCounts) -> u64 {
        let references = u64::from(statics.references) * self.reference;
        (if statics.primitives[3] > 0 { references.next_multiple_of(8) } else { references })
            + statics.primitive_bytes()
    }

    /// What holes remain where they are filled add up to less than a word, so the alignment of the whole covers them.
    fn end_of_fields(&self, start: u64, own: &FieldCounts) -> u64 {
        let (mut primitives, mut references) = (own.primitive_bytes(), u64::from(own.references) * self.reference);
        if self.fills_holes {
            return start + primitives + references;
        }
        let longs = 8 * u64::from(own.primitives[3]);
        if longs > 0 && !start.is_multiple_of(8) {
            // The hole before the first long takes smaller primitives, or else one reference.
            references -= if primitives == longs { references.min(4) } else { 0 };
            primitives = primitives.max(longs + 4);
        }
        (start + primitives).next_multiple_of(self.reference) + references
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { header, reference, alignment, .. } = self;
        write!(f, "{header}-byte headers, {reference}-byte references and {alignment}-byte alignment")
    }
}
