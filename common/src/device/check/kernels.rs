//! The checks of the kernels.

use std::ops::Range;

use super::inputs::{Inputs, encode};
use super::{Check, Results};
use crate::Result;
use crate::device::{Cast, Device, Formula, Map, Sum, Term, Update};
use crate::dtype::DType;
use crate::optim::{Optimizer, Step};
use crate::storage::{Block, Span};

/// Several groups' worth, and not a multiple of any vector's or tile's width.
const LENGTH: usize = 5003;

/// The slices of one call: more than a launch can hold, with one so long that threads must loop.
fn lengths() -> impl Iterator<Item = usize> + Clone {
    [40_001, 0, LENGTH].into_iter().chain(1..180)
}

pub(super) fn checks() -> Vec<Check> {
    let mut checks = Vec::new();
    for dtype in DType::ALL {
        let check = |what, trial: fn(DType, &dyn Device, &mut Results) -> Result<()>| {
            Check::new(format!("{what} {dtype}"), move |device, results| {
                trial(dtype, device, results)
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
                let trial = move |device: &dyn Device, results: &mut _| {
                    updates(&optimizer, dtype, device, results)
                };
                Check::new(format!("{name} in {dtype}"), trial)
            }));
        }
    }
    checks
}

/// From 1 to 9 terms. They come in turn from the host, at odd addresses, and from the device.
fn sums(dtype: DType, device: &dyn Device, results: &mut Results) -> Result<()> {
    let (mut inputs, mut wide) = (Inputs::new(device, dtype), Inputs::new(device, dtype.wide()));
    let mut cases = Vec::new();
    for (number, length) in lengths().enumerate() {
        let mut wire = [vec![0], inputs.tame(length)].concat();
        if number % 7 == 2 {
            wire.splice(wire.len() - dtype.size().., encode(dtype, [f64::INFINITY]));
        }
        cases.push((wire, inputs.tame_block(length + 1)?, wide.tame_block(length)?));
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
    cases.iter().try_for_each(|(_, _, total)| results.keep(dtype.wide(), total))
}

fn norms(dtype: DType, device: &dyn Device, results: &mut Results) -> Result<()> {
    let mut inputs = Inputs::new(device, dtype);
    let mut blocks = vec![inputs.wild_block(LENGTH)?];
    for length in lengths() {
        blocks.push(inputs.tame_block(length)?);
    }
    // A small key may start anywhere in its bucket.
    let inner = blocks[0].span().slice(dtype.size()..blocks[0].size());
    let spans = blocks.iter().map(Block::span).chain([inner]);
    let norms = device.squared_norms(&Vec::from_iter(spans.map(|span| (dtype, span))))?;
    results.keep(DType::F64, bytemuck::cast_slice(&norms))
}

/// Three steps. Every third slice has scalars of its own, and so a launch of its own. The second step
/// keeps its gradients.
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
        let slots = plain.state_slots();
        slices
            .push((inputs.tame_block(length)?, (0..slots).map(zeros).collect::<Result<Vec<_>>>()?));
    }
    for number in 1..=3 {
        let gradients = lengths().map(|length| inputs.tame_block(length));
        let mut gradients = gradients.collect::<Result<Vec<_>>>()?;
        let settings = [&full, &full, &plain].into_iter().cycle();
        let kept = lengths().map(|length| inputs.tame_block(length)).collect::<Result<Vec<_>>>()?;
        let each = slices.iter_mut().zip(&mut gradients).zip(&kept).zip(settings);
        let updates = each.map(|((((weights, state), fresh), kept), settings)| {
            let step = Step::new(settings, number, number == 1, 0.5);
            Update { step, dtype, weights, gradient: (number == 2).then_some(kept), fresh, state }
        });
        device.update(&mut Vec::from_iter(updates))?;
        slices.iter_mut().zip(gradients).for_each(|((weights, _), fresh)| *weights = fresh);
    }
    let mut blocks = slices.iter().flat_map(|(weights, state)| state.iter().chain([weights]));
    blocks.try_for_each(|block| results.keep(dtype, block))
}

/// A view of a block, at its start or one element in. What lies around it must stay as it is.
fn view(block: &Block, dtype: DType, skipped: usize) -> Range<usize> {
    skipped * dtype.size()..block.size() - (2 - skipped) * dtype.size()
}

fn casts(to: DType, device: &dyn Device, results: &mut Results) -> Result<()> {
    for from in DType::ALL.into_iter().filter(|&from| from != to) {
        let every_half: Vec<_> = (0..=u16::MAX).chain([0, 0]).flat_map(u16::to_le_bytes).collect();
        let source = match from.size() {
            2 => device.storage().copy_of(&every_half[..])?,
            _ => Inputs::new(device, from).wild_block(LENGTH)?,
        };
        for skipped in [0, 1] {
            let mut block = Inputs::new(device, to).tame_block(source.size() / from.size())?;
            let range = view(&block, to, skipped);
            let (source, target) =
                (source.span().slice(view(&source, from, skipped)), block.span_mut().slice(range));
            device.cast(&mut [Cast { source, from, target, to }])?;
            results.keep(to, &block)?;
        }
    }
    Ok(())
}

fn maps(dtype: DType, device: &dyn Device, results: &mut Results) -> Result<()> {
    let mut inputs = Inputs::new(device, dtype);
    let operand = inputs.wild_block(LENGTH)?;
    for formula in Formula::ALL {
        for (skipped, other) in [(0, Some(0)), (0, Some(1)), (1, Some(0)), (0, None)] {
            let mut block = inputs.wild_block(LENGTH)?;
            let other = other.map(|skipped| operand.span().slice(view(&operand, dtype, skipped)));
            let range = view(&block, dtype, skipped);
            let target = block.span_mut().slice(range);
            device.map(Map { formula, dtype, target, other, scalar: -1.7 })?;
            results.keep(dtype, &block)?;
        }
    }
    Ok(())
}
