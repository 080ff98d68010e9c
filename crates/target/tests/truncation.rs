//! This test interrupts every job in its process, so it shares that with no other.

use tospace_job::{Interrupted, Job};
use tospace_target::{MappedFile, PAGE, check_open_files};

#[test]
fn a_read_past_the_new_end_of_a_file_interrupts_the_work_and_does_not_end_the_process() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, [7; 4 * PAGE as usize]).unwrap();
    let (mapped, job) = (MappedFile::open(file.path()).unwrap(), Job::default());
    file.as_file().set_len(PAGE).unwrap();
    assert_eq!(mapped.iter().map(|&byte| u64::from(byte)).sum::<u64>(), 7 * PAGE);
    assert_eq!(job.check(), Err(Interrupted::FileTruncated));
    assert!(check_open_files().unwrap_err().message.contains(file.path().to_str().unwrap()));
    drop(mapped);
    check_open_files().unwrap();
}
