//! A thread's frames, and a runtime's part in finding them.

use tospace_protocol::Frame;
use tospace_target::{Address, Registers};

/// Registers by their DWARF numbers. `None` is one that could not be recovered.
pub type FrameRegisters = [Option<u64>; Registers::NAMES.len()];

/// One physical frame.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct StackFrame {
    /// The next instruction to run: a return address, unless the frame is `interrupted`.
    pub pc: Address,
    pub sp: Address,
    /// The canonical frame address, which is the caller's stack pointer.
    pub cfa: Option<Address>,
    pub registers: FrameRegisters,
    /// True for the innermost frame and for one that a signal stopped.
    pub interrupted: bool,
}

impl StackFrame {
    /// An address inside the instruction that the frame is running.
    pub fn site(&self) -> Address {
        self.pc - u64::from(!self.interrupted)
    }

    pub fn frame_pointer(&self) -> Option<Address> {
        self.registers[Registers::FRAME_POINTER].map(Address)
    }
}

/// A thread's frames.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Stack {
    /// Innermost first.
    pub frames: Vec<StackFrame>,
    /// False if the stack goes on past the last frame.
    pub complete: bool,
}

/// The form of a frame at a call, for an unwinder that has only the stack and frame pointers. The return address is
/// the frame's last word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FrameLayout {
    /// Bytes from the stack pointer, or from the frame pointer, to the frame's end.
    pub size: u64,
    pub from_frame_pointer: bool,
    /// Bytes from the caller's saved frame pointer to the frame's end. `None` if the register still holds it.
    pub saved_frame_pointer: Option<u64>,
}

impl FrameLayout {
    /// The frame pointer leads to the caller's, which the return address follows.
    pub const LINKED: Self = Self { size: 16, from_frame_pointer: true, saved_frame_pointer: Some(16) };
}

/// What lies beyond a frame.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    /// The caller's registers, with at least its program counter and stack pointer.
    Caller(Box<FrameRegisters>),
    /// The stack ends here.
    Outermost,
    /// The caller cannot be found.
    Unknown,
}

impl Step {
    /// A caller of which only these registers are known.
    pub fn to(pc: Address, sp: Address, frame_pointer: Option<Address>) -> Self {
        let mut registers = FrameRegisters::default();
        registers[Registers::PC] = Some(pc.0);
        registers[Registers::STACK_POINTER] = Some(sp.0);
        registers[Registers::FRAME_POINTER] = frame_pointer.map(|address| address.0);
        Self::Caller(Box::new(registers))
    }
}

/// Names and steps over the frames of code that a runtime generated. It is asked first about every frame.
pub trait ManagedFrames: Send + Sync {
    /// What lies beyond `frame`. `None` leaves it to call frame information, and then to the frame pointer.
    fn step(&self, frame: &StackFrame) -> Option<Step>;

    /// The functions that `frame` is running, inlined ones first. `None` if it is not the runtime's.
    fn describe(&self, frame: &StackFrame) -> Option<Vec<Frame>>;
}
