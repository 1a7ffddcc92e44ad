//! Decides on which servers each shard belongs. The plan starts from where the shards are, so that
//! few of them move.
//!
//! Its goals, in order of importance, are that a copy fits its server's memory, that the copies of
//! a shard are on different hosts, that the backups of one server's shards are spread over all the
//! other servers, and that the servers have equal loads.

use std::cmp::Reverse;
use std::collections::BTreeMap;

/// A server that may be given shards.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Candidate {
    /// A number that is the same for all servers on one host.
    pub(crate) host: usize,
    pub(crate) memory_limit: u64,
}

/// The servers on which a shard is, or on which it belongs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Home {
    pub(super) primary: u32,
    pub(super) backup: Option<u32>,
}

impl Home {
    pub(super) fn includes(&self, server: u32) -> bool {
        server == self.primary || Some(server) == self.backup
    }
}

/// What the planner needs to know about a shard.
#[derive(Debug, Clone, Copy)]
pub(super) struct ShardInfo {
    pub(super) home: Home,
    pub(super) bytes: u64,
    /// The index of the thread that runs the shard, which is the same on every server.
    pub(super) thread: u32,
}

/// The two roles that a copy of a shard can have, as indices into the planner's pairs.
const PRIMARY: usize = 0;
const BACKUP: usize = 1;

struct Planner<'a> {
    shards: &'a [ShardInfo],
    /// The servers that may be given shards, indexed by rank.
    candidates: &'a [Option<Candidate>],
    /// What each shard adds to a server's load. An empty shard has a weight too, as it will grow.
    weights: Vec<u64>,
    /// By shard, the server that has been chosen for each role so far.
    chosen: Vec<[Option<u32>; 2]>,
    /// By rank, the total weight of the server's shards in each role.
    loads: Vec<[u64; 2]>,
    /// By rank, the bytes of the server's shards in both roles together.
    used_bytes: Vec<u64>,
    /// By primary and backup, the total weight of the shards that have that pair of servers.
    pair_loads: BTreeMap<(u32, u32), u64>,
}

/// Returns the home of each shard. A shard that fits no candidate keeps its primary.
pub(super) fn plan(
    shards: &[ShardInfo],
    candidates: &[Option<Candidate>],
    is_replicated: bool,
) -> Vec<Home> {
    let mut planner = Planner::new(shards, candidates);
    let mut largest_first = Vec::from_iter(0..shards.len());
    largest_first.sort_by_key(|&shard| Reverse(shards[shard].bytes));
    for (shard, ShardInfo { home, .. }) in shards.iter().enumerate() {
        let stays = |server: &u32| candidates[*server as usize].is_some();
        // If the primary cannot stay, the backup takes its place, since it has the shard already.
        let mut staying = [home.primary].into_iter().chain(home.backup).filter(stays);
        let primary = staying.next();
        let backup = if is_replicated { staying.next() } else { None };
        planner.choose(shard, [primary, backup]);
    }
    for &shard in &largest_first {
        planner.find_primary(shard);
    }
    while planner.even_out(PRIMARY) {}
    if is_replicated {
        for &shard in &largest_first {
            planner.find_backup(shard);
        }
        while planner.even_out(BACKUP) {}
    }
    let home = |(&[primary, backup], info): (&[Option<u32>; 2], &ShardInfo)| Home {
        primary: primary.unwrap_or(info.home.primary),
        backup,
    };
    planner.chosen.iter().zip(shards).map(home).collect()
}

impl<'a> Planner<'a> {
    fn new(shards: &'a [ShardInfo], candidates: &'a [Option<Candidate>]) -> Self {
        let mean = shards.iter().map(|info| info.bytes).sum::<u64>() / shards.len() as u64;
        Self {
            shards,
            candidates,
            weights: shards.iter().map(|info| info.bytes + mean / 8 + 1).collect(),
            chosen: vec![[None; 2]; shards.len()],
            loads: vec![[0; 2]; candidates.len()],
            used_bytes: vec![0; candidates.len()],
            pair_loads: BTreeMap::new(),
        }
    }

    /// Gives a shard that has no primary to the least loaded server that has room for it.
    fn find_primary(&mut self, shard: usize) {
        if self.chosen[shard][PRIMARY].is_none() {
            let with_room = self.servers().filter(|&server| self.has_room(server, shard));
            let best = with_room.min_by_key(|&server| self.loads[server as usize][PRIMARY]);
            self.choose(shard, [best, None]);
        }
    }

    /// Chooses a shard's backup. An existing backup stays where it is, unless it is on its
    /// primary's host and a server on another host has room.
    fn find_backup(&mut self, shard: usize) {
        let [Some(primary), backup] = self.chosen[shard] else { return };
        if backup.is_some_and(|backup| !self.share_host(primary, backup)) {
            return;
        }
        let count = self.candidates.len() as u32;
        // In order, prefer another host than the primary's, the existing backup, a server that
        // backs up little of this primary, a lightly loaded server, and the next rank after the
        // primary.
        let cost = |&server: &u32| {
            (
                self.share_host(primary, server),
                Some(server) != backup,
                self.pair_loads.get(&(primary, server)).copied().unwrap_or(0),
                self.loads[server as usize][BACKUP],
                (server + count - primary) % count,
            )
        };
        let others = self.servers().filter(|&server| server != primary);
        let best = others.filter(|&server| self.has_room(server, shard)).min_by_key(cost);
        self.choose(shard, [Some(primary), best]);
    }

    /// Moves one copy of this role off the most loaded server for which a move clearly helps.
    /// Returns whether it has moved one.
    fn even_out(&mut self, role: usize) -> bool {
        let mut by_load = Vec::from_iter(self.servers());
        by_load.sort_by_key(|&server| self.loads[server as usize][role]);
        (1..by_load.len()).rev().any(|at| self.relieve(by_load[at], &by_load[..at], role))
    }

    /// Moves one copy of this role from the server `from` to the first of the `lighter` servers
    /// that can usefully take one, and returns whether it did. `lighter` is sorted by rising load.
    fn relieve(&mut self, from: u32, lighter: &[u32], role: usize) -> bool {
        let held = (0..self.shards.len()).filter(|&shard| self.chosen[shard][role] == Some(from));
        let held = Vec::from_iter(held);
        let best_for = |to: u32| {
            let gap = self.loads[from as usize][role] - self.loads[to as usize][role];
            // The margin of a quarter keeps a shard from moving for a small gain.
            let helps = |&shard: &usize| self.weights[shard] + self.weights[shard] / 4 < gap;
            let movable = held.iter().copied().filter(helps);
            let costs = movable.filter_map(|shard| Some((self.cost(shard, role, to)?, shard)));
            costs.min().map(|(_, shard)| (shard, to))
        };
        let Some((shard, to)) = lighter.iter().copied().find_map(best_for) else { return false };
        let mut servers = self.chosen[shard];
        if servers.contains(&Some(to)) {
            // The target has the shard's other copy, so the two servers swap roles.
            servers.reverse();
        } else {
            servers[role] = Some(to);
        }
        self.choose(shard, servers);
        true
    }

    /// Returns the cost of moving a shard's copy of this role to the server `to`, or `None` if it
    /// cannot go there. Lower is better.
    ///
    /// For a primary, the cost is whether the shard must be copied, and then how many primaries on
    /// `to` use the same thread. For a backup, it is how much `to` already backs up for the same
    /// primary. A backup never moves onto its primary's host from another host.
    fn cost(&self, shard: usize, role: usize, to: u32) -> Option<(bool, u64)> {
        let [Some(primary), backup] = self.chosen[shard] else { return None };
        if !self.has_room(to, shard) {
            return None;
        }
        if role == PRIMARY {
            let thread = self.shards[shard].thread;
            let is_neighbour = |(servers, info): &(&[Option<u32>; 2], &ShardInfo)| {
                servers[PRIMARY] == Some(to) && info.thread == thread
            };
            let neighbours = self.chosen.iter().zip(self.shards).filter(is_neighbour).count();
            return Some((backup != Some(to), neighbours as u64));
        }
        let joins_primarys_host =
            self.share_host(primary, to) && !self.share_host(primary, backup?);
        if to == primary || joins_primarys_host {
            return None;
        }
        let pair_load = self.pair_loads.get(&(primary, to)).copied().unwrap_or(0);
        Some((false, pair_load))
    }

    /// Assigns a shard's primary and backup, and moves its weight and bytes in the totals from its
    /// previous servers to these.
    fn choose(&mut self, shard: usize, servers: [Option<u32>; 2]) {
        let before = std::mem::replace(&mut self.chosen[shard], servers);
        let weight = self.weights[shard] as i64;
        let bytes = self.shards[shard].bytes as i64;
        for (servers, sign) in [(before, -1), (servers, 1)] {
            let add =
                |total: &mut u64, more: i64| *total = total.saturating_add_signed(sign * more);
            for (role, server) in servers.into_iter().enumerate() {
                if let Some(server) = server {
                    add(&mut self.loads[server as usize][role], weight);
                    add(&mut self.used_bytes[server as usize], bytes);
                }
            }
            if let [Some(primary), Some(backup)] = servers {
                add(self.pair_loads.entry((primary, backup)).or_default(), weight);
            }
        }
    }

    fn servers(&self) -> impl Iterator<Item = u32> {
        (0..)
            .zip(self.candidates)
            .filter(|(_, candidate)| candidate.is_some())
            .map(|(rank, _)| rank)
    }

    /// Returns whether `server` already has a copy of the shard in the plan, or has the memory for
    /// one.
    fn has_room(&self, server: u32, shard: usize) -> bool {
        let needed = self.used_bytes[server as usize] + self.shards[shard].bytes;
        self.chosen[shard].contains(&Some(server))
            || self.candidates[server as usize]
                .is_some_and(|candidate| needed <= candidate.memory_limit)
    }

    fn share_host(&self, one: u32, other: u32) -> bool {
        let host = |server: u32| self.candidates[server as usize].map(|candidate| candidate.host);
        host(one) == host(other)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn on_hosts(hosts: &[usize]) -> Vec<Option<Candidate>> {
        hosts.iter().map(|&host| Some(Candidate { host, memory_limit: u64::MAX })).collect()
    }

    fn shard_infos(homes: &[Home], bytes: impl Fn(usize) -> u64) -> Vec<ShardInfo> {
        let info = |(shard, &home)| ShardInfo { home, bytes: bytes(shard), thread: 0 };
        homes.iter().enumerate().map(info).collect()
    }

    fn round_robin(shards: u32, servers: u32) -> Vec<Home> {
        (0..shards).map(|shard| Home { primary: shard % servers, backup: None }).collect()
    }

    fn served(homes: &[Home], server: u32) -> Vec<usize> {
        (0..homes.len()).filter(|&shard| homes[shard].primary == server).collect()
    }

    #[test]
    fn a_lost_servers_shards_go_to_all_the_others_without_a_copy() {
        let mut servers = on_hosts(&[0, 1, 2, 3]);
        let before = plan(&shard_infos(&round_robin(12, 4), |_| 100), &servers, true);
        servers[1] = None;
        let after = plan(&shard_infos(&before, |_| 100), &servers, true);
        for server in [0, 2, 3] {
            assert_eq!(served(&after, server).len(), 4);
            assert_eq!(after.iter().filter(|home| home.backup == Some(server)).count(), 4);
        }
        let has_copy = |(old, new): (&Home, &Home)| {
            old.primary == new.primary || old.backup == Some(new.primary)
        };
        assert!(before.iter().zip(&after).all(has_copy));
    }

    #[test]
    fn a_new_server_gets_its_share_by_bytes_and_a_second_plan_moves_nothing() {
        let bytes = |shard| if shard == 0 { 500 } else { 100 };
        let servers = on_hosts(&[0, 0]);
        let homes = plan(&shard_infos(&round_robin(6, 1), bytes), &servers, false);
        let load = |server| served(&homes, server).into_iter().map(bytes).sum::<u64>();
        assert_eq!([load(0), load(1)], [500, 500]);
        assert_eq!(plan(&shard_infos(&homes, bytes), &servers, false), homes);
    }

    #[test]
    fn the_copies_of_a_shard_are_on_different_hosts() {
        let homes = plan(&shard_infos(&round_robin(12, 4), |_| 1), &on_hosts(&[0, 0, 1, 1]), true);
        assert!(homes.iter().all(|home| home.backup.unwrap() / 2 != home.primary / 2));
    }

    #[test]
    fn a_shard_that_fits_nowhere_stays() {
        let servers = [None, Some(Candidate { host: 0, memory_limit: 350 })];
        let homes = plan(&shard_infos(&round_robin(4, 2), |_| 100), &servers, true);
        assert_eq!([served(&homes, 0).len(), served(&homes, 1).len()], [1, 3]);
    }
}
