//! Tests when pushes take effect in each mode, and how they are combined.

use std::time::Duration;

use gradmill::{InitOptions, KVStore, Key, Mode, Optimizer, Reduce};

use crate::support::*;

/// Creates the key "count", which counts the pushes of [`one`].
fn counter(kv: &KVStore, mode: Mode) {
    kv.init_with(
        "count",
        &array(&[0.0]),
        InitOptions::new().mode(mode).optimizer(Optimizer::sgd(1.0)),
    )
    .unwrap();
}

fn one() -> gradmill::NDArray {
    array(&[-1.0])
}

#[test]
fn async_pushes_wait_for_nobody_and_a_barrier_makes_them_visible() {
    let mut job = Job::new(2, 1).start();
    let work = |rank| {
        let config = job.worker_config(rank);
        Running::start(move || {
            let kv = KVStore::create_with("dist_async", &config).unwrap();
            kv.init("count", &array(&[0.0])).unwrap();
            kv.set_optimizer(Optimizer::sgd(1.0)).unwrap();
            for (pusher, total) in [(0, 200.0), (1, 400.0)] {
                if rank == pusher {
                    for _ in 0..200 {
                        kv.push("count", &one()).unwrap();
                    }
                }
                kv.barrier().unwrap();
                assert_eq!(first(&kv, "count"), total);
                kv.barrier().unwrap();
            }
            kv.close().unwrap();
        })
    };
    for worker in [0, 1].map(work) {
        worker.join();
    }
    job.expect_success();
}

#[test]
fn a_stale_pull_is_held_until_the_slowest_worker_is_near_enough() {
    let mut job = Job::new(2, 1).start();
    let fast = job.worker(0, |kv| {
        counter(&kv, Mode::Stale(2));
        let seen =
            [(); 3].map(|()| kv.push("count", &one()).map(|()| first(&kv, "count")).unwrap());
        kv.close().map(|()| seen).unwrap()
    });
    let slow = job.worker(1, |kv| {
        counter(&kv, Mode::Stale(2));
        kv
    });
    let slow = slow.join();
    job.await_status(|status| status["waits"][0]["what"] == "a stale:2 pull of key \"count\"");
    slow.push("count", &one()).unwrap();
    slow.close().unwrap();
    assert_eq!(fast.join(), [1.0, 2.0, 4.0]);
    job.expect_success();
}

#[test]
fn a_quorum_goes_on_without_a_straggler_and_tells_it() {
    Job::new(3, 1).start().run(|kv| {
        counter(kv, Mode::Quorum { pushes: 2, grace: Duration::from_millis(1) });
        let out = array(&[0.0]);
        if kv.rank() == 0 {
            kv.barrier().unwrap();
        }
        kv.push("count", &one()).unwrap();
        // `get` cannot report a dropped push, so the next `pull` must report it.
        kv.get("count").unwrap();
        let delivery = kv.pull("count", &out).unwrap();
        if kv.rank() != 0 {
            kv.barrier().unwrap();
        }
        assert_eq!(values(&out), [2.0]);
        assert_eq!(
            delivery.dropped,
            if kv.rank() == 0 { vec![Key::from("count")] } else { vec![] }
        );
    });
}

#[test]
fn a_quorum_does_not_sit_out_its_grace_when_nobody_is_missing() {
    Job::new(2, 1).start().run(|kv| {
        counter(kv, Mode::Quorum { pushes: 1, grace: Duration::MAX });
        kv.push("count", &one()).unwrap();
        assert_eq!(first(kv, "count"), 2.0);
    });
}

#[test]
fn a_mean_divides_by_the_weight_of_those_who_contribute() {
    Job::new(3, 1).start().run(|kv| {
        let (rank, out) = (kv.rank() as usize, array(&[0.0]));
        kv.init_with("mean", &out, InitOptions::new().reduce(Reduce::Mean)).unwrap();
        kv.init("sum", &out).unwrap();
        let value = array(&[[8.0, f32::NAN, 4.0][rank]]);
        kv.transfer().weight([1.0, 0.0, 3.0][rank]).push(["mean", "sum"], [&value; 2]).unwrap();
        assert_eq!([first(kv, "mean"), first(kv, "sum")], [5.0, 20.0]);
        kv.abstain("mean").unwrap();
        assert_eq!(first(kv, "mean"), 5.0);
        for weight in [-1.0, 1e-50, f64::NAN] {
            assert_refused(kv.transfer().weight(weight).push("mean", &out), &["weight"]);
        }
    });
}

#[test]
fn workers_must_agree_on_a_mode_that_makes_sense() {
    Job::new(2, 1).start().run(|kv| {
        let init = |mode| kv.init_with("w", &one(), InitOptions::new().mode(mode));
        assert_refused(init(Mode::quorum(3)), &["from 1 to 2"]);
        if kv.rank() == 1 {
            assert_refused(init(Mode::Sync), &["stale:1", "sync"]);
        }
        init(Mode::Stale(1)).unwrap();
        assert_refused(kv.broadcast("w", &one(), &one()), &["broadcast needs sync"]);
    });
}
