//! The figures that the nodes report, and what the status page and `/metrics` make of them.

mod overview;

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use gradmill_common::node::{NodeId, Role};
use gradmill_net::exposition::Exposition;
use gradmill_net::member::resident_bytes;
use gradmill_proto::figures::{Figures, RowCounts};
use gradmill_proto::status::JobStatus;

pub(crate) const PAGE: &str = include_str!("page.html");

/// As `/page.json`, but answered after a second or when the job ends, which a poll would miss.
pub(crate) const NEXT_PATH: &str = "/next.json";

/// Rates are taken over one to two of these.
const WINDOW: Duration = Duration::from_secs(5);

const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);
const SAMPLES: usize = 600;

#[derive(Debug)]
pub(crate) struct Dashboard {
    nodes: BTreeMap<NodeId, Reports>,
    /// The scheduler's own, which hold the waits at barriers.
    own: Figures,
    born: Instant,
    /// After this long without news, a node has no rates.
    shelf_life: Duration,
    /// Rounds per second, oldest first.
    history: VecDeque<f64>,
    next_sample: Instant,
}

#[derive(Debug)]
struct Reports {
    changed_at: Instant,
    latest: Figures,
    /// The start of the window, and what will be that next.
    start: Figures,
    next_start: Figures,
}

impl Reports {
    /// How fast a total has risen in the window.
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
        let (nodes, history, mut own) = (BTreeMap::new(), VecDeque::new(), Figures::default());
        own.rounds.awaited.resize(workers as usize, Duration::ZERO);
        Self {
            nodes,
            own,
            born: now,
            shelf_life: 3 * heartbeat_interval.max(SAMPLE_INTERVAL),
            history,
            next_sample: now,
        }
    }

    pub(crate) fn take(&mut self, now: Instant, node: NodeId, figures: Figures) {
        // It has yet to measure anything.
        if figures.uptime.is_zero() {
            return;
        }
        let reports = self.nodes.entry(node).or_insert_with(|| {
            let (latest, start, next_start) = (figures.clone(), figures.clone(), figures.clone());
            Reports { changed_at: now, latest, start, next_start }
        });
        if figures.uptime.saturating_sub(reports.next_start.uptime) >= WINDOW {
            reports.start = std::mem::replace(&mut reports.next_start, figures.clone());
        }
        if figures.uptime > reports.latest.uptime {
            (reports.changed_at, reports.latest) = (now, figures);
        }
    }

    /// For a node that has gone, or whose rank another process may have taken.
    pub(crate) fn forget(&mut self, node: NodeId) {
        self.nodes.remove(&node);
    }

    /// `awaited` are the workers that a barrier waits for.
    pub(crate) fn tick(&mut self, now: Instant, awaited: &[NodeId]) {
        let passed = (now - self.born)
            .saturating_sub(std::mem::replace(&mut self.own.uptime, now - self.born));
        awaited.iter().for_each(|worker| self.own.rounds.awaited[worker.rank as usize] += passed);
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

    /// What the rows of a server's tables take, by its last report.
    pub(crate) fn table_bytes(&self, node: NodeId) -> u64 {
        self.nodes.get(&node).map_or(0, |reports| reports.latest.table_bytes)
    }

    /// The parts of steps that a worker has run, by its last report.
    pub(crate) fn parts(&self, node: NodeId) -> u64 {
        self.nodes.get(&node).map_or(0, |reports| reports.latest.parts)
    }

    /// Those of all tables.
    pub(crate) fn rows(&self) -> RowCounts {
        let mut total = RowCounts::default();
        self.nodes.values().for_each(|reports| total += reports.latest.rows);
        total
    }

    fn is_fresh(&self, now: Instant, reports: &Reports) -> bool {
        now - reports.changed_at <= self.shelf_life
    }

    /// The nodes of a role all see the same steps and the same waits, but a server may hold no key.
    fn highest_rate(&self, now: Instant, role: Role, total: impl Fn(&Figures) -> f64) -> f64 {
        let all = self.nodes.range(NodeId { role, rank: 0 }..=NodeId { role, rank: u32::MAX });
        let fresh = all.map(|(_, reports)| reports).filter(|reports| self.is_fresh(now, reports));
        fresh.map(|reports| reports.rate(&total)).fold(0.0, f64::max)
    }
}
