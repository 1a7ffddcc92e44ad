//! How a newcomer finds its place in a running job.
//!
//! Under `steps` it is told where the job is, by a bookmark or a donor.
//!
//! Under `resume_round` it makes every round wait for it, and asks each bucket where it stands. As a replacement it then
//! goes back to the lowest of those rounds. In a job that has gone on without it, it takes the
//! highest, and lets the buckets that are behind catch up.

use std::collections::{BTreeMap, BTreeSet};

use gradmill_common::key::Mode;
use gradmill_common::liveness::OnWorkerLoss;
use gradmill_common::{Error, Result, invalid};
use gradmill_proto::control::{Ask, Mark};
use gradmill_proto::data::{Attendance, KeyId, Turn};

use super::{Client, NO_CALL};
use crate::client::lanes::Lanes;
use crate::client::{CallId, Place, Resumed};

/// Keys in step are at most a round apart, or a few if nobody waits for their pushes.
const MAX_SPREAD: u64 = 8;

/// What a [`Resumption`] waits for.
#[derive(Debug, Clone, Copy)]
enum Stage {
    Nothing,
    /// A survey that tells whether training has begun.
    FirstLook,
    /// The end of the other workers' setup, if it has not.
    OthersSetup,
    /// The servers' word that every round waits for this worker.
    Hold,
    /// Where each bucket stands, now that none can move on.
    Survey,
    /// Their word that the rounds before its first go on without it.
    Release,
    /// The buckets that are behind its first round.
    CatchUp,
}

#[derive(Debug)]
pub(super) struct Resumption {
    stage: Stage,
    /// With the step that the script has come to by itself, as through `load`.
    named: BTreeMap<KeyId, u64>,
    others: Vec<KeyId>,
    pub(super) turns: Vec<(KeyId, Turn)>,
    pub(super) resumed: Vec<Resumed>,
}

impl Resumption {
    pub(super) fn new(named: Vec<(KeyId, u64)>, others: Vec<KeyId>) -> Self {
        let stage = if named.is_empty() { Stage::Hold } else { Stage::Nothing };
        Self {
            stage,
            named: named.into_iter().collect(),
            others,
            turns: Vec::new(),
            resumed: Vec::new(),
        }
    }

    fn keys(&self) -> impl Iterator<Item = KeyId> {
        self.named.keys().chain(&self.others).copied()
    }

    /// Picks each key's first round from the survey.
    fn decide(&mut self, policy: OnWorkerLoss, lanes: &Lanes) -> Result<()> {
        let goes_back = policy == OnWorkerLoss::Wait;
        let is_fresh = |(key, turn): &(KeyId, Turn)| {
            !turn.is_loaded && (turn.step == 0 || !self.named.contains_key(key))
        };
        if self.named.values().any(|&step| step > 0) && self.turns.iter().all(is_fresh) {
            return Err(Error::Checkpoint(
"this worker has taken the place of another, so its load only read the checkpoint, \
                 but the job has not loaded it; start the job again".into()));
        }
        let mut chosen = BTreeMap::<KeyId, Resumed>::new();
        for &(key, Turn { round, step, .. }) in &self.turns {
            let own = self.named.get(&key).copied().unwrap_or(0);
            // Servers learn the step from pushes, and there may have been none since the load.
            let found = Resumed { key, turns: round, step: step.max(own) };
            let best = chosen.entry(key).or_insert(found);
            if (goes_back && round < best.turns) || (!goes_back && round > best.turns) {
                *best = found;
            }
        }
        let in_step =
            self.named.keys().filter_map(|key| Some((chosen.get(key)?.step, lanes.spec(*key)?)));
        let in_step = BTreeMap::from_iter(in_step.filter(|(_, spec)| spec.mode == Mode::Sync));
        if let Some(((low, behind), (high, ahead))) =
            in_step.first_key_value().zip(in_step.last_key_value())
            && high - low > MAX_SPREAD
        {
            invalid!(
                "resume_round takes keys that are pushed at every step, but key {} is at round {low} and key {} at {high}",
                behind.key,
                ahead.key
            );
        }
        let steps =
            chosen.values().filter(|each| self.named.contains_key(&each.key)).map(|each| each.step);
        let common = if goes_back { steps.min() } else { steps.max() }.unwrap_or(0);
        for each in chosen.values_mut().filter(|each| self.named.contains_key(&each.key)) {
            (each.turns, each.step) = ((each.turns + common).saturating_sub(each.step), common);
        }
        self.resumed = chosen.into_values().collect();
        Ok(())
    }
}

impl Client {
    /// A newcomer's script starts from the top, but the job has done that part.
    pub(super) fn skip_setup(&mut self) {
        let attendance = match self.on_worker_loss {
            OnWorkerLoss::Continue => Attendance::Absent,
            _ => self.attendance(),
        };
        self.attend(NO_CALL, attendance);
        self.lanes.repeats_setup = true;
    }

    pub(super) fn end_setup(&mut self, named: Option<Vec<KeyId>>) {
        self.lanes.repeats_setup = false;
        self.lanes.named =
            named.filter(|_| self.on_worker_loss == OnWorkerLoss::Wait).map(BTreeSet::from_iter);
    }

    /// Makes rounds, steps and barriers wait for this worker from `place` on. The donor goes on once collectives
    /// do too, so those come second.
    pub(super) fn arrive(&mut self, call: CallId, place: Place) -> usize {
        self.end_setup(None);
        for (&key, &turns) in &place.turns {
            self.lanes.resume(key, turns, false);
        }
        let turns_of = |clock| (clock, place.turns.get(&clock).copied().unwrap_or(0));
        self.lanes.repeated_steps = place.repeated.into_iter().map(turns_of).collect();
        (self.first_rounds, self.counts_barriers_on) = (place.turns, place.is_unnumbered);
        self.ask(call, Ask::Pass(Mark::first_at(place.position))) + self.attend_from(call, u64::MAX)
    }

    pub(super) fn attend_from(&mut self, call: CallId, position: u64) -> usize {
        self.first_position = position;
        self.attend(call, self.attendance())
    }

    /// Starts the next stage, and returns how many things that waits for. `None` is the end.
    pub(super) fn resume(
        &mut self,
        call: CallId,
        resumption: &mut Resumption,
    ) -> Result<Option<usize>> {
        let has_begun = resumption
            .turns
            .iter()
            .any(|(key, turn)| turn.step > 0 && resumption.named.contains_key(key));
        let (stage, awaited) = match resumption.stage {
            Stage::Nothing => {
                (Stage::FirstLook, self.survey(call, resumption.keys().map(|key| (key, 0))))
            }
            // The others may still be loading a checkpoint.
            Stage::FirstLook if !has_begun => {
                (Stage::OthersSetup, self.ask(call, Ask::Barrier(Mark::END_OF_SETUP)))
            }
            Stage::FirstLook | Stage::OthersSetup => {
                (Stage::Hold, self.attend(call, self.attendance()))
            }
            Stage::Hold => {
                resumption.turns.clear();
                (Stage::Survey, self.survey(call, resumption.keys().map(|key| (key, 0))))
            }
            Stage::Survey => {
                resumption.decide(self.on_worker_loss, &self.lanes)?;
                (Stage::Release, self.take_place(call, resumption))
            }
            Stage::Release => (
                Stage::CatchUp,
                self.survey(call, resumption.resumed.iter().map(|each| (each.key, each.turns))),
            ),
            Stage::CatchUp => return Ok(None),
        };
        resumption.stage = stage;
        Ok(Some(awaited))
    }

    /// Barriers and broadcasts that come before the newcomer's first round complete without waiting for it.
    fn take_place(&mut self, call: CallId, resumption: &Resumption) -> usize {
        let mut rounds = Vec::new();
        for &Resumed { key, turns, .. } in &resumption.resumed {
            let is_named = resumption.named.contains_key(&key);
            let has_rounds = self.lanes.resume(key, turns, is_named);
            rounds.extend((has_rounds && is_named).then_some(turns));
            self.first_rounds.insert(key, turns);
            if is_named && self.series.keys().any(|series| series.clock == key) {
                self.lanes.repeated_steps.insert(key, turns);
            }
        }
        let mut awaited = 0;
        if !resumption.named.is_empty() {
            self.end_setup(Some(resumption.named.keys().copied().collect()));
            // The only worker of a job has nobody to do anything for it.
            let lowest = rounds.into_iter().min().filter(|_| self.num_workers > 1);
            self.first_position = lowest.map_or(1, |turns| turns + 2);
            self.counts_barriers_on = lowest.is_none();
            self.unbegun = lowest.map(|turns| turns + 1);
            awaited += self.ask(call, Ask::Pass(Mark::first_at(self.first_position)));
        }
        awaited + self.attend(call, self.attendance())
    }

    fn attendance(&self) -> Attendance {
        Attendance::From { rounds: self.first_rounds.clone(), position: self.first_position }
    }

    fn survey(&mut self, call: CallId, keys: impl Iterator<Item = (KeyId, u64)>) -> usize {
        keys.map(|(key, reach)| self.lanes.survey(call, key, reach, &mut self.actions)).sum()
    }
}
