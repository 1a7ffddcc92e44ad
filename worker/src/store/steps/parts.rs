//! The numbered parts of a step. Each part counts once, whichever worker runs it.
//!
//! The workers repeat the following until the shards have all parts. They meet in a gather, in
//! which all of them see which parts are missing, and deal those. Each worker runs its share, and
//! goes to the next gather once the shards have its parts.

use std::sync::atomic::Ordering;
use std::time::Instant;

use bytes::Bytes;
use gradmill_common::{Error, Result, invalid};

use super::parted_step::{Dealing, PartedStep, Totals};
use super::series::{Pushes, Series};
use crate::CallName;
use crate::client::StepCall;
use crate::store::Worker;

impl Series {
    /// Deals the open step's parts among the workers that are present.
    pub(super) fn begin_parts(&self, worker: &Worker, total: u32) -> Result<()> {
        self.state.lock().pushes = Pushes::OutsideParts;
        let dealing = &mut *self.dealing.lock();
        let step = dealing.step.insert(PartedStep::new(total));
        step.exchange_reports(worker, &dealing.record, None)?;
        dealing.record.last_parts = step.queue.iter().copied().collect();
        self.tell(worker, StepCall::Parts { total, finished: Vec::new(), waits: false });
        Ok(())
    }

    /// Ends the running part, and begins this worker's next one. Returns `None` once the shards
    /// have every part.
    pub fn next_part(&self, worker: &Worker) -> Result<Option<u32>> {
        let _name = CallName::set("steps");
        let Dealing { record, step } = &mut *self.dealing.lock();
        let step = step.as_mut().ok_or_else(no_parts)?;
        let parts = |step: &PartedStep, waits| StepCall::Parts {
            total: step.total,
            finished: step.own.keys().copied().collect(),
            waits,
        };
        if let Some((_, since)) = step.running.take() {
            let mut state = self.state.lock();
            self.send_repeats(worker, &mut state)?;
            state.end_part();
            drop(state);
            step.busy += since.elapsed();
            worker.driver.sharing.parts.fetch_add(1, Ordering::Relaxed);
            if !step.queue.is_empty() {
                self.tell(worker, parts(step, false));
            }
        }
        while step.totals.is_none() {
            if let Some(part) = step.queue.pop_front() {
                self.state.lock().pushes = Pushes::InPart(part);
                step.running = Some((part, Instant::now()));
                step.own.insert(part, Totals::new());
                return Ok(Some(part));
            }
            let attempt = self.call(worker, parts(step, true)).output()?.step.attempt;
            step.exchange_reports(worker, record, attempt)?;
            if step.totals.is_some() {
                record.micros = step.micros_per_part(record.micros);
            }
        }
        Ok(None)
    }

    /// Returns the part that this worker is running.
    pub fn running_part(&self) -> Option<u32> {
        self.dealing.lock().step.as_ref()?.running.map(|(part, _)| part)
    }

    /// Returns the parts that this worker was first dealt in the open step. It will most likely get
    /// the same ones in the next step.
    pub fn dealt_parts(&self) -> Vec<u32> {
        self.dealing.lock().record.last_parts.clone()
    }

    /// Adds `value` to a named figure of the running part.
    pub fn add_figure(&self, name: &str, value: f64) -> Result<()> {
        let step = &mut self.dealing.lock().step;
        let Some(PartedStep { running: Some((part, _)), own, .. }) = step else {
            invalid!("a figure belongs to a part; add {name:?} inside the loop over step.parts()");
        };
        *own.entry(*part).or_default().entry(name.into()).or_default() += value;
        Ok(())
    }

    /// Sets bytes that every worker gets with the totals. Call this while running part 0.
    pub fn attach(&self, attachment: Bytes) {
        if let Some(step) = &mut self.dealing.lock().step {
            step.attachment = attachment;
        }
    }

    /// Returns the totals and the attachment of the latest step.
    pub fn totals(&self) -> Result<(Totals, Bytes)> {
        let step = &self.dealing.lock().step;
        match step.as_ref().ok_or_else(no_parts)? {
            PartedStep { totals: Some(totals), attachment, .. } => {
                Ok((totals.clone(), attachment.clone()))
            }
            _ => invalid!("not all parts are in; run the loop over step.parts() to its end first"),
        }
    }

    /// Returns whether the open step has parts, and the shards have all of them.
    pub(super) fn has_all_parts(&self) -> bool {
        let has_parts = self.state.lock().pushes != Pushes::Plain;
        has_parts && self.totals().is_ok()
    }
}

fn no_parts() -> Error {
    Error::Invalid("this step has no parts; give steps their number".into())
}
