//! `/proc/ID/smaps`: what each mapping costs.

use std::ops::Range;
use std::path::Path;
use std::{fs, io};

use super::maps;
use crate::Address;

/// One mapping's figures, in bytes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Footprint {
    pub range: Range<Address>,
    pub rss: u64,
    pub swapped: u64,
    /// In hugetlbfs pages, which `rss` leaves out.
    pub huge: u64,
    /// It is a device's, or the program keeps it out of cores with `MADV_DONTDUMP`, as is done for secrets.
    pub undumpable: bool,
}

/// Every mapping of a live process, in address order. The kernel walks all its page tables for this.
pub fn footprints(proc_dir: &Path) -> io::Result<Vec<Footprint>> {
    Ok(parse(&String::from_utf8_lossy(&fs::read(proc_dir.join("smaps"))?)))
}

fn parse(text: &str) -> Vec<Footprint> {
    let mut all: Vec<Footprint> = Vec::new();
    for (key, rest) in text.split('\n').filter_map(|line| line.split_once(' ')) {
        let bytes = || rest.trim().trim_end_matches(" kB").parse::<u64>().unwrap_or(0) * 1024;
        match (key, all.last_mut()) {
            ("Rss:", Some(last)) => last.rss = bytes(),
            ("Swap:", Some(last)) => last.swapped = bytes(),
            ("Shared_Hugetlb:" | "Private_Hugetlb:", Some(last)) => last.huge += bytes(),
            ("VmFlags:", Some(last)) => last.undumpable = rest.split(' ').any(|flag| matches!(flag, "dd" | "io")),
            _ if key.ends_with(':') => {}
            _ => {
                let Some(range) = maps::range(key) else { continue };
                // A mapping that grows while the file is read is listed again.
                while all.pop_if(|last| last.range.end > range.start).is_some() {}
                all.push(Footprint { range, ..Footprint::default() });
            }
        }
    }
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mapping_that_is_listed_again_counts_once() {
        let text = "1000-2000 rw-p 0 00:00 0\nRss:  4 kB\nSwap:  4 kB\n\
                    1000-4000 rw-p 0 00:00 0\nRss:  8 kB\nSwap:  4 kB\nVmFlags: rd wr dd \n";
        let range = Address(0x1000)..Address(0x4000);
        assert_eq!(parse(text), [Footprint { range, rss: 8192, swapped: 4096, huge: 0, undumpable: true }]);
    }
}
