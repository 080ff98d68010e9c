//! Rules for the recorder's unwinder, and the names of the frames that it reports.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use tospace_protocol::{Address, Frame};
use tospace_symbols::{FrameLayout, Module, Modules};
use tospace_target::Mapping;

use super::hooked::Hooked;
use super::layout::{
    self, INTERPRETER, MAX_PROBES, MAX_RINGS, NO_MORE_RULES, READS_FRAMES, RULE_SLOTS, RULES, rule, slot,
};
use super::request::Request;
use crate::facts::{Generated, NativeFacts};
use crate::malloc::is_libc;

/// Finds the runtime in a program. The recorder may ask about its code before anyone else has looked.
pub type Detect = Arc<dyn Fn(&Arc<Modules>) -> Option<Arc<dyn NativeFacts>> + Send + Sync>;

/// Bounds what a target can make tospace keep.
const MAX_CALL_SITES: usize = 1 << 22;
const MAX_FRAMES: usize = 64 << 20;
const MAX_NOT_CODE: usize = 4096;
const RETRY: Duration = Duration::from_millis(5);

/// A return address, with all that is needed to name it once its code, or the whole process, is gone.
#[derive(Clone)]
pub(super) enum CallSite {
    Native(Arc<Module>, Address),
    Named(Arc<[Frame]>),
}

impl CallSite {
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
    pub hooked: Hooked,
    detect: Detect,
    pub runtime: Option<Arc<dyn NativeFacts>>,
    /// By number. The first stands for the rest of a truncated stack.
    pub call_sites: Vec<CallSite>,
    /// The return address in each slot of the table that is taken, and its module while its rule is valid.
    slots: FxHashMap<usize, (Address, Option<Arc<Module>>)>,
    /// The slots whose address was not code.
    not_code: Vec<usize>,
    /// Return addresses that were met before the runtime could say what they are, and when it was last asked.
    early: (Vec<Address>, Instant),
    interpreted: FxHashMap<[u64; 2], u32>,
    /// The numbers of the frames that have been read.
    read: BTreeMap<Frame, u32>,
    /// The latest stacks that have frames to be read: the hash, and the index and frame pointer of each.
    unread: VecDeque<(u64, Vec<(usize, Address)>)>,
    /// Numbers of call sites, innermost first.
    pub stacks: FxHashMap<u64, Arc<[u32]>>,
    frames: usize,
    pub is_full: bool,
}

impl Code {
    pub fn new(modules: Arc<Modules>, hooked: Hooked, detect: Detect) -> Self {
        let (slots, not_code, interpreted, read, unread, stacks) = Default::default();
        let call_sites = vec![CallSite::Named(Arc::new([]))];
        let early = (Vec::new(), Instant::now());
        Self {
            modules,
            hooked,
            detect,
            runtime: None,
            call_sites,
            slots,
            not_code,
            early,
            interpreted,
            read,
            unread,
            stacks,
            frames: 0,
            is_full: false,
        }
    }

    pub fn runtime(&mut self) -> Option<Arc<dyn NativeFacts>> {
        self.runtime = self.runtime.take().or_else(|| (self.detect)(&self.modules));
        self.runtime.clone()
    }

    /// Replaces the rules that end at a runtime's code, once it has started and can describe that.
    pub fn retry_early(&mut self, words: &[AtomicU64]) {
        if !self.early.0.is_empty() && self.early.1.elapsed() > RETRY {
            if self.runtime.as_ref().is_some_and(|runtime| runtime.generated_code().is_some()) {
                std::mem::take(&mut self.early.0).into_iter().for_each(|pc| _ = self.add_rule(words, pc));
            }
            self.early.1 = Instant::now();
        }
    }

    /// Puts the rule for a return address in the table, or gives it.
    pub fn add_rule(&mut self, words: &[AtomicU64], pc: Address) -> Option<u64> {
        let mut probes = (layout::first_rule_slot(pc.0)..).take(MAX_PROBES).map(|slot| slot % RULE_SLOTS);
        let slot = probes.find(|slot| self.slots.get(slot).is_none_or(|(held, _)| *held == pc));
        let Some(slot) = slot.filter(|_| self.call_sites.len() < MAX_CALL_SITES) else {
            self.is_full = true;
            words[NO_MORE_RULES].store(1, Relaxed);
            return None;
        };
        let (bits, number, module) = match self.find_rule(words, pc).or_else(|| self.find_in_new_code(words, pc)) {
            Some((call_site, bits)) => {
                let module = if let CallSite::Native(module, _) = &call_site { Some(module.clone()) } else { None };
                self.call_sites.push(call_site);
                (bits, self.call_sites.len() as u64 - 1, module)
            }
            None if self.not_code.len() == MAX_NOT_CODE => return Some(rule::LAST),
            None => {
                self.not_code.push(slot);
                (rule::LAST, 0, None)
            }
        };
        self.slots.insert(slot, (pc, module));
        let (entry, rule) = (&words[RULES + slot * slot::WORDS..], bits | number << rule::NUMBER_SHIFT);
        let code = if bits & rule::CHECK_CODE == 0 { 0 } else { self.modules.target().u64(pc - 8).unwrap_or(0) };
        for (word, value) in [
            (slot::RULE, 0),
            (slot::CODE, code),
            (slot::MIXED, layout::mix(rule)),
            (slot::RULE, rule),
            (slot::PC, pc.0),
        ] {
            entry[word].store(value, Release);
        }
        None
    }

    /// `None` if the address is not code, as the word above the top of a coroutine's stack may not be.
    fn find_in_new_code(&mut self, words: &[AtomicU64], pc: Address) -> Option<(CallSite, u64)> {
        Mapping::holding(&self.modules.target().mappings().ok()?, pc - 1).filter(|mapping| mapping.executable)?;
        self.modules.refresh();
        self.runtime();
        let unnamed = || (CallSite::Named(Arc::new([Frame { pc: Some(pc), ..Frame::default() }])), rule::LAST);
        Some(self.find_rule(words, pc).unwrap_or_else(unnamed))
    }

    fn find_rule(&mut self, words: &[AtomicU64], pc: Address) -> Option<(CallSite, u64)> {
        if let Some(module) = self.modules.at(pc - 1) {
            module.open_files();
            let layout = module.frame_layout(pc - 1);
            // A runtime may have generated some of its code when it was built.
            if layout.is_none()
                && let Some(generated) = self.runtime().and_then(|it| it.generated_code()?.returning_to(pc))
            {
                return Some(self.rule_of(words, generated));
            }
            let flags = match (layout, encode(layout)) {
                _ if self.hooked.is_in_allocator(&module, pc - 1) => rule::IN_ALLOCATOR,
                (Some(FrameLayout::LINKED), _) => rule::LINKED,
                (_, bits) if bits & (rule::LAST | rule::FROM_FRAME_POINTER) == 0 => rule::PLAIN,
                _ => 0,
            };
            let in_libc = if is_libc(&module) { rule::IN_LIBC } else { 0 };
            return Some((CallSite::Native(module, pc), encode(layout) | flags | in_libc));
        }
        let Some(generated) = self.runtime.as_ref()?.generated_code() else {
            self.early.0.extend((self.early.0.last() != Some(&pc)).then_some(pc));
            return None;
        };
        Some(self.rule_of(words, generated.returning_to(pc)?))
    }

    fn rule_of(&self, words: &[AtomicU64], generated: Generated) -> (CallSite, u64) {
        match generated {
            Generated::Compiled(frames, layout) => {
                (CallSite::Named(frames.into()), encode(Some(layout)) | rule::CHECK_CODE)
            }
            Generated::Interpreted { caller_sp, name_words: [first, second] } => {
                for (word, slot) in words[INTERPRETER..].iter().zip([caller_sp, first, second]) {
                    word.store(slot as u64, Relaxed);
                }
                (self.call_sites[0].clone(), encode(Some(FrameLayout::LINKED)) | rule::INTERPRETED)
            }
            Generated::Movable { key, unread } => {
                words[READS_FRAMES].store(1, Relaxed);
                key.into_iter().for_each(|key| words[INTERPRETER + 1].store(key as u64, Relaxed));
                let flags = rule::READ_FRAME | if key.is_some() { rule::INTERPRETED } else { 0 };
                (CallSite::Named(Arc::new([unread])), encode(Some(FrameLayout::LINKED)) | flags)
            }
        }
    }

    /// Withdraws the rules of libraries that are gone, and of what was not code: a new library may have those addresses.
    pub fn forget_unloaded(&mut self, words: &[AtomicU64]) {
        self.modules.refresh();
        let withdraw = |slot: usize| words[RULES + slot * slot::WORDS + slot::RULE].store(0, Release);
        for (slot, (pc, module)) in &mut self.slots {
            let is_gone = |old: &mut Arc<Module>| self.modules.at(*pc - 1).is_none_or(|now| !Arc::ptr_eq(old, &now));
            if module.take_if(is_gone).is_some() {
                withdraw(*slot);
            }
        }
        self.not_code.drain(..).for_each(withdraw);
    }

    /// Takes the body of a stack's record. Interpreted frames are named now, while their methods are there.
    pub fn add_stack(&mut self, body: &[u64]) {
        let Some((&hash, rules)) = body.split_last().filter(|(hash, _)| !self.stacks.contains_key(hash)) else {
            return;
        };
        self.is_full |= self.frames > MAX_FRAMES || self.call_sites.len() >= MAX_CALL_SITES;
        let (mut stack, mut unread, mut words) = (Vec::new(), Vec::new(), rules.iter().copied());
        while let Some(word) = words.next().filter(|_| self.frames <= MAX_FRAMES) {
            let number = match word & (rule::INTERPRETED | rule::READ_FRAME) {
                rule::INTERPRETED => self.interpreted([(); 2].map(|()| words.next().unwrap_or(0))),
                _ => Some((word >> rule::NUMBER_SHIFT) as u32),
            };
            let frame_pointer = if word & rule::READ_FRAME == 0 { None } else { words.next() };
            if let Some(number) = number.filter(|&number| (number as usize) < self.call_sites.len()) {
                unread.extend(frame_pointer.map(|at| (stack.len(), Address(at))));
                stack.push(number);
            }
        }
        self.frames += stack.len();
        self.stacks.insert(hash, stack.into());
        if !unread.is_empty() {
            // The thread of each ring waits for one at most.
            self.unread.truncate(MAX_RINGS - 1);
            self.unread.push_front((hash, unread));
        }
    }

    /// Names the frames of the stack that a thread has just sent. If it has stopped waiting, they may be others by now.
    pub fn read_frames(&mut self, request: &Request) -> Option<()> {
        let (hash, unread) = self.unread.remove(self.unread.iter().position(|it| it.0 == request.argument)?)?;
        let generated = self.runtime.as_ref()?.generated_code().filter(|_| self.call_sites.len() < MAX_CALL_SITES)?;
        let mut stack = self.stacks.get(&hash)?.to_vec();
        for (index, frame) in unread.into_iter().filter_map(|(index, at)| Some((index, generated.running_in(at)?))) {
            stack[index] = *self.read.entry(frame).or_insert_with_key(|it| add_named(&mut self.call_sites, it.clone()));
        }
        request.is_awaited().then(|| _ = self.stacks.insert(hash, stack.into()))
    }

    fn interpreted(&mut self, words: [u64; 2]) -> Option<u32> {
        if let Some(&number) = self.interpreted.get(&words) {
            return Some(number);
        }
        let generated = self.runtime.as_ref()?.generated_code().filter(|_| self.call_sites.len() < MAX_CALL_SITES)?;
        let number = add_named(&mut self.call_sites, generated.interpreted(words)?);
        Some(*self.interpreted.entry(words).or_insert(number))
    }
}

fn add_named(call_sites: &mut Vec<CallSite>, frame: Frame) -> u32 {
    call_sites.push(CallSite::Named(Arc::new([frame])));
    call_sites.len() as u32 - 1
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
