//! The `v8dbg_` constants that V8 exports for debuggers.

use rustc_hash::FxHashMap;
use tospace_heap::HeapError;
use tospace_target::{Address, Memory};

/// The offsets of fields that move between releases.
#[derive(Clone, Copy, Debug)]
pub struct Fields {
    pub function_shared: u64,
    pub function_context: u64,
    pub shared_name: u64,
    pub shared_script: u64,
    pub descriptors_start: u64,
    pub buffer_store: u64,
    pub buffer_length: u64,
    pub view_length: u64,
    /// Of a `ScopeInfo`.
    pub scope_variables: u64,
}

pub struct Constants {
    pub fields: Fields,
    /// The class of most instance types.
    pub classes: FxHashMap<u16, Box<str>>,
    pub contexts: std::ops::RangeInclusive<u16>,
    pub functions: std::ops::RangeInclusive<u16>,
    pub first_receiver: u16,
}

impl Constants {
    pub fn read(memory: &dyn Memory, symbols: &[(&str, Address)]) -> Result<Self, HeapError> {
        // A name ends in a type, which changes between releases.
        let get = |start: &str| {
            let missing = || HeapError::Unsupported(format!("this build of Node lacks V8's constant v8dbg_{start}"));
            let (_, address) = symbols.iter().find(|(name, _)| name.starts_with(start)).ok_or_else(missing)?;
            Ok::<_, HeapError>(u64::from(memory.u32(*address)?))
        };
        if get("TaggedSizeLog2")? != 3 {
            return Err(HeapError::Unsupported(
                "this build of V8 compresses pointers, which tospace does not read".into(),
            ));
        }
        let mut classes = FxHashMap::default();
        for (name, address) in symbols {
            // `DependentCode` is another name for `WeakArrayList`.
            let class = name.strip_prefix("type_").and_then(|name| name.split_once("__"));
            if let Some((class, _)) = class.filter(|(class, _)| *class != "DependentCode") {
                classes.insert(memory.u16(*address)?, class.into());
            }
        }
        classes.insert((get("type_JSAsyncFunctionObject__")? as u16).wrapping_sub(1), "JSGeneratorObject".into());
        let fields = Fields {
            function_shared: get("class_JSFunction__shared__")?,
            function_context: get("class_JSFunction__context__")?,
            shared_name: get("class_SharedFunctionInfo__name_or_scope_info__")?,
            shared_script: get("class_SharedFunctionInfo__script")?,
            descriptors_start: get("class_DescriptorArray__header_size__")?,
            buffer_store: get("class_JSArrayBuffer__backing_store__")?,
            buffer_length: get("class_JSArrayBuffer__byte_length__")?,
            view_length: get("class_JSArrayBufferView__byte_length__")?,
            scope_variables: 8 + 8 * get("scopeinfo_idx_first_vars")?,
        };
        let first_function = get("type_JSFunction__")? as u16;
        // Node 20 does not export the end of the range, which holds the constructors of arrays and of promises.
        let last_function = get("LastJSFunctionType").map_or(first_function.saturating_add(15), |last| last as u16);
        Ok(Self {
            fields,
            classes,
            contexts: get("FirstContextType")? as u16..=get("LastContextType")? as u16,
            functions: first_function..=last_function,
            first_receiver: get("type_JSProxy__")? as u16,
        })
    }
}
