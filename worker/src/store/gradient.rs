//! From a key's values, on any context, to the bytes that are sent.

use std::sync::Arc;

use bytes::Bytes;
use gradmill_common::Result;
use gradmill_common::device::{Cast, Context, Sum};
use gradmill_common::ndarray::{NDArray, Shared};
use gradmill_common::storage::Block;

/// The sum of `values`, inside an operation that reads them. A single one on the host is lent
/// without a copy. With `on_device`, several are added on the first GPU that holds one.
pub(super) fn of(values: &[NDArray], on_device: bool) -> Result<Bytes> {
    let total = match values {
        [only] => return share(only)?.lend(Context::Pinned),
        _ => {
            let gpu = values.iter().map(NDArray::context).find(|context| !context.is_host());
            sum(values, gpu.filter(|_| on_device).unwrap_or_default())?
        }
    };
    let on_host = match total.context().is_host() {
        true => total,
        false => Context::Pinned.storage()?.copy_of(&total)?,
    };
    Arc::new(on_host).lend()
}

/// An error stays where it is: other gradients may share it, and must not pass for good.
pub(super) fn share(value: &NDArray) -> Result<Shared> {
    value.var().error().map_or_else(|| value.share(), Err)
}

fn sum(values: &[NDArray], context: Context) -> Result<Block> {
    let (device, layout) = (context.device()?, values[0].layout());
    let (dtype, wide) = (layout.dtype(), layout.dtype().wide());
    let mut terms = Vec::new();
    for value in values {
        let shared = share(value)?;
        let is_near = value.context().shares_memory_with(context);
        let moved = (!is_near).then(|| device.storage().copy_of(shared.span())).transpose()?;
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
