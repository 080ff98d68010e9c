//! Which functions the threads of one moment are running.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::Arc;

use tospace_symbols::{Modules, StackFrame, ThreadStorage, Unwinder};
use tospace_target::{Address, Registers, Thread, ThreadId, words_in};

/// Enough frames to find a function that has only just been called, or that calls little.
pub(crate) const SHALLOW: usize = 32;
/// A damaged stack may never end.
pub(crate) const DEEPEST: usize = 100_000;

/// One copy of a function.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Code {
    pub entry: Address,
    pub ranges: Arc<[Range<Address>]>,
    /// True if it has no frame of its own, and so no return address.
    pub is_inlined: bool,
}

impl Code {
    pub fn first_instruction(&self) -> Self {
        Self { ranges: Arc::new([self.entry..self.entry + 1]), ..*self }
    }
}

/// The threads of one moment.
#[derive(Clone)]
pub(crate) struct Threads {
    pub modules: Arc<Modules>,
    pub list: Vec<Thread>,
    /// The thread of the last hit, as it stood then.
    pub entered: Option<Thread>,
    /// The threads that have the VM's thread-local variables, each with its block of them. A heap's owner is first.
    pub blocks: Vec<(ThreadId, Address)>,
}

impl Threads {
    pub fn set(&mut self, list: Vec<Thread>, storage: Option<ThreadStorage>) {
        let block = |thread: &Thread| Some((thread.id, storage?.block(&**self.modules.target(), thread)?));
        self.blocks = list.iter().filter_map(block).collect();
        self.list = list;
    }

    /// Whether some thread may be about to write to `range`: one that runs, or that waits with such an address in a
    /// register or an inner frame.
    pub fn may_write_to(&self, range: &Range<Address>) -> bool {
        const INNER_FRAMES: usize = 16 << 10;
        self.list.iter().any(|Thread { registers, .. }| {
            let stack = || self.modules.target().bytes_up_to(registers.sp(), INNER_FRAMES);
            !is_in_system_call(registers)
                || words_in(&stack()).chain(registers.general).any(|word| range.contains(&Address(word)))
        })
    }

    pub fn stacks(&self) -> Stacks<'_> {
        Stacks::new(&self.modules, &self.list, self.entered)
    }
}

/// The `syscall` instruction leaves its own end in `rcx`, and the kernel moves the program counter back over it for a
/// call that is to be restarted.
fn is_in_system_call(registers: &Registers) -> bool {
    const RCX: usize = 2;
    matches!(registers.general[RCX].wrapping_sub(registers.pc().0), 0 | 2)
}

/// Stopped threads. Each is unwound once, and only as far as the questions need.
pub(crate) struct Stacks<'a> {
    pid: u32,
    threads: &'a [Thread],
    /// A thread that has hit the stop at which it stands. Any other at a function's entry is not yet inside.
    entered: Option<Thread>,
    unwound: RefCell<Vec<(Unwinder<'a>, Vec<StackFrame>)>>,
}

impl<'a> Stacks<'a> {
    pub fn new(modules: &'a Modules, threads: &'a [Thread], entered: Option<Thread>) -> Self {
        let unwound = threads.iter().map(|thread| (Unwinder::new(modules, thread, None), Vec::new())).collect();
        Self { pid: modules.target().pid(), threads, entered, unwound: RefCell::new(unwound) }
    }

    /// The main thread's, if it is among the threads.
    pub fn stack_pointer(&self) -> Address {
        let main = self.threads.iter().find(|thread| thread.id.0 == self.pid);
        main.or(self.threads.first()).map_or(Address::NULL, |thread| thread.registers.sp())
    }

    fn frame(&self, thread: usize, depth: usize) -> Option<StackFrame> {
        let (unwinder, frames) = &mut self.unwound.borrow_mut()[thread];
        frames.extend(unwinder.take((depth + 1).saturating_sub(frames.len())));
        frames.get(depth).cloned()
    }

    /// The depths, below `limit`, at which a thread is running one of `functions`.
    fn depths(&self, thread: usize, functions: &[Code], limit: usize) -> impl Iterator<Item = usize> {
        let limit = if functions.is_empty() { 0 } else { limit };
        let frames = (0..limit).map_while(move |depth| Some((depth, self.frame(thread, depth)?)));
        frames.filter_map(move |(depth, frame)| {
            let waits = |entry| depth == 0 && frame.pc == entry && self.entered != Some(self.threads[thread]);
            let holds =
                |code: &Code| frame.site() == code.entry || code.ranges.iter().any(|it| it.contains(&frame.site()));
            functions.iter().any(|code| holds(code) && !waits(code.entry)).then_some(depth)
        })
    }

    /// The threads that have one of `functions` among their innermost `limit` frames.
    pub fn running(&self, functions: &[Code], limit: usize) -> impl Iterator<Item = &Thread> {
        let runs = move |&index: &usize| self.depths(index, functions, limit).next().is_some();
        (0..self.threads.len()).filter(runs).map(|index| &self.threads[index])
    }

    pub fn inside(&self, functions: &[Code], limit: usize) -> bool {
        self.running(functions, limit).next().is_some()
    }

    /// A thread that has lately called one of `functions`, and where its outermost such call returns to.
    pub fn way_out(&self, functions: &[Code]) -> Option<(&Thread, Address)> {
        self.threads.iter().enumerate().find_map(|(index, thread)| {
            let outermost = self.depths(index, functions, SHALLOW).last()?;
            Some((thread, self.frame(index, outermost + 1)?.pc))
        })
    }
}
