//! The numbered parts of a step, each of which counts once, whoever runs it.
//!
//! A step has rounds of work. Each begins with a gather, from which all workers see which parts nobody has, and
//! deal those. A worker comes to the next gather once the shards have its parts.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use bytes::Bytes;
use gradmill_common::node::NodeId;
use gradmill_common::{Error, Result, invalid};
use serde::{Deserialize, Serialize};

use super::dealing::{Record, deal};
use super::series::{Pushes, Series};
use crate::CallName;
use crate::client::StepCall;
use crate::store::Worker;
use crate::store::gather::{Offer, decode, encode};

/// A part on which so many workers have died fails the job.
const MOST_DEATHS: u8 = 3;

/// A worker that was too slow to get a part counts as this much faster in each step, until it is tried again.
const FORGIVENESS: f64 = 0.97;

/// Figures by name, each added up over the parts of a step in their order.
pub type Totals = BTreeMap<String, f64>;

/// What a series keeps of parts.
#[derive(Debug, Default)]
pub(super) struct Dealing {
    record: Record,
    step: Option<PartedStep>,
}

#[derive(Debug, Default)]
struct PartedStep {
    total: u32,
    /// The latest deal, by rank, and what is left of this worker's share.
    hands: BTreeMap<u32, Vec<u32>>,
    queue: VecDeque<u32>,
    running: Option<(u32, Instant)>,
    /// This worker's parts, each with its figures. The one that is running is among them.
    own: BTreeMap<u32, Totals>,
    busy: Duration,
    /// What part 0 tells all workers.
    attachment: Bytes,
    /// By part, how many workers were lost while they had it.
    deaths: BTreeMap<u32, u8>,
    /// Once every part is in.
    totals: Option<Totals>,
}

/// What a worker says in each gather. The attachment follows it.
#[derive(Debug, Serialize, Deserialize)]
struct Report {
    record: Record,
    /// The attempt in which the shards have its parts.
    attempt: Option<u64>,
    /// With the bits of their figures, as JSON would lose some.
    parts: BTreeMap<u32, BTreeMap<String, u64>>,
}

impl Series {
    /// Deals the open step's parts among the workers that are there.
    pub(super) fn begin_parts(&self, worker: &Worker, total: u32) -> Result<()> {
        self.state.lock().pushes = Pushes::OutsideParts;
        let dealing = &mut *self.dealing.lock();
        let step = dealing.step.insert(PartedStep { total, ..PartedStep::default() });
        step.meet(worker, &dealing.record, None)?;
        dealing.record.last_parts = step.queue.iter().copied().collect();
        self.tell(worker, StepCall::Parts { total, finished: Vec::new(), waits: false });
        Ok(())
    }

    /// Ends the part that is running, and begins this worker's next. It gives `None` once every part is in.
    pub fn next_part(&self, worker: &Worker) -> Result<Option<u32>> {
        let (_name, Dealing { record, step }) = (CallName::set("steps"), &mut *self.dealing.lock());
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
            step.meet(worker, record, attempt)?;
            if step.totals.is_some() {
                record.micros = step.pace(record.micros);
            }
        }
        Ok(None)
    }

    /// The part that this worker is running.
    pub fn running_part(&self) -> Option<u32> {
        self.dealing.lock().step.as_ref()?.running.map(|(part, _)| part)
    }

    /// Those that this worker was first dealt in the open step. The next step will most likely deal it the same.
    pub fn dealt_parts(&self) -> Vec<u32> {
        self.dealing.lock().record.last_parts.clone()
    }

    /// Adds to a figure of the part that is running.
    pub fn add_figure(&self, name: &str, value: f64) -> Result<()> {
        let step = &mut self.dealing.lock().step;
        let Some(PartedStep { running: Some((part, _)), own, .. }) = step else {
            invalid!("a figure belongs to a part; add {name:?} inside the loop over step.parts()");
        };
        *own.entry(*part).or_default().entry(name.into()).or_default() += value;
        Ok(())
    }

    /// In part 0: gives every worker these bytes with the totals.
    pub fn attach(&self, attachment: Bytes) {
        if let Some(step) = &mut self.dealing.lock().step {
            step.attachment = attachment;
        }
    }

    /// Those of the latest step, with its attachment.
    pub fn totals(&self) -> Result<(Totals, Bytes)> {
        let step = &self.dealing.lock().step;
        match step.as_ref().ok_or_else(no_parts)? {
            PartedStep { totals: Some(totals), attachment, .. } => {
                Ok((totals.clone(), attachment.clone()))
            }
            _ => invalid!("not all parts are in; run the loop over step.parts() to its end first"),
        }
    }

    /// Whether the open step has parts, and they are all in.
    pub(super) fn has_all_parts(&self) -> bool {
        let has_parts = self.state.lock().pushes != Pushes::Plain;
        has_parts && self.totals().is_ok()
    }
}

impl PartedStep {
    /// Hears which parts the other workers have. That ends the step's parts, or deals the missing ones.
    fn meet(&mut self, worker: &Worker, record: &Record, attempt: Option<u64>) -> Result<()> {
        let bits = |figures: &Totals| {
            figures.iter().map(|(name, value)| (name.clone(), value.to_bits())).collect()
        };
        let parts = self.own.iter().map(|(&part, figures)| (part, bits(figures))).collect();
        let own = encode(&Report { record: record.clone(), attempt, parts }, &self.attachment)?;
        let gathered = worker.gather(Offer::of("parts").saying(self.total.into()), own)?;
        if let Some(other) = gathered.entries.iter().find(|each| each.word != u64::from(self.total))
        {
            invalid!(
                "this step has {} parts here, but {} on worker {}",
                self.total,
                other.word,
                other.rank
            );
        }
        worker.num_workers.store(gathered.entries.len() as u32, Ordering::Relaxed);
        let mut reports = BTreeMap::<u32, (Report, Bytes)>::new();
        for (entry, payload) in gathered.payloads() {
            reports.insert(entry.rank, decode(&payload)?);
        }

        let held = BTreeMap::from_iter(reports.values().flat_map(|(report, _)| &report.parts));
        let missing = Vec::from_iter((0..self.total).filter(|part| !held.contains_key(part)));
        // After a retry, the shards may lack the parts of a worker that was lost after its report.
        let attempts = || reports.values().filter_map(|(report, _)| report.attempt);
        if missing.is_empty() && attempts().min() == attempts().max() {
            let mut totals = Totals::new();
            for (name, &bits) in held.into_values().flatten() {
                *totals.entry(name.clone()).or_default() += f64::from_bits(bits);
            }
            let first = reports.values().find(|(report, _)| report.parts.contains_key(&0));
            self.attachment = first.map(|(_, attachment)| attachment.clone()).unwrap_or_default();
            self.totals = Some(totals);
            return Ok(());
        }
        self.count_deaths(worker, |rank| !reports.contains_key(&rank))?;
        let records = Vec::from_iter(reports.values().map(|(report, _)| &report.record));
        let mut hands = deal(&missing, &records);
        // A part that may be what kills its workers goes alone, so that no other is blamed.
        if self.deaths.values().any(|&deaths| deaths + 1 >= MOST_DEATHS) {
            hands.iter_mut().for_each(|hand| hand.truncate(1));
        }
        self.hands = reports.into_keys().zip(hands).collect();
        self.queue = self.hands.get(&worker.rank()).cloned().unwrap_or_default().into();
        Ok(())
    }

    fn count_deaths(&mut self, worker: &Worker, is_lost: impl Fn(u32) -> bool) -> Result<()> {
        for (&rank, hand) in self.hands.iter().filter(|(rank, _)| is_lost(**rank)) {
            for &part in hand {
                let deaths = self.deaths.entry(part).or_default();
                *deaths += 1;
                if *deaths >= MOST_DEATHS && hand.len() == 1 {
                    let reason = format!(
                        "{deaths} workers have died while they ran part {part} of this step"
                    );
                    return Err(worker
                        .blame(NodeId::worker(rank), reason)
                        .unwrap_or(Error::Closed));
                }
            }
        }
        Ok(())
    }

    /// How long a part takes this worker, if it took so many microseconds `before` this step.
    fn pace(&self, before: Option<u64>) -> Option<u64> {
        match (self.busy.as_micros() as u64).checked_div(self.own.len() as u64) {
            Some(now) => Some(before.map_or(now, |before| before.midpoint(now))),
            None => before.map(|before| (before as f64 * FORGIVENESS) as u64),
        }
    }
}

fn no_parts() -> Error {
    Error::Invalid("this step has no parts; give steps their number".into())
}
