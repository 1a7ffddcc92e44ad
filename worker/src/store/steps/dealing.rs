//! Decides which worker runs which parts of a step. Every worker computes the same assignment from
//! the same reports.

use serde::{Deserialize, Serialize};

/// A new assignment replaces the previous one only if it shortens the step to this fraction or
/// less, because data loaders have already prefetched for the previous one.
const WORTHWHILE_GAIN: f64 = 0.9;

/// What a worker tells the others before parts are dealt.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(super) struct WorkerRecord {
    /// How long this worker takes for one part, or `None` if it has not run any.
    pub(super) micros: Option<u64>,
    /// The parts that this worker was first dealt in the previous step.
    pub(super) last_parts: Vec<u32>,
}

/// Assigns `parts`, which must be ascending, and returns the parts of each of `workers`.
///
/// Each part goes to the worker that would finish it soonest. Lower parts are therefore finished
/// first, so the servers can add the parts up as they arrive. A worker whose speed is unknown is
/// assumed to have the median speed.
pub(super) fn deal(parts: &[u32], workers: &[&WorkerRecord]) -> Vec<Vec<u32>> {
    let mut known = Vec::from_iter(workers.iter().filter_map(|worker| worker.micros));
    known.sort_unstable();
    let median = known.get(known.len() / 2).copied().unwrap_or(1);
    let part_micros = |worker: usize| workers[worker].micros.unwrap_or(median).max(1) as f64;
    let mut assignment = vec![Vec::new(); workers.len()];
    for &part in parts {
        let finish_time =
            |worker: usize| (assignment[worker].len() + 1) as f64 * part_micros(worker);
        if let Some(soonest) =
            (0..workers.len()).min_by(|&a, &b| finish_time(a).total_cmp(&finish_time(b)))
        {
            assignment[soonest].push(part);
        }
    }

    let last = Vec::from_iter(workers.iter().map(|worker| worker.last_parts.clone()));
    let mut covered = last.concat();
    covered.sort_unstable();
    let step_time = |assignment: &[Vec<u32>]| {
        (0..)
            .zip(assignment)
            .map(|(worker, own)| own.len() as f64 * part_micros(worker))
            .fold(0.0, f64::max)
    };
    if covered == parts && step_time(&assignment) > WORTHWHILE_GAIN * step_time(&last) {
        last
    } else {
        assignment
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn dealt(parts: u32, workers: &[(Option<u64>, &[u32])]) -> Vec<Vec<u32>> {
        let record =
            |&(micros, last): &(_, &[u32])| WorkerRecord { micros, last_parts: last.into() };
        let records = Vec::from_iter(workers.iter().map(record));
        deal(&Vec::from_iter(0..parts), &Vec::from_iter(&records))
    }

    #[test]
    fn faster_workers_take_more_and_a_newcomer_counts_as_usual() {
        let assignment = dealt(7, &[(Some(10), &[]), (Some(30), &[]), (Some(10), &[])]);
        assert_eq!(assignment, [vec![0, 2, 4], vec![5], vec![1, 3, 6]]);
        assert_eq!(dealt(4, &[(Some(10), &[0, 1, 2, 3]), (None, &[])]), [[0, 2], [1, 3]]);
    }

    #[test]
    fn a_deal_stays_unless_another_is_clearly_better() {
        let with_micros = |micros| dealt(4, &[(Some(micros), &[2, 3]), (Some(100), &[0, 1])]);
        assert_eq!(with_micros(160), [[2, 3], [0, 1]]);
        assert_eq!(with_micros(200), [vec![1], vec![0, 2, 3]]);
    }
}
