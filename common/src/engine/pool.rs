//! The threads that run ready operations, by priority.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::Property;
use super::task::Task;

/// An engine's thread pools. An operation's [`Property`] selects one of them.
pub(super) struct Pools {
    normal: Arc<Pool>,
    copy: Arc<Pool>,
    prioritized: Arc<Pool>,
}

impl Pools {
    pub(super) fn new(threads: usize) -> Self {
        Self {
            normal: Pool::new("gm-engine", threads.max(1)),
            copy: Pool::new("gm-copy", 2),
            prioritized: Pool::new("gm-priority", 4),
        }
    }

    pub(super) fn queue(&self, task: Arc<Task>) {
        let pool = match task.op.property {
            Property::CopyFromDevice | Property::CopyToDevice => &self.copy,
            Property::CpuPrioritized | Property::DevicePrioritized => &self.prioritized,
            _ => &self.normal,
        };
        pool.queue(task);
    }

    /// Ends the threads. Later work starts new ones.
    pub(super) fn join(&self) {
        for thread in self.retire() {
            // Bodies run under `catch_unwind`, so there is no panic to pass on.
            drop(thread.join());
        }
    }

    /// Tells all threads to end once they run out of work, and returns their handles.
    fn retire(&self) -> Vec<JoinHandle<()>> {
        [&self.normal, &self.copy, &self.prioritized]
            .iter()
            .flat_map(|pool| pool.retire())
            .collect()
    }
}

impl Drop for Pools {
    fn drop(&mut self) {
        // The threads are not joined, because this may run on one of them, as it drops the engine's
        // last task.
        self.retire();
    }
}

struct Pool {
    name: &'static str,
    max_threads: usize,
    state: Mutex<State>,
    work: Condvar,
}

#[derive(Default)]
struct State {
    /// The tasks that are ready, by descending priority and then in the order of pushing.
    ready: BTreeMap<(Reverse<i64>, u64), Arc<Task>>,
    threads: Vec<JoinHandle<()>>,
    /// The number of threads that are waiting for work.
    idle: usize,
    /// Threads of an earlier generation end when they find no work.
    generation: u64,
}

impl Pool {
    fn new(name: &'static str, max_threads: usize) -> Arc<Self> {
        Arc::new(Self { name, max_threads, state: Mutex::default(), work: Condvar::new() })
    }

    fn queue(self: &Arc<Self>, task: Arc<Task>) {
        let priority = match task.op.property {
            Property::DeleteVar => i64::MAX,
            _ => task.op.priority.into(),
        };
        let mut state = self.state.lock();
        state.ready.insert((Reverse(priority), task.sequence), task);
        if state.ready.len() > state.idle && state.threads.len() < self.max_threads {
            let pool = self.clone();
            let generation = state.generation;
            match thread::Builder::new()
                .name(self.name.into())
                .spawn(move || pool.serve(generation))
            {
                Ok(thread) => state.threads.push(thread),
                // The pool has no thread and cannot start one, so run the work here.
                Err(_) if state.threads.is_empty() => return run_ready(&mut state),
                Err(_) => {}
            }
        }
        drop(state);
        self.work.notify_one();
    }

    fn serve(&self, generation: u64) {
        let mut state = self.state.lock();
        loop {
            run_ready(&mut state);
            if state.generation != generation {
                return;
            }
            state.idle += 1;
            self.work.wait(&mut state);
            state.idle -= 1;
        }
    }

    fn retire(&self) -> Vec<JoinHandle<()>> {
        let mut state = self.state.lock();
        state.generation += 1;
        self.work.notify_all();
        std::mem::take(&mut state.threads)
    }
}

/// Runs tasks until none is ready. The lock is released while each task runs.
fn run_ready(state: &mut MutexGuard<'_, State>) {
    while let Some((_, task)) = state.ready.pop_first() {
        MutexGuard::unlocked(state, || task.run(None));
    }
}
