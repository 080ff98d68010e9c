//! The counters that `jstat` reads. A JVM that was started with `-XX:-UsePerfData` has none.

use std::ffi::CStr;

use tospace_protocol::Address;

use super::{Vm, uint_in};
use crate::Result;

/// Where the value of each named counter is.
pub fn counters<const N: usize>(vm: &Vm, names: [&str; N]) -> Result<[Option<Address>; N]> {
    let mut found = [None; N];
    let start = vm.static_pointer("PerfMemory::_prologue")?;
    if start.is_null() {
        return Ok(found);
    }
    let bytes = vm.memory().bytes(start, vm.int(start, "PerfDataPrologue::used")?.min(4 << 20) as usize)?;
    let (length, name) = (vm.offset("PerfDataEntry::entry_length")?, vm.offset("PerfDataEntry::name_offset")?);
    let data = vm.offset("PerfDataEntry::data_offset")?;
    let mut entry = uint_in(&bytes, vm.offset("PerfDataPrologue::entry_offset")?, 4);
    while let size @ 1.. = uint_in(&bytes, entry + length, 4) {
        let text = bytes.get((entry + uint_in(&bytes, entry + name, 4)) as usize..).unwrap_or_default();
        let text = CStr::from_bytes_until_nul(text).unwrap_or_default().to_bytes();
        if let Some(index) = names.iter().position(|name| name.as_bytes() == text) {
            found[index] = Some(start + entry + uint_in(&bytes, entry + data, 4));
        }
        entry += size;
    }
    Ok(found)
}
