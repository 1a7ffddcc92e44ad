//! `gradmill serve`: a read-only gateway that serves a checkpoint, and can switch to newer
//! checkpoints as a job saves them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use gradmill_checkpoint::{Checkpoint, Folder, Location, MAX_READS, Name};
use gradmill_gateway::Purpose;

use super::node::run_node;
use super::{Outcome, SUCCESS, heap};
use crate::open_checkpoint::{self, OpenCheckpoint};
use crate::{Config, Error, KVStore, Result, Role};

/// How often a follower reads the folder's marker of the latest save.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How often a follower lists the folder even if the marker has not changed.
const LIST_INTERVAL: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub(super) struct Options {
    /// The name of the checkpoint in --checkpoint-dir
    #[arg(long, value_name = "NAME", default_value = "latest")]
    checkpoint: String,
    /// Switch to each newer checkpoint as it is saved. If there is none yet, wait for the first
    #[arg(long)]
    follow: bool,
}

/// Finds and loads the checkpoints that the gateway serves.
struct Follower {
    config: Config,
    location: Location,
    name: Name,
    follows: bool,
    /// The checkpoint that is being served.
    current: Option<Checkpoint>,
    /// The cluster that holds `current`. It is `None` after a failed switch, which may have applied
    /// only part of a delta.
    opened: Option<Arc<OpenCheckpoint>>,
    /// The problem that was logged last, so that it is not logged again on every poll.
    last_problem: Option<String>,
}

pub(super) fn run(options: Options, config: &Config) -> Outcome {
    heap::release_large_buffers();
    let log = config.log(Role::Worker.name())?;
    let mut follower = Some(Follower {
        config: config.clone(),
        location: config.checkpoints()?,
        name: Name::try_from(options.checkpoint)?,
        follows: options.follow,
        current: None,
        opened: None,
        last_problem: None,
    });
    let open = move |_: &str| {
        let mut this = follower.take().ok_or(Error::Closed)?;
        let (store, this) = open_checkpoint::run(&log, async { Ok((this.next().await?, this)) })?;
        follower = Some(this);
        Ok(store)
    };
    run_node(Role::Worker, config, || {
        let purpose = Purpose::Checkpoints { follows: options.follow };
        gradmill_gateway::run(config.for_gateway()?, purpose, open)?;
        Ok(SUCCESS)
    })
}

impl Follower {
    /// Waits for the next checkpoint to serve, and returns a store that reads it. Once a checkpoint
    /// is being served, errors are only logged, and the gateway keeps serving that checkpoint.
    async fn next(&mut self) -> Result<KVStore> {
        let mut folder = None;
        let mut seen_marker = None;
        let mut next_listing = Instant::now();
        loop {
            folder = folder.or_else(|| Folder::open(&self.location).ok());
            let latest = match &folder {
                Some(folder) => folder.latest_marker().await.unwrap_or_default(),
                None => None,
            };
            if latest != seen_marker || Instant::now() >= next_listing {
                seen_marker = latest;
                next_listing = Instant::now() + LIST_INTERVAL;
                match self.load_newer().await {
                    Ok(Some(store)) => return Ok(store),
                    Ok(None) => {}
                    Err(error @ Error::NoCheckpoint(_)) if self.follows => self.log_problem(error),
                    Err(error) if self.current.is_some() => self.log_problem(error),
                    Err(error) => return Err(error),
                }
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    /// Lists the folder, and loads the checkpoint that should be served. Returns `None` if there is
    /// no new one. A delta is applied to the open cluster if possible, and loaded in full
    /// otherwise.
    async fn load_newer(&mut self) -> Result<Option<KVStore>> {
        let Some(current) = &self.current else { return self.load_first().await.map(Some) };
        let folder = Folder::open(&self.location)?;
        let found = if self.name.is_latest() {
            Some(folder.find(&self.name, |_| false).await?)
        } else {
            // A follower that started from a named checkpoint stays with that checkpoint's run.
            let mut listed = folder.list().await?.checkpoints.into_iter();
            listed.rfind(|each| each.name == self.name || each.shares_run_with(current))
        };
        let base = current.id();
        let Some(checkpoint) = found.filter(|found| found.id() != base) else { return Ok(None) };

        let mut updated = None;
        if let Some(opened) = self.opened.take()
            && opened.may_apply(&checkpoint, base)
        {
            match opened.apply(&checkpoint, base).await {
                Ok(()) => updated = Some(opened),
                Err(error) => tracing::info!("reading all of {}, as {error}", checkpoint.name),
            }
        }
        let opened = match updated {
            Some(opened) => opened,
            None => OpenCheckpoint::load(&checkpoint, &self.config).await?,
        };
        let store = opened.snapshot(&checkpoint).await?;
        self.switch_to(checkpoint, opened, store).map(Some)
    }

    /// Loads the first checkpoint to serve. A running job may prune it meanwhile, and a follower
    /// then keeps trying for as long as it takes.
    async fn load_first(&mut self) -> Result<KVStore> {
        let max_reads = if self.follows { u32::MAX } else { MAX_READS };
        let open = |found| open_checkpoint::open(found, &self.config);
        let (checkpoint, opened, store) =
            Folder::open(&self.location)?.read_newest(&self.name, max_reads, open).await?;
        self.switch_to(checkpoint, opened, store)
    }

    /// Records that `store`, which it returns, is served from now on.
    fn switch_to(
        &mut self,
        checkpoint: Checkpoint,
        opened: Arc<OpenCheckpoint>,
        store: KVStore,
    ) -> Result<KVStore> {
        tracing::info!("serving {}, step {}", checkpoint.name, store.latest_step()?);
        self.current = Some(checkpoint);
        self.opened = Some(opened);
        self.last_problem = None;
        Ok(store)
    }

    /// Logs `error`, unless it is the same as the last problem.
    fn log_problem(&mut self, error: Error) {
        let problem = error.to_string();
        if self.last_problem.as_ref() != Some(&problem) {
            match &self.current {
                Some(current) => tracing::warn!("still serving {}: {problem}", current.name),
                None => tracing::info!("waiting, as {problem}"),
            }
            self.last_problem = Some(problem);
        }
    }
}
