//! Rows of an ordinary key on the wire.
//!
//! A row may lie across several slices, so a slice is not told of rows at all, but of runs of its
//! own bytes. Each is a start and a length of 32 bits and, in a push, then the bytes. They ascend.

use std::ops::Range;

/// The size of a run's start and length.
const HEADER_BYTES: usize = 2 * size_of::<u32>();

/// Whether each run's bytes follow its header.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Content {
    Bounds,
    Data,
}

/// The header of a run within a slice.
pub fn header(run: &Range<usize>) -> [u8; HEADER_BYTES] {
    bytemuck::cast([run.start as u32, run.len() as u32])
}

/// The runs of a payload with their bytes, as far as they are whole.
pub fn read(mut payload: &[u8], content: Content) -> impl Iterator<Item = (Range<usize>, &[u8])> {
    std::iter::from_fn(move || {
        let header: [u32; 2] = bytemuck::pod_read_unaligned(payload.split_off(..HEADER_BYTES)?);
        let [start, length] = header.map(|number| number as usize);
        let data = payload.split_off(..if content == Content::Data { length } else { 0 })?;
        Some((start..start + length, data))
    })
}

/// Whether the payload is ascending runs of whole elements, within a slice of `bytes`.
pub fn fit(payload: &[u8], content: Content, bytes: usize, element_bytes: usize) -> bool {
    let (mut end, mut consumed) = (0, 0);
    let ascend = read(payload, content).all(|(run, data)| {
        consumed += HEADER_BYTES + data.len();
        std::mem::replace(&mut end, run.end) <= run.start
            && !run.is_empty()
            && [run.start, run.end].iter().all(|bound| bound.is_multiple_of(element_bytes))
    });
    ascend && end <= bytes && consumed == payload.len()
}

/// Joins ascending runs that touch or overlap.
pub fn join(ascending: impl IntoIterator<Item = Range<usize>>) -> Vec<Range<usize>> {
    let mut joined = Vec::<Range<usize>>::new();
    for run in ascending {
        match joined.last_mut() {
            Some(last) if run.start <= last.end => last.end = last.end.max(run.end),
            _ => joined.push(run),
        }
    }
    joined
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_ascending_runs_within_the_slice_fit() {
        let fits = |runs: &[(usize, usize)]| {
            let headers = runs.iter().flat_map(|&(start, end)| header(&(start..end)));
            fit(&Vec::from_iter(headers), Content::Bounds, 16, 4)
        };
        assert!(fits(&[]) && fits(&[(0, 4), (4, 8), (12, 16)]));
        for bad in [&[(4, 8), (0, 4)][..], &[(0, 8), (4, 12)], &[(12, 20)], &[(0, 2)], &[(4, 4)]] {
            assert!(!fits(bad), "{bad:?}");
        }
        let with_data = |bytes| [&header(&(0..4))[..], &vec![0; bytes]].concat();
        assert_eq!(
            [3, 4, 5].map(|n| fit(&with_data(n), Content::Data, 4, 4)),
            [false, true, false]
        );
    }
}
