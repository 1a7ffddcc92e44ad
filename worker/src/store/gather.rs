//! Gathers: the store's own collective, on which `allreduce`, `save`, `load` and the dealing of
//! parts are built. `journal.proto` describes the protocol.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::Ordering;

use bytes::Bytes;
use gradmill_common::{Error, Result, invalid};
use gradmill_proto::collective::{Reduction, Scalar};
use gradmill_proto::journal::{self, GatherEntry, ReplyKind, RequestKind};

use super::Worker;
use super::position::is_outside_loops;
use crate::CallName;
use crate::client::Call;

/// What this worker contributes to a gather, besides its payload.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Offer {
    /// Identifies the call and its stage. All workers must give the same signature.
    pub(super) signature: u64,
    /// A number that all workers get to see, and whose meaning is up to the caller.
    pub(super) word: u64,
    /// If set, the payloads are reduced. Otherwise they are concatenated.
    pub(super) reduction: Option<(Scalar, Reduction)>,
    /// Whether each worker gets back only its own payload or, if it had none, the first.
    pub(super) is_private: bool,
    /// Identifies the place in Rust code from which the call is made.
    pub(super) site: u64,
}

/// The result of a gather.
#[derive(Debug)]
pub(super) struct Gathered {
    /// One entry for each worker that took part, in rank order.
    pub(super) entries: Vec<GatherEntry>,
    /// The ranks that were lost during the gather, or whose replacements never reached it.
    pub(super) absent: Vec<u32>,
    pub(super) payload: Bytes,
}

impl Offer {
    /// Returns an offer for the named stage of the user's current call.
    pub(super) fn for_stage(stage: &str) -> Self {
        Self { signature: digest((CallName::current(), stage)), ..Self::default() }
    }

    pub(super) fn with_word(self, word: u64) -> Self {
        Self { word, ..self }
    }
}

impl Gathered {
    /// Returns each entry with its payload. This is meaningless if the payloads were reduced.
    pub(super) fn payloads(&self) -> impl Iterator<Item = (&GatherEntry, Bytes)> {
        let mut rest = self.payload.clone();
        self.entries
            .iter()
            .map(move |entry| (entry, rest.split_to(rest.len().min(entry.size as usize))))
    }

    /// Returns the rank and incarnation of each worker that took part.
    pub(super) fn processes(&self) -> Vec<(u32, u64)> {
        self.entries.iter().map(|entry| (entry.rank, entry.incarnation)).collect()
    }
}

impl Worker {
    /// Identifies the place in a script of another language from which the next collectives are
    /// called.
    #[doc(hidden)]
    pub fn set_call_site(&self, site: u64) {
        self.call_site.store(site, Ordering::Relaxed);
    }

    /// Exchanges one word among all workers, and returns each participant's rank and word in rank
    /// order. Every worker must call this.
    #[doc(hidden)]
    pub fn share(&self, word: u64) -> Result<Vec<(u32, u64)>> {
        let gathered = self.gather(Offer::for_stage("share").with_word(word), Bytes::new())?;
        Ok(gathered.entries.iter().map(|entry| (entry.rank, entry.word)).collect())
    }

    /// Runs one gather. It waits for the other workers, and fails unless they are all at the same
    /// stage of the same call.
    pub(super) fn gather(&self, offer: Offer, payload: Bytes) -> Result<Gathered> {
        self.check_is_member()?;
        let Offer { signature, word, reduction, is_private, site } = offer;
        let (scalar, reduction) = reduction.unwrap_or_default();
        let mut catalog = self.catalog.lock();
        let position = catalog.position();
        let (latest_position, next_index) = catalog.position.next_gather;
        let index = if position == latest_position { next_index } else { 0 };
        catalog.position.next_gather = (position, index + 1);
        let offer = journal::Offer {
            position,
            index,
            signature,
            word,
            scalar: scalar.into(),
            reduction: reduction.into(),
            is_private,
            lasts: is_outside_loops(position),
            site: site ^ self.call_site.load(Ordering::Relaxed),
            seeks: catalog.position.seeks_at.take() == Some(position),
            starts_over: std::mem::take(&mut catalog.position.starts_over),
            is_mid_round: catalog.is_mid_round(),
        };
        drop(catalog);

        let reply =
            self.call(Call::Journal(RequestKind::Offer(offer), payload), []).output()?.journal;
        let call = CallName::current().unwrap_or_default();
        let Some(ReplyKind::Gathered(journal::Gathered { index, entries, absent, .. })) =
            reply.kind
        else {
            let reason =
                "the job made this call before this worker joined, and has not kept the result";
            return Err(Error::Collective { call: call.to_string(), reason: reason.into() });
        };
        self.catalog.lock().position.next_gather = (position, index.saturating_add(1));
        if entries.is_empty() || entries.iter().any(|entry| entry.signature != signature) {
            invalid!(
                "this worker calls {call}, but another worker makes another call: allreduce, save or load, \
                 or one on a thread of another name"
            );
        }
        Ok(Gathered { entries, absent, payload: reply.payload })
    }

    /// Returns whether this process, and not a predecessor, took part in the gather. A newcomer may
    /// be given the result of a gather that was over before it joined.
    pub(super) fn has_taken_part(&self, gathered: &Gathered) -> bool {
        gathered.processes().contains(&(self.rank(), self.incarnation()))
    }
}

/// Hashes `value` for comparison between workers. The hash need not be stable, because all workers
/// of a job run the same release.
pub(super) fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
