//! Large arrays of numbers.

use std::ops::{Deref, DerefMut};

use bytemuck::Pod;
use rayon::prelude::*;

use tospace_heap::HeapError;
use tospace_target::PAGE;
use tospace_target::own_memory::Pages;

const HUGE_PAGE: usize = 2 << 20;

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

    /// One of these lengths for each part, end to end.
    pub fn parts(&mut self, lengths: impl IntoIterator<Item = usize>) -> Vec<&mut [T]> {
        let mut rest = &mut self[..];
        lengths.into_iter().filter_map(|length| rest.split_off_mut(..length)).collect()
    }
}

/// A column that grows. A `Vec` has small pages, which take ten times as long to fault in.
pub(crate) struct Stack<T> {
    column: Column<T>,
    len: usize,
}

impl<T: Pod + Send + Sync> Stack<T> {
    pub fn with_capacity(capacity: usize) -> Result<Self, HeapError> {
        let bytes = capacity.max(1) * size_of::<T>();
        let bytes = bytes.next_multiple_of(if bytes < HUGE_PAGE / 2 { PAGE as usize } else { HUGE_PAGE });
        Ok(Self { column: Column::zeroed(bytes.div_ceil(size_of::<T>()))?, len: 0 })
    }

    #[inline(always)]
    pub fn push(&mut self, value: T) -> Result<(), HeapError> {
        if self.len >= self.column.len() {
            self.grow(1)?;
        }
        self.column[self.len] = value;
        self.len += 1;
        Ok(())
    }

    pub fn extend(&mut self, values: &[T]) -> Result<(), HeapError> {
        if self.len + values.len() > self.column.len() {
            self.grow(values.len())?;
        }
        self.column[self.len..][..values.len()].copy_from_slice(values);
        self.len += values.len();
        Ok(())
    }

    #[inline(always)]
    pub fn pop(&mut self) -> Option<T> {
        self.len = self.len.checked_sub(1)?;
        Some(self.column[self.len])
    }

    #[cold]
    fn grow(&mut self, more: usize) -> Result<(), HeapError> {
        let mut larger = Self::with_capacity(self.len + self.len.max(more))?;
        larger.extend(self)?;
        *self = larger;
        Ok(())
    }
}

impl<T: Pod> Deref for Stack<T> {
    type Target = [T];
    #[inline]
    fn deref(&self) -> &[T] {
        &self.column[..self.len]
    }
}

impl<T: Pod> DerefMut for Stack<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.column[..self.len]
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
