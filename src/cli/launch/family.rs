//! Keeps hold of every process that a job starts, so that the launcher can end them all.
//!
//! All of them stay in the launcher's process group, so that a terminal treats them as one job.
#![allow(unsafe_code, reason = "`pre_exec` is the only way to set a child's death signal")]

use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::{self, Pid, Signal, WaitId, WaitIdOptions, WaitOptions};

/// Makes the orphans of our descendants our own children, rather than those of init.
pub(super) fn adopt_orphans() -> io::Result<()> {
    Ok(process::set_child_subreaper(Some(process::getpid()))?)
}

/// Starts a process that is killed if the launcher is.
pub(super) fn spawn(command: &mut Command) -> io::Result<Pid> {
    let die_with_launcher = || Ok(process::set_parent_process_death_signal(Some(Signal::KILL))?);
    // SAFETY: between fork and exec the closure makes one system call. It neither allocates nor
    // takes a lock.
    unsafe { command.pre_exec(die_with_launcher) };
    Ok(Pid::from_child(&command.spawn()?))
}

/// Asks every descendant to end.
pub(super) fn terminate_all() {
    let (everyone, mut parents) = (processes(), vec![process::getpid()]);
    while let Some(parent) = parents.pop() {
        for &(child, _) in everyone.iter().filter(|(_, theirs)| *theirs == parent) {
            let _already_gone = process::kill_process(child, Signal::TERM);
            parents.push(child);
        }
    }
}

/// Whether any descendant is left, or has yet to be reaped.
pub(super) fn has_children() -> bool {
    let look = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    process::waitid(WaitId::All, look).is_ok()
}

/// Kills and reaps every descendant. Each one's children become ours as it dies.
pub(super) fn kill_all() {
    loop {
        let mut children = processes();
        // A process that has taken on another user cannot be killed, and must not be waited for.
        children.retain(|&(pid, parent)| {
            parent == process::getpid() && process::kill_process(pid, Signal::KILL).is_ok()
        });
        if children.is_empty() {
            return;
        }
        for (child, _) in children {
            let _already_reaped = process::waitpid(Some(child), WaitOptions::empty());
        }
    }
}

/// Whether we were started with this signal ignored, as `nohup` does.
pub(super) fn ignores(signal: Signal) -> bool {
    let mask = status_field("self", "SigIgn:").and_then(|mask| u64::from_str_radix(&mask, 16).ok());
    mask.is_some_and(|mask| mask >> (signal.as_raw() - 1) & 1 == 1)
}

/// Every process of the host, with its parent.
fn processes() -> Vec<(Pid, Pid)> {
    let pid = |text: &str| Pid::from_raw(text.parse().ok()?);
    let with_parent = |entry: io::Result<std::fs::DirEntry>| {
        let name = entry.ok()?.file_name().into_string().ok()?;
        Some((pid(&name)?, pid(&status_field(&name, "PPid:")?)?))
    };
    std::fs::read_dir("/proc").into_iter().flatten().filter_map(with_parent).collect()
}

fn status_field(process: &str, label: &str) -> Option<String> {
    let status = std::fs::read(format!("/proc/{process}/status")).ok()?;
    String::from_utf8_lossy(&status)
        .lines()
        .find_map(|line| Some(line.strip_prefix(label)?.trim().into()))
}
