//! The limit on the connections that a process takes.
//!
//! A connection is a stranger until one of its requests is admitted. Strangers have places of their
//! own, and the newest takes that of the oldest. So idle ones can neither use up the descriptors nor
//! keep a node out.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::sync::oneshot;
use tonic::Status;

/// For files, and for the connections that the process makes itself.
const RESERVED_DESCRIPTORS: u64 = 256;

const MAX_STRANGERS: u64 = 1024;
const MAX_ADMITTED: u64 = 100_000;

static PLACES: Mutex<Places> =
    Mutex::new(Places { given: 0, strangers: BTreeMap::new(), admitted: 0 });

struct Places {
    given: u64,
    /// By number, and so oldest first.
    strangers: BTreeMap<u64, oneshot::Sender<()>>,
    admitted: u64,
}

/// That of one connection. Dropping it frees it.
pub(crate) struct Place {
    number: u64,
    is_kept: Mutex<bool>,
}

/// Takes all the descriptors that the system allows. The usual 1,024 would do for few workers.
pub fn raise_descriptor_limit() {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    let _then_the_limit_stays = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

/// How many strangers there may be, and how many others.
fn room() -> (u64, u64) {
    let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let all = descriptors - RESERVED_DESCRIPTORS.min(descriptors / 2);
    let strangers = (all / 4).min(MAX_STRANGERS);
    (strangers, (all - strangers).min(MAX_ADMITTED))
}

impl Place {
    /// The place of a new connection, and what tells that it has lost it.
    pub(crate) fn for_stranger() -> (Arc<Self>, oneshot::Receiver<()>) {
        let (mut places, (evict, evicted)) = (PLACES.lock(), oneshot::channel());
        if places.strangers.len() as u64 >= room().0 {
            places.strangers.pop_first().map(|(_, oldest)| oldest.send(()));
        }
        places.given += 1;
        let number = places.given;
        places.strangers.insert(number, evict);
        (Arc::new(Self { number, is_kept: Mutex::new(false) }), evicted)
    }

    /// Makes it last as long as its connection.
    pub(crate) fn keep(&self) -> Result<(), Status> {
        let mut is_kept = self.is_kept.lock();
        if !*is_kept {
            let (mut places, (_, most)) = (PLACES.lock(), room());
            if places.admitted >= most {
                return Err(Status::resource_exhausted(format!(
                    "it has {most} connections, which is its limit; see its `ulimit -n`"
                )));
            }
            places.strangers.remove(&self.number);
            (places.admitted, *is_kept) = (places.admitted + 1, true);
        }
        Ok(())
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let mut places = PLACES.lock();
        places.strangers.remove(&self.number);
        places.admitted -= u64::from(*self.is_kept.get_mut());
    }
}
