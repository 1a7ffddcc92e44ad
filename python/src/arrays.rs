//! Borrows the memory of Python's arrays, without a copy wherever that is safe.
//!
//! A plain NumPy array is read as it is, and `_arrays.py` turns everything else into one. An output
//! that cannot be written in place gets a stand-in array, which is copied back after the call.
//! Python code must leave a borrowed array alone until its call is over.

#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use gradmill::storage::{ALIGNMENT, Block, ForeignArrays, ForeignMemory};
use gradmill::{Context, DType, Key, Layout, NDArray};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyList;

use crate::arguments::Object;
use crate::calls::{InvalidError, exception};
use crate::numpy;

/// Contiguous, aligned host memory of a NumPy array.
struct View<'py> {
    owner: Object<'py>,
    addresses: Range<usize>,
    layout: Layout,
}

/// The arrays of one call, as `NDArray`s.
#[derive(Default)]
pub(crate) struct Operands {
    pub(crate) values: Vec<NDArray>,
    pub(crate) outs: Vec<NDArray>,
    pub(crate) write_backs: WriteBacks,
}

/// The arrays of a push or pull that has one array for each key. Unlike `Operands`, these bypass
/// the engine.
pub(crate) struct Borrowed {
    pub(crate) values: Option<ForeignArrays>,
    pub(crate) outs: Option<ForeignArrays>,
    pub(crate) write_backs: WriteBacks,
}

/// Functions that copy results from stand-in arrays to strided or CUDA outputs.
#[derive(Default)]
pub(crate) struct WriteBacks(Vec<Py<PyAny>>);

impl Operands {
    /// Borrows the arrays, but copies any value that an output could overwrite. The caller must
    /// leave the arrays alone until its call is over.
    pub(crate) fn borrow(
        keys: &[Key],
        values: &[Object<'_>],
        outs: &[Object<'_>],
    ) -> PyResult<Self> {
        let mut write_backs = WriteBacks::default();
        let values = for_each_key(keys, values, |value| View::of(value, None))?;
        let outs = for_each_key(keys, outs, |out| View::of(out, Some(&mut write_backs)))?;
        let is_overwritten = overwritten(&outs);
        let lend = |(position, value): (_, View<'_>)| {
            if is_overwritten(position, &value.addresses) { value.copy() } else { value.lend() }
        };
        let values = values.into_iter().enumerate().map(lend).collect::<PyResult<_>>()?;
        Ok(Self {
            values,
            outs: outs.into_iter().map(View::lend).collect::<PyResult<_>>()?,
            write_backs,
        })
    }
}

impl Borrowed {
    /// Borrows the arrays, which the caller must leave alone until its call is over. The values are
    /// copied instead if an output could overwrite one, or if there are no outputs: such a call
    /// goes on after it has returned, and may have to send its values again.
    pub(crate) fn new(
        py: Python<'_>,
        keys: &[Key],
        values: Option<&[Object<'_>]>,
        outs: Option<&[Object<'_>]>,
    ) -> PyResult<Self> {
        let mut write_backs = WriteBacks::default();
        let values = values
            .map(|values| for_each_key(keys, values, |value| View::of(value, None)))
            .transpose()?;
        let outs = outs
            .map(|outs| for_each_key(keys, outs, |out| View::of(out, Some(&mut write_backs))))
            .transpose()?;
        let may_lend = |values: &[View<'_>]| {
            let Some(outs) = &outs else { return false };
            let is_overwritten = overwritten(outs);
            !values
                .iter()
                .enumerate()
                .any(|(position, value)| is_overwritten(position, &value.addresses))
        };
        let values = match values {
            Some(values) if may_lend(&values) => Some(lend_all(py, values)?),
            Some(values) => Some(copy_all(py, values)?),
            None => None,
        };
        Ok(Self { values, outs: outs.map(|outs| lend_all(py, outs)).transpose()?, write_backs })
    }
}

/// Borrows plain NumPy arrays whatever their type. Each array is taken as a tensor with the next of
/// `layouts`, and must have that size. Once `layouts` has run out, arrays keep their own layout.
/// The caller must leave the arrays alone until its call is over.
pub(crate) fn untyped<'a>(
    py: Python<'_>,
    arrays: &[Object<'_>],
    are_outputs: bool,
    mut layouts: impl Iterator<Item = &'a Layout>,
) -> PyResult<ForeignArrays> {
    let view = |array| {
        let view = View::of_plain(array, are_outputs)?;
        match (view, layouts.next()) {
            (Some(view), None) => Ok(view),
            (Some(view), Some(layout))
                if view.addresses.len() == layout.bytes()
                    && view.addresses.start.is_multiple_of(layout.dtype().size()) =>
            {
                Ok(View { layout: layout.clone(), ..view })
            }
            _ => Err(InvalidError::new_err("an array's memory does not suit its key")),
        }
    };
    lend_all(py, arrays.iter().map(view).collect::<PyResult<_>>()?)
}

/// Borrows the bytes of a plain, contiguous NumPy array. The caller must leave the array alone
/// until its call is over.
pub(crate) fn raw_bytes(array: &Object<'_>, is_output: bool) -> PyResult<ForeignMemory> {
    let addresses = match numpy::bytes(array, is_output)? {
        None => numpy::describe(array, is_output)?.map(|(addresses, _)| addresses),
        bytes => bytes,
    };
    let addresses = addresses.ok_or_else(|| InvalidError::new_err("expected a plain array"))?;
    Ok(memory_of(array, addresses))
}

/// Like `raw_bytes`, but for a matrix of f32 that is only read and whose rows may lie apart. Also
/// returns the number of elements from one row to the next.
pub(crate) fn strided_matrix(array: &Object<'_>) -> PyResult<(ForeignMemory, usize)> {
    let (addresses, stride) =
        numpy::matrix(array)?.ok_or_else(|| InvalidError::new_err("expected a matrix of f32"))?;
    Ok((memory_of(array, addresses), stride))
}

fn memory_of(array: &Object<'_>, addresses: Range<usize>) -> ForeignMemory {
    let start = NonNull::new(std::ptr::with_exposed_provenance_mut(addresses.start))
        .unwrap_or(NonNull::dangling());
    // SAFETY: as in `View::into_array`. Bytes need no alignment.
    unsafe {
        ForeignMemory::new(
            NonNull::slice_from_raw_parts(start, addresses.len()),
            array.clone().unbind(),
        )
    }
}

fn lend_all(py: Python<'_>, views: Vec<View<'_>>) -> PyResult<ForeignArrays> {
    // One list owns all the arrays, because a thread without the GIL takes a lock for each object
    // that it drops.
    let owner = PyList::new(py, views.iter().map(|view| &view.owner))?.unbind();
    let arrays = views.into_iter().map(|view| (view.bytes(), view.layout)).collect();
    // SAFETY: as in `View::into_array`, for each of them.
    Ok(unsafe { ForeignArrays::new(arrays, owner) })
}

/// Copies the arrays into one new block, each at an aligned offset.
fn copy_all(py: Python<'_>, views: Vec<View<'_>>) -> PyResult<ForeignArrays> {
    let sources = lend_all(py, views)?;
    let room = |layout: &Layout| layout.bytes().next_multiple_of(ALIGNMENT);
    let block =
        Context::Cpu.storage().and_then(|storage| storage.alloc(sources.layouts().map(room).sum()));
    let mut block = Arc::new(block.map_err(exception)?);
    let mut rest =
        Arc::get_mut(&mut block).map_or(Ok(&mut [][..]), Block::bytes_mut).map_err(exception)?;
    let copy = |(index, layout): (usize, &Layout)| {
        let target = &mut rest.split_off_mut(..room(layout)).unwrap_or_default()[..layout.bytes()];
        target.copy_from_slice(sources.bytes(index));
        (NonNull::from(target), layout.clone())
    };
    let arrays = sources.layouts().enumerate().map(copy).collect();
    // SAFETY: each array lies at an aligned place in the block, which nobody else has and which
    // does not move.
    Ok(unsafe { ForeignArrays::new(arrays, block) })
}

/// Copies the values, for a call that goes on after it has returned to Python.
pub(crate) fn copies(keys: &[Key], values: &[Object<'_>]) -> PyResult<Vec<NDArray>> {
    for_each_key(keys, values, |value| View::of(value, None)?.copy())
}

/// Converts each array of a call. If one is refused, the error names its key.
fn for_each_key<'py, T>(
    keys: &[Key],
    arrays: &[Object<'py>],
    mut convert: impl FnMut(&Object<'py>) -> PyResult<T>,
) -> PyResult<Vec<T>> {
    let mut keys = keys.iter().cycle();
    let mut convert = |array: &Object<'py>| match (convert(array), keys.next()) {
        (Err(error), Some(key)) if error.is_instance_of::<InvalidError>(array.py()) => {
            let named = InvalidError::new_err(format!("key {key}: {}", error.value(array.py())));
            named.set_cause(array.py(), error.cause(array.py()));
            Err(named)
        }
        (result, _) => result,
    };
    let mut converted = Vec::with_capacity(arrays.len());
    for array in arrays {
        converted.push(convert(array)?);
    }
    Ok(converted)
}

impl WriteBacks {
    pub(crate) fn run(&self, py: Python<'_>) -> PyResult<()> {
        self.0.iter().try_for_each(|write_back| write_back.call0(py).map(drop))
    }
}

/// Returns a test of whether an output could be written over a value that is still being sent. The
/// test takes the value's position in the call and its addresses. A value may be its own output, as
/// each slice is written only after the servers have it.
fn overwritten(outs: &[View<'_>]) -> impl Fn(usize, &Range<usize>) -> bool + use<> {
    let mut sorted = Vec::from_iter(outs.iter().map(|out| out.addresses.clone()).enumerate());
    sorted.sort_unstable_by_key(|(_, out)| out.start);
    let farthest = |end: &mut usize, (_, out): &(_, Range<usize>)| {
        *end = out.end.max(*end);
        Some(*end)
    };
    // `reach[i]` is the furthest end among `sorted[..=i]`, which bounds the search for overlaps.
    let reach = Vec::from_iter(sorted.iter().scan(0, farthest));
    move |position, value| {
        let before = sorted.partition_point(|(_, out)| out.start < value.end);
        let near = (0..before).rev().take_while(|&index| reach[index] > value.start);
        near.map(|index| &sorted[index]).any(|(its_position, out)| {
            out.end > value.start && (*its_position, out) != (position, value)
        })
    }
}

impl<'py> View<'py> {
    /// Views any array that `_arrays.py` accepts. With `write_backs` the array is an output, and if
    /// it needs a stand-in, the function that copies that back is added there.
    fn of(array: &Object<'py>, write_backs: Option<&mut WriteBacks>) -> PyResult<Self> {
        static ADAPT: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let py = array.py();
        let is_output = write_backs.is_some();
        if let Some(view) = Self::of_plain(array, is_output)? {
            return Ok(view);
        }

        let adapted = ADAPT.import(py, "gradmill._arrays", "adapt")?.call1((array, is_output))?;
        let (flat, shape, is_bf16, write_back): (Object<'py>, Vec<usize>, bool, Option<_>) =
            adapted.extract()?;
        if let (Some(write_backs), Some(write_back)) = (write_backs, write_back) {
            write_backs.0.push(write_back);
        }
        let unfit = || InvalidError::new_err("the array's memory cannot be used");
        let view = Self::of_plain(&flat, is_output)?.ok_or_else(unfit)?;
        let dtype = if is_bf16 { DType::Bf16 } else { view.layout.dtype() };
        Ok(Self { layout: Layout::new(&shape, dtype).map_err(exception)?, ..view })
    }

    /// Views a plain NumPy array, or returns `None` if its memory cannot be used as it is.
    fn of_plain(array: &Object<'py>, is_output: bool) -> PyResult<Option<Self>> {
        Ok(numpy::describe(array, is_output)?.map(|(addresses, layout)| Self {
            owner: array.clone(),
            addresses,
            layout,
        }))
    }

    fn bytes(&self) -> NonNull<[u8]> {
        let start = NonNull::new(std::ptr::with_exposed_provenance_mut(self.addresses.start));
        start.map_or(NonNull::from(&[][..]), |start| {
            NonNull::slice_from_raw_parts(start, self.addresses.len())
        })
    }

    fn lend(self) -> PyResult<NDArray> {
        self.into_array(Ok)
    }

    fn copy(self) -> PyResult<NDArray> {
        self.into_array(|borrowed| Context::Cpu.storage()?.copy_of(&borrowed))
    }

    /// Makes an `NDArray`. `keep` is given the borrowed block, and returns either that or a copy.
    fn into_array(self, keep: impl FnOnce(Block) -> gradmill::Result<Block>) -> PyResult<NDArray> {
        let bytes = self.bytes();
        let Self { owner, layout, .. } = self;
        let storage = Context::Cpu.storage().map_err(exception)?;
        let block = if bytes.is_empty() {
            storage.alloc(0)
        } else {
            // SAFETY: NumPy has described this memory, and we hold its array. `of_plain` has
            // checked its alignment, and that an output is writable. Only outputs are written, and
            // `overwritten` keeps them off values in use. The exception is a value that is its own
            // output: each of its slices is written alone, once the servers have it. The rest is a
            // documented rule, as for any borrower of an array: until the call is over, Python code
            // neither touches the memory nor moves it, as a tensor's `resize_` or `share_memory_`
            // would.
            keep(storage.adopt(unsafe { ForeignMemory::new(bytes, owner.unbind()) }))
        };
        block.and_then(|block| NDArray::from_block(Arc::new(block), layout)).map_err(exception)
    }
}
