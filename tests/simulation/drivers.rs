//! Stands in for the drivers of servers and workers, and carries out their state machines' actions.

use gradmill::{Error, NodeId};
use gradmill_proto::data::{Peer, Sender};
use gradmill_server::{self as server, ShardEvent};
use gradmill_worker::client;

use crate::network::{Purpose, Route};
use crate::program::TOO_LARGE;
use crate::world::{Input, World};

impl World {
    /// Feeds an event to a server, and carries out its actions.
    pub fn step_server(&mut self, node: NodeId, event: server::Event) {
        let now = self.now();
        let Some(machine) = self.servers.get_mut(&node.rank) else { return };
        let actions = Vec::from_iter(machine.step(now, event));
        if !self.is_garbled {
            machine.check_invariants();
        }
        for (shard, action) in actions {
            let caller = |route: &Route| {
                route
                    .sender
                    .filter(|sender| (route.to, sender.shard) == (node, shard))
                    .map(|sender| sender.peer)
            };
            let own = |event| Input::shard(shard, event);
            match action {
                server::Action::Reply(whom, reply) => {
                    let Some(link) = self.link(|route| caller(route) == Some(whom)) else {
                        continue;
                    };
                    self.send(Some(link), self.links[&link].dialler.0, |_| match whom {
                        Peer::Primary => own(ShardEvent::BackupReplied(node.rank, reply)),
                        _ => Input::Client(client::Event::Reply(shard, reply)),
                    });
                }
                server::Action::HangUp(whom) => {
                    while let Some(link) = self.link(|route| {
                        caller(route).is_some_and(|peer| whom.is_none_or(|whom| whom == peer))
                    }) {
                        self.cut(link);
                    }
                }
                server::Action::DialBackup(backup, target) => {
                    let target =
                        target.map(|(address, sender)| (server_at(&address), Some(sender)));
                    self.route((node, Purpose::Log { shard, backup }), target);
                }
                server::Action::Log(backup, request) => {
                    let dialler = (node, Purpose::Log { shard, backup });
                    let Some(link) = self.link(|route| route.dialler == dialler) else { continue };
                    self.send(Some(link), self.links[&link].to, |_| {
                        own(ShardEvent::Request(Peer::Primary, request))
                    });
                }
                server::Action::Compute { bucket, store, work } => {
                    let done = self.time + self.delay();
                    let busy = self.busy_until.entry((node.rank, bucket)).or_default();
                    *busy = done.max(*busy);
                    let done = *busy;
                    let report = match work {
                        server::Work::Init { value, .. }
                            if value[..] == TOO_LARGE.to_le_bytes() =>
                        {
                            Some(server::Computed::Created(Err("no room".into())).into())
                        }
                        work => store.run(work, None),
                    };
                    if let Some(report) = report {
                        self.later(done, node, own(ShardEvent::Computed(bucket, report)));
                    }
                }
                server::Action::StartGrace(timer, grace) => {
                    self.later(self.time + grace, node, own(ShardEvent::GraceOver(timer)))
                }
                server::Action::Command { worker, sequence, .. } => {
                    let done = self.time + self.delay();
                    let runs = self.commands_run.entry((shard, worker)).or_default();
                    *runs += 1;
                    let result = Ok(vec![*runs].into());
                    self.later(
                        done,
                        node,
                        own(ShardEvent::CommandFinished { worker, sequence, result }),
                    );
                }
                server::Action::LoadOrder { .. } => assert!(self.is_garbled, "no program loads"),
                server::Action::Save(draft, task) => {
                    let shards = self.jobs.values().next().map_or(0, |job| job.shards.len());
                    let news = self.plan.disk.lock().carry_out(draft, task, (shard, shards));
                    for (milestone, result) in news {
                        let done = self.time + self.delay();
                        let busy = self.saving_until.entry((node.rank, shard)).or_default();
                        *busy = done.max(*busy);
                        let done = *busy;
                        self.later(
                            done,
                            node,
                            own(ShardEvent::SaveProgressed(draft, milestone, result)),
                        );
                    }
                }
                server::Action::Member(event) => self.later(self.time, node, Input::Member(event)),
                server::Action::Exit(result) => self.exit(node, result),
            }
        }
    }

    /// Feeds an event to a worker's client, carries out its actions, and lets its script make the
    /// next call.
    pub fn step_client(&mut self, node: NodeId, event: client::Event) {
        let (now, rank) = (self.now(), node.rank);
        let Some((machine, _)) = self.workers.get_mut(&rank) else { return };
        let actions = Vec::from_iter(machine.step(now, event));
        if !self.is_garbled {
            machine.check_invariants();
        }
        for action in actions {
            let counted = self.trainers().filter(|(rank, _)| !self.plan.has_gaps(*rank));
            let slowest =
                counted.map(|(_, script)| script.barriers_reached()).min().unwrap_or(u64::MAX);
            let Some((_, script)) = self.workers.get_mut(&rank) else { return };
            match action {
                client::Action::Send(shard, request) => {
                    let Some(link) =
                        self.link(|route| route.dialler == (node, Purpose::Shard(shard)))
                    else {
                        continue;
                    };
                    let peer = Sender::worker(&self.jobs[&rank], shard).peer;
                    self.send(Some(link), self.links[&link].to, |_| {
                        Input::shard(shard, ShardEvent::Request(peer, request))
                    });
                }
                client::Action::Dial(shard, address) => {
                    let sender = Sender::worker(&self.jobs[&rank], shard);
                    self.route(
                        (node, Purpose::Shard(shard)),
                        Some((server_at(&address), Some(sender))),
                    );
                }
                client::Action::Deliver(..)
                    if self.is_garbled && !script.checks_garbled_values() => {}
                client::Action::Finish(call, Ok(output)) if self.is_garbled => {
                    script.finish_unchecked(call, output)
                }
                client::Action::Finish(call, Err(Error::NotCreated { .. }))
                    if self.is_garbled && !script.expects_refusal(call) =>
                {
                    return self.stop(node);
                }
                client::Action::Deliver(call, arrival) => script.deliver(call, &arrival),
                client::Action::Finish(
                    call,
                    Err(
                        Error::NotFinite { .. }
                        | Error::Collective { .. }
                        | Error::TableFull { .. },
                    ),
                ) if self.is_garbled => script.finish_unchecked(call, Default::default()),
                client::Action::Finish(call, Err(Error::NotFinite { key, .. })) => {
                    script.skip(call, &key)
                }
                client::Action::Finish(
                    call,
                    Err(
                        Error::Collective { .. }
                        | Error::Checkpoint(_)
                        | Error::SnapshotGone { .. },
                    ),
                ) => script.fail(call),
                client::Action::Finish(call, Ok(output)) => script.finish(call, output, slowest),
                client::Action::Finish(call, Err(Error::NotCreated { .. })) => script.refuse(call),
                client::Action::Finish(_, Err(error)) => return self.exit(node, Err(error)),
                client::Action::Member(event) => self.later(self.time, node, Input::Member(event)),
                client::Action::Wanted(want) => script.hear_want(want),
                client::Action::HangUp => {}
            }
        }
        let Some((_, script)) = self.workers.get_mut(&rank) else { return };
        match script.next_call() {
            Some((id, call)) => self.step_client(node, client::Event::Call(id, call)),
            None if script.is_done() => self.exit(node, Ok(())),
            None => {}
        }
    }
}

/// Returns the server at `address`, which in the simulation is its rank. An address that does not
/// parse gives a server that does not exist.
fn server_at(address: &str) -> NodeId {
    NodeId::server(address.parse().unwrap_or(u32::MAX))
}
