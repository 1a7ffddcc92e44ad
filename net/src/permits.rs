//! Limits how many incoming connections a process keeps open. Each connection holds one permit.
//!
//! A connection is a *stranger* until one of its requests is admitted. Strangers have a separate
//! quota, and when that is full a new stranger evicts the oldest. So idle connections can neither
//! use up the file descriptors nor keep a real node out.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::sync::oneshot;
use tonic::Status;

/// The descriptors that are set aside for files and for outgoing connections.
const RESERVED_DESCRIPTORS: u64 = 256;

const MAX_STRANGERS: u64 = 1024;
const MAX_ADMITTED: u64 = 100_000;

static PERMITS: Mutex<Permits> =
    Mutex::new(Permits { last_number: 0, strangers: BTreeMap::new(), admitted: 0 });

struct Permits {
    /// The number of the newest permit.
    last_number: u64,
    /// The sender that evicts each stranger, by the number of its permit, and so oldest first.
    strangers: BTreeMap<u64, oneshot::Sender<()>>,
    /// How many admitted connections are open.
    admitted: u64,
}

/// One connection's permit under the limit. Dropping it frees the permit.
pub(crate) struct Permit {
    number: u64,
    is_admitted: Mutex<bool>,
}

/// Raises the soft limit on file descriptors to the hard limit. The usual 1,024 is enough for only
/// a few workers.
pub fn raise_descriptor_limit() {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    let _then_the_limit_stays = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

/// Returns the most strangers and the most admitted connections that the process may have.
fn limits() -> (u64, u64) {
    let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let all = descriptors - RESERVED_DESCRIPTORS.min(descriptors / 2);
    let strangers = (all / 4).min(MAX_STRANGERS);
    (strangers, (all - strangers).min(MAX_ADMITTED))
}

impl Permit {
    /// Gives a new connection a permit, evicting the oldest stranger if the quota is full. The
    /// receiver fires if this connection is evicted in its turn.
    pub(crate) fn for_stranger() -> (Arc<Self>, oneshot::Receiver<()>) {
        let mut permits = PERMITS.lock();
        let (evict, evicted) = oneshot::channel();
        let (max_strangers, _) = limits();
        if permits.strangers.len() as u64 >= max_strangers
            && let Some((_, evict_oldest)) = permits.strangers.pop_first()
        {
            let _already_closed = evict_oldest.send(());
        }
        permits.last_number += 1;
        let number = permits.last_number;
        permits.strangers.insert(number, evict);
        (Arc::new(Self { number, is_admitted: Mutex::new(false) }), evicted)
    }

    /// Counts the connection as admitted, so that it cannot be evicted. Fails if the process
    /// already has as many admitted connections as it may.
    pub(crate) fn admit(&self) -> Result<(), Status> {
        let mut is_admitted = self.is_admitted.lock();
        if !*is_admitted {
            let mut permits = PERMITS.lock();
            let (_, most) = limits();
            if permits.admitted >= most {
                return Err(Status::resource_exhausted(format!(
                    "it has {most} connections, which is its limit; see its `ulimit -n`"
                )));
            }
            permits.strangers.remove(&self.number);
            permits.admitted += 1;
            *is_admitted = true;
        }
        Ok(())
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut permits = PERMITS.lock();
        permits.strangers.remove(&self.number);
        if *self.is_admitted.get_mut() {
            permits.admitted -= 1;
        }
    }
}
