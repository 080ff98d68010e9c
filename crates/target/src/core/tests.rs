//! Hand-built cores, whole and damaged.

use std::io::Write;

use object::{bytes_of, bytes_of_slice};

use super::headers::{core_header, zeroed};
use super::notes::FileRange;
use super::*;
use crate::{Dump, Registers};
use tospace_job::Job;

const BASE: Address = Address(0x10000);

fn sample_notes() -> Notes {
    let registers = Registers { general: std::array::from_fn(|index| 100 + index as u64), thread_pointer: BASE };
    Notes {
        pid: 7,
        name: "sample".into(),
        threads: vec![Thread { id: ThreadId(7), registers }],
        auxv: vec![(libc::AT_ENTRY, 0x40000)],
        files: vec![FileRange { range: Address(0x40000)..Address(0x42000), offset: 0, path: "/no/such file".into() }],
        ..Notes::default()
    }
}

/// A core laid out as the kernel does. Each load is its address, its size, and the bytes that are stored.
fn build(loads: &[(Address, u64, &[u8])]) -> Vec<u8> {
    let count = loads.len() + 1;
    let table_end = size_of::<Header>() + count * size_of::<Segment>();
    let (mut segments, mut body) = (Vec::new(), Vec::new());
    let mut add = |kind, address: Address, size, bytes: &[u8]| {
        let mut segment: Segment = zeroed();
        segment.p_type.set(LE, kind);
        segment.p_flags.set(LE, elf::PF_R | elf::PF_W);
        segment.p_offset.set(LE, (table_end + body.len()) as u64);
        segment.p_vaddr.set(LE, address.0);
        segment.p_filesz.set(LE, bytes.len() as u64);
        segment.p_memsz.set(LE, size);
        segments.push(segment);
        body.extend_from_slice(bytes);
    };
    add(elf::PT_NOTE, Address::NULL, 0, &sample_notes().to_bytes());
    loads.iter().for_each(|&(address, size, bytes)| add(elf::PT_LOAD, address, size, bytes));
    let mut header = core_header();
    header.e_phnum.set(LE, count.min(0xffff) as u16);
    if count >= 0xffff {
        let mut section: elf::SectionHeader64<LE> = zeroed();
        section.sh_info.set(LE, count as u32);
        header.e_shoff.set(LE, (table_end + body.len()) as u64);
        body.extend(bytes_of(&section));
    }
    [bytes_of(&header), bytes_of_slice(&segments), &body].concat()
}

fn sample() -> Vec<u8> {
    build(&[(BASE, 4096, &[1; 4096]), (BASE + 4096, 8192, &[2; 4096]), (BASE + 0x4000, 4096, &[3; 4096])])
}

fn open(bytes: &[u8]) -> Result<Arc<Core>, CoreError> {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    Core::open(file.path(), None, None)
}

fn dump_of(core: &Core) -> Vec<u8> {
    let file = tempfile::NamedTempFile::new().unwrap();
    Dump { target: core, threads: core.threads(), modules: &[], needed: &[] }
        .write(file.as_file(), &Job::default())
        .unwrap();
    std::fs::read(file.path()).unwrap()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn reads_span_segments_and_stop_at_the_first_byte_left_out() {
    for bytes in [sample(), dump_of(&open(&sample()).unwrap())] {
        let core = open(&bytes).unwrap();
        assert_eq!(core.bytes(BASE + 4095, 2).unwrap(), [1, 2]);
        assert_eq!(core.bytes(BASE + 8190, 4), Err(ReadError { address: BASE + 8192 }));
        assert_eq!(core.u8(Address(0x40000)), Err(ReadError { address: Address(0x40000) }));
        let scattered = [BASE + 4088, BASE + 4096, BASE + 0x4000, BASE];
        assert_eq!(core.words_at(&scattered).unwrap(), [1, 2, 3, 1].map(|byte| u64::from_le_bytes([byte; 8])));
        assert_eq!(core.words_at(&[BASE + 8184, BASE + 8200]), Err(ReadError { address: BASE + 8200 }));
        assert_eq!(core.threads(), sample_notes().threads);
        assert_eq!(core.mappings().unwrap()[3].path.as_deref(), Some(Path::new("/no/such file")));
    }
}

#[test]
fn a_core_cut_anywhere_gives_true_bytes_or_none() {
    let whole = sample();
    let last = whole.len() - 4096;
    for length in (0..whole.len()).step_by(61) {
        let Ok(core) = open(&whole[..length]) else {
            assert!(length < size_of::<Header>() + 4 * size_of::<Segment>());
            continue;
        };
        let kept = length.saturating_sub(last);
        assert_eq!(core.missing_bytes(), (whole.len() - length) as u64);
        assert_eq!(core.bytes(BASE + 0x4000, kept).unwrap(), vec![3; kept]);
        assert_eq!(core.bytes(BASE + 0x4000, 4096), Err(ReadError { address: BASE + 0x4000 + kept as u64 }));
    }
}

#[test]
fn segments_past_65535_are_read_and_written() {
    let values: Vec<_> = (1..=70_000u64).map(u64::to_le_bytes).collect();
    let loads: Vec<_> =
        (0..).zip(&values).map(|(index, value)| (Address(1 << 32) + index * 8192, 4096, &value[..])).collect();
    let whole = build(&loads);
    let without_count = &whole[..whole.len() - 64];
    for bytes in [&whole, without_count, &dump_of(&open(&whole).unwrap())] {
        assert_eq!(open(bytes).unwrap().u64(loads[69_999].0), Ok(70_000));
    }
}

#[test]
fn a_compressed_core_is_refused_by_its_first_block() {
    let mut huge = sample();
    huge[size_of::<Header>() + size_of::<Segment>() + 32..][..8].copy_from_slice(&(1u64 << 40).to_le_bytes());
    let padded = [sample(), vec![0; 20 << 20]].concat();
    for (bytes, cause) in [(huge, "limit of 128 GiB"), (vec![0; 5 << 20], "not a core"), (padded, "past the end")] {
        let message = open(&gzip(&bytes)).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn a_dump_of_another_format_version_is_refused() {
    let mut dump = dump_of(&open(&sample()).unwrap());
    let at = dump.windows(11).position(|text| text == b"\"version\":1").unwrap();
    dump[at + 10] = b'2';
    assert!(matches!(open(&dump), Err(CoreError::Flawed { flaw: Flaw::OtherVersion(2), .. })));
}
