//! A list of equal records that grows by pages, and so never stops to move what it has.

use std::sync::Arc;

use bytemuck::Pod;
use bytes::BytesMut;
use gradmill_common::Result;

use crate::budget::{Account, PAGE_BYTES};

/// Larger records would waste over a sixteenth of a standard page, so theirs are cut to fit.
const LARGEST_PACKED_BYTES: usize = PAGE_BYTES / 16;

pub(super) struct Pages {
    account: Arc<Account>,
    stride: usize,
    per_page: u32,
    all: Vec<BytesMut>,
}

impl Pages {
    pub(super) fn new(stride: usize, account: Arc<Account>) -> Self {
        Self { account, stride, per_page: (PAGE_BYTES / stride).max(1) as u32, all: Vec::new() }
    }

    /// Returns an empty list that is charged to the same account.
    pub(super) fn sibling(&self, stride: usize) -> Self {
        Self::new(stride, self.account.clone())
    }

    /// The size of a record.
    pub(super) fn stride(&self) -> usize {
        self.stride
    }

    #[inline]
    pub(super) fn get(&self, index: u32) -> &[u8] {
        let start = (index % self.per_page) as usize * self.stride;
        &self.all[(index / self.per_page) as usize][start..][..self.stride]
    }

    #[inline]
    pub(super) fn get_mut(&mut self, index: u32) -> &mut [u8] {
        let start = (index % self.per_page) as usize * self.stride;
        &mut self.all[(index / self.per_page) as usize][start..][..self.stride]
    }

    /// As `get`, where records are of this type. Their known size spares a division.
    #[inline(always)]
    pub(super) fn get_as<T: Pod>(&self, index: u32) -> &T {
        let per_page = PAGE_BYTES / size_of::<T>();
        let start = index as usize % per_page * size_of::<T>();
        bytemuck::from_bytes(&self.all[index as usize / per_page][start..][..size_of::<T>()])
    }

    #[inline(always)]
    pub(super) fn get_mut_as<T: Pod>(&mut self, index: u32) -> &mut T {
        let per_page = PAGE_BYTES / size_of::<T>();
        let start = index as usize % per_page * size_of::<T>();
        bytemuck::from_bytes_mut(
            &mut self.all[index as usize / per_page][start..][..size_of::<T>()],
        )
    }

    /// Overwrites record `to` with record `from`, and that with zeros.
    pub(super) fn move_record(&mut self, from: u32, to: u32) {
        let (stride, per_page) = (self.stride, self.per_page);
        let place =
            |index: u32| ((index / per_page) as usize, (index % per_page) as usize * stride);
        let ((source, start), (target, at)) = (place(from), place(to));
        match self.all.get_disjoint_mut([source, target]) {
            Ok([source, target]) => {
                target[at..][..stride].copy_from_slice(&source[start..][..stride])
            }
            Err(_) => self.all[source].copy_within(start..start + stride, at),
        }
        self.get_mut(from).fill(0);
    }

    /// How many records it has room for.
    pub(super) fn capacity(&self) -> usize {
        match &self.all[..] {
            [only] => only.len() / self.stride,
            all => all.len() * self.per_page as usize,
        }
    }

    /// Gives back the pages that so many records do not need.
    pub(super) fn shrink_to(&mut self, records: usize) {
        let kept = records.div_ceil(self.per_page as usize).min(self.all.len());
        self.all.drain(kept..).for_each(|page| self.account.give_back(page));
    }

    /// Makes room for so many records in all. New ones are zeros.
    pub(super) fn grow_to(&mut self, records: usize) -> Result<()> {
        let (stride, per_page) = (self.stride, self.per_page as usize);
        let full = if stride <= LARGEST_PACKED_BYTES { PAGE_BYTES } else { per_page * stride };
        // The first page starts small and doubles, as a model may have many small tables.
        if self.all.first().map_or(0, BytesMut::len) < records.min(per_page) * stride {
            let mut first = self.account.take(full.min(records.next_power_of_two() * stride))?;
            if let Some(smaller) = self.all.pop() {
                first[..smaller.len()].copy_from_slice(&smaller);
                self.account.give_back(smaller);
            }
            self.all.push(first);
        }
        while self.all.len() * per_page < records {
            self.all.push(self.account.take(full)?);
        }
        Ok(())
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}
