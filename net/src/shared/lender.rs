//! Lends payloads that lie in this process's arena, so that a peer on its host reads them where they are.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use gradmill_common::storage::SMALLEST_SHARED_BYTES;
use gradmill_common::storage::arena::Arena;
use gradmill_proto::cluster as pb;
use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};

use super::Stowable;
use super::mapping::{Mapping, Signal};

/// How often it looks whether the peer of a stream that has ended is done with its loans.
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// The payloads that one end of a stream has lent. None returns to its pool while the peer may be reading it.
#[derive(Debug)]
pub(super) struct Lender {
    mapping: Arc<Mapping>,
    arena: Arc<Arena>,
    peer: Option<Pid>,
    /// Each with its flag.
    loans: Vec<(usize, Bytes)>,
}

impl Lender {
    pub(super) fn new(mapping: Arc<Mapping>, arena: Arc<Arena>, peer: u32) -> Self {
        Self {
            mapping,
            arena,
            peer: i32::try_from(peer).ok().and_then(Pid::from_raw),
            loans: Vec::new(),
        }
    }

    /// Takes the payloads that lie in the arena out of `message`, and says where they are instead.
    pub(super) fn lend(&mut self, message: &mut impl Stowable) {
        self.loans.retain(|(flag, _)| self.mapping.is_taken(*flag));
        if !self.mapping.is_raised(Signal::HasArena) {
            return;
        }
        for (payload, lent) in message.payloads() {
            if payload.len() >= SMALLEST_SHARED_BYTES
                && let Some(offset) = self.arena.offset_of(payload)
                && let Some(flag) = self.mapping.take(self.mapping.end.loans())
            {
                *lent = Some(pb::Lent {
                    offset: offset as u64,
                    length: payload.len() as u32,
                    flag: flag as u32,
                });
                self.loans.push((flag, std::mem::take(payload)));
            }
        }
    }
}

impl Drop for Lender {
    /// A stream may end while its peer is still copying.
    fn drop(&mut self) {
        let (mapping, peer, loans) =
            (self.mapping.clone(), self.peer, std::mem::take(&mut self.loans));
        let is_in_use = move || {
            loans.iter().any(|(flag, _)| mapping.is_taken(*flag))
                && !mapping.is_raised(Signal::Gone)
                && peer.is_some_and(|peer| test_kill_process(peer) != Err(Errno::SRCH))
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
