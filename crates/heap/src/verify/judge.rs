//! Whether a word that leads to no object is damage, and how to say so.

use std::sync::Arc;

use tospace_protocol::{Address, Finding, FindingKind, Root, limits};

use crate::starts::Starts;
use crate::view::holding;
use crate::walk::{Cause, Entry, Pointer, Unparsed};
use crate::{BadCell, EdgeKind, Extent, HeapView, Object, Role, Shape, Types};

pub(super) struct Judge<'a> {
    view: &'a dyn HeapView,
    extents: &'a [Extent],
    shape: Shape,
    types: Arc<dyn Types>,
    starts: Starts,
    unparsed: &'a [Unparsed],
}

impl<'a> Judge<'a> {
    pub fn new(view: &'a dyn HeapView, extents: &'a [Extent], starts: Starts, unparsed: &'a [Unparsed]) -> Self {
        Self { view, extents, shape: view.shape(), types: view.types(), starts, unparsed }
    }

    #[inline]
    pub fn is_object(&self, value: Address) -> bool {
        self.starts.contains(value - self.shape.header_before)
    }

    pub fn bad_cell(&self, unparsed: &Unparsed) -> Option<Finding> {
        let Cause::Bad(bad) = unparsed.cause else { return None };
        let (start, holder) = (unparsed.range.start, unparsed.range.start + self.shape.header_before);
        let (kind, fault) = match bad {
            BadCell::Header => (FindingKind::BadHeader, "is no header"),
            BadCell::Size => (FindingKind::BadSize, "gives an impossible size"),
            BadCell::Busy | BadCell::Unsupported => return None,
        };
        let neighbour = self.object_before(start - 1);
        let (field, bytes) = self.view.head(start).and_then(|head| self.view.decoder().bad_field(&head, bad)).unzip();
        let (slot, width) = bytes.map_or((start, 8), |bytes| (start + bytes.start, bytes.count()));
        let value = self.view.memory().uint(slot, width).ok().map(Address);
        let mut message = match field.zip(value) {
            Some((field, value)) => format!("the {field} of the object at {holder} is {value}, which is impossible"),
            None => format!("what stands for the header of an object at {holder} {fault}"),
        };
        // An overrun would have reached the first word before any other.
        if let Some(before) = neighbour.filter(|before| field.is_none() && self.end(before) == start) {
            message +=
                &format!(": {} just before it may have been overrun, or have a wrong size", self.describe(&before));
        }
        Some(Finding {
            kind,
            holder: Some(holder),
            offset: Some((slot - holder) as i64),
            field: field.map(Into::into),
            value,
            neighbour: neighbour.map(|object| object.address),
            message,
            ..Finding::default()
        })
    }

    pub fn leftover(&self, entry: &Entry, to: Option<Address>) -> Finding {
        let Some(object) = entry.object(&self.shape) else { unreachable!("a forwarder was an object") };
        let message = format!("{} is a forwarder, and no collection of its space is under way", self.describe(&object));
        Finding { value: to, ..self.about(&object, FindingKind::LeftoverForwarder, message) }
    }

    pub fn root(&self, root: &Root) -> Option<Finding> {
        let (_, place) = (!self.is_object(root.address)).then(|| self.fault(root.address, root.weak))??;
        Some(Finding {
            kind: FindingKind::BadRoot,
            holder: root.slot,
            field: Some(root.name.to_string()),
            value: Some(root.address),
            message: format!("the {} root {} holds {}, {place}", root.kind, root.name, root.address),
            ..Finding::default()
        })
    }

    #[cold]
    pub fn field(&self, holder: &Object, pointer: Pointer, findings: &mut Vec<Finding>) {
        let is_weak = matches!(pointer.kind, EdgeKind::Weak | EdgeKind::Ephemeron { .. });
        if findings.len() <= limits::FINDINGS
            && let Some((kind, place)) = self.fault(pointer.value, is_weak)
        {
            findings.push(self.about_field(holder, pointer, kind, &place));
        }
    }

    #[cold]
    pub fn missing_barrier(&self, holder: &Object, pointer: Pointer, findings: &mut Vec<Finding>) {
        if findings.len() <= limits::FINDINGS {
            let space = self.view.space_at(pointer.value).map_or("another space", |space| &space.name);
            let place = format!("which is in {space}, and the collector has no record of that pointer");
            findings.push(self.about_field(holder, pointer, FindingKind::MissingBarrier, &place));
        }
    }

    /// What is wrong with a pointer that leads to no object's address, if anything is.
    fn fault(&self, value: Address, weak: bool) -> Option<(FindingKind, String)> {
        let start = value - self.shape.header_before;
        let Some(space) = self.view.space_at(start).or_else(|| self.view.space_at(value)) else {
            return (!self.view.is_valid_foreign(value))
                .then(|| (FindingKind::WildPointer, "which is outside the heap".into()));
        };
        if holding(self.unparsed, start, |unparsed| &unparsed.range).is_some() {
            return None;
        }
        if let Some(object) = self.object_before(value).filter(|object| value < self.end(object)) {
            let place =
                || format!("which is at offset {} of {}", (value - object.address) as i64, self.describe(&object));
            let allowed = self.view.decoder().allows_interior(&object, value);
            return (!allowed).then(|| (FindingKind::InteriorPointer, place()));
        }
        // A collector may clear weak pointers some time after it has found their targets dead.
        if weak && holding(self.extents, start, |extent| &extent.range).is_some() {
            return None;
        }
        let (kind, mut place) = match space.role {
            Role::Vacated => {
                (FindingKind::StalePointer, format!("which is in {}, a space that was vacated", space.name))
            }
            _ => (FindingKind::FreePointer, format!("which is free memory in {}", space.name)),
        };
        if let Some(to) = self.view.stale_forwarding(value).filter(|&to| self.view.space_at(to).is_some()) {
            place += &format!("; a forwarding word there leads to {to}");
        }
        Some((kind, place))
    }

    fn about_field(&self, holder: &Object, pointer: Pointer, kind: FindingKind, place: &str) -> Finding {
        let offset = pointer.slot - holder.address;
        let field = self.types.field_at(holder, offset);
        let name = field.clone().unwrap_or_else(|| format!("offset {offset}"));
        let message = format!("{name} of {} holds {}, {place}", self.describe(holder), pointer.value);
        Finding { offset: Some(offset as i64), field, value: Some(pointer.value), ..self.about(holder, kind, message) }
    }

    fn about(&self, holder: &Object, kind: FindingKind, message: String) -> Finding {
        let before = self.starts.at_or_before(holder.address - self.shape.header_before - 1);
        Finding {
            kind,
            holder: Some(holder.address),
            holder_type: Some(self.types.name(holder.type_id)),
            neighbour: before.map(|start| start + self.shape.header_before),
            message,
            ..Finding::default()
        }
    }

    /// The last object whose cell starts at or before an address.
    fn object_before(&self, address: Address) -> Option<Object> {
        let start = self.starts.at_or_before(address)?;
        let cell = self.view.decoder().cell(start, &self.view.head(start)?).ok()?;
        Entry { start, size: cell.size, kind: cell.kind }.object(&self.shape)
    }

    fn end(&self, object: &Object) -> Address {
        object.address - self.shape.header_before + object.size
    }

    fn describe(&self, object: &Object) -> String {
        format!("the {} at {}", self.types.name(object.type_id), object.address)
    }
}
