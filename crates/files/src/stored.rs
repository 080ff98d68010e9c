//! Reading the text files that users keep: descriptions, baselines and histograms.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use tospace_protocol::{Error, ErrorKind};

/// The text of a file or a pipe, without any byte order mark. `what` names its kind in errors.
///
/// A file over `limit`, which is a whole number of MiB, is refused unread.
pub fn read_stored(path: &Path, what: &str, limit: u64) -> Result<String, Error> {
    let refuse = |kind, why: String| Error::new(kind, format!("cannot read the {what} {}: {why}", path.display()));
    let failed = |cause: io::Error| refuse(ErrorKind::Io, cause.to_string());
    let too_large = || refuse(ErrorKind::LimitExceeded, format!("it is over the limit of {} MiB", limit >> 20));
    let file = File::open(path).map_err(failed)?;
    let length = file.metadata().map_err(failed)?.len();
    if length > limit {
        return Err(too_large());
    }
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(length as usize).map_err(|cause| failed(cause.into()))?;
    if file.take(limit + 1).read_to_end(&mut bytes).map_err(failed)? as u64 > limit {
        return Err(too_large());
    }
    let mut text = String::from_utf8(bytes).map_err(|_| refuse(ErrorKind::BadFile, "it is not UTF-8 text".into()))?;
    if text.starts_with('\u{feff}') {
        text.remove(0);
    }
    Ok(text)
}
