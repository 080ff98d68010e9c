//! Exception filters, which are the collector's phases, and data breakpoints, which are the moving watchpoints.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};
use tospace_protocol::*;

use super::{Adapter, arguments};
use crate::commands::pick::{Pick, hold};
use crate::context::Result;
use crate::target::invalid;
use crate::text::Safe;

#[derive(Default)]
pub struct Breakpoints {
    phases: Vec<Phase>,
    /// By data id, which has the form `$1.field`.
    watches: BTreeMap<String, (i64, Watch)>,
}

arguments! {
    pub struct Filters {
        filters: Vec<Phase>,
    }

    pub struct DataQuery {
        variables_reference: Option<i64>,
        name: String,
    }

    pub struct DataBreakpoints {
        breakpoints: Vec<DataBreakpoint>,
    }

    struct DataBreakpoint {
        data_id: String,
        access_type: Option<String>,
    }
}

pub fn filters() -> Value {
    json!([
        { "filter": Phase::Analyzing, "label": "Collection begins", "description": "The collector starts to find what lives" },
        { "filter": Phase::Reclaiming, "label": "Collection reclaims", "description": "The verdict is in, and old copies can still be seen" },
        { "filter": Phase::Mutating, "label": "Collection ends", "description": "The program is about to go on" },
    ])
}

/// Editors send their source breakpoints to every adapter.
pub fn decline(arguments: &Map<String, Value>) -> Value {
    let asked = arguments.get("breakpoints").and_then(Value::as_array).map_or(0, Vec::len);
    let declined = json!({ "verified": false, "message": "tospace stops at collections and at writes, not at code" });
    json!({ "breakpoints": vec![declined; asked] })
}

fn is_same(one: &Watch, other: &Watch) -> bool {
    (&one.handle, one.offset) == (&other.handle, other.offset)
}

impl Breakpoints {
    pub fn ids_of(&self, hit: &Watch) -> Vec<i64> {
        self.watches.values().filter(|(_, watch)| is_same(watch, hit)).map(|(id, _)| *id).collect()
    }
}

impl Adapter<'_> {
    pub(super) fn set_phases(&mut self, arguments: Filters) -> Result<Value> {
        let was_empty = std::mem::replace(&mut self.breakpoints.phases, arguments.filters).is_empty();
        let is_needless = was_empty && self.breakpoints.phases.is_empty();
        let refusal = if is_needless { None } else { self.apply_phases().err() };
        let verdict = json!({ "verified": refusal.is_none(), "message": refusal.map(|error| error.message) });
        Ok(json!({ "breakpoints": vec![verdict; self.breakpoints.phases.len()] }))
    }

    fn apply_phases(&mut self) -> Result {
        if self.cx.is_live() {
            self.cx.call::<methods::TargetStopAt>(StopAtParams { phases: self.breakpoints.phases.clone() })?;
        }
        Ok(())
    }

    /// Filters that were set before there was a target are no reason to refuse one.
    pub(super) fn apply_phases_quietly(&mut self) {
        if let Some(Err(error)) = (!self.breakpoints.phases.is_empty()).then(|| self.apply_phases()) {
            self.wire.output("important", &format!("cannot stop at collections: {}\n", Safe(error)));
        }
    }

    /// Takes hold of the object, since the data id must outlast its address.
    pub(super) fn data_breakpoint_info(&mut self, query: DataQuery) -> Value {
        let mut find = || -> Result<Value> {
            crate::commands::follow::require_live(self.cx)?;
            let (arg, field) = match query.variables_reference.filter(|&reference| reference > 0) {
                Some(reference) => (self.nodes.object(reference)?, &*query.name),
                None => self.owner_and_field(&query.name)?,
            };
            let pick = Pick { objects: vec![arg], ..Default::default() };
            let handle = hold(self.cx, &pick)?.answer.refs.pop().unwrap_or_default().handle;
            let id = format!("{}.{field}", self.cx.names.name(&handle));
            let description = Safe(format_args!("{field} of {}", self.cx.names.label(&handle))).to_string();
            Ok(json!({ "dataId": id, "description": description, "accessTypes": ["write"], "canPersist": false }))
        };
        find().unwrap_or_else(|error| json!({ "dataId": null, "description": error.message }))
    }

    pub(super) fn set_data_breakpoints(&mut self, arguments: DataBreakpoints) -> Value {
        let is_wanted = |id: &String| arguments.breakpoints.iter().any(|wanted| wanted.data_id == *id);
        let (kept, dropped): (BTreeMap<_, _>, _) =
            std::mem::take(&mut self.breakpoints.watches).into_iter().partition(|it| is_wanted(&it.0));
        self.breakpoints.watches = kept;
        for (_, Watch { handle, offset, .. }) in dropped.into_values() {
            // It may have ended already, with its object or by a command in the console.
            let _ = self.cx.call::<methods::WatchRemove>(WatchParams { handle, field: None, offset: Some(offset) });
        }
        let verdict = |wanted: &DataBreakpoint| match self.watch(wanted) {
            Ok(id) => json!({ "id": id, "verified": true }),
            Err(error) => json!({ "verified": false, "message": error.message }),
        };
        json!({ "breakpoints": arguments.breakpoints.iter().map(verdict).collect::<Vec<_>>() })
    }

    fn watch(&mut self, wanted: &DataBreakpoint) -> Result<i64> {
        if wanted.access_type.as_ref().is_some_and(|access| access != "write") {
            return Err(invalid("only writes can be watched"));
        }
        if let Some((id, _)) = self.breakpoints.watches.get(&wanted.data_id) {
            return Ok(*id);
        }
        let parts =
            || wanted.data_id.strip_prefix('$')?.split_once('.').and_then(|it| Some((it.0.parse().ok()?, it.1)));
        let (number, field) = parts().ok_or_else(|| invalid("this data id is not from `dataBreakpointInfo`"))?;
        let params = WatchParams { handle: self.cx.names.handle(number)?, field: Some(field.into()), offset: None };
        let (watch, id) = (self.cx.call::<methods::WatchAdd>(params)?, self.nodes.next_id());
        self.breakpoints.watches.insert(wanted.data_id.clone(), (id, watch));
        Ok(id)
    }

    pub(super) fn watch_ended(&mut self, ended: &WatchEnded) {
        for id in self.breakpoints.ids_of(&ended.watch) {
            let breakpoint =
                json!({ "id": id, "verified": false, "message": format!("the object is {}", ended.status) });
            self.wire.event("breakpoint", json!({ "reason": "changed", "breakpoint": breakpoint }));
        }
        self.breakpoints.watches.retain(|_, (_, watch)| !is_same(watch, &ended.watch));
    }
}
