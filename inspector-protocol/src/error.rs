//! Errors as clients see them.

use crate::words;

words! {
    /// The stable `data.kind` of an error.
    pub enum ErrorKind {
        /// A frame's body is not JSON.
        ParseError,
        /// A frame is not a JSON-RPC request.
        InvalidRequest,
        UnknownMethod,
        InvalidParams,
        /// A frame is longer than the limit.
        FrameTooLarge,
        /// Some other stated limit was passed.
        LimitExceeded,
        /// The session has no target yet.
        NoTarget,
        /// The session already has another target.
        AlreadyAttached,
        NoSuchProcess,
        /// The target ended, or replaced its program.
        TargetExited,
        /// The process belongs to another user.
        OtherUser,
        /// The process may only be traced with `CAP_SYS_PTRACE`.
        MissingCapability,
        /// Yama's `ptrace_scope` forbids attaching.
        PtraceRestricted,
        /// Another tracer holds the process.
        AlreadyTraced,
        /// A thread did not stop before the deadline.
        ThreadStuck,
        NoSuchThread,
        /// The request needs a running process, and the target is a core.
        NotLive,
        /// The client resumed a target that it had not paused.
        NotPaused,
        /// No known runtime is in the target.
        NoRuntime,
        /// This runtime, collector or system cannot do that.
        Unsupported,
        /// Target memory could not be read.
        Unreadable,
        /// Target memory was read, and makes no sense.
        Damaged,
        /// Objects may have moved since the `gc` that the request passed.
        StaleGc,
        /// The collector is at a point where this cannot be known.
        InCollection,
        /// The handle was released, or never belonged to this client.
        UnknownHandle,
        /// There is no object at the address.
        NoObject,
        UnknownType,
        UnknownField,
        UnknownBaseline,
        BadDescription,
        BadCore,
        /// A saved baseline or histogram cannot be understood.
        BadFile,
        /// A file that the target maps, or one that tospace must read or write, is not to be had.
        Io,
        LaunchFailed,
        /// The target was resumed because the pause budget ran out.
        PauseBudget,
        Cancelled,
        /// A fault in tospace.
        #[default]
        Internal,
    }
}

impl ErrorKind {
    /// The JSON-RPC error code. Clients should switch on the kind, which is finer.
    pub fn code(self) -> i32 {
        match self {
            Self::ParseError => -32700,
            Self::InvalidRequest | Self::FrameTooLarge => -32600,
            Self::UnknownMethod => -32601,
            Self::InvalidParams => -32602,
            Self::Internal => -32603,
            Self::Cancelled => -32800,
            _ => -32000,
        }
    }
}

/// A failed request. The message gives the cause and the remedy.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl ToString) -> Self {
        Self { kind, message: message.to_string() }
    }
}
