//! The lookups of embedding layers. Each distinct id has one row and one gradient, however often it
//! is used.
//!
//! The arrays are plain NumPy arrays: ids are int64, bags are float32, and whole sets of rows are
//! bytes.

mod bags;
mod distinct;

use std::sync::Arc;

use bytemuck::Pod;
use gradmill::storage::ForeignMemory;
use gradmill::{KVStore, Key, PulledRows, RowGradient, RowPlan, RowSums};
use gradmill_common::table::sorted_in_row_order;
use parking_lot::Mutex;
use pyo3::prelude::*;

use self::bags::{Bags, Bounds, Place};
use self::distinct::{MAX_IDS, Numbering};
use crate::arguments::Object;
use crate::arrays::{WriteBacks, raw_bytes, strided_matrix};
use crate::calls::{InvalidError, exception};
use crate::handle::Handle;
use crate::store::Store;

/// The distinct ids of one lookup in a table.
#[pyclass(frozen, module = "gradmill._native")]
pub(crate) struct Lookup {
    plan: Arc<RowPlan>,
    padding: Option<u64>,
    /// For each id that was given, where its row is.
    places: Vec<Place>,
}

/// The rows of a lookup's distinct ids.
#[pyclass(frozen, module = "gradmill._native")]
pub(crate) struct Rows {
    #[pyo3(get)]
    lookup: Py<Lookup>,
    pulled: PulledRows,
}

/// The gradients of a lookup's rows, while the backward pass adds to them.
#[pyclass(frozen, module = "gradmill._native")]
pub(crate) struct Sums {
    lookup: Py<Lookup>,
    /// `None` once `finish` has been called.
    sums: Mutex<Option<RowSums>>,
}

/// The gradients of some distinct ids, ready to be pushed.
#[pyclass(frozen, module = "gradmill._native")]
pub(crate) struct Gradient(RowGradient);

/// Mirrors `Bags` in `_lookup.py`.
#[derive(FromPyObject)]
struct PyBags<'py>(usize, usize, usize, Option<Object<'py>>, bool);

/// Starts to pull rows from several tables. Each element of `wanted` has a table's name, the ids,
/// and the padding id if there is one.
#[pyfunction]
pub(crate) fn look_up(
    py: Python<'_>,
    store: &Store,
    wanted: Vec<(String, Object<'_>, Option<u64>)>,
) -> PyResult<(Handle, Vec<Rows>)> {
    let arrays = wanted.iter().map(|(_, ids, _)| raw_bytes(ids, false));
    let arrays = arrays.collect::<PyResult<Vec<_>>>()?;
    let mut tables = Vec::new();
    for ((key, _, padding), ids) in wanted.iter().zip(&arrays) {
        tables.push((Key::from(&key[..]), view::<u64>(ids)?, *padding));
    }
    let (lookups, (pending, pulled)) = store.call(py, |kv| {
        let lookups = tables.iter().map(|(key, ids, padding)| Lookup::new(kv, key, ids, *padding));
        let lookups = lookups.collect::<gradmill::Result<Vec<_>>>()?;
        let plans = Vec::from_iter(lookups.iter().map(|lookup| lookup.plan.clone()));
        Ok((lookups, kv.transfer().pull_planned(&plans)?))
    })?;
    let rows = |(lookup, pulled)| Ok(Rows { lookup: Py::new(py, lookup)?, pulled });
    let rows = lookups.into_iter().zip(pulled).map(rows).collect::<PyResult<_>>()?;
    Ok((Handle::new(pending, WriteBacks::default(), &store.dropped), rows))
}

/// Pushes into the open step of `series` or, without a series, as `push_rows` does.
#[pyfunction]
pub(crate) fn push_gradients(
    py: Python<'_>,
    store: &Store,
    series: Option<&crate::series::Series>,
    gradients: Vec<Py<Gradient>>,
    weight: f64,
) -> PyResult<()> {
    let gradients = Vec::from_iter(gradients.iter().map(|gradient| &gradient.get().0));
    store.call(py, |kv| {
        let mut transfer = kv.transfer().weight(weight);
        if let Some(series) = series {
            transfer = transfer.in_series(&series.series);
        }
        transfer.push_gradients(&gradients)
    })
}

impl Lookup {
    fn new(kv: &KVStore, key: &Key, given: &[u64], padding: Option<u64>) -> gradmill::Result<Self> {
        if given.len() >= MAX_IDS {
            gradmill_common::invalid!("a lookup has fewer than {MAX_IDS} ids");
        }
        let mut numbering = Numbering::new(given.len() + 1);
        // If there is a padding id, it gets number 0, and the ids with rows start at 1.
        let first = usize::from(padding.is_some());
        if let Some(padding) = padding {
            numbering.number_of(padding);
        }
        let numbers = Vec::from_iter(given.iter().map(|&id| numbering.number_of(id)));
        let plan = kv.plan_rows(key, &sorted_in_row_order(&numbering.ids()[first..]))?;
        let of_padding = Place { bucket: plan.buckets().len() as u32, row: 0 };
        let mut by_number = vec![of_padding; numbering.ids().len()];
        for (bucket, ids) in (0..).zip(plan.buckets()) {
            for (row, &id) in (0..).zip(&plan.ids()[ids.clone()]) {
                by_number[numbering.number_of(id) as usize] = Place { bucket, row };
            }
        }
        let places = numbers.iter().map(|&number| by_number[number as usize]).collect();
        Ok(Self { plan, padding, places })
    }

    /// Runs `work` on the given bags of this lookup, without the GIL.
    fn on_bags(
        &self,
        py: Python<'_>,
        PyBags(first, count, size, offsets, is_mean): PyBags<'_>,
        work: impl FnOnce(&Bags<'_>) -> Option<()> + Send,
    ) -> PyResult<()> {
        let offsets = offsets.map(|offsets| raw_bytes(&offsets, false)).transpose()?;
        let bounds = match &offsets {
            Some(offsets) => Bounds::Offsets(view(offsets)?),
            None => Bounds::Equal { count, size },
        };
        let places = self.places.get(first..).ok_or_else(mismatch_error)?;
        let dim = self.plan.row_bytes() / size_of::<f32>();
        py.detach(|| work(&Bags { places, bounds, dim, is_mean })).ok_or_else(mismatch_error)
    }
}

#[pymethods]
impl Lookup {
    /// The number of distinct ids.
    #[getter]
    fn count(&self) -> usize {
        self.plan.ids().len()
    }

    /// Returns whether this lookup was made from exactly these ids and this padding id.
    fn is_of(&self, given: Object<'_>, padding: Option<u64>) -> PyResult<bool> {
        let given = raw_bytes(&given, false)?;
        let given = view::<u64>(&given)?;
        let ids = self.plan.ids();
        let by_bucket = self.plan.buckets().iter().map(|bucket| &ids[bucket.clone()]);
        let by_bucket = Vec::from_iter(by_bucket.chain([self.padding.as_slice()]));
        let is_same = |(place, id): (&Place, &u64)| {
            by_bucket[place.bucket as usize][place.row as usize] == *id
        };
        Ok((padding, given.len()) == (self.padding, self.places.len())
            && self.places.iter().zip(given).all(is_same))
    }

    /// Fills `out` with the index of each given id among the distinct ids, starting with the given
    /// id at `first`. The index of the padding id is one past the last.
    fn write_indices(&self, first: usize, out: Object<'_>) -> PyResult<()> {
        let starts = self.plan.buckets().iter().map(|bucket| bucket.start);
        let starts = Vec::from_iter(starts.chain([self.plan.ids().len()]));
        let mut out = raw_bytes(&out, true)?;
        for (index, place) in view_mut(&mut out)?.iter_mut().zip(self.places.iter().skip(first)) {
            *index = starts[place.bucket as usize] + place.row as usize;
        }
        Ok(())
    }
}

#[pymethods]
impl Rows {
    fn pool(&self, py: Python<'_>, bags: PyBags<'_>, pooled: Object<'_>) -> PyResult<()> {
        let buckets = self.pulled.buckets();
        let mut pooled = raw_bytes(&pooled, true)?;
        let buckets = buckets.map_err(exception)?;
        let pooled = view_mut(&mut pooled)?;
        let buckets = Vec::from_iter(buckets.iter().map(|rows| &rows[..]));
        self.lookup.get().on_bags(py, bags, |bags| bags.pool(&buckets, pooled))
    }

    fn copy_to(&self, out: Object<'_>) -> PyResult<()> {
        concatenate(self.pulled.buckets().map_err(exception)?.iter().map(|rows| &rows[..]), &out)
    }
}

#[pymethods]
impl Sums {
    #[new]
    fn new(lookup: Py<Lookup>) -> PyResult<Self> {
        let sums = lookup.get().plan.zeros().map_err(exception)?;
        Ok(Self { lookup, sums: Mutex::new(Some(sums)) })
    }

    /// Adds the gradients of some bags. `pooled` may be a range of columns in a wider matrix, as
    /// the backward pass of `torch.cat` produces.
    fn add(&self, py: Python<'_>, bags: PyBags<'_>, pooled: Object<'_>) -> PyResult<()> {
        let (pooled, stride) = strided_matrix(&pooled)?;
        let pooled = view(&pooled)?;
        self.lookup.get().on_bags(py, bags, |bags| {
            bags.unpool(pooled, stride, &mut self.sums.lock().as_mut()?.buckets_mut().ok()?)
        })
    }

    fn finish(&self) -> PyResult<Gradient> {
        let sums = self.sums.lock().take().ok_or_else(mismatch_error)?;
        sums.finish().map(Gradient).map_err(exception)
    }
}

#[pymethods]
impl Gradient {
    /// See `RowGradient::new`.
    #[new]
    fn new(py: Python<'_>, lookups: Vec<Py<Lookup>>, rows: Object<'_>) -> PyResult<Self> {
        let plans = Vec::from_iter(lookups.iter().map(|lookup| &*lookup.get().plan));
        let rows = raw_bytes(&rows, false)?;
        let rows = rows.bytes();
        py.detach(|| RowGradient::new(&plans, rows)).map(Self).map_err(exception)
    }

    /// The total size of the rows.
    #[getter]
    fn nbytes(&self) -> usize {
        self.0.rows().map(<[u8]>::len).sum()
    }

    fn copy_to(&self, out: Object<'_>) -> PyResult<()> {
        concatenate(self.0.rows(), &out)
    }
}

fn concatenate<'a>(parts: impl Iterator<Item = &'a [u8]>, out: &Object<'_>) -> PyResult<()> {
    let mut out = raw_bytes(out, true)?;
    let mut rest = view_mut::<u8>(&mut out)?;
    for part in parts {
        rest.split_off_mut(..part.len()).ok_or_else(mismatch_error)?.copy_from_slice(part);
    }
    Ok(())
}

fn view<T: Pod>(memory: &ForeignMemory) -> PyResult<&[T]> {
    match memory.bytes() {
        [] => Ok(&[]),
        bytes => bytemuck::try_cast_slice(bytes).map_err(|_| mismatch_error()),
    }
}

fn view_mut<T: Pod>(memory: &mut ForeignMemory) -> PyResult<&mut [T]> {
    match memory.bytes_mut(0..memory.size()) {
        [] => Ok(&mut []),
        bytes => bytemuck::try_cast_slice_mut(bytes).map_err(|_| mismatch_error()),
    }
}

fn mismatch_error() -> PyErr {
    InvalidError::new_err("the arrays of a lookup do not suit each other")
}
