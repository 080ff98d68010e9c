//! tospace's own malloc.

/// Makes freed buffers of several megabytes go back to the kernel. Left alone, glibc learns to keep up to 64 MB of them
/// for each thread, for as long as a server runs.
pub fn return_large_buffers() {
    for (setting, bytes) in [(libc::M_MMAP_THRESHOLD, 2 << 20), (libc::M_TRIM_THRESHOLD, 4 << 20)] {
        // SAFETY: it takes two numbers, and changes the settings under malloc's own lock.
        unsafe { libc::mallopt(setting, bytes) };
    }
}
