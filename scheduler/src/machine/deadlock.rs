//! Ends a job whose workers all wait for each other.
//!
//! A wrong verdict would end a healthy job, so slowness must never look like a deadlock. Each worker
//! counts its unanswered requests, and the servers and the scheduler count those that only another
//! worker can get answered. A request that is on its way, or being computed, makes the counts differ.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use gradmill_common::error::Failure;
use gradmill_common::node::{NodeId, Role, name_all};
use gradmill_proto::control::Wait;

use super::Scheduler;

/// The least time without progress. It leaves room for a thread that is about to make its first call.
const SHORTEST_DEADLOCK: Duration = Duration::from_secs(5);

impl Scheduler {
    pub(super) fn check_for_deadlock(&mut self, now: Instant) {
        if !self.is_stuck(now) {
            self.stuck_since = None;
            return;
        }
        // The nodes' reports are from different moments, so they must all have been renewed.
        let (stuck_for, idle) =
            (now - *self.stuck_since.get_or_insert(now), now - self.progress_at);
        if stuck_for >= 2 * self.heartbeats.interval && idle >= SHORTEST_DEADLOCK {
            let waits = format!("{}; {}", self.calls(), Wait::describe(&self.waits(now)));
            self.end(now, Err(Failure::Deadlock { waits }));
        }
    }

    fn is_stuck(&self, now: Instant) -> bool {
        let mut blocked = BTreeMap::new();
        for (rank, worker) in self.roster.unfinished_workers() {
            match worker.activity.blocked_on {
                Some(requests @ 1..) if !worker.gone => blocked.insert(rank, requests),
                _ => return false,
            };
        }
        let mut parked = BTreeMap::<u32, u64>::new();
        let servers = self.roster.of_role(Role::Server).filter(|(_, server)| !server.gone);
        let at_servers = servers.flat_map(|(_, server)| server.activity.parked.clone());
        let here = self.barrier.waiting_ranks().chain(self.registry.waiting_ranks());
        for (rank, requests) in at_servers.chain(here.map(|rank| (rank, 1))) {
            let total = parked.entry(rank).or_default();
            *total = total.saturating_add(requests);
        }
        // A server may not know yet that a worker which it awaits has gone.
        let is_blocked =
            |node: &NodeId| node.role == Role::Worker && blocked.contains_key(&node.rank);
        parked == blocked
            && self.silent(now).iter().all(|(node, _)| self.roster.members[node].gone)
            && self.waits(now).iter().all(|wait| wait.awaited.iter().all(is_blocked))
    }

    /// Says which workers are in which of the user's calls.
    fn calls(&self) -> String {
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
