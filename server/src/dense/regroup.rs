//! Joins the tensors of small keys into one bucket, and takes them apart again.
//!
//! No work of these stores is under way, and none has a round that is open or prepared. A step may be
//! open when they are taken apart, but not when they are joined.

use std::sync::Arc;

use gradmill_common::key::KeySpec;
use gradmill_common::storage::{Block, Storage, copy};
use gradmill_common::{Error, Result};

use super::Dense;
use super::tensors::{OptimizerState, Tensors};

impl Dense {
    /// One store with the tensors of all of `parts`, or `None` if their optimizers' states differ in
    /// kind or in age.
    pub(crate) fn join(parts: &[&Self]) -> Result<Option<Self>> {
        let locked = Vec::from_iter(parts.iter().map(|part| part.tensors.lock()));
        let kind = |(part, tensors): (&&Self, &Tensors)| {
            let history = tensors.optimizer.as_ref().map(|state| state.history);
            (
                history,
                tensors.slots().len(),
                tensors.reserve.len(),
                tensors.last_sum.is_some(),
                tensors.bound.basis.clone(),
                part.spec.is_outside_memory_limit(),
            )
        };
        let mut kinds = parts.iter().zip(locked.iter().map(|tensors| &**tensors)).map(kind);
        let first = kinds.next();
        if !kinds.all(|other| Some(&other) == first.as_ref()) {
            return Ok(None);
        }

        let mut joined = Self::new(parts[0].resources.clone(), parts[0].spec.clone(), 0);
        joined.bytes = parts.iter().map(|part| part.bytes).sum();
        joined.ends.clear();
        for part in parts {
            joined.ends.push(joined.ends.last().unwrap_or(&0) + part.elements());
        }
        let concatenate = |index| {
            let (mut whole, mut start) = (joined.storage_of(index).alloc(joined.wide_bytes())?, 0);
            for tensors in &locked {
                let part = tensors.block(index)?;
                copy(part.span(), whole.span_mut().slice(start..start + part.size()))?;
                start += part.size();
            }
            Ok(whole)
        };
        let mut tensors = locked[0].rebuilt(concatenate)?;
        tensors.bound.value = locked.iter().map(|tensors| tensors.bound.value).fold(0.0, f64::max);
        *joined.tensors.get_mut() = tensors;
        parts.iter().for_each(|part| joined.account.take_over(&part.account, usize::MAX));
        Ok(Some(joined))
    }

    /// Undoes [`join`](Self::join). `specs` are those of its keys.
    pub(crate) fn split<'a>(
        &self,
        specs: impl Iterator<Item = &'a Arc<KeySpec>>,
    ) -> Result<Vec<Self>> {
        let (tensors, mut start, mut parts) = (self.tensors.lock(), 0, Vec::new());
        for spec in specs {
            let mut part = Self::new(self.resources.clone(), spec.clone(), 0);
            let bytes = start..start + part.wide_bytes();
            start = bytes.end;
            *part.tensors.get_mut() = tensors.rebuilt(|index| {
                self.storage_of(index).copy_of(tensors.block(index)?.span().slice(bytes.clone()))
            })?;
            for (&series, held) in &tensors.steps {
                let held = held.part(self, bytes.clone())?;
                part.tensors.get_mut().steps.insert(series, held);
            }
            part.account.take_over(
                &self.account,
                part.host_bytes(tensors.slots().len() + tensors.reserve.len()),
            );
            parts.push(part);
        }
        Ok(parts)
    }

    /// Where the [`block`](Tensors::block) of this index belongs.
    fn storage_of(&self, index: usize) -> &Storage {
        if index == 0 { self.storage() } else { self.resources.state() }
    }
}

impl Tensors {
    /// The weights come first, then the state, then the reserve, and then the last sum.
    fn block(&self, index: usize) -> Result<&Block> {
        let others = self.slots().iter().chain(&self.reserve).chain(self.last_sum.as_deref());
        self.weights.as_deref().into_iter().chain(others).nth(index).ok_or(Error::Uninitialized)
    }

    /// Tensors like these, with each [`block`](Self::block) made anew from its index.
    fn rebuilt(&self, make: impl Fn(usize) -> Result<Block>) -> Result<Self> {
        let blocks =
            |indices: std::ops::Range<usize>| indices.map(&make).collect::<Result<Vec<_>>>();
        let state_end = 1 + self.slots().len();
        let (slots, reserve_end) = (blocks(1..state_end)?, state_end + self.reserve.len());
        Ok(Self {
            weights: Some(Arc::new(make(0)?)),
            bound: self.bound.clone(),
            optimizer: self
                .optimizer
                .as_ref()
                .map(|state| OptimizerState { history: state.history, slots }),
            reserve: blocks(state_end..reserve_end)?,
            last_sum: self
                .last_sum
                .as_ref()
                .map(|_| make(reserve_end).map(Arc::new))
                .transpose()?,
            version: self.version,
            ..Self::default()
        })
    }
}
