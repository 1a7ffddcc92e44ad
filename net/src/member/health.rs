//! What a node knows of the others' liveness.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use gradmill_common::error::Failure;
use gradmill_common::node::{NodeId, Nodes};
use gradmill_common::{Error, Result};
use gradmill_proto::job::{Job, Presence};
use parking_lot::Mutex;

use super::Notice;

/// The scheduler's latest word on who is silent. Clones share it, and it outlives the job.
#[derive(Debug, Clone, Default)]
pub struct Health(Arc<Mutex<Knowledge>>);

#[derive(Debug, Default)]
struct Knowledge {
    /// When the scheduler last spoke, and how soon it should again, until it has ended the job.
    heard: Option<(Instant, Duration)>,
    silent: Vec<(NodeId, Duration)>,
    lost: BTreeSet<NodeId>,
    failure: Option<Error>,
    scheduler_down: bool,
    job: Arc<Job>,
}

impl Health {
    /// How many of `nodes` are lost, or have been silent for longer than `timeout`.
    ///
    /// A silence shows once a node has missed a heartbeat, so a timeout below two intervals acts
    /// as two intervals. Only the scheduler hears all nodes: while it is silent itself, a question
    /// about any other node is an error rather than a guess.
    pub fn num_dead_nodes(&self, nodes: impl Into<Nodes>, timeout: Duration) -> Result<usize> {
        let (nodes, knowledge) = (nodes.into(), self.0.lock());
        if let Some((heard_at, interval)) = knowledge.heard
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

    /// Why the job has failed, if it has.
    #[doc(hidden)]
    pub fn failure(&self) -> Option<Error> {
        self.0.lock().failure.clone()
    }

    /// It changes whenever a node is lost or comes, or a shard moves.
    #[doc(hidden)]
    pub fn epoch(&self) -> u64 {
        self.0.lock().job.epoch
    }

    /// The newest that the node has seen.
    #[doc(hidden)]
    pub fn job(&self) -> Arc<Job> {
        self.0.lock().job.clone()
    }

    /// Takes in what the scheduler says, up to the first news of a failure.
    #[doc(hidden)]
    pub fn observe(&self, notice: &Notice) {
        let mut knowledge = self.0.lock();
        let scheduler_down = knowledge.scheduler_down;
        match notice {
            _ if knowledge.failure.is_some() => {}
            Notice::Started(job) | Notice::Changed(job) => {
                knowledge.heard = Some((Instant::now(), job.heartbeats.interval));
                let lost = job.holders().filter(|(_, holder)| holder.presence == Presence::Lost);
                (knowledge.job, knowledge.lost) =
                    (Arc::new(job.clone()), lost.map(|(node, _)| node).collect());
            }
            Notice::Pulse(pulse) => {
                knowledge.heard.iter_mut().for_each(|(heard_at, _)| *heard_at = Instant::now());
                knowledge.scheduler_down = false;
                knowledge.silent.clone_from(&pulse.silent);
            }
            Notice::Ended(result) => {
                knowledge.failure = result.clone().err();
                knowledge.heard.take_if(|_| !scheduler_down);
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
