//! Descriptions of hand-built memory, for the designs and moments that the test VMs do not have.

use std::sync::Arc;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use tospace_heap::{Fate, HeapError, HeapScheme, HeapView, Moment, Observation, Role, Step, histogram, verify};
use tospace_job::Job;
use tospace_protocol::{FindingKind, Phase};
use tospace_symbols::Modules;
use tospace_target::{Address, FakeTarget, PageCache, Snapshot};

use crate::description::Description;
use crate::expression::{Compiler, Context, Formula, Macro, Program};
use crate::scheme::Scheme;

fn evaluate(text: &str) -> Result<u64, String> {
    let target = Arc::new(FakeTarget::default());
    target.map(Address(0x10000), 16);
    target.write_words(Address(0x10000), &[0xffff_fffe_0000_0180, 0x10000]);
    let modules = Modules::new(target.clone());
    let define = |name: &str, parameter: &str, body: &str| {
        (name.to_owned(), Macro { parameters: vec![parameter.into()], body: body.into(), line: 7 })
    };
    let macros = [define("twice", "x", "x + x"), define("forever", "x", "forever(x)")].into();
    let node = Compiler::new(Program::new(&modules, None), macros).compile(text, &[])?;
    Formula { node, line: 1 }
        .number(&mut Context::new(&mut PageCache::new(&*target), &[]))
        .map_err(|error| error.to_string())
}

#[test]
fn expressions_mean_what_the_manual_says() {
    let cases = [
        ("1 + 2 * 3 - 4 / 2", 5),
        ("6 & 1 == 0", 1),
        ("1 << 4 | 1 << 1 + 1", 20),
        ("10 - 3 - 2", 5),
        ("-1 < 0 && !0 && ~0 >> 63 == 1", 1),
        ("0 ? 1 : 0 ? 2 : 3", 3),
        ("1 << 64", 0),
        ("0b1_01 + 0o7 + 0X1F", 43),
        ("u8(0x10000) + u16(0x10000)", 0x200),
        ("i8(0x10000) + i32(0x10004)", -130),
        ("u32(u64(0x10008))", 0x180),
        ("u8(0x10002) && u64(0)", 0),
        ("align(17, 8) + align(16, 8)", 40),
        ("twice(1 + 2) * 2", 12),
    ];
    for (text, expected) in cases {
        assert_eq!(evaluate(text), Ok(expected as u64), "{text}");
    }
}

#[test]
fn faults_and_limits_are_named() {
    let bomb = format!("{}u8(0x10000){}", "twice(".repeat(18), ")".repeat(18));
    let cases = [
        ("1 / u8(0x10002)", "divides by zero"),
        ("u64(8)", "null pointer"),
        ("0x1_0000_0000_0000_0000", "not a number of 64 bits"),
        ("twice(1, 2)", "with 1 parameters"),
        ("twise(1)", "did you mean twice"),
        ("forever(1)", "in `forever` on line 7"),
        ("object", "no meaning here"),
        (&bomb, "more than 1000 steps"),
        (&"(".repeat(100_000), "nests more than"),
        (&"-".repeat(100_000), "nests more than"),
        (&"u8(0x10000) + ".repeat(100_000), "more than 1000 steps"),
    ];
    for (text, cause) in cases {
        let error = evaluate(text).unwrap_err();
        assert!(error.contains(cause), "{cause}: {error}");
    }
}

/// An expression in which loads stand for some constants, the same with constants alone, and its value.
fn arithmetic() -> impl Strategy<Value = (String, String, u64)> {
    let constant =
        any::<u64>().prop_map(|bits| bits >> (bits % 64)).prop_map(|it| (it.to_string(), it.to_string(), it));
    let leaf = prop_oneof![constant, Just(("u16(0x10000)".to_owned(), "0x180".to_owned(), 0x180))];
    leaf.prop_recursive(5, 32, 2, |inner| {
        (inner.clone(), 0..7usize, inner).prop_map(|(left, operator, right)| {
            let (a, b) = (left.2, right.2);
            let less = u64::from((a as i64) < b as i64);
            let values = [
                a.wrapping_add(b),
                a.wrapping_sub(b),
                a.wrapping_mul(b),
                a & b,
                a ^ b,
                less,
                u64::from(a != 0 || b != 0),
            ];
            let mark = ["+", "-", "*", "&", "^", "<", "||"][operator];
            (format!("({} {mark} {})", left.0, right.0), format!("({} {mark} {})", left.1, right.1), values[operator])
        })
    })
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn folding_changes_no_value((loading, constant, value) in arithmetic()) {
        prop_assert_eq!([evaluate(&loading), evaluate(&constant)], [Ok(value), Ok(value)]);
    }
}

const STATE: Address = Address(0x10000);
const CLASS: Address = Address(0x10800);
const YOUNG: Address = Address(0x20000);
const OLD: Address = Address(0x30000);

/// Objects start with a pointer to their class, which has a name, a size and a bitmap of slots, and then a forwarding
/// word. The nursery fills downwards, a copy may fail, and the barrier marks cards.
const CLASSES: &str = r#"
    format = 1
    name = "classes"
    define = { "state(n)" = "u64(0x10000 + 8 * n)", "class(n)" = "u64(type + 8 * n)" }
    collector = { analyzing = "state(0) == 1", reclaiming = "state(0) == 2", completed = "state(1)" }
    objects = { type = "u64(object)", size = "class(1)", forwarded = "u64(object + 8)", forwardee = "u64(object + 8)", born_whole = true }
    type = { name = "{text(class(0))}", elements = { offset = 16, when = "class(2) >> i & 1" } }
    remembered = { covers = "u8(0x10400 + (slot - 0x30000) / 16)" }
    space = [
        { name = "young", start = "state(2)", top = "state(3)", end = "state(2) + 0x1000", downward = true, condemned = true, keeps = true },
        { name = "old", generation = 1, start = "state(4)", top = "state(5)", end = "state(4) + 0x1000", copies = "state(6)" },
    ]
"#;

struct Classes {
    memory: Arc<FakeTarget>,
    scheme: Scheme,
}

impl Classes {
    /// The addresses of two young objects.
    const YOUNG: [Address; 2] = [Address(YOUNG.0 + 0xfc0), Address(YOUNG.0 + 0xfe0)];

    fn unstarted(description: &str) -> Self {
        let memory = Arc::new(FakeTarget::default());
        [STATE, YOUNG, OLD].into_iter().for_each(|start| memory.map(start, 0x1000));
        let modules = Modules::new(memory.clone());
        Self {
            memory,
            scheme: Scheme::new(Arc::new(Description::compile(description, &modules, None).unwrap()), modules),
        }
    }

    /// One old object, whose first word is a number that looks like a pointer, and two young ones.
    fn new(description: &str) -> Self {
        let this = Self::unstarted(description);
        this.memory.write_words(STATE, &[0, 5, YOUNG.0, Self::YOUNG[0].0, OLD.0, OLD.0 + 32, OLD.0 + 32]);
        this.memory.write_words(CLASS, &[CLASS.0 + 24, 32, 0b10, u64::from_le_bytes(*b"Point\0\0\0")]);
        this.memory.write_words(OLD, &[CLASS.0, 0, YOUNG.0 + 1, Self::YOUNG[0].0]);
        this.memory.write_words(Self::YOUNG[0], &[CLASS.0, 0, 0, 0, CLASS.0, 0, 0, 0]);
        this
    }

    fn observe(&mut self) -> Observation {
        self.scheme.observe(&Moment { hit: None, threads: &[] }).unwrap()
    }

    fn view(&mut self) -> Arc<dyn HeapView> {
        self.observe();
        self.scheme.view(&Snapshot::new(self.memory.clone(), Vec::new())).unwrap()
    }

    fn points(&mut self) -> i64 {
        let counted = histogram(&*self.view(), &Job::default()).unwrap();
        assert_eq!(
            (&*counted.types[0].type_name, counted.types.len(), counted.completeness.is_complete()),
            ("Point", 1, true)
        );
        counted.types[0].count
    }
}

#[test]
fn a_vm_with_no_heap_yet_is_starting() {
    let mut vm = Classes::unstarted(CLASSES);
    assert_eq!(vm.observe().phase, Phase::Starting);
    assert_eq!(vm.view().spaces(), []);
}

#[test]
fn classes_give_names_sizes_and_slots_and_cards_cover_slots() {
    let mut vm = Classes::new(CLASSES);
    assert_eq!(vm.points(), 3);
    let findings = verify(&*vm.view(), &Job::default()).unwrap().findings;
    let found: Vec<_> = findings.iter().map(|it| (it.kind, it.holder, it.field.as_deref())).collect();
    assert_eq!(found, [(FindingKind::MissingBarrier, Some(OLD), Some("[1]"))]);
    vm.memory.write(STATE + 0x401, &[1]);
    assert_eq!(verify(&*vm.view(), &Job::default()).unwrap().findings, []);
}

#[test]
fn a_copy_that_failed_forwards_to_itself_and_stays() {
    let mut vm = Classes::new(CLASSES);
    let [failed, moved] = Classes::YOUNG;
    vm.memory.write_words(STATE, &[1]);
    vm.memory.write_words(OLD + 32, &[CLASS.0]);
    vm.memory.write_words(STATE + 40, &[OLD.0 + 64]);
    vm.memory.write_words(failed + 8, &[failed.0]);
    vm.memory.write_words(moved + 8, &[OLD.0 + 32]);
    assert_eq!(vm.points(), 3);
    assert_eq!(vm.scheme.fates(&[failed, moved]).unwrap(), [Fate::Stays, Fate::Moved(OLD + 32)]);
    vm.memory.write_words(STATE, &[2]);
    assert_eq!(vm.view().spaces()[0].role, Role::Settled);
}

#[test]
fn a_marked_object_stays() {
    let mut vm = Classes::new(&CLASSES.replace("born_whole", "stays = 'u8(object + 16)', born_whole"));
    vm.memory.write_words(STATE, &[1]);
    vm.memory.write(Classes::YOUNG[1] + 16, &[1]);
    vm.observe();
    assert_eq!(vm.scheme.fates(&Classes::YOUNG).unwrap(), [Fate::Undecided, Fate::Stays]);
}

#[test]
fn every_way_past_the_reclaim_stop_unseen_is_a_miss() {
    // A phase and a count, then another, and whether a verdict lies between them.
    let cases = [
        ([0, 5], [0, 5], false),
        ([0, 5], [1, 5], false),
        ([2, 5], [2, 6], false),
        ([2, 5], [0, 6], false),
        ([2, 6], [0, 6], false),
        ([2, 5], [1, 6], false),
        ([0, 5], [2, 5], true),
        ([0, 5], [0, 6], true),
        ([0, 5], [1, 6], true),
        ([1, 5], [2, 5], true),
        ([1, 5], [1, 6], true),
        ([2, 5], [0, 8], true),
    ];
    for (first, second, expected) in cases {
        let mut vm = Classes::new(CLASSES);
        vm.memory.write_words(STATE, &first);
        vm.observe();
        vm.memory.write_words(STATE, &second);
        let missed = matches!(vm.observe().steps.first(), Some(Step::Missed(..)));
        assert_eq!(missed, expected, "{first:?} to {second:?}");
    }
}

#[test]
fn spaces_that_overlap_or_never_end_are_refused() {
    let circle = "first = 0x10100, next = 'u64(item)', name = \"old\"";
    for (description, cause) in [(CLASSES.into(), "overlap"), (CLASSES.replace("name = \"old\"", circle), "has no end")]
    {
        let mut vm = Classes::new(&description);
        vm.memory.write_words(STATE + 32, &[YOUNG.0 + 0x800, YOUNG.0 + 0x800]);
        vm.memory.write_words(STATE + 0x100, &[STATE.0 + 0x108, STATE.0 + 0x110, STATE.0 + 0x108]);
        vm.observe();
        assert!(
            matches!(vm.scheme.view(&Snapshot::new(vm.memory.clone(), Vec::new())), Err(HeapError::Damaged { what, .. }) if what.contains(cause)),
            "{cause}"
        );
    }
}
