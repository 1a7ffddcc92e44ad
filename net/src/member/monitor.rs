//! A node's latest figures, for its heartbeats and its own `/metrics`.

use std::sync::Arc;
use std::time::{Duration, Instant};

use gradmill_common::node::NodeId;
use gradmill_proto::figures::Figures;
use parking_lot::Mutex;

use crate::exposition::Exposition;
use crate::{Listener, NodeConfig, Resource};

const PUBLISH_INTERVAL: Duration = Duration::from_millis(400);

/// Clones share the figures.
#[derive(Debug, Clone)]
pub struct Monitor {
    born: Instant,
    latest: Arc<Mutex<Figures>>,
}

impl Monitor {
    pub(super) fn new() -> Self {
        Self { born: Instant::now(), latest: Arc::default() }
    }

    /// Called on every tick. It asks for the figures only now and then.
    pub fn refresh(&self, measure: impl FnOnce() -> Figures) {
        let (uptime, taken_at) = (self.born.elapsed(), self.latest.lock().uptime);
        if taken_at.is_zero() || uptime >= taken_at + PUBLISH_INTERVAL {
            *self.latest.lock() = Figures { uptime, resident_bytes: resident_bytes(), ..measure() };
        }
    }

    pub(super) fn latest(&self) -> Figures {
        self.latest.lock().clone()
    }

    /// All nodes are given one address, so only one on each host can have it, and the scheduler has
    /// had the first choice. That reports for every node anyway.
    pub(super) async fn serve(self, config: NodeConfig, node: NodeId) {
        let Some(address) = config.http else { return };
        let find = move |path: &str| {
            std::future::ready((path == "/metrics").then(|| {
                let mut metrics = Exposition::default();
                metrics.add_node(node, &self.latest());
                Resource::Metrics(metrics)
            }))
        };
        // Looking up a name must not hold up the heartbeats.
        let bind = tokio::task::spawn_blocking(move || Listener::at(&address, &config.access));
        let Ok(bound) = bind.await else { return };
        let served = bound.and_then(|listener| {
            let url = listener.url();
            listener.serve_http(find).map(|()| url)
        });
        match served {
            Ok(url) => tracing::info!("its metrics are at {url}metrics"),
            Err(gradmill_common::Error::Io { cause, .. })
                if cause.kind() == std::io::ErrorKind::AddrInUse =>
            {
                tracing::debug!("another node has the port for metrics")
            }
            Err(error) => tracing::info!("only the scheduler serves this node's metrics: {error}"),
        }
    }
}

/// The memory of this process that is in RAM.
pub fn resident_bytes() -> u64 {
    let sizes = std::fs::read_to_string("/proc/self/statm").unwrap_or_default();
    let pages = sizes.split(' ').nth(1).and_then(|pages| pages.parse().ok()).unwrap_or(0_u64);
    pages * rustix::param::page_size() as u64
}
