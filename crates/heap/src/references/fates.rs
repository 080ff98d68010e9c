//! What the runtime says about condemned addresses. Asking needs the target stopped, and touches no reference.

use std::rc::Rc;

use tospace_protocol::Address;

use super::map::Entry;
use crate::{Fate, Generation, HeapError, HeapScheme};

/// Addresses in one question: few enough that their references, and the runtime's buffers, stay in the processor's cache.
pub(super) const BATCH: usize = if cfg!(test) { 3 } else { 4096 };

/// The two questions that the machine asks of a runtime. See [`HeapScheme`].
pub trait FateSource {
    fn fates_of(&mut self, addresses: &[Address]) -> Result<Vec<Fate>, HeapError>;
    fn generations_of(&mut self, addresses: &[Address]) -> Result<Vec<Generation>, HeapError>;

    /// The generations of addresses that come in any order.
    fn generations_of_any(&mut self, addresses: &[Address]) -> Result<Vec<Generation>, HeapError> {
        if addresses.is_empty() {
            return Ok(Vec::new());
        }
        let mut sorted = addresses.to_vec();
        sorted.sort_unstable();
        let generations = self.generations_of(&sorted)?;
        assert_eq!(generations.len(), sorted.len(), "a runtime answers for every address");
        if sorted == addresses {
            return Ok(generations);
        }
        // Generations lie in few long runs.
        let mut runs = Vec::from_iter(sorted.into_iter().zip(generations));
        runs.dedup_by_key(|(_, generation)| *generation);
        Ok(addresses.iter().map(|&it| runs[runs.partition_point(|&(start, _)| start <= it) - 1].1).collect())
    }
}

impl FateSource for Box<dyn HeapScheme> {
    fn fates_of(&mut self, addresses: &[Address]) -> Result<Vec<Fate>, HeapError> {
        self.fates(addresses)
    }

    fn generations_of(&mut self, addresses: &[Address]) -> Result<Vec<Generation>, HeapError> {
        self.generations(addresses)
    }
}

/// The fates of one batch of addresses.
pub(super) struct FateBatch<T = Fate> {
    pub fates: Vec<T>,
    /// Why those that are unknowable are so.
    pub why: Rc<str>,
}

/// A fate once the collection is over, apart from the new address.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum FinalFate {
    In(Generation),
    Dead,
    Unknowable,
}

impl FateBatch {
    pub fn of(fates: Vec<Fate>) -> Self {
        Self { fates, why: "it was first held after the collector had passed the point that tells its fate".into() }
    }

    /// `addresses` is sorted.
    pub fn ask(addresses: &[Address], runtime: &mut dyn FateSource) -> Self {
        match if addresses.is_empty() { Ok(Vec::new()) } else { runtime.fates_of(addresses) } {
            Ok(fates) => {
                assert_eq!(fates.len(), addresses.len(), "a runtime answers for every address");
                Self::of(fates)
            }
            Err(why) => Self { fates: vec![Fate::Unknowable; addresses.len()], why: why.to_string().into() },
        }
    }

    /// Gives each survivor's entry its new address, and asks which generation that is in.
    pub fn close(self, entries: &mut [Entry], runtime: &mut dyn FateSource) -> FateBatch<FinalFate> {
        let mut places = Vec::with_capacity(entries.len());
        for (&fate, (address, _)) in self.fates.iter().zip(entries) {
            match fate {
                Fate::Moved(to) | Fate::WillMove(to) => *address = to,
                Fate::Stays => {}
                Fate::Undecided | Fate::Dead | Fate::Unknowable => continue,
            }
            places.push(*address);
        }
        let (mut generations, why) = match runtime.generations_of_any(&places) {
            Ok(generations) => (generations.into_iter(), self.why),
            Err(why) => (Default::default(), why.to_string().into()),
        };
        let ending = |fate: &Fate| match fate {
            Fate::Undecided | Fate::Dead => FinalFate::Dead,
            Fate::Unknowable => FinalFate::Unknowable,
            _ => generations.next().map_or(FinalFate::Unknowable, FinalFate::In),
        };
        FateBatch { fates: self.fates.iter().map(ending).collect(), why }
    }
}
