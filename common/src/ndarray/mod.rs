//! Tensors whose operations run on the engine.

mod arithmetic;
mod chunk;
mod random;
#[cfg(test)]
mod tests;

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, Range};
use std::sync::Arc;

use bytes::Bytes;

pub use self::arithmetic::Operand;
use self::chunk::Chunk;
pub use self::chunk::{Exclusive, Shared};
use crate::device::Context;
use crate::dtype::{DType, Element, Layout};
use crate::engine::{Engine, Op, Var};
use crate::storage::Block;
use crate::{Error, Result, invalid};

/// A dense, row-major tensor.
///
/// An `NDArray` is a handle: clones, [`reshape`](Self::reshape)s and [`slice`](Self::slice)s share
/// their elements, and [`copy`](Self::copy) makes new ones. Operations are queued on the engine
/// and return at once; reading waits for them, and raises their error.
///
/// An array lives on a [`Context`], where its operations run and their results stay. On a GPU, a
/// call waits if the device is 64 operations behind, or while OpenCL builds its kernel.
#[derive(Clone)]
pub struct NDArray {
    chunk: Arc<Chunk>,
    /// Where this view starts in the chunk, in bytes.
    offset: usize,
    layout: Layout,
}

impl NDArray {
    /// An array that takes no memory until it is written. Reading it before that is an error.
    pub fn empty_on(context: Context, shape: &[usize], dtype: DType) -> Result<Self> {
        let layout = Layout::new(shape, dtype)?;
        Ok(Self { chunk: Chunk::new(context.device()?, layout.bytes()), offset: 0, layout })
    }

    /// Like [`empty_on`](Self::empty_on), on the CPU.
    pub fn empty(shape: &[usize], dtype: DType) -> Result<Self> {
        Self::empty_on(Context::Cpu, shape, dtype)
    }

    /// An array of zeros on the CPU.
    pub fn zeros(shape: &[usize], dtype: DType) -> Result<Self> {
        let layout = Layout::new(shape, dtype)?;
        Self::from_block(Arc::new(Context::Cpu.storage()?.zeroed(layout.bytes())?), layout)
    }

    /// An array on the CPU that holds a copy of `values`.
    pub fn from_slice<E: Element>(values: &[E], shape: &[usize]) -> Result<Self> {
        let block = Context::Cpu.storage()?.copy_of(bytemuck::cast_slice(values))?;
        Self::from_block(Arc::new(block), Layout::new(shape, E::DTYPE)?)
    }

    /// An array over an existing block. Other holders of the block never see the array's changes.
    #[doc(hidden)]
    pub fn from_block(block: Arc<Block>, layout: Layout) -> Result<Self> {
        if block.size() != layout.bytes() {
            let given = block.size() / layout.dtype().size();
            invalid!("{layout} has {} elements, but {given} were given", layout.elements());
        }
        let chunk = Chunk::new(block.context().device()?, layout.bytes());
        chunk.initialize(block);
        Ok(Self { chunk, offset: 0, layout })
    }

    /// The array's shape and element type.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// The size of each dimension.
    pub fn shape(&self) -> &[usize] {
        self.layout.shape()
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.layout.dtype()
    }

    /// The context that holds the array's memory.
    pub fn context(&self) -> Context {
        self.chunk.device.context()
    }

    /// The engine variable that the array shares with its views.
    pub fn var(&self) -> &Var {
        &self.chunk.var
    }

    /// A view with another shape of the same size.
    pub fn reshape(&self, shape: &[usize]) -> Result<Self> {
        let layout = Layout::new(shape, self.dtype())?;
        if layout.elements() != self.layout.elements() {
            invalid!("cannot reshape {:?} to {shape:?}, which has another size", self.shape());
        }
        Ok(Self { chunk: self.chunk.clone(), offset: self.offset, layout })
    }

    /// A view of some rows: a range of the first dimension.
    pub fn slice(&self, rows: Range<usize>) -> Result<Self> {
        let mut shape = self.shape().to_vec();
        match shape.first_mut() {
            Some(length) if rows.start <= rows.end && rows.end <= *length => *length = rows.len(),
            _ => invalid!("cannot take rows {rows:?} of shape {shape:?}"),
        }
        let row_bytes = shape[1..].iter().product::<usize>() * self.dtype().size();
        let layout = Layout::new(&shape, self.dtype())?;
        Ok(Self { chunk: self.chunk.clone(), offset: self.offset + rows.start * row_bytes, layout })
    }

    /// Waits for the writes queued so far, and raises their error.
    pub fn wait(&self) -> Result<()> {
        let shared =
            self.with_access(Op::new("wait").reads([self.var()]), || Ok(self.share().ok()))?;
        shared.map_or(Ok(()), |shared| shared.span().wait())
    }

    /// Waits for the writes queued so far, and returns the elements. They are copied only if they
    /// are on a GPU. Later writes neither wait for the snapshot nor change it.
    pub fn read<E: Element>(&self) -> Result<Snapshot<E>> {
        self.expect_dtype(E::DTYPE)?;
        Ok(Snapshot { bytes: self.snapshot()?.lend(Context::Cpu)?, element: PhantomData })
    }

    /// Waits for the writes queued so far, and copies the elements out.
    pub fn to_vec<E: Element>(&self) -> Result<Vec<E>> {
        Ok(self.read()?.to_vec())
    }

    /// Waits for everything queued so far, and lets `change` work on the elements in place.
    /// `change` must not use this array or a view of it, because it would wait for itself.
    ///
    /// The elements of an array on a GPU are copied to the host and back.
    pub fn write<E: Element, T>(&self, change: impl FnOnce(&mut [E]) -> T) -> Result<T> {
        self.expect_dtype(E::DTYPE)?;
        self.declare_written();
        self.with_access(Op::new("write").writes([self.var()]), || {
            let mut exclusive = self.chunk.take(true)?;
            let elements = exclusive.span_mut().slice(self.byte_range());
            elements.edit_on_host(|bytes| change(bytemuck::cast_slice_mut(bytes)))
        })
    }

    /// Runs `access` on this thread, as the body of `op`.
    fn with_access<T>(&self, op: Op, access: impl FnOnce() -> Result<T>) -> Result<T> {
        let completion = Engine::global().acquire(op)?;
        let output = access();
        completion.finish(Ok(()));
        output
    }

    fn expect_dtype(&self, dtype: DType) -> Result<()> {
        if dtype != self.dtype() {
            invalid!("the array holds {}, not {dtype}; cast it first", self.dtype());
        }
        Ok(())
    }
}

/// For code that pushes its own engine operations on arrays.
#[doc(hidden)]
impl NDArray {
    /// Call before pushing an operation that reads the array.
    pub fn check_readable(&self) -> Result<()> {
        if self.chunk.will_be_initialized() { Ok(()) } else { Err(Error::Uninitialized) }
    }

    /// Call before pushing an operation that writes the array.
    pub fn declare_written(&self) {
        self.chunk.declare_written();
    }

    /// Waits for the writes queued so far, and shares the elements on their own context.
    pub fn snapshot(&self) -> Result<Shared> {
        self.with_access(Op::new("read").reads([self.var()]), || self.share())
    }

    /// Shares the elements. Call this inside an operation that reads the array.
    pub fn share(&self) -> Result<Shared> {
        Ok(Shared { block: self.chunk.share()?, range: self.byte_range() })
    }

    /// Takes the block of the array and its views for writing. Call this inside an operation that
    /// replaces all of the array's elements.
    pub fn overwrite(&self) -> Result<Exclusive> {
        self.chunk.take(self.layout.bytes() < self.chunk.bytes)
    }

    /// Where the array lies in its block.
    pub fn byte_range(&self) -> Range<usize> {
        self.offset..self.offset + self.layout.bytes()
    }
}

impl fmt::Debug for NDArray {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "NDArray({} on {})", self.layout, self.context())
    }
}

/// The elements of an array as they were at one moment.
#[derive(Debug)]
pub struct Snapshot<E> {
    bytes: Bytes,
    element: PhantomData<E>,
}

impl<E: Element> Deref for Snapshot<E> {
    type Target = [E];

    fn deref(&self) -> &[E] {
        // An empty `Bytes` may not be aligned, which would make the cast panic.
        if self.bytes.is_empty() { &[] } else { bytemuck::cast_slice(&self.bytes) }
    }
}
