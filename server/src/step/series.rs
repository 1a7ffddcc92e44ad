//! What a shard knows of one series of steps: how far it has come, and who has sent what.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use gradmill_proto::data::{BucketId, Update};
use gradmill_proto::job::JobView;
use gradmill_proto::log::{Entry, SeriesProgress};
use gradmill_proto::step::{Intent, Parts, Proposal, Read, Seniority, SeriesId, Tally, Wish};

use super::parts::ArrivedParts;
use super::roster::{Roster, roster_hash};
use crate::pending::PendingRequest;
use crate::versions::Revision;

/// One series of steps at one shard.
///
/// Invariants:
///
/// - The shard votes at most once in an attempt, and nobody hears of the vote before the backup has
///   it.
#[derive(Debug, Default)]
pub(crate) struct Series {
    /// How far the series has come. The backup has this too.
    pub(crate) progress: SeriesProgress,
    pub(crate) open: Attempt,
    /// By rank, the ticket of the worker's latest read.
    pub(crate) read_tickets: BTreeMap<u32, u64>,
}

/// The state of a series' open attempt.
#[derive(Debug, Default)]
pub(crate) struct Attempt {
    pub(crate) stage: Stage,
    /// The workers that have sent anything in this attempt, by rank.
    pub(crate) contributors: BTreeMap<u32, Contributor>,
    pub(crate) parts: ArrivedParts,
    /// The log entries that let a backup restore the parts. A backup keeps them here too.
    pub(crate) logged_parts: Vec<Entry>,
    /// Whether the shard has finished logging the parts.
    pub(crate) are_parts_logged: bool,
    /// Whether a sum could not be copied, so that a backup cannot restore the parts.
    pub(crate) has_uncopied_sum: bool,
    /// By rank, how many finished parts are still to be confirmed to the worker.
    pub(crate) unconfirmed_parts: BTreeMap<u32, u32>,
    /// Whether any contribution has belonged to a part.
    pub(crate) has_seen_parts: bool,
    /// The buckets that have a gathering for this attempt.
    pub(crate) buckets: BTreeSet<BucketId>,
    /// The waiting pulls, by the first bucket that each asks for.
    pub(crate) pulls: BTreeMap<BucketId, Vec<WaitingPull>>,
    /// The reads that wait for every worker's seal, each with its worker's rank.
    pub(crate) reads: Vec<(u32, Read)>,
    /// When the first seal came.
    pub(crate) since: Option<Instant>,
    /// No rank below this is awaited for its seal, so the search for one starts here.
    pub(crate) sealed_below: u32,
    /// No rank below this is awaited for its intent.
    pub(crate) ready_below: u32,
    /// How many contributors are ready, meaning that their intent and all their contributions have
    /// arrived.
    pub(crate) ready: u32,
    /// Under a quorum: how many contributors must be ready, and the grace period that stragglers get
    /// after that.
    pub(crate) quorum: Option<(u32, Duration)>,
    pub(crate) is_grace_running: bool,
    /// Under a quorum, once it is known: the ranks that do not count.
    pub(crate) absent: Option<Vec<u32>>,
    /// A worker that is not in the step has asked for the shard's vote.
    pub(crate) is_vote_wanted: bool,
    /// The series belongs to one worker of an asynchronous store, and that worker has been lost.
    pub(crate) has_lost_owner: bool,
    /// An earlier primary had begun to apply this attempt.
    pub(crate) is_partly_applied: bool,
}

#[derive(Debug, Default)]
pub(crate) enum Stage {
    /// Contributions, seals and intents are arriving.
    #[default]
    Gathering,
    /// The buckets are preparing. `vote` is the vote so far, and `due` has the buckets that have
    /// yet to be told to prepare.
    Preparing { roster: Roster, vote: Box<Tally>, due: BTreeSet<BucketId> },
    /// The shard has voted, and waits for the decision.
    Voted,
    /// The buckets are carrying out this decision.
    Ending(Arc<Tally>),
}

/// A pull that waits for the end of the attempt, or for a preview.
#[derive(Debug)]
pub(crate) struct WaitingPull {
    pub(crate) rank: u32,
    /// The number of keys that it asks for.
    pub(crate) keys: u32,
    pub(crate) pending: PendingRequest,
    /// The update that a preview may assume, or `None` if the worker wants no preview.
    pub(crate) assumed: Option<Update>,
}

/// One worker's part in an attempt.
#[derive(Debug, Default)]
pub(crate) struct Contributor {
    /// All of the worker's contributions with a lower sequence number have arrived.
    next: u64,
    /// The sequence numbers above `next` that have arrived out of order.
    ahead: BTreeSet<u64>,
    /// The number of contributions that the worker sent before its seal.
    seal: Option<u64>,
    /// The worker's intent, with the number of contributions that it sent before that.
    intent: Option<(u64, Intent)>,
    /// The worker's latest report of finished parts, until all their contributions have arrived.
    parts: Option<Parts>,
}

impl Series {
    /// Returns how far the series has changed the weights, for a cut: the number of attempts up to
    /// and including the last one that has begun to change anything, and the number of the step
    /// that follows them.
    pub(crate) fn progress_for_cut(&self) -> (u64, u64) {
        let SeriesProgress { attempt, unchanged_from, next_number, ref vote, .. } = self.progress;
        let applying = match &self.open.stage {
            Stage::Ending(decision) => Some(decision),
            _ if self.open.is_partly_applied => vote.as_ref(),
            _ => None,
        };
        match applying.filter(|tally| tally.applies()).and_then(|tally| tally.proposal.as_ref()) {
            Some(proposal) if proposal.wish.uses_number() => (attempt + 1, proposal.next_number),
            Some(_) => (attempt + 1, next_number),
            None => (unchanged_from, next_number),
        }
    }

    /// Identifies the change that the open attempt makes, for the holds that readers have.
    pub(crate) fn revision(&self, id: SeriesId) -> Revision {
        match id.owner {
            None => Revision::Step { clock: id.clock, attempt: self.progress.attempt },
            Some(_) => Revision::Local,
        }
    }
}

impl Contributor {
    pub(crate) fn has(&self, sequence: u64) -> bool {
        sequence < self.next || self.ahead.contains(&sequence)
    }

    pub(crate) fn has_contributed(&self) -> bool {
        self.next > 0 || !self.ahead.is_empty()
    }

    pub(crate) fn receive(&mut self, sequence: u64) {
        self.ahead.insert(sequence);
        while self.ahead.remove(&self.next) {
            self.next += 1;
        }
    }

    /// Records a seal that follows `sent` contributions. If the worker seals more than once, the
    /// earliest seal and the first intent stand.
    pub(crate) fn seal(&mut self, sent: u64, intent: Option<Intent>) {
        self.seal = Some(self.seal.map_or(sent, |earlier| earlier.min(sent)));
        self.intent = self.intent.take().or(intent.map(|intent| (sent, intent)));
    }

    /// Records a report of finished parts, unless a longer one is waiting. Reports may arrive out
    /// of order.
    pub(crate) fn finish_parts(&mut self, parts: Parts) {
        if self.parts.as_ref().is_none_or(|known| known.finished.len() <= parts.finished.len()) {
            self.parts = Some(parts);
        }
    }

    /// Takes the parts that the worker has reported finished, once all their contributions have
    /// arrived. Each report is returned only once.
    pub(crate) fn take_whole_parts(&mut self) -> Option<Vec<u32>> {
        self.parts.take_if(|parts| parts.sent <= self.next).map(|parts| parts.finished)
    }

    /// Whether the worker's seal and all contributions before it have arrived.
    pub(crate) fn is_sealed(&self) -> bool {
        self.seal.is_some_and(|sent| sent <= self.next)
    }

    /// The worker's intent, once all contributions before it have arrived. The worker is then
    /// *ready*.
    pub(crate) fn intent(&self) -> Option<&Intent> {
        self.intent.as_ref().filter(|(sent, _)| *sent <= self.next).map(|(_, intent)| intent)
    }
}

impl Attempt {
    pub(crate) fn is_sealed_by(&self, rank: u32) -> bool {
        self.contributors.get(&rank).is_some_and(Contributor::is_sealed)
    }

    pub(crate) fn intent_of(&self, rank: u32) -> Option<&Intent> {
        self.contributors.get(&rank)?.intent()
    }

    /// Picks the leader and the proposal, counting every worker but the `absent` ones, whose ranks
    /// must ascend. Returns the roster, and the shard's vote before the buckets add to it. With no
    /// roster, the vote is for a retry.
    pub(crate) fn call_roll(&self, job: &JobView, absent: Vec<u32>) -> (Option<Roster>, Tally) {
        let (present, left_out): (Vec<_>, Vec<_>) =
            self.contributors.iter().partition(|(rank, _)| absent.binary_search(rank).is_err());
        // A sum cannot give back what an absent worker has contributed, so that forces a retry.
        // There are two exceptions: under a quorum nothing is added before it is known who counts,
        // and a complete set of parts counts whoever has sent it.
        let has_strays = left_out.iter().any(|(_, contributor)| contributor.has_contributed());
        if has_strays && self.quorum.is_none() && !self.parts.is_complete() {
            return (None, Tally::default());
        }
        let intents = Vec::from_iter(
            present
                .into_iter()
                .filter_map(|(&rank, contributor)| Some((rank, contributor.intent()?))),
        );
        let is_interim = intents.iter().any(|(_, intent)| intent.proposal.wish == Wish::Interim);
        let may_lead = |(_, intent): &&(u32, &Intent)| match intent.proposal.wish {
            Wish::Idle => false,
            wish => wish == Wish::Interim || !is_interim,
        };
        let seniority = |&(rank, intent): &(u32, &Intent)| Seniority { since: intent.since, rank };
        let first = intents.iter().filter(may_lead).min_by_key(|entry| seniority(entry));
        let leader = first.map(seniority);
        let leaders_intent = first.map(|(_, intent)| *intent);
        // The leader did not expect to lead, and has kept back what only a leader sends.
        if leaders_intent.is_some_and(|intent| intent.has_withheld) {
            return (None, Tally { leader, ..Tally::default() });
        }
        let digests = BTreeSet::from_iter(
            intents.iter().map(|(_, intent)| intent.digest).filter(|&digest| digest != 0),
        );
        let mut proposal = leaders_intent.map(|intent| intent.proposal.clone()).unwrap_or_default();
        let has_parts = self.parts.total().is_some();
        // The workers wish to commit only after they have seen all parts arrive. Parts can go
        // missing after that only if the attempt had to be retried and their worker is gone too.
        // The step is then discarded, and the workers give up.
        if has_parts && !self.parts.is_complete() && proposal.wish == Wish::Commit {
            proposal = Arc::new(Proposal { wish: Wish::Discard, ..Proposal::default() });
        }
        let vote = Tally {
            proposal: Some(proposal.clone()),
            leader,
            roster: if has_parts {
                self.parts.fingerprint()
            } else {
                roster_hash(job, intents.iter().map(|(rank, _)| *rank))
            },
            absent: absent.clone(),
            is_unanimous: digests.len() <= 1,
            previews_hold: true,
            ..Tally::default()
        };
        let leader = leader.map(|leader| leader.rank);
        let candidates = intents.iter().filter(may_lead).map(|(rank, _)| *rank);
        let lower_ranks = candidates.filter(|&rank| Some(rank) < leader).collect();
        (Some(Roster { absent, leader, lower_ranks, proposal }), vote)
    }
}
