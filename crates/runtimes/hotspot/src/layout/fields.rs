//! The fields that a class declares, and the spelling of Java types.

use std::sync::Arc;

use super::Layout;
use crate::vm::stream::Stream;
use crate::vm::uint_in;

const STATIC: u32 = 0x8;

/// What a field or an array element holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Basic {
    Boolean,
    Char,
    Float,
    Double,
    Byte,
    Short,
    Int,
    Long,
    Reference,
}

/// In the order of the JVM's own tags, which start at 4.
const BASICS: [(Basic, char, &str); 9] = [
    (Basic::Boolean, 'Z', "boolean"),
    (Basic::Char, 'C', "char"),
    (Basic::Float, 'F', "float"),
    (Basic::Double, 'D', "double"),
    (Basic::Byte, 'B', "byte"),
    (Basic::Short, 'S', "short"),
    (Basic::Int, 'I', "int"),
    (Basic::Long, 'J', "long"),
    (Basic::Reference, 'L', "java.lang.Object"),
];

impl Basic {
    pub fn of_tag(tag: u8) -> Option<Self> {
        BASICS.get(usize::from(tag.checked_sub(4)?)).map(|&(basic, ..)| basic)
    }

    pub fn of_descriptor(descriptor: &str) -> Self {
        BASICS.iter().find(|&&(_, letter, _)| descriptor.starts_with(letter)).map_or(Self::Reference, |entry| entry.0)
    }

    pub fn size(self, layout: &Layout) -> u64 {
        match self {
            Self::Boolean | Self::Byte => 1,
            Self::Char | Self::Short => 2,
            Self::Float | Self::Int => 4,
            Self::Double | Self::Long => 8,
            Self::Reference => layout.pointers.width.into(),
        }
    }
}

/// A class's name as in Java source, from the JVM's spelling: `java/lang/String` or `[J`.
pub fn java_name(internal: &str) -> String {
    if internal.starts_with('[') { descriptor_name(internal) } else { class_name(internal) }
}

pub fn descriptor_name(descriptor: &str) -> String {
    let element = descriptor.trim_start_matches('[');
    let name = match element.strip_prefix('L') {
        Some(class) => class_name(class.trim_end_matches(';')),
        None => BASICS[Basic::of_descriptor(element) as usize].2.into(),
    };
    name + &"[]".repeat(descriptor.len() - element.len())
}

fn class_name(internal: &str) -> String {
    let name = internal.replace('/', ".");
    match name.rsplit_once("+0x") {
        // A hidden class, as `Class.getName` gives it.
        Some((host, id)) if id.bytes().all(|digit| digit.is_ascii_hexdigit()) => format!("{host}/0x{id}"),
        _ => name,
    }
}

#[derive(Clone, Debug)]
pub struct Declared {
    pub name: Arc<str>,
    pub type_name: Arc<str>,
    pub basic: Basic,
    /// In an instance or, for a static, in the class's `java.lang.Class`.
    pub offset: u64,
    /// True if the JVM added it, and Java code cannot see it.
    pub is_injected: bool,
}

/// A field whose name and descriptor are still indices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record {
    pub name: u32,
    pub descriptor: u32,
    pub offset: u64,
    pub is_static: bool,
    pub is_injected: bool,
}

/// Up to JDK 20: six 16-bit numbers for each field, and after them all one more for each field of a generic type.
pub fn parse_table(mut bytes: &[u8]) -> Vec<Record> {
    const INJECTED: u32 = 0x400;
    const GENERIC: u32 = 0x800;
    let mut records = Vec::new();
    while let Some((row, rest)) = bytes.split_at_checked(12) {
        let [flags, name, descriptor] = [0, 2, 4].map(|offset| uint_in(row, offset, 2) as u32);
        let (is_static, is_injected) = (flags & STATIC != 0, flags & INJECTED != 0);
        records.push(Record { name, descriptor, offset: uint_in(row, 8, 4) >> 2, is_static, is_injected });
        bytes = if flags & GENERIC == 0 { rest } else { &rest[..rest.len().saturating_sub(2)] };
    }
    records
}

/// Since JDK 21: two counts, and then five numbers for each field and one more for each optional flag that is set.
pub fn parse_stream(bytes: &[u8]) -> Option<Vec<Record>> {
    const INJECTED: u32 = 0b00010;
    const OPTIONAL: u32 = 0b10101;
    let mut stream = Stream::new(bytes, 1);
    let mut next = || stream.unsigned();
    let count = next()?.checked_add(next()?)?;
    let record = |_| {
        let (name, descriptor, offset, access, flags) = (next()?, next()?, next()?.into(), next()?, next()?);
        (0..(flags & OPTIONAL).count_ones()).try_for_each(|_| next().map(drop))?;
        Some(Record { name, descriptor, offset, is_static: access & STATIC != 0, is_injected: flags & INJECTED != 0 })
    };
    (0..count).map(record).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn types_are_spelled_as_in_source() {
        for (internal, source) in [
            ("java/lang/String", "java.lang.String"),
            ("Shop$Order", "Shop$Order"),
            ("J", "J"),
            ("[J", "long[]"),
            ("[[Ljava/util/Map$Entry;", "java.util.Map$Entry[][]"),
            ("a/B$$Lambda+0x00007f12", "a.B$$Lambda/0x00007f12"),
        ] {
            assert_eq!(java_name(internal), source);
        }
    }

    #[test]
    fn a_stream_has_long_numbers_and_optional_ones() {
        #[rustfmt::skip]
        let bytes = [
            2, 2,                      // one field of the source, one injected
            201, 3, 8, 13, 9, 5, 77,   // name 328, descriptor 7, offset 12, static, generic and its signature
            4, 5, 17, 1, 3,            // name 3, descriptor 4, offset 16, injected
        ];
        let first = Record { name: 328, descriptor: 7, offset: 12, is_static: true, is_injected: false };
        let second = Record { name: 3, descriptor: 4, offset: 16, is_static: false, is_injected: true };
        assert_eq!(parse_stream(&bytes), Some(vec![first, second]));
        assert!((0..bytes.len()).all(|length| parse_stream(&bytes[..length]).is_none()));
    }

    #[test]
    fn any_bytes_parse_or_are_refused() {
        let mut random = fastrand::Rng::with_seed(1);
        for length in 0..500 {
            let bytes: Vec<u8> = std::iter::repeat_with(|| random.u8(..)).take(length).collect();
            assert!(parse_table(&bytes).len() <= length / 12);
            assert!(parse_stream(&bytes).is_none_or(|records| records.len() <= length / 5));
        }
    }
}
