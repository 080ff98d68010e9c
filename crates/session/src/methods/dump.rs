//! `heap.dump`.

use tospace_protocol::*;

use super::graph;
use crate::request::Request;

pub fn dump(request: &Request, params: DumpParams) -> Result<Dumped, Error> {
    match params.format {
        // The tables hold no contents, so there is nothing in them to redact.
        DumpFormat::Parquet => graph::dump_tables(request, &params.path),
        format => Err(Error::new(ErrorKind::Unsupported, format!("this target cannot be dumped as {format}"))),
    }
}
