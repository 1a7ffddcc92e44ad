//! Connections that delay, reorder, duplicate and break, and partitions that swallow what is sent.

use std::time::Duration;

use gradmill::{NodeId, Role};
use gradmill_net::{Outage, member};
use gradmill_proto::data::Sender;
use gradmill_scheduler::{self as scheduler, Link};
use gradmill_server::ShardEvent;
use gradmill_worker::client;
use rand::RngExt;

use crate::garbling::garble;
use crate::world::{Happening, Input, TICK, World};

pub const MAX_DELAY: Duration = Duration::from_millis(40);

/// The node that dials, and what for.
pub type Dialler = (NodeId, Purpose);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Purpose {
    Session,
    /// A worker's stream to the primary of this shard.
    Shard(u32),
    Log {
        shard: u32,
        backup: u32,
    },
}

/// Where a dialler is to go. It gets a new one when it restarts, or when its shard moves.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Route {
    pub dialler: Dialler,
    pub to: NodeId,
    pub sender: Option<Sender>,
    pub serial: u64,
}

impl World {
    pub fn at(&mut self, time: Duration, happening: Happening) {
        self.serial += 1;
        self.agenda.insert((time, self.serial), happening);
    }

    pub fn delay(&mut self) -> Duration {
        MAX_DELAY.mul_f64(self.rng.random::<f64>().powi(3))
    }

    pub fn soon(&mut self, happening: Happening) {
        let time = self.time + self.delay();
        self.at(time, happening);
    }

    pub fn link(&self, wanted: impl Fn(&Route) -> bool) -> Option<Link> {
        self.links.iter().find(|(_, route)| wanted(route)).map(|(link, _)| *link)
    }

    /// Each copy takes its own time, so messages pass each other.
    pub fn send(&mut self, link: Option<Link>, to: NodeId, input: impl FnOnce(Link) -> Input) {
        let Some(link) = link else { return };
        let message = Happening::Over(link, to, input(link));
        // A reader has one stream to each shard, and relies on its order.
        if self.links.get(&link).is_some_and(|route| route.dialler.0 == NodeId::READER) {
            let latency = MAX_DELAY * (1 + link as u32 % 8) / 8;
            return self.at(self.time + latency, message);
        }
        if self.rng.random_bool(0.1) {
            let time = self.time + 10 * self.delay();
            self.at(time, message.clone());
        }
        self.soon(message);
    }

    pub fn deliver(&mut self, link: Link, to: NodeId, input: Input) {
        match self.links.get(&link) {
            // TCP loses nothing, so a connection that has swallowed a message can only break.
            Some(route) if self.faults.separates(route.dialler.0, route.to) => {
                self.swallowed.push(link)
            }
            Some(_) if self.is_garbled && self.rng.random_bool(0.03) => {
                match garble(input, &mut self.rng) {
                    Some(input) => self.step(to, input),
                    None => self.cut(link),
                }
            }
            Some(_) if !self.swallowed.contains(&link) => self.step(to, input),
            _ => {}
        }
    }

    /// Drops the dialler's connection, of which it is told nothing more, and dials `to`.
    pub fn route(&mut self, dialler: Dialler, target: Option<(NodeId, Option<Sender>)>) {
        self.routes.remove(&dialler);
        self.link(|route| route.dialler == dialler).into_iter().for_each(|link| self.cut(link));
        if let Some((to, sender)) = target {
            let route = Route { dialler, to, sender, serial: self.serial };
            self.routes.insert(dialler, route);
            self.soon(Happening::Dial(route));
        }
    }

    pub fn dial(&mut self, route @ Route { dialler: (from, _), to, sender, .. }: Route) {
        if self.routes.get(&route.dialler) != Some(&route) {
            return;
        }
        let silence = || Err(Outage::Broken("no answer".into()));
        let admitted = match (sender, self.servers.get(&to.rank)) {
            _ if self.faults.separates(from, to) || self.faults.frozen == Some(to) => silence(),
            _ if !self.lives.contains_key(&to) => Err(Outage::Refused),
            (None, _) => Ok(()),
            (Some(sender), Some(server)) => server.admits(&sender),
            (Some(_), None) => silence(),
        };
        if let Err(outage) = admitted {
            return self.redial(route, outage, TICK);
        }
        self.serial += 1;
        self.links.insert(self.serial, route);
        let Some(Sender { shard, peer, .. }) = sender else {
            return self.step(from, Input::Member(member::Event::Connected));
        };
        self.step(to, Input::shard(shard, ShardEvent::Connected(peer)));
        match from.role {
            Role::Server => {
                self.step(from, Input::shard(shard, ShardEvent::BackupConnected(to.rank)))
            }
            _ => self.step(from, Input::Client(client::Event::Connected(shard))),
        }
    }

    pub fn cut(&mut self, link: Link) {
        let Some(route) = self.links.remove(&link) else { return };
        match route.sender {
            None => self.step(route.to, Input::Scheduler(scheduler::Event::Disconnected(link))),
            Some(Sender { shard, peer, .. }) => {
                self.step(route.to, Input::shard(shard, ShardEvent::Disconnected(peer)))
            }
        }
        let backoff = self.delay();
        self.redial(route, Outage::Broken("cut".into()), backoff);
    }

    fn redial(&mut self, route: Route, outage: Outage, backoff: Duration) {
        if self.routes.get(&route.dialler) != Some(&route) {
            return;
        }
        self.at(self.time + backoff, Happening::Dial(route));
        let input = match route.dialler {
            (_, Purpose::Session) => Input::Member(member::Event::Disconnected(outage)),
            (_, Purpose::Log { shard, backup }) => {
                Input::shard(shard, ShardEvent::BackupDisconnected(backup, outage))
            }
            (_, Purpose::Shard(shard)) => Input::Client(client::Event::Disconnected(shard, outage)),
        };
        self.step(route.dialler.0, input);
    }
}
