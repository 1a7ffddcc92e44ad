//! Optimizers, whose schedules may be Python functions.

use gradmill::Schedule;
use pyo3::prelude::*;

use crate::arguments::{Object, read};
use crate::calls::{blocking, remember};

#[pyclass(frozen, module = "gradmill._native")]
pub(crate) struct Optimizer(pub(crate) gradmill::Optimizer);

#[pymethods]
impl Optimizer {
    /// `json` has every setting except `lr` and `momentum`, which may be functions.
    #[new]
    fn new(
        py: Python<'_>,
        json: &str,
        lr: Object<'_>,
        momentum: Option<Object<'_>>,
    ) -> PyResult<Self> {
        let lr = schedule("lr", &lr)?;
        let momentum = momentum.map(|momentum| schedule("momentum", &momentum)).transpose()?;
        blocking(py, || {
            let mut optimizer = gradmill::Optimizer::from_json(json)?.lr(lr);
            if let Some(momentum) = momentum {
                optimizer = optimizer.momentum(momentum);
            }
            optimizer.settings(0).map(|_| Self(optimizer))
        })
    }
}

/// Converts a number or a Python function of the round to a schedule.
pub(crate) fn schedule(name: &'static str, value: &Object<'_>) -> PyResult<Schedule> {
    if !value.is_callable() {
        return read::<f64>(name, value).map(Schedule::from);
    }
    let function = value.clone().unbind();
    // If the function raises, the schedule returns NaN. The store refuses that, and the exception
    // becomes the cause of the store's error.
    Ok(Schedule::from_fn(move |round| {
        let value = Python::attach(|py| read(name, &function.bind(py).call1((round,))?));
        value.map_err(remember).unwrap_or(f64::NAN)
    }))
}
