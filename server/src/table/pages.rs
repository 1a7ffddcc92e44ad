//! A list of fixed-size records that grows a page at a time, so that it never pauses to move all
//! its records as a `Vec` would. Its pages are booked in the server's budget.

use std::sync::Arc;

use bytemuck::Pod;
use bytes::BytesMut;
use gradmill_common::Result;

use crate::budget::{Account, PAGE_BYTES};

/// The largest record that is kept in standard pages. A larger one could waste over a sixteenth of
/// such a page, so its pages are sized to fit.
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

    /// Like `get`, for a list whose records are of type `T`. The size is then a constant, which
    /// spares a division.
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

    /// Copies record `from` over record `to`, and then fills record `from` with zeros.
    pub(super) fn move_record(&mut self, from: u32, to: u32) {
        let stride = self.stride;
        let per_page = self.per_page;
        let place =
            |index: u32| ((index / per_page) as usize, (index % per_page) as usize * stride);
        let (from_page, from_start) = place(from);
        let (to_page, to_start) = place(to);
        match self.all.get_disjoint_mut([from_page, to_page]) {
            Ok([source, target]) => {
                target[to_start..][..stride].copy_from_slice(&source[from_start..][..stride])
            }
            // Both records are in one page.
            Err(_) => self.all[from_page].copy_within(from_start..from_start + stride, to_start),
        }
        self.get_mut(from).fill(0);
    }

    /// The number of records that fit in the present pages.
    pub(super) fn capacity(&self) -> usize {
        match &self.all[..] {
            [only] => only.len() / self.stride,
            all => all.len() * self.per_page as usize,
        }
    }

    /// Gives back the pages that are not needed for the first `records` records.
    pub(super) fn shrink_to(&mut self, records: usize) {
        let kept = records.div_ceil(self.per_page as usize).min(self.all.len());
        for page in self.all.drain(kept..) {
            self.account.give_back(page);
        }
    }

    /// Makes room for a total of `records` records. New records are zeros.
    pub(super) fn grow_to(&mut self, records: usize) -> Result<()> {
        let stride = self.stride;
        let per_page = self.per_page as usize;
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
