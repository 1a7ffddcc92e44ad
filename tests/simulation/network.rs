//! The simulated network. It delays, reorders and duplicates messages, cuts connections, and drops
//! the messages that would cross a partition.

use std::time::Duration;

use gradmill::{NodeId, Role};
use gradmill_net::{Outage, member};
use gradmill_proto::data::Sender;
use gradmill_scheduler::{self as scheduler, Link};
use gradmill_server::ShardEvent;
use gradmill_worker::client;
use rand::RngExt;

use crate::garbling::garble;
use crate::world::{Event, Input, TICK, World};

pub const MAX_DELAY: Duration = Duration::from_millis(40);

/// The dialling end of a connection: a node, and the purpose for which it dials.
pub type Dialler = (NodeId, Purpose);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Purpose {
    /// A node's session with the scheduler.
    Session,
    /// A worker's stream to the primary of this shard.
    Shard(u32),
    /// A primary's replication stream to one backup.
    Log { shard: u32, backup: u32 },
}

/// The destination of a dialler. A dialler gets a new route when its node restarts or its shard
/// moves.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Route {
    pub dialler: Dialler,
    pub to: NodeId,
    /// How the dialler identifies itself to a server. It is `None` for a session.
    pub sender: Option<Sender>,
    /// Tells this route apart from earlier routes to the same destination.
    pub serial: u64,
}

impl World {
    /// Schedules an event at the given simulated time.
    pub fn at(&mut self, time: Duration, event: Event) {
        self.serial += 1;
        self.queue.insert((time, self.serial), event);
    }

    /// Draws a random delay of up to [`MAX_DELAY`]. Short delays are the most likely.
    pub fn delay(&mut self) -> Duration {
        MAX_DELAY.mul_f64(self.rng.random::<f64>().powi(3))
    }

    /// Schedules an event after a random delay.
    pub fn soon(&mut self, event: Event) {
        let time = self.time + self.delay();
        self.at(time, event);
    }

    /// Returns the first open connection whose route satisfies `wanted`.
    pub fn link(&self, wanted: impl Fn(&Route) -> bool) -> Option<Link> {
        self.links.iter().find(|(_, route)| wanted(route)).map(|(link, _)| *link)
    }

    /// Sends a message over `link`, if there is one, and sometimes sends a duplicate. Each copy has
    /// its own random delay, so messages overtake each other.
    pub fn send(&mut self, link: Option<Link>, to: NodeId, input: impl FnOnce(Link) -> Input) {
        let Some(link) = link else { return };
        let message = Event::Message(link, to, input(link));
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

    /// Hands a message to its receiver, unless its connection is cut or crosses a partition.
    pub fn deliver(&mut self, link: Link, to: NodeId, input: Input) {
        match self.links.get(&link) {
            // TCP never skips a message, so a connection that has dropped one delivers nothing more
            // and must be cut.
            Some(route) if self.faults.separates(route.dialler.0, route.to) => {
                self.lossy_links.push(link)
            }
            Some(_) if self.is_garbled && self.rng.random_bool(0.03) => {
                match garble(input, &mut self.rng) {
                    Some(input) => self.step(to, input),
                    None => self.cut(link),
                }
            }
            Some(_) if !self.lossy_links.contains(&link) => self.step(to, input),
            _ => {}
        }
    }

    /// Cuts the dialler's connection without notifying the dialler, and dials `target` if there is
    /// one.
    pub fn route(&mut self, dialler: Dialler, target: Option<(NodeId, Option<Sender>)>) {
        self.routes.remove(&dialler);
        if let Some(link) = self.link(|route| route.dialler == dialler) {
            self.cut(link);
        }
        if let Some((to, sender)) = target {
            let route = Route { dialler, to, sender, serial: self.serial };
            self.routes.insert(dialler, route);
            self.soon(Event::Dial(route));
        }
    }

    /// Tries to connect, unless the route has been replaced since the dial was scheduled.
    pub fn dial(&mut self, route @ Route { dialler: (from, _), to, sender, .. }: Route) {
        if self.routes.get(&route.dialler) != Some(&route) {
            return;
        }
        let silence = || Err(Outage::Broken("no answer".into()));
        let admitted = match (sender, self.servers.get(&to.rank)) {
            _ if self.faults.separates(from, to) || self.faults.frozen == Some(to) => silence(),
            _ if !self.running.contains_key(&to) => Err(Outage::Refused),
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

    /// Breaks a connection and notifies both ends. The dialler then redials.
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

    /// Tells the dialler of the outage, and schedules the next dial.
    fn redial(&mut self, route: Route, outage: Outage, backoff: Duration) {
        if self.routes.get(&route.dialler) != Some(&route) {
            return;
        }
        self.at(self.time + backoff, Event::Dial(route));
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
