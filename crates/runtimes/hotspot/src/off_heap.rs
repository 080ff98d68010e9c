//! The native memory that the JDK's buffers and zlib streams own, and Netty's buffers and pools.

use std::cell::RefCell;

use tospace_heap::{ByType, Claim, HeapError, Level, Libraries, MallocBlocks, Object, OffHeap, TypeId, Value};
use tospace_java::{Objects, Reader};
use tospace_protocol::Address;
use tospace_target::Memory;

use crate::Result;
use crate::objects::HeapObjects;
use crate::view::View;

const DIRECT_BUFFER: &str = "direct buffer";
const ZLIB_STREAM: &str = "zlib stream";
/// Where a `z_stream` has the pointer to its state.
const ZLIB_STATE: u64 = 56;
/// The first words of either kind of state, which hold the pointers to its buffers, wherever a version has them.
const ZLIB_STATE_WORDS: usize = 16;
/// With the JDK's parameters, the sizes of the blocks of those buffers.
const ZLIB_BUFFER: std::ops::RangeInclusive<u64> = 32 << 10..=128 << 10;
/// What zlib asks of malloc, with those parameters: a `z_stream`, a deflater's state and four buffers, and an inflater's
/// state and its window.
const Z_STREAM_BYTES: u64 = 112;
const DEFLATE_BYTES: u64 = 5952 + (256 << 10);
const INFLATE_BYTES: [u64; 2] = [7160, 32 << 10];
/// NIO keeps at most `IOV_MAX` buffers for a thread.
const MOST_CACHED: u64 = 1024;

#[derive(Clone, Copy)]
enum Owner {
    Buffer,
    /// The temporary buffers of a thread's I/O. In JDK 25 they have no cleaners.
    BufferCache,
    Deflater,
    Inflater,
    NettyChunk,
    NettyPooled,
    NettyUnpooled,
}

impl Owner {
    fn named(class: &str) -> Option<Self> {
        Some(match class {
            "java.nio.DirectByteBuffer" => Self::Buffer,
            "sun.nio.ch.Util$BufferCache" => Self::BufferCache,
            "java.util.zip.Deflater" => Self::Deflater,
            "java.util.zip.Inflater" => Self::Inflater,
            _ => match netty_name(class)? {
                "PoolChunk" => Self::NettyChunk,
                "PooledByteBuf" => Self::NettyPooled,
                "UnpooledDirectByteBuf" => Self::NettyUnpooled,
                _ => return None,
            },
        })
    }
}

/// Many libraries carry Netty with a prefix on its packages.
fn netty_name(class: &str) -> Option<&str> {
    class.split_once("io.netty.buffer.").map(|(_, name)| name)
}

pub struct NativeOwners<'a> {
    java: Reader<HeapObjects<'a>>,
    memory: &'a dyn Memory,
    owners: RefCell<ByType<Option<Option<Owner>>>>,
}

impl<'a> NativeOwners<'a> {
    pub fn new(view: &'a View) -> Self {
        Self { java: view.java_with_cache(), memory: &*view.snapshot, owners: RefCell::default() }
    }

    /// It reads the names of classes, and none of their fields.
    fn owner(&self, type_id: TypeId) -> Option<Owner> {
        const MOST_SUPERCLASSES: usize = 20;
        let objects = &self.java.objects;
        let classes = std::iter::successors(Some(type_id), |&class| objects.superclass(class));
        let find = || classes.take(MOST_SUPERCLASSES).find_map(|class| Owner::named(&objects.class_name(class)));
        *self.owners.borrow_mut().slot(type_id).get_or_insert_with(find)
    }

    fn field(&self, object: &Object, name: &str) -> Result<Value> {
        self.java.field(object, name)?.ok_or_else(|| {
            let class = self.java.objects.class_name(object.type_id);
            HeapError::Unsupported(format!("this {class} has no field {name}, which tospace expects"))
        })
    }

    fn number(&self, object: &Object, name: &str) -> Result<u64> {
        Ok(if let Value::Integer(number) = self.field(object, name)? { number.max(0) as u64 } else { 0 })
    }

    fn follow(&self, object: &Object, name: &str) -> Result<Option<Object>> {
        Ok(self.field(object, name)?.target().and_then(|address| self.java.object_at(address)))
    }

    /// The address and the capacity of the direct buffer in a field, if it has one.
    fn direct(&self, object: &Object, name: &str) -> Result<Option<(Address, u64)>> {
        let buffer = self.follow(object, name)?.filter(|it| self.java.is_instance(it, "java.nio.DirectByteBuffer"));
        buffer.map(|it| self.bounds(&it)).transpose()
    }

    fn bounds(&self, buffer: &Object) -> Result<(Address, u64)> {
        Ok((Address(self.number(buffer, "address")?), self.number(buffer, "capacity")?))
    }

    fn buffer_cache(&self, cache: &Object, into: &mut Vec<Claim>) -> Result<()> {
        let Some(array) = self.follow(cache, "buffers")? else { return Ok(()) };
        for buffer in self.java.elements(&array, 0..MOST_CACHED)?.into_iter().map(Address) {
            let bounds = self.java.object_at(buffer).map(|buffer| self.bounds(&buffer)).transpose()?;
            into.extend(bounds.map(|(start, bytes)| Claim::new(DIRECT_BUFFER, Level::Part, start, bytes)));
        }
        Ok(())
    }

    /// Only the buffer that was allocated or mapped has a cleaner. One that has run is linked to itself.
    fn buffer(&self, buffer: &Object) -> Result<Option<Claim>> {
        let Some(cleaner) = self.follow(buffer, "cleaner")? else { return Ok(None) };
        if self.follow(&cleaner, "prev")? == Some(cleaner) {
            return Ok(None);
        }
        let Some(action) = self.follow(&cleaner, "thunk")? else { return Ok(None) };
        let is_mapped = self.java.objects.class_name(action.type_id).ends_with("Unmapper");
        let (kind, level) = if is_mapped { ("mapped file", Level::File) } else { (DIRECT_BUFFER, Level::Allocation) };
        Ok(Some(Claim::new(kind, level, Address(self.number(&action, "address")?), self.number(&action, "size")?)))
    }

    /// Every JVM has some streams, so their blocks are not worth a walk of malloc's heaps, which could lengthen a pause.
    fn zlib(&self, stream: &Object, owner: Owner, malloc: &dyn MallocBlocks, into: &mut Vec<Claim>) -> Result<()> {
        let address = self.follow(stream, "zsRef")?.map(|it| self.number(&it, "address")).transpose()?;
        let Some(stream) = address.filter(|&address| address != 0).map(Address) else { return Ok(()) };
        let state = self.memory.pointer(stream + ZLIB_STATE)?;
        // JDK 8 forgets a stream only after it has freed the state.
        if state.is_null() {
            return Ok(());
        }
        let words = self.memory.words(state, ZLIB_STATE_WORDS)?;
        let claim = |start, bytes| Claim::new(ZLIB_STREAM, Level::Allocation, start, bytes);
        let own = malloc.is_walked().then(|| malloc.in_use_at(stream).zip(malloc.in_use_at(state)));
        if let Some((stream, state)) = own.flatten() {
            let buffers = words.into_iter().filter_map(|word| malloc.in_use_at(Address(word)));
            let buffers = buffers.filter(|block| ZLIB_BUFFER.contains(&(block.end - block.start)));
            into.extend([stream, state].into_iter().chain(buffers).map(|it| claim(it.start, it.end - it.start)));
            return Ok(());
        }
        // The window is made on demand. Since zlib 1.2.9 a state begins with a pointer to its stream.
        let has_window = words[8 + usize::from(words[0] == stream.0)] != 0;
        let elsewhere = match owner {
            Owner::Deflater => DEFLATE_BYTES,
            _ => INFLATE_BYTES[0] + if has_window { INFLATE_BYTES[1] } else { 0 },
        };
        into.push(Claim { elsewhere, ..claim(stream, Z_STREAM_BYTES) });
        Ok(())
    }

    fn netty_chunk(&self, chunk: &Object) -> Result<Option<Claim>> {
        let Some((start, bytes)) = self.direct(chunk, "memory")? else { return Ok(None) };
        Ok(Some(Claim { unused: self.number(chunk, "freeBytes")?, ..Claim::new("pool", Level::Pool, start, bytes) }))
    }

    /// A buffer that is released forgets its memory.
    fn netty_pooled(&self, buffer: &Object) -> Result<Option<Claim>> {
        let Some((chunk, _)) = self.direct(buffer, "memory")? else { return Ok(None) };
        let (offset, bytes) = (self.number(buffer, "offset")?, self.number(buffer, "maxLength")?);
        Ok(Some(Claim::new("pooled buffer", Level::Part, chunk + offset, bytes)))
    }

    fn netty_unpooled(&self, buffer: &Object) -> Result<Option<Claim>> {
        let is_wrapper = self.field(buffer, "doNotFree")? == Value::Bool(true);
        let memory = self.direct(buffer, "buffer")?.filter(|_| !is_wrapper);
        Ok(memory.map(|(start, bytes)| Claim::new(DIRECT_BUFFER, Level::Part, start, bytes)))
    }
}

impl OffHeap for NativeOwners<'_> {
    fn may_own(&self, type_id: TypeId) -> bool {
        self.owner(type_id).is_some()
    }

    fn claims(&self, object: &Object, malloc: &dyn MallocBlocks, into: &mut Vec<Claim>) -> Result<()> {
        into.extend(match self.owner(object.type_id) {
            Some(Owner::Buffer) => self.buffer(object)?,
            Some(Owner::NettyChunk) => self.netty_chunk(object)?,
            Some(Owner::NettyPooled) => self.netty_pooled(object)?,
            Some(Owner::NettyUnpooled) => self.netty_unpooled(object)?,
            Some(Owner::BufferCache) => return self.buffer_cache(object, into),
            Some(owner @ (Owner::Deflater | Owner::Inflater)) => return self.zlib(object, owner, malloc, into),
            None => None,
        });
        Ok(())
    }

    /// A buffer that JNI made has neither a cleaner nor a buffer that it is a view of, and may well own its memory.
    fn borrows(&self, object: &Object) -> bool {
        let class = self.java.objects.class_name(object.type_id);
        let has = |field| self.follow(object, field).is_ok_and(|it| it.is_some());
        if self.java.is_instance(object, "java.nio.Buffer") {
            return has("cleaner") || has("att");
        }
        if let Some(name) = class.strip_prefix("jdk.internal.foreign.") {
            let state = self.follow(object, "scope").ok().flatten().and_then(|it| self.field(&it, "state").ok());
            return name != "NativeMemorySegmentImpl" || matches!(state, Some(Value::Integer(..0)));
        }
        &*class == "java.nio.DirectByteBuffer$Deallocator" || netty_name(&class).is_some()
    }
}
