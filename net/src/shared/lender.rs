//! Lends payloads that lie in this process's arena, so that a peer on the same host reads them in
//! place and nothing is copied.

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

/// How often to check, after a stream has ended, whether its peer has finished reading the loans.
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Keeps alive the payloads that one end of a stream has lent, so that no payload returns to its
/// memory pool while the peer may still be reading it.
#[derive(Debug)]
pub(super) struct Lender {
    mapping: Arc<Mapping>,
    arena: Arc<Arena>,
    /// The peer's process, which is watched because a peer that dies never returns its loans.
    peer: Option<Pid>,
    /// Each lent payload, with the index of the flag that the peer clears when it is done with it.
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

    /// Replaces each large payload of `message` that lies in the arena by a reference to its place
    /// there. First releases the earlier loans that the peer has returned.
    pub(super) fn lend(&mut self, message: &mut impl Stowable) {
        self.loans.retain(|(flag, _)| self.mapping.is_set(*flag));
        if !self.mapping.is_raised(Signal::HasArena) {
            return;
        }
        for (payload, lent) in message.payloads() {
            if payload.len() >= SMALLEST_SHARED_BYTES
                && let Some(offset) = self.arena.offset_of(payload)
                && let Some(flag) = self.mapping.claim_flag(self.mapping.end.loans())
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
    /// Keeps the loans alive in the background for as long as the peer may read them, because a
    /// stream may end while the peer is still copying.
    fn drop(&mut self) {
        let mapping = self.mapping.clone();
        let peer = self.peer;
        let loans = std::mem::take(&mut self.loans);
        let is_in_use = move || {
            loans.iter().any(|(flag, _)| mapping.is_set(*flag))
                && !mapping.is_raised(Signal::Gone)
                && peer.is_some_and(|peer| test_kill_process(peer) != Err(Errno::SRCH))
        };
        if is_in_use() {
            // This is a thread because a task would be dropped, and the loans with it, when an
            // exiting server shuts its runtime down.
            let wait = move || {
                while is_in_use() {
                    std::thread::sleep(POLL_INTERVAL);
                }
            };
            let _no_more_threads = std::thread::Builder::new().name("gm-loans".into()).spawn(wait);
        }
    }
}
