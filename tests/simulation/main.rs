//! Simulates whole jobs in one thread. The real state machines run on a network that delays,
//! reorders and duplicates messages and cuts connections, while nodes die, freeze or are
//! partitioned. One seed determines the whole run.
//!
//! [`world`] has the event loop, [`network`] and [`faults`] inject the failures, and [`drivers`]
//! carries out the state machines' actions. Each worker runs a [`Script`](program::Script), which
//! makes calls and checks their results. To test a new feature, write a script (most easily as an
//! `async` function, see [`blocking`]), give it a field in [`Plan`](program::Plan), and select it
//! in `World::notify`.
//!
//! `SIMULATION_SEEDS=7..8 cargo test --test simulation` replays seed 7, and a longer range
//! searches further.

mod batch;
mod blocking;
mod collectives;
mod disk;
mod drivers;
mod faults;
mod garbling;
mod network;
mod parts;
mod program;
mod reader;
mod steps;
mod tables;
mod world;

use std::collections::BTreeMap;
use std::panic::AssertUnwindSafe;
use std::time::Duration;

use gradmill::{Error, Failure, NodeId, Role};
use gradmill_common::liveness::OnWorkerLoss;

use self::world::{Outcome, Scenario, World};

/// How soon all workers must have ended after a node is lost: the heartbeat timeout, plus the wait
/// for the scheduler's verdict, plus some slack.
const NOTICE_WITHIN: Duration = Duration::from_secs(15);

/// Checks that the processes have ended as the scenario requires, and names the kind of ending.
fn check(outcome: &Outcome) -> &'static str {
    let errors: Vec<_> = outcome.exits.values().filter_map(|exit| exit.as_ref().err()).collect();
    let all = |expected: &dyn Fn(&Error) -> bool| {
        assert!(errors.iter().all(|error| expected(error)), "{outcome:?}")
    };
    match outcome.scenario {
        Scenario::Deadlock => {
            assert_eq!(errors.len(), outcome.exits.len(), "{outcome:?}");
            all(
                &|error| matches!(error, Error::Job(Failure::Stalled { waits, .. }) if waits.contains("barrier")),
            );
            "stalled"
        }
        _ if errors.is_empty() => "finished",
        Scenario::None | Scenario::Chaos { .. } => panic!("{outcome:?}"),
        // The victim may have died before its first message reached any other node.
        Scenario::Loss { .. } if !outcome.started => "never formed",
        Scenario::Loss { victim: NodeId::SCHEDULER, .. } => {
            all(&|error| error.to_string().contains("the scheduler at"));
            "lost the scheduler"
        }
        Scenario::Loss { victim, at, .. } => {
            all(
                &|error| matches!(error, Error::Job(Failure::Lost { node, .. }) if *node == victim),
            );
            assert!(outcome.workers_done_at < at + NOTICE_WITHIN, "{outcome:?}");
            "lost a node"
        }
    }
}

/// Calls `run` with each seed, and fails if any call panics. Returns whether the default seeds were
/// used, because assertions about coverage hold only for those.
fn try_seeds(mut run: impl FnMut(u64)) -> bool {
    let chosen = std::env::var("SIMULATION_SEEDS").ok();
    let (start, end) = chosen.as_deref().unwrap_or("0..2000").split_once("..").unwrap();
    let seeds = start.parse().unwrap()..end.parse().unwrap();
    let failed =
        seeds.filter(|&seed| std::panic::catch_unwind(AssertUnwindSafe(|| run(seed))).is_err());
    let failed = Vec::from_iter(failed.take(5));
    assert!(failed.is_empty(), "seeds {failed:?} fail; replay one with SIMULATION_SEEDS=N..N+1");
    chosen.is_none()
}

#[test]
fn every_push_counts_once_and_nothing_waits_for_ever() {
    let mut endings = BTreeMap::<_, u32>::new();
    let are_default_seeds =
        try_seeds(|seed| *endings.entry(check(&World::new(seed, false).run())).or_default() += 1);
    println!("{endings:?}");
    assert!(!are_default_seeds || endings.len() == 5, "some kind of ending was never tried");
}

#[test]
fn jobs_survive_kills_and_partitions_of_every_role_while_servers_come_and_drain() {
    let (mut faults, mut drained) = (BTreeMap::<_, u32>::new(), 0);
    let are_default_seeds = try_seeds(|seed| {
        let outcome = World::new(seed, true).run();
        drained += outcome.drained;
        assert_eq!(check(&outcome), "finished");
        assert!(outcome.exits.contains_key(&NodeId::SCHEDULER), "{outcome:?}");
        for (victim, is_killed, _) in outcome.faults {
            let how = if is_killed { "killed" } else { "cut off" };
            *faults
                .entry(format!("{} {how} under {}", victim.role, outcome.policy))
                .or_default() += 1;
        }
    });
    println!("{faults:#?}");
    assert!(!are_default_seeds || drained > 500, "only {drained} servers have drained");
    assert!(!are_default_seeds || (faults.len() == 16 && faults.values().all(|&count| count > 50)));
}

#[test]
fn no_step_is_applied_in_part_whoever_is_lost() {
    let mut faults = BTreeMap::<_, u32>::new();
    let are_default_seeds = try_seeds(|seed| {
        let is_chaos = seed % 4 != 0;
        let world = World::new(seed, seed % 4 != 0).in_steps();
        let mode = world.plan.steps.as_ref().unwrap().mode;
        let outcome = world.run();
        assert!(check(&outcome) == "finished" || !is_chaos);
        for (victim, ..) in outcome.faults {
            *faults.entry(format!("{} in {mode} mode", victim.role)).or_default() += 1;
        }
    });
    println!("{faults:#?}");
    assert!(!are_default_seeds || (faults.len() == 9 && faults.values().all(|&count| count > 50)));
}

#[test]
fn each_part_counts_once_and_gathers_saves_and_reads_are_whole_whoever_is_lost() {
    let mut faults = BTreeMap::<_, u32>::new();
    let mut checkpoints = 0;
    let mut snapshots = 0;
    let are_default_seeds = try_seeds(|seed| {
        let world = World::new(seed, true).in_parts();
        let (plan, outcome) = (world.plan.clone(), world.run());
        checkpoints += plan.disk.lock().checkpoints();
        snapshots += *plan.snapshots_read.lock();
        assert_eq!(check(&outcome), "finished");
        for (victim, ..) in outcome.faults {
            *faults.entry(format!("{} under {}", victim.role, outcome.policy)).or_default() += 1;
        }
    });
    println!("{faults:#?}");
    assert!(
        !are_default_seeds || checkpoints > 2000,
        "only {checkpoints} checkpoints were written"
    );
    assert!(!are_default_seeds || snapshots > 1000, "only {snapshots} snapshots were read");
    assert!(!are_default_seeds || (faults.len() == 8 && faults.values().all(|&count| count > 50)));
}

#[test]
fn a_collective_is_right_or_fails_for_a_lost_member() {
    let mut faults = BTreeMap::<_, u32>::new();
    let are_default_seeds = try_seeds(|seed| {
        let is_chaos = seed % 4 != 0;
        let outcome = World::new(seed, is_chaos).in_groups().run();
        assert!(check(&outcome) == "finished" || !is_chaos);
        for (victim, ..) in outcome.faults {
            *faults.entry(victim.role).or_default() += 1;
        }
    });
    println!("{faults:?}");
    assert!(!are_default_seeds || (faults.len() == 3 && faults.values().all(|&count| count > 50)));
}

#[test]
fn a_table_admits_and_evicts_the_same_rows_whichever_server_is_lost() {
    let mut server_faults = 0;
    let are_default_seeds = try_seeds(|seed| {
        let world = World::new(seed, true);
        if world.plan.policy == OnWorkerLoss::Fail {
            let outcome = world.with_table_stream().run();
            assert_eq!(check(&outcome), "finished");
            server_faults +=
                outcome.faults.iter().filter(|(victim, ..)| victim.role == Role::Server).count();
        }
    });
    assert!(!are_default_seeds || server_faults > 300, "only {server_faults} servers were struck");
}

#[test]
fn no_garbled_message_makes_a_node_panic() {
    let mut started = 0;
    let are_default_seeds = try_seeds(|seed| {
        let world = World::new(seed, seed % 2 == 0);
        let mut world = match seed % 9 {
            0 | 1 => world.in_steps(),
            2 => world.in_groups(),
            3 if world.plan.policy == OnWorkerLoss::Fail => world.with_table_stream(),
            4 | 5 => world.in_parts(),
            _ => world,
        };
        world.is_garbled = true;
        started += u32::from(world.run().started);
    });
    assert!(!are_default_seeds || started > 1000, "only {started} jobs got as far as their rounds");
}

#[test]
fn a_seed_replays_exactly() {
    let fingerprints =
        || Vec::from_iter((0..50).map(|seed| World::new(seed, seed % 2 == 0).run().fingerprint));
    let first = fingerprints();
    assert_eq!(first, fingerprints());
    assert!(first.windows(2).all(|pair| pair[0] != pair[1]));
}
