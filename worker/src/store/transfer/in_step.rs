//! The pushes of a transfer that go to an open step, and not to rounds. They are checked against
//! the step, and copied at once on the caller's thread.

use std::sync::Arc;

use bytes::Bytes;
use gradmill_common::device::Context;
use gradmill_common::engine::{Completion, Engine, Op};
use gradmill_common::key::KeySpec;
use gradmill_common::ndarray::NDArray;
use gradmill_common::{Result, invalid};
use gradmill_proto::data::Form;
use gradmill_proto::step::Content;

use super::Transfer;
use crate::store::catalog::KeyList;
use crate::store::operands::{Gradients, Operands};
use crate::store::routing::{Packed, Repeats, Routing};
use crate::store::row_calls::Verb;
use crate::store::steps::{Packer, Series, check_suits_parts, targets};
use crate::store::{InlineVec, gradient};

impl Transfer<'_> {
    /// Adds `values` to the open step of `series`. A key's first push is sent at once. Its further
    /// pushes in the step are summed on this worker, and sent by `send_repeats`.
    pub(super) fn push_in_step(
        self,
        series: &Series,
        list: &KeyList,
        values: Operands,
    ) -> Result<()> {
        let worker = self.worker;
        let mut state = series.state.lock();
        let _reading = acquire_for_reading(values.arrays())?;
        let catalog = worker.catalog.lock();
        let targets = targets(&catalog, list.members.iter().map(|member| member.index));
        let runs = catalog.runs_in_step(list);
        targets.iter().try_for_each(|target| self.check_suits(series, &target.spec))?;
        targets.iter().try_for_each(|target| check_suits_parts(&state, &catalog, target))?;
        drop(catalog);

        let gradients = Gradients::new(values, worker.sums_on_device);
        let priorities = self.priorities_by_place(list);
        let mut packer = Packer::new(worker, series, &mut state)?;
        for run in runs {
            packer.priority = priorities
                .get(run.clone())
                .and_then(|of_run| of_run.iter().copied().max())
                .unwrap_or(self.highest_priority());
            let has_repeats =
                targets[run.clone()].iter().any(|target| packer.state.has_pushed(target.index));
            if run.len() > 1 && !has_repeats {
                packer.push_run(&targets[run.clone()], &gradients, run, self.weight)?;
                continue;
            }
            for place in run {
                gradients.read(place, |bytes| {
                    let target = &targets[place];
                    let is_repeat = packer.state.note_push(target.index);
                    if is_repeat {
                        packer.add_repeat(target, bytes, self.weight)
                    } else {
                        packer.push_key(target, bytes, (self.weight, self.weight), false)
                    }
                })??;
            }
        }
        Ok(())
    }

    /// Pushes, sets or deletes rows of the keys at these `indices` of the catalog, in the open step
    /// of `series`.
    pub(in crate::store) fn rows_in_step(
        self,
        series: &Series,
        indices: &[usize],
        routings: &[Arc<Routing>],
        arrays: &[&NDArray],
        verb: Verb,
    ) -> Result<()> {
        let repeats = if verb == Verb::Push { Repeats::Add } else { Repeats::LastWins };
        let _reading = acquire_for_reading(arrays.iter().copied())?;
        let targets = targets(&self.worker.catalog.lock(), indices.iter().copied());
        // The magnitudes are found while the copies are in the cache.
        let pack = |(position, routing): (usize, &Arc<Routing>)| {
            if verb == Verb::Delete {
                let requests = routing.requests().into_iter();
                return Ok(requests.map(|piece| Packed { piece, magnitude: 0.0 }).collect());
            }
            let rows = gradient::share(arrays[position])?.lend(Context::Pinned)?;
            let pieces = routing.records(&rows, repeats, &self.worker.driver.sharing.gradients)?;
            let spec = &targets[position].spec;
            Ok(pieces.into_iter().map(|piece| Packed::measure(spec, piece)).collect())
        };
        let abstains = verb == Verb::Push && self.weight == 0.0;
        let pieces_by_key = if abstains {
            Vec::new()
        } else {
            routings.iter().enumerate().map(pack).collect::<Result<_>>()?
        };
        self.packed_in_step(series, indices, pieces_by_key, verb)
    }

    /// Like `rows_in_step`, for rows that have already been packed into pieces.
    pub(in crate::store) fn packed_in_step(
        self,
        series: &Series,
        indices: &[usize],
        pieces_by_key: Vec<Vec<Packed>>,
        verb: Verb,
    ) -> Result<()> {
        let worker = self.worker;
        let mut state = series.state.lock();
        let targets = targets(&worker.catalog.lock(), indices.iter().copied());
        for target in &targets {
            self.check_suits(series, &target.spec)?;
            if verb == Verb::Push {
                check_suits_parts(&state, &worker.catalog.lock(), target)?;
            }
        }
        let mut packer = Packer::new(worker, series, &mut state)?;
        for (position, (target, pieces)) in targets.iter().zip(pieces_by_key).enumerate() {
            packer.priority = self.priority_at(position);
            let is_repeat = verb == Verb::Push && packer.state.note_push(target.index);
            // A bucket without rows gets an empty contribution, because every bucket counts the
            // step, and must know how large the new rows are.
            for index in 0..target.spec.buckets(worker.driver.job.num_shards()) {
                let mut own = InlineVec::from_iter(
                    pieces
                        .iter()
                        .filter(|packed| packed.piece.bucket == index)
                        .map(|packed| (packed.piece.payload.clone(), packed.magnitude)),
                );
                if own.is_empty() {
                    own.push((Bytes::new(), 0.0));
                }
                for (payload, magnitude) in own {
                    let form = Form::Rows;
                    let weight = self.weight;
                    let content = match verb {
                        Verb::Set => Content::Rows,
                        Verb::Delete => Content::DeletedRows,
                        _ => Content::Gradient { form, weight, mass: weight, magnitude, is_repeat },
                    };
                    packer.add(target.id, index, 1, content, payload);
                }
            }
        }
        Ok(())
    }

    fn check_suits(self, series: &Series, spec: &KeySpec) -> Result<()> {
        if spec.mode != series.mode() {
            invalid!(
                "key {} is in {} mode, but these steps are for {} keys; push it after step.commit()",
                spec.key,
                spec.mode,
                series.mode()
            );
        }
        self.check_weight_suits(spec)
    }
}

/// Keeps the engine from writing to some arrays until it is dropped.
struct ReadGuard(Option<Completion>);

/// Waits until `arrays` can be read.
fn acquire_for_reading<'a>(arrays: impl Iterator<Item = &'a NDArray>) -> Result<ReadGuard> {
    let arrays = Vec::from_iter(arrays);
    arrays.iter().try_for_each(|array| array.check_readable())?;
    let op =
        (!arrays.is_empty()).then(|| Op::new("push").reads(arrays.iter().map(|array| array.var())));
    let reading = ReadGuard(op.map(|op| Engine::global().acquire(op)).transpose()?);
    // Look for failed arrays now. A refused push must add nothing, so no error may appear once the
    // copying has begun.
    arrays.iter().try_for_each(|array| gradient::share(array).map(drop))?;
    Ok(reading)
}

impl Drop for ReadGuard {
    fn drop(&mut self) {
        if let Some(completion) = self.0.take() {
            completion.finish(Ok(()));
        }
    }
}
