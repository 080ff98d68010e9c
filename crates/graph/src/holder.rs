//! The field to blame for an object.

use tospace_heap::TypeKind;
use tospace_protocol::RootClass;

use crate::analysis::Analysis;
use crate::path::{ANY_ENTRY, Path, Step, internals_end};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum HolderKind {
    /// A static field, a global, or another root that lasts.
    Root,
    Frame,
    ThreadLocal,
    /// An instance field of one of the application's types.
    Field,
}

/// Equal for objects that are held in the same way.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Holder {
    pub kind: HolderKind,
    /// `Type.field`, or a root.
    pub name: String,
    /// The library's fields and the entries that lead from there to the object.
    pub tail: String,
    /// For a field: the thread-local variable that leads to its object, if one does.
    pub variable: Option<String>,
}

impl Holder {
    fn new(kind: HolderKind, name: String, tail: String) -> Self {
        Self { kind, name, tail, variable: None }
    }

    pub fn expression(&self) -> String {
        format!("{}{}", self.name, self.tail)
    }
}

impl Step {
    /// The variable whose value the path takes, if this is a thread's map of them.
    fn thread_local(&self) -> Option<String> {
        let key = self.link.key.as_ref().filter(|_| self.info.kind == TypeKind::ThreadLocalMap)?;
        // An entry outlives its variable, and then has no key.
        Some(if key == ANY_ENTRY { "<unreachable>" } else { key.strip_prefix('[')?.strip_suffix(']')? }.into())
    }
}

impl Path {
    /// The collection that step `at` is part of, or else that step.
    pub fn outermost(&self, at: usize) -> usize {
        let steps = &self.steps[..=at];
        let mut start = self.anchor().1.min(at);
        while internals_end(steps, start) <= at {
            start = internals_end(steps, start);
        }
        start
    }

    /// The collection or array of which step `at` is an entry, if it is one. A thread's own map does not count.
    pub fn container(&self, at: usize) -> Option<usize> {
        let before = at.checked_sub(1).filter(|&before| before >= self.anchor().1)?;
        let step = &self.steps[before];
        let is_element = step.link.field.as_ref().is_some_and(|field| field.starts_with('['));
        let container = (is_element || step.link.internal.is_some()).then(|| self.outermost(before))?;
        let Step { info, link, .. } = &self.steps[container];
        // A part in which an object keeps some of its fields is no container.
        (info.kind != TypeKind::ThreadLocalMap && link.internal.is_none()).then_some(container)
    }
}

impl Analysis<'_> {
    /// The nearest field before step `end` that an application's author wrote, or else the path's static or root.
    /// The links of a list or a tree are passed over, as it is their head that someone holds.
    pub(crate) fn holder(&self, path: &Path, end: usize) -> Holder {
        let anchor = path.steps[..end].iter().rposition(|step| step.static_field.is_some());
        let root = anchor.and_then(|at| path.steps[at].static_field.as_ref()).unwrap_or(&path.root);
        let first = anchor.map_or(0, |at| at + 1);
        for at in (first..end).rev() {
            let step = &path.steps[at];
            let field = step.link.field.as_deref().unwrap_or_default();
            if let Some(name) = step.thread_local() {
                return Holder::new(HolderKind::ThreadLocal, name, path.tail(at + 1..end));
            }
            let is_recursive =
                path.steps[first..=end].iter().filter(|it| it.info.name == step.info.name).nth(1).is_some();
            if is_recursive || step.link.internal.is_some() || field.starts_with(['[', '<', '+']) {
                continue;
            }
            let libraries = self.libraries.as_deref();
            let declaring = libraries.and_then(|it| it.declaring_type(self.graph.type_and_size(step.node).0, field));
            let declaring = declaring.unwrap_or_else(|| self.spelled(step.info.name));
            if !libraries.is_some_and(|it| it.is_library(&declaring)) {
                let name = format!("{declaring}.{field}");
                let variable = path.steps[first..at].iter().rev().find_map(Step::thread_local);
                return Holder { kind: HolderKind::Field, name, tail: path.tail(at + 1..end), variable };
            }
        }
        let kind = if root.is_frame() { HolderKind::Frame } else { HolderKind::Root };
        let (name, tail) = (root.anonymous(), path.tail(first..end));
        match root.class() {
            RootClass::Named if root.is_variable() || tail.is_empty() || first > 0 => {
                Holder::new(kind, name.name.to_string(), tail)
            }
            _ if tail.is_empty() => Holder::new(kind, name.to_string(), tail),
            _ => {
                let tail = format!(": {}{tail}", path.steps[0].link.object());
                Holder::new(kind, name.to_string(), tail)
            }
        }
    }
}
