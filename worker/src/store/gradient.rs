//! Turns the values that are pushed for one key, on any context, into the bytes that are sent.

use std::sync::Arc;

use bytes::Bytes;
use gradmill_common::Result;
use gradmill_common::device::{Cast, Context, Sum};
use gradmill_common::ndarray::{NDArray, Shared};
use gradmill_common::storage::Block;

/// Returns the sum of `values` in host memory. Call this inside an engine operation that reads
/// them.
///
/// A single value on the host is lent without a copy. With `on_device`, several values are added on
/// the first GPU that holds one of them.
pub(super) fn to_bytes(values: &[NDArray], on_device: bool) -> Result<Bytes> {
    let total = match values {
        [only] => return share(only)?.lend(Context::Pinned),
        _ => {
            let gpu = values.iter().map(NDArray::context).find(|context| !context.is_host());
            sum(values, gpu.filter(|_| on_device).unwrap_or_default())?
        }
    };
    let on_host = if total.context().is_host() {
        total
    } else {
        Context::Pinned.storage()?.copy_of(&total)?
    };
    Arc::new(on_host).lend()
}

/// Gives read access to `value`, or returns the error of the operation that produced it. The error
/// is not cleared, because other gradients may share it and must not be taken for valid.
pub(super) fn share(value: &NDArray) -> Result<Shared> {
    match value.var().error() {
        Some(error) => Err(error),
        None => value.share(),
    }
}

/// Adds `values` on `context` in the wide type, and rounds the total to their own type.
fn sum(values: &[NDArray], context: Context) -> Result<Block> {
    let device = context.device()?;
    let layout = values[0].layout();
    let dtype = layout.dtype();
    let wide = layout.dtype().wide();
    let mut terms = Vec::new();
    for value in values {
        let shared = share(value)?;
        let is_accessible = value.context().shares_memory_with(context);
        let moved =
            (!is_accessible).then(|| device.storage().copy_of(shared.span())).transpose()?;
        terms.push((shared, moved));
    }
    let terms =
        terms.iter().map(|(shared, moved)| moved.as_ref().map_or(shared.span(), Block::span));
    let mut total = device.storage().alloc(layout.elements() * wide.size())?;
    device.sum(&mut [Sum::of(dtype, terms, &mut total)])?;
    if dtype == wide {
        return Ok(total);
    }
    let mut rounded = device.storage().alloc(layout.bytes())?;
    device.cast(&mut [Cast {
        source: total.span(),
        from: wide,
        target: rounded.span_mut(),
        to: dtype,
    }])?;
    Ok(rounded)
}
