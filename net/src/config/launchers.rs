//! Takes a node's rank from the variables that torchrun, MPI, Slurm or Kubernetes set.

use gradmill_common::node::Role;

use super::{Config, Setting, var};

/// The variables that may hold a rank, in order of precedence. The innermost launcher comes first:
/// torchrun may run under mpirun, and mpirun under Slurm.
const RANK_VARIABLES: [&str; 5] = ["RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", SLURM, KUBERNETES];

/// Slurm's rank. A batch script has this variable too, set to 0, and every process that the script
/// starts without `srun` inherits it. So it only says which rank a node prefers.
const SLURM: &str = "SLURM_PROCID";

/// The index of a pod in a Kubernetes Job. Each role is a Job of its own, and scaling the Job up
/// adds higher indices.
const KUBERNETES: &str = "JOB_COMPLETION_INDEX";

impl Config {
    /// Fills in the ranks that are unset.
    pub(crate) fn with_launcher_ranks(mut self, lookup: impl Fn(&str) -> Option<String>) -> Self {
        // torchrun starts no servers, so a `RANK` that a server inherits is not meant for it.
        let roles = [
            (var::WORKER_ID, var::NUM_WORKERS, var::MAX_WORKERS, &RANK_VARIABLES[..]),
            (var::SERVER_ID, var::NUM_SERVERS, var::MAX_SERVERS, &RANK_VARIABLES[1..]),
        ];
        for (id, count, max_count, names) in roles {
            if self.get(id).is_some() {
                continue;
            }
            let launcher_rank =
                names.iter().find_map(|&name| Some((name, lookup(name)?.trim().parse().ok()?)));
            match launcher_rank {
                Some((SLURM, task)) => self.slurm_task = Some(task),
                Some((name, task)) => {
                    let may_grow = name == KUBERNETES && self.get(max_count).is_some();
                    let rank = self.rank_of(task, if may_grow { max_count } else { count });
                    self = self.with(id, rank);
                }
                None => {}
            }
        }
        self
    }

    /// Returns the rank that Slurm suggests for a node of `role`, if any.
    pub(crate) fn preferred_rank(&self, role: Role) -> Option<u32> {
        let count = if role == Role::Server { var::NUM_SERVERS } else { var::NUM_WORKERS };
        Some(self.rank_of(self.slurm_task?, count))
    }

    /// Turns a launcher's task number into a rank, modulo the setting `count` if that is set. A
    /// single mpirun numbers the tasks of all roles consecutively, and any N consecutive numbers
    /// are distinct modulo N.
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
