//! ES modules, which keep each variable that they export or import in a cell.

use tospace_heap::HeapError;
use tospace_target::Address;

use super::{ELEMENTS, Objects, Ref};
use crate::layout::Kind;

/// A module's code follows a few fields whose number varies.
const CODE_OFFSETS: [u64; 3] = [56, 64, 72];
/// Of a generator.
const FUNCTION: u64 = 24;

pub struct EsModule<'a> {
    /// The offset of its code, which its arrays of exported and of imported cells follow.
    pub code: u64,
    pub shared: Ref<'a>,
}

impl<'a> Objects<'a> {
    /// Its code is a shared function, then a closure, and once that has run a generator.
    pub fn es_module(&self, module: Ref) -> Result<Option<EsModule<'a>>, HeapError> {
        for code in CODE_OFFSETS {
            let Some(it) = self.get(self.memory.u64(module.address + code)?)? else { continue };
            let function = match it.kind() {
                Kind::SharedFunctionInfo => return Ok(Some(EsModule { code, shared: it })),
                Kind::Function => Some(it),
                _ if it.class.name.contains("Generator") || it.class.name.contains("AsyncFunction") => {
                    self.field(it.address + FUNCTION, Kind::Function)?
                }
                _ => None,
            };
            if let Some(function) = function {
                return Ok(Some(EsModule { code, shared: self.shared(function)? }));
            }
        }
        Ok(None)
    }

    /// The slot of a variable that the module exports, by the module's own name for it.
    pub fn exported_slot(&self, module: Ref, name: &str) -> Result<Option<Address>, HeapError> {
        let Some(EsModule { code, .. }) = self.es_module(module)? else { return Ok(None) };
        let Some(cells) = self.field(module.address + code + 8, Kind::FixedArray)? else { return Ok(None) };
        for variable in self.module_variables(module)? {
            let cell = super::smi(self.memory.u64(variable + 8)?).filter(|&cell| cell > 0);
            if let Some(cell) = cell
                && self.name_in(variable)?.as_deref() == Some(name)
            {
                let slot = cells.address + ELEMENTS + 8 * (cell as u64 - 1);
                return Ok(self.get(self.memory.u64(slot)?)?.map(|cell| cell.address + 8));
            }
        }
        Ok(None)
    }

    /// The entry of each variable that it exports or imports: a name, and the number of a cell.
    fn module_variables(&self, module: Ref) -> Result<Vec<Address>, HeapError> {
        let Some(EsModule { shared, .. }) = self.es_module(module)? else { return Ok(Vec::new()) };
        let scope = self.scope_in(shared.address + self.layout.binary.constants.fields.shared_name)?;
        let Some((count, first)) = scope.and_then(|scope| scope.module_variables) else { return Ok(Vec::new()) };
        Ok((0..self.count(count)?.min(1 << 20)).map(|index| first + 24 * index).collect())
    }

    /// The module's own name for a cell. Exports are numbered from 1 up, and imports from -1 down.
    pub fn module_variable(&self, module: Ref, cell: i64) -> Result<Option<String>, HeapError> {
        let is_it = |variable: &Address| self.memory.u64(*variable + 8).ok().and_then(super::smi) == Some(cell);
        let variable = self.module_variables(module)?.into_iter().find(is_it);
        Ok(variable.map(|variable| self.name_in(variable)).transpose()?.flatten())
    }
}
