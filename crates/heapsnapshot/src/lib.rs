//! The `.heapsnapshot` format: JSON in which flat arrays of numbers describe nodes and their edges.

mod file;
mod view;
mod write;

use std::sync::Arc;

use tospace_heap::Identity;
use tospace_job::Job;
use tospace_protocol::Error;
use tospace_runtime::{FileFormat, HeapFile};
use tospace_target::MappedFile;

pub use self::write::HeapSnapshot;

pub const FORMAT: FileFormat = FileFormat { recognises, open };

fn without_bom(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes)
}

fn recognises(start: &[u8]) -> bool {
    let members = without_bom(start).trim_ascii_start().strip_prefix(b"{");
    members.is_some_and(|members| members.trim_ascii_start().starts_with(br#""snapshot""#))
}

fn open(file: MappedFile, job: &Job) -> Result<HeapFile, Error> {
    let view = view::View::new(file::File::parse(without_bom(&file))?, job)?;
    let identity = Identity { runtime: "V8".into(), ..Identity::default() };
    Ok(HeapFile { format: "heap snapshot", identity, view: Arc::new(view) })
}

#[cfg(test)]
mod tests {
    use tospace_graph::{Analysis, Capture};

    use super::*;

    /// The root leads to an `Order` of 24 bytes, that through a node with no size to a string of 16, and weakly to 8 more.
    const SMALL: &str = r#"{"snapshot":{"meta":{"node_fields":["type","name","self_size","edge_count"],
        "node_types":[["synthetic","object","string","native"]],"edge_fields":["type","name_or_index","to_node"],
        "edge_types":[["property","weak"]]}},"nodes":[0,0,0,1, 1,1,24,2, 3,0,0,1, 2,3,16,0, 1,1,8,0],
        "edges":[0,2,4, 0,2,8, 1,2,16, 0,2,12],"strings":["","Order","item","lone \ud800"]}"#;

    fn opened(text: &str) -> Result<HeapFile, Error> {
        assert!(recognises(text.as_bytes()));
        open(text.as_bytes().to_vec().into(), &Job::default())
    }

    #[test]
    fn references_pass_through_a_node_with_no_size_and_not_along_a_weak_edge() {
        for text in [SMALL.into(), format!("\u{feff} \r\n{}", SMALL.replace('\n', "\r\n"))] {
            let (view, job) = (opened(&text).unwrap().view, Job::default());
            let graph = Capture::of(&*view, &job).unwrap().finish().unwrap();
            let analysis = Analysis::new(&graph, &*view, &job);
            assert_eq!(analysis.largest(1, 1).unwrap().reachable, 40);
            let path = analysis.path_to_root(view.spaces()[0].range.start + 24).unwrap().path;
            assert_eq!((&*path[0].type_name, path[0].field.as_deref()), ("Order", Some("item")));
        }
    }

    #[test]
    fn a_damaged_file_is_refused() {
        let flaws = [
            ("0,2,12]", "0,2,13]"),
            ("0,2,12]", "0,2,20]"),
            (", 0,2,12]", "]"),
            ("2,3,16", "2,9,16"),
            ("2,3,16", "7,3,16"),
            ("self_size", "size"),
            ("]}\0", ""),
        ];
        for (right, wrong) in flaws {
            assert!(opened(format!("{SMALL}\0").replace(right, wrong).trim_end_matches('\0')).is_err(), "{wrong}");
        }
    }
}
