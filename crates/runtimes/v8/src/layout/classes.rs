//! V8's instance types, whose numbers differ between builds.

use std::sync::Arc;

use crate::binary::Constants;

/// The instance types that tospace treats specially.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Filler,
    String,
    Symbol,
    BigInt,
    HeapNumber,
    Oddball,
    Hole,
    Map,
    FixedArray,
    FixedDoubleArray,
    PropertyArray,
    PropertyCell,
    NameDictionary,
    GlobalDictionary,
    NumberDictionary,
    OrderedHashMap,
    OrderedHashSet,
    EphemeronHashTable,
    Context,
    NativeContext,
    ContextCell,
    ScopeInfo,
    SharedFunctionInfo,
    UncompiledData,
    Script,
    EsModule,
    Code,
    InstructionStream,
    /// A struct or array of WebAssembly, whose slots its map's type info gives.
    WasmObject,
    /// Any other object that JavaScript cannot see.
    Internal,
    Proxy,
    Function,
    BoundFunction,
    Array,
    JsMap,
    JsSet,
    WeakMap,
    WeakSet,
    ArrayBuffer,
    ArrayBufferView,
    /// Any other object of JavaScript.
    Object,
}

impl Kind {
    /// Whether it has properties.
    pub fn is_receiver(self) -> bool {
        self as u8 >= Self::Proxy as u8
    }

    fn of(instance_type: u16, class: &str, constants: &Constants) -> Self {
        match class {
            _ if instance_type < FIRST_NONSTRING => Self::String,
            _ if constants.functions.contains(&instance_type) => Self::Function,
            "NativeContext" => Self::NativeContext,
            _ if constants.contexts.contains(&instance_type) => Self::Context,
            "FreeSpace" | "OnePointerFiller" | "TwoPointerFiller" => Self::Filler,
            "Symbol" => Self::Symbol,
            "Bigint" => Self::BigInt,
            "HeapNumber" => Self::HeapNumber,
            "Oddball" => Self::Oddball,
            "Hole" => Self::Hole,
            "Map" => Self::Map,
            "FixedArray" => Self::FixedArray,
            "FixedDoubleArray" => Self::FixedDoubleArray,
            "PropertyArray" => Self::PropertyArray,
            "PropertyCell" => Self::PropertyCell,
            "NameDictionary" => Self::NameDictionary,
            "GlobalDictionary" => Self::GlobalDictionary,
            "NumberDictionary" => Self::NumberDictionary,
            "OrderedHashMap" => Self::OrderedHashMap,
            "OrderedHashSet" => Self::OrderedHashSet,
            "EphemeronHashTable" => Self::EphemeronHashTable,
            "ContextCell" => Self::ContextCell,
            "ScopeInfo" => Self::ScopeInfo,
            "SharedFunctionInfo" => Self::SharedFunctionInfo,
            _ if class.starts_with("UncompiledData") => Self::UncompiledData,
            "SourceTextModule" => Self::EsModule,
            "Script" => Self::Script,
            "Code" => Self::Code,
            "InstructionStream" => Self::InstructionStream,
            "WasmStruct" | "WasmArray" => Self::WasmObject,
            _ if instance_type < constants.first_receiver => Self::Internal,
            "JSProxy" => Self::Proxy,
            "JSBoundFunction" => Self::BoundFunction,
            "JSArray" => Self::Array,
            "JSMap" => Self::JsMap,
            "JSSet" => Self::JsSet,
            "JSWeakMap" => Self::WeakMap,
            "JSWeakSet" => Self::WeakSet,
            "JSArrayBuffer" => Self::ArrayBuffer,
            "JSTypedArray" | "JSDataView" | "JSRabGsabDataView" => Self::ArrayBufferView,
            _ => Self::Object,
        }
    }
}

const FIRST_NONSTRING: u16 = 128;
/// Past every instance type.
const TYPES: u16 = 2400;

#[derive(Clone, Debug)]
pub struct Class {
    /// V8's own, such as `FixedArray`.
    pub name: Arc<str>,
    pub kind: Kind,
}

/// The class of each instance type. Those that `v8dbg_` omits are named after their maps in the table of roots.
pub fn classes(constants: &Constants, root_maps: &[(&str, u16)]) -> Vec<Class> {
    let mut names: Vec<Option<Arc<str>>> =
        (0..TYPES).map(|number| constants.classes.get(&number).map(|name| (**name).into())).collect();
    for &(root, instance_type) in root_maps {
        let capitalised = |word: &str| {
            word.chars().take(1).flat_map(char::to_uppercase).chain(word.chars().skip(1)).collect::<String>()
        };
        if let Some(name @ None) = names.get_mut(usize::from(instance_type)) {
            *name = Some(root.split('_').map(capitalised).collect::<String>().into());
        }
    }
    let (context, unknown): (Arc<str>, Arc<str>) = ("Context".into(), "HeapObject".into());
    let class = |(number, name): (u16, Option<Arc<str>>)| {
        let name = name
            .unwrap_or_else(|| if constants.contexts.contains(&number) { context.clone() } else { unknown.clone() });
        Class { kind: Kind::of(number, &name, constants), name }
    };
    (0..).zip(names).map(class).collect()
}
