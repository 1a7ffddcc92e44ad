//! Joins the tensors of small keys into one bucket, and takes them apart again.
//!
//! The caller makes sure that these stores have no work under way, and no round that is open or
//! prepared. A step may be open when a store is split, but not when stores are joined.

use std::sync::Arc;

use gradmill_common::key::KeySpec;
use gradmill_common::storage::{Block, Storage, copy};
use gradmill_common::{Error, Result};

use super::Dense;
use super::tensors::{OptimizerState, Tensors};

impl Dense {
    /// Returns one store with the tensors of all `parts`, or `None` if their optimizer states
    /// differ in kind or in step count.
    pub(crate) fn join(parts: &[&Self]) -> Result<Option<Self>> {
        let locked = Vec::from_iter(parts.iter().map(|part| part.tensors.lock()));
        // Everything that the parts must have in common.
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
            let mut whole = joined.storage_of(index).alloc(joined.wide_bytes())?;
            let mut start = 0;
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
        for part in parts {
            joined.account.take_over(&part.account, usize::MAX);
        }
        Ok(Some(joined))
    }

    /// Undoes [`join`](Self::join), and returns one store for each key. `specs` describe the
    /// bucket's keys, in order.
    pub(crate) fn split<'a>(
        &self,
        specs: impl Iterator<Item = &'a Arc<KeySpec>>,
    ) -> Result<Vec<Self>> {
        let tensors = self.tensors.lock();
        let mut start = 0;
        let mut parts = Vec::new();
        for spec in specs {
            let mut part = Self::new(self.resources.clone(), spec.clone(), 0);
            let bytes = start..start + part.wide_bytes();
            start = bytes.end;
            *part.tensors.get_mut() = tensors.rebuilt(|index| {
                self.storage_of(index).copy_of(tensors.block(index)?.span().slice(bytes.clone()))
            })?;
            for (&series, attempt) in &tensors.steps {
                let attempt = attempt.narrow(self, bytes.clone())?;
                part.tensors.get_mut().steps.insert(series, attempt);
            }
            part.account.take_over(
                &self.account,
                part.host_bytes(tensors.slots().len() + tensors.reserve.len()),
            );
            parts.push(part);
        }
        Ok(parts)
    }

    /// The storage in which the [`block`](Tensors::block) with this index is allocated.
    fn storage_of(&self, index: usize) -> &Storage {
        if index == 0 { self.storage() } else { self.resources.state() }
    }
}

impl Tensors {
    /// Numbers all the blocks that a join or a split must copy: first the weights, then the state,
    /// then the reserve, and then the last sum.
    fn block(&self, index: usize) -> Result<&Block> {
        let others = self.slots().iter().chain(&self.reserve).chain(self.last_sum.as_deref());
        self.weights.as_deref().into_iter().chain(others).nth(index).ok_or(Error::Uninitialized)
    }

    /// Returns tensors of the same kind, in which each [`block`](Self::block) is replaced by `make`
    /// of its index.
    fn rebuilt(&self, make: impl Fn(usize) -> Result<Block>) -> Result<Self> {
        let blocks =
            |indices: std::ops::Range<usize>| indices.map(&make).collect::<Result<Vec<_>>>();
        let state_end = 1 + self.slots().len();
        let reserve_end = state_end + self.reserve.len();
        let slots = blocks(1..state_end)?;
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
