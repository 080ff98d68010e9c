//! Runs functions of the target's own V8 on a private copy of its memory.
//!
//! Builds of one V8 version differ in their offsets, and their code is the one description that is always right. It is
//! interpreted, never run: it can make no system call, write nothing to the target, and take only so many steps.

mod cpu;
mod image;
mod memory;
#[cfg(test)]
mod tests;

use iced_x86::{Decoder, DecoderOptions, Mnemonic};
use tospace_heap::HeapError;
use tospace_target::{Address, Memory, ReadError};

pub use self::cpu::Cpu;
use self::cpu::{ARGUMENTS, Flow, LONGEST_FILL, RAX, RSP};
pub use self::image::Image;
use self::image::Import;
use self::memory::{Overlay, SCRATCH};

/// The areas of scratch memory, which lie far enough apart never to meet.
const fn area(index: u64) -> u64 {
    SCRATCH + (index << 36)
}

const RETURN_ADDRESS: u64 = area(1);
const STACK_TOP: u64 = area(2);
const THREAD_POINTER: u64 = area(3);
const DYNAMIC_TLS: u64 = area(4);
const MALLOC: u64 = area(5);
/// An object whose virtual methods are the caller's: see [`virtual_method`].
pub const VISITOR: u64 = area(6);
const METHODS: u64 = area(7);
const METHOD_COUNT: u64 = 32;
/// Zeroed memory for the caller's use, aligned as a page of the heap is.
pub const SPARE: u64 = area(8);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    #[error(transparent)]
    Unreadable(#[from] ReadError),
    #[error("it has an instruction that tospace does not interpret, {mnemonic:?} at {address}")]
    Instruction { address: Address, mnemonic: Mnemonic },
    #[error("it calls {0}")]
    Call(String),
    #[error("it does not end")]
    Endless,
}

impl Fault {
    /// `purpose` completes "cannot".
    pub fn explain(self, purpose: &str) -> HeapError {
        match self {
            Self::Unreadable(error) => error.into(),
            _ => HeapError::Unsupported(format!("cannot {purpose} by interpreting V8's own code: {self}")),
        }
    }
}

/// What to do about a function that is being entered.
pub enum Hook {
    Enter,
    /// Return from it at once.
    Skip,
    /// End the whole call.
    Finish,
}

/// The index in [`VISITOR`]'s vtable of the method at `address`.
pub fn virtual_method(address: u64) -> Option<u64> {
    address.checked_sub(METHODS).filter(|&index| index < METHOD_COUNT)
}

pub struct Interpreter<'a> {
    image: &'a Image,
    pub cpu: Cpu<'a>,
    next_block: u64,
}

impl<'a> Interpreter<'a> {
    pub fn new(image: &'a Image, target: &'a dyn Memory) -> Self {
        let mut cpu = Cpu::new(Overlay::new(target), THREAD_POINTER);
        let vtable = VISITOR + 1024;
        let methods = (0..METHOD_COUNT).map(|index| (vtable + 8 * index, METHODS + index));
        for (address, value) in methods.chain([(VISITOR, vtable), (THREAD_POINTER, THREAD_POINTER)]) {
            cpu.memory.set_word(address, value).expect("scratch memory is always there");
        }
        Self { image, cpu, next_block: MALLOC }
    }

    /// Calls a function that takes few steps and needs no hook.
    pub fn call(&mut self, function: Address, arguments: &[u64]) -> Result<u64, Fault> {
        self.call_with(function, arguments, 100_000, |_, _| Ok(Hook::Enter))
    }

    /// Calls a function for at most `steps` instructions. `hook` is shown the target of every call and jump.
    pub fn call_with(
        &mut self,
        function: Address,
        arguments: &[u64],
        steps: u64,
        mut hook: impl FnMut(&mut Cpu, u64) -> Result<Hook, Fault>,
    ) -> Result<u64, Fault> {
        self.cpu.memory.trim();
        self.cpu.general = [0; 16];
        ARGUMENTS.iter().zip(arguments).for_each(|(&register, &value)| self.cpu.general[register] = value);
        self.cpu.general[RSP] = STACK_TOP;
        self.cpu.push(RETURN_ADDRESS)?;
        let (code, start) = self.image.code();
        let mut decoder = Decoder::new(64, code, DecoderOptions::NONE);
        let mut pc = function.0;
        for _ in 0..steps {
            if pc == RETURN_ADDRESS {
                return Ok(self.cpu.general[RAX]);
            }
            let flow = match usize::try_from(pc.wrapping_sub(start)).ok().filter(|&offset| offset < code.len()) {
                Some(offset) => {
                    decoder.set_position(offset).map_err(|_| Fault::Endless)?;
                    decoder.set_ip(pc);
                    let instruction = decoder.decode();
                    pc = instruction.next_ip();
                    self.cpu.execute(&instruction)?
                }
                None => Flow::Through(self.image.plt_slot(pc).ok_or_else(|| Fault::Call(Address(pc).to_string()))?),
            };
            pc = match flow {
                Flow::Next => continue,
                Flow::To(target) => target,
                Flow::Through(slot) => match self.image.import(slot) {
                    Some(Import::Own(function)) => function,
                    Some(Import::Library(name)) => self.library(&name)?,
                    None => self.cpu.memory.word(slot)?,
                },
            };
            let action = if self.image.is_skipped(pc) { Hook::Skip } else { hook(&mut self.cpu, pc)? };
            match action {
                Hook::Finish => return Ok(0),
                Hook::Enter if virtual_method(pc).is_none() => {}
                Hook::Enter | Hook::Skip => {
                    self.cpu.general[RAX] = 0;
                    pc = self.cpu.pop()?;
                }
            }
        }
        Err(Fault::Endless)
    }

    /// Does the work of a function of libc or libstdc++, and gives the address that it returns to.
    fn library(&mut self, name: &str) -> Result<u64, Fault> {
        let [first, second, length] = [0, 1, 2].map(|index| self.cpu.argument(index));
        let memory = &mut self.cpu.memory;
        self.cpu.general[RAX] = match name {
            "memset" | "memcpy" | "memmove" if length > LONGEST_FILL => return Err(Fault::Endless),
            "memset" => {
                (0..length).try_for_each(|at| memory.store(first.wrapping_add(at), 1, second.into())).map(|()| first)?
            }
            "memcpy" | "memmove" => {
                let bytes: Vec<_> =
                    (0..length).map(|at| memory.load(second.wrapping_add(at), 1)).collect::<Result<_, _>>()?;
                (0..)
                    .zip(bytes)
                    .try_for_each(|(at, byte)| memory.store(first.wrapping_add(at), 1, byte))
                    .map(|()| first)?
            }
            "malloc" | "_Znwm" | "_Znam" => {
                let block = self.next_block;
                self.next_block += first.min(LONGEST_FILL).next_multiple_of(16);
                block
            }
            "__tls_get_addr" => DYNAMIC_TLS.wrapping_add(memory.word(first.wrapping_add(8))?),
            _ if ["free", "_Zdl", "_Zda", "pthread_mutex_", "pthread_rwlock_"]
                .iter()
                .any(|it| name.starts_with(it)) =>
            {
                0
            }
            _ => return Err(Fault::Call(name.into())),
        };
        self.cpu.pop()
    }
}
