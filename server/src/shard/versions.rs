//! A shard's side of the protocol in `version.proto`. It finds the shard's cut, opens and settles
//! holds, and dispatches the requests of saves.

use bytes::Bytes;
use gradmill_proto::data::{BucketId, KeyId, Peer, Reply};
use gradmill_proto::step::SeriesId;
use gradmill_proto::version::{Cut, RequestKind, VersionReply, VersionRequest};

use super::Shard;
use super::phase::Phase;
use crate::bucket::Bucket;
use crate::events::Action;
use crate::save_task::{Milestone, SaveTask};
use crate::versions::{Holds, Requester};

/// A shard's state for versions, except for the holds. Those are in the buckets' context, because
/// buckets need them too.
#[derive(Debug, Default)]
pub(super) struct Versions {
    /// The requests that are answered once the shard has reached the cut of their hold.
    catching_up: Vec<CatchingUp>,
    /// While a checkpoint is being installed: the requests that wait until that is done.
    paused: Option<Vec<(Peer, VersionRequest)>>,
    /// The step of the checkpoint that was last loaded, until training goes on.
    pub(super) loaded_step: Option<u64>,
}

/// A reader's request that waits until the shard has reached the cut of its hold.
#[derive(Debug)]
struct CatchingUp {
    peer: Peer,
    ticket: u64,
    hold: u64,
    /// The buckets that may not have committed all rounds of the cut yet.
    lagging: Vec<BucketId>,
}

impl Shard {
    pub(super) fn version_request(&mut self, peer: Peer, request: VersionRequest) {
        let ticket = request.ticket;
        let id = request.id;
        let must_wait = matches!(request.kind, Some(RequestKind::Hold(_) | RequestKind::Peek(_)));
        if let Some(paused) = self.versions.paused.as_mut().filter(|_| must_wait) {
            return paused.push((peer, request));
        }
        let mut cut = None;
        match (request.kind, peer) {
            (Some(RequestKind::Hold(mut hold)), Peer::Reader(_)) => {
                hold.keys.sort_unstable();
                let cut = self.own_cut(&hold.keys);
                self.context.holds.begin(id, peer, hold.keys, cut);
                return self.answer_at_cut(peer, ticket, id);
            }
            (Some(RequestKind::Settle(cut)), Peer::Reader(_)) => {
                self.context.holds.settle(id, &cut);
                return self.answer_at_cut(peer, ticket, id);
            }
            (Some(RequestKind::Release(_)), Peer::Reader(_)) => self.context.holds.release(id),
            (Some(RequestKind::Peek(_)), Peer::Reader(_)) => {
                let Cut { most_steps, most_rounds, .. } = self.own_cut(&[]);
                cut = Some(Cut { most_steps, most_rounds, ..Cut::default() });
            }
            (Some(RequestKind::Pause(_)), Peer::Worker(_)) => {
                self.versions.paused.get_or_insert_default();
                self.context.holds.end_all("the job has loaded a checkpoint");
            }
            (Some(RequestKind::Resume(step)), Peer::Worker(_)) => {
                self.versions.loaded_step = Some(step);
                for (peer, request) in self.versions.paused.take().unwrap_or_default() {
                    self.version_request(peer, request);
                }
            }
            (Some(kind), Peer::Worker(rank)) => {
                return self.save_request(Requester { rank, ticket, draft: id }, kind);
            }
            _ => return self.answer_version(peer, ticket, Err("a reader can only read".into())),
        }
        self.answer_version(peer, ticket, Ok(cut));
    }

    fn save_request(&mut self, requester: Requester, kind: RequestKind) {
        let saves = &mut self.saves;
        let actions = &mut self.context.actions;
        match kind {
            RequestKind::Begin(begin) => saves.begin(requester, begin, actions),
            RequestKind::Capture(plan) => {
                let buckets = || self.buckets.iter().filter_map(Bucket::to_saved_bucket).collect();
                saves.capture(requester, || SaveTask::Write { plan, buckets: buckets() }, actions)
            }
            RequestKind::Note(note) => saves.note(requester, note, actions),
            RequestKind::AwaitWritten(_) => saves.answer_at(Milestone::Written, requester, actions),
            RequestKind::Commit(commit) => saves.commit(requester, commit, actions),
            RequestKind::Abandon(_) => saves.abandon(requester, actions),
            // Only readers send the others.
            _ => {}
        }
    }

    /// Drops the holds and waiting requests of a reader whose stream has ended.
    pub(super) fn release_holds_of(&mut self, peer: Peer) {
        self.context.holds.release_all_of(peer);
        self.versions.catching_up.retain(|each| each.peer != peer);
        if let Some(paused) = &mut self.versions.paused {
            paused.retain(|(other, _)| *other != peer);
        }
    }

    /// Ends holds while the server is over its memory limit, and answers the requests whose cut has
    /// been reached. It is called after each event.
    pub(super) fn advance_versions(&mut self) {
        if self.phase != Phase::Serving {
            self.context.holds = Holds::default();
            self.versions = Versions::default();
        }
        if self.context.holds.is_empty() && self.versions.catching_up.is_empty() {
            return;
        }
        while self.resources.budget.is_overdrawn() {
            let reason = format!(
                "{} has no room for it under its GRADMILL_MEMORY_LIMIT, as too much has changed since",
                self.node()
            );
            if !self.context.holds.free_memory(&reason) {
                break;
            }
        }
        for mut each in std::mem::take(&mut self.versions.catching_up) {
            match self.context.holds.get(each.hold) {
                Ok(hold) if !self.has_reached(&hold.cut, &mut each.lagging) => {
                    self.versions.catching_up.push(each)
                }
                hold => {
                    let cut = hold.map(|hold| Some(hold.cut.clone()));
                    self.answer_version(each.peer, each.ticket, cut)
                }
            }
        }
    }

    /// Returns how far the shard has come with these keys, or with all keys if there are none. A
    /// change that has begun counts as made, because a table makes it in place.
    fn own_cut(&self, keys: &[KeyId]) -> Cut {
        let mut cut = Cut::default();
        for (id, series) in &self.series {
            let (attempts, steps) = series.progress_for_cut();
            if id.owner.is_none() {
                cut.attempts.insert(id.clock, attempts);
            }
            cut.most_steps = cut.most_steps.max(steps);
        }
        let mut count = |bucket: &Bucket| {
            if let Some(rounds) = bucket.rounds_for_cut() {
                let most = cut.rounds.entry(bucket.id().key).or_default();
                *most = rounds.max(*most);
            }
            cut.most_rounds = cut.most_rounds.max(bucket.rounds_for_users());
        };
        if keys.is_empty() {
            for bucket in self.buckets.iter() {
                count(bucket);
            }
        } else {
            for bucket in keys.iter().flat_map(|&key| self.buckets.starting_at(key)) {
                count(bucket);
            }
        }
        if let Some(step) = self.versions.loaded_step {
            cut.most_steps = 0;
            cut.most_rounds = step;
        }
        cut
    }

    /// Queues a request to be answered once the shard has reached the cut of `hold`.
    fn answer_at_cut(&mut self, peer: Peer, ticket: u64, hold: u64) {
        let keys = self.context.holds.get(hold).into_iter().flat_map(|hold| hold.cut.rounds.keys());
        let buckets = keys.flat_map(|&key| self.buckets.starting_at(key));
        let lagging = buckets.map(Bucket::id).collect();
        self.versions.catching_up.push(CatchingUp { peer, ticket, hold, lagging });
    }

    /// Whether the shard has committed everything in `cut`. Buckets that are found to have done so
    /// are removed from `lagging`, so that they are not checked again.
    fn has_reached(&self, cut: &Cut, lagging: &mut Vec<BucketId>) -> bool {
        let has_rounds = |id: &mut BucketId| {
            let rounds = self.buckets.get(*id).map(Bucket::rounds);
            rounds.is_none_or(|rounds| Some(&rounds) >= cut.rounds.get(&id.key))
        };
        while lagging.pop_if(has_rounds).is_some() {}
        lagging.is_empty()
            && cut.attempts.iter().all(|(&clock, &attempts)| {
                let series = self.series.get(&SeriesId { clock, owner: None });
                series.map_or(0, |series| series.progress.attempt) >= attempts
            })
    }

    fn answer_version(&mut self, peer: Peer, ticket: u64, result: Result<Option<Cut>, String>) {
        let error = result.as_ref().err().cloned();
        let cut = result.ok().flatten();
        let reply = VersionReply { ticket, error, cut, plan: Bytes::new() };
        self.act(Action::Reply(peer, Reply::Version(Box::new(reply))));
    }
}
