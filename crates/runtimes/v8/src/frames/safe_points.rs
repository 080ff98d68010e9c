//! Whether a stopped thread may have left an object without its first values, or a page half added.
//!
//! Below an allocation top lie stale objects, which parse as well as new ones, so the heap cannot tell. The code can.

use std::sync::Arc;

use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic, OpKind, Register};
use tospace_symbols::{Modules, Unwinder};
use tospace_target::{Address, Thread};

use super::Frames;
use crate::layout::Layout;

/// How many frames of C++ are looked at: an allocator's callees are few.
const ALLOCATOR_DEPTH: usize = 3;
/// How deep a collection is in its own callees when it does not say that it is under way.
const COLLECTION_DEPTH: usize = 16;
/// How far generated code is followed.
const MOST_INSTRUCTIONS: usize = 300;
const SYSCALL: [u8; 2] = [0x0f, 0x05];
/// Generated code keeps the isolate's address here.
const ROOT_REGISTER: Register = Register::R13;
/// Builtins that are called between an allocation and the last of its stores.
const MID_INITIALISATION: [&str; 4] = ["Allocate", "RecordWrite", "Barrier", "Memory"];

pub struct SafePoints<'a> {
    layout: &'a Layout,
    modules: &'a Modules,
    frames: Frames,
}

impl<'a> SafePoints<'a> {
    pub fn new(layout: &'a Arc<Layout>, modules: &'a Arc<Modules>) -> Self {
        Self { layout, modules, frames: Frames::new(layout.clone(), modules.clone()) }
    }

    /// In a system call, or about to restart one.
    pub fn is_waiting(&self, thread: &Thread) -> bool {
        let pc = thread.registers.pc();
        let bytes = self.modules.target().bytes_up_to(pc - 2, 4);
        // `syscall` leaves the address after it in rcx. A core may lack the code.
        let returns_to = Address(thread.registers.argument(3));
        returns_to == pc && bytes.len() < 2 || bytes.as_chunks().0.contains(&SYSCALL) && self.modules.at(pc).is_some()
    }

    fn callers(&self, thread: &Thread, depth: usize) -> impl Iterator<Item = Address> {
        Unwinder::new(self.modules, thread, Some(&self.frames)).take(depth).map(|frame| frame.site())
    }

    /// Whether it runs the steps before or after a collection, in which V8's own state says that there is none.
    pub fn is_collecting(&self, thread: &Thread) -> bool {
        !self.is_waiting(thread)
            && self.callers(thread, COLLECTION_DEPTH).any(|pc| self.layout.binary.collection.contains(&pc))
    }

    /// `runs_javascript` is true of an isolate's own thread.
    pub fn is_safe(&self, thread: &Thread, runs_javascript: bool) -> bool {
        let (binary, pc) = (&self.layout.binary, thread.registers.pc());
        let at_breakpoint =
            binary.collector.as_ref().is_ok_and(|at| [at.prologue, at.epilogue, at.left_trim].contains(&pc));
        if self.is_waiting(thread) || at_breakpoint {
            return true;
        }
        if runs_javascript && self.frames.is_generated(pc) {
            let builtin = self.frames.builtin(pc).unwrap_or_default();
            let read = |at| self.modules.target().bytes_up_to(at, 128);
            return !MID_INITIALISATION.iter().any(|part| builtin.contains(part))
                && !stores_before_safe_point(pc, read);
        }
        // In libc it may be filling a new array or string.
        let in_library = runs_javascript && !binary.module.range().contains(&pc);
        let mut callers = self.callers(thread, ALLOCATOR_DEPTH).enumerate();
        !callers.any(|(depth, pc)| binary.allocates_at(pc) || in_library && depth == 1 && self.frames.is_generated(pc))
    }
}

fn stores_to_heap(it: &Instruction) -> bool {
    use Mnemonic::*;
    let only_reads = matches!(it.mnemonic(), Cmp | Test | Bt | Push | Call | Jmp | Nop | Div | Idiv | Mul | Imul);
    let is_heap = it.op0_kind() == OpKind::Memory && ![Register::RSP, Register::RBP].contains(&it.memory_base());
    it.op_count() > 0 && (is_heap && !only_reads || it.op0_kind() == OpKind::MemoryESRDI)
}

/// Whether some path from `pc` stores to the heap before it comes to a place where a collection could run. If none does,
/// the heap is now as it will be there.
fn stores_before_safe_point(pc: Address, read: impl Fn(Address) -> Vec<u8>) -> bool {
    let (mut pending, mut seen) = (vec![pc.0], Vec::new());
    while let Some(pc) = pending.pop() {
        if seen.contains(&pc) {
            continue;
        }
        seen.push(pc);
        let it = Decoder::with_ip(64, &read(Address(pc)), pc, DecoderOptions::NONE).decode();
        if it.is_invalid() || seen.len() > MOST_INSTRUCTIONS || stores_to_heap(&it) {
            return true;
        }
        let (is_direct, uses_isolate) = (it.op0_kind() == OpKind::NearBranch64, it.memory_base() == ROOT_REGISTER);
        match it.mnemonic() {
            Mnemonic::Ret | Mnemonic::Int3 | Mnemonic::Ud2 => {}
            // A check of the stack limit, or for an interrupt.
            Mnemonic::Cmp if uses_isolate && it.op0_register() == Register::RSP => {}
            // A call of JavaScript, or the dispatch to the next bytecode. Builtins are called directly or through the isolate.
            Mnemonic::Call | Mnemonic::Jmp if it.op0_kind() == OpKind::Register => {}
            Mnemonic::Jmp if is_direct => pending.push(it.near_branch64()),
            Mnemonic::Jmp if uses_isolate => {}
            Mnemonic::Jmp => return true,
            Mnemonic::Call => pending.push(it.next_ip()),
            _ => pending.extend(is_direct.then(|| it.near_branch64()).into_iter().chain([it.next_ip()])),
        }
    }
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_store_counts_on_any_path_before_a_safe_point() {
        let code: &[u8] = &[
            0x48, 0x89, 0x47, 0xff, // 0: mov [rdi-1], rax
            0x48, 0x89, 0x45, 0xf0, // 4: mov [rbp-16], rax
            0x49, 0x3b, 0x65, 0xa0, // 8: cmp rsp, [r13-96]
            0x74, 0xf2, // 12: je 0
            0xe8, 0, 0, 0, 0,    // 14: call 19
            0xc3, // 19: ret
        ];
        let stores =
            [0, 4, 8, 12, 14, 20].map(|pc| stores_before_safe_point(Address(pc), |at| code[at.0 as usize..].to_vec()));
        assert_eq!(stores, [true, false, false, true, false, true]);
    }
}
