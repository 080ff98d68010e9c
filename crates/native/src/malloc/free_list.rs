//! Free lists that are linked through the first word of each block, as mimalloc's and tcmalloc's are.

use tospace_target::{Address, PageCache};

use super::inventory::{Context, Inventory};

/// Consecutive blocks of one size.
#[derive(Clone, Copy)]
pub(super) struct Slab {
    pub start: Address,
    pub size: u64,
    pub count: u64,
}

impl Slab {
    pub fn end(self) -> Address {
        self.start + self.size * self.count
    }

    /// The number of the block that starts at an address.
    pub fn index_of(self, block: Address) -> Option<usize> {
        let offset = block - self.start;
        (offset.is_multiple_of(self.size) && offset / self.size < self.count).then_some((offset / self.size) as usize)
    }

    /// Reports the blocks. The allocator's count says that `free` of them are on the lists at `heads`, and it is right
    /// even if a list changes while it is read.
    pub fn report(self, free: u64, heads: &[u64], context: &Context, out: &mut Inventory) {
        if free == self.count {
            return out.free(self.start, self.size, self.count);
        }
        let mut listed = 0;
        if free > 0 && context.needs_positions(&(self.start..self.end())) {
            let (mut is_free, mut pages) = (vec![false; self.count as usize], PageCache::new(context.memory));
            for mut block in heads.iter().copied().map(Address) {
                while let Some(index) = self.index_of(block).filter(|&index| !is_free[index] && listed < free) {
                    is_free[index] = true;
                    listed += 1;
                    block = pages.pointer(block).unwrap_or_default();
                }
            }
            out.slab(self.start, self.size, self.count, |index| is_free[index as usize]);
        } else {
            out.used(self.start, self.size, self.count);
        }
        out.free_somewhere(self.size, free - listed);
    }
}
