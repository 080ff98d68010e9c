//! Which locals of an interpreted frame hold references.
//!
//! The collector updates a local only where every path has stored a reference in it. Any other may hold a stale address,
//! such as the last value of a loop's variable, and must not be taken for a root.

use std::ops::Range;

use rustc_hash::FxHashMap;

/// Bounds the work on one method: instructions visited, times locals.
const MOST_WORK: usize = 1 << 26;

pub struct Handler {
    pub covers: Range<usize>,
    pub start: usize,
}

/// For each instruction that can be reached, whether each local holds a reference before it.
pub struct Locals(FxHashMap<usize, Vec<bool>>);

#[derive(Default)]
struct Instruction {
    /// The index of each instruction that can follow.
    next: Vec<usize>,
    /// The locals that it writes, and whether with a reference.
    store: Option<(Range<usize>, bool)>,
}

impl Locals {
    /// The locals in which a method receives references.
    pub fn arguments(descriptor: &str, is_static: bool) -> Vec<usize> {
        let (mut references, mut local) = if is_static { (Vec::new(), 0) } else { (vec![0], 1) };
        let mut letters = descriptor.chars().skip(1);
        while let Some(first) = letters.next().filter(|&letter| letter != ')') {
            let element = if first == '[' { letters.find(|&letter| letter != '[') } else { Some(first) };
            if element == Some('L') {
                letters.find(|&letter| letter == ';');
            }
            references.extend(matches!(first, '[' | 'L').then_some(local));
            local += if matches!(first, 'J' | 'D') { 2 } else { 1 };
        }
        references
    }

    /// `None` for code that cannot be decoded, or that has subroutines or breakpoints.
    pub fn of(code: &[u8], handlers: &[Handler], count: usize, arguments: &[usize]) -> Option<Self> {
        let entry: Vec<_> = (0..count).map(|local| arguments.contains(&local)).collect();
        let (mut states, mut pending, mut work) = (FxHashMap::from_iter([(0, entry)]), vec![0], 0);
        while let Some(at) = pending.pop() {
            work += count + handlers.len() + 1;
            let Instruction { next, store } = decode(code, at).filter(|_| work < MOST_WORK)?;
            let before = states[&at].clone();
            let mut after = before.clone();
            if let Some((locals, is_reference)) = store {
                after.get_mut(locals)?.fill(is_reference);
            }
            let catchers = handlers.iter().filter(|handler| handler.covers.contains(&at));
            for (to, state) in next.into_iter().map(|to| (to, &after)).chain(catchers.map(|it| (it.start, &before))) {
                let known = states.get(&to);
                let met: Vec<_> = state.iter().zip(known.unwrap_or(state)).map(|(one, other)| one & other).collect();
                if known != Some(&met) {
                    states.insert(to, met);
                    pending.push(to);
                }
            }
        }
        Some(Self(states))
    }

    pub fn references_at(&self, index: usize) -> Option<Vec<usize>> {
        Some(self.0.get(&index)?.iter().enumerate().filter(|(_, holds)| **holds).map(|(local, _)| local).collect())
    }
}

/// Opcodes are those of the JVM specification up to 201. Those from 203 are the faster forms that the JVM rewrites them
/// to. One that fuses two instructions leaves the second in place, so it is taken for the first.
fn decode(code: &[u8], at: usize) -> Option<Instruction> {
    let short = |place: usize| Some(u16::from_be_bytes(*code.get(place..)?.first_chunk()?));
    let int = |place: usize| Some(i32::from_be_bytes(*code.get(place..)?.first_chunk()?));
    let jump = |distance: i32| at.checked_add_signed(distance as isize);
    let near = || jump(i32::from(short(at + 1)? as i16));
    let going = |next: Vec<usize>| Some(Instruction { next, store: None });
    // The kinds, in the order of their opcodes, are int, long, float, double and reference.
    let storing = |kind: u8, local: usize, length: usize| {
        let width = if matches!(kind, 1 | 3) { 2 } else { 1 };
        Some(Instruction { next: vec![at + length], store: Some((local..local + width, kind == 4)) })
    };
    let table = (at + 4) & !3;
    let switching = |first: usize, count: i64, stride: usize| {
        let cases = (0..usize::try_from(count).ok()?).map(|case| first + case * stride);
        going(cases.chain([table]).map(|place| jump(int(place)?)).collect::<Option<_>>()?)
    };
    let length = match *code.get(at)? {
        opcode @ 54..=58 => return storing(opcode - 54, (*code.get(at + 1)?).into(), 2),
        opcode @ 59..=78 => return storing((opcode - 59) / 4, usize::from(opcode - 59) % 4, 1),
        153..=166 | 198 | 199 => return going(vec![at + 3, near()?]),
        167 => return going(vec![near()?]),
        200 => return going(vec![jump(int(at + 1)?)?]),
        170 => return switching(table + 12, i64::from(int(table + 8)?) - i64::from(int(table + 4)?) + 1, 4),
        171 | 228 | 229 => return switching(table + 12, int(table + 4)?.into(), 8),
        172..=177 | 191 | 232 => return going(Vec::new()),
        168 | 169 | 201 | 202 | 238.. => return None,
        196 => match *code.get(at + 1)? {
            opcode @ 54..=58 => return storing(opcode - 54, short(at + 2)?.into(), 4),
            21..=25 => 4,
            132 => 6,
            _ => return None,
        },
        16 | 18 | 21..=25 | 188 | 224..=226 | 230 | 237 => 2,
        17 | 19 | 20 | 132 | 178..=184 | 187 | 189 | 192 | 193 | 203..=219 | 227 | 231 | 233..=235 => 3,
        197 => 4,
        185 | 186 => 5,
        _ => 1,
    };
    going(vec![at + length])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arguments_take_one_local_each_and_wide_numbers_two() {
        assert_eq!(Locals::arguments("(JLjava/lang/Long;[[DI[La/J;)V", false), [0, 3, 4, 6]);
        assert_eq!(Locals::arguments("(D[I)La;", true), [2]);
    }

    #[test]
    fn a_loops_variable_is_no_reference_after_the_loop_nor_in_a_handler() {
        #[rustfmt::skip]
        let code = [
            42, 76,         //  0: aload_0, astore_1
            3, 153, 0, 9,   //  2: iconst_0, ifeq 12
            42, 77, 0,      //  6: aload_0, astore_2, nop
            167, 255, 249,  //  9: goto 2
            9, 63, 177,     // 12: lconst_0, lstore_0, return
            191,            // 15: athrow
        ];
        let locals = Locals::of(&code, &[Handler { covers: 6..9, start: 15 }], 3, &[0]).unwrap();
        let expected: [(usize, &[usize]); 5] = [(0, &[0]), (8, &[0, 1, 2]), (12, &[0, 1]), (14, &[]), (15, &[0, 1])];
        expected.into_iter().for_each(|(at, expected)| assert_eq!(locals.references_at(at).unwrap(), expected));
        assert_eq!(locals.references_at(4), None);
    }

    #[test]
    fn any_bytes_are_analysed_or_refused() {
        let mut random = fastrand::Rng::with_seed(1);
        for length in 0..2000 {
            let code: Vec<u8> = std::iter::repeat_with(|| random.u8(..)).take(length % 40).collect();
            assert!(Locals::of(&code, &[], 4, &[1]).is_none_or(|locals| locals.0.keys().all(|&at| at < code.len())));
        }
    }
}
