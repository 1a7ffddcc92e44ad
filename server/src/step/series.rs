//! What a shard knows of one series of steps: how far it has come, and who has sent what.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use gradmill_common::table::mix;
use gradmill_proto::data::{BucketId, Update};
use gradmill_proto::job::Job;
use gradmill_proto::log::Standing;
use gradmill_proto::step::{Intent, Parts, Proposal, Read, Seniority, SeriesId, Tally, Wish};

use super::Source;
use super::parts::Arrived;
use crate::bucket::Asked;
use crate::versions::Revision;

/// Invariants:
/// - The shard votes at most once in an attempt, and nobody hears of the vote before the backup has it.
/// - Exactly the buckets that its open attempt lists have a gathering of it.
/// - A bucket applies a step only on a decision that includes this shard's vote for it.
#[derive(Debug, Default)]
pub(crate) struct Series {
    /// The part that the backup has too.
    pub(crate) standing: Standing,
    pub(crate) open: Attempt,
    /// By rank, that of the latest read.
    pub(crate) read_tickets: BTreeMap<u32, u64>,
}

#[derive(Debug, Default)]
pub(crate) struct Attempt {
    pub(crate) stage: Stage,
    /// The workers that have spoken in it.
    pub(crate) members: BTreeMap<u32, Member>,
    pub(crate) parts: Arrived,
    /// Whether any contribution has belonged to a part.
    pub(crate) has_seen_parts: bool,
    pub(crate) buckets: BTreeSet<BucketId>,
    /// By their first bucket.
    pub(crate) pulls: BTreeMap<BucketId, Vec<WaitingPull>>,
    /// With their ranks. They wait for every worker's seal.
    pub(crate) reads: Vec<(u32, Read)>,
    /// When the first seal came.
    pub(crate) since: Option<Instant>,
    /// No rank below these is awaited for its seal, or for its intent.
    pub(crate) sealed_below: u32,
    pub(crate) ready_below: u32,
    /// How many members are ready.
    pub(crate) ready: u32,
    pub(crate) quorum: Option<(u32, Duration)>,
    pub(crate) is_grace_running: bool,
    /// Under a quorum, once it is known: the ranks that do not count.
    pub(crate) absent: Option<Vec<u32>>,
    /// The series is one worker's own, and that worker has been lost.
    pub(crate) has_lost_owner: bool,
    /// An earlier primary has begun to apply it.
    pub(crate) is_partly_applied: bool,
}

#[derive(Debug, Default)]
pub(crate) enum Stage {
    #[default]
    Gathering,
    /// The vote so far, and the buckets that have yet to be told to prepare.
    Preparing {
        roster: Roster,
        vote: Box<Tally>,
        due: BTreeSet<BucketId>,
    },
    Voted,
    /// The buckets are carrying out this decision.
    Ending(Arc<Tally>),
}

/// A pull of so many `keys` that waits for the end of the attempt, or for a preview.
#[derive(Debug)]
pub(crate) struct WaitingPull {
    pub(crate) rank: u32,
    pub(crate) keys: u32,
    pub(crate) asked: Asked,
    pub(crate) assumed: Option<Update>,
}

/// One worker's part in an attempt.
#[derive(Debug, Default)]
pub(crate) struct Member {
    /// All of its contributions before this one have come, and so have those `ahead`.
    next: u64,
    ahead: BTreeSet<u64>,
    /// Each with the number of contributions that it follows.
    seal: Option<u64>,
    intent: Option<(u64, Intent)>,
    /// Its latest word on parts, until all their contributions have come.
    parts: Option<Parts>,
}

impl Series {
    /// The attempts up to the last that has begun to change anything, and the number of the step after those.
    pub(crate) fn progress(&self) -> (u64, u64) {
        let Standing { attempt, unchanged_from, next_number, ref vote, .. } = self.standing;
        let applying = match &self.open.stage {
            Stage::Ending(decision) => Some(decision),
            _ => vote.as_ref().filter(|_| self.open.is_partly_applied),
        };
        match applying.filter(|tally| tally.applies()).and_then(|tally| tally.proposal.as_ref()) {
            Some(proposal) if proposal.wish.uses_number() => (attempt + 1, proposal.next_number),
            Some(_) => (attempt + 1, next_number),
            None => (unchanged_from, next_number),
        }
    }

    /// The name of the change that its open attempt makes.
    pub(crate) fn revision(&self, id: SeriesId) -> Revision {
        match id.owner {
            None => Revision::Step { clock: id.clock, attempt: self.standing.attempt },
            Some(_) => Revision::Local,
        }
    }
}

impl Member {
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

    pub(crate) fn seal(&mut self, sent: u64, intent: Option<Intent>) {
        self.seal = Some(self.seal.map_or(sent, |earlier| earlier.min(sent)));
        self.intent = self.intent.take().or(intent.map(|intent| (sent, intent)));
    }

    pub(crate) fn finish_parts(&mut self, parts: Parts) {
        self.parts =
            self.parts.take().into_iter().chain([parts]).max_by_key(|each| each.finished.len());
    }

    /// The parts that it has finished, once they are here. It gives them once.
    pub(crate) fn take_whole_parts(&mut self) -> Option<Vec<u32>> {
        self.parts.take_if(|parts| parts.sent <= self.next).map(|parts| parts.finished)
    }

    pub(crate) fn is_sealed(&self) -> bool {
        self.seal.is_some_and(|sent| sent <= self.next)
    }

    /// Its intent, once all that it has sent is here. It is then *ready*.
    pub(crate) fn intent(&self) -> Option<&Intent> {
        self.intent.as_ref().filter(|(sent, _)| *sent <= self.next).map(|(_, intent)| intent)
    }
}

impl Attempt {
    pub(crate) fn is_sealed_by(&self, rank: u32) -> bool {
        self.members.get(&rank).is_some_and(Member::is_sealed)
    }

    pub(crate) fn intent_of(&self, rank: u32) -> Option<&Intent> {
        self.members.get(&rank)?.intent()
    }

    /// The start of the shard's vote, if all but the `absent` count. Without a roster it is for a retry.
    pub(crate) fn call_roll(&self, job: &Job, absent: Vec<u32>) -> (Option<Roster>, Tally) {
        let (present, left_out): (Vec<_>, Vec<_>) =
            self.members.iter().partition(|(rank, _)| absent.binary_search(rank).is_err());
        // Under a quorum, nothing is added before it is known who counts.
        let has_strays = left_out.iter().any(|(_, member)| member.has_contributed());
        if has_strays && self.quorum.is_none() && !self.parts.is_complete() {
            return (None, Tally::default());
        }
        let intents = Vec::from_iter(
            present.into_iter().filter_map(|(&rank, member)| Some((rank, member.intent()?))),
        );
        let is_interim = intents.iter().any(|(_, intent)| intent.proposal.wish == Wish::Interim);
        let may_lead = |(_, intent): &&(u32, &Intent)| match intent.proposal.wish {
            Wish::Idle => false,
            wish => wish == Wish::Interim || !is_interim,
        };
        let seniority = |&(rank, intent): &(u32, &Intent)| Seniority { since: intent.since, rank };
        let first = intents.iter().filter(may_lead).min_by_key(|each| seniority(each));
        let (leader, own) = (first.map(seniority), first.map(|(_, intent)| *intent));
        if own.is_some_and(|intent| intent.has_withheld) {
            return (None, Tally { leader, ..Tally::default() });
        }
        let digests = BTreeSet::from_iter(
            intents.iter().map(|(_, intent)| intent.digest).filter(|&digest| digest != 0),
        );
        let mut proposal = own.map(|intent| intent.proposal.clone()).unwrap_or_default();
        let has_parts = self.parts.total().is_some();
        // Only two losses at once can take parts away after the workers have seen them all.
        if has_parts && !self.parts.is_complete() && proposal.wish == Wish::Commit {
            proposal = Arc::new(Proposal { wish: Wish::Discard, ..Proposal::default() });
        }
        let vote = Tally {
            proposal: Some(proposal.clone()),
            leader,
            roster: match has_parts {
                true => self.parts.fingerprint(),
                false => roster_hash(job, intents.iter().map(|(rank, _)| *rank)),
            },
            absent: absent.clone(),
            is_unanimous: digests.len() <= 1,
            previews_hold: true,
            ..Tally::default()
        };
        (Some(Roster { absent, leader: leader.map(|leader| leader.rank), proposal }), vote)
    }
}

/// Tells apart sets of processes.
pub(crate) fn roster_hash(job: &Job, ranks: impl Iterator<Item = u32>) -> u64 {
    ranks.fold(1, |hash, rank| {
        mix(mix(hash ^ u64::from(rank)) ^ job.workers[rank as usize].incarnation)
    })
}

/// Whose contributions count, and what is to be done with them.
#[derive(Debug, Clone)]
pub(crate) struct Roster {
    /// Ascending.
    absent: Vec<u32>,
    leader: Option<u32>,
    pub(crate) proposal: Arc<Proposal>,
}

impl Roster {
    pub(crate) fn counts(&self, source: Source) -> bool {
        !matches!(source, Source::Worker(rank) if self.absent.binary_search(&rank).is_ok())
    }

    pub(crate) fn is_led_by(&self, source: Source) -> bool {
        self.leader.map(Source::Worker) == Some(source)
    }

    pub(crate) fn applies_updates(&self) -> bool {
        self.proposal.wish.applies_updates()
    }
}
