//! `gradmill health`, for a container's health check.

use std::time::Duration;

use gradmill_net::log::Log;
use gradmill_net::{Dialer, Tls, runtime};

use super::{Outcome, SUCCESS};

const TIMEOUT: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub(super) struct Options {
    /// The address of a scheduler, a server or a gateway
    #[arg(value_name = "HOST:PORT")]
    address: String,
}

pub(super) fn run(Options { address }: Options) -> Outcome {
    let node =
        Dialer { address: address.clone(), token: None, tls: Tls::default(), timeout: TIMEOUT };
    let ask = async move { tokio::time::timeout(TIMEOUT, node.is_serving()).await };
    let problem = match runtime::run("gm-health", &Log::default(), ask)? {
        Ok(Ok(true)) => return Ok(SUCCESS),
        Ok(Ok(false)) => "its job has not formed, or has ended".into(),
        Ok(Err(outage)) => outage.to_string(),
        Err(_) => format!("no answer in {TIMEOUT:?}"),
    };
    Err(format!("{address} is not serving: {problem}").into())
}
