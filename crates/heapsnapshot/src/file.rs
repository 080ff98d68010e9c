//! Parses a file, and checks every index in it.

use std::fmt;
use std::ops::Range;

use serde::Deserialize;
use serde::de::{Deserializer, Visitor};
use tospace_protocol::{Error, ErrorKind};

pub fn bad_file(flaw: impl fmt::Display) -> Error {
    Error::new(ErrorKind::BadFile, format!("is no sound heap snapshot: {flaw}"))
}

/// JavaScript's strings may hold lone surrogates, which serde_json lets pass only as bytes.
pub struct Text(pub Box<str>);

impl<'de> Deserialize<'de> for Text {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Lossy;
        impl Visitor<'_> for Lossy {
            type Value = Text;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("a string")
            }

            fn visit_bytes<E>(self, bytes: &[u8]) -> Result<Text, E> {
                Ok(Text(String::from_utf8_lossy(bytes).into()))
            }
        }
        deserializer.deserialize_bytes(Lossy)
    }
}

#[derive(Deserialize)]
struct Json {
    snapshot: Header,
    nodes: Vec<u64>,
    edges: Vec<u32>,
    strings: Vec<Text>,
}

#[derive(Deserialize)]
struct Header {
    meta: Meta,
}

/// The first of each list of types is the list of the names that the field `type` counts in.
#[derive(Deserialize)]
struct Meta {
    node_fields: Vec<String>,
    node_types: Vec<serde_json::Value>,
    edge_fields: Vec<String>,
    edge_types: Vec<serde_json::Value>,
}

fn columns<const N: usize>(fields: &[String], wanted: [&str; N]) -> Result<[usize; N], Error> {
    let found = wanted.map(|name| fields.iter().position(|field| field == name));
    match found.iter().position(Option::is_none) {
        Some(missing) => Err(bad_file(format_args!("it has no field {}", wanted[missing]))),
        None => Ok(found.map(Option::unwrap_or_default)),
    }
}

fn type_names(types: &[serde_json::Value]) -> Result<Vec<String>, Error> {
    serde_json::from_value(types.first().cloned().unwrap_or_default()).map_err(bad_file)
}

#[derive(Clone, Copy)]
pub struct Node {
    pub node_type: u8,
    pub name: u32,
    pub size: u64,
    first_edge: u32,
}

#[derive(Clone, Copy)]
pub struct Edge {
    edge_type: u8,
    name_or_index: u32,
    pub target: u32,
}

pub struct File {
    /// The first is the root.
    pub nodes: Vec<Node>,
    edges: Vec<Edge>,
    pub strings: Vec<Text>,
    pub node_types: Vec<String>,
    edge_types: Vec<String>,
}

impl File {
    pub fn parse(bytes: &[u8]) -> Result<Self, Error> {
        let Json { snapshot: Header { meta }, nodes, edges, strings } =
            serde_json::from_slice(bytes).map_err(bad_file)?;
        let (node_types, edge_types) = (type_names(&meta.node_types)?, type_names(&meta.edge_types)?);
        let [node_type, name, size, edge_count] =
            columns(&meta.node_fields, ["type", "name", "self_size", "edge_count"])?;
        let [edge_type, name_or_index, to_node] = columns(&meta.edge_fields, ["type", "name_or_index", "to_node"])?;
        let (node_width, edge_width) = (meta.node_fields.len(), meta.edge_fields.len());
        let below = |index: u64, count: usize| index < count as u64;

        let mut next_edge = 0u32;
        let node = |row: &[u64]| {
            let first_edge = next_edge;
            next_edge = next_edge.checked_add(row[edge_count].try_into().ok()?)?;
            let is_sound = below(row[node_type], node_types.len().min(256))
                && below(row[name], strings.len())
                && row[size] < 1 << 40;
            is_sound.then_some(Node {
                node_type: row[node_type] as u8,
                name: row[name] as u32,
                size: row[size],
                first_edge,
            })
        };
        let nodes: Option<Vec<_>> = nodes.chunks_exact(node_width).map(node).collect();
        let nodes = nodes
            .filter(|nodes| !nodes.is_empty())
            .ok_or_else(|| bad_file("it has no root, or a node has an impossible field"))?;
        let edge = |row: &[u32]| {
            let target = row[to_node] as usize;
            let is_sound = below(row[edge_type].into(), edge_types.len().min(256))
                && target.is_multiple_of(node_width)
                && target / node_width < nodes.len();
            is_sound.then_some(Edge {
                edge_type: row[edge_type] as u8,
                name_or_index: row[name_or_index],
                target: (target / node_width) as u32,
            })
        };
        let edges: Option<Vec<_>> = edges.chunks_exact(edge_width).map(edge).collect();
        let edges = edges.filter(|edges| edges.len() == next_edge as usize);
        Ok(Self {
            nodes,
            edges: edges.ok_or_else(|| bad_file("its edges do not fit its nodes"))?,
            strings,
            node_types,
            edge_types,
        })
    }

    fn edge_range(&self, node: u32) -> Range<usize> {
        let end = self.nodes.get(node as usize + 1).map_or(self.edges.len(), |next| next.first_edge as usize);
        self.nodes[node as usize].first_edge as usize..end
    }

    pub fn edge_count(&self) -> usize {
        self.edges.len()
    }

    pub fn edges(&self, node: u32) -> &[Edge] {
        &self.edges[self.edge_range(node)]
    }

    /// Those that keep their targets alive. A shortcut only repeats a longer way, unless it is the root's.
    pub fn strong_edges(&self, node: u32) -> impl Iterator<Item = &Edge> {
        self.edges(node).iter().filter(move |edge| match &*self.edge_types[usize::from(edge.edge_type)] {
            "weak" => false,
            "shortcut" => node == 0,
            _ => true,
        })
    }

    pub fn name(&self, node: u32) -> &str {
        &self.strings[self.nodes[node as usize].name as usize].0
    }

    /// As tospace names the fields of a running Node.
    pub fn edge_name(&self, edge: &Edge) -> String {
        let (index, name) =
            (edge.name_or_index, self.strings.get(edge.name_or_index as usize).map_or("", |name| &name.0));
        match &*self.edge_types[usize::from(edge.edge_type)] {
            "element" => format!("[{index}]"),
            "hidden" => format!("<{index}>"),
            "context" => format!("captured {name}"),
            "internal" if name.parse::<u32>().is_ok() => format!("[{name}]"),
            "internal" => format!("<{name}>"),
            "weak" => format!("<weak {name}>"),
            _ => name.into(),
        }
    }
}
