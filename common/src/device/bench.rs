//! Measures the speed of each kernel, and of the device's own copy for comparison.
//!
//! A kernel gets its tensor in slices of 1 MiB, as on a server. It gets all the slices in one call,
//! whereas a server takes a few at a time as they arrive. Times are measured on the host, from the
//! first call until the device has finished, so they include packing and launching.

use std::time::Instant;

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde::Serialize;

use super::{Cast, Context, Device, Formula, Map, Sum, Update};
use crate::dtype::{DType, Element, Number, with_element};
use crate::key::SLICE_BYTES;
use crate::optim::{Optimizer, UpdateScalars};
use crate::storage::Block;
use crate::{Result, gpu};

const SAMPLES: usize = 9;

/// The approximate length of one sample, during which the call is repeated.
const SAMPLE_SECONDS: f64 = 0.02;

/// One line of the benchmark.
#[derive(Debug, Clone, Serialize)]
pub struct Timing {
    /// The name of what was timed.
    pub kernel: String,
    /// The median time of one call, in milliseconds.
    pub median_ms: f64,
    /// The throughput, which counts both the bytes read and the bytes written.
    pub gb_per_second: f64,
}

/// Times every kernel on tensors of `elements` elements. The first timing is that of the plain
/// copy.
pub fn run(device: &dyn Device, elements: usize) -> Result<Vec<Timing>> {
    let mut bench = Bench { device, elements, timings: Vec::new() };
    bench.whole_tensors()?;
    for dtype in [DType::F32, DType::F64, DType::F16, DType::Bf16] {
        bench.sum(dtype)?;
        if dtype == dtype.wide() { bench.norm_and_updates(dtype) } else { bench.rounding(dtype) }?;
        device.storage().release_all();
    }
    Ok(bench.timings)
}

struct Bench<'a> {
    device: &'a dyn Device,
    elements: usize,
    timings: Vec<Timing>,
}

impl Bench<'_> {
    fn whole_tensors(&mut self) -> Result<()> {
        let device = self.device;
        let bytes = self.elements.saturating_mul(4);
        let mut source = device.storage().alloc(bytes)?;
        let mut target = device.storage().alloc(bytes)?;
        let pattern = self.pattern(DType::F32, SLICE_BYTES / 4)?;
        for start in (0..bytes).step_by(SLICE_BYTES) {
            let size = SLICE_BYTES.min(bytes - start);
            crate::storage::copy(
                pattern.span().slice(0..size),
                source.span_mut().slice(start..start + size),
            )?;
        }
        self.time("copy", 8, || target.copy_from(&source))?;
        if !device.context().is_host() {
            let mut pinned = Context::Pinned.storage()?.alloc(bytes)?;
            self.time("download", 4, || pinned.copy_from(&source))?;
            self.time("upload", 4, || target.copy_from(&pinned))?;
        }
        self.time("add f32", 12, || {
            let target = target.span_mut();
            let other = Some(source.span());
            device.map(Map { formula: Formula::Add, dtype: DType::F32, target, other, scalar: 0.0 })
        })
    }

    fn sum(&mut self, dtype: DType) -> Result<()> {
        let device = self.device;
        let terms = [self.slices(dtype, dtype)?, self.slices(dtype, dtype)?];
        let mut totals = self.slices(dtype, dtype.wide())?;
        let operands = totals.iter_mut().zip(&terms[0]).zip(&terms[1]);
        let mut sums = Vec::from_iter(
            operands.map(|((total, a), b)| Sum::of(dtype, [a.span(), b.span()], total)),
        );
        let bytes = 2 * dtype.size() + dtype.wide().size();
        self.time(&format!("sum of two {dtype}"), bytes, || device.sum(&mut sums).map(drop))
    }

    fn rounding(&mut self, to: DType) -> Result<()> {
        let device = self.device;
        let from = to.wide();
        let masters = self.slices(to, from)?;
        let mut rounded = self.slices(to, to)?;
        let casts = masters.iter().zip(&mut rounded);
        let mut casts = Vec::from_iter(casts.map(|(source, target)| Cast {
            source: source.span(),
            from,
            target: target.span_mut(),
            to,
        }));
        self.time(&format!("round to {to}"), from.size() + to.size(), || device.cast(&mut casts))
    }

    fn norm_and_updates(&mut self, dtype: DType) -> Result<()> {
        let device = self.device;
        let weights = self.slices(dtype, dtype)?;
        let blocks = Vec::from_iter(weights.iter().map(|block| (dtype, block.span())));
        self.time(&format!("norm {dtype}"), dtype.size(), || {
            device.squared_norms(&blocks).map(drop)
        })?;

        for (name, optimizer) in Optimizer::one_for_each_kernel() {
            let scalars = UpdateScalars::new(&optimizer.settings(0)?, 1, false, 1.0);
            let state = |weights: &Block| {
                (0..scalars.state_slots())
                    .map(|_| device.storage().zeroed(weights.size()))
                    .collect()
            };
            let mut states: Vec<Vec<_>> = weights.iter().map(state).collect::<Result<_>>()?;
            let mut gradients = self.slices(dtype, dtype)?;
            let operands = weights.iter().zip(&mut gradients).zip(&mut states);
            let mut updates = Vec::from_iter(operands.map(|((weights, new_weights), state)| {
                Update { scalars, dtype, weights, gradient: None, new_weights, state }
            }));
            let bytes = (3 + 2 * scalars.state_slots()) * dtype.size();
            self.time(&format!("{name} {dtype}"), bytes, || device.update(&mut updates))?;
        }
        Ok(())
    }

    /// Returns a random tensor of `dtype`, cut into slices of as many elements as the slices of a
    /// key of type `cut_as` have.
    fn slices(&self, cut_as: DType, dtype: DType) -> Result<Vec<Block>> {
        let length = SLICE_BYTES / cut_as.size();
        let pattern = self.pattern(dtype, length)?;
        let slice = |start: usize| {
            let bytes = length.min(self.elements - start) * dtype.size();
            self.device.storage().copy_of(pattern.span().slice(0..bytes))
        };
        (0..self.elements).step_by(length).map(slice).collect()
    }

    /// Returns a block of `length` random elements on the device.
    fn pattern(&self, dtype: DType, length: usize) -> Result<Block> {
        let mut rng = ChaCha8Rng::from_rng(&mut *self.device.generator().lock());
        with_element!(dtype, E => {
            let draw = |_| E::narrow(Number::from_f64(rng.random_range(-1.0..1.0)));
            let elements = Vec::from_iter((0..length).map(draw));
            self.device.storage().copy_of(bytemuck::cast_slice(&elements))
        })
    }

    /// Times `call`, and records the result under the name `kernel`.
    fn time(
        &mut self,
        kernel: &str,
        bytes_per_element: usize,
        mut call: impl FnMut() -> Result<()>,
    ) -> Result<()> {
        let mut sample = |calls: u32| -> Result<f64> {
            gpu::wait_for_all()?;
            let start = Instant::now();
            for _ in 0..calls {
                call()?;
            }
            gpu::wait_for_all()?;
            Ok(start.elapsed().as_secs_f64() / f64::from(calls))
        };
        // The first call may have to build its kernel.
        sample(1)?;
        let calls = (SAMPLE_SECONDS / sample(1)?).ceil().clamp(1.0, 1000.0) as u32;
        let mut seconds = (0..SAMPLES).map(|_| sample(calls)).collect::<Result<Vec<_>>>()?;
        seconds.sort_by(f64::total_cmp);
        let median = seconds[SAMPLES / 2];
        let bytes = (self.elements * bytes_per_element) as f64;
        let median_ms = median * 1e3;
        let gb_per_second = bytes / median / 1e9;
        self.timings.push(Timing { kernel: kernel.into(), median_ms, gb_per_second });
        Ok(())
    }
}
