//! A node that runs beside its caller.

use std::thread::JoinHandle;

use gradmill_common::Result;
use gradmill_common::blocking::wait_for_thread;

use super::Health;
use crate::runtime;

/// A scheduler or server on a thread of its own.
#[derive(Debug)]
pub struct Running {
    /// What it knows of the other nodes.
    pub health: Health,
    /// It ends with the job.
    pub thread: JoinHandle<Result<()>>,
}

impl Running {
    /// Waits for the end of the job, and says how it ended.
    pub fn wait(self) -> Result<()> {
        wait_for_thread(&self.thread).and_then(|()| runtime::join(self.thread))
    }
}
