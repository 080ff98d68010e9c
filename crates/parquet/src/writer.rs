//! Gathers rows into row groups, and encodes a group's columns on every core.

use std::io::Write;
use std::sync::Arc;

use bytes::Bytes;
use parquet::basic::{Compression, Encoding};
use parquet::column::writer::{ColumnCloseResult, ColumnWriterImpl};
use parquet::data_type::{BoolType, DataType, Int64Type};
use parquet::errors::ParquetError;
use parquet::file::metadata::KeyValue;
use parquet::file::properties::{EnabledStatistics, WriterProperties, WriterPropertiesPtr};
use parquet::file::writer::{SerializedFileWriter, SerializedPageWriter, TrackedWrite};
use parquet::schema::parser::parse_message_type;
use parquet::schema::types::ColumnDescPtr;
use rayon::prelude::*;

use crate::texts::Dictionary;

const ROW_GROUP: usize = 1 << 18;
/// Stands in each file's metadata. It rises if a column's meaning changes.
const FORMAT_VERSION: &str = "1";

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Number,
    Text,
    Flag,
}

pub struct Writer<W: Write + Send, const COLUMNS: usize> {
    pub dictionary: Dictionary,
    file: SerializedFileWriter<W>,
    kinds: [Kind; COLUMNS],
    /// The row group at hand.
    columns: [Vec<u64>; COLUMNS],
    rows: usize,
}

impl<W: Write + Send, const COLUMNS: usize> Writer<W, COLUMNS> {
    /// Numbers are signed, which Spark needs, and which every user-space address fits.
    pub fn new(columns: [(&str, Kind); COLUMNS], output: W) -> Result<Self, ParquetError> {
        let mut properties = WriterProperties::builder()
            .set_compression(Compression::SNAPPY)
            .set_dictionary_enabled(false)
            .set_statistics_enabled(EnabledStatistics::Chunk)
            .set_offset_index_disabled(true)
            .set_key_value_metadata(Some(vec![KeyValue::new("tospace.format".into(), FORMAT_VERSION.to_owned())]));
        let mut schema = String::new();
        for (name, kind) in columns {
            schema += &match kind {
                Kind::Number => format!("required int64 {name};"),
                Kind::Text => format!("required binary {name} (STRING);"),
                Kind::Flag => format!("required boolean {name};"),
            };
            if kind == Kind::Number {
                properties = properties.set_column_encoding(name.into(), Encoding::DELTA_BINARY_PACKED);
            }
        }
        let schema = Arc::new(parse_message_type(&format!("message schema {{ {schema} }}"))?);
        let file = SerializedFileWriter::new(output, schema, Arc::new(properties.build()))?;
        let (kinds, columns) = (columns.map(|(_, kind)| kind), columns.map(|_| vec![0; ROW_GROUP]));
        Ok(Self { dictionary: Dictionary::default(), file, kinds, columns, rows: 0 })
    }

    /// A text is given as its number in the dictionary, and a flag as 0 or 1.
    #[inline(always)]
    pub fn push(&mut self, row: [u64; COLUMNS]) -> Result<(), ParquetError> {
        self.columns.iter_mut().zip(row).for_each(|(column, value)| column[self.rows] = value);
        self.rows += 1;
        if self.rows == ROW_GROUP { self.flush() } else { Ok(()) }
    }

    #[inline(never)]
    fn flush(&mut self) -> Result<(), ParquetError> {
        let (properties, dictionary) = (self.file.properties(), &self.dictionary);
        let encode = |(column, kind, schema): (&mut Vec<u64>, Kind, &ColumnDescPtr)| {
            let (values, mut bytes) = (&mut column[..self.rows], TrackedWrite::new(Vec::new()));
            let (mut pages, schema) = (SerializedPageWriter::new(&mut bytes), schema.clone());
            let chunk = match kind {
                Kind::Number => write_chunk::<Int64Type>(bytemuck::cast_slice(values), schema, properties, pages),
                Kind::Flag => write_chunk::<BoolType>(
                    &Vec::from_iter(values.iter().map(|&it| it != 0)),
                    schema,
                    properties,
                    pages,
                ),
                Kind::Text => dictionary.write_chunk(values, schema, &mut pages),
            }?;
            Ok::<_, ParquetError>((Bytes::from(bytes.into_inner()?), chunk))
        };
        let columns = (&mut self.columns, self.kinds, self.file.schema_descr().columns());
        let chunks = columns.into_par_iter().map(encode).collect::<Result<Vec<_>, _>>()?;
        let mut group = self.file.next_row_group()?;
        for (bytes, chunk) in chunks {
            group.append_column(&bytes, chunk)?;
        }
        self.rows = 0;
        group.close().map(drop)
    }

    pub fn finish(mut self) -> Result<(), ParquetError> {
        if self.rows > 0 {
            self.flush()?;
        }
        self.file.close().map(drop)
    }
}

fn write_chunk<T: DataType>(
    values: &[T::T],
    schema: ColumnDescPtr,
    properties: &WriterPropertiesPtr,
    pages: SerializedPageWriter<'_, Vec<u8>>,
) -> Result<ColumnCloseResult, ParquetError> {
    let mut writer = ColumnWriterImpl::<T>::new(schema, properties.clone(), Box::new(pages));
    writer.write_batch(values, None, None)?;
    writer.close()
}

#[cfg(test)]
mod tests {
    use parquet::file::reader::{FileReader, SerializedFileReader};
    use parquet::record::RowAccessor;

    use super::*;

    #[test]
    fn the_librarys_reader_gets_back_texts_of_every_index_width() {
        let sizes = [(0, 1), (1, 1), (505, 256), (1000, 257), (70_001, 70_001), (ROW_GROUP + 9, 3)];
        for (rows, distinct) in sizes {
            let name = |row: usize| format!("é{}", row * 11 % distinct);
            let mut file = Vec::new();
            let mut writer = Writer::new([("row", Kind::Number), ("name", Kind::Text)], &mut file).unwrap();
            writer.dictionary.intern("in no row");
            for row in 0..rows {
                let text = writer.dictionary.intern(&name(row));
                writer.push([row as u64, text]).unwrap();
            }
            writer.finish().unwrap();
            let reader = SerializedFileReader::new(Bytes::from(file)).unwrap();
            let read = reader.get_row_iter(None).unwrap().map(Result::unwrap);
            let read = read.map(|row| (row.get_long(0).unwrap() as usize, row.get_string(1).unwrap().clone()));
            assert!(read.eq((0..rows).map(|row| (row, name(row)))), "{rows} rows of {distinct} texts");
        }
    }
}
