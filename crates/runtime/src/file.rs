//! A file that holds one heap and nothing else of its process.

use std::sync::Arc;

use tospace_heap::{
    Breakpoint, Fate, Generation, HeapError, HeapScheme, HeapView, Identity, Interest, Moment, Observation,
};
use tospace_job::Job;
use tospace_protocol::{Address, Error, Phase};
use tospace_target::{MappedFile, Snapshot};

use crate::Runtime;

/// A kind of heap file. It may be compressed as a core may.
pub struct FileFormat {
    /// Whether a file is of this kind, by some of its first bytes: 4 KB at least, if it has so many.
    pub recognises: fn(start: &[u8]) -> bool,
    /// An error's message is the rest of a sentence that starts with the file's name.
    pub open: fn(MappedFile, &Job) -> Result<HeapFile, Error>,
}

/// Its view's memory need mean nothing but to its decoder: the methods that show or search raw memory are refused.
#[derive(Clone)]
pub struct HeapFile {
    /// Such as `HPROF`.
    pub format: &'static str,
    /// What the file does not tell is empty.
    pub identity: Identity,
    pub view: Arc<dyn HeapView>,
}

impl Runtime for HeapFile {
    fn identity(&self) -> Identity {
        self.identity.clone()
    }

    fn scheme(&self) -> Result<Box<dyn HeapScheme>, HeapError> {
        Ok(Box::new(self.clone()))
    }

    fn describes_threads(&self) -> bool {
        true
    }

    fn file_format(&self) -> Option<&'static str> {
        Some(self.format)
    }
}

/// A file is one moment between collections.
impl HeapScheme for HeapFile {
    fn identity(&self) -> Identity {
        self.identity.clone()
    }

    fn can_follow(&self) -> Result<(), HeapError> {
        Err(HeapError::Unsupported("nothing moves in a file: attach to a process for this".into()))
    }

    fn breakpoints(&self, _: Interest) -> Result<Vec<Breakpoint>, HeapError> {
        Ok(Vec::new())
    }

    fn observe(&mut self, _: &Moment<'_>) -> Result<Observation, HeapError> {
        Ok(Observation { phase: Phase::Mutating, ..Observation::default() })
    }

    fn fates(&mut self, addresses: &[Address]) -> Result<Vec<Fate>, HeapError> {
        Ok(vec![Fate::Stays; addresses.len()])
    }

    fn generations(&mut self, addresses: &[Address]) -> Result<Vec<Generation>, HeapError> {
        Ok(vec![Generation(0); addresses.len()])
    }

    fn view(&mut self, _: &Arc<Snapshot>) -> Result<Arc<dyn HeapView>, HeapError> {
        Ok(self.view.clone())
    }
}
