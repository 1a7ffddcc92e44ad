//! Which servers hold each shard. Shard N belongs on server N modulo the number of servers, and its
//! backup on the next.

use std::collections::BTreeMap;

use gradmill_net::Address;
use gradmill_proto::control::Hello;
use gradmill_proto::job::Replicas;

/// More threads than this gain little, as the update is bound by memory.
const MOST_DEFAULT_THREADS: u32 = 16;

/// Every worker has a connection to every shard, so by default a job with many servers has fewer
/// threads on each.
const MOST_DEFAULT_SHARDS: u32 = 256;

const MAX_SHARDS_PER_SERVER: u32 = 64;

#[derive(Debug, Default)]
pub(crate) struct Shards {
    servers: u32,
    pub(crate) replicas: Vec<Replicas>,
}

impl Shards {
    /// Each server gets as many shards as the one with the most threads can use.
    pub(crate) fn for_servers(hellos: &[&Hello], is_replicated: bool) -> Self {
        let servers = hellos.len() as u32;
        let host = |hello: &Hello| Address::parse(&hello.address).ok().map(|address| address.host);
        let mut neighbours = BTreeMap::<_, u32>::new();
        for hello in hellos {
            *neighbours.entry(host(hello)).or_default() += 1;
        }
        let most = MOST_DEFAULT_THREADS.min(MOST_DEFAULT_SHARDS / servers);
        let threads = |hello: &&Hello| {
            hello.threads.unwrap_or((hello.cores / neighbours[&host(hello)]).min(most))
        };
        let each = hellos.iter().map(threads).fold(1, u32::max).min(MAX_SHARDS_PER_SERVER);
        let replicas = |shard| Replicas {
            primary: shard % servers,
            backup: is_replicated.then_some((shard + 1) % servers),
            is_protected: is_replicated,
            term: 0,
        };
        Self { servers, replicas: (0..each * servers).map(replicas).collect() }
    }

    /// Those of an earlier scheduler.
    pub(crate) fn recovered(servers: u32, replicas: Vec<Replicas>) -> Self {
        Self { servers, replicas }
    }

    pub(crate) fn unprotected(&self) -> usize {
        self.replicas.iter().filter(|replicas| !replicas.is_protected).count()
    }

    /// Whether all that `server` has committed is on another too.
    pub(crate) fn can_spare(&self, server: u32) -> bool {
        self.replicas.iter().all(|replicas| replicas.primary != server || replicas.is_protected)
    }

    /// Leaves the shards of a server that can be spared to their other copies.
    pub(crate) fn lose(&mut self, server: u32, term: u64) {
        for replicas in &mut self.replicas {
            let pair = [Some(replicas.primary), replicas.backup];
            if pair.contains(&Some(server))
                && let Some(primary) = pair.into_iter().flatten().find(|&other| other != server)
            {
                *replicas = Replicas { primary, backup: None, is_protected: false, term };
            }
        }
    }

    /// Makes an empty server the backup of its own shards, and of those of the server before it.
    pub(crate) fn enlist(&mut self, server: u32, term: u64) {
        for (shard, replicas) in (0..).zip(&mut self.replicas) {
            if [shard % self.servers, (shard + 1) % self.servers].contains(&server) {
                (replicas.backup, replicas.term) = (Some(server), term);
            }
        }
    }

    /// Takes a primary's word that its backup is whole, and returns whether that is news. A shard
    /// that belongs on that backup goes back to it.
    pub(crate) fn copied(&mut self, shard: u32, primary: u32, term: u64, next_term: u64) -> bool {
        let awaited = |replicas: &&mut Replicas| {
            (replicas.primary, replicas.term, replicas.is_protected) == (primary, term, false)
        };
        let Some(replicas) = self.replicas.get_mut(shard as usize).filter(awaited) else {
            return false;
        };
        replicas.is_protected = replicas.backup.is_some();
        let home = shard % self.servers;
        if replicas.backup == Some(home) {
            (replicas.primary, replicas.backup, replicas.term) = (home, Some(primary), next_term);
        }
        true
    }
}
