//! Takes the work of several buckets through each kernel together, so that they share its launch.

use gradmill_common::device::Device;
use gradmill_common::storage::copy_all;
use gradmill_common::{Error, Result};
use smallvec::SmallVec;

use super::Dense;
use super::task::Task;
use crate::hooks::Hooks;
use crate::work::{Computed, Report, Work};

/// On the CPU a batch is one task, and for a small one allocating would be a tenth of its cost.
type List<T> = SmallVec<[T; 1]>;

/// Does some work for each of some distinct stores of one device, and returns the results in order.
pub(crate) fn run_all<'a>(
    batch: impl IntoIterator<Item = (&'a Dense, Work)>,
    updater: Option<&'a Hooks>,
) -> List<Option<Report>> {
    let mut tasks =
        List::from_iter(batch.into_iter().map(|(store, work)| Task::new(store, work, updater)));
    let device = tasks.first().map(|task| task.store.resources.device);
    match device.map_or(Ok(()), |device| run_kernels(device, &mut tasks)) {
        Ok(()) => tasks.into_iter().map(Task::finish).collect(),
        Err(error) => {
            List::from_elem(Some(Computed::Broken(error.to_string()).into()), tasks.len())
        }
    }
}

/// A lack of memory ends only the rounds that it touches. Any other error is the device's end.
fn run_kernels(device: &dyn Device, tasks: &mut [Task<'_>]) -> Result<()> {
    if tasks.iter().any(Task::needs_headroom) && device.is_nearly_full()? {
        tasks
            .iter_mut()
            .filter(|task| task.needs_headroom())
            .for_each(Task::refuse_for_lack_of_room);
    }

    let summed = device.sum(&mut List::from_iter(tasks.iter_mut().filter_map(Task::sum)));
    // It is kept to the end, so that the host waits only once: for the download.
    let upload = unless_broken(summed)?;
    if let Err(error) = &upload {
        for task in tasks.iter_mut().filter(|task| task.is_summing()) {
            task.total.error = Some(error.clone());
        }
    }

    let norms =
        device.squared_norms(&List::from_iter(tasks.iter().flat_map(Task::sums_to_measure)));
    let mut norms = unless_broken(norms)?.map(Vec::into_iter);
    for task in tasks.iter_mut() {
        let count = task.sums_to_measure().count();
        match &mut norms {
            Ok(norms) => task.squared_norms.extend(norms.take(count)),
            Err(error) if count > 0 => task.total.error = Some(error.clone()),
            Err(_) => {}
        }
    }

    // This is the last step that takes memory: once an optimizer's state has moved on, nothing
    // may fail.
    tasks.iter_mut().try_for_each(Task::decide)?;
    device.update(&mut List::from_iter(tasks.iter_mut().filter_map(Task::update)))?;
    tasks.iter_mut().try_for_each(Task::unpack)?;
    device.cast(&mut List::from_iter(tasks.iter_mut().filter_map(Task::rounding)))?;
    copy_all(tasks.iter_mut().filter_map(Task::download))
}

/// Sets a failure of the device apart from an error that only ends a round.
fn unless_broken<T>(result: Result<T>) -> Result<Result<T>> {
    match result {
        Err(broken @ Error::Device { .. }) => Err(broken),
        other => Ok(other),
    }
}
