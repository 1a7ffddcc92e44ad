//! Finds a NumPy array's elements by reading the fields of its C object.
//!
//! The buffer protocol would give the same information, but it allocates, and a call may have
//! thousands of arrays.

#![allow(unsafe_code)]

use std::ffi::{c_char, c_int};
use std::ops::Range;

use gradmill::{DType, Layout};
use pyo3::ffi::PyObject;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyType;

/// The start of `PyArrayObject_fields`. NumPy's C API fixes this layout, which is the same in 1.x
/// and 2.x.
#[repr(C)]
struct ArrayFields {
    head: PyObject,
    data: *mut c_char,
    dimensions: c_int,
    shape: *const usize,
    strides: *const isize,
    base: *mut PyObject,
    descriptor: *const DescriptorFields,
    flags: c_int,
}

/// The start of `PyArray_Descr`, which is fixed in the same way.
#[repr(C)]
struct DescriptorFields {
    head: PyObject,
    scalar_type: *mut PyObject,
    kind: u8,
    code: u8,
    byte_order: u8,
}

const C_CONTIGUOUS: c_int = 0x1;
const WRITEABLE: c_int = 0x400;

/// Returns the ids in a contiguous NumPy array of int64 or uint64, or `None` for any other object.
/// A signed id is reinterpreted as unsigned.
pub(crate) fn ids(array: &Bound<'_, PyAny>) -> PyResult<Option<Vec<u64>>> {
    let Some((fields, descriptor, shape)) = fields(array)? else { return Ok(None) };
    if descriptor.byte_order == b'>' || !b"lqLQ".contains(&descriptor.code) {
        return Ok(None);
    }
    // SAFETY: a contiguous array of these types has `shape.product()` elements of 8 bytes from
    // `data` on, `index` is below that, and we hold the GIL.
    let read = |index| unsafe { fields.data.cast::<u64>().add(index).read_unaligned() };
    Ok((fields.flags & C_CONTIGUOUS != 0).then(|| (0..shape.iter().product()).map(read).collect()))
}

/// Returns the addresses and layout of a plain NumPy array that is contiguous, aligned and of a
/// supported type. With `is_output`, the array must be writable too.
pub(crate) fn describe(
    array: &Bound<'_, PyAny>,
    is_output: bool,
) -> PyResult<Option<(Range<usize>, Layout)>> {
    let Some((fields, descriptor, shape)) = fields(array)? else { return Ok(None) };
    let dtype = match (descriptor.byte_order, descriptor.kind, descriptor.code) {
        (b'>', ..) => return Ok(None),
        (_, b'f', b'f') => DType::F32,
        (_, b'f', b'd') => DType::F64,
        (_, b'f', b'e') => DType::F16,
        (_, b'i', b'i') => DType::I32,
        (_, b'i', b'l' | b'q') => DType::I64,
        _ => return Ok(None),
    };
    let start = fields.data.expose_provenance();
    let needed = C_CONTIGUOUS | if is_output { WRITEABLE } else { 0 };
    let fits = fields.flags & needed == needed && start.is_multiple_of(dtype.size());
    let layout = Layout::new(shape, dtype).ok().filter(|_| fits);
    Ok(layout.map(|layout| (start..start + layout.bytes(), layout)))
}

/// Returns the addresses of a plain, contiguous NumPy array of uint8. With `is_output`, the array
/// must be writable too.
pub(crate) fn bytes(array: &Bound<'_, PyAny>, is_output: bool) -> PyResult<Option<Range<usize>>> {
    let Some((fields, descriptor, shape)) = fields(array)? else { return Ok(None) };
    let start = fields.data.expose_provenance();
    let needed = C_CONTIGUOUS | if is_output { WRITEABLE } else { 0 };
    let fits = descriptor.code == b'B' && fields.flags & needed == needed;
    Ok(fits.then(|| start..start + shape.iter().product::<usize>()))
}

/// For a matrix of f32 whose rows are contiguous, returns the addresses from its first to its last
/// element, and the number of elements from one row to the next.
pub(crate) fn matrix(array: &Bound<'_, PyAny>) -> PyResult<Option<(Range<usize>, usize)>> {
    const SIZE: usize = size_of::<f32>();
    let Some((fields, descriptor, &[rows, columns])) = fields(array)? else { return Ok(None) };
    // SAFETY: an array has a stride for each of its dimensions.
    let [between_rows, between_columns] = unsafe { *fields.strides.cast::<[isize; 2]>() };
    let start = fields.data.expose_provenance();
    let is_empty = rows == 0 || columns == 0;
    let fits = descriptor.code == b'f'
        && between_rows >= 0
        && between_rows % SIZE as isize == 0
        && (between_columns == SIZE as isize || columns == 1 || is_empty);
    let stride = between_rows as usize / SIZE;
    let elements = || if is_empty { 0 } else { (rows - 1) * stride + columns };
    Ok(fits.then(|| (start..start + elements() * SIZE, stride)))
}

/// Returns the fields, descriptor and shape of an `ndarray`, or `None` for any other object,
/// including an instance of a subclass. No Python code may run while they are in use.
fn fields<'a>(
    array: &'a Bound<'_, PyAny>,
) -> PyResult<Option<(&'a ArrayFields, &'a DescriptorFields, &'a [usize])>> {
    static NDARRAY: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    if array.get_type_ptr() != NDARRAY.import(array.py(), "numpy", "ndarray")?.as_type_ptr() {
        return Ok(None);
    }
    // SAFETY: the object is an `ndarray`, which starts with these fields and always has a
    // descriptor and a size for each dimension. We hold the object and the GIL, and the callers in
    // this file run no Python code.
    Ok(Some(unsafe {
        let fields = &*array.as_ptr().cast::<ArrayFields>();
        let shape = match fields.dimensions {
            0 => &[],
            count => std::slice::from_raw_parts(fields.shape, count as usize),
        };
        (fields, &*fields.descriptor, shape)
    }))
}
