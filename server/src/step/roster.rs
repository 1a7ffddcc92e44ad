//! Where the contributions to an attempt come from, and which of them count.

use std::sync::Arc;

use gradmill_common::table::mix;
use gradmill_proto::job::JobView;
use gradmill_proto::step::Proposal;

/// Where a contribution comes from. The gradients of one step are either all from parts or all from
/// workers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Source {
    /// The part with this number, whichever worker has run it.
    Part(u32),
    /// The worker of this rank.
    Worker(u32),
}

impl Source {
    pub(super) fn number(self) -> u32 {
        let (Self::Part(number) | Self::Worker(number)) = self;
        number
    }
}

/// Whose contributions count, and what is to be done with them.
#[derive(Debug, Clone)]
pub(crate) struct Roster {
    /// The ranks that do not count, ascending.
    pub(super) absent: Vec<u32>,
    pub(super) leader: Option<u32>,
    /// The ranks below the leader's whose wishes would let them lead too.
    pub(super) lower_ranks: Vec<u32>,
    pub(crate) proposal: Arc<Proposal>,
}

impl Roster {
    /// Whether the contributions of `source` count. A part always does.
    pub(crate) fn counts(&self, source: Source) -> bool {
        match source {
            Source::Part(_) => true,
            Source::Worker(rank) => self.absent.binary_search(&rank).is_err(),
        }
    }

    pub(crate) fn is_led_by(&self, source: Source) -> bool {
        self.leader.map(Source::Worker) == Some(source)
    }

    pub(crate) fn has_lower_rank_than_leader(&self, source: Source) -> bool {
        matches!(source, Source::Worker(rank) if self.lower_ranks.contains(&rank))
    }

    pub(crate) fn applies_updates(&self) -> bool {
        self.proposal.wish.applies_updates()
    }
}

/// A hash of these ranks and the processes that hold them, by which the votes of two shards show
/// whether they have counted the same workers.
pub(crate) fn roster_hash(job: &JobView, ranks: impl Iterator<Item = u32>) -> u64 {
    ranks.fold(1, |hash, rank| {
        mix(mix(hash ^ u64::from(rank)) ^ job.workers[rank as usize].incarnation)
    })
}
