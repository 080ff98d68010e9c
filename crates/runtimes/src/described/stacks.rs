//! Which functions the threads of one moment are running.

use std::cell::OnceCell;
use std::ops::Range;

use tospace_symbols::{Modules, StackFrame, Unwinder};
use tospace_target::{Address, Thread};

/// A collector's phase functions are near the top of a stack, which may itself be very deep.
const DEEPEST: usize = 256;

/// Threads that stand still. Each is unwound once, when a question needs it.
pub(super) struct Stacks<'a> {
    modules: &'a Modules,
    threads: &'a [Thread],
    /// A thread that has hit the stop at which it stands. Any other at a function's entry is not yet inside.
    entered: Option<Thread>,
    unwound: Vec<OnceCell<Vec<StackFrame>>>,
}

impl<'a> Stacks<'a> {
    pub fn new(modules: &'a Modules, threads: &'a [Thread], entered: Option<Thread>) -> Self {
        Self { modules, threads, entered, unwound: vec![OnceCell::new(); threads.len()] }
    }

    /// The main thread's, if it is among the threads.
    pub fn stack_pointer(&self) -> Address {
        let main = self.threads.iter().find(|thread| thread.id.0 == self.modules.target().pid());
        main.or(self.threads.first()).map_or(Address::NULL, |thread| thread.registers.sp())
    }

    pub fn inside(&self, function: &Range<Address>) -> bool {
        self.calls(std::slice::from_ref(function)).next().is_some()
    }

    /// Each thread that is inside one of `functions`, and where its outermost call of them returns to.
    pub fn calls<'s>(&'s self, functions: &'s [Range<Address>]) -> impl Iterator<Item = (&'s Thread, Option<Address>)> {
        let threads = self.threads.iter().zip(&self.unwound).filter(|_| !functions.is_empty());
        threads.filter_map(move |(thread, unwound)| {
            let stack = unwound.get_or_init(|| Unwinder::new(self.modules, thread, None).take(DEEPEST).collect());
            let runs = |(depth, frame): (usize, &StackFrame), function: &Range<Address>| {
                let waits = depth == 0 && frame.pc == function.start && self.entered != Some(*thread);
                function.contains(&frame.site()) && !waits
            };
            let (depth, _) = stack.iter().enumerate().rfind(|&frame| functions.iter().any(|it| runs(frame, it)))?;
            Some((thread, stack.get(depth + 1).map(|caller| caller.pc)))
        })
    }
}
