//! The references that keep objects alive from outside the heap.

use tospace_heap::{HeapError, HeapView, RootSet};
use tospace_protocol::{Address, Root};

use super::Result;
use super::fields::Basic;
use super::view::{Sight, View};

impl View {
    pub fn read_roots(&self) -> Result<RootSet> {
        if let Sight::Opaque(why) = self.sight {
            return Err(HeapError::InCollection(why.into()));
        }
        let mut roots = Vec::new();
        for klass in self.heap.classes.loaded()? {
            self.add_statics(klass, &mut roots)?;
        }
        Ok(RootSet { roots, complete: false })
    }

    /// A class's static fields lie in its `java.lang.Class`.
    fn add_statics(&self, klass: Address, roots: &mut Vec<Root>) -> Result<()> {
        let (classes, memory) = (&self.heap.classes, self.memory());
        let Some(mirror) = classes.mirror(klass)? else { return Ok(()) };
        if memory.u32(mirror + classes.layout.mirror_references)? == 0 {
            return Ok(());
        }
        let (class, pointers) = (classes.read(klass)?, classes.layout.pointers);
        for field in classes.declared(klass, |field| field.is_static)?.iter().filter(|it| it.basic == Basic::Reference)
        {
            let slot = mirror + field.offset;
            if let Some(address) = pointers.decode(memory.uint(slot, pointers.width.into())?) {
                let name = format!("{}.{}", class.name, field.name).into();
                roots.push(Root { kind: "static".into(), name, address, slot: Some(slot), ..Root::default() });
            }
        }
        Ok(())
    }
}
