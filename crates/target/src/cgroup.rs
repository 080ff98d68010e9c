//! The memory limits of a process's cgroup and its ancestors, in v1 or v2.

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

/// Where a cgroup's files are, and those of its ancestors as far as they are mounted.
#[derive(Default)]
pub struct Cgroup(Vec<PathBuf>);

impl Cgroup {
    pub(crate) fn own() -> &'static Self {
        static OWN: LazyLock<Cgroup> = LazyLock::new(|| {
            let find = |own| folders(&own, &own, Path::new("/"));
            Cgroup(Process::myself().ok().and_then(find).unwrap_or_default())
        });
        &OWN
    }

    /// That of the process with this folder in `/proc`. A container has its own mounted, where ours may not reach.
    pub fn of(directory: &Path) -> Self {
        let find = |theirs| {
            let own_view = || folders(&theirs, &Process::myself().ok()?, Path::new("/"));
            folders(&theirs, &theirs, &directory.join("root")).or_else(own_view)
        };
        Self(Process::new_with_root(directory.into()).ok().and_then(find).unwrap_or_default())
    }

    /// The bytes in use and the limit, at the level that has least room. `None` if there is no limit.
    pub fn usage(&self) -> Option<(u64, u64)> {
        self.0.iter().filter_map(|folder| usage_in(folder)).min_by_key(|&(used, limit)| limit.saturating_sub(used))
    }

    pub(crate) fn free_bytes(&self) -> Option<u64> {
        self.usage().map(|(used, limit)| limit.saturating_sub(used))
    }
}

/// Those of `member`, among the mounts of `viewer`, whose root is `root`.
fn folders(member: &Process, viewer: &Process, root: &Path) -> Option<Vec<PathBuf>> {
    let groups = member.cgroups().ok()?.0;
    let in_v1 = groups.iter().find(|group| group.controllers.iter().any(|name| name == "memory"));
    let group = in_v1.or_else(|| groups.iter().find(|group| group.hierarchy == 0))?;
    viewer.mountinfo().ok()?.into_iter().find_map(|mount| {
        let is_controller = match in_v1 {
            Some(_) => mount.fs_type == "cgroup" && mount.super_options.contains_key("memory"),
            None => mount.fs_type == "cgroup2",
        };
        // Both paths start at the root of our cgroup namespace, and lead up from it to what lies outside.
        let inner = Path::new(&group.pathname).strip_prefix(&mount.root).ok();
        let inner = inner.filter(|inner| is_controller && !inner.starts_with(".."))?;
        let top = root.join(mount.mount_point.strip_prefix("/").ok()?);
        top.is_dir().then(|| inner.ancestors().map(|path| top.join(path)).collect())
    })
}

fn usage_in(folder: &Path) -> Option<(u64, u64)> {
    // No limit reads as `max` in v2, and as nearly 2^63 in v1.
    let number = |name: &str| fs::read_to_string(folder.join(name)).ok()?.trim().parse::<u64>().ok();
    VERSIONS.iter().find_map(|files| {
        let limit = files.limits.iter().filter_map(|name| number(name)).min().filter(|&limit| limit < 1 << 62)?;
        let stat = fs::read_to_string(folder.join("memory.stat")).ok()?;
        let lines = stat.lines().filter_map(|line| line.split_once(' '));
        let cached = lines.filter(|(name, _)| files.reclaimable.contains(name)).flat_map(|it| it.1.parse::<u64>());
        Some((number(files.usage)?.saturating_sub(cached.sum()), limit))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn free_with(files: &[(&str, &str)]) -> Option<u64> {
        let folder = tempfile::tempdir().unwrap();
        files.iter().for_each(|(name, text)| fs::write(folder.path().join(name), format!("{text}\n")).unwrap());
        Cgroup(vec![folder.path().into()]).free_bytes()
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
