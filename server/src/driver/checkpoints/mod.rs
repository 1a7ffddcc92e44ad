//! The threads that read and write a server's checkpoints. Each shard has a queue of tasks on one
//! of them.

mod loading;
mod saving;

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use gradmill_checkpoint::{Id, Run};
use gradmill_common::Result;
use gradmill_net::{NodeConfig, runtime};
use gradmill_proto::job::{JobView, thread_of};
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::task::JoinSet;

use self::loading::{Loader, SharedProgress, Stores};
use self::saving::Saver;
use super::inputs::Inputs;
use crate::budget::Budget;
use crate::events::ShardEvent;
use crate::save_task::SaveTask;

enum Task {
    /// A worker's order about a load.
    Order {
        worker: u32,
        sequence: u64,
        body: Bytes,
        stores: Stores,
    },
    Save {
        draft: u64,
        task: SaveTask,
    },
}

/// The queue of each shard. A task is sent with the [`Inputs`] that its results go to.
#[derive(Clone)]
pub(super) struct Checkpoints(Arc<BTreeMap<u32, UnboundedSender<(Inputs, Task)>>>);

impl Checkpoints {
    /// Starts `threads` threads, and spreads the shards over them as over the serving threads.
    pub(super) fn start(
        config: &NodeConfig,
        job: &JobView,
        threads: usize,
        budget: &Arc<Budget>,
    ) -> Result<Self> {
        let mut queues = BTreeMap::new();
        let mut tasks = BTreeMap::<_, Vec<_>>::new();
        let progress = SharedProgress::default();
        for shard in 0..job.num_shards() {
            let loader = Loader::new(shard, config.checkpoints.clone(), progress.clone());
            let saver = Saver::new(shard, job.num_shards(), config, budget.clone());
            let (sender, queue) = mpsc::unbounded_channel();
            queues.insert(shard, sender);
            let thread = thread_of(shard, job.first_servers, threads as u32);
            tasks.entry(thread).or_default().push(serve(
                queue,
                loader,
                saver,
                Run::new(Id(job.id)),
            ));
        }
        // The threads are never joined, so that storage which hangs cannot keep a failed server
        // from exiting.
        for (thread, tasks) in tasks {
            runtime::spawn_for_files(&format!("gm-files-{thread}"), &config.log, async {
                JoinSet::from_iter(tasks).join_all().await
            })?;
        }
        Ok(Self(Arc::new(queues)))
    }

    pub(super) fn order(
        &self,
        shard: u32,
        inputs: Inputs,
        worker: u32,
        sequence: u64,
        body: Bytes,
        stores: Stores,
    ) {
        let _exiting =
            self.0[&shard].send((inputs, Task::Order { worker, sequence, body, stores }));
    }

    pub(super) fn save(&self, shard: u32, inputs: Inputs, draft: u64, task: SaveTask) {
        let _exiting = self.0[&shard].send((inputs, Task::Save { draft, task }));
    }
}

/// Carries out one shard's tasks, in order.
async fn serve(
    mut queue: UnboundedReceiver<(Inputs, Task)>,
    mut loader: Loader,
    mut saver: Saver,
    mut run: Run,
) {
    while let Some((inputs, task)) = queue.recv().await {
        match task {
            Task::Order { worker, sequence, body, stores } => {
                let result = loader.carry_out(worker, body, stores, &mut run, &inputs).await;
                let result = result.map_err(|error| error.to_string());
                inputs.event(ShardEvent::CommandFinished { worker, sequence, result });
            }
            Task::Save { draft, task } => saver.carry_out(Id(draft), task, &mut run, inputs).await,
        }
    }
}
