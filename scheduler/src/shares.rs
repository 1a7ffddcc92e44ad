//! Which servers hold each share. Share N belongs on server N, with its backup on the next.

use gradmill_common::protocol::job::Hosts;

#[derive(Debug)]
pub(crate) struct Shares(pub(crate) Vec<Hosts>);

impl Shares {
    pub(crate) fn new(servers: u32, is_replicated: bool) -> Self {
        let hosts = |primary| Hosts {
            primary,
            backup: is_replicated.then_some((primary + 1) % servers),
            is_protected: is_replicated,
            term: 0,
        };
        Self((0..servers).map(hosts).collect())
    }

    pub(crate) fn unprotected(&self) -> usize {
        self.0.iter().filter(|hosts| !hosts.is_protected).count()
    }

    /// Whether all that `server` has committed is on another too.
    pub(crate) fn can_spare(&self, server: u32) -> bool {
        self.0.iter().all(|hosts| hosts.primary != server || hosts.is_protected)
    }

    /// Leaves the shares of a server that can be spared to their other copies.
    pub(crate) fn lose(&mut self, server: u32, term: u64) {
        for hosts in &mut self.0 {
            let pair = [Some(hosts.primary), hosts.backup];
            if pair.contains(&Some(server))
                && let Some(primary) = pair.into_iter().flatten().find(|&other| other != server)
            {
                *hosts = Hosts { primary, backup: None, is_protected: false, term };
            }
        }
    }

    /// Makes an empty server the backup of both its shares.
    pub(crate) fn enlist(&mut self, server: u32, term: u64) {
        let count = self.0.len();
        for share in [server as usize, (server as usize + count - 1) % count] {
            self.0[share] = Hosts { backup: Some(server), term, ..self.0[share] };
        }
    }

    /// Takes a primary's word that its backup is whole, and returns whether that is news. A share
    /// that belongs on that backup goes back to it.
    pub(crate) fn copied(&mut self, share: u32, primary: u32, term: u64, next_term: u64) -> bool {
        let awaited = |hosts: &&mut Hosts| {
            (hosts.primary, hosts.term, hosts.is_protected) == (primary, term, false)
        };
        let Some(hosts) = self.0.get_mut(share as usize).filter(awaited) else { return false };
        hosts.is_protected = hosts.backup.is_some();
        if hosts.backup == Some(share) {
            (hosts.primary, hosts.backup, hosts.term) = (share, Some(primary), next_term);
        }
        true
    }
}
