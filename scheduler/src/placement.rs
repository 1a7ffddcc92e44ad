//! Which server holds which slice.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use gradmill_common::key::KeySpec;

/// Gives each slice to the server that holds the fewest bytes, which keeps any two servers within
/// one slice of each other.
#[derive(Debug)]
pub(crate) struct Placer {
    /// Bytes and rank.
    loads: BinaryHeap<Reverse<(u64, u32)>>,
    /// Partitions have no size yet, so they go to the servers in turn.
    partitions: usize,
}

impl Placer {
    pub(crate) fn new(num_servers: u32) -> Self {
        Self { loads: (0..num_servers).map(|rank| Reverse((0, rank))).collect(), partitions: 0 }
    }

    /// The server of each slice of a new key.
    pub(crate) fn place(&mut self, spec: &KeySpec) -> Vec<u32> {
        if spec.table.is_some() {
            self.partitions += spec.slices();
            let turns = self.partitions - spec.slices()..self.partitions;
            return turns.map(|turn| (turn % self.loads.len()) as u32).collect();
        }
        let place = |index| {
            let Reverse((bytes, rank)) = &mut *self.loads.peek_mut()?;
            *bytes += spec.slice_bytes(index).len() as u64;
            Some(*rank)
        };
        (0..spec.slices()).filter_map(place).collect()
    }

    /// Undoes [`place`](Self::place).
    pub(crate) fn release(&mut self, spec: &KeySpec, servers: &[u32]) {
        self.count(spec, servers, u64::saturating_sub);
    }

    /// Counts what an earlier scheduler has placed.
    pub(crate) fn restore(&mut self, spec: &KeySpec, servers: &[u32]) {
        self.partitions += if spec.is_table() { servers.len() } else { 0 };
        self.count(spec, servers, u64::saturating_add);
    }

    fn count(&mut self, spec: &KeySpec, servers: &[u32], change: fn(u64, u64) -> u64) {
        let mut bytes = self.bytes();
        for (index, &rank) in servers.iter().enumerate() {
            let load = &mut bytes[rank as usize];
            *load = change(*load, spec.slice_bytes(index).len() as u64);
        }
        self.loads = bytes.into_iter().zip(0..).map(Reverse).collect();
    }

    /// The bytes on each server, by rank.
    pub(crate) fn bytes(&self) -> Vec<u64> {
        let mut bytes = vec![0; self.loads.len()];
        for &Reverse((load, rank)) in &self.loads {
            bytes[rank as usize] = load;
        }
        bytes
    }
}
