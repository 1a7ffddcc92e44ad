//! Tests of the scheduler's state machine, with scripted events and a simulated clock.

use std::sync::Arc;
use std::time::{Duration, Instant};

use gradmill_common::dtype::{DType, Layout};
use gradmill_common::error::Failure;
use gradmill_common::key::KeySpec;
use gradmill_common::node::{NodeId, Role};
use gradmill_net::config::Config;
use gradmill_proto::control::*;

use crate::{Action, Event, Link, Scheduler};

const SERVER: Link = 100;

/// A scheduler for a job with one server. Each node uses its first link as its incarnation.
struct Harness {
    scheduler: Scheduler,
    now: Instant,
}

impl Harness {
    fn forming(workers: u64) -> Self {
        let config =
            Config::from_vars([("DMLC_PS_ROOT_URI", "localhost"), ("DMLC_PS_ROOT_PORT", "1")]);
        let config = config.with("DMLC_NUM_WORKER", workers).with("DMLC_NUM_SERVER", 1);
        let now = Instant::now();
        Self {
            scheduler: Scheduler::new(&config.for_role(Role::Scheduler).unwrap(), 7, now).unwrap(),
            now,
        }
    }

    /// Starts a job in which each worker's link equals its rank.
    fn running(workers: u64) -> Self {
        let mut harness = Self::forming(workers);
        harness.hello(SERVER, hello(Role::Server, SERVER, None));
        for link in 0..workers {
            harness.hello(link, hello(Role::Worker, link, None));
        }
        harness
    }

    fn step(&mut self, event: Event) -> Vec<Action> {
        self.scheduler.step(self.now, event)
    }

    fn hello(&mut self, link: Link, hello: Hello) -> Vec<Action> {
        self.step(Event::Received(link, ToScheduler::Hello(hello)))
    }

    /// Sends a request, and returns all the answers that result, each with its link.
    fn ask(&mut self, link: Link, request: SchedulerRequest) -> Vec<(Link, Answer)> {
        let answer = |action| match action {
            Action::Send(link, ToNode::Answer { answer, .. }) => Some((link, answer)),
            _ => None,
        };
        self.step(Event::Received(link, ToScheduler::Request { id: 0, request }))
            .into_iter()
            .filter_map(answer)
            .collect()
    }

    /// Lets time pass, with heartbeats on the `alive` links, and returns the job's failure if any.
    fn pass(&mut self, seconds: u64, alive: &[Link]) -> Option<String> {
        for _ in 0..seconds {
            self.now += Duration::from_secs(1);
            for &link in alive {
                self.step(Event::Received(link, ToScheduler::Heartbeat(Activity::default())));
            }
            self.step(Event::Tick);
        }
        self.scheduler.status(self.now).failure
    }
}

fn hello(role: Role, incarnation: u64, rank: Option<u32>) -> Hello {
    Hello { rank, ..Hello::new(role, incarnation) }
}

/// Returns a request that registers the space-separated `names` as keys of `length` elements. The
/// length is also the call's number, so requests with different lengths are different `init` calls.
fn register(names: &str, length: usize) -> SchedulerRequest {
    let layout = Layout::new(&[length], DType::F32).unwrap();
    let mode = Default::default();
    let reduce = Default::default();
    let spec = |name: &str| Arc::new(KeySpec::new(name.into(), layout.clone(), None, mode, reduce));
    SchedulerRequest::Register { call: length as u64, specs: names.split(' ').map(spec).collect() }
}

fn placed(id: u32, owned: bool) -> Answer {
    Answer::Placed(vec![Placement { id, shards: vec![0], owned }])
}

#[test]
fn a_node_that_asks_for_no_rank_makes_way_for_one_that_does() {
    let mut harness = Harness::forming(2);
    harness.hello(10, hello(Role::Worker, 10, None));
    harness.hello(11, hello(Role::Worker, 11, Some(0)));
    let rank = |action| match action {
        Action::Send(link, ToNode::View(View::Running(job))) => (link, job.rank),
        other => panic!("{other:?}"),
    };
    let ranks: Vec<_> =
        harness.hello(SERVER, hello(Role::Server, SERVER, None)).into_iter().map(rank).collect();
    assert_eq!(ranks, [(SERVER, 0), (11, 0), (10, 1)]);
}

#[test]
fn a_node_that_dies_before_the_start_frees_its_rank() {
    let mut harness = Harness::forming(2);
    harness.hello(10, hello(Role::Worker, 10, Some(1)));
    harness.step(Event::Disconnected(10));
    let missing = vec![NodeId::server(0), NodeId::worker(0)];
    let view = Action::Send(11, ToNode::View(View::Forming { missing }));
    assert_eq!(harness.hello(11, hello(Role::Worker, 11, Some(1))), [view]);
}

#[test]
fn a_closed_connection_is_a_loss_only_after_three_seconds() {
    let mut harness = Harness::running(2);
    harness.step(Event::Disconnected(1));
    assert_eq!(harness.pass(2, &[SERVER, 0]), None);
    harness.hello(5, hello(Role::Worker, 1, Some(1)));
    assert_eq!(harness.pass(20, &[SERVER, 0, 5]), None);
    harness.step(Event::Disconnected(5));
    assert!(harness.pass(3, &[SERVER, 0]).unwrap().starts_with("worker 1 was lost"));
}

#[test]
fn a_silent_node_is_lost_after_the_heartbeat_timeout() {
    let mut harness = Harness::running(1);
    assert_eq!(harness.pass(9, &[0]), None);
    assert!(harness.pass(1, &[0]).unwrap().starts_with("server 0 was lost: it sent no heartbeat"));
}

#[test]
fn the_first_failure_is_the_verdict() {
    let mut harness = Harness::running(2);
    let lost = |rank| {
        SchedulerRequest::Fail(Failure::Lost { node: NodeId::worker(rank), cause: "why".into() })
    };
    harness.ask(SERVER, lost(1));
    harness.ask(0, lost(0));
    assert_eq!(harness.pass(0, &[]).unwrap(), "worker 1 was lost: why");
}

#[test]
fn a_barrier_counts_a_repeated_arrival_once_and_goes_on_without_a_leaver() {
    let mut harness = Harness::running(3);
    assert_eq!(harness.ask(0, SchedulerRequest::Barrier(BarrierId::default())), []);
    assert_eq!(harness.ask(0, SchedulerRequest::Barrier(BarrierId::default())), []);
    assert_eq!(harness.ask(1, SchedulerRequest::Barrier(BarrierId::default())), []);
    let waits = Wait::describe(&harness.scheduler.status(harness.now).waits);
    assert_eq!(waits, "worker 0 and worker 1 wait for worker 2 at barrier 0");
    assert_eq!(
        harness.ask(2, SchedulerRequest::Leaving),
        [0, 1, 2].map(|link| (link, Answer::Done))
    );
    assert_eq!(
        harness.ask(0, SchedulerRequest::Barrier(BarrierId::default())),
        [(0, Answer::Done)]
    );
    assert_eq!(harness.ask(0, SchedulerRequest::Barrier(BarrierId::default().next())), []);
}

#[test]
fn a_key_is_handed_to_others_only_once_it_is_readable() {
    let mut harness = Harness::running(2);
    assert_eq!(harness.ask(1, register("w", 4)), []);
    assert_eq!(harness.ask(0, register("w", 4)), [(0, placed(0, true))]);
    assert_eq!(
        harness.ask(0, SchedulerRequest::Publish(vec![0, 99])),
        [(1, placed(0, false)), (0, Answer::Done)]
    );
    assert!(matches!(
        harness.ask(1, register("w", 5))[..],
        [(1, Answer::Conflict { owner: 0, .. })]
    ));
    assert!(matches!(harness.ask(0, register("huge", 1 << 55))[..], [(0, Answer::Refused(_))]));
}

#[test]
fn the_lowest_rank_that_remains_owns_new_keys() {
    let mut harness = Harness::running(2);
    assert_eq!(harness.ask(1, register("w", 4)), []);
    assert_eq!(
        harness.ask(0, SchedulerRequest::Leaving),
        [(1, placed(0, true)), (0, Answer::Done)]
    );
}

#[test]
fn a_withdrawn_key_fails_once_for_each_other_worker_however_late_and_frees_its_name() {
    let mut harness = Harness::running(3);
    let is_withdrawn = |answers: &[(Link, Answer)], to| matches!(&answers[0], (link, Answer::Withdrawn { reason, .. }) if *link == to && reason == "full");
    harness.ask(1, register("w", 8));
    harness.ask(0, register("w", 8));
    assert!(is_withdrawn(
        &harness.ask(0, SchedulerRequest::Withdraw { ids: vec![0, 99], reason: "full".into() }),
        1
    ));
    assert_eq!(harness.ask(0, register("w", 4)), [(0, placed(1, true))]);
    harness.ask(0, SchedulerRequest::Publish(vec![1]));
    harness.ask(0, SchedulerRequest::Withdraw { ids: vec![0, 1], reason: "too late".into() });

    // The second request is a resend of the same call, so it must fail too.
    assert!((0..2).all(|_| is_withdrawn(&harness.ask(2, register("w", 8)), 2)));
    assert_eq!(harness.ask(2, register("w", 4)), [(2, placed(1, false))]);
    let status = harness.scheduler.status(harness.now);
    assert_eq!((status.keys, status.members[0].bytes), (1, 16));
}

#[test]
fn a_worker_whose_init_has_failed_is_not_failed_again_for_the_same_withdrawal() {
    let mut harness = Harness::running(3);
    harness.ask(0, register("large small", 8));
    assert!(matches!(harness.ask(2, register("large", 9))[..], [(2, Answer::Conflict { .. })]));
    harness.ask(0, SchedulerRequest::Withdraw { ids: vec![0, 1], reason: "full".into() });
    assert!(matches!(harness.ask(1, register("large", 8))[..], [(1, Answer::Withdrawn { .. })]));

    assert_eq!([1, 2].map(|link| harness.ask(link, register("small", 4))), [[], []]);
    harness.ask(0, register("small", 4));
    let answers = [(1, placed(2, false)), (2, placed(2, false)), (0, Answer::Done)];
    assert_eq!(harness.ask(0, SchedulerRequest::Publish(vec![2])), answers);
}
