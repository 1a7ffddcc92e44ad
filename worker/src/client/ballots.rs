//! The decisions that this worker gives as the coordinator of a round.
//!
//! The buckets of a key, or of a `clip_norm` group, lie on many servers. Those talk only to their backups,
//! and rounds must go on without the scheduler. So a bucket that cannot decide a round alone prepares it,
//! and sends its vote to the round's lowest rank. Once that worker has a vote or an outcome from every
//! bucket, it sends the same decision to all that wait.
//!
//! Every worker keeps these records, as any may become the lowest when another is lost in mid-decision.

use std::collections::BTreeMap;
use std::sync::Arc;

use gradmill_common::key::Key;
use gradmill_common::optim::Settings;
use gradmill_proto::data::{BucketId, Commit, Decision, KeyId, Outcome, Request, Vote};

use super::Action;

/// Names the rounds that get one decision.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum BallotId {
    /// A key's round of this number.
    Key(KeyId, u64),
    /// See [`GroupRound::id`](super::GroupRound).
    Group(u64),
}

/// A bucket that waits for the decision on its round of this number.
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
    buckets: usize,
    ended: usize,
    /// In the order of keys and buckets, which depends neither on placement nor on the order of `init`.
    heard: BTreeMap<(Key, u32), (KeyId, Heard)>,
    waiting: Vec<Voter>,
    /// Once there are decisions: that of each key.
    decisions: Option<BTreeMap<KeyId, Decision>>,
}

#[derive(Debug)]
enum Heard {
    Voted(Vote),
    Ended(Outcome),
}

impl Ballots {
    /// Makes sure that there is a ballot of so many `buckets` in all.
    pub(super) fn open(&mut self, id: BallotId, buckets: usize, settings: &Arc<Settings>) {
        self.0.entry(id).or_insert_with(|| Ballot {
            settings: settings.clone(),
            buckets,
            ended: 0,
            heard: BTreeMap::new(),
            waiting: Vec::new(),
            decisions: None,
        });
    }

    /// A bucket that votes again, after a broken connection, gets the decision again.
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
            .heard
            .insert((key.clone(), voter.bucket.index), (voter.bucket.key, Heard::Voted(vote)));
        ballot.conclude(actions);
    }

    pub(super) fn ended(
        &mut self,
        id: BallotId,
        key: &Key,
        bucket: BucketId,
        outcome: &Outcome,
        actions: &mut Vec<Action>,
    ) {
        let Some(ballot) = self.0.get_mut(&id) else { return };
        // Rows that were left out have no bearing on the other buckets.
        let outcome = match *outcome {
            Outcome::Full { commit, .. } => commit.map_or(Outcome::Done, Outcome::Committed),
            ref other => other.clone(),
        };
        ballot.heard.insert((key.clone(), bucket.index), (bucket.key, Heard::Ended(outcome)));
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
    fn conclude(&mut self, actions: &mut Vec<Action>) {
        if self.heard.len() < self.buckets || self.waiting.is_empty() {
            return;
        }
        let decisions = self.decisions.take().unwrap_or_else(|| self.count());
        actions.extend(
            self.waiting
                .drain(..)
                .filter_map(|voter| Some(voter.tell(decisions.get(&voter.bucket.key)?.clone()))),
        );
        self.decisions = Some(decisions);
    }

    fn count(&self) -> BTreeMap<KeyId, Decision> {
        // A key that is skipped only for the sake of its group cannot name the cause.
        let blank = match self.scale() {
            Some(scale) => Decision::Commit(Commit { scale, bound: 0.0 }),
            None => Decision::Skip(Outcome::NotFinite { worker: None }),
        };
        let mut decisions = BTreeMap::new();
        for (key, heard) in self.heard.values() {
            match (decisions.entry(*key).or_insert_with(|| blank.clone()), heard) {
                (
                    Decision::Commit(commit),
                    Heard::Voted(Vote { bound, .. })
                    | Heard::Ended(Outcome::Committed(Commit { bound, .. })),
                ) => commit.bound = commit.bound.max(*bound),
                (
                    Decision::Skip(cause),
                    Heard::Ended(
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

    /// The factor of norm clipping, or `None` if the round is to be skipped.
    fn scale(&self) -> Option<f64> {
        let (mut squared_norm, mut has_refusal) = (0.0, false);
        for (_, heard) in self.heard.values() {
            match heard {
                Heard::Voted(vote) => {
                    vote.squared_norms.iter().for_each(|part| squared_norm += part)
                }
                // An earlier coordinator has given its decision.
                Heard::Ended(Outcome::Committed(commit)) => return Some(commit.scale),
                // This bucket could tell by itself that the round is safe for the whole key.
                Heard::Ended(Outcome::Done | Outcome::OutOfRange)
                    if self.settings.clip_norm.is_none() =>
                {
                    return Some(1.0);
                }
                Heard::Ended(_) => has_refusal = true,
            }
        }
        self.settings.norm_scale(squared_norm).filter(|_| !has_refusal)
    }
}
