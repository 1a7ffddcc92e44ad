//! `gradmill drain`, which moves a server's shards to the other servers.

use std::time::{Duration, Instant};

use gradmill_common::node::NodeId;
use gradmill_net::{Dialer, runtime};
use gradmill_proto::status::{MemberState, MemberStatus, Phase};

use super::{Outcome, SUCCESS, status};
use crate::Config;

const POLL_INTERVAL: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub(super) struct Options {
    /// The server's rank, as `gradmill status` shows it
    #[arg(long, value_name = "N")]
    server: u32,
}

pub(super) fn run(options: &Options, config: &Config) -> Outcome {
    let config = status::scheduler_config(config)?;
    let scheduler = Dialer::scheduler(&config);
    let node = NodeId::server(options.server);
    runtime::run("gm-drain", &config.log, drain(scheduler, node, config.timeout))??;
    Ok(SUCCESS)
}

/// Asks the scheduler to drain the server `node`, and waits until that server has left. Gives up if
/// the server's number of shards does not change for `timeout`.
async fn drain(scheduler: Dialer, node: NodeId, timeout: Duration) -> Result<(), String> {
    let no_answer = |outage| format!("cannot ask the scheduler at {}: {outage}", scheduler.address);
    scheduler.drain(node.rank).await.map_err(no_answer)??;
    let mut latest: Option<MemberStatus> = None;
    let mut changed_at = Instant::now();
    while changed_at.elapsed() < timeout {
        let status = scheduler.status().await.map_err(no_answer)?;
        if let Some(failure) = status.failure {
            return Err(format!("the job has failed: {failure}"));
        }
        let server = status.members.into_iter().find(|member| member.node == node);
        let Some(server) = server.filter(|_| status.phase != Phase::Finished) else {
            return Ok(());
        };
        match server.state {
            MemberState::Lost => return Err(format!("{node} was lost before it had drained")),
            // `Alive` means that the server has left, and another has already taken its rank.
            MemberState::Left | MemberState::Alive => return Ok(()),
            _ => {}
        }
        if latest.is_none_or(|latest| latest.shards != server.shards) {
            tracing::info!("{node} serves {} shards", server.shards);
            changed_at = Instant::now();
        }
        latest = Some(server);
        tokio::time::sleep(POLL_INTERVAL).await;
    }
    Err(format!(
        "no shard has left {node} for {timeout:.0?} (GRADMILL_TIMEOUT); it is still draining"
    ))
}
