//! The verbs of embedding tables.

use std::collections::HashSet;
use std::sync::Arc;

use bytes::Bytes;
use gradmill_common::device::Context;
use gradmill_common::dtype::{DType, Layout};
use gradmill_common::engine::{Op, Property};
use gradmill_common::key::Key;
use gradmill_common::ndarray::NDArray;
use gradmill_common::table::{RowInit, TableSpec};
use gradmill_common::{Result, invalid};

use super::catalog::{Catalog, Entry};
use super::routing::{Repeats, Routing};
use super::transfer::guard_against_partial_groups;
use super::{Arrays, Caller, Ids, InitOptions, Keys, Pending, Transfer, Worker, gradient};
use crate::client::{Call, Contribution, Delivery, RowItem, RowWork};

/// What a table may have of its own. All workers must give the same.
#[derive(Debug, Clone)]
#[must_use]
pub struct TableOptions {
    dim: usize,
    dtype: DType,
    spec: TableSpec,
    key: InitOptions,
}

impl TableOptions {
    /// Rows of `dim` f32 values that start as zeros.
    pub fn new(dim: usize) -> Self {
        let spec = TableSpec { init: RowInit::Zeros, scale: 1.0, seed: 0 };
        Self { dim, dtype: DType::F32, spec, key: InitOptions::new() }
    }

    /// Any floating-point type.
    pub fn dtype(self, dtype: DType) -> Self {
        Self { dtype, ..self }
    }

    /// What a row holds until it is written.
    pub fn init(self, init: RowInit, scale: f64) -> Self {
        Self { spec: TableSpec { init, scale, ..self.spec }, ..self }
    }

    /// With the key and the id, this decides a row's initial value. The default is 0.
    pub fn seed(self, seed: u64) -> Self {
        Self { spec: TableSpec { seed, ..self.spec }, ..self }
    }

    /// A mode, reduction or optimizer, as for any key.
    pub fn with(self, key: InitOptions) -> Self {
        Self { key, ..self }
    }
}

/// An array of rows has one for each id: its last dimension is the table's, and the others may
/// have any shape. A list of tables takes a list of ids and a list of arrays, in one round trip.
impl Worker {
    /// Creates embedding tables, whose rows have any `u64` as their id. Every worker calls this.
    pub fn init_table(&self, keys: impl Keys, options: TableOptions) -> Result<()> {
        let layout = Layout::new(&[options.dim], options.dtype)?;
        let declare = |key| (key, layout.clone(), Bytes::new());
        self.declare(
            keys.into_keys().into_iter().map(declare).collect(),
            Some(options.spec),
            options.key,
        )
    }

    /// Reads rows in the order of `ids`, after all of this worker's earlier pushes have taken effect.
    pub fn pull_rows<'a>(
        &self,
        keys: impl Keys,
        ids: impl Ids<'a>,
        outs: impl Arrays<'a>,
    ) -> Result<Delivery> {
        self.transfer().pull_rows(keys, ids, outs)
    }

    /// As [`pull_rows`](Self::pull_rows), without waiting. Reading `outs` waits for it.
    pub fn pull_rows_async<'a>(
        &self,
        keys: impl Keys,
        ids: impl Ids<'a>,
        outs: impl Arrays<'a>,
    ) -> Result<Pending> {
        self.transfer().pull_rows_async(keys, ids, outs)
    }

    /// Pulls rows of one table into a new array.
    pub fn get_rows(&self, key: impl Into<Key>, ids: &[u64]) -> Result<NDArray> {
        let key = key.into();
        let row = self.layout(&key)?;
        let out = NDArray::empty(&[ids.len(), row.elements()], row.dtype())?;
        self.without_delivery(self.pull_rows(key, ids, &out))?;
        Ok(out)
    }

    /// Contributes to the tables' next round, as [`push`](Self::push) does. The rows of a repeated
    /// id are added. With no ids it still counts, and advances the optimizer's step.
    pub fn push_rows<'a>(
        &self,
        keys: impl Keys,
        ids: impl Ids<'a>,
        gradients: impl Arrays<'a>,
    ) -> Result<()> {
        self.transfer().push_rows(keys, ids, gradients)
    }

    /// Overwrites rows, outside any round, and waits for that. They keep their optimizer state.
    /// Of the rows of a repeated id, the last wins.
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
}

#[derive(Clone, Copy, PartialEq)]
enum Verb {
    Pull { will_wait: bool },
    Push,
    Set,
}

impl Transfer<'_> {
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

    fn start_rows(
        self,
        verb: Verb,
        keys: Vec<Key>,
        ids: Vec<&[u64]>,
        arrays: Vec<&NDArray>,
    ) -> Result<Pending> {
        let (worker, is_pull) = (self.worker, matches!(verb, Verb::Pull { .. }));
        if verb == Verb::Push && worker.backlog.is_full() {
            worker.wait_for(&keys, Call::Drain)?.output()?;
        }
        let layouts = check(&worker.catalog.lock(), &keys, &ids, &arrays)?;
        let routings = Vec::from_iter(
            ids.iter().zip(layouts).map(|(ids, row)| Arc::new(Routing::new(ids, row))),
        );

        let mut catalog = worker.catalog.lock();
        let entries = keys.iter().map(|key| catalog.entry(key)).collect::<Result<Vec<_>>>()?;
        if verb != (Verb::Pull { will_wait: false }) {
            catalog.check_not_held(&keys)?;
        }
        self.check_weight()?;
        if let Some(key) = repeated(&keys).filter(|_| verb == Verb::Push) {
            invalid!("table {key} is listed twice in one push; join its ids and rows");
        }
        let updates = if verb == Verb::Push { catalog.updates(&entries)? } else { Vec::new() };
        let inputs = Vec::from_iter(arrays.iter().copied().filter(|_| !is_pull).cloned());
        inputs.iter().try_for_each(NDArray::check_readable)?;

        // Nothing fails from here on, so a refused call has changed nothing.
        let op = Op::new("send rows").in_turn(entries.iter().map(|entry| &entry.turn));
        let op = op.reads(inputs.iter().map(NDArray::var)).priority(self.priority);
        let op = match inputs.iter().all(|input| input.context().is_host()) {
            true => op.property(Property::Async),
            false => op.property(Property::CopyFromDevice),
        };
        let claim = worker.backlog.claim(arrays.iter().map(|array| array.layout().bytes()));
        let tables = Vec::from_iter(entries.iter().map(|entry| entry.id));
        let weight = if self.weight == 0.0 { 1.0 } else { self.weight };
        let pushes = Vec::from_iter(keys.iter().zip(updates).map(|(key, update)| Contribution {
            gradient: Ok(None),
            weight,
            group: catalog.count_push(key, &update),
            update,
        }));

        let guard =
            guard_against_partial_groups(&worker.catalog, catalog.open_rounds(&keys).collect());
        let (resolver, pending) = Pending::new(&worker.unclaimed, guard.clone());
        let resolver = if verb == Verb::Push { resolver.unattended() } else { resolver };
        let caller = Caller::new(resolver, is_pull, Some(claim)).routed(routings.clone());
        let (priority, abstains) = (self.priority, self.weight == 0.0);
        worker.submit(op, caller.clone(), move || {
            let mut pushes = pushes.into_iter();
            let records = |position: usize, repeats| {
                let rows = gradient::share(&inputs[position])?.lend(Context::Pinned)?;
                routings[position].records(&rows, repeats)
            };
            let item = |(position, key)| {
                let work = match (verb, pushes.next()) {
                    (_, Some(push)) => {
                        RowWork::Push(push, (!abstains).then(|| records(position, Repeats::Add)))
                    }
                    (Verb::Set, _) => RowWork::Set(records(position, Repeats::LastWins)),
                    _ => RowWork::Pull(routings[position].requests()),
                };
                RowItem { key, work }
            };
            Call::Rows { items: tables.into_iter().enumerate().map(item).collect(), priority }
        });
        if is_pull {
            self.receive(caller, arrays.into_iter().map(|out| vec![out.clone()]).collect(), guard);
        }
        Ok(pending)
    }
}

/// Returns the layout of each table's rows.
fn check(
    catalog: &Catalog,
    keys: &[Key],
    ids: &[&[u64]],
    arrays: &[&NDArray],
) -> Result<Vec<Layout>> {
    if ids.len() != keys.len() || arrays.len() != keys.len() {
        invalid!(
            "got {} tables, {} lists of ids and {} arrays; give one of each",
            keys.len(),
            ids.len(),
            arrays.len()
        );
    }
    let check = |((key, ids), array): ((&Key, &&[u64]), &&NDArray)| {
        let Entry { spec, .. } = catalog.entry(key)?;
        let (row, got, count) = (&spec.layout, array.layout(), ids.len());
        if spec.table.is_none() {
            invalid!("key {key} is no table; create it with init_table, or use push and pull");
        }
        let has_rows =
            got.shape().ends_with(row.shape()) && got.elements() == count * row.elements();
        if got.dtype() != row.dtype() || !(has_rows || count == 0 && got.elements() == 0) {
            invalid!(
                "table {key}: expected a row for each of {count} ids, each {row}, but got {got}"
            );
        }
        Ok(row.clone())
    };
    keys.iter().zip(ids).zip(arrays).map(check).collect()
}

pub(super) fn repeated<'a>(keys: impl IntoIterator<Item = &'a Key>) -> Option<&'a Key> {
    let mut seen = HashSet::new();
    keys.into_iter().find(|&key| !seen.insert(key))
}
