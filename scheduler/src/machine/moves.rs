//! Keeps the shards on the servers that the job has, as those come, drain and go.

use gradmill_common::node::{NodeId, Role};
use gradmill_proto::control::{Answer, Ask, Standing, ToNode};

use super::{Scheduler, Stage};
use crate::roster::Member;
use crate::shards::Candidates;

impl Scheduler {
    /// Starts to move a server's shards away, or says why it cannot. The next step tells the nodes.
    pub fn drain(&mut self, rank: u32) -> Result<(), String> {
        let node = NodeId::server(rank);
        let is_running = matches!(self.stage, Stage::Running);
        match self.roster.members.get(&node).filter(|server| is_running && !server.gone) {
            None => return Err(format!("{node} is not in a running job")),
            Some(server) if server.standing != Standing::Present => return Ok(()),
            Some(_) => {}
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
        self.roster.members.entry(node).and_modify(|server| server.standing = Standing::Leaving);
        self.rebalance();
        Ok(())
    }

    /// Takes what a server says of itself and its shards.
    pub(super) fn hear_server(&mut self, rank: u32, ask: Ask) -> Answer {
        let was_degraded = self.shape.is_replicated && self.shards.unprotected() > 0;
        let is_news = match ask {
            Ask::Leaving => {
                return self.drain(rank).map_or_else(Answer::Refused, |()| Answer::Done);
            }
            Ask::Copied { shard, log } => self.shards.copied(shard, rank, log),
            Ask::Yielded { shard, epoch } => {
                self.shards.yielded(shard, rank, epoch, self.epoch + 1)
            }
            _ => false,
        };
        if is_news {
            let epoch = self.next_epoch();
            self.shards.advance(epoch);
            if was_degraded && self.shards.unprotected() == 0 {
                tracing::info!("every shard has two copies again");
            }
        }
        Answer::Done
    }

    /// Call when a server has come, gone or begun to drain.
    pub(super) fn rebalance(&mut self) {
        self.shards.make_plan(&self.candidates(None));
        let epoch = self.next_epoch();
        self.shards.advance(epoch);
    }

    /// Takes up the moves of an earlier scheduler.
    pub(super) fn resume_moves(&mut self) {
        // Only the epochs of a restarted scheduler are so high.
        let has_reported = |(_, server): (u32, &Member)| {
            server.gone || server.activity.epoch > u64::from(u32::MAX)
        };
        if self.is_plan_due && self.roster.of_role(Role::Server).all(has_reported) {
            self.is_plan_due = false;
            self.rebalance();
        }
    }

    /// Lets a server that has drained exit, once no worker could take that for its loss.
    pub(super) fn release_drained(&mut self) {
        let servers = self.roster.of_role(Role::Server);
        let draining = servers.filter(|(_, server)| server.standing == Standing::Leaving);
        let emptied = draining.map(|(rank, _)| rank).filter(|&rank| !self.shards.has_copy_on(rank));
        for node in Vec::from_iter(emptied.map(NodeId::server)) {
            let Some(server) = self.roster.members.get_mut(&node) else { continue };
            let emptied_in = *server.emptied_in.get_or_insert(self.epoch);
            let workers = self.roster.unfinished_workers();
            let unaware =
                workers.filter(|(_, each)| !each.gone && each.activity.epoch < emptied_in);
            let unaware = Vec::from_iter(unaware.map(|(rank, _)| NodeId::worker(rank)));
            if unaware.is_empty() {
                tracing::info!("{node} has drained, and leaves");
                self.roster.members.entry(node).and_modify(|each| each.standing = Standing::Left);
                self.next_epoch();
            }
            unaware.into_iter().for_each(|worker| self.send(worker, ToNode::Probe));
        }
    }

    fn staying_servers(&self) -> impl Iterator<Item = (u32, &Member)> {
        let servers = self.roster.of_role(Role::Server);
        servers.filter(|(_, server)| !server.gone && server.standing == Standing::Present)
    }

    fn candidates(&self, without: Option<u32>) -> Candidates {
        let servers = self.staying_servers().filter(|(rank, _)| Some(*rank) != without);
        Candidates::of(self.shape, servers.map(|(rank, server)| (rank, &server.hello)))
    }
}
