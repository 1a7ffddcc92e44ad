//! What a node knows about the liveness of the other nodes.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use gradmill_common::error::Failure;
use gradmill_common::node::{NodeId, Nodes};
use gradmill_common::{Error, Result};
use gradmill_proto::job::{Job, Presence};
use parking_lot::Mutex;

use super::Notice;

/// The scheduler's latest report on which nodes are silent or lost. Clones share the report, which
/// stays readable after the job has ended.
#[derive(Debug, Clone, Default)]
pub struct Health(Arc<Mutex<Knowledge>>);

#[derive(Debug, Default)]
struct Knowledge {
    /// When the scheduler was last heard, and its heartbeat interval. This is `None` before the job
    /// starts and after it ends, when silence means nothing, unless the job ended while the
    /// scheduler was down.
    last_heard: Option<(Instant, Duration)>,
    /// The nodes that have missed a heartbeat, and how long each has been silent.
    silent: Vec<(NodeId, Duration)>,
    lost: BTreeSet<NodeId>,
    failure: Option<Error>,
    scheduler_down: bool,
    job: Arc<Job>,
}

impl Health {
    /// Returns how many of `nodes` are lost, or have been silent for longer than `timeout`.
    ///
    /// A silence shows only once a node has missed a heartbeat, so a timeout below two heartbeat
    /// intervals acts as two intervals. Only the scheduler hears all nodes. While the scheduler is
    /// silent itself, asking about any other node returns an error rather than a guess.
    pub fn num_dead_nodes(&self, nodes: impl Into<Nodes>, timeout: Duration) -> Result<usize> {
        let nodes = nodes.into();
        let knowledge = self.0.lock();
        if let Some((heard_at, interval)) = knowledge.last_heard
            && (knowledge.scheduler_down || heard_at.elapsed() > timeout.max(2 * interval))
        {
            if matches!(
                nodes,
                Nodes::One(NodeId::SCHEDULER) | Nodes::Role(gradmill_common::node::Role::Scheduler)
            ) {
                return Ok(1);
            }
            return Err(Error::Unknowable { silent: heard_at.elapsed() });
        }
        let silent = knowledge
            .silent
            .iter()
            .filter(|(_, silence)| *silence > timeout)
            .map(|(node, _)| *node);
        let dead = silent
            .filter(|node| !knowledge.lost.contains(node))
            .chain(knowledge.lost.iter().copied());
        Ok(dead.filter(|&node| nodes.contains(node)).count())
    }

    /// Returns why the job has failed, if it has.
    #[doc(hidden)]
    pub fn failure(&self) -> Option<Error> {
        self.0.lock().failure.clone()
    }

    /// Returns the job's epoch, which changes whenever a node joins or is lost, or a shard moves.
    #[doc(hidden)]
    pub fn epoch(&self) -> u64 {
        self.0.lock().job.epoch
    }

    /// Returns the newest description of the job that this node has seen.
    #[doc(hidden)]
    pub fn job(&self) -> Arc<Job> {
        self.0.lock().job.clone()
    }

    /// Records a notice from the session. All notices after the first failure are ignored.
    #[doc(hidden)]
    pub fn observe(&self, notice: &Notice) {
        let mut knowledge = self.0.lock();
        if knowledge.failure.is_some() {
            return;
        }
        match notice {
            Notice::Started(job) | Notice::Changed(job) => {
                knowledge.last_heard = Some((Instant::now(), job.heartbeats.interval));
                let lost = job.holders().filter(|(_, holder)| holder.presence == Presence::Lost);
                knowledge.job = Arc::new(job.clone());
                knowledge.lost = lost.map(|(node, _)| node).collect();
            }
            Notice::Pulse(pulse) => {
                if let Some((heard_at, _)) = &mut knowledge.last_heard {
                    *heard_at = Instant::now();
                }
                knowledge.scheduler_down = false;
                knowledge.silent.clone_from(&pulse.silent);
            }
            Notice::Ended(result) => {
                knowledge.failure = result.clone().err();
                if !knowledge.scheduler_down {
                    knowledge.last_heard = None;
                }
                if let Err(Error::Job(Failure::Lost { node, .. } | Failure::Aborted { node, .. })) =
                    result
                {
                    knowledge.lost.insert(*node);
                }
            }
            Notice::SchedulerDown | Notice::SchedulerGone(_) => knowledge.scheduler_down = true,
            Notice::Answered { .. } => {}
        }
    }
}
