//! The wire format for rows of a dense key.
//!
//! A row may span several slices, so a request to a slice names no rows. It names ranges of the
//! slice's own bytes, in ascending order. Each range is a 32-bit start and a 32-bit length,
//! followed in a push by the range's bytes.

use std::ops::Range;

/// The size of a range's start and length.
const HEADER_BYTES: usize = 2 * size_of::<u32>();

/// Whether each range's bytes follow its header.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Content {
    /// Each range is only a header.
    Bounds,
    /// Each header is followed by the range's bytes.
    Data,
}

/// Encodes the header of a range within a slice.
pub fn header(range: &Range<usize>) -> [u8; HEADER_BYTES] {
    bytemuck::cast([range.start as u32, range.len() as u32])
}

/// Iterates over the ranges of a payload and their bytes, and stops at the first truncated range.
pub fn read(mut payload: &[u8], content: Content) -> impl Iterator<Item = (Range<usize>, &[u8])> {
    std::iter::from_fn(move || {
        let header: [u32; 2] = bytemuck::pod_read_unaligned(payload.split_off(..HEADER_BYTES)?);
        let [start, length] = header.map(|number| number as usize);
        let data = payload.split_off(..if content == Content::Data { length } else { 0 })?;
        Some((start..start + length, data))
    })
}

/// Whether `payload` is valid for a slice of `bytes` bytes. Its ranges must ascend without
/// overlapping, hold one or more whole elements each, and end within the slice.
pub fn is_valid(payload: &[u8], content: Content, bytes: usize, element_bytes: usize) -> bool {
    let mut end = 0;
    let mut consumed = 0;
    for (range, data) in read(payload, content) {
        let has_whole_elements =
            range.start.is_multiple_of(element_bytes) && range.end.is_multiple_of(element_bytes);
        if range.start < end || range.is_empty() || !has_whole_elements {
            return false;
        }
        end = range.end;
        consumed += HEADER_BYTES + data.len();
    }
    end <= bytes && consumed == payload.len()
}

/// Joins ascending ranges that touch or overlap.
pub fn join(ascending: impl IntoIterator<Item = Range<usize>>) -> Vec<Range<usize>> {
    let mut joined = Vec::<Range<usize>>::new();
    for range in ascending {
        match joined.last_mut() {
            Some(last) if range.start <= last.end => last.end = last.end.max(range.end),
            _ => joined.push(range),
        }
    }
    joined
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_ascending_ranges_within_the_slice_are_valid() {
        let accepts = |ranges: &[(usize, usize)]| {
            let headers = ranges.iter().flat_map(|&(start, end)| header(&(start..end)));
            is_valid(&Vec::from_iter(headers), Content::Bounds, 16, 4)
        };
        assert!(accepts(&[]) && accepts(&[(0, 4), (4, 8), (12, 16)]));
        for bad in [&[(4, 8), (0, 4)][..], &[(0, 8), (4, 12)], &[(12, 20)], &[(0, 2)], &[(4, 4)]] {
            assert!(!accepts(bad), "{bad:?}");
        }
        let with_data = |bytes| [&header(&(0..4))[..], &vec![0; bytes]].concat();
        assert_eq!(
            [3, 4, 5].map(|n| is_valid(&with_data(n), Content::Data, 4, 4)),
            [false, true, false]
        );
    }
}
