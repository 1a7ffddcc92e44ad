//! The shard map, which says which servers hold each shard, and the moves that change it.
//!
//! The `plan` module gives each shard a *home*: the primary and backup that it should have. A shard
//! gets there in stages. Its new server becomes one more backup and is copied to, the primary hands
//! over if it must, and only then is the unwanted copy dropped. So a move never takes away a whole
//! copy before its replacement exists.

mod plan;

use std::collections::BTreeMap;

use gradmill_net::Address;
use gradmill_proto::control::Hello;
use gradmill_proto::job::{Backup, Handover, LogId, Replicas, thread_of};
use gradmill_proto::status::Move;

use self::plan::{Candidate, Home, ShardInfo};

/// The most threads that a server gets by default. More gain little, because the update is limited
/// by memory bandwidth.
const MAX_DEFAULT_THREADS: u32 = 16;

/// The most shards that a job gets by default. Every worker has a connection to every shard, so a
/// job with many servers gets fewer threads on each.
const MAX_DEFAULT_SHARDS: u32 = 256;

const MAX_SHARDS_PER_SERVER: u32 = 64;

/// In a job whose shards are expected to move, each server gets up to this many shards even if it
/// has fewer threads, so that they can be spread over several other servers.
const SHARDS_FOR_SPREADING: u32 = 4;

/// The most copies that a server sends or receives at once, so that most of its time is left for
/// training.
const COPIES_AT_ONCE: usize = 2;

/// The cap on a shard's reported size. No server has this much memory, and sums of such sizes
/// cannot overflow.
const MAX_SHARD_BYTES: u64 = 1 << 48;

/// The settings of a job that decide how many shards it has, and where they go.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Shape {
    pub(crate) first_servers: u32,
    pub(crate) max_servers: u32,
    pub(crate) is_replicated: bool,
}

/// The servers that may be given shards, indexed by rank. Other ranks are `None`.
pub(crate) struct Candidates(Vec<Option<Candidate>>);

/// The shard map, and the plan that it is moving towards. All three lists are indexed by shard.
#[derive(Debug, Default)]
pub(crate) struct Shards {
    shape: Shape,
    /// The servers that hold each shard now.
    pub(crate) replicas: Vec<Replicas>,
    /// The size of each shard, as last reported.
    bytes: Vec<u64>,
    /// The servers on which each shard belongs.
    homes: Vec<Home>,
}

impl Candidates {
    pub(crate) fn new<'a>(shape: Shape, servers: impl Iterator<Item = (u32, &'a Hello)>) -> Self {
        let mut all = vec![None; shape.max_servers as usize];
        let mut hosts = BTreeMap::new();
        for (rank, hello) in servers {
            // Hosts are numbered in the order in which their names first appear.
            let name = Address::parse(&hello.address).ok().map(|address| address.host);
            let next_number = hosts.len();
            let host = *hosts.entry(name).or_insert(next_number);
            all[rank as usize] = Some(Candidate { host, memory_limit: hello.memory_limit });
        }
        Self(all)
    }

    /// Returns how many candidates are on the host of `server`, including itself.
    fn count_on_same_host(&self, server: u32) -> u32 {
        let host = self.0[server as usize].map(|own| own.host);
        self.0.iter().flatten().filter(|other| Some(other.host) == host).count() as u32
    }
}

impl Shards {
    /// Creates the shard map for the servers that a job starts with. Each server gets at least as
    /// many shards as the server with the most threads can use.
    pub(crate) fn new(shape: Shape, servers: &[(u32, &Hello)]) -> Self {
        let Shape { first_servers, max_servers, is_replicated } = shape;
        let candidates = Candidates::new(shape, servers.iter().copied());
        let max_threads = MAX_DEFAULT_THREADS.min(MAX_DEFAULT_SHARDS / max_servers);
        let threads = |&(rank, hello): &(u32, &Hello)| {
            hello
                .threads
                .unwrap_or((hello.cores / candidates.count_on_same_host(rank)).min(max_threads))
        };
        let for_spreading = if is_replicated || max_servers > first_servers {
            SHARDS_FOR_SPREADING.min(max_servers - 1).min(max_threads)
        } else {
            0
        };
        let per_server = servers.iter().map(threads).fold(for_spreading, u32::max);
        let replicas = |shard| Replicas { primary: shard % first_servers, ..Replicas::default() };
        let count = per_server.clamp(1, MAX_SHARDS_PER_SERVER) * max_servers;
        let mut shards = Self::recovered(shape, (0..count).map(replicas).collect());
        // The shards are still empty, so each starts at its home, and its backup counts as whole.
        shards.make_plan(&candidates);
        for (replicas, home) in shards.replicas.iter_mut().zip(&shards.homes) {
            replicas.primary = home.primary;
            replicas.backups.extend(home.backup.map(whole_backup));
        }
        shards
    }

    /// Adopts an existing shard map, such as an earlier scheduler's, with no moves planned.
    pub(crate) fn recovered(shape: Shape, replicas: Vec<Replicas>) -> Self {
        let homes = replicas.iter().map(current_home).collect();
        Self { shape, bytes: vec![0; replicas.len()], homes, replicas }
    }

    /// Records the shard sizes from a server's heartbeat, ignoring shards that do not exist.
    pub(crate) fn note_sizes(&mut self, sizes: &BTreeMap<u32, u64>) {
        for (&shard, &bytes) in sizes.range(..self.bytes.len() as u32) {
            self.bytes[shard as usize] = bytes.min(MAX_SHARD_BYTES);
        }
    }

    /// Returns how many shards have no whole backup.
    pub(crate) fn unprotected(&self) -> usize {
        self.replicas.iter().filter(|replicas| !replicas.is_protected()).count()
    }

    /// Returns whether every shard that `server` serves has a whole backup, so that losing the
    /// server loses nothing that was committed.
    pub(crate) fn can_spare(&self, server: u32) -> bool {
        self.replicas.iter().all(|replicas| replicas.primary != server || replicas.is_protected())
    }

    pub(crate) fn has_copy_on(&self, server: u32) -> bool {
        self.replicas.iter().flat_map(Replicas::servers).any(|holder| holder == server)
    }

    /// Returns the shards that are being copied or handed over.
    pub(crate) fn moves(&self) -> impl Iterator<Item = Move> {
        (0..).zip(&self.replicas).filter_map(|(shard, replicas)| {
            let to = being_copied_to(replicas).or(replicas.handover.map(|to| to.server))?;
            Some(Move { shard, from: replicas.primary, to })
        })
    }

    /// Returns whether these `candidates` have room to serve every shard.
    pub(crate) fn would_fit(&self, candidates: &Candidates) -> bool {
        self.plan_for(candidates).iter().all(|home| candidates.0[home.primary as usize].is_some())
    }

    /// Chooses each shard's home. Call this when the servers have changed, and then call
    /// [`advance`](Self::advance).
    pub(crate) fn make_plan(&mut self, candidates: &Candidates) {
        self.homes = self.plan_for(candidates);
    }

    fn plan_for(&self, candidates: &Candidates) -> Vec<Home> {
        let threads = self.replicas.len() as u32 / self.shape.max_servers;
        let info = |(shard, (replicas, &bytes))| ShardInfo {
            home: current_home(replicas),
            bytes,
            thread: thread_of(shard, self.shape.first_servers, threads),
        };
        let infos = Vec::from_iter((0..).zip(self.replicas.iter().zip(&self.bytes)).map(info));
        plan::plan(&infos, &candidates.0, self.shape.is_replicated)
    }

    /// Takes each shard one stage nearer to its home where that is possible, and stamps the changes
    /// with `epoch`. On the way, no shard drops a whole copy that would leave it with fewer than it
    /// will have at its home.
    pub(crate) fn advance(&mut self, epoch: u64) {
        // Unwanted copies are stopped first, so that they do not keep the wanted ones from starting.
        for (replicas, home) in self.replicas.iter_mut().zip(&self.homes) {
            if replicas.handover.is_none() {
                replicas.backups.retain(|backup| backup.is_whole || home.includes(backup.server));
            }
        }
        // The number of moves that each server takes part in.
        let mut copies = vec![0; self.shape.max_servers as usize];
        for Move { from, to, .. } in self.moves() {
            copies[from as usize] += 1;
            copies[to as usize] += 1;
        }
        let mut all = Vec::from_iter(self.replicas.iter_mut().zip(&self.homes));
        // Shards without a whole backup come first, so that they are the first to be copied.
        all.sort_by_key(|(replicas, _)| replicas.is_protected());
        for (replicas, home) in all.into_iter().filter(|(replicas, _)| replicas.handover.is_none())
        {
            let mut wanted = [home.primary].into_iter().chain(home.backup);
            let lacking = wanted.find(|&server| replicas.servers().all(|holder| holder != server));
            match lacking {
                // A shard has one copy under way at a time.
                _ if being_copied_to(replicas).is_some() => {}
                // Stage 1: copy the shard to a server of its home that lacks it.
                Some(server) => {
                    let ends = [replicas.primary, server].map(|end| end as usize);
                    if ends.iter().all(|&end| copies[end] < COPIES_AT_ONCE) {
                        for end in ends {
                            copies[end] += 1;
                        }
                        replicas.backups.push(Backup { server, since: epoch, is_whole: false });
                    }
                }
                // Stage 2: hand the shard over to its new primary.
                None if replicas.primary != home.primary => {
                    replicas.handover = Some(Handover { server: home.primary, epoch });
                }
                // Stage 3: drop the copies that are not wanted.
                None => replicas.backups.retain(|backup| home.includes(backup.server)),
            }
        }
    }

    /// Removes a lost server from the map, and promotes a whole backup of each shard that it
    /// served. The caller has checked [`can_spare`](Self::can_spare).
    pub(crate) fn lose(&mut self, server: u32, epoch: u64) {
        for replicas in &mut self.replicas {
            replicas.backups.retain(|backup| backup.server != server);
            replicas.handover.take_if(|handover| handover.server == server);
            let successor = replicas.backups.iter().find(|backup| backup.is_whole);
            // Any other backup is dropped, because it may have received more or less of the log
            // than the successor.
            if let Some(successor) = successor
                && replicas.primary == server
            {
                *replicas =
                    Replicas { primary: successor.server, term: epoch, ..Replicas::default() };
            }
        }
    }

    /// Records a primary's report that the backup on `log` is whole. Returns whether the map has
    /// changed, which it has not if the report is repeated or out of date.
    pub(crate) fn copied(&mut self, shard: u32, primary: u32, log: LogId) -> bool {
        let Some(replicas) = self.served_by(shard, primary) else { return false };
        let position = replicas.backups.iter().position(|backup| replicas.log_to(backup) == log);
        position.is_some_and(|at| !std::mem::replace(&mut replicas.backups[at].is_whole, true))
    }

    /// Completes the handover that was ordered in epoch `ordered`, on the primary's report that it
    /// has stopped serving. The old primary becomes a whole backup, and `epoch` becomes the new
    /// term. Returns whether the map has changed.
    pub(crate) fn yielded(&mut self, shard: u32, primary: u32, ordered: u64, epoch: u64) -> bool {
        let Some(replicas) = self.served_by(shard, primary) else { return false };
        let Some(to) = replicas.handover.take_if(|to| to.epoch == ordered) else { return false };
        replicas.backups.retain(|backup| backup.server != to.server);
        replicas.backups.push(whole_backup(primary));
        replicas.primary = to.server;
        replicas.term = epoch;
        true
    }

    /// Returns the replicas of `shard`, if `primary` is still its primary.
    fn served_by(&mut self, shard: u32, primary: u32) -> Option<&mut Replicas> {
        self.replicas.get_mut(shard as usize).filter(|replicas| replicas.primary == primary)
    }
}

/// Returns a backup that needs no copy, because `server` keeps what it has of the shard.
fn whole_backup(server: u32) -> Backup {
    Backup { server, since: 0, is_whole: true }
}

fn being_copied_to(replicas: &Replicas) -> Option<u32> {
    replicas.backups.iter().find(|backup| !backup.is_whole).map(|backup| backup.server)
}

/// Returns where a shard is now, counting a handover that has been ordered as done.
fn current_home(replicas: &Replicas) -> Home {
    let primary = replicas.handover.map_or(replicas.primary, |handover| handover.server);
    Home { primary, backup: replicas.servers().find(|&server| server != primary) }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::seq::IteratorRandom;
    use rand::{RngExt, SeedableRng};

    use super::*;

    const SERVERS: u32 = 3;

    /// Completes one of the moves that are under way, as its primary would. Returns false if there
    /// is none.
    fn complete_a_move(shards: &mut Shards, epoch: u64, rng: &mut StdRng) -> bool {
        let Some(Move { shard, from, to }) = shards.moves().choose(rng) else { return false };
        let replicas = &shards.replicas[shard as usize];
        let has_changed = match replicas.handover {
            Some(handover) => shards.yielded(shard, from, handover.epoch, epoch),
            None => shards.copied(shard, from, replicas.log_to(replicas.backup_on(to).unwrap())),
        };
        assert!(has_changed);
        shards.advance(epoch);
        true
    }

    #[test]
    fn every_shard_gets_home_however_often_the_plan_changes_under_its_moves() {
        let candidate = Candidate { host: 0, memory_limit: u64::MAX };
        let shape = Shape { first_servers: SERVERS, max_servers: SERVERS, is_replicated: true };
        for seed in 0..2000 {
            let rng = &mut StdRng::seed_from_u64(seed);
            let start = |shard| Replicas { primary: shard % SERVERS, ..Replicas::default() };
            let mut shards = Shards::recovered(shape, (0..2 * SERVERS).map(start).collect());
            let mut candidates = Candidates(vec![Some(candidate); SERVERS as usize]);
            let mut epoch = 0;
            let mut next_epoch = || {
                epoch += 1;
                epoch
            };
            shards.note_sizes(&(0..2 * SERVERS).map(|at| (at, rng.random_range(0..9))).collect());
            for _ in 0..6 {
                // The absent server comes back or, if all are there, one that can be spared is lost.
                let spare = (0..SERVERS).filter(|&server| shards.can_spare(server)).choose(rng);
                if let Some(absent) = candidates.0.iter_mut().find(|each| each.is_none()) {
                    *absent = Some(candidate);
                } else if let Some(server) = spare {
                    candidates.0[server as usize] = None;
                    shards.lose(server, next_epoch());
                }
                shards.make_plan(&candidates);
                shards.advance(next_epoch());
                for _ in 0..rng.random_range(0..10) {
                    complete_a_move(&mut shards, next_epoch(), rng);
                }
            }
            while complete_a_move(&mut shards, next_epoch(), rng) {}

            let reached = Vec::from_iter(shards.replicas.iter().map(current_home));
            assert_eq!(reached, shards.homes, "seed {seed}");
            assert_eq!(shards.unprotected(), 0, "seed {seed}");
        }
    }
}
