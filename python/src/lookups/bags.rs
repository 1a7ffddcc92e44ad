//! Pools rows of f32 into bags, and adds the gradients of bags to those of their rows.

use gradmill::storage::hints::{LOOKAHEAD, prefetch};
use gradmill_common::device::with_widest_vectors;

const F32_BYTES: usize = size_of::<f32>();

/// How many ids ahead rows are prefetched. They are prefetched a bag at a time, so this must be
/// more than the length of a typical bag.
const ROWS_AHEAD: usize = 64;

/// Where the row of an id is. For the padding id, `bucket` is one past the last bucket.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub(super) bucket: u32,
    pub(super) row: u32,
}

/// Which ids are in each bag.
#[derive(Clone, Copy)]
pub(super) enum Bounds<'a> {
    /// There are `count` bags of `size` ids each.
    Equal { count: usize, size: usize },
    /// Where each bag starts, followed by where the last one ends.
    Offsets(&'a [usize]),
}

/// The bags of one lookup.
pub(super) struct Bags<'a> {
    pub(super) places: &'a [Place],
    pub(super) bounds: Bounds<'a>,
    pub(super) dim: usize,
    pub(super) is_mean: bool,
}

/// These methods return `None` if an array is too short.
impl Bags<'_> {
    /// Sets each row of `pooled` to the sum or mean of its bag. `buckets` holds the rows of each
    /// bucket.
    pub(super) fn pool(&self, buckets: &[&[u8]], pooled: &mut [f32]) -> Option<()> {
        self.run(buckets.len(), Pool { buckets, pooled, dim: self.dim })
    }

    /// The backward pass of `pool`: adds the gradient of each bag to the gradients of its rows. In
    /// `pooled`, the bags' gradients are `stride` elements apart.
    pub(super) fn unpool(
        &self,
        pooled: &[f32],
        stride: usize,
        buckets: &mut [&mut [u8]],
    ) -> Option<()> {
        self.run(buckets.len(), Unpool { pooled, stride, buckets, dim: self.dim })
    }

    fn run(&self, num_buckets: usize, mut kernel: impl Kernel) -> Option<()> {
        let count = match self.bounds {
            Bounds::Equal { count, .. } => count,
            Bounds::Offsets(offsets) => offsets.len().checked_sub(1)?,
        };
        with_widest_vectors(
            #[inline(always)]
            || {
                for number in 0..count {
                    let (start, end) = match self.bounds {
                        Bounds::Equal { size, .. } => (number * size, (number + 1) * size),
                        Bounds::Offsets(offsets) => (offsets[number], offsets[number + 1]),
                    };
                    let places = self.places.get(start..end)?;
                    kernel.prefetch_bag(number + LOOKAHEAD);
                    let ahead = self.places.get(start + ROWS_AHEAD..end + ROWS_AHEAD);
                    for &place in ahead.unwrap_or_default() {
                        kernel.prefetch_row(place);
                    }
                    let factor = if self.is_mean {
                        let is_row = |place: &&Place| (place.bucket as usize) < num_buckets;
                        (places.iter().filter(is_row).count().max(1) as f32).recip()
                    } else {
                        1.0
                    };
                    run_on_columns(&mut kernel, &Bag { number, places, factor }, self.dim)?;
                }
                Some(())
            },
        )
    }
}

struct Bag<'a> {
    number: usize,
    places: &'a [Place],
    /// The factor for the bag's rows: 1 for a sum, and the reciprocal of their number for a mean.
    factor: f32,
}

/// An operation on bags. It works on a fixed number of columns at a time, so that they stay in
/// registers.
trait Kernel {
    /// Prefetches the memory that the kernel will need for a row.
    fn prefetch_row(&self, place: Place);
    /// Prefetches the memory that the kernel will need for a bag.
    fn prefetch_bag(&self, _number: usize) {}

    fn run<const COLUMNS: usize>(&mut self, bag: &Bag<'_>, first_column: usize) -> Option<()>;
}

#[inline(always)]
fn run_on_columns(kernel: &mut impl Kernel, bag: &Bag<'_>, dim: usize) -> Option<()> {
    let mut column = 0;
    while column < dim {
        column += match dim - column {
            32.. => kernel.run::<32>(bag, column).map(|()| 32)?,
            8.. => kernel.run::<8>(bag, column).map(|()| 8)?,
            _ => kernel.run::<1>(bag, column).map(|()| 1)?,
        };
    }
    Some(())
}

struct Pool<'a> {
    buckets: &'a [&'a [u8]],
    pooled: &'a mut [f32],
    dim: usize,
}

impl Kernel for Pool<'_> {
    #[inline(always)]
    fn prefetch_row(&self, place: Place) {
        prefetch(place.columns(self.buckets, self.dim, 0, self.dim).unwrap_or_default());
    }

    #[inline(always)]
    fn run<const COLUMNS: usize>(&mut self, bag: &Bag<'_>, first_column: usize) -> Option<()> {
        let mut total = [0.0; COLUMNS];
        for place in bag.places {
            if let Some(values) = place.columns(self.buckets, self.dim, first_column, COLUMNS) {
                let values = values.as_chunks().0;
                for column in 0..COLUMNS {
                    total[column] += f32::from_le_bytes(values[column]);
                }
            }
        }
        let target = self.pooled.get_mut(bag.number * self.dim + first_column..)?;
        for (target, total) in target.first_chunk_mut::<COLUMNS>()?.iter_mut().zip(total) {
            *target = total * bag.factor;
        }
        Some(())
    }
}

struct Unpool<'a, 'b> {
    pooled: &'a [f32],
    stride: usize,
    buckets: &'a mut [&'b mut [u8]],
    dim: usize,
}

impl Kernel for Unpool<'_, '_> {
    #[inline(always)]
    fn prefetch_row(&self, place: Place) {
        prefetch(place.columns(self.buckets, self.dim, 0, self.dim).unwrap_or_default());
    }

    #[inline(always)]
    fn prefetch_bag(&self, number: usize) {
        let start = number * self.stride;
        prefetch(bytemuck::cast_slice(
            self.pooled.get(start..start + self.dim).unwrap_or_default(),
        ));
    }

    #[inline(always)]
    fn run<const COLUMNS: usize>(&mut self, bag: &Bag<'_>, first_column: usize) -> Option<()> {
        let source = self.pooled.get(bag.number * self.stride + first_column..)?;
        let mut gradient = *source.first_chunk::<COLUMNS>()?;
        for value in &mut gradient {
            *value *= bag.factor;
        }
        for place in bag.places {
            let Some(rows) = self.buckets.get_mut(place.bucket as usize) else { continue };
            let start = place.offset(self.dim, first_column);
            let totals = rows.get_mut(start..)?.get_mut(..COLUMNS * F32_BYTES)?.as_chunks_mut().0;
            let mut sums = gradient;
            for column in 0..COLUMNS {
                sums[column] += f32::from_le_bytes(totals[column]);
            }
            totals.copy_from_slice(bytemuck::cast_slice(&sums));
        }
        Some(())
    }
}

impl Place {
    /// Returns the offset of one of the row's columns, in the bytes of its bucket.
    #[inline(always)]
    fn offset(self, dim: usize, column: usize) -> usize {
        (self.row as usize * dim + column) * F32_BYTES
    }

    /// Returns `count` columns of the row from column `first` on, or `None` for padding.
    #[inline(always)]
    fn columns(
        self,
        buckets: &[impl AsRef<[u8]>],
        dim: usize,
        first: usize,
        count: usize,
    ) -> Option<&[u8]> {
        let rows = buckets.get(self.bucket as usize)?.as_ref();
        rows.get(self.offset(dim, first)..)?.get(..count * F32_BYTES)
    }
}
