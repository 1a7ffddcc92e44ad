//! What the store keeps of a series of steps.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use bytes::Bytes;
use gradmill_common::Result;
use gradmill_common::key::{CLOCK_SUFFIX, Key, Mode};
use gradmill_common::ndarray::NDArray;
use gradmill_common::storage::Block;
use gradmill_proto::step::SeriesId;
use parking_lot::Mutex;

use super::ending::UnderWay;
use super::parts::Dealing;
use crate::client::{Call, StepCall};
use crate::store::caller::Caller;
use crate::store::catalog::Catalog;
use crate::store::compression::Residual;
use crate::store::{Few, InitOptions, KeyList, Pending, Worker};

/// The steps of one loop or one optimizer. Its methods take the store that has made it.
#[doc(hidden)]
#[derive(Debug)]
pub struct Series {
    pub(super) id: SeriesId,
    /// The key that stands for it. Its `pushes` are the number of the open step, and its `turns` count the
    /// steps that this job has had.
    clock: Key,
    clock_index: usize,
    mode: Mode,
    /// These are locked in this order, and before the catalog.
    pub(super) dealing: Mutex<Dealing>,
    pub(super) state: Mutex<State>,
}

/// What the pushes of the open step count as.
#[derive(Debug, Default, Clone, Copy, PartialEq)]
pub(super) enum Pushes {
    /// The worker's own.
    #[default]
    Plain,
    InPart(u32),
    /// The step has parts, and none is running.
    OutsideParts,
}

#[derive(Debug, Default)]
pub(super) struct State {
    /// By their index in the catalog.
    pub(super) keys: Vec<KeyState>,
    /// Counts the steps that have been ended or taken back.
    pub(super) serial: u64,
    /// The sum of each key's pushes after its first in the open step, with their total weight.
    pub(super) repeats: BTreeMap<usize, (Block, f64)>,
    /// For each key with a residual: the real one, and what that becomes if the step is applied.
    pub(super) residuals: BTreeMap<usize, (Residual, Residual)>,
    /// About the size of the last step's contributions, and of this one's so far.
    pub(super) bytes: [usize; 2],
    pub(super) pushes: Pushes,
    /// The script has left a step whose parts were all in. They stay, for the others, until it begins another.
    pub(super) must_retract: bool,
    pub(super) ending: Option<UnderWay>,
    found_mark: u64,
    /// With the size that the catalog had when it was made.
    whole_list: Option<(usize, Arc<KeyList>)>,
}

#[derive(Debug, Clone, Default)]
pub(super) struct KeyState {
    /// The `serial` of its latest push.
    pushed_in: Option<u64>,
    /// The slices of that push.
    pub(super) own: Few<Bytes>,
}

impl State {
    pub(super) fn key(&mut self, index: usize) -> &mut KeyState {
        if self.keys.len() <= index {
            self.keys.resize_with(index + 1, KeyState::default);
        }
        &mut self.keys[index]
    }

    pub(super) fn has_pushed(&self, index: usize) -> bool {
        self.keys.get(index).is_some_and(|key| key.pushed_in == Some(self.serial))
    }

    /// Returns whether the step has had a push of the key before.
    pub(super) fn note_push(&mut self, index: usize) -> bool {
        let serial = Some(self.serial);
        std::mem::replace(&mut self.key(index).pushed_in, serial) == serial
    }

    pub(super) fn end_part(&mut self) {
        (self.serial, self.pushes) = (self.serial + 1, Pushes::OutsideParts);
    }

    pub(super) fn begin_anew(&mut self) {
        (self.pushes, self.must_retract) = (Pushes::Plain, false);
        self.serial += 1;
        self.repeats.clear();
        self.residuals.clear();
        // A step may have small exchanges between its large ones.
        self.bytes = [self.bytes[1].max(self.bytes[0] / 2), 0];
    }
}

impl Worker {
    /// Creates a series for keys of this `mode`. Every worker calls it, with the same `name`.
    #[doc(hidden)]
    pub fn series(&self, name: &str, mode: Mode) -> Result<Arc<Series>> {
        let clock = Key::from(format!("{name}{CLOCK_SUFFIX}"));
        let options = InitOptions::new().mode(mode).optimizer(None);
        self.init_with(&clock, &NDArray::from_slice::<i32>(&[], &[0])?, options)?;
        let catalog = self.catalog.lock();
        let clock_index = catalog.index(&clock)?;
        let id = SeriesId {
            clock: catalog.at(clock_index).id,
            owner: (!mode.has_rounds()).then_some(self.rank()),
        };
        drop(catalog);
        let (dealing, state) = (Mutex::default(), Mutex::default());
        let series = Arc::new(Series { id, clock, clock_index, mode, dealing, state });
        self.series.lock().push(Arc::downgrade(&series));
        // A newcomer that has yet to take its place does this then, so that it disturbs no step before.
        if self.is_replacement() && !self.catalog.lock().position.is_catching_up {
            series.find(self)?;
        }
        Ok(series)
    }

    pub(in crate::store) fn all_series(&self) -> Vec<Arc<Series>> {
        let mut all = self.series.lock();
        all.retain(|series| series.strong_count() > 0);
        all.iter().filter_map(Weak::upgrade).collect()
    }
}

impl Series {
    /// The key to name in `resume_round`.
    pub fn clock(&self) -> &Key {
        &self.clock
    }

    /// That of its keys.
    pub fn mode(&self) -> Mode {
        self.mode
    }

    /// That of the open step.
    pub fn number(&self, worker: &Worker) -> u64 {
        self.number_in(&worker.catalog.lock())
    }

    pub(super) fn number_in(&self, catalog: &Catalog) -> u64 {
        catalog.at(self.clock_index).pushes
    }

    /// Call after a load. A checkpoint from before there were steps has their number as the rounds of `keys`,
    /// each of which stands for so many numbers.
    pub fn take_number_from(&self, worker: &Worker, keys: &KeyList, per_round: u64) {
        let catalog = worker.catalog.lock();
        let rounds = keys.members.iter().map(|member| catalog.at(member.index).pushes).max();
        drop(catalog);
        rounds
            .into_iter()
            .for_each(|rounds| self.take_number(worker, rounds.saturating_mul(per_round)));
    }

    /// It does nothing if the checkpoint has had a number for this series.
    pub(super) fn take_number(&self, worker: &Worker, number: u64) {
        let mut catalog = worker.catalog.lock();
        if !catalog.loaded_steps.contains_key(&self.clock) {
            catalog.at_mut(self.clock_index).pushes = number.min(u64::MAX / 4);
        }
    }

    /// Counts a step that has used its number, after which the next is `next_number`.
    pub(super) fn advance(&self, catalog: &mut Catalog, next_number: u64) {
        let clock = catalog.at_mut(self.clock_index);
        (clock.pushes, clock.turns, clock.has_open_step) = (next_number, clock.turns + 1, false);
    }

    /// For a newcomer: sees through what its predecessor has left undecided.
    pub(in crate::store) fn find(&self, worker: &Worker) -> Result<()> {
        let mark = self.call(worker, StepCall::Find).output()?.step.mark;
        self.state.lock().found_mark = if worker.waits_for_replacements() { mark } else { 0 };
        Ok(())
    }

    /// For a replacement: the [`Ending::mark`](super::Ending) of the last step that had ended when it came.
    pub fn found_mark(&self) -> u64 {
        self.state.lock().found_mark
    }

    /// For a worker that no step waits for any more: whether the others have taken some without it.
    pub fn has_gone_on(&self, worker: &Worker) -> Result<bool> {
        let steps = self.call(worker, StepCall::Find).output()?.step.steps;
        Ok(steps > worker.catalog.lock().at(self.clock_index).turns)
    }

    /// Says that this worker has no more gradients, so that any worker can read the sums.
    pub fn seal(&self, worker: &Worker) {
        self.tell(worker, StepCall::Seal);
    }

    /// Takes back all that this worker has contributed to the open step. The others send theirs again.
    pub fn retract(&self, worker: &Worker) {
        let (has_all_parts, mut state) = (self.has_all_parts(), self.state.lock());
        if state.ending.is_none() {
            state.begin_anew();
            state.must_retract = has_all_parts;
            if !has_all_parts {
                self.tell(worker, StepCall::Retract);
            }
        }
    }

    /// Call before the next step begins.
    pub(super) fn retract_if_due(&self, worker: &Worker) {
        if std::mem::take(&mut self.state.lock().must_retract) {
            self.tell(worker, StepCall::Retract);
        }
    }

    pub(super) fn has_pushed(&self, worker: &Worker, key: &Key) -> bool {
        let state = self.state.lock();
        worker.catalog.lock().index(key).is_ok_and(|index| state.has_pushed(index))
    }

    /// All of the user's keys that are in its mode.
    pub(super) fn whole_list(&self, worker: &Worker) -> Result<Arc<KeyList>> {
        let (known, catalog) = (&mut self.state.lock().whole_list, worker.catalog.lock());
        let count = catalog.entries().len();
        if let Some((_, list)) = known.as_ref().filter(|(entries, _)| *entries == count) {
            return Ok(list.clone());
        }
        let specs = catalog
            .entries()
            .map(|entry| &entry.spec)
            .filter(|spec| spec.mode == self.mode && !spec.key.is_transient());
        let list = Arc::new(catalog.look_up(specs.map(|spec| spec.key.clone()).collect())?);
        Ok(known.insert((count, list)).1.clone())
    }

    /// Makes a call that has no result. If the job has failed, the end of the step says so.
    pub(super) fn tell(&self, worker: &Worker, call: StepCall) {
        drop(self.call(worker, call));
    }

    pub(super) fn call(&self, worker: &Worker, call: StepCall) -> Pending {
        let (resolver, pending) = Pending::new(worker, None);
        self.send(worker, call, Caller::new(resolver.unattended(), false, None));
        pending
    }

    pub(super) fn send(&self, worker: &Worker, call: StepCall, caller: Caller) {
        let mut catalog = worker.catalog.lock();
        let clock = catalog.at_mut(self.clock_index);
        clock.has_open_step |= matches!(call, StepCall::Contribute(_) | StepCall::End { .. });
        let turn = clock.turns;
        drop(catalog);
        worker.driver.threads.add_current();
        worker.driver.calls.send(Call::Step { series: self.id, turn, call }, caller);
    }
}
