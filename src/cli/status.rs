//! `gradmill status`, which shows the state of a running job.

use std::fmt;

use gradmill_net::config::var;
use gradmill_net::{Dialer, NodeConfig, runtime};
use gradmill_proto::figures::RowCounts;
use gradmill_proto::status::{JobStatus, MemberState, Move};
use serde::Serialize;

use super::{Outcome, SUCCESS, print};
use crate::{Config, Role};

#[derive(clap::Args)]
pub(super) struct Options {
    /// Print the state as one JSON object
    #[arg(long)]
    json: bool,
}

/// Returns the settings with which to query a scheduler. By default, the scheduler is on this host.
pub(super) fn scheduler_config(config: &Config) -> Outcome<NodeConfig> {
    let host = config.get(var::ROOT_URI).unwrap_or("127.0.0.1");
    Ok(config.clone().with(var::ROOT_URI, host).for_role(Role::Worker)?)
}

pub(super) fn run(options: &Options, config: &Config) -> Outcome {
    let config = scheduler_config(config)?;
    let scheduler = Dialer::scheduler(&config);
    let fetch = async move { scheduler.status().await };
    let status = runtime::run("gm-status", &config.log, fetch)?;
    let status = status
        .map_err(|outage| format!("cannot ask the scheduler at {}: {outage}", config.scheduler))?;
    print(&Report(status), options.json)?;
    Ok(SUCCESS)
}

#[derive(Serialize)]
struct Report(JobStatus);

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let JobStatus { phase, failure, members, waits, keys, replicas_missing, idle, .. } =
            &self.0;
        let lower = |value: &dyn fmt::Debug| format!("{value:?}").to_lowercase();
        writeln!(
            f,
            "job: {}, keys: {keys}, last progress: {:.1} s ago",
            lower(phase),
            idle.as_secs_f64()
        )?;
        if let Some(failure) = failure {
            writeln!(f, "failure: {failure}")?;
        }
        if self.0.rows != RowCounts::default() {
            let RowCounts { stored, admitted, evicted, refused } = self.0.rows;
            writeln!(
                f,
                "table rows: {stored}, admitted: {admitted}, evicted: {evicted}, refused: {refused}"
            )?;
        }
        if *replicas_missing > 0 {
            writeln!(f, "shards without a whole backup: {replicas_missing}")?;
        }
        for Move { shard, from, to } in &self.0.moves {
            writeln!(f, "moving shard {shard} from server {from} to server {to}")?;
        }

        let mut rows = vec![
            ["NODE", "STATE", "SILENT", "BYTES", "SHARDS", "PARTS", "ADDRESS", "PROCESS"]
                .map(String::from),
        ];
        rows.extend(members.iter().map(|member| {
            let shown_if = |known: bool, text: String| if known { text } else { "-".into() };
            let joined = member.state != MemberState::Missing;
            let is_server = member.node.role == Role::Server;
            [
                member.node.to_string(),
                lower(&member.state),
                shown_if(joined, format!("{:.1} s", member.silent.as_secs_f64())),
                shown_if(is_server, member.bytes.to_string()),
                shown_if(is_server, member.shards.to_string()),
                shown_if(member.parts > 0, member.parts.to_string()),
                shown_if(joined && is_server, member.address.escape_debug().to_string()),
                shown_if(joined, member.process.escape_debug().to_string()),
            ]
        }));
        let widths: [_; 8] = std::array::from_fn(|column| {
            rows.iter().map(|row| row[column].len()).max().unwrap_or(0)
        });
        for row in &rows {
            let cells: Vec<_> =
                row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
            write!(f, "\n{}", cells.join("  ").trim_end())?;
        }

        f.write_str(if waits.is_empty() { "\n\nnobody waits" } else { "\n" })?;
        for wait in waits {
            write!(f, "\n{wait} ({:.1} s)", wait.duration.as_secs_f64())?;
        }
        Ok(())
    }
}
