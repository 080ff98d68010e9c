//! Call sites in the formats of other tools: pprof's `profile.proto`, and folded stacks.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use flate2::Compression;
use flate2::write::GzEncoder;
use prost::Message;
use rustc_hash::FxHashMap;
use tospace_files::{write_failed, write_private};
use tospace_protocol::{Census, Error, Frame, ProfileFormat};

/// One call site: its frames, and then the count and bytes of its blocks and the committed bytes of its regions.
type Row<'a> = (&'a [Frame], [i64; 3]);

/// Gives the number of sites.
pub(crate) fn write(snapshot: &Census, format: ProfileFormat, path: &Path) -> Result<u64, Error> {
    let blocks = snapshot.sites.iter().flatten().map(|site| (&*site.frames, [site.count, site.bytes, 0]));
    let regions = snapshot.region_sites.iter().flatten().map(|site| (&*site.frames, [0, 0, site.committed]));
    let rows: Vec<Row> = blocks.chain(regions).collect();
    let write = match format {
        ProfileFormat::Pprof => pprof,
        ProfileFormat::Folded => folded,
    };
    write_private(path, |file| write(&rows, file).map_err(|cause| write_failed(path, &cause)))?;
    Ok(rows.len() as u64)
}

/// A region's stack ends in `[mmap]`, to tell it from a block's.
fn folded(rows: &[Row], file: &mut File) -> io::Result<()> {
    let mut lines = BTreeMap::<String, i64>::new();
    for (frames, [_, blocks, regions]) in rows {
        let names = frames.iter().rev().map(|frame| frame.name().replace(|it: char| it == ';' || it.is_control(), "_"));
        let mut names: Vec<_> = names.chain((*regions > 0).then(|| "[mmap]".into())).collect();
        names.extend(names.is_empty().then(|| "[small sites]".into()));
        let sum = lines.entry(names.join(";")).or_default();
        *sum = sum.saturating_add(*blocks.max(regions));
    }
    let mut out = BufWriter::new(file);
    lines.iter().filter(|(_, bytes)| **bytes > 0).try_for_each(|(stack, bytes)| writeln!(out, "{stack} {bytes}"))?;
    out.flush()
}

fn pprof(rows: &[Row], file: &mut File) -> io::Result<()> {
    let mut profile = Profile::default();
    let (mut strings, mut functions, mut locations) =
        (FxHashMap::default(), FxHashMap::default(), FxHashMap::default());
    let mut text = |text: &str| {
        *strings.entry(text.to_owned()).or_insert_with(|| {
            profile.string_table.push(text.to_owned());
            profile.string_table.len() as i64 - 1
        })
    };
    text("");
    let kinds = [("inuse_objects", "count"), ("inuse_space", "bytes"), ("mapped_space", "bytes")];
    profile.sample_type = kinds.map(|(kind, unit)| ValueType { kind: text(kind), unit: text(unit) }).into();
    profile.default_sample_type = text("inuse_space");
    for (frames, values) in rows {
        let locate = |frame: &Frame| {
            let (name, filename) = (text(&frame.name()), text(frame.file.as_deref().unwrap_or_default()));
            let function_id = *functions.entry((name, filename)).or_insert_with(|| {
                profile.function.push(Function { id: profile.function.len() as u64 + 1, name, filename });
                profile.function.len() as u64
            });
            *locations.entry((function_id, frame.line)).or_insert_with(|| {
                let line = vec![Line { function_id, line: frame.line.unwrap_or(0).into() }];
                profile.location.push(Location { id: profile.location.len() as u64 + 1, line });
                profile.location.len() as u64
            })
        };
        profile.sample.push(Sample { location_id: frames.iter().map(locate).collect(), value: values.to_vec() });
    }
    let mut out = GzEncoder::new(file, Compression::fast());
    out.write_all(&profile.encode_to_vec())?;
    out.try_finish()
}

#[derive(Message)]
struct Profile {
    #[prost(message, repeated, tag = "1")]
    sample_type: Vec<ValueType>,
    #[prost(message, repeated, tag = "2")]
    sample: Vec<Sample>,
    #[prost(message, repeated, tag = "4")]
    location: Vec<Location>,
    #[prost(message, repeated, tag = "5")]
    function: Vec<Function>,
    #[prost(string, repeated, tag = "6")]
    string_table: Vec<String>,
    #[prost(int64, tag = "14")]
    default_sample_type: i64,
}

#[derive(Message)]
struct ValueType {
    #[prost(int64, tag = "1")]
    kind: i64,
    #[prost(int64, tag = "2")]
    unit: i64,
}

#[derive(Message)]
struct Sample {
    #[prost(uint64, repeated, tag = "1")]
    location_id: Vec<u64>,
    #[prost(int64, repeated, tag = "2")]
    value: Vec<i64>,
}

#[derive(Message)]
struct Location {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(message, repeated, tag = "4")]
    line: Vec<Line>,
}

#[derive(Message)]
struct Line {
    #[prost(uint64, tag = "1")]
    function_id: u64,
    #[prost(int64, tag = "2")]
    line: i64,
}

#[derive(Message)]
struct Function {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(int64, tag = "2")]
    name: i64,
    #[prost(int64, tag = "4")]
    filename: i64,
}
