//! How far `GarbageCollect` has got, from a place in its code.
//!
//! No variable tells, and the C compiler lays out its blocks in any order. But every path through it makes some calls in
//! a fixed order, so following its jumps from the entry gives each instruction its stage.

use iced_x86::{Decoder, DecoderOptions, Mnemonic};
use rustc_hash::FxHashMap;
use tospace_protocol::Phase;
use tospace_target::Address;

use super::image::Image;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    /// No thread is in `GarbageCollect`.
    #[default]
    Outside,
    Entered,
    /// `N` is the oldest generation to be collected, and the heap is as the program left it.
    Untouched,
    /// Blocks are losing their `BF_EVACUATED`, and the first closures may have been copied.
    Preparing,
    Copying,
    /// The weak pointers of the collected generations are on their `old_weak_ptr_list`.
    CopyingPastWeakPointers,
    /// All that lives has been copied or marked, and nothing is freed yet.
    Traced,
    Reclaiming,
    /// Only statistics are left to do.
    Ended,
}

impl Stage {
    pub fn phase(self) -> Phase {
        match self {
            Self::Outside | Self::Entered | Self::Ended => Phase::Mutating,
            Self::Reclaiming => Phase::Reclaiming,
            _ => Phase::Analyzing,
        }
    }

    /// Whether the lists of blocks and the remembered set are the collector's to change.
    pub fn changes_lists(self) -> bool {
        (Self::Preparing..=Self::Reclaiming).contains(&self)
    }
}

/// A function that `GarbageCollect` calls, and the stage from that call on.
const MILESTONES: [(&str, Stage); 5] = [
    ("collectFreshWeakPtrs", Stage::Preparing),
    ("markCAFs", Stage::Copying),
    ("markStablePtrTable", Stage::CopyingPastWeakPointers),
    ("gcStableNameTable", Stage::Reclaiming),
    ("stat_endGC", Stage::Ended),
];
/// A function that nothing else calls, and the stage at its first instruction.
const BREAKPOINTS: [(&str, Stage); 4] = [
    ("prepareUnloadCheck", Stage::Entered),
    ("collectFreshWeakPtrs", Stage::Untouched),
    ("gcStableNameTable", Stage::Traced),
    ("stat_endGC", Stage::Ended),
];
const NEVER_RETURN: [&str; 4] = ["barf", "_assertFail", "stg_exit", "__stack_chk_fail"];

/// By the address of the next instruction, which for a frame that is making a call is its return address.
pub struct Stages(FxHashMap<Address, Stage>);

impl Stages {
    /// `None` if the function does not make those calls.
    pub fn of(image: &Image) -> Option<Self> {
        let module = image.module()?;
        let function = module.symbol("GarbageCollect")?;
        let code = image.constant(function.address, function.size as usize)?;
        let milestones = MILESTONES.map(|(name, after)| (image.at(name), after));
        let never_return = Vec::from_iter(NEVER_RETURN.iter().filter_map(|name| Some(module.symbol(name)?.address)));
        let mut stages = follow(function.address, code, &milestones, &never_return);
        let is_whole = milestones.iter().all(|(_, after)| stages.values().any(|stage| stage == after));
        stages.extend(Self::at_breakpoints(image).0);
        is_whole.then_some(Self(stages))
    }

    pub fn at_breakpoints(image: &Image) -> Self {
        Self(BREAKPOINTS.into_iter().map(|(name, stage)| (image.at(name), stage)).collect())
    }

    pub fn at(&self, pc: Address) -> Option<Stage> {
        self.0.get(&pc).copied()
    }
}

/// An instruction that several paths reach gets the earliest of their stages.
fn follow(
    entry: Address,
    code: &[u8],
    milestones: &[(Address, Stage)],
    never_return: &[Address],
) -> FxHashMap<Address, Stage> {
    let (mut stages, mut open) = (FxHashMap::default(), vec![(entry, Stage::Entered)]);
    while let Some((pc, stage)) = open.pop() {
        let Some(bytes) = code.get((pc - entry) as usize..).filter(|bytes| !bytes.is_empty()) else { continue };
        if stages.get(&pc).is_some_and(|&known| known <= stage) {
            continue;
        }
        stages.insert(pc, stage);
        let instruction = Decoder::with_ip(64, bytes, pc.0, DecoderOptions::NONE).decode();
        let (next, target) = (Address(instruction.next_ip()), Address(instruction.near_branch_target()));
        match instruction.mnemonic() {
            Mnemonic::Ret | Mnemonic::Ud2 | Mnemonic::INVALID => {}
            Mnemonic::Call if never_return.contains(&target) => {}
            Mnemonic::Call => open.push((next, milestones.iter().find(|it| it.0 == target).map_or(stage, |it| it.1))),
            Mnemonic::Jmp => open.push((target, stage)),
            _ => open.extend([(next, stage), (target, stage)]),
        }
    }
    stages
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_has_the_stage_of_the_code_that_jumps_to_it() {
        #[rustfmt::skip]
        let code = [
            0x74, 0x08,                // 0x100: je 0x10a
            0xe8, 0xf9, 0x00, 0, 0,    // 0x102: call 0x200
            0x75, 0x08,                // 0x107: jne 0x111
            0xc3,                      // 0x109: ret
            0x90, 0x90,                // 0x10a: nop; nop
            0xe8, 0xef, 0x01, 0, 0,    // 0x10c: call 0x300, which never returns
            0xeb, 0xf6,                // 0x111: jmp 0x109
        ];
        let stages = follow(Address(0x100), &code, &[(Address(0x200), Stage::Copying)], &[Address(0x300)]);
        let found = [0x102, 0x107, 0x109, 0x10a, 0x111].map(|pc| stages[&Address(pc)]);
        assert_eq!(found, [Stage::Entered, Stage::Copying, Stage::Copying, Stage::Entered, Stage::Copying]);
    }
}
