//! A worker's side of the protocol in `step.proto`, for one series.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use gradmill_proto::data::{BucketId, KeyId, Request, Update, When};
use gradmill_proto::step::{
    Contribution, Intent, KeySet, Parts, Piece, Read, Seniority, SeriesId, StepReply, StepRequest,
    Subject, Tally,
};

use super::{Action, CallId, Item, StepOutput};

/// What a series wants of the rest of the client.
#[derive(Debug)]
pub(super) enum Need {
    /// Queue these pulls as a part of the call.
    Pull(CallId, Vec<(Item, When)>),
    /// The series has done its part of the call.
    Finish(CallId, StepOutput),
}

/// Where a series puts what it wants done.
pub(super) struct Effects<'a> {
    pub(super) actions: &'a mut Vec<Action>,
    pub(super) needs: &'a mut Vec<Need>,
    /// The latest that has been given to a read.
    pub(super) ticket: &'a mut u64,
}

/// Invariants:
/// - Every shard has ended the attempts before this one.
/// - It keeps its contributions until the step is over, and sends them again in each attempt.
/// - Once it has sent its intent, it sends no other contribution in that attempt.
#[derive(Debug)]
pub(super) struct Series {
    id: SeriesId,
    own: Seniority,
    /// The latest that is known. Only a worker that has served as long sends what only a leader need send.
    leader: Seniority,
    attempt: u64,
    /// How many steps the series has had, and how many of them this worker's script.
    steps: u64,
    turn: u64,
    /// By shard.
    contributions: Vec<Vec<Contribution>>,
    /// If the step has parts: those that this worker has finished.
    parts: Option<OwnParts>,
    is_sealed: bool,
    ending: Option<Ending>,
    reading: Option<Reading>,
    /// With the number of attempts that it has yet to see through.
    finding: Option<(CallId, u32)>,
    /// Whether the step has had one attempt only, on streams that have not broken.
    is_undisturbed: bool,
    closing: Closing,
}

#[derive(Debug)]
struct OwnParts {
    total: u32,
    finished: Vec<u32>,
    /// By shard, how many contributions those have, and whether it has them all in this attempt.
    shards: Vec<(u64, bool)>,
    waiting: Option<CallId>,
}

#[derive(Debug)]
struct Ending {
    call: CallId,
    intent: Intent,
    pulls: Vec<Item>,
}

#[derive(Debug)]
struct Reading {
    call: CallId,
    /// But for its ticket.
    read: Read,
    /// By shard.
    answers: Vec<Answer>,
}

#[derive(Debug, Clone, Default)]
struct Answer {
    ticket: u64,
    listing: Option<(u64, KeySet)>,
    pieces: BTreeMap<BucketId, Piece>,
}

/// How far the end of the open attempt has come.
#[derive(Debug, Default)]
struct Closing {
    /// This worker has asked the shards to vote at once, or has found them further on. It then has no part
    /// in the attempt.
    is_forced: bool,
    has_intent: bool,
    votes: BTreeMap<u32, Arc<Tally>>,
    decision: Option<Arc<Tally>>,
    /// The shards that have yet to carry that out.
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

    /// Call before each of the verbs below.
    pub(super) fn set_turn(&mut self, turn: u64) {
        self.turn = turn;
    }

    pub(super) fn contribute(
        &mut self,
        shard: u32,
        mut contribution: Contribution,
        effects: &mut Effects<'_>,
    ) {
        let counts = self.counts(&contribution);
        // Searching from the end is quick, as all but a few count.
        let before =
            self.contributions[shard as usize].iter().rfind(|earlier| self.counts(earlier));
        contribution.sequence = before.map_or(0, |earlier| earlier.sequence + 1);
        if counts && self.may_speak() {
            self.send(shard, StepRequest::Contribute(Box::new(contribution.clone())), effects);
        }
        self.contributions[shard as usize].push(contribution);
    }

    /// No contribution of another part has been made yet.
    pub(super) fn finish_parts(
        &mut self,
        waiting: Option<CallId>,
        total: u32,
        finished: Vec<u32>,
        effects: &mut Effects<'_>,
    ) {
        let shards = self.contributions.iter().map(|all| (all.len() as u64, false)).collect();
        let earlier = self.parts.replace(OwnParts { total, finished, shards, waiting });
        // Only a caller that was interrupted leaves one behind.
        if let Some(abandoned) = earlier.and_then(|parts| parts.waiting) {
            effects.needs.push(Need::Finish(abandoned, StepOutput::default()));
        }
        self.shards().for_each(|shard| self.send_parts(shard, effects));
        self.settle_parts(effects);
    }

    pub(super) fn seal(&mut self, effects: &mut Effects<'_>) {
        self.is_sealed = true;
        self.shards().for_each(|shard| self.send_seal(shard, effects));
    }

    pub(super) fn preview(
        &mut self,
        call: CallId,
        items: Vec<(Item, Update)>,
        effects: &mut Effects<'_>,
    ) {
        let when = |assumed| if self.is_repeat() { When::Now } else { self.after(Some(assumed)) };
        effects.needs.push(Need::Pull(
            call,
            items.into_iter().map(|(item, assumed)| (item, when(assumed))).collect(),
        ));
    }

    pub(super) fn read(
        &mut self,
        call: CallId,
        subject: Subject,
        keys: Vec<Range<KeyId>>,
        is_current: bool,
        effects: &mut Effects<'_>,
    ) {
        let (read, answers) = (
            Read { ticket: 0, subject, keys, is_current },
            vec![Answer::default(); self.contributions.len()],
        );
        // Only a caller that was interrupted leaves one behind.
        if let Some(abandoned) = self.reading.replace(Reading { call, read, answers }) {
            effects.needs.push(Need::Finish(abandoned.call, StepOutput::default()));
        }
        self.shards().for_each(|shard| self.send_read(shard, effects));
        self.resolve_for_read(effects);
    }

    pub(super) fn end(
        &mut self,
        call: CallId,
        intent: Intent,
        pulls: Vec<Item>,
        effects: &mut Effects<'_>,
    ) {
        let has_withheld = self.contributions.iter().flatten().any(|each| !self.counts(each));
        let intent =
            Intent { since: self.own.since.saturating_add(intent.since), has_withheld, ..intent };
        self.ending = Some(Ending { call, intent, pulls });
        match self.is_repeat() {
            true => self.finish_step(None, effects),
            false if self.may_speak() => self.send_intent(effects),
            false => {}
        }
    }

    pub(super) fn retract(&mut self, effects: &mut Effects<'_>) {
        let has_spoken = self.is_sealed
            || self.parts.is_some()
            || self.contributions.iter().any(|sent| !sent.is_empty());
        if self.ending.is_none() {
            if let Some(call) = self.parts.as_ref().and_then(|parts| parts.waiting) {
                effects.needs.push(Need::Finish(call, StepOutput::default()));
            }
            self.forget_step();
            if has_spoken && self.may_speak() {
                self.force(effects);
            }
        }
    }

    /// The first attempt that it sees through may be one that is long over, and the second then is not.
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
                if let Some(parts) = self.parts.as_mut().filter(|_| attempt == self.attempt) {
                    parts.shards[shard as usize].1 |= count as usize == parts.finished.len();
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

    /// The shards that one of its calls waits for.
    pub(super) fn awaited(&self) -> impl Iterator<Item = (CallId, u32)> {
        let Closing { votes, decision, unfinished, .. } = &self.closing;
        let is_awaited = move |shard: &u32| {
            decision.as_ref().map_or(!votes.contains_key(shard), |_| unfinished.contains(shard))
        };
        let closer =
            self.ending.as_ref().map(|ending| ending.call).or(self.finding.map(|(call, _)| call));
        let reads = self.reading.iter().flat_map(|Reading { call, answers, .. }| {
            (0..)
                .zip(answers)
                .filter(|(_, answer)| !answer.is_whole())
                .map(|(shard, _)| (*call, shard))
        });
        let parts = self.parts.iter().flat_map(|OwnParts { shards, waiting, .. }| {
            let lacking = (0..).zip(shards).filter(|(_, (_, has_all))| !has_all);
            lacking.filter_map(|(shard, _)| Some(((*waiting)?, shard)))
        });
        closer
            .into_iter()
            .flat_map(move |call| self.shards().filter(is_awaited).map(move |shard| (call, shard)))
            .chain(reads)
            .chain(parts)
    }

    fn voted(&mut self, shard: u32, attempt: u64, vote: Arc<Tally>, effects: &mut Effects<'_>) {
        let was_asked = self.closing.has_intent || self.closing.is_forced;
        // Nobody else would see through the step of a worker that is gone.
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
            self.shards().for_each(|other| self.pass_on_quorum(other, effects));
        }
        if self.closing.votes.len() == self.contributions.len() {
            let mut votes = self.closing.votes.values();
            let mut decision = votes.next().map(|first| Tally::clone(first)).unwrap_or_default();
            votes.for_each(|vote| decision.merge(vote));
            self.decide(Arc::new(decision), effects);
        }
    }

    /// A shard that has voted without this worker, as it may without a newcomer, answers none of its reads.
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

    fn jump_to(&mut self, attempt: u64) {
        if attempt > self.attempt {
            (self.attempt, self.closing) =
                (attempt, Closing { is_forced: true, ..Closing::default() });
        }
    }

    fn force(&mut self, effects: &mut Effects<'_>) {
        self.closing.is_forced = true;
        self.shards().for_each(|shard| self.send(shard, StepRequest::Resolve, effects));
    }

    fn decide(&mut self, decision: Arc<Tally>, effects: &mut Effects<'_>) {
        if self.closing.decision.is_none() {
            self.shards()
                .for_each(|shard| self.send(shard, StepRequest::Decide(decision.clone()), effects));
            (self.closing.decision, self.closing.unfinished) =
                (Some(decision), self.shards().collect());
        }
    }

    /// Every shard has ended the attempt, after which the series has had so many `steps`.
    fn conclude(&mut self, steps: u64, mark: u64, effects: &mut Effects<'_>) {
        let Closing { is_forced, has_intent, decision, .. } = std::mem::take(&mut self.closing);
        let decision = decision.unwrap_or_default();
        (self.attempt, self.steps) = (self.attempt + 1, steps);
        self.leader = decision.leader.filter(|_| self.id.owner.is_none()).unwrap_or(self.leader);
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
                .needs
                .push(Need::Finish(call, StepOutput { steps, mark, ..StepOutput::default() })),
            Some((call, attempts)) => {
                self.finding = Some((call, attempts - 1));
                return self.force(effects);
            }
            None => {}
        }
        self.start_again(effects);
    }

    /// Sends the whole step in a new attempt, in which it may take itself for the leader.
    fn start_again(&mut self, effects: &mut Effects<'_>) {
        let all = Vec::from_iter(self.contributions.iter_mut().map(std::mem::take));
        for (shard, contributions) in (0..).zip(all) {
            contributions.into_iter().for_each(|each| self.contribute(shard, each, effects));
        }
        self.parts.iter_mut().flat_map(|parts| &mut parts.shards).for_each(|each| each.1 = false);
        self.shards().for_each(|shard| self.send_parts(shard, effects));
        self.settle_parts(effects);
        match self.ending.take() {
            Some(Ending { call, intent, pulls }) => self.end(call, intent, pulls, effects),
            None => self.shards().for_each(|shard| self.send_seal(shard, effects)),
        }
        if self.reading.as_ref().is_some_and(|reading| reading.read.is_current) {
            self.shards().for_each(|shard| self.send_read(shard, effects));
        }
    }

    /// Without a `decision` the step was over without this worker, which then only needs the weights.
    fn finish_step(&mut self, decision: Option<Arc<Tally>>, effects: &mut Effects<'_>) {
        let Some(Ending { call, pulls, .. }) = self.ending.take() else { return };
        let holds = |decision: &Arc<Tally>| {
            let mut updates = decision.proposal.iter().flat_map(|proposal| &proposal.updates);
            decision.previews_hold && updates.all(|update| decision.clipping_of(update) == 1.0)
        };
        let previews_hold = self.is_undisturbed && decision.as_ref().is_some_and(holds);
        if decision.is_none() {
            effects
                .needs
                .push(Need::Pull(call, pulls.into_iter().map(|item| (item, When::Now)).collect()));
        }
        effects.needs.push(Need::Finish(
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
        self.contributions.iter_mut().for_each(Vec::clear);
        (self.parts, self.is_sealed) = (None, false);
    }

    /// Ends the wait for the shards to have this worker's parts, if it is over.
    fn settle_parts(&mut self, effects: &mut Effects<'_>) {
        let (is_repeat, may_speak) = (self.is_repeat(), self.may_speak());
        let Some(OwnParts { shards, waiting, .. }) = &mut self.parts else { return };
        let are_there = may_speak && shards.iter().all(|(_, has_all)| *has_all);
        if let Some(call) = waiting.take_if(|_| are_there || is_repeat) {
            let attempt = (!is_repeat).then_some(self.attempt);
            effects.needs.push(Need::Finish(call, StepOutput { attempt, ..StepOutput::default() }));
        }
    }

    fn answered(
        &mut self,
        shard: u32,
        ticket: u64,
        effects: &mut Effects<'_>,
        change: impl FnOnce(&mut Answer),
    ) {
        let answer = self.reading.as_mut().map(|reading| &mut reading.answers[shard as usize]);
        if let Some(answer) = answer.filter(|answer| answer.ticket == ticket) {
            change(answer);
        }
        let Some(Reading { call, read, answers }) =
            self.reading.take_if(|reading| reading.answers.iter().all(Answer::is_whole))
        else {
            return;
        };
        let (mut all, mut touched) = (Vec::new(), KeySet::default());
        for Answer { listing, pieces, .. } in answers {
            listing.iter().for_each(|(_, keys)| touched.merge(keys));
            all.extend(pieces.into_values());
        }
        let touched = (read.is_current && !self.is_repeat()).then_some(touched);
        effects
            .needs
            .push(Need::Finish(call, StepOutput { pieces: all, touched, ..StepOutput::default() }));
    }

    /// Whether the script is in a step that the job has behind it, as a replacement or a straggler may be.
    fn is_repeat(&self) -> bool {
        self.turn < self.steps
    }

    fn is_closing(&self) -> bool {
        self.closing.is_forced || self.closing.decision.is_some()
    }

    /// Otherwise, what it has to say waits for the next attempt.
    fn may_speak(&self) -> bool {
        !self.is_closing() && !self.is_repeat()
    }

    /// Whether it is sent in this attempt. With parts all is, as the leader's loss must not cause a retry.
    fn counts(&self, contribution: &Contribution) -> bool {
        !contribution.content.is_leaders() || self.own <= self.leader || self.parts.is_some()
    }

    fn shards(&self) -> Range<u32> {
        0..self.contributions.len() as u32
    }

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
        for contribution in self.contributions[shard as usize]
            .iter()
            .filter(|each| self.counts(each) && self.may_speak())
        {
            self.send(shard, StepRequest::Contribute(Box::new(contribution.clone())), effects);
        }
    }

    fn send_parts(&self, shard: u32, effects: &mut Effects<'_>) {
        if let Some(parts) = self.parts_on(shard).filter(|_| self.may_speak()) {
            self.send(shard, StepRequest::Parts(parts), effects);
        }
    }

    fn parts_on(&self, shard: u32) -> Option<Parts> {
        let OwnParts { total, finished, shards, .. } = self.parts.as_ref()?;
        Some(Parts { sent: shards[shard as usize].0, total: *total, finished: finished.clone() })
    }

    fn send_seal(&self, shard: u32, effects: &mut Effects<'_>) {
        let intent = self.ending.as_ref().map(|ending| ending.intent.clone());
        if self.may_speak() && (self.is_sealed || intent.is_some()) {
            let last = self.contributions[shard as usize].iter().rfind(|each| self.counts(each));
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

    /// The pulls go along, so that each bucket can answer as soon as it has its new weights.
    fn send_intent(&mut self, effects: &mut Effects<'_>) {
        self.closing.has_intent = true;
        self.shards().for_each(|shard| self.send_seal(shard, effects));
        if let Some(Ending { call, pulls, .. }) = &self.ending {
            effects.needs.push(Need::Pull(
                *call,
                pulls.iter().map(|item| (item.clone(), self.after(None))).collect(),
            ));
        }
    }

    fn pass_on_quorum(&self, shard: u32, effects: &mut Effects<'_>) {
        let has_quorum = self.ending.as_ref().is_some_and(|ending| ending.intent.quorum.is_some());
        if let Some(first) = self.closing.votes.get(&0).filter(|_| has_quorum && shard != 0) {
            self.send(shard, StepRequest::GoWithout(first.absent.clone()), effects);
        }
    }

    /// It starts the shard's answer afresh.
    fn send_read(&mut self, shard: u32, effects: &mut Effects<'_>) {
        let (is_repeat, is_closing) = (self.is_repeat(), self.is_closing());
        let Some(Reading { read, answers, .. }) = &mut self.reading else { return };
        *effects.ticket += 1;
        answers[shard as usize] = Answer { ticket: *effects.ticket, ..Answer::default() };
        let read = Read {
            ticket: *effects.ticket,
            is_current: read.is_current && !is_repeat,
            ..read.clone()
        };
        if !(read.is_current && is_closing) {
            self.send(shard, StepRequest::Read(read), effects);
        }
    }
}

impl Answer {
    fn is_whole(&self) -> bool {
        self.listing.as_ref().is_some_and(|(pieces, _)| self.pieces.len() as u64 >= *pieces)
    }
}
