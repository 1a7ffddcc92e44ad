//! Starts and follows the moves of shards as servers join, drain or are lost. The `shards` module
//! decides where each shard goes.

use gradmill_common::node::{NodeId, Role};
use gradmill_proto::control::{Answer, ClosingState, SchedulerRequest, ToNode};

use super::{Scheduler, Stage};
use crate::roster::Member;
use crate::shards::Candidates;

impl Scheduler {
    /// Starts to move a server's shards away, or returns why that is not possible. The nodes are
    /// told in the next call of [`step`](Self::step).
    pub fn drain(&mut self, rank: u32) -> Result<(), String> {
        let node = NodeId::server(rank);
        let is_running = matches!(self.stage, Stage::Running);
        let server = match self.roster.members.get(&node) {
            Some(server) if is_running && !server.is_gone => server,
            _ => return Err(format!("{node} is not in a running job")),
        };
        if server.closing_state != ClosingState::Present {
            return Ok(());
        }
        if self.staying_servers().all(|(other, _)| other == rank) {
            return Err(format!("no other server would be left to take the shards of {node}"));
        }
        if !self.shards.would_fit(&self.candidates(Some(rank))) {
            return Err(format!(
                "the other servers have no room for the shards of {node} (GRADMILL_MEMORY_LIMIT)"
            ));
        }
        tracing::info!("{node} is draining");
        self.roster
            .members
            .entry(node)
            .and_modify(|server| server.closing_state = ClosingState::Leaving);
        self.rebalance();
        Ok(())
    }

    /// Handles a server's request: to be drained, or to record that a copy or a handover is
    /// complete.
    pub(super) fn hear_server(&mut self, rank: u32, request: SchedulerRequest) -> Answer {
        let was_degraded = self.shape.is_replicated && self.shards.unprotected() > 0;
        let has_changed = match request {
            SchedulerRequest::Leaving => {
                return self.drain(rank).map_or_else(Answer::Refused, |()| Answer::Done);
            }
            SchedulerRequest::Copied { shard, log } => self.shards.copied(shard, rank, log),
            SchedulerRequest::Yielded { shard, epoch } => {
                self.shards.yielded(shard, rank, epoch, self.epoch + 1)
            }
            _ => false,
        };
        if has_changed {
            let epoch = self.next_epoch();
            self.shards.advance(epoch);
            if was_degraded && self.shards.unprotected() == 0 {
                tracing::info!("every shard has two copies again");
            }
        }
        Answer::Done
    }

    /// Plans where the shards belong, and starts the moves. Call this when a server has joined, has
    /// been lost, or has begun to drain.
    pub(super) fn rebalance(&mut self) {
        self.shards.make_plan(&self.candidates(None));
        let epoch = self.next_epoch();
        self.shards.advance(epoch);
    }

    /// Resumes moving shards after a recovery, once every server has reported its shards' sizes.
    pub(super) fn resume_moves(&mut self) {
        // The upper half of an epoch counts the scheduler's restarts, so a heartbeat with such an
        // epoch comes from a server that has heard from a restarted scheduler.
        let has_reported = |(_, server): (u32, &Member)| {
            server.is_gone || server.activity.epoch > u64::from(u32::MAX)
        };
        if self.is_plan_due && self.roster.of_role(Role::Server).all(has_reported) {
            self.is_plan_due = false;
            self.rebalance();
        }
    }

    /// Lets each draining server that has no shard left exit, once every worker has seen that
    /// epoch. A worker with an older shard map would mistake the exit for a loss.
    pub(super) fn release_drained(&mut self) {
        let servers = self.roster.of_role(Role::Server);
        let draining = servers.filter(|(_, server)| server.closing_state == ClosingState::Leaving);
        let emptied = draining.map(|(rank, _)| rank).filter(|&rank| !self.shards.has_copy_on(rank));
        for node in Vec::from_iter(emptied.map(NodeId::server)) {
            let Some(server) = self.roster.members.get_mut(&node) else { continue };
            let emptied_in = *server.emptied_in.get_or_insert(self.epoch);
            let workers = self.roster.unfinished_workers();
            let unaware =
                workers.filter(|(_, worker)| !worker.is_gone && worker.activity.epoch < emptied_in);
            let unaware = Vec::from_iter(unaware.map(|(rank, _)| NodeId::worker(rank)));
            if unaware.is_empty() {
                tracing::info!("{node} has drained, and leaves");
                self.roster
                    .members
                    .entry(node)
                    .and_modify(|server| server.closing_state = ClosingState::Left);
                self.next_epoch();
            }
            // A probe brings a heartbeat at once, which says which epoch the worker has seen.
            for worker in unaware {
                self.send(worker, ToNode::Probe);
            }
        }
    }

    /// Returns the servers that are neither gone nor draining.
    fn staying_servers(&self) -> impl Iterator<Item = (u32, &Member)> {
        let servers = self.roster.of_role(Role::Server);
        servers
            .filter(|(_, server)| !server.is_gone && server.closing_state == ClosingState::Present)
    }

    /// Returns the servers that may be given shards, leaving out the rank `without`.
    fn candidates(&self, without: Option<u32>) -> Candidates {
        let servers = self.staying_servers().filter(|(rank, _)| Some(*rank) != without);
        Candidates::new(self.shape, servers.map(|(rank, server)| (rank, &server.hello)))
    }
}
