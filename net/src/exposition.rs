//! Defines the metrics, with their names and help texts, and renders them in Prometheus's text
//! format.

use std::collections::BTreeMap;
use std::time::Duration;

use gradmill_common::node::{NodeId, Role};
use gradmill_proto::figures::{Figures, Histogram};
use gradmill_proto::status::{JobStatus, MemberState, Phase};
use prometheus::TextEncoder;
use prometheus::proto::{self, LabelPair, Metric, MetricFamily, MetricType};

const MICROS_PER_SECOND: f64 = 1e6;

/// The metrics for one response to `/metrics`, grouped by name.
#[derive(Debug, Default)]
pub struct Exposition(BTreeMap<&'static str, MetricFamily>);

/// Adds samples that all have the same labels to an [`Exposition`].
struct TimeSeries<'a> {
    exposition: &'a mut Exposition,
    labels: Vec<LabelPair>,
}

impl Exposition {
    /// Adds the figures that a server or worker has measured.
    #[rustfmt::skip]
    pub fn add_node(&mut self, node: NodeId, figures: &Figures) {
        let Figures { traffic, rounds, .. } = figures;
        let mut series = self.series_for(node);
        series.resident(figures.resident_bytes);
        series.counter("sent_bytes_total", "Tensor bytes that it has sent, after compression.", traffic.sent as f64);
        series.counter("received_bytes_total", "Tensor bytes that it has received.", traffic.received as f64);
        if node.role == Role::Worker {
            series.histogram("call_seconds", "From the start of a push or pull to its last reply.", &figures.call_time, MICROS_PER_SECOND);
            return self.add_waits(node, Role::Server, &figures.servers_awaited);
        }
        series.counter("rounds_total", "Rounds committed. The keys of one step count as one.", rounds.count as f64);
        series.histogram("round_seconds", "From the first push of a slice's round to its commit.", &rounds.time, MICROS_PER_SECOND);
        series.histogram("update_seconds", "From the last push of a slice's round to its commit.", &rounds.update_time, MICROS_PER_SECOND);
        series.histogram("staleness_updates", "Updates of a slice between a worker's pull and its next push, in async and stale modes.", &rounds.staleness, 1.0);
        series.gauge("stored_bytes", "Weights, tables and optimizer state in host memory.", figures.stored_bytes as f64);
        series.gauge("memory_limit_bytes", "The most that those may take.", figures.limit_bytes as f64);
        series.gauge("table_rows", "The rows of the tables that it serves.", figures.rows.stored as f64);
        series.counter("rows_admitted_total", "Ids that have got a row.", figures.rows.admitted as f64);
        series.counter("rows_evicted_total", "Rows that have gone by expire_after or max_rows.", figures.rows.evicted as f64);
        series.counter("rows_refused_total", "New rows that were left out for lack of memory.", figures.rows.refused as f64);
        series.gauge("device_bytes", "GPU memory in use.", figures.device_bytes as f64);
        self.add_waits(node, Role::Worker, &rounds.awaited);
    }

    /// Adds how long `node` has waited for each node of `role`. `awaited` is indexed by rank.
    pub fn add_waits(&mut self, node: NodeId, role: Role, awaited: &[Duration]) {
        let (name, help) = match role {
            Role::Worker => (
                "worker_awaited_seconds_total",
                "Time in which others waited here for this worker.",
            ),
            _ => {
                ("server_awaited_seconds_total", "Time between an earlier reply and this server's.")
            }
        };
        for (rank, time) in awaited.iter().enumerate() {
            let mut series = self.series_for(node);
            series.labels.push(label(role.name(), rank));
            series.counter(name, help, time.as_secs_f64());
        }
    }

    /// Adds the metrics that the scheduler knows without any node's figures.
    #[rustfmt::skip]
    pub fn add_job(&mut self, status: &JobStatus, resident_bytes: u64) {
        let mut series = self.series_for(NodeId::SCHEDULER);
        series.resident(resident_bytes);
        series.gauge("job_running", "1 while the job has formed and not ended.", (status.phase == Phase::Running).into());
        series.gauge("idle_seconds", "Time since the job last made progress.", status.idle.as_secs_f64());
        series.gauge("keys", "Keys in the job.", status.keys as f64);
        series.gauge("replicas_missing", "Shards that lack a whole backup.", status.replicas_missing.into());
        series.gauge("moves", "Shards that are being copied or handed over.", status.moves.len() as f64);
        for member in &status.members {
            let mut series = self.series_for(member.node);
            let is_up = matches!(member.state, MemberState::Alive | MemberState::Leaving);
            series.gauge("node_up", "1 while the node is in the job and connected.", is_up.into());
            series.gauge("node_silent_seconds", "Time since the scheduler last heard the node.", member.silent.as_secs_f64());
        }
    }

    pub(crate) fn into_text(self) -> String {
        let families = Vec::from_iter(self.0.into_values());
        TextEncoder::new().encode_to_string(&families).expect("each family has a name and a series")
    }

    fn series_for(&mut self, NodeId { role, rank }: NodeId) -> TimeSeries<'_> {
        TimeSeries { exposition: self, labels: vec![label("rank", rank), label("role", role)] }
    }
}

impl TimeSeries<'_> {
    fn resident(&mut self, bytes: u64) {
        self.gauge(
            "resident_bytes",
            "The memory of the node's process that is in RAM.",
            bytes as f64,
        );
    }

    fn counter(&mut self, name: &'static str, help: &str, value: f64) {
        let mut counter = proto::Counter::default();
        counter.set_value(value);
        self.add(name, help, MetricType::COUNTER).set_counter(counter);
    }

    fn gauge(&mut self, name: &'static str, help: &str, value: f64) {
        let mut gauge = proto::Gauge::default();
        gauge.set_value(value);
        self.add(name, help, MetricType::GAUGE).set_gauge(gauge);
    }

    /// Adds a histogram. Its bounds and sum are divided by `divisor`, to convert their unit.
    fn histogram<const UNIT: u64>(
        &mut self,
        name: &'static str,
        help: &str,
        values: &Histogram<UNIT>,
        divisor: f64,
    ) {
        let bucket = |(bound, count)| {
            let mut bucket = proto::Bucket::default();
            bucket.set_upper_bound(bound as f64 / divisor);
            bucket.set_cumulative_count(count);
            bucket
        };
        let mut histogram = proto::Histogram::default();
        histogram.set_bucket(values.cumulative().map(bucket).collect());
        histogram.set_sample_count(values.count());
        histogram.set_sample_sum(values.sum as f64 / divisor);
        self.add(name, help, MetricType::HISTOGRAM).set_histogram(histogram);
    }

    fn add(&mut self, name: &'static str, help: &str, kind: MetricType) -> &mut Metric {
        let family = self.exposition.0.entry(name).or_insert_with(|| {
            let mut family = MetricFamily::default();
            family.set_name(format!("gradmill_{name}"));
            family.set_help(help.into());
            family.set_field_type(kind);
            family
        });
        family.mut_metric().push_mut(Metric::from_label(self.labels.clone()))
    }
}

fn label(name: &str, value: impl ToString) -> LabelPair {
    let mut label = LabelPair::default();
    label.set_name(name.into());
    label.set_value(value.to_string());
    label
}
