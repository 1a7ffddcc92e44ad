//! What one worker can read of a step without the others taking part: its own gradients, the sums,
//! their norms, and the optimizer's state.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use gradmill_common::key::{KeySpec, SLICE_BYTES};
use gradmill_common::optim::ExactSum;
use gradmill_common::storage::ForeignArrays;
use gradmill_common::{Error, Result, invalid};
use gradmill_proto::data::KeyId;
use gradmill_proto::step::{KeySet, Piece, Subject};

use super::series::Series;
use crate::client::{StepCall, StepOutput};
use crate::store::{KeyList, Worker};

/// One key's share of a [`Piece`]. A piece holds one or more tensors, each of which has the bytes
/// of all the piece's keys side by side.
struct KeySlice<'a> {
    /// The key's position in the caller's list.
    position: usize,
    piece: &'a Piece,
    /// The size of one whole tensor of the key, in the wide type.
    size: usize,
    /// The range of that tensor which the piece holds.
    bytes: Range<usize>,
    /// Where those bytes start in each tensor of the piece.
    offset: usize,
    /// The size of each tensor of the piece.
    stride: usize,
    /// The key's index among the keys of the piece.
    member: usize,
}

impl Series {
    /// Copies this worker's latest push of each key to its output.
    pub fn read_own(&self, list: &KeyList, outputs: &mut ForeignArrays) -> Result<()> {
        let mut state = self.state.lock();
        for member in &list.members {
            let key = &list.keys[member.position];
            let slices = &state.key(member.index).own;
            let mut start = 0;
            if slices.is_empty()
                || slices.iter().map(|slice| slice.len()).sum::<usize>()
                    != outputs.size(member.position)
            {
                invalid!("key {key} has had no push of that size");
            }
            for slice in slices {
                outputs
                    .bytes_mut(member.position, start..start + slice.len())
                    .copy_from_slice(slice);
                start += slice.len();
            }
        }
        Ok(())
    }

    /// Returns, for each key, whether any worker has pushed it in the open step. This waits until
    /// all workers have sealed the step. If the job is already past that step, the result says
    /// instead whether the servers have kept a sum of the key.
    pub fn read_touched(&self, worker: &Worker, list: &KeyList) -> Result<Vec<bool>> {
        if let Some(touched) = self.read(worker, list, Subject::Touched, true)?.touched {
            return Ok(worker.among(list, &touched));
        }
        let pieces = self.read(worker, list, Subject::SquaredNorms, false)?.pieces;
        let mut kept = KeySet::default();
        for Piece { bucket, keys, payload, .. } in pieces {
            if payload.is_some() {
                kept.extend(bucket.key..bucket.key.saturating_add(keys));
            }
        }
        Ok(worker.among(list, &kept))
    }

    /// Copies each key's sum to its output, in the wide type. With `is_current` it reads the sums
    /// of the open step, and otherwise those of the last step.
    pub fn read_sums(
        &self,
        worker: &Worker,
        list: &KeyList,
        is_current: bool,
        outputs: &mut ForeignArrays,
    ) -> Result<()> {
        let pieces = self.read(worker, list, Subject::Sums, is_current)?.pieces;
        for_each_slice(worker, list, &pieces, |slice| {
            let source = slice.tensor(0).filter(|_| outputs.size(slice.position) == slice.size)?;
            outputs.bytes_mut(slice.position, slice.bytes.clone()).copy_from_slice(source);
            Some(())
        })
    }

    /// Like `read_sums`, but returns the squared norm of each sum.
    pub fn read_squared_norms(
        &self,
        worker: &Worker,
        list: &KeyList,
        is_current: bool,
    ) -> Result<Vec<f64>> {
        let pieces = self.read(worker, list, Subject::SquaredNorms, is_current)?.pieces;
        let mut norms = vec![0.0; list.keys.len()];
        for_each_slice(worker, list, &pieces, |slice| {
            norms[slice.position] +=
                f64::from_le_bytes(*slice.piece.payload.as_ref()?.as_chunks().0.get(slice.member)?);
            Some(())
        })?;
        Ok(norms)
    }

    /// Returns the squared norm of each table's sum in the open step. It is 0 for a table that
    /// nobody has pushed.
    pub fn read_table_norms(&self, worker: &Worker, list: &KeyList) -> Result<Vec<f64>> {
        // Each partition has its own term, and the terms are added exactly, so the result does not
        // depend on the number of shards.
        let mut sums = BTreeMap::<_, (ExactSum, f64)>::new();
        let mut read = self.read(worker, list, Subject::SquaredNorms, true)?;
        // A replacement may repeat a step that is over.
        if read.touched.is_none() {
            read = self.read(worker, list, Subject::SquaredNorms, false)?;
        }
        for Piece { bucket, payload, .. } in read.pieces {
            let (finite, not_finite) = sums.entry(bucket.key).or_default();
            for term in
                payload.unwrap_or_default().as_chunks().0.iter().copied().map(f64::from_le_bytes)
            {
                if term.is_finite() { finite.add(term) } else { *not_finite += term }
            }
        }
        let catalog = worker.catalog.lock();
        let norm = |key| {
            let sum = sums.get(&catalog.entry(key)?.id);
            Ok(sum.map_or(0.0, |(finite, not_finite)| finite.value() + not_finite))
        };
        list.keys.iter().map(norm).collect()
    }

    /// Copies each key's optimizer tensors to its output, one after the other in the wide type, for
    /// as many as fit. Returns, for each key, how many steps the state has had and how many tensors
    /// it has.
    pub fn read_state(
        &self,
        worker: &Worker,
        list: &KeyList,
        outputs: &mut ForeignArrays,
    ) -> Result<Vec<(u64, usize)>> {
        let pieces = self.read(worker, list, Subject::State, false)?.pieces;
        let mut found = vec![(0, 0); list.keys.len()];
        for_each_slice(worker, list, &pieces, |slice| {
            let slots = slice.piece.payload.as_ref()?.len().checked_div(slice.stride).unwrap_or(0);
            for slot in 0..slots.min(outputs.size(slice.position) / slice.size.max(1)) {
                let place =
                    slot * slice.size + slice.bytes.start..slot * slice.size + slice.bytes.end;
                outputs.bytes_mut(slice.position, place).copy_from_slice(slice.tensor(slot)?);
            }
            found[slice.position] =
                (slice.piece.history.map_or(0, |history| history.steps()), slots);
            Some(())
        })?;
        Ok(found)
    }

    fn read(
        &self,
        worker: &Worker,
        list: &KeyList,
        subject: Subject,
        is_current: bool,
    ) -> Result<StepOutput> {
        let _one_at_a_time = self.state.lock();
        let catalog = worker.catalog.lock();
        let mut keys = Vec::<Range<KeyId>>::new();
        for id in list.members.iter().map(|member| catalog.at(member.index).id) {
            match keys.last_mut() {
                Some(last) if last.end == id => last.end += 1,
                _ => keys.push(id..id + 1),
            }
        }
        drop(catalog);
        let mut output =
            self.call(worker, StepCall::Read { subject, keys, is_current }).output()?.step;
        output.pieces.sort_by_key(|piece| piece.bucket);
        Ok(output)
    }
}

impl Worker {
    /// Returns, for each key of `list`, whether it is in `keys`.
    #[doc(hidden)]
    pub fn among(&self, list: &KeyList, keys: &KeySet) -> Vec<bool> {
        let catalog = self.catalog.lock();
        list.places
            .iter()
            .map(|&place| keys.contains(catalog.at(list.members[place].index).id))
            .collect()
    }

    /// Returns the runs in which a step would push `list`. Each run is given as the positions of
    /// its keys.
    #[doc(hidden)]
    pub fn runs_in_step(&self, list: &KeyList) -> Vec<Vec<usize>> {
        let runs = self.catalog.lock().runs_in_step(list).into_iter();
        runs.map(|run| list.members[run].iter().map(|member| member.position).collect()).collect()
    }
}

impl KeySlice<'_> {
    /// Returns this key's bytes in the piece's tensor number `index`.
    fn tensor(&self, index: usize) -> Option<&[u8]> {
        let payload = self.piece.payload.as_ref()?;
        payload.get(index * self.stride + self.offset..)?.get(..self.bytes.len())
    }
}

/// Calls `take` for each slice of each key, in order. Fails if a slice is missing, or if `take`
/// returns `None` because a slice is unusable.
fn for_each_slice(
    worker: &Worker,
    list: &KeyList,
    pieces: &[Piece],
    mut take: impl FnMut(KeySlice<'_>) -> Option<()>,
) -> Result<()> {
    let catalog = worker.catalog.lock();
    let keys = Vec::from_iter(list.members.iter().map(|member| {
        let entry = catalog.at(member.index);
        (entry.id, entry.spec.clone(), member.position)
    }));
    drop(catalog);
    let mut missing = Vec::from_iter(keys.iter().map(|(_, spec, _)| spec.slices()));
    for piece in pieces {
        let first = keys.partition_point(|(id, ..)| *id < piece.bucket.key);
        let members = keys.get(first..first + piece.keys as usize).unwrap_or_default();
        let wide_bytes = |(_, spec, _): &(_, Arc<KeySpec>, _)| {
            let widening = spec.layout.dtype().wide().size() / spec.layout.dtype().size();
            let start = piece.bucket.index as usize * SLICE_BYTES;
            let size = spec.layout.bytes();
            (
                size * widening,
                start.min(size) * widening..(start + SLICE_BYTES).min(size) * widening,
            )
        };
        let stride = members.iter().map(|key| wide_bytes(key).1.len()).sum();
        let mut offset = 0;
        for (member, key) in members.iter().enumerate() {
            let (size, bytes) = wide_bytes(key);
            let length = bytes.len();
            if take(KeySlice { position: key.2, piece, size, bytes, offset, stride, member })
                .is_some()
            {
                missing[first + member] = missing[first + member].saturating_sub(1);
            }
            offset += length;
        }
    }
    match keys.iter().zip(missing).find(|(_, missing)| *missing > 0) {
        Some(((_, spec, _), _)) => Err(Error::NoGradient { key: spec.key.clone() }),
        None => Ok(()),
    }
}
