//! Keeps track of every process that a job starts, so that the launcher can end them all.
//!
//! All of them stay in the launcher's process group, so that a terminal treats them as one job.
#![allow(unsafe_code, reason = "the standard library has no safe calls for these signal settings")]

use std::ffi::OsString;
use std::io;
use std::mem::MaybeUninit;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use gradmill_net::Token;
use rustix::process::{self, Pid, Signal, WaitId, WaitIdOptions, WaitOptions};
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System, UpdateKind};

use crate::cli::Program;

/// The variable that marks the descendants of one launcher. They inherit it from the nodes.
const MARK: &str = "_GRADMILL_LAUNCHER";

/// The descendants of the launcher. Dropping this kills them all.
pub(super) struct ProcessTree {
    mark: String,
    /// A shell that waits for its input to close, which happens when the launcher gets SIGKILL, and
    /// then runs [`kill_marked`]. If the launcher ends in any other way, the shell is killed with
    /// the other descendants.
    _watchdog: Child,
}

impl ProcessTree {
    pub(super) fn new(program: &Program) -> io::Result<Self> {
        // Orphans among our descendants now become our own children, and not those of init.
        process::set_child_subreaper(Some(process::getpid()))?;
        let mark = Token::generate();
        let watchdog = Command::new("/bin/sh")
            .args(["-c", r#"read -r _; exec "$@""#, "gradmill-watchdog"])
            .args(&program.0)
            .args(["reap", &mark])
            .env_remove(MARK)
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .map_err(|error| io::Error::other(format!("cannot start /bin/sh: {error}")))?;
        Ok(Self { mark, _watchdog: watchdog })
    }

    /// Starts a process that is killed when the launcher dies.
    pub(super) fn spawn(&self, command: &mut Command) -> io::Result<Pid> {
        let die_with_launcher =
            || Ok(process::set_parent_process_death_signal(Some(Signal::KILL))?);
        // SAFETY: between fork and exec the closure makes one system call. It neither allocates nor
        // takes a lock.
        unsafe { command.pre_exec(die_with_launcher) };
        Ok(Pid::from_child(&command.env(MARK, &self.mark).spawn()?))
    }

    /// Sends SIGTERM to every descendant.
    pub(super) fn terminate_all(&self) {
        let Some(system) = processes(UpdateKind::Never) else { return };
        let mut parents = vec![process::getpid()];
        while let Some(parent) = parents.pop() {
            for child in children_of(&system, parent) {
                let _already_gone = process::kill_process(child, Signal::TERM);
                parents.push(child);
            }
        }
    }

    /// Returns whether every descendant has ended and been reaped.
    pub(super) fn is_empty(&self) -> bool {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        process::waitid(WaitId::All, options).is_err()
    }

    /// Kills and reaps every descendant, a generation at a time: the children of a process become
    /// ours when it dies.
    pub(super) fn kill_all(&self) {
        while let Some(system) = processes(UpdateKind::Never) {
            let mut children = children_of(&system, process::getpid());
            // A process that has changed to another user cannot be killed, so we must not wait
            // for it.
            children.retain(|&child| process::kill_process(child, Signal::KILL).is_ok());
            if children.is_empty() {
                return;
            }
            for child in children {
                let _already_reaped = process::waitpid(Some(child), WaitOptions::empty());
            }
        }
    }
}

impl Drop for ProcessTree {
    fn drop(&mut self) {
        self.kill_all();
    }
}

/// Kills the descendants of a launcher that was itself killed. They now belong to init, so only the
/// mark in their environment identifies them.
pub(in crate::cli) fn kill_marked(mark: &str) {
    let variable = OsString::from(format!("{MARK}={mark}"));
    // A process may start another just before it dies, so this repeats until a pass finds nobody.
    while let Some(system) = processes(UpdateKind::Always) {
        let mut killed_any = false;
        for process in system.processes().values() {
            if process.environ().contains(&variable) {
                killed_any |= process.kill();
            }
        }
        if !killed_any {
            return;
        }
        std::thread::sleep(std::time::Duration::from_millis(20));
    }
}

/// Returns whether the launcher was started with `signal` ignored, as `nohup` does with SIGHUP.
pub(super) fn ignores(signal: Signal) -> bool {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: with no new action, `sigaction` only writes the current one to `action`. If it fails,
    // `action` stays all zeros, which is a valid value too.
    let action = unsafe {
        libc::sigaction(signal.as_raw(), std::ptr::null(), action.as_mut_ptr());
        action.assume_init()
    };
    action.sa_sigaction == libc::SIG_IGN
}

/// Lists the processes of the host. Returns `None` if the list cannot be read, in which case the
/// launcher cannot end any of them.
fn processes(environments: UpdateKind) -> Option<System> {
    let wanted = ProcessRefreshKind::nothing().without_tasks().with_environ(environments);
    let mut system = System::new().ok()?;
    system.refresh_processes_specifics(ProcessesToUpdate::All, false, wanted);
    Some(system)
}

fn children_of(system: &System, parent: Pid) -> Vec<Pid> {
    let parent = sysinfo::Pid::from_u32(parent.as_raw_pid() as u32);
    let children = system.processes().values().filter(|child| child.parent() == Some(parent));
    children.filter_map(|child| Pid::from_raw(child.pid().as_u32() as i32)).collect()
}
