//! Scopes and variables: spaces, roots, types and held objects, each a way into the heap.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use serde_json::{Value, json};
use tospace_protocol::*;

use super::{Adapter, arguments};
use crate::commands::heap::{Group, groups};
use crate::commands::objects::{field_value, short_value};
use crate::commands::pick::{Pick, pointee};
use crate::context::Result;
use crate::object_arg::ObjectArg;
use crate::target::invalid;
use crate::text::{Safe, at, brief, counted, cycle, or_blank, share, size};

/// With more children than this, a node is offered in pages.
const PAGE: u64 = 100;

#[derive(Clone)]
enum Node {
    Spaces,
    Roots,
    Types,
    Held,
    Facts(Rc<[(String, String)]>),
    Instances(Arc<str>),
    Objects(Rc<[(String, ObjectArg)]>),
    Object(ObjectArg),
    /// Its entries, and then one child for its fields.
    Collection(ObjectArg),
}

/// A node with the count of its children, where that is known, less the first `skip` of them.
#[derive(Clone)]
struct View {
    node: Node,
    total: Option<u64>,
    skip: u64,
}

/// What each `variablesReference` stands for, until the target runs again.
#[derive(Default)]
pub struct Nodes {
    views: HashMap<i64, View>,
    last_id: i64,
}

impl Nodes {
    /// An id is not used again, so that a stale one is refused.
    pub fn next_id(&mut self) -> i64 {
        self.last_id = self.last_id % i64::from(i32::MAX) + 1;
        self.last_id
    }

    pub fn clear(&mut self) {
        self.views.clear();
    }

    fn add(&mut self, view: View) -> i64 {
        let id = self.next_id();
        self.views.insert(id, view);
        id
    }

    fn get(&self, reference: i64) -> Result<View> {
        self.views.get(&reference).cloned().ok_or_else(|| invalid("the target has run since this variable was shown"))
    }

    pub fn object(&self, reference: i64) -> Result<ObjectArg> {
        match self.get(reference)?.node {
            Node::Object(arg) => Ok(arg),
            _ => Err(invalid("only a field of an object can be watched")),
        }
    }

    fn parent(&mut self, name: &str, value: String, node: Node, total: u64) -> Value {
        let mut variable = leaf(name, value);
        if total > 0 {
            variable["variablesReference"] = self.add(View { node, total: Some(total), skip: 0 }).into();
            variable[if total > PAGE { "indexedVariables" } else { "namedVariables" }] =
                total.min(i32::MAX as u64).into();
        }
        variable
    }
}

fn leaf(name: &str, value: impl std::fmt::Display) -> Value {
    json!({ "name": Safe(name).to_string(), "value": Safe(value).to_string(), "variablesReference": 0 })
}

fn page<'a, T>(items: &'a [T], range: &Range<u64>) -> (impl Iterator<Item = &'a T> + use<'a, T>, u64) {
    (items.iter().take(range.end as usize).skip(range.start as usize), items.len() as u64)
}

arguments! {
    pub struct Expansion {
        variables_reference: i64,
        filter: Option<String>,
        start: Option<u64>,
        count: Option<u64>,
    }
}

impl Adapter<'_> {
    /// The heap is the same under every frame.
    pub(super) fn scopes(&mut self) -> Value {
        let has_heap = self.cx.target.as_ref().is_some_and(|target| target.capabilities.heap);
        let all =
            [("Held objects", Node::Held), ("Spaces", Node::Spaces), ("Roots", Node::Roots), ("Types", Node::Types)];
        let scopes = all.into_iter().filter(|_| has_heap).map(|(name, node)| {
            let expensive = matches!(node, Node::Roots | Node::Types);
            json!({ "name": name, "expensive": expensive, "variablesReference": self.nodes.add(View { node, total: None, skip: 0 }) })
        });
        json!({ "scopes": scopes.collect::<Vec<_>>() })
    }

    pub(super) fn variables(&mut self, asked: Expansion) -> Result<Value> {
        let view = self.nodes.get(asked.variables_reference)?;
        let kind = if view.total.is_some_and(|total| total > PAGE) { "indexed" } else { "named" };
        if asked.filter.is_some_and(|filter| filter != kind) {
            return Ok(json!({ "variables": [] }));
        }
        let count = asked.count.filter(|&count| count > 0);
        let start = view.skip.saturating_add(asked.start.unwrap_or(0));
        let end = start.saturating_add(count.unwrap_or(10 * PAGE).min(limits::FIELDS));
        let (mut variables, total) = self.children(&view.node, start..end)?;
        // An editor that does not page gets a last child that leads on.
        if count.is_none() && end < total {
            let mut rest = leaf("…", format_args!("{} more", crate::text::count(total - end)));
            rest["variablesReference"] = self.nodes.add(View { node: view.node, total: None, skip: end }).into();
            variables.push(rest);
        }
        Ok(json!({ "variables": variables }))
    }

    /// Some children of a node, and how many it has.
    fn children(&mut self, node: &Node, range: Range<u64>) -> Result<(Vec<Value>, u64)> {
        match node {
            Node::Spaces => self.spaces().map(|all| (page(&all, &range).0.cloned().collect(), all.len() as u64)),
            Node::Roots => self.roots().map(|all| (page(&all, &range).0.cloned().collect(), all.len() as u64)),
            Node::Held => self.held(range),
            Node::Types => {
                let histogram = self.cx.call::<methods::HeapHistogram>(HistogramParams::default())?;
                let (types, total) = page(&histogram.types, &range);
                let variable = |it: &TypeCount| {
                    let value = format!("{}, {}", counted(it.count as u64, "object"), size(it.bytes));
                    self.nodes.parent(&it.type_name, value, Node::Instances(it.type_name.clone()), it.count as u64)
                };
                Ok((types.map(variable).collect(), total))
            }
            Node::Instances(name) => {
                let limit = Some(range.end.saturating_add(1));
                let found = self.cx.call::<methods::HeapFind>(FindParams {
                    type_name: Some(name.to_string()),
                    limit,
                    ..Default::default()
                })?;
                let (addresses, total) = page(&found.addresses, &range);
                let variable =
                    |(&address, index)| self.child(&format!("[{index}]"), ObjectArg::Address(address, Some(found.gc)));
                Ok((addresses.zip(range.clone()).map(variable).collect(), total))
            }
            Node::Facts(facts) => {
                Ok((page(facts, &range).0.map(|(name, value)| leaf(name, value)).collect(), facts.len() as u64))
            }
            Node::Objects(objects) => {
                let (objects, total) = page(objects, &range);
                Ok((objects.map(|(name, arg)| self.child(name, arg.clone())).collect(), total))
            }
            Node::Collection(arg) => self.entries(arg, range),
            Node::Object(arg) => {
                let object = self.read(arg.clone(), range.start, range.end - range.start)?;
                Ok((object.fields.iter().map(|field| self.field_variable(field, object.gc)).collect(), object.total))
            }
        }
    }

    fn entries(&mut self, collection: &ObjectArg, range: Range<u64>) -> Result<(Vec<Value>, u64)> {
        let object = self.read(collection.clone(), range.start, range.end - range.start)?;
        let (length, mut variables) = (object.length.unwrap_or(0), Vec::new());
        for Entry { key, value } in object.entries.iter().flatten() {
            let name =
                key.as_ref().map_or_else(|| value.name.clone(), |key| format!("[{}]", short_value(key, object.gc)));
            variables.push(self.field_variable(&Field { name, ..value.clone() }, object.gc));
        }
        if range.contains(&length) {
            variables.push(self.nodes.parent("fields", String::new(), Node::Object(collection.clone()), object.total));
        }
        Ok((variables, length + 1))
    }

    fn spaces(&mut self) -> Result<Vec<Value>> {
        let state = self.cx.call::<methods::HeapGetState>(Empty {})?;
        let mut variables = vec![leaf("phase", cycle(state.phase, state.gc_completed))];
        for Group { name, parts, bytes, used } in groups(&state.spaces) {
            let value = format!("{} of {} {}", size(used), size(bytes), share(used as f64, bytes as f64));
            let fact = |it: &&SpaceInfo| {
                (format!("{}..{}", it.start, it.end), format!("top {}, {} used", it.top, size(it.used)))
            };
            let mut variable =
                self.nodes.parent(name, value, Node::Facts(parts.iter().map(fact).collect()), parts.len() as u64);
            variable["memoryReference"] = json!(parts[0].start);
            variables.push(variable);
        }
        Ok(variables)
    }

    fn roots(&mut self) -> Result<Vec<Value>> {
        let found = self.cx.call::<methods::HeapRoots>(Empty {})?;
        let mut kinds: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for root in &found.roots {
            let name = format!("{}{}", root.name, root.caveat());
            kinds.entry(&root.kind).or_default().push((name, ObjectArg::Address(root.address, Some(found.gc))));
        }
        let group = |(kind, mut roots): (&Arc<str>, Vec<(String, ObjectArg)>)| {
            roots.sort_by(|one, other| one.0.cmp(&other.0));
            let total = roots.len() as u64;
            self.nodes.parent(kind, counted(total, "root"), Node::Objects(roots.into()), total)
        };
        Ok(kinds.into_iter().map(group).collect())
    }

    fn held(&mut self, range: Range<u64>) -> Result<(Vec<Value>, u64)> {
        let all = self.cx.names.all();
        let (handles, total) = page(&all, &range);
        let held = self.cx.call::<methods::RefGet>(HandlesParams { handles: handles.cloned().collect() })?;
        let variable = |it: &Ref| {
            let name = self.cx.names.name(&it.handle);
            let mut variable = match name.parse() {
                Ok(arg) if it.status == ObjectStatus::Live => self.child(&name, arg),
                _ => leaf(&name, format_args!("{}, {}", it.type_name, it.status)),
            };
            variable["evaluateName"] = name.into();
            variable
        };
        Ok((held.refs.iter().map(variable).collect(), total))
    }

    pub(super) fn read(&mut self, arg: ObjectArg, start: u64, count: u64) -> Result<At<Object>> {
        Pick { objects: vec![arg], ..Default::default() }.ask(self.cx, |cx, AddressesParams { addresses, gc }| {
            let address = addresses.first().copied();
            cx.call::<methods::ObjectRead>(ReadObjectParams {
                handle: None,
                address,
                gc,
                start: Some(start),
                count: Some(count),
            })
        })
    }

    pub(super) fn object_variable(&mut self, name: &str, arg: ObjectArg) -> Result<Value> {
        let object = self.read(arg.clone(), 0, 0)?;
        let text = or_blank(object.text.as_ref().map(|text| format!(" {}", brief(text))));
        let length = or_blank(object.length.map(|length| format!(", length {length}:")));
        let value = format!("{} {}{length}{text}", object.type_name, at(object.address, object.gc));
        let arg = if let ObjectArg::Held(_) = arg { arg } else { ObjectArg::Address(object.address, Some(object.gc)) };
        let mut variable = match object.length {
            Some(length) => self.nodes.parent(name, value, Node::Collection(arg), length + 1),
            None => self.nodes.parent(name, value, Node::Object(arg), object.total),
        };
        variable["type"] = Safe(&object.type_name).to_string().into();
        variable["memoryReference"] = json!(object.address);
        Ok(variable)
    }

    /// An object that cannot be read says so itself, and its siblings are still shown.
    fn child(&mut self, name: &str, arg: ObjectArg) -> Value {
        self.object_variable(name, arg).unwrap_or_else(|error| leaf(name, format_args!("<{error}>")))
    }

    pub(super) fn field_variable(&mut self, field: &Field, gc: u64) -> Value {
        let object = pointee(field).ok().map(|address| ObjectArg::Address(address, Some(gc)));
        object.and_then(|arg| self.object_variable(&field.name, arg).ok()).unwrap_or_else(|| {
            let mut variable = leaf(&field.name, field_value(field, gc));
            variable["type"] = json!(field.type_name.as_ref().map(|name| Safe(name).to_string()));
            variable
        })
    }

    /// Tells the editor that its views are out of date.
    pub(super) fn invalidate(&mut self, collected: &Collected) {
        if self.session.editor.supports_invalidated_event == Some(true) {
            self.wire.event("invalidated", json!({ "areas": ["variables"] }));
        }
        let watches_memory = self.session.editor.supports_memory_event == Some(true);
        for moved in collected.moved.iter().filter(|_| watches_memory).take(PAGE as usize) {
            self.wire.event("memory", json!({ "memoryReference": moved.from, "offset": 0, "count": 4096 }));
        }
    }
}
