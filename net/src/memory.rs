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
    let cgroup = inspect_self(Process::cgroup_limits).flatten();
    cgroup.map_or(host_bytes, |limits| limits.total_memory as usize)
}

fn inspect_self<T>(inspect: impl FnOnce(&Process) -> T) -> Option<T> {
    let pid = Pid::from_u32(std::process::id());
    let only_memory = ProcessRefreshKind::nothing().without_tasks().with_memory();
    let mut system = System::new().ok()?;
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, only_memory);
    system.process(pid).map(inspect)
}
