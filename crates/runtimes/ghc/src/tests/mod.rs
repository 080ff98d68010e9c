//! Tests on hand-built memory: a runtime that is not threaded, with two generations in one megablock.

mod scheme;
mod walking;

use std::sync::Arc;

use tospace_heap::{HeapScheme, HeapView, Identity, Moment, Observation};
use tospace_symbols::Modules;
use tospace_target::{Address, FakeTarget, Memory, Registers, Snapshot, Thread};

use crate::layout::rts::{BLOCK, FIRST_BLOCK, MEGABLOCK, WAYS, WORD, bdescr, capability, flags, generation, workspace};
use crate::program::Program;
use crate::program::image::{Image, NEEDED};
use crate::program::stages::Stages;
use crate::program::state::Descriptor;
use crate::scheme::Scheme;

const TEXT: Address = Address(0x40_0000);
const DATA: Address = Address(0x50_0000);
const SEGMENT: u64 = 0x4_0000;
const HEAP: Address = Address(0x42_0000_0000);
/// Each symbol has so many bytes.
const ROOM: u64 = 0x800;

const CONSTR: u32 = 1;
const BLACKHOLE: u32 = 38;
const ARR_WORDS: u32 = 42;

struct Fake {
    memory: Arc<FakeTarget>,
    program: Arc<Program>,
    scheme: Scheme,
    /// Where the next info table, variable and block go.
    free: [Address; 3],
}

impl Fake {
    fn new() -> Self {
        let memory = Arc::new(FakeTarget::default());
        for (start, length) in [(TEXT, SEGMENT), (DATA, SEGMENT), (HEAP, MEGABLOCK)] {
            memory.map(start, length as usize);
        }
        let symbols = NEEDED.into_iter().zip(1..).map(|(name, index)| (name, DATA + index * ROOM)).collect();
        let image = Image::new(&WAYS[0], TEXT..TEXT + SEGMENT, DATA..DATA + SEGMENT, symbols);
        let stages = Stages::at_breakpoints(&image);
        let program = Arc::new(Program::new(image, Modules::new(memory.clone())));
        let scheme = Scheme::with_stages(program.clone(), Identity::default(), stages);
        let mut fake = Self { memory, program, scheme, free: [TEXT, DATA + SEGMENT / 2, HEAP + FIRST_BLOCK] };

        let (generations, gc_thread, mut_lists) = (fake.variable(&[]), fake.variable(&[]), fake.variable(&[]));
        let (own, end) = (fake.at("MainCapability"), (HEAP + MEGABLOCK).0);
        let (capabilities, gc_threads) = (fake.variable(&[own.0]), fake.variable(&[gc_thread.0]));
        fake.memory.write(fake.at("RtsFlags") + flags::GENERATIONS, &[2]);
        fake.memory.write_words(own + capability::MUT_LISTS, &[mut_lists.0]);
        fake.memory.write_words(fake.at("mblock_address_space"), &[HEAP.0, end]);
        for (name, value) in [
            ("generations", generations.0),
            ("capabilities", capabilities.0),
            ("n_capabilities", 1),
            ("gc_threads", gc_threads.0),
            ("mblock_high_watermark", end),
            ("SNT_size", 64),
        ] {
            fake.memory.write_words(fake.at(name), &[value]);
        }
        for number in 0..2 {
            let empty = Descriptor::place(fake.block(number, bdescr::EVACUATED, &[]));
            let own = gc_thread + WAYS[0].workspaces + u64::from(number) * workspace::SIZE;
            fake.memory.write_words(own + workspace::TODO_BD, &[empty.0]);
        }
        fake
    }

    fn at(&self, name: &str) -> Address {
        self.program.image.at(name)
    }

    fn generation(&self, number: u64) -> Address {
        self.program.pointer("generations").unwrap() + number * WAYS[0].generation_size
    }

    fn take(&mut self, segment: usize, size: u64) -> Address {
        self.free[segment] += size;
        self.free[segment] - size
    }

    fn variable(&mut self, words: &[u64]) -> Address {
        let start = self.take(1, ROOM);
        self.memory.write_words(start, words);
        start
    }

    /// The header of closures with a new info table.
    fn info(&mut self, closure_type: u32, (pointers, others): (u64, u64), name: &str) -> u64 {
        let start = self.take(0, 128);
        self.memory.write(start, format!("main:{name}").as_bytes());
        self.memory.write_words(start + 64, &[-88_i64 as u64, pointers | others << 32, closure_type.into()]);
        start.0 + 88
    }

    /// A new block, which is on no list.
    fn block(&mut self, generation: u16, flags: u16, words: &[u64]) -> Address {
        let start = self.take(2, BLOCK);
        let place = Descriptor::place(start);
        self.memory.write_words(start, words);
        self.memory.write_words(place, &[start.0, start.0 + words.len() as u64 * WORD]);
        self.memory.write(place + bdescr::GEN_NO, &generation.to_le_bytes());
        self.memory.write(place + bdescr::FLAGS, &flags.to_le_bytes());
        self.memory.write(place + bdescr::BLOCKS, &[1]);
        start
    }

    /// Puts a block at the head of a list.
    fn push(&self, list: Address, block: Address) {
        self.memory.write_words(Descriptor::place(block) + bdescr::LINK, &[self.memory.u64(list).unwrap()]);
        self.memory.write_words(list, &[Descriptor::place(block).0]);
    }

    fn old_block(&mut self, flags: u16, words: &[u64]) -> Address {
        let block = self.block(1, bdescr::EVACUATED | flags, words);
        self.push(self.generation(1) + generation::BLOCKS, block);
        block
    }

    fn thread_at(&self, function: &str) -> Thread {
        let mut thread = Thread::default();
        thread.registers.general[Registers::PC] = self.at(function).0;
        thread
    }

    fn hit(&mut self, function: &str) -> Observation {
        self.scheme.observe(&Moment { hit: Some(&self.thread_at(function)), threads: &[] }).unwrap()
    }

    /// A pause that finds a thread at the entry of a function, or else outside the collector.
    fn pause(&mut self, function: Option<&str>) -> Observation {
        let threads = Vec::from_iter(function.map(|function| self.thread_at(function)));
        self.scheme.observe(&Moment { hit: None, threads: &threads }).unwrap()
    }

    fn view(&mut self) -> Arc<dyn HeapView> {
        self.view_of(Vec::new())
    }

    fn view_of(&mut self, threads: Vec<Thread>) -> Arc<dyn HeapView> {
        self.scheme.observe(&Moment { hit: None, threads: &threads }).unwrap();
        self.scheme.view(&Snapshot::new(self.memory.clone(), threads)).unwrap()
    }
}
