//! A node's latest figures, for its heartbeats and its own `/metrics`.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Router;
use axum::routing::get;
use gradmill_common::node::NodeId;
use gradmill_proto::figures::Figures;
use parking_lot::Mutex;

use crate::exposition::Exposition;
use crate::memory::resident_bytes;
use crate::{Listener, NodeConfig};

const PUBLISH_INTERVAL: Duration = Duration::from_millis(400);

/// Holds the figures that a node has last measured. Clones share them.
#[derive(Debug, Clone)]
pub struct Monitor {
    born: Instant,
    latest: Arc<Mutex<Figures>>,
}

impl Monitor {
    pub(super) fn new() -> Self {
        Self { born: Instant::now(), latest: Arc::default() }
    }

    /// Takes new figures from `measure` if the last ones are old. A node calls this on every tick.
    pub fn refresh(&self, measure: impl FnOnce() -> Figures) {
        let uptime = self.born.elapsed();
        let taken_at = self.latest.lock().uptime;
        if taken_at.is_zero() || uptime >= taken_at + PUBLISH_INTERVAL {
            *self.latest.lock() = Figures { uptime, resident_bytes: resident_bytes(), ..measure() };
        }
    }

    pub(super) fn latest(&self) -> Figures {
        self.latest.lock().clone()
    }

    /// Serves the node's `/metrics`, if its port is free. All nodes are given the same address, so
    /// only one on each host can bind it. The scheduler binds first, and reports for every node.
    pub(super) async fn serve(self, config: NodeConfig, node: NodeId) {
        let Some(address) = config.http else { return };
        let metrics = move || {
            let mut metrics = Exposition::default();
            metrics.add_node(node, &self.latest());
            std::future::ready(metrics)
        };
        // Looking up a name must not hold up the heartbeats.
        let bind = tokio::task::spawn_blocking(move || Listener::at(&address, &config.access));
        let Ok(bound) = bind.await else { return };
        let served = bound.and_then(|listener| {
            let url = listener.url();
            listener.serve_http(Router::new().route("/metrics", get(metrics))).map(|()| url)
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
