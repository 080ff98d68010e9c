//! Writes the reachable objects of any heap.

use std::io::{self, BufWriter, Write};

use rustc_hash::FxHashMap;
use tospace_graph::{Analysis, NamedEdge};
use tospace_heap::{HeapError, TypeKind};

const META: &str = r#"{"node_fields":["type","name","id","self_size","edge_count","trace_node_id","detachedness"],
"node_types":[["hidden","array","string","object","code","closure","regexp","number","native","synthetic","concatenated string","sliced string","symbol","bigint","object shape"],"string","number","number","number","number","number"],
"edge_fields":["type","name_or_index","to_node"],
"edge_types":[["context","element","property","internal","hidden","shortcut","weak"],"string_or_number","node"],
"trace_function_info_fields":["function_id","name","script_name","script_id","line","column"],
"trace_node_fields":["id","function_info_index","count","size","children"],
"sample_fields":["timestamp_us","last_assigned_id"],
"location_fields":["object_index","script_id","line","column"]}"#;
const NODE_FIELDS: u64 = 7;

/// Indices into the lists of types above.
const ARRAY: u8 = 1;
const STRING: u8 = 2;
const OBJECT: u8 = 3;
const SYNTHETIC: u8 = 9;
const ELEMENT: u8 = 1;
const PROPERTY: u8 = 2;
const INTERNAL: u8 = 3;
const WEAK: u8 = 6;

/// A string's node is named by its text, which V8 cuts here too.
const LONGEST_TEXT: usize = 1024;

struct Node {
    node_type: u8,
    name: u32,
    size: u64,
    edges: u32,
}

struct Edge {
    edge_type: u8,
    name_or_index: u32,
    target: u32,
}

/// The reachable objects of a heap. It needs the target no longer.
#[derive(Default)]
pub struct HeapSnapshot {
    /// The first is the root, whose edges are the runtime's roots.
    nodes: Vec<Node>,
    edges: Vec<Edge>,
    strings: FxHashMap<String, u32>,
}

impl HeapSnapshot {
    /// With `redact`, every string is named by its type.
    pub fn of(analysis: &Analysis, redact: bool) -> Result<Self, HeapError> {
        let mut snapshot = Self::default();
        analysis.for_each_reachable(|object, edges| {
            let (node_type, name) = match object {
                None => (SYNTHETIC, String::new()),
                Some((object, kind)) => {
                    let text = (kind == TypeKind::String && !redact).then(|| analysis.text_of(&object, LONGEST_TEXT));
                    let node_type = match kind {
                        TypeKind::String => STRING,
                        TypeKind::ObjectArray | TypeKind::PrimitiveArray | TypeKind::CollectionPart => ARRAY,
                        _ => OBJECT,
                    };
                    (node_type, text.flatten().unwrap_or_else(|| analysis.type_name(&object).to_string()))
                }
            };
            let (name, size) = (snapshot.string(&name), object.map_or(0, |(object, _)| object.size));
            snapshot.nodes.push(Node { node_type, name, size, edges: edges.len() as u32 });
            edges.iter().for_each(|edge| snapshot.add_edge(edge));
        })?;
        Ok(snapshot)
    }

    fn string(&mut self, text: &str) -> u32 {
        let next = self.strings.len() as u32;
        self.strings.get(text).copied().unwrap_or_else(|| *self.strings.entry(text.into()).or_insert(next))
    }

    fn add_edge(&mut self, NamedEdge { name, target, weak }: &NamedEdge) {
        let between = |open, close| name.strip_prefix(open)?.strip_suffix(close);
        let (edge_type, name_or_index) = match (between('[', ']').and_then(|it| it.parse().ok()), between('<', '>')) {
            _ if *weak => (WEAK, self.string(name)),
            (Some(index), _) => (ELEMENT, index),
            (_, Some(internal)) => (INTERNAL, self.string(internal)),
            _ => (PROPERTY, self.string(name)),
        };
        self.edges.push(Edge { edge_type, name_or_index, target: *target });
    }

    pub fn write(&self, file: impl Write) -> io::Result<()> {
        let mut out = BufWriter::with_capacity(1 << 20, file);
        let (meta, nodes, edges) = (META.replace('\n', ""), self.nodes.len(), self.edges.len());
        let comma = |index: usize| if index == 0 { "" } else { "," };
        writeln!(
            out,
            r#"{{"snapshot":{{"meta":{meta},"node_count":{nodes},"edge_count":{edges},"trace_function_count":0}},"#
        )?;
        write!(out, r#""nodes":["#)?;
        for (index, Node { node_type, name, size, edges }) in self.nodes.iter().enumerate() {
            // Odd ids are those of the heap's own objects.
            writeln!(out, "{}{node_type},{name},{},{size},{edges},0,0", comma(index), 2 * index + 1)?;
        }
        write!(out, "],\n\"edges\":[")?;
        for (index, Edge { edge_type, name_or_index, target }) in self.edges.iter().enumerate() {
            writeln!(out, "{}{edge_type},{name_or_index},{}", comma(index), u64::from(*target) * NODE_FIELDS)?;
        }
        write!(
            out,
            "],\n\"trace_function_infos\":[],\n\"trace_tree\":[],\n\"samples\":[],\n\"locations\":[],\n\"strings\":["
        )?;
        let mut strings = Vec::from_iter(&self.strings);
        strings.sort_unstable_by_key(|(_, index)| **index);
        for (index, (text, _)) in strings.into_iter().enumerate() {
            write!(out, "{}", if index == 0 { "" } else { ",\n" })?;
            serde_json::to_writer(&mut out, text)?;
        }
        write!(out, "]}}")?;
        out.flush()
    }
}
