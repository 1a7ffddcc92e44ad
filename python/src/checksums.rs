//! Checksums that tell whether tensors have changed, or differ between workers.

use gradmill::storage::checksum;
use gradmill_common::table::mix;
use pyo3::prelude::*;

use crate::arguments::List;
use crate::arrays::untyped;

/// How many cache lines of each array a sample takes, evenly spaced.
const LINES: usize = 4;
const LINE_BYTES: usize = 64;

/// The size of the one contiguous window that a sample takes in addition.
const WINDOW_BYTES: usize = 1 << 20;

/// Returns the checksum of each array, computed as for the outputs of a step.
#[pyfunction]
pub(crate) fn checksums(py: Python<'_>, arrays: List<'_>) -> PyResult<Vec<u64>> {
    let all = untyped(py, &arrays, false, std::iter::empty())?;
    Ok(py.detach(|| (0..all.layouts().len()).map(|index| checksum(0, all.bytes(index))).collect()))
}

/// Returns a hash of a small sample of the arrays. It takes a few cache lines of each array, and
/// one window of all their bytes. The window moves on with each `turn`, so in time it covers every
/// byte.
#[pyfunction]
pub(crate) fn sample(py: Python<'_>, arrays: List<'_>, turn: usize) -> PyResult<u64> {
    let all = untyped(py, &arrays, false, std::iter::empty())?;
    let arrays_as_bytes = || (0..all.layouts().len()).map(|index| all.bytes(index));
    let windows = arrays_as_bytes().map(<[u8]>::len).sum::<usize>().div_ceil(WINDOW_BYTES).max(1);
    let window = turn % windows * WINDOW_BYTES;
    // Where the current array starts, among the bytes of all arrays.
    let mut start = 0;
    let mut hash = 0;
    let mut lines = Vec::with_capacity(all.layouts().len() * LINES * LINE_BYTES);
    for bytes in arrays_as_bytes() {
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
