//! The records within a heap dump segment. Numbers are big-endian, and an id has 4 or 8 bytes.

use tospace_java::Basic;
use tospace_java::hprof::{basic_of, dump};

/// The bytes that are yet to be read. Each method gives `None` if they run out, or make no sense.
#[derive(Clone, Copy)]
pub struct Cursor<'a> {
    pub bytes: &'a [u8],
    pub id_size: usize,
}

#[derive(Clone, Copy)]
pub struct ObjectRecord<'a> {
    pub id: u64,
    pub of: Of,
    /// An instance's fields, its class's own first, or an array's elements.
    pub data: &'a [u8],
    /// An array's elements; 0 for an instance.
    pub length: u64,
}

#[derive(Clone, Copy)]
pub enum Of {
    /// With the id of its class.
    Instance(u64),
    ObjectArray(u64),
    PrimitiveArray(Basic),
}

pub struct ClassRecord {
    pub id: u64,
    pub superclass: u64,
    pub loader: u64,
    pub signers: u64,
    pub protection_domain: u64,
    /// The objects in its constant pool, which only the HPROF agent wrote.
    pub constants: Vec<u64>,
    /// The id of each name, the type and the bits.
    pub statics: Vec<(u64, Basic, u64)>,
    pub fields: Vec<(u64, Basic)>,
}

#[derive(Clone, Copy)]
pub struct RootRecord {
    pub tag: u8,
    pub id: u64,
    /// The serial number of its thread.
    pub thread: Option<u32>,
    /// The index of its frame or, for a thread's own object, the serial number of its stack trace.
    pub place: Option<u32>,
}

/// A big-endian number of up to 8 bytes.
#[inline]
pub fn uint(bytes: &[u8]) -> u64 {
    match *bytes {
        [a, b, c, d, e, f, g, h] => u64::from_be_bytes([a, b, c, d, e, f, g, h]),
        _ => bytes.iter().fold(0, |number, &byte| number << 8 | u64::from(byte)),
    }
}

/// The bytes of a value in the file.
#[inline]
pub fn width(basic: Basic, id_size: usize) -> usize {
    basic.primitive_size().map_or(id_size, |size| size as usize)
}

impl<'a> Cursor<'a> {
    #[inline(always)]
    pub fn take(&mut self, length: usize) -> Option<&'a [u8]> {
        self.bytes.split_off(..length)
    }

    #[inline(always)]
    fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (first, rest) = self.bytes.split_first_chunk()?;
        self.bytes = rest;
        Some(*first)
    }

    #[inline(always)]
    pub fn u1(&mut self) -> Option<u8> {
        self.array().map(u8::from_be_bytes)
    }

    fn u2(&mut self) -> Option<u16> {
        self.array().map(u16::from_be_bytes)
    }

    #[inline(always)]
    pub fn u4(&mut self) -> Option<u32> {
        self.array().map(u32::from_be_bytes)
    }

    #[inline(always)]
    pub fn id(&mut self) -> Option<u64> {
        if self.id_size == 8 { self.array().map(u64::from_be_bytes) } else { self.u4().map(u64::from) }
    }

    fn basic(&mut self) -> Option<Basic> {
        self.u1().and_then(basic_of)
    }

    fn value(&mut self) -> Option<(Basic, u64)> {
        let basic = self.basic()?;
        Some((basic, uint(self.take(width(basic, self.id_size))?)))
    }

    /// The next record, if it is an instance or an array. If not, the cursor stays where it is.
    #[inline(always)]
    pub fn object(&mut self) -> Option<ObjectRecord<'a>> {
        let mut next = *self;
        let (tag, id, _trace) = (next.u1()?, next.id()?, next.u4()?);
        let (of, length, bytes) = match tag {
            dump::INSTANCE => (Of::Instance(next.id()?), 0, next.u4()? as usize),
            dump::OBJECT_ARRAY => {
                let length = next.u4()? as usize;
                (Of::ObjectArray(next.id()?), length, length * self.id_size)
            }
            dump::PRIMITIVE_ARRAY => {
                let (length, tag) = (next.u4()? as usize, next.u1()?);
                // The low bits of the tag are the logarithm of the size.
                let element = Basic::of_tag(tag).filter(|&basic| basic != Basic::Reference)?;
                (Of::PrimitiveArray(element), length, length << (tag & 3))
            }
            _ => return None,
        };
        let data = next.take(bytes)?;
        *self = next;
        Some(ObjectRecord { id, of, data, length: length as u64 })
    }

    /// Adds the next record to one of the lists, if it is a class or a root. If not, the cursor stays where it is.
    pub fn other(&mut self, classes: &mut Vec<ClassRecord>, roots: &mut Vec<RootRecord>) -> Option<()> {
        let mut next = *self;
        match (next.u1()?, next.id()?) {
            (dump::CLASS, id) => classes.push(next.class(id)?),
            (tag, id) => roots.push(next.root(tag, id)?),
        }
        *self = next;
        Some(())
    }

    fn root(&mut self, tag: u8, id: u64) -> Option<RootRecord> {
        let (thread, place) = match tag {
            dump::ROOT_UNKNOWN | dump::ROOT_STICKY_CLASS | dump::ROOT_MONITOR_USED => (None, None),
            dump::ROOT_JNI_GLOBAL => self.id().map(|_handle| (None, None))?,
            dump::ROOT_NATIVE_STACK | dump::ROOT_THREAD_BLOCK => (Some(self.u4()?), None),
            dump::ROOT_JNI_LOCAL | dump::ROOT_JAVA_FRAME | dump::ROOT_THREAD_OBJECT => {
                (Some(self.u4()?), Some(self.u4()?))
            }
            _ => return None,
        };
        Some(RootRecord { tag, id, thread, place })
    }

    fn class(&mut self, id: u64) -> Option<ClassRecord> {
        let _trace = self.u4()?;
        let (superclass, loader, signers, protection_domain) = (self.id()?, self.id()?, self.id()?, self.id()?);
        let _reserved_and_instance_size = self.take(2 * self.id_size + 4)?;
        let constants: Vec<_> = (0..self.u2()?).map(|_| self.u2().and_then(|_| self.value())).collect::<Option<_>>()?;
        let constants = constants.into_iter().filter(|it| it.0 == Basic::Reference).map(|(_, id)| id).collect();
        let statics = (0..self.u2()?).map(|_| self.id().zip(self.value()).map(|(name, it)| (name, it.0, it.1)));
        let statics = statics.collect::<Option<_>>()?;
        let fields = (0..self.u2()?).map(|_| self.id().zip(self.basic())).collect::<Option<_>>()?;
        Some(ClassRecord { id, superclass, loader, signers, protection_domain, constants, statics, fields })
    }
}
