//! Writing to a process, and ordinary breakpoints in a launched one.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustc_hash::FxHashMap;

use crate::arch::BREAKPOINT;
use crate::{Address, ProcessError, ReadError};

/// `/proc/ID/mem`, which writes to read-only pages too. It is tied to one program, so nothing goes astray after an exec.
pub(super) struct ProcMem(File);

impl ProcMem {
    pub fn open(proc_dir: &Path) -> io::Result<Self> {
        let path = proc_dir.join("mem");
        // Where /proc is mounted read-only, all that needs no write still works.
        File::options().read(true).write(true).open(&path).or_else(|_| File::open(&path)).map(Self)
    }

    pub fn is_writable(&self) -> bool {
        self.0.write_at(&[], 0).is_ok()
    }

    /// True once the process has ended, or runs another program.
    pub fn is_gone(&self) -> bool {
        self.0.read_at(&mut [0], 0).is_ok_and(|read| read == 0)
    }

    pub fn byte(&self, address: Address) -> Result<u8, ProcessError> {
        let mut byte = [0];
        self.0.read_exact_at(&mut byte, address.0).map_err(|_| ReadError { address })?;
        Ok(byte[0])
    }

    pub fn write(&self, address: Address, bytes: &[u8]) -> Result<(), ProcessError> {
        self.0.write_all_at(bytes, address.0).map_err(|_| ProcessError::Unwritable(address))
    }
}

struct Site {
    original: u8,
    /// The traps at this address.
    users: u32,
}

/// Breakpoint instructions. A site is remembered after its removal, since a thread's trap may still be on its way.
#[derive(Default)]
pub(super) struct Breakpoints {
    sites: FxHashMap<Address, Site>,
    armed: usize,
}

impl Breakpoints {
    pub fn any_armed(&self) -> bool {
        self.armed > 0
    }

    pub fn is_armed(&self, address: Address) -> bool {
        self.sites.get(&address).is_some_and(|site| site.users > 0)
    }

    pub fn is_known(&self, address: Address) -> bool {
        self.sites.get(&address).is_some_and(|site| site.users > 0 || site.original != BREAKPOINT)
    }

    /// The byte under an armed breakpoint.
    pub fn original(&self, address: Address) -> Option<u8> {
        self.sites.get(&address).filter(|site| site.users > 0).map(|site| site.original)
    }

    pub fn add(&mut self, mem: &ProcMem, address: Address) -> Result<(), ProcessError> {
        if !self.is_armed(address) {
            let original = mem.byte(address)?;
            mem.write(address, &[BREAKPOINT])?;
            self.sites.insert(address, Site { original, users: 0 });
        }
        self.sites.entry(address).and_modify(|site| site.users += 1);
        self.armed += 1;
        Ok(())
    }

    pub fn remove(&mut self, mem: &ProcMem, address: Address) {
        let Some(site) = self.sites.get_mut(&address).filter(|site| site.users > 0) else { return };
        site.users -= 1;
        self.armed -= 1;
        if site.users == 0 {
            self.restore_original(mem, address);
        }
    }

    /// Puts the program's own byte back, unless the code has been unmapped or replaced.
    pub fn restore_original(&self, mem: &ProcMem, address: Address) {
        if let (Some(site), Ok(BREAKPOINT)) = (self.sites.get(&address), mem.byte(address)) {
            let _ = mem.write(address, &[site.original]);
        }
    }

    /// Undoes [`Self::restore_original`].
    pub fn reinsert(&self, mem: &ProcMem, address: Address) {
        if self.is_armed(address) {
            let _ = mem.write(address, &[BREAKPOINT]);
        }
    }

    pub fn known(&self) -> impl Iterator<Item = Address> {
        self.sites.keys().copied()
    }
}
