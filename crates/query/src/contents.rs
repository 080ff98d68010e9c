//! Objects as their libraries mean them, or field by field where the runtime says nothing of its libraries.

use std::cell::RefCell;
use std::ops::ControlFlow;

use tospace_heap::{CollectionEntry, HeapError, HeapView, Libraries, Object, Scanner, UntypedCollections, Value};
use tospace_job::Job;
use tospace_protocol::{self as wire, Address};

/// Characters of the text of an object that a value points to.
const SHORT_TEXT: usize = 80;
/// An object with more fields than this is an array, whose few named fields come first.
const MOST_FIELDS: u64 = 1000;

/// One worker's reader of objects.
pub struct Contents<'a> {
    pub view: &'a dyn HeapView,
    pub libraries: Box<dyn Libraries + 'a>,
    pub(crate) untyped: Option<Box<dyn UntypedCollections + 'a>>,
}

impl<'a> Contents<'a> {
    pub fn new(view: &'a dyn HeapView) -> Self {
        let plain = || Box::new(Plain { view, decoder: RefCell::new(view.decoder()) }) as _;
        Self { view, libraries: view.libraries().unwrap_or_else(plain), untyped: view.untyped_collections() }
    }

    /// A value as a field is shown, with the type and the text of what it points to.
    pub fn describe(&self, name: String, value: Value) -> wire::Field {
        let object = value.target().and_then(|pointer| self.libraries.object_at(pointer));
        let type_name = object.map(|object| self.view.types().name(object.type_id));
        // A neighbour that cannot be read does not spoil the answer.
        let text = object.and_then(|object| self.view.text(&object, SHORT_TEXT).ok()?);
        tospace_heap::Field { name, offset: 0, size: 0, value, type_name, text }.into()
    }

    pub(crate) fn field_names(&self, object: &Object) -> Vec<String> {
        let fields = self.view.fields(object, 0..MOST_FIELDS).map(|(fields, _)| fields).unwrap_or_default();
        fields.into_iter().map(|field| field.name).filter(|name| !name.starts_with('[')).collect()
    }

    /// An element comes at its index or, after a few named fields, a little later.
    pub(crate) fn element(&self, array: &Object, index: u64) -> Result<Option<Value>, HeapError> {
        let name = format!("[{index}]");
        for reach in [1, MOST_FIELDS] {
            let (fields, _) = self.view.fields(array, index..index.saturating_add(reach))?;
            if let Some(element) = fields.into_iter().find(|field| field.name == name) {
                return Ok(Some(element.value));
            }
        }
        Ok(None)
    }

    /// The first thing that `pick` makes of an entry and its index.
    pub(crate) fn find_entry<T>(
        &self,
        collection: &Object,
        job: &Job,
        mut pick: impl FnMut(u64, CollectionEntry) -> Option<T>,
    ) -> Result<Option<T>, HeapError> {
        let (mut index, mut picked) = (0, None);
        let mut each = |entry| {
            picked = pick(index, entry);
            index += 1;
            if picked.is_some() || job.check().is_err() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };
        match &self.untyped {
            Some(untyped) => untyped.entries(collection, &mut each)?,
            None => self.libraries.entries(collection, &mut each)?,
        }
        job.check()?;
        Ok(picked)
    }
}

/// Gives an object that is a collection its length, and `count` entries from index `start`.
pub fn add_entries(
    view: &dyn HeapView,
    read: &mut wire::Object,
    start: u64,
    count: u64,
    job: &Job,
) -> Result<(), HeapError> {
    let contents = Contents::new(view);
    let Some(object) = contents.libraries.object_at(read.address) else { return Ok(()) };
    let mut entries = Vec::new();
    let length = match &contents.untyped {
        Some(untyped) => {
            read.laid_out_as = untyped.laid_out_as(&object).map(|layout| layout.name.into());
            untyped.length(&object, job)
        }
        None => contents.libraries.size(&object).map(|size| size.map(|size| size.length)),
    };
    let outcome = length.and_then(|length| {
        read.length = length;
        contents.find_entry(&object, job, |index, CollectionEntry { key, value }| {
            if index >= start && index - start < count {
                let describe = |value| contents.describe(format!("[{index}]"), value);
                entries.push(wire::Entry { key: key.map(describe), value: describe(value) });
            }
            (index + 1 >= start.saturating_add(count)).then_some(())
        })
    });
    job.check()?;
    if let Err(error) = outcome {
        read.completeness.lack(format_args!("the collection's entries cannot all be read: {error}"));
    }
    read.entries = read.length.map(|_| entries);
    Ok(())
}

struct Plain<'a> {
    view: &'a dyn HeapView,
    decoder: RefCell<Box<dyn Scanner + 'a>>,
}

impl Libraries for Plain<'_> {
    fn object_at(&self, pointer: Address) -> Option<Object> {
        tospace_heap::object_at(self.view, &mut **self.decoder.borrow_mut(), pointer)
    }

    fn field(&self, object: &Object, name: &str) -> Result<Option<Value>, HeapError> {
        let (fields, _) = self.view.fields(object, 0..MOST_FIELDS)?;
        Ok(fields.into_iter().rfind(|field| field.name == name).map(|field| field.value))
    }

    /// The object's text, read back as a number or a string.
    fn scalar(&self, object: &Object, limit: usize) -> Result<Option<Value>, HeapError> {
        use tospace_expression::{Expression, parse};
        Ok(self.view.text(object, limit)?.map(|text| match (text.parse(), text.parse(), parse(&text)) {
            (Ok(integer), ..) => Value::Integer(integer),
            (_, Ok(float), _) => Value::Float(float),
            (.., Ok(Expression::Text(bare))) => Value::Text(bare),
            _ => Value::Text(text),
        }))
    }
}
