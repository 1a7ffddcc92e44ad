//! Runs the same work on a device and on the baseline build of the CPU kernels, and compares the
//! bits of the results.

mod inputs;
mod kernels;
mod transfers;

use super::cpu::Cpu;
use super::{Context, Device};
use crate::dtype::{DType, Element, Number, with_element};
use crate::storage::Span;
use crate::{Error, Result};

/// A function that runs some work on a device, and records the results.
type Workload = dyn Fn(&dyn Device, &mut Results) -> Result<()> + Send + Sync;

/// One comparison of a device with the baseline.
pub struct Check {
    /// A short description of what is checked.
    pub name: String,
    workload: Box<Workload>,
}

/// Returns all checks: of every kernel in every type, of copies, and of the order of work across
/// streams.
pub fn all() -> Vec<Check> {
    transfers::checks().into_iter().chain(kernels::checks()).collect()
}

/// Runs only the checks of what a training step needs, which takes a few milliseconds.
pub(super) fn run_essential(device: &dyn Device) -> Result<()> {
    let essential = |check: &Check| ["sum of f32", "adam in f32"].contains(&check.name.as_str());
    kernels::checks().into_iter().filter(essential).try_for_each(|check| check.run(device))
}

impl Check {
    fn new(
        name: impl Into<String>,
        workload: impl Fn(&dyn Device, &mut Results) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self { name: name.into(), workload: Box::new(workload) }
    }

    /// Fails at the first element whose bits differ. All NaNs count as the same.
    pub fn run(&self, device: &dyn Device) -> Result<()> {
        let mut expected = Results::default();
        let mut got = Results::default();
        (self.workload)(&Cpu::baseline(), &mut expected)?;
        (self.workload)(device, &mut got)?;
        for (number, ((dtype, expected), (_, got))) in expected.0.iter().zip(&got.0).enumerate() {
            if let Some(difference) = with_element!(dtype, E => difference::<E>(expected, got)) {
                let reason = format!("in result {number} of a check, {difference}");
                return Err(Error::Device { context: device.context(), reason });
            }
        }
        Ok(())
    }
}

/// The outputs of a workload, copied to the host.
#[derive(Default)]
struct Results(Vec<(DType, Vec<u8>)>);

impl Results {
    fn keep<'a>(&mut self, dtype: DType, elements: impl Into<Span<'a>>) -> Result<()> {
        self.0.push((dtype, Context::Pinned.storage()?.copy_of(elements)?.bytes()?.to_vec()));
        Ok(())
    }
}

/// Describes the first element whose bits differ, if there is one.
fn difference<E: Element>(expected: &[u8], got: &[u8]) -> Option<String> {
    let read = bytemuck::pod_read_unaligned::<E>;
    let is_nan = |bytes| read(bytes).widen().to_f64().is_nan();
    let pairs = expected.chunks(size_of::<E>()).zip(got.chunks(size_of::<E>()));
    let (index, (expected, got)) =
        pairs.enumerate().find(|&(_, (a, b))| a != b && !(is_nan(a) && is_nan(b)))?;
    Some(format!("element {index} is {:?}, but {:?} on the CPU", read(got), read(expected)))
}
