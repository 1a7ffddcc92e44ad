//! Which servers hold each shard, and the moves that bring the shards to where they belong.

mod plan;

use std::collections::BTreeMap;

use gradmill_net::Address;
use gradmill_proto::control::Hello;
use gradmill_proto::job::{Backup, Handover, LogId, Replicas, thread_of};
use gradmill_proto::status::Move;

use self::plan::{Candidate, Home, Piece};

/// More threads than this gain little, as the update is bound by memory.
const MOST_DEFAULT_THREADS: u32 = 16;

/// Every worker has a connection to every shard, so by default a job with many servers has fewer
/// threads on each.
const MOST_DEFAULT_SHARDS: u32 = 256;

const MAX_SHARDS_PER_SERVER: u32 = 64;

/// Where shards are expected to move, a server has up to so many, so that they can go to several others.
const SHARDS_FOR_SPREADING: u32 = 4;

/// A server sends or receives at most so many copies at once, so that steps keep most of its time.
const COPIES_AT_ONCE: usize = 2;

/// No server has this much, and sums of such sizes cannot overflow.
const MAX_SHARD_BYTES: u64 = 1 << 48;

/// What decides the number of shards, and their places.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Shape {
    pub(crate) first_servers: u32,
    pub(crate) max_servers: u32,
    pub(crate) is_replicated: bool,
}

/// By rank, the servers that may be given shards.
pub(crate) struct Candidates(Vec<Option<Candidate>>);

#[derive(Debug, Default)]
pub(crate) struct Shards {
    shape: Shape,
    pub(crate) replicas: Vec<Replicas>,
    /// By shard: its size as last reported, and where it belongs.
    bytes: Vec<u64>,
    homes: Vec<Home>,
}

impl Candidates {
    pub(crate) fn of<'a>(shape: Shape, servers: impl Iterator<Item = (u32, &'a Hello)>) -> Self {
        let (mut all, mut hosts) = (vec![None; shape.max_servers as usize], BTreeMap::new());
        for (rank, hello) in servers {
            let (name, next) = (Address::parse(&hello.address).ok().map(|at| at.host), hosts.len());
            let host = *hosts.entry(name).or_insert(next);
            all[rank as usize] = Some(Candidate { host, memory_limit: hello.memory_limit });
        }
        Self(all)
    }

    fn on_host_of(&self, server: u32) -> u32 {
        let host = self.0[server as usize].map(|own| own.host);
        self.0.iter().flatten().filter(|other| Some(other.host) == host).count() as u32
    }
}

impl Shards {
    /// For the first servers of a job. Each gets at least as many as the one with the most threads can use.
    pub(crate) fn new(shape: Shape, servers: &[(u32, &Hello)]) -> Self {
        let Shape { first_servers, max_servers, is_replicated } = shape;
        let candidates = Candidates::of(shape, servers.iter().copied());
        let most = MOST_DEFAULT_THREADS.min(MOST_DEFAULT_SHARDS / max_servers);
        let threads = |&(rank, hello): &(u32, &Hello)| {
            hello.threads.unwrap_or((hello.cores / candidates.on_host_of(rank)).min(most))
        };
        let for_spreading = match is_replicated || max_servers > first_servers {
            true => SHARDS_FOR_SPREADING.min(max_servers - 1).min(most),
            false => 0,
        };
        let each = servers.iter().map(threads).fold(for_spreading, u32::max);
        let replicas = |shard| Replicas { primary: shard % first_servers, ..Replicas::default() };
        let count = each.clamp(1, MAX_SHARDS_PER_SERVER) * max_servers;
        let mut shards = Self::recovered(shape, (0..count).map(replicas).collect());
        // There is nothing to copy yet.
        shards.make_plan(&candidates);
        for (replicas, home) in shards.replicas.iter_mut().zip(&shards.homes) {
            replicas.primary = home.primary;
            replicas.backups.extend(home.backup.map(whole_backup));
        }
        shards
    }

    /// Those of an earlier scheduler.
    pub(crate) fn recovered(shape: Shape, replicas: Vec<Replicas>) -> Self {
        let homes = replicas.iter().map(present_home).collect();
        Self { shape, bytes: vec![0; replicas.len()], homes, replicas }
    }

    pub(crate) fn note_sizes(&mut self, sizes: &BTreeMap<u32, u64>) {
        for (&shard, &bytes) in sizes.range(..self.bytes.len() as u32) {
            self.bytes[shard as usize] = bytes.min(MAX_SHARD_BYTES);
        }
    }

    pub(crate) fn unprotected(&self) -> usize {
        self.replicas.iter().filter(|replicas| !replicas.is_protected()).count()
    }

    /// Whether all that `server` has committed is on another too.
    pub(crate) fn can_spare(&self, server: u32) -> bool {
        self.replicas.iter().all(|replicas| replicas.primary != server || replicas.is_protected())
    }

    pub(crate) fn has_copy_on(&self, server: u32) -> bool {
        self.replicas.iter().flat_map(Replicas::servers).any(|each| each == server)
    }

    pub(crate) fn moves(&self) -> impl Iterator<Item = Move> {
        (0..).zip(&self.replicas).filter_map(|(shard, replicas)| {
            let to = being_copied_to(replicas).or(replicas.handover.map(|to| to.server))?;
            Some(Move { shard, from: replicas.primary, to })
        })
    }

    /// Whether a plan for these `candidates` would have a place for every shard.
    pub(crate) fn would_fit(&self, candidates: &Candidates) -> bool {
        self.plan_for(candidates).iter().all(|home| candidates.0[home.primary as usize].is_some())
    }

    /// Call when servers have come or gone, and then [`advance`](Self::advance).
    pub(crate) fn make_plan(&mut self, candidates: &Candidates) {
        self.homes = self.plan_for(candidates);
    }

    fn plan_for(&self, candidates: &Candidates) -> Vec<Home> {
        let threads = self.replicas.len() as u32 / self.shape.max_servers;
        let piece = |(shard, (replicas, &bytes))| Piece {
            home: present_home(replicas),
            bytes,
            thread: thread_of(shard, self.shape.first_servers, threads),
        };
        let pieces = Vec::from_iter((0..).zip(self.replicas.iter().zip(&self.bytes)).map(piece));
        plan::plan(&pieces, &candidates.0, self.shape.is_replicated)
    }

    /// Takes each shard that it can one stage nearer to its home, as a change in this `epoch`. No shard ever has
    /// fewer whole copies on the way than it will have there.
    pub(crate) fn advance(&mut self, epoch: u64) {
        let mut copies = vec![0; self.shape.max_servers as usize];
        for Move { from, to, .. } in self.moves() {
            copies[from as usize] += 1;
            copies[to as usize] += 1;
        }
        let mut all = Vec::from_iter(self.replicas.iter_mut().zip(&self.homes));
        all.sort_by_key(|(replicas, _)| replicas.is_protected());
        for (replicas, home) in all.into_iter().filter(|(each, _)| each.handover.is_none()) {
            let is_wanted = |server: u32| server == home.primary || Some(server) == home.backup;
            replicas.backups.retain(|backup| backup.is_whole || is_wanted(backup.server));
            let mut wanted = [home.primary].into_iter().chain(home.backup);
            let lacking = wanted.find(|&server| replicas.servers().all(|each| each != server));
            match lacking {
                _ if being_copied_to(replicas).is_some() => {}
                Some(server) => {
                    let ends = [replicas.primary, server].map(|end| end as usize);
                    if ends.iter().all(|&end| copies[end] < COPIES_AT_ONCE) {
                        ends.iter().for_each(|&end| copies[end] += 1);
                        replicas.backups.push(Backup { server, since: epoch, is_whole: false });
                    }
                }
                None if replicas.primary != home.primary => {
                    replicas.handover = Some(Handover { server: home.primary, epoch });
                }
                None => replicas.backups.retain(|backup| is_wanted(backup.server)),
            }
        }
    }

    /// Leaves the shards of a server that can be spared to their other copies.
    pub(crate) fn lose(&mut self, server: u32, epoch: u64) {
        for replicas in &mut self.replicas {
            replicas.backups.retain(|backup| backup.server != server);
            replicas.handover.take_if(|handover| handover.server == server);
            let heir = replicas.backups.iter().find(|backup| backup.is_whole);
            // Another backup may have had more or less of the log than the heir.
            if let Some(heir) = heir.filter(|_| replicas.primary == server) {
                *replicas = Replicas { primary: heir.server, term: epoch, ..Replicas::default() };
            }
        }
    }

    /// Takes a primary's word that a backup is whole, and returns whether that is news.
    pub(crate) fn copied(&mut self, shard: u32, primary: u32, log: LogId) -> bool {
        let Some(replicas) = self.served_by(shard, primary) else { return false };
        let position = replicas.backups.iter().position(|backup| replicas.log_to(backup) == log);
        position.is_some_and(|at| !std::mem::replace(&mut replicas.backups[at].is_whole, true))
    }

    /// The same for its word that it has stopped serving, for the handover of epoch `ordered`.
    pub(crate) fn yielded(&mut self, shard: u32, primary: u32, ordered: u64, epoch: u64) -> bool {
        let Some(replicas) = self.served_by(shard, primary) else { return false };
        let Some(to) = replicas.handover.take_if(|to| to.epoch == ordered) else { return false };
        replicas.backups.retain(|backup| backup.server != to.server);
        replicas.backups.push(whole_backup(primary));
        (replicas.primary, replicas.term) = (to.server, epoch);
        true
    }

    fn served_by(&mut self, shard: u32, primary: u32) -> Option<&mut Replicas> {
        self.replicas.get_mut(shard as usize).filter(|replicas| replicas.primary == primary)
    }
}

/// A server that keeps what it has of the shard.
fn whole_backup(server: u32) -> Backup {
    Backup { server, since: 0, is_whole: true }
}

fn being_copied_to(replicas: &Replicas) -> Option<u32> {
    replicas.backups.iter().find(|backup| !backup.is_whole).map(|backup| backup.server)
}

/// A handover that has been ordered counts as done.
fn present_home(replicas: &Replicas) -> Home {
    let primary = replicas.handover.map_or(replicas.primary, |handover| handover.server);
    Home { primary, backup: replicas.servers().find(|&server| server != primary) }
}
