//! The numbers of the HPROF format, for its reader and its writer.

use crate::Basic;

/// Top-level records.
pub mod tag {
    pub const UTF8: u8 = 0x01;
    pub const LOAD_CLASS: u8 = 0x02;
    pub const FRAME: u8 = 0x04;
    pub const TRACE: u8 = 0x05;
    pub const HEAP_DUMP: u8 = 0x0c;
    pub const HEAP_DUMP_SEGMENT: u8 = 0x1c;
    pub const HEAP_DUMP_END: u8 = 0x2c;
}

/// Records within a heap dump segment.
pub mod dump {
    pub const ROOT_JNI_GLOBAL: u8 = 0x01;
    pub const ROOT_JNI_LOCAL: u8 = 0x02;
    pub const ROOT_JAVA_FRAME: u8 = 0x03;
    pub const ROOT_NATIVE_STACK: u8 = 0x04;
    pub const ROOT_STICKY_CLASS: u8 = 0x05;
    pub const ROOT_THREAD_BLOCK: u8 = 0x06;
    pub const ROOT_MONITOR_USED: u8 = 0x07;
    pub const ROOT_THREAD_OBJECT: u8 = 0x08;
    pub const CLASS: u8 = 0x20;
    pub const INSTANCE: u8 = 0x21;
    pub const OBJECT_ARRAY: u8 = 0x22;
    pub const PRIMITIVE_ARRAY: u8 = 0x23;
    pub const ROOT_UNKNOWN: u8 = 0xff;
}

/// The type tag of a reference. Those of primitives are the JVM's own.
const REFERENCE: u8 = 2;

pub fn type_tag(basic: Basic) -> u8 {
    if basic == Basic::Reference { REFERENCE } else { basic as u8 + 4 }
}

pub fn basic_of(type_tag: u8) -> Option<Basic> {
    if type_tag == REFERENCE { Some(Basic::Reference) } else { Basic::of_tag(type_tag) }
}
