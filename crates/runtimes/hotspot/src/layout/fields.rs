//! The fields that a class declares.

pub use tospace_java::{Basic, Declared, descriptor_name, java_name};

use crate::vm::stream::Stream;
use crate::vm::uint_in;

const STATIC: u32 = 0x8;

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
