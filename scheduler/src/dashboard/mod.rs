//! Collects the figures that nodes send with their heartbeats, for the status page and `/metrics`.

mod overview;
pub(crate) mod routes;

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use gradmill_common::node::{NodeId, Role};
use gradmill_net::exposition::Exposition;
use gradmill_net::memory::resident_bytes;
use gradmill_proto::figures::{Figures, RowCounts};
use gradmill_proto::status::JobStatus;

/// Rates are averaged over the last one to two windows of this length.
const WINDOW: Duration = Duration::from_secs(5);

const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);
const SAMPLES: usize = 600;

#[derive(Debug)]
pub(crate) struct Dashboard {
    nodes: BTreeMap<NodeId, Reports>,
    /// The scheduler's own figures, which record the waits at barriers.
    own: Figures,
    born: Instant,
    /// A node that has sent no new figures for this long is shown without rates.
    shelf_life: Duration,
    /// Rounds per second, oldest first.
    history: VecDeque<f64>,
    next_sample: Instant,
}

/// The reports of one node that its rates are computed from.
#[derive(Debug)]
struct Reports {
    changed_at: Instant,
    latest: Figures,
    /// The report at the start of the window.
    start: Figures,
    /// The report that replaces `start` once it is a window old.
    next_start: Figures,
}

impl Reports {
    /// Returns how much a running total has risen per second during the window.
    fn rate(&self, total: impl Fn(&Figures) -> f64) -> f64 {
        let seconds = self.latest.uptime.saturating_sub(self.start.uptime).as_secs_f64();
        if seconds > 0.0 {
            (total(&self.latest) - total(&self.start)).max(0.0) / seconds
        } else {
            0.0
        }
    }
}

impl Dashboard {
    pub(crate) fn new(workers: u32, heartbeat_interval: Duration, now: Instant) -> Self {
        let mut own = Figures::default();
        own.rounds.awaited.resize(workers as usize, Duration::ZERO);
        Self {
            nodes: BTreeMap::new(),
            own,
            born: now,
            shelf_life: 3 * heartbeat_interval.max(SAMPLE_INTERVAL),
            history: VecDeque::new(),
            next_sample: now,
        }
    }

    /// Records a node's report.
    pub(crate) fn take(&mut self, now: Instant, node: NodeId, figures: Figures) {
        // The node has not measured anything yet.
        if figures.uptime.is_zero() {
            return;
        }
        let reports = self.nodes.entry(node).or_insert_with(|| Reports {
            changed_at: now,
            latest: figures.clone(),
            start: figures.clone(),
            next_start: figures.clone(),
        });
        if figures.uptime.saturating_sub(reports.next_start.uptime) >= WINDOW {
            reports.start = std::mem::replace(&mut reports.next_start, figures.clone());
        }
        if figures.uptime > reports.latest.uptime {
            reports.changed_at = now;
            reports.latest = figures;
        }
    }

    /// Drops the reports of a node that has gone, or whose rank another process may have taken.
    pub(crate) fn forget(&mut self, node: NodeId) {
        self.nodes.remove(&node);
    }

    /// Advances the clock. `awaited` are the workers that a barrier is waiting for.
    pub(crate) fn tick(&mut self, now: Instant, awaited: &[NodeId]) {
        let uptime = now - self.born;
        let passed = uptime.saturating_sub(self.own.uptime);
        self.own.uptime = uptime;
        for worker in awaited {
            self.own.rounds.awaited[worker.rank as usize] += passed;
        }
        if now >= self.next_sample {
            self.next_sample += SAMPLE_INTERVAL;
            self.take(now, NodeId::SCHEDULER, self.own.clone());
            let rate = self.highest_rate(now, Role::Server, |figures| figures.rounds.count as f64);
            self.history.push_back(rate);
            self.history.drain(..self.history.len().saturating_sub(SAMPLES));
        }
    }

    pub(crate) fn metrics(&self, status: &JobStatus) -> Exposition {
        let mut metrics = Exposition::default();
        metrics.add_job(status, resident_bytes());
        metrics.add_waits(NodeId::SCHEDULER, Role::Worker, &self.own.rounds.awaited);
        for (&node, reports) in self.nodes.range(NodeId::server(0)..) {
            metrics.add_node(node, &reports.latest);
        }
        metrics
    }

    /// Returns the bytes of a server's table rows, as it last reported them.
    pub(crate) fn table_bytes(&self, node: NodeId) -> u64 {
        self.nodes.get(&node).map_or(0, |reports| reports.latest.table_bytes)
    }

    /// Returns how many parts a worker has run, as it last reported.
    pub(crate) fn parts(&self, node: NodeId) -> u64 {
        self.nodes.get(&node).map_or(0, |reports| reports.latest.parts)
    }

    /// Returns the row counts of all tables together.
    pub(crate) fn rows(&self) -> RowCounts {
        let mut total = RowCounts::default();
        for reports in self.nodes.values() {
            total += reports.latest.rows;
        }
        total
    }

    fn is_fresh(&self, now: Instant, reports: &Reports) -> bool {
        now - reports.changed_at <= self.shelf_life
    }

    /// Returns the highest rate among the nodes of a role. They all see the same steps and waits, so
    /// a sum would count those twice, and a mean would include servers that hold no key.
    fn highest_rate(&self, now: Instant, role: Role, total: impl Fn(&Figures) -> f64) -> f64 {
        let all = self.nodes.range(NodeId { role, rank: 0 }..=NodeId { role, rank: u32::MAX });
        let fresh = all.map(|(_, reports)| reports).filter(|reports| self.is_fresh(now, reports));
        fresh.map(|reports| reports.rate(&total)).fold(0.0, f64::max)
    }
}
