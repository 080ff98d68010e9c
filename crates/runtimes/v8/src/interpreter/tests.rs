use tospace_target::FakeTarget;

use super::*;

const CODE: u64 = 0x1000;
const DATA: Address = Address(0x8000);

fn run(code: &[u8], arguments: &[u64]) -> (Result<u64, Fault>, FakeTarget) {
    let (image, target) = (Image::of_bytes(CODE, code), FakeTarget::default());
    target.map(DATA, 4096);
    target.write_words(DATA, &[7, 35]);
    let outcome = Interpreter::new(&image, &target).call(Address(CODE), arguments);
    (outcome, target)
}

#[test]
fn arithmetic_and_its_flags_agree_with_rust() {
    type Case = (&'static [u8], fn(u64, u64) -> u64);
    let cases: [Case; 10] = [
        // cmp rdi, rsi; setl al
        (&[0x48, 0x39, 0xf7, 0x0f, 0x9c, 0xc0], |a, b| ((a as i64) < b as i64).into()),
        // cmp edi, esi; setbe al
        (&[0x39, 0xf7, 0x0f, 0x96, 0xc0], |a, b| (a as u32 <= b as u32).into()),
        // cmp di, si; setg al
        (&[0x66, 0x39, 0xf7, 0x0f, 0x9f, 0xc0], |a, b| (a as i16 > b as i16).into()),
        // add edi, esi; seto al
        (&[0x01, 0xf7, 0x0f, 0x90, 0xc0], |a, b| (a as i32).overflowing_add(b as i32).1.into()),
        // cmp rdi, rsi; sbb eax, eax
        (&[0x48, 0x39, 0xf7, 0x19, 0xc0], |a, b| if a < b { u32::MAX.into() } else { 0 }),
        // mov ecx, esi; sar edi, cl; movsxd rax, edi
        (&[0x89, 0xf1, 0xd3, 0xff, 0x48, 0x63, 0xc7], |a, b| (a as i32).wrapping_shr(b as u32) as u64),
        // mov ecx, esi; mov eax, edi; rol eax, cl
        (&[0x89, 0xf1, 0x89, 0xf8, 0xd3, 0xc0], |a, b| (a as u32).rotate_left(b as u32).into()),
        // mov eax, edi; cdq; mov ecx, 6; idiv ecx
        (&[0x89, 0xf8, 0x99, 0xb9, 6, 0, 0, 0, 0xf7, 0xf9], |a, _| ((a as i32 / 6) as u32).into()),
        // mov rax, rdi; mul rsi; mov rax, rdx
        (&[0x48, 0x89, 0xf8, 0x48, 0xf7, 0xe6, 0x48, 0x89, 0xd0], |a, b| {
            ((u128::from(a) * u128::from(b)) >> 64) as u64
        }),
        // mov rax, rdi; mov ecx, esi; mov ah, cl
        (&[0x48, 0x89, 0xf8, 0x89, 0xf1, 0x88, 0xcc], |a, b| a & !0xff00 | (b & 0xff) << 8),
    ];
    let mut random = fastrand::Rng::with_seed(1);
    let mut number = || [0, 1, 1 << 31, 1 << 63, u64::MAX, random.u64(..), random.u64(..) >> 40][random.usize(..7)];
    for (code, expected) in cases {
        for (a, b) in (0..100).map(|_| (number(), number())) {
            assert_eq!(run(&[code, &[0xc3]].concat(), &[a, b]).0, Ok(expected(a, b)), "{code:x?} of {a:#x} and {b:#x}");
        }
    }
}

#[test]
fn a_store_is_seen_by_the_code_and_not_by_the_target() {
    // mov rax, [rdi+8]; add [rdi], rax; mov rax, [rdi]; ret
    let (sum, target) = run(&[0x48, 0x8b, 0x47, 0x08, 0x48, 0x01, 0x07, 0x48, 0x8b, 0x07, 0xc3], &[DATA.0]);
    assert_eq!((sum, target.u64(DATA)), (Ok(42), Ok(7)));
}

#[test]
fn a_system_call_an_endless_loop_and_a_wild_read_are_faults() {
    assert!(matches!(run(&[0x0f, 0x05], &[]).0, Err(Fault::Instruction { mnemonic: Mnemonic::Syscall, .. })));
    assert_eq!(run(&[0xeb, 0xfe], &[]).0, Err(Fault::Endless));
    assert_eq!(run(&[0x48, 0x8b, 0x07], &[8]).0, Err(Fault::Unreadable(ReadError { address: Address(8) })));
}

#[test]
fn random_bytes_never_panic() {
    let mut random = fastrand::Rng::with_seed(2);
    let faults = (0..3000).filter(|_| {
        let code = Vec::from_iter((0..32).map(|_| random.u8(..)));
        let (image, target) = (Image::of_bytes(CODE, &code), FakeTarget::default());
        Interpreter::new(&image, &target)
            .call_with(Address(CODE), &[SPARE, SPARE, 9, 3], 50, |_, _| Ok(Hook::Enter))
            .is_err()
    });
    assert!(faults.count() > 2000);
}
