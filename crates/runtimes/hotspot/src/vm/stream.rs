//! The JVM's variable-length numbers, in which it keeps fields, lines, scopes and maps of frames.

/// A cursor over encoded bytes. It gives `None` past their end.
pub struct Stream<'a> {
    bytes: std::slice::Iter<'a, u8>,
    bias: u8,
}

impl<'a> Stream<'a> {
    /// `bias` is what the release adds to every byte of a number, so that none is zero.
    pub fn new(bytes: &'a [u8], bias: u8) -> Self {
        Self { bytes: bytes.iter(), bias }
    }

    pub fn byte(&mut self) -> Option<u8> {
        self.bytes.next().copied()
    }

    pub fn unsigned(&mut self) -> Option<u32> {
        let mut number = 0u32;
        for place in 0..5 {
            let byte = self.byte()?;
            number = number.wrapping_add(u32::from(byte.checked_sub(self.bias)?) << (6 * place));
            if byte < 192 {
                break;
            }
        }
        Some(number)
    }

    /// The lowest bit is the sign.
    pub fn signed(&mut self) -> Option<i32> {
        self.unsigned().map(|bits| (bits >> 1) as i32 ^ -((bits & 1) as i32))
    }
}
