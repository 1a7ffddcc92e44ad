//! Starts one call of a process group, for `gradmill.torch`.

use gradmill::{CollectiveBuffers, Reduction, Scalar, Terms};
use pyo3::prelude::*;

use crate::arguments::Object;
use crate::arrays::{WriteBacks, raw_bytes};
use crate::handle::Handle;
use crate::store::Store;

/// Mirrors `Leg` in `_process_group.py`. Its arrays are byte arrays.
#[derive(FromPyObject)]
pub(crate) struct Leg<'py> {
    number: u32,
    members: Vec<u32>,
    source: Option<u32>,
    destination: Option<u32>,
    scalar: String,
    reduction: String,
    call: String,
    input: Option<Object<'py>>,
    output: Option<Object<'py>>,
}

/// Starts the next call of `group`. The caller must leave the outputs alone until the handle's wait
/// has returned.
#[pyfunction]
pub(crate) fn collective(
    py: Python<'_>,
    store: &Store,
    group: u64,
    legs: Vec<Leg<'_>>,
) -> PyResult<Handle> {
    let buffers_of =
        |Leg { number, members, source, destination, scalar, reduction, call, input, output }| {
            let input = input.map(|array| raw_bytes(&array, false)).transpose()?;
            let output = output.map(|array| raw_bytes(&array, true)).transpose()?;
            let terms = Terms {
                members,
                source,
                destination,
                scalar: Scalar::from_str_name(&format!("SCALAR_{scalar}")).unwrap_or_default(),
                reduction: Reduction::from_str_name(&format!("REDUCTION_{reduction}"))
                    .unwrap_or_default(),
                bytes: input.as_ref().or(output.as_ref()).map_or(0, |memory| memory.size()),
                call,
            };
            Ok(CollectiveBuffers { number, terms, input, output })
        };
    let buffers = legs.into_iter().map(buffers_of).collect::<PyResult<_>>()?;
    let pending = store.call(py, |kv| kv.collective(group, buffers))?;
    Ok(Handle::new(pending, WriteBacks::default(), &store.dropped))
}
