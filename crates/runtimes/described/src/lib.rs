//! Any VM, known from a TOML description whose expressions name its variables and functions.

mod areas;
mod bundled;
mod description;
mod expression;
mod scheme;
#[cfg(test)]
mod tests;
mod threads;
mod view;

use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tospace_heap::{HeapError, HeapScheme, Identity};
use tospace_protocol::{Error, ErrorKind};
use tospace_symbols::Modules;

pub use self::bundled::detect_bundled;
use self::description::{Description, Mistake};
use self::scheme::Scheme;
use tospace_runtime::Runtime;

const MOST_BYTES: u64 = 1 << 20;

#[derive(Debug, thiserror::Error)]
pub enum DescriptionError {
    #[error("cannot read the description {}: {source}", path.display())]
    Unreadable { path: PathBuf, source: io::Error },
    #[error("{} is no description: it is larger than {MOST_BYTES} bytes", .0.display())]
    TooLarge(PathBuf),
    #[error("{}:{line}: {message}", path.display())]
    Mistaken { path: PathBuf, line: usize, message: String },
}

impl From<DescriptionError> for Error {
    fn from(error: DescriptionError) -> Self {
        let kind = match error {
            DescriptionError::Unreadable { ref source, .. } if source.kind() != io::ErrorKind::InvalidData => {
                ErrorKind::Io
            }
            _ => ErrorKind::BadDescription,
        };
        Self::new(kind, error)
    }
}

struct Described {
    description: Arc<Description>,
    modules: Arc<Modules>,
}

impl Runtime for Described {
    fn identity(&self) -> Identity {
        self.description.identity.clone()
    }

    fn scheme(&self) -> Result<Box<dyn HeapScheme>, HeapError> {
        Ok(Box::new(Scheme::new(self.description.clone(), self.modules.clone())))
    }

    fn leaves_vacated_memory_alone(&self) -> bool {
        true
    }
}

/// The VM that the file at `path` describes.
pub fn open(modules: &Arc<Modules>, path: &Path) -> Result<Arc<dyn Runtime>, DescriptionError> {
    read(modules, path, std::fs::File::open(path))
}

/// The VM whose description lies beside its executable, as `NAME.tospace.toml`, on the target's file system.
pub fn detect(modules: &Arc<Modules>) -> Result<Option<Arc<dyn Runtime>>, DescriptionError> {
    let Some(executable) = modules.executable() else { return Ok(None) };
    let path = executable.path().with_file_name(format!("{}.tospace.toml", executable.name()));
    let Ok(file) = modules.target().open_path(&path) else { return Ok(None) };
    read(modules, &path, Ok(&*file)).map(Some)
}

fn read(
    modules: &Arc<Modules>,
    path: &Path,
    file: io::Result<impl Read>,
) -> Result<Arc<dyn Runtime>, DescriptionError> {
    let text = file.and_then(|file| io::read_to_string(file.take(MOST_BYTES + 1)));
    let text = text.map_err(|source| DescriptionError::Unreadable { path: path.into(), source })?;
    if text.len() as u64 > MOST_BYTES {
        return Err(DescriptionError::TooLarge(path.into()));
    }
    let description = Description::compile(&text, modules, modules.executable())
        .map_err(|Mistake { line, message }| DescriptionError::Mistaken { path: path.into(), line, message })?;
    Ok(Arc::new(Described { description: Arc::new(description), modules: modules.clone() }))
}
