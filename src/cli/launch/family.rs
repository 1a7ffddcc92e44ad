//! Keeps hold of every process that a job starts, so that none outlives the launcher.
#![allow(unsafe_code, reason = "`pre_exec` is the only way to set a child's death signal")]

use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::{self, Pid, Signal, WaitOptions};

/// Makes the orphans of our descendants our own children, rather than those of init.
pub(super) fn adopt_orphans() -> io::Result<()> {
    Ok(process::set_child_subreaper(Some(process::getpid()))?)
}

/// Starts a process in a group of its own, to be killed if the launcher is.
pub(super) fn spawn(command: &mut Command) -> io::Result<Pid> {
    let die_with_launcher = || Ok(process::set_parent_process_death_signal(Some(Signal::KILL))?);
    // SAFETY: between fork and exec the closure makes one system call. It neither allocates nor
    // takes a lock.
    unsafe { command.pre_exec(die_with_launcher) };
    Ok(Pid::from_child(&command.process_group(0).spawn()?))
}

/// Kills and reaps every descendant. Each one's children become ours as it dies.
pub(super) fn kill_all() {
    // A process that has taken on another user cannot be killed, and must not be waited for.
    let kill = |child: &Pid| process::kill_process(*child, Signal::KILL).is_ok();
    loop {
        let killed: Vec<_> = children().filter(kill).collect();
        if killed.is_empty() {
            return;
        }
        for child in killed {
            let _already_reaped = process::waitpid(Some(child), WaitOptions::empty());
        }
    }
}

fn children() -> impl Iterator<Item = Pid> {
    let parent_line = format!("\nPPid:\t{}\n", std::process::id());
    std::fs::read_dir("/proc").into_iter().flatten().filter_map(move |entry| {
        let entry = entry.ok()?;
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        let status = std::fs::read(entry.path().join("status")).ok()?;
        String::from_utf8_lossy(&status).contains(&parent_line).then_some(pid)
    })
}
