//! What a node knows about the liveness of the other nodes.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use gradmill_common::error::Failure;
use gradmill_common::node::{NodeId, Nodes};
use gradmill_common::{Error, Result};
use gradmill_proto::job::{JobView, Presence};
use parking_lot::Mutex;

use super::Notice;

/// The scheduler's latest report on which nodes are silent or lost. Clones share the report, which
/// stays readable after the job has ended.
#[derive(Debug, Clone, Default)]
pub struct Health(Arc<Mutex<HealthState>>);

#[derive(Debug, Default)]
struct HealthState {
    /// When the scheduler was last heard, and its heartbeat interval. This is `None` before the job
    /// starts and after it ends, when silence means nothing, unless the job ended while the
    /// scheduler was down.
    last_heard: Option<(Instant, Duration)>,
    /// The nodes that have missed a heartbeat, and how long each has been silent.
    silent: Vec<(NodeId, Duration)>,
    lost: BTreeSet<NodeId>,
    failure: Option<Error>,
    scheduler_down: bool,
    job: Arc<JobView>,
}

impl Health {
    /// Returns how many of `nodes` are lost, or have been silent for longer than `timeout`.
    ///
    /// A silence shows only once a node has missed a heartbeat, so a timeout below two heartbeat
    /// intervals acts as two intervals. Only the scheduler hears all nodes. While the scheduler is
    /// silent itself, asking about any other node returns an error rather than a guess.
    pub fn num_dead_nodes(&self, nodes: impl Into<Nodes>, timeout: Duration) -> Result<usize> {
        let nodes = nodes.into();
        let state = self.0.lock();
        if let Some((heard_at, interval)) = state.last_heard
            && (state.scheduler_down || heard_at.elapsed() > timeout.max(2 * interval))
        {
            if matches!(
                nodes,
                Nodes::One(NodeId::SCHEDULER) | Nodes::Role(gradmill_common::node::Role::Scheduler)
            ) {
                return Ok(1);
            }
            return Err(Error::Unknowable { silent: heard_at.elapsed() });
        }
        let silent =
            state.silent.iter().filter(|(_, silence)| *silence > timeout).map(|(node, _)| *node);
        let dead =
            silent.filter(|node| !state.lost.contains(node)).chain(state.lost.iter().copied());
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
    pub fn job(&self) -> Arc<JobView> {
        self.0.lock().job.clone()
    }

    /// Records a notice from the session. All notices after the first failure are ignored.
    #[doc(hidden)]
    pub fn observe(&self, notice: &Notice) {
        let mut state = self.0.lock();
        if state.failure.is_some() {
            return;
        }
        match notice {
            Notice::Started(job) | Notice::Changed(job) => {
                state.last_heard = Some((Instant::now(), job.heartbeats.interval));
                let lost = job.holders().filter(|(_, holder)| holder.presence == Presence::Lost);
                state.job = Arc::new(job.clone());
                state.lost = lost.map(|(node, _)| node).collect();
            }
            Notice::HeartbeatReply(reply) => {
                if let Some((heard_at, _)) = &mut state.last_heard {
                    *heard_at = Instant::now();
                }
                state.scheduler_down = false;
                state.silent.clone_from(&reply.silent);
            }
            Notice::Ended(result) => {
                state.failure = result.clone().err();
                if !state.scheduler_down {
                    state.last_heard = None;
                }
                if let Err(Error::Job(Failure::Lost { node, .. } | Failure::Aborted { node, .. })) =
                    result
                {
                    state.lost.insert(*node);
                }
            }
            Notice::SchedulerDown | Notice::SchedulerGone(_) => state.scheduler_down = true,
            Notice::Answered { .. } => {}
        }
    }
}
