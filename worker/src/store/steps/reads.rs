//! What one worker can look at without the others: its own gradients, the sums, their norms, and the
//! optimizer's state.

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

/// One key's part of a [`Piece`].
struct Part<'a> {
    /// That of the key in the list.
    position: usize,
    piece: &'a Piece,
    /// The size of one of the key's wide tensors, and the bytes of it that the piece has.
    size: usize,
    bytes: Range<usize>,
    /// Where those lie in each tensor of the piece, and the size of that.
    offset: usize,
    stride: usize,
    /// The number of keys before it in the piece.
    member: usize,
}

impl Series {
    /// Copies this worker's latest push of each key to its output.
    pub fn read_own(&self, list: &KeyList, outputs: &mut ForeignArrays) -> Result<()> {
        let mut state = self.state.lock();
        for (member, key) in list.members.iter().map(|member| (member, &list.keys[member.position]))
        {
            let (slices, mut start) = (&state.key(member.index).own, 0);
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

    /// For each key, whether any worker has pushed it in the open step. It waits for all their seals. If the
    /// job is past that step, it tells whether the servers have kept a sum.
    pub fn read_touched(&self, worker: &Worker, list: &KeyList) -> Result<Vec<bool>> {
        if let Some(touched) = self.read(worker, list, Subject::Touched, true)?.touched {
            return Ok(worker.among(list, &touched));
        }
        let mut kept = KeySet::default();
        for Piece { bucket, keys, payload, .. } in
            self.read(worker, list, Subject::SquaredNorms, false)?.pieces
        {
            kept.extend(
                (bucket.key..bucket.key.saturating_add(keys)).filter(|_| payload.is_some()),
            );
        }
        Ok(worker.among(list, &kept))
    }

    /// Copies each key's sum to its output, in the wide type. With `is_current` those are the open step's, and
    /// otherwise the last one's.
    pub fn read_sums(
        &self,
        worker: &Worker,
        list: &KeyList,
        is_current: bool,
        outputs: &mut ForeignArrays,
    ) -> Result<()> {
        let pieces = self.read(worker, list, Subject::Sums, is_current)?.pieces;
        each_part(worker, list, &pieces, |part| {
            let source = part.tensor(0).filter(|_| outputs.size(part.position) == part.size)?;
            outputs.bytes_mut(part.position, part.bytes.clone()).copy_from_slice(source);
            Some(())
        })
    }

    /// The same for the squared norm of each.
    pub fn read_squared_norms(
        &self,
        worker: &Worker,
        list: &KeyList,
        is_current: bool,
    ) -> Result<Vec<f64>> {
        let (pieces, mut norms) = (
            self.read(worker, list, Subject::SquaredNorms, is_current)?.pieces,
            vec![0.0; list.keys.len()],
        );
        each_part(worker, list, &pieces, |part| {
            norms[part.position] +=
                f64::from_le_bytes(*part.piece.payload.as_ref()?.as_chunks().0.get(part.member)?);
            Some(())
        })?;
        Ok(norms)
    }

    /// The squared norm of the open step's sum of each of these tables. It is 0 for one that nobody has pushed.
    pub fn read_table_norms(&self, worker: &Worker, list: &KeyList) -> Result<Vec<f64>> {
        // Each partition has its own term, so the result does not depend on the number of shards.
        let mut sums = BTreeMap::<_, (ExactSum, f64)>::new();
        let mut read = self.read(worker, list, Subject::SquaredNorms, true)?;
        // A replacement may repeat a step that is over.
        if read.touched.is_none() {
            read = self.read(worker, list, Subject::SquaredNorms, false)?;
        }
        for Piece { bucket, payload, .. } in read.pieces {
            let (finite, rest) = sums.entry(bucket.key).or_default();
            for term in
                payload.unwrap_or_default().as_chunks().0.iter().copied().map(f64::from_le_bytes)
            {
                if term.is_finite() { finite.add(term) } else { *rest += term }
            }
        }
        let catalog = worker.catalog.lock();
        let norm = |key| {
            Ok(sums
                .get(&catalog.entry(key)?.id)
                .map_or(0.0, |(finite, rest)| finite.value() + rest))
        };
        list.keys.iter().map(norm).collect()
    }

    /// Copies the tensors of each key's optimizer to its output, one after the other in the wide type, as far
    /// as there is room. Returns how many steps they have had, and how many tensors there are.
    pub fn read_state(
        &self,
        worker: &Worker,
        list: &KeyList,
        outputs: &mut ForeignArrays,
    ) -> Result<Vec<(u64, usize)>> {
        let (pieces, mut found) =
            (self.read(worker, list, Subject::State, false)?.pieces, vec![(0, 0); list.keys.len()]);
        each_part(worker, list, &pieces, |part| {
            let slots = part.piece.payload.as_ref()?.len().checked_div(part.stride).unwrap_or(0);
            for slot in 0..slots.min(outputs.size(part.position) / part.size.max(1)) {
                let place = slot * part.size + part.bytes.start..slot * part.size + part.bytes.end;
                outputs.bytes_mut(part.position, place).copy_from_slice(part.tensor(slot)?);
            }
            found[part.position] = (part.piece.history.map_or(0, |history| history.steps()), slots);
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
        let (_one_at_a_time, catalog) = (self.state.lock(), worker.catalog.lock());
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
    /// For each key of `list`, whether it is one of `keys`.
    #[doc(hidden)]
    pub fn among(&self, list: &KeyList, keys: &KeySet) -> Vec<bool> {
        let catalog = self.catalog.lock();
        list.places
            .iter()
            .map(|&place| keys.contains(catalog.at(list.members[place].index).id))
            .collect()
    }

    /// The positions of the keys of each run in which a step would push `list`.
    #[doc(hidden)]
    pub fn runs_in_step(&self, list: &KeyList) -> Vec<Vec<usize>> {
        let runs = self.catalog.lock().runs_in_step(list).into_iter();
        runs.map(|run| list.members[run].iter().map(|member| member.position).collect()).collect()
    }
}

impl Part<'_> {
    fn tensor(&self, index: usize) -> Option<&[u8]> {
        self.piece
            .payload
            .as_ref()?
            .get(index * self.stride + self.offset..)?
            .get(..self.bytes.len())
    }
}

/// Shows `take` each slice of each key, in order. It fails if one is missing, or `take` finds it unusable.
fn each_part(
    worker: &Worker,
    list: &KeyList,
    pieces: &[Piece],
    mut take: impl FnMut(Part<'_>) -> Option<()>,
) -> Result<()> {
    let catalog = worker.catalog.lock();
    let keys = Vec::from_iter(
        list.members
            .iter()
            .map(|member| (catalog.at(member.index), member.position))
            .map(|(entry, position)| (entry.id, entry.spec.clone(), position)),
    );
    drop(catalog);
    let mut missing = Vec::from_iter(keys.iter().map(|(_, spec, _)| spec.slices()));
    for piece in pieces {
        let first = keys.partition_point(|(id, ..)| *id < piece.bucket.key);
        let members = keys.get(first..first + piece.keys as usize).unwrap_or_default();
        let wide_bytes = |(_, spec, _): &(_, Arc<KeySpec>, _)| {
            let (widening, start) = (
                spec.layout.dtype().wide().size() / spec.layout.dtype().size(),
                piece.bucket.index as usize * SLICE_BYTES,
            );
            let size = spec.layout.bytes();
            (
                size * widening,
                start.min(size) * widening..(start + SLICE_BYTES).min(size) * widening,
            )
        };
        let (stride, mut offset) = (members.iter().map(|key| wide_bytes(key).1.len()).sum(), 0);
        for (member, key) in members.iter().enumerate() {
            let (size, bytes) = wide_bytes(key);
            let length = bytes.len();
            if take(Part { position: key.2, piece, size, bytes, offset, stride, member }).is_some()
            {
                missing[first + member] = missing[first + member].saturating_sub(1);
            }
            offset += length;
        }
    }
    match keys.iter().zip(missing).find(|(_, missing)| *missing > 0) {
        Some(((_, spec, _), _)) => Err(Error::Invalid(format!(
            "the servers no longer have that step's gradient of key {}",
            spec.key
        ))),
        None => Ok(()),
    }
}
