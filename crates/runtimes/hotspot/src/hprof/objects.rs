//! Instances and arrays as HPROF records.

use std::ops::ControlFlow;

use tospace_heap::CellKind;
use tospace_heap::walk::Batch;
use tospace_protocol::{Address, Completeness, Error};

use super::catalogue::{Catalogue, Entry};
use super::records::{Buffer, Output, dump, tag, type_tag};
use super::{Forwarders, NO_TRACE, STRETCH};
use crate::layout::classes::{Classes, Form};
use crate::layout::fields::Basic;
use crate::view::View;
use crate::vm::uint_in;

/// A segment's length has 32 bits, so a longer array is cut short, as the JVM's own dump does.
const MOST_ARRAY_BYTES: u64 = u32::MAX as u64 - 32;

/// One worker's segment.
pub struct Encoder<'a> {
    view: &'a View,
    catalogue: &'a Catalogue<'a>,
    output: &'a Output<'a>,
    values: Values<'a>,
    segment: Buffer,
    /// The fields of the instance at hand.
    fields: Vec<u8>,
    /// What has been left out so far, or why writing failed.
    outcome: Result<Completeness, Error>,
}

/// Turns the target's values into the file's.
#[derive(Clone, Copy)]
struct Values<'a> {
    classes: &'a Classes,
    forwarders: &'a Forwarders,
    redact: bool,
}

impl Values<'_> {
    #[inline]
    fn id(&self, slot: u64) -> u64 {
        self.forwarders.id(self.classes.decode(slot).unwrap_or_default())
    }

    #[inline]
    fn elements(&self, basic: Basic, width: usize, bytes: &[u8], into: &mut Buffer) {
        let start = into.0.len();
        match (basic, width) {
            (Basic::Reference, 4) => {
                bytes.as_chunks().0.iter().for_each(|it| _ = into.id(self.id(u32::from_le_bytes(*it).into())))
            }
            (Basic::Reference, _) => {
                bytes.as_chunks().0.iter().for_each(|it| _ = into.id(self.id(u64::from_le_bytes(*it))))
            }
            _ if self.redact => into.0.resize(start + bytes.len(), 0),
            (_, 1) => _ = into.bytes(bytes),
            (_, 2) => into.bytes(bytes).0[start..].as_chunks_mut::<2>().0.iter_mut().for_each(|it| it.reverse()),
            (_, 4) => into.bytes(bytes).0[start..].as_chunks_mut::<4>().0.iter_mut().for_each(|it| it.reverse()),
            _ => into.bytes(bytes).0[start..].as_chunks_mut::<8>().0.iter_mut().for_each(|it| it.reverse()),
        }
    }
}

impl<'a> Encoder<'a> {
    pub fn new(view: &'a View, catalogue: &'a Catalogue, output: &'a Output, redact: bool) -> Self {
        let values = Values { classes: &view.heap.classes, forwarders: catalogue.forwarders, redact };
        Self {
            view,
            catalogue,
            output,
            values,
            segment: Buffer::default(),
            fields: Vec::new(),
            outcome: Ok(Completeness::COMPLETE),
        }
    }

    pub fn add(&mut self, batch: &mut Batch) -> ControlFlow<()> {
        for cell in batch.entries {
            let CellKind::Object(type_id) = cell.kind else { continue };
            let Some(entry) = self.catalogue.get(type_id) else { continue };
            let written = match entry.class.form {
                Form::Array(basic) => self.array(batch, entry, basic, cell.start),
                _ if self.catalogue.is_instance(self.view, entry, cell.start) => {
                    self.instance(batch, entry, cell.start)
                }
                _ => Ok(()),
            };
            if let Err(error) = written {
                self.outcome = Err(error);
                return ControlFlow::Break(());
            }
        }
        ControlFlow::Continue(())
    }

    /// Writes the segment, and says what its objects lack.
    pub fn finish(&mut self) -> Result<Completeness, Error> {
        self.output.segment(&mut self.segment)?;
        self.outcome.clone()
    }

    /// The first `length` bytes of an object, and padding so that any field can be loaded as a word.
    #[inline]
    fn load(&mut self, batch: &mut Batch, object: Address, length: u64) -> Result<(), Error> {
        self.fields.clear();
        batch.bytes(object..object + length, |_, bytes| self.fields.extend_from_slice(bytes))?;
        self.fields.extend_from_slice(&[0; 8]);
        Ok(())
    }

    #[inline]
    fn instance(&mut self, batch: &mut Batch, entry: &Entry, object: Address) -> Result<(), Error> {
        self.load(batch, object, entry.class.size)?;
        let class = self.values.forwarders.id(entry.mirror);
        self.segment.u1(dump::INSTANCE).id(object.0).u4(NO_TRACE).id(class).u4(entry.record_bytes);
        for member in &entry.members {
            let bits = uint_in(&self.fields, member.offset.into(), 8) & u64::MAX >> (64 - 8 * member.width);
            match member.is_reference {
                true => _ = self.segment.id(self.values.id(bits)),
                false => self.segment.uint(if self.values.redact { 0 } else { bits }, member.width.into()),
            }
        }
        Ok(())
    }

    #[inline]
    fn array(&mut self, batch: &mut Batch, entry: &Entry, basic: Basic, object: Address) -> Result<(), Error> {
        let (layout, values, output) = (&self.view.heap.classes.layout, self.values, self.output);
        self.load(batch, object, entry.class.size)?;
        let (width, mut length) = (basic.size(layout), layout.length(&self.fields));
        let written_width = if basic == Basic::Reference { 8 } else { width };
        if length * written_width > MOST_ARRAY_BYTES {
            (length, self.outcome) = (
                MOST_ARRAY_BYTES / written_width,
                Ok(Completeness::lacking("an array of over 4 GiB was cut short, as no HPROF record can be longer")),
            );
        }
        let begin = |out: &mut Buffer| match basic {
            Basic::Reference => {
                _ = out
                    .u1(dump::OBJECT_ARRAY)
                    .id(object.0)
                    .u4(NO_TRACE)
                    .u4(length as u32)
                    .id(values.forwarders.id(entry.mirror))
            }
            _ => _ = out.u1(dump::PRIMITIVE_ARRAY).id(object.0).u4(NO_TRACE).u4(length as u32).u1(type_tag(basic)),
        };
        let elements = object + entry.class.size..object + entry.class.size + length * width;
        if length * width <= STRETCH {
            begin(&mut self.segment);
            return Ok(
                batch.bytes(elements, |_, bytes| values.elements(basic, width as usize, bytes, &mut self.segment))?
            );
        }
        // A long array is a segment of its own, written piece by piece.
        let (mut start, mut piece) = (Buffer::default(), Buffer::default());
        begin(&mut start);
        piece.header(tag::HEAP_DUMP_SEGMENT, (start.0.len() as u64 + length * written_width) as u32).bytes(&start.0);
        let (mut position, mut written) = (output.reserve(piece.0.len() as u64 + length * written_width), Ok(()));
        batch.bytes(elements, |_, bytes| {
            values.elements(basic, width as usize, bytes, &mut piece);
            written = written.clone().and_then(|()| output.write_at(position, &piece));
            position += piece.0.drain(..).len() as u64;
        })?;
        written
    }
}
