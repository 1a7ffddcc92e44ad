//! How much memory this process may use.

use std::path::{Path, PathBuf};

/// In bytes: the host's memory, or the least that the process's cgroups allow.
pub(crate) fn available() -> usize {
    let system = rustix::system::sysinfo();
    let limit = cgroup_limit(|path| std::fs::read_to_string(path).unwrap_or_default());
    (system.totalram as usize * system.mem_unit as usize).min(limit.unwrap_or(usize::MAX))
}

fn cgroup_limit(read: impl Fn(&Path) -> String) -> Option<usize> {
    let groups = read("/proc/self/cgroup".as_ref());
    groups.lines().flat_map(limit_files).filter_map(|file| read(&file).trim().parse().ok()).min()
}

/// The files that may limit the group on one line of `/proc/self/cgroup`. Those of its ancestors
/// count too, and a container sees its own group at the root.
fn limit_files(line: &str) -> Vec<PathBuf> {
    let (root, file, group) = match Vec::from_iter(line.splitn(3, ':'))[..] {
        [_, "", group] => ("/sys/fs/cgroup", "memory.max", group),
        [_, controllers, group] if controllers.split(',').any(|each| each == "memory") => {
            ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", group)
        }
        _ => return Vec::new(),
    };
    let groups = Path::new(group.trim_start_matches('/')).ancestors();
    groups.map(|group| Path::new(root).join(group).join(file)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limit(groups: &str, files: &[(&str, &str)]) -> Option<usize> {
        cgroup_limit(|path| match path.strip_prefix("/sys/fs/cgroup") {
            Ok(name) => {
                let file = files.iter().find(|(each, _)| name == Path::new(each));
                file.map(|(_, text)| format!("{text}\n")).unwrap_or_default()
            }
            Err(_) => groups.into(),
        })
    }

    #[test]
    fn the_least_limit_of_either_version_counts() {
        let v2 = [("a/b/memory.max", "max"), ("a/memory.max", "7"), ("memory.max", "9")];
        assert_eq!(limit("0::/a/b\n", &v2), Some(7));
        assert_eq!(limit("0::/a/b\n", &v2[..1]), None);

        let groups = "5:cpu,cpuacct:/c\n4:memory:/docker/1\n0::/\n";
        let on_the_host = [("memory/docker/1/memory.limit_in_bytes", "5")];
        assert_eq!(limit(groups, &on_the_host), Some(5));
        assert_eq!(limit(groups, &[("memory/memory.limit_in_bytes", "6")]), Some(6));
    }
}
