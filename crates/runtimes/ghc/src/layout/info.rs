//! Info tables. A closure's header, or a frame's return address, points to code, and the table lies just before that.

use tospace_heap::TypeId;
use tospace_target::{Address, Memory};

use super::rts::{TREC_CHUNK_ENTRIES, WORD, Way, number, stack, tso};

/// The bytes of a closure that tell its size and which of its words are pointers.
pub const HEAD: usize = 40;
const TABLE: u64 = 16;
/// The compiler refuses a closure that is larger than a megablock.
const MOST_WORDS: u64 = 1 << 17;

/// Closure types that are laid out alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Constructor,
    Function,
    Thunk,
    Selector,
    StaticFunction,
    StaticThunk,
    /// A CAF that has been entered.
    StaticIndirection,
    /// What is left of a thunk that is evaluated or under evaluation, or of another closure that was overwritten.
    Indirection,
    Bco,
    Ap,
    Pap,
    ApStack,
    /// One of the runtime's own objects whose table gives its pointers and other words, as a constructor's does.
    Primitive,
    Weak,
    Bytes,
    Array,
    SmallArray,
    Tso,
    Stack,
    TrecChunk,
    /// A closure that a thread has locked, and whose own header is in that thread's hands.
    Whitehole,
    SmallFrame,
    BigFrame,
    FunctionFrame,
    BcoFrame,
}

/// Closure types that are told apart within a kind.
pub mod closure_type {
    pub const CONSTR_NOCAF: u8 = 7;
    pub const BLOCKING_QUEUE: u8 = 37;
    pub const MVAR_CLEAN: u8 = 39;
    pub const MVAR_DIRTY: u8 = 40;
    pub const TVAR: u8 = 41;
    pub const MUT_ARR_PTRS_CLEAN: u8 = 43;
    pub const MUT_VAR_CLEAN: u8 = 47;
    pub const MUT_VAR_DIRTY: u8 = 48;
    pub const PRIM: u8 = 50;
    pub const SMALL_MUT_ARR_PTRS_CLEAN: u8 = 59;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Info {
    /// Of the code.
    pub address: Address,
    pub kind: Kind,
    pub closure_type: u8,
    /// Two counts, or a frame's bitmap.
    pub layout: u64,
    /// The static closure that holds what the code refers to.
    pub srt: Option<Address>,
    pub type_id: TypeId,
}

impl Info {
    /// `None` if the bytes before `address` are no info table. It has no type yet.
    pub fn read(memory: &dyn Memory, address: Address) -> Option<Self> {
        use Kind::*;
        let mut table = [0; TABLE as usize];
        memory.read(address - TABLE, &mut table).ok()?;
        let (layout, closure_type) = (number::<8>(&table, 0), u8::try_from(number::<4>(&table, 8)).ok()?);
        let (kind, generic) = match closure_type {
            1..=7 => (Constructor, 1),
            8..=13 => (Function, 8),
            15..=20 => (Thunk, 15),
            other => (kind_of(other)?, other),
        };
        // The five types that follow a generic one each stand for one layout.
        let counts = (layout & 0xffff_ffff, layout >> 32);
        let fixed = usize::from(closure_type - generic).checked_sub(1);
        let fixed = fixed.and_then(|index| [(1, 0), (0, 1), (2, 0), (1, 1), (0, 2)].get(index).copied());
        let is_frame = matches!(kind, SmallFrame | BigFrame | FunctionFrame | BcoFrame);
        let is_sound = fixed.map_or(is_frame || counts.0 + counts.1 < MOST_WORDS, |fixed| fixed == counts);
        let has_srt = is_frame || matches!(kind, Function | Thunk | StaticFunction | StaticThunk);
        let offset = number::<4>(&table, 12) as i32;
        let srt = (has_srt && offset != 0).then(|| address.offset(offset.into()));
        is_sound.then_some(Self { address, kind, closure_type, layout, srt, type_id: TypeId(0) })
    }

    /// Where a constructor's `package:Module.Name` is.
    pub fn description(&self, memory: &dyn Memory) -> Option<Address> {
        relative(memory, self.address, TABLE + WORD)
    }

    pub fn pointers(&self) -> u64 {
        self.layout & 0xffff_ffff
    }

    pub fn non_pointers(&self) -> u64 {
        self.layout >> 32
    }

    /// Where the payload starts, if the table counts its pointers and other words. A thunk has a word for its result.
    pub fn payload(&self) -> Option<u64> {
        match self.kind {
            Kind::Constructor | Kind::Function | Kind::StaticFunction | Kind::Primitive => Some(WORD),
            Kind::Thunk => Some(2 * WORD),
            _ => None,
        }
    }

    pub fn is_frame(&self) -> bool {
        matches!(self.kind, Kind::SmallFrame | Kind::BigFrame | Kind::FunctionFrame | Kind::BcoFrame)
    }

    pub fn is_static(&self) -> bool {
        matches!(self.kind, Kind::StaticFunction | Kind::StaticThunk | Kind::StaticIndirection)
    }

    /// Whether it was written over a closure that may have been larger, whose other words are then slop.
    /// `MSG_NULL` is the one primitive of a single pointer.
    pub fn overwrites(&self) -> bool {
        self.kind == Kind::Indirection || self.closure_type == closure_type::PRIM && self.layout == 1
    }

    /// Whether the program can shorten it in place.
    pub fn shrinks(&self) -> bool {
        matches!(self.kind, Kind::Bytes | Kind::SmallArray)
    }

    /// The bytes of a closure that starts with `head`. `None` for a frame, or for a size that no closure has.
    #[inline]
    pub fn size(&self, head: &[u8], way: &Way) -> Option<u64> {
        let (header, words) = match self.kind {
            Kind::Constructor | Kind::Function | Kind::StaticFunction | Kind::Primitive | Kind::Weak => {
                (WORD, self.pointers() + self.non_pointers())
            }
            Kind::Thunk => (2 * WORD, self.pointers() + self.non_pointers()),
            Kind::Selector => (3 * WORD, 0),
            Kind::StaticThunk | Kind::StaticIndirection | Kind::Indirection => (2 * WORD, 0),
            Kind::Bco => (0, Some(number::<4>(head, 36)).filter(|&words| words >= 6)?),
            Kind::Pap => (3 * WORD, number::<4>(head, 12)),
            Kind::Ap => (4 * WORD, number::<4>(head, 20)),
            Kind::ApStack => (4 * WORD, number::<8>(head, 16)),
            Kind::Bytes => (2 * WORD, number::<8>(head, 8).div_ceil(WORD)),
            // A table of cards follows the elements.
            Kind::Array => (3 * WORD, Some(number::<8>(head, 16)).filter(|&words| words >= number::<8>(head, 8))?),
            Kind::SmallArray => (2 * WORD, number::<8>(head, 8)),
            Kind::Tso => (tso::SIZE, 0),
            Kind::Stack => (stack::HEADER, number::<4>(head, stack::WORDS)),
            Kind::TrecChunk => (3 * WORD + TREC_CHUNK_ENTRIES * way.trec_entry_size, 0),
            Kind::Whitehole | Kind::SmallFrame | Kind::BigFrame | Kind::FunctionFrame | Kind::BcoFrame => return None,
        };
        (words >> 45 == 0).then(|| header + words * WORD)
    }
}

fn kind_of(closure_type: u8) -> Option<Kind> {
    use Kind::*;
    Some(match closure_type {
        14 => StaticFunction,
        21 => StaticThunk,
        22 => Selector,
        23 => Bco,
        24 => Ap,
        25 => Pap,
        26 => ApStack,
        27 | 38 => Indirection,
        28 => StaticIndirection,
        29 => BcoFrame,
        30 | 33..=36 | 55..=57 => SmallFrame,
        31 => BigFrame,
        32 => FunctionFrame,
        37 | 39..=41 | 47 | 48 | 50 | 51 | 63 => Primitive,
        42 => Bytes,
        43..=46 => Array,
        49 => Weak,
        52 => Tso,
        53 => Stack,
        54 => TrecChunk,
        58 => Whitehole,
        59..=62 => SmallArray,
        _ => return None,
    })
}

/// Where the 32-bit offset that lies `before` bytes before some code leads. It counts from the code.
fn relative(memory: &dyn Memory, code: Address, before: u64) -> Option<Address> {
    Some(code.offset((memory.u32(code - before).ok()? as i32).into()))
}

/// Which words of a frame, or which arguments of a function, are pointers: those whose bit is clear.
#[derive(Clone, Copy)]
pub enum Bitmap {
    /// The count is in the low six bits.
    Small(u64),
    /// The address of a count, which the bits follow.
    Large(Address),
}

impl Bitmap {
    pub fn of_frame(info: &Info) -> Self {
        match info.kind {
            Kind::BigFrame => Self::Large(info.address.offset((info.layout as i32).into())),
            _ => Self::Small(info.layout),
        }
    }

    /// The common patterns of arguments have numbers, and their bitmaps are in the table at `common`.
    pub fn of_arguments(memory: &dyn Memory, function: &Info, common: Address) -> Option<Self> {
        const GENERIC: u32 = 0;
        const GENERIC_BIG: u32 = 1;
        const LAST_COMMON: u32 = 28;
        match memory.u32(function.address - (TABLE + WORD)).ok()? {
            GENERIC => memory.u64(function.address - (TABLE + 2 * WORD)).ok().map(Self::Small),
            GENERIC_BIG => relative(memory, function.address, TABLE + 2 * WORD).map(Self::Large),
            pattern @ ..=LAST_COMMON => memory.u64(common + u64::from(pattern) * WORD).ok().map(Self::Small),
            _ => None,
        }
    }

    /// Shows `each` the index of every pointer among the first `most` words, and gives the bitmap's own count of words.
    pub fn pointers(self, memory: &dyn Memory, most: u64, each: impl FnMut(u64)) -> Option<u64> {
        match self {
            Self::Small(bits) => {
                (0..most.min(bits & 63)).filter(|index| bits >> (6 + index) & 1 == 0).for_each(each);
                Some(bits & 63)
            }
            Self::Large(address) => {
                let count = memory.u64(address).ok().filter(|&count| count < MOST_WORDS)?;
                let bits = memory.bytes(address + WORD, count.div_ceil(8) as usize).ok()?;
                (0..most.min(count)).filter(|index| bits[*index as usize / 8] >> (index % 8) & 1 == 0).for_each(each);
                Some(count)
            }
        }
    }
}
