//! Malloc's blocks, for the questions that have off-heap sizes.

use std::ops::Range;
use std::sync::OnceLock;

use tospace_heap::MallocBlocks;
use tospace_job::Job;
use tospace_native::{Blocks, malloc_blocks};
use tospace_protocol::Address;
use tospace_symbols::Modules;

/// The blocks of one snapshot, which are walked when they are first asked for.
pub struct LazyBlocks<'a> {
    modules: &'a Modules,
    job: &'a Job,
    blocks: OnceLock<Blocks>,
}

impl<'a> LazyBlocks<'a> {
    pub fn new(modules: &'a Modules, job: &'a Job) -> Self {
        Self { modules, job, blocks: OnceLock::new() }
    }

    /// An interrupted walk gives none, and the job's next check ends the request.
    fn blocks(&self) -> &Blocks {
        self.blocks.get_or_init(|| {
            self.modules.refresh();
            malloc_blocks(self.modules, self.job).unwrap_or_default()
        })
    }
}

impl MallocBlocks for LazyBlocks<'_> {
    fn in_use_at(&self, address: Address) -> Option<Range<Address>> {
        self.blocks().at(address).filter(|block| !block.is_free).map(|block| block.range)
    }

    fn is_walked(&self) -> bool {
        self.blocks.get().is_some()
    }

    fn heaps(&self) -> Vec<Range<Address>> {
        self.blocks().owned.iter().cloned().collect()
    }

    fn reasons(&self) -> Vec<String> {
        let interruption = self.job.check().err().map(|why| why.to_string());
        self.blocks().reasons.iter().cloned().chain(interruption).collect()
    }
}
