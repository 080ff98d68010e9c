//! `$1`, `$2` and so on: short names for the handles that a frontend holds.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display};
use std::sync::Arc;

use rustc_hash::FxHashMap;
use tospace_protocol::{Error, ErrorKind, Handle};

#[derive(Default)]
pub struct Names {
    handles: BTreeMap<usize, Handle>,
    known: FxHashMap<Handle, (usize, Arc<str>)>,
    last: usize,
    /// The types that have been seen, for completion.
    pub types: BTreeSet<Arc<str>>,
}

impl Names {
    /// Names a handle, unless it has a name. A name is never used again.
    pub fn add(&mut self, handle: &Handle, type_name: &Arc<str>) {
        if !self.known.contains_key(handle) {
            self.last += 1;
            self.types.insert(type_name.clone());
            self.handles.insert(self.last, handle.clone());
            self.known.insert(handle.clone(), (self.last, type_name.clone()));
        }
    }

    pub fn remove(&mut self, handle: &Handle) {
        if let Some((number, _)) = self.known.remove(handle) {
            self.handles.remove(&number);
        }
    }

    pub fn contains(&self, handle: &Handle) -> bool {
        self.known.contains_key(handle)
    }

    /// Oldest first.
    pub fn all(&self) -> Vec<Handle> {
        self.handles.values().cloned().collect()
    }

    pub fn handle(&self, number: usize) -> Result<Handle, Error> {
        let unknown = || format!("${number} is not held: at a prompt, `hold` takes an object and `held` lists them");
        self.handles.get(&number).cloned().ok_or_else(|| Error::new(ErrorKind::UnknownHandle, unknown()))
    }

    pub fn name(&self, handle: &Handle) -> String {
        self.known.get(handle).map_or_else(|| handle.to_string(), |(number, _)| format!("${number}"))
    }

    /// The name and the type.
    pub fn label<'a>(&'a self, handle: &'a Handle) -> Label<'a> {
        Label(handle, self.known.get(handle))
    }
}

pub struct Label<'a>(&'a Handle, Option<&'a (usize, Arc<str>)>);

impl Display for Label<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.1 {
            Some((number, name)) => write!(f, "${number} {name}"),
            None => self.0.fmt(f),
        }
    }
}
