//! The types of fields, and the spelling of Java types.

use std::sync::Arc;

use tospace_heap::Encoding;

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
    pub fn all() -> impl Iterator<Item = Self> {
        BASICS.iter().map(|&(basic, ..)| basic)
    }

    /// As in Java source.
    pub fn name(self) -> &'static str {
        BASICS[self as usize].2
    }

    pub fn of_tag(tag: u8) -> Option<Self> {
        BASICS.get(usize::from(tag.checked_sub(4)?)).map(|&(basic, ..)| basic)
    }

    pub fn of_descriptor(descriptor: &str) -> Self {
        BASICS.iter().find(|&&(_, letter, _)| descriptor.starts_with(letter)).map_or(Self::Reference, |entry| entry.0)
    }

    /// In bytes, in a heap whose references have this encoding.
    pub fn size(self, references: &impl AsRef<Encoding>) -> u64 {
        self.primitive_size().unwrap_or(references.as_ref().width.into())
    }

    pub fn primitive_size(self) -> Option<u64> {
        match self {
            Self::Boolean | Self::Byte => Some(1),
            Self::Char | Self::Short => Some(2),
            Self::Float | Self::Int => Some(4),
            Self::Double | Self::Long => Some(8),
            Self::Reference => None,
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
        None => Basic::of_descriptor(element).name().into(),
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
}
