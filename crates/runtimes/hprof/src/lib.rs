//! An HPROF file as a heap.
//!
//! The file is mapped and never copied. Opening it reads its [`outline`] and its [`classes`], works out the JVM's
//! [`layout`] from a sample, and makes an [`index`] from addresses to records on every core. The engine's walker then
//! reads an [`image`] of the heap, which is made from the records piece by piece.

mod classes;
mod heap;
mod image;
mod index;
mod layout;
mod objects;
mod outline;
mod records;
mod roots;
#[cfg(test)]
mod tests;
mod threads;
mod view;

use std::sync::Arc;

use tospace_heap::Identity;
use tospace_job::Job;
use tospace_protocol::{Error, ErrorKind};
use tospace_runtime::{FileFormat, HeapFile};
use tospace_target::MappedFile;

use crate::heap::Heap;

pub const FORMAT: FileFormat = FileFormat { recognises: |start| start.starts_with(outline::MAGIC), open };

fn open(file: MappedFile, job: &Job) -> Result<HeapFile, Error> {
    let heap = Heap::read(file, job)?;
    let identity =
        Identity { runtime: "Java".into(), version: heap.version().unwrap_or_default(), collector: "".into() };
    Ok(HeapFile { format: "HPROF", identity, view: Arc::new(heap) })
}

fn bad_file(flaw: impl ToString) -> Error {
    Error::new(ErrorKind::BadFile, flaw)
}
