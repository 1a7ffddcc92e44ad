//! Keeps a worker's waits from being silent or endless.
//!
//! The watch tracks whether each shard's primary can be reached. It reports long waits to the
//! scheduler and the log, and fails the job if a wait outlasts the timeout while no node makes
//! progress.

use std::time::{Duration, Instant};

use gradmill_common::error::Failure;
use gradmill_common::liveness::Heartbeats;
use gradmill_common::node::NodeId;
use gradmill_net::{NodeConfig, Outage, Reachability, member};
use gradmill_proto::control::{Activity, HeartbeatReply, Wait};
use gradmill_proto::job::JobView;

use super::Action;

/// A worker's oldest call that somebody waits for.
pub(super) struct Waiting {
    pub(super) wait: Wait,
    /// The name of the user's call, as in [`Activity`].
    pub(super) call: String,
    /// The number of unanswered requests if all of the worker's threads are blocked, as in
    /// [`Activity`].
    pub(super) blocked_on: Option<u64>,
    pub(super) may_time_out: bool,
}

#[derive(Debug)]
pub(super) struct Watch {
    node: NodeId,
    heartbeats: Heartbeats,
    timeout: Duration,
    log_interval: Duration,
    /// The reachability of each shard's primary.
    primaries: Vec<Reachability>,
    /// Counts the replies and answers that this worker has had.
    progress: u64,
    /// The last time at which any node of the job is known to have made progress.
    progress_at: Instant,
    /// The waits of the whole job, from the scheduler's last heartbeat reply. Empty while the
    /// scheduler does not answer.
    waits: Vec<Wait>,
    next_report: Instant,
    logged_at: Instant,
}

impl Watch {
    pub(super) fn new(config: &NodeConfig, job: &JobView, now: Instant) -> Self {
        Self {
            node: NodeId::worker(job.rank),
            heartbeats: job.heartbeats,
            timeout: config.timeout,
            log_interval: config.log_interval(),
            primaries: job
                .shards
                .iter()
                .map(|replicas| Reachability::new(job, replicas.primary, now))
                .collect(),
            progress: 0,
            progress_at: now,
            waits: Vec::new(),
            next_report: now,
            logged_at: now,
        }
    }

    pub(super) fn progressed(&mut self, now: Instant) {
        self.progress += 1;
        self.progress_at = now;
    }

    /// Records the scheduler's latest heartbeat reply, or with `None` that the scheduler is
    /// unreachable.
    pub(super) fn record_heartbeat_reply(&mut self, now: Instant, reply: Option<HeartbeatReply>) {
        if let Some(job_progress_at) = reply.as_ref().and_then(|reply| now.checked_sub(reply.idle))
        {
            self.progress_at = self.progress_at.max(job_progress_at);
        }
        self.waits = reply.map(|reply| reply.waits).unwrap_or_default();
    }

    /// Returns the actions that connect to every shard's primary.
    pub(super) fn dials(&self) -> impl Iterator<Item = Action> {
        let dial =
            |(shard, primary): (_, &Reachability)| Action::Dial(shard, primary.address.clone());
        (0..).zip(&self.primaries).map(dial)
    }

    /// Dials each shard whose primary has changed in `job`.
    pub(super) fn follow_primaries(
        &mut self,
        now: Instant,
        job: &JobView,
        actions: &mut Vec<Action>,
    ) {
        for ((shard, primary), replicas) in (0..).zip(&mut self.primaries).zip(&job.shards) {
            if primary.incarnation != job.servers[replicas.primary as usize].incarnation {
                *primary = Reachability::new(job, replicas.primary, now);
                actions.push(Action::Dial(shard, primary.address.clone()));
            }
        }
    }

    pub(super) fn primary(&self, shard: u32) -> NodeId {
        self.primaries[shard as usize].node
    }

    pub(super) fn connected(&mut self, shard: u32) {
        self.primaries[shard as usize].connected();
    }

    pub(super) fn disconnected(&mut self, now: Instant, shard: u32, outage: Outage) {
        self.primaries[shard as usize].disconnected(now, outage);
    }

    /// Returns the first server that must be given up as lost, with its incarnation and the reason.
    pub(super) fn lost_server(&mut self, now: Instant) -> Option<(NodeId, u64, String)> {
        self.primaries.iter_mut().find_map(|server| {
            Some((server.node, server.incarnation, server.give_up(now, self.node)?))
        })
    }

    /// Whether it is time for [`report`](Self::report). If so, this also schedules the next one.
    pub(super) fn is_due(&mut self, now: Instant) -> bool {
        let due = now >= self.next_report;
        if due {
            self.next_report = now + self.heartbeats.interval.min(self.log_interval) / 2;
        }
        due
    }

    /// Tells the scheduler and the log about this worker's longest wait. Fails the job if that wait
    /// has lasted for the whole timeout with no progress on any node.
    pub(super) fn report(
        &mut self,
        now: Instant,
        waiting: Option<Waiting>,
        actions: &mut Vec<Action>,
    ) {
        let waiting =
            waiting.filter(|waiting| waiting.wait.duration >= self.heartbeats.interval / 2);
        let mut activity = Activity { progress: self.progress, ..Activity::default() };
        if let Some(Waiting { wait, call, blocked_on, .. }) = &waiting {
            activity.waits.push(wait.clone());
            activity.call = Some(call.clone());
            activity.blocked_on = *blocked_on;
        }
        actions.push(Action::Member(member::Event::Activity(activity)));
        let Some(Waiting { wait, may_time_out, .. }) = waiting else { return };

        let waits =
            if self.waits.is_empty() { wait.to_string() } else { Wait::describe(&self.waits) };
        let stalled = wait.duration.min(now - self.progress_at);
        if may_time_out && stalled >= self.timeout {
            actions.push(Action::Member(member::Event::Fail(Failure::Stalled {
                after: stalled,
                waits,
            })));
        } else if wait.duration.min(now - self.logged_at) >= self.log_interval {
            self.logged_at = now;
            tracing::warn!(
                "{} has waited {:.0?} at {}: {waits}",
                self.node,
                wait.duration,
                wait.what
            );
        }
    }
}
