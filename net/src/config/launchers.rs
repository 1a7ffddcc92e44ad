//! Ranks from the variables of other launchers.

use gradmill_common::node::Role;

use super::{Config, Setting, var};

/// The innermost launcher comes first: torchrun may run under mpirun, and that under Slurm.
const RANKS: [&str; 5] = ["RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", SLURM, KUBERNETES];

/// A batch script has this too, as 0, and every process that it starts without `srun` inherits it.
/// So it only says which rank a node prefers.
const SLURM: &str = "SLURM_PROCID";

/// Each role is a Job of its own, whose indices go on as it is scaled up.
const KUBERNETES: &str = "JOB_COMPLETION_INDEX";

impl Config {
    /// Fills in the ranks that are unset.
    pub(crate) fn with_launcher_ranks(mut self, lookup: impl Fn(&str) -> Option<String>) -> Self {
        // torchrun starts no servers, so a `RANK` that one inherits is not its own.
        let roles = [
            (var::WORKER_ID, var::NUM_WORKERS, var::MAX_WORKERS, &RANKS[..]),
            (var::SERVER_ID, var::NUM_SERVERS, var::MAX_SERVERS, &RANKS[1..]),
        ];
        for (id, count, most, names) in roles {
            let given =
                names.iter().find_map(|&name| Some((name, lookup(name)?.trim().parse().ok()?)));
            match given.filter(|_| self.get(id).is_none()) {
                Some((SLURM, task)) => self.slurm_task = Some(task),
                Some((name, task)) => {
                    let may_grow = name == KUBERNETES && self.get(most).is_some();
                    let rank = self.rank_of(task, if may_grow { most } else { count });
                    self = self.with(id, rank);
                }
                None => {}
            }
        }
        self
    }

    pub(crate) fn preferred_rank(&self, role: Role) -> Option<u32> {
        let count = if role == Role::Server { var::NUM_SERVERS } else { var::NUM_WORKERS };
        Some(self.rank_of(self.slurm_task?, count))
    }

    /// One mpirun numbers all roles in a row, and any run of N numbers is distinct modulo N.
    fn rank_of(&self, task: u32, count: Setting) -> u32 {
        self.count(count).ok().flatten().map_or(task, |count| task % count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ranks(variables: &[(&str, &str)]) -> [Option<u32>; 2] {
        let lookup =
            |name: &str| Some(variables.iter().find(|(known, _)| *known == name)?.1.to_owned());
        let config = Config::from_vars(variables.iter().copied()).with_launcher_ranks(lookup);
        [var::WORKER_ID, var::SERVER_ID].map(|id| config.get(id).map(|rank| rank.parse().unwrap()))
    }

    #[test]
    fn the_innermost_launcher_gives_the_rank_unless_one_is_set() {
        assert_eq!(ranks(&[("JOB_COMPLETION_INDEX", "3")]), [Some(3); 2]);
        assert_eq!(ranks(&[("RANK", "5"), ("PMI_RANK", "1")]), [Some(5), Some(1)]);
        assert_eq!(ranks(&[("DMLC_WORKER_ID", "0"), ("PMI_RANK", "1")]), [Some(0), Some(1)]);
        assert_eq!(
            ranks(&[("OMPI_COMM_WORLD_RANK", "5"), ("DMLC_NUM_WORKER", "3")]),
            [Some(2), Some(5)]
        );
        let scaled = [
            ("JOB_COMPLETION_INDEX", "3"),
            ("DMLC_NUM_WORKER", "2"),
            ("GRADMILL_MAX_WORKERS", "8"),
        ];
        assert_eq!(ranks(&scaled), [Some(3); 2]);
        assert_eq!(ranks(&[("RANK", "general")]), [None; 2]);
    }
}
