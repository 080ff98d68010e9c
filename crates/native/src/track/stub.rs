//! The x86-64 code between a hooked function and its hook.
//!
//! ```text
//! slow:      xmm0 = original; jump to the hook
//! entry:     if the call may need a record, jump to slow
//! original:  the function's first instructions; jump to the rest
//! ```
//!
//! So a malloc that is no sample, and the free of its block, cost two jumps and no call. A stub changes only `rax`,
//! `r11`, `xmm0` and the flags, which a caller gives up, and does not touch the stack.

use tospace_protocol::Address;
use tospace_target::Prologue;

use super::hooked::Function;
use super::layout::{FILTER, FILTER_LANES, FILTER_MULTIPLIER, Hook, MODE, mode};

const ENTRY: usize = 32;
const JZ: u8 = 0x74;
const JNZ: u8 = 0x75;
const JB: u8 = 0x72;
const JBE: u8 = 0x76;
const JA: u8 = 0x77;
const INT3: u8 = 0xcc;

/// What the recorder says of itself.
pub(super) struct Recorder {
    pub hook: Address,
    pub area_pointer: u64,
    pub countdown_offset: i32,
}

pub(super) struct Stub {
    /// Up to `original`.
    pub code: Vec<u8>,
    pub entry: Address,
}

impl Stub {
    pub fn new(at: Address, function: &Function, recorder: &Recorder) -> Self {
        let (mut code, mut to_original) = (vec![INT3; ENTRY], Vec::new());
        let to_slow = |code: &mut Vec<u8>, jump: u8| code.extend([jump, (code.len() as u8 + 2).wrapping_neg()]);
        let mut skip = |code: &mut Vec<u8>, jump: u8| {
            code.extend([jump, 0]);
            to_original.push(code.len());
        };
        // mov rax, [area_pointer]; test rax, rax
        code.extend([&[0x48, 0xa1][..], &recorder.area_pointer.to_le_bytes(), &[0x48, 0x85, 0xc0]].concat());
        skip(&mut code, JZ);
        // cmp byte [rax + MODE], SAMPLED
        code.extend([0x80, 0x78, MODE as u8 * 8, mode::SAMPLED as u8]);
        to_slow(&mut code, JA);
        skip(&mut code, JB);
        if function.hook == Hook::Free {
            // mov r11, FILTER_MULTIPLIER; imul r11, rdi; shr r11, 48; cmp word [rax + 2 * r11 + FILTER], 0
            code.extend([&[0x49, 0xbb][..], &FILTER_MULTIPLIER.to_le_bytes(), &[0x4c, 0x0f, 0xaf, 0xdf]].concat());
            code.extend([0x49, 0xc1, 0xeb, 64 - FILTER_LANES.ilog2() as u8]);
            code.extend([&[0x66, 0x42, 0x83, 0xbc, 0x58][..], &(FILTER as u32 * 8).to_le_bytes(), &[0]].concat());
            to_slow(&mut code, JNZ);
        } else if function.counts_in_stub {
            // mov rax, fs:[countdown]; cmp rdi, 1; sbb rax, rdi, so that a size of zero counts as one
            let countdown = recorder.countdown_offset.to_le_bytes();
            code.extend([&[0x64, 0x48, 0x8b, 0x04, 0x25][..], &countdown].concat());
            code.extend([0x48, 0x83, 0xff, 0x01, 0x48, 0x19, 0xf8]);
            to_slow(&mut code, JBE);
            // mov fs:[countdown], rax
            code.extend([&[0x64, 0x48, 0x89, 0x04, 0x25][..], &countdown].concat());
        } else {
            to_slow(&mut code, JZ);
        }
        let original = code.len();
        to_original.into_iter().for_each(|end| code[end - 1] = (original - end) as u8);

        // lea rax, [original]; movq xmm0, rax
        let mut slow =
            [&[0x48, 0x8d, 0x05][..], &(original as u32 - 7).to_le_bytes(), &[0x66, 0x48, 0x0f, 0x6e, 0xc0]].concat();
        // jmp [rip], and the address
        let far_jump = || [&[0xff, 0x25, 0, 0, 0, 0][..], &recorder.hook.0.to_le_bytes()].concat();
        slow.extend(Prologue::jump(at + slow.len() as u64, recorder.hook).unwrap_or_else(|_| far_jump()));
        code[..slow.len()].copy_from_slice(&slow);
        Self { code, entry: at + ENTRY as u64 }
    }
}
