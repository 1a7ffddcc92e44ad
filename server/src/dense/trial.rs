//! Tries an optimizer's step on a copy of a dense bucket, in host memory.
//!
//! Every device gives the bits of the CPU, so the copy overflows exactly if the real step would.

use gradmill_common::Result;
use gradmill_common::device::{self, Context, magnitude};
use gradmill_common::optim::{History, Settings};
use gradmill_common::storage::Block;
use gradmill_proto::data::Outcome;

use super::Dense;
use super::tensors::{Tensors, Total};
use crate::guard::judge_trial;

/// Returns the bound on the weights that the step would leave, or how the round must end instead.
pub(super) fn run(
    store: &Dense,
    tensors: &Tensors,
    total: &Total,
    settings: &Settings,
    norm_scale: f64,
) -> Result<Result<f64, Outcome>> {
    let Some(sum) = &total.block else { return Ok(Ok(tensors.bound)) };
    let (host, wide, state) =
        (&store.resources.host.private, store.dtype().wide(), tensors.state_for(settings));
    let touched_part = |whole: &Block| match &total.touched {
        Some(touched) => touched.gather(whole, store, host),
        None => host.copy_of(whole),
    };
    let step =
        state.map_or(History::new(settings), |state| state.history).next_step(settings, norm_scale);
    let slot = |index| match state.and_then(|state| state.slots.get(index)) {
        Some(slot) => touched_part(slot),
        None => host.zeroed(sum.size()),
    };
    let mut slots = (0..step.state_slots()).map(slot).collect::<Result<Vec<_>>>()?;
    let (weights, mut fresh) = (touched_part(tensors.weights()?)?, host.copy_of(sum)?);
    let update = device::Update {
        step,
        dtype: wide,
        weights: &weights,
        fresh: &mut fresh,
        state: &mut slots,
    };
    Context::Cpu.device()?.update(&mut [update])?;

    let results =
        [&fresh].into_iter().chain(&slots).map(Block::bytes).collect::<Result<Vec<_>>>()?;
    let untouched = match total.touched {
        Some(_) => magnitude(wide, [host.copy_of(&**tensors.weights()?)?.bytes()?]),
        None => 0.0,
    };
    Ok(judge_trial(store.dtype(), &step, |index| [results[index]])
        .map(|bound| bound.max(untouched)))
}
