//! Columns of text, which are kept as numbers into a dictionary and written in that form.
//!
//! The library's writer takes only strings, and hashing each again costs more than making the whole graph.

use std::sync::Arc;

use parquet::basic::{Compression, Encoding};
use parquet::column::page::{CompressedPage, Page, PageWriter};
use parquet::column::writer::ColumnCloseResult;
use parquet::errors::ParquetError;
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::schema::types::ColumnDescPtr;
use rustc_hash::FxHashMap;

/// The values of a bit-packed run come in groups of eight, and one byte of header counts up to 63 groups.
const RUN: usize = 63 * 8;
const UNUSED: u32 = u32::MAX;

/// The number of a string in a [`Dictionary`].
pub type Text = u64;

/// Every string of one table.
#[derive(Default)]
pub struct Dictionary {
    strings: Vec<Arc<str>>,
    numbers: FxHashMap<Arc<str>, Text>,
}

impl Dictionary {
    pub fn intern(&mut self, string: &str) -> Text {
        self.numbers.get(string).copied().unwrap_or_else(|| {
            let (text, string) = (self.strings.len() as Text, Arc::<str>::from(string));
            self.strings.push(string.clone());
            self.numbers.insert(string, text);
            text
        })
    }

    /// Writes one column chunk: a dictionary page with the strings that it uses, and one data page.
    pub fn write_chunk(
        &self,
        texts: &mut [Text],
        column: ColumnDescPtr,
        pages: &mut dyn PageWriter,
    ) -> Result<ColumnCloseResult, ParquetError> {
        let (mut indices, mut strings, mut used) = (vec![UNUSED; self.strings.len()], Vec::new(), 0u32);
        for number in texts.iter_mut() {
            let index = &mut indices[*number as usize];
            if *index == UNUSED {
                let string = &self.strings[*number as usize];
                strings.extend((string.len() as u32).to_le_bytes().into_iter().chain(string.bytes()));
                (*index, used) = (used, used + 1);
            }
            *number = (*index).into();
        }
        let packed = match used {
            ..=0x100 => pack::<1>(texts),
            0x101..=0x1_0000 => pack::<2>(texts),
            _ => pack::<3>(texts),
        };

        let compress = |bytes| snap::raw::Encoder::new().compress_vec(bytes).map(Into::into);
        let (buf, encoding) = (compress(&strings)?, Encoding::PLAIN);
        let page = Page::DictionaryPage { buf, num_values: used, encoding, is_sorted: false };
        let dictionary = pages.write_page(CompressedPage::new(page, strings.len()))?;
        let page = Page::DataPage {
            buf: compress(&packed)?,
            num_values: texts.len() as u32,
            encoding: Encoding::RLE_DICTIONARY,
            def_level_encoding: Encoding::RLE,
            rep_level_encoding: Encoding::RLE,
            statistics: None,
        };
        let data = pages.write_page(CompressedPage::new(page, packed.len()))?;
        pages.close()?;

        let metadata = ColumnChunkMetaData::builder(column)
            .set_compression(Compression::SNAPPY)
            .set_encodings(vec![Encoding::PLAIN, Encoding::RLE, Encoding::RLE_DICTIONARY])
            .set_num_values(texts.len() as i64)
            .set_total_compressed_size((dictionary.compressed_size + data.compressed_size) as i64)
            .set_total_uncompressed_size((dictionary.uncompressed_size + data.uncompressed_size) as i64)
            .set_dictionary_page_offset(Some(dictionary.offset as i64))
            .set_data_page_offset(data.offset as i64);
        Ok(ColumnCloseResult {
            bytes_written: dictionary.bytes_written + data.bytes_written,
            rows_written: texts.len() as u64,
            metadata: metadata.build()?,
            bloom_filter: None,
            column_index: None,
            offset_index: None,
        })
    }
}

/// The format's RLE_DICTIONARY, as bit-packed runs. With a width of whole bytes, those are little-endian numbers.
fn pack<const BYTES: usize>(indices: &[Text]) -> Vec<u8> {
    let mut packed = vec![8 * BYTES as u8];
    for run in indices.chunks(RUN) {
        let groups = run.len().div_ceil(8);
        packed.push((groups << 1 | 1) as u8);
        let start = packed.len();
        packed.resize(start + groups * 8 * BYTES, 0);
        for (place, index) in packed[start..].as_chunks_mut::<BYTES>().0.iter_mut().zip(run) {
            place.copy_from_slice(&index.to_le_bytes()[..BYTES]);
        }
    }
    packed
}
