//! A server's side of lending: a worker on its host reads each value where the update has written it.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use gradmill_common::storage::SMALLEST_SHARED_BYTES;
use gradmill_common::storage::arena::Arena;
use gradmill_proto::cluster as pb;
use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};

use super::mapping::{LOANS, Mapping, Signal};

/// How often it looks whether the worker of a stream that has ended is done with its loans.
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// The values that one stream has lent. None returns to its pool while the worker may be reading it.
#[derive(Debug)]
pub struct Lender {
    mapping: Arc<Mapping>,
    arena: Arc<Arena>,
    worker: Option<Pid>,
    /// Each with its flag.
    loans: Vec<(usize, Bytes)>,
}

impl Lender {
    pub(super) fn new(mapping: Arc<Mapping>, arena: Arc<Arena>, worker: u32) -> Self {
        Self {
            mapping,
            arena,
            worker: i32::try_from(worker).ok().and_then(Pid::from_raw),
            loans: Vec::new(),
        }
    }

    /// Takes the values that lie in the arena out of `message`, and says where they are instead.
    pub fn lend(&mut self, message: &mut pb::Replies) {
        self.loans.retain(|(flag, _)| self.mapping.is_taken(*flag));
        if !self.mapping.is_raised(Signal::HasArena) {
            return;
        }
        for reply in &mut message.replies {
            if let Some(pb::reply::Kind::Bucket(reply)) = &mut reply.kind
                && let Some(value) =
                    reply.value.as_ref().filter(|value| value.len() >= SMALLEST_SHARED_BYTES)
                && let Some(offset) = self.arena.offset_of(value)
                && let Some(flag) = self.mapping.take(LOANS)
            {
                reply.lent = Some(pb::Lent {
                    offset: offset as u64,
                    length: value.len() as u32,
                    flag: flag as u32,
                });
                self.loans.extend(reply.value.take().map(|value| (flag, value)));
            }
        }
    }
}

impl Drop for Lender {
    /// A stream may end while its worker is still copying.
    fn drop(&mut self) {
        let (mapping, worker, loans) =
            (self.mapping.clone(), self.worker, std::mem::take(&mut self.loans));
        let is_in_use = move || {
            loans.iter().any(|(flag, _)| mapping.is_taken(*flag))
                && !mapping.is_raised(Signal::Gone)
                && worker.is_some_and(|worker| test_kill_process(worker) != Err(Errno::SRCH))
        };
        if is_in_use() {
            // Not a task, which would be dropped with the runtime of a server that exits.
            let wait = move || {
                while is_in_use() {
                    std::thread::sleep(POLL_INTERVAL);
                }
            };
            let _no_more_threads = std::thread::Builder::new().name("gm-loans".into()).spawn(wait);
        }
    }
}
