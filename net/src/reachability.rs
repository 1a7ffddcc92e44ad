//! Decides when to report a server as unreachable. A broken stream is not enough, because
//! redialling may bring it back.

use std::time::{Duration, Instant};

use gradmill_common::node::NodeId;
use gradmill_proto::job::JobView;

use crate::Outage;

/// Tracks one node's attempts to keep a stream open to one server process.
#[derive(Debug)]
pub struct Reachability {
    /// The server.
    pub node: NodeId,
    /// The incarnation of the server's process.
    pub incarnation: u64,
    /// The address that the server advertises.
    pub address: String,
    /// How long an outage may last before the server is given up.
    timeout: Duration,
    /// Whether the server has answered. If so, a refused connection means that it has exited.
    was_reached: bool,
    /// When the current outage began and its latest cause, or `None` while there is no outage.
    outage: Option<(Instant, Outage)>,
}

impl Reachability {
    /// Starts to track the server that has `rank` in `job`. It counts as unreachable until it first
    /// answers.
    pub fn new(job: &JobView, rank: u32, now: Instant) -> Self {
        let server = &job.servers[rank as usize];
        Self {
            node: NodeId::server(rank),
            incarnation: server.incarnation,
            address: server.address.clone(),
            timeout: job.heartbeats.timeout,
            was_reached: false,
            outage: Some((now, Outage::Broken("no answer".into()))),
        }
    }

    /// Doubles the timeout, for a primary that dials its backup. If it is the primary that is cut
    /// off, the workers then report the primary before the primary reports its backup.
    pub fn with_doubled_timeout(self) -> Self {
        Self { timeout: 2 * self.timeout, ..self }
    }

    /// Records that the server has answered.
    pub fn connected(&mut self) {
        self.was_reached = true;
        self.outage = None;
    }

    /// Records that the stream broke or could not be made. [`Outage::NotServing`] is an answer from
    /// the server, so it restarts the outage's timer.
    pub fn disconnected(&mut self, now: Instant, outage: Outage) {
        if matches!(outage, Outage::NotServing(_)) {
            self.connected();
        }
        let since = self.outage.as_ref().map_or(now, |(since, _)| *since);
        self.outage = Some((since, outage));
    }

    /// Returns the reason if `witness`, the node that dials, must give the server up. In that case
    /// the outage is forgotten, so that it is not reported again on every tick.
    pub fn give_up(&mut self, now: Instant, witness: NodeId) -> Option<String> {
        let (_, outage) = self.outage.take_if(|(since, outage)| match outage {
            Outage::Refused if self.was_reached => true,
            Outage::Denied(_) | Outage::Untrusted(_) => true,
            _ => now - *since >= self.timeout,
        })?;
        self.was_reached = false;
        Some(format!("{witness} cannot reach it at {}: {outage}", self.address))
    }
}
