//! A worker's side of the protocol in `step.proto`, for one series.
//!
//! The worker sends its contributions and then its intent, merges the shards' votes into a
//! decision, and sends that to all shards. If the decision is to retry, the worker sends the whole
//! step again in the next attempt.

mod parts;
mod reads;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use gradmill_proto::data::{Request, Update, When};
use gradmill_proto::step::{
    Contribution, Intent, Seniority, SeriesId, StepReply, StepRequest, Tally,
};

use self::parts::OwnParts;
use self::reads::Reading;
use super::{Action, CallId, Item, StepOutput};

/// Work that a series hands to the rest of the client.
#[derive(Debug)]
pub(super) enum FollowUp {
    /// Queue these pulls as a part of the call.
    Pull(CallId, Vec<(Item, When)>),
    /// The series has done its part of the call.
    Finish(CallId, StepOutput),
}

/// Collects the actions and follow-ups that a series produces.
pub(super) struct Effects<'a> {
    pub(super) actions: &'a mut Vec<Action>,
    pub(super) follow_ups: &'a mut Vec<FollowUp>,
    /// The last ticket that has been given to a read, in any series.
    pub(super) ticket: &'a mut u64,
}

/// This worker's state in one series.
///
/// Invariants:
/// - Every shard has ended the attempts before the current one.
/// - The worker keeps its contributions until the step is over, and sends them again in each
///   attempt.
/// - Once the worker has sent its intent, it sends no other contribution in that attempt.
#[derive(Debug)]
pub(super) struct Series {
    id: SeriesId,
    /// This worker's seniority. The least seniority leads.
    own: Seniority,
    /// The seniority of the latest known leader. This worker sends the contributions that only a
    /// leader need send if it is at least that senior.
    leader: Seniority,
    /// The number of the current attempt, counted over all steps of the series.
    attempt: u64,
    /// How many steps the series has had, as far as this worker knows.
    steps: u64,
    /// How many steps this worker's script has ended.
    turn: u64,
    /// This worker's contributions to the open step, by shard.
    contributions: Vec<Vec<Contribution>>,
    /// The parts that this worker has finished, if the step has parts.
    parts: Option<OwnParts>,
    is_sealed: bool,
    ending: Option<Ending>,
    reading: Option<Reading>,
    /// A `Find` call in progress, with the number of attempts that it has yet to see to their end.
    finding: Option<(CallId, u32)>,
    /// Whether the step has had one attempt only, on streams that have not broken.
    is_undisturbed: bool,
    closing: Closing,
}

/// An `End` call in progress.
#[derive(Debug)]
struct Ending {
    call: CallId,
    intent: Intent,
    pulls: Vec<Item>,
}

/// How far the end of the current attempt has come.
#[derive(Debug, Default)]
struct Closing {
    /// Whether this worker has asked the shards to vote at once, or has found them at a later
    /// attempt. It then has no part in the attempt.
    is_forced: bool,
    /// Whether this worker has sent its intent.
    has_intent: bool,
    /// The votes so far, by shard.
    votes: BTreeMap<u32, Arc<Tally>>,
    decision: Option<Arc<Tally>>,
    /// The shards that have yet to carry out the decision.
    unfinished: BTreeSet<u32>,
}

impl Series {
    pub(super) fn new(id: SeriesId, own: Seniority, num_shards: u32) -> Self {
        Self {
            id,
            own,
            leader: if id.owner.is_some() { own } else { Seniority::default() },
            attempt: 0,
            steps: 0,
            turn: 0,
            contributions: vec![Vec::new(); num_shards as usize],
            parts: None,
            is_sealed: false,
            ending: None,
            reading: None,
            finding: None,
            is_undisturbed: true,
            closing: Closing::default(),
        }
    }

    /// Records how many steps the script has ended. Call this before starting each `StepCall`.
    pub(super) fn set_turn(&mut self, turn: u64) {
        self.turn = turn;
    }

    /// Keeps a contribution for `shard`, and sends it at once if it belongs in this attempt.
    pub(super) fn contribute(
        &mut self,
        shard: u32,
        mut contribution: Contribution,
        effects: &mut Effects<'_>,
    ) {
        let is_sent = self.should_send(&contribution);
        // Only contributions that are sent use up a sequence number. Searching from the end is
        // quick, as few are withheld.
        let previous =
            self.contributions[shard as usize].iter().rfind(|earlier| self.should_send(earlier));
        contribution.sequence = previous.map_or(0, |earlier| earlier.sequence + 1);
        if is_sent && self.may_send() {
            self.send(shard, StepRequest::Contribute(Box::new(contribution.clone())), effects);
        }
        self.contributions[shard as usize].push(contribution);
    }

    pub(super) fn seal(&mut self, effects: &mut Effects<'_>) {
        self.is_sealed = true;
        for shard in self.shards() {
            self.send_seal(shard, effects);
        }
    }

    pub(super) fn preview(
        &mut self,
        call: CallId,
        items: Vec<(Item, Update)>,
        effects: &mut Effects<'_>,
    ) {
        let when = |assumed| if self.is_repeat() { When::Now } else { self.after(Some(assumed)) };
        effects.follow_ups.push(FollowUp::Pull(
            call,
            items.into_iter().map(|(item, assumed)| (item, when(assumed))).collect(),
        ));
    }

    /// Starts to end the step. If the attempt is already closing, the intent waits for the next
    /// one.
    pub(super) fn end(
        &mut self,
        call: CallId,
        intent: Intent,
        pulls: Vec<Item>,
        effects: &mut Effects<'_>,
    ) {
        let has_withheld =
            self.contributions.iter().flatten().any(|contribution| !self.should_send(contribution));
        let intent =
            Intent { since: self.own.since.saturating_add(intent.since), has_withheld, ..intent };
        self.ending = Some(Ending { call, intent, pulls });
        if self.is_repeat() {
            self.finish_step(None, effects);
        } else if self.may_send() {
            self.send_intent(effects);
        }
    }

    /// Takes back this worker's contributions, and forces the attempt to end if the shards may have
    /// any. Does nothing once the step is being ended.
    pub(super) fn retract(&mut self, effects: &mut Effects<'_>) {
        let has_sent = self.is_sealed
            || self.parts.is_some()
            || self.contributions.iter().any(|sent| !sent.is_empty());
        if self.ending.is_none() {
            if let Some(call) = self.parts.as_ref().and_then(|parts| parts.waiting) {
                effects.follow_ups.push(FollowUp::Finish(call, StepOutput::default()));
            }
            self.forget_step();
            if has_sent && self.may_send() {
                self.force(effects);
            }
        }
    }

    /// Forces two attempts to their end, to learn how far the series has come. The first may be one
    /// that is long over, which only tells this worker the current attempt. The second is then up
    /// to date.
    pub(super) fn find(&mut self, call: CallId, effects: &mut Effects<'_>) {
        self.finding = Some((call, 2));
        if !self.is_closing() {
            self.force(effects);
        }
    }

    /// Sends `shard` all that it may have missed.
    pub(super) fn connected(&mut self, shard: u32, effects: &mut Effects<'_>) {
        self.is_undisturbed &= self.contributions.iter().all(Vec::is_empty)
            && !self.is_sealed
            && self.ending.is_none();
        match &self.closing {
            Closing { decision: Some(decision), .. } => {
                self.send(shard, StepRequest::Decide(decision.clone()), effects)
            }
            Closing { is_forced: true, .. } => self.send(shard, StepRequest::Resolve, effects),
            _ => {
                self.send_contributions(shard, effects);
                self.send_parts(shard, effects);
                self.send_seal(shard, effects);
                self.pass_on_quorum(shard, effects);
            }
        }
        self.send_read(shard, effects);
    }

    /// Handles a shard's reply about `attempt`.
    pub(super) fn reply(
        &mut self,
        shard: u32,
        attempt: u64,
        reply: StepReply,
        effects: &mut Effects<'_>,
    ) {
        match reply {
            StepReply::Piece(piece) => self.answered(shard, piece.ticket, effects, |answer| {
                answer.pieces.insert(piece.bucket, *piece);
            }),
            StepReply::Listing { ticket, pieces, touched } => {
                self.answered(shard, ticket, effects, |answer| {
                    answer.listing = Some((pieces, touched))
                })
            }
            _ if attempt < self.attempt => {}
            StepReply::HasParts(count) => {
                if attempt == self.attempt
                    && let Some(parts) = &mut self.parts
                {
                    parts.confirm(shard, count);
                }
                self.settle_parts(effects);
            }
            StepReply::Voted(vote) => self.voted(shard, attempt, vote, effects),
            StepReply::Ended { decision, steps, mark } => {
                self.jump_to(attempt);
                self.decide(decision, effects);
                if self.closing.unfinished.remove(&shard) && self.closing.unfinished.is_empty() {
                    self.conclude(steps, mark, effects);
                }
            }
        }
    }

    /// Returns each waiting call of this series with each shard that it waits for.
    pub(super) fn awaited(&self) -> impl Iterator<Item = (CallId, u32)> {
        let Closing { votes, decision, unfinished, .. } = &self.closing;
        let is_awaited = move |shard: &u32| {
            if decision.is_some() { unfinished.contains(shard) } else { !votes.contains_key(shard) }
        };
        let closing_call =
            self.ending.as_ref().map(|ending| ending.call).or(self.finding.map(|(call, _)| call));
        let reads = self.reading.iter().flat_map(Reading::awaited);
        let parts = self.parts.iter().flat_map(OwnParts::awaited);
        closing_call
            .into_iter()
            .flat_map(move |call| self.shards().filter(is_awaited).map(move |shard| (call, shard)))
            .chain(reads)
            .chain(parts)
    }

    /// Records a shard's vote. Decides once all shards have voted, or at once on a vote to retry.
    fn voted(&mut self, shard: u32, attempt: u64, vote: Arc<Tally>, effects: &mut Effects<'_>) {
        let was_asked = self.closing.has_intent || self.closing.is_forced;
        // A series with an owner has only one worker, so this vote may be on a step of a
        // predecessor that is gone. Nobody else would bring that step to its end.
        if self.id.owner.is_some() && (attempt > self.attempt || !was_asked) {
            self.jump_to(attempt);
            self.force(effects);
        }
        if attempt != self.attempt || self.closing.votes.insert(shard, vote.clone()).is_some() {
            return;
        }
        if vote.proposal.is_none() {
            return self.decide(vote, effects);
        }
        self.resolve_for_read(effects);
        if shard == 0 {
            for other in self.shards() {
                self.pass_on_quorum(other, effects);
            }
        }
        if self.closing.votes.len() == self.contributions.len() {
            let mut votes = self.closing.votes.values();
            let mut decision = votes.next().map(|first| Tally::clone(first)).unwrap_or_default();
            for vote in votes {
                decision.merge(vote);
            }
            self.decide(Arc::new(decision), effects);
        }
    }

    /// Forces the attempt to end if a read or a wait for parts would otherwise hang. A shard that
    /// has voted without this worker, as it may without a newcomer, answers none of the worker's
    /// reads.
    fn resolve_for_read(&mut self, effects: &mut Effects<'_>) {
        let is_reading = self.reading.as_ref().is_some_and(|reading| reading.read.is_current)
            || self.parts.as_ref().is_some_and(|parts| parts.waiting.is_some());
        if is_reading
            && !self.closing.votes.is_empty()
            && !self.closing.has_intent
            && !self.is_closing()
        {
            self.force(effects);
        }
    }

    /// Moves on to `attempt` if the shards are ahead of this worker, which then has no part in it.
    fn jump_to(&mut self, attempt: u64) {
        if attempt > self.attempt {
            self.attempt = attempt;
            self.closing = Closing { is_forced: true, ..Closing::default() };
        }
    }

    /// Asks all shards to vote at once. A shard that is not ready votes for a retry.
    fn force(&mut self, effects: &mut Effects<'_>) {
        self.closing.is_forced = true;
        for shard in self.shards() {
            self.send(shard, StepRequest::Resolve, effects);
        }
    }

    /// Sends `decision` to all shards, unless this attempt already has one.
    fn decide(&mut self, decision: Arc<Tally>, effects: &mut Effects<'_>) {
        if self.closing.decision.is_none() {
            for shard in self.shards() {
                self.send(shard, StepRequest::Decide(decision.clone()), effects);
            }
            self.closing.decision = Some(decision);
            self.closing.unfinished = self.shards().collect();
        }
    }

    /// Moves on once every shard has ended the attempt, by finishing the step or by retrying it.
    /// `steps` is how many steps the series has had by then.
    fn conclude(&mut self, steps: u64, mark: u64, effects: &mut Effects<'_>) {
        let Closing { is_forced, has_intent, decision, .. } = std::mem::take(&mut self.closing);
        let decision = decision.unwrap_or_default();
        self.attempt += 1;
        self.steps = steps;
        if self.id.owner.is_none()
            && let Some(leader) = decision.leader
        {
            self.leader = leader;
        }
        let has_counted = has_intent
            && !is_forced
            && decision.proposal.is_some()
            && !decision.absent.contains(&self.own.rank);
        self.is_undisturbed &= has_counted;
        if has_counted || (self.is_repeat() && self.ending.is_some()) {
            return self.finish_step(has_counted.then_some(decision), effects);
        }
        match self.finding.take() {
            Some((call, 1)) => effects
                .follow_ups
                .push(FollowUp::Finish(call, StepOutput { steps, mark, ..StepOutput::default() })),
            Some((call, attempts)) => {
                self.finding = Some((call, attempts - 1));
                return self.force(effects);
            }
            None => {}
        }
        self.start_again(effects);
    }

    /// Sends the whole step again in a new attempt. The leader may have changed, so contributions
    /// that were withheld may be sent this time.
    fn start_again(&mut self, effects: &mut Effects<'_>) {
        let kept = Vec::from_iter(self.contributions.iter_mut().map(std::mem::take));
        for (shard, contributions) in (0..).zip(kept) {
            for contribution in contributions {
                self.contribute(shard, contribution, effects);
            }
        }
        if let Some(parts) = &mut self.parts {
            parts.forget_confirmations();
        }
        for shard in self.shards() {
            self.send_parts(shard, effects);
        }
        self.settle_parts(effects);
        match self.ending.take() {
            Some(Ending { call, intent, pulls }) => self.end(call, intent, pulls, effects),
            None => {
                for shard in self.shards() {
                    self.send_seal(shard, effects);
                }
            }
        }
        if self.reading.as_ref().is_some_and(|reading| reading.read.is_current) {
            for shard in self.shards() {
                self.send_read(shard, effects);
            }
        }
    }

    /// Finishes the `End` call. With no `decision`, the step was over without this worker, which
    /// then only pulls the current weights.
    fn finish_step(&mut self, decision: Option<Arc<Tally>>, effects: &mut Effects<'_>) {
        let Some(Ending { call, pulls, .. }) = self.ending.take() else { return };
        let holds = |decision: &Arc<Tally>| {
            let mut updates = decision.proposal.iter().flat_map(|proposal| &proposal.updates);
            decision.previews_hold && updates.all(|update| decision.clipping_of(update) == 1.0)
        };
        let previews_hold = self.is_undisturbed && decision.as_ref().is_some_and(holds);
        if decision.is_none() {
            effects.follow_ups.push(FollowUp::Pull(
                call,
                pulls.into_iter().map(|item| (item, When::Now)).collect(),
            ));
        }
        effects.follow_ups.push(FollowUp::Finish(
            call,
            StepOutput {
                is_undisturbed: self.is_undisturbed && decision.is_some(),
                decision,
                previews_hold,
                ..StepOutput::default()
            },
        ));
        self.forget_step();
        self.is_undisturbed = true;
    }

    fn forget_step(&mut self) {
        for kept in &mut self.contributions {
            kept.clear();
        }
        self.parts = None;
        self.is_sealed = false;
    }

    /// Whether the script is in a step that the job has already ended, as that of a replacement or
    /// a straggler may be.
    fn is_repeat(&self) -> bool {
        self.turn < self.steps
    }

    /// Whether the current attempt has been forced or decided.
    fn is_closing(&self) -> bool {
        self.closing.is_forced || self.closing.decision.is_some()
    }

    /// Whether this worker may still send anything into the current attempt. If not, what it has is
    /// kept for the next attempt.
    fn may_send(&self) -> bool {
        !self.is_closing() && !self.is_repeat()
    }

    /// Whether `contribution` is sent in this attempt, rather than withheld because only the
    /// leader's counts. In a step with parts nothing is withheld, as the loss of the leader must
    /// not cause a retry.
    fn should_send(&self, contribution: &Contribution) -> bool {
        !contribution.content.is_leaders() || self.own <= self.leader || self.parts.is_some()
    }

    fn shards(&self) -> Range<u32> {
        0..self.contributions.len() as u32
    }

    /// Returns the condition for a pull that is answered after this attempt or, given an `assumed`
    /// update, with a preview.
    fn after(&self, assumed: Option<Update>) -> When {
        When::After { series: self.id, attempt: self.attempt, assumed }
    }

    fn send(&self, shard: u32, request: StepRequest, effects: &mut Effects<'_>) {
        effects.actions.push(Action::Send(
            shard,
            Request::Step { series: self.id, attempt: self.attempt, request },
        ));
    }

    fn send_contributions(&self, shard: u32, effects: &mut Effects<'_>) {
        for contribution in &self.contributions[shard as usize] {
            if self.should_send(contribution) && self.may_send() {
                self.send(shard, StepRequest::Contribute(Box::new(contribution.clone())), effects);
            }
        }
    }

    /// Sends the seal if the step is sealed or being ended. In the second case it carries the
    /// intent.
    fn send_seal(&self, shard: u32, effects: &mut Effects<'_>) {
        let intent = self.ending.as_ref().map(|ending| ending.intent.clone());
        if self.may_send() && (self.is_sealed || intent.is_some()) {
            let last =
                self.contributions[shard as usize].iter().rfind(|kept| self.should_send(kept));
            self.send(
                shard,
                StepRequest::Seal {
                    sent: last.map_or(0, |last| last.sequence + 1),
                    intent,
                    parts: self.parts_on(shard),
                },
                effects,
            );
        }
    }

    /// Sends the intent to all shards. The pulls go along, so that each bucket can answer as soon
    /// as it has its new weights.
    fn send_intent(&mut self, effects: &mut Effects<'_>) {
        self.closing.has_intent = true;
        for shard in self.shards() {
            self.send_seal(shard, effects);
        }
        if let Some(Ending { call, pulls, .. }) = &self.ending {
            effects.follow_ups.push(FollowUp::Pull(
                *call,
                pulls.iter().map(|item| (item.clone(), self.after(None))).collect(),
            ));
        }
    }

    /// Under a quorum, tells `shard` which workers shard 0 has left out, once shard 0 has voted.
    fn pass_on_quorum(&self, shard: u32, effects: &mut Effects<'_>) {
        let has_quorum = self.ending.as_ref().is_some_and(|ending| ending.intent.quorum.is_some());
        if has_quorum
            && shard != 0
            && let Some(first) = self.closing.votes.get(&0)
        {
            self.send(shard, StepRequest::GoWithout(first.absent.clone()), effects);
        }
    }
}
