//! How rows travel. A payload of *records* has all of its rows, and then all of their ids. So the ids can be
//! checked and merged without bringing the rows into the cache.

use super::{ID_BYTES, PARTITIONS, partition_of};

/// The rows and the ids of a payload of records.
#[inline]
pub fn split_records(payload: &[u8], row_bytes: usize) -> (&[u8], &[u8]) {
    let count = payload.len() / (ID_BYTES + row_bytes);
    let (rows, ids) = payload.split_at(count * row_bytes);
    (rows, &ids[..count * ID_BYTES])
}

/// Each id of such a payload with its row. Rows of 0 bytes make it a list of ids.
#[inline]
pub fn records(payload: &[u8], row_bytes: usize) -> impl ExactSizeIterator<Item = (u64, &[u8])> {
    let (rows, ids) = split_records(payload, row_bytes);
    let record = move |(index, id): (usize, &[u8; ID_BYTES])| {
        (u64::from_le_bytes(*id), &rows[index * row_bytes..][..row_bytes])
    };
    ids.as_chunks().0.iter().enumerate().map(record)
}

/// The payload for some `ids`, whose `rows` lie one after the other.
pub fn to_records(ids: &[u64], rows: &[u8]) -> Vec<u8> {
    [rows, bytemuck::cast_slice(ids)].concat()
}

/// The ids in a payload that has no rows.
pub fn ids_in(payload: &[u8]) -> Vec<u64> {
    payload.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect()
}

/// The order in which rows travel and are added up: by partition, and ascending within each.
#[inline]
pub fn row_order(id: u64) -> u128 {
    (partition_of(id) as u128) << u64::BITS | u128::from(id)
}

/// Each id with its index, in [`row_order`]. Equal ids stay in their order.
pub fn in_row_order(ids: &[u64]) -> Vec<(u64, usize)> {
    // One wide number is compared without a branch, unlike a pair.
    let key = |&(id, index): &(u64, usize)| u128::from(id) << u64::BITS | index as u128;
    sort_by_partition(ids, |id, index| (id, index), key)
}

/// The same without the indices, which is faster.
pub fn sorted_in_row_order(ids: &[u64]) -> Vec<u64> {
    sort_by_partition(ids, |id, _| id, |&id| id)
}

/// Makes an `item` of each id and its index, and sorts those of each partition by their `key`.
fn sort_by_partition<T: Copy + Default, K: Ord>(
    ids: &[u64],
    item: impl Fn(u64, usize) -> T,
    key: impl Fn(&T) -> K,
) -> Vec<T> {
    let mut counts = [0; PARTITIONS];
    for &id in ids {
        counts[partition_of(id)] += 1;
    }
    let (mut next, mut start) = ([0; PARTITIONS], 0);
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
