//! A handle to a node that runs in the background of the process that started it.

use std::thread::JoinHandle;

use gradmill_common::Result;
use gradmill_common::blocking::wait_for_thread;

use super::Health;
use crate::runtime;

/// A scheduler or server on a thread of its own.
#[derive(Debug)]
pub struct Running {
    /// What the node knows about the other nodes.
    pub health: Health,
    /// The node's thread, which ends when the job does.
    pub thread: JoinHandle<Result<()>>,
}

impl Running {
    /// Waits for the job to end, and returns how it ended.
    pub fn wait(self) -> Result<()> {
        wait_for_thread(&self.thread).and_then(|()| runtime::join(self.thread))
    }
}
