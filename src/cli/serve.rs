//! `gradmill serve`: a read-only gateway on checkpoints, which can follow a job's saves.

use std::sync::Arc;
use std::time::{Duration, Instant};

use gradmill_checkpoint::{Checkpoint, Folder, Location, Name};
use gradmill_gateway::Purpose;

use super::node::run_node;
use super::{Outcome, SUCCESS};
use crate::opened::{self, Opened};
use crate::{Config, Error, KVStore, Result, Role};

/// How often a follower reads the folder's beacon, and how often it lists the folder even if that has not changed.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
const LIST_INTERVAL: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub(super) struct Options {
    /// The checkpoint in --checkpoint-dir
    #[arg(long, value_name = "NAME", default_value = "latest")]
    checkpoint: String,
    /// Switch to each newer checkpoint as it is saved. If there is none yet, wait for the first
    #[arg(long)]
    follow: bool,
}

struct Follower {
    config: Config,
    location: Location,
    name: Name,
    follows: bool,
    /// What is being served.
    current: Option<Checkpoint>,
    /// What holds that, unless a delta has failed there half way.
    opened: Option<Arc<Opened>>,
    /// The latest problem that has been logged.
    trouble: Option<String>,
}

pub(super) fn run(options: Options, config: &Config) -> Outcome {
    let log = config.log(Role::Worker.name())?;
    let mut follower = Some(Follower {
        config: config.clone(),
        location: config.checkpoints()?,
        name: Name::try_from(options.checkpoint)?,
        follows: options.follow,
        current: None,
        opened: None,
        trouble: None,
    });
    let open = move |_: &str| {
        let mut this = follower.take().ok_or(Error::Closed)?;
        let (store, this) = opened::run(&log, async { Ok((this.next().await?, this)) })?;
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
    /// The next version to serve. Once it serves one, it never fails: it logs, and keeps that.
    async fn next(&mut self) -> Result<KVStore> {
        let (mut folder, mut beacon, mut next_listing) = (None, None, Instant::now());
        loop {
            folder = folder.or_else(|| Folder::open(&self.location).ok());
            let latest = match &folder {
                Some(folder) => folder.beacon().await.unwrap_or_default(),
                None => None,
            };
            if latest != beacon || Instant::now() >= next_listing {
                (beacon, next_listing) = (latest, Instant::now() + LIST_INTERVAL);
                match self.look().await {
                    Ok(Some(store)) => return Ok(store),
                    Ok(None) => {}
                    Err(error @ Error::NoCheckpoint(_)) if self.follows => self.warn(error),
                    Err(error) if self.current.is_some() => self.warn(error),
                    Err(error) => return Err(error),
                }
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    async fn look(&mut self) -> Result<Option<KVStore>> {
        let found = match &self.current {
            Some(current) if !self.name.is_latest() => {
                let mut listed = Folder::open(&self.location)?.list().await?.whole.into_iter();
                listed.rfind(|each| each.name == self.name || each.shares_run_with(current))
            }
            _ => Some(opened::find(&self.location, &self.name).await?),
        };
        let base = self.current.as_ref().map(Checkpoint::id);
        let Some(checkpoint) = found.filter(|found| Some(found.id()) != base) else {
            return Ok(None);
        };

        let mut updated = None;
        if let Some((opened, base)) = self.opened.take().zip(base)
            && opened.may_apply(&checkpoint, base)
        {
            match opened.apply(&checkpoint, base).await {
                Ok(()) => updated = Some(opened),
                Err(error) => tracing::info!("reading all of {}, as {error}", checkpoint.name),
            }
        }
        let opened = match updated {
            Some(opened) => opened,
            None => Opened::load(&checkpoint, &self.config).await?,
        };
        let store = opened.view(&checkpoint).await?;
        tracing::info!("serving {}, step {}", checkpoint.name, store.latest_step()?);
        (self.current, self.opened, self.trouble) = (Some(checkpoint), Some(opened), None);
        Ok(Some(store))
    }

    fn warn(&mut self, error: Error) {
        let trouble = error.to_string();
        if self.trouble.as_ref() != Some(&trouble) {
            match &self.current {
                Some(current) => tracing::warn!("still serving {}: {trouble}", current.name),
                None => tracing::info!("waiting, as {trouble}"),
            }
            self.trouble = Some(trouble);
        }
    }
}
