//! The arithmetic of embedding layers on the worker. Each distinct id has one row, however often it is used.
//!
//! The arrays are of bytes, and are viewed as the types that the functions name.

use bytemuck::Pod;
use gradmill::storage::ForeignMemory;
use gradmill::storage::hints::{LOOKAHEAD, prefetch};
use gradmill_common::device::with_widest_vectors;
use gradmill_common::table::{in_row_order, mix};
use pyo3::prelude::*;

use crate::arguments::Object;
use crate::arrays::raw_bytes;
use crate::calls::InvalidError;

/// Writes the distinct `given` ids to the start of `ids`, in the order in which they travel, and returns their
/// number. `places` gets the place of each given id among them, or for `padding` that number.
#[pyfunction]
pub(crate) fn distinct(
    py: Python<'_>,
    given: Object<'_>,
    padding: Option<u64>,
    ids: Object<'_>,
    places: Object<'_>,
) -> PyResult<usize> {
    let (given, mut ids, mut places) =
        (raw_bytes(&given, false)?, raw_bytes(&ids, true)?, raw_bytes(&places, true)?);
    let (given, ids, places) =
        (view::<u64>(&given)?, view_mut::<u64>(&mut ids)?, view_mut::<usize>(&mut places)?);
    if ids.len() != given.len() || places.len() != given.len() || given.len() >= FREE as usize {
        return Err(unsuited());
    }
    Ok(py.detach(|| {
        let found = number_as_they_come(given, padding, places);
        let first = usize::from(padding.is_some());
        let count = found.len() - first;
        let mut new_places = vec![count as u32; found.len()];
        for (place, (id, index)) in in_row_order(&found[first..]).into_iter().enumerate() {
            (ids[place], new_places[first + index]) = (id, place as u32);
        }
        for place in places {
            *place = new_places[*place] as usize;
        }
        count
    }))
}

/// Bags of rows of f32. Bag `n` has the rows at `places[offsets[n]..offsets[n + 1]]`, but for padding.
#[derive(FromPyObject)]
pub(crate) struct Bags<'py> {
    places: Object<'py>,
    offsets: Object<'py>,
    dim: usize,
    is_mean: bool,
}

/// Sets each row of `pooled` to the sum or mean of its bag of `rows`.
#[pyfunction]
pub(crate) fn pool(
    py: Python<'_>,
    bags: Bags<'_>,
    rows: Object<'_>,
    pooled: Object<'_>,
) -> PyResult<()> {
    let (rows, mut pooled) = (raw_bytes(&rows, false)?, raw_bytes(&pooled, true)?);
    let (rows, pooled) = (view::<f32>(&rows)?, view_mut::<f32>(&mut pooled)?);
    bags.run(py, rows.len(), Pool { rows, pooled, dim: bags.dim })
}

/// The reverse: adds the gradient of each bag to those of its `rows`. The bags' are `stride` elements apart.
#[pyfunction]
pub(crate) fn unpool(
    py: Python<'_>,
    bags: Bags<'_>,
    pooled: Object<'_>,
    stride: usize,
    rows: Object<'_>,
) -> PyResult<()> {
    let (pooled, mut rows) = (raw_bytes(&pooled, false)?, raw_bytes(&rows, true)?);
    let (pooled, rows) = (view::<f32>(&pooled)?, view_mut::<f32>(&mut rows)?);
    bags.run(py, rows.len(), Unpool { pooled, stride, rows, dim: bags.dim })
}

struct Bag<'a> {
    number: usize,
    places: &'a [usize],
    /// What its rows are multiplied by.
    factor: f32,
}

/// Work on bags. It takes a fixed number of columns at a time, which then stay in registers.
trait Kernel: Send {
    /// Starts to fetch what it will need for a row, and for a bag.
    fn prefetch_row(&self, place: usize);
    fn prefetch_bag(&self, _number: usize) {}

    /// Returns `None` if an array has no such bag.
    fn run<const COLUMNS: usize>(&mut self, bag: &Bag<'_>, first_column: usize) -> Option<()>;
}

struct Pool<'a> {
    rows: &'a [f32],
    pooled: &'a mut [f32],
    dim: usize,
}

impl Kernel for Pool<'_> {
    #[inline(always)]
    fn prefetch_row(&self, place: usize) {
        prefetch_row(self.rows, place, self.dim, self.dim);
    }

    #[inline(always)]
    fn run<const COLUMNS: usize>(&mut self, bag: &Bag<'_>, first_column: usize) -> Option<()> {
        let mut total = [0.0; COLUMNS];
        for &place in bag.places {
            let row = self.rows.get(place * self.dim + first_column..);
            if let Some(values) = row.and_then(<[f32]>::first_chunk::<COLUMNS>) {
                for column in 0..COLUMNS {
                    total[column] += values[column];
                }
            }
        }
        let target = self.pooled.get_mut(bag.number * self.dim + first_column..)?;
        for (target, total) in target.first_chunk_mut::<COLUMNS>()?.iter_mut().zip(total) {
            *target = total * bag.factor;
        }
        Some(())
    }
}

struct Unpool<'a> {
    pooled: &'a [f32],
    stride: usize,
    rows: &'a mut [f32],
    dim: usize,
}

impl Kernel for Unpool<'_> {
    #[inline(always)]
    fn prefetch_row(&self, place: usize) {
        prefetch_row(self.rows, place, self.dim, self.dim);
    }

    #[inline(always)]
    fn prefetch_bag(&self, number: usize) {
        prefetch_row(self.pooled, number, self.stride, self.dim);
    }

    #[inline(always)]
    fn run<const COLUMNS: usize>(&mut self, bag: &Bag<'_>, first_column: usize) -> Option<()> {
        let source = self.pooled.get(bag.number * self.stride + first_column..)?;
        let mut gradient = *source.first_chunk::<COLUMNS>()?;
        for value in &mut gradient {
            *value *= bag.factor;
        }
        for &place in bag.places {
            let row = self.rows.get_mut(place * self.dim + first_column..);
            if let Some(totals) = row.and_then(<[f32]>::first_chunk_mut::<COLUMNS>) {
                let mut sums = *totals;
                for column in 0..COLUMNS {
                    sums[column] += gradient[column];
                }
                *totals = sums;
            }
        }
        Some(())
    }
}

#[inline(always)]
fn prefetch_row(matrix: &[f32], number: usize, stride: usize, dim: usize) {
    if let Some(row) = matrix.get(number * stride..).and_then(|rest| rest.get(..dim)) {
        prefetch(bytemuck::cast_slice(row));
    }
}

impl Bags<'_> {
    /// Runs the kernel on each bag. The rows have so many `elements` in all.
    fn run(&self, py: Python<'_>, elements: usize, mut kernel: impl Kernel) -> PyResult<()> {
        let (places, offsets) = (raw_bytes(&self.places, false)?, raw_bytes(&self.offsets, false)?);
        let (places, offsets) = (view::<usize>(&places)?, view::<usize>(&offsets)?);
        let (dim, is_mean) = (self.dim, self.is_mean);
        let padding = elements.checked_div(dim).ok_or_else(unsuited)?;
        let run_all = || {
            with_widest_vectors(
                #[inline(always)]
                || {
                    for (number, &[start, end]) in offsets.array_windows().enumerate() {
                        let own = places.get(start..end)?;
                        kernel.prefetch_bag(number + LOOKAHEAD);
                        for &place in
                            places.get(start + LOOKAHEAD..end + LOOKAHEAD).unwrap_or_default()
                        {
                            kernel.prefetch_row(place);
                        }
                        let count = if is_mean {
                            own.iter().filter(|&&place| place < padding).count()
                        } else {
                            1
                        };
                        let bag =
                            Bag { number, places: own, factor: (count.max(1) as f32).recip() };
                        run_on_columns(&mut kernel, &bag, dim)?;
                    }
                    Some(())
                },
            )
        };
        py.detach(run_all).ok_or_else(unsuited)
    }
}

#[inline(always)]
fn run_on_columns(kernel: &mut impl Kernel, bag: &Bag<'_>, dim: usize) -> Option<()> {
    let mut column = 0;
    while column < dim {
        column += match dim - column {
            32.. => kernel.run::<32>(bag, column).map(|()| 32)?,
            8.. => kernel.run::<8>(bag, column).map(|()| 8)?,
            _ => kernel.run::<1>(bag, column).map(|()| 1)?,
        };
    }
    Some(())
}

const FREE: u32 = u32::MAX;

/// Returns `padding` and then the other distinct ids, and sets each of `numbers` to that of its id among them.
///
/// A processor could not predict whether an id is new, so no branch asks that. Each id is written to the place
/// after those that have been found, and a free entry of the hash table leads there.
fn number_as_they_come(given: &[u64], padding: Option<u64>, numbers: &mut [usize]) -> Vec<u64> {
    let mask = (2 * given.len() + 2).next_power_of_two() - 1;
    let (mut table, mut found, mut count) = (vec![FREE; mask + 1], vec![0; given.len() + 1], 0);
    let mut number_of = |id: u64| {
        found[count as usize] = id;
        let mut at = mix(id) as usize & mask;
        while found[table[at].min(count) as usize] != id {
            at = (at + 1) & mask;
        }
        let number = table[at].min(count);
        table[at] = number;
        count += u32::from(number == count);
        number as usize
    };
    if let Some(padding) = padding {
        number_of(padding);
    }
    for (&id, number) in given.iter().zip(numbers) {
        *number = number_of(id);
    }
    found.truncate(count as usize);
    found
}

fn view<T: Pod>(memory: &ForeignMemory) -> PyResult<&[T]> {
    match memory.bytes() {
        [] => Ok(&[]),
        bytes => bytemuck::try_cast_slice(bytes).map_err(|_| unsuited()),
    }
}

fn view_mut<T: Pod>(memory: &mut ForeignMemory) -> PyResult<&mut [T]> {
    match memory.bytes_mut(0..memory.size()) {
        [] => Ok(&mut []),
        bytes => bytemuck::try_cast_slice_mut(bytes).map_err(|_| unsuited()),
    }
}

fn unsuited() -> PyErr {
    InvalidError::new_err("the arrays of a lookup do not suit each other")
}
