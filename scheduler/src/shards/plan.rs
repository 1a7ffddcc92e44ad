//! Decides on which servers each shard belongs. It starts from where they are, so that few of them move.
//!
//! In the order of importance: a copy must fit its server's memory, the copies of a shard avoid sharing a host,
//! the backups of one server's shards are spread over all the others, and servers have equal loads.

use std::cmp::Reverse;
use std::collections::BTreeMap;

/// A server that may be given shards.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Candidate {
    /// Equal for the servers of one host.
    pub(crate) host: usize,
    pub(crate) memory_limit: u64,
}

/// Where a shard is, or belongs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Home {
    pub(super) primary: u32,
    pub(super) backup: Option<u32>,
}

/// What the plan needs to know of a shard.
#[derive(Debug, Clone, Copy)]
pub(super) struct Piece {
    pub(super) home: Home,
    pub(super) bytes: u64,
    /// The thread that has it, on whichever server.
    pub(super) thread: u32,
}

const PRIMARY: usize = 0;
const BACKUP: usize = 1;

struct Planner<'a> {
    pieces: &'a [Piece],
    /// By rank.
    candidates: &'a [Option<Candidate>],
    /// What each shard adds to a load. An empty one counts too, as it will grow.
    weights: Vec<u64>,
    /// By shard, the server of each role.
    chosen: Vec<[Option<u32>; 2]>,
    /// By rank, the load of each role, and the bytes of both.
    loads: Vec<[u64; 2]>,
    used: Vec<u64>,
    /// By primary and backup, the load of the shards that they share.
    pairs: BTreeMap<(u32, u32), u64>,
}

/// The home of each shard. One that fits no candidate keeps its primary.
pub(super) fn plan(
    pieces: &[Piece],
    candidates: &[Option<Candidate>],
    is_replicated: bool,
) -> Vec<Home> {
    let mut planner = Planner::new(pieces, candidates);
    let mut largest_first = Vec::from_iter(0..pieces.len());
    largest_first.sort_by_key(|&shard| Reverse(pieces[shard].bytes));
    for (shard, Piece { home, .. }) in pieces.iter().enumerate() {
        let stays = |server: &u32| candidates[*server as usize].is_some();
        // A backup that must take over has the shard already.
        let mut staying = [home.primary].into_iter().chain(home.backup).filter(stays);
        planner.choose(shard, [staying.next(), staying.next().filter(|_| is_replicated)]);
    }
    largest_first.iter().for_each(|&shard| planner.find_primary(shard));
    while planner.even_out(PRIMARY) {}
    if is_replicated {
        largest_first.iter().for_each(|&shard| planner.find_backup(shard));
        while planner.even_out(BACKUP) {}
    }
    let home = |(&[primary, backup], piece): (&[Option<u32>; 2], &Piece)| Home {
        primary: primary.unwrap_or(piece.home.primary),
        backup,
    };
    planner.chosen.iter().zip(pieces).map(home).collect()
}

impl<'a> Planner<'a> {
    fn new(pieces: &'a [Piece], candidates: &'a [Option<Candidate>]) -> Self {
        let mean = pieces.iter().map(|piece| piece.bytes).sum::<u64>() / pieces.len() as u64;
        Self {
            pieces,
            candidates,
            weights: pieces.iter().map(|piece| piece.bytes + mean / 8 + 1).collect(),
            chosen: vec![[None; 2]; pieces.len()],
            loads: vec![[0; 2]; candidates.len()],
            used: vec![0; candidates.len()],
            pairs: BTreeMap::new(),
        }
    }

    fn find_primary(&mut self, shard: usize) {
        if self.chosen[shard][PRIMARY].is_none() {
            let roomy = self.servers().filter(|&server| self.has_room(server, shard));
            let best = roomy.min_by_key(|&server| self.loads[server as usize][PRIMARY]);
            self.choose(shard, [best, None]);
        }
    }

    /// A backup stays where it is, unless it shares its primary's host and need not.
    fn find_backup(&mut self, shard: usize) {
        let [Some(primary), backup] = self.chosen[shard] else { return };
        if backup.is_some_and(|backup| !self.share_host(primary, backup)) {
            return;
        }
        let count = self.candidates.len() as u32;
        let cost = |&server: &u32| {
            (
                self.share_host(primary, server),
                Some(server) != backup,
                self.pairs.get(&(primary, server)).copied().unwrap_or(0),
                self.loads[server as usize][BACKUP],
                (server + count - primary) % count,
            )
        };
        let others = self.servers().filter(|&server| server != primary);
        let best = others.filter(|&server| self.has_room(server, shard)).min_by_key(cost);
        self.choose(shard, [Some(primary), best]);
    }

    /// Moves one copy of this role, off the fullest server for which that clearly helps.
    fn even_out(&mut self, role: usize) -> bool {
        let mut by_load = Vec::from_iter(self.servers());
        by_load.sort_by_key(|&server| self.loads[server as usize][role]);
        (1..by_load.len()).rev().any(|at| self.relieve(by_load[at], &by_load[..at], role))
    }

    /// The `lighter` servers are in the order of their loads.
    fn relieve(&mut self, from: u32, lighter: &[u32], role: usize) -> bool {
        let theirs = (0..self.pieces.len()).filter(|&shard| self.chosen[shard][role] == Some(from));
        let theirs = Vec::from_iter(theirs);
        let best_for = |to: u32| {
            let gap = self.loads[from as usize][role] - self.loads[to as usize][role];
            let helps = |&shard: &usize| self.weights[shard] + self.weights[shard] / 4 < gap;
            let movable = theirs.iter().copied().filter(helps);
            let costs = movable.filter_map(|shard| Some((self.cost(shard, role, to)?, shard)));
            costs.min().map(|(_, shard)| (shard, to))
        };
        let Some((shard, to)) = lighter.iter().copied().find_map(best_for) else { return false };
        let mut servers = self.chosen[shard];
        match servers.contains(&Some(to)) {
            true => servers.reverse(),
            false => servers[role] = Some(to),
        }
        self.choose(shard, servers);
        true
    }

    /// What speaks against moving a copy of this role to a server, or `None` if it cannot go there.
    fn cost(&self, shard: usize, role: usize, to: u32) -> Option<(bool, u64)> {
        let ([Some(primary), backup], true) = (self.chosen[shard], self.has_room(to, shard)) else {
            return None;
        };
        if role == PRIMARY {
            let thread = self.pieces[shard].thread;
            let is_neighbour = |(servers, piece): &(&[Option<u32>; 2], &Piece)| {
                servers[PRIMARY] == Some(to) && piece.thread == thread
            };
            let neighbours = self.chosen.iter().zip(self.pieces).filter(is_neighbour).count();
            return Some((backup != Some(to), neighbours as u64));
        }
        let is_closer = self.share_host(primary, to) && !self.share_host(primary, backup?);
        let pair = self.pairs.get(&(primary, to)).copied().unwrap_or(0);
        (to != primary && !is_closer).then_some((false, pair))
    }

    fn choose(&mut self, shard: usize, servers: [Option<u32>; 2]) {
        let before = std::mem::replace(&mut self.chosen[shard], servers);
        let (weight, bytes) = (self.weights[shard] as i64, self.pieces[shard].bytes as i64);
        for (servers, sign) in [(before, -1), (servers, 1)] {
            let add =
                |total: &mut u64, more: i64| *total = total.saturating_add_signed(sign * more);
            for (role, server) in servers.into_iter().enumerate() {
                if let Some(server) = server {
                    add(&mut self.loads[server as usize][role], weight);
                    add(&mut self.used[server as usize], bytes);
                }
            }
            if let [Some(primary), Some(backup)] = servers {
                add(self.pairs.entry((primary, backup)).or_default(), weight);
            }
        }
    }

    fn servers(&self) -> impl Iterator<Item = u32> {
        (0..).zip(self.candidates).filter(|(_, each)| each.is_some()).map(|(rank, _)| rank)
    }

    fn has_room(&self, server: u32, shard: usize) -> bool {
        let needed = self.used[server as usize] + self.pieces[shard].bytes;
        self.chosen[shard].contains(&Some(server))
            || self.candidates[server as usize].is_some_and(|each| needed <= each.memory_limit)
    }

    fn share_host(&self, one: u32, other: u32) -> bool {
        let host = |server: u32| self.candidates[server as usize].map(|each| each.host);
        host(one) == host(other)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn on_hosts(hosts: &[usize]) -> Vec<Option<Candidate>> {
        hosts.iter().map(|&host| Some(Candidate { host, memory_limit: u64::MAX })).collect()
    }

    fn pieces(homes: &[Home], bytes: impl Fn(usize) -> u64) -> Vec<Piece> {
        let piece = |(shard, &home)| Piece { home, bytes: bytes(shard), thread: 0 };
        homes.iter().enumerate().map(piece).collect()
    }

    fn in_turn(shards: u32, servers: u32) -> Vec<Home> {
        (0..shards).map(|shard| Home { primary: shard % servers, backup: None }).collect()
    }

    fn served(homes: &[Home], server: u32) -> Vec<usize> {
        (0..homes.len()).filter(|&shard| homes[shard].primary == server).collect()
    }

    #[test]
    fn a_lost_servers_shards_go_to_all_the_others_without_a_copy() {
        let mut servers = on_hosts(&[0, 1, 2, 3]);
        let before = plan(&pieces(&in_turn(12, 4), |_| 100), &servers, true);
        servers[1] = None;
        let after = plan(&pieces(&before, |_| 100), &servers, true);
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
        let homes = plan(&pieces(&in_turn(6, 1), bytes), &servers, false);
        let load = |server| served(&homes, server).into_iter().map(bytes).sum::<u64>();
        assert_eq!([load(0), load(1)], [500, 500]);
        assert_eq!(plan(&pieces(&homes, bytes), &servers, false), homes);
    }

    #[test]
    fn the_copies_of_a_shard_are_on_different_hosts() {
        let homes = plan(&pieces(&in_turn(12, 4), |_| 1), &on_hosts(&[0, 0, 1, 1]), true);
        assert!(homes.iter().all(|home| home.backup.unwrap() / 2 != home.primary / 2));
    }

    #[test]
    fn a_shard_that_fits_nowhere_stays() {
        let servers = [None, Some(Candidate { host: 0, memory_limit: 350 })];
        let homes = plan(&pieces(&in_turn(4, 2), |_| 100), &servers, true);
        assert_eq!([served(&homes, 0).len(), served(&homes, 1).len()], [1, 3]);
    }
}
