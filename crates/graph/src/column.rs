//! Large arrays of numbers.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use bytemuck::Pod;
use memmap2::{Advice, MmapMut};
use rayon::prelude::*;

use tospace_heap::HeapError;

/// A zeroed array on huge pages. First touching ordinary pages, and missing the TLB on them, would be most of the cost
/// of a graph. Pages that are never touched take no memory.
pub(crate) struct Column<T> {
    pages: MmapMut,
    length: usize,
    element: PhantomData<T>,
}

impl<T: Pod + Send + Sync> Column<T> {
    pub fn zeroed(length: usize) -> Result<Self, HeapError> {
        let bytes = length * size_of::<T>();
        let pages = MmapMut::map_anon(bytes.max(1)).map_err(|error| {
            HeapError::Unsupported(format!("cannot get {bytes} bytes for the graph ({error}): use a larger machine"))
        })?;
        // Only advice: a kernel without huge pages is slower, and as right.
        let _ = pages.advise(Advice::HugePage);
        Ok(Self { pages, length, element: PhantomData })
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
        bytemuck::cast_slice(&self.pages[..self.length * size_of::<T>()])
    }
}

impl<T: Pod> DerefMut for Column<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.pages[..self.length * size_of::<T>()])
    }
}
