//! Builds the JSON that the status page (`page.html`) displays, and picks out the job's straggler.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use gradmill_common::key::KeySpec;
use gradmill_common::node::{NodeId, Role};
use gradmill_proto::control::Wait;
use gradmill_proto::data::KeyId;
use gradmill_proto::figures::{Figures, RowCounts, TableFigures, Times};
use gradmill_proto::status::JobStatus;
use serde::Serialize;

use super::Dashboard;

/// How many of the largest keys the page lists.
const LISTED_KEYS: usize = 10;

/// To count as a straggler, a node's share of awaited time must exceed the median of the other
/// nodes by this much, and be at least twice that median.
const STRAGGLER_MARGIN: f64 = 0.1;

#[derive(Serialize)]
pub(crate) struct Overview<'a> {
    status: JobStatus,
    /// The load of each of `status.members`, in the same order.
    loads: Vec<Load>,
    waits: Vec<String>,
    straggler: Option<NodeId>,
    /// The shortest silence or idle time that the page points out. Shorter ones are normal.
    notable_seconds: f64,
    rounds_per_second: &'a VecDeque<f64>,
    largest_keys: Vec<KeySize>,
}

/// One node's recent rates and mean times. A field is `None` if there is no recent measurement.
#[derive(Serialize)]
struct Load {
    /// The share of the time, from 0 to 1, in which other nodes wait for this one.
    awaited: f64,
    bytes_per_second: Option<f64>,
    resident_bytes: Option<u64>,
    call_seconds: Option<f64>,
    round_seconds: Option<f64>,
    update_seconds: Option<f64>,
}

#[derive(Serialize)]
struct KeySize {
    key: String,
    layout: String,
    /// The row counts of a table, or `None` for a dense key.
    rows: Option<RowCounts>,
    bytes: u64,
}

impl Dashboard {
    pub(crate) fn overview<'k>(
        &self,
        now: Instant,
        status: JobStatus,
        keys: impl Iterator<Item = (KeyId, &'k KeySpec)>,
    ) -> Overview<'_> {
        let loads = Vec::from_iter(status.members.iter().map(|member| self.load(now, member.node)));
        let awaited =
            status.members.iter().zip(&loads).map(|(member, load)| (member.node, load.awaited));
        let among =
            |role| straggler(awaited.clone().filter(|(node, _)| node.role == role).collect());
        Overview {
            notable_seconds: self.shelf_life.as_secs_f64(),
            // Workers are checked first, because a server also seems slow while it waits for a
            // worker.
            straggler: among(Role::Worker).or_else(|| among(Role::Server)),
            waits: status.waits.iter().map(Wait::to_string).collect(),
            rounds_per_second: &self.history,
            largest_keys: self.largest(keys),
            status,
            loads,
        }
    }

    fn load(&self, now: Instant, node: NodeId) -> Load {
        let reports = self.nodes.get(&node).filter(|reports| self.is_fresh(now, reports));
        let mean = |times: fn(&Figures) -> &Times| {
            Some(times(&reports?.latest).mean_since(times(&reports?.start))?.as_secs_f64())
        };
        let awaited_at = |role, times: fn(&Figures) -> &Vec<Duration>| {
            self.highest_rate(now, role, |figures| {
                times(figures).get(node.rank as usize).map_or(0.0, Duration::as_secs_f64)
            })
        };
        let awaited = match node.role {
            Role::Server => awaited_at(Role::Worker, |figures| &figures.servers_awaited),
            _ => [Role::Server, Role::Scheduler]
                .map(|role| awaited_at(role, |figures| &figures.rounds.awaited))
                .iter()
                .sum(),
        };
        let bytes =
            |Figures { traffic, .. }: &Figures| traffic.sent as f64 + traffic.received as f64;
        Load {
            awaited: awaited.min(1.0),
            bytes_per_second: reports.map(|reports| reports.rate(bytes)),
            resident_bytes: reports.map(|reports| reports.latest.resident_bytes),
            call_seconds: mean(|figures| &figures.call_time),
            round_seconds: mean(|figures| &figures.rounds.time),
            update_seconds: mean(|figures| &figures.rounds.update_time),
        }
    }

    /// Returns the largest keys, largest first, leaving out gradmill's own transient keys.
    fn largest<'k>(&self, keys: impl Iterator<Item = (KeyId, &'k KeySpec)>) -> Vec<KeySize> {
        let mut tables = BTreeMap::<KeyId, TableFigures>::new();
        for &(id, part) in self.nodes.values().flat_map(|reports| &reports.latest.largest_tables) {
            *tables.entry(id).or_default() += part;
        }
        let sized = keys.filter(|(_, spec)| !spec.key.is_transient()).map(|(id, spec)| {
            let table = spec.table.map(|_| tables.get(&id).copied().unwrap_or_default());
            let bytes = table.map_or(spec.layout.bytes() as u64, |table| table.bytes);
            (spec, bytes, table.map(|table| table.rows))
        });
        let mut sized = Vec::from_iter(sized);
        sized.sort_by_key(|&(_, bytes, _)| Reverse(bytes));
        let describe = |(spec, bytes, rows): (&KeySpec, _, _)| KeySize {
            key: spec.key.to_string(),
            layout: spec.layout.to_string(),
            rows,
            bytes,
        };
        sized.into_iter().take(LISTED_KEYS).map(describe).collect()
    }
}

/// Returns the node with the highest share of awaited time, if it stands out from the others. Some
/// node is always the slowest, so that alone does not make it a straggler.
fn straggler(mut awaited: Vec<(NodeId, f64)>) -> Option<NodeId> {
    awaited.sort_by(|(_, one), (_, other)| one.total_cmp(other));
    let (slowest, share) = awaited.pop()?;
    if awaited.is_empty() {
        return None;
    }
    let (_, median) = awaited[(awaited.len() - 1) / 2];
    (share >= (median + STRAGGLER_MARGIN).max(2.0 * median)).then_some(slowest)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_worker_that_stands_out_is_a_straggler() {
        let among = |shares: &[f64]| {
            straggler((0..).map(NodeId::worker).zip(shares.iter().copied()).collect())
        };
        assert_eq!(among(&[0.02, 0.6, 0.03, 0.5]), Some(NodeId::worker(1)));
        assert_eq!(among(&[0.3, 0.01]), Some(NodeId::worker(0)));
        for even in [&[0.9][..], &[0.3, 0.45], &[0.001, 0.05, 0.002]] {
            assert_eq!(among(even), None);
        }
    }
}
