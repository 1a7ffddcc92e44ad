//! How a newcomer finds its place in a running job.
//!
//! Under `steps`, a bookmark or a donor tells the newcomer where the job is.
//!
//! Under `resume_round`, the newcomer makes every round wait for it, and asks each bucket which
//! round it is at. That is called a *survey*. In a job that waits for replacements, the newcomer
//! then goes back to the lowest of those rounds. In a job that has gone on without it, it takes the
//! highest, and lets the buckets that are behind catch up.

use std::collections::{BTreeMap, BTreeSet};

use gradmill_common::key::Mode;
use gradmill_common::liveness::OnWorkerLoss;
use gradmill_common::{Error, Result, invalid};
use gradmill_proto::control::{BarrierId, SchedulerRequest};
use gradmill_proto::data::{Attendance, KeyId, SurveyReply};

use super::{Client, NO_CALL};
use crate::client::lanes::Lanes;
use crate::client::{CallId, JoinPoint, Resumed};

/// The most rounds by which the keys of `resume_round` may differ. Keys that are pushed at every
/// step are at most one round apart, or a few if nobody waits for their pushes.
const MAX_SPREAD: u64 = 8;

/// What a [`Resumption`] waits for.
#[derive(Debug, Clone, Copy)]
enum Stage {
    /// Nothing has been sent yet.
    Start,
    /// A survey that tells whether training has begun.
    FirstLook,
    /// The end of the other workers' setup, if training has not begun.
    OthersSetup,
    /// The servers' confirmation that every round waits for this worker.
    Hold,
    /// A survey of where each bucket stands, while none can move on.
    Survey,
    /// The servers' confirmation that the rounds before this worker's first go on without it.
    Release,
    /// The buckets that have yet to reach this worker's first round.
    CatchUp,
}

/// The state of a `Call::Resume`.
#[derive(Debug)]
pub(super) struct Resumption {
    stage: Stage,
    /// The keys given to `resume_round`, each with the step that this worker's script has come to
    /// by itself, for example through `load`.
    named: BTreeMap<KeyId, u64>,
    others: Vec<KeyId>,
    /// The answers to the surveys, one for each bucket that has answered.
    pub(super) survey_replies: Vec<(KeyId, SurveyReply)>,
    /// The chosen start of each key, once `decide` has run.
    pub(super) resumed: Vec<Resumed>,
}

impl Resumption {
    pub(super) fn new(named: Vec<(KeyId, u64)>, others: Vec<KeyId>) -> Self {
        let stage = if named.is_empty() { Stage::Hold } else { Stage::Start };
        Self {
            stage,
            named: named.into_iter().collect(),
            others,
            survey_replies: Vec::new(),
            resumed: Vec::new(),
        }
    }

    fn keys(&self) -> impl Iterator<Item = KeyId> {
        self.named.keys().chain(&self.others).copied()
    }

    /// Picks each key's first round from the survey.
    fn decide(&mut self, policy: OnWorkerLoss, lanes: &Lanes) -> Result<()> {
        let goes_back = policy == OnWorkerLoss::Wait;
        let is_fresh = |(key, reply): &(KeyId, SurveyReply)| {
            !reply.is_loaded && (reply.step == 0 || !self.named.contains_key(key))
        };
        if self.named.values().any(|&step| step > 0) && self.survey_replies.iter().all(is_fresh) {
            return Err(Error::Checkpoint(
"this worker has taken the place of another, so its load only read the checkpoint, \
                 but the job has not loaded it; start the job again".into()));
        }
        let mut chosen = BTreeMap::<KeyId, Resumed>::new();
        for &(key, SurveyReply { round, step, .. }) in &self.survey_replies {
            let own_step = self.named.get(&key).copied().unwrap_or(0);
            // Servers learn the step from pushes, and there may have been none since the load.
            let found = Resumed { key, turns: round, step: step.max(own_step) };
            let best = chosen.entry(key).or_insert(found);
            if (goes_back && round < best.turns) || (!goes_back && round > best.turns) {
                *best = found;
            }
        }
        let named_specs =
            self.named.keys().filter_map(|key| Some((chosen.get(key)?.step, lanes.spec(*key)?)));
        let sync_keys_by_step =
            BTreeMap::from_iter(named_specs.filter(|(_, spec)| spec.mode == Mode::Sync));
        if let Some(((low, behind), (high, ahead))) =
            sync_keys_by_step.first_key_value().zip(sync_keys_by_step.last_key_value())
            && high - low > MAX_SPREAD
        {
            invalid!(
                "resume_round takes keys that are pushed at every step, but key {} is at round {low} and key {} at {high}",
                behind.key,
                ahead.key
            );
        }
        // Move all named keys to one common step, and shift their rounds by the same amount.
        let steps = chosen
            .values()
            .filter(|start| self.named.contains_key(&start.key))
            .map(|start| start.step);
        let common = if goes_back { steps.min() } else { steps.max() }.unwrap_or(0);
        for start in chosen.values_mut().filter(|start| self.named.contains_key(&start.key)) {
            start.turns = (start.turns + common).saturating_sub(start.step);
            start.step = common;
        }
        self.resumed = chosen.into_values().collect();
        Ok(())
    }
}

impl Client {
    /// Marks this newcomer as repeating the setup: its script starts from the top, but the job has
    /// already done that part. In a job that continues, no round waits for it meanwhile.
    pub(super) fn skip_setup(&mut self) {
        let attendance = match self.on_worker_loss {
            OnWorkerLoss::Continue => Attendance::Absent,
            _ => self.attendance(),
        };
        self.attend(NO_CALL, attendance);
        self.lanes.repeats_setup = true;
    }

    /// Marks the end of the setup. `named` has the keys given to `resume_round`, if that was
    /// called.
    pub(super) fn end_setup(&mut self, named: Option<Vec<KeyId>>) {
        self.lanes.repeats_setup = false;
        let waits_for_replacements = self.on_worker_loss == OnWorkerLoss::Wait;
        self.lanes.named =
            if waits_for_replacements { named.map(BTreeSet::from_iter) } else { None };
    }

    /// Makes rounds, steps and barriers wait for this worker from `join_point` on, and returns how
    /// many things the call must wait for. Collectives follow in a second stage (`Next::Attend`),
    /// because the donor goes on as soon as they wait for this worker too.
    pub(super) fn arrive(&mut self, call: CallId, join_point: JoinPoint) -> usize {
        self.end_setup(None);
        for (&key, &turns) in &join_point.turns {
            self.lanes.resume(key, turns, false);
        }
        let turns_of = |clock| (clock, join_point.turns.get(&clock).copied().unwrap_or(0));
        self.lanes.repeated_steps = join_point.repeated.into_iter().map(turns_of).collect();
        self.first_rounds = join_point.turns;
        self.continues_barrier_count = join_point.is_unnumbered;
        // No collective has the position `u64::MAX`, so none waits for this worker yet.
        self.ask(call, SchedulerRequest::Pass(BarrierId::first_at(join_point.position)))
            + self.attend_from(call, u64::MAX)
    }

    /// Makes collectives wait for this worker from `position` on.
    pub(super) fn attend_from(&mut self, call: CallId, position: u64) -> usize {
        self.first_position = position;
        self.attend(call, self.attendance())
    }

    /// Starts the next stage of `resumption`. Returns how many things that stage waits for, or
    /// `None` if there is no further stage.
    pub(super) fn resume(
        &mut self,
        call: CallId,
        resumption: &mut Resumption,
    ) -> Result<Option<usize>> {
        let has_begun = resumption
            .survey_replies
            .iter()
            .any(|(key, reply)| reply.step > 0 && resumption.named.contains_key(key));
        let (stage, awaited) = match resumption.stage {
            Stage::Start => {
                (Stage::FirstLook, self.survey(call, resumption.keys().map(|key| (key, 0))))
            }
            // The others may still be loading a checkpoint.
            Stage::FirstLook if !has_begun => (
                Stage::OthersSetup,
                self.ask(call, SchedulerRequest::Barrier(BarrierId::END_OF_SETUP)),
            ),
            Stage::FirstLook | Stage::OthersSetup => {
                (Stage::Hold, self.attend(call, self.attendance()))
            }
            Stage::Hold => {
                resumption.survey_replies.clear();
                (Stage::Survey, self.survey(call, resumption.keys().map(|key| (key, 0))))
            }
            Stage::Survey => {
                resumption.decide(self.on_worker_loss, &self.lanes)?;
                (Stage::Release, self.take_place(call, resumption))
            }
            Stage::Release => (
                Stage::CatchUp,
                self.survey(call, resumption.resumed.iter().map(|start| (start.key, start.turns))),
            ),
            Stage::CatchUp => return Ok(None),
        };
        resumption.stage = stage;
        Ok(Some(awaited))
    }

    /// Moves the lanes to the chosen rounds, and tells the servers and the scheduler. Barriers and
    /// broadcasts that come before the newcomer's first round complete without waiting for it.
    fn take_place(&mut self, call: CallId, resumption: &Resumption) -> usize {
        let mut rounds = Vec::new();
        for &Resumed { key, turns, .. } in &resumption.resumed {
            let is_named = resumption.named.contains_key(&key);
            let has_rounds = self.lanes.resume(key, turns, is_named);
            if has_rounds && is_named {
                rounds.push(turns);
            }
            self.first_rounds.insert(key, turns);
            if is_named && self.series.keys().any(|series| series.clock == key) {
                self.lanes.repeated_steps.insert(key, turns);
            }
        }
        let mut awaited = 0;
        if !resumption.named.is_empty() {
            self.end_setup(Some(resumption.named.keys().copied().collect()));
            // A job's only worker skips nothing, as no other worker could go through those barriers
            // and broadcasts for it.
            let lowest = if self.num_workers > 1 { rounds.into_iter().min() } else { None };
            // A position is 1 more than the pushes made, so the one after the first round is 2
            // more.
            self.first_position = lowest.map_or(1, |turns| turns + 2);
            self.continues_barrier_count = lowest.is_none();
            self.first_round_position = lowest.map(|turns| turns + 1);
            awaited +=
                self.ask(call, SchedulerRequest::Pass(BarrierId::first_at(self.first_position)));
        }
        awaited + self.attend(call, self.attendance())
    }

    fn attendance(&self) -> Attendance {
        Attendance::From { rounds: self.first_rounds.clone(), position: self.first_position }
    }

    /// Asks every bucket of each key where it stands, once it has reached the round given with the
    /// key. Returns how many answers to wait for.
    fn survey(&mut self, call: CallId, keys: impl Iterator<Item = (KeyId, u64)>) -> usize {
        keys.map(|(key, min_rounds)| self.lanes.survey(call, key, min_rounds, &mut self.actions))
            .sum()
    }
}
