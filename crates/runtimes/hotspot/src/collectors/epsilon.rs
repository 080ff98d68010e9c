//! Epsilon: one space, which is never collected.

use std::collections::BTreeMap;
use std::sync::Arc;

use tospace_protocol::Address;

use super::{Area, Collector, Usage};
use crate::vm::Vm;
use crate::{Result, damaged};

pub struct Epsilon {
    vm: Arc<Vm>,
    space: Address,
}

impl Epsilon {
    pub fn open(vm: &Arc<Vm>, heap: Address) -> Result<Self> {
        Ok(Self { vm: vm.clone(), space: vm.pointer(heap, "EpsilonHeap::_space")? })
    }
}

impl Collector for Epsilon {
    fn over(&self, vm: &Arc<Vm>) -> Box<dyn Collector> {
        Box::new(Self { vm: vm.clone(), ..*self })
    }

    fn areas(&self) -> Result<Vec<Area>> {
        let bound = |name| self.vm.pointer(self.space, name);
        let (bottom, top) = (bound("ContiguousSpace::_bottom")?, bound("ContiguousSpace::_top")?);
        let end = bound("ContiguousSpace::_end")?;
        if bottom > top || top > end {
            return Err(damaged(self.space, format!("the heap runs from {bottom} to {end}, and is filled to {top}")));
        }
        Ok(vec![Area { name: "heap", usage: Usage::Eden, range: bottom..end, top, parsable: bottom }])
    }

    fn descriptors(&self) -> BTreeMap<String, Address> {
        [("space".into(), self.space)].into()
    }
}
