//! Chooses the shard for each bucket of a new key. A bucket stays on its shard for good. The
//! `shards` module decides which servers hold each shard.

use std::collections::BTreeSet;
use std::sync::Arc;

use gradmill_common::key::{KeySpec, MAX_BUCKET_KEYS, SLICE_BYTES};

/// Once a job has this many keys, small keys from separate `init` calls share buckets too. The few
/// keys of a smaller job gain more from being on different servers.
const MANY_KEYS: usize = 64;

/// Puts each new bucket on the emptiest shard of the emptiest server, which keeps any two servers
/// within one bucket of each other.
///
/// It assumes that shard N is on server N modulo the most servers that the job may have. In a job
/// whose shards move, that is not so, but the rule still keeps the shards equal in size.
#[derive(Debug)]
pub(crate) struct Placer {
    /// The bytes placed on each shard.
    bytes: Vec<u64>,
    /// The bytes and rank of each server, emptiest first.
    servers: BTreeSet<(u64, u32)>,
    /// How many buckets of tables have been placed. Their sizes are not known yet, so they go to
    /// the shards round-robin.
    table_buckets: usize,
    open: Option<OpenBucket>,
}

/// The bucket of the latest key if that key is small. The next small key may join it.
#[derive(Debug)]
struct OpenBucket {
    shard: u32,
    /// The bucket's first key, with which later keys must be compatible.
    first: Arc<KeySpec>,
    keys: usize,
    bytes: usize,
}

impl Placer {
    pub(crate) fn new(num_servers: u32, num_shards: u32) -> Self {
        let servers = (0..num_servers).map(|rank| (0, rank)).collect();
        Self { bytes: vec![0; num_shards as usize], servers, table_buckets: 0, open: None }
    }

    pub(crate) fn num_shards(&self) -> u32 {
        self.bytes.len() as u32
    }

    /// Call this before placing the keys of each `init`, with the number of keys that the job has.
    pub(crate) fn begin_init(&mut self, keys: usize) {
        if keys < MANY_KEYS {
            self.open = None;
        }
    }

    /// Places a new key, and returns the shard of each of its buckets.
    pub(crate) fn place(&mut self, spec: &Arc<KeySpec>) -> Vec<u32> {
        let buckets = spec.buckets(self.num_shards());
        let bytes = spec.layout.bytes();
        let has_room = |open: &OpenBucket| {
            open.first.may_join(spec)
                && open.keys < MAX_BUCKET_KEYS
                && open.bytes + bytes <= SLICE_BYTES
        };
        let open = self.open.take().filter(has_room);
        if spec.is_table() {
            self.table_buckets += buckets;
            let numbers = self.table_buckets - buckets..self.table_buckets;
            return numbers.map(|number| (number % self.bytes.len()) as u32).collect();
        }
        if spec.is_small() {
            let mut open = open.unwrap_or_else(|| OpenBucket {
                shard: self.emptiest_shard(),
                first: spec.clone(),
                keys: 0,
                bytes: 0,
            });
            open.keys += 1;
            open.bytes += bytes;
            self.add(open.shard, bytes as i64);
            return vec![self.open.insert(open).shard];
        }
        let place = |index| {
            let shard = self.emptiest_shard();
            self.add(shard, spec.slice_bytes(index).len() as i64);
            shard
        };
        (0..buckets).map(place).collect()
    }

    /// Undoes [`place`](Self::place).
    pub(crate) fn release(&mut self, spec: &KeySpec, shards: &[u32]) {
        for (index, &shard) in shards.iter().enumerate() {
            self.add(shard, -(spec.slice_bytes(index).len() as i64));
        }
    }

    /// Accounts for a key that an earlier scheduler has placed.
    pub(crate) fn restore(&mut self, spec: &KeySpec, shards: &[u32]) {
        if spec.is_table() {
            self.table_buckets += shards.len();
        }
        for (index, &shard) in shards.iter().enumerate() {
            self.add(shard, spec.slice_bytes(index).len() as i64);
        }
    }

    pub(crate) fn bytes_by_shard(&self) -> &[u64] {
        &self.bytes
    }

    /// Returns the emptiest shard of the emptiest server.
    fn emptiest_shard(&self) -> u32 {
        let server = self.servers.first().map_or(0, |&(_, rank)| rank);
        self.shards_of(server).min_by_key(|&shard| self.bytes[shard]).unwrap_or(0) as u32
    }

    fn add(&mut self, shard: u32, bytes: i64) {
        let server = shard % self.servers.len() as u32;
        let before = self.bytes_on(server);
        self.bytes[shard as usize] = self.bytes[shard as usize].saturating_add_signed(bytes);
        let after = self.bytes_on(server);
        self.servers.remove(&(before, server));
        self.servers.insert((after, server));
    }

    fn bytes_on(&self, server: u32) -> u64 {
        self.shards_of(server).map(|shard| self.bytes[shard]).sum()
    }

    fn shards_of(&self, server: u32) -> impl Iterator<Item = usize> + use<> {
        (server as usize..self.bytes.len()).step_by(self.servers.len())
    }
}
