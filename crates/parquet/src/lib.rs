//! The graph as Parquet tables, for questions in SQL.

use std::io::Write;
use std::sync::Arc;

use parquet::basic::{Compression, Encoding};
use parquet::data_type::{BoolType, ByteArray, ByteArrayType, DataType, Int64Type};
use parquet::errors::ParquetError;
use parquet::file::metadata::KeyValue;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::writer::{SerializedFileWriter, SerializedRowGroupWriter};
use parquet::schema::parser::parse_message_type;
use rustc_hash::FxHashMap;
use tospace_graph::{Classes, Graph, ObjectRow, ReferenceRow};
use tospace_heap::HeapError;
use tospace_job::Job;
use tospace_protocol::{Address, Error, ErrorKind};

const ROW_GROUP: usize = 1 << 18;
/// Stands in each file's metadata. It rises if a column's meaning changes.
const FORMAT_VERSION: &str = "1";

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

    /// Addresses are signed, which Spark needs, and which every user-space address fits.
    fn columns(self) -> &'static [(&'static str, Kind)] {
        use Kind::*;
        match self {
            Self::Objects => &[
                ("address", Number),
                ("type", Text),
                ("size", Number),
                ("reachable", Flag),
                ("retained", Number),
                ("dominator", Number),
                ("class_name", Text),
                ("loader", Number),
            ],
            Self::References => &[("source", Number), ("field", Text), ("target", Number), ("weak", Flag)],
            Self::Roots => {
                &[("kind", Text), ("name", Text), ("target", Number), ("conservative", Flag), ("thread", Number)]
            }
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Number,
    Text,
    Flag,
}

enum Value {
    Number(u64),
    Text(ByteArray),
    Flag(bool),
}

impl From<Address> for Value {
    fn from(address: Address) -> Self {
        Self::Number(address.0)
    }
}

/// One column of the row group at hand. Only the vector of its kind is used.
#[derive(Default)]
struct Values {
    numbers: Vec<i64>,
    texts: Vec<ByteArray>,
    flags: Vec<bool>,
}

struct Rows<W: Write + Send> {
    table: Table,
    file: SerializedFileWriter<W>,
    columns: Vec<Values>,
    count: usize,
}

impl<W: Write + Send> Rows<W> {
    fn new(table: Table, output: W) -> Result<Self, ParquetError> {
        let mut properties = WriterProperties::builder()
            .set_compression(Compression::SNAPPY)
            .set_statistics_enabled(EnabledStatistics::Chunk)
            .set_key_value_metadata(Some(vec![KeyValue::new("tospace.format".into(), FORMAT_VERSION.to_owned())]));
        let mut schema = String::new();
        for &(name, kind) in table.columns() {
            schema += &match kind {
                Kind::Number => format!("required int64 {name};"),
                Kind::Text => format!("required binary {name} (STRING);"),
                Kind::Flag => format!("required boolean {name};"),
            };
            if kind == Kind::Number {
                properties = properties.set_column_dictionary_enabled(name.into(), false);
                properties = properties.set_column_encoding(name.into(), Encoding::DELTA_BINARY_PACKED);
            }
        }
        let schema = Arc::new(parse_message_type(&format!("message schema {{ {schema} }}"))?);
        let file = SerializedFileWriter::new(output, schema, Arc::new(properties.build()))?;
        Ok(Self { table, file, columns: table.columns().iter().map(|_| Values::default()).collect(), count: 0 })
    }

    #[inline]
    fn push<const COLUMNS: usize>(&mut self, row: [Value; COLUMNS]) -> Result<(), ParquetError> {
        for (column, value) in self.columns.iter_mut().zip(row) {
            match value {
                Value::Number(number) => column.numbers.push(number as i64),
                Value::Text(text) => column.texts.push(text),
                Value::Flag(flag) => column.flags.push(flag),
            }
        }
        self.count += 1;
        if self.count == ROW_GROUP { self.flush() } else { Ok(()) }
    }

    fn flush(&mut self) -> Result<(), ParquetError> {
        let mut group = self.file.next_row_group()?;
        for (values, (_, kind)) in self.columns.iter_mut().zip(self.table.columns()) {
            match kind {
                Kind::Number => write_column::<Int64Type, W>(&mut group, &mut values.numbers)?,
                Kind::Text => write_column::<ByteArrayType, W>(&mut group, &mut values.texts)?,
                Kind::Flag => write_column::<BoolType, W>(&mut group, &mut values.flags)?,
            }
        }
        self.count = 0;
        group.close().map(drop)
    }

    fn finish(mut self) -> Result<(), ParquetError> {
        if self.count > 0 {
            self.flush()?;
        }
        self.file.close().map(drop)
    }
}

fn write_column<T: DataType, W: Write + Send>(
    group: &mut SerializedRowGroupWriter<'_, W>,
    values: &mut Vec<T::T>,
) -> Result<(), ParquetError> {
    let mut column = group.next_column()?.expect("the schema has this column");
    column.typed::<T>().write_batch(values, None, None)?;
    values.clear();
    column.close()
}

impl Table {
    /// Writes one table. None holds the contents of a string, an array or a number.
    pub fn write(
        self,
        graph: &Graph,
        classes: &Classes,
        output: impl Write + Send,
        job: &Job,
    ) -> Result<(), TableError> {
        let mut rows = Rows::new(self, output)?;
        match self {
            Self::Objects => write_objects(graph, classes, &mut rows, job)?,
            Self::References => write_references(graph, classes, &mut rows, job)?,
            Self::Roots => {
                for root in graph.roots() {
                    let [kind, name] = [&root.kind, &root.name].map(|text| Value::Text((**text).into()));
                    let thread = Value::Number(root.thread.unwrap_or(0).into());
                    rows.push([kind, name, root.address.into(), Value::Flag(root.conservative), thread])?;
                }
            }
        }
        Ok(rows.finish()?)
    }
}

fn write_objects(
    graph: &Graph,
    classes: &Classes,
    rows: &mut Rows<impl Write + Send>,
    job: &Job,
) -> Result<(), TableError> {
    let (types, mut names) = (graph.types(), FxHashMap::<_, (ByteArray, Option<Address>)>::default());
    let nameless = ByteArray::from("");
    graph.for_each_object(job, |ObjectRow { object, retained, dominator }| {
        let describe = || ((*types.name(object.type_id)).into(), classes.loaders.get(&object.type_id).copied());
        let (type_name, loader) = names.entry(object.type_id).or_insert_with(describe).clone();
        let name =
            Value::Text(classes.names.get(&object.address).map_or(nameless.clone(), |name| name.as_str().into()));
        let loader = loader.unwrap_or_default().into();
        let reachable = Value::Flag(retained.is_some());
        let [size, retained, dominator] = [object.size, retained.unwrap_or(0), dominator.0].map(Value::Number);
        Ok(rows.push([
            object.address.into(),
            Value::Text(type_name),
            size,
            reachable,
            retained,
            dominator,
            name,
            loader,
        ])?)
    })
}

fn write_references(
    graph: &Graph,
    classes: &Classes,
    rows: &mut Rows<impl Write + Send>,
    job: &Job,
) -> Result<(), TableError> {
    let mut names = FxHashMap::<String, ByteArray>::default();
    graph.for_each_reference(classes, job, |ReferenceRow { source, field, target, weak }| {
        let name = names.entry(field).or_insert_with_key(|name| name.as_str().into()).clone();
        Ok(rows.push([source.into(), Value::Text(name), target.into(), Value::Flag(weak)])?)
    })
}
