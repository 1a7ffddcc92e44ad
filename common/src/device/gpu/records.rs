//! Encodes each kind of work as the record and the shared scalars that its kernel reads.
//!
//! A launch is sound only if these have the same layout as the structs in `kernels.c`.

use super::launch::{Launches, SharedWords, pack, width};
use crate::device::{Cast, Map, Sum, Term, Update};
use crate::dtype::DType;
use crate::gpu::driver::Entry;
use crate::optim::{Kernel, UpdateScalars};
use crate::storage::Span;
use crate::{Result, invalid};

/// The maximum number of terms in one record. A longer sum takes several passes.
pub(super) const TERMS_PER_PASS: usize = 4;

fn scalar(dtype: DType, value: f64) -> u64 {
    pack::<1>(dtype, &[value])[0]
}

impl<'a> Launches<'a> {
    /// Adds pass number `pass` of a sum, if the sum needs that many passes. `terms` are the sum's
    /// terms, on the device.
    pub(super) fn sum(&mut self, sum: &'a Sum<'_>, terms: &[Term<'a>], pass: usize) -> Result<()> {
        let Sum { dtype, total, resume, divisor, .. } = sum;
        let rest = match terms.get(pass * TERMS_PER_PASS..) {
            Some(rest) if pass == 0 || !rest.is_empty() => rest,
            _ => return Ok(()),
        };
        let count = rest.len().min(TERMS_PER_PASS);
        let divisor = divisor.filter(|_| count == rest.len());
        let length = total.size() / dtype.wide().size();
        let mut record = vec![
            length as u64,
            self.write(total.span(), length, dtype.wide())?,
            u64::from(*resume || pass > 0 || count == 0),
            u64::from(divisor.is_some()),
            scalar(*dtype, divisor.unwrap_or(1.0)),
            count as u64,
        ];
        for term in &rest[..count] {
            record.extend([self.read(term.elements, length, *dtype)?, scalar(*dtype, term.weight)]);
        }
        record.resize(record.len() + 2 * (TERMS_PER_PASS - count), 0);
        // The kernel does not read the pass number. It only keeps the passes of one sum in separate
        // launches.
        let shared = pack(DType::I64, &[pass as f64]);
        self.add(Entry { kernel: "sum", dtype: *dtype }, &shared, &record, width(length, *dtype));
        Ok(())
    }

    pub(super) fn norm(&mut self, dtype: DType, values: Span<'a>, result: Span<'a>) -> Result<()> {
        let length = values.len() / dtype.size();
        let record =
            [length as u64, self.read(values, length, dtype)?, self.write(result, 1, DType::F64)?];
        self.add(Entry { kernel: "norm", dtype }, &SharedWords::default(), &record, 1);
        Ok(())
    }

    pub(super) fn update(&mut self, update: &'a Update<'_>) -> Result<()> {
        let Update { scalars, dtype, weights, gradient, new_weights, state } = update;
        let Some(state) = state.get(..scalars.state_slots()) else {
            invalid!("the optimizer lacks some of its state");
        };
        let length = weights.size() / dtype.size();
        // The record has the length, and the addresses of the weights, the gradient, the new
        // weights and up to three slots of state.
        let mut record = [length as u64, self.read(weights.span(), length, *dtype)?, 0, 0, 0, 0, 0];
        for (word, block) in record[3..].iter_mut().zip([&**new_weights].into_iter().chain(state)) {
            *word = self.write(block.span(), length, *dtype)?;
        }
        record[2] = gradient.map_or(Ok(record[3]), |own| self.read(own.span(), length, *dtype))?;
        let (kernel, shared) = kernel_and_scalars(scalars, *dtype);
        self.add(Entry { kernel, dtype: *dtype }, &shared, &record, width(length, *dtype));
        Ok(())
    }

    pub(super) fn cast(&mut self, Cast { source, from, target, to }: &'a Cast<'_>) -> Result<()> {
        let length = source.len() / from.size();
        let record = [
            length as u64,
            self.write(target.as_span(), length, *to)?,
            self.read(*source, length, *from)?,
            *from as u64,
        ];
        // In a cast, a thread always takes eight elements, which is one vector of a 16-bit type.
        let width = width(length, DType::F16);
        self.add(Entry { kernel: "cast", dtype: *to }, &SharedWords::default(), &record, width);
        Ok(())
    }

    pub(super) fn map(&mut self, map: &'a Map<'_>) -> Result<()> {
        let dtype = map.dtype;
        let target = map.target.as_span();
        let length = target.len() / dtype.size();
        let record = [
            length as u64,
            self.write(target, length, dtype)?,
            map.other.map_or(Ok(0), |other| self.read(other, length, dtype))?,
            map.formula as u64,
            scalar(dtype, map.scalar),
        ];
        self.add(
            Entry { kernel: "map", dtype },
            &SharedWords::default(),
            &record,
            width(length, dtype),
        );
        Ok(())
    }
}

/// Returns the name of a step's kernel, and the scalars of its `Step` struct in `kernels.c`.
fn kernel_and_scalars(scalars: &UpdateScalars, dtype: DType) -> (&'static str, SharedWords) {
    let UpdateScalars { scale, decay_before_clip, clip, decay_after_clip, l1, kernel } = *scalars;
    let with_rule = |rule: &[f64]| {
        pack(dtype, &[&[scale, decay_before_clip, clip, decay_after_clip, l1], rule].concat())
    };
    match kernel {
        Kernel::Sgd { rate } => ("sgd", with_rule(&[rate])),
        Kernel::Momentum { momentum, gain, rate, lookahead } => {
            ("momentum", with_rule(&[momentum, gain, rate, lookahead]))
        }
        Kernel::AdaGrad { keep, rate, eps_inside, eps_outside } => {
            ("adagrad", with_rule(&[keep, rate, eps_inside, eps_outside]))
        }
        Kernel::RowWiseAdaGrad { .. } => unreachable!("servers take it only for tables"),
        Kernel::RmsProp {
            alpha,
            eps_inside,
            eps_outside,
            centered,
            momentum,
            gain,
            rate,
            bound,
        } => {
            let kernel = match (centered, momentum) {
                (true, _) => "rmsprop_centered",
                (false, Some(_)) => "rmsprop_momentum",
                (false, None) => "rmsprop",
            };
            let fade = 1.0 - alpha;
            let momentum = momentum.unwrap_or(0.0);
            (
                kernel,
                with_rule(&[alpha, fade, eps_inside, eps_outside, momentum, gain, rate, bound]),
            )
        }
        Kernel::Adam { beta1, beta2, keep, rate, eps, amsgrad } => {
            let kernel = if amsgrad { "amsgrad" } else { "adam" };
            (kernel, with_rule(&[beta1, 1.0 - beta1, beta2, 1.0 - beta2, keep, rate, eps]))
        }
        Kernel::Ftrl { rate, beta, l1, l2 } => ("ftrl", with_rule(&[rate, beta, l1, l2])),
    }
}
