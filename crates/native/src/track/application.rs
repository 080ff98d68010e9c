//! The frame that labels a call site: the innermost that the application's authors can change.

use std::sync::Arc;

use tospace_protocol::Frame;
use tospace_symbols::Modules;

use super::code::CallSite;
use crate::census::RECORDER_FILE;
use crate::facts::NativeFacts;
use crate::malloc::is_libc;

const SYSTEM_FOLDERS: [&str; 4] = ["/lib", "/lib64", "/usr/lib", "/usr/lib64"];
/// Libraries that are the system's wherever they are installed.
const SYSTEM_LIBRARIES: [&str; 4] = ["ld-", "libpthread", "libstdc++", "libc++"];
/// The source of the C++ and Rust libraries, whose code is compiled into the application.
const SYSTEM_SOURCES: [&str; 2] = ["/include/c++/", "/rustc/"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Origin {
    Application,
    NativeLibrary,
    /// The standard library of a managed runtime.
    ManagedLibrary,
    ManagedApplication,
}

impl Origin {
    pub fn of(frame: &Frame, call_site: &CallSite, modules: &Modules, runtime: Option<&dyn NativeFacts>) -> Self {
        let is_runtime = runtime.is_some_and(|runtime| runtime.is_library_frame(frame));
        let module = match call_site {
            CallSite::Native(module, _) => module,
            CallSite::Named(_) if frame.function.is_none() => return Self::NativeLibrary,
            CallSite::Named(_) => return if is_runtime { Self::ManagedLibrary } else { Self::ManagedApplication },
        };
        let is_program = modules.executable().is_some_and(|program| Arc::ptr_eq(&program, module));
        let is_system = is_libc(module)
            || module.name().contains(RECORDER_FILE)
            || SYSTEM_LIBRARIES.iter().any(|name| module.name().starts_with(name))
            || SYSTEM_FOLDERS.iter().any(|folder| module.path().starts_with(folder));
        let is_inlined = frame.file.as_ref().is_some_and(|file| SYSTEM_SOURCES.iter().any(|it| file.contains(it)));
        if is_runtime || is_inlined || (is_system && !is_program) { Self::NativeLibrary } else { Self::Application }
    }
}

/// Native code that a runtime's standard library has called is a part of that library, wherever it is installed.
pub(super) fn application_frame(origins: &[Origin]) -> Option<u32> {
    let managed = origins.iter().position(|it| matches!(it, Origin::ManagedLibrary | Origin::ManagedApplication));
    let first = managed.filter(|&index| origins[index] == Origin::ManagedLibrary).unwrap_or(0);
    let is_application = |index: &usize| matches!(origins[*index], Origin::Application | Origin::ManagedApplication);
    (first..origins.len()).find(is_application).map(|index| index as u32)
}

#[cfg(test)]
mod tests {
    use super::Origin::*;
    use super::*;

    #[test]
    fn native_code_belongs_to_the_managed_code_that_called_it() {
        assert_eq!(application_frame(&[Application, ManagedLibrary, ManagedApplication]), Some(2));
        assert_eq!(application_frame(&[NativeLibrary, Application, ManagedApplication]), Some(1));
        assert_eq!(application_frame(&[NativeLibrary, ManagedLibrary]), None);
    }
}
