//! Python's arrays as ours, without a copy.
//!
//! A plain NumPy array is read here. `_arrays.py` turns everything else into one.

#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use gradmill::storage::{Block, ForeignMemory};
use gradmill::{Context, DType, Key, Layout, NDArray};
use pyo3::buffer::PyUntypedBuffer;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyType;

use crate::arguments::Object;
use crate::calls::{InvalidError, exception};

/// Contiguous, aligned host memory of a NumPy array.
struct View {
    owner: Py<PyAny>,
    addresses: Range<usize>,
    layout: Layout,
}

/// The arrays of one call.
#[derive(Default)]
pub(crate) struct Operands {
    pub(crate) values: Vec<NDArray>,
    pub(crate) outs: Vec<NDArray>,
    pub(crate) write_backs: WriteBacks,
}

/// Functions that copy results from stand-in arrays to strided or CUDA outputs.
#[derive(Default)]
pub(crate) struct WriteBacks(Vec<Py<PyAny>>);

impl Operands {
    /// The caller must leave the arrays alone until its call is over.
    pub(crate) fn borrow(
        keys: &[Key],
        values: &[Object<'_>],
        outs: &[Object<'_>],
    ) -> PyResult<Self> {
        let mut write_backs = WriteBacks::default();
        let values = for_each_key(keys, values, |value| View::of(value, None))?;
        let outs = for_each_key(keys, outs, |out| View::of(out, Some(&mut write_backs)))?;
        let is_overwritten = overwritten(&outs);
        let lend = |(position, value): (_, View)| match is_overwritten(position, &value.addresses) {
            true => value.copy(),
            false => value.lend(),
        };
        let values = values.into_iter().enumerate().map(lend).collect::<PyResult<_>>()?;
        Ok(Self {
            values,
            outs: outs.into_iter().map(View::lend).collect::<PyResult<_>>()?,
            write_backs,
        })
    }
}

/// Copies of the values, for a call that outlasts its caller's wait.
pub(crate) fn copies(keys: &[Key], values: &[Object<'_>]) -> PyResult<Vec<NDArray>> {
    for_each_key(keys, values, |value| View::of(value, None)?.copy())
}

/// Converts the arrays of a call, and names the key of one that is refused.
fn for_each_key<T>(
    keys: &[Key],
    arrays: &[Object<'_>],
    mut convert: impl FnMut(&Object<'_>) -> PyResult<T>,
) -> PyResult<Vec<T>> {
    let mut keys = keys.iter().cycle();
    let convert = |array: &Object<'_>| match (convert(array), keys.next()) {
        (Err(error), Some(key)) if error.is_instance_of::<InvalidError>(array.py()) => {
            let named = InvalidError::new_err(format!("key {key}: {}", error.value(array.py())));
            named.set_cause(array.py(), error.cause(array.py()));
            Err(named)
        }
        (result, _) => result,
    };
    arrays.iter().map(convert).collect()
}

impl WriteBacks {
    pub(crate) fn run(&self, py: Python<'_>) -> PyResult<()> {
        self.0.iter().try_for_each(|write_back| write_back.call0(py).map(drop))
    }
}

/// Tells whether an output could be written over a value that is still being sent. A value may be
/// its own output, as each slice is written only after the servers have it.
fn overwritten(outs: &[View]) -> impl Fn(usize, &Range<usize>) -> bool + use<> {
    let mut sorted = Vec::from_iter(outs.iter().map(|out| out.addresses.clone()).enumerate());
    sorted.sort_unstable_by_key(|(_, out)| out.start);
    let farthest = |end: &mut usize, (_, out): &(_, Range<usize>)| {
        *end = out.end.max(*end);
        Some(*end)
    };
    let reach = Vec::from_iter(sorted.iter().scan(0, farthest));
    move |position, value| {
        let before = sorted.partition_point(|(_, out)| out.start < value.end);
        let near = (0..before).rev().take_while(|&index| reach[index] > value.start);
        near.map(|index| &sorted[index]).any(|(its_position, out)| {
            out.end > value.start && (*its_position, out) != (position, value)
        })
    }
}

impl View {
    /// With `write_backs`, the array is an output.
    fn of(array: &Object<'_>, write_backs: Option<&mut WriteBacks>) -> PyResult<Self> {
        static NDARRAY: PyOnceLock<Py<PyType>> = PyOnceLock::new();
        static ADAPT: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let (py, is_output) = (array.py(), write_backs.is_some());
        if array.get_type().is(NDARRAY.import(py, "numpy", "ndarray")?)
            && let Some(view) = Self::of_plain(array, is_output)
        {
            return Ok(view);
        }

        let adapted = ADAPT.import(py, "gradmill._arrays", "adapt")?.call1((array, is_output))?;
        let (flat, shape, is_bf16, write_back): (Object<'_>, Vec<usize>, bool, Option<_>) =
            adapted.extract()?;
        write_backs.into_iter().zip(write_back).for_each(|(all, one)| all.0.push(one));
        let unfit = || InvalidError::new_err("the array's memory cannot be used");
        let view = Self::of_plain(&flat, is_output).ok_or_else(unfit)?;
        let dtype = if is_bf16 { DType::Bf16 } else { view.layout.dtype() };
        Ok(Self { layout: Layout::new(&shape, dtype).map_err(exception)?, ..view })
    }

    fn of_plain(array: &Object<'_>, is_output: bool) -> Option<Self> {
        let buffer = PyUntypedBuffer::get(array).ok()?;
        let dtype = match (buffer.format().to_bytes(), buffer.item_size()) {
            (b"f", 4) => DType::F32,
            (b"d", 8) => DType::F64,
            (b"e", 2) => DType::F16,
            (b"i" | b"l", 4) => DType::I32,
            (b"l" | b"q", 8) => DType::I64,
            _ => return None,
        };
        let start = buffer.buf_ptr().expose_provenance();
        let fits = buffer.is_c_contiguous()
            && start.is_multiple_of(dtype.size())
            && !(is_output && buffer.readonly());
        let (addresses, layout) =
            (start..start + buffer.len_bytes(), Layout::new(buffer.shape(), dtype).ok()?);
        buffer.release(array.py());
        fits.then(|| Self { owner: array.clone().unbind(), addresses, layout })
    }

    fn lend(self) -> PyResult<NDArray> {
        self.into_array(Ok)
    }

    fn copy(self) -> PyResult<NDArray> {
        self.into_array(|borrowed| Context::Cpu.storage()?.copy_of(&borrowed))
    }

    fn into_array(self, keep: impl FnOnce(Block) -> gradmill::Result<Block>) -> PyResult<NDArray> {
        let Self { owner, addresses, layout } = self;
        let storage = Context::Cpu.storage().map_err(exception)?;
        let block = match NonNull::new(std::ptr::with_exposed_provenance_mut(addresses.start)) {
            Some(start) if !addresses.is_empty() => {
                let bytes = NonNull::slice_from_raw_parts(start, addresses.len());
                // SAFETY: NumPy has described this memory, and we hold its array. `of_plain` has
                // checked its alignment, and that an output is writable. Only outputs are written,
                // and `overwritten` keeps them off values in use, but for a value that is its own output:
                // each of its slices is written alone, once the servers have it. The rest is a documented rule, as
                // for any borrower of an array: until the call is over, Python code neither touches
                // the memory nor moves it, as a tensor's `resize_` or `share_memory_` would.
                keep(storage.adopt(unsafe { ForeignMemory::new(bytes, owner) }))
            }
            _ => storage.alloc(0),
        };
        block.and_then(|block| NDArray::from_block(Arc::new(block), layout)).map_err(exception)
    }
}
