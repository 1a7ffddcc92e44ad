//! The verbs that work on rows, both of embedding tables and of ordinary keys.

use std::sync::Arc;

use bytes::Bytes;
use gradmill_common::device::Context;
use gradmill_common::dtype::Layout;
use gradmill_common::engine::{Op, Property};
use gradmill_common::key::{Key, KeySpec};
use gradmill_common::ndarray::NDArray;
use gradmill_common::table::TableSpec;
use gradmill_common::{Result, invalid};
use gradmill_proto::data::RowVerb;

use super::arguments::repeated;
use super::catalog::Entry;
use super::routing::{Repeats, Routing};
use super::row_calls::{Missing, Verb};
use super::{Arrays, Ids, Keys, Pending, TableOptions, Transfer, Worker, gradient};
use crate::client::{Call, Delivery, RowItem, RowWork};

/// The rows of an ordinary key are the indices of its first dimension. An array of rows has one row
/// for each id: its last dimensions are those of a row, and the others may have any shape. With a
/// list of keys, a verb takes a list of ids and a list of arrays, and needs only one round trip.
impl Worker {
    /// Creates embedding tables, whose rows have any `u64` as their id. Every worker calls this.
    pub fn init_table(&self, keys: impl Keys, options: TableOptions) -> Result<()> {
        let layout = Layout::new(&[options.dim], options.dtype)?;
        let declare = |key| (key, layout.clone(), Bytes::new());
        let reserves_row_state = match &options.key.optimizer {
            Some(own) => own.as_ref().is_some_and(|optimizer| optimizer.is_row_wise()),
            None => self.catalog.lock().is_default_row_wise(),
        };
        self.declare(
            keys.into_keys().into_iter().map(declare).collect(),
            Some(TableSpec { reserves_row_state, ..options.spec }),
            options.key,
        )
    }

    /// Reads rows in the order of `ids`, after all of this worker's earlier pushes have taken
    /// effect.
    pub fn pull_rows<'a>(
        &self,
        keys: impl Keys,
        ids: impl Ids<'a>,
        outs: impl Arrays<'a>,
    ) -> Result<Delivery> {
        self.transfer().pull_rows(keys, ids, outs)
    }

    /// Like [`pull_rows`](Self::pull_rows), but does not wait. Reading `outs` waits for the pull.
    pub fn pull_rows_async<'a>(
        &self,
        keys: impl Keys,
        ids: impl Ids<'a>,
        outs: impl Arrays<'a>,
    ) -> Result<Pending> {
        self.transfer().pull_rows_async(keys, ids, outs)
    }

    /// Pulls rows of one key into a new array.
    pub fn get_rows(&self, key: impl Into<Key>, ids: &[u64]) -> Result<NDArray> {
        let key = key.into();
        let out = self.empty_rows(&key, ids.len())?;
        self.without_delivery(self.pull_rows(key, ids, &out))?;
        Ok(out)
    }

    /// Allocates an array for `count` rows of `key`.
    #[doc(hidden)]
    pub fn empty_rows(&self, key: &Key, count: usize) -> Result<NDArray> {
        let spec = self.spec(key)?;
        NDArray::empty(&[&[count], spec.row_shape()].concat(), spec.layout.dtype())
    }

    /// Contributes to the keys' next round, as [`push`](Self::push) does. The rows of a repeated id
    /// are added. A push with no ids still counts, and advances the optimizer's step.
    pub fn push_rows<'a>(
        &self,
        keys: impl Keys,
        ids: impl Ids<'a>,
        gradients: impl Arrays<'a>,
    ) -> Result<()> {
        self.transfer().push_rows(keys, ids, gradients)
    }

    /// Overwrites rows of tables outside any round, and waits until that is done. The rows keep
    /// their optimizer state. If an id is repeated, its last row wins. In a step, this takes effect
    /// with the commit, after the update.
    pub fn set_rows<'a>(
        &self,
        keys: impl Keys,
        ids: impl Ids<'a>,
        rows: impl Arrays<'a>,
    ) -> Result<()> {
        let started = self.transfer().start_rows(
            Verb::Set,
            keys.into_keys(),
            ids.into_ids(),
            rows.into_arrays(),
        );
        self.without_delivery(started?.wait())
    }

    /// Removes rows of tables and their optimizer state outside any round, and waits until that is
    /// done. Their ids then behave as if they had never been pushed. In a step, this takes effect
    /// with the commit, after the update.
    pub fn delete_rows<'a>(&self, keys: impl Keys, ids: impl Ids<'a>) -> Result<()> {
        let started =
            self.transfer().start_rows(Verb::Delete, keys.into_keys(), ids.into_ids(), Vec::new());
        self.without_delivery(started?.wait())
    }
}

impl Transfer<'_> {
    /// Sets what a pull of rows returns for the ids that have no row.
    pub fn missing(mut self, missing: Missing) -> Self {
        self.missing = missing;
        self
    }

    /// See [`Worker::pull_rows`].
    pub fn pull_rows<'a>(
        self,
        keys: impl Keys,
        ids: impl Ids<'a>,
        outs: impl Arrays<'a>,
    ) -> Result<Delivery> {
        self.start_rows(
            Verb::Pull { will_wait: true },
            keys.into_keys(),
            ids.into_ids(),
            outs.into_arrays(),
        )?
        .wait()
    }

    /// See [`Worker::pull_rows_async`].
    pub fn pull_rows_async<'a>(
        self,
        keys: impl Keys,
        ids: impl Ids<'a>,
        outs: impl Arrays<'a>,
    ) -> Result<Pending> {
        self.start_rows(
            Verb::Pull { will_wait: false },
            keys.into_keys(),
            ids.into_ids(),
            outs.into_arrays(),
        )
    }

    /// See [`Worker::push_rows`].
    pub fn push_rows<'a>(
        self,
        keys: impl Keys,
        ids: impl Ids<'a>,
        gradients: impl Arrays<'a>,
    ) -> Result<()> {
        self.start_rows(Verb::Push, keys.into_keys(), ids.into_ids(), gradients.into_arrays())
            .map(drop)
    }

    /// Checks a call on rows and starts it, either in the open step or on the engine.
    fn start_rows(
        self,
        verb: Verb,
        keys: Vec<Key>,
        ids: Vec<&[u64]>,
        arrays: Vec<&NDArray>,
    ) -> Result<Pending> {
        let worker = self.worker;
        let is_pull = matches!(verb, Verb::Pull { .. });
        if verb == Verb::Delete && ids.len() != keys.len() {
            invalid!("got {} keys and {} lists of ids; give one of each", keys.len(), ids.len());
        }
        if verb != Verb::Delete && (ids.len() != keys.len() || arrays.len() != keys.len()) {
            invalid!(
                "got {} keys, {} lists of ids and {} arrays; give one of each",
                keys.len(),
                ids.len(),
                arrays.len()
            );
        }
        let mut catalog = self.admit(&keys, !is_pull, verb == Verb::Push)?;
        let indices = keys.iter().map(|key| catalog.index(key)).collect::<Result<Vec<_>>>()?;
        let entries = Vec::from_iter(indices.iter().map(|&index| catalog.at(index)));
        let mut routings = Vec::new();
        for (position, (entry, ids)) in entries.iter().zip(ids).enumerate() {
            check_ids(verb, self.missing, &entry.spec, ids)?;
            if let Some(array) = arrays.get(position) {
                check_array(&entry.spec, ids.len(), array.layout())?;
            }
            if verb == Verb::Push {
                self.check_weight_suits(&entry.spec)?;
            }
            routings.push(Arc::new(Routing::new(ids, &entry.spec, catalog.num_shards)));
        }
        if verb != (Verb::Pull { will_wait: false }) {
            catalog.check_not_held(&keys)?;
        }
        if verb == Verb::Push
            && let Some(key) = repeated(&keys)
        {
            invalid!("key {key} is listed twice in one push; join its ids and rows");
        }
        if !is_pull && let Some(series) = self.series() {
            if verb == Verb::Push {
                catalog.check_has_resumed()?;
            }
            drop(catalog);
            self.rows_in_step(&series, &indices, &routings, &arrays, verb)?;
            return Ok(Pending::done(worker));
        }
        let updates = if verb == Verb::Push {
            catalog.check_has_resumed()?;
            catalog.updates(entries.iter().copied())?
        } else {
            Vec::new()
        };
        let inputs =
            if is_pull { Vec::new() } else { Vec::from_iter(arrays.iter().copied().cloned()) };
        inputs.iter().try_for_each(NDArray::check_readable)?;

        // Nothing fails from here on, so a refused call has changed nothing.
        let op = Op::new("send rows").in_turn(entries.iter().map(|entry| &entry.turn));
        let op = op.reads(inputs.iter().map(NDArray::var)).priority(self.highest_priority());
        let op = if inputs.iter().all(|input| input.context().is_host()) {
            op.property(Property::Async)
        } else {
            op.property(Property::CopyFromDevice)
        };
        let bytes = arrays.iter().map(|array| array.layout().bytes()).sum();
        let claim = worker.backlog.claim(keys.len(), bytes);
        let with_priority =
            |(position, entry): (usize, &&Entry)| (entry.id, self.priority_at(position));
        let ids_and_priorities = Vec::from_iter(entries.iter().enumerate().map(with_priority));
        let turn = |(index, update)| self.take_turn(&mut catalog, [index].into_iter(), update);
        let pushes = Vec::from_iter(indices.into_iter().zip(updates).map(turn));

        let (caller, pending, guard) =
            self.handles(&catalog, &keys, claim, is_pull, verb == Verb::Push);
        let caller = caller.routed(routings.clone());
        let abstains = self.weight == 0.0;
        let plain_verb = match (verb, self.missing) {
            (Verb::Delete, _) => RowVerb::Delete,
            (_, Missing::Initial) => RowVerb::Pull,
            (_, Missing::Zeros) => RowVerb::PullStored,
        };
        worker.submit(op, caller.clone(), move || {
            let mut pushes = pushes.into_iter();
            let records = |position: usize, repeats| {
                let rows = gradient::share(&inputs[position])?.lend(Context::Pinned)?;
                routings[position].records(&rows, repeats, Context::Cpu.storage()?)
            };
            let item = |(position, (key, priority))| {
                let work = match (verb, pushes.next()) {
                    (_, Some(push)) => {
                        RowWork::Push(push, (!abstains).then(|| records(position, Repeats::Add)))
                    }
                    (Verb::Set, _) => RowWork::Set(records(position, Repeats::LastWins)),
                    _ => RowWork::Plain(plain_verb, routings[position].requests()),
                };
                RowItem { key, priority, work }
            };
            Call::Rows(ids_and_priorities.into_iter().enumerate().map(item).collect())
        });
        if is_pull {
            let outputs = arrays.into_iter().map(|out| [out.clone()].into()).collect();
            self.receive(caller, outputs, guard);
        }
        Ok(pending)
    }
}

/// Checks that `verb` and `ids` suit an ordinary key. A table accepts any.
fn check_ids(verb: Verb, missing: Missing, spec: &KeySpec, ids: &[u64]) -> Result<()> {
    let KeySpec { key, layout, .. } = spec;
    if spec.is_table() {
        return Ok(());
    }
    let Some(&rows) = layout.shape().first() else {
        invalid!("key {key} is a scalar, and has no rows");
    };
    if verb == Verb::Set {
        invalid!("key {key} is no table; use broadcast, or push rows with no optimizer");
    }
    if verb == Verb::Delete || missing == Missing::Zeros {
        invalid!("key {key} is no table, so none of its rows can be missing");
    }
    if let Some(id) = ids.iter().find(|&&id| id >= rows as u64) {
        invalid!("key {key} has {rows} rows, and so no row {}", id.cast_signed());
    }
    Ok(())
}

/// Checks that an array of layout `got` has `count` rows of the key.
fn check_array(spec: &KeySpec, count: usize, got: &Layout) -> Result<()> {
    let key = &spec.key;
    let row = Layout::new(spec.row_shape(), spec.layout.dtype())?;
    let has_rows = got.shape().ends_with(row.shape())
        && Some(got.elements()) == count.checked_mul(row.elements());
    if got.dtype() != row.dtype() || !(has_rows || count == 0 && got.elements() == 0) {
        invalid!("key {key}: expected a row for each of {count} ids, each {row}, but got {got}");
    }
    Ok(())
}
