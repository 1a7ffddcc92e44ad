//! Ends a job whose workers all wait for each other.
//!
//! A wrong verdict would end a healthy job, so slowness must never look like a deadlock. Each
//! blocked worker counts its unanswered requests. The servers and the scheduler count the *parked*
//! requests, which cannot be answered until another worker acts. The job is deadlocked only if the
//! two counts agree for every worker. A request that is in transit or being computed makes them
//! differ.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use gradmill_common::error::Failure;
use gradmill_common::node::{NodeId, Role, name_all};
use gradmill_proto::control::Wait;

use super::Scheduler;

/// How long the job must be without progress to count as deadlocked. This leaves time for a
/// worker's thread that is about to make its first call.
const SHORTEST_DEADLOCK: Duration = Duration::from_secs(5);

impl Scheduler {
    pub(super) fn check_for_deadlock(&mut self, now: Instant) {
        if !self.is_stuck(now) {
            self.stuck_since = None;
            return;
        }
        // The nodes' reports are from different moments, so the deadlock must last until all of
        // them have been renewed.
        let stuck_for = now - *self.stuck_since.get_or_insert(now);
        let idle = now - self.progress_at;
        if stuck_for >= 2 * self.heartbeats.interval && idle >= SHORTEST_DEADLOCK {
            let waits = format!("{}; {}", self.describe_calls(), Wait::describe(&self.waits(now)));
            self.end(now, Err(Failure::Deadlock { waits }));
        }
    }

    /// Returns whether the latest reports show every unfinished worker blocked on parked requests
    /// alone, with no live node silent.
    fn is_stuck(&self, now: Instant) -> bool {
        let mut blocked = BTreeMap::new();
        for (rank, worker) in self.roster.unfinished_workers() {
            let Some(requests @ 1..) = worker.activity.blocked_on else { return false };
            if worker.is_gone {
                return false;
            }
            blocked.insert(rank, requests);
        }
        let mut parked = BTreeMap::<u32, u64>::new();
        let servers = self.roster.of_role(Role::Server).filter(|(_, server)| !server.is_gone);
        let at_servers = servers.flat_map(|(_, server)| server.activity.parked.clone());
        let at_scheduler = self.barrier.waiting_ranks().chain(self.registry.waiting_ranks());
        for (rank, requests) in at_servers.chain(at_scheduler.map(|rank| (rank, 1))) {
            let total = parked.entry(rank).or_default();
            *total = total.saturating_add(requests);
        }
        // Every awaited node must be a blocked worker, because a server may still be waiting for a
        // worker that it does not know to be gone.
        let is_blocked =
            |node: &NodeId| node.role == Role::Worker && blocked.contains_key(&node.rank);
        parked == blocked
            && self.silent(now).iter().all(|(node, _)| self.roster.members[node].is_gone)
            && self.waits(now).iter().all(|wait| wait.awaited.iter().all(is_blocked))
    }

    /// Describes which of the user's calls each worker is blocked in.
    fn describe_calls(&self) -> String {
        let mut workers = BTreeMap::<_, Vec<_>>::new();
        for (rank, worker) in self.roster.unfinished_workers() {
            let call = worker.activity.call.as_deref().unwrap_or("a call");
            workers.entry(call).or_default().push(NodeId::worker(rank));
        }
        let mut calls = Vec::from_iter(workers);
        calls.sort_by_key(|(_, workers)| workers[0]);
        let describe = |(call, workers): (&str, Vec<_>)| {
            let verb = if workers.len() == 1 { "is" } else { "are" };
            format!("{} {verb} in {call}", name_all(&workers))
        };
        Vec::from_iter(calls.into_iter().map(describe)).join(", and ")
    }
}
