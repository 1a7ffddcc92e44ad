//! How much memory this process uses, and how much it may use.

use sysinfo::{Pid, Process, ProcessRefreshKind, ProcessesToUpdate, System};

/// Returns the bytes of this process that are in RAM.
pub fn resident_bytes() -> u64 {
    inspect_self(Process::memory).unwrap_or_default()
}

/// Returns the bytes that the host has, or the limit of the process's cgroups if that is lower.
pub(crate) fn usable_bytes() -> usize {
    let host = rustix::system::sysinfo();
    let host_bytes = host.totalram as usize * host.mem_unit as usize;
    let own_group = inspect_self(Process::cgroup_limits).flatten();
    // In a container, the root group has the container's limit. It counts even if the process is
    // in a subgroup that has no memory controller.
    let root_group = System::new().ok().and_then(|system| system.cgroup_limits());
    let limits = own_group.into_iter().chain(root_group);
    limits.map(|limits| limits.total_memory as usize).fold(host_bytes, usize::min)
}

fn inspect_self<T>(inspect: impl FnOnce(&Process) -> T) -> Option<T> {
    let pid = Pid::from_u32(std::process::id());
    let only_memory = ProcessRefreshKind::nothing().without_tasks().with_memory();
    let mut system = System::new().ok()?;
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, only_memory);
    system.process(pid).map(inspect)
}
