//! Paths through collections that only their layout tells.

use tospace_heap::{HeapError, Leads, TypeKind, Value};

use crate::Node;
use crate::analysis::{Analysis, TypeInfo};
use crate::path::{ANY_ENTRY, ANY_KEY, Detail, KEY_LENGTH, Step};

impl Analysis<'_> {
    /// Gives the steps of such collections the kinds that typed ones have, and folds each into its entry.
    pub(crate) fn fold_untyped(&self, steps: &mut [Step], detail: Detail) -> Result<(), HeapError> {
        let Some(untyped) = self.untyped.as_deref() else { return Ok(()) };
        let mut head = 0;
        while head < steps.len() {
            let mut at = head;
            if let Some(layout) = untyped.laid_out_as(&self.graph.object(steps[head].node)) {
                steps[head].info =
                    TypeInfo { name: self.name_id(layout.name.into()), kind: TypeKind::Collection(layout.kind) };
                let mut leads = Leads::Part;
                while let (Leads::Part, Some(field)) = (&leads, &steps[at].link.field) {
                    leads = untyped.leads(&layout, &self.graph.object(steps[at].node), field)?;
                    if leads == Leads::Part {
                        at += 1;
                        steps[at].info.kind = TypeKind::CollectionPart;
                        steps[at].link.internal = (at + 1 < steps.len()).then_some(true);
                    }
                }
                // Links that were left out may have led into another collection.
                let is_whole = steps[head..=at].iter().all(|step| step.link.repeats.is_none());
                let spelled = |key: &Value| untyped.spell(key, KEY_LENGTH);
                let key = match leads {
                    Leads::Key if is_whole => Some(ANY_KEY.into()),
                    // A number in brackets is a field's index.
                    Leads::Value(Some(key)) if is_whole && detail == Detail::Instance && !self.redact => spelled(&key)
                        .map(|it| if it.starts_with('"') { format!("[{it}]") } else { format!("[key {it}]") }),
                    _ => None,
                };
                steps[head].link.key = (head + 1 < steps.len()).then(|| key.unwrap_or(ANY_ENTRY.into()));
            }
            head = at + 1;
        }
        Ok(())
    }

    /// How many entries some nodes have together, if each is such a collection and can be read to its end.
    pub(crate) fn untyped_entries(&self, nodes: impl Iterator<Item = Node>) -> Option<u64> {
        let untyped = self.untyped.as_deref()?;
        nodes.map(|node| untyped.length(&self.graph.object(node), self.job).ok()?).sum()
    }
}
