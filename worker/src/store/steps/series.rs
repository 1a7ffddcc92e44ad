//! The store's state for a series of steps.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use bytes::Bytes;
use gradmill_common::Result;
use gradmill_common::key::{CLOCK_SUFFIX, Key, Mode};
use gradmill_common::ndarray::NDArray;
use gradmill_common::storage::Block;
use gradmill_proto::step::{SeriesId, Wish};
use parking_lot::Mutex;

use super::parted_step::Dealing;
use crate::client::{Call, StepCall};
use crate::store::caller::Caller;
use crate::store::catalog::Catalog;
use crate::store::encoder::Residual;
use crate::store::outputs::Checksums;
use crate::store::{InitOptions, InlineVec, KeyList, Pending, Worker};

/// The steps of one loop or one optimizer. Its methods must be given the store that created it.
#[doc(hidden)]
#[derive(Debug)]
pub struct Series {
    pub(super) id: SeriesId,
    /// The hidden key that stands for the series. In its catalog entry, `pushes` is the number of
    /// the open step, and `turns` counts the steps that this job has had.
    clock: Key,
    clock_index: usize,
    mode: Mode,
    /// The lock order is `dealing`, then `state`, then the catalog.
    pub(super) dealing: Mutex<Dealing>,
    pub(in crate::store) state: Mutex<State>,
}

/// What the pushes of the open step count as.
#[derive(Debug, Default, Clone, Copy, PartialEq)]
pub(super) enum Pushes {
    /// The step has no parts, so pushes count as this worker's own.
    #[default]
    Plain,
    /// Pushes count for this part, which is running.
    InPart(u32),
    /// The step has parts, and none is running.
    OutsideParts,
}

#[derive(Debug, Default)]
pub(in crate::store) struct State {
    /// The state of each key, by its index in the catalog.
    pub(super) keys: Vec<KeyState>,
    /// Rises whenever a step or a part ends, and whenever a step is taken back.
    pub(super) serial: u64,
    /// For each key that was pushed more than once in the open step: the sum of the pushes after
    /// the first, and their total weight.
    pub(super) repeats: BTreeMap<usize, (Block, f64)>,
    /// For each key with a residual: the real residual, and the copy that replaces it if the step
    /// is applied.
    pub(super) residuals: BTreeMap<usize, (Residual, Residual)>,
    /// An estimate of the size of a step's contributions, from the latest steps.
    pub(super) recent_step_bytes: usize,
    /// The size of the open step's contributions so far.
    pub(super) step_bytes: usize,
    pub(super) pushes: Pushes,
    /// Set if the script has left a step of which the shards had all parts. Those parts are not
    /// taken back until the script begins another step, so that the other workers can still use
    /// them.
    pub(super) must_retract: bool,
    pub(super) ending: Option<PendingEnd>,
    found_mark: u64,
    /// The cached result of `whole_list`, with the number of keys that the catalog had at the time.
    whole_list: Option<(usize, Arc<KeyList>)>,
}

#[derive(Debug, Clone, Default)]
pub(super) struct KeyState {
    /// The value of `State::serial` at the key's latest push.
    pushed_in: Option<u64>,
    /// The slices of that push, uncompressed.
    pub(super) own: InlineVec<Bytes>,
}

/// The end of a step that has been sent to the driver. It is kept in the series, so that an
/// interrupted wait can be resumed.
#[derive(Debug)]
pub(super) struct PendingEnd {
    pub(super) pending: Pending,
    pub(super) wish: Wish,
    pub(super) next_number: u64,
    pub(super) checksums: Option<(Arc<KeyList>, Checksums)>,
}

impl State {
    pub(super) fn key(&mut self, index: usize) -> &mut KeyState {
        if self.keys.len() <= index {
            self.keys.resize_with(index + 1, KeyState::default);
        }
        &mut self.keys[index]
    }

    pub(in crate::store) fn has_pushed(&self, index: usize) -> bool {
        self.keys.get(index).is_some_and(|key| key.pushed_in == Some(self.serial))
    }

    /// Records a push of the key at `index`, and returns whether the key had already been pushed in
    /// this step or part.
    pub(in crate::store) fn note_push(&mut self, index: usize) -> bool {
        let serial = Some(self.serial);
        std::mem::replace(&mut self.key(index).pushed_in, serial) == serial
    }

    pub(super) fn end_part(&mut self) {
        self.serial += 1;
        self.pushes = Pushes::OutsideParts;
    }

    pub(super) fn begin_anew(&mut self) {
        self.pushes = Pushes::Plain;
        self.must_retract = false;
        self.serial += 1;
        self.repeats.clear();
        self.residuals.clear();
        // The estimate decays by half, rather than following the last step, because small exchanges
        // may come between the large ones.
        self.recent_step_bytes = self.step_bytes.max(self.recent_step_bytes / 2);
        self.step_bytes = 0;
    }
}

impl Worker {
    /// Creates a series for keys in `mode`. Every worker calls this, with the same `name`.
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
        let dealing = Mutex::default();
        let state = Mutex::default();
        let series = Arc::new(Series { id, clock, clock_index, mode, dealing, state });
        self.series.lock().push(Arc::downgrade(&series));
        // A newcomer that has not taken its place yet calls `find` when it does, so that it
        // disturbs no earlier step.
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
    /// Returns the hidden key that stands for this series, to be named in `resume_round`.
    pub fn clock(&self) -> &Key {
        &self.clock
    }

    /// Returns the mode of the series' keys.
    pub fn mode(&self) -> Mode {
        self.mode
    }

    /// Returns the number of the open step.
    pub fn number(&self, worker: &Worker) -> u64 {
        self.number_in(&worker.catalog.lock())
    }

    pub(super) fn number_in(&self, catalog: &Catalog) -> u64 {
        catalog.at(self.clock_index).pushes
    }

    /// Derives the step number from the rounds of `keys`, for a checkpoint from before there were
    /// steps. Each round stands for `per_round` numbers. Call this after a load.
    pub fn take_number_from(&self, worker: &Worker, keys: &KeyList, per_round: u64) {
        let catalog = worker.catalog.lock();
        let rounds = keys.members.iter().map(|member| catalog.at(member.index).pushes).max();
        drop(catalog);
        if let Some(rounds) = rounds {
            self.take_number(worker, rounds.saturating_mul(per_round));
        }
    }

    /// Sets the number of the open step, unless the loaded checkpoint has a number for this series.
    pub(super) fn take_number(&self, worker: &Worker, number: u64) {
        let mut catalog = worker.catalog.lock();
        if !catalog.loaded_steps.contains_key(&self.clock) {
            catalog.at_mut(self.clock_index).pushes = number.min(u64::MAX / 4);
        }
    }

    /// Counts a step that has used up its number, and moves on to `next_number`.
    pub(super) fn advance(&self, catalog: &mut Catalog, next_number: u64) {
        let clock = catalog.at_mut(self.clock_index);
        clock.pushes = next_number;
        clock.turns += 1;
        clock.has_open_step = false;
    }

    /// For a newcomer: finishes any attempt that its predecessor has left undecided, and finds out
    /// how far the series has come.
    pub(in crate::store) fn find(&self, worker: &Worker) -> Result<()> {
        let mark = self.call(worker, StepCall::Find).output()?.step.mark;
        self.state.lock().found_mark = if worker.waits_for_replacements() { mark } else { 0 };
        Ok(())
    }

    /// For a replacement: returns the [`Ending::mark`](super::Ending) of the last step that had
    /// ended when it joined.
    pub fn found_mark(&self) -> u64 {
        self.state.lock().found_mark
    }

    /// For a worker that steps no longer wait for: returns whether the other workers have taken
    /// steps without it.
    pub fn others_have_stepped(&self, worker: &Worker) -> Result<bool> {
        let steps = self.call(worker, StepCall::Find).output()?.step.steps;
        Ok(steps > worker.catalog.lock().at(self.clock_index).turns)
    }

    /// Says that this worker has no more gradients, so that any worker can read the sums.
    pub fn seal(&self, worker: &Worker) {
        self.tell(worker, StepCall::Seal);
    }

    /// Takes back everything that this worker has contributed to the open step. The other workers
    /// then send their contributions again.
    pub fn retract(&self, worker: &Worker) {
        let has_all_parts = self.has_all_parts();
        let mut state = self.state.lock();
        if state.ending.is_none() {
            // Once all parts are in, the retraction is put off. `begin_anew` forgets the parts, so a
            // second call goes by `must_retract`.
            let is_put_off = has_all_parts || state.must_retract;
            state.begin_anew();
            state.must_retract = is_put_off;
            if !is_put_off {
                self.tell(worker, StepCall::Retract);
            }
        }
    }

    /// Carries out a retraction that `State::must_retract` has put off. Call this before the next
    /// step begins.
    pub(super) fn retract_if_due(&self, worker: &Worker) {
        if std::mem::take(&mut self.state.lock().must_retract) {
            self.tell(worker, StepCall::Retract);
        }
    }

    pub(super) fn has_pushed(&self, worker: &Worker, key: &Key) -> bool {
        let state = self.state.lock();
        worker.catalog.lock().index(key).is_ok_and(|index| state.has_pushed(index))
    }

    /// Returns all of the user's keys that are in this series' mode.
    pub(super) fn whole_list(&self, worker: &Worker) -> Result<Arc<KeyList>> {
        let known = &mut self.state.lock().whole_list;
        let catalog = worker.catalog.lock();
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

    /// Makes a call without waiting for it. If the job has failed, the end of the step reports
    /// that.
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
