//! `ScopeInfo`, which names a function and the variables that its closures capture.

use rustc_hash::FxHashMap;
use tospace_heap::HeapError;
use tospace_target::Address;

use super::{ELEMENTS, Objects, Ref, smi};
use crate::layout::Kind;

/// Bits of its flags.
const SCOPE_TYPE: u64 = 15;
const HAS_SAVED_CLASS_VARIABLE: u64 = 1 << 10;
const FUNCTION_VARIABLE: u64 = 3 << 12;
const HAS_INFERRED_NAME: u64 = 1 << 14;
const HAS_OUTER_SCOPE: u64 = 1 << 22;
const HAS_EXTENSION_SLOT: u64 = 1 << 26;
const HAS_BLOCK_LIST: u64 = 1 << 28;
/// From so many variables on, their names are in a hash table.
const MOST_INLINED_NAMES: u64 = 75;
/// A context's slots start with its scope and the context around it.
const CONTEXT_HEADER: u64 = ELEMENTS + 16;
const DEEPEST_NESTING: usize = 256;
/// A script's weak array of its functions.
const SCRIPT_FUNCTIONS: u64 = 88;

/// Where the optional parts of a `ScopeInfo` are.
pub struct Scope {
    pub address: Address,
    flags: u64,
    variables: u64,
    names: Address,
    pub function_name: Option<Address>,
    pub inferred_name: Option<Address>,
    pub start_position: Option<Address>,
    outer: Option<Address>,
    /// Where their count is, and the first of them: a name, the number of a cell, and properties.
    pub module_variables: Option<(Address, Address)>,
    pub is_function: bool,
    pub is_module: bool,
}

impl Objects<'_> {
    pub fn scope(&self, info: Ref) -> Result<Scope, HeapError> {
        let (binary, address) = (&self.layout.binary, info.address);
        // From Node 24 on the flags are no small integer, and the position has a fixed place.
        let is_recent = binary.release.node >= 24;
        let flags = u64::from(self.memory.u32(address + if is_recent { 8 } else { 12 })?);
        let function_scope = binary.release.function_scope;
        let (is_function, is_module) = (flags & SCOPE_TYPE == function_scope, flags & SCOPE_TYPE == function_scope + 1);
        let variables = self.count(address + 24)?;
        let mut next = address + binary.constants.fields.scope_variables;
        let mut part = |present: bool, words: u64| present.then_some(next).inspect(|_| next += 8 * words);
        let early_count = part(binary.release.node >= 22 && is_module, 1);
        let names = part(true, if variables < MOST_INLINED_NAMES { variables } else { 1 }).unwrap_or_default();
        part(true, variables);
        part(flags & HAS_SAVED_CLASS_VARIABLE != 0, 1);
        let function_name = part(flags & FUNCTION_VARIABLE != 0, 2);
        let inferred_name = part(flags & HAS_INFERRED_NAME != 0, 1);
        // Before that, catch, block and with scopes have none.
        let start_position =
            if is_recent { Some(address + 32) } else { part(!(5..=7).contains(&(flags & SCOPE_TYPE)), 2) };
        let outer = part(flags & HAS_OUTER_SCOPE != 0, 1);
        part(!is_recent && flags & HAS_BLOCK_LIST != 0, 1);
        part(is_module, 1);
        let module_variables = early_count.or_else(|| part(is_module, 1)).zip(part(is_module, 0));
        Ok(Scope {
            address,
            flags,
            variables,
            names,
            function_name,
            inferred_name,
            start_position,
            outer,
            module_variables,
            is_function,
            is_module,
        })
    }

    pub fn scope_in(&self, slot: Address) -> Result<Option<Scope>, HeapError> {
        self.field(slot, Kind::ScopeInfo)?.map(|info| self.scope(info)).transpose()
    }

    /// A scope and those around it, innermost first.
    pub fn enclosing(&self, scope: Scope) -> Result<Vec<Scope>, HeapError> {
        let mut scopes = vec![scope];
        while let Some(slot) = scopes.last().and_then(|last| last.outer).filter(|_| scopes.len() < DEEPEST_NESTING) {
            let Some(outer) = self.scope_in(slot)? else { break };
            scopes.push(outer);
        }
        Ok(scopes)
    }

    /// The name of each variable, after its offset in the scope's contexts.
    pub fn variables(&self, scope: &Scope) -> Result<Vec<(u64, String)>, HeapError> {
        let mut named = Vec::new();
        if scope.variables < MOST_INLINED_NAMES {
            named.extend((0..).zip(self.memory.words(scope.names, scope.variables as usize)?));
        } else if let Some(table) = self.get(self.memory.u64(scope.names)?)? {
            let entries = self.hash_table(table, 0, 2)?.1;
            named.extend(
                entries
                    .as_chunks()
                    .0
                    .iter()
                    .filter_map(|&[name, index]| Some((u64::try_from(smi(index)?).ok()?, name))),
            );
            named.sort_unstable();
        }
        let first = CONTEXT_HEADER + if scope.flags & HAS_EXTENSION_SLOT == 0 { 0 } else { 8 };
        let variable = |(index, name)| self.key(name).map(|name| Some((first + 8 * index, name?))).transpose();
        named.into_iter().filter_map(variable).collect()
    }

    /// The script of each module's top scope. No scope points to its script, so this starts from `Heap::script_list`.
    pub fn module_scopes(&self, script_list: Address) -> Result<FxHashMap<Address, Address>, HeapError> {
        let mut modules = FxHashMap::default();
        for index in 0..self.count(script_list + 16)? {
            if let Some(script) = self.field(script_list + 24 + 8 * index, Kind::Script)? {
                modules.extend(self.top_scope(script).ok().flatten().map(|scope| (scope, script.address)));
            }
        }
        Ok(modules)
    }

    /// That of an ES module, or of the function in which Node wraps a CommonJS one, as some live function knows it.
    fn top_scope(&self, script: Ref) -> Result<Option<Address>, HeapError> {
        let Some(functions) = self.get(self.memory.u64(script.address + SCRIPT_FUNCTIONS)?)? else { return Ok(None) };
        let name = self.layout.binary.constants.fields.shared_name;
        for word in
            self.memory.words(functions.address + ELEMENTS, self.count(functions.address + 8)?.min(256) as usize)?
        {
            let Some(shared) = self.get(word)?.filter(|it| it.kind() == Kind::SharedFunctionInfo) else { continue };
            // A function that is not compiled has no scope of its own, and then has the one around it.
            let own = self.scope_in(shared.address + name)?;
            let Some(scope) = own.map_or_else(|| self.scope_in(shared.address + name + 8), |own| Ok(Some(own)))? else {
                continue;
            };
            for scope in
                self.enclosing(scope)?.iter().rev().filter(|scope| scope.is_function || scope.is_module).take(1)
            {
                let start = scope.start_position.map(|slot| self.memory.u64(slot)).transpose()?.and_then(smi);
                if scope.is_module || start.is_some_and(|start| start <= 0) {
                    return Ok(Some(scope.address));
                }
            }
        }
        Ok(None)
    }
}
