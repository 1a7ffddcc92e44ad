//! Tests that a job that cannot go on ends soon, and says why.

use std::sync::mpsc;
use std::time::{Duration, Instant};

use gradmill::{DType, Error, Failure, KVStore, NDArray, NodeId, Optimizer, Role};
use rustix::process::Signal;

use crate::support::*;

/// The time within which a job must notice a killed node.
const NOTICE_WITHIN: Duration = Duration::from_secs(10);

/// A worker process that pushes key 0 for as long as it can.
fn endless_worker(job: &Job, rank: u32) -> Process {
    gradmill(&["bench", "tiny", "--steps", "10000000"], &job.worker_config(rank))
}

/// Trains alongside [`endless_worker`], and calls `harm` after a few rounds. Returns the error that
/// follows, and the time that it took to appear.
fn train_until_failure(kv: &KVStore, harm: impl FnOnce()) -> (Error, Duration) {
    let weights = filled(256, 1.0);
    kv.init(0, &weights).unwrap();
    kv.set_optimizer(Optimizer::adam(1e-3)).unwrap();
    kv.barrier().unwrap();
    let step = || kv.pushpull(0, &filled(256, 1.0), &weights);
    for _ in 0..5 {
        step().unwrap();
    }
    harm();
    let start = Instant::now();
    (std::iter::repeat_with(step).find_map(Result::err).unwrap(), start.elapsed())
}

fn lost_node(error: &Error) -> NodeId {
    match error {
        Error::Job(Failure::Lost { node, .. }) => *node,
        other => panic!("{other}"),
    }
}

/// The worker that saw `error` after `delay`, and every process that is left, must name `victim`.
#[track_caller]
fn assert_all_blame(
    victim: NodeId,
    (error, delay): (Error, Duration),
    job: &mut Job,
    bystander: &mut Process,
) {
    assert_eq!(lost_node(&error), victim);
    assert!(delay < NOTICE_WITHIN, "{delay:?}");
    for node in job.nodes.iter_mut().chain([bystander]) {
        assert_mentions(node.failure(), &[&format!("{victim} was lost")]);
    }
}

#[test]
fn a_killed_worker_fails_the_others_by_rank() {
    let mut job = Job::new(3, 2).start();
    let (victim, mut bystander) = (endless_worker(&job, 1), endless_worker(&job, 2));
    let survivor = job.worker(0, move |kv| {
        let outcome = train_until_failure(&kv, || victim.signal(Signal::KILL));
        assert_refused(kv.barrier(), &["worker 1 was lost"]);
        let dead = [Role::Worker, Role::Server]
            .map(|role| kv.num_dead_nodes(role, Duration::from_secs(60)).unwrap());
        assert_eq!(dead, [1, 0]);
        outcome
    });
    let (error, delay) = survivor.join();
    assert_all_blame(NodeId::worker(1), (error, delay), &mut job, &mut bystander);
}

#[test]
fn a_killed_server_fails_every_worker_by_name() {
    let mut job = Job::new(2, 2).start();
    let (victim, mut bystander) = (job.nodes.remove(1), endless_worker(&job, 1));
    let (error, delay) =
        job.worker(0, move |kv| train_until_failure(&kv, || victim.signal(Signal::KILL))).join();
    assert_all_blame(NodeId::server(0), (error, delay), &mut job, &mut bystander);
}

#[test]
fn a_frozen_worker_is_lost_after_the_heartbeat_timeout() {
    let job = Job::new(2, 1).with("PS_HEARTBEAT_TIMEOUT", 4).start();
    let victim = endless_worker(&job, 1);
    let (error, _) =
        job.worker(0, move |kv| train_until_failure(&kv, || victim.signal(Signal::STOP))).join();
    assert_eq!(lost_node(&error), NodeId::worker(1));
}

#[test]
fn a_pull_that_fails_leaves_its_outputs_as_they_were() {
    let job = Job::new(2, 1).start();
    let [kv, quitter] = [0, 1]
        .map(|rank| {
            job.worker(rank, |kv| kv.init([0, 1], [&filled(4, 0.0); 2]).map(|()| kv).unwrap())
        })
        .map(Running::join);
    let (in_place, unwritten) = (filled(4, 1.0), NDArray::empty(&[4], DType::F32).unwrap());
    drop(filled(4, 666.0));
    let pending = kv.pushpull_async([0, 1], [&in_place; 2], [&in_place, &unwritten]).unwrap();
    quitter.abort("enough");
    assert_refused(pending.wait(), &["enough"]);
    assert_eq!(values(&in_place), [1.0; 4]);
    assert_refused(unwritten.to_vec::<f32>(), &["before it is written"]);
}

#[test]
fn a_busy_worker_is_alive() {
    let mut job = Job::new(1, 1).with("PS_HEARTBEAT_TIMEOUT", 3).start();
    let (resume, resumed) = mpsc::channel();
    let worker = job.worker(0, move |kv| resumed.recv().map(|()| kv.close()));
    job.await_status(|status| {
        status["phase"] == "running" && status["idle_seconds"].as_f64() > Some(4.0)
    });
    resume.send(()).unwrap();
    worker.join().unwrap().unwrap();
    job.expect_success();
}

#[test]
fn a_worker_that_gives_up_fails_the_job_with_its_reason() {
    let endings: [(fn(KVStore), _); 2] =
        [(|kv| kv.abort("no data"), "no data"), (drop, "without calling close")];
    for (ending, reason) in endings {
        let mut job = Job::new(2, 1).start();
        let quitter = job.worker(1, ending);
        assert_refused(job.worker(0, |kv| kv.barrier()).join(), &["worker 1 gave up", reason]);
        quitter.join();
        for node in &mut job.nodes {
            assert_mentions(node.failure(), &[reason]);
        }
    }
}

#[test]
fn sigterm_ends_each_role_in_order() {
    let mut job =
        Job::new(1, 2).with("GRADMILL_REPLICAS", 2).with("PS_HEARTBEAT_TIMEOUT", 1000).start();
    let mut worker = endless_worker(&job, 0);
    let status = job.await_status(|status| status["keys"] == 1);
    let server = status["members"][0]["address"].as_str().unwrap();
    gradmill(&["health", server], &job.config).success();
    let terminate = |node: &mut Process| {
        node.signal(Signal::TERM);
        assert_eq!(node.wait().code(), Some(143));
    };

    terminate(&mut job.nodes[0]);
    job.restart(NodeId::SCHEDULER);
    job.await_repair();
    terminate(&mut job.nodes[1]);
    job.nodes[0].await_log("server 0 was lost: it gave up: it got SIGTERM");
    assert_mentions(gradmill(&["health", server], &job.config).failure(), &["is not serving"]);
    terminate(&mut worker);
    assert_mentions(job.nodes[2].failure(), &["worker 0 gave up: it got SIGTERM"]);
}
