//! Which bytes of a live process are resident, by the kernel's `smaps` and `pagemap`.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::OnceLock;

use tospace_target::{Address, words_in};

use crate::{PAGE, Span, length, overlap};

const PRESENT: u64 = 1 << 63;
const FILE_OR_SHARED: u64 = 1 << 61;
const EXCLUSIVE: u64 = 1 << 56;
/// The entries of `pagemap` that one read takes.
const BATCH: u64 = 64 << 10;

/// One reading of the resident set. Figures for whole mappings are the kernel's, so they add up to `rss`.
pub(crate) struct Residency {
    pagemap: File,
    /// The mappings that have a resident page, in address order.
    areas: Vec<Area>,
    pub rss: u64,
    pub swapped: u64,
}

struct Area {
    span: Span,
    rss: u64,
    /// A bit for each page, read only if the mapping is asked about in parts.
    pages: OnceLock<Vec<u64>>,
}

impl Residency {
    pub fn read(proc_dir: &Path) -> io::Result<Self> {
        let mut this = Self { pagemap: File::open(proc_dir.join("pagemap"))?, areas: Vec::new(), rss: 0, swapped: 0 };
        let mut span = Span::default();
        for line in String::from_utf8_lossy(&fs::read(proc_dir.join("smaps"))?).lines() {
            let Some((key, rest)) = line.split_once(' ') else { continue };
            let bytes = || rest.trim().trim_end_matches(" kB").parse::<u64>().unwrap_or(0) * 1024;
            match key {
                "Rss:" if bytes() > 0 => {
                    // A mapping that grows while the file is read is listed again.
                    while this.areas.pop_if(|last| last.span.end > span.start).is_some() {}
                    this.areas.push(Area { span: span.clone(), rss: bytes(), pages: OnceLock::new() });
                }
                "Swap:" => this.swapped += bytes(),
                _ if key.ends_with(':') => {}
                _ => span = parse_span(key).unwrap_or_default(),
            }
        }
        this.rss = this.areas.iter().map(|area| area.rss).sum();
        Ok(this)
    }

    /// The resident bytes in any span.
    pub fn of(&self, span: &Span) -> u64 {
        let first = self.areas.partition_point(|area| area.span.end <= span.start);
        let touched = self.areas[first..].iter().take_while(|area| area.span.start < span.end);
        touched.map(|area| self.within(area, overlap(span, &area.span))).sum()
    }

    fn within(&self, area: &Area, part: Span) -> u64 {
        if part == area.span {
            return area.rss;
        }
        if area.rss == length(&area.span) || part.is_empty() {
            return length(&part);
        }
        let bits = area.pages.get_or_init(|| self.pages(area));
        let is_set = |page: u64| bits[(page / 64) as usize] >> (page % 64) & 1;
        let (from, to) = (part.start - area.span.start, part.end - area.span.start);
        let (first, last) = (from / PAGE, (to - 1) / PAGE);
        let count = |index: u64| {
            let low = if index == first / 64 { u64::MAX << (first % 64) } else { u64::MAX };
            let high = if index == last / 64 { u64::MAX >> (63 - last % 64) } else { u64::MAX };
            u64::from((bits[index as usize] & low & high).count_ones())
        };
        let whole: u64 = (first / 64..=last / 64).map(count).sum();
        whole * PAGE - is_set(first) * (from % PAGE) - is_set(last) * ((last + 1) * PAGE - to)
    }

    /// The zero page is present and not resident, and `pagemap` shows it like a page that is shared since a fork. So
    /// such pages count only as far as the mapping's own figure leaves room for them.
    fn pages(&self, area: &Area) -> Vec<u64> {
        let count = length(&area.span) / PAGE;
        let mut bits = vec![0u64; count.div_ceil(64) as usize];
        let mut room = area.rss / PAGE;
        let mut mark = |page: u64| {
            bits[(page / 64) as usize] |= u64::from(room > 0) << (page % 64);
            room = room.saturating_sub(1);
            room
        };
        let mut doubtful = Vec::new();
        let mut buffer = vec![0; BATCH.min(count) as usize * 8];
        'read: for first in (0..count).step_by(BATCH as usize) {
            let batch = &mut buffer[..BATCH.min(count - first) as usize * 8];
            if self.pagemap.read_exact_at(batch, (area.span.start.0 / PAGE + first) * 8).is_err() {
                break;
            }
            let entries = (first..).zip(words_in(batch));
            for (page, entry) in entries.filter(|(_, entry)| entry & PRESENT != 0) {
                if entry & (FILE_OR_SHARED | EXCLUSIVE) == 0 {
                    doubtful.push(page);
                } else if mark(page) == 0 {
                    break 'read;
                }
            }
        }
        for page in doubtful {
            mark(page);
        }
        bits
    }
}

fn parse_span(text: &str) -> Option<Span> {
    let (start, end) = text.split_once('-')?;
    let address = |digits| u64::from_str_radix(digits, 16).ok().map(Address);
    Some(address(start)?..address(end)?)
}
