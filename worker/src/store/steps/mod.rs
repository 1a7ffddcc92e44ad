//! Steps: pushes that take effect together at a commit, on all their keys or on none.
//!
//! A [`Series`] is the sequence of steps of one loop or one optimizer. The store has a series of
//! its own for `steps`, and each PyTorch optimizer has another.

mod dealing;
mod ending;
mod iterations;
mod parted_step;
mod parts;
mod pushes;
mod reads;
mod series;

use std::cell::RefCell;
use std::sync::Arc;

use gradmill_common::key::Key;
use gradmill_common::{Result, invalid};
use gradmill_proto::step::Wish;
use parking_lot::Mutex;

pub use self::ending::{Ended, Ending};
pub(super) use self::iterations::Bookmark;
pub use self::iterations::{InheritedState, Iteration, Loop, SaveState};
pub use self::parted_step::Totals;
pub use self::pushes::StepWrite;
pub(super) use self::pushes::{Packer, check_suits_parts, targets};
pub use self::series::Series;
use super::Worker;
use crate::CallName;

/// The series of `steps`, which is created at its first use.
pub(super) type OwnSeries = Mutex<Option<Arc<Series>>>;

/// The iterator that [`Worker::steps`] returns. Dropping it discards a step that has not been
/// committed.
#[derive(Debug)]
#[must_use]
pub struct Steps<'w> {
    worker: &'w Worker,
    loop_args: Loop,
    state: Option<&'w RefCell<Vec<u8>>>,
    /// Whether the latest step of this loop may still be open.
    has_begun: bool,
    has_failed: bool,
}

/// One iteration of [`Worker::steps`].
#[derive(Debug, Clone, Copy)]
pub struct Step<'w> {
    worker: &'w Worker,
    number: u64,
}

/// The iterator that [`Step::parts`] returns.
#[derive(Debug)]
#[must_use]
pub struct Parts<'w> {
    worker: &'w Worker,
    has_failed: bool,
}

impl Worker {
    /// Counts from the job's current step up to `total`.
    ///
    /// The pushes of an iteration take effect together, on all their keys and tables or on none,
    /// when the iteration ends or calls [`Step::commit`]. Until then, pulls return the values that
    /// the step started from. A `break` discards the iteration's pushes.
    ///
    /// If a commit fails, the iterator yields its error in place of the next step, and the loop may
    /// continue afterwards.
    ///
    /// ```
    /// # use gradmill_worker::Worker;
    /// # use gradmill_common::{Result, ndarray::NDArray};
    /// # fn train(kv: &Worker, gradient: fn(NDArray, u64) -> NDArray) -> Result<()> {
    /// for step in kv.steps(1000) {
    ///     let number = step?.number();
    ///     kv.push("w", &gradient(kv.get("w")?, number))?;
    /// }
    /// # Ok(()) }
    /// ```
    pub fn steps(&self, total: u64) -> Steps<'_> {
        let loop_args = Loop { total, parts: None, is_new: true };
        Steps { worker: self, loop_args, state: None, has_begun: false, has_failed: false }
    }

    /// Opens the job's current step, unless the loop has reached its end.
    #[doc(hidden)]
    pub fn begin_step(&self, loop_args: Loop, save: SaveState<'_>) -> Result<Iteration> {
        let _name = CallName::set("steps");
        if let Some(number) = self.open_step() {
            invalid!("step {number} is still open; loops of steps cannot be nested");
        }
        if self.catalog.lock().goes_by_rounds() {
            invalid!(
                "steps finds the job's current step by itself; do not call resume_round before it"
            );
        }
        let series = self.series_of_steps()?;
        let iteration = series.begin_iteration(self, loop_args, save)?;
        *self.open_series.lock() = iteration.number.map(|_| series);
        Ok(iteration)
    }

    /// Numbers the steps from `rounds` on. Call this after loading a checkpoint that was saved
    /// after that many plain rounds, and has no steps.
    #[doc(hidden)]
    pub fn count_steps_from(&self, rounds: u64) -> Result<()> {
        self.series_of_steps()?.take_number(self, rounds);
        Ok(())
    }

    /// Returns the series of [`steps`](Self::steps). Every worker creates it when it begins its
    /// first loop.
    #[doc(hidden)]
    pub fn series_of_steps(&self) -> Result<Arc<Series>> {
        let mut own = self.own_series.lock();
        let series = match own.clone() {
            Some(series) => series,
            None => self.series("", self.default_mode)?,
        };
        Ok(own.insert(series).clone())
    }

    /// Returns the number of the step that has begun and is not over, if there is one.
    #[doc(hidden)]
    pub fn open_step(&self) -> Option<u64> {
        let catalog = self.catalog.lock();
        self.open_series.lock().as_ref().map(|series| series.number_in(&catalog))
    }

    /// Commits step `number` with `scale`, or skips it if `scale` is `None`.
    #[doc(hidden)]
    pub fn end_step(&self, number: u64, scale: Option<f64>) -> Result<()> {
        let _name = CallName::set("commit");
        let catalog = self.catalog.lock();
        let Some(series) =
            self.open_series.lock().clone().filter(|series| series.number_in(&catalog) == number)
        else {
            invalid!("step {number} is over; a step is committed once");
        };
        if let Some(scale) = scale.filter(|scale| !scale.is_finite()) {
            invalid!("the scale of a step must be finite, not {scale}");
        }
        drop(catalog);
        let list = series.whole_list(self)?;
        // All keys are drained first: earlier pulls must return the old values, and earlier rounds
        // must take effect before the step.
        let ending = Ending {
            wish: if scale.is_some() { Wish::Commit } else { Wish::Skip },
            keys: scale.map(|scale| (list.clone(), scale)).into_iter().collect(),
            drained: Some(list),
            ..Ending::default()
        };
        series.start_ending(self, ending)?;
        *self.open_series.lock() = None;
        series.finish_ending(self)?.refusal.map_or(Ok(()), Err)
    }

    /// Takes back this worker's pushes of the open step, if there is one. The step's number is used
    /// again.
    #[doc(hidden)]
    pub fn discard_step(&self) {
        let open = self.open_series.lock().take();
        if let Some(series) = open {
            series.retract(self);
        }
    }

    /// Refuses a wait for keys that have been pushed in the open step, because those pushes take
    /// effect only at the commit.
    pub(super) fn check_not_in_step(&self, keys: &[Key]) -> Result<()> {
        let open = self.open_series.lock().clone();
        match open.and_then(|series| keys.iter().find(|key| series.has_pushed(self, key))) {
            Some(key) => invalid!(
                "the push of key {key} takes effect at the commit of this step; call step.commit() to wait for it"
            ),
            None => Ok(()),
        }
    }
}

impl<'w> Steps<'w> {
    /// Divides each step into this many numbered parts, such as micro-batches, which the workers
    /// share.
    ///
    /// Each part counts once, and the parts are added in the order of their numbers. The result
    /// therefore does not depend on how many workers there are, on which worker ran which part, or
    /// on which workers were lost.
    ///
    /// ```
    /// # use gradmill_worker::Worker;
    /// # use gradmill_common::{Result, ndarray::NDArray};
    /// # fn train(kv: &Worker, gradient: fn(&NDArray, u64, u32) -> NDArray) -> Result<()> {
    /// for step in kv.steps(1000).parts(8) {
    ///     let (step, w) = (step?, kv.get("w")?);
    ///     for part in step.parts() {
    ///         kv.push("w", &gradient(&w, step.number(), part?))?;
    ///     }
    /// }
    /// # Ok(()) }
    /// ```
    pub fn parts(mut self, parts: u32) -> Self {
        self.loop_args.parts = Some(parts);
        self
    }

    /// Registers bytes that the loop keeps up to date, such as its best loss so far. A worker that
    /// joins the job gets them as they were when its first step began. Keep them small, as they may
    /// be sent in every step.
    pub fn state(mut self, state: &'w RefCell<Vec<u8>>) -> Self {
        self.state = Some(state);
        self
    }

    fn begin(&mut self) -> Result<Option<u64>> {
        let mut save = |_| Ok(self.state.map(|state| state.borrow().clone()).unwrap_or_default());
        let Iteration { number, inherited_state } =
            self.worker.begin_step(self.loop_args, &mut save)?;
        self.loop_args.is_new = false;
        if let (Some(state), Some(InheritedState::State(inherited))) = (self.state, inherited_state)
        {
            state.replace(inherited.into());
        }
        Ok(number)
    }
}

impl Iterator for Parts<'_> {
    type Item = Result<u32>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.has_failed {
            return None;
        }
        let series = self.worker.series_of_steps();
        let part = series.and_then(|series| series.next_part(self.worker)).transpose()?;
        self.has_failed = part.is_err();
        Some(part)
    }
}

impl<'w> Iterator for Steps<'w> {
    type Item = Result<Step<'w>>;

    fn next(&mut self) -> Option<Self::Item> {
        let worker = self.worker;
        // Commit the previous step, unless the loop's body has ended it.
        if let Some(number) = worker.open_step()
            && std::mem::take(&mut self.has_begun)
            && let Err(error) = worker.end_step(number, Some(1.0))
        {
            worker.discard_step();
            return Some(Err(error));
        }
        // A loop that ignores errors must still end.
        if self.has_failed {
            return None;
        }
        let begun = self.begin().transpose()?;
        self.has_begun = begun.is_ok();
        self.has_failed = begun.is_err();
        Some(begun.map(|number| Step { worker, number }))
    }
}

impl Drop for Steps<'_> {
    fn drop(&mut self) {
        if self.has_begun {
            self.worker.discard_step();
        }
        if !self.loop_args.is_new {
            self.worker.end_loop();
        }
    }
}

impl<'w> Step<'w> {
    /// Iterates over the parts that this worker must run, which may be none, and may include those
    /// of a lost worker. The iteration ends once the servers have every part of the step. All
    /// pushes of the step belong inside this loop.
    pub fn parts(self) -> Parts<'w> {
        Parts { worker: self.worker, has_failed: false }
    }

    /// Adds `value` to a named figure of the running part, such as its loss.
    pub fn add(self, name: &str, value: f64) -> Result<()> {
        self.worker.series_of_steps()?.add_figure(name, value)
    }

    /// Returns each figure, summed over all parts of the step. The result is the same on every
    /// worker.
    pub fn totals(self) -> Result<Totals> {
        Ok(self.worker.series_of_steps()?.totals()?.0)
    }

    /// Returns the step's number. Numbers count from 0, and continue from the checkpoint's after a
    /// `load`. Schedules see this number as their round.
    pub fn number(self) -> u64 {
        self.number
    }

    /// Waits for the other workers, and applies the step. Later pulls return the new values.
    ///
    /// The worker that has been in the job longest provides the optimizers' settings, and also
    /// decides between `commit`, [`commit_scaled`](Self::commit_scaled) and [`skip`](Self::skip).
    /// If any key cannot take the step, no key does, and the error names that key.
    pub fn commit(self) -> Result<()> {
        self.commit_scaled(1.0)
    }

    /// Like [`commit`](Self::commit), but multiplies the gradients of all optimizers by `scale`.
    pub fn commit_scaled(self, scale: f64) -> Result<()> {
        self.worker.end_step(self.number, Some(scale))
    }

    /// Ends the step without changing anything.
    pub fn skip(self) -> Result<()> {
        self.worker.end_step(self.number, None)
    }
}
