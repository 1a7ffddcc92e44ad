//! Tests workers that close before the others.

use gradmill::{Optimizer, Reduce};

use crate::support::*;

#[test]
fn rounds_go_on_with_the_worker_that_has_more_batches() {
    let seen = Job::new(2, 2).start().run(|kv| {
        let weights = array(&[0.0]);
        kv.init("w", &weights).unwrap();
        kv.set_optimizer(Optimizer::sgd(1.0)).unwrap();
        let step =
            |_| kv.pushpull("w", &array(&[-1.0]), &weights).map(|_| values(&weights)[0]).unwrap();
        (0..2 + 2 * kv.rank()).map(step).collect::<Vec<_>>()
    });
    assert_eq!(seen, [vec![2.0, 4.0], vec![2.0, 4.0, 5.0, 6.0]]);
}

#[test]
fn a_worker_leaves_behind_pushes_that_are_still_queued() {
    Job::new(2, 1).start().run(|kv| {
        let one = array(&[-1.0]);
        kv.init(["theirs", "mine"], [&array(&[0.0]); 2]).unwrap();
        kv.set_optimizer(Optimizer::sgd(1.0)).unwrap();
        if kv.rank() == 0 {
            for _ in 0..3 {
                kv.push("theirs", &one).unwrap();
            }
            return;
        }
        // None of these may wait for worker 0, though its pushes still wait for this worker.
        kv.barrier().unwrap();
        kv.pushpull("mine", &one, &array(&[0.0])).unwrap();
        kv.init("new", &one).unwrap();
        assert_eq!(values(&kv.allreduce(&one, Reduce::Mean).unwrap()), [-1.0]);
        assert_refused(kv.broadcast("new", &one, &array(&[0.0])), &["worker 0 sent no value"]);

        for _ in 0..4 {
            kv.push("theirs", &one).unwrap();
        }
        assert_eq!(first(kv, "theirs"), 7.0);
    });
}

#[test]
fn close_waits_for_the_others_past_the_timeout_unless_told_not_to() {
    let mut job = Job::new(3, 1).start();
    let config = job.worker_config(0).with("GRADMILL_TIMEOUT", 3);
    let last = job.worker(2, |kv| kv);
    let hasty = job.worker(1, |kv| {
        kv.set_barrier_before_exit(false);
        kv.close()
    });
    job.await_status(|status| status["members"][0]["state"] == "alive");
    let patient =
        Running::start(move || gradmill::KVStore::create_with("dist_sync", &config)?.close());
    hasty.join().unwrap();

    let status = job.await_status(|status| status["idle_seconds"].as_f64() > Some(4.5));
    assert_eq!(status["waits"][0]["awaited"], serde_json::json!([{ "role": "worker", "rank": 2 }]));
    assert!(!patient.is_finished());
    last.join().close().unwrap();
    patient.join().unwrap();
    job.expect_success();
}
