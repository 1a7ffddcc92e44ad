//! Tests of the server's state machine, mostly of one bucket's rounds.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use gradmill_common::device::Context;
use gradmill_common::dtype::{DType, Layout};
use gradmill_common::key::{KeySpec, Mode, Reduce};
use gradmill_common::liveness::OnWorkerLoss;
use gradmill_common::node::Role;
use gradmill_common::optim::Optimizer;
use gradmill_net::config::Config;
use gradmill_net::member;
use gradmill_proto::control::SchedulerRequest;
use gradmill_proto::data::*;
use gradmill_proto::job::{Holder, JobView, Replicas};

use crate::{Action, Event, Pools, Server, ShardEvent, Work};

const BUCKET: BucketId = BucketId { key: 0, index: 0 };

/// The number of elements in the key. It is large enough for gradients to be folded early.
const LENGTH: usize = 1 << 14;

/// A reply: the rank that gets it, its outcome, and the first element of its value.
type Answer = (u32, Outcome, Option<f32>);

/// A server with one bucket of zeros. The store's work runs as soon as it is handed out.
struct Fixture {
    server: Server,
    /// How many times gradients have been added before their round closed.
    folds: usize,
    /// How many grace periods have been started.
    graces: usize,
}

impl Fixture {
    fn new(workers: usize, mode: Mode) -> Self {
        Self::with(workers, mode, Config::default())
    }

    fn with(workers: usize, mode: Mode, config: Config) -> Self {
        let server = new_server(config, &job_of(workers, 1));
        let mut fixture = Self { server, folds: 0, graces: 0 };
        let layout = Layout::new(&[LENGTH], DType::F32).unwrap();
        let spec = Arc::new(KeySpec::new("w".into(), layout, None, mode, Reduce::Sum));
        assert_eq!(
            fixture.request(0, 0, Operation::Init { spec, value: filled(0.0), state_slots: 0 }),
            [(0, Outcome::Done, None)]
        );
        fixture
    }

    fn step(&mut self, event: ShardEvent) -> Vec<Answer> {
        let mut events = VecDeque::from([event]);
        let mut answers = Vec::new();
        while let Some(event) = events.pop_front() {
            for (_, action) in self.server.step(Instant::now(), Event::Shard(0, event)) {
                match action {
                    Action::Compute { bucket, store, work } => {
                        self.folds += usize::from(matches!(work, Work::Fold(_)));
                        events.extend(
                            store
                                .run(work, None)
                                .map(|computed| ShardEvent::Computed(bucket, computed)),
                        );
                    }
                    Action::Reply(Peer::Worker(rank), Reply::Bucket { outcome, value, .. }) => {
                        let first =
                            value.map(|value| f32::from_le_bytes(value[..4].try_into().unwrap()));
                        answers.push((rank, outcome, first));
                    }
                    Action::StartGrace(..) => self.graces += 1,
                    _ => {}
                }
            }
            self.server.check_invariants();
        }
        answers
    }

    fn request(&mut self, rank: u32, ticket: u64, op: Operation) -> Vec<Answer> {
        self.step(ShardEvent::Request(
            Peer::Worker(rank),
            Request::Bucket { bucket: BUCKET, keys: 1, ticket, priority: 0, op },
        ))
    }

    fn send(&mut self, rank: u32, push: Push) -> Vec<Answer> {
        self.request(rank, push.round + 1, Operation::Push(push))
    }

    fn push(&mut self, rank: u32, round: u64, value: f32) -> Vec<Answer> {
        self.send(rank, push(round, value))
    }

    fn leave(&mut self, rank: u32, unfinished: BTreeMap<KeyId, u64>) -> Vec<Answer> {
        self.step(ShardEvent::Request(
            Peer::Worker(rank),
            Request::Attend { version: 1, attendance: Attendance::Until(unfinished) },
        ))
    }
}

/// Returns a job whose one server has all the shards.
fn job_of(workers: usize, shards: usize) -> JobView {
    JobView {
        first_workers: workers as u32,
        first_servers: 1,
        workers: vec![Holder::default(); workers],
        servers: vec![Holder::default()],
        shards: vec![Replicas::default(); shards],
        ..JobView::default()
    }
}

fn new_server(config: Config, job: &JobView) -> Server {
    let config = config.with("DMLC_PS_ROOT_URI", "localhost").with("DMLC_PS_ROOT_PORT", 1);
    let config = config.for_role(Role::Server).unwrap();
    let device = Context::Cpu.device().unwrap();
    Server::for_threads(&config, job, device, &[Pools::default()], Instant::now()).remove(0)
}

fn filled(value: f32) -> Bytes {
    value.to_le_bytes().repeat(LENGTH).into()
}

fn push(round: u64, value: f32) -> Push {
    Push {
        round,
        step: round + 1,
        position: None,
        gradient: Some(filled(value)),
        form: Form::Dense,
        magnitude: None,
        weight: 1.0,
        update: Update::Default,
        pull: true,
        pull_codec: None,
    }
}

fn sgd(round: u64, value: f32) -> Push {
    Push {
        update: Update::Optimizer(Arc::new(Optimizer::sgd(1.0).settings(0).unwrap())),
        ..push(round, value)
    }
}

fn done(ranks: impl IntoIterator<Item = u32>, value: f32) -> Vec<Answer> {
    ranks.into_iter().map(|rank| (rank, Outcome::Done, Some(value))).collect()
}

#[test]
fn pushes_are_added_in_rank_order_whatever_their_arrival() {
    let values = [1e8, 1.0, -1e8, 1.0];
    for (order, folds) in
        [([0, 1, 2, 3], 1), ([3, 2, 1, 0], 0), ([2, 0, 1, 3], 1), ([0, 2, 3, 1], 0)]
    {
        let mut fixture = Fixture::new(4, Mode::Sync);
        let answers: Vec<_> = order
            .into_iter()
            .flat_map(|rank| fixture.push(rank, 0, values[rank as usize]))
            .collect();
        assert_eq!((answers, fixture.folds), (done(0..4, 1.0), folds), "{order:?}");
    }
}

#[test]
fn without_determinism_pushes_are_added_on_arrival() {
    let mut fixture =
        Fixture::with(3, Mode::Sync, Config::from_vars([("GRADMILL_DETERMINISTIC", 0)]));
    fixture.push(2, 0, -1e8);
    fixture.push(1, 0, 1e8);
    assert_eq!((fixture.folds, fixture.push(0, 0, 1.0)), (1, done(0..3, 1.0)));
}

#[test]
fn a_resent_push_counts_once_and_is_answered_again() {
    let mut fixture = Fixture::new(2, Mode::Sync);
    assert_eq!(fixture.send(0, sgd(0, 1.0)), []);
    assert_eq!(fixture.send(0, sgd(0, 1.0)), []);
    assert_eq!(fixture.send(1, sgd(0, 2.0)), done(0..2, -3.0));
    assert_eq!(fixture.send(1, sgd(1, 2.0)), []);
    assert_eq!(fixture.send(0, sgd(0, 1.0)), done([0], -3.0));
    assert_eq!(fixture.send(1, sgd(0, 2.0)), []);
    assert_eq!(fixture.send(0, sgd(1, 1.0)), done(0..2, -6.0));
}

#[test]
fn a_bad_push_is_rejected_and_keeps_its_turn() {
    let mut fixture = Fixture::new(1, Mode::Sync);
    let short = Push { gradient: Some(Bytes::from_static(&[0; 3])), ..push(0, 0.0) };
    for bad in [short, push(5, 1.0), Push { weight: f64::NAN, ..push(0, 1.0) }] {
        assert!(matches!(fixture.send(0, bad)[..], [(0, Outcome::Rejected(_), None)]));
    }
    assert_eq!(fixture.push(0, 0, 4.0), done([0], 4.0));
}

#[test]
fn a_round_that_cannot_be_applied_changes_nothing() {
    let mut fixture = Fixture::new(3, Mode::Sync);
    fixture.send(0, sgd(0, 1.0));
    fixture.send(1, sgd(0, f32::NAN));
    assert_eq!(
        fixture.send(2, sgd(0, 1.0))[0],
        (0, Outcome::NotFinite { worker: Some(1) }, Some(0.0))
    );

    fixture.send(0, sgd(1, 1.0));
    fixture.send(1, sgd(1, 1.0));
    let (_, Outcome::Skipped(reason), Some(0.0)) = &fixture.push(2, 1, 1.0)[0] else { panic!() };
    assert!(reason.starts_with("worker 0 pushed with SGD, but worker 2 with no optimizer"));

    let abstain = |rank| fixture.send(rank, Push { gradient: None, ..sgd(2, 0.0) });
    assert_eq!((0..3).flat_map(abstain).collect::<Vec<_>>(), done(0..3, 0.0));
    assert_eq!(
        (0..3).flat_map(|rank| fixture.send(rank, sgd(3, 1.0))).collect::<Vec<_>>(),
        done(0..3, -3.0)
    );
}

#[test]
fn a_worker_leaves_behind_its_last_pushes() {
    let mut fixture = Fixture::new(2, Mode::Sync);
    assert_eq!(fixture.leave(1, BTreeMap::from([(BUCKET.key, 1)])), []);
    assert_eq!(fixture.push(0, 0, 1.0), []);
    assert_eq!(fixture.push(1, 0, 2.0), done(0..2, 3.0));
    assert_eq!(fixture.push(0, 1, 1.0), done([0], 1.0));
}

#[test]
fn a_quorum_closes_after_its_grace_and_drops_the_straggler() {
    let mut fixture = Fixture::new(3, Mode::Quorum { pushes: 2, grace: Duration::from_secs(1) });
    assert_eq!((fixture.push(2, 0, 1.0), fixture.graces), (vec![], 0));
    assert_eq!((fixture.push(1, 0, 2.0), fixture.graces), (vec![], 1));
    assert_eq!(
        fixture.step(ShardEvent::GraceOver(crate::GraceTimer::Round(BUCKET, 0))),
        done(1..3, 3.0)
    );
    assert_eq!(fixture.push(0, 0, 4.0), [(0, Outcome::Dropped, Some(3.0))]);
    assert_eq!(
        (0..3).flat_map(|rank| fixture.push(rank, 1, 2.0)).collect::<Vec<_>>(),
        done(0..3, 6.0)
    );
    assert_eq!(fixture.step(ShardEvent::GraceOver(crate::GraceTimer::Round(BUCKET, 1))), []);
}

#[test]
fn a_stale_pull_waits_for_the_slowest_worker() {
    let mut fixture = Fixture::new(2, Mode::Stale(1));
    assert_eq!(fixture.send(0, sgd(0, 1.0)), done([0], -1.0));
    assert_eq!(fixture.send(0, sgd(1, 1.0)), []);
    assert_eq!(fixture.send(1, sgd(0, 1.0)), done([1, 0], -3.0));
    assert_eq!(fixture.send(0, sgd(2, 1.0)), []);
    assert_eq!(fixture.leave(1, BTreeMap::new()), done([0], -4.0));
}

#[test]
fn any_shard_reports_a_worker_that_has_hung_up() {
    let job = JobView { on_worker_loss: OnWorkerLoss::Continue, ..job_of(2, 2) };
    let mut server = new_server(Config::default(), &job);
    let start = Instant::now();
    let worker = Peer::Worker(1);
    for event in [ShardEvent::Connected(worker), ShardEvent::Disconnected(worker)] {
        server.step(start, Event::Shard(1, event)).for_each(drop);
    }
    let mut reports_after = |millis| {
        let is_report = |(_, action): &(u32, Action)| {
            matches!(
                action,
                Action::Member(member::Event::Request {
                    request: SchedulerRequest::Suspect { .. },
                    ..
                })
            )
        };
        server.step(start + Duration::from_millis(millis), Event::Tick).filter(is_report).count()
    };
    assert_eq!([100, 1000, 1100].map(&mut reports_after), [0, 1, 0]);
}
