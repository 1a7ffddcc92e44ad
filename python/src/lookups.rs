//! The arithmetic of embedding layers on the worker. Each distinct id has one row, however often it is used.
//!
//! The arrays are of bytes, and are viewed as the types that the functions name.

use bytemuck::Pod;
use gradmill::storage::ForeignMemory;
use gradmill::storage::hints::{LOOKAHEAD, prefetch};
use gradmill_common::table::{PARTITIONS, mix, partition_of};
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
        let mut new_places = vec![found.len(); found.len() + 1];
        for (place, (id, number)) in in_row_order(&found).into_iter().enumerate() {
            (ids[place], new_places[number as usize]) = (id, place);
        }
        places.iter_mut().for_each(|place| *place = new_places[found.len().min(*place)]);
        found.len()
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
    let (rows, pooled, dim) = (view::<f32>(&rows)?, view_mut::<f32>(&mut pooled)?, bags.dim);
    let row = |place: usize| rows.get(place.checked_mul(dim)?..)?.get(..dim);
    bags.each(py, rows.len(), |bag, places, ahead, factor| {
        let total = pooled.get_mut(bag * dim..(bag + 1) * dim)?;
        total.fill(0.0);
        for (index, &place) in places.iter().enumerate() {
            prefetch(bytemuck::cast_slice(
                ahead.get(index).and_then(|&place| row(place)).unwrap_or_default(),
            ));
            total
                .iter_mut()
                .zip(row(place).unwrap_or_default())
                .for_each(|(total, value)| *total += value);
        }
        if factor != 1.0 {
            total.iter_mut().for_each(|total| *total *= factor);
        }
        Some(())
    })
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
    let (pooled, rows, dim) = (view::<f32>(&pooled)?, view_mut::<f32>(&mut rows)?, bags.dim);
    let of_bag = |bag: usize| pooled.get(bag.checked_mul(stride)?..)?.get(..dim);
    bags.each(py, rows.len(), |bag, places, _, factor| {
        let gradient = of_bag(bag)?;
        prefetch(bytemuck::cast_slice(of_bag(bag + LOOKAHEAD).unwrap_or_default()));
        for &place in places {
            if let Some(row) =
                rows.get_mut(place.saturating_mul(dim)..).and_then(|rest| rest.get_mut(..dim))
            {
                row.iter_mut().zip(gradient).for_each(|(total, value)| *total += factor * value);
            }
        }
        Some(())
    })
}

impl Bags<'_> {
    /// Calls `visit` with each bag's number, its places, those a little further on, and the factor of its rows.
    /// The rows have so many `elements` in all.
    fn each(
        &self,
        py: Python<'_>,
        elements: usize,
        mut visit: impl FnMut(usize, &[usize], &[usize], f32) -> Option<()> + Send,
    ) -> PyResult<()> {
        let (places, offsets) = (raw_bytes(&self.places, false)?, raw_bytes(&self.offsets, false)?);
        let (places, offsets) = (view::<usize>(&places)?, view::<usize>(&offsets)?);
        let (padding, is_mean) =
            (elements.checked_div(self.dim).ok_or_else(unsuited)?, self.is_mean);
        let visit = |(bag, &[start, end]): (usize, &[usize; 2])| {
            let own = places.get(start..end)?;
            let count =
                if is_mean { own.iter().filter(|&&place| place < padding).count() } else { 1 };
            visit(
                bag,
                own,
                places.get(start + LOOKAHEAD..).unwrap_or_default(),
                (count.max(1) as f32).recip(),
            )
        };
        py.detach(|| offsets.array_windows().enumerate().try_for_each(visit)).ok_or_else(unsuited)
    }
}

const FREE: u32 = u32::MAX;

/// Returns the distinct ids, and sets each of `numbers` to that of its id among them, or for padding to more.
fn number_as_they_come(given: &[u64], padding: Option<u64>, numbers: &mut [usize]) -> Vec<u64> {
    let mask = (2 * given.len()).next_power_of_two() - 1;
    let (mut table, mut found) = (vec![FREE; mask + 1], Vec::with_capacity(given.len()));
    for (&id, number) in given.iter().zip(numbers) {
        let mut at = mix(id) as usize & mask;
        while table[at] != FREE && found[table[at] as usize] != id {
            at = (at + 1) & mask;
        }
        if table[at] == FREE && Some(id) != padding {
            table[at] = found.len() as u32;
            found.push(id);
        }
        *number = table[at] as usize;
    }
    found
}

/// Each id with its index: by partition, and ascending within each.
fn in_row_order(ids: &[u64]) -> Vec<(u64, u32)> {
    let mut ends = [0; PARTITIONS];
    ids.iter().for_each(|&id| ends[partition_of(id)] += 1);
    let mut start = 0;
    for end in &mut ends {
        start += std::mem::replace(end, start);
    }
    let mut sorted = vec![(0, 0); ids.len()];
    for (&id, index) in ids.iter().zip(0..) {
        let end = &mut ends[partition_of(id)];
        sorted[*end] = (id, index);
        *end += 1;
    }
    let mut start = 0;
    for end in ends {
        sorted[std::mem::replace(&mut start, end)..end].sort_unstable_by_key(|&(id, _)| id);
    }
    sorted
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
