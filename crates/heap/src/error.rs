//! Why a question about the heap has no answer.

use tospace_job::Interrupted;
use tospace_protocol::{Address, Error, ErrorKind};
use tospace_target::ReadError;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum HeapError {
    #[error(transparent)]
    Unreadable(#[from] ReadError),
    /// Bytes were read, and make no sense.
    #[error("the runtime's data at {address} makes no sense: {what}")]
    Damaged { address: Address, what: String },
    /// The text gives the cause and the remedy.
    #[error("{0}")]
    Unsupported(String),
    #[error("{0}: ask again when the collection has ended")]
    InCollection(String),
    #[error("there is no object at {0}: ask for the status of that address")]
    NoObject(Address),
    /// The text names the type or root, and those like it.
    #[error("{0}")]
    UnknownType(String),
    #[error("{0}")]
    UnknownRoot(String),
    /// The text says how much is needed, and how to make room.
    #[error("{0}")]
    NoRoom(String),
    #[error(transparent)]
    Interrupted(#[from] Interrupted),
}

impl From<HeapError> for Error {
    fn from(error: HeapError) -> Self {
        let kind = match error {
            HeapError::Unreadable(_) => ErrorKind::Unreadable,
            HeapError::Damaged { .. } => ErrorKind::Damaged,
            HeapError::Unsupported(_) => ErrorKind::Unsupported,
            HeapError::InCollection(_) => ErrorKind::InCollection,
            HeapError::NoObject(_) => ErrorKind::NoObject,
            HeapError::UnknownType(_) => ErrorKind::UnknownType,
            HeapError::UnknownRoot(_) => ErrorKind::UnknownField,
            HeapError::NoRoom(_) => ErrorKind::LimitExceeded,
            HeapError::Interrupted(why) => return why.into(),
        };
        Self::new(kind, error)
    }
}
