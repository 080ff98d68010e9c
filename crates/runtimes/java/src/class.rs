//! What is known of a class from its name and those of its superclasses.

use std::sync::Arc;

use tospace_heap::{CollectionKind, TypeId, TypeKind};

use crate::{Basic, Declared, Objects, Result};

/// No class has more superclasses; a damaged one may seem to.
const MOST_SUPERCLASSES: usize = 1000;

/// How a collection keeps its entries. The strings name fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Structure {
    Empty,
    /// One element, or one key and its value.
    Single(Option<&'static str>, &'static str),
    /// `List.of` and `Set.of` with one or two elements.
    OneOrTwo,
    Copies,
    /// An array, and the count of the elements at its start, unless it is full.
    Array(&'static str, Option<&'static str>),
    SubList,
    ArrayDeque,
    ArrayBlockingQueue,
    /// Elements in an array with nulls between them.
    ProbedSet,
    /// Keys and values by turns in an array, with nulls between them.
    ProbedMap,
    EnumSet,
    EnumMap,
    /// Nodes with an `item` each, null or not, from `first` on.
    LinkedList,
    /// Nodes from this field on, of which those with no `item` do not count; and the count, if one is kept.
    LinkedQueue(&'static str, Option<&'static str>),
    /// Chains of nodes from `table`, and their count.
    Buckets(&'static str),
    Hashtable,
    LinkedHashMap,
    ConcurrentHashMap,
    TreeMap,
    SkipList,
    /// Another collection has the entries.
    Wrapper(&'static str),
    /// The keys of a map.
    Keys(&'static str),
    /// The values of a map.
    Values(&'static str),
}

/// Names are after `java.util.`.
fn collection(name: &str) -> Option<(CollectionKind, Structure)> {
    use CollectionKind::{List, Map, Queue, Set};
    use Structure::*;
    Some(match name {
        "ArrayList" => (List, Array("elementData", Some("size"))),
        "Vector" => (List, Array("elementData", Some("elementCount"))),
        "Arrays$ArrayList" => (List, Array("a", None)),
        "concurrent.CopyOnWriteArrayList" => (List, Array("array", None)),
        "LinkedList" => (List, LinkedList),
        "ImmutableCollections$List12" => (List, OneOrTwo),
        "ImmutableCollections$ListN" => (List, Array("elements", None)),
        "ArrayList$SubList" | "AbstractList$SubList" | "ImmutableCollections$SubList" | "SubList" => (List, SubList),
        "Collections$EmptyList" => (List, Empty),
        "Collections$SingletonList" => (List, Single(None, "element")),
        "Collections$CopiesList" => (List, Copies),
        "Collections$UnmodifiableCollection"
        | "Collections$SynchronizedCollection"
        | "Collections$CheckedCollection" => (List, Wrapper("c")),
        "HashMap$Values" | "TreeMap$Values" | "LinkedHashMap$LinkedValues" => (List, Values("this$0")),
        "concurrent.ConcurrentHashMap$ValuesView" => (List, Values("map")),

        "HashSet" => (Set, Keys("map")),
        "TreeSet" | "TreeMap$KeySet" | "concurrent.ConcurrentSkipListSet" | "Collections$SetFromMap" => {
            (Set, Keys("m"))
        }
        "HashMap$KeySet" | "LinkedHashMap$LinkedKeySet" => (Set, Keys("this$0")),
        "concurrent.ConcurrentHashMap$KeySetView" => (Set, Keys("map")),
        "concurrent.CopyOnWriteArraySet" => (Set, Wrapper("al")),
        "RegularEnumSet" | "JumboEnumSet" => (Set, EnumSet),
        "ImmutableCollections$Set12" => (Set, OneOrTwo),
        "ImmutableCollections$SetN" => (Set, ProbedSet),
        "Collections$EmptySet" => (Set, Empty),
        "Collections$SingletonSet" => (Set, Single(None, "element")),
        "Collections$UnmodifiableSet" | "Collections$SynchronizedSet" | "Collections$CheckedSet" => (Set, Wrapper("c")),

        "ArrayDeque" => (Queue, ArrayDeque),
        "PriorityQueue"
        | "concurrent.PriorityBlockingQueue"
        | "concurrent.ScheduledThreadPoolExecutor$DelayedWorkQueue" => (Queue, Array("queue", Some("size"))),
        "concurrent.ArrayBlockingQueue" => (Queue, ArrayBlockingQueue),
        "concurrent.LinkedBlockingQueue" => (Queue, LinkedQueue("head", Some("count"))),
        "concurrent.LinkedBlockingDeque" => (Queue, LinkedQueue("first", Some("count"))),
        "concurrent.ConcurrentLinkedQueue" | "concurrent.ConcurrentLinkedDeque" | "concurrent.LinkedTransferQueue" => {
            (Queue, LinkedQueue("head", None))
        }
        "concurrent.DelayQueue" | "Collections$AsLIFOQueue" => (Queue, Wrapper("q")),
        "concurrent.SynchronousQueue" => (Queue, Empty),

        "HashMap" | "WeakHashMap" => (Map, Buckets("size")),
        "Hashtable" => (Map, Hashtable),
        "LinkedHashMap" => (Map, LinkedHashMap),
        "concurrent.ConcurrentHashMap" => (Map, ConcurrentHashMap),
        "TreeMap" => (Map, TreeMap),
        "concurrent.ConcurrentSkipListMap" => (Map, SkipList),
        "IdentityHashMap" | "ImmutableCollections$MapN" => (Map, ProbedMap),
        "EnumMap" => (Map, EnumMap),
        "Properties" => (Map, Wrapper("map")),
        "ImmutableCollections$Map1" => (Map, Single(Some("k0"), "v0")),
        "Collections$EmptyMap" => (Map, Empty),
        "Collections$SingletonMap" => (Map, Single(Some("k"), "v")),
        "Collections$UnmodifiableMap" | "Collections$SynchronizedMap" | "Collections$CheckedMap" => (Map, Wrapper("m")),
        _ => return None,
    })
}

/// Names are after `java.util.`.
const NODES: [&str; 16] = [
    "HashMap$Node",
    "Hashtable$Entry",
    "WeakHashMap$Entry",
    "TreeMap$Entry",
    "LinkedList$Node",
    "concurrent.ConcurrentHashMap$Node",
    "concurrent.ConcurrentHashMap$CounterCell",
    "concurrent.ConcurrentSkipListMap$Node",
    "concurrent.ConcurrentSkipListMap$Index",
    "concurrent.ConcurrentLinkedQueue$Node",
    "concurrent.ConcurrentLinkedDeque$Node",
    "concurrent.LinkedBlockingQueue$Node",
    "concurrent.LinkedBlockingDeque$Node",
    "concurrent.LinkedTransferQueue$Node",
    "concurrent.LinkedTransferQueue$DualNode",
    "concurrent.SynchronousQueue$TransferStack$SNode",
];

fn is_node(name: &str) -> bool {
    name == "java.lang.ThreadLocal$ThreadLocalMap$Entry"
        || name.strip_prefix("java.util.").is_some_and(|name| NODES.contains(&name))
}

/// What a class of this very name is.
fn known(name: &str) -> Option<(TypeKind, Option<Structure>)> {
    if let Some((kind, structure)) = name.strip_prefix("java.util.").and_then(collection) {
        return Some((TypeKind::Collection(kind), Some(structure)));
    }
    let kind = match name.strip_prefix("java.lang.").unwrap_or_default() {
        "ThreadLocal$ThreadLocalMap" => return Some((TypeKind::ThreadLocalMap, Some(Structure::Buckets("size")))),
        "String" => TypeKind::String,
        "Boolean" | "Character" | "Float" | "Double" | "Byte" | "Short" | "Integer" | "Long" => TypeKind::Box,
        "Class" => TypeKind::Class,
        "ClassLoader" => TypeKind::ClassLoader,
        "Thread" => TypeKind::Thread,
        "ref.Finalizer" => TypeKind::Finalizer,
        _ if is_node(name) => TypeKind::CollectionPart,
        _ => return None,
    };
    Some((kind, None))
}

pub struct Class {
    pub name: Arc<str>,
    /// Itself, and then its superclasses.
    pub ancestors: Vec<(TypeId, Arc<str>)>,
    pub element: Option<Basic>,
    pub kind: TypeKind,
    pub structure: Option<Structure>,
    /// Those of superclasses first.
    pub fields: Vec<Declared>,
    /// How many of them the JDK's code can mean. A subclass may declare others of the same names.
    library_fields: usize,
}

impl Class {
    pub fn read(objects: &impl Objects, id: TypeId) -> Result<Self> {
        let ids = std::iter::successors(Some(id), |&id| objects.superclass(id)).take(MOST_SUPERCLASSES);
        let ancestors: Vec<_> = ids.map(|id| (id, objects.class_name(id))).collect();
        let (name, element, fields) = (objects.class_name(id), objects.element_type(id), objects.fields(id)?);
        let declares = |field: &str| fields.iter().any(|it| *it.name == *field);
        // Up to JDK 8 `Properties` is a plain `Hashtable`.
        let nearest = ancestors.iter().filter(|(_, name)| &**name != "java.util.Properties" || declares("map"));
        let nearest = nearest.filter_map(|(id, name)| Some((*id, known(name)?))).next();
        let (kind, structure) = match (element, nearest) {
            (Some(Basic::Reference), _) if name.strip_suffix("[]").is_some_and(is_node) => {
                (TypeKind::CollectionPart, None)
            }
            (Some(Basic::Reference), _) => (TypeKind::ObjectArray, None),
            (Some(_), _) => (TypeKind::PrimitiveArray, None),
            (None, nearest) => nearest.map(|(_, known)| known).unwrap_or_default(),
        };
        let is_in_jdk =
            |(_, name): &&(TypeId, Arc<str>)| name.starts_with("java.") || name.starts_with("jdk.internal.");
        let library = match nearest {
            Some((id, (_, Some(_)))) => id,
            _ => ancestors.iter().find(is_in_jdk).map_or(id, |ancestor| ancestor.0),
        };
        let library_fields =
            if library == id { fields.len() } else { objects.fields(library)?.len().min(fields.len()) };
        Ok(Self { name, ancestors, element, kind, structure, fields, library_fields })
    }

    /// Whether it is this class or a subclass of it.
    pub fn is(&self, name: &str) -> bool {
        self.ancestors.iter().any(|(_, ancestor)| **ancestor == *name)
    }

    /// The field that the JDK's own code means by a name.
    pub fn library_field(&self, name: &str) -> Option<&Declared> {
        self.fields[..self.library_fields].iter().rfind(|field| *field.name == *name)
    }
}
