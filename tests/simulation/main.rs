//! Whole jobs in one thread: the real state machines, on a network that delays, reorders,
//! duplicates and cuts, with nodes that die or freeze. A seed decides everything.
//!
//! `SIMULATION_SEEDS=7..8 cargo test --test simulation` replays seed 7, and a longer range
//! searches further.

mod program;
mod world;

use std::collections::BTreeMap;
use std::time::Duration;

use gradmill::{Error, Failure, NodeId};

use self::world::{Mishap, Outcome, World};

/// The heartbeat timeout, the wait for a verdict, and some slack.
const NOTICE_WITHIN: Duration = Duration::from_secs(15);

fn check(outcome: &Outcome) -> &'static str {
    let errors: Vec<_> = outcome.exits.values().filter_map(|exit| exit.as_ref().err()).collect();
    let all = |expected: &dyn Fn(&Error) -> bool| {
        assert!(errors.iter().all(|error| expected(error)), "{outcome:#?}")
    };
    match outcome.mishap {
        Mishap::Deadlock => {
            assert_eq!(errors.len(), outcome.exits.len(), "{outcome:#?}");
            all(
                &|error| matches!(error, Error::Job(Failure::Stalled { waits, .. }) if waits.contains("barrier")),
            );
            "stalled"
        }
        _ if errors.is_empty() => "finished",
        Mishap::None => panic!("{outcome:#?}"),
        // The victim may have died before its first word reached anyone.
        Mishap::Loss { .. } if !outcome.started => "never formed",
        Mishap::Loss { victim: NodeId::SCHEDULER, .. } => {
            all(&|error| error.to_string().contains("the scheduler at"));
            "lost the scheduler"
        }
        Mishap::Loss { victim, at, .. } => {
            all(
                &|error| matches!(error, Error::Job(Failure::Lost { node, .. }) if *node == victim),
            );
            assert!(outcome.workers_done_at < at + NOTICE_WITHIN, "{outcome:#?}");
            "lost a node"
        }
    }
}

#[test]
fn every_push_counts_once_and_nothing_waits_for_ever() {
    let chosen = std::env::var("SIMULATION_SEEDS").ok();
    let (start, end) = chosen.as_deref().unwrap_or("0..2000").split_once("..").unwrap();
    let mut endings = BTreeMap::<_, u32>::new();
    for seed in start.parse().unwrap()..end.parse().unwrap() {
        let Ok(ending) = std::panic::catch_unwind(|| check(&World::new(seed).run())) else {
            panic!("replay with SIMULATION_SEEDS={seed}..{}", seed + 1);
        };
        *endings.entry(ending).or_default() += 1;
    }
    println!("{endings:?}");
    assert!(chosen.is_some() || endings.len() == 5, "some kind of ending was never tried");
}

#[test]
fn a_seed_replays_exactly() {
    let fingerprints =
        || (0..50).map(|seed| World::new(seed).run().fingerprint).collect::<Vec<_>>();
    let first = fingerprints();
    assert_eq!(first, fingerprints());
    assert!(first.windows(2).all(|pair| pair[0] != pair[1]));
}
