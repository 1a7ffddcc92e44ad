//! Runs the work of several buckets as one batch, so that they share each kernel launch.
//!
//! A batch goes through fixed stages: sum, measure norms, decide, update, round to the key's type,
//! and download. Each [`Task`] takes part in the stages that it needs.

use gradmill_common::device::Device;
use gradmill_common::storage::copy_all;
use gradmill_common::{Error, Result};
use smallvec::SmallVec;

use super::Dense;
use super::task::Task;
use crate::hooks::Hooks;
use crate::work::{Computed, Report, Work};

/// A list that holds one element inline. On the CPU a batch is one task, and an allocation would be
/// a tenth of a small task's cost.
type List<T> = SmallVec<[T; 1]>;

/// Does one piece of work for each store in `batch`, and returns the reports in the same order. The
/// stores must be distinct and on one device.
pub(crate) fn run_all<'a>(
    batch: impl IntoIterator<Item = (&'a Dense, Work)>,
    updater: Option<&'a Hooks>,
) -> List<Option<Report>> {
    let mut tasks =
        List::from_iter(batch.into_iter().map(|(store, work)| Task::new(store, work, updater)));
    let result = match tasks.first() {
        Some(first) => run_kernels(first.store.resources.device, &mut tasks),
        None => Ok(()),
    };
    match result {
        Ok(()) => tasks.into_iter().map(Task::finish).collect(),
        Err(error) => {
            List::from_elem(Some(Computed::Broken(error.to_string()).into()), tasks.len())
        }
    }
}

/// Takes the tasks through all stages. A lack of memory ends only the rounds that it affects. Any
/// error that is returned means that the device has failed.
fn run_kernels(device: &dyn Device, tasks: &mut [Task<'_>]) -> Result<()> {
    if tasks.iter().any(Task::needs_headroom) && device.is_nearly_full()? {
        for task in tasks.iter_mut().filter(|task| task.needs_headroom()) {
            task.refuse_for_lack_of_room();
        }
    }

    let summed = device.sum(&mut List::from_iter(tasks.iter_mut().filter_map(Task::sum)));
    // `upload` is kept until the function returns, so that the host waits for the device only once,
    // for the download.
    let upload = split_off_device_failure(summed)?;
    if let Err(error) = &upload {
        for task in tasks.iter_mut().filter(|task| task.is_summing()) {
            task.total.error = Some(error.clone());
        }
    }

    let norms =
        device.squared_norms(&List::from_iter(tasks.iter().flat_map(Task::sums_to_measure)));
    let mut norms = split_off_device_failure(norms)?.map(Vec::into_iter);
    for task in tasks.iter_mut() {
        let count = task.sums_to_measure().count();
        match &mut norms {
            Ok(norms) => task.squared_norms.extend(norms.take(count)),
            Err(error) if count > 0 => task.total.error = Some(error.clone()),
            Err(_) => {}
        }
    }

    // This is the last stage that allocates memory, because nothing may fail once an optimizer's
    // state has been advanced.
    tasks.iter_mut().try_for_each(Task::decide)?;
    device.update(&mut List::from_iter(tasks.iter_mut().filter_map(Task::update)))?;
    tasks.iter_mut().try_for_each(Task::unpack)?;
    device.cast(&mut List::from_iter(tasks.iter_mut().filter_map(Task::rounding)))?;
    copy_all(tasks.iter_mut().filter_map(Task::download))
}

/// Returns a failure of the device as the outer error, and an error that only ends a round as the
/// inner one.
fn split_off_device_failure<T>(result: Result<T>) -> Result<Result<T>> {
    match result {
        Err(broken @ Error::Device { .. }) => Err(broken),
        other => Ok(other),
    }
}
