//! The decisions that this worker gives as the coordinator of a round.
//!
//! The buckets of a key, or of a `clip_norm` group, lie on many servers. Those servers talk only to
//! their backups, and rounds must go on without the scheduler. So a bucket that cannot decide a
//! round alone prepares it, and sends its vote to the round's lowest rank. Once that worker has a
//! vote or an outcome from every bucket, it sends the same decision to all buckets that wait. A
//! *ballot* collects the votes and outcomes for one such decision.
//!
//! Every worker keeps ballots, as any may become the lowest rank when the coordinator is lost in
//! mid-decision.

use std::collections::BTreeMap;
use std::sync::Arc;

use gradmill_common::key::Key;
use gradmill_common::optim::Settings;
use gradmill_proto::data::{BucketId, Commit, Decision, KeyId, Outcome, Request, Vote};

use super::Action;

/// Identifies a ballot, and so the buckets' rounds that share one decision.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum BallotId {
    /// One round of one key, by the key's id and the round's number.
    Key(KeyId, u64),
    /// One round of a `clip_norm` group. See [`GroupRound::id`](super::GroupRound).
    Group(u64),
}

/// A bucket that has voted, and waits for the decision on `round`.
#[derive(Debug, Clone, Copy)]
pub(super) struct Voter {
    pub(super) shard: u32,
    pub(super) bucket: BucketId,
    pub(super) round: u64,
}

#[derive(Debug, Default)]
pub(super) struct Ballots(BTreeMap<BallotId, Ballot>);

#[derive(Debug)]
struct Ballot {
    settings: Arc<Settings>,
    /// How many buckets take part.
    buckets: usize,
    /// How many buckets have ended the round. The ballot is removed once all have.
    ended: usize,
    /// The latest report of each bucket, by key and bucket index. Norms are added in this order,
    /// which depends neither on placement nor on the order of `init`.
    reports: BTreeMap<(Key, u32), (KeyId, Report)>,
    /// The buckets that have voted and have yet to be sent the decision.
    waiting: Vec<Voter>,
    /// The decision for each key, or `None` until it has been computed.
    decisions: Option<BTreeMap<KeyId, Decision>>,
}

/// What a bucket has told this worker about its round.
#[derive(Debug)]
enum Report {
    Voted(Vote),
    Ended(Outcome),
}

impl Ballots {
    /// Opens a ballot for `buckets` buckets in all, unless it is open already.
    pub(super) fn open(&mut self, id: BallotId, buckets: usize, settings: &Arc<Settings>) {
        self.0.entry(id).or_insert_with(|| Ballot {
            settings: settings.clone(),
            buckets,
            ended: 0,
            reports: BTreeMap::new(),
            waiting: Vec::new(),
            decisions: None,
        });
    }

    /// Records a bucket's vote, and sends the decision if all buckets have reported. A bucket that
    /// votes again after a broken connection gets the decision again. A vote that has no ballot is
    /// answered with a skip.
    pub(super) fn voted(
        &mut self,
        id: Option<BallotId>,
        key: &Key,
        voter: Voter,
        vote: Vote,
        actions: &mut Vec<Action>,
    ) {
        let Some(ballot) = id.and_then(|id| self.0.get_mut(&id)) else {
            let reason = "its coordinator was lost, and the next has not set the same optimizer";
            return actions.push(voter.tell(Decision::Skip(Outcome::Skipped(reason.into()))));
        };
        ballot.waiting.push(voter);
        ballot
            .reports
            .insert((key.clone(), voter.bucket.index), (voter.bucket.key, Report::Voted(vote)));
        ballot.conclude(actions);
    }

    /// Records the outcome of a bucket that has ended the round.
    pub(super) fn ended(
        &mut self,
        id: BallotId,
        key: &Key,
        bucket: BucketId,
        outcome: &Outcome,
        actions: &mut Vec<Action>,
    ) {
        let Some(ballot) = self.0.get_mut(&id) else { return };
        // Rows that a full table has left out have no bearing on the other buckets.
        let outcome = match *outcome {
            Outcome::Full { commit, .. } => commit.map_or(Outcome::Done, Outcome::Committed),
            ref other => other.clone(),
        };
        ballot.reports.insert((key.clone(), bucket.index), (bucket.key, Report::Ended(outcome)));
        ballot.conclude(actions);
        ballot.ended += 1;
        if ballot.ended == ballot.buckets {
            self.0.remove(&id);
        }
    }
}

impl Voter {
    fn tell(self, decision: Decision) -> Action {
        Action::Send(
            self.shard,
            Request::Decision { bucket: self.bucket, round: self.round, decision },
        )
    }
}

impl Ballot {
    /// Sends the decision to the waiting buckets, once every bucket has reported.
    fn conclude(&mut self, actions: &mut Vec<Action>) {
        if self.reports.len() < self.buckets || self.waiting.is_empty() {
            return;
        }
        let decisions = self.decisions.take().unwrap_or_else(|| self.decide());
        actions.extend(
            self.waiting
                .drain(..)
                .filter_map(|voter| Some(voter.tell(decisions.get(&voter.bucket.key)?.clone()))),
        );
        self.decisions = Some(decisions);
    }

    /// Computes each key's decision: a commit with the largest bound among the key's buckets, or a
    /// skip with the cause that one of them has reported.
    fn decide(&self) -> BTreeMap<KeyId, Decision> {
        // Every key starts with this decision. A key that is skipped only because of another key in
        // its group keeps it, and so names no cause.
        let initial = match self.scale() {
            Some(scale) => Decision::Commit(Commit { scale, bound: 0.0 }),
            None => Decision::Skip(Outcome::NotFinite { worker: None }),
        };
        let mut decisions = BTreeMap::new();
        for (key, report) in self.reports.values() {
            match (decisions.entry(*key).or_insert_with(|| initial.clone()), report) {
                (
                    Decision::Commit(commit),
                    Report::Voted(Vote { bound, .. })
                    | Report::Ended(Outcome::Committed(Commit { bound, .. })),
                ) => commit.bound = commit.bound.max(*bound),
                (
                    Decision::Skip(cause),
                    Report::Ended(
                        outcome @ (Outcome::NotFinite { worker: Some(_) }
                        | Outcome::Skipped(_)
                        | Outcome::Rejected(_)),
                    ),
                ) => *cause = outcome.clone(),
                _ => {}
            }
        }
        decisions
    }

    /// Returns the factor of norm clipping, or `None` if the round is to be skipped.
    fn scale(&self) -> Option<f64> {
        let mut squared_norm = 0.0;
        let mut has_refusal = false;
        for (_, report) in self.reports.values() {
            match report {
                Report::Voted(vote) => {
                    for part in &vote.squared_norms {
                        squared_norm += part;
                    }
                }
                // An earlier coordinator has given its decision.
                Report::Ended(Outcome::Committed(commit)) => return Some(commit.scale),
                // This bucket could tell by itself that the round is safe for the whole key.
                Report::Ended(Outcome::Done | Outcome::OutOfRange)
                    if self.settings.clip_norm.is_none() =>
                {
                    return Some(1.0);
                }
                Report::Ended(_) => has_refusal = true,
            }
        }
        if has_refusal { None } else { self.settings.norm_scale(squared_norm) }
    }
}
