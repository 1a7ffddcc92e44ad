//! Decides which worker runs which parts of a step. Every worker works that out from the same reports.

use serde::{Deserialize, Serialize};

/// Parts change hands only for a step that is so much shorter, as loaders have fetched ahead for the old deal.
const WORTHWHILE_GAIN: f64 = 0.9;

/// What a worker tells the others before parts are dealt.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(super) struct Record {
    /// How long a part takes it, if it has run any.
    pub(super) micros: Option<u64>,
    /// Those that it was first dealt in the step before.
    pub(super) last_parts: Vec<u32>,
}

/// The share of each of the `workers` in these ascending `parts`. Lower parts are finished sooner, so that servers
/// can add them up as they come.
pub(super) fn deal(parts: &[u32], workers: &[&Record]) -> Vec<Vec<u32>> {
    let mut known = Vec::from_iter(workers.iter().filter_map(|worker| worker.micros));
    known.sort_unstable();
    let usual = known.get(known.len() / 2).copied().unwrap_or(1);
    let pace = |worker: usize| workers[worker].micros.unwrap_or(usual).max(1) as f64;
    let mut hands = vec![Vec::new(); workers.len()];
    for &part in parts {
        let end = |worker: usize| (hands[worker].len() + 1) as f64 * pace(worker);
        if let Some(soonest) = (0..workers.len()).min_by(|&a, &b| end(a).total_cmp(&end(b))) {
            hands[soonest].push(part);
        }
    }

    let last = Vec::from_iter(workers.iter().map(|worker| worker.last_parts.clone()));
    let mut covered = last.concat();
    covered.sort_unstable();
    let length = |hands: &[Vec<u32>]| {
        (0..).zip(hands).map(|(worker, hand)| hand.len() as f64 * pace(worker)).fold(0.0, f64::max)
    };
    if covered == parts && length(&hands) > WORTHWHILE_GAIN * length(&last) { last } else { hands }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn dealt(parts: u32, workers: &[(Option<u64>, &[u32])]) -> Vec<Vec<u32>> {
        let record = |&(micros, last): &(_, &[u32])| Record { micros, last_parts: last.into() };
        let records = Vec::from_iter(workers.iter().map(record));
        deal(&Vec::from_iter(0..parts), &Vec::from_iter(&records))
    }

    #[test]
    fn faster_workers_take_more_and_a_newcomer_counts_as_usual() {
        let hands = dealt(7, &[(Some(10), &[]), (Some(30), &[]), (Some(10), &[])]);
        assert_eq!(hands, [vec![0, 2, 4], vec![5], vec![1, 3, 6]]);
        assert_eq!(dealt(4, &[(Some(10), &[0, 1, 2, 3]), (None, &[])]), [[0, 2], [1, 3]]);
    }

    #[test]
    fn a_deal_stays_unless_another_is_clearly_better() {
        let with_pace = |micros| dealt(4, &[(Some(micros), &[2, 3]), (Some(100), &[0, 1])]);
        assert_eq!(with_pace(160), [[2, 3], [0, 1]]);
        assert_eq!(with_pace(200), [vec![1], vec![0, 2, 3]]);
    }
}
