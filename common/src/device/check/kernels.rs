//! The checks of the kernels.

use std::ops::Range;

use strum::VariantArray;

use super::inputs::{Inputs, encode};
use super::{Check, Results};
use crate::Result;
use crate::device::{Cast, Device, Formula, Map, Sum, Term, Update};
use crate::dtype::DType;
use crate::optim::{Optimizer, UpdateScalars};
use crate::storage::{Block, Span};

/// A length that takes several groups of GPU threads, and is not a multiple of any vector's or
/// tile's width.
const LENGTH: usize = 5003;

/// The lengths of the slices in one call. There are more slices than one launch can hold, and one
/// is so long that GPU threads must loop over it.
fn lengths() -> impl Iterator<Item = usize> + Clone {
    [40_001, 0, LENGTH].into_iter().chain(1..180)
}

pub(super) fn checks() -> Vec<Check> {
    let mut checks = Vec::new();
    for &dtype in DType::VARIANTS {
        let check = |what, workload: fn(DType, &dyn Device, &mut Results) -> Result<()>| {
            Check::new(format!("{what} {dtype}"), move |device, results| {
                workload(dtype, device, results)
            })
        };
        checks.extend([
            check("sum of", sums),
            check("cast to", casts),
            check("arithmetic in", maps),
        ]);
        if matches!(dtype, DType::F32 | DType::F64) {
            checks.push(check("norm of", norms));
            checks.extend(Optimizer::one_for_each_kernel().map(|(name, optimizer)| {
                let workload = move |device: &dyn Device, results: &mut _| {
                    updates(&optimizer, dtype, device, results)
                };
                Check::new(format!("{name} in {dtype}"), workload)
            }));
        }
    }
    checks
}

/// Checks sums of 1 to 9 terms. The terms come alternately from the host, at odd addresses, and
/// from the device.
fn sums(dtype: DType, device: &dyn Device, results: &mut Results) -> Result<()> {
    let mut inputs = Inputs::new(device, dtype);
    let mut wide = Inputs::new(device, dtype.wide());
    let mut cases = Vec::new();
    for (number, length) in lengths().enumerate() {
        let mut wire = [vec![0], inputs.finite(length)].concat();
        if number % 7 == 2 {
            wire.splice(wire.len() - dtype.size().., encode(dtype, [f64::INFINITY]));
        }
        cases.push((wire, inputs.finite_block(length + 1)?, wide.finite_block(length)?));
    }
    let mut sums = Vec::new();
    for (number, (wire, resident, total)) in cases.iter_mut().enumerate() {
        let start = number % 2 * dtype.size();
        let spans = [Span::Host(&wire[1..]), resident.span().slice(start..start + wire.len() - 1)];
        let weights = [1.0, 3.0, -1.7].into_iter().cycle();
        let terms = spans.into_iter().cycle().zip(weights).take(1 + (number + 1) % 9);
        let terms =
            terms.map(|(elements, weight)| Term { elements, codec: None, weight }).collect();
        let divisor = (number % 4 == 2).then_some(3.0);
        sums.push(Sum { dtype, terms, total, resume: number % 5 == 2, divisor });
    }
    device.sum(&mut sums)?;
    for (_, _, total) in &cases {
        results.keep(dtype.wide(), total)?;
    }
    Ok(())
}

fn norms(dtype: DType, device: &dyn Device, results: &mut Results) -> Result<()> {
    let mut inputs = Inputs::new(device, dtype);
    let mut blocks = vec![inputs.arbitrary_block(LENGTH)?];
    for length in lengths() {
        blocks.push(inputs.finite_block(length)?);
    }
    // A small key may start anywhere in its bucket.
    let inner = blocks[0].span().slice(dtype.size()..blocks[0].size());
    let spans = blocks.iter().map(Block::span).chain([inner]);
    let norms = device.squared_norms(&Vec::from_iter(spans.map(|span| (dtype, span))))?;
    results.keep(DType::F64, bytemuck::cast_slice(&norms))
}

/// Checks three optimizer steps. Every third slice has different scalars, and so needs a separate
/// launch. In the second step the gradients have blocks of their own, and are not overwritten.
fn updates(
    optimizer: &Optimizer,
    dtype: DType,
    device: &dyn Device,
    results: &mut Results,
) -> Result<()> {
    let plain = optimizer.settings(0)?;
    let full = optimizer.clone().weight_decay(0.01).l1(0.01).clip_value(1.5).settings(0)?;
    let mut inputs = Inputs::new(device, dtype);
    let mut slices = Vec::new();
    for length in lengths() {
        let zeros = |_| device.storage().zeroed(length * dtype.size());
        let weights = inputs.finite_block(length)?;
        let state = (0..plain.state_slots()).map(zeros).collect::<Result<Vec<_>>>()?;
        slices.push((weights, state));
    }
    for number in 1..=3 {
        let gradients = lengths().map(|length| inputs.finite_block(length));
        let mut gradients = gradients.collect::<Result<Vec<_>>>()?;
        let settings = [&full, &full, &plain].into_iter().cycle();
        let kept =
            lengths().map(|length| inputs.finite_block(length)).collect::<Result<Vec<_>>>()?;
        let operands = slices.iter_mut().zip(&mut gradients).zip(&kept).zip(settings);
        let updates = operands.map(|((((weights, state), new_weights), kept), settings)| {
            let scalars = UpdateScalars::new(settings, number, number == 1, 0.5);
            Update {
                scalars,
                dtype,
                weights,
                gradient: (number == 2).then_some(kept),
                new_weights,
                state,
            }
        });
        device.update(&mut Vec::from_iter(updates))?;
        for ((weights, _), new_weights) in slices.iter_mut().zip(gradients) {
            *weights = new_weights;
        }
    }
    for (weights, state) in &slices {
        for block in state.iter().chain([weights]) {
            results.keep(dtype, block)?;
        }
    }
    Ok(())
}

/// Returns a range of `block` that leaves out two elements, of which `skipped` are at the start. A
/// kernel must not change the elements outside the range.
fn view(block: &Block, dtype: DType, skipped: usize) -> Range<usize> {
    skipped * dtype.size()..block.size() - (2 - skipped) * dtype.size()
}

fn casts(to: DType, device: &dyn Device, results: &mut Results) -> Result<()> {
    for from in DType::VARIANTS.iter().copied().filter(|&from| from != to) {
        let every_half: Vec<_> = (0..=u16::MAX).chain([0, 0]).flat_map(u16::to_le_bytes).collect();
        let source = match from.size() {
            2 => device.storage().copy_of(&every_half[..])?,
            _ => Inputs::new(device, from).arbitrary_block(LENGTH)?,
        };
        for skipped in [0, 1] {
            let mut block = Inputs::new(device, to).finite_block(source.size() / from.size())?;
            let range = view(&block, to, skipped);
            let source = source.span().slice(view(&source, from, skipped));
            let target = block.span_mut().slice(range);
            device.cast(&mut [Cast { source, from, target, to }])?;
            results.keep(to, &block)?;
        }
    }
    Ok(())
}

fn maps(dtype: DType, device: &dyn Device, results: &mut Results) -> Result<()> {
    let mut inputs = Inputs::new(device, dtype);
    let operand = inputs.arbitrary_block(LENGTH)?;
    for &formula in Formula::VARIANTS {
        for (skipped, other) in [(0, Some(0)), (0, Some(1)), (1, Some(0)), (0, None)] {
            let mut block = inputs.arbitrary_block(LENGTH)?;
            let other = other.map(|skipped| operand.span().slice(view(&operand, dtype, skipped)));
            let range = view(&block, dtype, skipped);
            let target = block.span_mut().slice(range);
            device.map(Map { formula, dtype, target, other, scalar: -1.7 })?;
            results.keep(dtype, &block)?;
        }
    }
    Ok(())
}
