//! Reports the state of the job: to people in the status and on the status page, and to nodes in
//! the replies to their heartbeats.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use gradmill_common::node::{NodeId, Role};
use gradmill_net::exposition::Exposition;
use gradmill_proto::control::{ClosingState, HeartbeatReply, Wait};
use gradmill_proto::status::{JobStatus, MemberState, MemberStatus, Phase};

use super::{Scheduler, Stage};

impl Scheduler {
    /// Returns the state of the job.
    pub fn status(&self, now: Instant) -> JobStatus {
        // The number of shards and the bytes that each server serves as primary.
        let mut served = BTreeMap::<NodeId, (u32, u64)>::new();
        for (replicas, bytes) in self.shards.replicas.iter().zip(self.registry.bytes_by_shard()) {
            let (shards, total_bytes) = served.entry(NodeId::server(replicas.primary)).or_default();
            *shards += 1;
            *total_bytes += bytes;
        }
        let describe = |node: NodeId| {
            let (shards, bytes) = served.get(&node).copied().unwrap_or_default();
            let member = self.roster.members.get(&node);
            MemberStatus {
                node,
                state: member.map_or(MemberState::Missing, |member| member.state()),
                address: member.map(|member| member.hello.address.clone()).unwrap_or_default(),
                process: member.map(|member| member.hello.process.clone()).unwrap_or_default(),
                silent: member.map(|member| now - member.heard_at).unwrap_or_default(),
                bytes: bytes.saturating_add(self.dashboard.table_bytes(node)),
                shards,
                parts: self.dashboard.parts(node),
            }
        };
        let (phase, failure) = match &self.stage {
            Stage::Forming => (Phase::Forming, None),
            Stage::Recovering(_) => (Phase::Recovering, None),
            Stage::Running => (Phase::Running, None),
            Stage::Ended { verdict, .. } => match &verdict.failure {
                None => (Phase::Finished, None),
                Some(failure) => (Phase::Failed, Some(failure.to_string())),
            },
        };
        let members = self.roster.ranks().into_iter().map(describe).collect();
        let keys = self.registry.len() as u64;
        JobStatus {
            phase,
            failure,
            members,
            waits: self.waits(now),
            keys,
            replicas_missing: if self.shape.is_replicated {
                self.shards.unprotected() as u32
            } else {
                0
            },
            expects_replacements: self.barrier.has_left_setup(),
            rows: self.dashboard.rows(),
            moves: self.shards.moves().collect(),
            idle: now - self.progress_at,
        }
    }

    /// Returns the metrics of the whole job.
    pub(crate) fn metrics(&self, now: Instant) -> Exposition {
        self.dashboard.metrics(&self.status(now))
    }

    /// Returns the JSON that the status page displays.
    pub(crate) fn overview(&self, now: Instant) -> String {
        let overview = self.dashboard.overview(now, self.status(now), self.registry.specs());
        serde_json::to_string(&overview).unwrap_or_default()
    }

    /// Returns the answer to a heartbeat, which is cached until the next tick.
    pub(super) fn heartbeat_reply(&mut self, now: Instant) -> HeartbeatReply {
        let reply = self.heartbeat_reply.take().unwrap_or_else(|| HeartbeatReply {
            idle: now - self.progress_at,
            waits: self.waits(now),
            silent: self.silent(now),
        });
        self.heartbeat_reply.insert(reply).clone()
    }

    /// Returns the nodes that have missed a heartbeat, and how long each has been silent.
    pub(crate) fn silent(&self, now: Instant) -> Vec<(NodeId, Duration)> {
        let expected = self
            .roster
            .members
            .iter()
            .filter(|(_, member)| member.closing_state != ClosingState::Left);
        let silences = expected.map(|(&node, member)| (node, now - member.heard_at));
        silences.filter(|(_, silence)| *silence > 2 * self.heartbeats.interval).collect()
    }

    /// Returns who waits for whom in the whole job, longest wait first.
    pub(super) fn waits(&self, now: Instant) -> Vec<Wait> {
        if let Stage::Recovering(recovery) = &self.stage {
            return vec![recovery.wait(now)];
        }
        let present = self.roster.present_workers();
        let reported = |role| {
            let members = self.roster.of_role(role).filter(|(_, member)| {
                member.closing_state != ClosingState::Left && !member.is_gone
            });
            members.flat_map(|(_, member)| member.activity.waits.iter().cloned())
        };
        let mut waits: Vec<_> = self.barrier.wait(now, &present).into_iter().collect();
        waits.extend(
            self.roster.key_owner().into_iter().flat_map(|owner| self.registry.waits(now, owner)),
        );
        waits.extend(reported(Role::Server));
        // A worker knows only that its server has not answered, whereas the server may know why. So
        // a worker's own report is used only if no other wait mentions that worker.
        let is_explained = |node: &NodeId| waits.iter().any(|wait| wait.waiting.contains(node));
        let unexplained: Vec<_> =
            reported(Role::Worker).filter(|wait| !wait.waiting.iter().any(is_explained)).collect();
        waits.extend(unexplained);
        waits.extend(self.roster.wait_at_close(now));

        waits.sort_by_key(|wait| Reverse(wait.duration));
        let mut seen = std::collections::HashSet::new();
        waits.retain(|wait| seen.insert((wait.waiting.clone(), wait.awaited.clone())));
        waits.truncate(Wait::MAX_LISTED);
        // Name the user's call, such as `save`, in place of gradmill's internal collective.
        for wait in waits.iter_mut().filter(|wait| wait.what == Wait::COLLECTIVE) {
            let call = |node| self.roster.members.get(node)?.activity.call.clone();
            if let Some(call) = wait.waiting.iter().find_map(call) {
                wait.what = call;
            }
        }
        waits
    }
}
