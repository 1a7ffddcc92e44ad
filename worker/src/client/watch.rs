//! Keeps a wait from being silent or endless.

use std::time::{Duration, Instant};

use gradmill_common::config::{Heartbeats, NodeConfig};
use gradmill_common::error::Failure;
use gradmill_common::member;
use gradmill_common::net::Outage;
use gradmill_common::node::NodeId;
use gradmill_common::protocol::control::{Activity, Job, Pulse, Wait};

use super::Action;

#[derive(Debug)]
struct Server {
    address: String,
    was_reached: bool,
    /// Since when, and why, there is no stream.
    outage: Option<(Instant, Outage)>,
}

#[derive(Debug)]
pub(super) struct Watch {
    node: NodeId,
    heartbeats: Heartbeats,
    timeout: Duration,
    log_interval: Duration,
    servers: Vec<Server>,
    progress: u64,
    /// The latest that any node of the job is known to have made progress.
    progress_at: Instant,
    /// The whole job's, while the scheduler answers.
    waits: Vec<Wait>,
    next_report: Instant,
    logged_at: Instant,
}

impl Watch {
    pub(super) fn new(config: &NodeConfig, job: &Job, now: Instant) -> Self {
        let outage = Some((now, Outage::Broken("no answer".into())));
        let server = |address: &String| Server {
            address: address.clone(),
            was_reached: false,
            outage: outage.clone(),
        };
        Self {
            node: NodeId::worker(job.rank),
            heartbeats: job.heartbeats,
            timeout: config.timeout,
            log_interval: config.log_interval(),
            servers: job.servers.iter().map(server).collect(),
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

    pub(super) fn hear(&mut self, now: Instant, pulse: Option<Pulse>) {
        let elsewhere = pulse.as_ref().and_then(|pulse| now.checked_sub(pulse.idle));
        self.progress_at = self.progress_at.max(elsewhere.unwrap_or(self.progress_at));
        self.waits = pulse.map(|pulse| pulse.waits).unwrap_or_default();
    }

    pub(super) fn connected(&mut self, rank: u32) {
        let server = &mut self.servers[rank as usize];
        (server.was_reached, server.outage) = (true, None);
    }

    pub(super) fn disconnected(&mut self, now: Instant, rank: u32, outage: Outage) {
        let server = &mut self.servers[rank as usize];
        server.outage = Some((server.outage.as_ref().map_or(now, |(since, _)| *since), outage));
    }

    /// The first server that must be given up. A broken stream alone is only a suspicion.
    pub(super) fn lost_server(&self, now: Instant) -> Option<Failure> {
        (0..).zip(&self.servers).find_map(|(rank, server)| {
            let (since, outage) = server.outage.as_ref()?;
            let is_final = match outage {
                Outage::Refused => server.was_reached,
                Outage::Denied(_) => true,
                Outage::Broken(_) => false,
            };
            (is_final || now - *since >= self.heartbeats.timeout).then(|| Failure::Lost {
                node: NodeId::server(rank),
                cause: format!("{} cannot reach it at {}: {outage}", self.node, server.address),
            })
        })
    }

    /// Whether it is time for [`report`](Self::report).
    pub(super) fn is_due(&mut self, now: Instant) -> bool {
        let due = now >= self.next_report;
        if due {
            self.next_report = now + self.heartbeats.interval.min(self.log_interval) / 2;
        }
        due
    }

    /// Tells the scheduler and the log of this worker's longest wait, and ends one that is hopeless.
    pub(super) fn report(
        &mut self,
        now: Instant,
        wait: Option<Wait>,
        may_time_out: bool,
        actions: &mut Vec<Action>,
    ) {
        let wait = wait.filter(|wait| wait.duration >= self.heartbeats.interval / 2);
        let activity = Activity { progress: self.progress, waits: wait.iter().cloned().collect() };
        actions.push(Action::Member(member::Event::Activity(activity)));
        let Some(wait) = wait else { return };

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
