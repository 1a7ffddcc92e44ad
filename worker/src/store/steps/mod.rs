//! Steps: pushes that take effect together, at a commit, on all their keys or on none.
//!
//! A [`Series`] is the steps of one loop or one optimizer. The store has one of its own for `steps`, and
//! each PyTorch optimizer has another.

mod ending;
mod pushes;
mod reads;
mod series;

use std::sync::Arc;

use gradmill_common::key::Key;
use gradmill_common::{Result, invalid};
use gradmill_proto::step::Wish;
use parking_lot::Mutex;

pub use self::ending::{Ended, Ending};
pub use self::pushes::Written;
pub use self::series::Series;
use super::Worker;
use crate::CallName;

/// The series of `steps`, from its first use.
pub(super) type OwnSeries = Mutex<Option<Arc<Series>>>;

/// The loop of [`Worker::steps`]. Dropping it discards a step that is not committed.
#[derive(Debug)]
#[must_use]
pub struct Steps<'w> {
    worker: &'w Worker,
    total: u64,
    /// Whether its latest step may still be open.
    has_begun: bool,
    has_failed: bool,
}

/// One iteration of [`Worker::steps`].
#[derive(Debug, Clone, Copy)]
pub struct Step<'w> {
    worker: &'w Worker,
    number: u64,
}

impl Worker {
    /// Counts from the job's current step up to `total`. The pushes of an iteration take effect together, on
    /// all their keys and tables or on none, when it ends or calls [`Step::commit`]. Until then, pulls give the
    /// values that it started from. After a `break`, its pushes are discarded.
    ///
    /// An error of a commit takes the place of the next step, and the loop may go on after it.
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
        Steps { worker: self, total, has_begun: false, has_failed: false }
    }

    /// Opens the job's current step and returns its number, unless that is `total` or more.
    #[doc(hidden)]
    pub fn begin_step(&self, total: u64) -> Result<Option<u64>> {
        let (_name, mut own) = (CallName::set("steps"), self.own_series.lock());
        if let Some(number) = self.open_step() {
            invalid!("step {number} is still open; loops of steps cannot be nested");
        }
        let series = match own.clone() {
            Some(series) => series,
            None if self.survives_workers() && self.catalog.lock().is_past_setup() => {
                invalid!(
                    "steps finds the job's current step by itself; do not call resume_round before it"
                )
            }
            None => {
                let series = self.series("", self.default_mode)?;
                self.resume_round(series.clock())?;
                own.insert(series).clone()
            }
        };
        series.finish_ending(self)?;
        let number = series.number(self);
        self.catalog.lock().open_step = (number < total).then_some(series);
        Ok((number < total).then_some(number))
    }

    /// The number of the step that has begun and is not over, if there is one.
    #[doc(hidden)]
    pub fn open_step(&self) -> Option<u64> {
        let catalog = self.catalog.lock();
        catalog.open_step.as_ref().map(|series| series.number_in(&catalog))
    }

    /// Commits step `number` with this scale, or with `None` skips it.
    #[doc(hidden)]
    pub fn end_step(&self, number: u64, scale: Option<f64>) -> Result<()> {
        let (_name, catalog) = (CallName::set("commit"), self.catalog.lock());
        let Some(series) =
            catalog.open_step.clone().filter(|series| series.number_in(&catalog) == number)
        else {
            invalid!("step {number} is over; a step is committed once");
        };
        if let Some(scale) = scale.filter(|scale| !scale.is_finite()) {
            invalid!("the scale of a step must be finite, not {scale}");
        }
        drop(catalog);
        let list = series.whole_list(self)?;
        // Earlier pulls must give the old values, and earlier rounds must come first.
        let ending = Ending {
            wish: if scale.is_some() { Wish::Commit } else { Wish::Skip },
            keys: scale.map(|scale| (list.clone(), scale)).into_iter().collect(),
            drained: Some(list),
            ..Ending::default()
        };
        series.start_ending(self, ending)?;
        self.catalog.lock().open_step = None;
        series.finish_ending(self)?.refusal.map_or(Ok(()), Err)
    }

    /// Takes back this worker's pushes of the open step, if there is one. That keeps its number.
    #[doc(hidden)]
    pub fn discard_step(&self) {
        let open = self.catalog.lock().open_step.take();
        open.into_iter().for_each(|series| series.retract(self));
    }

    /// Refuses a wait for keys that only the commit will change.
    pub(super) fn check_not_in_step(&self, keys: &[Key]) -> Result<()> {
        let open = self.catalog.lock().open_step.clone();
        match open.and_then(|series| keys.iter().find(|key| series.has_pushed(self, key))) {
            Some(key) => invalid!(
                "the push of key {key} takes effect at the commit of this step; call step.commit() to wait for it"
            ),
            None => Ok(()),
        }
    }
}

impl<'w> Iterator for Steps<'w> {
    type Item = Result<Step<'w>>;

    fn next(&mut self) -> Option<Self::Item> {
        let worker = self.worker;
        let open = worker.open_step().filter(|_| std::mem::take(&mut self.has_begun));
        if let Some(Err(error)) = open.map(|number| worker.end_step(number, Some(1.0))) {
            worker.discard_step();
            return Some(Err(error));
        }
        // A loop that ignores errors must still end.
        let begun = (!self.has_failed).then(|| worker.begin_step(self.total).transpose())??;
        (self.has_begun, self.has_failed) = (begun.is_ok(), begun.is_err());
        Some(begun.map(|number| Step { worker, number }))
    }
}

impl Drop for Steps<'_> {
    fn drop(&mut self) {
        if self.has_begun {
            self.worker.discard_step();
        }
    }
}

impl Step<'_> {
    /// It counts from 0, and goes on from a checkpoint's after a `load`. Schedules see it as their round.
    pub fn number(self) -> u64 {
        self.number
    }

    /// Waits for the other workers, and applies the step. Later pulls give the new values.
    ///
    /// The optimizers' settings are those of the worker that has served longest, and so is the choice between
    /// this, [`commit_scaled`](Self::commit_scaled) and [`skip`](Self::skip). If any key cannot take the step,
    /// none does, and the error names that key.
    pub fn commit(self) -> Result<()> {
        self.commit_scaled(1.0)
    }

    /// As [`commit`](Self::commit), with the gradients of all optimizers multiplied by `scale`.
    pub fn commit_scaled(self, scale: f64) -> Result<()> {
        self.worker.end_step(self.number, Some(scale))
    }

    /// Ends the step, and changes nothing.
    pub fn skip(self) -> Result<()> {
        self.worker.end_step(self.number, None)
    }
}
