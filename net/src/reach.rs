//! When to give a server up. A broken stream alone is only a suspicion.

use std::time::{Duration, Instant};

use gradmill_common::node::NodeId;
use gradmill_proto::job::Job;

use crate::Outage;

/// One node's attempts to keep a stream to one server process.
#[derive(Debug)]
pub struct Reach {
    /// The server.
    pub node: NodeId,
    /// Its process.
    pub incarnation: u64,
    /// Where it listens.
    pub address: String,
    patience: Duration,
    was_reached: bool,
    /// Since when, and why, there is no stream.
    outage: Option<(Instant, Outage)>,
}

impl Reach {
    /// For the server that has `rank` in `job`, which has yet to answer.
    pub fn new(job: &Job, rank: u32, now: Instant) -> Self {
        let server = &job.servers[rank as usize];
        Self {
            node: NodeId::server(rank),
            incarnation: server.incarnation,
            address: server.address.clone(),
            patience: job.heartbeats.timeout,
            was_reached: false,
            outage: Some((now, Outage::Broken("no answer".into()))),
        }
    }

    /// For a primary that dials its backup. If the primary is the one that is cut off, workers say so
    /// first.
    pub fn twice_as_patient(self) -> Self {
        Self { patience: 2 * self.patience, ..self }
    }

    /// The server has answered.
    pub fn connected(&mut self) {
        (self.was_reached, self.outage) = (true, None);
    }

    /// The stream broke, or could not be made.
    pub fn disconnected(&mut self, now: Instant, outage: Outage) {
        if matches!(outage, Outage::NotServing(_)) {
            self.connected();
        }
        self.outage = Some((self.outage.as_ref().map_or(now, |(since, _)| *since), outage));
    }

    /// Why `witness` must give the server up, if it must. Then the count starts again, so that this
    /// is not said on every tick.
    pub fn give_up(&mut self, now: Instant, witness: NodeId) -> Option<String> {
        let (_, outage) = self.outage.take_if(|(since, outage)| match outage {
            Outage::Refused if self.was_reached => true,
            Outage::Denied(_) | Outage::Untrusted(_) => true,
            _ => now - *since >= self.patience,
        })?;
        self.was_reached = false;
        Some(format!("{witness} cannot reach it at {}: {outage}", self.address))
    }
}
