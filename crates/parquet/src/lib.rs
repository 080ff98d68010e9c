//! The graph as Parquet tables, for questions in SQL.

mod texts;
mod writer;

use std::io::Write;

use parquet::errors::ParquetError;
use rustc_hash::FxHashMap;
use tospace_graph::{Classes, Graph, ObjectRow, ReferenceRow};
use tospace_heap::{ByType, HeapError, Object, TypeId};
use tospace_job::Job;
use tospace_protocol::{Address, Error, ErrorKind};

use self::texts::{Dictionary, Text};
use self::writer::{Kind, Writer};

#[derive(Debug, thiserror::Error)]
pub enum TableError {
    #[error("cannot write a Parquet table: {0}")]
    Parquet(#[from] ParquetError),
    #[error(transparent)]
    Heap(#[from] HeapError),
}

impl From<TableError> for Error {
    fn from(error: TableError) -> Self {
        match error {
            TableError::Parquet(_) => Self::new(ErrorKind::Io, error),
            TableError::Heap(error) => error.into(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Table {
    Objects,
    References,
    Roots,
}

impl Table {
    pub const ALL: [Self; 3] = [Self::Objects, Self::References, Self::Roots];

    pub fn file_name(self) -> &'static str {
        match self {
            Self::Objects => "objects.parquet",
            Self::References => "refs.parquet",
            Self::Roots => "roots.parquet",
        }
    }

    /// Writes one table. None holds the contents of a string, an array or a number.
    pub fn write(
        self,
        graph: &Graph,
        classes: &Classes,
        output: impl Write + Send,
        job: &Job,
    ) -> Result<(), TableError> {
        match self {
            Self::Objects => write_objects(graph, classes, output, job),
            Self::References => write_references(graph, classes, output, job),
            Self::Roots => Ok(write_roots(graph, output)?),
        }
    }
}

fn write_objects(graph: &Graph, classes: &Classes, output: impl Write + Send, job: &Job) -> Result<(), TableError> {
    let columns = [
        ("address", Kind::Number),
        ("type", Kind::Text),
        ("size", Kind::Number),
        ("reachable", Kind::Flag),
        ("retained", Kind::Number),
        ("dominator", Kind::Number),
        ("class_name", Kind::Text),
        ("loader", Kind::Number),
    ];
    let (mut table, mut known) = (Writer::new(columns, output)?, ByType::<Option<(Text, Address)>>::default());
    let nameless = table.dictionary.intern("");
    graph.for_each_object(job, |ObjectRow { object, retained, dominator }| {
        let (type_name, loader) = *known.slot(object.type_id).get_or_insert_with(|| {
            (table.dictionary.intern(&graph.types().name(object.type_id)), classes.loader(object.type_id))
        });
        let class_name = classes.name(&object).map_or(nameless, |name| table.dictionary.intern(name));
        let (reachable, retained) = (retained.is_some().into(), retained.unwrap_or(0));
        let row = [object.address.0, type_name, object.size, reachable, retained, dominator.0, class_name, loader.0];
        Ok::<_, TableError>(table.push(row)?)
    })?;
    Ok(table.finish()?)
}

fn write_references(graph: &Graph, classes: &Classes, output: impl Write + Send, job: &Job) -> Result<(), TableError> {
    let columns = [("source", Kind::Number), ("field", Kind::Text), ("target", Kind::Number), ("weak", Kind::Flag)];
    let (mut table, mut fields) = (Writer::new(columns, output)?, FieldNames::default());
    graph.for_each_reference(job, |ReferenceRow { source, offset, target, weak }| {
        let field = match classes.field(&source, offset) {
            Some(name) => table.dictionary.intern(name),
            None => fields.get(graph, &source, offset, &mut table.dictionary),
        };
        Ok::<_, TableError>(table.push([source.address.0, field, target.0, weak.into()])?)
    })?;
    Ok(table.finish()?)
}

fn write_roots(graph: &Graph, output: impl Write + Send) -> Result<(), ParquetError> {
    let columns = [
        ("kind", Kind::Text),
        ("name", Kind::Text),
        ("target", Kind::Number),
        ("conservative", Kind::Flag),
        ("thread", Kind::Number),
    ];
    let mut table = Writer::new(columns, output)?;
    for root in graph.roots() {
        let [kind, name] = [&root.kind, &root.name].map(|text| table.dictionary.intern(text));
        table.push([kind, name, root.address.0, root.conservative.into(), root.thread.unwrap_or(0).into()])?;
    }
    table.finish()
}

/// Asks the runtime once for each field of a type.
#[derive(Default)]
struct FieldNames {
    fields: FxHashMap<(TypeId, Option<u64>), Text>,
    /// The lowest offset that is known to be an element's.
    elements: ByType<Option<(u64, Text)>>,
}

impl FieldNames {
    /// Every element is `[]`, so that rows can be grouped by field.
    #[inline]
    fn get(&mut self, graph: &Graph, object: &Object, offset: Option<u64>, dictionary: &mut Dictionary) -> Text {
        let elements = self.elements.slot(object.type_id);
        if let Some((_, text)) = elements.filter(|&(first, _)| offset >= Some(first)) {
            return text;
        }
        *self.fields.entry((object.type_id, offset)).or_insert_with(|| {
            let name = graph.field_name(object, offset);
            let index = name.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')?.parse::<u64>().ok());
            match index.and(offset) {
                Some(offset) => elements.insert((offset, dictionary.intern("[]"))).1,
                None => dictionary.intern(&name),
            }
        })
    }
}
