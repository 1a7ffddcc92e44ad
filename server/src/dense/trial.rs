//! Tries an optimizer's step on a copy of a dense bucket, in host memory.
//!
//! Every device computes the same bits as the CPU, so the copy overflows exactly if the real step
//! would.

use gradmill_common::Result;
use gradmill_common::device::{self, Context, magnitude};
use gradmill_common::optim::{History, Settings};
use gradmill_common::storage::Block;
use gradmill_proto::data::Outcome;

use super::Dense;
use super::lazy::TouchedRanges;
use super::tensors::OptimizerState;
use crate::guard::judge_trial;

/// The tensors that a trial starts from. It changes none of them.
pub(super) struct Trial<'a> {
    pub(super) weights: &'a Block,
    pub(super) state: Option<&'a OptimizerState>,
    pub(super) sum: &'a Block,
    pub(super) touched: Option<&'a TouchedRanges>,
}

impl Trial<'_> {
    /// Returns the bound on the weights that the step would leave. The inner error is the round's
    /// outcome if the step would overflow, and the outer error means that the trial could not run.
    pub(super) fn run(
        &self,
        store: &Dense,
        settings: &Settings,
        scale: f64,
    ) -> Result<Result<f64, Outcome>> {
        let host = &store.resources.host.private;
        let wide = store.dtype().wide();
        let state = self.state.filter(|state| state.history.is_compatible_with(settings));
        let touched_part = |whole: &Block| match self.touched {
            Some(touched) => touched.gather(whole, store, host),
            None => host.copy_of(whole),
        };
        let scalars =
            state.map_or(History::new(settings), |state| state.history).next_step(settings, scale);
        let slot = |index| match state.and_then(|state| state.slots.get(index)) {
            Some(slot) => touched_part(slot),
            None => host.zeroed(self.sum.size()),
        };
        let mut slots = (0..scalars.state_slots()).map(slot).collect::<Result<Vec<_>>>()?;
        let weights = touched_part(self.weights)?;
        let mut new_weights = host.copy_of(self.sum)?;
        let update = device::Update {
            scalars,
            dtype: wide,
            weights: &weights,
            gradient: None,
            new_weights: &mut new_weights,
            state: &mut slots,
        };
        Context::Cpu.device()?.update(&mut [update])?;

        let results = [&new_weights]
            .into_iter()
            .chain(&slots)
            .map(Block::bytes)
            .collect::<Result<Vec<_>>>()?;
        // After a lazy update, the bound must also cover the weights that keep their values.
        let untouched = match self.touched {
            Some(_) => magnitude(wide, [host.copy_of(self.weights)?.bytes()?]),
            None => 0.0,
        };
        Ok(judge_trial(store.dtype(), &scalars, |index| [results[index]])
            .map(|bound| bound.max(untouched)))
    }
}
