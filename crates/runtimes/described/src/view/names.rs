//! The types that decoders have met.

use std::sync::Arc;

use parking_lot::RwLock;
use rustc_hash::FxHashMap;
use tospace_heap::{Object, TypeId, Types};

use crate::description::{Description, Kind};

/// Names that are read from the target stop here, so that damage cannot fill the memory with them.
const MOST_NAMES: usize = 1 << 20;

#[derive(Default)]
struct Read {
    list: Vec<(usize, Arc<str>)>,
    ids: FxHashMap<(usize, Arc<str>), TypeId>,
}

/// The first ids are the indices of the description's types. Later ones have names that were read from the target.
pub(crate) struct TypeNames {
    description: Arc<Description>,
    read: RwLock<Read>,
}

impl TypeNames {
    pub fn new(description: Arc<Description>) -> Self {
        Self { description, read: RwLock::default() }
    }

    fn kinds(&self) -> &[Kind] {
        &self.description.objects.kinds
    }

    pub fn intern(&self, kind: usize, name: Arc<str>) -> Option<TypeId> {
        let Read { list, ids } = &mut *self.read.write();
        let key = (kind, name);
        if !ids.contains_key(&key) && list.len() < MOST_NAMES {
            ids.insert(key.clone(), TypeId((self.kinds().len() + list.len()) as u32));
            list.push(key.clone());
        }
        ids.get(&key).copied()
    }

    #[inline]
    pub fn kind(&self, TypeId(id): TypeId) -> &Kind {
        let kinds = self.kinds();
        kinds.get(id as usize).unwrap_or_else(|| &kinds[self.read.read().list[id as usize - kinds.len()].0])
    }
}

impl Types for TypeNames {
    fn name(&self, TypeId(id): TypeId) -> Arc<str> {
        match self.kinds().get(id as usize) {
            Some(kind) => kind.fixed_name.clone().unwrap_or_default(),
            None => self.read.read().list[id as usize - self.kinds().len()].1.clone(),
        }
    }

    fn field_at(&self, object: &Object, offset: u64) -> Option<String> {
        let kind = self.kind(object.type_id);
        let field = kind.fields.iter().find(|field| offset.wrapping_sub(field.offset) < field.width);
        field.map(|field| field.name.clone()).or_else(|| {
            let elements = kind.elements.as_ref().filter(|_| offset < object.size)?;
            Some(format!("[{}]", offset.checked_sub(elements.offset.node.constant()?)? / elements.width))
        })
    }

    fn implicit_name(&self, _: &Object) -> &'static str {
        "<external>"
    }

    fn names(&self) -> Option<Vec<Arc<str>>> {
        self.kinds().iter().filter(|kind| !kind.filler).map(|kind| kind.fixed_name.clone()).collect()
    }
}
