//! Tells whether tensors have changed, or differ between workers.

use gradmill::storage::checksum;
use gradmill_common::table::mix;
use pyo3::prelude::*;

use crate::arguments::List;
use crate::arrays::untyped;

/// A sample has so many cache lines of each array.
const LINES: usize = 4;
const LINE_BYTES: usize = 64;

/// And one stretch of this size.
const WINDOW_BYTES: usize = 1 << 20;

/// That of each array, as a step's outputs get them.
#[pyfunction]
pub(crate) fn checksums(py: Python<'_>, arrays: List<'_>) -> PyResult<Vec<u64>> {
    let all = untyped(py, &arrays, false, std::iter::empty())?;
    Ok(py.detach(|| (0..all.layouts().len()).map(|index| checksum(0, all.bytes(index))).collect()))
}

/// A hash of a little of each array. With each `turn` it also takes in the next stretch of them all, so in
/// time it sees every byte.
#[pyfunction]
pub(crate) fn sample(py: Python<'_>, arrays: List<'_>, turn: usize) -> PyResult<u64> {
    let all = untyped(py, &arrays, false, std::iter::empty())?;
    let each = || (0..all.layouts().len()).map(|index| all.bytes(index));
    let windows = each().map(<[u8]>::len).sum::<usize>().div_ceil(WINDOW_BYTES).max(1);
    let (window, mut start, mut hash) = (turn % windows * WINDOW_BYTES, 0, 0);
    let mut lines = Vec::with_capacity(all.layouts().len() * LINES * LINE_BYTES);
    for bytes in each() {
        for line in 0..LINES {
            let first = bytes.len().saturating_sub(LINE_BYTES) * line / (LINES - 1);
            lines.extend_from_slice(&bytes[first..bytes.len().min(first + LINE_BYTES)]);
        }
        let within = |at: usize| at.saturating_sub(start).min(bytes.len());
        hash = mix(hash ^ checksum(0, &bytes[within(window)..within(window + WINDOW_BYTES)]));
        start += bytes.len();
    }
    Ok(hash ^ checksum(0, &lines))
}
