//! The room that is left under the memory limits of this process's cgroup and its ancestors, in v1 or v2.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use procfs::process::Process;

/// The names in one version of the memory controller.
struct Files {
    limits: &'static [&'static str],
    usage: &'static str,
    /// The lines of `memory.stat` for page cache that the kernel can drop. Pages of a tmpfs are not among them.
    reclaimable: [&'static str; 2],
}

const VERSIONS: [Files; 2] = [
    Files {
        limits: &["memory.limit_in_bytes"],
        usage: "memory.usage_in_bytes",
        reclaimable: ["total_active_file", "total_inactive_file"],
    },
    // Past `memory.high` every process in the cgroup is throttled.
    Files {
        limits: &["memory.max", "memory.high"],
        usage: "memory.current",
        reclaimable: ["active_file", "inactive_file"],
    },
];

pub(super) fn free_bytes() -> Option<u64> {
    static FOLDERS: LazyLock<Vec<PathBuf>> = LazyLock::new(|| folders().unwrap_or_default());
    FOLDERS.iter().filter_map(|folder| free_in(folder)).min()
}

/// Our cgroup, and its ancestors as far as they are mounted.
fn folders() -> Option<Vec<PathBuf>> {
    let process = Process::myself().ok()?;
    let groups = process.cgroups().ok()?.0;
    let in_v1 = groups.iter().find(|group| group.controllers.iter().any(|name| name == "memory"));
    let group = in_v1.or_else(|| groups.iter().find(|group| group.hierarchy == 0))?;
    process.mountinfo().ok()?.into_iter().find_map(|mount| {
        let is_controller = match in_v1 {
            Some(_) => mount.fs_type == "cgroup" && mount.super_options.contains_key("memory"),
            None => mount.fs_type == "cgroup2",
        };
        let inner = Path::new(&group.pathname).strip_prefix(&mount.root).ok().filter(|_| is_controller)?;
        Some(inner.ancestors().map(|path| mount.mount_point.join(path)).collect())
    })
}

fn free_in(folder: &Path) -> Option<u64> {
    // No limit reads as `max` in v2.
    let number = |name: &str| fs::read_to_string(folder.join(name)).ok()?.trim().parse::<u64>().ok();
    VERSIONS.iter().find_map(|files| {
        let limit = files.limits.iter().filter_map(|name| number(name)).min()?;
        let stat = fs::read_to_string(folder.join("memory.stat")).ok()?;
        let lines = stat.lines().filter_map(|line| line.split_once(' '));
        let cached = lines.filter(|(name, _)| files.reclaimable.contains(name)).flat_map(|it| it.1.parse::<u64>());
        Some(limit.saturating_sub(number(files.usage)?.saturating_sub(cached.sum())))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn free_with(files: &[(&str, &str)]) -> Option<u64> {
        let folder = tempfile::tempdir().unwrap();
        files.iter().for_each(|(name, text)| fs::write(folder.path().join(name), format!("{text}\n")).unwrap());
        free_in(folder.path())
    }

    #[test]
    fn page_cache_is_free_and_a_tmpfs_is_not() {
        let stat = "active_file 1\ntotal_shmem 300\ntotal_active_file 100\ntotal_inactive_file 50";
        let v1 = [("memory.limit_in_bytes", "1000"), ("memory.usage_in_bytes", "900"), ("memory.stat", stat)];
        assert_eq!(free_with(&v1), Some(250));

        let stat = "anon 450\nfile 450\nshmem 300\nactive_file 100\ninactive_file 50";
        let v2 =
            |max, high| [("memory.max", max), ("memory.high", high), ("memory.current", "900"), ("memory.stat", stat)];
        assert_eq!(free_with(&v2("1000", "max")), Some(250));
        assert_eq!(free_with(&v2("1000", "800")), Some(50));
        assert_eq!(free_with(&v2("max", "700")), Some(0));
        assert_eq!(free_with(&v2("max", "max")), None);
    }
}
