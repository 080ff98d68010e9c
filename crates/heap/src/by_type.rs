//! A value for each type that turns up.

use rustc_hash::FxHashMap;

use crate::TypeId;

/// Types below this have a place in an array. Each part of a walk has a table, so 50,000 places in each would be most
/// of the walk's memory.
const DENSE: usize = 4096;

#[derive(Default)]
pub struct ByType<T> {
    dense: Vec<T>,
    sparse: FxHashMap<TypeId, T>,
}

impl<T: Copy + Default> ByType<T> {
    #[inline]
    pub fn slot(&mut self, type_id: TypeId) -> &mut T {
        if (type_id.0 as usize) < self.dense.len() { &mut self.dense[type_id.0 as usize] } else { self.rare(type_id) }
    }

    #[cold]
    fn rare(&mut self, type_id: TypeId) -> &mut T {
        let index = type_id.0 as usize;
        if index >= DENSE {
            return self.sparse.entry(type_id).or_default();
        }
        self.dense.resize(index + 1, T::default());
        &mut self.dense[index]
    }

    /// In no order. Some types that never turned up are there too, with the default.
    pub fn entries(&self) -> impl Iterator<Item = (TypeId, T)> {
        let sparse = self.sparse.iter().map(|(&type_id, &value)| (type_id, value));
        (0..).map(TypeId).zip(self.dense.iter().copied()).chain(sparse)
    }
}
