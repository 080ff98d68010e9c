//! Rules for the recorder's unwinder, and the names of the frames that it reports.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use tospace_protocol::{Address, Frame};
use tospace_symbols::{FrameLayout, Module, Modules};

use super::Detect;
use super::layout::{self, INTERPRETER, MOST_PROBES, NO_MORE_RULES, RULE_SLOTS, RULES, rule, slot};
use crate::facts::{Generated, NativeFacts};

/// Bounds what a target can make tospace keep.
const MOST_PLACES: usize = 1 << 22;
const MOST_FRAMES: usize = 64 << 20;
const REVIEW: Duration = Duration::from_millis(5);

/// A return address, with all that is needed to name it once its code, or the whole process, is gone.
#[derive(Clone)]
pub(super) enum Place {
    Native(Arc<Module>, Address),
    Named(Arc<[Frame]>),
}

impl Place {
    pub fn frames(&self) -> Vec<Frame> {
        match self {
            Self::Native(module, pc) => {
                module.describe(*pc - 1).into_iter().map(|it| Frame { pc: Some(*pc), ..it }).collect()
            }
            Self::Named(frames) => frames.to_vec(),
        }
    }
}

/// What is known of one program's code.
pub(super) struct Code {
    pub modules: Arc<Modules>,
    detect: Detect,
    pub runtime: Option<Arc<dyn NativeFacts>>,
    /// By number. The first stands for the rest of a stack that was cut short.
    pub places: Vec<Place>,
    /// The return address in each slot of the table that is taken, and its module while its rule holds.
    slots: FxHashMap<usize, (Address, Option<Arc<Module>>)>,
    /// Return addresses that were met before the runtime could say what they are, and when it was last asked.
    early: (Vec<Address>, Instant),
    interpreted: FxHashMap<[u64; 2], u32>,
    /// Numbers of places, innermost first.
    pub stacks: FxHashMap<u64, Arc<[u32]>>,
    frames: usize,
    pub is_full: bool,
}

impl Code {
    pub fn new(modules: Arc<Modules>, detect: Detect) -> Self {
        let (slots, interpreted, stacks) = Default::default();
        let places = vec![Place::Named(Arc::new([]))];
        let early = (Vec::new(), Instant::now());
        Self { modules, detect, runtime: None, places, slots, early, interpreted, stacks, frames: 0, is_full: false }
    }

    pub fn runtime(&mut self) -> Option<Arc<dyn NativeFacts>> {
        self.runtime = self.runtime.take().or_else(|| (self.detect)(&self.modules));
        self.runtime.clone()
    }

    /// Replaces the rules that end at a runtime's code, once it has started and can describe that.
    pub fn review(&mut self, words: &[AtomicU64]) {
        if !self.early.0.is_empty() && self.early.1.elapsed() > REVIEW {
            if self.runtime.as_ref().is_some_and(|runtime| runtime.generated_code().is_some()) {
                std::mem::take(&mut self.early.0).into_iter().for_each(|pc| self.teach(words, pc));
            }
            self.early.1 = Instant::now();
        }
    }

    /// Puts the rule for a return address in the table.
    pub fn teach(&mut self, words: &[AtomicU64], pc: Address) {
        let mut probes = (layout::first_rule_slot(pc.0)..).take(MOST_PROBES).map(|slot| slot % RULE_SLOTS);
        let slot = probes.find(|slot| self.slots.get(slot).is_none_or(|(held, _)| *held == pc));
        let Some(slot) = slot.filter(|_| self.places.len() < MOST_PLACES) else {
            self.is_full = true;
            return words[NO_MORE_RULES].store(1, Relaxed);
        };
        let (place, bits) = self
            .study(words, pc)
            .or_else(|| {
                self.modules.refresh();
                self.runtime();
                self.study(words, pc)
            })
            .unwrap_or_else(|| (Place::Named(Arc::new([Frame { pc: Some(pc), ..Frame::default() }])), rule::LAST));
        self.slots.insert(slot, (pc, if let Place::Native(module, _) = &place { Some(module.clone()) } else { None }));
        let (entry, rule) =
            (&words[RULES + slot * slot::WORDS..], bits | (self.places.len() as u64) << rule::NUMBER_SHIFT);
        let witness = if bits & rule::WITNESSED == 0 { 0 } else { self.modules.target().u64(pc - 8).unwrap_or(0) };
        for (word, value) in [
            (slot::RULE, 0),
            (slot::WITNESS, witness),
            (slot::MIXED, layout::mix(rule)),
            (slot::RULE, rule),
            (slot::PC, pc.0),
        ] {
            entry[word].store(value, Release);
        }
        self.places.push(place);
    }

    fn study(&mut self, words: &[AtomicU64], pc: Address) -> Option<(Place, u64)> {
        if let Some(module) = self.modules.at(pc - 1) {
            module.open_files();
            let layout = module.frame_layout(pc - 1);
            let shortcut = match (layout, encode(layout)) {
                (Some(FrameLayout::LINKED), _) => rule::LINKED,
                (_, bits) if bits & (rule::LAST | rule::FROM_FRAME_POINTER) == 0 => rule::PLAIN,
                _ => 0,
            };
            return Some((Place::Native(module, pc), encode(layout) | shortcut));
        }
        let Some(generated) = self.runtime.as_ref()?.generated_code() else {
            self.early.0.extend((self.early.0.last() != Some(&pc)).then_some(pc));
            return None;
        };
        Some(match generated.returning_to(pc)? {
            Generated::Compiled(frames, layout) => {
                (Place::Named(frames.into()), encode(Some(layout)) | rule::WITNESSED)
            }
            Generated::Interpreted => {
                for (word, slot) in words[INTERPRETER..].iter().zip(generated.interpreter_slots()) {
                    word.store(slot as u64, Relaxed);
                }
                (self.places[0].clone(), encode(Some(FrameLayout::LINKED)) | rule::INTERPRETED)
            }
        })
    }

    /// Withdraws the rules of libraries that are gone, as others may come to have their addresses.
    pub fn forget_unloaded(&mut self, words: &[AtomicU64]) {
        self.modules.refresh();
        for (slot, (pc, module)) in &mut self.slots {
            let is_gone = |old: &mut Arc<Module>| self.modules.at(*pc - 1).is_none_or(|now| !Arc::ptr_eq(old, &now));
            if module.take_if(is_gone).is_some() {
                words[RULES + slot * slot::WORDS + slot::RULE].store(0, Release);
            }
        }
    }

    /// Takes in the body of a stack's record. Interpreted frames are named now, while their methods are there.
    pub fn learn_stack(&mut self, body: &[u64]) {
        let Some((&hash, rules)) = body.split_last().filter(|(hash, _)| !self.stacks.contains_key(hash)) else {
            return;
        };
        self.is_full |= self.frames > MOST_FRAMES || self.places.len() >= MOST_PLACES;
        let (mut stack, mut words) = (Vec::new(), rules.iter().copied());
        while let Some(word) = words.next().filter(|_| self.frames <= MOST_FRAMES) {
            let number = match word & rule::INTERPRETED {
                0 => Some((word >> rule::NUMBER_SHIFT) as u32),
                _ => self.interpreted([(); 2].map(|()| words.next().unwrap_or(0))),
            };
            stack.extend(number.filter(|&number| (number as usize) < self.places.len()));
        }
        self.frames += stack.len();
        self.stacks.insert(hash, stack.into());
    }

    fn interpreted(&mut self, words: [u64; 2]) -> Option<u32> {
        let generated = self.runtime.as_ref()?.generated_code().filter(|_| self.places.len() < MOST_PLACES)?;
        Some(*self.interpreted.entry(words).or_insert_with(|| {
            self.places.push(Place::Named(Arc::new([generated.interpreted(words)])));
            self.places.len() as u32 - 1
        }))
    }
}

/// A layout that does not fit in a rule ends the stack.
fn encode(layout: Option<FrameLayout>) -> u64 {
    let in_words =
        |bytes: u64, most: u64| Some(bytes / 8).filter(|&words| words * 8 == bytes && (1..=most).contains(&words));
    let bits =
        layout.filter(|it| it.from_frame_pointer || it.saved_frame_pointer <= Some(it.size)).and_then(|layout| {
            let saved = layout.saved_frame_pointer.map_or(Some(0), |distance| in_words(distance, 0xff))?;
            let base = if layout.from_frame_pointer { rule::FROM_FRAME_POINTER } else { 0 };
            Some(in_words(layout.size, 0xffff)? | saved << rule::SAVED_SHIFT | base)
        });
    bits.unwrap_or(rule::LAST)
}
