//! Packs the work on many slices into few launches, in the tables that `kernels.c` reads.

#![allow(unsafe_code)]

use crate::dtype::{DType, Element, Number, with_element};
use crate::gpu::driver::{Address, Command, Entry, GROUP_SIZE, Launch, Stream, TABLE_WORDS};
use crate::gpu::{Gpu, Region};
use crate::storage::Span;
use crate::{Result, invalid};

/// The number of bytes that a thread loads at a time.
const VECTOR_BYTES: usize = 16;

/// The number of words in [`SharedWords`].
const SHARED_WORDS: usize = 16;

/// The first words of a table, which all records of the launch have in common.
pub(super) type SharedWords = [u64; SHARED_WORDS];

/// The launches of one call. Records that may depend on each other must differ in `shared`.
pub(super) struct Launches<'a> {
    gpu: &'a Gpu,
    launches: Vec<Launch>,
    reads: Vec<Region<'a>>,
    writes: Vec<Region<'a>>,
    /// The addresses of the record that is being built.
    addresses: Vec<Address>,
}

impl<'a> Launches<'a> {
    pub(super) fn new(gpu: &'a Gpu) -> Self {
        Self {
            gpu,
            launches: Vec::new(),
            reads: Vec::new(),
            writes: Vec::new(),
            addresses: Vec::new(),
        }
    }

    /// Declares that the next record reads `length` elements in `span`, and returns their address.
    pub(super) fn read(&mut self, span: Span<'a>, length: usize, dtype: DType) -> Result<Address> {
        let region = self.check_operand(span, length, dtype)?;
        self.reads.push(region);
        Ok(region.address())
    }

    /// Declares that the next record writes, and perhaps reads, `length` elements in `span`.
    /// Returns their address.
    pub(super) fn write(&mut self, span: Span<'a>, length: usize, dtype: DType) -> Result<Address> {
        let region = self.check_operand(span, length, dtype)?;
        self.writes.push(region);
        Ok(region.address())
    }

    /// Checks that `span` is exactly `length` aligned elements on this device, and notes its
    /// address for the next record.
    fn check_operand(&mut self, span: Span<'a>, length: usize, dtype: DType) -> Result<Region<'a>> {
        match span {
            Span::Device(region)
                if region.context() == self.gpu.context()
                    && region.len() == length * dtype.size()
                    && region.address().is_multiple_of(dtype.size() as Address) =>
            {
                self.addresses.push(region.address());
                Ok(region)
            }
            _ => invalid!("a kernel expected {length} of {dtype} on {}", self.gpu.context()),
        }
    }

    /// Adds a record, whose work `width` groups can share. The record joins the latest launch with
    /// the same kernel and shared words if that has room, and otherwise starts a new launch.
    ///
    /// The record's first word must be its number of elements, and its addresses must come from
    /// `read` and `write`.
    pub(super) fn add(&mut self, entry: Entry, shared: &SharedWords, record: &[u64], width: usize) {
        let addresses = std::mem::take(&mut self.addresses);
        if record[0] == 0 {
            return;
        }
        let end = |launch: &Launch| SHARED_WORDS + (launch.widths.len() + 1) * record.len();
        let alike = |launch: &Launch| launch.entry == entry && launch.table.starts_with(shared);
        let open = self.launches.iter().rposition(alike);
        let open = open.filter(|&index| end(&self.launches[index]) <= TABLE_WORDS);
        let index = open.unwrap_or_else(|| {
            let mut table = [0; TABLE_WORDS];
            table[..SHARED_WORDS].copy_from_slice(shared);
            self.launches.push(Launch { entry, table, addresses: Vec::new(), widths: Vec::new() });
            self.launches.len() - 1
        });
        let launch = &mut self.launches[index];
        let end = end(launch);
        launch.table[end - record.len()..end].copy_from_slice(record);
        launch.addresses.extend(addresses);
        launch.widths.push(width);
    }

    /// Queues all the launches.
    pub(super) fn submit(self) -> Result<()> {
        if self.launches.is_empty() {
            return Ok(());
        }
        let commands = self.launches.iter().map(Command::Launch);
        // SAFETY: a kernel touches as many elements as its record says, at the record's addresses.
        // `check_operand` has checked that each of those is a region of that size on this device.
        unsafe { self.gpu.submit(Stream::Compute, &self.reads, &self.writes, commands).map(drop) }
    }
}

/// Returns the number of groups that covers `length` elements with one vector for each thread.
pub(super) fn width(length: usize, dtype: DType) -> usize {
    (length * dtype.size()).div_ceil(GROUP_SIZE as usize * VECTOR_BYTES)
}

/// Converts scalars to the wide type of `dtype`, and packs them like the fields of a C struct.
pub(super) fn pack<const WORDS: usize>(dtype: DType, scalars: &[f64]) -> [u64; WORDS] {
    let mut words = [0; WORDS];
    with_element!(dtype, E => {
        let slots = bytemuck::cast_slice_mut::<_, <E as Element>::Wide>(&mut words);
        for (slot, &scalar) in slots.iter_mut().zip(scalars) {
            *slot = Number::from_f64(scalar);
        }
    });
    words
}
