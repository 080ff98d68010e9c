//! Large arrays of numbers.

use std::ops::{Deref, DerefMut};

use bytemuck::Pod;
use rayon::prelude::*;

use tospace_heap::HeapError;
use tospace_target::PAGE;
use tospace_target::own_memory::Pages;

/// A zeroed array, which is in a scratch file if the memory budget has no room for it.
pub(crate) struct Column<T>(Pages<T>);

impl<T: Pod + Send + Sync> Column<T> {
    pub fn zeroed(length: usize) -> Result<Self, HeapError> {
        Ok(Self(Pages::zeroed(length)?))
    }

    /// Takes memory only for the pages that are written.
    pub fn sparse(length: usize) -> Result<Self, HeapError> {
        Ok(Self(Pages::sparse(length)?))
    }

    pub fn truncate(&mut self, length: usize) {
        self.0.truncate(length);
    }

    /// For one thread to fill. Its page faults, which cost as much as a simple pass, are taken here on every core.
    pub fn prefaulted(length: usize) -> Result<Self, HeapError> {
        let mut column = Self::zeroed(length)?;
        if column.0.is_in_memory() {
            column.par_chunks_mut(PAGE as usize / size_of::<T>()).for_each(|page| page[0] = T::zeroed());
        }
        Ok(column)
    }

    /// The parts end to end, each changed by `adjust` with its index. A part is freed as soon as it is copied.
    pub fn join<U: Send>(parts: Vec<Vec<U>>, adjust: impl Fn(usize, U) -> T + Sync) -> Result<Self, HeapError> {
        let mut column = Self::zeroed(parts.iter().map(Vec::len).sum())?;
        let mut rest = &mut column[..];
        let places: Vec<_> = parts.iter().filter_map(|part| rest.split_off_mut(..part.len())).collect();
        places.into_par_iter().zip(parts).enumerate().for_each(|(index, (place, part))| {
            place.iter_mut().zip(part).for_each(|(slot, value)| *slot = adjust(index, value));
        });
        Ok(column)
    }
}

impl<T: Pod> Deref for Column<T> {
    type Target = [T];
    #[inline]
    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<T: Pod> DerefMut for Column<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.0
    }
}
