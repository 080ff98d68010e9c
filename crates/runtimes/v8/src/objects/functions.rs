//! The names of functions, and where in which file they start.

use std::sync::Arc;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tospace_heap::HeapError;
use tospace_target::Address;

use super::strings::Characters;
use super::{Objects, Ref, smi};
use crate::layout::Kind;

/// The fields of a script.
const SOURCE: u64 = 8;
const NAME: u64 = 16;
const LINE_OFFSET: u64 = 24;
/// A shared function's bytecode, or else its `UncompiledData`.
const FUNCTION_DATA: u64 = 8;

struct Source {
    file: String,
    first_line: i64,
    /// The position of each line's terminator. `None` if the source cannot be read.
    line_ends: Option<Vec<u32>>,
}

/// The scripts whose lines have been counted. V8 counts them only when it needs to. In a running process one script
/// may take another's place, so each is known by its address, its source's and its name's.
#[derive(Default)]
pub struct Sources(Mutex<FxHashMap<[u64; 3], Arc<Source>>>);

pub fn is_library_function(title: &str) -> bool {
    title.ends_with(" (native)") || title.contains(" (node:")
}

/// As much of a script's path as tells which it is: from its package on, or else its last part that says anything.
fn short_path(path: &str) -> &str {
    if let Some((_, in_package)) = path.rsplit_once("/node_modules/") {
        return in_package;
    }
    let parts = if path.rsplit('/').next().is_some_and(|file| file.starts_with("index.")) { 2 } else { 1 };
    path.rmatch_indices('/')
        .nth(parts - 1)
        .filter(|_| !path.starts_with("node:"))
        .map_or(path, |(at, _)| &path[at + 1..])
}

impl<'a> Objects<'a> {
    pub fn shared(&self, function: Ref) -> Result<Ref<'a>, HeapError> {
        let shared = self
            .field(function.address + self.layout.binary.constants.fields.function_shared, Kind::SharedFunctionInfo)?;
        shared.ok_or_else(|| function.damaged("has no shared function info"))
    }

    /// Its own name, or else the one that the parser inferred.
    pub fn function_name(&self, shared: Ref) -> Result<Option<String>, HeapError> {
        let name = shared.address + self.layout.binary.constants.fields.shared_name;
        let slots = match self.scope_in(name)? {
            Some(scope) => [scope.function_name, scope.inferred_name],
            None => [
                Some(name),
                self.field(shared.address + FUNCTION_DATA, Kind::UncompiledData)?.map(|data| data.address + 8),
            ],
        };
        slots.into_iter().flatten().find_map(|slot| self.name_in(slot).transpose()).transpose()
    }

    pub fn file_name(&self, script: Address) -> Result<String, HeapError> {
        let path = self.field(script + NAME, Kind::String)?.map(|name| self.string(name, 4096)).transpose()?;
        Ok(path.as_deref().filter(|path| !path.is_empty()).map_or("eval", short_path).into())
    }

    pub fn script(&self, shared: Ref) -> Result<Option<Ref<'a>>, HeapError> {
        match self.get(self.memory.u64(shared.address + self.layout.binary.constants.fields.shared_script)?)? {
            // Under a debugger, Node 20 keeps the script in the function's `DebugInfo`.
            Some(info) if &*info.class.name == "DebugInfo" => self.field(info.address + 24, Kind::Script),
            script => Ok(script.filter(|script| script.kind() == Kind::Script)),
        }
    }

    fn start_position(&self, shared: Ref) -> Result<Option<u32>, HeapError> {
        if let Some(scope) = self.scope_in(shared.address + self.layout.binary.constants.fields.shared_name)? {
            return Ok(scope
                .start_position
                .map(|slot| self.memory.u64(slot))
                .transpose()?
                .and_then(smi)
                .map(|at| at.max(0) as u32));
        }
        let data = self.field(shared.address + FUNCTION_DATA, Kind::UncompiledData)?;
        Ok(data.map(|data| self.memory.u32(data.address + 16)).transpose()?)
    }

    fn line_ends(&self, source: Ref) -> Result<Vec<u32>, HeapError> {
        let (mut ends, mut position, mut after_return) = (Vec::new(), 0, None);
        self.characters(source, u64::MAX, |characters| {
            let mut end_at = |index: usize, unit: u16| {
                let at = position + index as u32;
                ends.extend((unit != 10 || after_return != Some(at)).then_some(at));
                after_return = (unit == 13).then_some(at + 1);
            };
            let length = match characters {
                Characters::Latin1(bytes) => {
                    memchr::memchr2_iter(b'\n', b'\r', bytes).for_each(|index| end_at(index, bytes[index].into()));
                    bytes.len()
                }
                Characters::Utf16(pairs) => {
                    let units = pairs.iter().map(|&pair| u16::from_le_bytes(pair)).enumerate();
                    units
                        .filter(|(_, unit)| matches!(unit, 10 | 13 | 0x2028 | 0x2029))
                        .for_each(|(index, unit)| end_at(index, unit));
                    pairs.len()
                }
            };
            position += length as u32;
        })?;
        Ok(ends)
    }

    fn source(&self, script: Ref, sources: &Sources) -> Result<Arc<Source>, HeapError> {
        let key =
            [script.address.0, self.memory.u64(script.address + SOURCE)?, self.memory.u64(script.address + NAME)?];
        let mut sources = sources.0.lock();
        if let Some(source) = sources.get(&key) {
            return Ok(source.clone());
        }
        let source = Source {
            file: self.file_name(script.address)?,
            first_line: 1 + smi(self.memory.u64(script.address + LINE_OFFSET)?).unwrap_or(0),
            line_ends: self
                .field(script.address + SOURCE, Kind::String)?
                .and_then(|source| self.line_ends(source).ok()),
        };
        Ok(sources.entry(key).or_insert(Arc::new(source)).clone())
    }

    /// Such as `onClose (cache.js:12)`, with the line on which the function starts.
    pub fn function_title(&self, shared: Ref, sources: &Sources) -> Result<String, HeapError> {
        let name = self.function_name(shared)?.unwrap_or_else(|| "<anonymous>".into());
        let Some(script) = self.script(shared)? else { return Ok(format!("{name} (native)")) };
        let source = self.source(script, sources)?;
        Ok(match (self.start_position(shared)?, &source.line_ends) {
            (Some(start), Some(ends)) => {
                format!(
                    "{name} ({}:{})",
                    source.file,
                    source.first_line + ends.partition_point(|&end| end < start) as i64
                )
            }
            _ => format!("{name} ({})", source.file),
        })
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_path_is_cut_to_what_tells_it_apart() {
        let paths = [
            "/srv/app/cache.js",
            "file:///srv/orders/index.mjs",
            "/srv/node_modules/a/node_modules/qs/lib/parse.js",
            "node:internal/timers",
            "x.js",
        ];
        assert_eq!(
            paths.map(super::short_path),
            ["cache.js", "orders/index.mjs", "qs/lib/parse.js", "node:internal/timers", "x.js"]
        );
    }
}
