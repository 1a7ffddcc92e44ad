//! The wire format for rows of a table. A payload of *records* has all of its rows first, and then
//! all of their ids, so that the ids can be checked and merged without bringing the rows into the
//! cache.

use super::{ID_BYTES, PARTITIONS, partition_of};

/// Splits a payload of records into its rows and its ids.
#[inline]
pub fn split_records(payload: &[u8], row_bytes: usize) -> (&[u8], &[u8]) {
    let count = payload.len() / (ID_BYTES + row_bytes);
    let (rows, ids) = payload.split_at(count * row_bytes);
    (rows, &ids[..count * ID_BYTES])
}

/// Iterates over the ids and rows of a payload of records. With a `row_bytes` of 0, the payload is
/// a plain list of ids.
#[inline]
pub fn records(payload: &[u8], row_bytes: usize) -> impl ExactSizeIterator<Item = (u64, &[u8])> {
    let (rows, ids) = split_records(payload, row_bytes);
    let record = move |(index, id): (usize, &[u8; ID_BYTES])| {
        (u64::from_le_bytes(*id), &rows[index * row_bytes..][..row_bytes])
    };
    ids.as_chunks().0.iter().enumerate().map(record)
}

/// Builds the payload for `ids`, whose `rows` lie one after the other.
pub fn to_records(ids: &[u64], rows: &[u8]) -> Vec<u8> {
    [rows, bytemuck::cast_slice(ids)].concat()
}

/// Returns the ids in a payload that has no rows.
pub fn ids_in(payload: &[u8]) -> Vec<u64> {
    payload.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect()
}

/// Returns the sort key for the order in which rows are sent and added up: by partition, and then
/// by id.
#[inline]
pub fn row_order(id: u64) -> u128 {
    (partition_of(id) as u128) << u64::BITS | u128::from(id)
}

/// Returns each id with its index in `ids`, sorted by [`row_order`]. Equal ids keep their order.
pub fn in_row_order(ids: &[u64]) -> Vec<(u64, usize)> {
    // One 128-bit number can be compared without a branch, unlike a pair.
    let key = |&(id, index): &(u64, usize)| u128::from(id) << u64::BITS | index as u128;
    sort_by_partition(ids, |id, index| (id, index), key)
}

/// Like [`in_row_order`], but without the indices, which is faster.
pub fn sorted_in_row_order(ids: &[u64]) -> Vec<u64> {
    sort_by_partition(ids, |id, _| id, |&id| id)
}

/// Makes an `item` from each id and its index, groups the items by partition with a counting sort,
/// and sorts each partition by `key`.
fn sort_by_partition<T: Copy + Default, K: Ord>(
    ids: &[u64],
    item: impl Fn(u64, usize) -> T,
    key: impl Fn(&T) -> K,
) -> Vec<T> {
    let mut counts = [0; PARTITIONS];
    for &id in ids {
        counts[partition_of(id)] += 1;
    }
    let mut next = [0; PARTITIONS];
    let mut start = 0;
    for (next, count) in next.iter_mut().zip(counts) {
        *next = start;
        start += count;
    }
    let mut sorted = vec![T::default(); ids.len()];
    for (index, &id) in ids.iter().enumerate() {
        let next = &mut next[partition_of(id)];
        sorted[*next] = item(id, index);
        *next += 1;
    }
    for (end, count) in next.into_iter().zip(counts) {
        sorted[end - count..end].sort_unstable_by_key(&key);
    }
    sorted
}
