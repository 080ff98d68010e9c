//! The two variables that preload the recorder.
//!
//! They name descriptors of tospace's, so they must not outlive it. The program and its children never see them: they
//! are taken out at the start, and put back only for an exec by the tracked process itself.

use core::ffi::{CStr, c_char};
use core::ptr::{copy, null, null_mut};
use core::slice;
use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::Relaxed;

use crate::area::Area;
use crate::layout::{AREA_VARIABLE, CHILD, request};
use crate::ring::Writer;
use crate::sys::{self, Call, Original};

pub type Environment = *mut *mut c_char;

const PRELOAD: &str = "LD_PRELOAD";

/// The whole entry for [`AREA_VARIABLE`], whose value is the area's path, a colon and the recorder's.
static ENTRY: AtomicPtr<c_char> = AtomicPtr::new(null_mut());

unsafe extern "C" {
    static environ: Environment;
}

/// The environment on the initial stack, if the loader is still relocating the libraries that a program starts with.
pub fn initial_environment() -> Option<Environment> {
    let (top, local) = (sys::initial_stack_pointer(), 0u8);
    let is_on_initial_stack = top.wrapping_sub(&raw const local as u64) < 1 << 20;
    // SAFETY: the C library's constructor sets `environ`. The stack has `argc`, the arguments, a null and the variables.
    unsafe { (is_on_initial_stack && environ.is_null()).then(|| (top as Environment).add(*(top as *const usize) + 2)) }
}

/// # Safety
/// `environment` is null, or an array of C strings that ends with a null.
unsafe fn entries<'a>(environment: Environment) -> &'a mut [*mut c_char] {
    if environment.is_null() {
        return &mut [];
    }
    // SAFETY: by the caller's promise.
    unsafe { slice::from_raw_parts_mut(environment, (0..).take_while(|&at| !(*environment.add(at)).is_null()).count()) }
}

/// # Safety
/// `entry` is a C string.
unsafe fn value<'a>(entry: *const c_char, name: &str) -> Option<&'a [u8]> {
    // SAFETY: by the caller's promise.
    unsafe { CStr::from_ptr(entry) }.to_bytes().strip_prefix(name.as_bytes())?.strip_prefix(b"=")
}

/// The paths of the area and of the recorder.
fn paths() -> Option<(&'static [u8], &'static [u8])> {
    let entry = Some(ENTRY.load(Relaxed)).filter(|entry| !entry.is_null())?;
    // SAFETY: it points to `KEPT`, which ends with a NUL.
    let mut parts = unsafe { value(entry, AREA_VARIABLE) }?.split(|&byte| byte == b':');
    parts.next().zip(parts.next())
}

/// Opens one of the [`paths`].
fn open(path: &[u8], flags: usize) -> Option<usize> {
    let mut terminated = [0u8; 128];
    terminated.iter_mut().take(127).zip(path).for_each(|(to, from)| *to = *from);
    // SAFETY: the path ends with a NUL.
    usize::try_from(unsafe { Call::Open.make([terminated.as_ptr() as usize, flags]) }).ok()
}

/// Takes the variables out, and opens the area. `None` if the recorder was not preloaded.
///
/// # Safety
/// `environment` is the process's own, and no other thread is running if it holds the variable.
pub unsafe fn take(environment: Environment) -> Option<usize> {
    /// Programs reuse the environment's own bytes, for their titles.
    static mut KEPT: [u8; 128] = [0; 128];
    // SAFETY: by the caller's promise. Entries and strings only get shorter, and `KEPT` keeps its last NUL.
    unsafe {
        let remove =
            |index: usize| copy(environment.add(index + 1), environment.add(index), entries(environment).len() - index);
        let find =
            |name| entries(environment).iter().enumerate().find_map(|(at, &it)| Some((at, it, value(it, name)?)));
        let (index, entry, _) = find(AREA_VARIABLE)?;
        copy(entry, (&raw mut KEPT).cast(), CStr::from_ptr(entry).count_bytes().min(127));
        ENTRY.store((&raw mut KEPT).cast(), Relaxed);
        remove(index);
        let (area, recorder) = paths()?;
        if let Some((index, entry, libraries)) = find(PRELOAD) {
            match libraries.strip_prefix(recorder) {
                Some([]) => remove(index),
                Some([b':', others @ ..]) => {
                    copy(others.as_ptr(), entry.add(PRELOAD.len() + 1).cast(), others.len() + 1)
                }
                _ => {}
            }
        }
        const READ_WRITE_CLOSE_ON_EXEC: usize = 0o2_000_002;
        open(area, READ_WRITE_CLOSE_ON_EXEC)
    }
}

/// The hook of `execve` and `fexecve`. The other forms of exec call the first.
pub unsafe extern "C" fn exec(program: u64, arguments: u64, environment: Environment, original: Original) -> u64 {
    // The child of a vfork sees its parent's area.
    let is_tracked = |(area, _): (Area, u64)| {
        Writer::open(area).is_some_and(|writer| writer.request(request::EXEC, 0) == Some(1))
            && area.word(CHILD).load(Relaxed) == sys::process_id()
    };
    // A process that has changed its user can no longer reach the files.
    // SAFETY: the descriptor is the one just opened.
    let is_reachable = |path: &[u8]| open(path, 0).map(|it| unsafe { Call::Close.make([it]) }).is_some();
    let recorder = paths().map(|paths| paths.1).filter(|it| Area::active().is_some_and(is_tracked) && is_reachable(it));
    // SAFETY: the arguments are the program's. The scratch mapping has room for the entries, two more, the null and
    // the new value of LD_PRELOAD, and starts as zeros.
    unsafe {
        let Some(recorder) = recorder else { return original.call(program, arguments, environment as u64) };
        let given = entries(environment);
        if given.iter().any(|&entry| value(entry, AREA_VARIABLE).is_some()) {
            return original.call(program, arguments, environment as u64);
        }
        let others = given.iter().find_map(|&entry| value(entry, PRELOAD)).unwrap_or_default();
        let parts = [PRELOAD.as_bytes(), b"=", recorder, if others.is_empty() { b"" } else { b":" }, others];
        let size = (given.len() + 3) * 8 + parts.iter().map(|part| part.len()).sum::<usize>() + 1;
        let scratch = Call::Mmap.make([0, size, sys::READ | sys::WRITE, sys::MAP_PRIVATE_ANONYMOUS, usize::MAX]);
        if scratch < 0 {
            return original.call(program, arguments, environment as u64);
        }
        let list = scratch as *mut *const c_char;
        let text = list.add(given.len() + 3).cast::<u8>();
        parts.into_iter().flatten().enumerate().for_each(|(at, &byte)| *text.add(at) = byte);
        let kept = given.iter().map(|it| it.cast_const()).filter(|&entry| value(entry, PRELOAD).is_none());
        let added = [text.cast_const().cast(), ENTRY.load(Relaxed).cast_const(), null()];
        kept.chain(added).enumerate().for_each(|(at, entry)| *list.add(at) = entry);
        let failure = original.call(program, arguments, list as u64);
        Call::Munmap.make([scratch as usize, size]);
        failure
    }
}
